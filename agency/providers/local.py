"""A model that runs in this process."""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any

from agency._calls.attempt import Attempt
from agency._calls.prices import Prices
from agency._runtime.forks import after_fork
from agency._runtime.semaphore import FairSemaphore
from agency._runtime.threads import start_thread
from agency._runtime.worker import WorkerThread
from agency.client import Reply, Request
from agency.errors import IncompleteReplyError, RequestError
from agency.providers._base import DEFAULT_TIMEOUT, Provider
from agency.providers._local.engine import TARGET, Engine, encode, import_engine
from agency.providers._sink_writer import SinkWriter
from agency.providers._wire import chat
from agency.providers._wire.target import Target
from agency.record import Price


class Local(Provider):
    """A text model run in this process by `mistralrs`. It needs the `local` extra, and no key.

    The first call downloads the model, with a progress bar, and loads it. Calls are served one at a
    time, on a thread.

    Args:
        model: A Hugging Face model id, a folder of safetensors, or a GGUF file.
        params: Further arguments of mistralrs's `ChatCompletionRequest`, such as `top_p`.
        quantize: The form that safetensors weights take in memory. None keeps them exact.
        timeout: The seconds that a call may take, once the model is loaded and its turn has come.
        prices: As for `OpenAI`. Without one, the model is free.
    """

    _IS_HOSTED = False

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        params: Mapping[str, Any] | None = None,
        quantize: str | None = "Q8_0",
        timeout: float = DEFAULT_TIMEOUT,
        prices: Prices | None = None,
    ) -> None:
        name = os.fspath(model)
        super().__init__(TARGET, model=name, params=params, timeout=timeout, prices=prices)
        self.prices.setdefault(name, Price(input=0, output=0))
        import_engine()
        self._load = lambda: Engine(name, quantize)
        self._lock = threading.Lock()
        self._engine: concurrent.futures.Future[Engine] | None = None
        self._one_at_a_time = FairSemaphore(1)
        self._worker = WorkerThread("agency-local", nullcontext)
        self._is_inherited = False
        after_fork(self, Local._note_fork)

    def _note_fork(self) -> None:
        self._lock = threading.Lock()
        self._is_inherited |= self._engine is not None

    async def aclose(self) -> None:
        """Unload the model. The next call loads it again."""
        with self._lock:
            self._engine = None

    async def _loaded(self) -> Engine:
        if self._is_inherited:  # The engine's threads exist only in the parent.
            raise RequestError(
                "This Local was loaded before fork(), so it cannot run here. Load it only after forking, or "
                'start processes with the "spawn" method.'
            )
        with self._lock:
            if self._engine is None or (self._engine.done() and self._engine.exception()):
                self._engine = start_thread(self._load)
            loading = self._engine
        return await asyncio.wrap_future(loading)

    async def _prepare(self) -> AbstractAsyncContextManager[object]:
        return self._in_turn(await self._loaded())

    @asynccontextmanager
    async def _in_turn(self, engine: Engine) -> AsyncIterator[None]:
        async with self._one_at_a_time:
            await self._worker.run(lambda _: engine.free_cache_if_full())
            yield

    def _encode(self, request: Request, target: Target) -> tuple[None, dict[str, Any]]:
        return None, encode(request)

    async def _attempt(self, attempt: Attempt, request: Request, target: Target, writer: SinkWriter) -> Reply:
        if request.model != self.model:
            raise RequestError(
                f"This Local runs {self.model!r}, not {request.model!r}. Make one for each model."
            )
        attempt.body, reader = encode(request), chat.Reader(request, target)
        writer.stops = request.stop  # The engine streams the start of a stop that spans several tokens.
        events = (await self._loaded()).generate(request)
        try:
            while (event := await self._worker.run(lambda _: next(events, None))) is not None:
                if (delta := reader.feed(event)) is not None:
                    await writer.send(delta)
        finally:
            self._worker.submit(lambda _: events.close())
        if not reader.complete:
            raise IncompleteReplyError("The local model stopped before the reply was finished.")
        return reader.reply()
