"""Sending a job's rows to Temporal, and collecting what the workers answer."""

import argparse
import asyncio
from collections.abc import Iterator

from agency import AgencyError
from agency._runtime.event_loops import in_background
from agency.cli._map.server import Server
from agency.cli._options import TASK_QUEUE, given_options
from agency.cli._script import note
from agency.tables._answers import Answer, error_text
from agency.tables._output import Output
from agency.tables._plan import Plan
from agency.tables._question import Question
from agency.tables._sent import SentRows
from agency.tables._work import user_message
from agency.tables._writer import RowWriter, writing
from agency.temporal._payloads import LARGEST_INLINE, Fields, encode, error_from_dict, too_large

# One workflow has some 600 events. Even if each answer is 100,000 tokens, it stays under Temporal's 50 MB.
_ROWS_IN_A_WORKFLOW = 100
_BYTES_IN_A_WORKFLOW = 250_000  # A larger input would go to the store.
_QUIET_SECONDS = 120


class RemoteJob:
    """Every row is sent at the start, so the workers go on while the command is stopped."""

    def __init__(self, server: Server, arguments: argparse.Namespace, question: Question) -> None:
        self._server = server
        self._model: str | None = arguments.model
        self._has_store = bool(arguments.store)
        self._queue = arguments.task_queue or TASK_QUEUE
        self._sent = SentRows(arguments.out)
        self._shared = {
            "model": arguments.model,
            "system": arguments.system,
            "schema": question.schema,
            "options": given_options(arguments),
        }
        self._where = {"--temporal": arguments.temporal, "namespace": server.namespace}
        self._asked = question.settings()
        self._flags = self._where | self._asked | {"--task-queue": self._queue}

    async def run(self, plan: Plan, output: Output) -> int:
        """Collect what an earlier run sent, then do the same for the rest. Return how many rows failed."""
        self._sent.refuse_if_changed(self._flags)
        if not await self._server.has_worker(self._queue):
            note(f"No worker listens on the task queue {self._queue!r} yet. Start one with agency worker.")
        try:
            async with writing(plan, output, self._model) as writer:
                async with in_background(_note_silences(writer)):
                    # An error that stopped the earlier run is ignored, since it may have been mended.
                    await self._collect(plan, writer)
                    await self._send(plan, writer)
                    if (error := await self._collect(plan, writer)) is not None:
                        raise error
                for pending in plan.pending_rows():
                    writer.add_cost(None)
                    writer.add(pending, Answer(error="It was cancelled, or no worker could finish it."))
        finally:
            if self._sent.ids():
                note("The workers go on. Run this again to collect their answers, or add --cancel.")
        return writer.failed

    async def cancel(self) -> None:
        self._sent.refuse_if_changed(self._where)
        note("Cancelling. Calls that are under way may finish.")
        await self._server.stop(self._sent.ids())

    async def collect_cancelled(self, plan: Plan, output: Output) -> None:
        self._sent.refuse_if_changed(self._asked)
        async with writing(plan, output, self._model) as writer:
            await self._collect(plan, writer, skip_lost=True)

    async def _send(self, plan: Plan, writer: RowWriter) -> None:
        self._sent.start_job(self._flags)
        shared = self._shared | {"job": self._sent.job}
        for rows in self._groups(plan, writer, shared):
            await self._server.start(self._sent.new_id(), self._queue, shared, rows)
        self._sent.end_sending()

    def _groups(self, plan: Plan, writer: RowWriter, shared: Fields) -> Iterator[list[Fields]]:
        """Yield the rows of each workflow. A row that cannot be sent is written as failed."""
        rows: list[Fields] = []
        total = 0
        for pending in plan.pending_rows():
            try:
                row = {
                    "key": pending.row.key,
                    "hash": pending.hash,
                    "message": user_message(pending).to_dict(),
                }
                size = len(encode(shared, [row]).payload.data)
                if size > LARGEST_INLINE and not self._has_store:
                    raise too_large("This row", size)
            except (AgencyError, OSError, ValueError) as error:
                writer.add(pending, Answer(error=error_text(error), usd=0.0))
                continue
            if rows and (len(rows) == _ROWS_IN_A_WORKFLOW or total + size > _BYTES_IN_A_WORKFLOW):
                yield rows
                rows, total = [], 0
            rows.append(row)
            total += size
        if rows:
            yield rows

    async def _collect(self, plan: Plan, writer: RowWriter, *, skip_lost: bool = False) -> Exception | None:
        """Write the answers, one workflow after another. Return any error that stopped the job."""
        stop = None
        for workflow_id in self._sent.ids():
            async for answer in self._server.answers(workflow_id, skip_lost=skip_lost):
                if "stop" in answer:
                    if stop is None:
                        stop = error_from_dict(answer["stop"])
                        writer.add_cost(None)  # The rows that are stopped midway report no cost.
                        await self._server.stop(self._sent.ids())
                else:
                    self._write(answer, plan, writer)
            self._sent.collected_first()
            await self._server.delete_payloads(workflow_id)
        return stop

    def _write(self, fields: Fields, plan: Plan, writer: RowWriter) -> None:
        key, asked, is_old = fields["key"], fields["hash"], self._sent.is_old
        answer = Answer(
            value=fields.get("value"), error=fields.get("error"), usd=fields["usd"], model=fields.get("model")
        )
        if pending := plan.unanswered_row(key, asked, is_old=is_old):
            writer.add_cost(answer.usd)
            writer.add(pending, answer)
        elif "value" in fields and not plan.asks(asked, is_old=is_old):
            writer.set_aside(key, answer, asked)


async def _note_silences(writer: RowWriter) -> None:
    """Temporal lists a dead worker for minutes, so only a lack of answers shows that no worker runs."""
    while True:
        before = writer.answered + writer.failed
        await asyncio.sleep(_QUIET_SECONDS)
        if writer.answered + writer.failed == before:
            note(f"No answer has come for {_QUIET_SECONDS} s. See that a worker is running, and its log.")
