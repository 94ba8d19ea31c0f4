"""An agent's options."""

from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal, Protocol, TypedDict

from agency._util.checks import (
    check_callable,
    check_choice,
    check_client,
    check_count,
    check_nesting,
    check_number,
)
from agency.client import EFFORTS, Client, Effort, HostedTool, ToolSpec, as_stops
from agency.events import EventHandler
from agency.messages import Message, ToolCall


class TextFile(Protocol):
    def write(self, text: str, /) -> object: ...


class RunnableTool(ToolSpec):
    """The base of `Tool`. Annotations here use it, since this module cannot import `Tool` itself."""


@dataclass(frozen=True)
class Decline:
    """What `approve` returns to refuse a call and say why. It is falsy.

    Attributes:
        reason: What the model is told.
    """

    reason: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.reason, str):
            raise TypeError(f"The reason of a Decline must be text, not {type(self.reason).__name__}.")

    def __bool__(self) -> bool:
        return False


Decision = bool | Decline | ToolCall
Stream = TextFile | Callable[[str], object]
Memory = Callable[[Sequence[Message], "Config"], Awaitable[Sequence[Message]]]
Approve = Callable[[ToolCall], Decision | Awaitable[Decision]]


class Options(TypedDict, total=False):
    """What `Agent(...)`, `respond` and `fork` take. None unsets an option, and an unset option is not sent.

    Attributes:
        model: The model's name, in place of the provider's default.
        max_tokens: The most tokens that one reply may take.
        temperature: How freely the model samples.
        effort: How hard the model thinks: `"none"`, `"low"`, `"medium"` or `"high"`.
        stop: A text, or several, at which a reply ends.
        params: Further fields of the request body, sent as they are.
        memory: An async callable `(messages, config) -> messages` that runs before each request.
        stream: A text file, or a sync or async callable, that gets the text as it arrives. False asks for
            whole replies, even with `on_event`.
        tools: Functions or `Tool`s that the model may call, and the vendor's own, such as `WebSearch()`.
        tool_choice: `"auto"`, `"none"`, or, for a turn's first request, `"required"` or a tool's name.
        max_steps: The most requests in one turn, not counting those that ask again for an `output`.
            The default is 20.
        accept_cut: True returns a text that was cut at the token limit, in place of raising `OutputError`.
        approve: A sync or async callable that gets each `ToolCall` before it runs, also those of
            helpers and code. It returns True, False, a `Decline` or the call with other arguments, or raises
            `Paused`.
        on_event: A sync or async callable that gets each `Event`. Replies are then streamed.
        checkpoint: A sync or async callable that gets the agent whenever its history should be saved, so
            that a crash runs no tool twice. `fork` does not copy it.
    """

    model: str | None
    max_tokens: int | None
    temperature: float | None
    effort: Effort | None
    stop: str | Sequence[str] | None
    params: Mapping[str, Any] | None
    memory: Memory | None
    stream: Stream | Literal[False] | None
    tools: Sequence[RunnableTool | HostedTool | Callable[..., Any]] | None
    tool_choice: str | None
    max_steps: int | None
    accept_cut: bool | None
    approve: Approve | None
    on_event: EventHandler | None
    checkpoint: Callable[[Any], object] | None


class TurnOptions(Options, total=False):
    """What `respond` takes besides `output`."""

    client: Client | None
    sample: int | None
    decisions: Mapping[str, Decision] | None
    check: Callable[[Any], object] | None
    on_partial: Callable[[Any], object] | None


@dataclass(frozen=True, kw_only=True)
class Config:
    """An agent's name, client and conversation id, and the value of each of its `Options`.

    Attributes:
        branch: The id under which memories and tools keep what is private to this conversation. It is
            `conversation`, until `load` gives a new one: two agents that load one file must not share it.
        ancestors: The branches that this one was forked or loaded from, each with the fork's Unix time.
        overflowed: True for a memory that is called again because the provider found its messages too long.
            If the memory then returns less, the request is sent once more.
    """

    name: str
    client: Client
    conversation: str
    branch: str = ""
    ancestors: Sequence[tuple[str, float]] = ()
    overflowed: bool = False
    model: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    effort: Effort | None = None
    stop: Sequence[str] = ()
    params: Mapping[str, Any] = field(default_factory=dict)
    memory: Memory | None = None
    stream: Stream | Literal[False] | None = None
    tools: Sequence[RunnableTool | HostedTool] = ()
    tool_choice: str | None = None
    max_steps: int = 20
    accept_cut: bool = False
    approve: Approve | None = None
    on_event: EventHandler | None = None
    checkpoint: Callable[[Any], object] | None = None
    # The agent's own record of what its memories last sent. See `memory/_views.py`.
    _views: dict[Hashable, Any] = field(default_factory=dict, repr=False, compare=False)
    # The messages of the agent that `Conversations` has forked. A refusal never leaves them out.
    _own_messages: Sequence[Message] = field(default=(), repr=False, compare=False)
    # A log deletes turns by these: the user of `Conversations.open`, and the conversations whose messages
    # forks have copied into this one, oldest first.
    _user: str = field(default="", repr=False, compare=False)
    _copied_from: tuple[str, ...] = field(default=(), repr=False, compare=False)

    def __post_init__(self) -> None:
        check_client("An Agent", self.client)
        for name in ("name", "conversation"):
            if not isinstance(getattr(self, name), str) or not getattr(self, name):
                raise ValueError(f"An agent's {name} must be a non-empty text, not {getattr(self, name)!r}.")
        if self.model is not None and not (isinstance(self.model, str) and self.model):
            raise ValueError(f"model must be a model's name, not {self.model!r}.")
        if self.max_tokens is not None:
            check_count("max_tokens", self.max_tokens)
        if self.temperature is not None:
            check_number("temperature", self.temperature, zero_allowed=True)
        if self.effort is not None:
            check_choice("effort", self.effort, EFFORTS)
        check_count("max_steps", self.max_steps)
        if not isinstance(self.accept_cut, bool):
            raise TypeError(f"accept_cut must be True or False, not {self.accept_cut!r}.")
        for name in ("memory", "approve", "on_event", "checkpoint"):
            check_callable(name, getattr(self, name))
        stream = self.stream
        if not (stream is None or stream is False or callable(stream) or hasattr(stream, "write")):
            raise TypeError(
                f"stream must be a text file such as sys.stdout, a callable or False: {stream!r}."
            )
        if not isinstance(self.params, Mapping):
            raise TypeError(f"params must be a dict, not {type(self.params).__name__}.")
        check_nesting("params", self.params)
        object.__setattr__(self, "branch", self.branch or self.conversation)
        object.__setattr__(self, "stop", as_stops(self.stop))
        object.__setattr__(self, "params", MappingProxyType(dict(self.params)))
        object.__setattr__(self, "tools", tuple(self.tools))


def refuse_option(attribute: str) -> None:
    """Raise if an option is being set as an attribute, which would have no effect."""
    if attribute in Config.__dataclass_fields__:
        raise AttributeError(f"An agent's options are fixed. Write agent = agent.fork({attribute}=...).")
