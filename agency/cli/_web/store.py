"""What the page shows of each conversation, on disk. `histories.py` keeps what a model is sent."""

import itertools
import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from agency._storage.database import Database
from agency.cli._options import make_state_folder
from agency.cli._script import note
from agency.cli._web.board import Board
from agency.cli._web.conversation import Conversation, Entry, Spending

_SCHEMA = """
CREATE TABLE IF NOT EXISTS conversations (
    id TEXT PRIMARY KEY, system TEXT NOT NULL, title TEXT NOT NULL, state TEXT NOT NULL,
    updated REAL NOT NULL DEFAULT 0
);
CREATE INDEX IF NOT EXISTS conversations_by_time ON conversations (updated);
CREATE TABLE IF NOT EXISTS histories (conversation TEXT PRIMARY KEY, history TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS entries (
    conversation TEXT NOT NULL, number INTEGER NOT NULL, entry TEXT NOT NULL,
    PRIMARY KEY (conversation, number)
);
"""
_SAVE = """
INSERT INTO conversations VALUES (?, ?, ?, ?, ?)
ON CONFLICT (id) DO UPDATE SET state = excluded.state, updated = excluded.updated
"""
_LATEST = "SELECT id, system, title, updated FROM conversations ORDER BY updated DESC, rowid DESC LIMIT ?"


@contextmanager
def locked_folder() -> Iterator[Path]:
    """Give a folder that no other server is using, since each would overwrite the other's conversations."""
    for number in itertools.count(1):
        folder = make_state_folder("web" if number == 1 else f"web-{number}")
        try:
            held = FileLock(folder / "lock", mode=0o600).acquire(blocking=False)
            break
        except Timeout:
            note(f"Another server has the conversations in {folder}, so this one keeps its own.")
    with held:
        yield folder


@dataclass(frozen=True)
class Listed:
    id: str
    system: str
    title: str
    updated: float


class Store:
    def __init__(self, path: Path) -> None:
        self._database = Database(path, "web", 2, _SCHEMA)
        # Each conversation's version, history and state as last stored. After a load, the state is None.
        self._saved: dict[str, tuple[int, Sequence[Any], str | None]] = {}

    async def latest(self, limit: int) -> list[Listed]:
        return [Listed(*row) for row in await self._database.execute(_LATEST, limit)]

    async def has(self, id: str) -> bool:
        return bool(await self._database.execute("SELECT 1 FROM conversations WHERE id = ?", id))

    async def load(self, id: str) -> Conversation | None:
        if conversation := await self._database.read(lambda database: _read(database, id)):
            self._saved[id] = (conversation.version, conversation.history, None)
        return conversation

    async def save(self, conversation: Conversation) -> None:
        """Write what has changed."""
        id, history, version = conversation.id, conversation.history, conversation.version
        saved_version, saved_history, saved_state = self._saved.get(id, (0, None, None))
        entries = [(id, n, json.dumps(asdict(e))) for n, e in conversation.changed_since(saved_version)]
        state = json.dumps(
            {
                "board": conversation.board.to_dict(),
                "spent": asdict(conversation.spent),
                "is_running": conversation.is_running,
                "request": conversation.request,
            }
        )
        if not entries and history is saved_history and state == saved_state:
            return

        def save(database: sqlite3.Connection) -> None:
            database.execute(
                _SAVE, (id, conversation.system, conversation.title, state, conversation.updated)
            )
            database.executemany("REPLACE INTO entries VALUES (?, ?, ?)", entries)
            if history is not saved_history:
                database.execute("REPLACE INTO histories VALUES (?, ?)", (id, json.dumps(history)))

        await self._database.write(save)
        self._saved[id] = (version, history, state)

    def forget(self, conversation: Conversation) -> bool:
        """Let go of a conversation, unless it has entries that could not be stored. Return whether it did."""
        if is_stored := self._saved.get(conversation.id, (None,))[0] == conversation.version:
            del self._saved[conversation.id]
        return is_stored

    async def delete(self, id: str) -> None:
        def delete(database: sqlite3.Connection) -> None:
            database.execute("DELETE FROM conversations WHERE id = ?", (id,))
            database.execute("DELETE FROM histories WHERE conversation = ?", (id,))
            database.execute("DELETE FROM entries WHERE conversation = ?", (id,))

        await self._database.write(delete)
        self._saved.pop(id, None)
        await self._database.erase_deleted()

    async def aclose(self) -> None:
        await self._database.aclose()


def _read(database: sqlite3.Connection, id: str) -> Conversation | None:
    row = database.execute(
        "SELECT * FROM conversations JOIN histories ON conversation = id WHERE id = ?", (id,)
    ).fetchone()
    if row is None:
        return None
    rows = database.execute("SELECT entry FROM entries WHERE conversation = ? ORDER BY number", (id,))
    entries = [Entry(**json.loads(entry)) for [entry] in rows]
    state = json.loads(row["state"])
    return Conversation(
        id,
        row["system"],
        row["title"],
        entries,
        Board.from_dict(state["board"]),
        Spending(**state["spent"]),
        json.loads(row["history"]),
        state["is_running"],
        max((entry.version for entry in entries), default=0),
        row["updated"],
        state.get("request", ""),
    )
