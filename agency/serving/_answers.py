"""A conversation as a client may see it: questions, and their answers as events of no particular protocol.

An answer is all that follows a question, up to the next question. Each reply in it is a step. The events are
JSON objects, and tell the answer from its start:

| `kind` | Fields | Meaning |
|---|---|---|
| `start` | `id` | the answer begins |
| `step` | `id`, `number` | a reply begins. If the last reply had that number, this reply replaces it |
| `text`, `reasoning` | `text` | more of the reply |
| `file`, `source` | `mediaType`, `url`; `url`, `title` | what else the reply has |
| `replied` | | the reply is whole |
| `call` | `id`, `step`, `name`, `input` | a tool has been called |
| `result` | `id`, `status`, `text`, `files` | the call is `ok`, has `failed` or was `declined` |
| `notice` | `text` | the model is no longer sent something |
| `end` | `outcome`, `error`, `waiting` | the turn is `done`, `paused`, `cancelled` or has `failed` |

System messages, the texts of errors, and what happens inside helpers and code never become events. Only the
calls in there that wait for a decision do.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any

from agency._schemas.loose_json import parse_arguments
from agency._turn.state import DECLINED
from agency._turn.teams.progress import (
    agent_data,
    awaiting,
    inner_history,
    is_broken,
    is_mid_turn,
    unanswered,
)
from agency.events import Event
from agency.messages import STEERING, Attachment, Message, ToolCall, data_url

ChatEvent = dict[str, Any]

ANSWER_SUFFIX = "-answer"
POSITION_PREFIX = "stored-"  # A message that a program stored has no id. It gets this and its position.
# A model may repeat a call's id, so a client gets the step's id, a mark and the call's id as one id. The mark
# says whether the agent made the call itself, or a helper or code made it inside another call.
OWN_CALL, INNER_CALL = ":", "/"


@dataclass
class Exchange:
    """A user message at its position in the conversation, and the messages that answer it."""

    position: int
    question: Message
    answer: list[Message] = field(default_factory=list)
    is_latest: bool = True

    @property
    def id(self) -> str:
        return str(agent_data(self.question).get("id", f"{POSITION_PREFIX}{self.position}"))

    @property
    def is_answered(self) -> bool:
        return not (is_mid_turn([self.question, *self.answer]) or is_broken(self.answer[-1]))

    @property
    def run(self) -> str | None:
        return agent_data(self.question).get("run")

    def keep_steps(self, count: int) -> None:
        starts = [n for n, message in enumerate(self.answer) if message.role == "assistant"]
        if count < len(starts):
            del self.answer[starts[count] :]

    def events(self) -> list[ChatEvent]:
        """Return the events of the stored answer, for a time when no turn is adding to it."""
        answer = Answer(self.id)
        events = answer.replay(self.answer)
        if waiting := awaiting(self.answer):
            return [*events, answer.paused(waiting)]
        # The history does not say whether a turn with no answer failed or was cancelled.
        return [*events, end("done") if self.is_answered else end("failed", "Unfinished")]


def exchanges(messages: Sequence[Message], first_position: int = 0) -> list[Exchange]:
    found: list[Exchange] = []
    for position, message in enumerate(messages, first_position):
        if message.role == "user" and message.origin in (None, STEERING):
            if found:
                found[-1].is_latest = False
            found.append(Exchange(position, message))
        elif found and message.role != "system":
            found[-1].answer.append(message)
    return found


class Answer:
    """Makes the events of one answer, first from its stored messages and then from a turn's events."""

    def __init__(self, question_id: str) -> None:
        self._id = question_id + ANSWER_SUFFIX
        self._steps = 0
        self._step = ""
        self._calls: dict[str, ToolCall] = {}
        self._streamed: dict[str, list[str]] = {}  # The pieces of the reply that is arriving, by their kind.

    def replay(self, messages: Sequence[Message]) -> list[ChatEvent]:
        events = [{"kind": "start", "id": self._id}]
        events += [event for message in messages for event in self.of_message(message)]
        if calls := unanswered(messages):
            reply = next(message for message in reversed(messages) if message.role == "assistant")
            events += [self._call(call) for call in calls if inner_history(reply, call) is not None]
        return events

    def translate(self, event: Event) -> list[ChatEvent]:
        if event.parent is not None:
            return []
        if event.kind in ("text", "reasoning"):
            events = [] if self._streamed else [self._begin_step()]
            self._streamed.setdefault(event.kind, []).append(event.text)
            return [*events, {"kind": event.kind, "text": event.text}]
        if event.kind == "message":
            return self.of_message(Message.from_dict(event.data))
        if event.kind == "tool_start":
            return [self._call(ToolCall.from_dict(event.data))]
        if event.kind == "tool_end":
            fields = {"tool_call_id": event.data["id"], "is_error": event.data["is_error"]}
            return self.of_message(Message("tool", event.text, **fields))
        return [{"kind": "notice", "text": event.text}] if event.kind == "left_out" else []

    def partial_reply(self) -> Message:
        """Return what has been streamed of a reply that has not joined the history."""
        text, reasoning = ("".join(self._streamed.get(kind, ())) for kind in ("text", "reasoning"))
        return Message("assistant", text, reasoning=reasoning, agent_data={"broken": True})

    def paused(self, waiting: Sequence[ToolCall]) -> ChatEvent:
        return end("paused") | {"waiting": [self._call(call) | {"approval": call.id} for call in waiting]}

    def of_message(self, message: Message) -> list[ChatEvent]:
        if message.role == "assistant":
            return self._of_reply(message)
        if (call := self._calls.get(message.tool_call_id or "")) is None:
            return []
        shown = self._call(call)
        if not message.is_error:
            return [shown, result(shown["id"], "ok", message.text, message.attachments)]
        return [shown, result(shown["id"], "declined" if is_declined(message) else "failed")]

    def _of_reply(self, reply: Message) -> list[ChatEvent]:
        events: list[ChatEvent] = []
        # The step starts here if nothing was streamed, and starts again if the reply has another text.
        if not self._streamed or self.partial_reply().text.strip() not in ("", reply.text.strip()):
            self._streamed = {}
            events.append(self._begin_step())
        for kind, text in (("reasoning", reply.reasoning), ("text", reply.text)):
            if text and kind not in self._streamed:
                events.append({"kind": kind, "text": text})
        events += [{"kind": "file", **shown_file(attachment)} for attachment in reply.attachments]
        for url, title in dict.fromkeys((citation.url, citation.title) for citation in reply.citations):
            is_link = url is not None and url.startswith(("https://", "http://"))  # Never `javascript:`.
            events.append({"kind": "source", "url": url if is_link else None, "title": title or url or ""})
        self._calls = {call.id: call for call in reply.tool_calls}
        self._steps, self._streamed = self._steps + 1, {}
        return [*events, {"kind": "replied"}]

    def _begin_step(self) -> ChatEvent:
        self._step = f"{self._id}-{self._steps}"
        return {"kind": "step", "id": self._step, "number": self._steps}

    def _call(self, call: ToolCall) -> ChatEvent:
        mark, values = OWN_CALL if call.id in self._calls else INNER_CALL, parse_arguments(call.arguments)
        return {
            "kind": "call",
            "id": f"{self._step}{mark}{call.id}",
            "step": self._step,
            "name": call.name,
            "input": call.arguments if values is None else strict_json(json.dumps(values, default=str)),
        }


def is_declined(result: Message) -> bool:
    return result.is_error and result.text.startswith(f"Error: {DECLINED}")


def result(call_id: str, status: str, text: str = "", files: Sequence[Attachment] = ()) -> ChatEvent:
    shown = [shown_file(file) for file in files]
    return {"kind": "result", "id": call_id, "status": status, "text": text, "files": shown}


def end(outcome: str, error: str | None = None) -> ChatEvent:
    return {"kind": "end", "outcome": outcome, "error": error, "waiting": []}


def shown_file(attachment: Attachment) -> dict[str, str]:
    return {"mediaType": attachment.media_type, "url": data_url(attachment)}


def strict_json(text: str) -> Any:
    """Parse JSON into values that a browser can parse again: NaN and infinity become texts."""
    return json.loads(json.dumps(json.loads(text)), parse_constant=str)


def merged(events: Sequence[Mapping[str, Any]]) -> list[ChatEvent]:
    """Return the events with each run of pieces of text or reasoning as one piece."""
    joined: list[ChatEvent] = []
    for kind, run in groupby(events, itemgetter("kind")):
        if kind in ("text", "reasoning"):
            joined.append({"kind": kind, "text": "".join(event["text"] for event in run)})
        else:
            joined += map(dict, run)
    return joined
