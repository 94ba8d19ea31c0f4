"""Putting every case to every agent, in a fair order."""

import asyncio
import inspect
import itertools
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from agency import Agent, Result, each
from agency._calls.backend import describe
from agency._runtime.event_loops import call_and_await, cancel_and_wait
from agency._util.checks import check_callable, check_count
from agency.bulk import _CONCURRENCY, BATCH_CONCURRENCY
from agency.errors import ends_job
from agency.evals._cases import cells_of, read_cases
from agency.evals._judge import Judge
from agency.evals._records import Grade, Trial
from agency.evals._report import Report
from agency.evals._trials import Answerer, Score, answer, grade, total

T = TypeVar("T")

_STOPPED = "The run was stopped."


async def evaluate(
    agents: Agent | Mapping[str, Answerer],
    cases: Any,
    *,
    prompt: str,
    scores: Mapping[str, Score],
    output: object = None,
    repeats: int = 1,
    concurrency: int | None = None,
    on_progress: Callable[[int, int], object] | None = None,
    stop: asyncio.Event | None = None,
) -> Report:
    """Have each agent answer each case on a fork, score the answers, and return the report.

    A case that an agent fails scores 0. An outage, a bad key, a spent budget or a score that fails leaves
    cases unscored: the report is then not `complete`. A mistake in the arguments raises before any call.

    Args:
        agents: One agent, or several by name. The others are compared with the first. In the place of an
            agent, an async function `f(case, prompt)` may give the answer, as for a system or a pipeline.
        cases: What `map_table` reads: the path of a table or a folder, a frame, or a list of dicts.
        prompt: The Jinja template of a case's user message, as for `map_table`.
        scores: By name, a `judge` or a sync or async `f(case, value)`. It gets the case as a dict, and
            returns a bool, a number from 0 to 1, or a `Grade`.
        output: As for `respond`.
        repeats: How often each agent answers each case.
        concurrency: The most answers under way. The default is 64, and 10,000 for an agent with `Batched`.
        on_progress: A sync or async callable that gets the number of trials that have ended, and the number
            of them all: once at the start, and then after each.
        stop: Once it is set, the calls under way are cancelled, and the report so far is returned.
    """
    named: Mapping[str, Answerer] = {agents.name: agents} if isinstance(agents, Agent) else agents
    _check_functions("agents", named, "f(case, prompt)")
    _check_functions("scores", scores, "f(case, value)")
    check_count("repeats", repeats)
    if concurrency is not None:
        check_count("concurrency", concurrency)
    if on_progress is not None:
        check_callable("on_progress", on_progress)
    for agent in named.values():
        if isinstance(agent, Agent):
            each(agent, [], output=output)  # This checks `output`.
    read = read_cases(cases, prompt)
    for score in scores.values():
        if isinstance(score, Judge):
            for _, row in read:
                score.rubric(row.cells)

    # All agents take a case before any takes the next, so a run that stops early has pairs. They take turns
    # to go first, since the first may warm a server up, or take the last of a budget.
    names = list(named)
    stopped = dict.fromkeys(scores, Grade(None, _STOPPED))  # A grade stays so until its score has been given.
    trials = [
        Trial(
            agent=names[(place + index) % len(names)],
            case=case.id,
            repeat=repeat,
            scores=stopped,
            error=_STOPPED,
        )
        for repeat in range(repeats)
        for index, (case, _) in enumerate(read)
        for place in range(len(names))
    ]
    rows = {case.id: (index, row) for index, (case, row) in enumerate(read)}
    results: dict[int, Result[Any]] = {}
    # A batched judge waits for all the answers. Otherwise it would send a small batch as each one came.
    later = [name for name, score in scores.items() if isinstance(score, Judge) and _is_batched(score.agent)]
    waiting: list[tuple[int, str]] = []
    scoring = asyncio.Semaphore(concurrency or _CONCURRENCY)
    stopped_by: str | None = None
    ended = itertools.count()

    async def report_progress() -> None:
        if on_progress is not None:
            await call_and_await(on_progress, next(ended), len(trials))

    async def run(number: int) -> None:
        nonlocal stopped_by
        if stopped_by is not None:
            reason = f"Not asked, after {stopped_by}"
            ungraded = dict.fromkeys(scores, Grade(None, reason))
            trials[number] = replace(trials[number], error=reason, scores=ungraded)
            await report_progress()
            return
        blank = replace(trials[number], error=None)
        index, row = rows[blank.case]
        trial, result = await answer(blank, named[blank.agent], index, cells_of(row), output)
        trials[number], results[number] = trial, result
        if result.error is not None and ends_job(result.error):
            stopped_by = stopped_by or trial.error
        if trial.error is not None:
            await report_progress()
            return
        for name in (name for name in scores if name not in later):
            async with scoring:
                await add_grade(number, name)
        waiting.extend((number, name) for name in later)
        if not later:
            await report_progress()

    async def add_grade(number: int, name: str) -> None:
        nonlocal stopped_by
        case = cells_of(rows[trials[number].case][1])
        given, usd, is_the_end = await grade(name, scores[name], case, results[number].value)
        trial = trials[number]
        trials[number] = replace(
            trial, scores=trial.scores | {name: given}, judge_usd=total([trial.judge_usd, usd])
        )
        if is_the_end:
            stopped_by = stopped_by or f"this: {given.reason}"
        if name in later[-1:]:
            await report_progress()

    batched = {name for name in names if concurrency is None and _is_batched(named[name])}
    in_batches = [number for number, trial in enumerate(trials) if trial.agent in batched]
    live = [number for number, trial in enumerate(trials) if trial.agent not in batched]
    lanes = [(in_batches, BATCH_CONCURRENCY * len(batched)), (live, concurrency or _CONCURRENCY)]

    async def run_all() -> None:
        await report_progress()
        await _for_each(lanes, lambda lane: _for_each(lane[0], run, lane[1]), len(lanes))
        await _for_each(waiting, lambda job: add_grade(*job), BATCH_CONCURRENCY)

    await (run_all() if stop is None else _until(stop, run_all()))

    order = sorted(range(len(trials)), key=lambda n: (rows[trials[n].case][0], names.index(trials[n].agent)))
    return Report(
        agents=tuple(names),
        scores=tuple(scores),
        cases=tuple(case for case, _ in read),
        trials=tuple(trials[number] for number in order),
        results={
            name: [results[n] for n in order if n in results and trials[n].agent == name] for name in names
        },
    )


