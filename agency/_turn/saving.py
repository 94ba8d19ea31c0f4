"""Saving a history: its file, and the calls of an application's `checkpoint` function."""

import asyncio
import os
from collections.abc import Callable, Sequence
from typing import Any

from agency._storage.files import read_document, write_document
from agency._turn.progress import check_agent_data
from agency._util.fields import without_unset
from agency._util.loops import call_and_await
from agency._util.workflows import refuse_in_workflow
from agency.errors import FormatError
from agency.messages import STEERING, Message

Ancestors = Sequence[tuple[str, float]]

_FORMAT = "agency-history"
_VERSION = 2
_INSTEAD = "A workflow needs no checkpoint. Pass a history in or out as the to_dict() of each message."


def write_history(
    path: str | os.PathLike[str], conversation: str, ancestors: Ancestors, messages: Sequence[Message]
) -> None:
    refuse_in_workflow("Agent.save()", _INSTEAD)
    fields = without_unset(conversation=conversation, ancestors=list(ancestors))
    # A history that needs nothing of version 2 stays readable by release 0.1.
    is_newer = any(
        m.citations or m.agent_data or m.origin == STEERING or (m.attachments and m.role != "user")
        for m in messages
    )
    version = _VERSION if is_newer else 1
    write_document(path, _FORMAT, version, fields | {"messages": [m.to_dict() for m in messages]})


def read_history(path: str | os.PathLike[str]) -> tuple[str, Ancestors, list[Message]]:
    """Return the conversation id, its ancestors and the messages."""
    refuse_in_workflow("Agent.load()", _INSTEAD)
    document = read_document(path, _FORMAT, _VERSION, "a history that Agent.save() wrote")
    conversation, stored = document.get("conversation"), document.get("messages")
    if not (conversation and isinstance(conversation, str) and isinstance(stored, list)):
        raise FormatError(f"{path} is damaged: its conversation or messages are missing or wrong.")
    try:
        ancestors = tuple((str(name), float(time)) for name, time in document.get("ancestors", ()))
    except (TypeError, ValueError):
        raise FormatError(f"{path} is damaged: each of its ancestors must be an id and a time.") from None
    messages = []
    for number, item in enumerate(stored, start=1):
        try:
            messages.append(Message.from_dict(item))
            check_agent_data(messages[-1])
        except ValueError as error:
            raise FormatError(f"{path} is damaged at message {number}. {error}") from None
    return conversation, ancestors, messages


class Checkpoints:
    """The checkpoints of one turn, which its parallel calls and helpers share."""

    def __init__(self, save: Callable[[Any], object], agent: object) -> None:
        self._save = save
        self._agent = agent
        self._lock = asyncio.Lock()
        self._failure: Exception | None = None

    async def take(self) -> None:
        async with self._lock:  # An older save must not overtake a newer one.
            if self._failure is not None:  # The turn is ending, and another helper must not go on meanwhile.
                raise self._failure
            try:
                await call_and_await(self._save, self._agent)
            except Exception as error:
                self._failure = error
                raise
