"""Where the page's chart puts its ticks and points. Each place is a percentage from the left or the top."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from agency.evals._text import fair_tries

_LOG_RATIO = 30  # On an even scale, costs that are further apart than this would hide the cheap agents.


@dataclass(frozen=True)
class Axis:
    """The horizontal axis.

    Attributes:
        why: The reason that it is not in dollars, or an empty text.
        ticks: The place of each label.
        places: The place of each agent.
    """

    title: str
    why: str
    ticks: Mapping[str, float]
    places: Mapping[str, float]


def cost_axis(report: Any, names: Sequence[str]) -> Axis:
    """Return an axis of dollars, else of seconds, else of tokens: the first that every agent has."""
    # A trial that an outage or a budget stopped would make its agent look cheaper than it is.
    tried = {name: fair_tries(report, name) for name in names}
    prices = [trial.usd for trials in tried.values() for trial in trials]
    if None not in prices and any(prices):
        dollars = {name: 1000 * fmean(trial.usd or 0 for trial in tried[name]) for name in names}
        return _axis("Dollars for 1,000 answers", "", dollars)
    why = "A price is not known" if None in prices else "These agents cost no money"
    seconds = {name: report.seconds(name) for name in names}
    if None not in seconds.values():
        return _axis("Median seconds for an answer", f"{why}, so the chart shows time.", seconds)
    tokens = {
        name: fmean(t.usage.input_tokens + t.usage.output_tokens for t in tried[name]) for name in names
    }
    return _axis("Tokens for an answer", f"{why}, and a time is missing, so the chart shows tokens.", tokens)


def _axis(title: str, why: str, values: Mapping[str, float]) -> Axis:
    least, most = min(values.values()), max(values.values()) or 1.0
    if least > 0 and most / least > _LOG_RATIO:
        first, last = math.floor(math.log10(least)), math.ceil(math.log10(most))
        powers = range(first, last + 1, math.ceil((last - first) / 3))
        ticks = {_number(10.0**power): 100 * (power - first) / (last - first) for power in powers}
        places = {name: 100 * (math.log10(value) - first) / (last - first) for name, value in values.items()}
        return Axis(f"{title}, on a log scale", why, ticks, places)
    unit = 10.0 ** math.floor(math.log10(most / 4))
    step = next(unit * size for size in (1, 2, 5, 10, 20) if 4 * unit * size > most)
    steps = math.floor(most / step) + 1
    ticks = {_number(step * count): 100 * count / steps for count in range(steps + 1)}
    return Axis(title, why, ticks, {name: 100 * value / (step * steps) for name, value in values.items()})


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
