"""Having one agent answer one case, and one score grade that answer."""

import numbers
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

from agency import Agent, Result, Usage, each, errors
from agency._calls.attempt import Attempt
from agency._calls.complaints import TAKES_NO_FILES, cause_of
from agency._calls.recorder import Recorder
from agency._runtime.event_loops import call_and_await, stray_cancellation_as_error
from agency._util.checks import as_bool
from agency.evals._cases import Cells, answer_as_json
from agency.evals._records import Grade, Trial
from agency.tables._answers import error_text

Answerer = Agent | Callable[[Any, str], Awaitable[Any]]
Score = Callable[[Any, Any], Any]

# The library's errors that are the agent's own doing. Most others say nothing of how good it is.
_FAILURES = (
    errors.OutputError,
    errors.ContextOverflowError,
    errors.StepLimitError,
    errors.MemoryLimitError,
    errors.ToolError,
    errors.Paused,
)
_OUTAGES = ("TransientError", "IncompleteReplyError", "RequestError")
# How `Local`, Ollama and OpenRouter say that a model cannot call tools.
_TAKES_NO_TOOLS = re.compile(r"no place for tools|support tools|support tool use")


async def answer(
    blank: Trial, agent: Answerer, index: int, case: Cells, output: object, recorder: Recorder
) -> tuple[Trial, Result[Any]]:
    """Return the trial with its answer. If there is none, the trial has its grades already.

    The caller has put `recorder` in the scope, so that it can read the cost of a cancelled answer too.
    """
    text, attachments = case.asked
    result = Result(index=index, item=case, value=None, error=None, turn=recorder.record())
    try:
        if isinstance(agent, Agent):
            async with each(agent, [case], prompt=lambda _: [text, *attachments], output=output) as results:
                result = replace(await anext(results), index=index)
        else:
            with stray_cancellation_as_error():
                result = replace(result, value=await call_and_await(agent, case, text))
    except Exception as error:
        result = replace(result, error=error)
    if not result.turn.calls:  # `each` gives no record for a function, or for a turn that ends the job.
        result = replace(result, turn=recorder.record())

    attempts = recorder.attempts
    trial = replace(with_cost(blank, attempts), messages=tuple(result.messages), turn=result.turn.id)
    if (outage := _outage(result.error, attempts, has_files=bool(attachments))) is not None:
        return replace(trial, error=outage, scores=dict.fromkeys(blank.scores, Grade(None, outage))), result
    if result.error is not None:
        failure = _described(result.error)
        return replace(trial, error=failure, scores=dict.fromkeys(blank.scores, Grade(0.0))), result
    if not (trial.replayed or any(attempt.backend.is_batched for attempt in attempts)):
        # The waits of parallel helpers overlap, so their sum may be more than the turn took.
        working = result.turn.seconds - sum(attempt.waited for attempt in attempts)
        trial = replace(trial, seconds=max([working, *(attempt.seconds for attempt in attempts)]))
    return replace(trial, answer=answer_as_json(result.value)), result


async def grade(name: str, score: Score, case: Cells, value: Any) -> tuple[Grade, bool]:
    """Return the grade, and whether the score failed in a way that would fail every other case too."""
    try:
        with stray_cancellation_as_error():
            return _checked(await call_and_await(score, case, value)), False
    except Exception as error:
        return Grade(None, f"The score {name!r} failed. {_described(error)}"), errors.ends_job(error)


def with_cost(trial: Trial, attempts: Sequence[Attempt]) -> Trial:
    return replace(
        trial,
        calls=len(attempts),
        usage=sum((attempt.usage + attempt.replayed_usage for attempt in attempts), Usage()),
        usd=total(attempt.original_usd() for attempt in attempts),
        replayed=any(attempt.outcome == "cached" for attempt in attempts),
    )


def total(amounts: Iterable[float | None]) -> float | None:
    """Add dollars. If one amount is not known, neither is the sum."""
    listed = list(amounts)
    return None if None in listed else sum(filter(None, listed), 0.0)


def _outage(error: Exception | None, attempts: Sequence[Attempt], *, has_files: bool) -> str | None:
    """Return what kept the agent from a fair try, if anything did."""
    if isinstance(error, errors.AgencyError) and _cannot_take_the_case(error, has_files=has_files):
        return None
    if error is not None and not isinstance(error, _FAILURES):
        # A client of the user's own raises errors of its own, such as `ConnectionError`.
        is_from_client = bool(attempts) and attempts[-1].error == type(error).__name__
        if isinstance(error, errors.AgencyError) or errors.ends_job(error) or is_from_client:
            return _described(error)
    # A helper's outage is not raised. Its caller is told of it, and answers without the help.
    for name, last in {attempt.agent: attempt for attempt in attempts if attempt.purpose == "reply"}.items():
        if last.error in _OUTAGES:
            return f"{last.error}: {name!r} got no reply from its model."
    return None


def _cannot_take_the_case(error: errors.AgencyError, *, has_files: bool) -> bool:
    """Whether a request was rejected for the case's words or files, or for the agent's tools."""
    words, cause = str(error).lower(), cause_of(error)
    if isinstance(error, errors.RequestError) and _TAKES_NO_TOOLS.search(words):
        return True
    if cause == "files" and TAKES_NO_FILES.search(words):
        return has_files
    # The complaint about an unknown model may hold any word, as in "model x-vision: see the documentation".
    if not isinstance(error, errors.RequestError) or re.search(r"\bmodel\b", words):
        return False
    return cause == "content" or (cause == "files" and has_files)


def _checked(given: Any) -> Grade:
    value: Any
    value, reason = (given.value, str(given.reason)) if isinstance(given, Grade) else (given, "")
    if isinstance(given, Grade) and value is None:
        return Grade(None, reason or "The score gave no value.")
    is_number = as_bool(value) is not None or isinstance(value, numbers.Real | Decimal)
    if not (is_number and -1e-9 <= float(value) <= 1 + 1e-9):  # Rounding may take a ratio just past an end.
        raise ValueError(f"It returned {value!r:.80}, and not a bool or a number from 0 to 1.")
    return Grade(min(1.0, max(0.0, float(value))), reason)


def _described(error: Exception) -> str:
    """A reply that was cut or did not fit is in no history, so its text goes here."""
    has_reply = isinstance(error, errors.OutputError) and error.text
    return f"{type(error).__name__}: {error_text(error) if has_reply else error}".removesuffix(": ")
