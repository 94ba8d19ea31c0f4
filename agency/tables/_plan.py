"""Which rows are done and which are to do. They are kept in a temporary database, so memory stays level."""

import asyncio
import json
import os
import pickle
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from agency._runtime.event_loops import finish_despite_cancellation
from agency._runtime.threads import start_thread
from agency._util.text import digest
from agency.tables._answers import Record
from agency.tables._inputs import Row
from agency.tables._output import Output

T = TypeVar("T")

# `rows` is the input. Its columns `old_*` are what release 0.2 made of a row, and `old_prompt` is null where
# that prompt is the same as today's. `failure` is an earlier run's error, in a row that is not asked again.
# `earlier` has the stored answers that no row has taken yet, and `failures` the stored errors.
# `stale` has the output's answers that no row took.
_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE rows (
    position INTEGER PRIMARY KEY, key TEXT UNIQUE, hash TEXT, prompt TEXT, file BLOB, error TEXT,
    old_key TEXT, old_hash TEXT, old_prompt TEXT, cells BLOB, record TEXT, failure TEXT
);
CREATE TABLE earlier (hash TEXT, is_old INTEGER, key TEXT, record TEXT);
CREATE TABLE stale (record TEXT);
CREATE TABLE failures (hash TEXT PRIMARY KEY, record TEXT);
CREATE INDEX earlier_by_hash ON earlier (hash, is_old, key);
"""
_PAGE = 200


@dataclass(frozen=True)
class PendingRow:
    """A row to do.

    Attributes:
        position: Its place in the input, from 1.
        hash: The hash of all that is asked: the agent's messages, the schema, the prompt and any file.
        is_old: Whether the prompt is that of release 0.2, and differs from today's.
    """

    position: int
    row: Row
    hash: str
    is_old: bool = False


class Plan:
    """The input's rows, each with its answer if it has one. Call `add_rows`, and then `match`.

    Attributes:
        total: The number of rows.
        done: The number of rows that had an answer before this run.
        to_do: The number of rows within the limit that had no answer.
        stale: The number of earlier answers that no row asks for any more.
        models: How many of the answers each model gave. Answers of release 0.2 are counted under "".
        mean_size: The mean bytes of a row's request: what is shared, its prompt, and its file in base64.
        is_intact: False once the database has failed, after which the database may lack answers.
    """

    def __init__(self) -> None:
        # One thread at a time uses it: the event loop's, or that of `in_thread`.
        self._database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._database.row_factory = sqlite3.Row
        self._database.executescript(_SCHEMA + "BEGIN;")
        self._is_cancelled = False
        self.total = self.done = self.to_do = self.stale = self._limit = 0
        self.models: Counter[str] = Counter()
        self.mean_size = 0.0
        self.is_intact = True

    def close(self) -> None:
        self._database.close()

    async def in_thread(self, work: Callable[[], T]) -> T:
        """Await work that goes through all the rows. A cancellation stops it at its next row."""
        future = asyncio.wrap_future(start_thread(work))
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            self._is_cancelled = True
            # The thread must not outlive the output's lock.
            await finish_despite_cancellation(_ended(future))
            raise

    def pending_rows(self) -> Iterator[PendingRow]:
        for row in self._unanswered(self._limit):
            yield PendingRow(row["position"], _row(row, row["prompt"]), row["hash"])

    def with_old_prompt(self, pending: PendingRow) -> PendingRow | None:
        """Return the row with the prompt that release 0.2 made of it, or None if that prompt is today's."""
        row = self._database.execute("SELECT * FROM rows WHERE position = ?", (pending.position,)).fetchone()
        if row["old_prompt"] is None:
            return None
        return PendingRow(pending.position, _row(row, row["old_prompt"]), row["old_hash"], is_old=True)

    def keys_with_old_answers(self) -> list[str | int]:
        """Return the keys of the rows whose answer is to a prompt that only release 0.2 would make."""
        statement = "SELECT key, hash, record FROM rows WHERE old_prompt NOT NULL AND record NOT NULL"
        rows = self._database.execute(statement)
        return [
            json.loads(key)
            for key, request_hash, record in rows
            if json.loads(record)["hash"] != request_hash
        ]

    def unanswered_row(self, key: str | int, request_hash: str, *, is_old: bool) -> PendingRow | None:
        """Return the row that a worker's answer is for.

        That is the row with this key, if it still has this hash. Otherwise it is any unanswered row with this
        hash, since rows may have moved in the input.

        With `is_old`, the key and the hash are those that release 0.2 gave the row.
        """
        select = self._select_by_hash(is_old=is_old)
        own = f"{select} AND {'old_key' if is_old else 'key'} = ?"
        found = self._database.execute(own, (request_hash, json.dumps(key))).fetchone()
        if found is None:
            found = self._database.execute(
                f"{select} AND (record IS NULL) = 1 LIMIT 1", (request_hash,)
            ).fetchone()
        if found is None or found["record"]:
            return None
        return PendingRow(
            found["position"], _row(found, ""), request_hash, is_old=request_hash != found["hash"]
        )

    def asks(self, request_hash: str, *, is_old: bool) -> bool:
        """Whether any row has this hash."""
        statement = f"{self._select_by_hash(is_old=is_old)} LIMIT 1"
        return self._database.execute(statement, (request_hash,)).fetchone() is not None

    def add(self, position: int, record: Record) -> None:
        statement = "UPDATE rows SET record = ? WHERE position = ?"
        try:
            self._database.execute(statement, (json.dumps(record), position))
        except sqlite3.DatabaseError:
            self.is_intact = False
            raise

    def records(self) -> Iterator[Record]:
        """Yield each row's record, in the input's order. A row that was not asked has an empty record."""
        rows = self._database.execute("SELECT coalesce(record, failure) FROM rows ORDER BY position")
        for (record,) in self._until_cancelled(rows):
            yield json.loads(record or "{}")

    def rows(self) -> Iterator[tuple[dict[str, Any], Record]]:
        """Like `records`, with the input's cells before each."""
        rows = self._database.execute("SELECT cells, coalesce(record, failure) FROM rows ORDER BY position")
        for cells, record in self._until_cancelled(rows):
            yield pickle.loads(cells), json.loads(record or "{}")

    def _until_cancelled(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            if self._is_cancelled:
                raise asyncio.CancelledError
            yield item

    def _unanswered(self, last: int) -> Iterator[sqlite3.Row]:
        statement = """
            SELECT * FROM rows WHERE position > ? AND position <= ? AND record IS NULL
            ORDER BY position LIMIT ?
        """
        position = 0
        while page := self._database.execute(statement, (position, last, _PAGE)).fetchall():
            position = page[-1]["position"]
            yield from page

    def _select_by_hash(self, *, is_old: bool) -> str:
        """Return the start of a query, and create its indexes. Only runs on Temporal need them."""
        column = "old_hash" if is_old else "hash"
        self._database.execute(f"CREATE INDEX IF NOT EXISTS by_{column} ON rows ({column}, record IS NULL)")
        if is_old:
            self._database.execute("CREATE INDEX IF NOT EXISTS by_old_key ON rows (old_hash, old_key)")
        return f"SELECT * FROM rows WHERE {column} = ?"

    def add_rows(self, rows: Iterable[Row], shared: str) -> None:
        """Read the input. `shared` is what is asked of every row besides its prompt."""
        for position, row in enumerate(self._until_cancelled(rows), start=1):
            self.total = position
            request_hash, file = digest(shared, row.prompt, row.file_hash), row.file and os.fsencode(row.file)
            size = (
                len(shared) + len(row.prompt.encode()) + (row.file.stat().st_size * 4 / 3 if row.file else 0)
            )
            self.mean_size += (size - self.mean_size) / position
            old_prompt = None if row.old_prompt == row.prompt else row.old_prompt
            old_hash = request_hash if old_prompt is None else digest(shared, old_prompt, row.file_hash)
            values = (position, json.dumps(row.key), request_hash, row.prompt, file, row.error)
            try:
                self._database.execute(
                    "INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL, NULL)",
                    (*values, json.dumps(row.old_key), old_hash, old_prompt, pickle.dumps(row.cells)),
                )
            except sqlite3.IntegrityError:
                raise ValueError(
                    f"Two rows have the key {row.key!r}. Choose another column as the key, or none."
                ) from None

    def match(self, outputs: Sequence[Output], unused: Iterable[Record], limit: int | None) -> None:
        """Give each stored answer to a row with the same hash: first by its key, and then to any such row.

        An answer that names no model is from release 0.2, and also fits a row that 0.2 read that way.
        The `unused` answers, to rows that an earlier input lacked, come last. Only rows up to `limit` are
        then to do.
        """
        key_column = "old_key"  # Release 0.2's keys, unless a record shows that a later release wrote it.
        stored = ((output, record) for output in outputs for record in output.read())
        for output, record in self._until_cancelled(stored):
            if "model" in record:
                key_column = "key"
            if record.get("error"):
                failure = record["hash"], json.dumps(record)
                self._database.execute("REPLACE INTO failures VALUES (?, ?)", failure)
            else:
                values = _earlier(record)
                if output is not outputs[0]:  # After a kill, the output may have the journal's answers too.
                    statement = "DELETE FROM earlier WHERE hash = ? AND is_old = ? AND key = ?"
                    self._database.execute(statement, values[:3])
                self._database.execute("INSERT INTO earlier VALUES (?, ?, ?, ?)", values)
        self._take_all_answers(key_column)
        self.stale = self._count("earlier")
        # The output's cells were decoded with this job's schema, and may be wrong if another schema wrote
        # them. A hash covers the schema, so one matching row proves that the stale answers are safe to keep.
        if self._count("rows WHERE record IS NOT NULL"):
            self._database.execute("INSERT INTO stale SELECT record FROM earlier")
        self._database.execute("DELETE FROM earlier")
        values_of_unused = map(_earlier, self._until_cancelled(unused))
        self._database.executemany("INSERT INTO earlier VALUES (?, ?, ?, ?)", values_of_unused)
        self._take_all_answers("key")
        self._limit = self.total if limit is None else min(limit, self.total)
        self._keep_failures_past_the_limit()
        self.done = self._count("rows WHERE record IS NOT NULL")
        self.to_do = self._count("rows WHERE record IS NULL AND position <= ?", self._limit)

    def unused_records(self) -> Iterator[Record]:
        """Yield the answers that no row asks for now, but that the rows of a later input may."""
        rows = self._database.execute("SELECT record FROM earlier UNION ALL SELECT record FROM stale")
        records = (json.loads(record) for (record,) in self._until_cancelled(rows))
        return (record for record in records if "value" in record)

    def _take_all_answers(self, key_column: str) -> None:
        for column in (key_column, None):
            # `is_old` is named in both conditions, so that SQLite can use the index as far as `key`.
            self._take_answers("hash = :hash AND is_old IN (0, 1)", column)
            self._take_answers("hash = :old_hash AND is_old = 1", column)

    def _keep_failures_past_the_limit(self) -> None:
        statement = """
            SELECT position, key, failures.record FROM rows JOIN failures USING (hash)
            WHERE position > ? AND rows.record IS NULL
        """
        for position, key, failure in self._database.execute(statement, (self._limit,)):
            record = {"usd": None, "model": None} | json.loads(failure) | {"key": json.loads(key)}
            values = json.dumps(record), position
            self._database.execute("UPDATE rows SET failure = ? WHERE position = ?", values)

    def _take_answers(self, condition: str, key_column: str | None) -> None:
        """Give each row an earlier answer that meets the condition. With `key_column`, keys must match."""
        if self._database.execute("SELECT 1 FROM earlier LIMIT 1").fetchone() is None:
            return
        if key_column is not None:
            condition += " AND key = :key"
        statement = f"SELECT rowid, record FROM earlier WHERE {condition} LIMIT 1"
        for row in self._until_cancelled(self._unanswered(self.total)):
            key = key_column and str(json.loads(row[key_column]))
            values = {"hash": row["hash"], "old_hash": row["old_hash"], "key": key}
            if found := self._database.execute(statement, values).fetchone():
                self._database.execute("DELETE FROM earlier WHERE rowid = ?", (found["rowid"],))
                record = {"usd": None, "model": None} | json.loads(found["record"])
                record["key"] = json.loads(row["key"])
                if "value" not in record:
                    raise ValueError(
                        f"The output's row {record['key']} lacks a column of its answer. Put the column "
                        "back, or name another output."
                    )
                self.add(row["position"], record)
                self.models[str(record["model"] or "")] += 1

    def _count(self, rows: str, *values: object) -> int:
        return int(self._database.execute(f"SELECT count(*) FROM {rows}", values).fetchone()[0])


def _earlier(record: Record) -> tuple[str, bool, str, str]:
    """Return an answer's values for the table `earlier`."""
    return record["hash"], not record.get("model"), str(record["key"]), json.dumps(record)


def _row(stored: sqlite3.Row, prompt: str) -> Row:
    file = None if stored["file"] is None else Path(os.fsdecode(stored["file"]))
    cells = pickle.loads(stored["cells"])
    return Row(json.loads(stored["key"]), prompt, file, error=stored["error"], cells=cells)


async def _ended(future: asyncio.Future[Any]) -> None:
    await asyncio.gather(future, return_exceptions=True)
