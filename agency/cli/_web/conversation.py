"""What a conversation holds, and shows in its chat."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from agency import TurnRecord
from agency._util.text import fix_surrogates, format_usd
from agency.cli._web.board import Board

RUN_AFRESH = "Run afresh"


@dataclass
class Entry:
    """One item of a chat.

    Attributes:
        kind: "you", "agent", "reasoning", "step", "approval", "note", "error" or "record".
        label: The heading of a step, an approval or a record, the names of a message's files, or the button
            of a note or an error.
        mark: How it stands, such as "cancelled" for a reply or "approved" for a call.
        is_open: A reply that is being written, a call that waits for approval, or a button that still works.
        key: The page's id for a message, since the page may send a message twice. For an approval that
            outlasts a restart, the id of its call.
        images: How many of a message's files are images.
        version: The conversation's version when it last changed.
    """

    kind: str
    text: str
    label: str = ""
    mark: str = ""
    is_open: bool = False
    key: str = ""
    images: int = 0
    version: int = 0

    @property
    def is_offer(self) -> bool:
        """Whether it has a button that starts another run on the latest request."""
        return self.kind in ("note", "error") and bool(self.label)


@dataclass(frozen=True)
class Spending:
    """`usd` is the cost of the calls whose price is known, and `unpriced` counts the other calls."""

    input_tokens: int = 0
    output_tokens: int = 0
    usd: float = 0.0
    unpriced: int = 0

    def plus(self, record: TurnRecord) -> "Spending":
        return Spending(
            self.input_tokens + record.usage.input_tokens,
            self.output_tokens + record.usage.output_tokens,
            self.usd + sum(call.usd or 0 for call in record.calls),
            self.unpriced + sum(call.usd is None for call in record.calls),
        )

    def __str__(self) -> str:
        tokens = f"{self.input_tokens:,} tokens in, {self.output_tokens:,} out"
        if not self.usd:
            return tokens
        return f"{tokens}, {'at least ' if self.unpriced else ''}{format_usd(self.usd)}"


@dataclass
class Conversation:
    """A chat with one system.

    Attributes:
        history: The lines that Microagents needs to go on. It is replaced, never changed in place.
        is_running: Whether a run is under way. In a loaded conversation, the server stopped during that run.
        version: Grows with each change to an entry, so that the page and the store can take only the changes.
        updated: When its latest run began or ended, in Unix seconds. It is 0 if that is not known.
        request: The latest text that a system was given, with its files, for a button to send again.
    """

    id: str
    system: str
    title: str
    entries: list[Entry] = field(default_factory=list)
    board: Board = field(default_factory=Board)
    spent: Spending = Spending()
    history: Sequence[str] = ()
    is_running: bool = False
    version: int = 0
    updated: float = 0.0
    request: str = ""

    def add(self, kind: str, text: str, **fields: Any) -> Entry:
        entry = Entry(kind, fix_surrogates(text), **fields)
        self.entries.append(entry)
        self.change(entry)
        return entry

    def change(self, entry: Entry, **fields: Any) -> None:
        self.version += 1
        vars(entry).update(fields, version=self.version)

    def changed_since(self, version: int) -> list[tuple[int, Entry]]:
        return [(number, entry) for number, entry in enumerate(self.entries) if entry.version > version]

    def unfinished_reply(self) -> tuple[str, int] | None:
        """If the chat ends in a reply that was cut off, return it and how many messages came during it."""
        steered = 0
        for entry in reversed(self.entries):
            if entry.kind == "agent" and entry.mark:
                return entry.text, steered
            if entry.kind == "you":
                steered += 1
            elif steered or entry.kind not in ("note", "error", "record", "reasoning"):
                break
        return None

    def add_stop(self, kind: str, text: str, button: str) -> None:
        """Say why a run has stopped short. The plain agent and the task loop resume, by a button."""
        is_offer = self.system == "Agent" or (self.system == "Task loop" and bool(self.request))
        self.add(kind, text, label=button if is_offer else "", is_open=is_offer)

    def close_entries(self, status: str) -> None:
        """Close the open replies, approvals and buttons. The plain agent's approvals outlast a restart."""
        for entry in self.entries:
            if entry.is_open and not (status == "interrupted" and entry.key):
                mark = {"agent": status, "approval": "not run"}.get(entry.kind, "")
                self.change(entry, is_open=False, mark=mark)

    def end_run(self, status: str) -> None:
        self.close_entries(status)
        self.board.end(status)
        self.is_running = False

    def interrupt(self) -> None:
        self.end_run("interrupted")
        if not any(entry.is_open for entry in self.entries):
            self.add_stop("note", "The server stopped in the middle of this run.", "Go on")
