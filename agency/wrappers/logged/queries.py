"""The SQL that reads a log."""

import json
import sqlite3
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple

from agency._calls.recorder import first_id_at
from agency._util.checks import check_number
from agency._util.text import fix_surrogates
from agency.client import Reply, Usage
from agency.record import CallRecord
from agency.wrappers.logged.pieces import read_pieces, unfold
from agency.wrappers.logged.records import LoggedCall, LoggedTurn, LogTotal
from agency.wrappers.logged.tables import FAMILY

_COUNTS = [field.name for field in fields(Usage)]
_USD = "json_extract(record, '$.usd')"
_SUMS = ", ".join(
    [
        "count(*) AS calls",
        f"CASE WHEN count({_USD}) = count(*) THEN total({_USD}) END AS usd",
        *(f"total(json_extract(record, '$.usage.{name}')) AS {name}" for name in _COUNTS),
    ]
)
_CALLS_OF_FAMILY = "family CROSS JOIN log_calls ON turn = family.id"  # CROSS fixes the order of the loops.
_ONE_FAMILY = FAMILY.format("SELECT ? AS id")
_CONVERSATION_OR_FORK = "(conversation = ? OR EXISTS (SELECT 1 FROM json_each(copied_from) WHERE value = ?))"

_TURN_SUMS = f"{_ONE_FAMILY} SELECT {_SUMS} FROM {_CALLS_OF_FAMILY}"
_CALLS = f"""
{_ONE_FAMILY} SELECT log_calls.*, conversation FROM {_CALLS_OF_FAMILY} JOIN log_turns ON log_turns.id = turn
ORDER BY log_calls.started, log_calls.rowid
"""
# A line of a batch is paid for once, however many runs have waited for it or collected it.
_TOTALS = f"""
SELECT date(started, 'unixepoch', 'localtime') AS day, json_extract(record, '$.agent') AS agent,
    json_extract(record, '$.model') AS model, sum(json_extract(record, '$.outcome') = 'failed') AS failed,
    {_SUMS}
FROM {_CALLS_OF_FAMILY} WHERE batch_line IS NULL OR log_calls.rowid = (
    SELECT max(rowid) FROM log_calls AS same WHERE same.batch_line = log_calls.batch_line
)
GROUP BY 1, 2, 3 ORDER BY 1, 2, 3
"""


class Condition(NamedTuple):
    """A condition on the rows of `log_turns`, and the values for its question marks."""

    sql: str
    values: list[object]


def belonging_to(user: str | None, conversation: str | None, *, with_forks: bool = False) -> Condition:
    for name, value in (("user", user), ("conversation", conversation)):
        if not isinstance(value, str | None):
            raise TypeError(f"{name} must be a text, not {type(value).__name__}.")
    conditions, values = [], []
    if user is not None:
        conditions.append("user = ?" if user else "user IS NULL")
        values += [user] if user else []
    if conversation is not None:
        conditions.append(_CONVERSATION_OR_FORK if with_forks else "conversation = ?")
        values += [conversation] * (1 + with_forks)
    return Condition(" AND ".join(conditions) or "1", [*map(fix_surrogates, values)])


def listed(owner: Condition, failed: bool | None, since: float | None, until: float | None) -> Condition:
    """Choose the outermost of an owner's turns: one inside another is listed as a part of that one."""
    parent = f"SELECT 1 FROM log_turns AS outside WHERE outside.id = log_turns.parent AND {owner.sql}"
    conditions, values = [owner.sql, f"(parent IS NULL OR NOT EXISTS ({parent}))"], owner.values * 2
    if not isinstance(failed, bool | None):
        raise TypeError(f"failed must be True, False or None, not {failed!r}.")
    if failed is not None:
        conditions.append(f"outcome {'NOT IN' if failed else 'IN'} ('ok', 'paused')")
    for name, seconds, comparison in (("since", since, ">="), ("until", until, "<")):
        if seconds is not None:
            check_number(name, seconds, zero_allowed=True)
            conditions.append(f"id {comparison} ?")
            values.append(first_id_at(seconds))
    return Condition(" AND ".join(conditions), values)


def read_turns(database: sqlite3.Connection, condition: Condition, limit: int) -> list[LoggedTurn]:
    query = f"SELECT * FROM log_turns WHERE {condition.sql} ORDER BY id DESC LIMIT ?"
    turns = []
    for row in database.execute(query, [*condition.values, min(limit, 2**62)]).fetchall():
        [sums] = database.execute(_TURN_SUMS, (row["id"],))
        own = {name: row[name] for name in ("id", "started", "seconds", "agent", "conversation", "outcome")}
        turns.append(LoggedTurn(**own, user=row["user"] or "", error=row["error"], **_sums(sums)))
    return turns


def read_totals(database: sqlite3.Connection, condition: Condition) -> list[LogTotal]:
    family = FAMILY.format(f"SELECT id FROM log_turns WHERE {condition.sql}")
    return [
        LogTotal(day=row["day"], agent=row["agent"], model=row["model"], failed=row["failed"], **_sums(row))
        for row in database.execute(family + _TOTALS, condition.values).fetchall()
    ]


def read_calls(database: sqlite3.Connection, turn_id: str) -> list[LoggedCall]:
    rows = database.execute(_CALLS, (turn_id,)).fetchall()
    pieces = read_pieces(database, [row[name] for row in rows for name in ("body", "result")])
    calls = []
    for row in rows:
        result = _read_json(row["result"], pieces)
        call = LoggedCall(
            **{name: row[name] for name in ("turn", "conversation", "started", "endpoint")},
            reply=replace(Reply.from_dict(result["reply"]), id=result["id"]) if "reply" in result else None,
            error=result.get("error"),
            partial=result.get("partial", ""),
            record=CallRecord.from_dict(json.loads(row["record"])),
            _read_body=partial(_read_json, row["body"], pieces),
        )
        calls.append(call)
    return calls


def _read_json(folded: bytes, pieces: Mapping[str, bytes]) -> Any:
    return json.loads(unfold(folded, pieces))


def _sums(row: sqlite3.Row) -> dict[str, Any]:
    usage = Usage(**{name: int(row[name]) for name in _COUNTS})
    return {"calls": row["calls"], "usage": usage, "usd": row["usd"]}
