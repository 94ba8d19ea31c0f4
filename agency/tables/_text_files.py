"""Reading the rows of a CSV, JSON Lines or JSON file, as people and spreadsheets save them."""

import csv
import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from agency.tables._cells import Column, FormattedFloat, TableRow
from agency.tables._headers import (
    ROWS_TO_FIND_HEADER,
    Header,
    NeededColumns,
    column_names,
    header_with,
    likely_header,
    trimmed,
    warn_of_header,
    warning_of_odd_rows,
)

logger = logging.getLogger("agency.tables")

LARGEST_TEXT = 2**24

_RULE = re.compile(r"[-:]*---[-:]*")  # The line under the header of a Markdown table.
_FENCE = "```"  # These lines surround a table that was copied from Markdown.
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # In a file of one column, any of those delimiters may be part of a text.


def read_json(path: Path, encoding: str) -> Iterator[TableRow]:
    """Yield the objects of a file that has one on each line, or that is one array of them."""
    is_array = _start(path).decode(encoding, "replace").removeprefix("\ufeff").lstrip().startswith("[")
    rows = _array_items(path, encoding) if is_array else _json_lines(path, encoding)
    for number, (place, row) in enumerate(rows, start=1):
        if not isinstance(row, dict):
            raise ValueError(f"{place} is not a JSON object. Each row must be one.")
        yield TableRow(place, number, row, row, row)


def read_csv(
    path: Path, encoding: str, needed: NeededColumns, columns: dict[str, Column]
) -> Iterator[TableRow]:
    """Yield the rows under the header, and put the columns into `columns`. Lines above it are a title."""
    csv.field_size_limit(LARGEST_TEXT)
    if _start(path).startswith(b"PK\x03\x04"):
        raise ValueError(f"{path} is not a CSV. If it is a workbook, give it a name that ends in .xlsx.")
    lines = read_lines(path, encoding, newline="")
    start = list(itertools.islice(lines, ROWS_TO_FIND_HEADER))
    if not any(line.strip() for line in start):
        raise ValueError(f"{path} is empty.")
    header = _header(start, needed)
    warn_of_header(path, header, _reading(start, header.delimiter), needed)
    names = column_names(header.names + [""] * (header.width - len(header.names)), needed, path)
    columns.update({name: Column(name, str) for name in names})

    table = start[header.line - 1 :]
    is_spaced = _has_spaces_after_delimiters(table, header.delimiter)
    records = _records(itertools.chain(table, lines), header.delimiter, header.line, skip_spaces=is_spaced)
    if any(line.startswith(_FENCE) for line in start[: header.line - 1]):
        records = (record for record in records if trimmed(record[1]) != [_FENCE])
    try:
        yield from warning_of_odd_rows(_rows(path, itertools.islice(records, 1, None), header, names, needed))
    except csv.Error as error:
        raise ValueError(f"{path}, {error}") from None


def read_lines(path: Path, encoding: str, *, newline: str | None = None) -> Iterator[str]:
    try:
        with path.open(encoding=encoding, newline=newline) as file:
            for number, line in enumerate(iter(lambda: file.readline(LARGEST_TEXT + 1), ""), start=1):
                if len(line) > LARGEST_TEXT:
                    raise ValueError(f"{path}, line {number} has more than {LARGEST_TEXT} characters.")
                if "\0" in line:
                    raise ValueError(
                        f"{path}, line {number} has a NUL character. Remove it, or if the file is not "
                        f"{encoding} text, name its encoding, such as utf-16-le, with --encoding, or "
                        "encoding= in Python."
                    )
                yield line.removeprefix("\ufeff")
    except UnicodeError:
        raise _wrong_encoding(path, encoding) from None


