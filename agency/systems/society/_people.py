"""The people of a society, and one person's work on one message."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from agency import Tool, ToolSpec
from agency._text import share
from agency.systems._run import Run
from agency.systems._tool_text import describe

USER = "User"

_REMEMBERED = 200


@dataclass(frozen=True, kw_only=True)
class BuiltTool(ToolSpec):
    """Python that defines `run(text)`."""

    code: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Person:
    """A member of a `Society`.

    Attributes:
        name: No two people share one.
        persona: Who they were asked to be.
        friends: Who invited them, and whom they invited.
        tools: By name. One that was built has its `code`.
        memory: The last 200 things that they heard, did and said.
    """

    name: str
    persona: str
    friends: list["Person"] = field(default_factory=list, repr=False)
    tools: dict[str, Tool | BuiltTool] = field(default_factory=dict, repr=False)
    memory: deque[str] = field(default_factory=lambda: deque(maxlen=_REMEMBERED), repr=False)


@dataclass(frozen=True)
class Job:
    """A message that a person is working on.

    Attributes:
        waiting: The people who wait for the answer, from the leader to the sender.
        finished: The report of each action that has run, by its key.
        setbacks: Why earlier plans came to nothing.
    """

    run: Run
    person: Person
    message: str
    waiting: tuple[Person, ...] = ()
    finished: list[tuple[str, str]] = field(default_factory=list)
    setbacks: list[str] = field(default_factory=list)

    @property
    def sender(self) -> str:
        return self.waiting[-1].name if self.waiting else USER

    @property
    def free_friends(self) -> dict[str, Person]:
        """Those who are not waiting for this very answer. To talk to one who is would never end."""
        return {friend.name: friend for friend in self.person.friends if friend not in self.waiting}

    def situation(self, room: int) -> dict[str, Any]:
        """Return what each prompt says of the person, quoting about `room` characters of their past."""
        friends = [
            f"- {name}, who has {', '.join(friend.tools) or 'no tools'}: {friend.persona}"
            for name, friend in self.free_friends.items()
        ]
        return {
            "name": self.person.name,
            "persona": self.person.persona,
            "friends": friends,
            "tools": [f"- {describe(tool)}" for tool in self.person.tools.values()],
            "memory": share(list(self.person.memory), room // 4),
            "sender": self.sender,
            "message": self.message,
            "finished": share([report for _, report in self.finished], room // 2),
            "setbacks": share(self.setbacks, room // 4),
        }

    async def emit(self, kind: str, text: str, **data: Any) -> None:
        parent = self.waiting[-1].name if self.waiting else None
        await self.run.emit(kind, self.person.name, text, parent=parent, **data)
