"""Reading and writing texts by key, in a SQLite file, Redis or PostgreSQL. Every call blocks."""

import re
import sqlite3
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from pathlib import Path
from typing import Protocol

from agency._storage.breaker import CircuitBreaker
from agency._storage.postgres import CONNECT_TIMEOUT, Postgres
from agency._storage.redis import RedisFailures, redis_options
from agency._storage.sqlite import connect, file_id, transaction
from agency._util.checks import import_extra
from agency.errors import AgencyError, TransientError

Stored = str | bytes | None
# Takes a key, its stored text and the store's time. Returns the new text, or None to write nothing.
Edit = Callable[[str, Stored, float], str | None]

_SCHEMA = "CREATE TABLE IF NOT EXISTS ledger (key TEXT PRIMARY KEY, document TEXT NOT NULL)"
_UPSERT = "INSERT INTO ledger VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET document = excluded.document"

_REDIS_PREFIX = "agency:"
_KEYS_PER_SCAN = 1000
# ARGV has each key's expected text and then its new text. All reads come first, so an error writes nothing.
_SET_IF_UNCHANGED = """
local conflicts = {}
for n, key in ipairs(KEYS) do
    conflicts[n] = (redis.call('GET', key) or '') == ARGV[2 * n - 1] and 0 or 1
end
for n, key in ipairs(KEYS) do
    if conflicts[n] == 0 then redis.call('SET', key, ARGV[2 * n]) end
end
return conflicts
"""

_POSTGRES_SCHEMA = """
CREATE TABLE IF NOT EXISTS agency_ledger (
    key TEXT PRIMARY KEY, document TEXT NOT NULL, revision BIGINT NOT NULL
)
"""
_READ_WITH_TIME = """
SELECT key, document, coalesce(revision, 0), extract(epoch FROM statement_timestamp())::float8
FROM unnest(%b::text[]) AS wanted (key) LEFT JOIN agency_ledger USING (key)
"""
# Every process locks the rows in the order of their keys, so two writes cannot deadlock.
_WRITE_IF_UNCHANGED = """
WITH edits AS (
    SELECT * FROM unnest(%b::text[], %b::text[], %b::bigint[]) AS edit (key, document, revision)
), written AS (
    INSERT INTO agency_ledger AS stored SELECT * FROM edits ORDER BY key
    ON CONFLICT (key) DO UPDATE SET document = excluded.document, revision = excluded.revision
    WHERE stored.revision = excluded.revision - 1
    RETURNING key
)
SELECT key FROM edits EXCEPT SELECT key FROM written
"""


class Database(Protocol):
    """One connection, which opens when it is needed. One thread at a time may use it.

    Attributes:
        where: The file or the server, for messages.
        may_lose_writes: Whether a write that succeeded may later be missing.
        is_in_doubt: Whether the last `update` failed without saying if its writes took effect.
    """

    where: str
    may_lose_writes: bool
    is_in_doubt: bool

    def update(self, keys: Sequence[str], edit: Edit) -> Collection[str]:
        """Edit each key atomically. Return the keys left unwritten, because another process came first."""

    def read_all(self, prefix: str) -> dict[str, Stored]:
        """Return the text of each key that starts with the prefix. No file is created or changed."""

    def close(self) -> None:
        """Close the connection. The next use opens another."""


class FileDatabase:
    may_lose_writes = False
    is_in_doubt = False

    def __init__(self, path: Path) -> None:
        self.where = str(path)
        self._path = path
        self._connection: sqlite3.Connection | None = None
        self._file_id: int | None = None

    def update(self, keys: Sequence[str], edit: Edit) -> Collection[str]:
        try:
            with transaction(self._connect()) as connection:
                now = time.time()
                for key in keys:
                    row = connection.execute("SELECT document FROM ledger WHERE key = ?", [key]).fetchone()
                    if (text := edit(key, row and row[0], now)) is not None:
                        connection.execute(_UPSERT, [key, text])
        except (sqlite3.Error, OSError) as error:
            raise AgencyError(
                f"Cannot use {self.where} to keep a limit, so no call is made: {error}"
            ) from None
        return ()

    def read_all(self, prefix: str) -> dict[str, Stored]:
        query = "SELECT key, document FROM ledger WHERE substr(key, 1, ?) = ?"
        try:
            if not self._path.exists():
                raise AgencyError(f"Cannot read the limits in {self.where}: there is no such file.")
            with closing(sqlite3.connect(f"{self._path.as_uri()}?mode=rw", uri=True)) as connection:
                return dict(connection.execute(query, [len(prefix), prefix]))
        except (sqlite3.Error, OSError) as error:
            raise AgencyError(f"Cannot read the limits in {self.where}: {error}") from None

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _connect(self) -> sqlite3.Connection:
        """Return a connection to the file that is at the path now. An earlier file may have been deleted."""
        if self._connection is None or file_id(self._path) != self._file_id:
            self.close()
            self._connection = connect(self._path, _SCHEMA)
            self._file_id = file_id(self._path)
        return self._connection


