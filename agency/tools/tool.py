"""A tool: what the model is told about it, and how one call of it is answered."""

import asyncio
import inspect
import json
import logging
import re
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from agency._runtime.threads import in_thread
from agency._runtime.workflows import USE_A_DURABLE_TOOL, is_io_in_workflow
from agency._schemas.checker import SchemaChecker
from agency._schemas.loose_arguments import reread
from agency._util.checks import check_count, check_number
from agency._util.nesting import TOO_DEEP, is_text_too_deep
from agency.client import HostedTool
from agency.config import RunnableTool
from agency.errors import ToolError, WorkflowSetupError, ends_turn
from agency.messages import Message, ToolCall
from agency.tools._long_results import with_ends_only
from agency.tools._replace import Original, support_replace
from agency.tools._results import split_result

logger = logging.getLogger(__name__)

DEFAULT_TIMEOUT = 300.0
DEFAULT_MAX_CHARS = 20_000

NeedsApproval = bool | Callable[[ToolCall], bool]

_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


@dataclass(frozen=True, kw_only=True)
class Tool(RunnableTool):
    """Something that a model can call. A plain function in `tools=[...]` becomes one by itself.

    `dataclasses.replace(tool, name=...)` gives a copy of the same class, which shares any state with it.

    Attributes:
        name: Up to 64 letters, digits, underscores and hyphens.
        description: What it does and when to use it.
        schema: The JSON Schema of its arguments, an object. Arguments are checked against it.
        run: A sync or async callable that takes the arguments as keywords. A sync callable gets a thread.
            It returns a text, an `Attachment` or a list of both. Anything else is written as JSON.
        timeout: The seconds that a call may take, or None. A sync function cannot be stopped: its
            thread is abandoned.
        max_chars: The model gets the ends of a longer result, and the tool `read_result` for the rest.
        needs_approval: True, or a function from a `ToolCall` to a bool. Such a call pauses the turn, and runs
            only on a yes in `respond(decisions=...)`. Once started, it runs on if the turn is cancelled.
        sequential: True runs each call alone, in the order of the reply's calls.
        deferred: True keeps the definition from the model until it finds the tool with `search_tools`.
        instructions: A text for the system prompt. Equal texts of several tools appear once.
        keep_result: True keeps its results in the history when a memory makes room.
    """

    run: Callable[..., Any]
    timeout: float | None = DEFAULT_TIMEOUT
    max_chars: int = DEFAULT_MAX_CHARS
    needs_approval: NeedsApproval = False
    sequential: bool = False
    deferred: bool = False
    instructions: str | None = None
    keep_result: bool = False
    _original: Original | None = field(default=None, repr=False, compare=False)
    _asks_a_person = False
    _has_long_results = False  # Whether its results often pass `max_chars`.

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        support_replace(cls)

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).pop("_checker", None)  # A copy may have another schema.
        if not _NAME.fullmatch(self.name):
            raise ValueError(
                f"A tool's name must be 1 to 64 letters, digits, _ or -, not {self.name!r}. "
                "Tool.from_function(function, name=...) gives it another."
            )
        if self.schema.get("type") != "object":
            raise ValueError(f'The schema of the tool {self.name!r} must have "type": "object".')
        if not callable(self.run):
            raise TypeError(f"The tool {self.name!r} needs a callable as run=.")
        if self.timeout is not None:
            check_number("timeout", self.timeout)
        check_count("max_chars", self.max_chars)
        if not (isinstance(self.needs_approval, bool) or callable(self.needs_approval)):
            raise TypeError(f"needs_approval must be True, False or a function, not {self.needs_approval!r}.")
        for name in ("sequential", "deferred", "keep_result"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if not isinstance(self.instructions, str | None):
            raise TypeError(f"instructions must be a text, not {type(self.instructions).__name__}.")

    @staticmethod
    def from_function(
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        max_chars: int = DEFAULT_MAX_CHARS,
        needs_approval: NeedsApproval = False,
        sequential: bool = False,
        deferred: bool = False,
        instructions: str | None = None,
        keep_result: bool = False,
    ) -> "Tool":
        """Make a tool from a function's signature and docstring. Arguments are validated with pydantic.

        Arguments that `functools.partial` has bound are hidden from the model, and it cannot set them.
        """
        return FunctionTool(
            function,
            name=name,
            description=description,
            timeout=timeout,
            max_chars=max_chars,
            needs_approval=needs_approval,
            sequential=sequential,
            deferred=deferred,
            instructions=instructions,
            keep_result=keep_result,
        )

    async def answer(self, call: ToolCall) -> Message:
        """Run one call, and return its tool message. A failure is a message with `is_error` set.

        Only `BudgetError`, `AuthError`, `BillingError`, `Paused`, `CacheMissError`, a mistake in a
        workflow's setup and the failure of a `ScriptedClient`'s script are raised.
        """
        try:
            text, attachments = split_result(await self.invoke(call.arguments))
        except ToolError as error:
            return self._finished(error_result(call, str(error)))
        return self._finished(Message("tool", text, attachments=attachments, tool_call_id=call.id))

    def _finished(self, result: Message) -> Message:
        """Apply `max_chars` and `keep_result` to a tool message."""
        if self.keep_result and not result.is_error:
            result = replace(result, agent_data={**(result.agent_data or {}), "keep": True})
        return with_ends_only(result, self.max_chars)

    async def invoke(self, arguments: str) -> Any:
        """Validate JSON arguments, run the tool and return its value. A failure is a `ToolError`."""
        try:
            async with asyncio.timeout(self.timeout) as limit:
                run = partial(self.run, **self._validate_loosely(arguments)[1])
                result = run() if inspect.iscoroutinefunction(run) else await in_thread(run)
                if inspect.isasyncgen(result):
                    return [item async for item in result]
                if inspect.isgenerator(result):  # A generator's body runs only now, and may block or fail.
                    return await in_thread(partial(list, result))
                return await result if inspect.isawaitable(result) else result
        except (Exception, SystemExit) as error:
            ending = ending_error(error, self.name)
            if isinstance(error, ToolError) or ending is error:
                raise
            if ending is not None:
                raise ending from None
            if limit.expired():
                raise ToolError(f"Timed out after {self.timeout} s; it may have taken effect.") from None
            # The error's text may hold secrets or paths, so the model sees only the type.
            logger.exception("The tool %r failed.", self.name)
            raise ToolError(f"The tool failed with {type(error).__name__}.") from None

    def _reread(self, arguments: str) -> str:
        return reread(arguments, self.schema, numbers_as_text=False)

    def _effective_arguments(self, arguments: str) -> tuple[str, ToolError | None]:
        """Return the values that `run` would get, as JSON. For invalid arguments, also return the error."""
        from agency.tools._effective import as_shown  # Loads pydantic, which `import agency` does not.

        try:
            return as_shown(*self._validate_loosely(arguments)), None
        except ToolError as error:
            return self._reread(arguments.strip() or "{}"), error
        except Exception as error:
            logger.exception("The arguments of the tool %r could not be checked.", self.name)
            return arguments, ToolError(f"The tool failed with {type(error).__name__}.")

    def _validate_loosely(self, arguments: str) -> tuple[str, dict[str, Any]]:
        """Return the JSON that the model meant, and its validated values."""
        arguments = arguments.strip() or "{}"
        try:
            return arguments, self._validate(_unless_too_deep(arguments))
        except ToolError:
            if (meant := self._reread(arguments)) == arguments:
                raise
        return meant, self._validate(_unless_too_deep(meant))

    def _validate(self, arguments: str) -> dict[str, Any]:
        try:
            values: dict[str, Any] = json.loads(arguments)
        except ValueError as error:
            raise ToolError(f"Invalid arguments: they are not JSON ({error}).") from None
        if problems := self._checker.problems(values):
            raise ToolError(f"Invalid arguments: {problems}")
        return values

    @cached_property
    def _checker(self) -> SchemaChecker:
        return SchemaChecker(self.schema)


class FunctionTool(Tool):
    """A tool whose schema and validation come from a function. `fields` are the other fields of `Tool`."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        **fields: Any,
    ) -> None:
        from agency.tools._signature import signature_of

        self._function = function
        try:
            self._signature = signature_of(function)
        except RecursionError:
            raise ValueError(f"A tool's schema cannot be {TOO_DEEP}.") from None
        self._own_schema = deepcopy(self._signature.schema)  # Other tools share the signature.
        super().__init__(
            name=self._signature.name if name is None else name,
            description=self._signature.description if description is None else description,
            schema=self._own_schema,
            run=function,
            **fields,
        )

    def _reread(self, arguments: str) -> str:
        # A function's arguments may be converted between numbers and texts. A plain schema's may not.
        return reread(arguments, self.schema, numbers_as_text=True)

    def _validate(self, arguments: str) -> dict[str, Any]:
        if self.schema is not self._own_schema:  # `dataclasses.replace` gave the tool another schema.
            values = super()._validate(arguments)
            if self.run is not self._function:
                return values
        return self._signature.validate(arguments)


class AgentOnlyTool(Tool):
    """A tool that only an agent's own loop can answer. Its arguments are not read."""

    def _effective_arguments(self, arguments: str) -> tuple[str, ToolError | None]:
        return arguments, None


class BuiltInTool(Tool):
    """A tool that the loop itself offers. It has no effects, so `approve` is not asked about it."""


def _unless_too_deep(arguments: str) -> str:
    if is_text_too_deep(arguments):
        raise ToolError(f"Invalid arguments: they are {TOO_DEEP}.")
    return arguments


def ending_error(error: BaseException, tool_name: str) -> BaseException | None:
    """Return the error with which a tool's failure ends the turn, or None if the model is only told of it."""
    if isinstance(error, BaseExceptionGroup):  # The tool has used a `TaskGroup`.
        return next(filter(None, (ending_error(each, tool_name) for each in error.exceptions)), None)
    if is_io_in_workflow(error):
        return WorkflowSetupError(f"The tool {tool_name!r} cannot run in a workflow. {USE_A_DURABLE_TOOL}")
    return error if ends_turn(error) else None


def as_agent_tools(items: Iterable[Any]) -> tuple[Tool | HostedTool, ...]:
    """Turn what a user gave as `tools=` into tools with distinct names."""
    if callable(items) or isinstance(items, Tool | HostedTool | str):
        raise TypeError("tools must be a list, even for one tool: tools=[tool].")
    tools: dict[str, Tool | HostedTool] = {}
    for item in items:
        if isinstance(item, type) and issubclass(item, Tool | HostedTool):
            raise TypeError(f"Pass an instance as a tool: {item.__name__}().")
        if not (isinstance(item, Tool | HostedTool) or callable(item)):
            raise TypeError(
                f"A tool must be a function, a Tool or agent.as_tool(...), not {type(item).__name__}."
            )
        tool = item if isinstance(item, Tool | HostedTool) else FunctionTool(item)
        if tool.name in tools:
            raise ValueError(f"Two tools are named {tool.name!r}.")
        tools[tool.name] = tool
    return tuple(tools.values())


def as_tools(items: Iterable[Any]) -> tuple[Tool, ...]:
    """Like `as_agent_tools`, for code that runs every tool itself."""
    tools = []
    for tool in as_agent_tools(items):
        if isinstance(tool, HostedTool):
            raise TypeError(
                f"Only the vendor can run {type(tool).__name__}(), so it cannot be used here. Give it to an "
                "Agent of its own, and pass that agent's as_tool(...)."
            )
        if isinstance(tool, AgentOnlyTool):
            raise TypeError(f"The handoff {tool.name!r} cannot be used here. Pass the agent's as_tool(...).")
        tools.append(tool)
    return tuple(tools)


def refuse_needing_approval(tools: Iterable[object], where: str) -> None:
    """Refuse tools that pause, in code or a system that cannot be resumed. `where` is that system's name."""
    for tool in tools:
        if isinstance(tool, Tool) and tool.needs_approval:
            raise TypeError(
                f"{where} cannot wait for a decision, which the tool {tool.name!r} needs. Give that tool to "
                "an Agent or to ReAct, or check its calls with approve= in place of needs_approval."
            )


def as_name(text: str) -> str:
    """Make any text into a valid tool name."""
    return re.sub(r"[^a-zA-Z0-9_-]", "_", text)[:64]


def error_result(call: ToolCall, reason: str) -> Message:
    return Message("tool", f"Error: {reason}", tool_call_id=call.id, is_error=True)
