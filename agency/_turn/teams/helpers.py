"""A helper is an agent used as a tool. Its turn is tied to its caller's, so that it can pause and resume."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from agency._turn.reporting import combine_handlers, with_parent
from agency._turn.teams.inside import RunningCall
from agency._turn.teams.progress import InnerHistory, answer_text, is_mid_turn
from agency._turn.teams.work_done import with_work_done
from agency._turn.turn import Turn
from agency.config import Config
from agency.errors import CallerError, OutputError, StepLimitError, ToolError
from agency.tools.tool import FunctionTool, ending_error

logger = logging.getLogger(__name__)

Ask = Callable[[str], Awaitable[str]]


class Helper(FunctionTool):
    """What `as_tool` returns."""

    def __init__(self, ask: Ask, *, name: str, description: str) -> None:
        super().__init__(partial(_run, ask), name=name, description=description, timeout=None)


async def _run(ask: Ask, /, message: str) -> str:
    """Gives the tool `message` as its only parameter, so that a model cannot set other keywords of `ask`."""
    return await ask(message)


def is_helper(tool: object) -> bool:
    """False for a helper whose `run` was replaced: that code may do anything, as an ordinary tool may."""
    return isinstance(tool, Helper) and tool.run is tool._function  # noqa: SLF001


def helper_options(config: Config, caller: Turn) -> dict[str, Any]:
    """Return the options that a helper's fork takes from its caller."""
    handler = combine_handlers(config.on_event, caller.config.on_event)
    options: dict[str, Any] = {"on_event": with_parent(handler, caller.config.name)}
    if caller.config.stream is False and config.stream is None:
        options["stream"] = False
    return options


async def run_as_helper(turn: Turn, call: RunningCall | None, respond: Callable[[], Awaitable[str]]) -> str:
    """Take a helper's turn, and store the helper's history with the tool call that started it."""
    if not is_mid_turn(turn.state.messages):
        # The helper had answered, and the process died before the caller got the answer.
        return answer_text(turn.state.messages)
    if call is not None:
        turn.id_prefix, turn.decisions = call.id_prefix, call.turn.decisions
        if call.checkpoint is not None:
            turn.checkpoint = partial(_checkpoint, turn, call, call.checkpoint)
        # Without this checkpoint, a crash during the helper's first request would count as an interruption.
        if turn.checkpoint is not None and call.resumed is None:
            await turn.checkpoint()

    has_failed = False
    try:
        return await respond()
    except Exception as error:
        if ending_error(error, turn.first.name) is not None:
            raise
        has_failed = True
        logger.exception("The helper %r failed.", turn.first.name)
        raise ToolError(with_work_done(_failure(error), [_history(turn)])) from None
    finally:
        if call is not None and has_failed:  # The error already says what the helper did.
            call.histories.pop(turn.first.conversation, None)
        elif call is not None:
            call.keep(_history(turn))


def _history(turn: Turn) -> InnerHistory:
    return InnerHistory(turn.first.conversation, turn.state.transcript())


async def _checkpoint(turn: Turn, call: RunningCall, store: Callable[[], Awaitable[None]]) -> None:
    call.keep(_history(turn))
    try:
        await store()
    except CallerError:
        raise
    except Exception as error:
        raise CallerError(error) from None


def _failure(error: Exception) -> str:
    if isinstance(error, StepLimitError):
        return "The helper ran out of steps (StepLimitError)."
    if isinstance(error, OutputError):
        return "The helper's last reply was cut off or unusable (OutputError)."
    return f"The helper failed with {type(error).__name__}."  # The error's text may hold secrets or paths.
