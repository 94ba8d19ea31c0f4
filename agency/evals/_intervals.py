"""A 95% interval for the mean of bounded values, whatever their distribution.

Each end is Gaffke's bound (see Learned-Miller and Thomas, 2019, arXiv:1905.06208). For the upper end, add the
highest possible value to the sample, weight the values at random by a flat Dirichlet distribution, and take
the 97.5th percentile of the weighted mean. For values of 0 and 1 that is the Clopper-Pearson interval.
"""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

_Z = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    """A mean over cases, with the 95% interval for the mean over all cases of their kind.

    Attributes:
        mean: What was measured.
        low: The interval's lower end.
        high: Its upper end.
    """

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.mean:.2f} ({self.low:.2f} to {self.high:.2f})"


def estimate(values: Sequence[float], *, least: float = 0.0) -> Estimate:
    """Return the estimate from independent values, each of which could be anything from `least` to 1."""
    low = 0.0 - _upper_end([-value for value in values], -least)
    return Estimate(fmean(values), low, _upper_end(values, 1.0))


def _upper_end(values: Sequence[float], most: float) -> float:
    """Find the percentile by the saddlepoint approximation r*, which needs no random numbers.

    The saddlepoint weights a value by 1 / (its gap to `most` + a slack). Less slack gives a higher weighted
    mean, which is further out in the tail. A bisection finds the slack at which the tail holds 2.5%.
    """
    gaps = Counter(most - value for value in [*values, most])
    widest, size = max(gaps), len(values) + 1
    if widest < 1e-12:
        return most
    too_little, too_much = widest * 1e-9, widest * 1e4
    for _ in range(40):
        slack = math.sqrt(too_little * too_much)
        scale = size / sum(count / (gap + slack) for gap, count in gaps.items())
        weights = [(scale / (gap + slack), count) for gap, count in gaps.items()]
        r = math.sqrt(-2 * sum(count * math.log(weight) for weight, count in weights))
        u = math.sqrt(sum(count * (weight - 1) ** 2 for weight, count in weights))
        if r + math.log(u / r) / r > _Z:
            too_little = slack
        else:
            too_much = slack
    return most - (scale - slack)  # The difference is the weighted mean of the gaps.
