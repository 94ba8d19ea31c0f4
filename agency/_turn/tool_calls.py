"""Running a reply's tool calls, so that none can ever be started twice."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

from agency._calls.scope import changed_scope, record_tool
from agency._runtime.event_loops import cancel_and_wait, finish_despite_cancellation
from agency._runtime.workflows import in_workflow, monotonic, replays_run_from_before
from agency._turn.approval import decide
from agency._turn.holds import Hold
from agency._turn.saving import SharedCheckpoints
from agency._turn.state import DECLINED, INTERRUPTED
from agency._turn.teams.handoffs import handoff_result
from agency._turn.teams.helpers import is_helper
from agency._turn.teams.inside import RunningCall
from agency._turn.teams.progress import (
    CODE,
    InnerHistory,
    hold_of,
    inner_history,
    last_reply_index,
    unanswered,
    with_waiting_calls,
)
from agency._turn.teams.work_done import with_work_done
from agency._turn.turn import Turn
from agency._util.text import shorten
from agency.config import Decline
from agency.errors import CallerError, Paused, RequestError, ToolError
from agency.messages import Message, ToolCall
from agency.record import ToolOutcome, ToolRecord
from agency.tools._results import as_text, without_attachments
from agency.tools.code.functions import functions_of
from agency.tools.files.seen import seeing, with_versions
from agency.tools.handoff import Handoff
from agency.tools.tool import Tool, as_name, error_result

CHANGED = "This call was approved with other arguments: {arguments}"

_MOST_CALLS_SAVED_SINGLY = 4  # More calls than this share their checkpoints.
_MOST_NAMES_LISTED = 20


@dataclass(eq=False)
class _Call:
    """One call of a reply.

    Attributes:
        written: The call as the model wrote it.
        hold: Where the call's approval stands.
        inner: The history of the helper or code that ran inside the call, if the call can resume from it.
        tool: The tool to run, or None if the call is not to be run.
        result: The call's tool message, or None while the call waits or can be resumed.
        pause: The `Paused` error, if the call has paused.
    """

    written: ToolCall
    hold: Hold
    inner: InnerHistory | None
    tool: Tool | None = None
    result: Message | None = None
    is_declined: bool = False
    pause: Paused | None = None

    @property
    def approved(self) -> ToolCall:
        arguments = self.hold.arguments
        return self.written if arguments is None else replace(self.written, arguments=arguments)

    @property
    def outcome(self) -> ToolOutcome:
        if self.pause is not None:
            return "paused"
        if self.is_declined:
            return "declined"
        return "failed" if self.result is None or self.result.is_error else "ok"

    def set_interrupted(self) -> None:
        self.set_result(error_result(self.written, INTERRUPTED), [] if self.inner is None else [self.inner])

    def set_result(self, result: Message, inside: Iterable[InnerHistory] = ()) -> None:
        """Set the tool message. An error's text also lists what had been done inside the call."""
        text = with_work_done(result.text, inside) if result.is_error else result.text
        if self.hold.arguments is not None:
            text = f"{text}\n\n{CHANGED.format(arguments=self.hold.arguments)}".lstrip()
        self.result = result if text == result.text else replace(result, text=text)


