"""A versioned SQLite database for async code."""

import os
import sqlite3
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from agency._runtime.worker import WorkerThread
from agency._storage.sqlite import connect, empty_wal, transaction
from agency.errors import AgencyError, newer_format

T = TypeVar("T")

_FORMATS = "CREATE TABLE IF NOT EXISTS formats (name TEXT PRIMARY KEY, version INTEGER NOT NULL);"


def file_or_none(path: str | os.PathLike[str] | None) -> str | os.PathLike[str] | None:
    """Return None for a database in memory, which SQLite's name ":memory:" also asks for."""
    return None if path is None or os.fspath(path) == ":memory:" else path


class Database:
    """One format's tables, in a file that other formats and processes may share, or in memory.

    All work is done in order, on one thread. With no `schema`, the tables must exist, and opening them writes
    nothing, so the file may be read-only or locked.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None, name: str, version: int, schema: str | None
    ) -> None:
        path = file_or_none(path)
        self.path = None if path is None else Path(path).expanduser().resolve()
        self._open_tables = reopen = partial(open_tables, self.path, name, version, schema)
        with self._reporting():
            connection = reopen()
        self._worker: WorkerThread[sqlite3.Connection]
        if path is None:
            # The data lives in this connection. It stays open until no worker or thread can use it again.
            def reuse() -> nullcontext[sqlite3.Connection]:
                return nullcontext(connection)

            weakref.finalize(reuse, connection.close)
            self._worker = WorkerThread("agency-database", reuse)
        else:
            connection.close()
            self._worker = WorkerThread("agency-database", lambda: closing(reopen()))

    async def execute(self, statement: str, *values: object) -> list[sqlite3.Row]:
        """Run one statement, and return its rows."""
        return await self.run(lambda connection: connection.execute(statement, values).fetchall())

    async def execute_many(self, statement: str, rows: Iterable[Any]) -> None:
        """Run one statement for each row, in one transaction."""
        # A cursor must not leave the thread: freeing it resets its statement, which may be in use again.
        await self.write(lambda connection: connection.executemany(statement, rows).close())

    async def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run a function that sees the database as it was at one moment."""

        def in_snapshot(connection: sqlite3.Connection) -> T:
            with connection:
                connection.execute("BEGIN")
                return work(connection)

        return await self.run(in_snapshot)

    def read_now(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Like `read`, for a constructor: it blocks, and reads only a file."""
        with self._reporting(), closing(self._open_tables()) as connection:
            connection.execute("BEGIN")
            return work(connection)

    async def write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run a function whose changes are made together or not at all."""

        def in_transaction(connection: sqlite3.Connection) -> T:
            with transaction(connection):
                return work(connection)

        return await self.run(in_transaction)

    async def erase_deleted(self) -> None:
        """Leave no copy on disk of the rows that have been deleted."""
        await self.run(empty_wal)

    async def aclose(self) -> None:
        """Close the file. The next use opens it again."""
        await self._worker.aclose()

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run a function that makes its own transactions."""
        with self._reporting():
            return await self._worker.run(work)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise AgencyError(f"Cannot use the database {self.path}: {error}.") from error


def open_tables(path: Path | None, name: str, version: int, schema: str | None) -> sqlite3.Connection:
    """Connect, refuse a newer version of the format, and create what is missing."""
    connection = connect(path, _FORMATS)
    try:
        connection.row_factory = sqlite3.Row
        if schema is not None:
            connection.execute("INSERT OR IGNORE INTO formats VALUES (?, ?)", (name, version))
        row = connection.execute("SELECT version FROM formats WHERE name = ?", (name,)).fetchone()
        found = row["version"] if row else version
        if found != version:
            raise newer_format(f"{path} ({name})", found, version)
        connection.executescript(schema or "")
    except BaseException:
        connection.close()
        raise
    return connection
