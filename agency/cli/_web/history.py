"""Mending the messages of a plain agent or of ReAct after a run that did not end well."""

from collections.abc import Mapping, Sequence
from typing import Any

from agency import Message
from agency._turn.progress import unanswered
from agency._util.text import shorten
from agency.tools.tool import error_result

KEEP_MESSAGES = ("Agent", "ReAct")

_SHORTENED_RESULT = 1000

Stored = Sequence[Mapping[str, Any]]


def closed(history: Stored, partial: str, place: int | None) -> Stored:
    """Give each open call a result, and add the part of a reply that the user has read.

    `place` is where that reply began, if messages that steer the agent may have joined since.
    """
    messages = [Message.from_dict(message) for message in history]
    if partial:
        messages.insert(len(messages) if place is None else place, Message("assistant", partial))
    messages += [
        error_result(call, "Interrupted; it may have taken effect.") for call in unanswered(messages)
    ]
    return [message.to_dict() for message in messages]


def after_failure(history: Stored, start: int, *, overflowed: bool) -> Stored:
    """Leave out what could fail every later message too. The failed exchange begins at `start`."""
    exchange = history[start:]
    if not any(message["role"] == "assistant" for message in exchange):
        return history[:start]
    if overflowed:
        exchange = [_shortened(message) if message["role"] == "tool" else message for message in exchange]
    return [*history[:start], *exchange]


def _shortened(result: Mapping[str, Any]) -> Mapping[str, Any]:
    return {**result, "text": shorten(result.get("text", ""), _SHORTENED_RESULT), "attachments": []}
