"""Writing a log on a thread, so that no call waits for it."""

import asyncio
import logging
import math
import os
import sqlite3
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from agency._calls.recorder import first_id_at
from agency._runtime.forks import after_fork
from agency._storage.sqlite import empty_wal
from agency.wrappers.logged.entries import Call, Entry, Rows
from agency.wrappers.logged.tables import delete_some_turns, open_log

logger = logging.getLogger("agency.wrappers.logged")

_GATHER_SECONDS = 0.05  # A transaction costs more than all the rest of an entry, so entries share one.
_SECONDS_BETWEEN_PRUNES = 600
_SECONDS_BETWEEN_WARNINGS = 60
_ENTRY_BYTES = 4096  # A guess at the memory of an entry without its body.
_MOST_BYTES_WAITING = 256 * 2**20
_MOST_BYTES_AT_ONCE = 8 * 2**20

_writers: "weakref.WeakValueDictionary[int, Writer]" = weakref.WeakValueDictionary()


class Writer:
    """Queues entries. While the file cannot be written they wait, up to a limit."""

    def __init__(self, path: str | os.PathLike[str], keep_days: float | None) -> None:
        self._database = open_log(path)
        self.path = self._database.path
        self._keep_days = keep_days
        self._next_prune = -math.inf
        self._next_warning: dict[str, float] = {}
        self._reset()
        after_fork(self, Writer._reset)
        _writers[id(self)] = self
        if keep_days is not None:
            self._schedule()

    def add(self, entry: Entry) -> None:
        size = _size(entry)
        with self._lock:
            has_room = self._bytes < _MOST_BYTES_WAITING
            if has_room:
                self._entries.append(entry)
                self._bytes += size
        if not has_room:
            self._warn("has fallen too far behind, and is leaving out calls")
        if not self._is_scheduled:
            self._schedule()

    async def flush(self) -> None:
        """Try once to write all that is queued."""
        with suppress(Exception):  # `_on_done` reports it.
            await asyncio.shield(asyncio.wrap_future(self._submit(gather=0)))

    async def aclose(self) -> None:
        await self.flush()
        await self._database.aclose()

    def _reset(self) -> None:
        self._lock = threading.RLock()  # The garbage collector may end a turn while its thread holds this.
        self._entries: deque[Entry] = deque()
        self._bytes = 0
        self._is_scheduled = False

    def _schedule(self) -> None:
        self._is_scheduled = True
        try:
            self._submit(gather=_GATHER_SECONDS)
        except RuntimeError as error:  # No thread could be started.
            self._note_failure(error)

    def _submit(self, *, gather: float) -> Future[None]:
        job = self._database.submit(lambda database: self._write_all(database, gather))
        job.add_done_callback(self._on_done)
        return job

    def _write_all(self, database: sqlite3.Connection, gather: float) -> None:
        time.sleep(gather)
        self._is_scheduled = False
        self._write_queued(database)
        if self._keep_days is not None and time.monotonic() >= self._next_prune:
            self._prune(database, first_id_at(time.time() - self._keep_days * 86_400))

    def _write_queued(self, database: sqlite3.Connection) -> None:
        left = len(self._entries)  # Later entries schedule a job of their own, so a flush always ends.
        while left:
            entries: list[Entry] = []
            size = 0
            while len(entries) < left and size < _MOST_BYTES_AT_ONCE:
                entries.append(self._entries.popleft())
                size += _size(entries[-1])
            try:
                self._rows(entries).write(database)
            except sqlite3.OperationalError:  # The file is locked or the disk is full, which may pass.
                self._entries.extendleft(reversed(entries))
                size = 0
                raise
            finally:
                with self._lock:
                    self._bytes -= size
            left -= len(entries)

    def _rows(self, entries: Sequence[Entry]) -> Rows:
        rows = Rows()
        for entry in entries:
            try:
                rows.add(entry)
            except Exception as error:  # A user's client may have returned anything.
                self._warn(f"has left out a call that it could not write ({type(error).__name__})")
        return rows

    def _prune(self, database: sqlite3.Connection, first_id_kept: str) -> None:
        has_deleted = False
        while delete_some_turns(database, "id < ?", [first_id_kept]):
            has_deleted = True
            self._write_queued(database)
        if has_deleted:
            empty_wal(database)
        self._next_prune = time.monotonic() + _SECONDS_BETWEEN_PRUNES

    def _on_done(self, job: Future[None]) -> None:
        if (error := job.exception()) is not None:
            self._note_failure(error)

    def _note_failure(self, error: BaseException) -> None:
        self._is_scheduled = False
        self._warn(f"cannot be written ({error}). The next call tries again")

    def _warn(self, problem: str) -> None:
        if time.monotonic() >= self._next_warning.get(problem, -math.inf):
            self._next_warning[problem] = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            logger.warning("The log %s %s.", self.path, problem)


async def flush_writers(path: Path | None) -> None:
    """Write what this process has queued for a file."""
    for reference in _writers.valuerefs():  # Unlike a loop over the values, this is safe among threads.
        if (writer := reference()) is not None and writer.path == path:
            await writer.flush()


def _size(entry: Entry) -> int:
    if isinstance(entry, Call) and isinstance(entry.body, bytes):
        return _ENTRY_BYTES + len(entry.body)
    return _ENTRY_BYTES
