"""The workflow's side of an activity: starting it, and putting what it spent into the turn's record."""

import asyncio
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

from temporalio import exceptions, workflow
from temporalio.common import RawValue, RetryPolicy

from agency._calls.attempt import Attempt
from agency._calls.backend import describe
from agency._calls.scope import record_attempt, recorders_around
from agency.client import Request, Usage
from agency.errors import TransientError, WorkflowSetupError
from agency.messages import Message
from agency.record import Price
from agency.temporal._payloads import (
    LARGEST_INLINE,
    USE_A_STORE,
    Fields,
    decode,
    encode,
    error_from_dict,
    too_large,
)

HAS_STORE = "agency.has_store"

# The provider or the tool has the real time limit, and heartbeats show that a worker has died.
TIMEOUTS: dict[str, Any] = {
    "start_to_close_timeout": timedelta(days=30),
    "heartbeat_timeout": timedelta(seconds=10),
}

_LARGEST_HISTORY = 45_000_000  # Temporal terminates a workflow whose history passes 50 MB.
_LARGEST_TASK = 3_800_000  # And one that sends 4 MB in one workflow task.

# The bytes sent in each workflow task, by the run's event loop: a replay must not find the first run's count.
_bytes_by_task: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[int, int]] = WeakKeyDictionary()


class WorkerLost(TransientError):
    """An activity ended with no outcome, as it does when its worker dies."""


class ReportedAttempt(Attempt):
    """An attempt that a worker has made and priced."""

    def __init__(self, data: Mapping[str, Any], started: float) -> None:
        super().__init__(describe(None).backend, Request(model=data.get("model")))
        self.agent, self.purpose, self.outcome = data["agent"] or None, data["purpose"], data["outcome"]
        self.error = data.get("error")
        self.usage, self.estimated = Usage.from_dict(data["usage"]), data.get("estimated", False)
        self.started, self.waited, self.seconds = started, data["waited"], data["seconds"]
        self._usd: float | None = data.get("usd")

    def usd(self, *prices: Mapping[str, Price]) -> float | None:
        return self._usd


async def call_activity(
    name: str,
    fields: Mapping[str, Any],
    messages: Sequence[Message] = (),
    *,
    attempts: int,
    task_queue: str | None,
    summary: str,
) -> Fields:
    """Run one of our activities, and return its result or raise its error as itself."""
    if not workflow.in_workflow():
        raise WorkflowSetupError(
            "DurableClient and durable_tool work only in a workflow. Use the real one here."
        )
    started = workflow.time()
    try:
        result = await workflow.execute_activity(
            name,
            _payload(fields, messages),
            result_type=RawValue,
            task_queue=task_queue,
            retry_policy=RetryPolicy(maximum_attempts=attempts, maximum_interval=timedelta(seconds=60)),
            summary=summary,
            **TIMEOUTS,
        )
    except exceptions.ActivityError as error:
        raise _as_ours(error.cause, started) from None
    outcome, _ = decode(result)
    _record(outcome["attempts"], started)
    return outcome


def _payload(fields: Mapping[str, Any], messages: Sequence[Message]) -> RawValue:
    """Return the activity's input, or one that makes it fail.

    Temporal does not compare a replay's inputs with the first run's, so a replay need not spend time on them.
    It does compare which activities start, so this must not raise in one run and not in the other.
    """
    if workflow.unsafe.is_replaying():
        return _failing("This input was made in a replay.")
    try:
        value = encode(
            {**fields, "turns": _turns()}, [message.to_dict() for message in messages], for_workers=True
        )
    except (TypeError, ValueError) as error:
        return _failing(f"What a workflow sends must be JSON values: {error}.")

    has_store = HAS_STORE in workflow.extern_functions()
    size = 0 if has_store else len(value.payload.data)
    if size > LARGEST_INLINE:
        return _failing(str(too_large("This request", size)))
    sent = _bytes_by_task.setdefault(asyncio.get_running_loop(), {})
    task = workflow.info().get_current_history_length()
    together = sent.get(task, 0) + size
    if together > _LARGEST_TASK:
        return _failing(
            f"Calls that start together have more than the 4 MB that Temporal takes. {USE_A_STORE}"
        )
    if workflow.info().get_current_history_size() + together > _LARGEST_HISTORY:
        advice = "" if has_store else " Or give every worker AgencyPlugin(store=...)."
        return _failing(f"The workflow's history is near 50 MB. Continue as new sooner.{advice}")
    sent[task] = together
    return value


def _turns() -> list[Fields]:
    """Describe the turns around this call, outermost first, for a `Logged` on the worker."""
    return [
        {"agent": each.agent, "purpose": each.purpose, "label": each.label and each.label._asdict()}
        for each in reversed(recorders_around())
        if each.label or each.purpose
    ]


def _failing(reason: str) -> RawValue:
    return encode({"fail_with": reason})


def _as_ours(cause: BaseException | None, started: float) -> BaseException:
    if isinstance(cause, exceptions.CancelledError):
        return asyncio.CancelledError()
    if isinstance(cause, exceptions.ApplicationError):
        if cause.details:
            _record(cause.details[0]["attempts"], started)
            return error_from_dict(cause.details[0]["error"])
        if cause.type == "NotFoundError":
            return WorkflowSetupError("The worker has no AgencyPlugin. Pass Worker(..., plugins=[plugin]).")
    if isinstance(cause, exceptions.TimeoutError) and cause.last_heartbeat_details:
        _record(cause.last_heartbeat_details[0], started)
    return WorkerLost(f"The worker died or was stopped, or could not use its store: {cause}")


def _record(attempts: Sequence[Mapping[str, Any]], started: float) -> None:
    for data in attempts:
        record_attempt(ReportedAttempt(data, started))
