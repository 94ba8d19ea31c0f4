"""Sending a job's rows to Temporal, and collecting what the workers answer."""

import argparse
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, cast

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.common import RawValue
from temporalio.exceptions import TemporalError
from temporalio.service import RPCError, RPCStatusCode

from agency import AgencyError, Config
from agency._util.fields import without_unset
from agency.cli._map.output import JsonLinesOutput
from agency.cli._map.plan import Plan
from agency.cli._map.sent import SentRows
from agency.cli._map.work import user_message
from agency.cli._map.workflow import MapRows, connect
from agency.cli._map.writer import RowWriter, error_text, writing
from agency.cli._options import TASK_QUEUE, flag
from agency.cli._script import note
from agency.temporal import AgencyPlugin, DurableClient
from agency.temporal._payloads import LARGEST_INLINE, Fields, decode, encode, error_from_dict, too_large
from agency.temporal._store import PayloadStore

# One workflow has some 600 events. Even if each answer is 100,000 tokens, it stays under Temporal's 50 MB.
_ROWS_IN_A_WORKFLOW = 100
_BYTES_IN_A_WORKFLOW = 1_000_000
_OPTIONS = ("max_tokens", "temperature", "effort")


class RemoteJob:
    """Every row is sent at the start, so the workers go on while the command is stopped."""

    def __init__(self, arguments: argparse.Namespace, schema: dict[str, Any] | None) -> None:
        self._arguments = arguments
        self._queue = arguments.task_queue or TASK_QUEUE
        self._sent = SentRows(arguments.out)
        options = without_unset(**{name: getattr(arguments, name) for name in _OPTIONS})
        Config(name="map", client=DurableClient("main"), conversation="map", **options)  # Checks them.
        self._shared = {
            "model": arguments.model,
            "system": arguments.system,
            "schema": schema,
            "options": options,
        }
        self._flags = {flag(name): getattr(arguments, name) for name in ("prompt", "system")} | {
            "--schema": schema
        }

    async def run(self, plan: Plan, output: JsonLinesOutput) -> int:
        """Collect what an earlier run sent, then do the same for the rest. Return how many rows failed."""
        async with self._connected():
            self._check_flags(self._flags | self._server())
            await self._note_if_no_worker()
            try:
                with writing(plan, output) as writer:
                    await self._collect(plan, writer)  # Whatever stopped that run may since have been mended.
                    await self._send(plan, writer)
                    if (error := await self._collect(plan, writer)) is not None:
                        raise error
                    for job in plan.jobs():
                        writer.add(job, None, "It was cancelled, or no worker could finish it.", None)
            finally:
                if self._sent:
                    note("The workers go on. Run this again to collect their answers, or add --cancel.")
        return writer.failed

    async def cancel(self) -> None:
        if not self._sent:
            note("There are no rows under way for this --out.")
            return
        async with self._connected():
            self._check_flags(self._server())
            await self._cancel_workflows()
        note("Finished rows are paid for. Another run collects them, and asks for the others again.")

    async def _send(self, plan: Plan, writer: RowWriter) -> None:
        self._sent.start_job(self._flags | self._server())
        shared = self._shared | {"job": self._sent.job}
        for rows in self._groups(plan, writer, shared):
            await self._client.start_workflow(
                MapRows.run, encode(shared, rows), id=self._sent.new_id(), task_queue=self._queue
            )
        self._sent.end_sending()

    def _groups(self, plan: Plan, writer: RowWriter, shared: Fields) -> Iterator[list[Fields]]:
        """Yield the rows of each workflow. One that cannot be sent fails here."""
        rows: list[Fields] = []
        total = 0
        for job in plan.jobs():
            try:
                row = {"key": job.row.key, "hash": job.hash, "message": user_message(job).to_dict()}
                size = len(encode(shared, [row]).payload.data)
                if size > LARGEST_INLINE and not self._arguments.store:
                    raise too_large("This row", size)
            except (AgencyError, OSError, ValueError) as error:
                writer.add(job, None, error_text(error), 0.0)
                continue
            if rows and (len(rows) == _ROWS_IN_A_WORKFLOW or total + size > _BYTES_IN_A_WORKFLOW):
                yield rows
                rows, total = [], 0
            rows.append(row)
            total += size
        if rows:
            yield rows

    async def _collect(self, plan: Plan, writer: RowWriter) -> Exception | None:
        """Write the answers as they come. Return the error that stopped the job, if one did."""
        stop = None
        for workflow_id in self._sent.ids():
            async for answer in self._answers(workflow_id):
                if "stop" not in answer:
                    if job := plan.unanswered_row(answer["key"], answer["hash"]):
                        writer.add(job, answer.get("value"), answer.get("error"), answer["usd"])
                elif stop is None:
                    stop = error_from_dict(answer["stop"])
                    await self._cancel_workflows()
            self._sent.collected_first()
            if self._store is not None:
                await self._store.delete(self._client.namespace, workflow_id)
        return stop

    async def _answers(self, workflow_id: str) -> AsyncIterator[Fields]:
        with _unless_missing():
            async for event in self._client.get_workflow_handle(workflow_id).fetch_history_events(
                wait_new_event=True
            ):
                if payloads := event.activity_task_completed_event_attributes.result.payloads:
                    if payloads[0].external_payloads and self._store is None:
                        raise AgencyError("A large answer is in the workers' store. Give the same --store.")
                    [value] = await self._client.data_converter.decode(payloads, [RawValue])
                    yield decode(value)[0]

    async def _cancel_workflows(self) -> None:
        for workflow_id in self._sent.ids():
            with _unless_missing():
                await self._client.get_workflow_handle(workflow_id).cancel()

    async def _note_if_no_worker(self) -> None:
        request = DescribeTaskQueueRequest(
            namespace=self._client.namespace,
            task_queue=TaskQueue(name=self._queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY,
        )
        if not (await self._client.workflow_service.describe_task_queue(request)).pollers:
            note(f"No worker listens on the task queue {self._queue!r} yet. Start one with agency worker.")

    def _server(self) -> dict[str, Any]:
        return {"--temporal": self._arguments.temporal, "namespace": self._client.namespace}

    def _check_flags(self, flags: dict[str, Any]) -> None:
        for name, value in flags.items():
            if self._sent and (earlier := self._sent.flags.get(name)) != value:
                raise ValueError(
                    f"An earlier run left rows with Temporal, and its {name} has changed since. Go back to "
                    f"{earlier!r:.200} to collect them. To give them up, run that with --cancel, and delete "
                    f"{self._sent.path}."
                )

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[None]:
        self._client = await connect(self._arguments.temporal, AgencyPlugin(store=self._arguments.store))
        storage = self._client.data_converter.external_storage
        self._store = cast(PayloadStore, storage.drivers[0]) if storage else None
        try:
            yield
        except RPCError as error:
            raise AgencyError(f"Temporal at {self._arguments.temporal} failed: {error}") from None
        except TemporalError as error:  # The SDK wraps a store's errors.
            raise AgencyError(str(error.cause or error)) from None
        finally:
            if self._store is not None:
                await self._store.aclose()


@contextmanager
def _unless_missing() -> Iterator[None]:
    """A workflow is missing if a run was killed before it started it, or if Temporal has since deleted it."""
    try:
        yield
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
