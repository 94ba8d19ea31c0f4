"""Finding the table in a workbook as people keep it, and reading its rows."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agency.tables._cells import Column, TableRow, as_text, prompt_values
from agency.tables._headers import (
    ROWS_TO_FIND_HEADER,
    Header,
    NeededColumns,
    column_names,
    find_column,
    header_with,
    likely_header,
    trimmed,
    warn_of_header,
    warning_of_odd_rows,
)
from agency.tables._number_formats import MOST_DIGITS
from agency.tables._sheets import LONG_TEXTS, ErrorValue, Merge, NotCalculated, Sheet, SheetRow, open_sheets

logger = logging.getLogger("agency.tables")

_HOW_TO_CALCULATE = "Open the workbook in a spreadsheet, have it recalculate every formula, and save it."


@dataclass(frozen=True)
class _Table:
    """A sheet that is not empty. `starts` are its first rows, each as a candidate for the header."""

    sheet: Sheet
    starts: list[Header]
    header: Header
    has_needed_names: bool

    @property
    def has_rows(self) -> bool:
        return self.starts[-1].line > self.header.line


def read_workbook_input(
    path: Path, sheet: str | None, needed: NeededColumns, columns: dict[str, Column]
) -> Iterator[TableRow]:
    """Yield the rows of the workbook's table, and put its columns into `columns`."""
    with open_sheets(path, is_input=True) as sheets:
        table = _choose(path, sheets, sheet, needed)
        where = f"{path}, sheet {table.sheet.name!r}"
        header = _whole_header(table, needed, where)
        warn_of_header(where, table.header, table.starts, needed)
        if header.line > table.header.line:
            logger.warning(
                "%s, row %d is taken to be part of a header, which has merged cells.", where, header.line
            )
        yield from warning_of_odd_rows(_rows(table.sheet, header, needed, columns, where))


def _choose(path: Path, sheets: list[Sheet], name: str | None, needed: NeededColumns) -> _Table:
    """Return the sheet of this name, or else the only visible sheet that can be meant."""
    names = [sheet.name for sheet in sheets]
    if name is not None:
        if (found := find_column(str(name), names)) is None:
            raise ValueError(f"{path} has no sheet {name!r}. Its sheets are: {', '.join(map(repr, names))}.")
        if (table := _table(sheets[names.index(found)], needed)) is None:
            raise ValueError(f"{path}, sheet {found!r} is empty.")
        return table
    visible = [
        sheet for sheet in sheets if not sheet.is_hidden and (sheet.name != LONG_TEXTS or sheet is sheets[0])
    ]
    tables = [table for sheet in visible if (table := _table(sheet, needed))]
    if not tables:
        raise ValueError(f"{path} is empty{', except for hidden sheets' * (len(visible) < len(sheets))}.")
    filled = [table for table in tables if table.has_rows]
    fitting = (
        [table for table in filled if table.has_needed_names]
        or [table for table in tables if table.has_needed_names]
        or [table for table in filled if table.header.filled > 1]
        or tables
    )
    if len(fitting) > 1:
        choices = ", ".join(repr(table.sheet.name) for table in fitting)
        raise ValueError(f"{path} has several sheets: {choices}. Name one with --sheet, or sheet= in Python.")
    if len(tables) > 1:
        logger.warning("Of the sheets of %s, only %r is read.", path, fitting[0].sheet.name)
    return fitting[0]


def _table(sheet: Sheet, needed: NeededColumns) -> _Table | None:
    rows = (row for row in _filled_down(sheet) if trimmed(map(as_text, row.cells)))
    if not (first := list(itertools.islice(rows, ROWS_TO_FIND_HEADER))):
        return None
    width = max(len(row.cells) for row in first)
    starts: list[Header] = []
    for row in first:
        names = trimmed(map(as_text, row.cells))
        if starts and (groups := _groups(sheet, starts[-1], Header(row.number, names))):
            names = _under_groups(names, starts[-1].names, groups)
        is_after_gap = bool(starts) and row.number > starts[-1].line + 1
        starts.append(Header(row.number, names, width, is_after_gap=is_after_gap))
    header = header_with(needed, [starts])
    return _Table(sheet, starts, header or likely_header([starts]) or starts[0], header is not None)


def _filled_down(sheet: Sheet) -> Iterator[SheetRow]:
    """Yield the rows, each with the values of the cells that are merged down into it."""
    waiting = sorted(sheet.merges, key=lambda merge: -merge.top)
    values: dict[Merge, Any] = {}
    for row in sheet.rows():
        while waiting and waiting[-1].top <= row.number:
            merge = waiting.pop()
            has_value = merge.top == row.number and merge.left < len(row.cells)
            values[merge] = row.cells[merge.left] if has_value else None
        values = {merge: value for merge, value in values.items() if merge.bottom >= row.number}
        for merge, value in values.items():
            row.cells.extend([None] * (merge.left + 1 - len(row.cells)))
            covered = len(row.cells[merge.left : merge.right + 1])  # These may hold values that nobody sees.
            row.cells[merge.left : merge.right + 1] = [value] + [None] * (covered - 1)
        yield row


