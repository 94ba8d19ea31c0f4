"""An answer as the cells of a row: a typed column for each field of its schema."""

import json
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time
from typing import Any, get_args

from agency.tables._cells import as_text

logger = logging.getLogger("agency.tables")

_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "null": type(None)}
_FURTHER_FIELDS = ("additionalProperties", "patternProperties", "unevaluatedProperties")
_DEEPEST = 8  # The depth at which to stop following a schema, which may refer to itself.

_Schema = Mapping[str, Any]


@dataclass
class Field:
    """One column of the answers.

    Attributes:
        name: The schema's property, or None if the column holds the whole answer.
        type: `str`, `int`, `float`, `bool`, `date`, a list of one of the first four, or None for any JSON.
        is_optional: Whether an answer may lack it, or have null for it.
    """

    name: str | None
    type: Any
    is_optional: bool

    @property
    def column(self) -> str:
        return "value" if self.name is None else f"value.{self.name}"

    def pick(self, answer: Any) -> Any:
        if self.name is None:
            return answer
        return answer.get(self.name) if isinstance(answer, dict) else None

    def cell(self, answer: Any, *, may_nest: bool) -> Any:
        """Return this field of an answer. Unless it `may_nest`, a value of no fixed type becomes a text."""
        value = self.pick(answer)
        with suppress(ValueError):
            return None if value is None else _typed(value, self.type)
        if may_nest or (isinstance(value, str) and value and _parsed_exactly(value) == value):
            return value
        return json.dumps(value, ensure_ascii=False)

    def value(self, cell: Any) -> Any:
        """Return the JSON value of a cell, which a spreadsheet may have given another type."""
        if cell is None or (cell == "" and self.type is not str):
            return "" if self.type is str and not self.is_optional else None
        if isinstance(cell, datetime) and cell.time() == time():
            cell = cell.date()
        if self.type in (str, date):
            return as_text(cell)
        if self.type is None:
            return _parsed_exactly(as_text(cell))
        return _parsed(as_text(cell).lower() if self.type is bool else as_text(cell))


class Fields:
    """The columns for the answers to a schema.

    Attributes:
        is_open: Whether the schema declares fields besides its properties. The answer is then one column.
    """

    def __init__(self, schema: _Schema | None) -> None:
        self._is_text = schema is None
        schema = {"type": "string"} if schema is None else schema
        properties = schema.get("properties", {}) if schema.get("type") == "object" else {}
        self.is_open = bool(properties) and any(schema.get(keyword) for keyword in _FURTHER_FIELDS)
        required = [None, *schema.get("required", ())]
        self.all: list[Field] = []
        for name, part in (properties if properties and not self.is_open else {None: schema}).items():
            types = _types_of(part, schema)
            is_optional = name not in required or not types.isdisjoint([None, type(None)])
            self.all.append(Field(name, _one_type(types), is_optional))

    def answer(self, cells: list[Any]) -> Any:
        """Return the answer that a row's cells hold, in the order of `all`."""
        values = {field.name: field.value(cell) for field, cell in zip(self.all, cells, strict=True)}
        return values.get(None, values)

    def may_be_blank(self) -> bool:
        """Whether a row of empty cells can be an answer."""
        return not self._is_text and all(field.is_optional or field.type is str for field in self.all)

    def widen_to_fit(self, answers: Iterable[Any]) -> None:
        """Give up the type of a column that cannot hold one of its values, such as a number of 30 digits."""
        for answer in answers:
            for field in self.all:
                if field.type is not None and (value := field.pick(answer)) is not None:
                    try:
                        _typed(value, field.type)
                    except ValueError:
                        logger.warning("%s holds %.80r, so that column has no one type.", field.column, value)
                        field.type = None


def _typed(value: Any, kind: Any) -> Any:
    """Return a JSON value as a column of this type holds it, or raise `ValueError`."""
    if kind is date and isinstance(value, str):
        return date.fromisoformat(value)
    if get_args(kind) and isinstance(value, list):
        return [None if item is None else _typed(item, *get_args(kind)) for item in value]
    if kind is int and type(value) in (int, float) and abs(value) < 2**63 and value == int(value):
        return int(value)
    if kind is float and type(value) is int and abs(value) <= 2**53:
        return value
    if kind is int or type(value) is not kind:
        raise ValueError
    return value


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _parsed_exactly(text: str) -> Any:
    """Like `_parsed`, but a text such as "1.50" stays a text, since no number is written that way."""
    value = _parsed(text)
    return value if json.dumps(value, ensure_ascii=False) == text else text


def _resolved(part: object, root: _Schema) -> _Schema:
    if not isinstance(part, Mapping):  # `true` is a schema too.
        return {}
    section, _, name = str(part.get("$ref", "")).removeprefix("#/").partition("/")
    target = root.get(section, {}).get(name) if section in ("$defs", "definitions") else None
    return {**target, **part} if isinstance(target, Mapping) else part


def _types_of(part: object, root: _Schema, depth: int = 0) -> set[Any]:
    """Return the types that a part of a schema allows. None stands for a type that no column can have."""
    part = _resolved(part, root) if depth < _DEEPEST else {}
    if values := [part["const"]] if "const" in part else part.get("enum"):
        return {type(value) if type(value) in _TYPES.values() else None for value in values}
    if "type" not in part:
        choices = part.get("anyOf") or part.get("oneOf") or ()
        return {kind for choice in choices for kind in _types_of(choice, root, depth + 1)} or {None}
    types: set[Any] = set()
    for name in [part["type"]] if isinstance(part["type"], str) else part["type"]:
        if name == "array" and "prefixItems" not in part:
            item = _one_type(_types_of(part.get("items"), root, depth + 1))
            types.add(list[item] if item in _TYPES.values() else None)  # type: ignore[valid-type]
        else:
            types.add(date if name == "string" and part.get("format") == "date" else _TYPES.get(name))
    return types


def _one_type(types: set[Any]) -> Any:
    types = types - {type(None)}
    if types == {int, float}:
        return float
    return types.pop() if len(types) == 1 else None
