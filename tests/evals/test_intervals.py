import math
import random
from functools import cache

import pytest

from agency.evals._intervals import estimate

TRUTHS = [0.001, 0.002, 0.005, 0.008, 0.01, 0.02, *(step / 40 for step in range(1, 40)), 0.992, 0.999]


@cache
def of_bools(right, size):
    return estimate([1.0] * right + [0.0] * (size - right))


@cache
def of_pairs(wins, losses, size):
    return estimate([1.0] * wins + [-1.0] * losses + [0.0] * (size - wins - losses), least=-1.0)


def covers(interval, truth):
    return interval.low <= truth <= interval.high


@pytest.mark.parametrize("size", [1, 2, 3, 5, 10, 20, 60, 200])
def test_a_share_is_covered_whatever_it_is(size):
    """This sums over every outcome. Coverage is lowest just outside an interval, so it is tried there."""
    intervals = [of_bools(right, size) for right in range(size + 1)]
    edges = [edge for each in intervals for edge in (each.low - 1e-9, each.high + 1e-9) if 0 < edge < 1]
    for truth in TRUTHS + edges:
        covered = (right for right in range(size + 1) if covers(intervals[right], truth))
        assert sum(math.comb(size, k) * truth**k * (1 - truth) ** (size - k) for k in covered) >= 0.945


@pytest.mark.parametrize("size", [2, 5, 10, 20, 30])
def test_a_paired_difference_is_covered_however_often_the_agents_differ(size):
    chances = [0, 0.001, 0.01, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.7, 0.85, 0.99]
    for win, loss in ((win, loss) for win in chances for loss in chances if win + loss <= 1):
        tie = max(0, 1 - win - loss)
        coverage = sum(
            math.comb(size, w) * math.comb(size - w, k) * win**w * loss**k * tie ** (size - w - k)
            for w in range(size + 1)
            for k in range(size - w + 1)
            if covers(of_pairs(w, k, size), win - loss)
        )
        assert coverage >= 0.945


def three_repeats(rng):
    chance = rng.betavariate(0.3, 0.1)
    return sum(rng.random() < chance for _ in range(3)) / 3


FRACTIONS = {
    "even": (lambda rng: rng.random(), 0.5, 0),
    "near 0": (lambda rng: rng.betavariate(0.2, 9.8), 0.02, 0),
    "at both ends": (lambda rng: rng.betavariate(0.1, 0.1), 0.5, 0),
    "steady, with rare zeros": (lambda rng: 0 if rng.random() < 0.1 else rng.uniform(0.88, 0.92), 0.81, 0),
    "repeats of easy and hard cases": (three_repeats, 0.75, 0),
    "a small gain, with rare disasters": (lambda rng: -1 if rng.random() < 0.15 else 0.05, -0.1075, -1),
}


@pytest.mark.parametrize("size", [5, 20])
@pytest.mark.parametrize("kind", FRACTIONS)
def test_a_mean_of_fractions_is_covered(kind, size):
    draw, truth, least = FRACTIONS[kind]
    rng, runs = random.Random(32), 400
    samples = ([draw(rng) for _ in range(size)] for _ in range(runs))
    assert sum(covers(estimate(sample, least=least), truth) for sample in samples) >= 0.93 * runs


def test_agreement_on_every_case_leaves_room_for_the_cases_not_seen():
    unseen = 1 - 0.025 ** (1 / 20)
    assert of_pairs(0, 0, 20) == pytest.approx((0, -unseen, unseen), abs=0.002)
    assert (of_bools(0, 20).low, of_bools(20, 20).high) == (0, 1)


def test_steady_fractions_get_a_narrower_interval_than_bools():
    steady, bools = estimate([0.48, 0.52] * 50), of_bools(50, 100)
    assert steady.high - steady.low < (bools.high - bools.low) / 4


@pytest.mark.parametrize("values", [[1 - 1e-11], [1e-300, 0], [1.0] * 99_999 + [0.0], [0.5]])
def test_extreme_values_give_an_ordered_interval(values):
    mean, low, high = estimate(values)
    assert 0 <= low <= mean <= high <= 1


@pytest.mark.slow
def test_the_intervals_agree_with_scipy():
    from scipy import stats

    for size in (1, 5, 20, 60):
        for right in range(size + 1):
            exact = stats.binomtest(right, size).proportion_ci(method="exact")
            assert of_bools(right, size)[1:] == pytest.approx(tuple(exact), abs=0.003)

    for wins, losses in ((wins, losses) for wins in range(1, 21) for losses in range(11)):
        p_value = stats.binomtest(wins, wins + losses, alternative="greater").pvalue  # McNemar's exact test.
        assert (of_pairs(wins, losses, 30).low > 0) == (p_value < 0.025)

    values = stats.beta(5, 2).rvs(20, random_state=1).tolist()
    weights = stats.dirichlet([1] * 21).rvs(100_000, random_state=1)
    ends = [stats.scoreatpercentile(weights @ [*values, end], at) for end, at in ((0, 2.5), (1, 97.5))]
    assert estimate(values)[1:] == pytest.approx(ends, abs=0.003)
