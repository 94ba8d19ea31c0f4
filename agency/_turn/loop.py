"""The one loop: ask the model, run the tools that it calls, and ask again until it answers."""

from dataclasses import replace
from typing import Any

from agency._calls.left_out import as_shown
from agency._calls.recorder import Recorder
from agency._calls.retries import complete_with_default_retries
from agency._calls.scope import recorded, sample_in_scope
from agency._calls.user_clients import RecordingClient
from agency._runtime.workflows import replays_run_from_before
from agency._turn.offered import (
    INSTRUCTIONS,
    callable_tools,
    offered_tools,
    with_found_tools,
    with_instructions,
)
from agency._turn.output.broken import call_in_text_error, cut_reply_error, refusal_error
from agency._turn.recovery import Recovery
from agency._turn.state import checked_messages
from agency._turn.teams.handoffs import Team
from agency._turn.teams.progress import (
    answer_text,
    has_waiting_calls,
    is_broken,
    mark_as_waited,
    unanswered,
    waited_ids,
    with_agent_data,
    with_holds,
    without_agent_data,
)
from agency._turn.tool_calls import PendingCalls
from agency._turn.turn import Turn
from agency.client import Delta, HostedTool, Reply, Request, Sink, as_specs, without_cut_calls
from agency.errors import AgencyError, ContextOverflowError, Paused, RequestError, StepLimitError
from agency.messages import STEERING, Message, is_unfinished, with_distinct_ids
from agency.tokens import estimate_input


async def take_turn(turn: Turn, team: Team) -> Any:
    """Return the answer. However the turn ends, it leaves a history from which another can go on."""
    state = turn.state
    state.start_turn(turn.first.name)
    if state.keeper is not None:
        state.keeper.begin_turn(turn.recorder)
    try:
        with turn, turn.span():
            return await _loop(turn, team)
    except Paused:
        mark_as_waited(state.messages)
        raise
    except BaseException:
        if not has_waiting_calls(state.messages):  # A paused call stays paused until it is settled.
            state.close_calls(turn.config, declined=False)
            state.join_steering(turn.config)
        raise
    finally:
        state.last_recorder = turn.recorder
        state.is_running = False
        state.save_soon()


async def _loop(turn: Turn, team: Team) -> Any:
    state = turn.state
    await state.events.flush()
    if state.messages and is_broken(state.messages[-1]) and not state.steering:
        state.messages.pop()  # The model would continue a cut reply, and the rest would pass as the answer.
    team.follow_handoffs()
    if unanswered(state.messages):  # A pause or a crash left them.
        mark_as_waited(state.messages)
        await PendingCalls(turn, callable_tools(turn.config, state.messages)).answer()
        team.follow_handoffs()
    for _ in range(turn.first.max_steps):
        state.join_steering(turn.config)
        if state.keeper is not None:  # The question must outlast a crash during the request.
            await state.keeper.save()
        with Recovery(turn) as recovery:
            reply, answer = await _ask_until_accepted(turn, team, recovery)
        message = _add_reply(turn, reply)
        # This comes before the checkpoint, so that a resumed turn never takes a broken reply for its answer.
        if not (message.tool_calls or reply.finish == "unfinished" or state.steering):
            await _refuse_broken_answer(turn, reply)
        if turn.checkpoint is not None:
            await turn.checkpoint()
        await state.events.flush()
        if message.tool_calls:
            await PendingCalls(turn, callable_tools(turn.config, state.messages)).answer()
            team.follow_handoffs()
        elif reply.finish != "unfinished" and not state.steering:
            return answer_text(state.messages) if turn.wanted is None else answer
    doing = "being steered" if state.steering else "calling tools"
    raise StepLimitError(
        f"Agent {turn.config.name!r} was still {doing} after max_steps={turn.first.max_steps} requests. "
        "Call respond() again to let it go on."
    )


async def apply_memory(turn: Turn, messages: list[Message], *, overflowed: bool = False) -> list[Message]:
    config, state = turn.config, turn.state
    if config.memory is None:
        return messages
    with recorded(Recorder(purpose="memory")) as recorder:
        # A memory must leave room for all that the request will say about tools.
        client, tools = RecordingClient(config.client), offered_tools(config, messages)
        try:
            kept = await config.memory(
                tuple(with_instructions(config, messages)),
                replace(config, client=client, tools=tools, overflowed=overflowed),
            )
        finally:
            state.usage = sum((a.usage for a in recorder.attempts if not a.estimated), state.usage)
    return [message for message in checked_messages(kept) if message.origin != INSTRUCTIONS]


async def _ask_until_accepted(turn: Turn, team: Team, recovery: Recovery) -> tuple[Reply, Any]:
    """Return the next reply and its value. After a refusal, ask again with less of the earlier messages."""
    while True:  # A `Recovery` limits the number of its rounds.
        messages = recovery.with_notes_marked(await apply_memory(turn, team.as_seen(turn.state.messages)))
        try:
            try:
                reply, answer, late_steering = await _ask(turn, messages)
            except ContextOverflowError as error:
                messages = recovery.with_notes_marked(await _shorter_messages(turn, team, messages, error))
                reply, answer, late_steering = await _ask(turn, messages)
        except AgencyError as error:
            if recovery.leave_out_more(messages, error):
                continue
            raise
        if reply.finish != "refusal":
            team.keep_trimmed(recovery.accept(reply.message, messages + late_steering))
            return reply, answer
        if not recovery.leave_out_more(messages, refusal_error(reply)):
            return reply, answer


