"""Finding the turn that a call belongs to, and queueing its attempts and its end."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from agency._calls.attempt import Attempt
from agency._calls.recorder import Recorder, TurnLabel, new_label
from agency._calls.scope import recorded, recorders_around
from agency.record import Purpose
from agency.wrappers.logged.entries import Call, Correction, End, describe_error, outcome_of, secrets_of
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
        outcome = outcome_of(error)
        text = describe_error(error, self.secrets) if error is not None and outcome == "failed" else None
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
        request, body, result, partial = attempt.exchange
        params = attempt.backend.params_for(request)
        secrets = secrets_of(params) if params else []
        for ending in self.endings if secrets else ():
            ending.secrets = ending.secrets.union(secrets)
        kept: Any = result
        if isinstance(result, BaseException):  # Its traceback holds the whole turn.
            kept = {"error": describe_error(result, secrets), "partial": partial}
        attempt.on_change += (self._correct,)
        sent = request if body is None else body
        self.writer.add(Call(self._turns, self._agent, self._purpose, attempt, sent, kept, secrets))

    def _correct(self, attempt: Attempt) -> None:
        self.writer.add(Correction(self._turns[0], self._agent, self._purpose, attempt))
