"""Finding out that a report cannot be saved, before it is paid for."""

import os
import tempfile
from pathlib import Path

from agency.evals._files import check_path


def check_output(path: Path, cases: Path, schema: Path | None) -> None:
    check_path(path)
    if is_same_file(path, cases) or is_same_file(path, schema):
        raise ValueError(f"--out {path} would replace an input.")
    target = Path(os.path.realpath(path))
    if cases.is_dir() and target.is_relative_to(cases.resolve()):
        raise ValueError(f"--out {path} is in the folder of cases, so the next run would take it for a case.")
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise ValueError(f"Cannot write {path}: it is read-only, or not a plain file.")
    try:
        tempfile.TemporaryFile(dir=next(filter(Path.exists, target.parents))).close()
    except OSError as error:
        raise ValueError(f"Cannot write {path}: {error.strerror}.") from None


def is_same_file(path: Path, other: Path | None) -> bool:
    return other is not None and path.exists() and other.exists() and path.samefile(other)
