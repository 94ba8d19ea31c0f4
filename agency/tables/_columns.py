"""The output's columns: the input's own, and then "ours", which the job adds, such as `value` and `error`.

If the input has `error`, our column is `agency_error`. If the input has that too, ours gains another prefix.
So a later run finds our column as the one with the most prefixes, even if a person has moved the columns.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from agency.tables._answers import Record
from agency.tables._cells import Column
from agency.tables._fields import Fields

_PREFIX = "agency_"
_ONLY_IN_FILES = ("key", "hash")


class Columns:
    """Lays out rows that have a cell for each field of the answer.

    Attributes:
        own: The input's columns.
        names: The name in the output of each of our columns, by its plain name.
    """

    def __init__(self, own: Sequence[Column], fields: Fields) -> None:
        self.own, self.fields = own, fields
        self.names = free_names(self._types(), [column.name for column in own])

    def ours(self, *, for_file: bool = True) -> list[Column]:
        types = self._types().items()
        return [
            Column(self.names[name], kind) for name, kind in types if for_file or name not in _ONLY_IN_FILES
        ]

    def cells(self, record: Record, *, for_file: bool = True, may_nest: bool = False) -> dict[str, Any]:
        """Return our cells of a row. An empty record gives empty cells."""
        answer = record.get("value")
        cells = record | {field.column: field.cell(answer, may_nest=may_nest) for field in self.fields.all}
        names = self.names.items()
        return {shown: cells.get(name) for name, shown in names if for_file or name not in _ONLY_IN_FILES}

    def _types(self) -> dict[str, Any]:
        values = {field.column: field.type or str for field in self.fields.all}
        return {"key": None, **values, "error": str, "usd": float, "model": str, "hash": str}


def free_names(ours: Iterable[str], taken: Iterable[str]) -> dict[str, str]:
    """Return an unused name for each of our columns. As in SQL, names are compared without letter case."""
    counts: dict[str, int] = {}
    for name in taken:
        plain, count = _without_prefixes(name.strip().casefold())
        counts[plain] = max(counts.get(plain, 0), count + 1)
    return {name: _PREFIX * counts.get(name.casefold(), 0) + name for name in ours}


def find_names(ours: Collection[str], row: Mapping[str, Any]) -> dict[str, str]:
    """Return the name under which an output's row has each of our columns. Missing ones are left out."""
    found: dict[str, str] = {}
    for name in row:
        plain, _ = _without_prefixes(name)
        if plain in ours and len(name) > len(found.get(plain, "")):
            found[plain] = name
    return found


def _without_prefixes(name: str) -> tuple[str, int]:
    count = 0
    while name.startswith(_PREFIX):
        name, count = name.removeprefix(_PREFIX), count + 1
    return name, count