class PendingCalls:
    """The unanswered calls of a turn's latest reply.

    Each call is first recorded as interrupted, and its result then replaces that. So however the turn
    ends, and whenever the history is saved or forked, no call that has started can be started again. For a
    helper, the helper's own saved history is recorded instead. That history protects its calls in this way.
    """

    def __init__(self, turn: Turn, tools: Iterable[object]) -> None:
        self._turn = turn
        self._history = turn.state.messages
        self._reply_index = last_reply_index(self._history)
        self._first_result = len(self._history)
        self._tools = {tool.name: tool for tool in tools if isinstance(tool, Tool)}
        self._calls: list[_Call] = []
        self._shared_checkpoints: SharedCheckpoints | None = None

    async def answer(self) -> None:
        """Decide all of the calls, then run them and add their results to the history, or raise `Paused`."""
        for written in unanswered(self._history):
            self._calls.append(await self._prepare(written))
        try:
            for group in self._groups():
                await self._run_together(group)
                if self._pause() is not None:
                    break
        finally:
            self._report(self._history[self._first_result :])
        await self._turn.state.events.flush()
        if (pause := self._pause()) is not None:
            raise pause

    async def _prepare(self, written: ToolCall) -> _Call:
        """Decide what is to be done with a call."""
        reply, tool = self._history[self._reply_index], self._tools.get(written.name)
        call = _Call(written, hold_of(reply, written), inner_history(reply, written))
        if call.inner is not None:  # The call was approved when it started, and needs no approval now.
            if tool is not None and _can_resume(tool, call.inner):
                call.tool = tool
            else:  # The agent has been given other tools since.
                call.set_interrupted()
            return call
        if tool is None:
            call.result = error_result(written, _no_such_tool(written.name, list(self._tools)))
            return call

        call.hold, obstacle = await decide(self._turn, tool, written, call.hold)
        if isinstance(obstacle, Decline):
            reason = f" The reason: {obstacle.reason}" if obstacle.reason.strip() else ""
            call.result, call.is_declined = error_result(written, DECLINED + reason), True
        elif isinstance(obstacle, ToolError):
            call.set_result(error_result(written, shorten(str(obstacle), tool.max_chars)))
        elif isinstance(obstacle, Paused):
            call.pause = obstacle
            self._record(call, monotonic())
        else:
            call.tool = tool
        return call

    def _groups(self) -> list[list[_Call]]:
        """Return the calls in groups that run one after another. While any call waits, no tool runs."""
        groups: list[list[_Call]] = [[]]
        to_run = [] if self._pause() else [call for call in self._calls if call.tool is not None]
        for call in to_run:
            if groups[-1] and (_runs_alone(call) or _runs_alone(groups[-1][-1])):
                groups.append([])
            groups[-1].append(call)
        # A workflow that release 0.2 began ran all the calls at once, and its replay must too.
        if len(groups) > 1 and replays_run_from_before("sequential-calls"):
            groups = [to_run]
        # The calls that already have a result, such as a refusal, are reported with the first group.
        groups[0] = [call for call in self._calls if call.result is not None or call in groups[0]]
        return groups

    async def _run_together(self, group: list[_Call]) -> None:
        to_start = [call for call in group if call.result is None]
        for call in group:
            self._turn.decisions.pop(self._turn.id_prefix + call.written.id, None)
        for call in to_start:
            self._record_start(call)
        self._write()
        tasks: list[asyncio.Task[None]] = []
        try:
            await self._save()
            # Temporal would record a wait as a timer, and could then not replay a run that release 0.2 began.
            if len(to_start) > _MOST_CALLS_SAVED_SINGLY and self._turn.checkpoint and not in_workflow():
                # Only helpers are worth a wait: each asks at every step, and has a whole history to save.
                waits = sum(is_helper(call.tool) for call in to_start) > _MOST_CALLS_SAVED_SINGLY
                self._shared_checkpoints = SharedCheckpoints(self._save, waits=waits)
            tasks += [asyncio.create_task(self._run(call)) for call in group]
            await asyncio.gather(*tasks)
        finally:
            if not tasks:  # The checkpoint failed, so nothing has started.
                for call in to_start:
                    call.result = None
                self._write()
            await cancel_and_wait(*tasks)
            self._shared_checkpoints = None

    def _record_start(self, call: _Call) -> None:
        if isinstance(call.tool, Handoff):
            earlier = self._history[self._reply_index + 1 : self._first_result]
            earlier += [other.result for other in self._calls if other.result is not None]
            call.result, call.tool = handoff_result(self._turn, call.tool, call.written, earlier), None
        # A resumed helper can stand on its saved history only if checkpoints keep that history up to date.
        elif call.inner is None or not is_helper(call.tool) or self._turn.checkpoint is None:
            call.set_interrupted()

    async def _run(self, call: _Call) -> None:
        """Get one call's result, with its events, record and span."""
        turn, approved = self._turn, call.approved
        await turn.emit("tool_start", approved.name, approved.to_dict())
        tracer, agent, name, started = turn.tracer, turn.config.name, _safe_name(approved), monotonic()
        try:
            with nullcontext() if tracer is None else tracer.tool_span(agent, name, approved) as span:
                if call.tool is not None and call.hold.needs_decision:
                    await finish_despite_cancellation(self._execute_and_save(call, call.tool))
                elif call.tool is not None:
                    await self._execute(call, call.tool)
                assert call.result is not None
                if tracer is not None and span is not None:
                    tracer.add_tool_result(span, call.outcome, call.result)
        except Paused:
            if call.pause is None:  # When a tool pauses, the other calls may finish first.
                raise
        finally:
            self._record(call, started)
        if (result := call.result) is not None:
            await turn.emit("tool_end", result.text, approved.to_dict() | {"is_error": result.is_error})
        await self._checkpoint()

    async def _execute_and_save(self, call: _Call, tool: Tool) -> None:
        await self._execute(call, tool)
        await self._checkpoint()  # A turn that has been cancelled takes no later checkpoint.

    async def _execute(self, call: _Call, tool: Tool) -> None:
        async def checkpoint_helper() -> None:
            [call.inner], call.result = running.histories.values(), None
            await self._checkpoint()

        checkpoint = checkpoint_helper if is_helper(tool) and self._turn.checkpoint is not None else None
        running = RunningCall(self._turn, call.written, call.inner, checkpoint, answer_last_call)
        try:
            with (
                changed_scope(caller=running, tracer=self._turn.tracer),
                seeing(self._history, may_have_forgotten=self._turn.config.memory is not None) as seen,
            ):
                if call.inner is not None and call.inner.conversation == CODE:
                    result = await running.finish_code(tool)
                else:
                    result = await self._result(tool, call.approved)
            call.set_result(with_versions(result, seen.new), running.histories.values())
        except BaseException as error:
            self._record_stop(call, tool, list(running.histories.values()), error)
            if isinstance(error, Paused) and call.pause is None:
                raise _cannot_wait(tool) from None
            if isinstance(error, CallerError) and not self._turn.is_inside_a_call:
                raise error.error from error.error.__cause__
            raise
        finally:
            self._write()

    def _record_stop(self, call: _Call, tool: Tool, inside: list[InnerHistory], error: BaseException) -> None:
        """Leave a call that raised unanswered if resuming it repeats no work. Else mark it interrupted."""
        waiting = [history for history in inside if unanswered(history.transcript.working)]
        if waiting and len(inside) == 1 and _can_resume(tool, inside[0]):
            call.inner, call.result = inside[0], None
        elif isinstance(error, Paused) and not waiting:  # The tool itself has asked to be called again.
            call.inner, call.result, call.hold = None, None, replace(call.hold, is_settled=False)
        else:
            call.set_result(error_result(call.written, INTERRUPTED), inside)
        if isinstance(error, Paused) and call.result is None:
            call.pause = error

    async def _result(self, tool: Tool, call: ToolCall) -> Message:
        return await tool.answer(call)

    async def _checkpoint(self) -> None:
        await (self._save() if self._shared_checkpoints is None else self._shared_checkpoints.take())

    async def _save(self) -> None:
        if self._turn.checkpoint is not None:
            self._write()
            await self._turn.checkpoint()

    def _pause(self) -> Paused | None:
        return next((call.pause for call in self._calls if call.pause is not None), None)

    def _write(self) -> None:
        """Bring the history up to date with the calls."""
        waiting = {call.written.id: call for call in self._calls if call.result is None}
        self._history[self._reply_index] = with_waiting_calls(
            self._history[self._reply_index],
            {call_id: call.hold for call_id, call in waiting.items()},
            {call_id: call.inner for call_id, call in waiting.items() if call.inner is not None},
            self._turn.decisions if waiting and not self._turn.is_inside_a_call else {},
        )
        self._history[self._first_result :] = [call.result for call in self._calls if call.result is not None]

    def _record(self, call: _Call, started: float) -> None:
        agent, name, seconds = self._turn.config.name, _safe_name(call.written), monotonic() - started
        record_tool(started, ToolRecord(agent=agent, name=name, outcome=call.outcome, seconds=seconds))

    def _report(self, results: list[Message]) -> None:
        self._turn.state.report(self._turn.config, results)


