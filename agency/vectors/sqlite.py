"""The default store: one SQLite file, searched with numpy."""

import json
import os
import sqlite3
from collections.abc import Sequence

import numpy as np

from agency._storage.database import Database
from agency.vectors._base import Store, Vectors, encode_data
from agency.vectors.protocols import Embedder, Record

_SCHEMA = """
CREATE TABLE IF NOT EXISTS vector_model (
    model TEXT NOT NULL, size INTEGER NOT NULL, removals INTEGER NOT NULL
);
CREATE TABLE IF NOT EXISTS vectors (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    scope TEXT NOT NULL, id TEXT NOT NULL, text TEXT NOT NULL, data TEXT NOT NULL, time REAL NOT NULL,
    vector BLOB NOT NULL,
    UNIQUE (scope, id)
);
CREATE INDEX IF NOT EXISTS vectors_by_scope ON vectors (scope);
CREATE TRIGGER IF NOT EXISTS count_removals AFTER DELETE ON vectors
    BEGIN UPDATE vector_model SET removals = removals + 1; END;
"""
_SELECT = "SELECT id, text, scope, data, time FROM vectors"
_INSERT = "INSERT INTO vectors (scope, id, text, data, time, vector) VALUES (?, ?, ?, ?, ?, ?)"
_DELETE = "DELETE FROM vectors WHERE scope = ? AND id = ?"
_SCOPES_IN_MEMORY = 1024


class SQLiteStore(Store):
    """A `VectorStore` in one file, which several processes may share. Its search is exact.

    The vectors of a scope are held in memory once it has been searched: 4 bytes for each dimension.

    Args:
        path: The file. None or `":memory:"` keeps everything in memory.
        embedder: The default is `LocalEmbedder()`.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None = None, *, embedder: Embedder | None = None
    ) -> None:
        super().__init__(embedder)
        self._database = Database(path, "vectors", 1, _SCHEMA)
        self._matrices: dict[str, _Matrix] = {}

    async def records(self, scope: str | None = None) -> list[Record]:
        """Return the records of one scope, or of all, oldest first."""
        where, values = ("", ()) if scope is None else ("WHERE scope = ?", (scope,))
        rows = await self._database.execute(f"{_SELECT} {where} ORDER BY number", *values)
        return [_record(row) for row in rows]

    async def _delete(self, scope: str, ids: Sequence[str]) -> None:
        await self._database.execute_many(_DELETE, [(scope, id) for id in ids])
        await self._database.erase_deleted()

    async def _signature(self) -> tuple[str, int] | None:
        return await self._database.read(_read_signature)

    async def _get(self, scope: str, ids: Sequence[str]) -> list[Record]:
        placeholders = ",".join("?" * len(ids))
        rows = await self._database.execute(
            f"{_SELECT} WHERE scope = ? AND id IN ({placeholders})", scope, *ids
        )
        return [_record(row) for row in rows]

    async def _put(self, records: Sequence[Record], vectors: Vectors) -> None:
        def put(database: sqlite3.Connection) -> None:
            size = vectors.shape[1]
            if (held := _read_signature(database)) is not None:
                self._refuse_other_model(held, size)
            else:
                database.execute("INSERT INTO vector_model VALUES (?, ?, 0)", (self.embedder.model, size))
            for record, vector in zip(records, vectors.astype("<f4"), strict=True):
                row = (record.scope, record.id, record.text, encode_data(record), record.time)
                database.execute(_DELETE, (record.scope, record.id))
                database.execute(_INSERT, (*row, vector.tobytes()))

        await self._database.write(put)

    async def _nearest(self, vector: Vectors, scope: str, k: int, until: float | None) -> list[Record]:
        def nearest(database: sqlite3.Connection) -> list[Record]:
            state = database.execute("SELECT model, size, removals FROM vector_model").fetchone()
            if state is None:
                return []
            self._refuse_other_model((state["model"], state["size"]), len(vector))
            matrix = self._matrices.pop(scope, None)
            if matrix is None or matrix.removals != state["removals"]:
                matrix = _Matrix(state["size"], state["removals"])
            self._matrices[scope] = matrix  # The dict is ordered from least to most recently used.
            if len(self._matrices) > _SCOPES_IN_MEMORY:
                del self._matrices[next(iter(self._matrices))]
            matrix.catch_up(database, scope)
            return [
                _record(database.execute(f"{_SELECT} WHERE number = ?", (number,)).fetchone(), score)
                for number, score in matrix.nearest(vector, k, until)
            ]

        return await self._database.read(nearest)


class _Matrix:
    """A copy of one scope's vectors. The copy is valid until a record is removed from the store."""

    def __init__(self, size: int, removals: int) -> None:
        self.removals = removals
        self._numbers: list[int] = []
        self._times = np.empty(0)
        self._vectors = np.empty((0, size), dtype=np.float32)

    def catch_up(self, database: sqlite3.Connection, scope: str) -> None:
        """Read the rows that any process has added since the last time."""
        cursor = database.execute(
            "SELECT number, time, vector FROM vectors WHERE scope = ? AND number > ? ORDER BY number",
            (scope, self._numbers[-1] if self._numbers else 0),
        )
        for number, time, vector in cursor:
            row = len(self._numbers)
            if row == len(self._vectors):
                extra = row // 2 + 16
                self._vectors = np.pad(self._vectors, [(0, extra), (0, 0)])
                self._times = np.pad(self._times, (0, extra))
            self._vectors[row], self._times[row] = np.frombuffer(vector, "<f4"), time
            self._numbers.append(number)

    def nearest(self, vector: Vectors, k: int, until: float | None) -> list[tuple[int, float]]:
        count = len(self._numbers)
        scores = self._vectors[:count] @ vector
        if until is not None:
            scores[self._times[:count] > until] = -np.inf
        best = np.argpartition(scores, -k)[-k:] if count > k else np.arange(count)
        ranked = sorted(best.tolist(), key=lambda row: (-scores[row], row))
        return [(self._numbers[row], float(scores[row])) for row in ranked if scores[row] > -np.inf]


def _read_signature(database: sqlite3.Connection) -> tuple[str, int] | None:
    row = database.execute("SELECT model, size FROM vector_model").fetchone()
    return None if row is None else (row["model"], row["size"])


def _record(row: sqlite3.Row, score: float = 0.0) -> Record:
    data = json.loads(row["data"])
    return Record(row["id"], row["text"], scope=row["scope"], data=data, time=row["time"], score=score)
