"""A log's file and tables. The format is in docs/formats.md."""

import sqlite3
from contextlib import closing
from pathlib import Path

from agency._storage.database import Database, open_tables
from agency._storage.sqlite import empty_wal, file_id
from agency.errors import AgencyError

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
    batch_line TEXT, body BLOB NOT NULL, result BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS log_calls_by_turn ON log_calls (turn, started);
CREATE INDEX IF NOT EXISTS log_calls_by_line ON log_calls (batch_line) WHERE batch_line IS NOT NULL;
CREATE TABLE IF NOT EXISTS log_deletions (deleted REAL NOT NULL, owner TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS log_deletions_by_time ON log_deletions (deleted);
CREATE TABLE IF NOT EXISTS log_pieces (hash TEXT PRIMARY KEY, uses INTEGER NOT NULL, data BLOB NOT NULL);
"""

# `family` has the turns whose ids the query in braces selects, and all the turns inside them.
FAMILY = """
WITH RECURSIVE family (id) AS (
    SELECT id FROM ({}) UNION SELECT log_turns.id FROM log_turns JOIN family ON parent = family.id
)
"""


class LogFile:
    """A connection for writing, which goes on in a new file once the log has been removed or renamed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None
        self._id: int | None = None

    def connection(self) -> sqlite3.Connection:
        if file_id(self._path) != self._id:
            self.close()
        if self._connection is None:
            self._connection = open_tables(self._path, FORMAT, VERSION, _SCHEMA)
            self._id = file_id(self._path)
        return self._connection

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is None:
            return
        with closing(connection):
            if not self._path.exists():
                empty_wal(connection)  # A renamed file has left its latest calls in the -wal file.
            # A new log must not share these with the processes that still have the old log open.
            if not self._path.exists():
                for ending in ("-wal", "-shm"):
                    Path(f"{self._path}{ending}").unlink(missing_ok=True)


def create_log(path: Path) -> None:
    """Make what is missing of a log, or raise `AgencyError`."""
    Database(path, FORMAT, VERSION, _SCHEMA)


def open_existing_log(file: Path) -> Database:
    """Open a log, without making a file or adding tables to some other database."""
    if not file.is_file():
        raise AgencyError(f"There is no log at {file}.")
    try:
        with closing(sqlite3.connect(file)) as database:
            is_log = database.execute("SELECT 1 FROM sqlite_master WHERE name = 'log_turns'").fetchone()
    except sqlite3.DatabaseError as error:
        raise AgencyError(f"Cannot read the log {file}: {error}.") from None
    if not is_log:
        raise AgencyError(f"{file} is a database with no log in it.")
    return Database(file, FORMAT, VERSION, None)
