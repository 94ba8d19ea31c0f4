"""Putting a call to the `approve` functions."""

import re
from dataclasses import replace

from agency._metering.recorder import record_tool
from agency._turn.state import DECLINED
from agency._turn.turn import Turn
from agency._util.loops import call_and_await
from agency._util.workflows import monotonic
from agency.config import Approve, Decline
from agency.errors import CallerError, Paused
from agency.messages import ToolCall
from agency.record import ToolRecord
from agency.tools.tool import Tool, with_effective_arguments

_NO_AGREEMENT = Decline("Those who must approve it could not agree on its arguments.")


async def decide(turn: Turn, tool: Tool, call: ToolCall) -> ToolCall | Decline:
    """Return the call to run, which is the same object unless its arguments were changed, or a refusal."""
    if not (approvers := turn.approvers()):
        return call
    written = shown = with_effective_arguments(tool, replace(call, id=turn.id_prefix + call.id))
    waiting, changes = list(approvers), 0
    while waiting:
        approve = waiting.pop(0)
        answer = await _ask(turn, approve, shown)
        if isinstance(answer, Decline):
            return answer
        if answer != shown:
            # The others agreed to different arguments, so they are asked again.
            shown = with_effective_arguments(tool, answer)
            waiting, changes = [other for other in approvers if other is not approve], changes + 1
            if changes > len(approvers):
                return _NO_AGREEMENT
    return call if shown == written else replace(call, arguments=shown.arguments)


def refusal_text(decline: Decline) -> str:
    return f"{DECLINED} The reason: {decline.reason}" if decline.reason.strip() else DECLINED


async def _ask(turn: Turn, approve: Approve, call: ToolCall) -> ToolCall | Decline:
    try:
        return _read_answer(await call_and_await(approve, call), call)
    except Paused:
        record_tool(
            monotonic(),
            ToolRecord(agent=turn.config.name, name=call.name, outcome="paused", seconds=0.0),
        )
        raise
    except Exception as error:
        if turn.is_resumable_helper and approve in turn.shared_approvers:
            raise CallerError(error) from None
        raise


def _read_answer(answer: object, call: ToolCall) -> ToolCall | Decline:
    if isinstance(answer, Decline):
        return answer
    if isinstance(answer, ToolCall):
        if (answer.id, answer.name) != (call.id, call.name):
            raise TypeError("approve may change a call's arguments, but not its id or name. No call was run.")
        return answer
    if not answer:
        return Decline()
    # A condition such as `re.match(...)` gives these. Other truthy values, such as "Denied" or
    # (False, "too dear"), may mean no.
    if isinstance(answer, re.Match) or answer in (True,):
        return call
    raise TypeError(
        f"approve must return True or False, a Decline or the call, not a {type(answer).__name__}. "
        "No call was run."
    )
