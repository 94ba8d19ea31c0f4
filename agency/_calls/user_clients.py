"""Calling any client, so that its attempts are limited and recorded even if it is one of the user's own.

A user's client may ask a model itself, or pass the request on to one of our clients, and nothing tells which
beforehand. So the call passes the limits as one attempt, the stand-in. If the request then reaches one of our
clients, the stand-in is withdrawn, and the real attempts pass the limits.

The user's code may hold a lock by then, for which other stand-ins wait. So the real attempts never queue
behind stand-ins: they use the stand-in's slot, and go to the front of a budget's queue.
"""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar

from agency._calls.attempt import Attempt, Limit
from agency._calls.backend import Stack, describe, experience_of
from agency._calls.recorder import Recorder
from agency._calls.scope import EnteredScope, Scope, UserCall, current_scope, record_attempt, recorded
from agency._calls.sending import make_attempt, release
from agency._calls.sinks import joined, noting_deltas
from agency._calls.usage import without_nonsense
from agency._runtime.workflows import USE_A_DURABLE_CLIENT, in_workflow, refuse_in_workflow
from agency._util.identity_cache import IdentityCache
from agency.client import Client, Delta, Reply, Request
from agency.errors import AgencyError
from agency.tokens import total_tokens

C = TypeVar("C")
Complete = Callable[[C, Request], Coroutine[Any, Any, Reply]]

# The calls that are under way, by the `id` of their request's messages. A wrapper may pass a request
# on from a task of its own, which has no scope, and the request then leads back to its call.
_calls_by_messages: dict[int, tuple[UserCall, Scope]] = {}
# The replies of our clients that a wrapper has returned. A wrapper that returns one again is a cache.
_passed_on = IdentityCache[bool]()


def records_attempts(complete: Complete[C]) -> Complete[C]:
    """Decorates each `complete` of ours. A user's subclass that overrides the method is a user's client."""

    @wraps(complete)
    async def our_complete(self: C, request: Request) -> Reply:
        scope = current_scope()
        call, call_scope = _calls_by_messages.get(id(request.messages), (scope.user_call, scope))
        if call is None or (call.may_be_provider and request.messages != call.messages):
            return await complete(self, request)
        _withdraw_stand_in(call)
        scope = scope if scope.user_call is call else call_scope
        passed = call.passed_by_stand_in
        limits = tuple(limit for limit in call.limits if not (limit.is_slot and limit in passed))
        with EnteredScope(scope._replace(limits=limits, user_call=None, passed=passed or scope.passed)):
            return await complete(self, _as_asked(request, call))

    our_complete.records_attempts = True  # type: ignore[attr-defined]
    return our_complete


async def complete_and_record(client: Client, request: Request) -> Reply:
    if in_workflow() and describe(client).has_ours:  # They use sockets, threads or the real clock.
        refuse_in_workflow(repr(client), USE_A_DURABLE_CLIENT)
    if getattr(client.complete, "records_attempts", None) is True:
        return await client.complete(request)
    return await _complete_with_users_client(client, request)


class RecordingClient:
    """A client whose calls are recorded, whatever it holds. A memory gets the agent's client inside one."""

    def __init__(self, client: Client) -> None:
        self.client = client

    @records_attempts
    async def complete(self, request: Request) -> Reply:
        return await complete_and_record(self.client, request)


@records_attempts
async def _complete_with_users_client(client: Client, request: Request) -> Reply:
    stack, experience, limits = describe(client), experience_of(client), current_scope().limits
    # A cache hit or a stored batch is free, so no stand-in may be refused or kept waiting for it.
    may_be_free = stack.cache_rejecters or stack.has_batches
    if stack.has_ours and (not limits or (may_be_free and not experience.has_asked_a_model)):
        return await _run(client, request, UserCall(request.messages, limits, may_be_provider=False), stack)

    async def send(stand_in: Attempt, limited: Request) -> Reply:
        # A wrapper would take a budget's limit for its caller's, and drop its own default. So it is sent
        # the limit only once it has shown that it also asks a model of its own.
        if stack.has_ours and not experience.has_asked_a_model:
            limited = replace(limited, max_tokens=request.max_tokens)
        added_limit = None if request.max_tokens else limited.max_tokens
        call = UserCall(request.messages, limits, not stack.has_ours, stand_in, added_limit)
        pieces: list[Delta] = []
        stand_in.may_wait_for_a_lock = stack.has_ours or stack.backend.endpoint is None
        stand_in.request = limited
        stand_in.start()
        try:
            return await _run(client, noting_deltas(limited, pieces), call, stack)
        except BaseException as error:
            stand_in.received = joined(pieces)
            if stack.has_ours and not isinstance(error, AgencyError | TimeoutError | asyncio.CancelledError):
                _withdraw_stand_in(call)  # The wrapper's own code failed, as a guard does.
            raise

    backend = stack.backend._replace(
        is_ours=False,
        model_limits=experience.model_limits,
        is_limit_withheld=stack.has_ours and not experience.has_asked_a_model,
    )
    return await make_attempt(backend, request, send)


