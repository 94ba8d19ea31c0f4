"""The check that a baseline can fail a run, which `agency eval` makes before it spends."""

from collections.abc import Collection

from agency.evals._report import Report


def mismatch(baseline: Report, agents: Collection[str], scores: Collection[str], ids: set[str]) -> str | None:
    """Return why some agent, score or case would be compared with nothing, if one would."""
    if not baseline.complete:
        return "It is incomplete."
    if len(baseline.agents) > 1 and (new := [name for name in agents if name not in baseline.agents]):
        return f"It has no agent {new[0]!r}. Its agents are {list(baseline.agents)}."
    if set(scores) != set(baseline.scores):
        return f"Its scores are {list(baseline.scores)}, and this run's are {list(scores)}."
    if ids != (old := {case.id for case in baseline.cases}):
        return (
            f"It lacks {len(ids - old)} of this run's {len(ids)} cases, and has {len(old - ids)} others. "
            "A change to any cell makes a new case."
        )
    return None
