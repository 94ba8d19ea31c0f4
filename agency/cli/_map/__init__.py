"""Put one prompt to each row of a table, or to each document in a folder. Run it again to resume."""

import argparse
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agency import Agent
from agency._util.checks import import_extra
from agency.cli._map.clients import open_row_agent
from agency.cli._map.flags import add_row_arguments, check_row_flags, read_schema
from agency.cli._options import add_model_arguments, add_temporal_arguments, flag
from agency.cli._own_agent import add_own_agent_argument
from agency.cli._script import model_name, note, show
from agency.tables._batches import JobBatches
from agency.tables._job import TableJob
from agency.tables._question import Question, history_of, model_of
from agency.tables._sent import SentRows

_WORKER_FLAGS = (
    "base_url",
    "cache",
    "log",
    "budget",
    "concurrency",
    "requests_per_minute",
    "tokens_per_minute",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "input", type=Path, help="a CSV, JSON Lines, xlsx or Parquet file, or a folder of documents"
    )
    add_row_arguments(parser)
    parser.add_argument(
        "--out", required=True, type=Path, metavar="FILE", help="a .csv, .jsonl, .xlsx or .parquet file"
    )
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.add_argument(
        "--dry-run", action="store_true", help="show the first request, and estimate the bill"
    )
    parser.add_argument("--cancel", action="store_true", help="cancel what is under way for this --out")
    add_own_agent_argument(parser)
    parser.set_defaults(memory=None)  # `open_agent` reads it, and a row needs no memory.
    add_temporal_arguments(parser, required=False)
    add_model_arguments(parser)


async def run(arguments: argparse.Namespace) -> int:
    _check_flags(arguments)
    with _logs_as_notes():
        if arguments.temporal and not arguments.dry_run:
            return await _run_on_workers(arguments)
        async with open_row_agent(arguments) as agent:
            return await _run_here(agent, arguments)


async def _run_here(agent: Agent, arguments: argparse.Namespace) -> int:
    job = _job(arguments, history_of(agent) if arguments.agent else arguments.system)
    if arguments.cancel:
        await job.cancel(agent)
        return 0
    if arguments.dry_run:
        show(f"{await job.dry_run(agent, batch=arguments.batch)}\n")
        return 0
    model = model_of(agent) if arguments.agent else model_name(arguments.model)
    logging.getLogger("agency.wrappers.batched").setLevel(logging.INFO)
    running = job.run(agent, model=model, batch=arguments.batch, concurrency=arguments.concurrency)
    async with running as (_, failed):
        return 3 if failed else 0


async def _run_on_workers(arguments: argparse.Namespace) -> int:
    import_extra("temporalio", extra="temporal", feature="--temporal")
    from agency.cli._map.remote import RemoteJob
    from agency.cli._map.server import open_server

    if arguments.cancel and not SentRows(arguments.out).ids():
        await JobBatches(arguments.out).refuse_if_any()
        note("There are no rows under way for this --out.")
        return 0
    job = _job(arguments, arguments.system)
    with job.lock():
        await JobBatches(arguments.out).refuse_if_any()
        async with open_server(arguments.temporal, arguments.store) as server:
            remote = RemoteJob(server, arguments, job.question)
            if arguments.cancel:
                await remote.cancel()  # Before the input is read, which may take long.
            async with job.planned() as (plan, output):
                if arguments.cancel:
                    await remote.collect_cancelled(plan, output)
                    return 0
                return 3 if await remote.run(plan, output) else 0


def _job(arguments: argparse.Namespace, system: object) -> TableJob:
    schema = read_schema(arguments.schema) if arguments.schema else None
    return TableJob(
        table=arguments.input,
        question=Question(arguments.prompt, system, schema),
        out=arguments.out,
        key=arguments.key,
        sheet=arguments.sheet,
        encoding=arguments.encoding,
        limit=arguments.limit,
    )


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


@contextmanager
def _logs_as_notes() -> Iterator[None]:
    logger, handler = logging.getLogger("agency.tables"), _Notes()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
        logger.propagate = True


def _check_flags(arguments: argparse.Namespace) -> None:
    check_row_flags(arguments)
    if arguments.cancel and arguments.dry_run:
        raise ValueError("Choose --cancel or --dry-run.")
    if not arguments.temporal:
        if arguments.task_queue or arguments.store:
            raise ValueError("--task-queue and --store need --temporal.")
    elif arguments.agent:
        raise ValueError("Choose --agent or --temporal. Workers answer with their own model, and no tools.")
    elif arguments.batch:
        raise ValueError("Choose --batch or --temporal. A batch needs no workers.")
    elif arguments.dry_run and not (arguments.model or os.environ.get("AGENCY_MODEL")):
        raise ValueError("--dry-run needs the workers' --model, to price the rows.")
    else:
        for name in _WORKER_FLAGS:
            if getattr(arguments, name) is not None:
                raise ValueError(
                    f"With --temporal, give {flag(name)} to agency worker, which makes the calls."
                )
