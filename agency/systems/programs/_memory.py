"""Storing written programs and past actions from run to run, and searching them and the documents."""

import os
from collections.abc import Iterable, Mapping

from agency._runtime.threads import in_thread
from agency._storage.database import Database
from agency._util.text import digest, fix_surrogates, passages
from agency.systems.programs._passages import split_at_sentences
from agency.systems.programs.program import Program
from agency.vectors import Embedder, Record, SQLiteStore

_SCHEMA = """
CREATE TABLE IF NOT EXISTS programs (name TEXT PRIMARY KEY, source TEXT NOT NULL, replaces TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS actions (number INTEGER PRIMARY KEY AUTOINCREMENT, text TEXT NOT NULL);
"""
_RESULTS = 3
_LEAST_SCORE = 0.2


def _open(path: str | os.PathLike[str] | None) -> Database:
    return Database(path, "programs", 1, _SCHEMA)


async def latest_actions(path: str | os.PathLike[str], count: int) -> list[str]:
    rows = await _open(path).execute("SELECT text FROM actions ORDER BY number DESC LIMIT ?", count)
    return [row["text"] for row in rows]


async def delete_action(path: str | os.PathLike[str], text: str) -> None:
    """Erase every past action that has this text, so that no search finds it."""
    database = _open(path)
    await database.execute("DELETE FROM actions WHERE text = ?", text)
    await SQLiteStore(path).delete(map(digest, passages(text)), scope="actions")
    await database.erase_deleted()


def _passages_by_id(documents: Mapping[str, str]) -> dict[str, str]:
    return {
        f"{name}#{number}": piece
        for name, text in documents.items()
        for number, piece in enumerate(split_at_sentences(text))
    }


class Memory:
    """Texts are embedded only when a search needs them, so a program that never searches loads no model."""

    def __init__(
        self, path: str | os.PathLike[str] | None, embedder: Embedder | None, given: Mapping[str, Program]
    ) -> None:
        self._database = _open(path)
        self._store = SQLiteStore(path, embedder=embedder)
        self.embedder = self._store.embedder
        self._given = given
        self._last_indexed = 0

    async def temporary_copy(self) -> "Memory":
        """Return a memory with the same programs and no past actions."""
        copy = Memory(None, self.embedder, self._given)
        for program in (await self.written()).values():
            await copy.write(program)
        return copy

    async def written(self) -> dict[str, Program]:
        """Return the programs that runs wrote, except where the user has since changed the same program."""
        rows = await self._database.execute("SELECT name, source, replaces FROM programs ORDER BY name")
        return {
            name: Program.parse(source, name)
            for name, source, replaces in rows
            if name not in self._given or replaces == self._version(name)
        }

    async def write(self, program: Program) -> None:
        values = (program.name, program.source, self._version(program.name))
        await self._database.execute("INSERT OR REPLACE INTO programs VALUES (?, ?, ?)", *values)

    async def note_action(self, text: str) -> None:
        await self._database.execute("INSERT INTO actions (text) VALUES (?)", fix_surrogates(text))

    async def find_actions(self, query: str) -> list[str]:
        rows = await self._database.execute("SELECT * FROM actions WHERE number > ?", self._last_indexed)
        await self._store.add(
            Record(digest(piece), piece, scope="actions") for row in rows for piece in passages(row["text"])
        )
        self._last_indexed = max((row["number"] for row in rows), default=self._last_indexed)
        return [record.text for record in await self._search("actions", query)]

    async def find_programs(self, query: str, programs: Iterable[Program]) -> list[Record]:
        await self._sync_scope("programs", {p.name: p.description or p.source for p in programs})
        return await self._search("programs", query)

    async def find_passages(self, query: str, documents: Mapping[str, str]) -> list[dict[str, str]]:
        await self._sync_scope("documents", await in_thread(lambda: _passages_by_id(documents)))
        found = await self._search("documents", query)
        return [{"filename": record.id.rpartition("#")[0], "text": record.text} for record in found]

    async def _sync_scope(self, scope: str, texts: Mapping[str, str]) -> None:
        """Make a scope hold these texts and no others."""
        records = [Record(id, text, scope=scope) for id, text in texts.items()]
        gone = {record.id for record in await self._store.records(scope)} - {record.id for record in records}
        await self._store.delete(gone, scope=scope)
        await self._store.add(records)

    async def _search(self, scope: str, query: str) -> list[Record]:
        found = await self._store.search(query, scope=scope, k=_RESULTS) if query.strip() else []
        return [record for record in found if record.score >= _LEAST_SCORE]

    def _version(self, name: str) -> str:
        return digest(self._given[name].source) if name in self._given else ""
