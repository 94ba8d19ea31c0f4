"""Where `Cached` keeps its entries."""

import json
import math
import os
import threading
from collections import OrderedDict
from contextlib import aclosing
from pathlib import Path
from typing import Protocol
from urllib.parse import quote

from agency._runtime.event_loops import PerLoop
from agency._runtime.forks import after_fork
from agency._runtime.threads import in_pool
from agency._storage.files import write_atomically
from agency._storage.redis import REDIS_SCHEMES, AsyncRedis
from agency._util.checks import check_count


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
        self._reset()
        after_fork(self, MemoryCache._reset)

    def _reset(self) -> None:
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
        from agency.wrappers.cached.disk import DiskStore

        check_count("max_bytes", max_bytes)
        folder = Path(path).expanduser().absolute()
        self._open = lambda: aclosing(DiskStore(folder, max_bytes))
        self._stores: PerLoop[DiskStore] = PerLoop()

    async def get(self, key: str) -> str | None:
        """Return the value, or None if there is none."""
        async with self._stores.use(self._open) as store:
            return await store.get(key)

    async def set(self, key: str, value: str) -> None:
        """Store the value."""
        async with self._stores.use(self._open) as store:
            await store.set(key, value)

    async def aclose(self) -> None:
        """Close the database. The next use opens it again."""
        await self._stores.aclose()


class Recordings:
    """A cache to commit with your tests: a folder with a JSON file for each reply. Reading changes nothing.

    Args:
        path: The folder. It is made when the first reply is stored, readable by its owner only. Nothing is
            ever removed from it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = Path(path).expanduser().absolute()

    def __repr__(self) -> str:
        return f"Recordings({str(self._folder)!r})"

    async def get(self, key: str) -> str | None:
        """Return the value, or None if there is none."""
        try:
            return await in_pool(lambda: self._file(key).read_text(encoding="utf-8-sig"))
        except FileNotFoundError:
            return None

    async def set(self, key: str, value: str) -> None:
        """Store the value."""
        readable = json.dumps(json.loads(value), indent=1, ensure_ascii=False)
        await in_pool(lambda: write_atomically(self._file(key), f"{readable}\n"))

    def _file(self, key: str) -> Path:
        return self._folder / f"{quote(key, safe='')}.json"


class RedisCache:
    """A cache in Redis, which machines can share. It needs the `redis` extra.

    If Redis is down, `Cached` warns and calls go on.

    Args:
        url: Such as `redis://localhost:6379/0`.
    """

    def __init__(self, url: str) -> None:
        if not url.startswith(REDIS_SCHEMES):
            raise ValueError("RedisCache needs a URL such as redis://localhost:6379/0.")
        self._redis = AsyncRedis(url, feature="RedisCache", consequence="so nothing is cached")

    async def get(self, key: str) -> str | None:
        """Return the value, or None if there is none."""
        async with self._redis.connected() as client:
            value = await client.get(f"agency:cache:{key}")
        return None if value is None else str(value, "utf-8", "replace")

    async def set(self, key: str, value: str, *, ttl: float | None = None) -> None:
        """Store the value. Redis removes it after `ttl` seconds."""
        async with self._redis.connected() as client:
            await client.set(f"agency:cache:{key}", value, px=None if ttl is None else math.ceil(ttl * 1000))

    async def aclose(self) -> None:
        """Close this loop's connections. The next use opens new connections."""
        await self._redis.aclose()
