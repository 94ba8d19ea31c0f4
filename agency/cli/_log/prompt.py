"""Reading a request's body, in any wire format, as the parts that a vendor's prompt cache sees."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

_MESSAGE_FIELDS = ("messages", "input", "contents", "inputs")
_SYSTEM_FIELDS = ("system", "systemInstruction", "instructions")
_TOOL_FIELDS = ("tools", "tool_schemas")
_CONTENT_FIELDS = ("content", "parts", "text")
_TEXT_TYPES = ("text", "input_text", "output_text")
# A model reads none of these fields, and a cache marker is on another message in each request.
_UNREAD = ("cache_control", "prompt_cache_breakpoint", "agent_data")

_SPEAKER = re.compile(r"(?:\A|\n)(System|User|Assistant):(?: |\Z)")
_BASE64 = re.compile(r"(?<![A-Za-z0-9+/_-])[A-Za-z0-9+/_-]{200,}=*")


@dataclass(frozen=True)
class Entry:
    """One message.

    Attributes:
        role: Its role, or the type of an item that has no role.
        parts: Each text as a string, and all else as the JSON values that were sent.
        sent: The message as it was in the body.
    """

    role: str
    parts: list[Any]
    sent: Any = field(compare=False)

    @cached_property
    def text(self) -> str:
        """The whole message as one text, for comparing and for excerpts."""
        parts = [part if isinstance(part, str) else as_json(part) for part in self.parts]
        return f"{self.role}: {' '.join(parts)}"


@dataclass(frozen=True)
class Prompt:
    """A body's parts.

    Attributes:
        options: The fields that are none of the others.
        tools: Each tool's definition, by its name, in order.
    """

    options: dict[str, Any] = field(default_factory=dict)
    tools: dict[str, Any] = field(default_factory=dict)
    system: list[Entry] = field(default_factory=list)
    messages: list[Entry] = field(default_factory=list)


def read_prompt(body: dict[str, Any]) -> Prompt:
    options = dict(body)
    tools = [tool for name in _TOOL_FIELDS for tool in _as_list(options.pop(name, None))]
    instructions = [options.pop(name) for name in _SYSTEM_FIELDS if name in options]
    system = [
        _entry(sent if isinstance(sent, dict) else {"content": sent}, "system") for sent in instructions
    ]
    sent = next((options.pop(name) for name in _MESSAGE_FIELDS if name in options), None)
    messages = [_entry(item) for item in (_split_text(sent) if isinstance(sent, str) else _as_list(sent))]
    while messages and messages[0].role in ("system", "developer"):
        system.append(messages.pop(0))
    return Prompt(options, _by_name(tools), system, messages)


def abbreviated(text: str) -> str:
    """Shorten each run of base64. A JSON text stays valid."""
    return _BASE64.sub(lambda run: f"{run[0][:16]}[... {len(run[0])} characters]", text)


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None or value == "" else [value]


def _split_text(text: str) -> list[dict[str, str]]:
    """Split a text generation prompt by its speakers. Its last "Assistant:" only asks for the reply."""
    start, *pieces = _SPEAKER.split(text)
    said = [("user", start), *zip(pieces[::2], pieces[1::2], strict=True)]
    return [{"role": speaker.lower(), "content": content} for speaker, content in said if content]


def _entry(sent: Any, role: str | None = None) -> Entry:
    fields = _without_unread(sent) if isinstance(sent, dict) else {"content": sent}
    role = str(fields.pop("role", None) or role or fields.pop("type", "item"))
    parts = [_part(part) for name in _CONTENT_FIELDS for part in _as_list(fields.pop(name, None))]
    return Entry(role, [*parts, fields] if fields else parts, sent)


def _part(part: Any) -> Any:
    """A text that takes a cache marker is sent as an object, and is still the same text."""
    if not isinstance(part, dict):
        return part
    part = _without_unread(part)
    is_text = part.keys() - {"type"} == {"text"} and part.get("type", "text") in _TEXT_TYPES
    return part["text"] if is_text else part


def _without_unread(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in _UNREAD}


def _by_name(tools: list[Any]) -> dict[str, Any]:
    named = {}
    for tool in tools:
        if isinstance(tool, str) and tool.startswith("{"):  # `Local` sends each tool as a JSON text.
            tool = json.loads(tool)
        if not isinstance(tool, dict):
            tool = {"name": tool}
        for function in tool.get("functionDeclarations") or [tool.get("function") or tool]:
            fields = _without_unread(function)
            named[str(fields.get("name") or fields.get("type") or next(iter(fields), ""))] = fields
    return named
