"""A report as JSON, which docs/formats.md describes, and as a table."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agency import Message, Usage
from agency._storage.files import overwrite_in_pieces, read_document, write_document
from agency._util.text import fix_surrogates
from agency.errors import FormatError
from agency.evals._records import Case, Grade, Trial
from agency.tables._cells import Column, as_json, as_text
from agency.tables._columns import free_names
from agency.tables._parquet import check_parquet, write_parquet
from agency.tables._text_outputs import csv_line
from agency.tables._workbooks import check_workbook, write_workbook

_KIND, _VERSION = "agency-report", 1
_SUFFIXES = (".json", ".html", ".csv", ".jsonl", ".xlsx", ".parquet")


def check_path(path: Path) -> str:
    """Return the suffix, or raise if no report can be saved with it. A command asks before it spends."""
    if (suffix := path.suffix.lower()) not in _SUFFIXES:
        raise ValueError(
            f"Cannot save a report as {path}. Its name must end in one of {', '.join(_SUFFIXES)}."
        )
    if suffix == ".xlsx":
        check_workbook()
    if suffix == ".parquet":
        check_parquet()
    return suffix


def write_json(
    path: Path,
    agents: Sequence[str],
    scores: Sequence[str],
    criteria: Mapping[str, str],
    cases: Sequence[Case],
    trials: Sequence[Trial],
) -> None:
    stored = [
        vars(trial)
        | {
            "scores": {name: vars(grade) for name, grade in trial.scores.items()},
            "messages": [message.to_dict() for message in trial.messages],
            "usage": trial.usage.to_dict(),
        }
        for trial in trials
    ]
    fields = {"agents": agents, "scores": scores, "cases": list(map(vars, cases)), "trials": stored}
    write_document(path, _KIND, _VERSION, fields | {"criteria": dict(criteria)})


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the fields of a `Report`."""
    data = read_document(path, _KIND, _VERSION, "a report that was saved as .json")
    try:
        agents, scores = tuple(data["agents"]), tuple(data["scores"])
        criteria = dict(data.get("criteria", {}))
        cases = tuple(Case(**_known(Case, case)) for case in data["cases"])
        trials = tuple(_trial(trial, scores) for trial in data["trials"])
        pairs = {(agent, case.id) for agent in agents for case in cases}
        if not (pairs and scores) or pairs != {(trial.agent, trial.case) for trial in trials}:
            raise ValueError("its trials are not those of its agents and cases")
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        problem = str(error) if isinstance(error, ValueError) else "a field is missing or of the wrong type"
        if isinstance(error, KeyError):
            problem = f"it lacks the field {error}"
        raise FormatError(f"The report {path} is damaged: {problem.rstrip('.')}.") from None
    return {"agents": agents, "scores": scores, "criteria": criteria, "cases": cases, "trials": trials}


def _trial(stored: dict[str, Any], scores: Sequence[str]) -> Trial:
    grades = {name: Grade(**_known(Grade, stored["scores"][name])) for name in scores}
    if not all(grade.value is None or 0 <= grade.value <= 1 for grade in grades.values()):
        raise ValueError("a score is not from 0 to 1")
    messages = tuple(map(Message.from_dict, stored["messages"]))
    usage = Usage(**_known(Usage, stored["usage"]))
    return Trial(**_known(Trial, stored | {"scores": grades, "messages": messages, "usage": usage}))


def _known(kind: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """Leave out the fields that a later release has added."""
    return {name: value for name, value in stored.items() if name in kind.__dataclass_fields__}


def write_table(path: Path, cases: Sequence[Case], trials: Sequence[Trial]) -> None:
    """Write a row for each trial: the case's cells, and then ours, under names that the cases do not use."""
    by_id = {case.id: case for case in cases}
    own = list(dict.fromkeys(name for case in cases for name in case.cells))
    names = free_names(_cells(cases[0], trials[0]), own)
    rows = [
        {name: by_id[trial.case].cells.get(name) for name in own}
        | {names[name]: cell for name, cell in _cells(by_id[trial.case], trial).items()}
        for trial in trials
    ]
    match path.suffix.lower():
        case ".csv":
            overwrite_in_pieces(path, map(csv_line, [rows[0], *(row.values() for row in rows)]))
        case ".jsonl":
            overwrite_in_pieces(path, (f"{fix_surrogates(as_json(row))}\n".encode() for row in rows))
        case ".xlsx":
            write_workbook(path, list(map(Column, rows[0])), rows)
        case _:
            write_parquet(path, list(map(Column, rows[0])), rows)


def _cells(case: Case, trial: Trial) -> dict[str, Any]:
    answer = None if trial.answer is None else as_text(trial.answer)
    cells: dict[str, Any] = {"case": case.key, "agent": trial.agent, "repeat": trial.repeat, "value": answer}
    for name, grade in trial.scores.items():
        cells |= {f"{name} score": grade.value, f"{name} reason": grade.reason or None}
    return cells | {
        "error": trial.error,
        "usd": trial.usd,
        "judge_usd": trial.judge_usd,
        "seconds": trial.seconds,
    }
