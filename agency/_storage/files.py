"""Versioned JSON files, and writing a file so that a crash leaves the old one or the new.

A function that takes `folder`, an open folder's descriptor, reads its `path` as relative to that folder.
"""

import errno
import json
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agency._storage.private import make_private_folder
from agency.errors import FormatError, newer_format

# A file that may be written, but whose folder may not be, or that is itself a mount point.
_CANNOT_REPLACE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)
_BINARY = getattr(os, "O_BINARY", 0)  # Only Windows has this flag, and only Windows lacks the next two.
# Without O_NONBLOCK, opening a pipe waits for its other end.
_NO_LINK_OR_WAIT = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


def write_atomically(path: str | os.PathLike[str], text: str) -> None:
    """Write a store's file. Only its owner can read a new one, and an existing one keeps its mode."""
    target = Path(path).resolve()
    make_private_folder(target.parent)
    old = _attributes_of(target) if target.is_file() else None
    _replace(target, [text.encode("utf-8", "backslashreplace")], old, new_mode=0o600)


def overwrite(path: Path, data: bytes) -> None:
    """Like `write_regular`, but it follows links, makes folders, and writes to a pipe or a device too."""
    if path.exists() and not path.is_file():  # Such as /dev/stdout.
        path.write_bytes(data)
    else:
        write_regular(_resolve_and_make_folder(path), data)


def overwrite_in_pieces(path: Path, pieces: Iterable[bytes]) -> None:
    """Like `overwrite`, for a regular file that may not fit in memory. Its folder must be writable."""
    target = _resolve_and_make_folder(path)
    _replace(target, pieces, _attributes_if_writable(target, None))


def append(path: Path, data: bytes) -> None:
    """Like `overwrite`, but add to the end of a regular file."""
    write_regular(_resolve_and_make_folder(path), data, appending=True)


def write_regular(path: Path, data: bytes, *, appending: bool = False, folder: int | None = None) -> None:
    """Write a user's file, whole or not at all. A path that ends in a symbolic link is refused.

    The file keeps its hard links, its mode and, if allowed, its owner.
    """
    old = _attributes_if_writable(path, folder)
    if old is None:
        _replace(path, [data], None, folder=folder)
    elif appending:
        with open_regular(path, os.O_WRONLY | os.O_APPEND, folder) as file:
            _append(file, data)
    elif old.status.st_nlink > 1:
        _write_in_place(path, data, folder)
    else:
        try:
            _replace(path, [data], old, folder=folder)
        except OSError as error:
            if error.errno not in _CANNOT_REPLACE:
                raise
            _write_in_place(path, data, folder)


@contextmanager
def open_regular(path: Path, flags: int, folder: int | None = None) -> Iterator[int]:
    """Yield a file's descriptor. A symbolic link, a folder, a pipe or a device raises `OSError`."""
    file = os.open(path, flags | _NO_LINK_OR_WAIT | _BINARY, dir_fd=folder)
    try:
        mode = os.fstat(file).st_mode
        if not stat.S_ISREG(mode):
            raise OSError(errno.EINVAL, "Is a directory" if stat.S_ISDIR(mode) else "Not a regular file")
        yield file
    finally:
        os.close(file)


def _resolve_and_make_folder(path: Path) -> Path:
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


@dataclass(frozen=True)
class _Attributes:
    """What a new file takes over from the file that it replaces."""

    status: os.stat_result
    extended: dict[str, bytes]


def _attributes_if_writable(path: Path, folder: int | None) -> _Attributes | None:
    """Return None for a missing file, and raise for a read-only one, which a rename would replace."""
    try:
        with open_regular(path, os.O_WRONLY, folder) as file:
            return _attributes_of(file)
    except FileNotFoundError:
        return None


def _attributes_of(file: Path | int) -> _Attributes:
    extended = {}
    if hasattr(os, "listxattr"):
        with suppress(OSError):  # The file system may have no extended attributes.
            for name in os.listxattr(file):
                with suppress(OSError):
                    extended[name] = os.getxattr(file, name)
    return _Attributes(os.stat(file), extended)


def _set_attributes(file: int, old: _Attributes) -> None:
    for owner, group in ((-1, old.status.st_gid), (old.status.st_uid, -1)):
        with suppress(OSError):
            os.fchown(file, owner, group)
    for name, value in old.extended.items():
        with suppress(OSError):
            os.setxattr(file, name, value)
    os.fchmod(file, old.status.st_mode & 0o777)


def _replace(
    path: Path,
    pieces: Iterable[bytes],
    old: _Attributes | None,
    *,
    new_mode: int = 0o666,
    folder: int | None = None,
) -> None:
    """Write a draft beside the file, and rename it. `new_mode` applies if there is no `old` file."""
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")  # The file's own name may leave no room.
    mode = new_mode if old is None else 0o600  # The old file may be private, so its draft starts private.
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode, dir_fd=folder)) as file:
            file.writelines(pieces)
            file.flush()
            if old is not None and os.name == "posix":
                _set_attributes(file.fileno(), old)
            os.fsync(file.fileno())
        os.replace(draft, path, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)


def _write_in_place(path: Path, data: bytes, folder: int | None) -> None:
    with open_regular(path, os.O_WRONLY, folder) as file:
        # The file grows first, so that a full disk shows before anything is overwritten.
        _append(file, data[os.fstat(file).st_size :])
        os.lseek(file, 0, os.SEEK_SET)
        _write_all(file, data)
        os.ftruncate(file, len(data))


def _append(file: int, data: bytes) -> None:
    size = os.lseek(file, 0, os.SEEK_END)
    try:
        _write_all(file, data)
    except OSError:
        os.ftruncate(file, size)
        raise


def _write_all(file: int, data: bytes) -> None:
    while data:
        data = data[os.write(file, data) :]


def write_document(path: str | os.PathLike[str], kind: str, version: int, fields: Mapping[str, Any]) -> None:
    document = {"format": kind, "version": version, **fields}
    write_atomically(path, json.dumps(document, ensure_ascii=False, indent=1) + "\n")


def read_document(path: str | os.PathLike[str], kind: str, version: int, expected: str) -> dict[str, Any]:
    """Read what `write_document` wrote, in a version up to this one. `expected` names the kind of file."""
    try:
        document = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is damaged: it is not JSON ({error}).") from None
    if not isinstance(document, dict) or document.get("format") != kind:
        raise FormatError(f"{path} is not {expected}.")
    found = document.get("version")
    if isinstance(found, int) and found > version:
        raise newer_format(path, found, version)
    if found not in range(1, version + 1):
        raise FormatError(f"{path} is damaged: its version is missing or wrong.")
    return document
