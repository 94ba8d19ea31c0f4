"""What a conversation is made of."""

import base64
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, get_args

from agency._util.fields import Stored, read_fields, without_unset
from agency._util.nesting import is_too_deep
from agency._util.text import digest, fix_surrogates

Role = Literal["system", "user", "assistant", "tool"]

# Values of a message's `origin`.
STEERING = "steer"
RECALL = "recall"
SUMMARY = "summary"

_ROLES = get_args(Role)
MEDIA_TYPES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".pdf": "application/pdf",
}
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "application/pdf": re.compile(rb"\s*%PDF"),
    # The types below are refused. They are recognised because such files are often misnamed .jpg or .pdf.
    "image/avif": re.compile(rb"....ftypavi", re.DOTALL),
    "image/heic": re.compile(rb"....ftyp(hei|mif1)", re.DOTALL),
    "image/tiff": re.compile(rb"II\*\0|MM\0\*"),
    "image/bmp": re.compile(rb"BM....\0\0\0\0", re.DOTALL),
    "text/html": re.compile(rb"\s*<(!doctype )?html", re.IGNORECASE),
}
_MAX_ATTACHMENT_BYTES = 50 * 2**20


@dataclass(frozen=True)
class Attachment:
    """A PNG, JPEG, GIF or WebP image, or a PDF, of at most 50 MiB.

    Attributes:
        data: The file's bytes.
        media_type: Such as `"image/png"` or `"application/pdf"`. A type that the bytes show wins.
    """

    data: bytes = field(repr=False)
    media_type: str

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes):
            raise TypeError("An attachment's data must be bytes. For a file, use Attachment.from_path().")
        if (found := _media_type_of(self.data)) in MEDIA_TYPES.values():
            object.__setattr__(self, "media_type", found)
        if self.media_type not in MEDIA_TYPES.values():
            raise ValueError(f"Cannot attach {self.media_type!r}: use a PNG, JPEG, GIF, WebP or PDF.")
        if not self.data:
            raise ValueError("Cannot attach an empty file.")
        if len(self.data) > _MAX_ATTACHMENT_BYTES:
            raise ValueError("Cannot attach a file of more than 50 MiB.")

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file. Its first bytes give the media type, or else its extension does."""
        by_name = MEDIA_TYPES.get(Path(path).suffix.lower())
        if by_name is None and not Path(path).exists():
            raise ValueError(f"Cannot attach {path}: there is no such file.")
        with open(path, "rb") as file:
            data = file.read(_MAX_ATTACHMENT_BYTES + 1)
        media_type = _media_type_of(data) or by_name
        if media_type is None or media_type not in MEDIA_TYPES.values():
            found = f"it is {media_type}, " if media_type else "it is "
            raise ValueError(f"Cannot attach {path}: {found}not a PNG, JPEG, GIF, WebP or PDF.")
        return cls(data, media_type)

    def to_dict(self) -> dict[str, Any]:
        """Return the attachment as JSON values, with its data in base64."""
        return {"data": base64.b64encode(self.data).decode(), "media_type": self.media_type}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Rebuild what `to_dict` returned."""
        fields = read_fields("attachment", data, ("data", "media_type"), data=str, media_type=str)
        return cls(base64.b64decode(fields["data"], validate=True), fields["media_type"])


def attachment_note(attachment: Attachment) -> str:
    """Return what stands for an attachment where only text can go."""
    return f"[not shown: {attachment.media_type}, {len(attachment.data)} bytes]"


def data_url(attachment: Attachment) -> str:
    return f"data:{attachment.media_type};base64,{base64.b64encode(attachment.data).decode()}"


def _media_type_of(data: bytes) -> str | None:
    return next((name for name, signature in _SIGNATURES.items() if signature.match(data)), None)


@dataclass(frozen=True)
class ToolCall(Stored):
    """A model's request to run a tool.

    Attributes:
        id: What the result refers to.
        name: The tool's name.
        arguments: JSON text, as the model wrote it. It may be invalid.
    """

    id: str
    name: str
    arguments: str = "{}"

    def __post_init__(self) -> None:
        for name in ("id", "name", "arguments"):
            value = getattr(self, name)
            if not isinstance(value, str):
                raise TypeError(f"A tool call's {name} must be text, not {type(value).__name__}.")
            object.__setattr__(self, name, fix_surrogates(value))

    def to_dict(self) -> dict[str, Any]:
        """Return the call as JSON values."""
        return {"id": self.id, "name": self.name, "arguments": self.arguments}


@dataclass(frozen=True)
class Citation(Stored):
    """A source that a reply rests on. A vendor may leave out any of the three fields.

    Attributes:
        url: Where the source is.
        title: Its title, or a file's name.
        text: The passage that is quoted from it.
    """

    url: str | None = None
    title: str | None = None
    text: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, str | None):
                raise TypeError(f"A citation's {name} must be text or None, not {type(value).__name__}.")
            object.__setattr__(self, name, fix_surrogates(value) if value else None)

    def to_dict(self) -> dict[str, Any]:
        """Return the citation as JSON values, without its unset fields."""
        return without_unset(**vars(self))


