"""The output file, which is also the record of what is done. Each row ends with a hash of what was asked."""

import filecmp
import glob
import itertools
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from agency.tables._answers import Record
from agency.tables._cells import as_text
from agency.tables._columns import Columns, find_names

Cells = Mapping[str, Any]

_HASH = re.compile(r"[0-9a-f]{32}")
_NEEDED = {"key", "error", "usd", "hash"}  # Release 0.2 wrote no `model`.


class Output(ABC):
    """An output in some format."""

    def __init__(self, path: Path, columns: Columns) -> None:
        self.path, self.columns = path, columns
        self._own = {column.name for column in columns.own}

    @abstractmethod
    def read(self) -> Iterator[Record]:
        """Yield the records of an earlier run, from a file that exists."""

    @abstractmethod
    def rewrite(self, rows: Iterable[tuple[Cells, Record]]) -> None:
        """Replace the file, whole or not at all."""

    def check(self, rows: int) -> None:  # noqa: B027
        """Raise if this many rows cannot be written."""

    def foreign(self, part: str) -> ValueError:
        return ValueError(
            f"{self.path} exists, and {part} is not as agency map writes it. Mend it, or name another output."
        )

    def _records(self, rows: Iterable[Cells]) -> Iterator[Record]:
        """Yield the records of rows that have a cell for each field of the answer."""
        names: dict[str, str] = {}
        rows = iter(rows)
        for number, row in enumerate(rows, start=1):
            names = names or self._find_names(row)
            if is_hash(row[names["hash"]]):
                yield self._record({name: row[shown] for name, shown in names.items()})
            elif next(rows, None) is not None:  # A last row may be cut by a kill, or a person's totals.
                raise self.foreign(f"its row {number}")

    def _find_names(self, row: Cells) -> dict[str, str]:
        names = find_names(self.columns.names, row)
        if not set(names) >= _NEEDED:
            raise self.foreign("its header")
        # If a person has deleted one of our columns, the input's column of that name must not stand in.
        before_ours = list(row)[: list(row).index(names["key"])]
        if any(shown in self._own and shown in before_ours for shown in names.values()):
            raise self.foreign("its header")
        return names

    def _record(self, cells: Cells) -> Record:
        fields = self.columns.fields
        record = {"key": as_text(cells["key"]), "usd": _dollars(cells["usd"]), "hash": cells["hash"]}
        if "model" in cells:
            record["model"] = as_text(cells["model"]) or None
        values = [cells.get(field.column) for field in fields.all]
        is_blank = all(value in (None, "") for value in values)
        if cells["error"] and is_blank:  # A value beside an error was filled in by a person.
            return record | {"error": cells["error"]}
        if any(field.column not in cells for field in fields.all):
            return record  # The file is for another schema, or else a person has deleted a column.
        if is_blank and not fields.may_be_blank():
            return record | {"error": "The answer was deleted."}
        return record | {"value": fields.answer(values)}


def is_hash(cell: object) -> bool:
    return isinstance(cell, str) and _HASH.fullmatch(cell) is not None


def own_files(out: Path) -> list[Path]:
    """Return the output and its backups, which are no input even if they are in the input's folder."""
    return [out, *out.parent.glob(f"{glob.escape(out.stem)}.old-*.*")]


def new_backup(out: Path, suffix: str) -> Path:
    """Make an empty private file with the next free name."""
    names = (out.with_name(f"{out.stem}.old-{number}{suffix}") for number in itertools.count(1))
    backup = next(name for name in names if not os.path.lexists(name))
    backup.touch(mode=0o600, exist_ok=False)
    return backup


def back_up(file: Path, out: Path) -> Path:
    """Back up the output or its journal, unless an equal backup exists. Return the backup."""
    backups = filter(Path.is_file, own_files(out)[1:])
    equal = (backup for backup in backups if filecmp.cmp(file, backup, shallow=False))
    return next(equal, None) or shutil.copyfile(file, new_backup(out, file.suffix))


def _dollars(cell: object) -> float | None:
    try:
        return float(as_text(cell).replace(",", "."))  # A spreadsheet may have saved a decimal comma.
    except ValueError:
        return None
