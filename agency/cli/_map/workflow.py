"""What workers run for `agency map --temporal`: a workflow for some rows, and an activity for each row.

The answers stay in the workflow's history, where the command reads them. Runs in flight hold these payloads,
so they may only gain fields.
"""

import asyncio
import logging
import math
from typing import Any

from temporalio import activity, workflow
from temporalio.client import Client as TemporalClient
from temporalio.common import RawValue, RetryPolicy
from temporalio.envconfig import ClientConfig
from temporalio.service import PayloadLimitsConfig

from agency import AgencyError, Client, Message, Options, RequestError
from agency._calls.attempt import Attempt
from agency._calls.scope import limited_by
from agency._runtime.event_loops import cancel_and_wait, in_background
from agency.cli._map.clients import row_agent
from agency.errors import ends_job
from agency.tables._answers import empty_answer_error, error_text
from agency.temporal import AgencyPlugin
from agency.temporal._activities import send_heartbeats
from agency.temporal._calls import TIMEOUTS
from agency.temporal._payloads import LARGEST_INLINE, Fields, decode, encode, error_to_dict, too_large

logger = logging.getLogger(__name__)

_ANSWER_ROW = "agency.answer_row"
_ATTEMPTS = 5  # For when a worker dies. The worker's own `Retrying` deals with other failures.


class _LastLimit:
    """A limit that comes last and admits all. Once it is passed, the row's call is being paid for."""

    order: tuple[Any, ...] = (math.inf,)
    is_slot = False

    def __init__(self) -> None:
        self.was_passed = False

    async def admit(self, attempt: Attempt) -> None:
        self.was_passed = True

    def settle(self, attempt: Attempt) -> None:
        """Nothing was reserved."""


async def connect(address: str, plugin: AgencyPlugin) -> TemporalClient:
    """The namespace, TLS and any API key come from Temporal's own environment variables and profile."""
    options = ClientConfig.load_client_connect_config()
    options["target_host"], options["plugins"] = address, [plugin]
    no_warnings = PayloadLimitsConfig(payloads_warn_size=0)  # The real limit is checked before sending.
    try:
        return await TemporalClient.connect(**options, payload_limits=no_warnings)
    except RuntimeError as error:
        raise AgencyError(f"Cannot reach Temporal at {address}: {error}") from None


@workflow.defn(name="agency.map", sandboxed=False)
class MapRows:
    @workflow.run
    async def run(self, value: RawValue) -> None:
        shared, rows = decode(value)
        started = [
            workflow.start_activity(
                _ANSWER_ROW,
                encode(shared, [row]),
                result_type=RawValue,
                retry_policy=RetryPolicy(maximum_attempts=_ATTEMPTS),
                cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
                **TIMEOUTS,
            )
            for row in rows
        ]
        await asyncio.gather(*started, return_exceptions=True)


class RowAnswerer:
    """Answers rows with a worker's client. `model` is its `--model`, and a job's options replace its own."""

    def __init__(self, client: Client, model: str, options: Options, *, has_store: bool) -> None:
        self._client = client
        self._model = model
        self._options = options
        self._has_store = has_store
        self._stopped: dict[str, Fields] = {}  # By job, an error that would fail all its other rows too.

    @activity.defn(name=_ANSWER_ROW)
    async def answer_row(self, value: RawValue) -> RawValue:
        shared, [row] = decode(value)
        last_limit = _LastLimit()
        async with in_background(send_heartbeats()):
            with limited_by(last_limit):
                answering = asyncio.create_task(self._answer(shared, row))
            try:
                outcome = await asyncio.shield(answering)
            except asyncio.CancelledError:
                why = activity.cancellation_details()
                if not (why and why.cancel_requested and last_limit.was_passed):
                    await cancel_and_wait(answering)
                    raise
                outcome = await answering  # The job is ending, but this call is being paid for.
        name = {"key": row["key"], "hash": row["hash"], "model": self._model}
        result = encode(name | outcome)
        if not self._has_store and (size := len(result.payload.data)) > LARGEST_INLINE:
            return encode(name | {"error": str(too_large("The answer", size)), "usd": outcome["usd"]})
        return result

    async def _answer(self, shared: Fields, row: Fields) -> Fields:
        job = shared["job"]
        if shared["model"] not in (None, self._model):
            mismatch = RequestError(f"The job is for {shared['model']}, but a worker has {self._model}.")
            self._stopped[job] = error_to_dict(mismatch)
        if job in self._stopped:
            return {"stop": self._stopped[job]}
        options: Any = self._options | shared["options"]
        agent = row_agent(self._client, shared["system"], options)
        agent.append(Message.from_dict(row["message"]))
        try:
            value = await agent.respond(output=shared["schema"])
            problem = empty_answer_error(value, shared["schema"])
            outcome = {"value": value} if problem is None else {"error": problem}
        except Exception as error:
            if ends_job(error):
                return {"stop": self._stopped.setdefault(job, error_to_dict(error))}
            if isinstance(error, AgencyError):
                outcome = {"error": error_text(error)}
            else:  # The error's message may hold an API key, so the workflow's history gets only its type.
                logger.exception("A row failed.")
                outcome = {"error": f"The worker failed with {type(error).__name__}."}
        return outcome | {"usd": agent.last_turn.usd if agent.last_turn else 0.0}
