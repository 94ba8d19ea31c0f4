"""The agents that have been kept, and how they have done."""

import os
import sqlite3
import tomllib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cache
from importlib.resources import files
from typing import Any

from agency._storage.database import Database

PRIME = "prime"

_FAILURES_TO_DEMOTE = 3
_SCHEMA = """
CREATE TABLE IF NOT EXISTS microagents (
    id TEXT PRIMARY KEY, parent TEXT NOT NULL, purpose TEXT NOT NULL, prompt TEXT NOT NULL,
    needs_web INTEGER NOT NULL, evolutions INTEGER NOT NULL, uses INTEGER NOT NULL, failures INTEGER NOT NULL,
    failures_in_a_row INTEGER NOT NULL, tool_calls INTEGER NOT NULL, last_input TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS starters_added (id TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS microagent_code (id TEXT PRIMARY KEY, code TEXT NOT NULL);
"""
_SELECT = """
SELECT microagents.*, coalesce(code, '') AS code FROM microagents LEFT JOIN microagent_code USING (id)
"""
_INSERT = """
INSERT INTO microagents VALUES (
    :id, :parent, :purpose, :prompt, :needs_web, :evolutions, :uses, :failures, :failures_in_a_row,
    :tool_calls, :last_input
)
"""
_RECORD = """
UPDATE microagents SET uses = uses + 1, failures = failures + NOT :passed, tool_calls = tool_calls + :calls,
    failures_in_a_row = CASE WHEN :passed THEN 0 ELSE failures_in_a_row + 1 END, last_input = :request
WHERE id = :id
"""
_DELETE = """
WITH RECURSIVE family(id) AS (
    SELECT id FROM microagents WHERE id = ?
    UNION SELECT microagents.id FROM microagents JOIN family ON parent = family.id
) DELETE FROM microagents WHERE id IN family
"""


@dataclass(frozen=True, kw_only=True)
class Microagent:
    """An agent that passed the judge, or a starter.

    Attributes:
        id: The agent's id, which never changes.
        parent: The id of the agent that created it, or `"prime"`.
        purpose: The skill that it is found by.
        prompt: Its instructions.
        code: The Python that last passed the judge, as it ran, or "".
        needs_web: Whether it is left out of runs that have no `fetch`.
        evolutions: How often its prompt was rewritten before it passed.
        uses: The number of requests that it has been judged on.
        failures: The number of requests that it failed.
        failures_in_a_row: The number of failures since it last passed.
        tool_calls: The number of times that it has run code or another tool.
        last_input: Its latest request.
    """

    id: str
    parent: str = PRIME
    purpose: str
    prompt: str
    code: str = ""
    needs_web: bool = False
    evolutions: int = 0
    uses: int = 0
    failures: int = 0
    failures_in_a_row: int = 0
    tool_calls: int = 0
    last_input: str = ""

    @property
    def demoted(self) -> bool:
        """Whether it failed three times in a row, and so is no longer used."""
        return self.failures_in_a_row >= _FAILURES_TO_DEMOTE


class MicroagentStore:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._database = Database(path, "microagents", 1, _SCHEMA)

    async def all(self) -> list[Microagent]:
        return _agents(await self._database.execute(f"{_SELECT} ORDER BY microagents.rowid"))

    async def starter_ids(self) -> set[str]:
        return {id for [id] in await self._database.execute("SELECT id FROM starters_added")}

    async def working_for(self, parent: str, *, web: bool) -> list[Microagent]:
        """Return an agent's children that can be used, the most used first."""
        query = f"{_SELECT} WHERE parent = ? AND needs_web <= ? ORDER BY uses DESC, microagents.rowid"
        children = _agents(await self._database.execute(query, parent, web))
        return [child for child in children if not child.demoted]

    async def add(self, agents: Iterable[Microagent]) -> None:
        def add(connection: sqlite3.Connection) -> None:
            for agent in agents:
                connection.execute(_INSERT, asdict(agent))
                if agent.code:
                    connection.execute("REPLACE INTO microagent_code VALUES (?, ?)", (agent.id, agent.code))

        await self._database.write(add)

    async def keep_code(self, id: str, code: str) -> None:
        """Replace an agent's code, unless the agent has been deleted meanwhile."""
        query = "REPLACE INTO microagent_code SELECT id, ? FROM microagents WHERE id = ?"
        await self._database.execute(query, code, id)

    async def add_starters(self) -> None:
        """Add each starter that this database has never had."""

        def add(connection: sqlite3.Connection) -> None:
            for id, fields in _starters().items():
                if connection.execute("INSERT OR IGNORE INTO starters_added VALUES (?)", (id,)).rowcount:
                    connection.execute(_INSERT, asdict(Microagent(id=id, **fields)))

        await self._database.write(add)

    async def record(self, id: str, request: str, *, passed: bool, calls: int) -> bool:
        """Count one use, and return whether the agent is now demoted."""

        def record(connection: sqlite3.Connection) -> bool:
            connection.execute(_RECORD, {"id": id, "request": request, "passed": passed, "calls": calls})
            rows = connection.execute(f"{_SELECT} WHERE id = ?", (id,))
            return any(agent.demoted for agent in _agents(rows))

        return await self._database.write(record)

    async def delete(self, id: str) -> None:
        def delete(connection: sqlite3.Connection) -> None:
            connection.execute(_DELETE, (id,))
            connection.execute("DELETE FROM microagent_code WHERE id NOT IN (SELECT id FROM microagents)")
            # `Purposes` adds its table to the same file, unless the agents are in memory.
            if connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'purposes'").fetchall():
                connection.execute("DELETE FROM purposes WHERE text NOT IN (SELECT purpose FROM microagents)")

        await self._database.write(delete)
        await self._database.erase_deleted()  # An agent's code and last request may hold a user's data.


@cache
def _starters() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("starters.toml").read_text(encoding="utf-8"))


def _agents(rows: Iterable[sqlite3.Row]) -> list[Microagent]:
    return [replace(Microagent(**row), needs_web=bool(row["needs_web"])) for row in rows]
