"""Turning a table's rows, or a folder's documents, into prompts."""

import hashlib
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from agency import Attachment
from agency._util.frames import is_frame
from agency._util.templates import Template
from agency._util.text import fix_surrogates
from agency.messages import MEDIA_TYPES
from agency.tables._cells import Column, TableRow, as_text
from agency.tables._frames import read_dicts, read_frame
from agency.tables._headers import NeededColumns, find_column
from agency.tables._parquet import read_parquet_input
from agency.tables._prompts import RowTemplate, list_columns, render
from agency.tables._text_files import LARGEST_TEXT, read_csv, read_json, read_lines
from agency.tables._workbook_input import read_workbook_input

logger = logging.getLogger("agency.tables")

JSON_LINES = (".jsonl", ".ndjson")

_CSV = (".csv", ".tsv", ".tab", ".txt")
_WORKBOOKS = (".xlsx", ".xlsm")
_OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")
_PARQUET = (".parquet", ".pq")
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")
_BLANK_FIRST_LINES = re.compile(r"\A\s*\n")


@dataclass(frozen=True)
class Row:
    """One item of the input.

    Attributes:
        key: What the output calls it.
        prompt: Its user message.
        file: A file to attach.
        file_hash: The hash of that file's content.
        error: Why it cannot be asked, if it cannot.
        old_key: The key that release 0.2 gave it.
        old_prompt: The prompt that release 0.2 made of it, or None if 0.2 could not read it.
        cells: The input's own values, by column. A column that it lacks is empty. A document has its `name`.
    """

    key: str | int
    prompt: str = ""
    file: Path | None = None
    file_hash: str = ""
    error: str | None = None
    old_key: str | int | None = None
    old_prompt: str | None = None
    cells: dict[str, Any] = field(default_factory=dict)


class Rows:
    """An input's rows, which can be read once."""

    def __init__(self, rows: Iterator[Row], columns: dict[str, Column]) -> None:
        self._rows = rows
        self._columns = columns  # The file's reader fills this dict as it reads.
        self._seen: dict[str, Any] = {}

    def __iter__(self) -> Iterator[Row]:
        for row in self._rows:
            self._seen |= row.cells
            yield row

    @property
    def columns(self) -> list[Column]:
        """The input's columns, in order. They are all known once the rows have been read."""
        names = [name for name in self._columns | self._seen if name in self._seen or not self._seen]
        return [self._columns.get(name) or Column(name) for name in names]


def read_rows(
    source: Any,
    prompt: str,
    *,
    key: str | None = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
    skipped: Collection[Path] = (),
) -> Rows:
    """Return the rows of a path, a frame or a list of dicts, with the template `prompt` filled in.

    A wrong row raises `ValueError` when it is reached. `skipped` are files of a folder that are no input.
    """
    try:
        "".encode(encoding)
    except LookupError:
        raise ValueError(f"There is no text encoding named {encoding!r}.") from None
    template = RowTemplate(prompt)
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if path is not None and not path.exists():
        raise ValueError(f"There is no file or folder {path}.")
    if sheet is not None and (path is None or path.suffix.lower() not in (*_WORKBOOKS, *_OTHER_WORKBOOKS)):
        raise ValueError("A sheet is named, but the input is not a workbook.")
    if path is not None and path.is_dir():
        if path.suffix.lower() in _PARQUET:
            raise ValueError(f"{path} is a folder of Parquet files. Name one of them, or pass a frame.")
        if key is not None:
            raise ValueError("A document's key is its path in the folder, so no other key can be given.")
        return Rows(_documents(path, template, encoding, skipped), {"name": Column("name", str)})

    template.check_names_a_column()
    needed = template.needed
    if key is not None:
        key = str(key)
        needed = replace(needed, names=needed.names | {key})
    columns: dict[str, Column] = {}
    if path is not None:
        rows = _read_file(path, encoding, sheet, needed, columns)
    elif is_frame(source):
        rows = read_frame(source, needed, columns)
    elif isinstance(source, Iterable) and not isinstance(source, Mapping | bytes):
        rows = read_dicts(source)
    else:
        raise TypeError(f"A table is a path, a DataFrame or a list of dicts, not a {type(source).__name__}.")
    return Rows(_table(rows, template, Template("prompt", prompt), key), columns)


