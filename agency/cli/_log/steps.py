"""A turn's calls, each with what is new in its body, and the JSON form of such a call."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from agency import Log, LoggedCall, LoggedTurn, Reply
from agency._util.fields import without_unset
from agency.cli._log.breaks import Break, Breaks, prefix_key
from agency.cli._log.changes import Segment, align, changed_fields
from agency.cli._log.prompt import Prompt, read_prompt


@dataclass(frozen=True)
class Step:
    """One call, compared with an earlier call of its turn.

    Attributes:
        number: Its place in the turn, from 1.
        compared_with: The earlier call's number. If it is None, all of the body is new.
        earlier_reply: That call's reply.
        options: The options that changed, with None for each that has gone.
        tools: The tools that changed, in the same form.
        messages: The system prompt, and then the other messages.
    """

    number: int
    call: LoggedCall
    compared_with: int | None
    earlier_reply: Reply | None
    options: dict[str, Any]
    tools: dict[str, Any]
    messages: list[Segment]
    prefix_break: Break | None

    def to_dict(self) -> dict[str, Any]:
        call, broken = self.call, self.prefix_break
        segments = [
            {kind: [entry.sent for entry in entries] if kind == "new" else len(entries)}
            for kind, entries in self.messages
        ]
        cost = broken and {name: value for name, value in vars(broken).items() if name != "change"}
        return without_unset(
            number=self.number,
            turn=call.turn,
            conversation=call.conversation,
            started=call.started,
            endpoint=call.endpoint,
            record=call.record.to_dict(),
            compared_with=self.compared_with,
            options=self.options,
            tools=self.tools,
            messages=segments,
            prefix_break=broken and cost and vars(broken.change) | cost,
            reply=call.reply and call.reply.to_dict(),
            error=call.error,
            partial=call.partial,
        )


async def read_steps(log: Log, turn: LoggedTurn) -> AsyncIterator[Step]:
    breaks = Breaks()
    await breaks.look_back(log, turn)
    latest: dict[tuple[object, ...], tuple[int, Reply | None, Prompt]] = {}
    for number, call in enumerate(await log.calls(turn.id), start=1):
        prompt = read_prompt(call.body)
        # A system starts a conversation for each request, and the requests of one agent have much in common.
        key, agent = prefix_key(call), (call.record.agent, call.record.purpose)
        compared_with, reply, before = latest.get(key) or latest.get(agent) or (None, None, Prompt())
        latest[key] = latest[agent] = number, call.reply, prompt
        yield Step(
            number,
            call,
            compared_with,
            reply,
            changed_fields(before.options, prompt.options),
            changed_fields(before.tools, prompt.tools),
            align([*before.system, *before.messages], [*prompt.system, *prompt.messages]),
            breaks.check(call, prompt),
        )
