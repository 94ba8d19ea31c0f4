"""A folder that programs see as /home/user, and the few shell commands that work in it."""

import io
import logging
import os
import posixpath
import re
import shlex
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from agency import ToolError
from agency.tools import Files
from agency.tools.files import no_links
from agency.tools.files.protected import Guard

logger = logging.getLogger(__name__)

HOME = "/home/user"
_UPLOADS = "uploads"
_LARGEST_UPLOAD = 100 * 2**20
_COMMANDS = "cd, ls, mkdir, mv, pwd, rm, tree"


class Workspace(Files):
    def __init__(self, root: str | os.PathLike[str] | None, *, allow_protected: bool = False) -> None:
        if root is None:
            root = tempfile.mkdtemp(prefix="agency-")
            weakref.finalize(self, _remove_temporary, root, os.getpid())
        super().__init__(root, allow_protected=allow_protected)

    def refuse_inside(self, files: Iterable[str | os.PathLike[str]]) -> None:
        for file in files:
            path = Path(file).expanduser().resolve()
            if path.is_relative_to(self._root) and self._guard().may_read(path):
                raise ValueError(f"A program could change {file}, which is in the workspace. Choose another.")

    def temporary_copy(self) -> "Workspace":
        copy = Workspace(None, allow_protected=self._allow_protected)
        guard = self._guard()

        def hidden(folder: str, names: Iterable[str]) -> Sequence[str]:
            return [name for name in names if not guard.may_read(Path(folder, name))]

        shutil.copytree(self._root, copy._root, symlinks=True, ignore=hidden, dirs_exist_ok=True)
        copy._root.chmod(0o700)  # `copytree` has given the temporary folder the workspace's mode.
        return copy

    @property
    def root(self) -> Path:
        return self._root

    def files(self, path: str, *, uploads: bool = False) -> Sequence[str]:
        """Return a file's path, or a folder's files that are not hidden. `uploads` adds the zip archives."""
        with self._using(path, "read") as target:
            if not target.is_dir():
                return [path]
        names = [posixpath.normpath(f"{path}/{name}") for name in self._tree(path) if not name.endswith("/")]
        return [name for name in names if uploads or not fnmatchcase(name, f"{_UPLOADS}/*.zip")]

    def has(self, path: str) -> bool:
        with self._using(path, "read") as target:
            return target.exists()

    def documents(self) -> dict[str, str]:
        """Return the text of each file that is not hidden, by its path."""
        texts, guard = {}, self._guard()
        for name in self.files("."):
            try:
                texts[name] = self._read(name, guard)
            except ToolError as error:
                logger.warning("A document cannot be searched: %s", error)
        return texts

    def read_bytes(self, path: str, limit: int, guard: Guard | None = None) -> bytes:
        with self._using(path, "read", guard) as file:
            return no_links.read(file, limit)

    def create(self, stem: str, suffix: str, data: bytes, *, reuse: bool = False) -> str:
        """Write a new file, and return its path. If the name is taken, a number is added to the stem.

        With `reuse`, a file of such a name that already has this data is returned in place of a new one.
        """
        name, number, guard = f"{stem}{suffix}", 1, self._guard()
        while True:
            with self._using(name, "write", guard) as file:
                if not file.exists():
                    no_links.write(file, data, appending=False)
                    return name
                if reuse and file.is_file() and no_links.read(file, len(data) + 1) == data:
                    return name
            number += 1
            name = f"{stem}-{number}{suffix}"

    def upload(self, path: str) -> str:
        """Zip a file, or a folder without its hidden files. Return the path of the new archive."""
        data, room, guard = io.BytesIO(), _LARGEST_UPLOAD, self._guard()
        with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
            for name in self.files(path):
                content = self.read_bytes(name, room + 1, guard)
                if (room := room - len(content)) < 0:
                    raise ToolError(f"{path} holds more than 100 MiB.")
                archive.writestr(posixpath.relpath(name, posixpath.dirname(path) or "."), content)
        stem = "workspace" if path == "." else posixpath.basename(path)
        return self.create(f"{_UPLOADS}/{stem}", ".zip", data.getvalue())

    def shell(self, command: str, directory: str) -> tuple[str, str]:
        """Run one command. Return what it printed, and the working directory after it."""
        name, *words = _split(command)
        paths = [locate(word, directory) for word in words if not word.startswith("-")]
        match name, paths:
            case "pwd", []:
                return _absolute(directory), directory
            case "cd", [] | [_]:
                directory = paths[0] if paths else "."
                self.list(directory)  # Raises unless it is a folder.
                return _absolute(directory), directory
            case "ls", _:
                return "\n".join(map(self._entries, paths or [directory])), directory
            case "tree", [] | [_]:
                return "\n".join(self._tree(paths[0] if paths else directory)) or "No files.", directory
            case "mkdir", [_, *_]:
                for path in paths:
                    with self._using(path, "write") as folder, no_links.pinned(folder, make=True):
                        pass
            case "mv", [source, target]:
                self._move(source, target)
            case "rm", [_, *_]:
                is_recursive = any(re.fullmatch(r"--recursive|-\w*[rR]\w*", word) for word in words)
                for path in paths:
                    self._remove(path, folders=is_recursive)
            case _:
                raise ToolError(
                    f"Cannot run {command!r}. Use one of {_COMMANDS}, with the paths that it needs."
                )
        return "Done.", directory

    def _entries(self, path: str) -> str:
        with self._using(path, "read") as target:
            if target.is_file():
                return target.name
        return self.list(path)

    def _tree(self, path: str) -> list[str]:
        self.list(path)  # Raises unless it is a folder.
        names, guard = [], self._guard()
        with self._using(path, "read") as top:
            for parent, folders, files in os.walk(top):
                for found in (folders, files):
                    found[:] = [n for n in found if not n.startswith(".") and guard.may_read(Path(parent, n))]
                prefix = Path(parent).relative_to(top)
                names += [f"{(prefix / folder).as_posix()}/" for folder in folders]
                names += [(prefix / file).as_posix() for file in files]
        return sorted(names)

    def _entry(self, path: str) -> Path:
        """Return a file, folder or link that may be moved or removed, and never what a link leads to."""
        if path == ".":
            raise ToolError("The workspace itself cannot be moved or removed.")
        parent, name = posixpath.split(path)
        with self._using(parent, "read") as folder:
            try:
                self._guard().check(self._root / path, "remove")
            except PermissionError as error:
                raise ToolError(f"{path}: {error.strerror}.") from None
            if not os.path.lexists(folder / name):
                raise ToolError(f"There is no {path}.")
            return folder / name

    def _move(self, source: str, target: str) -> None:
        entry = self._entry(source)
        with self._using(target, "write") as place:
            destination = place / entry.name if place.is_dir() else place
            self._guard().check(destination, "remove")
            if os.path.lexists(destination):
                raise ToolError(f"{destination.name} is already there. Remove it first.")
            with no_links.pinned(entry.parent) as old, no_links.pinned(destination.parent) as new:
                (old / entry.name).rename(new / destination.name)

    def _remove(self, path: str, *, folders: bool) -> None:
        name = self._entry(path).name
        with self._using(posixpath.dirname(path), "read") as parent, no_links.pinned(parent) as folder:
            entry = folder / name
            if entry.is_symlink() or not entry.is_dir():
                entry.unlink()
            elif folders:
                shutil.rmtree(entry)
            else:
                raise ToolError(f"{path} is a folder. Use rm -r.")


def _remove_temporary(root: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child leaves its parent's folder alone.
        shutil.rmtree(root, ignore_errors=True)


def locate(path: str, directory: str) -> str:
    """Turn a path as a program writes it into one that is relative to the workspace."""
    path = path.strip()
    if path == "~" or path.startswith("~/"):
        path = HOME + path[1:]
    absolute = posixpath.normpath(posixpath.join(HOME, directory, path))
    if not f"{absolute}/".startswith(f"{HOME}/"):
        raise ToolError(f"{path} is outside the workspace, which is {HOME}.")
    return posixpath.relpath(absolute, HOME)


def _absolute(directory: str) -> str:
    return posixpath.normpath(posixpath.join(HOME, directory))


def _split(command: str) -> list[str]:
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        words = list(lexer)
    except ValueError as error:
        raise ToolError(f"Cannot read the command: {error}.") from None
    if not words or "\n" in command.strip() or any(not word.strip("();<>|&") for word in words):
        raise ToolError(f"Give one command, with no pipes or redirection: {_COMMANDS}.")
    return words