def _groups(sheet: Sheet, upper: Header, lower: Header) -> list[Merge]:
    """Return the cells of a row that are merged across several cells of the next, and so may name a group."""
    return [
        merge
        for merge in sheet.merges
        if merge.top <= upper.line
        and merge.bottom == lower.line - 1
        and any(upper.names[merge.left : merge.left + 1])
        and sum(map(bool, lower.names[merge.left : merge.right + 1])) > 1
    ]


def _under_groups(names: list[str], above: list[str], groups: list[Merge]) -> list[str]:
    """Return the names of a header's lower row. A group's name tells apart two columns of the same name."""
    counts, whole = Counter(names), []
    for place, (name, upper) in enumerate(itertools.zip_longest(names, above, fillvalue="")):
        group = next((above[merge.left] for merge in groups if merge.left <= place <= merge.right), None)
        if group is None:
            whole.append(name or upper)
        else:
            whole.append(f"{group} {name}" if name and counts[name] > 1 and len(groups) > 1 else name)
    return trimmed(whole)


def _whole_header(table: _Table, needed: NeededColumns, where: str) -> Header:
    """Return the lowest row of the header, since a prompt may name only columns of its upper row."""
    header = table.header
    for below in table.starts[table.starts.index(header) + 1 :]:
        groups = _groups(table.sheet, header, below)
        grouped = {place for merge in groups for place in range(merge.left, merge.right + 1)}
        pairs = enumerate(zip(header.names, below.names, strict=False))
        goes_on = [upper == lower for place, (upper, lower) in pairs if upper and place not in grouped]
        first = next(place for place, name in enumerate(header.names) if name)
        is_merged_down = any(
            merge.left == first and merge.top <= header.line < below.line <= merge.bottom
            for merge in table.sheet.merges
        )
        if is_merged_down and not groups:  # The lower row has only remarks, such as units.
            header = replace(header, line=below.line)
            continue
        if not (is_merged_down or (groups and all(goes_on))):
            break
        if lost := sorted(needed.among(header.names) - set(below.names)):
            raise ValueError(
                f"{where}: {lost[0]!r} is merged across several columns. Unmerge it, or name a column of the "
                f"row below: {', '.join(map(repr, filter(None, below.names)))}."
            )
        header = below
    return header


def _rows(
    sheet: Sheet, header: Header, needed: NeededColumns, columns: dict[str, Column], where: str
) -> Iterator[TableRow]:
    from openpyxl.utils import get_column_letter

    names: list[str] = []
    is_one_column = header.filled == 1
    warnings: dict[str, str] = {}  # Each warning, with the first place that it applies to.
    number, line_above = 0, header.line
    for row in _filled_down(sheet):
        if row.number <= header.line or not (texts := trimmed(map(as_text, row.cells))):
            continue
        if texts == header.names and not is_one_column:  # A long table may repeat its header.
            continue
        if (width := max(header.width, len(texts))) > len(names):
            written = header.names + [""] * (width - len(header.names))
            names = column_names(written, needed, where)
            columns.update({name: Column(name) for name in names})
            used = set(names) if needed.is_whole_row else needed.among(names)
            always = set(itertools.compress(names, written)) | needed.among(names)
        number = row.number - header.line if is_one_column else number + 1
        cells = {}
        for place, (name, cell) in enumerate(itertools.zip_longest(names, row.cells[:width])):
            if warning := _warning_for(cell, is_used=name in used):
                address = f"cell {get_column_letter(place + 1)}{row.number}"
                if isinstance(cell, NotCalculated) and name in used:
                    raise ValueError(
                        f"{where}, {address} is a formula with no stored value. {_HOW_TO_CALCULATE}"
                    )
                warnings.setdefault(warning, address)
            if name in always or any(texts[place : place + 1]):
                cells[name] = None if isinstance(cell, NotCalculated) else cell
        if row.is_hidden:
            warnings.setdefault("Hidden or filtered rows are read like any other.", f"row {row.number}")
        yield TableRow(
            f"{where}, row {row.number}",
            number,
            prompt_values(cells),
            cells,
            is_shown_as_text=True,
            is_after_gap=row.number > line_above + 1,
        )
        line_above = row.number
    for warning, first in warnings.items():
        logger.warning("%s, first at %s: %s", where, first, warning)


def _warning_for(cell: object, *, is_used: bool) -> str | None:
    if isinstance(cell, NotCalculated):
        return f"Formulas have no stored value, so they are empty in the output. {_HOW_TO_CALCULATE}"
    if is_used and isinstance(cell, ErrorValue):
        return "Errors such as #N/A go into the prompt as they are."
    if is_used and isinstance(cell, float) and abs(cell) >= 10**MOST_DIGITS:
        return f"A number keeps only {MOST_DIGITS} digits in a workbook. Store a long id as text."
    return None
