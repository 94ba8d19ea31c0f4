"""What one attempt at a request must know of the others.

Racing candidates are judged one at a time, under a lock, so no verdict is paid for after one has passed.
The calls with side effects of an attempt that failed are shown to every agent that works after it.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass


class Attempt:
    """One agent's work with one prompt, up to the judge's verdict."""

    def __init__(self, lock: asyncio.Lock) -> None:
        self.has_failed = False
        self._lock = lock
        self._has_lock = False

    async def acquire(self) -> None:
        self._has_lock = await self._lock.acquire()

    def fail(self) -> None:
        self.has_failed = True
        if self._has_lock:
            self._has_lock = False
            self._lock.release()


@dataclass(frozen=True, eq=False)
class Call:
    """A call of a tool that may have changed something.

    Attributes:
        key: Is the same for calls of one tool with the same arguments.
        report: The call and its outcome, as a transcript has them.
        result: The tool's result, or None if the call failed.
        attempts: The attempt of the agent that made the call, and the attempts of that agent's callers.
        code: The Python that the call ran without an error, or "".
    """

    key: str
    report: str
    result: str | None
    attempts: Sequence[Attempt]
    code: str

    @property
    def is_left_over(self) -> bool:
        """Whether the call was part of an attempt that failed."""
        return any(attempt.has_failed for attempt in self.attempts)
