"""A turn's progress is stored in its messages: the calls that wait, their helpers, and who is in charge.

A message's `agent_data` may hold:

- `active`, on the result of a handoff: the name of the agent in charge, or "" for the first agent;
- `waited`: the ids of calls that have been in `awaiting`. No later call may reuse such an id, or a late
  decision could reach the wrong call;
- `id`, on a message from a front end: what that front end calls it;
- `run`, on such a message: what the front end calls the request that brought the message;
- `files_seen`, on a result of `Files`: see `tools/files/seen.py`;
- `broken`, on a reply that raised `OutputError`, or that broke off while a front end showed it;
- `refused`, on the unanswered messages of a refused request, until a later one is accepted: the `Cause`;
- `left_out`, on a message without which a request was accepted: see `_calls/left_out.py`;
- `whole`, on a result that was cut: its text before that;
- `keep`, on the result of a tool that has `keep_result`.

While some of its calls have no result, a reply may also hold, by the id of each call:

- `holds`: the call's `Hold`;
- `helpers`: the `InnerHistory` of the helper that the call has started, or of the call's code;
- `decisions`, on the outermost agent's reply: the decisions given so far, by the ids in `awaiting`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from agency._turn.holds import Hold, checked_decision, read_decisions, write_decisions
from agency._turn.transcript import Transcript
from agency._util.fields import read_fields
from agency._util.identity_cache import IdentityCache
from agency.config import Decision
from agency.errors import FormatError
from agency.messages import STEERING, Message, ToolCall, is_unfinished

FIRST_AGENT = ""
CODE = ""  # Stands for the conversation id in the history of the calls that code has made.

_FIELD_TYPES = {
    "active": str,
    "waited": list,
    "id": str,
    "run": str,
    "files_seen": dict,
    "broken": bool,
    "refused": str,
    "left_out": dict,
    "whole": str,
    "keep": bool,
    "holds": dict,
    "helpers": dict,
    "decisions": dict,
}

_bare_messages = IdentityCache[Message]()


@dataclass(frozen=True)
class InnerHistory:
    """The history of what ran inside a tool call: a helper's turn, or the function calls that code made."""

    conversation: str
    transcript: Transcript

    @cached_property
    def as_dict(self) -> dict[str, Any]:
        return {"conversation": self.conversation, **self.transcript.to_dict()}

    @classmethod
    def from_dict(cls, data: object) -> Self:
        types = {"conversation": str, "messages": list, "working": list, "arguments": str}
        fields = read_fields("helper", data, ("conversation", "messages"), **types)
        messages = [Message.from_dict(item) for item in fields["messages"]]
        return cls(fields["conversation"], Transcript.read(messages, fields.get("working")))


def agent_data(message: Message) -> dict[str, Any]:
    return read_fields("message's agent_data", message.agent_data or {}, (), **_FIELD_TYPES)


def with_agent_data(message: Message, **fields: Any) -> Message:
    """Return the message with these fields set. A field that is None is removed."""
    data = {name: value for name, value in (agent_data(message) | fields).items() if value is not None}
    return message if data == (message.agent_data or {}) else replace(message, agent_data=data)


def without_agent_data(message: Message) -> Message:
    """Return the message as a model gets it. Each step gets the same copy, whose count and hash are known."""
    return _bare_messages.get(message) or _bare_messages.set(message, replace(message, agent_data=None))


def check_agent_data(message: Message) -> None:
    """Raise `ValueError` if the message's `agent_data` is damaged, in the histories of its helpers too."""
    data = agent_data(message)
    read_decisions(data.get("decisions", {}))
    if not all(isinstance(call_id, str) for call_id in data.get("waited", ())):
        raise FormatError("The ids of the calls that have waited must be texts.")
    if not all(type(count) is int and count >= 0 for count in data.get("left_out", {}).values()):
        raise FormatError("What is left of a refused message must be a number of characters.")
    for call in message.tool_calls:
        if (inner := inner_history(message, call)) is not None:
            # Most messages are in both lists. To check those twice would double the work at each depth.
            distinct = {id(each): each for each in (*inner.transcript.messages, *inner.transcript.working)}
            for inner_message in distinct.values():
                check_agent_data(inner_message)
        hold_of(message, call)


