"""What waits to be written to a log, and the rows that it becomes."""

import json
import sqlite3
from collections.abc import Sequence
from typing import Any, NamedTuple

from agency._calls.attempt import Attempt
from agency._calls.recorder import TurnLabel
from agency._storage.sqlite import insert_rows, transaction
from agency._util.text import fix_surrogates
from agency.record import Purpose
from agency.wrappers.logged.deletions import deleted_among
from agency.wrappers.logged.pieces import NewPieces

# As the providers write JSON, since only equal bytes are stored once.
_encode = json.JSONEncoder(
    separators=(",", ":"), ensure_ascii=False, default=lambda value: f"<{type(value).__name__}>"
).encode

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
        attempt: It is priced when it is written.
        body: What was sent, folded.
        result: The reply or the failure, folded.
    """

    turns: Sequence[TurnLabel]
    agent: str
    purpose: Purpose | None
    attempt: Attempt
    body: bytes
    result: bytes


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


def write_entries(database: sqlite3.Connection, entries: Sequence[Entry], pieces: NewPieces) -> None:
    """Write the entries in one transaction, with a row for each of their turns."""
    turns: dict[str, tuple[Any, ...]] = {}
    chains: dict[str, Sequence[TurnLabel]] = {}
    calls, corrections = [], []
    for entry in entries:
        if isinstance(entry, Correction):
            corrections.append((_record(entry), entry.turn.id, entry.attempt.sent_at))
            continue
        for depth, turn in enumerate(entry.turns):
            if turn.id not in turns:
                chains[turn.id] = entry.turns[depth:]
                turns[turn.id] = (*_turn_columns(chains[turn.id]), None, "unfinished", None)
        turn_id = entry.turns[0].id
        if isinstance(entry, End):
            turns[turn_id] = (*turns[turn_id][:-3], entry.seconds, entry.outcome, entry.error)
        else:
            attempt, texts = entry.attempt, (entry.body, entry.result)
            # A client of the user's own may have a password in its endpoint.
            endpoint = attempt.backend.endpoint if attempt.backend.is_ours else None
            calls.append((turn_id, attempt.sent_at, endpoint, _record(entry), attempt.batch_line, *texts))
    with transaction(database):
        deleted = deleted_among(database, chains)
        calls = [row for row in calls if row[0] not in deleted]
        insert_rows(database, _ADD_TURNS, [row for id, row in turns.items() if id not in deleted])
        insert_rows(database, _ADD_CALLS, calls)
        pieces.store(database, [text for *_, body, result in calls for text in (body, result)])
        for row in corrections:
            database.execute(_SET_RECORD, row).close()


def _turn_columns(turns: Sequence[TurnLabel]) -> tuple[Any, ...]:
    """Return the first turn's columns. A helper works for the user of the turn that called it."""
    turn, parent = turns[0], turns[1].id if len(turns) > 1 else None
    user = turn.user or (parent and next((outer.user for outer in turns if outer.user), None))
    names = [fix_surrogates(name) if name else None for name in (turn.conversation, user)]
    sources = to_json(turn.copied_from) if turn.copied_from else None
    return turn.id, turn.started, fix_surrogates(turn.agent), *names, sources, parent


def _record(entry: Call | Correction) -> str:
    record = entry.attempt.record().to_dict()
    record["agent"], record["purpose"] = record["agent"] or entry.agent, entry.purpose or record["purpose"]
    return to_json(record)


def to_json(value: object) -> str:
    """SQLite would read an escaped surrogate as a text that Python cannot decode."""
    return fix_surrogates(_encode(value))
