"""A society's people, tools and memories in a file. Each change is a row, so processes can share the file."""

import os
import sqlite3
from collections.abc import Iterable, Sequence

from agency._storage.database import Database
from agency._util.text import fix_surrogates
from agency.systems.society._people import REMEMBERED, BuiltTool, Member

# The leader is stored under the name "", since it has the name of whichever agent opens the file.
# A tool without code is one of the user's, which somebody was handed.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS people (name TEXT PRIMARY KEY, persona TEXT NOT NULL, inviter TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS people_tools (
    person TEXT NOT NULL, name TEXT NOT NULL, description TEXT, code TEXT, PRIMARY KEY (person, name)
);
CREATE TABLE IF NOT EXISTS people_memories (
    number INTEGER PRIMARY KEY AUTOINCREMENT, person TEXT NOT NULL, text TEXT NOT NULL
);
"""
_FORGET = """
DELETE FROM people_memories WHERE person = :person AND number NOT IN (
    SELECT number FROM people_memories WHERE person = :person ORDER BY number DESC LIMIT :kept
)
"""


class SocietyStore:
    def __init__(self, path: str | os.PathLike[str], leader: Member) -> None:
        self._database = Database(path, "society", 1, _SCHEMA)
        self._leader = leader

    def load(self) -> list[Member]:
        """Restore the leader's friends, tools and memories. Return all the people, the leader first."""
        return self._database.read_now(self._load)

    async def add_person(self, guest: Member, inviter: Member) -> None:
        def add(connection: sqlite3.Connection) -> None:
            values = (guest.name, fix_surrogates(guest.persona), self._key(inviter))
            connection.execute("INSERT OR IGNORE INTO people VALUES (?, ?, ?)", values)
            self._put_tools(connection, guest, guest.tools)

        await self._database.write(add)

    async def add_tool(self, person: Member, name: str) -> None:
        await self._database.write(lambda connection: self._put_tools(connection, person, [name]))

    async def add_memories(self, person: Member, texts: Sequence[str]) -> None:
        def add(connection: sqlite3.Connection) -> None:
            rows = [(self._key(person), fix_surrogates(text)) for text in texts]
            connection.executemany("INSERT INTO people_memories (person, text) VALUES (?, ?)", rows)
            connection.execute(_FORGET, {"person": self._key(person), "kept": REMEMBERED})

        await self._database.write(add)

    async def latest_memories(self, count: int) -> list[tuple[int, str, str]]:
        """Return the number, the person and the text of each, the newest first."""
        query = "SELECT number, person, text FROM people_memories ORDER BY number DESC LIMIT ?"
        rows = await self._database.execute(query, count)
        return [(number, person or self._leader.name, text) for number, person, text in rows]

    async def delete_memory(self, number: int) -> None:
        await self._database.execute("DELETE FROM people_memories WHERE number = ?", number)
        await self._database.erase_deleted()

    def _load(self, connection: sqlite3.Connection) -> list[Member]:
        people, given = {"": self._leader}, dict(self._leader.tools)
        for name, persona, inviter in connection.execute("SELECT * FROM people ORDER BY rowid"):
            if name == self._leader.name:
                raise ValueError(
                    f"{self._database.path} has a person named {name}. Rename the leader's agent."
                )
            people[name] = Member(name=name, persona=persona, friends=[people[inviter]])
            people[inviter].friends.append(people[name])
        for person, name, description, code in connection.execute(
            "SELECT * FROM people_tools ORDER BY rowid"
        ):
            if code is not None:
                people[person].tools.setdefault(name, BuiltTool.of(name, description, code))
            elif name in given:
                people[person].tools[name] = given[name]
        for _, person, text in connection.execute("SELECT * FROM people_memories ORDER BY number"):
            people[person].memory.append(text)
        return list(people.values())

    def _put_tools(self, connection: sqlite3.Connection, person: Member, names: Iterable[str]) -> None:
        for name in names:
            tool = person.tools[name]
            source: tuple[str | None, ...] = (None, None)
            if isinstance(tool, BuiltTool):
                source = (fix_surrogates(tool.description), fix_surrogates(tool.code))
            connection.execute(
                "REPLACE INTO people_tools VALUES (?, ?, ?, ?)", (self._key(person), name, *source)
            )

    def _key(self, person: Member) -> str:
        return "" if person is self._leader else person.name
