"""The score of `agency eval --expect`: whether an answer is what a column says."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from agency.evals._records import Grade
from agency.tables._cells import as_text
from agency.tables._headers import find_column, folded
from agency.tables._prompts import list_columns

_NUMBER = re.compile(r"[+-]?((0|[1-9][0-9]*)(\.[0-9]+)?|\.[0-9]+)(e[+-]?[0-9]{1,3})?")  # 007 is a code.


class Expected:
    """Compares an answer with a case's cell. Of an object, it takes the field with the column's name."""

    def __init__(self, column: str, schema: Mapping[str, Any] | None) -> None:
        self.criterion = f"the column {folded(column)!r}"
        self._column = column
        self._fields = list(schema.get("properties", ())) if schema else []

    def check(self, key: str | int, case: Mapping[str, Any]) -> None:
        """Raise if no answer could match this case."""
        if (column := find_column(self._column, case)) is None:
            raise ValueError(f"Case {key} has no column {self._column!r} to expect. {list_columns(case)}")
        if any(name.startswith(f"{column} (column ") for name in case):
            raise ValueError(f"The cases have two columns named {column!r}. Rename one.")
        if not as_text(case[column]).strip():
            raise ValueError(f"Case {key} has nothing in its column {column!r}. Fill it in.")
        is_object = isinstance(_parsed(case[column]), dict)
        if self._fields and not is_object and self._field(self._fields) is None:
            raise ValueError(
                f"The schema has no field {self._column!r} to compare with that column. Give one of its "
                f"fields and the column the same name. Its fields are: {', '.join(self._fields)}."
            )

    def __call__(self, case: Mapping[str, Any], value: Any) -> Grade:
        cell = case[find_column(self._column, case) or self._column]
        answers = [value]
        if isinstance(value, dict) and (field := self._field(self._fields or list(value))) in value:
            answers.append(value[field])
        if any(_matches(cell, answer) for answer in answers):
            return Grade(1.0)
        return Grade(0.0, f"Expected: {as_text(cell)}")

    def _field(self, fields: list[str]) -> str | None:
        return fields[0] if len(fields) == 1 else find_column(self._column, fields)


def _matches(expected: object, answer: object) -> bool:
    match _parsed(expected), _parsed(answer):
        case dict(wanted), dict(given):
            return wanted.keys() == given.keys() and all(_matches(wanted[key], given[key]) for key in wanted)
        case list(wanted), list(given):
            return len(wanted) == len(given) and all(map(_matches, wanted, given))
    return _plain(expected) == _plain(answer)


def _parsed(value: object) -> object:
    """A CSV holds a list or an object as JSON text, and so does an answer that had no schema."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _plain(value: object) -> str | Decimal:
    text = re.sub(r"(?<=[^.]) ?[.。]$", "", folded(as_text(value)))
    return Decimal(text) if _NUMBER.fullmatch(text) else text
