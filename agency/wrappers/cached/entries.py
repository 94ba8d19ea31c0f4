"""Reading and writing a cache's entries, so that neither a broken cache nor a slow one holds up a call."""

import asyncio
import json
import logging
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from agency._util.fields import without_unset
from agency.client import Reply
from agency.wrappers._base import close
from agency.wrappers.cached.stores import Cache, MemoryCache, Recordings, RedisCache
from agency.wrappers.cached.timeouts import QueueTimeout, ends_within

logger = logging.getLogger(__name__)

VERSION = 1

_COOLDOWN = 5.0
_MAX_UNWRITTEN = 20_000
_CLOSE_TIMEOUT = 5.0


@dataclass(frozen=True)
class _Write:
    """A write that is under way. A read of its key gets `text`."""

    text: str
    task: asyncio.Task[None]


class Entries:
    """The entries of one `Cached`, which passes on its own arguments."""

    def __init__(self, cache: Cache, *, ttl: float | None, timeout: float, replay_only: bool) -> None:
        self._cache = cache
        self._ttl = ttl
        self._timeout = timeout
        self._replay_only = replay_only
        self._reads = QueueTimeout(timeout)
        self._last_writes = QueueTimeout(_CLOSE_TIMEOUT)
        self._broken: set[str] = set()  # "read" or "written", from a warning until the outage ends.
        self._skip_reads_until = 0.0
        self._writes_are_slow_until = 0.0  # Until then, a call does not wait for its write.
        self._unwritten: dict[str, _Write] = {}

    async def read(self, key: str, *, today: str | None = None, rejected_before: float = 0) -> Reply | None:
        """Return the stored reply, or None. A reply from another day is a miss, except in a recording.

        So is a rejected reply, unless it was rejected before the given Unix time.
        """
        try:
            entry = await self._entry(key)
            if entry is None:
                return None
            if entry.get("rejected") and not self._replay_only and entry["time"] > rejected_before:
                return None
            is_recording = self._replay_only or isinstance(self._cache, Recordings)
            if today is not None and entry.get("today") != today and not is_recording:
                return None
            return Reply.from_dict(entry["reply"])
        except (ValueError, TypeError, KeyError, RecursionError):
            logger.warning("A damaged cache entry was taken as a miss.")
            return None

    async def write(
        self, key: str, reply: Reply, *, rejected: bool = False, today: str | None = None
    ) -> None:
        entry = {"version": VERSION, "time": time.time(), "reply": reply.to_dict()}
        await self._write(key, entry | without_unset(today=today, rejected=rejected))

    async def reject(self, key: str, *, today: str | None = None) -> None:
        """Make an entry a miss. Its reply is kept, so that `replay_only` can replay a recorded failure."""
        if not self._replay_only and (reply := await self.read(key)) is not None:
            await self.write(key, reply, rejected=True, today=today)

    async def aclose(self) -> None:
        loop = asyncio.get_running_loop()
        writes = {write.task for write in list(self._unwritten.values()) if write.task.get_loop() is loop}
        while writes:
            finished, writes = await asyncio.wait(writes, timeout=_CLOSE_TIMEOUT)
            if not finished:
                break
        await close(self._cache)

    async def _entry(self, key: str) -> dict[str, Any] | None:
        unwritten = self._unwritten.get(key)
        text = unwritten.text if unwritten else await self._get(key)
        entry: dict[str, Any] | None = None if text is None else json.loads(text)
        if entry is None or entry["version"] != VERSION:
            return None
        return None if self._ttl and time.time() - entry["time"] > self._ttl else entry

    async def _get(self, key: str) -> str | None:
        if time.monotonic() < self._skip_reads_until:
            return None
        try:
            if self._replay_only or type(self._cache) is MemoryCache:
                text = await self._cache.get(key)
            else:
                text = await self._get_in_time(key)
        except Exception as error:
            self._warn("read", error)
            return None
        self._broken.discard("read")
        return text

    async def _get_in_time(self, key: str) -> str | None:
        try:
            return await self._reads.run(self._cache.get(key))
        except TimeoutError:
            self._skip_reads_until = self._writes_are_slow_until = time.monotonic() + _COOLDOWN
            raise

    async def _write(self, key: str, entry: dict[str, Any]) -> None:
        """Wait briefly for the write, so that other processes see the entry. A slow write goes on alone."""
        try:
            text = json.dumps(entry)
        except (TypeError, ValueError) as error:
            return self._warn("written", error)
        if type(self._cache) is MemoryCache:
            return await self._cache.set(key, text)
        is_slow = time.monotonic() < self._writes_are_slow_until
        if is_slow and len(self._unwritten) >= _MAX_UNWRITTEN:
            return self._warn("written", TimeoutError(f"{_MAX_UNWRITTEN} entries are waiting"))
        task = asyncio.create_task(self._set_before_exit(key, text))
        self._unwritten[key] = _Write(text, task)
        task.add_done_callback(partial(self._forget_write, key))
        if not is_slow and not await ends_within(task, self._timeout / 4):
            self._writes_are_slow_until = time.monotonic() + _COOLDOWN
        return None

    def _forget_write(self, key: str, task: asyncio.Task[None]) -> None:
        write = self._unwritten.get(key)
        if write is not None and write.task is task:  # A newer write of the key may have begun.
            del self._unwritten[key]

    async def _set_before_exit(self, key: str, text: str) -> None:
        try:
            await self._set(key, text)
        except asyncio.CancelledError:  # `asyncio.run` is ending. The reply was paid for, so write it again.
            try:
                await self._last_writes.run(self._set(key, text))
            except TimeoutError as error:
                self._warn("written", error)
            raise

    async def _set(self, key: str, text: str) -> None:
        try:
            if isinstance(self._cache, RedisCache):  # The other caches bound their own size.
                await self._cache.set(key, text, ttl=self._ttl)
            else:
                await self._cache.set(key, text)
        except Exception as error:
            self._warn("written", error)
        else:
            if len(self._unwritten) <= 1:  # While other writes are waiting, the outage is not over.
                self._broken.discard("written")

    def _warn(self, action: str, error: Exception) -> None:
        """Warn once per outage, not once per call."""
        if action not in self._broken:
            self._broken.add(action)
            logger.warning("The cache cannot be %s, so calls go on without it: %r", action, error)