class _CallForValue(PendingCalls):
    """A call that a system or a model's code makes, for the tool's value. Its messages are not reported."""

    value: Any = None
    cut_error: Callable[[str], Awaitable[str]] | None = None

    async def _result(self, tool: Tool, call: ToolCall) -> Message:
        try:
            self.value = without_attachments(await tool.invoke(call.arguments))
        except ToolError as error:
            text = await self.cut_error(str(error)) if self.cut_error else shorten(str(error), tool.max_chars)
            return error_result(call, text)
        return Message("tool", shorten(as_text(self.value), tool.max_chars), tool_call_id=call.id)

    def _report(self, results: list[Message]) -> None:
        pass


async def answer_last_call(
    turn: Turn, tool: Tool, cut_error: Callable[[str], Awaitable[str]] | None = None
) -> Any:
    """Run the one call at the end of a turn's history. Return the tool's value, or raise `ToolError`.

    `cut_error` fits the tool's error into `max_chars`. Without it, a long error keeps its two ends.
    """
    call = _CallForValue(turn, [tool])
    call.cut_error = cut_error
    await call.answer()
    if (result := turn.state.messages[-1]).is_error:
        raise ToolError(result.text.removeprefix("Error: "))
    return call.value


def _no_such_tool(name: str, names: list[str]) -> str:
    if len(names) <= _MOST_NAMES_LISTED:
        return f"There is no tool {name!r}. The tools are: {', '.join(names)}."
    nearest = get_close_matches(as_name(name), names, n=5, cutoff=0)
    return f"There is no tool {name!r}. The nearest names are: {', '.join(nearest)}."


def _can_resume(tool: Tool, history: InnerHistory) -> bool:
    return bool(functions_of(tool)) if history.conversation == CODE else is_helper(tool)


def _cannot_wait(tool: Tool) -> RequestError:
    return RequestError(
        f"A call inside the tool {tool.name!r} had to wait for a person, and was not run: going on later "
        "would repeat that tool's work. Give the helper or the code tool to the agent itself."
    )


def _runs_alone(call: _Call) -> bool:
    return call.tool is not None and call.tool.sequential


def _safe_name(call: ToolCall) -> str:
    """A model may write any text as a tool's name, and records and spans must not hold a model's text."""
    return call.name if call.name == as_name(call.name) else "(invalid name)"
