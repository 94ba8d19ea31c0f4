"""List the turns in a log, or show what one of them sent and got."""

import argparse
import json
import re
import time
from datetime import datetime, timedelta
from typing import Any

from agency import Log, LoggedTurn, LogTotal
from agency.cli._log.prompt import abbreviated
from agency.cli._log.steps import read_steps
from agency.cli._log.text import step_text, totals_table, turn_heading, turns_table
from agency.cli._options import check_counts, flag
from agency.cli._script import note, show

_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_TURNS_LISTED = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="what --log or Logged wrote")
    parser.add_argument("turn", nargs="?", help="a turn's id, or last for the latest that the filters leave")
    parser.add_argument("--failed", action="store_true", help="only turns with neither an answer nor a pause")
    parser.add_argument("--conversation", metavar="ID", help="only this conversation's turns")
    parser.add_argument("--user", metavar="NAME", help="only this user's turns")
    parser.add_argument("--since", metavar="TIME", help="such as 30m, 2h, 7d, 2026-12-30 or 2026-12-30T14:00")
    parser.add_argument("--until", metavar="TIME", help="likewise; a date includes its whole day")
    parser.add_argument("--limit", type=int, metavar="N", help=f"the latest N (default: {_TURNS_LISTED})")
    parser.add_argument("--json", action="store_true", help="print JSON")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--totals", action="store_true", help="add up the calls by day, agent and model")
    instead.add_argument("--body", type=int, metavar="N", help="print the whole body of the turn's call N")
    instead.add_argument("--delete", action="store_true", help="delete all of a --user or a --conversation")


async def run(arguments: argparse.Namespace) -> int:
    _check_flags(arguments)
    filters: dict[str, Any] = {
        "user": arguments.user,
        "conversation": arguments.conversation,
        "failed": arguments.failed or None,
        "since": _read_time("since", arguments.since),
        "until": _read_time("until", arguments.until),
    }
    async with Log(arguments.file) as log:
        if arguments.delete:
            count = await log.delete(user=arguments.user, conversation=arguments.conversation)
            show(f"{json.dumps({'deleted': count})}\n" if arguments.json else f"Turns deleted: {count}\n")
        elif arguments.totals:
            totals = await log.totals(**filters)
            show(_as_json(list(map(_fields, totals))) if arguments.json else f"{totals_table(totals)}\n")
        elif arguments.turn is None:
            await _list_turns(log, filters, arguments)
        elif arguments.body is None:
            await _show_turn(log, await _find_turn(log, filters, arguments), as_json=arguments.json)
        else:
            calls = await log.calls((await _find_turn(log, filters, arguments)).id)
            if arguments.body > len(calls):
                raise ValueError(f"There is no call {arguments.body}. The turn has {len(calls)}.")
            show(_as_json(calls[arguments.body - 1].body))
    return 0


async def _list_turns(log: Log, filters: dict[str, Any], arguments: argparse.Namespace) -> None:
    """The newest turn comes last, next to the prompt."""
    limit = arguments.limit or _TURNS_LISTED
    found = await log.turns(**filters, limit=limit + 1)
    turns = found[:limit][::-1]
    if len(found) > limit:
        note(f"These are the latest {limit} turns. --limit shows more.")
    if arguments.json:
        show(_as_json(list(map(_fields, turns))))
    elif turns:
        show(f"{turns_table(turns)}\n")
    else:
        note("No turn was found.")


async def _find_turn(log: Log, filters: dict[str, Any], arguments: argparse.Namespace) -> LoggedTurn:
    if arguments.turn == "last":
        turn = next(iter(await log.turns(**filters, limit=1)), None)
    else:
        turn = await log.turn(arguments.turn)
    if turn is None:
        raise ValueError(f"There is no such turn. agency log {arguments.file} lists the turns.")
    return turn


async def _show_turn(log: Log, turn: LoggedTurn, *, as_json: bool) -> None:
    if as_json:
        steps = [step.to_dict() async for step in read_steps(log, turn)]
        show(abbreviated(_as_json(_fields(turn) | {"calls": steps})))
        return
    show(f"{turn_heading(turn)}\n")
    async for step in read_steps(log, turn):
        show(f"\n{step_text(step)}\n")


def _fields(row: LoggedTurn | LogTotal) -> dict[str, Any]:
    return vars(row) | {"usage": row.usage.to_dict()}


def _as_json(value: object) -> str:
    """ASCII escapes keep the control characters that `show` would remove."""
    return f"{json.dumps(value, indent=2)}\n"


def _check_flags(arguments: argparse.Namespace) -> None:
    check_counts(arguments, "limit", "body")
    if "" in (arguments.user, arguments.conversation):
        raise ValueError("--user and --conversation cannot be empty.")
    if arguments.body is not None and arguments.turn is None:
        raise ValueError(f"--body needs a turn, as in: agency log {arguments.file} last --body 1")
    if arguments.turn is not None and (arguments.totals or arguments.delete):
        raise ValueError("--totals and --delete take no turn.")
    if arguments.delete:
        if arguments.user is None and arguments.conversation is None:
            raise ValueError("--delete needs a --user or a --conversation.")
        for name in ("failed", "since", "until", "limit"):
            if getattr(arguments, name) not in (None, False):
                raise ValueError(f"--delete takes all of a user or a conversation, and so no {flag(name)}.")


def _read_time(name: str, text: str | None) -> float | None:
    """Return the Unix time of an age, or of a date or a time, which is local unless it has an offset."""
    if text is None:
        return None
    if age := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhdw])", text):
        return max(0, time.time() - float(age[1]) * _SECONDS_IN[age[2]])
    try:
        moment = datetime.fromisoformat(text)
        is_whole_day = name == "until" and len(text) <= len("2026-12-30")
        return (moment + timedelta(days=is_whole_day)).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(
            f"{flag(name)} takes an age such as 30m, 2h or 7d, or a time such as 2026-12-30 or "
            f"2026-12-30T14:00, not {text!r}."
        ) from None
