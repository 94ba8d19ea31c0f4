"""The seam between agents and models: a `Request` goes in, a `Reply` comes back."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, Protocol, get_args

from agency._util.checks import check_choice, check_nesting
from agency._util.fields import Stored, read_fields, without_unset
from agency.messages import Message

Finish = Literal["stop", "length", "tool_calls", "refusal", "unfinished"]
Effort = Literal["none", "low", "medium", "high"]

EFFORTS = get_args(Effort)
_FINISHES = get_args(Finish)


@dataclass(frozen=True)
class Delta(Stored):
    """A piece of a streamed reply.

    Attributes:
        text: More of the answer.
        reasoning: More of the model's visible thinking.
    """

    text: str = ""
    _: KW_ONLY
    reasoning: str = ""

    def to_dict(self) -> dict[str, Any]:
        """Return the piece as JSON values."""
        return without_unset(text=self.text, reasoning=self.reasoning)


Sink = Callable[[Delta], Awaitable[None]]


@dataclass(frozen=True, kw_only=True)
class ToolSpec:
    """What a model is told about a tool.

    Attributes:
        name: What the model calls it by.
        description: What it does and when to use it.
        schema: The JSON Schema of its arguments, an object.
    """

    name: str
    description: str
    schema: Mapping[str, Any] = field(hash=False)

    def __post_init__(self) -> None:
        check_nesting("A tool's schema", self.schema)

    def to_dict(self) -> dict[str, Any]:
        """Return the definition as JSON values."""
        return {"name": self.name, "description": self.description, "schema": dict(self.schema)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "ToolSpec":
        """Rebuild what `to_dict` returned."""
        required = ("name", "description", "schema")
        fields = read_fields("tool", data, required, name=str, description=str, schema=dict, hosted=bool)
        return HostedTool(**fields) if fields.pop("hosted", False) else ToolSpec(**fields)


class HostedTool(ToolSpec):
    """A tool that the vendor runs, such as `WebSearch()`. A provider knows it by its name."""

    def to_dict(self) -> dict[str, Any]:
        """Return the definition as JSON values."""
        return super().to_dict() | {"hosted": True}


def as_specs(tools: Sequence[ToolSpec]) -> tuple[ToolSpec, ...]:
    """Return only what the model sees of each tool. A `Tool` is a `ToolSpec` that can also be run."""
    specs = []
    for tool in tools:
        kind = HostedTool if isinstance(tool, HostedTool) else ToolSpec
        if type(tool) is not kind:
            tool = kind(name=tool.name, description=tool.description, schema=tool.schema)
        specs.append(tool)
    return tuple(specs)


@dataclass(frozen=True, kw_only=True)
class Request(Stored):
    """One call to a model. A field that is not set is not sent.

    Attributes:
        model: The model's name. Unset, the provider's default is used.
        messages: The history.
        tools: The tools that the model may call.
        tool_choice: `"auto"`, `"none"`, `"required"` or a tool's name.
        output_schema: A JSON Schema, of an object, that the answer must follow.
        max_tokens: The most tokens that the reply may take, reasoning included.
        temperature: How freely the model samples.
        effort: How hard the model thinks: `"none"`, `"low"`, `"medium"` or `"high"`.
        stop: Texts at which the reply ends.
        params: Further fields of the request body, sent as they are.
        sample: Tells otherwise equal requests apart in a cache. It is not sent.
        today: Today's date, if `messages` give it as in "Today is Monday, 2031-03-03." A cache key leaves
            out such sentences, so that a recording replays on another day.
        sink: Gets each `Delta`, and so makes the call a streamed one. It is no part of equality,
            `to_dict` or a cache key.
        restart: If set, the sink can start afresh. A wrapper may then try again after text has been sent,
            and calls this before each attempt. The sink only shows progress, so the reply's text may differ
            from what it got. Like `sink`, it is no part of equality, `to_dict` or a cache key.
    """

    model: str | None = None
    messages: Sequence[Message] = ()
    tools: Sequence[ToolSpec] = ()
    tool_choice: str | None = None
    output_schema: Mapping[str, Any] | None = field(default=None, hash=False)
    max_tokens: int | None = None
    temperature: float | None = None
    effort: Effort | None = None
    stop: Sequence[str] = ()
    params: Mapping[str, Any] = field(default_factory=dict, hash=False)
    sample: int | None = None
    today: str | None = None
    sink: Sink | None = field(default=None, compare=False, repr=False)
    restart: Callable[[], None] | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.effort is not None:
            check_choice("effort", self.effort, EFFORTS)
        check_nesting("An output schema", self.output_schema)
        check_nesting("params", self.params)
        object.__setattr__(self, "tools", as_specs(self.tools))
        object.__setattr__(self, "messages", tuple(self.messages))
        object.__setattr__(self, "stop", as_stops(self.stop))
        object.__setattr__(self, "params", dict(self.params or {}))

    def to_dict(self) -> dict[str, Any]:
        """Return the request as JSON values, without its unset fields."""
        return without_unset(
            model=self.model,
            messages=[message.to_dict() for message in self.messages],
            tools=[tool.to_dict() for tool in self.tools],
            tool_choice=self.tool_choice,
            output_schema=self.output_schema,
            max_tokens=self.max_tokens,
            temperature=None if self.temperature is None else float(self.temperature),
            effort=self.effort,
            stop=list(self.stop),
            params=self.params,
            sample=self.sample,
            today=self.today,
        )


def as_stops(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    """Read one stop text, or several, as a tuple."""
    stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
    if stops and not all(isinstance(text, str) and text for text in stops):
        raise ValueError(f"stop must be a non-empty text or a list of them, not {stop!r}.")
    return stops


@dataclass(frozen=True)
class Usage(Stored):
    """Tokens, as the provider counted them. Two usages add with `+`.

    Attributes:
        input_tokens: All that the model read, cached tokens included.
        output_tokens: All that the model wrote, reasoning included.
        cache_read_tokens: The input tokens read from the provider's prompt cache.
        cache_write_tokens: The input tokens written to the provider's prompt cache.
        cache_write_1h_tokens: The written tokens that are kept for an hour, which costs more.
        reasoning_tokens: The output tokens spent on thinking.
        image_tokens: The output tokens spent on generated images, which cost more than text.
        web_searches: The searches that the vendor's own tool made, each of which has a fee.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    _: KW_ONLY
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cache_write_1h_tokens: int = 0
    web_searches: int = 0
    image_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            cache_read_tokens=self.cache_read_tokens + other.cache_read_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            reasoning_tokens=self.reasoning_tokens + other.reasoning_tokens,
            cache_write_1h_tokens=self.cache_write_1h_tokens + other.cache_write_1h_tokens,
            web_searches=self.web_searches + other.web_searches,
            image_tokens=self.image_tokens + other.image_tokens,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the counts that are not zero."""
        return {name: count for name, count in vars(self).items() if count}


@dataclass(frozen=True)
class Reply(Stored):
    """A model's whole answer to one request.

    Attributes:
        message: The assistant message.
        finish: Why it ended: `"stop"`, `"length"`, `"tool_calls"` or `"refusal"`; or `"unfinished"`, when the
            server stopped in the middle of its own tools, and goes on if it is sent the message back.
        usage: What it took to make. A cached reply keeps the usage of the call that made it.
        model: The model that answered, as the server names it.
        cached: Whether it came from a cache, and so cost nothing.
        fallback: Whether it came from a later client of a `Fallback`.
        reported_usd: What the server said that the call cost, in US dollars. Few servers do.
        tier: The service tier or speed that it is billed at, such as `"priority"`. None is the standard one.
        id: The server's id of the response, by which its vendor can find the call. It is no part of equality
            or `to_dict`, so a reply that was read from a cache has none.
    """

    message: Message
    _: KW_ONLY
    finish: Finish = "stop"
    usage: Usage = Usage()
    model: str | None = None
    cached: bool = False
    fallback: bool = False
    reported_usd: float | None = None
    tier: str | None = None
    id: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.message, Message) or self.message.role != "assistant":
            raise ValueError("A reply's message must be a Message with the role 'assistant'.")
        if self.finish not in _FINISHES:
            raise ValueError(f"A reply's finish must be one of {', '.join(_FINISHES)}, not {self.finish!r}.")

    def to_dict(self) -> dict[str, Any]:
        """Return the reply as JSON values, without its unset fields."""
        fields = {name: getattr(self, name) for name in Reply.__dataclass_fields__ if name != "id"}
        return without_unset(**fields | {"message": self.message.to_dict(), "usage": self.usage.to_dict()})


def without_cut_calls(reply: Reply) -> Reply:
    """Drop the calls of a reply that was cut or refused: their arguments may be partial."""
    if reply.finish in ("length", "refusal") and reply.message.tool_calls:
        return replace(reply, message=replace(reply.message, tool_calls=(), provider_data=None))
    return reply


class Client(Protocol):
    """Anything that answers requests: a provider, a wrapper or a fake.

    By convention a provider also has `endpoint` and `model`, and a wrapper keeps its inner client as
    `client`. That is how a cache, a budget or the record of a turn learns what is behind it.
    """

    async def complete(self, request: Request) -> Reply:
        """Answer the request. If it has a sink, give the sink all of the reply's text first."""
        ...
