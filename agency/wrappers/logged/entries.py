"""What waits to be written to a log, and the rows that it becomes."""

import json
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from agency._calls.attempt import Attempt
from agency._calls.recorder import TurnLabel
from agency._storage.sqlite import insert_rows, transaction
from agency._util.headers import masked, secrets_in
from agency._util.text import fix_surrogates
from agency.client import Reply, Request
from agency.errors import AgencyError, Paused
from agency.record import Purpose
from agency.wrappers.logged.pieces import NewPieces

_to_json = json.JSONEncoder(separators=(",", ":"), default=repr, check_circular=False).encode

_ADD_TURNS = """
INSERT INTO log_turns VALUES {} ON CONFLICT (id) DO UPDATE
SET seconds = excluded.seconds, outcome = excluded.outcome, error = excluded.error
WHERE excluded.seconds IS NOT NULL
"""
_ADD_CALLS = "INSERT INTO log_calls VALUES {}"
_SET_RECORD = "UPDATE log_calls SET record = ? WHERE turn = ? AND started = ?"


class Call(NamedTuple):
    """One attempt.

    Attributes:
        turns: Its turn, and those around that one, innermost first.
        agent: For an attempt that no recorder has named yet, as behind a `Cached`.
        purpose: Likewise.
        body: What was sent, or the request if the provider made no body.
        result: The reply, or the JSON fields of a failure.
        secrets: The keys in the request's `params`.
    """

    turns: Sequence[TurnLabel]
    agent: str
    purpose: Purpose | None
    attempt: Attempt
    body: bytes | Mapping[str, Any] | Request
    result: Reply | dict[str, str]
    secrets: Sequence[str]


class Correction(NamedTuple):
    """An attempt whose record has changed since it was queued."""

    turn: TurnLabel
    agent: str
    purpose: Purpose | None
    attempt: Attempt


class End(NamedTuple):
    """The end of the first of these turns."""

    turns: Sequence[TurnLabel]
    seconds: float
    outcome: str
    error: str | None


Entry = Call | Correction | End


def secrets_of(params: Mapping[str, Any]) -> list[str]:
    """Return the keys in `params`, as they are and as JSON writes them."""
    return [form for secret in secrets_in(params) for form in (secret, _to_json(secret)[1:-1])]


def describe_error(error: BaseException, secrets: Iterable[str]) -> str:
    """Only our own errors give their text, since that of any other may hold a key."""
    text = masked(fix_surrogates(str(error)), secrets) if isinstance(error, AgencyError) else ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def outcome_of(error: BaseException | None) -> str:
    if error is None:
        return "ok"
    if isinstance(error, Paused):
        return "paused"
    return "failed" if isinstance(error, Exception) else "cancelled"


class Rows:
    """The rows of some entries, which are written in one transaction."""

    def __init__(self) -> None:
        self._pieces = NewPieces()
        self._turns: dict[str, tuple[Any, ...]] = {}
        self._calls: list[tuple[Any, ...]] = []
        self._corrections: list[tuple[Any, ...]] = []

    def add(self, entry: Entry) -> None:
        if isinstance(entry, Correction):
            self._corrections.append((_record(entry), entry.turn.id, entry.attempt.sent_at))
            return
        turns = entry.turns
        for depth, turn in enumerate(turns):
            if turn.id not in self._turns:
                self._turns[turn.id] = (*_turn_columns(turns[depth:]), None, "unfinished", None)
        if isinstance(entry, End):
            self._turns[turns[0].id] = (*self._turns[turns[0].id][:-3], *entry[1:])
            return
        attempt, body = entry.attempt, _body(entry)
        if entry.secrets:
            body = masked(body.decode(), entry.secrets).encode()
        result: Any = entry.result
        if not isinstance(result, dict):
            result = {"reply": result.to_dict(), "id": result.id}
        # A client of the user's own may have a password in its endpoint.
        endpoint = attempt.backend.endpoint if attempt.backend.is_ours else None
        texts = self._pieces.fold(body), self._pieces.fold(_to_json(result).encode())
        self._calls.append((turns[0].id, attempt.sent_at, endpoint, _record(entry), *texts))

    def write(self, database: sqlite3.Connection) -> None:
        with transaction(database):
            insert_rows(database, _ADD_TURNS, list(self._turns.values()))
            insert_rows(database, _ADD_CALLS, self._calls)
            self._pieces.store(database, [text for row in self._calls for text in row[-2:]])
            for row in self._corrections:
                database.execute(_SET_RECORD, row).close()


def _turn_columns(turns: Sequence[TurnLabel]) -> tuple[Any, ...]:
    """Return the first turn's columns. A helper works for the user of the turn that called it."""
    turn, parent = turns[0], turns[1].id if len(turns) > 1 else None
    user = turn.user or (parent and next((outer.user for outer in turns if outer.user), None))
    names = [fix_surrogates(name) if name else None for name in (turn.conversation, user, turn.copied_from)]
    return turn.id, turn.started, fix_surrogates(turn.agent), *names, parent


def _record(entry: Call | Correction) -> str:
    record = entry.attempt.record().to_dict()
    record["agent"], record["purpose"] = record["agent"] or entry.agent, entry.purpose or record["purpose"]
    return _to_json(record)


def _body(call: Call) -> bytes:
    """Return what was sent. For a cache hit it is what the provider would have sent."""
    body, backend = call.body, call.attempt.backend
    if isinstance(body, Request) and backend.is_ours and backend.preview is not None:
        with suppress(AgencyError):  # The attempt may have failed because it has no body.
            _, body = backend.preview(body)
    if isinstance(body, bytes):
        return body
    # The providers write text unescaped, and only equal bytes are stored once.
    fields = body.to_dict() if isinstance(body, Request) else body
    return fix_surrogates(
        json.dumps(fields, separators=(",", ":"), ensure_ascii=False, default=repr)
    ).encode()
