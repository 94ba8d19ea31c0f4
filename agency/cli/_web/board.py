"""What a conversation's events say about its agents, its tasks and its program."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from agency import Event
from agency._calls.attempt import Attempt
from agency._util.text import shorten
from agency.cli._view import describe_event

_MOST_AGENTS = 200
_MOST_ENTRIES = 100
_LONGEST_ENTRY = 6000
_IDLE_STATUSES = {
    "answer": "answered",
    "joined": "joined",
    "kept": "kept",
    "cancelled": "cancelled",
    "failed": "failed",
    "demoted": "demoted",
    "stop": "idle",
}
_STATUSES = _IDLE_STATUSES | {"tool_start": "running a tool", "question": "asking you", "delegate": "waiting"}


@dataclass
class Card:
    name: str
    parent: str | None
    status: str = "idle"
    busy: bool = False
    system_prompt: str = ""
    prompt: str = ""
    transcript: deque[tuple[str, str]] = field(default_factory=lambda: deque(maxlen=_MOST_ENTRIES))


class Board:
    def __init__(self) -> None:
        self.cards: dict[str, Card] = {}
        self.tasks: Sequence[Mapping[str, Any]] = ()
        self.task_in_hand: int | None = None  # Other workers may be running other tasks.
        self.current_node: tuple[str, str] | None = None  # The program and the node that the run is at.

    def on_event(self, event: Event) -> None:
        if event.kind in ("text", "reasoning", "inference"):
            return
        if event.parent is not None:
            self.cards.setdefault(event.parent, Card(event.parent, None, "working", busy=True))
        card = self.cards.setdefault(event.agent, Card(event.agent, event.parent))
        if event.parent is None:  # After a handoff, the agent that was in charge is no longer at work.
            for other in self.cards.values():
                if other.parent is None and other is not card and other.busy:
                    other.status, other.busy = "idle", False
        label, text = describe_event(event)
        if event.kind == "message":
            label = event.data["role"]
            if label != "assistant":
                card.status, card.busy = "thinking", True
            elif event.parent is None:  # The root works until the run ends.
                card.status, card.busy = "working", True
            else:
                card.status, card.busy = "idle", False
            if label == "user":
                card.prompt = text
        elif event.kind == "verdict":
            card.status, card.busy = f"scored {event.data['score']}/5", False
        else:
            card.status = _STATUSES.get(event.kind, "working")
            card.busy = event.kind not in _IDLE_STATUSES
            card.prompt = event.data.get("prompt") or event.data.get("persona") or card.prompt
        if event.kind in ("heard", "answer") and event.parent is not None:
            self.cards[event.parent].status = "waiting" if event.kind == "heard" else "working"
        elif event.kind == "cancelled":
            self.mark_stopped("cancelled", below=card.name)
        elif event.kind == "queue":
            self.tasks = event.data["tasks"]
        elif event.kind == "task":
            self.task_in_hand = event.data["id"]
        elif event.kind == "step":
            self.current_node = event.data["program"], event.data["node"]
        card.transcript.append((label, shorten(text, _LONGEST_ENTRY)))

    def add(self, attempt: Attempt) -> None:
        """Note a call's system prompt. No event has it, so the board is the run's `AttemptLog`."""
        if attempt.exchange is not None and attempt.agent in self.cards and attempt.purpose == "reply":
            texts = [
                message.text for message in attempt.exchange.request.messages if message.role == "system"
            ]
            self.cards[attempt.agent].system_prompt = "\n\n".join(texts)

    def begin(self, root: str, status: str = "working") -> None:
        if len(self.cards) > _MOST_AGENTS:
            self.cards.clear()
        self.task_in_hand = None
        card = self.cards.setdefault(root, Card(root, None))
        card.status, card.busy = status, True

    def end(self, status: str) -> None:
        """Show how a run ended, on its root and on all that was still at work."""
        self.mark_stopped("idle" if status == "done" else status)
        for card in self.cards.values():
            if card.parent is None:
                card.status = status
        if status in ("cancelled", "interrupted", "failed"):
            self.tasks = [
                {**task, "status": status}
                if task["id"] == self.task_in_hand and task["status"] != "done"
                else task
                for task in self.tasks
            ]

    def to_dict(self) -> dict[str, Any]:
        cards = [vars(card) | {"transcript": list(card.transcript)} for card in self.cards.values()]
        for card in cards:
            del card["system_prompt"]  # It may hold an `AGENTS.md`, which is never stored.
        return {"cards": cards, "tasks": self.tasks, "task": self.task_in_hand, "node": self.current_node}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        board = cls()
        for fields in data["cards"]:
            transcript = deque(map(tuple, fields["transcript"]), maxlen=_MOST_ENTRIES)
            board.cards[fields["name"]] = Card(**fields | {"transcript": transcript})
        board.tasks, board.task_in_hand = data["tasks"], data["task"]
        board.current_node = data["node"] and tuple(data["node"])
        return board

    def mark_stopped(self, status: str, below: str | None = None) -> None:
        """Give this status to each busy agent: in the whole tree, or only under the agent `below`."""
        for _, card in self.tree(below):
            if card.busy:
                card.status, card.busy = status, False

    def tree(self, parent: str | None = None, depth: int = 0) -> Iterator[tuple[int, Card]]:
        for card in self.cards.values():
            if card.parent == parent:
                yield depth, card
                yield from self.tree(card.name, depth + 1)
