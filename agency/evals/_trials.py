"""Having one agent answer one case, and one score grade that answer."""

import numbers
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

from agency import Agent, Result, Usage, each, errors
from agency._calls.attempt import Attempt
from agency._calls.scope import TrialStart, recorded
from agency._runtime.event_loops import call_and_await, stray_cancellation_as_error
from agency._util.checks import as_bool
from agency.evals._cases import Cells, answer_as_json
from agency.evals._records import Grade, Trial
from agency.tables._answers import error_text

Answerer = Agent | Callable[[Any, str], Awaitable[Any]]
Score = Callable[[Any, Any], Any]

# The library's errors that are the agent's own doing. Its others say nothing of how good the agent is.
_FAILURES = (
    errors.OutputError,
    errors.ContextOverflowError,
    errors.StepLimitError,
    errors.MemoryLimitError,
    errors.ToolError,
    errors.Paused,
)
_OUTAGES = ("TransientError", "IncompleteReplyError", "RequestError")


async def answer(
    blank: Trial, agent: Answerer, index: int, case: Cells, output: object
) -> tuple[Trial, Result[Any]]:
    """Return the trial with its answer. If there is none, the trial has its grades already."""
    text, attachments = case.asked
    with recorded(trial=TrialStart(blank.repeat, time.time())) as recorder:
        result = Result(index=index, item=case, value=None, error=None, turn=recorder.record())
        try:
            if isinstance(agent, Agent):
                async with each(
                    agent, [case], prompt=lambda _: [text, *attachments], output=output
                ) as results:
                    result = replace(await anext(results), index=index)
            else:
                with stray_cancellation_as_error():
                    result = replace(result, value=await call_and_await(agent, case, text))
        except Exception as error:
            result = replace(result, error=error)
    if not result.turn.calls:  # `each` gives no record for a function, or for a turn that ends the job.
        result = replace(result, turn=recorder.record())

    attempts = recorder.attempts
    trial = replace(
        blank,
        messages=tuple(result.messages),
        turn=result.turn.id,
        calls=len(attempts),
        usage=sum((attempt.usage + attempt.replayed_usage for attempt in attempts), Usage()),
        usd=total(attempt.original_usd() for attempt in attempts),
        replayed=any(attempt.outcome == "cached" for attempt in attempts),
    )
    if (outage := _outage(result.error, attempts)) is not None:
        return replace(trial, error=outage, scores=dict.fromkeys(blank.scores, Grade(None, outage))), result
    if result.error is not None:
        failure = _described(result.error)
        return replace(trial, error=failure, scores=dict.fromkeys(blank.scores, Grade(0.0))), result
    if not (trial.replayed or any(attempt.backend.is_batched for attempt in attempts)):
        # The waits of parallel helpers overlap, so their sum may be more than the turn took.
        working = result.turn.seconds - sum(attempt.waited for attempt in attempts)
        trial = replace(trial, seconds=max([working, *(attempt.seconds for attempt in attempts)]))
    return replace(trial, answer=answer_as_json(result.value)), result


async def grade(name: str, score: Score, case: Cells, value: Any) -> tuple[Grade, float | None, bool]:
    """Return the grade, the dollars that it cost, and whether its error would strike every other case too."""
    with recorded() as recorder:
        try:
            with stray_cancellation_as_error():
                given, ends_job = _checked(await call_and_await(score, case, value)), False
        except Exception as error:
            given = Grade(None, f"The score {name!r} failed. {_described(error)}")
            ends_job = errors.ends_job(error)
    return given, total(attempt.original_usd() for attempt in recorder.attempts), ends_job


def total(amounts: Iterable[float | None]) -> float | None:
    """Add dollars. If one amount is not known, neither is the sum."""
    listed = list(amounts)
    return None if None in listed else sum(filter(None, listed), 0.0)


def _outage(error: Exception | None, attempts: Sequence[Attempt]) -> str | None:
    """Return what kept the agent from a fair try, if anything did."""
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