def _read_file(
    path: Path, encoding: str, sheet: str | None, needed: NeededColumns, columns: dict[str, Column]
) -> Iterator[TableRow]:
    suffix = path.suffix.lower()
    if suffix in _CSV:
        return read_csv(path, encoding, needed, columns)
    if suffix in (*JSON_LINES, ".json"):
        return read_json(path, encoding)
    if suffix in _WORKBOOKS:
        return read_workbook_input(path, sheet, needed, columns)
    if suffix in _PARQUET:
        return read_parquet_input(path, needed, columns)
    if suffix in _OTHER_WORKBOOKS:
        raise ValueError(f"Cannot read a workbook in the {suffix} format. Save {path} as .xlsx.")
    raise ValueError(
        f"Cannot read {path}. The input is a .csv, .tsv, .jsonl, .json, .xlsx or .parquet file, or a folder."
    )


def _table(
    rows: Iterator[TableRow], template: RowTemplate, old_template: Template, key: str | None
) -> Iterator[Row]:
    for count, row in enumerate(rows, start=1):
        name, prompt = row.number if key is None else _key(row, key), template.fill(row)
        if row.old_values is None:
            yield Row(name, prompt, old_key=name, cells=row.cells)
            continue
        old_prompt = None
        with suppress(ValueError):
            old_prompt = render(old_template, {"row": row.old_values} | row.old_values)
        old_key = count if key is None else row.old_values.get(key)
        yield Row(name, prompt, old_key=old_key, old_prompt=old_prompt, cells=row.cells)


def _key(row: TableRow, key: str) -> str | int:
    value = row.values.get(find_column(key, row.values) or key)
    if isinstance(value, bool | float | list | tuple | dict) or not as_text(value).strip():
        raise ValueError(
            f"{row.place} has no text or whole number as its key {key!r}. {list_columns(row.values)}"
        )
    return int(value) if isinstance(value, int) else fix_surrogates(as_text(value))


def _documents(folder: Path, template: Template, encoding: str, skipped: Collection[Path]) -> Iterator[Row]:
    shows_text = "text" in template.variables()
    _render_document(template, "", "", where="", shows_text=shows_text)
    for path in _files(folder, {each.resolve() for each in skipped}):
        name = fix_surrogates(path.relative_to(folder).as_posix())
        try:
            text, file_hash = _read_document(path, encoding)
        except (OSError, ValueError) as error:
            yield Row(name, error=fix_surrogates(str(error)), cells={"name": name})
            continue
        prompt = _render_document(template, name, text, where=f"{path}: ", shows_text=shows_text)
        old_prompt = _render_document(template, name, text.strip(), where=f"{path}: ", shows_text=shows_text)
        yield Row(
            name,
            prompt,
            path if file_hash else None,
            file_hash,
            old_key=name,
            old_prompt=old_prompt,
            cells={"name": name},
        )


def _files(folder: Path, skipped: Collection[Path]) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=fail):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for link in filter(Path.is_symlink, (Path(parent, name) for name in folders)):
            logger.warning("%s is a link to a folder, so its files are left out.", link)
        for path in (Path(parent, name) for name in sorted(names)):
            is_hidden = path.name.startswith(".") or path.name.lower() in _SYSTEM_FILES
            is_broken_link = not path.exists()
            if not is_hidden and (is_broken_link or (path.is_file() and path.resolve() not in skipped)):
                yield path


def _read_document(path: Path, encoding: str) -> tuple[str, str]:
    """Return a file's text, or else the hash of what is to be attached."""
    if path.suffix.lower() in MEDIA_TYPES:
        return "", hashlib.sha256(Attachment.from_path(path).data).hexdigest()
    if path.stat().st_size > LARGEST_TEXT:
        raise ValueError(f"{path} is larger than {LARGEST_TEXT // 2**20} MiB.")
    if not (text := _BLANK_FIRST_LINES.sub("", "".join(read_lines(path, encoding))).rstrip()):
        raise ValueError(f"{path} is empty.")
    return text, ""


def _render_document(template: Template, name: str, text: str, *, where: str, shows_text: bool) -> str:
    try:
        prompt = render(template, {"name": name, "text": text})
    except ValueError as error:
        raise ValueError(f"{where}{error} A document has: name, text.") from None
    return prompt if shows_text or not text else f"{prompt}\n\n{text}"
