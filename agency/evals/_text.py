"""A report's summary for a terminal, and the figures and sentences that the HTML page shares with it.

Here and in `_page.py` and `_chart.py`, a `Report` is typed as `Any`, since its own module imports this one.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from agency._util.text import format_table, format_usd, one_line, printable
from agency.evals._records import Case, Comparison, Trial

MARGIN = 0.05
_MOST_CASES = 5
_MOST_REASONS = 3


def summarise(report: Any, margin: float, baseline: Any) -> str:
    parts = [_incomplete(report), _table(report), _differences(report.comparisons(), report.cases)]
    if baseline is not None:
        lines = _differences(report.comparisons(baseline), report.cases)
        parts.append(iter(["Against the baseline:", *lines]))
    if len(report.agents) > 1 and report.complete:
        parts.append(choice(report, score, margin) for score in report.scores)
    return printable("\n\n".join(filter(None, map("\n".join, parts))))


def choice(report: Any, score: str, margin: float) -> str:
    """Say which agent of a complete report is the cheapest that is shown to be good enough."""
    good, within = report.as_good(score, margin=margin), f"shown to be within {margin:g} of the best"
    if len(good) < 2:
        return f"On {score}, {f'only {good[0]}' if good else 'no agent'} is {within}."
    if (cheapest := report.cheapest(score, margin=margin)) is None:
        return f"On {score}, these are {within}, but a price is not known: {', '.join(good)}."
    has_calls = any(trial.calls for trial in report.trials if trial.agent == cheapest)
    caveat = "" if has_calls else ", which made no call that could be counted"
    return f"On {score}, the cheapest that is {within} is {cheapest}{caveat}."


def score_text(report: Any, name: str, score: str) -> str:
    if not (scored := len(report.by_case(name, score))):
        return "unscored"
    return f"{report.score(name, score, partial=True)}{f' on {scored}' * (scored < len(report.cases))}"


def cost_note(report: Any, name: str) -> str:
    """Say how many of its trials an agent's cost is for, if an outage or a stop has left some out."""
    tried, planned = len(fair_tries(report, name)), len(report.trials) // len(report.agents)
    return f" for {tried} of {planned}" if tried < planned else ""


def fair_tries(report: Any, name: str) -> list[Trial]:
    """Return the trials that an agent answered or failed. An outage or a stop has ended its other trials."""
    return [t for t in report.trials if t.agent == name and (t.error is None or t.unscored is None)]


def failures(report: Any, name: str) -> int:
    return sum(trial.error is not None for trial in fair_tries(report, name))


def unscored_reasons(report: Any) -> Counter[str]:
    return Counter(trial.unscored for trial in report.trials if trial.unscored is not None)


def _incomplete(report: Any) -> Iterator[str]:
    if reasons := unscored_reasons(report):
        yield f"INCOMPLETE: {reasons.total()} of {len(report.trials)} trials lack a score."
        yield from (
            f"  {count} x {_cut(reason, 300)}" for reason, count in reasons.most_common(_MOST_REASONS)
        )


def _table(report: Any) -> Iterator[str]:
    rows = [["agent", *report.scores, "failed", "cost", "seconds"]]
    for name in report.agents:
        seconds = report.seconds(name)
        time = "-" if seconds is None else f"{seconds:.2f}"
        scores = [score_text(report, name, score) for score in report.scores]
        cost = format_usd(report.usd(name)) + cost_note(report, name)
        rows.append([name, *scores, str(failures(report, name)), cost, time])
    yield format_table(rows, text_columns=1 + len(report.scores))

    repeats = len(report.trials) // (len(report.agents) * len(report.cases))
    cases = f"{len(report.cases)} case{'s' * (len(report.cases) != 1)}"
    yield f"{cases}{f', {repeats} times each' * (repeats > 1)}, with 95% intervals and the median time."
    if copies := sum(case.copies - 1 for case in report.cases):
        yield f"Rows left out, as copies of other rows: {copies}."
    if replayed := sum(trial.replayed for trial in report.trials):
        yield f"Trials from a cache, which have their original cost and no time: {replayed}."
    if report.judge_usd != 0:
        yield f"The cost of judging: {format_usd(report.judge_usd)}."


def _differences(comparisons: Sequence[Comparison], cases: Sequence[Case]) -> Iterator[str]:
    by_id = {case.id: case for case in cases}
    for comparison in comparisons:
        yield str(comparison)
        for word, ids in (("lost", comparison.losses), ("won", comparison.wins)):
            for case in map(by_id.__getitem__, ids[:_MOST_CASES]):
                yield f"  {word} {_cut(f'case {case.key}: {case.prompt}', 90)}"
            if len(ids) > _MOST_CASES:
                yield f"  {word} {len(ids) - _MOST_CASES} more"


def _cut(text: str, limit: int) -> str:
    line = one_line(text)
    return line if len(line) <= limit else f"{line[: limit - 3]}..."
