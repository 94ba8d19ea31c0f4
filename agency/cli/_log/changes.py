"""Comparing a request with an earlier one: what is new in it, and where it stops sharing its prefix."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from agency.cli._log.prompt import Entry, Prompt, abbreviated, as_json

_CONTEXT_CHARS, _EXCERPT_CHARS = 30, 90


class Segment(NamedTuple):
    """Messages in a row that both requests have, that only the earlier one has, or that only this one has."""

    kind: Literal["same", "dropped", "new"]
    entries: Sequence[Entry]


@dataclass(frozen=True)
class Change:
    """The first difference between two requests, with an excerpt of each from around that place."""

    part: Literal["model", "tools", "system", "messages"]
    what: str
    before: str
    after: str


def align(before: Sequence[Entry], after: Sequence[Entry]) -> list[Segment]:
    shared = _shared_length(before, after)
    segments = [Segment("same", after[:shared])]
    before, after = before[shared:], after[shared:]
    matcher = SequenceMatcher(None, [entry.text for entry in before], [entry.text for entry in after])
    for tag, start, end, new_start, new_end in matcher.get_opcodes():
        if tag == "equal":
            segments.append(Segment("same", after[new_start:new_end]))
        else:
            segments += [Segment("dropped", before[start:end]), Segment("new", after[new_start:new_end])]
    return [segment for segment in segments if segment.entries]


def changed_fields(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that are new or different, and None for each that has gone."""
    changed = {name: value for name, value in after.items() if name not in before or before[name] != value}
    return changed | {name: None for name in before if name not in after}


def first_change(before: Prompt, after: Prompt, models: tuple[str, str]) -> Change | None:
    """Compare in the order in which vendors cache. Return None if one request only continues the other."""
    if models[0] != models[1]:
        return Change("model", "the model changed", *models)
    if change := _change_of_tools(_in_prefix(before.tools), _in_prefix(after.tools)):
        return change
    if before.system != after.system:
        return Change("system", "the system prompt changed", *_excerpts(before.system, after.system))
    old, new = before.messages, after.messages
    at = _shared_length(old, new)
    if at in (len(old), len(new)) or (at == len(old) - 1 and _continues(old[at], new[at])):
        return None
    first, *others = align(old[at:], new[at:])
    count = len(first.entries)
    subject = f"message {at + 1} was" if count == 1 else f"messages {at + 1} to {at + count} were"
    if first.kind == "same":  # The same text has been split into other parts.
        what = f"message {at + 1} was changed"
    elif first.kind == "new":
        what = f"{subject} inserted"
    elif others[0].kind == "same":
        what = f"{subject} dropped"
    else:
        what = f"{subject} {'changed' if count == len(others[0].entries) else 'replaced'}"
    return Change("messages", what, *_excerpts(old[at : at + 1], new[at : at + 1]))


def repeated_share(before: Prompt, after: Prompt) -> float:
    """Return the share of a request's text that is not new messages."""
    segments = align(before.messages, after.messages)
    new = sum(_size(entry.text) for segment in segments if segment.kind == "new" for entry in segment.entries)
    texts = [as_json(after.tools), *(entry.text for entry in [*after.system, *after.messages])]
    return 1 - new / sum(map(_size, texts))


@lru_cache(maxsize=1024)  # A memory that drops a message at each step has the others measured each time.
def _size(text: str) -> int:
    return len(abbreviated(text))


def _shared_length(before: Sequence[object], after: Sequence[object]) -> int:
    pairs = enumerate(zip(before, after, strict=False))
    return next((at for at, (old, new) in pairs if old != new), min(len(before), len(after)))


def _continues(before: Entry, after: Entry) -> bool:
    """Several formats join two messages of one role, so a request's last message may grow."""
    at = _shared_length(before.parts, after.parts)
    if before.role != after.role or at == len(before.parts):
        return before.role == after.role
    old, new = before.parts[at], after.parts[at] if at < len(after.parts) else None
    return at == len(before.parts) - 1 and isinstance(old, str) and str(new).startswith(old)


def _in_prefix(tools: dict[str, Any]) -> dict[str, Any]:
    return {name: tool for name, tool in tools.items() if not tool.get("defer_loading")}


def _change_of_tools(before: dict[str, Any], after: dict[str, Any]) -> Change | None:
    names = _around_difference(", ".join(before), ", ".join(after))
    for name, tool in changed_fields(before, after).items():
        if name in before and tool is not None:
            excerpts = _around_difference(as_json(before[name]), as_json(tool))
            return Change("tools", f"the tool {name} changed", *excerpts)
        return Change("tools", f"the tool {name} was {'removed' if tool is None else 'added'}", *names)
    return None if list(before) == list(after) else Change("tools", "the order of the tools changed", *names)


def _excerpts(before: Sequence[Entry], after: Sequence[Entry]) -> tuple[str, str]:
    old, new = (abbreviated("\n".join(entry.text for entry in entries)) for entries in (before, after))
    return _around_difference(old, new)


def _around_difference(before: str, after: str) -> tuple[str, str]:
    start = max(0, _shared_length(before, after) - _CONTEXT_CHARS)
    end = start + _EXCERPT_CHARS

    def excerpt(text: str) -> str:
        return f"{'...' if start else ''}{text[start:end]}{'...' if len(text) > end else ''}"

    return excerpt(before), excerpt(after)