async def _shorter_messages(
    turn: Turn, team: Team, sent: list[Message], error: ContextOverflowError
) -> list[Message]:
    """Let the memory free more room. Raise the error if it does not, or if part of a reply had arrived."""
    if turn.config.memory is not None and not error.billable:
        messages = await apply_memory(turn, team.as_seen(turn.state.messages), overflowed=True)
        if estimate_input(Request(messages=messages)) < estimate_input(Request(messages=sent)):
            return messages
    raise error


async def _ask(turn: Turn, messages: list[Message]) -> tuple[Reply, Any, list[Message]]:
    """Return the next reply, its value, and the steering messages that came after the memory had run."""
    state, sink = turn.state, turn.sink()
    late_steering: list[Message] = []

    async def complete(request: Request) -> Reply:
        late_steering.extend(state.join_steering(turn.config))
        if late_steering:
            request = replace(request, messages=[*request.messages, *late_steering])
        await state.events.flush()
        reply = state.last_reply = await complete_with_default_retries(turn.config.client, request)
        if not reply.cached:
            state.usage += reply.usage
        return reply

    request = build_request(turn, messages, sink)
    if turn.wanted is None:
        reply = await complete(request)
        answer, must_send = reply.message.text, request.sink is None
    else:
        reply, answer = await turn.wanted.obtain(complete, request, accept_cut=turn.config.accept_cut)
        # Such a reply was not streamed, and is shown only if it is the answer that passed the checks.
        must_send = not (reply.message.tool_calls or reply.finish == "unfinished")
    if must_send and sink is not None:
        await sink(Delta(reply.message.text, reasoning=reply.message.reasoning or ""))
    return reply, answer, late_steering


def build_request(turn: Turn, messages: list[Message], sink: Sink | None) -> Request:
    config, may_stream = turn.config, turn.config.stream is not False
    if not messages:
        raise RequestError(f"Agent {config.name!r} has an empty history. Call listen() before respond().")
    tools = offered_tools(config, messages)
    shown = [without_agent_data(as_shown(m, config)) if m.agent_data else m for m in messages]
    tools, shown = with_found_tools(config, tools, shown)
    request = Request(
        model=config.model,
        messages=with_instructions(config, shown) if tools else shown,
        tools=turn.tool_specs if tools is config.tools else as_specs(tools),
        tool_choice=_tool_choice(turn, messages) if config.tool_choice is not None else None,
        max_tokens=config.max_tokens,
        temperature=config.temperature,
        effort=config.effort,
        stop=config.stop,
        params=config.params,
        sample=sample_in_scope(turn.sample),
        sink=sink if may_stream else None,
    )
    return request if turn.wanted is None else turn.wanted.first_request(request, may_stream=may_stream)


def _tool_choice(turn: Turn, messages: list[Message]) -> str | None:
    """A call is forced only in a turn's first request. After that the model may answer."""
    config, choice = turn.config, turn.config.tool_choice
    if choice in ("auto", "none"):
        return choice if config.tools else None
    own = callable_tools(config, ())
    tools = {tool.name: tool for tool in (*turn.first.tools, *own)}
    if not config.tools or choice not in ("required", *tools):
        raise RequestError(f"tool_choice={choice!r} names none of the agent's tools.")
    if choice in tools and isinstance(tools[choice], HostedTool):
        raise RequestError(f"tool_choice={choice!r} names a vendor's tool, which cannot be forced.")
    last = next((message for message in reversed(messages) if message.origin != STEERING), messages[-1])
    is_steered_answer = last.role == "assistant" and last is not messages[-1]
    if last.role == "tool" or is_unfinished(last) or is_steered_answer:
        return None
    if choice not in ("required", *(tool.name for tool in own)):
        raise RequestError(f"tool_choice={choice!r} names no tool of {config.name!r}, which is in charge.")
    return choice


def _add_reply(turn: Turn, reply: Reply) -> Message:
    """Add the reply's message to the history, and return it."""
    message, history = without_cut_calls(reply).message, turn.state.messages
    if message.tool_calls:
        # Some servers repeat an id, and a decision must never reach a call that it was not meant for.
        if (calls := with_distinct_ids(message.tool_calls, waited_ids(history))) != message.tool_calls:
            message = replace(message, tool_calls=calls)
        history.append(with_holds(message, len(turn.approvers())))
    else:
        history.append(message)
    turn.state.report(turn.config, [message])
    return message


async def _refuse_broken_answer(turn: Turn, reply: Reply) -> None:
    if turn.wanted is not None and turn.wanted.output is not None:
        return
    error = cut_reply_error(reply, accept_cut=turn.config.accept_cut)
    tools = callable_tools(turn.config, turn.state.messages) if turn.config.tools else ()
    error = error or call_in_text_error(reply.message.text, tools)
    # A workflow that release 0.2 began has gone on from such a reply, and its replay must too.
    if error is not None and not replays_run_from_before("broken-answers"):
        turn.state.messages[-1] = with_agent_data(turn.state.messages[-1], broken=True)
        if (attempt := turn.recorder.last_success) is not None:
            await attempt.invalidate()  # Otherwise a cache would give the same reply to every later try.
        await turn.state.events.flush()
        raise error
