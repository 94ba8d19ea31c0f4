"""SQLite files that several processes share."""

import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from agency._storage.private import make_private

T = TypeVar("T")

_ROWS_AT_ONCE = 64  # Old releases of SQLite take 999 values in one statement.
_LOCK_TIMEOUT = 30.0
_EMPTYING_TIMEOUT = 1.0
# Without `secure_delete`, some builds of SQLite leave the text of a changed or deleted row in the file.
_SETTINGS = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON;"


def connect(path: Path | None, schema: str) -> sqlite3.Connection:
    """Open a file, or a database in memory, and create what is missing. One thread at a time may use it."""
    if path is not None:
        make_private(path)
    database = sqlite3.connect(
        path or ":memory:", timeout=_LOCK_TIMEOUT, isolation_level=None, check_same_thread=False
    )
    deadline = time.monotonic() + _LOCK_TIMEOUT
    while True:
        try:
            database.executescript(f"{_SETTINGS} {schema}")
            return database
        except sqlite3.Error as error:
            # Processes that switch a new file to WAL together are refused at once, whatever the timeout.
            if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                database.close()
                raise
            time.sleep(0.01)


def file_id(path: Path) -> int | None:
    """Return a number that changes when another file takes this path, or None if there is no file."""
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None


@contextmanager
def transaction(database: sqlite3.Connection) -> Iterator[sqlite3.Connection]:
    """Take the write lock at once, so that what is read stays true until the commit."""
    with database:
        database.execute("BEGIN IMMEDIATE")
        yield database


def insert_rows(database: sqlite3.Connection, statement: str, rows: Sequence[Sequence[Any]]) -> None:
    """Run an `INSERT ... VALUES {}` for many rows at a time.

    `executemany` gives up the GIL for each row, and then waits for it behind a busy event loop.
    """
    for some in slices(rows):
        marks = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
        database.execute(statement.format(marks), [value for row in some for value in row]).close()


def slices(rows: Sequence[T]) -> Iterator[Sequence[T]]:
    """Yield as many rows at a time as one statement can take."""
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        yield rows[start : start + _ROWS_AT_ONCE]


def empty_wal(database: sqlite3.Connection) -> None:
    """Empty the write-ahead log, which has copies of deleted rows.

    Writers wait meanwhile, so this gives up if another connection stays in a transaction for a second.
    """
    database.execute(f"PRAGMA busy_timeout = {_EMPTYING_TIMEOUT * 1000:.0f}")
    try:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    finally:
        database.execute(f"PRAGMA busy_timeout = {_LOCK_TIMEOUT * 1000:.0f}")
