"""Reading from the user, and letting them interrupt."""

import asyncio
import signal
import sys
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from agency._runtime.event_loops import cancel_and_wait


def piped_text() -> str:
    """Return what was piped in, or nothing if standard input is a terminal."""
    if sys.stdin.isatty():
        return ""
    return sys.stdin.buffer.read().decode("utf-8-sig", "replace").replace("\r\n", "\n").strip()


def read_line(prompt: str) -> str | None:
    """Return the next line that is not blank, or None at Ctrl-D. Ctrl-C abandons what has been typed.

    This blocks the event loop, so call it only when nothing else is running.
    """
    with suppress(ImportError):
        import readline  # noqa: F401  (importing it gives input() line editing)

    with on_ctrl_c(signal.default_int_handler):
        while True:
            try:
                if line := input(prompt).strip():
                    return line
            except KeyboardInterrupt:
                print("\n(Ctrl-D leaves)")
            except EOFError:
                print()
                return None


async def read_answer(prompt: str) -> str:
    """Ask on standard error, and return one line. It blocks the loop, so that work waits for the user.

    The end of input raises `EOFError`. Ctrl-C stops the run, as it would anywhere else.
    """
    try:
        with on_ctrl_c(signal.default_int_handler):
            print(prompt, end="", file=sys.stderr, flush=True)
            return input().strip()
    except KeyboardInterrupt:
        signal.raise_signal(signal.SIGINT)
        await asyncio.sleep(0)  # The cancellation lands here, before the run can make another call.
        raise EOFError from None


async def until_ctrl_c(work: Coroutine[Any, Any, object]) -> bool:
    """Await the work, and return whether it finished. Ctrl-C cancels the work alone."""
    loop = asyncio.get_running_loop()
    task = asyncio.create_task(work)
    try:
        with on_ctrl_c(lambda *_: loop.call_soon_threadsafe(task.cancel)):
            await asyncio.wait([task])
    finally:
        await cancel_and_wait(task)
    if not task.cancelled():
        task.result()
    return not task.cancelled()


@contextmanager
def on_ctrl_c(handler: Any) -> Iterator[None]:
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
