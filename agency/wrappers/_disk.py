"""diskcache, without pickle and off the event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import diskcache

from agency._sqlite import make_private

_LOCK_TIMEOUT = 5.0
_LARGEST_ROW = 2**29


class _TextOnly(diskcache.Disk):  # type: ignore[misc]
    """Reads rows of plain text only. Unpickling would let whoever can write the folder run code."""

    def fetch(self, mode: int, filename: str | None, value: object, read: bool) -> str:
        if mode != diskcache.core.MODE_RAW or not isinstance(value, str):
            raise OSError("not a text entry")  # diskcache takes this as a miss.
        return value


class DiskStore:
    """One connection to a cache folder, on a thread of its own, since every call blocks."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="agency-cache")
        self._cache: diskcache.Cache | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        # SQLite connections close only on their own thread, and a pool takes no work at interpreter exit.
        try:
            closed = self._thread.submit(lambda: self._cache is not None and self._cache.close())
        except RuntimeError:
            return
        self._thread.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(closed))

    async def get(self, key: str) -> str | None:
        return await asyncio.wrap_future(self._thread.submit(lambda: self._opened().get(key)))

    async def set(self, key: str, value: str) -> None:
        await asyncio.wrap_future(self._thread.submit(lambda: self._opened().set(key, value)))

    def _opened(self) -> diskcache.Cache:
        if self._cache is None:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            make_private(self._folder / diskcache.core.DBNAME)
            self._cache = diskcache.Cache(
                self._folder,
                timeout=_LOCK_TIMEOUT,
                disk=_TextOnly,
                size_limit=self._max_bytes,
                disk_min_file_size=_LARGEST_ROW,  # Side files would be outside SQLite's transactions.
            )
        return self._cache