def _start(path: Path) -> bytes:
    """Return a file's first bytes, or none for a pipe, where they could not be read a second time."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(4096)


def _wrong_encoding(path: Path, encoding: str) -> ValueError:
    return ValueError(
        f"{path} is not {encoding} text. Name its encoding, such as cp1252 or utf-16, with --encoding, or "
        "encoding= in Python."
    )


def _json_lines(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    for line, text in enumerate(read_lines(path, encoding), start=1):
        if text.strip():
            place = f"{path}, line {line}"
            yield place, _decode(text, place, "Each line must be one whole object.")


def _array_items(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    try:
        text = path.read_text(encoding).removeprefix("\ufeff")
    except UnicodeError:
        raise _wrong_encoding(path, encoding) from None
    items = _decode(text, str(path), "It must be one array of objects, or have one object on each line.")
    return ((f"{path}, item {number}", item) for number, item in enumerate(items, start=1))


def _decode(text: str, place: str, rule: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at line {error.lineno}" if "\n" in text.strip() else error.msg
        raise ValueError(f"{place} is not JSON ({problem}). {rule}") from None
    except RecursionError:
        raise ValueError(f"{place} is not JSON (it is nested too deeply). {rule}") from None
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _written(text: str) -> FormattedFloat:
    return FormattedFloat(text).with_text(text)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"An object has two fields named {name!r}. Rename one.")
    return fields


_DECODER = json.JSONDecoder(parse_float=_written, parse_constant=_written, object_pairs_hook=_without_repeats)


def _rows(
    path: Path,
    records: Iterable[tuple[int, list[str]]],
    header: Header,
    names: list[str],
    needed: NeededColumns,
) -> Iterator[TableRow]:
    # A column with no name may be only a gap, so a row has it only where it holds something.
    always = set(itertools.compress(names, header.names)) | needed.among(names)
    number, is_after_gap = 0, False
    for line, cells in records:
        if not (texts := trimmed(cells)):
            number += len(header.names) == 1  # In a table of one column, a blank line is an empty cell.
            is_after_gap = True
            continue
        if texts == header.names and len(texts) > 1:  # Files that were joined repeat the header.
            continue
        if header.delimiter == "|" and line == header.line + 1 and _RULE.fullmatch("".join(texts)):
            continue
        if len(texts) > len(header.names) and len(cells) != header.width:
            raise csv.Error(
                f"line {line} has {len(texts)} cells, but the header on line {header.line} has "
                f"{len(header.names)}. Put quotes around a text that holds {header.delimiter!r}."
            )
        number += 1
        pairs = itertools.zip_longest(names, cells[: len(names)], fillvalue="")
        values = {name: cell for name, cell in pairs if name in always or cell.strip()}
        old_pairs = itertools.zip_longest(header.names, texts, fillvalue="")
        old_values = {name: cell for name, cell in old_pairs if name}
        yield TableRow(f"{path}, line {line}", number, values, values, old_values, is_after_gap=is_after_gap)
        is_after_gap = False


def _has_spaces_after_delimiters(lines: list[str], delimiter: str) -> bool:
    """Whether a table was typed as `a, b, "c"`. In any other, a space at a cell's start is the cell's own."""
    after_header_delimiters = lines[0].rstrip().split(delimiter)[1:]
    if after_header_delimiters and all(text.startswith(" ") for text in after_header_delimiters):
        return True
    mark = re.escape(delimiter)
    opening_quote = re.compile(rf'{mark} +"[^"{mark}\r\n]')  # No program writes this, in quotes or outside.
    return any(map(opening_quote.search, lines))


def _records(
    lines: Iterable[str], delimiter: str, first_line: int = 1, *, skip_spaces: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Yield the cells of each row, after the number of its first line."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=skip_spaces, strict=True)
    number = first_line
    try:
        for cells in reader:
            yield number, cells
            number = first_line + reader.line_num
    except csv.Error as error:
        raise csv.Error(f"the row at line {number} cannot be read ({error}). Check its quotes.") from None


def _header(lines: list[str], needed: NeededColumns) -> Header:
    readings = [_reading(lines, delimiter) for delimiter in _DELIMITERS]
    if header := header_with(needed, readings):
        # A header of one name keeps its delimiter only if its line has it, as when empty columns are saved.
        is_split = len(header.names) > 1 or header.delimiter in lines[header.line - 1]
        return header if is_split else Header(header.line, header.names, delimiter=_NO_DELIMITER)
    number, text = next((number, line) for number, line in enumerate(lines, start=1) if line.strip())
    return likely_header(readings) or Header(number, [text.strip().strip('"')], delimiter=_NO_DELIMITER)


def _reading(lines: list[str], delimiter: str) -> list[Header]:
    found, is_after_gap = [], False
    with suppress(csv.Error):  # It is the wrong delimiter, or these lines end inside a quoted text.
        for number, cells in _records(lines, delimiter):
            if names := trimmed(cells):
                found.append(Header(number, names, len(cells), delimiter, is_after_gap))
            is_after_gap = not names
    return found
