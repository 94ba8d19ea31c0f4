"""Crossing between event loops and threads."""

import asyncio
import atexit
import concurrent.futures
import contextvars
import inspect
import os
import threading
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")


async def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's callback, which may be sync or async."""
    result = function(*arguments)
    return await result if inspect.isawaitable(result) else result


def start_thread(function: Callable[[], T]) -> concurrent.futures.Future[T]:
    """Run a function in a daemon thread, with the caller's context variables.

    Unlike a pool's thread, one that never returns holds up neither other work nor the program's exit.
    """
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except StopIteration as error:  # An asyncio future cannot hold this one.
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return future


async def in_thread(function: Callable[[], T]) -> T:
    """Await a function that may block for ever. Cancelling abandons its thread."""
    return await asyncio.wrap_future(start_thread(function))


async def cancel_and_wait(*tasks: asyncio.Future[Any]) -> None:
    """Stop tasks and let them finish their clean-up."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class PerLoop(Generic[T]):
    """A resource, such as a connection pool, of which each event loop needs its own.

    It is held open by a suspended async generator. `asyncio.run` finalises those, as does garbage
    collection, so the resource is closed on its own loop even if nobody calls `aclose`.
    """

    def __init__(self) -> None:
        self._open: dict[asyncio.AbstractEventLoop, tuple[T, AsyncGenerator[T, None]]] = {}
        # Keeps the resources out of their owner's garbage cycle, where they would warn before closing.
        weakref.finalize(self, self._open.clear).atexit = False

    async def get(self, create: Callable[[], AbstractAsyncContextManager[T]]) -> T:
        """Return this loop's resource. Entering what `create` returns must not suspend."""
        loop = asyncio.get_running_loop()
        if loop not in self._open:
            for ended in [other for other in list(self._open) if other.is_closed()]:
                self._open.pop(ended, None)
            holder = _hold(create())
            self._open[loop] = (await anext(holder), holder)
        return self._open[loop][0]

    async def aclose(self) -> None:
        """Close this loop's resource. The next `get` opens another."""
        entry = self._open.pop(asyncio.get_running_loop(), None)
        if entry is not None:
            await entry[1].aclose()


async def _hold(manager: AbstractAsyncContextManager[T]) -> AsyncGenerator[T, None]:
    async with manager as resource:
        yield resource


class Gate:
    """A first come, first served semaphore that any number of loops and threads can share."""

    def __init__(self, places: int) -> None:
        self._free = places
        self._lock = threading.Lock()
        self._waiters: deque[concurrent.futures.Future[None]] = deque()

    async def __aenter__(self) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            turn: concurrent.futures.Future[None] = concurrent.futures.Future()
            self._waiters.append(turn)
        try:
            await asyncio.wrap_future(turn)
        except BaseException:
            if not turn.cancel():  # The place was already ours, so pass it on.
                self._leave()
            raise

    async def __aexit__(self, *exc_info: object) -> None:
        self._leave()

    def _leave(self) -> None:
        with self._lock:
            while self._waiters:
                turn = self._waiters.popleft()
                if turn.set_running_or_notify_cancel():
                    turn.set_result(None)
                    return
            self._free += 1


_background_loops: dict[int, asyncio.AbstractEventLoop] = {}
_background_lock = threading.Lock()


def background_loop() -> asyncio.AbstractEventLoop:
    """Return this process's private loop. It lasts, so that connections are reused between calls."""
    with _background_lock:
        if os.getpid() not in _background_loops:  # A forked child does not inherit the thread.
            loop = _background_loops[os.getpid()] = asyncio.new_event_loop()
            thread = threading.Thread(target=loop.run_forever, name="agency", daemon=True)
            thread.start()
            atexit.register(_stop_background_loop, loop, thread)
        return _background_loops[os.getpid()]


def _stop_background_loop(loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    if not thread.is_alive():
        return
    with suppress(TimeoutError):
        asyncio.run_coroutine_threadsafe(loop.shutdown_asyncgens(), loop).result(timeout=5)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def run_blocking(start: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run a coroutine on the background loop and wait for it. Ctrl-C cancels it."""
    loop = background_loop()
    if threading.current_thread().name == "agency":
        raise RuntimeError("respond_sync() was called from within another respond_sync(). Await respond().")
    ended = threading.Event()

    async def run() -> T:
        try:
            return await start()
        finally:
            ended.set()

    future = asyncio.run_coroutine_threadsafe(run(), loop)
    try:
        return future.result()
    except KeyboardInterrupt:
        future.cancel()
        ended.wait(timeout=5)
        raise