async def _run(client: Client, request: Request, call: UserCall, stack: Stack) -> Reply:
    may_pass_on = bool(request.messages) and (stack.has_ours or bool(call.limits))
    if may_pass_on:
        request = replace(request, messages=list(request.messages))  # A new tuple, with an id of its own.
    # A provider keeps its stand-in while it asks our clients other things, such as to moderate. Those
    # attempts cannot wait for what the stand-in holds, so they are charged afterwards.
    with recorded(user_call=call, limits=() if call.may_be_provider else call.limits) as recorder:
        if may_pass_on:
            _calls_by_messages[id(request.messages)] = call, current_scope()
        try:
            reply = await client.complete(request)
            is_own_answer = _note_own_answer(call, request, reply, recorder, stack)
            if not is_own_answer:
                _passed_on.set(reply.message, True)
            elif total_tokens(without_nonsense(reply.usage)) and not _passed_on.get(reply.message):
                experience_of(client).has_asked_a_model = True
            return reply
        except BaseException as error:
            if recorder.attempts and recorder.attempts[-1].error == type(error).__name__:
                _withdraw_stand_in(call)  # The failure is in the record already.
            raise
        finally:
            call.has_ended = True
            if may_pass_on:
                _calls_by_messages.pop(id(request.messages), None)
            _charge_unlimited(recorder.attempts, call.limits)


def _charge_unlimited(attempts: Sequence[Attempt], limits: Sequence[Limit]) -> None:
    """Charge the attempts that were made without passing these limits."""
    for attempt in attempts:
        if attempt.outcome != "cached" and not attempt.is_paid_for:
            for limit in limits:
                if limit not in attempt.held:
                    limit.settle(attempt)


def _note_own_answer(
    call: UserCall, request: Request, reply: Reply, recorder: Recorder, stack: Stack
) -> bool:
    """Record what a reply cost beyond the attempts of our clients. Return whether it was the client's own."""
    last, usage = recorder.last_success, without_nonsense(reply.usage)
    is_dearer = total_tokens(usage) > sum(total_tokens(attempt.usage) for attempt in recorder.attempts)
    is_other = bool(call.stand_in and last and total_tokens(usage) and usage != last.usage)
    if last is not None and (reply.cached or last.produced(reply) or not (is_dearer or is_other)):
        _withdraw_stand_in(call)
        if is_dearer and not reply.cached:  # The user's code has corrected the provider's counts.
            last.correct_usage(usage)
            release(last)
        return False
    if call.stand_in is None:
        started = recorder.started if last is None else last.started + last.seconds
        record_attempt(Attempt.made(stack.backend._replace(is_ours=False), request, started, reply))
    return not reply.cached


def _withdraw_stand_in(call: UserCall) -> None:
    stand_in, call.stand_in = call.stand_in, None
    if stand_in is not None:
        stand_in.is_sent = False
        call.passed_by_stand_in.update(dict.fromkeys(stand_in.held, True))
        for limit in list(stand_in.held):
            if not limit.is_slot:
                limit.settle(stand_in)


def _as_asked(request: Request, call: UserCall) -> Request:
    """Return the request without what was changed in it for the user's client."""
    if id(request.messages) in _calls_by_messages:
        request = replace(request, messages=call.messages)
    if call.added_limit is not None and request.max_tokens == call.added_limit:
        request = replace(request, max_tokens=None)
    return request
