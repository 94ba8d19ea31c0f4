"""Keeping the candidates of a race from each doing the same thing to the world."""

import asyncio
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Call:
    """A call of a tool that may have changed something. `result` is None if it failed."""

    key: str
    report: str
    result: str | None


@dataclass
class Race:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    calls: list[Call] = field(default_factory=list)


class Attempt:
    """One candidate with one prompt.

    From its first call with side effects until it fails, no other candidate makes such a call. If it
    passes, they are cancelled without having made one.
    """

    def __init__(self, race: Race) -> None:
        self._race = race
        self._has_lock = False
        self._inherited: list[Call] = []
        self._known = 0

    async def acquire(self) -> list[Call]:
        """Wait for the right to change things. Return the calls of failed attempts that are news to it."""
        if not self._has_lock:
            await self._race.lock.acquire()
            self._has_lock = True
        return self.catch_up()

    def catch_up(self) -> list[Call]:
        news = self._race.calls[self._known :]
        self._known += len(news)
        self._inherited += news
        return news

    def release(self) -> None:
        if self._has_lock:
            self._has_lock = False
            self._race.lock.release()

    def take_result(self, key: str) -> str | None:
        """Return what a failed attempt got from this very call. Each result stands in for one call."""
        for call in self._inherited:
            if call.key == key and call.result is not None:
                self._inherited.remove(call)
                return call.result
        return None

    def record(self, call: Call) -> None:
        self._race.calls.append(call)
        self._known += 1
