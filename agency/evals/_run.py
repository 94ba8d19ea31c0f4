"""Putting every case to every agent, in a fair order."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from agency import Agent, Result
from agency._calls.backend import describe
from agency._calls.scope import TrialStart, recorded
from agency._runtime.event_loops import call_and_await, cancel_and_wait
from agency.bulk import BATCH_CONCURRENCY, CONCURRENCY
from agency.errors import ends_job
from agency.evals._cases import ReadCases, cells_of
from agency.evals._judge import Judge
from agency.evals._records import Grade, Trial, criteria_of
from agency.evals._report import Report
from agency.evals._trials import Answerer, Score, answer, grade, total, with_cost

T = TypeVar("T")

_STOPPED = "The run was stopped."


class Run:
    """One evaluation. Every trial is there from the start, so that a cancelled run has a report too."""

    def __init__(
        self,
        agents: Mapping[str, Answerer],
        cases: ReadCases,
        scores: Mapping[str, Score],
        output: object,
        repeats: int,
        concurrency: int | None,
        on_progress: Callable[[int, int], object] | None,
    ) -> None:
        self._agents = agents
        self._cases = cases
        self._scores = scores
        self._output = output
        self._concurrency = concurrency
        self._on_progress = on_progress
        self._places = {case.id: place for place, (case, _) in enumerate(cases)}
        self._trials = _planned(list(agents), list(self._places), list(scores), repeats)
        self._results: dict[int, Result[Any]] = {}  # By the trial's number, which is its place in `_trials`.
        # A batched judge waits for all the answers. Otherwise it would send a small batch as each one came.
        self._batched_scores = [
            name for name, score in scores.items() if isinstance(score, Judge) and _is_batched(score.agent)
        ]
        self._waiting: list[tuple[int, str]] = []
        self._scoring = asyncio.Semaphore(concurrency or CONCURRENCY)
        self._stopped_by: str | None = None
        self._ended = itertools.count()

    async def finish(self) -> None:
        await self._report_progress()
        batched = {name for name, a in self._agents.items() if self._concurrency is None and _is_batched(a)}
        in_batches = [number for number, trial in enumerate(self._trials) if trial.agent in batched]
        live = [number for number, trial in enumerate(self._trials) if trial.agent not in batched]
        lanes = [(in_batches, BATCH_CONCURRENCY * len(batched)), (live, self._concurrency or CONCURRENCY)]
        # Batched and live trials run side by side, each kind under its own limit on concurrency.
        await _for_each(lanes, lambda lane: _for_each(lane[0], self._try, lane[1]), len(lanes))
        await _for_each(self._waiting, lambda job: self._grade(*job), BATCH_CONCURRENCY)

    def report(self) -> Report:
        names, trials = tuple(self._agents), self._trials
        order = sorted(
            range(len(trials)), key=lambda n: (self._places[trials[n].case], names.index(trials[n].agent))
        )
        begun = [number for number in order if number in self._results]
        return Report(
            agents=names,
            scores=tuple(self._scores),
            criteria=criteria_of(self._scores),
            cases=tuple(case for case, _ in self._cases),
            trials=tuple(trials[number] for number in order),
            results={name: [self._results[n] for n in begun if trials[n].agent == name] for name in names},
        )

    async def _try(self, number: int) -> None:
        if self._stopped_by is None:
            await self._answer(number)
        else:
            reason = f"Not asked, after {self._stopped_by}"
            ungraded = dict.fromkeys(self._scores, Grade(None, reason))
            self._trials[number] = replace(self._trials[number], error=reason, scores=ungraded)
        if self._trials[number].error is not None:
            await self._report_progress()
            return
        for name in self._scores:
            if name not in self._batched_scores:
                async with self._scoring:
                    await self._grade(number, name)
        self._waiting.extend((number, name) for name in self._batched_scores)
        if not self._batched_scores:
            await self._report_progress()

    async def _answer(self, number: int) -> None:
        blank = replace(self._trials[number], error=None)
        place = self._places[blank.case]
        agent, case = self._agents[blank.agent], cells_of(self._cases[place][1])
        with recorded(trial=TrialStart(blank.repeat, time.time())) as recorder:
            try:
                trial, result = await answer(blank, agent, place, case, self._output, recorder)
            except asyncio.CancelledError:
                self._trials[number] = with_cost(self._trials[number], recorder.attempts)
                raise
        self._trials[number], self._results[number] = trial, result
        if result.error is not None and ends_job(result.error):
            self._stopped_by = self._stopped_by or trial.error

    async def _grade(self, number: int, name: str) -> None:
        result = self._results[number]
        case = cells_of(self._cases[result.index][1])
        with recorded() as recorder:
            try:
                given, stops_run = await grade(name, self._scores[name], case, result.value)
            finally:  # Other scores may have changed the trial meanwhile, and a cancelled call costs too.
                trial = self._trials[number]
                usd = total([trial.judge_usd, *(attempt.original_usd() for attempt in recorder.attempts)])
                self._trials[number] = replace(trial, judge_usd=usd)
        self._trials[number] = replace(self._trials[number], scores=trial.scores | {name: given})
        if stops_run:
            self._stopped_by = self._stopped_by or f"this: {given.reason}"
        if name in self._batched_scores[-1:]:
            await self._report_progress()

    async def _report_progress(self) -> None:
        if self._on_progress is not None:
            await call_and_await(self._on_progress, next(self._ended), len(self._trials))


def _planned(agents: Sequence[str], cases: Sequence[str], scores: Sequence[str], repeats: int) -> list[Trial]:
    """Return the trials in the order to ask them. Each says that the run was stopped, until it is replaced.

    All agents take a case before any takes the next, so a run that stops early has pairs. They take turns to
    go first, since the first may warm a server up, or take the last of a budget.
    """
    stopped = dict.fromkeys(scores, Grade(None, _STOPPED))
    return [
        Trial(
            agent=agents[(place + turn) % len(agents)],
            case=case,
            repeat=repeat,
            scores=stopped,
            error=_STOPPED,
        )
        for repeat in range(repeats)
        for place, case in enumerate(cases)
        for turn in range(len(agents))
    ]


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


def _is_batched(agent: Answerer) -> bool:
    return isinstance(agent, Agent) and describe(agent.config.client).has_batches
