"""A small JSON document that its sharers update atomically: in memory, in a SQLite file, or in Redis.

Quotas and budgets keep their state in one, so each has a single algorithm for all three stores.
"""

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from agency.wrappers._redis import REDIS_SCHEMES

T = TypeVar("T")
State = dict[str, Any]
Change = Callable[[State, float], T]


class Ledger:
    """A ledger in this process. A change is a function of the state and the time, that edits the state."""

    def __init__(self) -> None:
        self._state: State = {}
        self._lock = threading.Lock()

    async def update(self, change: Change[T]) -> T:
        """Apply a change. It is applied even if the caller is cancelled meanwhile."""
        return self.update_blocking(change)

    def update_blocking(self, change: Change[T]) -> T:
        with self._lock:
            return change(self._state, time.monotonic())

    def update_later(self, change: Change[object]) -> None:
        """Apply a change, after those already asked for, without waiting or minding a failure."""
        self.update_blocking(change)

    async def caught_up(self) -> None:
        """Wait for the changes that have been asked for."""

    async def aclose(self) -> None:
        """Close any connection. The next change opens another."""


def open_ledger(store: str | os.PathLike[str] | None, key: str) -> Ledger:
    if store is None:
        return Ledger()
    from agency.wrappers._shared_ledgers import FileLedger, RedisLedger

    name = os.fspath(store)
    if name.startswith(REDIS_SCHEMES):
        return RedisLedger(key, name)
    if "://" in name or name in ("", ":memory:"):
        raise ValueError("store must be None, a file's path or a redis:// URL.")
    return FileLedger(key, Path(name).expanduser().absolute())
