"""What the code around a call wants of it, in one context variable.

A context variable reaches a provider through any wrapper, even one of a user's that builds its own request.
"""

import math
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from agency._calls.attempt import Attempt, Limit
from agency._calls.recorder import Recorder
from agency._calls.tracing import Tracer
from agency._runtime.event_loops import restore
from agency.client import Delta, Request, Sink
from agency.messages import Message
from agency.record import ToolRecord


class Caller(Protocol):
    """What a running tool knows of the turn that called it."""

    @property
    def conversation(self) -> str:
        """The id under which a tool keeps a conversation's state. A fork or a loaded agent has its own."""
        ...

    async def call_function(self, tool: Any, arguments: str) -> Any:
        """Like `tool.invoke`, for a call that a model's code makes. The turn's `approve` sees it first."""
        ...


@dataclass(eq=False)
class UserCall:
    """One call to a client of the user's own. See `user_clients.py`.

    Attributes:
        messages: Those of the request.
        limits: Those around the call.
        may_be_provider: False if its `client` attribute leads to one of ours.
        stand_in: The attempt that has passed the limits for the call, until it is withdrawn.
        added_limit: The `max_tokens` that a budget gave the stand-in.
        passed_by_stand_in: The limits that a withdrawn stand-in had passed, and whether its turn at each
            is still there for an attempt to use.
    """

    messages: Sequence[Message]
    limits: tuple[Limit, ...]
    may_be_provider: bool
    stand_in: Attempt | None = None
    added_limit: int | None = None
    passed_by_stand_in: dict[Limit, bool] = field(default_factory=dict)
    has_ended: bool = False


class TrialStart(NamedTuple):
    """One answer in an evaluation.

    Attributes:
        repeat: From 0. Each repeat's requests have a `sample` of their own, so that no cache merges repeats.
        time: When it began, in Unix seconds. A cache replays the rejected replies from before that time.
            If it asked again for only those, a score would rise with each run.
    """

    repeat: int
    time: float


class Scope(NamedTuple):
    """A scope never changes. A block that wants another enters a changed copy, with `changed_scope`.

    Attributes:
        recorder: The innermost recorder, which knows those around it.
        limits: The budgets and rate limits that each attempt must pass, outermost first.
        deadline: No wait for a limit may pass this time, by `time.monotonic`.
        longest_pause: The most seconds to wait when a server asks for a pause.
        fallback_requests: The request as each `Fallback` of batches around the call passed it on.
        tracer: The tracer of the turn or the system that this code runs in.
        caller: In a tool, the turn that called the tool.
        user_call: In a client of the user's own, the call to that client.
        passed: Behind such a client, its `passed_by_stand_in`.
        trial: In an evaluation, the answer that this code works on.
    """

    recorder: Recorder | None = None
    limits: tuple[Limit, ...] = ()
    deadline: float = math.inf
    longest_pause: float = math.inf
    fallback_requests: tuple[Request, ...] = ()
    tracer: Tracer | None = None
    caller: Caller | None = None
    user_call: UserCall | None = None
    passed: dict[Limit, bool] | None = None
    trial: TrialStart | None = None


_EMPTY = Scope()
_current: ContextVar[Scope] = ContextVar("agency_scope", default=_EMPTY)


def current_scope() -> Scope:
    scope = _current.get()
    if scope.user_call is not None and scope.user_call.has_ended:
        # A task that a user's client started has outlived the call, and is still under its limits.
        return Scope(scope.recorder, scope.user_call.limits, tracer=scope.tracer, caller=scope.caller)
    return scope


def current_conversation() -> str | None:
    """Return the conversation that has called the running tool, or None outside any turn."""
    caller = current_scope().caller
    return None if caller is None else caller.conversation


class EnteredScope:
    """Makes a scope the current one for a `with` block, and for the tasks and threads that start there."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __enter__(self) -> None:
        self._token = _current.set(self._scope)

    def __exit__(self, *exc_info: object) -> None:
        restore(_current, self._token)


class EnteredRecorder:
    def __init__(self, scope: Scope, recorder: Recorder) -> None:
        self._scope = scope
        self._recorder = recorder

    def __enter__(self) -> Recorder:
        self._token = _current.set(self._scope)
        return self._recorder

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        restore(_current, self._token)
        self._recorder.end(error)


def recorded(recorder: Recorder | None = None, **fields: Any) -> EnteredRecorder:
    """Record a `with` block, with this recorder or a new one, and change these other fields of the scope."""
    scope, recorder = current_scope(), recorder or Recorder()
    recorder.outer = scope.recorder
    return EnteredRecorder(scope._replace(recorder=recorder, **fields), recorder)


def changed_scope(**fields: Any) -> EnteredScope:
    return EnteredScope(current_scope()._replace(**fields))


def limited_by(*limits: Limit) -> EnteredScope:
    """Add limits to the scope. One that is there already counts each attempt only once."""
    scope = current_scope()
    new = tuple(limit for limit in limits if limit not in scope.limits)
    return EnteredScope(scope._replace(limits=scope.limits + new))


def sample_in_scope(sample: int | None) -> int | None:
    """Return a request's `sample`. An evaluation's first repeat keeps it, and so shares a cache."""
    trial = _current.get().trial
    return sample if trial is None or not trial.repeat else (sample or 0) + (trial.repeat << 32)


def in_this_scope(sink: Sink) -> Sink:
    """Return a sink that runs in the current scope.

    A sink is run by the client that streams to it, but the calls that the sink makes are not that client's.
    """
    scope = current_scope()

    async def scoped_sink(delta: Delta) -> None:
        token = _current.set(scope)
        try:
            await sink(delta)
        finally:
            restore(_current, token)

    return scoped_sink


def record_attempt(attempt: Attempt) -> None:
    recorders = _open_recorders()
    for recorder in recorders:
        recorder.add_attempt(attempt)
    for recorder in recorders:
        if recorder.log is not None:
            recorder.log.add(attempt)
    if not (recorders and recorders[-1].isolated):  # An isolated recorder's owner records the attempt again.
        attempt.exchange = None


def log_attempt(attempt: Attempt) -> None:
    """Log an attempt that was sent, but counts in no record."""
    for recorder in recorders_around():
        if recorder.log is not None:
            recorder.log.add(attempt)
    attempt.exchange = None


def record_tool(started: float, tool: ToolRecord) -> None:
    for recorder in _open_recorders():
        recorder.tools.append((started, tool))


def record_wait(seconds: float) -> None:
    """Count a wait towards the attempt that follows it."""
    if (recorder := _current.get().recorder) is not None:
        recorder.unclaimed_wait += seconds


def recorders_around() -> list[Recorder]:
    """Return the open recorders around this code, innermost first. A task may have outlived others."""
    found, recorder = [], _current.get().recorder
    while recorder is not None:
        if recorder.ended is None:
            found.append(recorder)
        recorder = recorder.outer
    return found


def _open_recorders() -> list[Recorder]:
    """Like `recorders_around`, up to the first isolated one."""
    found, recorder = [], _current.get().recorder
    while recorder is not None:
        if recorder.ended is None:
            found.append(recorder)
        recorder = None if recorder.isolated else recorder.outer
    return found