def is_broken(message: Message) -> bool:
    return bool(message.agent_data and message.agent_data.get("broken"))


def first_unanswered_index(history: Sequence[Message]) -> int:
    """Return the index after the last whole reply. Release 0.2 left a filtered reply unmarked, but blank."""
    for index in reversed(range(len(history))):
        reply = history[index]
        if (
            reply.role == "assistant"
            and (reply.text or reply.tool_calls or reply.attachments)
            and not is_broken(reply)
        ):
            return index + 1
    return 0


def with_holds(reply: Message, approvers: int) -> Message:
    """Return a new reply with a hold on each of its calls."""
    return with_waiting_calls(reply, {call.id: Hold(approvers) for call in reply.tool_calls}, {}, {})


def hold_of(reply: Message, call: ToolCall) -> Hold:
    data = agent_data(reply)
    if call.id in data.get("holds", {}):
        return Hold.from_dict(data["holds"][call.id])
    # A call with no hold may have paused, so it is treated as paused. Version 2 of the history has no holds,
    # and keeps a call's changed arguments with its helper.
    return Hold(approvers=1, arguments=data.get("helpers", {}).get(call.id, {}).get("arguments"))


def inner_history(reply: Message, call: ToolCall) -> InnerHistory | None:
    helpers = agent_data(reply).get("helpers", {})
    return InnerHistory.from_dict(helpers[call.id]) if call.id in helpers else None


def with_waiting_calls(
    reply: Message,
    holds: Mapping[str, Hold],
    inner: Mapping[str, InnerHistory],
    decisions: Mapping[str, Decision],
) -> Message:
    """Return the reply with this data on its unanswered calls, in place of any earlier data on them."""
    return with_agent_data(
        reply,
        holds={call_id: hold.to_dict() for call_id, hold in holds.items()} or None,
        helpers={call_id: history.as_dict for call_id, history in inner.items()} or None,
        decisions=write_decisions(decisions) or None,
    )


def last_reply_index(history: Sequence[Message]) -> int:
    """Return the index of the last message that is neither a tool result nor steering, or else -1."""
    index = len(history) - 1
    while index >= 0 and (history[index].role == "tool" or history[index].origin == STEERING):
        index -= 1
    return index


def unanswered(history: Sequence[Message]) -> list[ToolCall]:
    """Return the calls at the end of a history that have no result."""
    index = last_reply_index(history)
    if index < 0 or not history[index].tool_calls:
        return []
    answered = [message.tool_call_id for message in history[index + 1 :]]
    calls = []
    for call in history[index].tool_calls:
        if call.id in answered:
            answered.remove(call.id)
        else:
            calls.append(call)
    return calls


def is_mid_turn(history: Sequence[Message]) -> bool:
    """Whether a history ends with anything but an answer. System messages count for nothing."""
    last = next((message for message in reversed(history) if message.role != "system"), None)
    return last is not None and (last.role != "assistant" or bool(last.tool_calls) or is_unfinished(last))


def answer_text(history: Sequence[Message]) -> str:
    """Return the text of the answer that ends a history. A server that paused has sent it in parts."""
    start = len(history) - 1
    while start > 0 and is_unfinished(history[start - 1]):
        start -= 1
    return "\n\n".join(part.text for part in history[start:] if part.text)


def awaiting(history: Sequence[Message]) -> list[ToolCall]:
    """Return the calls that nobody has settled, at any depth."""
    decided = _stored_decisions(history)
    return [call for call, hold in _unstarted(history, "") if not hold.is_settled and call.id not in decided]


