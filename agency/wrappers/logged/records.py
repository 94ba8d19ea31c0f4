"""What a `Log` returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from agency.client import Reply, Usage
from agency.record import CallRecord


@dataclass(frozen=True, kw_only=True)
class LoggedTurn:
    """A turn, a system's run, or a call that was made in neither. Its totals include its helpers'.

    Attributes:
        id: That of its `TurnRecord`.
        started: When it began, in Unix seconds.
        seconds: How long it took, or None if it is unfinished.
        agent: The name of the agent that began it.
        conversation: The agent's conversation id.
        user: That of `Conversations.open`, or an empty text.
        outcome: `"ok"`, `"failed"`, `"paused"`, `"cancelled"`, or `"unfinished"` if it is under way or its
            process was killed.
        error: Why it failed.
        calls: How many attempts and cache hits it has.
        usage: Their tokens.
        usd: Their US dollars, or None if the price of any is not known.
    """

    id: str
    started: float
    seconds: float | None
    agent: str
    conversation: str | None
    user: str
    outcome: Literal["ok", "failed", "paused", "cancelled", "unfinished"]
    error: str | None
    calls: int
    usage: Usage
    usd: float | None


@dataclass(frozen=True, kw_only=True)
class LoggedCall:
    """One attempt, or one cache hit.

    Attributes:
        turn: The id of the turn that made it, which may be a helper's.
        conversation: That turn's conversation id.
        started: When it was sent, in Unix seconds.
        endpoint: Where it went, or None for a client of your own.
        reply: The reply, or None if it failed.
        error: Why it failed.
        partial: The text that had been streamed when it failed.
        record: Its outcome, tokens, price and times.
    """

    turn: str
    conversation: str | None
    started: float
    endpoint: str | None
    reply: Reply | None
    error: str | None
    partial: str
    record: CallRecord
    _read_body: Callable[[], dict[str, Any]] = field(repr=False, compare=False)

    @property
    def body(self) -> dict[str, Any]:
        """The JSON that was sent. It is put together each time, since a long turn's bodies share much.

        For a cache hit it is what would have been sent. For a client of your own it is `Request.to_dict()`.
        """
        return self._read_body()


@dataclass(frozen=True, kw_only=True)
class LogTotal:
    """The calls of one agent to one model on one day.

    Attributes:
        day: Such as `"2031-03-03"`, in local time.
        agent: The agent's name.
        model: The model's name.
        calls: How many attempts and cache hits there were.
        failed: How many of them failed.
        usage: Their tokens.
        usd: Their US dollars, or None if the price of any is not known.
    """

    day: str
    agent: str
    model: str | None
    calls: int
    failed: int
    usage: Usage
    usd: float | None
