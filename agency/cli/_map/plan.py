"""Which rows are done and which are to do. They are kept in a temporary database, so memory stays level."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from agency._util.text import digest
from agency.cli._map.inputs import Row
from agency.cli._map.output import JsonLinesOutput, Record

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE rows (
    position INTEGER PRIMARY KEY, key TEXT UNIQUE, hash TEXT, prompt TEXT, file BLOB, error TEXT, record TEXT
);
CREATE TABLE earlier (hash TEXT, key TEXT, record TEXT);
CREATE INDEX earlier_by_hash ON earlier (hash, key);
"""
# Made at first use: only some runs on Temporal need it.
_INDEX_BY_HASH = "CREATE INDEX IF NOT EXISTS rows_by_hash ON rows (hash, record IS NULL)"
_PAGE = 200


@dataclass(frozen=True)
class Job:
    """A row to do, with its place in the input and the hash of all that it asks."""

    position: int
    row: Row
    hash: str


class Plan:
    """Matches the input with the answers that the output has. It reads all of both, and changes neither.

    Args:
        rows: The input.
        output: The output, which need not exist.
        shared: What is asked of every row besides its prompt.
        limit: Only rows up to this one are to do.

    Attributes:
        total: The number of rows.
        done: Those that have an answer.
        to_do: Those within the limit that have none.
        stale: The answers in the output to what is no longer asked.
        mean_size: Of a row's prompt and file, in bytes.
    """

    def __init__(self, rows: Iterable[Row], output: JsonLinesOutput, shared: str, limit: int | None) -> None:
        self._database = sqlite3.connect("", isolation_level=None)
        self._database.executescript(_SCHEMA + "BEGIN;")
        self._output = output
        self.mean_size = 0.0
        try:
            self._add_rows(rows, shared)
            self.total = self._count("rows")
            self._match_answers()
        except BaseException:
            self.close()
            raise
        self._limit = self.total if limit is None else min(limit, self.total)
        self.done = self._count("rows WHERE record IS NOT NULL")
        self.to_do = self._count("rows WHERE record IS NULL AND position <= ?", self._limit)
        self.stale = self._count("earlier")

    def close(self) -> None:
        self._database.close()

    def jobs(self) -> Iterator[Job]:
        return self._unanswered(self._limit)

    def _unanswered(self, last: int) -> Iterator[Job]:
        statement = """
            SELECT position, key, hash, prompt, file, error FROM rows
            WHERE position > ? AND position <= ? AND record IS NULL ORDER BY position LIMIT ?
        """
        position = 0
        while page := self._database.execute(statement, (position, last, _PAGE)).fetchall():
            for position, key, asked, prompt, file, error in page:
                path = None if file is None else Path(os.fsdecode(file))
                yield Job(position, Row(json.loads(key), prompt, path, error=error), asked)

    def unanswered_row(self, key: str | int, asked: str) -> Job | None:
        """Return the row that a late answer is for: its own if it still asks that, else one that moved."""
        select = "SELECT position, key, record FROM rows WHERE hash = ? AND"
        found = self._database.execute(f"{select} key = ?", (asked, json.dumps(key))).fetchone()
        if found is None:
            self._database.execute(_INDEX_BY_HASH)
            found = self._database.execute(f"{select} (record IS NULL) = 1 LIMIT 1", (asked,)).fetchone()
        return None if found is None or found[2] else Job(found[0], Row(json.loads(found[1])), asked)

    def asks(self, asked: str) -> bool:
        """Whether any row has this hash."""
        self._database.execute(_INDEX_BY_HASH)
        return bool(self._database.execute("SELECT 1 FROM rows WHERE hash = ? LIMIT 1", (asked,)).fetchone())

    def add(self, position: int, record: Record) -> None:
        self._database.execute(
            "UPDATE rows SET record = ? WHERE position = ?", (json.dumps(record), position)
        )

    def records(self) -> Iterator[Record]:
        """Yield the output's rows, in the order of the input."""
        for (record,) in self._database.execute(
            "SELECT record FROM rows WHERE record NOT NULL ORDER BY position"
        ):
            yield json.loads(record)

    def _add_rows(self, rows: Iterable[Row], shared: str) -> None:
        for position, row in enumerate(rows, start=1):
            asked, file = digest(shared, row.prompt, row.file_hash), row.file and os.fsencode(row.file)
            size = len(row.prompt) + (row.file.stat().st_size if row.file else 0)
            self.mean_size += (size - self.mean_size) / position
            values = (position, json.dumps(row.key), asked, row.prompt, file, row.error)
            try:
                self._database.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, NULL)", values)
            except sqlite3.IntegrityError:
                raise ValueError(
                    f"Two rows have the key {row.key!r}. Choose another --key, or none."
                ) from None

    def _match_answers(self) -> None:
        """Give each answer to a row that asks the same: its own if it still does, else one that moved."""
        if not self._output.path.exists():
            return
        answers = (record for record in self._output.read() if not record.get("error"))
        self._database.executemany(
            "INSERT INTO earlier VALUES (?, ?, ?)",
            ((record["hash"], str(record.get("key")), json.dumps(record)) for record in answers),
        )
        for same_key in (True, False):
            statement = "SELECT rowid, record FROM earlier WHERE hash = ?" + " AND key = ?" * same_key
            for job in self._unanswered(self.total):
                values = (job.hash, str(job.row.key)) if same_key else (job.hash,)
                if found := self._database.execute(f"{statement} LIMIT 1", values).fetchone():
                    self._database.execute("DELETE FROM earlier WHERE rowid = ?", found[:1])
                    self.add(job.position, self._output.with_key(json.loads(found[1]), job.row.key))

    def _count(self, rows: str, *values: object) -> int:
        return int(self._database.execute(f"SELECT count(*) FROM {rows}", values).fetchone()[0])
