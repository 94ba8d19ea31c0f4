"""What a CSV and a sheet share: finding the header, naming the columns, and warning of rows that are no data.

A "reading" is a file's first rows, each as a candidate `Header`. A sheet has one reading. A CSV has one for
each possible delimiter, so choosing the header also chooses the delimiter.
"""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from agency.tables._cells import TableRow, as_text

logger = logging.getLogger("agency.tables")

ROWS_TO_FIND_HEADER = 200

_LONGEST_TITLE = 10  # In rows.
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe|gesamt|totale?|totaal|итого|合计|合計")
_NUMBER = re.compile(r"\W*\d[\d\W]*")
_YEAR = re.compile(r"\b(19|20)\d\d\b")
_GENERATED_NAME = re.compile(r"column \d+|.* \(column \d+\)")  # From `column_names`, so in no header.


@dataclass(frozen=True)
class NeededColumns:
    """The columns that a prompt and a key read.

    Attributes:
        names: The names that they give.
        optional: Those of the names that the prompt can do without, as in `note | default("")`.
        is_whole_row: Whether the prompt may read other columns too, as `{{ row }}` does.
    """

    names: frozenset[str]
    optional: frozenset[str] = frozenset()
    is_whole_row: bool = False

    def among(self, columns: Collection[str]) -> set[str]:
        """Return those of the columns that the names stand for."""
        found = (name if name in self.optional else find_column(name, columns) for name in self.names)
        return {name for name in found if name is not None and name in columns}


@dataclass(frozen=True)
class Header:
    """A row that is the header, or may be.

    Attributes:
        line: Its number in the file or the sheet.
        names: Its texts, without the empty ones at the end.
        width: The number of its cells, with the empty ones at the end.
        delimiter: What separates the cells, in a CSV.
        is_after_gap: Whether the row above it is blank.
    """

    line: int
    names: list[str]
    width: int = 1
    delimiter: str = ""
    is_after_gap: bool = False

    @property
    def filled(self) -> int:
        return sum(map(bool, self.names))

    @property
    def has_amount(self) -> bool:
        """Whether a cell is a number. A year or a date does not count, since it may name a column."""
        return any(_NUMBER.fullmatch(name) and not _YEAR.search(name) for name in self.names)


