"""Making an attempt: it passes the limits in its scope, is sent, and is then charged and recorded."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from operator import attrgetter

from agency._calls.attempt import Attempt
from agency._calls.backend import Backend
from agency._calls.model_limits import ModelLimit, after_refusal
from agency._calls.read_ahead import read_ahead
from agency._calls.receipt import Receipt
from agency._calls.scope import Scope, current_scope, log_attempt, record_attempt
from agency.client import Reply, Request
from agency.errors import BudgetError, RequestError, TransientError

logger = logging.getLogger(__name__)

_SECONDS_TO_ASK_LIMITS = 1.0

# Sends the request, having called the attempt's `start`.
Send = Callable[[Attempt, Request], Awaitable[Reply]]


async def make_attempt(
    backend: Backend, request: Request, send: Send, receipt: Receipt | None = None
) -> Reply:
    """Make one attempt. If the model refuses the limit that a budget gave its reply, ask with a lower one."""
    if request.sink is not None and (backend.is_ours or current_scope().limits):
        complete = partial(_make_attempt, backend, send=send, receipt=receipt)
        return await read_ahead(complete, request, may_block=not backend.is_ours)
    return await _make_attempt(backend, request, send, receipt)


async def _make_attempt(backend: Backend, request: Request, send: Send, receipt: Receipt | None) -> Reply:
    scope, attempt, learned = current_scope(), Attempt(backend, request, receipt), None
    while True:  # Each round has a lower limit, and `after_refusal` has a lowest one.
        try:
            reply = await send(attempt, await _pass_limits(attempt, scope) if scope.limits else request)
            break
        except BaseException as error:
            lesson = _lesson_of(error, attempt, learned)
            if lesson is None:
                _finish(attempt, error)
                raise
            logger.info("Asking %r again for at most %d tokens. %s", attempt.asked_model, lesson[1], error)
            attempt.end(error)
            log_attempt(attempt)
        attempt.is_sent = False  # The refusal was free, and was caused by us, so it counts for nothing.
        release(attempt)
        attempt = Attempt(backend, request, None if receipt is None else Receipt())
        learned, attempt.reply_limit.tokens = lesson
    _finish(attempt, reply)
    if learned is not None:
        backend.model_limits[attempt.asked_model] = learned
    if reply.finish == "length" and attempt.is_sent and attempt.reply_limit.has_cut(reply):
        await attempt.invalidate()
        raise _cut_by_budget(attempt, reply)
    return reply


def release(attempt: Attempt) -> None:
    """Have each limit that admitted the attempt settle it."""
    for limit in list(attempt.held):
        limit.settle(attempt)


def can_pause_for(seconds: float) -> bool:
    scope = current_scope()
    return seconds <= min(scope.longest_pause, scope.deadline - time.monotonic())


async def _pass_limits(attempt: Attempt, scope: Scope) -> Request:
    """Wait for each limit, and return the request to send."""
    seconds = scope.deadline - time.monotonic()
    if seconds <= 0:  # A fallback may begin after the deadline. It goes if no limit keeps it waiting.
        seconds = _SECONDS_TO_ASK_LIMITS
    try:
        async with asyncio.timeout(None if seconds == math.inf else seconds) as timeout:
            for limit in sorted(scope.limits, key=attrgetter("order")):
                await limit.admit(attempt)
    except TimeoutError:
        if not timeout.expired():
            raise
        raise TransientError("The deadline passed while the call waited for its limits.") from None
    return attempt.reply_limit.applied_to(attempt.request)


def _lesson_of(
    error: BaseException, attempt: Attempt, learned: ModelLimit | None
) -> tuple[ModelLimit, int] | None:
    if not (attempt.is_sent and attempt.reply_limit.is_sent) or attempt.has_received:
        return None
    known = learned or attempt.backend.model_limit(attempt.asked_model)
    lesson = after_refusal(known, error, attempt.reply_limit.tokens, attempt.input_tokens)
    if lesson is None and type(error) is RequestError:
        error.add_note(
            f"A Budget sent max_tokens={attempt.reply_limit.tokens}. If that is refused, set your own."
        )
    return lesson


def _finish(attempt: Attempt, result: Reply | BaseException) -> None:
    try:
        if attempt.is_sent:
            attempt.end(result)
            record_attempt(attempt)
    finally:
        release(attempt)


def _cut_by_budget(attempt: Attempt, reply: Reply) -> BudgetError:
    name, tokens = attempt.reply_limit.cut_by or "", attempt.reply_limit.tokens
    error = BudgetError(
        f"The reply was cut at {tokens} tokens, its share of what was left of the budget {name!r}. Raise the "
        "budget, or set max_tokens to have the call wait for that many.",
        name=name,
        text=reply.message.text,
    )
    error.billable, error.usage = True, attempt.usage
    return error
