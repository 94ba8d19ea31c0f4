"""An agent as a tool: how its turn is tied to its caller's, so that it can pause, be saved and go on."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeGuard

from agency._turn.progress import SavedHelper
from agency._turn.reporting import combine_handlers, with_parent
from agency._turn.turn import Turn
from agency.config import Config
from agency.errors import CallerError, Paused
from agency.messages import is_unfinished
from agency.tools.tool import FunctionTool, Tool

logger = logging.getLogger("agency.agent")


@dataclass(frozen=True)
class HelperCall:
    """One call of a helper, as its caller's history holds it.

    Attributes:
        id_prefix: Goes before the ids of the helper's own calls.
        saved: Where the helper had got to, if it is being resumed.
        save: Puts the helper's progress into the caller's history.
    """

    id_prefix: str
    saved: SavedHelper | None
    save: Callable[[SavedHelper], None]


Ask = Callable[[str, HelperCall | None], Awaitable[str]]


class Helper(FunctionTool):
    """What `as_tool` returns. Only an agent's own loop gives `ask` a `HelperCall`."""

    def __init__(self, ask: Ask, *, name: str, description: str, call: HelperCall | None = None) -> None:
        self._ask = ask
        super().__init__(partial(_run, ask, call), name=name, description=description, timeout=None)

    @property
    def is_resumable(self) -> bool:
        """False if its `run` was replaced: that code may do anything, so it is run as an ordinary tool."""
        return self.run is self._function

    def for_call(self, call: HelperCall) -> Tool:
        """Return a copy that saves its progress through this call, and resumes from it."""
        tool = Helper(self._ask, name=self.name, description=self.description, call=call)
        schema = tool.schema if self.schema is self._own_schema else self.schema
        return replace(tool, schema=schema, timeout=self.timeout, max_chars=self.max_chars)


async def _run(ask: Ask, call: HelperCall | None, /, message: str) -> str:
    return await ask(message, call)


def is_resumable(tool: object) -> TypeGuard[Helper]:
    return isinstance(tool, Helper) and tool.is_resumable


def helper_options(config: Config, caller: Turn) -> dict[str, Any]:
    """Return what a helper's fork takes from its caller."""
    handler = combine_handlers(config.on_event, caller.config.on_event)
    options: dict[str, Any] = {"on_event": with_parent(handler, caller.config.name)}
    if caller.config.stream is False and config.stream is None:
        options["stream"] = False
    return options


async def run_as_helper(
    turn: Turn, caller: Turn, call: HelperCall | None, respond: Callable[[], Awaitable[str]]
) -> str:
    """Take a helper's turn, and keep its progress in its caller's history."""
    if call is None:
        try:
            return await respond()
        except Paused:
            logger.warning(
                "The helper %r paused inside another tool, so it will start over, and `awaiting` does not "
                "list its calls. Put it among the agent's own tools.",
                turn.first.name,
            )
            raise

    def save() -> None:
        call.save(SavedHelper(turn.first.conversation, turn.state.history()))

    async def checkpoint(outer: Callable[[], Awaitable[None]]) -> None:
        save()
        try:
            await outer()
        except CallerError:
            raise
        except Exception as error:
            raise CallerError(error) from None

    reply = turn.state.messages[-1]
    if reply.role == "assistant" and not (reply.tool_calls or is_unfinished(reply)):
        return reply.text  # It had answered, and the process died before its caller saved the result.
    turn.id_prefix = call.id_prefix
    if caller.checkpoint is not None:
        turn.checkpoint = partial(checkpoint, caller.checkpoint)
        if call.saved is None:
            await turn.checkpoint()  # Or a crash during its first request would count as an interruption.
    try:
        return await respond()
    except Paused:
        save()
        raise
