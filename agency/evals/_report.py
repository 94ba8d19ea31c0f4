"""The figures that follow from an evaluation's trials."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, median
from typing import Any, Self

from agency import Result
from agency._storage.files import write_atomically
from agency._util.checks import check_number
from agency.evals._cases import ids_today
from agency.evals._files import check_path, read_json, write_json, write_table
from agency.evals._intervals import Estimate, estimate
from agency.evals._records import Case, Comparison, Trial, changed_criterion
from agency.evals._text import MARGIN, summarise
from agency.evals._trials import total


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """What `evaluate` found. Print it for a summary.

    Where a method takes a score's name, the default is the first score.

    Attributes:
        agents: The agents' names.
        scores: The scores' names.
        cases: The distinct cases.
        trials: One for each case, agent and repeat, in that order.
        criteria: By a score's name, a `judge`'s rubric and model, or the column of `--expect`.
        results: By agent, the `Result` of each trial that began, with its own value and error. Its `index`
            is its place in `cases`. A report from `load` or `only` has none.
    """

    agents: Sequence[str]
    scores: Sequence[str]
    cases: Sequence[Case]
    trials: Sequence[Trial]
    criteria: Mapping[str, str] = field(default_factory=dict)
    results: Mapping[str, Sequence[Result[Any]]] = field(default_factory=dict, compare=False)

    @property
    def complete(self) -> bool:
        """Whether every trial has every score."""
        return all(trial.unscored is None for trial in self.trials)

    def score(self, name: str, score: str | None = None, *, partial: bool = False) -> Estimate:
        """Return an agent's mean score. If a trial lacks that score, this raises `ValueError`.

        With `partial`, it uses the cases that were scored. With none of those, it is 0, from 0 to 1.
        """
        if not partial:
            self._check_scored(name, score)
        values = list(self.by_case(name, score).values())
        return estimate(values) if values else Estimate(0.0, 0.0, 1.0)

    def difference(self, a: str, b: str, score: str | None = None) -> Estimate:
        """Return `a`'s score minus `b`'s, paired by case. If a trial lacks it, this raises `ValueError`."""
        self._check_scored(a, score)
        self._check_scored(b, score)
        return self.compare(a, b, score).difference

    def compare(
        self, a: str, b: str, score: str | None = None, *, baseline: "Report | None" = None
    ) -> Comparison:
        """Compare `a` with `b` on the cases that both have a score for. `b` may be in an earlier report."""
        score, other = score or self.scores[0], baseline or self
        if (change := changed_criterion(other.criteria, self.criteria, score)) is not None:
            raise ValueError(f"Cannot compare with the baseline. {change}")
        ids = ids_today(other.cases, self.cases)
        ours = self.by_case(a, score)
        theirs = {ids[case]: value for case, value in other.by_case(b, score).items()}
        gaps = {case: round(value - theirs[case], 12) for case, value in ours.items() if case in theirs}
        our_ids, their_ids = {case.id for case in self.cases}, set(ids.values())
        unscored = {trial.case for trial in self._unscored(a, score)}
        unscored |= {ids[trial.case] for trial in other._unscored(b, score)}  # noqa: SLF001
        return Comparison(
            agent=a,
            other=b,
            score=score,
            difference=estimate(list(gaps.values()), least=-1.0) if gaps else Estimate(0.0, -1.0, 1.0),
            cases=len(gaps),
            wins=tuple(case for case, gap in gaps.items() if gap > 0),
            losses=tuple(case for case, gap in gaps.items() if gap < 0),
            unscored=len(unscored & our_ids & their_ids),
            added=len(our_ids - their_ids),
            removed=len(their_ids - our_ids),
        )

    def comparisons(self, baseline: "Report | None" = None) -> list[Comparison]:
        """Compare each agent with the first, on each score, or else with its namesake in a baseline.

        A baseline of one agent stands for any name. If a baseline shares no agent, no score or no scored
        case, this raises `ValueError`.
        """
        if baseline is None:
            return [self.compare(a, self.agents[0], score) for score in self.scores for a in self.agents[1:]]
        found = [
            self.compare(a, b, score, baseline=baseline)
            for score in self.scores
            for a in self.agents
            for b in baseline.agents
            if score in baseline.scores and (a == b or len(baseline.agents) == 1)
        ]
        if not found:
            raise ValueError(
                f"The baseline shares no agent or no score with this report. Its agents are "
                f"{list(baseline.agents)}, and its scores {list(baseline.scores)}."
            )
        if self.complete and not any(comparison.cases for comparison in found):
            raise ValueError(
                "The baseline has scored none of these cases. Any changed cell makes a new case."
            )
        return found

    def by_case(self, name: str, score: str | None = None) -> dict[str, float]:
        """Return an agent's score for each case that has one, by the case's id: the mean of its repeats."""
        values: dict[str, list[float]] = {}
        score = _known("score", score or self.scores[0], self.scores)
        for trial in self._trials_of(name):
            if (value := trial.scores[score].value) is not None:
                values.setdefault(trial.case, []).append(value)
        return {case: fmean(repeats) for case, repeats in values.items()}

    def only(self, test: Callable[[Mapping[str, Any]], object]) -> Self:
        """Return a report of the cases whose cells pass a test: `report.only(lambda case: case["hard"])`."""
        if not (cases := tuple(case for case in self.cases if test(case.cells))):
            raise ValueError("No case passes the test.")
        ids = {case.id for case in cases}
        return replace(self, cases=cases, trials=tuple(t for t in self.trials if t.case in ids), results={})

    def usd(self, name: str) -> float | None:
        """Return the US dollars of an agent's calls, replayed ones too, or None if a price is not known."""
        return total(trial.usd for trial in self._trials_of(name))

    @property
    def judge_usd(self) -> float | None:
        """The US dollars of the calls that the scores made, which are in no agent's `usd`."""
        return total(trial.judge_usd for trial in self.trials)

    def seconds(self, name: str) -> float | None:
        """Return the median time of an agent's answers, or None if caches or batches gave them all."""
        times = [trial.seconds for trial in self._trials_of(name) if trial.seconds is not None]
        return median(times) if times else None

    def as_good(self, score: str | None = None, *, margin: float = MARGIN) -> list[str]:
        """Return the agents that are shown to be at most `margin` below every other, the highest first.

        The one that scored highest may have been lucky, so it must show that too. There may be none.
        """
        check_number("margin", margin, zero_allowed=True)
        ranked = sorted(self.agents, key=lambda name: -self.score(name, score).mean)
        return [
            a for a in ranked if all(self.difference(a, b, score).low >= -margin for b in ranked if b != a)
        ]

    def cheapest(self, score: str | None = None, *, margin: float = MARGIN) -> str | None:
        """Return the cheapest of `as_good`, or None if it is empty, or a score or a price is missing."""
        if not self.complete:
            return None
        prices = {name: self.usd(name) for name in self.as_good(score, margin=margin)}
        if len(prices) > 1 and None in prices.values():
            return None
        return min(prices, key=lambda name: prices[name] or 0.0, default=None)

    def summary(self, *, margin: float = MARGIN, baseline: "Report | None" = None) -> str:
        """Return what `print` shows, with another margin, or with the comparisons against a baseline too."""
        return summarise(self, margin, baseline)

    def __str__(self) -> str:
        return self.summary()

    __repr__ = __str__

    def save(self, path: str | os.PathLike[str], *, baseline: "Report | None" = None) -> None:
        """Write the report as `.json`, which `load` reads, as an `.html` page, or as a table of its trials.

        A table is a `.csv`, `.jsonl`, `.xlsx` or `.parquet` file. A page also compares with `baseline`.
        """
        suffix = check_path(path := Path(path))
        if suffix == ".json":
            write_json(path, self.agents, self.scores, self.criteria, self.cases, self.trials)
        elif suffix == ".html":
            from agency.evals._page import render  # It loads Jinja.

            write_atomically(path, render(self, baseline))
        else:
            write_table(path, self.cases, self.trials)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a report that was saved as `.json`. A damaged or newer file raises `FormatError`."""
        return cls(**read_json(path))

    def _trials_of(self, name: str) -> list[Trial]:
        _known("agent", name, self.agents)
        return [trial for trial in self.trials if trial.agent == name]

    def _unscored(self, name: str, score: str | None) -> list[Trial]:
        score = _known("score", score or self.scores[0], self.scores)
        return [trial for trial in self._trials_of(name) if trial.scores[score].value is None]

    def _check_scored(self, name: str, score: str | None) -> None:
        if unscored := self._unscored(name, score):
            raise ValueError(
                f"The report is incomplete: {len(unscored)} of the trials of {name!r} have no score. "
                f"{unscored[0].unscored}"
            )


def _known(kind: str, name: str, names: Sequence[str]) -> str:
    if name not in names:
        raise ValueError(f"The report has no {kind} {name!r}. It has {', '.join(map(repr, names))}.")
    return name
