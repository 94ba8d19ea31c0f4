"""The steps of a job, which `map_table` and `agency map` share."""

import logging
import os
import sqlite3
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agency import Agent
from agency._calls.backend import describe
from agency.bulk import BATCH_CONCURRENCY
from agency.tables._batches import JobBatches, in_batches
from agency.tables._columns import Columns
from agency.tables._fields import Fields
from agency.tables._inputs import JSON_LINES, read_rows
from agency.tables._output import Output, own_files
from agency.tables._plan import PendingRow, Plan
from agency.tables._question import Question
from agency.tables._sent import SentRows
from agency.tables._text_outputs import CsvOutput, Journal, JsonLinesOutput
from agency.tables._typed_outputs import ParquetOutput, WorkbookOutput
from agency.tables._work import DryRun, answer_rows, estimate
from agency.tables._writer import journal_of, unused_of, writing

logger = logging.getLogger("agency.tables")

_BYTES_AT_ONCE = 100_000_000  # Rows that wait for a batch take about eight times their size in memory.
_OUTPUTS: dict[str, Callable[[Path, Columns], Output]] = {
    ".csv": CsvOutput,
    ".xlsx": WorkbookOutput,
    ".parquet": ParquetOutput,
    **dict.fromkeys(JSON_LINES, JsonLinesOutput),
}


@dataclass(kw_only=True)
class TableJob:
    """A table, what is asked of its rows, and the file for the answers. The fields are those of `map_table`.

    Attributes:
        is_scratch: Whether `out` is a temporary file, which needs none of the input's cells.
    """

    table: Any
    question: Question
    out: Path
    key: str | None
    sheet: str | None
    encoding: str
    limit: int | None
    is_scratch: bool = False

    def __post_init__(self) -> None:
        out, self.fields = self.out, Fields(self.question.value_schema)
        if out.suffix.lower() not in _OUTPUTS:
            raise ValueError(f"The output must be a .csv, .jsonl, .xlsx or .parquet file, not {out}.")
        if out.exists() and not out.is_file():
            raise ValueError(f"The output must be a plain file, which {out} is not.")
        is_path = isinstance(self.table, str | os.PathLike)
        if is_path and out.exists() and os.path.exists(self.table) and out.samefile(self.table):
            raise ValueError("The output must not be the input.")
        if self.fields.is_open and out.suffix.lower() not in JSON_LINES:
            raise ValueError(
                "The schema allows fields besides its properties, and a table would have no column for them. "
                "Name a .jsonl file as the output."
            )

    def lock(self) -> AbstractContextManager[object]:
        from filelock import FileLock, Timeout

        try:
            lock = FileLock(self.out.with_name(f".{self.out.name}.lock"), mode=0o600)
            return lock.acquire(blocking=False)
        except Timeout:
            raise ValueError(f"Another job is writing {self.out}. Stop it first.") from None

    @asynccontextmanager
    async def planned(self, *, may_be_empty: bool = False) -> AsyncIterator[tuple[Plan, Output]]:
        """Read all of the input and of the output, and change neither. This also sets `self.columns`."""
        try:
            with closing(Plan()) as plan:
                output = await plan.in_thread(lambda: self._read(plan))
                if not (plan.total or may_be_empty):
                    name = self.table if isinstance(self.table, str | os.PathLike) else "The table"
                    raise ValueError(f"{name} has no rows.")
                yield plan, output
        except sqlite3.DatabaseError as error:  # Only `Plan` raises this. Other stores raise `AgencyError`.
            raise OSError(
                f"Cannot use the job's temporary database: {error}. Make room, or set TMPDIR to a folder "
                "that has some, and run this again. The answers so far are kept."
            ) from None

    async def dry_run(self, agent: Agent, *, batch: bool) -> DryRun:
        if batch:
            agent = agent.fork(client=in_batches(agent.config.client)[0])
        async with self.planned(may_be_empty=True) as (plan, _):
            return await estimate(agent, plan, self.question.output)

    async def cancel(self, agent: Agent) -> None:
        SentRows(self.out).refuse_if_any()
        with self.lock():
            await JobBatches(self.out).cancel(agent.config.client)

    @asynccontextmanager
    async def run(
        self, agent: Agent, *, model: str, batch: bool, concurrency: int | None, progress: bool = True
    ) -> AsyncIterator[tuple[Plan, int]]:
        """Ask the rows that are to do, and write the output. Give the plan, and how many rows failed."""
        if batch:
            in_batches(agent.config.client)  # Raises before the input is read, which may take long.
        batches, question = JobBatches(self.out), self.question
        with self.lock():
            SentRows(self.out).refuse_if_any()
            if not batch:
                await batches.refuse_if_any()
            async with self.planned(may_be_empty=self.is_scratch) as (plan, output):
                if self.limit == 0 and plan.stale and not plan.done:  # The output would be left empty.
                    raise ValueError(
                        f"The answers in {self.out} are to another prompt, schema or input, so limit=0 has "
                        "none to return. The file is unchanged."
                    )
                had_batches, batched, pending = await batches.has_any(), None, _pending_rows(plan)
                if batch:
                    agent, batched = await batches.open(agent, question)
                    pending = batches.pending_rows(batched, agent, plan, question.output)
                if concurrency is None and describe(agent.config.client).backend.is_batched:
                    concurrency = max(1, min(BATCH_CONCURRENCY, int(_BYTES_AT_ONCE / (plan.mean_size + 1))))
                try:
                    async with writing(plan, output, model, progress=progress) as writer:
                        await answer_rows(
                            agent, pending, writer, question, model=model, concurrency=concurrency
                        )
                except BaseException:
                    if batch:
                        logger.warning(
                            "Any batches go on. Run this again to collect them, or to --cancel (cancel=True)."
                        )
                    raise
                finally:
                    if batched is not None:
                        await batched.aclose()
                # An earlier run's batches may hold answers for rows past the limit, and must then be kept.
                if not had_batches or plan.done + plan.to_do == plan.total:
                    await batches.delete_if_collected()
                yield plan, writer.failed

    def _read(self, plan: Plan) -> Output:
        rows = read_rows(
            self.table,
            self.question.prompt,
            key=self.key,
            encoding=self.encoding,
            sheet=self.sheet,
            skipped=own_files(self.out),
        )
        plan.add_rows(rows, self.question.shared)
        self.columns = Columns(rows.columns, self.fields)
        make = _OUTPUTS[self.out.suffix.lower()]
        output = Journal(self.out, self.fields) if self.is_scratch else make(self.out, self.columns)
        output.check(plan.total)
        stored = dict.fromkeys([output, journal_of(output)])
        unused = unused_of(output)
        has_unused = self.out.exists() and unused.path.exists()  # To delete the output is to start over.
        existing = [each for each in stored if each.path.exists()]
        plan.match(existing, unused.read() if has_unused else (), self.limit)
        return output


async def _pending_rows(plan: Plan) -> AsyncIterator[PendingRow]:
    for pending in plan.pending_rows():
        yield pending