class RedisDatabase:
    may_lose_writes = True

    def __init__(self, url: str) -> None:
        self._redis = import_extra("redis", extra="redis", feature="A redis:// store")
        self._client = self._redis.Redis.from_url(url, **redis_options())
        self._failures = RedisFailures(self._redis, url)
        self.where = self._failures.where
        self.is_in_doubt = False

    def update(self, keys: Sequence[str], edit: Edit) -> Collection[str]:
        self.is_in_doubt = False
        with self._failures.guard("so no call is made"):
            reads = self._client.pipeline(transaction=False).mget([_REDIS_PREFIX + key for key in keys])
            # The server's clock, since the machines of a fleet disagree about the time.
            texts, (seconds, micros) = reads.time().execute()
            edits = {}
            for key, stored in zip(keys, texts, strict=True):
                if (text := edit(key, stored, seconds + micros / 1e6)) is not None:
                    edits[key] = (stored or b"", text)
            return self._set_if_unchanged(edits) if edits else ()

    def read_all(self, prefix: str) -> dict[str, Stored]:
        pattern = re.sub(r"[\\*?\[\]]", r"\\\g<0>", _REDIS_PREFIX + prefix) + "*"
        found: dict[bytes | str, Stored] = {}
        with self._failures.guard("so its limits cannot be read"):
            cursor = None
            while cursor != 0:
                cursor, names = self._client.scan(cursor or 0, match=pattern, count=_KEYS_PER_SCAN)
                if names:
                    found.update(zip(names, self._client.mget(names), strict=True))
        decode = self._client.get_encoder().decode
        return {decode(name, force=True).removeprefix(_REDIS_PREFIX): text for name, text in found.items()}

    def close(self) -> None:
        self._client.close()

    def _set_if_unchanged(self, edits: dict[str, tuple[str | bytes, str]]) -> Collection[str]:
        names = [_REDIS_PREFIX + key for key in edits]
        texts = [text for old_and_new in edits.values() for text in old_and_new]
        try:
            conflicts = self._client.eval(_SET_IF_UNCHANGED, len(names), *names, *texts)
        except (self._redis.ConnectionError, self._redis.TimeoutError):
            self.is_in_doubt = True
            raise
        return {key for key, has_conflict in zip(edits, conflicts, strict=True) if has_conflict}


class PostgresDatabase:
    """An update is two statements, with no transaction around them, so a frozen process holds no lock."""

    may_lose_writes = True  # The copy that takes over from a failed server may lack the last writes.

    def __init__(self, url: str) -> None:
        self._postgres = Postgres(url, "ledger", 1, _POSTGRES_SCHEMA)
        self.where = self._postgres.where
        self._breaker = CircuitBreaker(self.where, timeout=CONNECT_TIMEOUT)
        self.is_in_doubt = False

    def update(self, keys: Sequence[str], edit: Edit) -> Collection[str]:
        self.is_in_doubt = False
        with self._breaker.guard("so no call is made"):
            # Reading also replaces a connection that has died while idle, so the write gets a live one.
            rows = self._postgres.execute_repeatable(_READ_WITH_TIME, [list(keys)])
            edits = [
                (key, text, revision + 1)
                for key, stored, revision, now in rows
                if (text := edit(key, stored, now)) is not None
            ]
            return self._write_if_unchanged(edits) if edits else ()

    def read_all(self, prefix: str) -> dict[str, Stored]:
        query = "SELECT key, document FROM agency_ledger WHERE starts_with(key, %s)"
        return dict(self._postgres.execute_repeatable(query, [prefix]))

    def close(self) -> None:
        self._postgres.close()

    def _write_if_unchanged(self, edits: list[tuple[str, str, int]]) -> Collection[str]:
        columns = [list(column) for column in zip(*edits, strict=True)]
        try:
            return {key for (key,) in self._postgres.execute(_WRITE_IF_UNCHANGED, columns)}
        except TransientError:
            self.is_in_doubt = True
            raise