def decisions_for_turn(history: Sequence[Message], given: Mapping[str, object] | None) -> dict[str, Decision]:
    """Return the stored decisions and the given decisions together. A wrong given decision raises."""
    decisions = _stored_decisions(history)
    if given is None:
        return decisions
    if not isinstance(given, Mapping):
        raise TypeError(f"decisions must be a dict by the calls' ids, not {type(given).__name__}.")
    calls = {call.id: call for call, _ in _unstarted(history, "")}
    for call_id, decision in given.items():
        if call_id not in calls:
            waiting = ", ".join(repr(call.id) for call in awaiting(history)) or "none"
            raise ValueError(f"No call with the id {call_id!r} is waiting. Those that are: {waiting}.")
        decisions[call_id] = checked_decision(calls[call_id], decision)
    return decisions


def _stored_decisions(history: Sequence[Message]) -> dict[str, Decision]:
    if not unanswered(history):
        return {}
    return read_decisions(agent_data(history[last_reply_index(history)]).get("decisions", {}))


def _unstarted(history: Sequence[Message], id_prefix: str) -> Iterator[tuple[ToolCall, Hold]]:
    """Yield the unanswered calls as a person sees them. For a started helper or code, yield its own calls."""
    for call in unanswered(history):
        reply = history[last_reply_index(history)]
        if (inner := inner_history(reply, call)) is not None:
            yield from _unstarted(inner.transcript.working, id_prefix + inner_id_prefix(call))
        else:
            hold = hold_of(reply, call)
            yield ToolCall(id_prefix + call.id, call.name, hold.shown or call.arguments), hold


def inner_id_prefix(call: ToolCall) -> str:
    """Two helpers' models may choose the same ids, so `approve` sees each id with this prefix."""
    return f"{call.id}.{call.name}."


def has_waiting_calls(history: Sequence[Message]) -> bool:
    """Whether the history ends with unanswered calls that a person may have been shown."""
    calls = unanswered(history)
    return bool(calls) and calls[0].id in waited_ids([history[last_reply_index(history)]])


def mark_as_waited(history: list[Message]) -> None:
    """Note the ids of the unanswered calls, which a person may have been shown."""
    if calls := unanswered(history):
        index = last_reply_index(history)
        waited = waited_ids([history[index]]) | {call.id for call in calls}
        history[index] = with_agent_data(history[index], waited=sorted(waited))


def waited_ids(history: Sequence[Message]) -> set[str]:
    marked = [message for message in history if message.agent_data and "waited" in message.agent_data]
    return {call_id for message in marked for call_id in agent_data(message).get("waited", ())}


def with_waited_ids(history: list[Message], ids: set[str]) -> list[Message]:
    """Return the history with all these ids listed in `waited`, even if a memory has dropped their calls."""
    if not (lost := ids - waited_ids(history)):
        return history
    history, oldest = list(history), _oldest_index(history)
    history[oldest] = with_agent_data(history[oldest], waited=sorted(lost | waited_ids([history[oldest]])))
    return history


def active_agent(history: Sequence[Message]) -> str:
    """Return who is in charge. A handoff takes effect once all the calls of its reply have their results."""
    if unanswered(history):
        history = history[: last_reply_index(history) + 1]
    names = (agent_data(message).get("active") for message in reversed(history) if message.agent_data)
    return next((name for name in names if name is not None), FIRST_AGENT)


def with_active_agent(history: list[Message], name: str) -> list[Message]:
    """Return the history with this agent in charge, even if a memory has dropped the handoff's result."""
    if active_agent(history) == name:
        return history
    history = [with_agent_data(message, active=None) for message in history]
    if name != FIRST_AGENT:
        oldest = _oldest_index(history)
        history[oldest] = with_agent_data(history[oldest], active=name)
    return history


def _oldest_index(history: Sequence[Message]) -> int:
    """Return the index of the message that carries data about the whole history.

    That is the oldest message but for system messages. On a newer message, the data would be lost when a
    program takes the latest messages back, as with `fork(messages=agent.messages[:-2])`.
    """
    return next((index for index, message in enumerate(history) if message.role != "system"), 0)
