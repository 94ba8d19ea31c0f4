"""The one loop: ask the model, run the tools that it calls, and ask again until it answers."""

import logging
import re
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from agency._metering.recorder import Recorder, RecordingClient, complete_and_record
from agency._turn.tool_calls import answer_calls
from agency._turn.turn import Turn, checked_messages
from agency.client import HostedTool, Reply, Request, Sink, without_cut_calls
from agency.config import Config
from agency.errors import RequestError, StepLimitError
from agency.messages import Message, is_unfinished

if TYPE_CHECKING:
    from agency._turn.output import Output

logger = logging.getLogger("agency.agent")

# The ways in which models' chat templates write a call of the tool NAME.
_CALL_IN_TEXT = (
    r"""["'](name|tool|function)["']\s*:\s*["']NAME["']"""
    r"""|(<function=|<invoke name=["']|functions\.|\[TOOL_CALLS\]|<tool_call>\s*|tool.sep.>|call:)NAME\b"""
    r"""|(\A\s*\[?|tool_code\s+(print\()?|\|>\[?)NAME\(.*\)"""
)


async def take_turn(turn: Turn, output: object, sample: int | None, *, keep_trimmed: bool) -> Any:
    """Return the answer. With `keep_trimmed`, what the memory returns replaces the history."""
    config, state = turn.config, turn.state
    wanted = output_of(output)
    await state.events.flush()
    await answer_calls(turn)  # Those that a pause left.
    for _ in range(config.max_steps):
        messages = await apply_memory(turn)
        request = build_request(turn, messages, sample, turn.sink())
        if wanted is None:
            reply = await _complete(turn, request)
            answer = reply.message.text
        else:
            reply, answer = await wanted.obtain(partial(_complete, turn), request)

        if keep_trimmed:
            state.messages = messages
        state.add(config, _accepted(reply, config.name))
        await state.events.flush()
        if not (state.messages[-1].tool_calls or reply.finish == "unfinished"):
            if config.tools and wanted is None:
                _warn_of_call_in_text(reply.message.text, config)
            return answer
        await answer_calls(turn)
    raise StepLimitError(
        f"Agent {config.name!r} was still calling tools after max_steps={config.max_steps} requests. "
        "Call respond() again to let it go on."
    )


async def apply_memory(turn: Turn) -> list[Message]:
    config, state = turn.config, turn.state
    if config.memory is None:
        return state.messages
    with Recorder(purpose="memory") as recorder:
        try:
            kept = await config.memory(
                tuple(state.messages), replace(config, client=RecordingClient(config.client))
            )
        finally:
            state.usage = sum((attempt.usage for attempt in recorder.attempts), state.usage)
    return checked_messages(kept)


async def _complete(turn: Turn, request: Request) -> Reply:
    reply = turn.state.last_reply = await complete_and_record(turn.config.client, request)
    if not reply.cached:
        turn.state.usage += reply.usage
    return reply


def build_request(turn: Turn, messages: list[Message], sample: int | None, sink: Sink | None) -> Request:
    config = turn.config
    if not messages:
        raise RequestError(f"Agent {config.name!r} has an empty history. Call listen() before respond().")
    choice = config.tool_choice
    if choice not in (None, "auto", "none"):
        if not config.tools or choice not in ("required", *(tool.name for tool in config.tools)):
            raise RequestError(f"tool_choice={choice!r} names none of the agent's tools.")
        if any(tool.name == choice and isinstance(tool, HostedTool) for tool in config.tools):
            raise RequestError(f"tool_choice={choice!r} names a vendor's tool, which cannot be forced.")
        # The forced call has been made; now the model may answer.
        if messages[-1].role == "tool" or is_unfinished(messages[-1]):
            choice = None
    return Request(
        model=config.model,
        messages=messages,
        tools=turn.tool_specs,
        tool_choice=choice if config.tools else None,
        max_tokens=config.max_tokens,
        temperature=config.temperature,
        effort=config.effort,
        stop=config.stop,
        params=config.params,
        sample=sample,
        sink=sink,
    )


def _accepted(reply: Reply, name: str) -> Message:
    """Return the message that joins the history, with a warning if it is not a whole answer."""
    if reply.finish == "length":
        logger.warning("The reply of %r was cut at the token limit (max_tokens).", name)
    elif reply.finish == "refusal":
        logger.warning("The model refused to answer %r.", name)
    return without_cut_calls(reply).message


def _warn_of_call_in_text(text: str, config: Config) -> None:
    """It is not run, since the model may only be quoting a call, perhaps from a page that it has read."""
    for tool in config.tools:
        if isinstance(tool, HostedTool):
            continue
        if tool.name in text and re.search(_CALL_IN_TEXT.replace("NAME", re.escape(tool.name)), text):
            logger.warning(
                "The reply of %r seems to hold a call of %r in its text, and it was not run. Check that the "
                "server parses this model's tool calls, or use ReAct.",
                config.name,
                tool.name,
            )
            return


def output_of(kind: object) -> "Output | None":
    if kind is None:
        return None
    from agency._turn.output import Output  # It loads pydantic, which `import agency` does not.

    return Output(kind)
