"""A tool that a workflow calls and a worker runs."""

import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from agency._turn.state import INTERRUPTED
from agency._util.signatures import read_signature
from agency.client import HostedTool, ToolSpec
from agency.errors import ToolError
from agency.messages import Attachment, Message, ToolCall
from agency.temporal._calls import WorkerLost, call_activity
from agency.temporal._payloads import RUN_TOOL
from agency.tools._results import as_json
from agency.tools.files.seen import current_seen
from agency.tools.tool import FunctionTool, Tool, as_tools, error_result

_IDEMPOTENT_ATTEMPTS = 5
_MOST_FILES_SEEN = 200  # Each call adds their versions to the workflow's history.
_IN_THE_WORKFLOW = (
    "name",
    "description",
    "schema",
    "needs_approval",
    "sequential",
    "deferred",
    "instructions",
    "keep_result",
)
_OF_THE_CLASS = ("_asks_a_person", "_has_long_results")  # The agent's loop and its memory read these too.


def durable_tool(
    tool: Callable[..., Any] | ToolSpec,
    *,
    idempotent: bool = False,
    arguments: Mapping[str, Any] | None = None,
    task_queue: str | None = None,
) -> Tool:
    """Return a tool whose calls are activities. The worker's tool of the same name runs them.

    A call is started at most once. If its worker dies, the model is told "interrupted; may have taken
    effect". The worker's tool checks the arguments, and its `timeout` and `max_chars` apply.

    Args:
        tool: A function or a `Tool`, as in `AgencyPlugin(tools=...)`. It is not run here, so a
            `ToolSpec` will do for a tool that only the worker has. Its other fields, such as
            `needs_approval`, apply in the workflow.
        idempotent: Says that running it twice does no harm, so a call whose worker died is started again.
        arguments: JSON values for some of a function's parameters, such as the user's id. The model neither
            sees nor sets them. They are in the workflow's history.
        task_queue: Where the workers with that tool listen. The default is the workflow's own queue.
    """
    if isinstance(tool, DurableTool):
        raise TypeError(f"The tool {tool.name!r} is durable already.")
    if isinstance(tool, ToolSpec) and not isinstance(tool, Tool | HostedTool):
        tool = Tool(name=tool.name, description=tool.description, schema=tool.schema, run=_only_on_the_worker)
    [real] = as_tools([tool])
    fixed = dict(arguments or {})
    fields = {"tool": real.name, "fixed": fixed, "bound": _bound_names(real.run)}
    attempts = _IDEMPOTENT_ATTEMPTS if idempotent else 1
    durable = DurableTool(with_fixed_arguments(real, fixed), fields, attempts, task_queue)
    vars(durable).update({name: getattr(real, name) for name in _OF_THE_CLASS})
    return durable


def _only_on_the_worker(**_arguments: Any) -> None:
    """Stands for the function of a `ToolSpec`. A `DurableTool` sends its calls away, and never runs this."""
    raise ToolError("This tool runs only on a worker.")


def with_fixed_arguments(tool: Tool, arguments: Mapping[str, Any]) -> Tool:
    if not arguments:
        return tool
    if not isinstance(tool, FunctionTool):
        raise TypeError(f"arguments= needs a tool that is made from a function, which {tool.name!r} is not.")
    if unknown := arguments.keys() - tool.schema["properties"].keys():
        raise TypeError(f"The tool {tool.name!r} has no parameter {min(unknown)!r}.")
    return FunctionTool(
        partial(tool.run, **arguments),
        name=tool.name,
        description=tool.description,
        timeout=tool.timeout,
        max_chars=tool.max_chars,
        needs_approval=tool.needs_approval,
        sequential=tool.sequential,
        deferred=tool.deferred,
        instructions=tool.instructions,
        keep_result=tool.keep_result,
    )


class DurableTool(Tool):
    """Sends a call's arguments to a worker as the model wrote them.

    A copy from `dataclasses.replace` may have another `run`, `schema` or `timeout`. Such changes apply in
    the workflow, before the call is sent.
    """

    def __init__(self, real: Tool, fields: Mapping[str, Any], attempts: int, task_queue: str | None) -> None:
        async def run(**arguments: Any) -> Any:
            return await self._send(as_json(arguments))

        self._real, self._fields, self._run = real, fields, run
        self._call = partial(call_activity, attempts=attempts, task_queue=task_queue, summary=real.name)
        about: dict[str, Any] = {name: getattr(real, name) for name in _IN_THE_WORKFLOW}
        # The worker's tool applies the limits on time and length.
        super().__init__(**about, run=run, timeout=None, max_chars=sys.maxsize)

    async def answer(self, call: ToolCall) -> Message:
        if not self._is_unchanged():
            return await super().answer(call)
        result = await self._result(call.arguments, keeps_whole=True)
        return self._finished(replace(result, tool_call_id=call.id))

    async def invoke(self, arguments: str) -> Any:
        return await (self._send(arguments) if self._is_unchanged() else super().invoke(arguments))

    def _is_unchanged(self) -> bool:
        return self.run is self._run and self.schema is self._real.schema and self.timeout is None

    async def _result(self, arguments: str, *, keeps_whole: bool) -> Message:
        """Return the worker's tool message. With `keeps_whole`, one that was cut may hold its whole text."""
        fields = {**self._fields, "arguments": arguments, "keeps_whole": keeps_whole}
        seen = current_seen()
        if versions := list(seen.versions().items()):
            fields["files_seen"] = dict(versions[-_MOST_FILES_SEEN:])
        if seen.may_have_forgotten or len(versions) > _MOST_FILES_SEEN:
            fields["may_have_forgotten"] = True
        try:
            outcome = await self._call(RUN_TOOL, fields)
        except WorkerLost:
            return error_result(ToolCall("call", self.name, arguments), INTERRUPTED)
        seen.new |= outcome.get("files_seen", {})
        return Message.from_dict(outcome["result"])

    async def _send(self, arguments: str) -> str | list[str | Attachment]:
        message = await self._result(arguments, keeps_whole=False)
        if message.is_error:
            raise ToolError(message.text.removeprefix("Error: "))
        return [message.text, *message.attachments] if message.attachments else message.text

    def _effective_arguments(self, arguments: str) -> tuple[str, ToolError | None]:
        """`approve` is shown the arguments as the worker will read them."""
        return self._real._effective_arguments(arguments)  # noqa: SLF001

    def _reread(self, arguments: str) -> str:
        return self._real._reread(arguments)  # noqa: SLF001

    def _validate(self, arguments: str) -> dict[str, Any]:
        self._real._validate(arguments)  # noqa: SLF001
        if self.schema is not self._real.schema:
            return super()._validate(arguments)
        return dict(json.loads(arguments))


def _bound_names(function: Callable[..., Any]) -> list[str]:
    """Return the parameters that `functools.partial` has bound. Their values may be secrets."""
    if not isinstance(function, partial):
        return []
    positional = read_signature(function.func).bind_partial(*function.args).arguments
    return [*positional, *function.keywords, *_bound_names(function.func)]
