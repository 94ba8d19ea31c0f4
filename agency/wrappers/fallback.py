"""Turning to another client when one cannot answer."""

import logging
import time
from dataclasses import dataclass, replace

from agency._calls.backend import Stack, describe
from agency._calls.scope import changed_scope, current_scope
from agency._calls.sinks import SinkTracker
from agency._calls.user_clients import complete_and_record, records_attempts
from agency._util.checks import check_client, check_number
from agency.client import Client, Reply, Request
from agency.errors import AgencyError, BillingError, ContextOverflowError, TransientError
from agency.wrappers._base import Wrapper, close

logger = logging.getLogger(__name__)

_FAILURES_BEFORE_COOLDOWN = 3
_LONGEST_PAUSE = 60.0


class Fallback(Wrapper):
    """Tries the next client after a transient, billing or overflow error, unless text has reached the caller.

    Later clients get the request without its `model` and `params`, so each needs a default model of its
    own. Their replies have `fallback` set, and are never cached.

    A client that fails three times in a row, or whose server asks for a wait, is tried last for a while. A
    wait of over a minute is skipped while there is another client to try.

    Args:
        client: The first choice.
        *others: The rest, in order.
        cooldown: The seconds for which a failing client is tried last. Then one call tries it first again.
    """

    def __init__(self, client: Client, *others: Client, cooldown: float = 10.0) -> None:
        super().__init__(client)
        check_number("cooldown", cooldown, zero_allowed=True)
        if not others:
            raise ValueError("Fallback needs at least one client to fall back to.")
        for other in others:
            check_client("Fallback", other)
            if not getattr(describe(other).backend.provider, "model", True):
                raise ValueError(f"{other!r} needs a model of its own: a fallback is not sent the request's.")
        self.fallbacks = others
        self._choices = [_Choice(each, position, cooldown) for position, each in enumerate((client, *others))]
        self._may_have_batches = self._stack.has_batches

    @property
    def _stack(self) -> Stack:
        stack = super()._stack
        for other in map(describe, self.fallbacks):
            stack = stack._replace(
                fallbacks=stack.fallbacks + other.backends,
                tracer=stack.tracer or other.tracer,
                retries=stack.retries or other.retries,
                cache_rejecters=stack.cache_rejecters + other.cache_rejecters,
                logs=stack.logs + other.logs,
            )
        return stack

    @records_attempts
    async def complete(self, request: Request) -> Reply:
        """Return the first reply. If all fail, the last client's error is raised, with a note of each."""
        tracker, scope = SinkTracker(request), current_scope()
        untried = list(self._choices)
        errors: dict[_Choice, AgencyError] = {}
        choice = await _take_one_with_batch(untried, request) if self._may_have_batches else None
        choice = choice or _take_next(untried)
        while True:
            next_request = choice.as_sent(tracker.next_request())
            is_last_resort = choice is self._choices[-1] and not untried
            pause = scope.longest_pause if is_last_resort else min(scope.longest_pause, _LONGEST_PAUSE)
            requests = (*scope.fallback_requests, next_request) if self._may_have_batches else ()
            try:
                with changed_scope(longest_pause=pause, fallback_requests=requests):
                    reply = await complete_and_record(choice.client, next_request)
            except (TransientError, BillingError, ContextOverflowError) as error:
                choice.failed(error)
                if isinstance(error, TransientError):
                    error.needs_retry = False
                    if tracker.has_text:
                        raise tracker.incomplete(error) from error
                errors[choice] = error
            except AgencyError as error:
                # The error rules out the later clients, but not an earlier one that was skipped.
                untried = [each for each in untried if each.position < choice.position]
                if not untried:
                    raise
                errors[choice] = error
            else:
                choice.succeeded()
                return replace(reply, fallback=True) if choice.position else reply
            if tracker.has_text:
                raise errors[choice]
            if not untried:
                raise _final_error(errors)
            failed, choice = choice, _take_next(untried)
            logger.warning("Falling back from %r to %r. %s", failed.client, choice.client, errors[failed])

    async def aclose(self) -> None:
        """Close every client."""
        for client in (self.client, *self.fallbacks):
            await close(client)


@dataclass(eq=False)
class _Choice:
    """A client, with how it has fared. Times are by `time.monotonic`."""

    client: Client
    position: int
    cooldown: float
    failures: int = 0
    cooling_until: float = 0.0

    def as_sent(self, request: Request) -> Request:
        return replace(request, model=None, params={}) if self.position else request

    def failed(self, error: Exception) -> None:
        # An overflow is the request's fault.
        if isinstance(error, ContextOverflowError) or not self.cooldown:
            return
        self.failures += 1
        self.cool_down(getattr(error, "retry_after", None) or 0.0)
        if self.failures == _FAILURES_BEFORE_COOLDOWN:
            logger.warning("%r keeps failing, so it is tried last until it answers again.", self.client)

    def succeeded(self) -> None:
        self.failures, self.cooling_until = 0, 0.0

    def cool_down(self, asked: float = 0.0) -> None:
        seconds = max(asked, self.cooldown if self.failures >= _FAILURES_BEFORE_COOLDOWN else 0.0)
        if seconds:
            self.cooling_until = max(self.cooling_until, time.monotonic() + seconds)


async def _take_one_with_batch(untried: list[_Choice], request: Request) -> _Choice | None:
    """Remove and return the client to which an earlier run has sent this request in a batch, if any."""
    for choice in untried:
        stack = describe(choice.client)
        for backend in stack.backends:
            is_first = backend is stack.backend
            sent = choice.as_sent(request) if is_first else replace(request, model=None, params={})
            if backend.claim_batch_line is not None and await backend.claim_batch_line(sent):
                untried.remove(choice)
                return choice
    return None


def _take_next(untried: list[_Choice]) -> _Choice:
    """Remove and return the first client that is not cooling down, else the first."""
    now = time.monotonic()
    choice = next((choice for choice in untried if choice.cooling_until <= now), untried[0])
    untried.remove(choice)
    choice.cool_down()  # If it keeps failing, other calls try it last while this one tests it.
    return choice


def _final_error(errors: dict[_Choice, AgencyError]) -> AgencyError:
    last = errors[max(errors, key=lambda choice: choice.position)]
    last.add_note("\n".join(f"{choice.client!r} failed: {error}" for choice, error in errors.items()))
    if isinstance(last, TransientError) and (last.retry_after or 0) > _LONGEST_PAUSE:
        # A retry need wait only until one of the clients may answer.
        last.retry_after = min(e.retry_after or 0 for e in errors.values() if isinstance(e, TransientError))
    return last
