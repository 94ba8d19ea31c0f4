"""JSON Lines and CSV outputs, to which rows are added as they end."""

import csv
import io
import itertools
import json
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path

from agency._storage.files import overwrite_in_pieces
from agency._util.text import fix_surrogates
from agency.tables._answers import Record
from agency.tables._cells import as_json, as_text
from agency.tables._columns import Columns, find_names, free_names
from agency.tables._fields import Fields
from agency.tables._output import Cells, Output, is_hash

_JSON_NAMES = ("key", "value", "error", "usd", "model", "hash")
_LINE_ENDS = re.compile("[\x85\u2028\u2029]")  # Many readers would end a line at these three.
# What a spreadsheet would take as the start of a formula. Some skip spaces, or read the full-width forms.
_FORMULA = re.compile(r"[\t\r\n]|[\s\x00-\x1f]*[=+\-@＝＋－＠]")
_SIGNED_NUMBER = re.compile(r" *[+-](\.?[0-9][0-9.,]*([eE][+-]?[0-9]+)?%?)?\s*")
# A spreadsheet saves a CSV with its locale's separator. This finds it in the header, after `key`.
_AFTER_KEY = re.compile(r'key"?([,;\t])"?(agency_)*value')
_HEADER_CHARACTERS = 2**20
_UNDECODED = re.compile("[\udc80-\udcff]")
_LONGEST_CELL = 2**31 - 1


class TextOutput(Output):
    def header(self) -> bytes:
        return b""

    @abstractmethod
    def line(self, cells: Cells, record: Record) -> bytes: ...

    def rewrite(self, rows: Iterable[tuple[Cells, Record]]) -> None:
        overwrite_in_pieces(self.path, itertools.chain([self.header()], itertools.starmap(self.line, rows)))


class JsonLinesOutput(TextOutput):
    """A line has the input's fields, and the whole answer as `value`."""

    def __init__(self, path: Path, columns: Columns) -> None:
        super().__init__(path, columns)
        self._names = free_names(_JSON_NAMES, self._own)

    def line(self, cells: Cells, record: Record) -> bytes:
        # Our `agency_error` is written even if empty. Without it, the input's `error` would pass for ours.
        ours = {
            shown: record.get(name) for name, shown in self._names.items() if name in record or shown != name
        }
        line = _LINE_ENDS.sub(lambda mark: json.dumps(mark[0])[1:-1], as_json({**cells, **ours}))
        return f"{fix_surrogates(line)}\n".encode()

    def read(self) -> Iterator[Record]:
        with self.path.open("rb") as file:
            for number, line in enumerate(filter(bytes.strip, file), start=1):
                try:
                    row = json.loads(line)
                except ValueError:
                    if not line.endswith(b"\n") and line.startswith(b"{"):
                        return  # A kill has cut the last row short.
                    row = None
                names = find_names(_JSON_NAMES, row) if isinstance(row, dict) else {}
                if not ("key" in names and "hash" in names and is_hash(row[names["hash"]])):
                    raise self.foreign(f"its row {number}")
                record = {name: row[shown] for name, shown in names.items()}
                if record.get("value") is not None:  # A value beside an error was filled in by a person.
                    record.pop("error", None)
                yield record


class Journal(JsonLinesOutput):
    """Records without the input's cells. Any such file is also an output that a job can resume from."""

    def __init__(self, path: Path, fields: Fields | None = None) -> None:
        super().__init__(path, Columns([], fields or Fields(None)))

    def line(self, cells: Cells, record: Record) -> bytes:
        return super().line({}, record)


class CsvOutput(TextOutput):
    def header(self) -> bytes:
        return csv_line([*(column.name for column in self.columns.own), *self.columns.names.values()])

    def line(self, cells: Cells, record: Record) -> bytes:
        dollars = "" if record["usd"] is None else f"{record['usd']:.10f}".rstrip("0").rstrip(".")
        ours = self.columns.cells(record | {"usd": dollars})
        return csv_line([*(cells.get(column.name) for column in self.columns.own), *ours.values()])

    def read(self) -> Iterator[Record]:
        return self._records(self._rows())

    def _rows(self) -> Iterator[Cells]:
        csv.field_size_limit(_LONGEST_CELL)
        with self.path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            after_key = _AFTER_KEY.search(file.read(_HEADER_CHARACTERS))
            file.seek(0)
            rows = filter(any, csv.reader(file, delimiter=after_key[1] if after_key else ","))
            header = list(map(_unescaped, next(rows, ())))
            if not header:
                return
            # A column with no name or a repeated one was added by a person. It is named by its place.
            header = [
                name if name and name not in header[:place] else f"column {place + 1}"
                for place, name in enumerate(header)
            ]
            hash_name = self._find_names(dict.fromkeys(header))["hash"]
            for number, cells in enumerate(rows, start=1):
                if any(cells[len(header) :]):
                    raise self.foreign(f"its row {number}")
                row = dict(itertools.zip_longest(header, map(_unescaped, cells[: len(header)]), fillvalue=""))
                if is_hash(row[hash_name]) and any(map(_UNDECODED.search, cells)):
                    raise ValueError(f"{self.path} is no longer UTF-8 text. Save it as CSV UTF-8.")
                yield {name: cell or None for name, cell in row.items()}


def csv_line(values: Iterable[object]) -> bytes:
    # Every cell is quoted, so that a spreadsheet which also splits at tabs or semicolons leaves it whole.
    cells = (f"'{text}" if _needs_escape(text) else text for text in map(as_text, values))
    csv.writer(line := io.StringIO(), quoting=csv.QUOTE_ALL).writerow(cells)
    return fix_surrogates(line.getvalue()).encode()


def _needs_escape(text: str) -> bool:
    """Whether a text needs a ' in front. A formula that has one gets another, so reading can remove it."""
    text = text.lstrip("'")
    return bool(_FORMULA.match(text)) and not _SIGNED_NUMBER.fullmatch(text)


def _unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _needs_escape(cell) else cell