@dataclass(frozen=True)
class Message(Stored):
    """One entry of a history.

    Attributes:
        role: `"system"`, `"user"`, `"assistant"` or `"tool"`.
        text: What was said. Lone surrogates, which UTF-8 cannot hold, become U+FFFD.
        attachments: The images and PDFs of a user message or a tool's result, or those that the model made.
        tool_calls: The calls that an assistant message asks for.
        tool_call_id: The call that a tool message answers.
        is_error: Whether a tool message reports a failure.
        reasoning: The model's visible thinking, apart from its answer.
        citations: The sources of an assistant message, as from a `WebSearch`.
        origin: None for what the user or the model said; otherwise the part of the library that
            wrote the message, such as `"summary"`, or `"steer"` for what a user said during a turn.
        provider_data: Opaque JSON values, such as signatures, that the provider wants back.
        agent_data: Opaque JSON values that the agent needs in order to go on: who is in charge after a
            handoff, what a paused call waits for, the histories of helpers, and the whole text of a result
            that was cut. No request holds them.
    """

    role: Role
    text: str = ""
    _: KW_ONLY
    attachments: Sequence[Attachment] = ()
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None
    is_error: bool = False
    reasoning: str | None = None
    citations: Sequence[Citation] = ()
    origin: str | None = None
    provider_data: Mapping[str, Any] | None = field(default=None, hash=False, repr=False)
    agent_data: Mapping[str, Any] | None = field(default=None, hash=False, repr=False)

    def __repr__(self) -> str:
        shown = [name for name, about in self.__dataclass_fields__.items() if about.kw_only and about.repr]
        more = "".join(f", {name}={getattr(self, name)!r}" for name in shown if getattr(self, name))
        return f"Message({self.role!r}, {self.text!r}{more})"

    def __post_init__(self) -> None:
        if self.role not in _ROLES:
            raise ValueError(f"A message's role must be one of {', '.join(_ROLES)}, not {self.role!r}.")
        if not isinstance(self.text, str):
            raise TypeError(f"A message's text must be a str, not {type(self.text).__name__}.")
        if (self.role == "tool") != bool(self.tool_call_id):
            raise ValueError("A tool message needs a tool_call_id, and no other message takes one.")
        if not self.text.isascii():
            object.__setattr__(self, "text", fix_surrogates(self.text))
        lists = self.attachments, self.tool_calls, self.citations
        optional = self.reasoning, self.provider_data, self.agent_data
        if lists != ((), (), ()) or optional != (None, None, None):
            self._check_other_fields()

    def _check_other_fields(self) -> None:
        """Check the fields that most messages leave unset, and give each its one form."""
        if self.attachments and self.role == "system":
            raise ValueError("Only a user message, an assistant message or a result can have attachments.")
        if (self.tool_calls or self.citations) and self.role != "assistant":
            raise ValueError("Only an assistant message can have tool calls or citations.")
        for citation in self.citations:
            if not isinstance(citation, Citation):
                raise TypeError(f"A citation must be a Citation, not {type(citation).__name__}.")
        for attachment in self.attachments:
            if not isinstance(attachment, Attachment):
                raise TypeError("An attachment must be an Attachment, such as Attachment.from_path(path).")
        object.__setattr__(self, "attachments", tuple(self.attachments))
        object.__setattr__(self, "tool_calls", tuple(self.tool_calls))
        object.__setattr__(self, "citations", tuple(self.citations))
        object.__setattr__(self, "reasoning", fix_surrogates(self.reasoning) if self.reasoning else None)
        # Data that nests too deeply could not be sent back. Without it, the message goes as any provider's.
        if not self.provider_data or is_too_deep(self.provider_data):
            object.__setattr__(self, "provider_data", None)
        object.__setattr__(self, "agent_data", self.agent_data or None)

    def to_dict(self) -> dict[str, Any]:
        """Return the message as JSON values, without its unset fields."""
        data: dict[str, Any] = {"role": self.role, "text": self.text}
        if self.attachments:
            data["attachments"] = [attachment.to_dict() for attachment in self.attachments]
        if self.tool_calls:
            data["tool_calls"] = [call.to_dict() for call in self.tool_calls]
        if self.citations:
            data["citations"] = [citation.to_dict() for citation in self.citations]
        for name in ("tool_call_id", "is_error", "reasoning", "origin", "provider_data", "agent_data"):
            if value := getattr(self, name):
                data[name] = value
        return data


def with_distinct_ids(calls: Sequence[ToolCall], taken: Collection[str] = ()) -> tuple[ToolCall, ...]:
    """Give a new id to each call whose id is empty, is in `taken`, or repeats an earlier call's."""
    distinct: dict[str, ToolCall] = {}
    for call in calls:
        call_id = call.id
        while not call_id or call_id in distinct or call_id in taken:
            call_id = digest(call_id, "again")
        distinct[call_id] = ToolCall(call_id, call.name, call.arguments)
    return tuple(distinct.values())


def new_call_id(base: str, history: Sequence[Message]) -> str:
    """Make an id for a call that has none. Once a memory has trimmed the history, `base` may repeat."""
    taken = [call.id for message in history for call in message.tool_calls if call.id.startswith(base)]
    return f"{base}_{digest(*taken)[:8]}" if taken else base


def is_instruction(message: Message) -> bool:
    """Whether the message is a system message that the application wrote."""
    return message.role == "system" and message.origin is None


def is_unfinished(message: Message) -> bool:
    """Whether its provider has marked a message as a turn that the server has yet to finish."""
    return bool(message.provider_data and message.provider_data.get("unfinished"))
