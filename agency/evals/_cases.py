"""Reading the cases, and giving each an identity."""

import hashlib
import json
import logging
import os
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from agency import Attachment
from agency._util.text import digest
from agency.evals._records import Case
from agency.tables._cells import as_json, as_text
from agency.tables._inputs import Row, read_rows

logger = logging.getLogger("agency.evals")


class Cells(dict[str, Any]):
    """The `case` that a score gets: a row's values. A judge also reads what the agent was asked."""

    asked: tuple[str, list[Attachment]]


class ReadCases(list[tuple[Case, Row]]):
    """Cases that have been read. `evaluate` takes them too, so that a command can first check them."""


def read_cases(source: Any, prompt: str, *, limit: int | None = None, **reading: Any) -> ReadCases:
    """Return the distinct cases. Any that cannot be read raises here, before money is spent."""
    if isinstance(source, ReadCases):
        return source
    is_folder = isinstance(source, str | os.PathLike) and Path(source).is_dir()
    rows: dict[str, Row] = {}
    copies: Counter[str] = Counter()
    for row in islice(read_rows(source, prompt, **reading), limit):
        if row.error is not None:
            raise ValueError(row.error)
        # Cells are compared as texts, so that a table keeps its cases when it is saved in another format.
        texts = {name: text for name, cell in row.cells.items() if (text := as_text(cell))}
        content = hashlib.sha256(Path(source, str(row.key)).read_bytes()).hexdigest() if is_folder else ""
        identity = digest(json.dumps(texts, sort_keys=True), content)
        rows.setdefault(identity, row)
        copies[identity] += 1
    if not rows:
        raise ValueError("There are no cases.")
    if left_out := copies.total() - len(rows):
        logger.warning(
            "Rows left out, as copies of other rows: %d. To ask a case again, use repeats.", left_out
        )
    return ReadCases(
        (Case(id=id_, key=row.key, prompt=row.prompt, cells=_plain(row), copies=copies[id_]), row)
        for id_, row in rows.items()
    )


def ids_today(earlier: Sequence[Case], today: Sequence[Case]) -> dict[str, str]:
    """Return, by the id of each earlier case, its id today. That differs if the table has gained a column."""
    ids = {case.id: case.id for case in earlier}
    columns = {name for case in earlier for name in case.cells}
    if not columns < {name for case in today for name in case.cells}:
        return ids

    def old_cells(case: Case) -> tuple[str, ...]:
        return tuple(as_text(case.cells.get(name)) for name in columns)

    # Two cases that only a new column tells apart are both new.
    counts = Counter(map(old_cells, today))
    found = {cells: case.id for case in today if counts[cells := old_cells(case)] == 1}
    return {case.id: found.get(old_cells(case), case.id) for case in earlier}


def cells_of(row: Row) -> Cells:
    cells = Cells(row.cells)
    cells.asked = (row.prompt, [] if row.file is None else [Attachment.from_path(row.file)])
    return cells


def _plain(row: Row) -> Any:
    return json.loads(as_json(row.cells), parse_constant=str)


def answer_as_json(value: object) -> Any:
    """Return any answer as JSON values. What has no such form becomes its text."""
    from pydantic_core import to_json

    try:
        return json.loads(to_json(value, by_alias=False, fallback=str), parse_constant=str)
    except ValueError:  # Such as bytes that are no text, or a list that holds itself.
        return str(value)
