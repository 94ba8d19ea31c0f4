"""Score models, system prompts or agents on the same cases, and say which is better."""

import argparse
import asyncio
import signal
from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from agency import Agent
from agency.cli._eval.agents import Agents
from agency.cli._eval.outputs import check_output, is_same_file
from agency.cli._map.flags import add_row_arguments, check_row_flags, read_schema
from agency.cli._options import add_model_arguments, check_counts, is_local
from agency.cli._prompt import on_ctrl_c
from agency.cli._script import note, show
from agency.errors import AgencyError
from agency.evals import Report, evaluate, judge
from agency.evals._baseline import mismatch
from agency.evals._cases import ReadCases, read_cases
from agency.evals._expected import Expected
from agency.tables._progress import showing_progress

_INCOMPLETE, _WORSE, _INTERRUPTED = 3, 4, 130


class _Once(argparse.Action):
    """Refuses a repeated flag. A user may expect its values to be compared, as those of --model are."""

    def __call__(self, parser: Any, arguments: Any, value: Any, flag: str | None = None) -> None:
        if getattr(arguments, self.dest) is not self.default:
            parser.error(f"give {flag} once. Only --model, --system, --agent and --out can be repeated.")
        setattr(arguments, self.dest, value)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.register("action", None, _Once)
    add = parser.add_argument
    add("cases", type=Path, help="a CSV, JSON Lines, xlsx or Parquet file, or a folder of documents")
    add(
        "--expect",
        metavar="COLUMN",
        help="the right answers; letter case, spacing, a final full stop and 3 against 3.0 do not count",
    )
    add("--judge", metavar="RUBRIC", help="what a good answer is, such as 'It agrees with {{ answer }}.'")
    add("--judge-model", metavar="MODEL", help="the provider:model that applies the rubric")
    add("--system", action="append", metavar="TEXT", help="a system prompt; repeat it to compare several")
    add("--agent", action="append", metavar="MODULE:NAME", help="an Agent of your own; repeat it likewise")
    add("--repeats", type=int, default=1, metavar="N", help="how often each agent answers each case")
    add(
        "--out",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="a .html, .json, .csv, .jsonl, .xlsx or .parquet file; repeat it for several",
    )
    add("--baseline", type=Path, metavar="FILE", help="an earlier .json report; fail if shown to be worse")
    add_row_arguments(parser)
    add_model_arguments(parser, several=True)


async def run(arguments: argparse.Namespace) -> int:
    _check_flags(arguments)
    schema = read_schema(arguments.schema) if arguments.schema else None
    reading = {name: getattr(arguments, name) for name in ("key", "sheet", "encoding", "limit")}
    cases = read_cases(arguments.cases, arguments.prompt, **reading)
    baseline = Report.load(arguments.baseline) if arguments.baseline else None
    scores: dict[str, Any] = {}
    if arguments.expect is not None:
        scores["match"] = Expected(arguments.expect, schema)
        for case, row in cases:
            scores["match"].check(case.key, row.cells)

    async with AsyncExitStack() as stack:
        opened = Agents(arguments, stack)
        agents = await opened.to_compare()
        if arguments.judge is not None:
            scores["judge"] = judge(await opened.judge(), arguments.judge)
        if baseline and (why := mismatch(baseline, agents, scores, [case for case, _ in cases])):
            raise ValueError(
                f"Cannot compare with {arguments.baseline}. {why} To make a new baseline, run this with "
                f"--out {arguments.baseline} in place of --baseline."
            )
        stop = asyncio.Event()
        report = await _evaluate(agents, cases, scores, schema, arguments, stop)
        status = _status(report, baseline, was_stopped=stop.is_set())
        is_saved = _save(report, baseline, arguments, has_passed=status == 0)
        show(f"{report.summary(baseline=baseline)}\n")
        if status == _WORSE:
            note(f"This run is worse than {arguments.baseline}.")
    await opened.tidy_batches(is_done=report.complete and is_saved)
    return status or (0 if is_saved else 1)


def _check_flags(arguments: argparse.Namespace) -> None:
    check_row_flags(arguments)
    check_counts(arguments, "repeats")
    if arguments.expect is None and arguments.judge is None:
        raise ValueError("Say how to score the answers: --expect COLUMN, --judge RUBRIC, or both.")
    if (arguments.judge is None) != (arguments.judge_model is None):
        raise ValueError("--judge and --judge-model need each other.")
    for path in arguments.out:
        check_output(path, arguments.cases, arguments.schema)


async def _evaluate(
    agents: Mapping[str, Agent],
    cases: ReadCases,
    scores: Mapping[str, Any],
    schema: object,
    arguments: argparse.Namespace,
    stop: asyncio.Event,
) -> Report:
    """The first Ctrl-C sets `stop`, which gives the report so far. A second one ends the command."""
    loop, ended = asyncio.get_running_loop(), 0

    def on_progress(count: int, _: int) -> None:
        nonlocal ended
        ended = count

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        loop.call_soon_threadsafe(stop.set)

    # Local models that ran side by side would slow each other, and their times would mean little.
    concurrency = arguments.concurrency or (1 if any(map(is_local, agents.values())) else None)
    with on_ctrl_c(interrupt):
        async with showing_progress(len(agents) * len(cases) * arguments.repeats, lambda: (ended, "")):
            return await evaluate(
                agents,
                cases,
                prompt=arguments.prompt,
                scores=scores,
                output=schema,
                repeats=arguments.repeats,
                concurrency=concurrency,
                on_progress=on_progress,
                stop=stop,
            )


def _status(report: Report, baseline: Report | None, *, was_stopped: bool) -> int:
    if not report.complete:
        return _INTERRUPTED if was_stopped else _INCOMPLETE
    if baseline and any(comparison.verdict == "worse" for comparison in report.comparisons(baseline)):
        return _WORSE
    return 0


def _save(
    report: Report, baseline: Report | None, arguments: argparse.Namespace, *, has_passed: bool
) -> bool:
    """Return whether every write worked. One that fails does not stop the others, or the summary."""
    is_saved = True
    for path in arguments.out:
        if baseline and not has_passed and is_same_file(path, arguments.baseline):
            note(f"{path} is the baseline, so it is left as it was.")
            continue
        try:
            report.save(path, baseline=baseline)
        except (AgencyError, ValueError, OSError) as error:
            note(f"error: Cannot write {path}: {error}")
            is_saved = False
    return is_saved
