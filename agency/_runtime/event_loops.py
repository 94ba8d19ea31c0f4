"""Crossing between event loops and threads."""

import asyncio
import atexit
import inspect
import os
import sys
import threading
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from contextvars import ContextVar, Token
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from agency._runtime.workflows import refuse_in_workflow, refuse_io

T = TypeVar("T")


async def call_and_await(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's callback, which may be sync or async."""
    result = function(*arguments)
    return await result if inspect.isawaitable(result) else result


def restore(variable: ContextVar[T], token: Token[T]) -> None:
    """Reset a context variable, unless the garbage collector is closing its coroutine in another context."""
    try:  # noqa: SIM105  (this runs for each streamed piece, and `suppress` is slower)
        variable.reset(token)
    except ValueError:
        pass


async def cancel_and_wait(*tasks: asyncio.Future[Any]) -> None:
    """Stop tasks and let them finish their clean-up."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@contextmanager
def stray_cancellation_as_error() -> Iterator[None]:
    """Code that awaits a cancelled future raises `CancelledError`, though the job was not cancelled."""
    try:
        yield
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) is None or task.cancelling():
            raise
        raise RuntimeError("Something that was awaited had been cancelled.") from error


async def finish_despite_cancellation(work: Coroutine[Any, Any, None]) -> None:
    """Run a coroutine to its end, however often this task is cancelled. Then pass the cancellation on."""
    task = asyncio.create_task(work)
    cancellation = None
    while not task.done():
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError as error:
            cancellation = error
        except Exception:
            break
    if cancellation is not None:
        await cancel_and_wait(task)  # Retrieves the ended task's error, which asyncio would log.
        raise cancellation
    task.result()


@asynccontextmanager
async def in_background(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run a coroutine as a task until the block ends."""
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        await cancel_and_wait(task)


# The resources of each `PerLoop` that was garbage collected. When a resource is dropped, asyncio closes it in
# a new task, and a loop that is ending would destroy that task half done. So the resources are kept here
# until their loop ends and closes them itself, or until another resource is opened.
_abandoned: list[object] = []


class PerLoop(Generic[T]):
    """A resource, such as a connection pool, of which each event loop needs its own.

    A suspended async generator holds the resource open. `asyncio.run` finalises such generators, as does
    garbage collection, so the resource is closed on its own loop even if nobody calls `aclose`.

    Args:
        most_users: Returns how many `use` blocks may run at once on one loop. Further blocks wait.
    """

    def __init__(self, most_users: Callable[[], int] | None = None) -> None:
        self._most_users = most_users
        self._open: dict[asyncio.AbstractEventLoop, _Opened[T]] = {}
        weakref.finalize(self, _abandoned.append, self._open).atexit = False

    async def get(self, create: Callable[[], AbstractAsyncContextManager[T]]) -> T:
        """Return this loop's resource. Entering what `create` returns must not suspend."""
        return (await self._opened(create)).resource

    def use(self, create: Callable[[], AbstractAsyncContextManager[T]]) -> AbstractAsyncContextManager[T]:
        """Like `get`, but the resource stays open until the block ends."""
        return _Use(self, create)

    def current(self) -> T:
        """Return the resource of the `use` block that the caller is in."""
        return self._open[asyncio.get_running_loop()].resource

    async def aclose(self) -> None:
        """Close this loop's resource, now or when its last user leaves. The next use opens another."""
        loop = asyncio.get_running_loop()
        if (opened := self._open.get(loop)) is not None:
            opened.closing = True
            if not opened.users:
                await self._open.pop(loop).holder.aclose()

    async def _opened(self, create: Callable[[], AbstractAsyncContextManager[T]]) -> "_Opened[T]":
        loop = asyncio.get_running_loop()
        if loop not in self._open:
            refuse_io()
            _abandoned.clear()
            for ended in [other for other in list(self._open) if other.is_closed()]:
                self._open.pop(ended, None)
            holder = _hold(create())
            slots = None if self._most_users is None else asyncio.Semaphore(self._most_users())
            self._open[loop] = _Opened(await anext(holder), holder, slots)
        return self._open[loop]


@dataclass
class _Opened(Generic[T]):
    resource: T
    holder: AsyncGenerator[T, None]
    slots: asyncio.Semaphore | None
    users: int = 0  # This counts the users that wait for a slot too.
    closing: bool = False


class _Use(Generic[T]):
    """The block of `PerLoop.use`. Every call to a model enters one, and `asynccontextmanager` is slower."""

    def __init__(self, owner: PerLoop[T], create: Callable[[], AbstractAsyncContextManager[T]]) -> None:
        self._owner = owner
        self._create = create

    async def __aenter__(self) -> T:
        opened = self._opened = await self._owner._opened(self._create)  # noqa: SLF001
        opened.users += 1
        if opened.slots is not None:
            try:
                await opened.slots.acquire()
            except BaseException:
                await self._leave()
                raise
        return opened.resource

    async def __aexit__(self, *exc_info: object) -> None:
        if self._opened.slots is not None:
            self._opened.slots.release()
        await self._leave()

    async def _leave(self) -> None:
        self._opened.users -= 1
        if self._opened.closing and not self._opened.users:
            await self._owner.aclose()


async def _hold(manager: AbstractAsyncContextManager[T]) -> AsyncGenerator[T, None]:
    async with AsyncExitStack() as stack:
        # A loop that ends closes all the generators that it knows, at the same time. If the manager is itself
        # a generator, it would be closed twice, so it starts without the loop's hooks.
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
        try:
            resource = await stack.enter_async_context(manager)
        finally:
            sys.set_asyncgen_hooks(*hooks)
        yield resource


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
    refuse_in_workflow("respond_sync()", "Await respond().")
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
