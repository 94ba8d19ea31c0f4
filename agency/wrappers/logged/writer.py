"""Writing a log on a thread, so that no call waits for it."""

import asyncio
import logging
import math
import os
import sqlite3
import threading
import time
import weakref
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from agency._calls.recorder import first_id_at
from agency._runtime.forks import after_fork
from agency._runtime.worker import WorkerThread
from agency._storage.sqlite import empty_wal
from agency.wrappers.logged.deletions import delete_turns
from agency.wrappers.logged.entries import Entry, write_entries
from agency.wrappers.logged.pieces import NewPieces
from agency.wrappers.logged.tables import LogFile, create_log

logger = logging.getLogger("agency.wrappers.logged")

_GATHER_SECONDS = 0.05  # A transaction costs more than all the rest of an entry, so entries share one.
_SECONDS_BETWEEN_PRUNES = 600
_SECONDS_BETWEEN_WARNINGS = 60
_ENTRY_BYTES = 4096  # A guess at the memory of an entry without its pieces.
_MOST_BYTES_WAITING = 256 * 2**20
_ENTRIES_AT_ONCE = 512  # Other processes cannot write during a transaction.

_writers: "weakref.WeakValueDictionary[int, Writer]" = weakref.WeakValueDictionary()


@dataclass
class _Batch:
    """Entries that wait together, with the pieces of their texts and the bytes that they take."""

    entries: list[Entry] = field(default_factory=list)
    pieces: NewPieces = field(default_factory=NewPieces)
    size: int = 0


class Writer:
    """Queues entries. While the file cannot be written they wait, up to a limit."""

    def __init__(self, path: str | os.PathLike[str], keep_days: float | None) -> None:
        self.path = file = Path(path).expanduser().resolve()
        create_log(file)
        self._worker = WorkerThread("agency-log", lambda: closing(LogFile(file)))
        self._keep_days = keep_days
        self._next_prune = -math.inf
        self._next_warning: dict[str, float] = {}
        self._reset()
        after_fork(self, Writer._reset)
        _writers[id(self)] = self
        if keep_days is not None:
            self._schedule()

    def add(self, entry: Entry, pieces: NewPieces | None = None) -> None:
        with self._lock:
            has_room = self._gathering.size + self._writing.size < _MOST_BYTES_WAITING
            if has_room:
                self._gathering.entries.append(entry)
                self._gathering.size += _ENTRY_BYTES + (
                    self._gathering.pieces.absorb(pieces) if pieces else 0
                )
        if not has_room:
            self.warn("has fallen too far behind, and is leaving out calls")
        if not self._is_scheduled:
            self._schedule()

    def warn(self, problem: str) -> None:
        if time.monotonic() >= self._next_warning.get(problem, -math.inf):
            self._next_warning[problem] = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            logger.warning("The log %s %s.", self.path, problem)

    async def flush(self) -> None:
        """Try once to write all that is queued."""
        with suppress(Exception):  # `_on_done` reports it.
            await asyncio.shield(asyncio.wrap_future(self._submit(gather=0)))

    async def aclose(self) -> None:
        await self.flush()
        await self._worker.aclose()

    def _reset(self) -> None:
        self._lock = threading.RLock()  # The garbage collector may end a turn while its thread holds this.
        self._gathering, self._writing = _Batch(), _Batch()
        self._is_scheduled = False

    def _schedule(self) -> None:
        self._is_scheduled = True
        try:
            self._submit(gather=_GATHER_SECONDS)
        except RuntimeError as error:  # No thread could be started.
            self._note_failure(error)

    def _submit(self, *, gather: float) -> Future[None]:
        job = self._worker.submit(lambda file: self._write_all(file, gather))
        job.add_done_callback(self._on_done)
        return job

    def _write_all(self, file: LogFile, gather: float) -> None:
        time.sleep(gather)
        self._is_scheduled = False
        database = file.connection()
        self._write_queued(database)
        if self._keep_days is not None and time.monotonic() >= self._next_prune:
            self._prune(database, first_id_at(time.time() - self._keep_days * 86_400))

    def _write_queued(self, database: sqlite3.Connection) -> None:
        """Write what a failure has left, and then what has gathered. Later entries get a job of their own."""
        self._write_batch(database)
        with self._lock:
            self._writing, self._gathering = self._gathering, _Batch()
        self._write_batch(database)

    def _write_batch(self, database: sqlite3.Connection) -> None:
        entries = self._writing.entries
        while entries:
            try:
                write_entries(database, entries[:_ENTRIES_AT_ONCE], self._writing.pieces)
            except sqlite3.OperationalError:  # The file is locked or the disk is full, which may pass.
                raise
            except Exception as error:
                self.warn(f"has left out calls that it could not write ({error})")
            del entries[:_ENTRIES_AT_ONCE]
        self._writing = _Batch()

    def _prune(self, database: sqlite3.Connection, first_id_kept: str) -> None:
        has_deleted = False
        for _ in delete_turns(database, "id < ?", [first_id_kept]):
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
        self.warn(f"cannot be written ({error}). The next call tries again")


async def flush_writers(path: Path) -> None:
    """Write what this process has queued for a file."""
    for reference in _writers.valuerefs():  # Unlike a loop over the values, this is safe among threads.
        if (writer := reference()) is not None and writer.path == path:
            await writer.flush()
