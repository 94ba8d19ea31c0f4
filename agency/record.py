"""What a turn did and cost, what the next one would send, and how a batch stands."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from agency._util.checks import check_number
from agency._util.text import format_table, format_usd
from agency.client import Request, Usage
from agency.messages import Message

Purpose = Literal["reply", "memory"]
CallOutcome = Literal["ok", "cached", "failed", "rejected"]
ToolOutcome = Literal["ok", "failed", "declined", "paused"]


@dataclass(frozen=True, kw_only=True)
class Price:
    """What a model costs, in US dollars per million tokens.

    Attributes:
        input: For tokens that the model reads.
        output: For tokens that it writes, reasoning included.
        cache_read: For input that is read from the provider's prompt cache. The default is `input`.
        cache_write: For input that is written to that cache. The default is 1.25 times `input`, or twice
            `input` if it is kept for an hour.
        image_output: For the tokens of images that it generates. The default is `output`.
    """

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    image_output: float | None = None

    def __post_init__(self) -> None:
        for name, price in vars(self).items():
            if price is not None or name in ("input", "output"):
                check_number(f"The {name} price", price, zero_allowed=True)


@dataclass(frozen=True, kw_only=True)
class CallRecord:
    """One attempt at a provider, or one cache hit.

    Attributes:
        agent: The name of the agent that made it.
        purpose: `"reply"`, or `"memory"` for a memory's call, such as a summary.
        outcome: `"ok"`, `"cached"`, `"failed"`, or `"rejected"` by `output=` or `check=`.
        model: The model as the server named it, else as it was asked for.
        error: The name of the error's class, if it failed or its reply did not fit.
        usage: Its tokens. A cache hit has none, nor has an attempt that the server refused.
        usd: US dollars, or None if the price is not known.
        estimated: True if no usage arrived. `usage` and `usd` are then a generous estimate, from the text
            that arrived and how long the attempt ran. A `Budget` charges the same figure.
        waited: The seconds before it that went on limits, on a free connection or on a retry's backoff.
        seconds: How long the attempt itself took.
    """

    agent: str
    purpose: Purpose
    outcome: CallOutcome
    model: str | None
    error: str | None
    usage: Usage
    usd: float | None
    estimated: bool = False
    waited: float
    seconds: float

    def to_dict(self) -> dict[str, Any]:
        """Return the record as JSON values, without the fields that are None."""
        return _without_none(vars(self) | {"usage": self.usage.to_dict()})

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "CallRecord":
        """Rebuild what `to_dict` returned."""
        unset: dict[str, Any] = {"model": None, "error": None, "usd": None}
        return cls(**{**unset, **data, "usage": Usage.from_dict(data["usage"])})


@dataclass(frozen=True, kw_only=True)
class ToolRecord:
    """One tool call.

    Attributes:
        agent: The name of the agent that made it.
        name: The tool's name.
        outcome: `"ok"`, `"failed"`, `"declined"` or `"paused"`.
        seconds: How long it ran. Waiting for approval does not count.
    """

    agent: str
    name: str
    outcome: ToolOutcome
    seconds: float

    def to_dict(self) -> dict[str, Any]:
        """Return the record as JSON values."""
        return dict(vars(self))


@dataclass(frozen=True, kw_only=True)
class TurnRecord:
    """All that one turn did, with its helpers and its memory. It holds no message text. Print it for a table.

    Attributes:
        calls: The attempts and cache hits, in the order in which they began.
        tools: The tool calls, in the order in which they began.
        seconds: How long the whole turn took.
        id: What a `Log` finds the turn by. Ids sort by time.
        started: When it began, in Unix seconds.
    """

    calls: Sequence[CallRecord]
    tools: Sequence[ToolRecord]
    seconds: float
    id: str | None = None
    started: float | None = None

    @property
    def usage(self) -> Usage:
        """The tokens of all its calls."""
        return sum((call.usage for call in self.calls), Usage())

    @property
    def usd(self) -> float | None:
        """The US dollars of all its calls, or None if the price of any is not known."""
        known = [call.usd for call in self.calls if call.usd is not None]
        return sum(known, 0.0) if len(known) == len(self.calls) else None

    def to_dict(self) -> dict[str, Any]:
        """Return the record and its totals as JSON values, without the fields that are None."""
        calls, tools = [call.to_dict() for call in self.calls], [tool.to_dict() for tool in self.tools]
        totals = {"usage": self.usage.to_dict(), "usd": self.usd, "seconds": self.seconds}
        fields = {"id": self.id, "started": self.started, "calls": calls, "tools": tools}
        return _without_none(fields | totals)

    def __str__(self) -> str:
        rows = [["agent", "step", "model or tool", "outcome", "in", "out", "waited", "seconds", "cost"]]
        for call in self.calls:
            outcome = f"{call.outcome}: {call.error}" if call.error else call.outcome
            outcome += " (estimated)" if call.estimated else ""
            numbers = _numbers(call.usage, call.waited, call.seconds, call.usd)
            rows.append([call.agent, call.purpose, call.model or "", outcome, *numbers])
        for tool in self.tools:
            rows.append([tool.agent, "tool", tool.name, tool.outcome, "", "", "", f"{tool.seconds:.2f}", ""])
        waited = sum(call.waited for call in self.calls)
        rows.append(["total", "", "", "", *_numbers(self.usage, waited, self.seconds, self.usd)])
        return format_table(rows, text_columns=4)


@dataclass(frozen=True, kw_only=True)
class Preview:
    """What `respond` would send now.

    Attributes:
        request: What the agent would give its client.
        url: Where the first provider would send it, or None if that makes no HTTP request of ours.
        body: The JSON that the first provider would send, or None if the client is none of ours.
        tokens: An estimate of the request's input tokens.
        dropped: The messages of the history that the memory left out.
    """

    request: Request
    url: str | None
    body: dict[str, Any] | None
    tokens: int
    dropped: Sequence[Message]


@dataclass(frozen=True, kw_only=True)
class Batch:
    """A batch that a vendor is working on.

    Attributes:
        id: The vendor's name for it, or None if its sender was cut off and it has yet to be confirmed.
        status: In the vendor's words, such as `"in_progress"`, or `"unconfirmed"`.
        total: The number of its calls.
        done: How many of them have ended. Anthropic counts them only at the end.
    """

    id: str | None
    status: str
    total: int
    done: int


def _without_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _numbers(usage: Usage, waited: float, seconds: float, usd: float | None) -> list[str]:
    cost = format_usd(usd)
    return [str(usage.input_tokens), str(usage.output_tokens), f"{waited:.2f}", f"{seconds:.2f}", cost]
