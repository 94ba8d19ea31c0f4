"""diskcache, without pickle and off the event loop."""

import asyncio
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

import diskcache

from agency._runtime.worker import WorkerThread
from agency._storage.breaker import CircuitBreaker
from agency._storage.private import make_private

_LOCK_TIMEOUT = 5.0
_LARGEST_ROW = 2**29
_LOCKED = "since another process holds its lock"


class _TextOnly(diskcache.Disk):  # type: ignore[misc]
    """Reads rows of plain text only. Unpickling would let whoever can write the folder run code."""

    def fetch(self, mode: int, filename: str | None, value: object, read: bool) -> str:
        if mode != diskcache.core.MODE_RAW or not isinstance(value, str):
            raise OSError("not a text entry")  # diskcache takes this error as a miss.
        return value


class _Cache(diskcache.Cache):  # type: ignore[misc]
    def __init__(self, folder: Path, max_bytes: int) -> None:
        try:
            super().__init__(
                folder,
                timeout=_LOCK_TIMEOUT,
                disk=_TextOnly,
                size_limit=max_bytes,
                disk_min_file_size=_LARGEST_ROW,  # A value in a file would be outside the transaction.
            )
        except BaseException:
            self.close()  # diskcache leaves a damaged database open.
            raise


class DiskStore:
    """The connections to a cache folder. Every call blocks, and diskcache ties a connection to its thread.

    Reads have a thread of their own, so that they do not queue behind a write that waits for SQLite's write
    lock. Opening a connection needs that lock too, so both threads share one circuit breaker.
    """

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._breaker = CircuitBreaker(f"The cache in {folder}", timeout=_LOCK_TIMEOUT)
        open_cache = partial(_open, folder, max_bytes, self._breaker)
        self._reader = WorkerThread("agency-cache", open_cache)
        self._writer = WorkerThread("agency-cache", open_cache)

    async def aclose(self) -> None:
        await asyncio.gather(self._reader.aclose(), self._writer.aclose())

    async def get(self, key: str) -> str | None:
        value: str | None = await self._reader.run(lambda cache: cache.get(key))
        return value

    async def set(self, key: str, value: str) -> None:
        def write(cache: _Cache) -> None:
            with self._breaker.guard(_LOCKED):
                cache.set(key, value)

        await self._writer.run(write)


def _open(folder: Path, max_bytes: int, breaker: CircuitBreaker) -> closing[_Cache]:
    make_private(path := folder / diskcache.core.DBNAME)
    # diskcache writes its settings as it opens, and would wait a minute for the lock.
    with breaker.guard(_LOCKED), closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT)) as database:
        database.execute("BEGIN IMMEDIATE")
    return closing(_Cache(folder, max_bytes))
