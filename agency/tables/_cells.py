"""A table's columns and values, and how a value is written as text."""

import base64
import json
import math
import re
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, Self

from agency._util.frames import is_empty_cell, is_of

_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?|NaN|-?Infinity")
_LARGEST_EXACT_FLOAT = 2**53


@dataclass(frozen=True)
class Column:
    """A column of a table.

    Attributes:
        name: Its name, which no other column of the table has.
        type: A type that a `Field` may have, an Arrow field, or None if only its values can tell.
        categories: The values that a categorical column can have, in their order.
        table_metadata: The metadata of the Parquet file that it came from.
    """

    name: str
    type: Any = None
    categories: tuple[Any, ...] = ()
    table_metadata: Mapping[bytes, bytes] | None = None


@dataclass(frozen=True)
class TableRow:
    """A row of a table.

    Attributes:
        place: The row's location for messages, such as "in.csv, line 7".
        number: Its place among the rows, from 1.
        values: Its values for the prompt, by column.
        cells: Its values for the output, by column.
        old_values: The values as release 0.2 read them, or None for a format that 0.2 could not read. They
            give the hashes of the answers that 0.2 stored.
        is_shown_as_text: Whether `{{ row }}` has every value as a text, as it has those of a CSV.
        is_after_gap: Whether a blank row is above it, in a CSV or a sheet.
    """

    place: str
    number: int
    values: dict[str, Any]
    cells: dict[str, Any]
    old_values: dict[str, Any] | None = None
    is_shown_as_text: bool = False
    is_after_gap: bool = False


class FormattedNumber:
    """A number that keeps its spelling, such as 1.50 or 15%. A template can still compute with it."""

    text: str
    number_format: str | None = None  # The format of the workbook's cell that it came from.

    def with_text(self, text: str, number_format: str | None = None) -> Self:
        self.text, self.number_format = text, number_format
        return self


class FormattedFloat(FormattedNumber, float):
    pass


class FormattedInt(FormattedNumber, int):
    pass


class NumericId(str):
    """An id such as 00123, which a workbook stores as a number with a format. Elsewhere it is a text."""

    number: int
    number_format: str


class ArrowText(str):
    """The text of a value that Python has no type for, such as a time with nanoseconds."""

    stored: int  # The integer that Arrow stores for the value.

    def with_stored(self, stored: int) -> Self:
        self.stored = stored
        return self


class Empty(str):
    """An empty cell in a prompt. It is an empty text, which a template's `is none` also accepts."""


EMPTY = Empty()


def with_nanoseconds(value: datetime | time | timedelta | None, stored: int | None) -> object:
    """Give a time that was rounded down to microseconds its last digits, from `stored` nanoseconds."""
    if value is None or stored is None or stored % 1000 == 0:
        return value
    if isinstance(value, timedelta):
        return ArrowText(_duration(stored)).with_stored(stored)
    text = value.isoformat(timespec="microseconds").replace("T", " ")
    return ArrowText(re.sub(r"(?<=\.\d{6})", f"{stored % 1000:03}", text)).with_stored(stored)


def as_cell(value: Any, float_bits: int = 64) -> Any:
    """Return a value of a frame or a Parquet file in Python's own types, spelled as a person would write it.

    `float_bits` is the size of its column's floats. Python would give a smaller float digits that it lacks.
    """
    if value is None or type(value) in (str, int, bool, date, datetime, Decimal):
        return value
    if type(value) is float:
        return _float_cell(value, float_bits)
    if is_of(value, "generic", "numpy") or is_of(value, "ndarray", "numpy"):
        if value.dtype.kind in "mM" and "[ns]" in value.dtype.name and not value.shape:
            unit = value.dtype.name.replace("ns", "us")
            return with_nanoseconds(value.astype(unit).item(), value.item())
        bits = value.dtype.itemsize * 8 if value.dtype.kind == "f" else float_bits
        return as_cell(list(value) if value.shape else value.item(), bits)
    if isinstance(value, Mapping):
        return {name: as_cell(item, float_bits) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [as_cell(item, float_bits) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, Set):  # The order of a set differs between runs, and a prompt must not.
        return sorted(map(as_cell, value), key=as_text)
    if isinstance(value, Enum):
        return as_cell(value.value)
    return None if is_empty_cell(value) else value


def prompt_values(cells: Mapping[str, Any]) -> dict[str, Any]:
    """Return a template's values for typed cells. A null becomes `EMPTY`, and a whole float an int."""
    values = dict(cells)
    for name, cell in cells.items():
        if cell is None or (isinstance(cell, FormattedNumber) and not cell.text):
            values[name] = EMPTY
        elif isinstance(cell, FormattedFloat) and cell.text.removeprefix("-").isdigit():
            values[name] = int(cell.text)
    return values


def as_text(value: object) -> str:
    """Return a value as a CSV would hold it. A null is an empty text, and a list or a dict is JSON."""
    match value:
        case None:
            return ""
        case str():
            return str(value)
        case FormattedNumber():
            return value.text
        case Decimal():
            return "" if value.is_nan() else f"{value:f}"
        case datetime():
            return str(value).removesuffix(" 00:00:00")
        case timedelta():
            microseconds = (value.days * 86400 + value.seconds) * 10**6 + value.microseconds
            return _duration(microseconds * 1000 + getattr(value, "nanoseconds", 0))
        case bytes() | bytearray():
            with_text = value.decode(errors="replace")
            is_text = "\ufffd" not in with_text and "\0" not in with_text
            return with_text if is_text else base64.b64encode(value).decode()
        case bool() | int() | float() | Iterable():
            return as_json(value)
    if callable(value):  # Jinja takes `order.items` for the dict's method, even if there is such a field.
        name = getattr(value, "__name__", "name")
        raise ValueError(f'{name!r} is a function here. For a field of that name, write row["{name}"].')
    return str(value)


def as_json(value: object) -> str:
    """Return any value as JSON. A number keeps its digits, and a value that JSON lacks is a string."""
    if isinstance(value, FormattedNumber | Decimal):
        text = as_text(value) or "null"
        return text if text == "null" or _JSON_NUMBER.fullmatch(text) else as_json(text)
    if isinstance(value, Mapping):
        fields = (f"{as_json(str(name))}: {as_json(item)}" for name, item in value.items())
        return "{" + ", ".join(fields) + "}"
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | bytearray):
        return "[" + ", ".join(map(as_json, value)) + "]"
    is_plain = value is None or isinstance(value, int | float)
    return json.dumps(value if is_plain else as_text(value), ensure_ascii=False)


def _float_cell(value: float, bits: int) -> float:
    if math.isnan(value):
        return FormattedFloat(value).with_text("")
    if value.is_integer() and abs(value) <= _LARGEST_EXACT_FLOAT:
        return FormattedFloat(value).with_text(str(int(value)))
    if bits < 64:
        import numpy

        return float(str(numpy.dtype(f"float{bits}").type(value)))
    return value


def _duration(nanoseconds: int) -> str:
    """Return hours, minutes and seconds, as a spreadsheet shows them: 26:30:00."""
    seconds, fraction = divmod(abs(nanoseconds), 10**9)
    text = f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}.{fraction:09}"
    return "-" * (nanoseconds < 0) + text.rstrip("0").removesuffix(".")
