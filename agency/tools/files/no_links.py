"""Reading and writing a resolved path without following a symbolic link.

Isolated code can replace any part of a path with a link after `Files` has checked it. So on Linux each part
is opened with O_NOFOLLOW, through the descriptor of the folder above it. Other systems have neither O_PATH
nor isolated code, and use the path as it is.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from agency._storage.files import open_regular, write_regular

_HAS_O_PATH = hasattr(os, "O_PATH")


def real_path(path: Path) -> Path:
    """Like `Path.resolve`, which before Python 3.13 raises an error for a loop of links."""
    return Path(os.path.realpath(path))


def read(path: Path, limit: int) -> bytes:
    """Return up to `limit` bytes from the start of a file."""
    with reading(path) as file:
        return file.read(limit)


@contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    with (
        _locate(path) as (folder, name),
        open_regular(name, os.O_RDONLY, folder) as descriptor,
        open(descriptor, "rb", closefd=False) as file,
    ):
        yield file


def entries(path: Path) -> list[str]:
    """Return the names in a folder. A folder's name ends in a slash."""
    if not _HAS_O_PATH:
        return _names(path)
    with _open_folder(path) as folder:
        readable = os.open(".", os.O_RDONLY, dir_fd=folder)
        try:
            return _names(readable)
        finally:
            os.close(readable)


def write(path: Path, data: bytes, *, appending: bool) -> None:
    """Write a file as `write_regular` does, making its folders if need be."""
    with _locate(path, make_folder=True) as (folder, name):
        write_regular(name, data, appending=appending, folder=folder)


@contextmanager
def pinned(folder: Path, *, make: bool = False) -> Iterator[Path]:
    """Yield a path that leads to this very folder, whatever is renamed or linked meanwhile."""
    if not _HAS_O_PATH:
        if make:
            folder.mkdir(parents=True, exist_ok=True)
        yield folder
        return
    with _open_folder(folder, make=make) as descriptor:
        yield Path(f"/proc/self/fd/{descriptor}")


def _names(folder: Path | int) -> list[str]:
    with os.scandir(folder) as found:
        return [entry.name + "/" * entry.is_dir(follow_symlinks=False) for entry in found]


@contextmanager
def _locate(path: Path, *, make_folder: bool = False) -> Iterator[tuple[int | None, Path]]:
    """Yield the descriptor of a file's folder and the file's name. Without O_PATH: None and the path."""
    if _HAS_O_PATH:
        with _open_folder(path.parent, make=make_folder) as folder:
            yield folder, Path(path.name)
    else:
        if make_folder:
            path.parent.mkdir(parents=True, exist_ok=True)
        yield None, path


@contextmanager
def _open_folder(path: Path, *, make: bool = False) -> Iterator[int]:
    flags = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
    folder = os.open(path.anchor, flags)
    try:
        for name in path.parts[1:]:
            if make and not os.access(name, os.F_OK, dir_fd=folder, follow_symlinks=False):
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
            parent, folder = folder, os.open(name, flags, dir_fd=folder)
            os.close(parent)
        yield folder
    finally:
        os.close(folder)
