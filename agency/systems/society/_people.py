"""The people of a society, and one person's work on one message."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Self

from agency import Tool, ToolSpec
from agency.systems._run import Run
from agency.systems._tool_text import describe

USER = "User"

REMEMBERED = 200

_TAKES_A_TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


@dataclass(frozen=True, kw_only=True)
class BuiltTool(ToolSpec):
    """Python that defines `run(text)`."""

    code: str

    @classmethod
    def of(cls, name: str, description: str, code: str) -> Self:
        return cls(name=name, description=description, schema=_TAKES_A_TEXT, code=code)


@dataclass(frozen=True, kw_only=True)
class Person:
    """A member of a `Society`, as they were when you looked.

    Attributes:
        name: No two people share one.
        persona: Who they were asked to be.
        friends: The names of whoever invited them, and of those whom they invited.
        tools: The names of their tools.
        code: The Python of those tools that were built, by name.
        memory: The last 200 things that they heard, did and said.
    """

    name: str
    persona: str
    friends: Sequence[str]
    tools: Sequence[str]
    code: Mapping[str, str] = field(repr=False, hash=False)
    memory: Sequence[str] = field(repr=False)


@dataclass(frozen=True, kw_only=True, eq=False)
class Member:
    """A person's changing state. `redactions` maps a memory that a filter refused to what prompts quote."""

    name: str
    persona: str
    friends: list["Member"] = field(default_factory=list, repr=False)
    tools: dict[str, Tool | BuiltTool] = field(default_factory=dict, repr=False)
    memory: deque[str] = field(default_factory=lambda: deque(maxlen=REMEMBERED), repr=False)
    redactions: dict[str, str] = field(default_factory=dict, repr=False)

    def as_person(self) -> Person:
        return Person(
            name=self.name,
            persona=self.persona,
            friends=tuple(friend.name for friend in self.friends),
            tools=tuple(self.tools),
            code={name: tool.code for name, tool in self.tools.items() if isinstance(tool, BuiltTool)},
            memory=tuple(self.memory),
        )


@dataclass
class Job:
    """A message that a person is working on.

    Attributes:
        waiting: The people who wait for the answer, from the leader to the sender.
        finished: The report of each action that has run, by its key.
        unfinished: The report of each action that started and did not finish. It may have had effects.
        setbacks: Why earlier plans came to nothing.
        abandoned: What each person had finished when they gave up, for the whole run.
        fell_short: Whether the person has looked at the results, and found the message not answered.
        goal: The goal of the latest step.
        was_filtered: Whether a filter stopped the latest prompt, here or in a friend's work.
        recalled: A cache from all of the person's memories to the passages of them that prompts quote.
    """

    run: Run
    person: Member
    message: str
    waiting: tuple[Member, ...] = ()
    finished: list[tuple[str, str]] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)
    setbacks: list[str] = field(default_factory=list)
    abandoned: dict[Member, list[tuple[str, str]]] = field(default_factory=dict)
    fell_short: bool = False
    goal: str = ""
    was_filtered: bool = False
    recalled: dict[tuple[str, ...], list[str]] = field(default_factory=dict)

    @property
    def sender(self) -> str:
        return self.waiting[-1].name if self.waiting else USER

    @property
    def topic(self) -> str:
        """The words that decide which passages of a long text are kept."""
        return f"{self.message} {self.goal}"

    @property
    def free_friends(self) -> dict[str, Member]:
        """The friends who are not waiting for this answer. Talking to a waiting friend would never end."""
        return {friend.name: friend for friend in self.person.friends if friend not in self.waiting}

    def done_since(self, key: str) -> set[str]:
        """Return the keys of the actions that have finished since this action last did."""
        return set(takewhile(lambda other: other != key, (other for other, _ in reversed(self.finished))))

    async def report(self, chars: int | None = None) -> str:
        """Return a report of what was done, for a sender who gets no answer. With no `chars` it is whole."""
        reports = [*(report for _, report in self.finished), *self.unfinished]
        if chars is not None:
            reports = await self.fit("notes", reports, chars)
        return "\n".join([f"{self.person.name}'s notes of what was done:", *reports]) if reports else ""

    async def fit(self, what: str, texts: Sequence[str], chars: int) -> list[str]:
        """Cut texts to what bears on the message and the step, and tell the user."""
        what = f"{self.person.name}'s {what}"
        return await self.run.fit(what, texts, chars, about=self.topic, favour_last=True)

    async def situation(self, context_chars: int, redactions: Mapping[str, str]) -> dict[str, Any]:
        """Return what each prompt says of the person, quoting up to `context_chars` of their past."""
        whole = tuple(shown for text in self.person.memory if (shown := redactions.get(text, text)))
        if whole not in self.recalled:
            self.recalled[whole] = await self.fit("memories", whole, context_chars // 4)
        memory = self.recalled[whole]
        reports = [report for _, report in self.finished]
        spare = context_chars - sum(map(len, memory + reports))
        setbacks = await self.fit("setbacks", self.setbacks, max(spare, context_chars // 4))
        room_left = context_chars - sum(map(len, memory + setbacks))
        friends = [
            f"- {name}, who has {', '.join(friend.tools) or 'no tools'}: {friend.persona}"
            for name, friend in self.free_friends.items()
        ]
        return {
            "name": self.person.name,
            "persona": self.person.persona,
            "friends": friends,
            "tools": [f"- {text}" for text in describe(self.person.tools.values())],
            "memory": memory,
            "request": self.run.goal,
            "sender": self.sender,
            "message": self.message,
            "finished": await self.fit("results", reports, room_left),
            "setbacks": setbacks,
        }

    async def emit(self, kind: str, text: str, **data: Any) -> None:
        parent = self.waiting[-1].name if self.waiting else None
        await self.run.emit(kind, self.person.name, text, parent=parent, **data)
