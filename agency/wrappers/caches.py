"""Where `Cached` keeps its entries."""

import os
import threading
from collections import OrderedDict
from pathlib import Path
from typing import Protocol

from agency._checks import check_count
from agency._loops import PerLoop


class Cache(Protocol):
    """A store of texts. A key is a hex digest, and a value is JSON."""

    async def get(self, key: str) -> str | None:
        """Return the value, or None if there is none."""
        ...

    async def set(self, key: str, value: str) -> None:
        """Store the value."""
        ...


class MemoryCache:
    """A cache in this process.

    Args:
        max_entries: Past this many, the least recently used entry goes.
    """

    def __init__(self, *, max_entries: int = 10_000) -> None:
        check_count("max_entries", max_entries)
        self._max_entries = max_entries
        self._entries: OrderedDict[str, str] = OrderedDict()
        self._lock = threading.Lock()

    async def get(self, key: str) -> str | None:
        """Return the value, or None if there is none."""
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    async def set(self, key: str, value: str) -> None:
        """Store the value."""
        with self._lock:
            self._entries[key] = value
            self._entries.move_to_end(key)
            if len(self._entries) > self._max_entries:
                self._entries.popitem(last=False)


class DiskCache:
    """A cache in a folder, which processes on one machine can share. Nothing in it is ever unpickled.

    Args:
        path: The folder. It is made on first use, readable by its owner only.
        max_bytes: Past about this size, the entries stored longest ago go.
    """

    def __init__(self, path: str | os.PathLike[str], *, max_bytes: int = 2**30) -> None:
        from agency.wrappers._disk import DiskStore

        check_count("max_bytes", max_bytes)
        folder = Path(path).expanduser().absolute()
        self._open = lambda: DiskStore(folder, max_bytes)
        self._stores: PerLoop[DiskStore] = PerLoop()

    async def get(self, key: str) -> str | None:
        """Return the value, or None if there is none."""
        store = await self._stores.get(self._open)
        return await store.get(key)

    async def set(self, key: str, value: str) -> None:
        """Store the value."""
        store = await self._stores.get(self._open)
        await store.set(key, value)

    async def aclose(self) -> None:
        """Close the database. The next use opens it again."""
        await self._stores.aclose()
