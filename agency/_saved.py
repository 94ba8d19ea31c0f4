"""The saved-history file."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from agency.errors import FormatError
from agency.messages import Message

_FORMAT = "agency-history"
_VERSION = 1


def write_history(path: str | os.PathLike[str], conversation: str, messages: Sequence[Message]) -> None:
    document = {
        "format": _FORMAT,
        "version": _VERSION,
        "conversation": conversation,
        "messages": [message.to_dict() for message in messages],
    }
    data = json.dumps(document, ensure_ascii=False, indent=1).encode("utf-8", "backslashreplace")
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{os.urandom(6).hex()}.tmp")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data + b"\n")
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def read_history(path: str | os.PathLike[str]) -> tuple[str, list[Message]]:
    """Return the conversation id and the messages."""
    try:
        document = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is damaged: it is not JSON ({error}).") from None
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise FormatError(f"{path} is not a history that Agent.save() wrote.")
    version, conversation, stored = (document.get(key) for key in ("version", "conversation", "messages"))
    if isinstance(version, int) and version > _VERSION:
        raise FormatError(
            f"{path} has format version {version}, from a newer release; this one reads up to {_VERSION}. "
            "Upgrade agency-llm."
        )
    if version != _VERSION or not (conversation and isinstance(conversation, str) and type(stored) is list):
        raise FormatError(f"{path} is damaged: its version, conversation or messages are missing or wrong.")
    messages = []
    for number, item in enumerate(stored, start=1):
        try:
            messages.append(Message.from_dict(item))
        except ValueError as error:
            raise FormatError(f"{path} is damaged at message {number}. {error}") from None
    return conversation, messages
