"""Writing a table as a workbook, and reading such a workbook back."""

import logging
import math
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from agency._storage.files import overwrite_in_pieces
from agency._util.checks import import_extra
from agency._util.text import fix_surrogates
from agency.tables._cells import Column, NumericId, as_text
from agency.tables._number_formats import MOST_DIGITS
from agency.tables._sheets import CONTINUED, LONG_INTEGER_FORMAT, LONG_TEXTS, open_sheets

logger = logging.getLogger("agency.tables")

_LONGEST_TEXT = 32_767  # In units of UTF-16, of which a character takes one or two.
_PIECE = 16_000
_FIRST_DAY = date(1900, 3, 1)  # Spreadsheets disagree about earlier days.
_TO_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")
_MOST_ROWS = 2**20 - 1  # Under the header.
_MOST_COLUMNS = 2**14


def check_workbook(rows: int = 0, columns: int = 0) -> None:
    """Raise if no workbook of this size can be written here. A job calls this before it pays for answers."""
    for module in ("openpyxl", "xlsxwriter"):
        import_extra(module, extra="tables", feature="A workbook")
    if rows > _MOST_ROWS or columns > _MOST_COLUMNS:
        raise ValueError(
            f"A workbook holds at most {_MOST_ROWS:,} rows and {_MOST_COLUMNS:,} columns. "
            "Write a .parquet or a .csv file."
        )


def write_workbook(path: Path, columns: Sequence[Column], rows: Iterable[Mapping[str, Any]]) -> None:
    """Replace a file, whole or not at all. A list or a dict is written as JSON.

    A text that is too long for a cell goes on in a second sheet, with a warning. `read_workbook` joins it.
    """
    check_workbook(columns=len(columns))
    import xlsxwriter

    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "draft.xlsx")
        with xlsxwriter.Workbook(
            draft, {"constant_memory": True, "tmpdir": folder, "use_zip64": True}
        ) as book:
            writer = _Writer(book, [column.name for column in columns])
            for number, row in enumerate(rows, start=1):
                if number > _MOST_ROWS:
                    check_workbook(rows=number)
                for place, column in enumerate(columns):
                    writer.write(number, place, row.get(column.name))
        with draft.open("rb") as file:
            overwrite_in_pieces(path, iter(partial(file.read, 2**20), b""))
    if writer.long_texts:
        logger.warning("Texts that are too long for a cell of %s go on in its sheet %r.", path, LONG_TEXTS)


def read_workbook(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the rows that `write_workbook` wrote, each with every column. An empty cell is None."""
    with open_sheets(path, is_input=False) as sheets:
        names: list[str] = []
        for row in sheets[0].rows():
            if names:
                yield dict.fromkeys(names) | dict(zip(names, row.cells, strict=False))
            else:
                names = list(map(as_text, row.cells))


class _Writer:
    def __init__(self, book: Any, names: list[str]) -> None:
        self.long_texts = 0
        self._book = book
        self._formats: dict[str | None, Any] = {None: None}
        self._sheet = self._add_sheet("Sheet1")
        self._sheet.freeze_panes(1, 0)
        self._sheet.set_column(0, len(names) - 1, 19)  # A narrower column shows a date and time as ####.
        self._sheet.set_row(0, None, book.add_format({"bold": True}))
        for place, name in enumerate(names):
            self.write(0, place, name)

    def write(self, row: int, column: int, value: Any) -> None:
        """Write a value in its own type if a cell can hold it unchanged, and otherwise as a text."""
        if isinstance(value, bool):
            self._sheet.write_boolean(row, column, value)
        elif (number := _as_number(value)) is not None:
            self._sheet.write_number(row, column, number, self._format(getattr(value, "number_format", None)))
        elif (time_format := _time_format(value)) is not None:
            self._sheet.write_datetime(row, column, value, self._format(time_format))
        elif value is not None and value == value:  # NaN is an empty cell.
            text_format = self._format(LONG_INTEGER_FORMAT if isinstance(value, int) else None)
            self._sheet.write_string(row, column, self._fitted(fix_surrogates(as_text(value))), text_format)

    def _fitted(self, text: str) -> str:
        """Return the cell's text, having moved what does not fit to the sheet of long texts.

        A short text that ends like our own note of that is split too, or reading would take it for the note.
        """
        if len(text.encode("utf-16-le")) <= 2 * _LONGEST_TEXT and not CONTINUED.search(text):
            return text
        sheet = self._book.get_worksheet_by_name(LONG_TEXTS) or self._add_sheet(LONG_TEXTS)
        first = min(_PIECE, len(text) - 1)
        for place, start in enumerate(range(first, len(text), _PIECE)):
            sheet.write_string(self.long_texts, place, text[start : start + _PIECE])
        self.long_texts += 1
        return f"{text[:first]} [continued in the sheet '{LONG_TEXTS}', row {self.long_texts}]"

    def _add_sheet(self, name: str) -> Any:
        sheet = self._book.add_worksheet(name)
        # XlsxWriter's own escaping changes a text in which two escapes overlap, such as "_x0041_x0042_".
        sheet._escape_control_characters = _escape  # noqa: SLF001
        return sheet

    def _format(self, number_format: str | None) -> Any:
        if number_format not in self._formats:
            self._formats[number_format] = self._book.add_format({"num_format": number_format})
        return self._formats[number_format]


class _AllDigits(float):
    """XlsxWriter writes 16 digits of a number, but a float may need 17."""

    def __format__(self, _: str) -> str:
        return repr(self).removesuffix(".0")


def _escape(text: object) -> str:
    return _TO_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", str(text))


def _as_number(value: Any) -> float | None:
    if isinstance(value, NumericId):
        value = value.number
    if isinstance(value, int):
        return value if abs(value) < 10**MOST_DIGITS else None
    if isinstance(value, Decimal) and value.is_finite():
        return _AllDigits(value) if Decimal(f"{float(value):.{MOST_DIGITS}g}") == value else None
    return _AllDigits(value) if isinstance(value, float) and math.isfinite(value) else None


def _time_format(value: Any) -> str | None:
    """Return the format for a date or a time. A cell holds no time zone, and nothing under a millisecond."""
    if not isinstance(value, date | time | timedelta) or getattr(value, "tzinfo", None) is not None:
        return None
    fine = [getattr(value, name, 0) for name in ("microsecond", "microseconds", "nanosecond", "nanoseconds")]
    if (fine[0] + fine[1]) % 1000 or fine[2] or fine[3]:
        return None
    if isinstance(value, timedelta):
        return "[h]:mm:ss" if value >= timedelta() else None
    if isinstance(value, time):
        return "hh:mm:ss"
    if value.toordinal() < _FIRST_DAY.toordinal():
        return None
    return "yyyy-mm-dd hh:mm:ss" if isinstance(value, datetime) else "yyyy-mm-dd"
