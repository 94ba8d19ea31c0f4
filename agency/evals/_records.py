"""The plain data of a report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from agency import Message, Usage
from agency.evals._intervals import Estimate


@dataclass(frozen=True, kw_only=True)
class Case:
    """One row of the cases, or one document.

    Attributes:
        id: A hash of its cells, or of a document's name and content. It is the same for another prompt, and
            in another place among the cases.
        key: Its row's number from 1, or the document's name.
        prompt: The user message that was made of it.
        cells: Its values by column, as JSON values.
        copies: How many rows were exactly this one. They are asked and counted as one case.
    """

    id: str
    key: str | int
    prompt: str
    cells: Mapping[str, Any]
    copies: int = 1


@dataclass(frozen=True)
class Grade:
    """What one score made of one answer. A score function may return one, to give its reason.

    Attributes:
        value: From 0 to 1, or None if there is no score.
        reason: The judge's reason, or why there is no score.
    """

    value: float | None
    reason: str = ""

    def __bool__(self) -> bool:
        return bool(self.value)


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One agent's attempt at one case. A report has one for each agent, case and repeat, even if never begun.

    Attributes:
        agent: The agent's name in the report.
        case: The case's `id`.
        repeat: From 0.
        scores: A `Grade` for each score, by name. Each is 0 if the agent failed, and None after an outage.
        answer: The answer as JSON values, or None if there is an `error`.
        error: Why there is no answer, or None.
        messages: The history after the turn. A function has none, nor has a turn that stopped the evaluation.
        turn: The id under which a `Log` has that turn, or None.
        calls: The number of calls to a model, with those that a cache answered.
        usage: Their tokens. A cache hit counts what the stored call took.
        usd: Their US dollars, counted likewise, or None if a price is not known.
        judge_usd: The same for the calls that the scores made.
        seconds: How long the answer took, without waits for limits. It is None if there is no answer, or if
            a cache or a batch gave any of it.
        replayed: Whether a cache answered any of the agent's calls.
    """

    agent: str
    case: str
    repeat: int
    scores: dict[str, Grade] = field(default_factory=dict)
    answer: Any = None
    error: str | None = None
    messages: Sequence[Message] = ()
    turn: str | None = None
    calls: int = 0
    usage: Usage = field(default_factory=Usage)
    usd: float | None = 0.0
    judge_usd: float | None = 0.0
    seconds: float | None = None
    replayed: bool = False

    @property
    def unscored(self) -> str | None:
        """Why it lacks a score, or None if it has them all."""
        return next((grade.reason for grade in self.scores.values() if grade.value is None), None)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One agent against another on one score, paired by case. Print it for a sentence.

    Attributes:
        agent: The agent's name.
        other: The name of the one that it is compared with, in the same report or in a baseline.
        score: The score's name.
        difference: The agent's score minus the other's. With no case, it is 0, from -1 to 1.
        cases: The number of cases that both have a score for.
        wins: The ids of the cases on which the agent scored higher.
        losses: The ids of those on which it scored lower.
        unscored: How many of the cases that both were given lack a score, in any repeat.
        added: How many cases the baseline lacks. A case that was changed is both added and removed.
        removed: How many cases only the baseline has.
    """

    agent: str
    other: str
    score: str
    difference: Estimate
    cases: int
    wins: Sequence[str]
    losses: Sequence[str]
    unscored: int = 0
    added: int = 0
    removed: int = 0

    @property
    def verdict(self) -> Literal["better", "worse", "cannot tell"]:
        """Whether the whole interval is above 0 or below it."""
        return "better" if self.difference.low > 0 else "worse" if self.difference.high < 0 else "cannot tell"

    def __str__(self) -> str:
        cases = f"{self.cases} case{'s' * (self.cases != 1)}"
        said = (
            f"cannot tell from {cases}" if self.verdict == "cannot tell" else f"{self.verdict}, from {cases}"
        )
        mean, low, high = self.difference
        figures = f", {mean:+.2f} ({low:+.2f} to {high:+.2f})" if self.cases else ""
        counts = {"not fully scored": self.unscored, "new or changed": self.added, "gone": self.removed}
        notes = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
        return f"{self.agent} against {self.other}, {self.score}: {said}{figures}{f'; {notes}' * bool(notes)}"


def criteria_of(scores: Mapping[str, object]) -> dict[str, str]:
    """Describe what each `judge` or `--expect` measures. A user's function has no such description."""
    found = {name: getattr(score, "criterion", None) for name, score in scores.items()}
    return {name: criterion for name, criterion in found.items() if isinstance(criterion, str)}


def changed_criterion(earlier: Mapping[str, str], today: Mapping[str, str], score: str) -> str | None:
    """Return a message if a score's criterion has changed, which would look like a change in the agent."""
    if score in earlier and score in today and earlier[score] != today[score]:
        return f"Its score {score!r} went by {earlier[score]}, and this run's goes by {today[score]}."
    return None
