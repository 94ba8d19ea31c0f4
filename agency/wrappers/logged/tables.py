"""A log's tables, and deleting from them. The format is in docs/formats.md."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from agency._storage.database import Database
from agency._storage.sqlite import slices, transaction
from agency.errors import AgencyError
from agency.wrappers.logged.pieces import release_pieces

FORMAT, VERSION = "log", 1

_SCHEMA = """
CREATE TABLE IF NOT EXISTS log_turns (
    id TEXT PRIMARY KEY, started REAL NOT NULL, agent TEXT NOT NULL, conversation TEXT, user TEXT,
    copied_from TEXT, parent TEXT, seconds REAL, outcome TEXT NOT NULL, error TEXT
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS log_turns_by_conversation ON log_turns (conversation);
CREATE INDEX IF NOT EXISTS log_turns_by_user ON log_turns (user) WHERE user IS NOT NULL;
CREATE INDEX IF NOT EXISTS log_turns_by_parent ON log_turns (parent) WHERE parent IS NOT NULL;
CREATE TABLE IF NOT EXISTS log_calls (
    turn TEXT NOT NULL, started REAL NOT NULL, endpoint TEXT, record TEXT NOT NULL,
    body BLOB NOT NULL, result BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS log_calls_by_turn ON log_calls (turn, started);
CREATE TABLE IF NOT EXISTS log_pieces (hash TEXT PRIMARY KEY, uses INTEGER NOT NULL, data BLOB NOT NULL);
"""

# `family` has the turns whose ids the query in braces selects, and all the turns inside them.
FAMILY = """
WITH RECURSIVE family (id) AS (
    SELECT id FROM ({}) UNION SELECT log_turns.id FROM log_turns JOIN family ON parent = family.id
)
"""


def open_log(path: str | os.PathLike[str]) -> Database:
    return Database(path, FORMAT, VERSION, _SCHEMA)


def open_existing_log(path: str | os.PathLike[str]) -> Database:
    """Open a log, without making a file or adding tables to some other database."""
    file = Path(path).expanduser().resolve()
    if not file.is_file():
        raise AgencyError(f"There is no log at {file}.")
    try:
        with closing(sqlite3.connect(file)) as database:
            is_log = database.execute("SELECT 1 FROM sqlite_master WHERE name = 'log_turns'").fetchone()
    except sqlite3.DatabaseError as error:
        raise AgencyError(f"Cannot read the log {file}: {error}.") from None
    if not is_log:
        raise AgencyError(f"{file} is a database with no log in it.")
    return open_log(file)


def delete_turns(database: sqlite3.Connection, condition: str, values: Sequence[object]) -> Iterator[int]:
    """Delete the turns that meet a condition, and the turns inside them. Yield each transaction's count.

    Other processes cannot write during a transaction, so each is short, and the search comes before them.
    """
    chosen = [id for (id,) in database.execute(f"SELECT id FROM log_turns WHERE {condition}", values)]
    calls = "SELECT body, result FROM log_calls WHERE turn = ?"
    for some in slices(chosen):
        family = FAMILY.format(f"SELECT id FROM log_turns WHERE id IN ({','.join('?' * len(some))})")
        with transaction(database):
            ids = database.execute(f"{family} SELECT id FROM family", some).fetchall()
            texts = [text for id in ids for row in database.execute(calls, id) for text in row]
            release_pieces(database, texts)
            database.executemany("DELETE FROM log_calls WHERE turn = ?", ids).close()
            database.executemany("DELETE FROM log_turns WHERE id = ?", ids).close()
        yield len(ids)
