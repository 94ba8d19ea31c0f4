"""Keeping words that a vendor's filter refuses out of a person's later prompts."""

import re

from agency import AgencyError
from agency._calls.complaints import cause_of
from agency.systems._run import GaveUp

# The part of a report that says what was done. What follows it came from a tool or a friend.
_ACTION = re.compile(
    r"(You used .*?, and got|Using .*? failed|You (told|stopped).*? (answered|what was done)):",
    re.DOTALL,
)


def is_filtered(error: AgencyError | GaveUp) -> bool:
    """Whether a filter has stopped the prompt."""
    cause = error.__cause__ if isinstance(error, GaveUp) else error
    return isinstance(cause, AgencyError) and cause_of(cause) == "content"


def without_result(memory: str) -> str:
    """Keep what was done, so that it is not done again."""
    return f"{action[0]} [left out after a filter's refusal]" if (action := _ACTION.match(memory)) else memory


def redactions_to_try(memory: list[str], known: dict[str, str]) -> list[dict[str, str]]:
    """Return ways to replace memories in a prompt: as before, then with no results, then with nothing."""
    ways = [known]
    for replace in (without_result, lambda _: ""):
        current = {text: ways[-1].get(text, text) for text in memory}
        if (fewer := {text: replace(shown) for text, shown in current.items()}) != current:
            ways.append(fewer)
    return ways
