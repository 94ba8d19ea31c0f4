"""Checking that a baseline covers a run, which `agency eval` does before any call."""

from collections.abc import Collection, Mapping, Sequence

from agency.evals._cases import ids_today
from agency.evals._records import Case, changed_criterion, criteria_of
from agency.evals._report import Report


def mismatch(
    baseline: Report, agents: Collection[str], scores: Mapping[str, object], cases: Sequence[Case]
) -> str | None:
    """Return why some agent, score or case would be compared with nothing, if one would."""
    if not baseline.complete:
        return "It is incomplete."
    if len(baseline.agents) > 1 and (new := [name for name in agents if name not in baseline.agents]):
        return f"It has no agent {new[0]!r}. Its agents are {list(baseline.agents)}."
    if set(scores) != set(baseline.scores):
        return f"Its scores are {list(baseline.scores)}, and this run's are {list(scores)}."
    for name in scores:
        if (change := changed_criterion(baseline.criteria, criteria_of(scores), name)) is not None:
            return change
    ids = ids_today(baseline.cases, cases)
    old, ours = set(ids.values()), {case.id for case in cases}
    if added := [case.key for case in cases if case.id not in old]:
        return (
            f"It lacks {len(added)} of this run's {len(cases)} cases, the first being case {added[0]}. "
            "A change to any cell makes a new case."
        )
    if gone := [case.key for case in baseline.cases if ids[case.id] not in ours]:
        return f"This run lacks {len(gone)} of its cases, the first being case {gone[0]}."
    return None
