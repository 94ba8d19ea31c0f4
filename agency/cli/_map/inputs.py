"""Turning a table's rows, or a folder's documents, into prompts."""

import hashlib
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agency import Attachment
from agency._util.templates import Template
from agency._util.text import fix_surrogates
from agency.cli._map.tables import LARGEST_TEXT, read_csv, read_json_lines, read_lines
from agency.messages import MEDIA_TYPES

JSON_LINES = (".jsonl", ".ndjson")

_CSV = (".csv", ".tsv", ".tab", ".txt")
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")
_ROW = "row"


@dataclass(frozen=True)
class Row:
    """One item of the input.

    Attributes:
        key: What the output calls it.
        prompt: Its user message.
        file: A file to attach.
        file_hash: The hash of that file's content.
        error: Why it cannot be asked, if it cannot.
    """

    key: str | int
    prompt: str = ""
    file: Path | None = None
    file_hash: str = ""
    error: str | None = None


def read_rows(
    path: Path, source: str, *, key: str | None, encoding: str, skipped: Collection[Path]
) -> Iterator[Row]:
    """Yield the rows of an input, with the template in `source` filled in. Raise at one that is wrong."""
    try:
        "".encode(encoding)
    except LookupError:
        raise ValueError(f"There is no text encoding named {encoding!r}.") from None
    template = Template("--prompt", source)
    if path.is_dir():
        if key is not None:
            raise ValueError("A document's key is its path in the folder, so --key cannot be given.")
        return _documents(path, template, encoding, skipped)
    if not path.exists():
        raise ValueError(f"There is no file or folder {path}.")
    if not template.variables():
        raise ValueError(
            "--prompt names no column, so every row would get the same. Write one as {{ name }}."
        )
    if path.suffix.lower() in (*JSON_LINES, ".json"):
        return _table(path, read_json_lines(path, encoding), template, key)
    if path.suffix.lower() not in _CSV:
        raise ValueError(f"Cannot read {path}. The input is a .csv, .tsv or .jsonl file, or a folder.")
    needed = (template.variables() - {_ROW}) | template.fields_of(_ROW) | ({key} if key else set())
    return _table(path, read_csv(path, encoding, needed), template, key)


def _table(
    path: Path, rows: Iterator[tuple[int, dict[str, Any]]], template: Template, key: str | None
) -> Iterator[Row]:
    for number, (line, row) in enumerate(rows, start=1):
        name = number if key is None else row.get(key)
        if isinstance(name, bool) or not isinstance(name, str | int) or name == "":
            raise ValueError(
                f"{path}, line {line} has no text or whole number as its --key {key!r}. {_columns(row)}"
            )
        try:
            prompt = _render(template, {_ROW: row} | row)
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error} {_columns(row)}") from None
        yield Row(name if isinstance(name, int) else fix_surrogates(name), prompt)


def _documents(folder: Path, template: Template, encoding: str, skipped: Collection[Path]) -> Iterator[Row]:
    _render_document(template, "", "", where="")
    shows_text = "text" in template.variables()
    for path in _files(folder, {each.resolve() for each in skipped}):
        name = fix_surrogates(path.relative_to(folder).as_posix())
        try:
            text, file_hash = _read_document(path, encoding)
        except (OSError, ValueError) as error:
            yield Row(name, error=fix_surrogates(str(error)))
            continue
        prompt = _render_document(template, name, text, where=f"{path}: ")
        prompt = prompt if shows_text or not text else f"{prompt}\n\n{text}"
        yield Row(name, prompt, path if file_hash else None, file_hash)


def _files(folder: Path, skipped: Collection[Path]) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=fail):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(parent, name) for name in sorted(names)):
            is_hidden = path.name.startswith(".") or path.name.lower() in _SYSTEM_FILES
            if not is_hidden and path.is_file() and path.resolve() not in skipped:
                yield path


def _read_document(path: Path, encoding: str) -> tuple[str, str]:
    """Return a file's text, or else the hash of what is to be attached."""
    if path.suffix.lower() in MEDIA_TYPES:
        return "", hashlib.sha256(Attachment.from_path(path).data).hexdigest()
    if path.stat().st_size > LARGEST_TEXT:
        raise ValueError(f"{path} is larger than {LARGEST_TEXT // 2**20} MiB.")
    if not (text := "".join(read_lines(path, encoding)).strip()):
        raise ValueError(f"{path} is empty.")
    return text, ""


def _render_document(template: Template, name: str, text: str, *, where: str) -> str:
    try:
        return _render(template, {"name": name, "text": text})
    except ValueError as error:
        raise ValueError(f"{where}{error} A document has: name, text.") from None


def _render(template: Template, data: Mapping[str, Any]) -> str:
    try:
        return fix_surrogates(template.render(data))
    except (ValueError, TypeError, ArithmeticError) as error:
        raise ValueError(f"{str(error).rstrip('.')}.") from None


def _columns(row: Mapping[str, Any]) -> str:
    return f"The columns are: {', '.join(map(repr, row))}."