async def _for_each(items: Sequence[T], work: Callable[[T], Awaitable[None]], at_once: int) -> None:
    """Begin the items in their order. An error cancels the others, and is raised as it is."""
    remaining = iter(items)

    async def work_through() -> None:
        for item in remaining:
            await work(item)

    tasks = [asyncio.create_task(work_through()) for _ in range(min(at_once, len(items)))]
    try:
        await asyncio.gather(*tasks)
    finally:
        await cancel_and_wait(*tasks)


async def _until(stop: asyncio.Event, work: Coroutine[Any, Any, None]) -> None:
    stopping, working = asyncio.create_task(stop.wait()), asyncio.create_task(work)
    try:
        await asyncio.wait([stopping, working], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        await cancel_and_wait(stopping, working)


def _is_batched(agent: Answerer) -> bool:
    return isinstance(agent, Agent) and any(one.is_batched for one in describe(agent.config.client).backends)


def _check_functions(argument: str, given: object, form: str) -> None:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"{argument} must be a dict with a name for each, not {given!r:.80}.")
    if not given:
        raise ValueError(f"There are no {argument}.")
    for name, function in given.items():
        if argument == "agents" and isinstance(function, Agent):
            continue
        try:
            inspect.signature(function).bind(None, None)
        except TypeError:
            kinds = f"an Agent or {form}" if argument == "agents" else form
            raise TypeError(f"{argument}[{name!r}] must be {kinds}, not {function!r:.80}.") from None
        except ValueError:
            pass  # Some functions that are written in C have no signature.
