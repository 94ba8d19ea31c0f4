"""The workflow's side of an activity: starting it, and putting what it spent into the turn's record."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

from temporalio import exceptions, workflow
from temporalio.common import RawValue, RetryPolicy

from agency._metering.attempt import Attempt
from agency._metering.backend import describe
from agency._metering.recorder import record_attempt
from agency.client import Request, Usage
from agency.errors import RequestError, TransientError, WorkflowSetupError
from agency.record import CallRecord
from agency.temporal._payloads import LARGEST_INLINE, Fields, decode, encode, error_from_dict, too_large

HAS_STORE = "agency.has_store"

# The provider or the tool has the real time limit, and heartbeats show that a worker has died.
TIMEOUTS: dict[str, Any] = {
    "start_to_close_timeout": timedelta(days=30),
    "heartbeat_timeout": timedelta(seconds=10),
}

_LARGEST_HISTORY = 45_000_000  # Temporal terminates a workflow whose history passes 50 MB.


class WorkerLost(TransientError):
    """An activity ended with no outcome, as it does when its worker dies."""


class ReportedAttempt(Attempt):
    """An attempt that a worker has made and priced."""

    def __init__(self, data: Mapping[str, Any], started: float) -> None:
        super().__init__(describe(None), Request(), started, TransientError())
        self.agent, self.purpose, self.outcome = data["agent"] or None, data["purpose"], data["outcome"]
        self.asked_model, self.error = data.get("model"), data.get("error")
        self.usage, self.waited, self.seconds = (
            Usage.from_dict(data["usage"]),
            data["waited"],
            data["seconds"],
        )
        self._usd = data.get("usd")

    def price(self, usage: Usage, prices: Mapping[str, Any]) -> float | None:
        return self._usd

    def record(self) -> CallRecord:
        return replace(super().record(), usd=self._usd)


async def call_activity(
    name: str,
    fields: Mapping[str, Any],
    messages: Sequence[Mapping[str, Any]] = (),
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


def _payload(fields: Mapping[str, Any], messages: Sequence[Mapping[str, Any]]) -> RawValue:
    """Return the activity's input, or one that has it fail.

    Raising here would break a replay on a worker that has since been given a store.
    """
    try:
        value = encode(fields, messages, for_workers=True)
    except (TypeError, ValueError) as error:
        raise RequestError(f"What a workflow sends must be JSON values: {error}.") from None
    has_store = workflow.extern_functions().get(HAS_STORE, bool)()
    size = 0 if has_store else len(value.payload.data)
    if size > LARGEST_INLINE:
        return encode({"refusal": str(too_large("This request", size))})
    if workflow.info().get_current_history_size() + size > _LARGEST_HISTORY:
        advice = "" if has_store else " Or give every worker AgencyPlugin(store=...)."
        return encode({"refusal": f"The workflow's history is near 50 MB. Continue as new sooner.{advice}"})
    return value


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
