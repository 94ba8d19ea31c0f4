"""`evaluate`, and the checks that it makes before any call."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from agency import Agent, each
from agency._runtime.event_loops import cancel_and_wait
from agency._util.checks import check_callable, check_count
from agency._util.signatures import read_signature
from agency.evals._cases import read_cases
from agency.evals._judge import Judge
from agency.evals._report import Report
from agency.evals._run import Run
from agency.evals._trials import Answerer, Score


async def evaluate(
    agents: Agent | Mapping[str, Answerer],
    cases: Any,
    *,
    prompt: str,
    scores: Mapping[str, Score],
    output: object = None,
    sheet: str | None = None,
    encoding: str = "utf-8",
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
        sheet: The sheet of a workbook.
        encoding: The encoding of a text file.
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
    check_callable("on_progress", on_progress)
    for agent in named.values():
        if isinstance(agent, Agent):
            each(agent, [], output=output)  # This checks `output`.
    read = read_cases(cases, prompt, sheet=sheet, encoding=encoding)
    for score in scores.values():
        if isinstance(score, Judge):
            for _, row in read:
                score.rubric(row.cells)

    run = Run(named, read, scores, output, repeats, concurrency, on_progress)
    await (run.finish() if stop is None else _until(stop, run.finish()))
    return run.report()


async def _until(stop: asyncio.Event, work: Coroutine[Any, Any, None]) -> None:
    stopping, working = asyncio.create_task(stop.wait()), asyncio.create_task(work)
    try:
        await asyncio.wait([stopping, working], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        await cancel_and_wait(stopping, working)


def _check_functions(argument: str, given: object, form: str) -> None:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"{argument} must be a dict with a name for each, not {given!r:.80}.")
    if not given:
        raise ValueError(f"There are no {argument}.")
    for name, function in given.items():
        if argument == "agents" and isinstance(function, Agent):
            continue
        try:
            read_signature(function).bind(None, None)
        except TypeError:
            kinds = f"an Agent or {form}" if argument == "agents" else form
            raise TypeError(f"{argument}[{name!r}] must be {kinds}, not {function!r:.80}.") from None
        except ValueError:
            pass  # Some functions that are written in C have no signature.