def folded(name: str) -> str:
    """Return a name without the differences that people overlook: letter case, spacing and composition."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def find_column(name: str, columns: Collection[str]) -> str | None:
    """Return the column of this name, or else the only one that has it in another letter case."""
    if name in columns:
        return name
    fitting = {column for column in columns if folded(column) == folded(name)}
    return fitting.pop() if len(fitting) == 1 else None


def header_with(needed: NeededColumns, readings: Sequence[Sequence[Header]]) -> Header | None:
    """Return the first row that has the needed names: spelled exactly, or else in any letter case."""
    written = {name for name in needed.names if not _GENERATED_NAME.fullmatch(name)}
    return (
        _header_with(needed.names, readings, str)
        or _header_with(written, readings, str)
        or _header_with(written - needed.optional, readings, folded)
    )


def likely_header(readings: Sequence[Sequence[Header]]) -> Header | None:
    """Return the first row that is as full as most, in the reading that splits most rows alike."""
    best, best_score = None, (0, 0)
    for rows in readings:
        for width, count in Counter(row.width for row in rows).most_common(1):
            [(filled, _)] = Counter(len(row.names) for row in rows).most_common(1)
            full = [row for row in rows if len(row.names) >= max(2, filled)]
            if width > 1 and full and (count, width) > best_score:
                best, best_score = _header_of(full[0], rows), (count, width)
    return best


def warn_of_header(where: object, header: Header, starts: Sequence[Header], needed: NeededColumns) -> None:
    """Warn if rows above the header are left out, or if the header is a guess and may be a title."""
    below = [row for row in starts if row.line > header.line][:_LONGEST_TITLE]
    has_title = header.line > (starts[0].line if starts else 1)
    if has_title or (not needed.names and any(row.is_after_gap for row in below)):
        logger.warning(
            "The header of %s is taken to be %s %d, which starts with %.40r.%s%s",
            where,
            "line" if header.delimiter else "row",
            header.line,
            next(filter(None, header.names), ""),
            " What is above it is left out as a title." * has_title,
            " If that is wrong, name a column in the prompt." * (not needed.names),
        )


def column_names(written: Sequence[str], needed: NeededColumns, table: object) -> list[str]:
    """Return a name for every column. A column with no name, or a repeated name, is named by its place."""
    if repeated := sorted(name for name in needed.among(written) if written.count(name) > 1):
        raise ValueError(f"{table} has two columns named {repeated[0]!r}. Rename one.")
    names: dict[str, None] = {}
    for place, own in enumerate(written, start=1):
        name = own or f"column {place}"
        while name in names or (name != own and name in written):
            name = f"{name} (column {place})"
        names[name] = None
    return list(names)


def trimmed(cells: Iterable[str]) -> list[str]:
    """Return the cells with plain line ends, no spaces around them, and no empty ones at the end."""
    texts = [cell.strip().replace("\r\n", "\n").replace("\r", "\n") for cell in cells]
    while texts and not texts[-1]:
        texts.pop()
    return texts


def warning_of_odd_rows(rows: Iterable[TableRow]) -> Iterator[TableRow]:
    """Yield every row, and warn of a first row of units, a second table or a last row of totals.

    Any of them may be real data, so none is left out.
    """
    warning = "%s seems to be a row of %s, but it is read like any other. Delete it if it is no data."
    last, has_second_table = None, False
    for count, row in enumerate(rows):
        if count == 1 and last is not None:
            units = {name: text for name, cell in last.cells.items() if (text := as_text(cell).strip())}
            has_digits = any(character.isdigit() for character in "".join(units.values()))
            if not has_digits and all(_NUMBER.fullmatch(as_text(row.cells.get(name))) for name in units):
                logger.warning(warning, last.place, "units")
        if row.is_after_gap and not has_second_table and last and _has_number(last) and not _has_number(row):
            has_second_table = True
            logger.warning(
                "%s: A note or a second table seems to begin, and is read as more rows. Move it if it is no "
                "data.",
                row.place,
            )
        yield (last := row)
    if last is not None and len(last.cells) > 1:
        texts = filter(None, (folded(as_text(cell)) for cell in last.cells.values()))
        if _TOTAL.fullmatch(next(texts, "")):
            logger.warning(warning, last.place, "totals")


def _has_number(row: TableRow) -> bool:
    """Whether a cell is a number, a date or a boolean. A CSV has only texts, so their spelling decides."""
    cells = (cell for cell in row.cells.values() if cell is not None)
    return any(not isinstance(cell, str) or _NUMBER.fullmatch(cell) for cell in cells)


def _header_of(row: Header, rows: Sequence[Header]) -> Header:
    """Return the row, or the header above it if the row is data. Data is wider if a column has no name."""
    for above, below in reversed(list(pairwise(rows[: rows.index(row) + 1]))):
        if below.is_after_gap or not below.has_amount:
            break
        if not above.has_amount and above.filled > max(1, row.filled / 2):
            return above
    return row


def _header_with(
    names: Collection[str], readings: Sequence[Sequence[Header]], spelled: Callable[[str], str]
) -> Header | None:
    """Return the first row with all the names. A row of one cell may be a title, so a wider row wins."""
    needed = set(map(spelled, names))
    wide, single = [], []
    for rows in readings:
        for place, row in enumerate(rows):
            if not needed or not needed <= set(map(spelled, row.names)) or _is_data(row, rows[:place], names):
                continue
            below = [each.width > 1 for each in rows[place + 1 :]]
            if len(row.names) == 1:
                single.append(row)
            elif not single or 2 * sum(below) > len(below):  # The row of one cell was only a title.
                wide.append(row)
            if row.is_after_gap and row.filled > 2 >= max((each.filled for each in rows[:place]), default=0):
                # The rows above are labels with values, such as "Customer, Acme".
                wide = [each for each in wide if each is row or each.delimiter != row.delimiter]
    return min(wide or single, key=lambda row: (row.line, -len(row.names)), default=None)


def _is_data(row: Header, above: Sequence[Header], needed: Collection[str]) -> bool:
    """Whether a row only happens to hold the needed names, under the real header. A title is narrower."""
    any_case = {name.casefold() for name in needed}
    has_number = any(cell.isdigit() for cell in row.names)
    for earlier in above:
        has_names = any_case <= {name.casefold() for name in earlier.names}
        if earlier.filled >= row.filled > 1:
            if has_names or has_number or (row.filled > 2 and not row.is_after_gap):
                return True
        elif earlier.filled == row.filled and has_names and earlier is not above[-1] and not row.is_after_gap:
            return True  # In a table of one column, a cell has the header's name in another letter case.
    return False
