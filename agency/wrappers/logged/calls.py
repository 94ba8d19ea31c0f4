"""Finding the turn that a call belongs to, and queueing its attempts and its end."""

import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

from agency._calls.attempt import Attempt, Exchange
from agency._calls.backend import Backend
from agency._calls.recorder import Recorder, TurnLabel, new_label
from agency._calls.scope import recorded, recorders_around
from agency._util.headers import masked, secrets_in
from agency._util.text import fix_surrogates
from agency.errors import AgencyError, Paused
from agency.record import Purpose
from agency.wrappers.logged.entries import Call, Correction, End, to_json
from agency.wrappers.logged.pieces import NewPieces
from agency.wrappers.logged.writer import Writer


def logged_call(writer: Writer) -> AbstractContextManager[object]:
    """Log the attempts that are made in a block. A block that is in no turn is a turn of its own."""
    own, around = Recorder(), recorders_around()
    agent, purpose, turns = "", None, []
    for recorder in around:
        if isinstance(recorder.log, _CallLog) and recorder.log.writer.path == writer.path:
            return nullcontext()  # A `Logged` further out writes to the same file.
        agent, purpose = agent or recorder.agent or "", purpose or recorder.purpose
        if recorder.label is not None:
            turns.append(recorder)
    if not turns:
        own.label, turns = new_label(), [own]
    labels = [turn.label for turn in turns if turn.label is not None]
    log = own.log = _CallLog(writer, labels, agent, purpose)
    for depth, turn in enumerate(turns):
        for ending in turn.on_end:
            if isinstance(ending, _Ending) and ending.writer.path == writer.path:
                break
        else:
            ending = _Ending(writer, labels[depth:])
            turn.on_end += (ending,)
        log.endings.append(ending)
    return recorded(own)


class _Ending:
    """Queues the end of a turn.

    Attributes:
        secrets: The keys in the `params` of the turn's calls, which its error may quote.
    """

    secrets: frozenset[str] = frozenset()

    def __init__(self, writer: Writer, turns: Sequence[TurnLabel]) -> None:
        self.writer = writer
        self._turns = turns

    def __call__(self, error: BaseException | None) -> None:
        outcome, text = "ok", None
        if isinstance(error, Paused):
            outcome = "paused"
        elif isinstance(error, Exception):
            outcome, text = "failed", _describe(error, self.secrets)
        elif error is not None:
            outcome = "cancelled"
        self.writer.add(End(self._turns, max(0.0, time.time() - self._turns[0].started), outcome, text))


class _CallLog:
    """Queues the attempts of one call to a `Logged`. See `Call` for the arguments."""

    def __init__(
        self, writer: Writer, turns: Sequence[TurnLabel], agent: str, purpose: Purpose | None
    ) -> None:
        self.writer = writer
        self.endings: list[_Ending] = []
        self._turns = turns
        self._agent = agent
        self._purpose = purpose

    def add(self, attempt: Attempt) -> None:
        if attempt.exchange is None:
            return
        # Folding here, and not on the writer's thread, means that the queue never holds a history twice, and
        # that the thread's work for a call does not grow with the history. So it keeps up with any load.
        pieces = NewPieces()
        try:
            body, result = map(pieces.fold, self._texts(attempt.backend, attempt.exchange))
        except Exception as error:  # A user's client may take and return anything.
            self.writer.warn(f"has left out a call that is not JSON ({type(error).__name__})")
            return
        attempt.on_change += (self._correct,)
        self.writer.add(Call(self._turns, self._agent, self._purpose, attempt, body, result), pieces)

    def _texts(self, backend: Backend, exchange: Exchange) -> tuple[bytes, bytes]:
        """Return the JSON of the body and of the result, with no key in either."""
        body, result = _body(backend, exchange), exchange.result
        params = backend.params_for(exchange.request)
        secrets = [*secrets_in(params)] if params else []
        if secrets:
            body = masked(body.decode(), [to_json(secret)[1:-1] for secret in secrets]).encode()
            for ending in self.endings:
                ending.secrets = ending.secrets.union(secrets)
        if isinstance(result, BaseException):
            return body, to_json({"error": _describe(result, secrets), "partial": exchange.partial}).encode()
        return body, to_json({"reply": result.to_dict(), "id": result.id}).encode()

    def _correct(self, attempt: Attempt) -> None:
        self.writer.add(Correction(self._turns[0], self._agent, self._purpose, attempt))


def _body(backend: Backend, exchange: Exchange) -> bytes:
    """Return what was sent. For a cache hit it is what the provider would have sent."""
    body = exchange.body
    if body is None and backend.is_ours and backend.preview is not None:
        with suppress(AgencyError):  # The attempt may have failed because its request has no body.
            _, body = backend.preview(exchange.request)
    return body if isinstance(body, bytes) else to_json(body or exchange.request.to_dict()).encode()


def _describe(error: BaseException, secrets: Iterable[str]) -> str:
    """Only our own errors give their text, since that of any other may hold a key."""
    text = masked(fix_surrogates(str(error)), secrets) if isinstance(error, AgencyError) else ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
