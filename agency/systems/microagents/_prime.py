"""Telling whether the prime agent's answer is a result, from the reply that holds it and at no extra call."""

import re
from typing import Any

from agency.systems._forms import one_of
from agency.systems.microagents._agent_run import AgentRun

_NOTHING = "nothing"
_RESULT, _QUESTION, _PLAN, _INABILITY, _REFUSAL = "result", "question", "plan", "inability", "refusal"

NEEDS = (one_of([_NOTHING, "calculation", "file", "lookup", "tool"]), _NOTHING)
INPUT_IS = (one_of([_RESULT, _QUESTION, _PLAN, _INABILITY, _REFUSAL]), _RESULT)

# A weak model calls every answer a result, so common English openings of plans and excuses count too.
_OPENING = r"(?:(?:I'm sorry|Sorry|Unfortunately|Sure|OK|First|Next|Now|To [^,.]{1,80})[,.!] (?:but )?)?"
_SAYS_INABILITY = re.compile(
    _OPENING + r"I(?: cannot| can't| am unable to|'m unable to| do not have| don't have)"
    r" (?:directly |the |any )?(?:access|open|read|run|execute|browse|calculate|count|tools|ability)\b"
)
_SAYS_PLAN = re.compile(
    _OPENING + r"(?:I will|I'll|I would|I need to|Let me) (?:need to |first |now )?"
    r"(?:delegate|calculate|count|look up|(?:ask|use) an agent|(?:open|read) the (?:file|log))\b"
)


def shortfall(move: Any, prime: AgentRun) -> str | None:
    """Return what the answer is instead of a result: a "plan", an "inability", a "refusal" or a "guess"."""
    if move.input_is in (_PLAN, _INABILITY, _REFUSAL):
        return str(move.input_is)
    # Words that an agent gave and the judge passed, such as a translation, are not about the prime agent.
    if (found := _sounds_like(move.input)) and found != _sounds_like(prime.run.answer):
        return found
    needs_work = not prime.delegated and getattr(move, "needs", _NOTHING) != _NOTHING
    return "guess" if needs_work and move.input_is == _RESULT else None


def must_delegate(move: Any, prime: AgentRun) -> bool:
    """Whether to reject the answer, and delegate. After a delegation, only a plan is rejected."""
    found = shortfall(move, prime)
    return found == _PLAN or (found not in (None, _REFUSAL) and not prime.delegated)


def _sounds_like(answer: str) -> str | None:
    text = answer.strip().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    if _SAYS_INABILITY.match(text):
        return _INABILITY
    return _PLAN if _SAYS_PLAN.match(text) else None
