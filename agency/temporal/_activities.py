"""The worker's side: the activities that call the real clients and tools."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from agency._calls.backend import describe
from agency._calls.recorder import Recorder, TurnLabel
from agency._calls.scope import recorded
from agency._calls.user_clients import complete_and_record
from agency._runtime.event_loops import in_background
from agency._util.text import shorten
from agency.client import Client, Request
from agency.errors import AgencyError, ScriptError, TransientError, WorkflowSetupError
from agency.messages import Message, ToolCall
from agency.temporal._payloads import (
    COMPLETE,
    LARGEST_INLINE,
    REJECT_CACHED,
    RUN_TOOL,
    Fields,
    decode,
    encode,
    error_to_dict,
    too_large,
)
from agency.temporal._tool import with_fixed_arguments
from agency.tools._long_results import whole_of
from agency.tools.files.seen import seeing, with_versions
from agency.tools.tool import Tool

logger = logging.getLogger(__name__)

T = TypeVar("T")

_HEARTBEAT_SECONDS = 1.0


class Activities:
    def __init__(self, clients: Mapping[str, Client], tools: Mapping[str, Tool], *, has_store: bool) -> None:
        self._clients = clients
        self._tools = tools
        self._has_store = has_store

    @activity.defn(name=COMPLETE)
    async def complete(self, value: RawValue) -> RawValue:
        return await self._run(self._complete, value)

    @activity.defn(name=RUN_TOOL)
    async def run_tool(self, value: RawValue) -> RawValue:
        return await self._run(self._run_tool, value)

    @activity.defn(name=REJECT_CACHED)
    async def reject_cached(self, value: RawValue) -> RawValue:
        return await self._run(self._reject_cached, value)

    async def _complete(self, fields: Fields, messages: list[Fields]) -> Fields:
        client = _named("client", fields["client"], self._clients)
        request = Request.from_dict(fields["request"] | {"messages": messages})
        with recorded() as recorder:
            reply = await complete_and_record(client, request)
        last = recorder.last_success
        return {"reply": reply.to_dict(), "cache_keys": last.cache_keys if last else ()}

    async def _run_tool(self, fields: Fields, _messages: list[Fields]) -> Fields:
        tool = _named("tool", fields["tool"], self._tools)
        try:
            tool = with_fixed_arguments(tool, fields["fixed"])
        except TypeError as error:
            raise WorkflowSetupError(f"The worker's tool differs from the workflow's. {error}") from None
        if unbound := tool.schema.get("properties", {}).keys() & fields["bound"]:
            raise WorkflowSetupError(
                f"The workflow binds {min(unbound)!r} of the tool {tool.name!r} with partial, which does not "
                "reach the worker. Bind it there too, or use durable_tool(tool, arguments={...})."
            )
        history = [with_versions(Message("assistant"), fields.get("files_seen", {}))]
        with seeing(history, may_have_forgotten=fields.get("may_have_forgotten", False)) as seen:
            result = await tool.answer(ToolCall("call", tool.name, fields["arguments"]))
        # Without a store, whole results would soon fill the 2 MB that a workflow can continue as new with.
        if (whole := whole_of(result)) and not (self._has_store and fields.get("keeps_whole")):
            result = replace(result, text=shorten(whole, tool.max_chars), agent_data=None)
        return {"result": result.to_dict(), "files_seen": seen.new}

    async def _reject_cached(self, fields: Fields, _messages: list[Fields]) -> Fields:
        for reject in describe(_named("client", fields["client"], self._clients)).cache_rejecters:
            for key in fields["keys"]:
                await reject(key)
        return {}

    async def _run(
        self, work: Callable[[Fields, list[Fields]], Awaitable[Fields]], value: RawValue
    ) -> RawValue:
        """Do the work with heartbeats, and report its attempts with its result or its error."""
        attempts = _Attempts()
        fields: Fields = {}
        try:
            fields, messages = decode(value)
            if "fail_with" in fields:
                raise WorkflowSetupError(fields["fail_with"])
            with _in_turns(fields.get("turns", ())), recorded(attempts.recorder):
                async with in_background(send_heartbeats(attempts.to_list)):
                    outcome = await work(fields, messages)
            result = encode(outcome | {"attempts": attempts.to_list()}, for_workers=True)
            if not self._has_store and len(result.payload.data) > LARGEST_INLINE:
                raise too_large("The result", len(result.payload.data))
            return result
        except (AgencyError, ScriptError) as error:
            failure = self._failure(error, fields, attempts.to_list())
        except Exception as error:
            # Its message may hold a key, so the history gets only its type.
            logger.exception("The activity %s failed.", activity.info().activity_type)
            unknown = AgencyError(f"The call failed with {type(error).__name__}. See the worker's log.")
            failure = self._failure(unknown, fields, attempts.to_list())
        raise failure  # Out here it has no cause, which Temporal would put into the history.

    def _failure(self, error: Exception, fields: Fields, attempts: list[Fields]) -> ApplicationError:
        stack = describe(self._clients.get(fields.get("client", "")))
        may_retry = isinstance(error, TransientError) and not stack.retries
        # Temporal takes a delay in place of its own backoff, so a short one must not replace a longer.
        asked = getattr(error, "retry_after", None) or 0
        wait = max(asked, min(2 ** (activity.info().attempt - 1), 60)) if asked else None
        activity.heartbeat(attempts)  # The next attempt reads it.
        data = error_to_dict(error)
        return ApplicationError(
            data["message"],
            {"error": data, "attempts": attempts},
            type=data["type"],
            non_retryable=not may_retry,
            next_retry_delay=None if wait is None else timedelta(seconds=wait),
            category=ApplicationErrorCategory.BENIGN,  # The workflow gets it, so the SDK need not log it.
        )


class _Attempts:
    """The model calls of one activity, with those that its earlier starts left in a heartbeat."""

    def __init__(self) -> None:
        info = activity.info()
        self.recorder = Recorder(isolated=True)
        self._earlier: list[Fields] = list(info.heartbeat_details[0]) if info.heartbeat_details else []
        # The time in the queue and in Temporal's backoff, by the server's clock.
        elapsed = (info.started_time - info.scheduled_time).total_seconds()
        spent = sum(call["waited"] + call["seconds"] for call in self._earlier)
        self.recorder.unclaimed_wait = max(0.0, elapsed - spent)

    def to_list(self) -> list[Fields]:
        calls = [attempt.record().to_dict() for attempt in self.recorder.attempts]
        return self._earlier + calls


async def send_heartbeats(*details: Callable[[], Any]) -> None:
    """Tell Temporal that this activity is alive, which is also how it learns of a cancellation."""
    while True:
        await asyncio.sleep(_HEARTBEAT_SECONDS)
        activity.heartbeat(*(detail() for detail in details))


@contextmanager
def _in_turns(turns: Sequence[Fields]) -> Iterator[None]:
    """Run a block as a part of the workflow's turns. To a log, each turn ends as its latest activity did."""
    with ExitStack() as stack:
        for turn in turns:
            label = turn["label"] and TurnLabel(**turn["label"])
            stack.enter_context(recorded(Recorder(agent=turn["agent"], purpose=turn["purpose"], label=label)))
        yield


def _named(kind: str, name: str, known: Mapping[str, T]) -> T:
    if name not in known:
        raise WorkflowSetupError(
            f"The worker has no {kind} {name!r}. Add it to AgencyPlugin({kind}s=...), which has: "
            f"{', '.join(known) or 'none'}."
        )
    return known[name]
