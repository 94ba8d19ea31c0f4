"""Deleting turns from a log, and keeping those that were under way from coming back."""

import json
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence

from agency._calls.recorder import TurnLabel
from agency._storage.sqlite import slices, transaction
from agency._util.text import digest
from agency.wrappers.logged.pieces import release_pieces
from agency.wrappers.logged.tables import FAMILY

_LONGEST_TURN = 60 * 86_400  # Each step of a turn may wait a day for its batch.


def delete_turns(database: sqlite3.Connection, condition: str, values: Sequence[object]) -> Iterator[int]:
    """Delete the turns that meet a condition, and the turns inside them. Yield each transaction's count.

    Other processes cannot write during a transaction, so each is short, and the search comes before them.
    """
    chosen = [id for (id,) in database.execute(f"SELECT id FROM log_turns WHERE {condition}", values)]
    calls = "SELECT body, result FROM log_calls WHERE turn = ?"
    for some in slices(chosen):
        family = FAMILY.format(f"SELECT id FROM log_turns WHERE id IN ({','.join('?' * len(some))})")
        with transaction(database):
            ids = database.execute(f"{family} SELECT id FROM family", some).fetchall()
            texts = [text for id in ids for row in database.execute(calls, id) for text in row]
            release_pieces(database, texts)
            database.executemany("DELETE FROM log_calls WHERE turn = ?", ids).close()
            database.executemany("DELETE FROM log_turns WHERE id = ?", ids).close()
        yield len(ids)


def note(database: sqlite3.Connection, user: str | None, conversation: str | None) -> None:
    """Tell every writer that this owner's turns, as far as they have begun, are deleted."""
    now = time.time()
    database.execute("DELETE FROM log_deletions WHERE deleted < ?", (now - _LONGEST_TURN,)).close()
    database.execute("INSERT INTO log_deletions VALUES (?, ?)", (now, _owner(user, conversation))).close()


def deleted_among(database: sqlite3.Connection, turns: Mapping[str, Sequence[TurnLabel]]) -> set[str]:
    """Return the ids of the deleted turns. Each turn comes with those around it, innermost first."""
    earliest = min((chain[-1].started for chain in turns.values()), default=time.time())
    query = "SELECT owner, max(deleted) FROM log_deletions WHERE deleted >= ? GROUP BY owner"
    deletions = dict(database.execute(query, (earliest,)))
    if not deletions:
        return set()
    return {id for id, chain in turns.items() if _is_deleted(chain, deletions)}


def _is_deleted(chain: Sequence[TurnLabel], deletions: Mapping[str, float]) -> bool:
    user = ""
    for turn in reversed(chain):
        user = turn.user or user
        for conversation in (None, turn.conversation, *turn.copied_from):
            if any(turn.started <= deletions.get(_owner(each, conversation), 0) for each in (user, None)):
                return True
    return False


def _owner(user: str | None, conversation: str | None) -> str:
    """A hash, so that a deleted user's name does not stay in the file. None stands for any."""
    return digest(json.dumps([user, conversation]))
