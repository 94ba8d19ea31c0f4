"""The parts of a workspace that confined tools leave alone.

`.env` files, `.agency` and a Git config with credentials are hidden: they can be neither read nor changed.
`.git` and MCP configs are read-only, since their hooks and commands run outside any confinement. Only names
below the workspace count.
The Python and the packages that this program runs from are read-only too, as is the project's `.venv`.
"""

import errno
import os
import re
import unicodedata
from collections.abc import Container, Sequence
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Literal

from agency.tools.code.installed import installed_in, is_environment, venvs_in
from agency.tools.files import no_links
from agency.tools.files.git_config import without_credentials

Use = Literal["read", "write", "remove"]  # To move something is to remove it from its place.

SET_ASIDE = ".blocked"  # Added to the name of something protected that isolated code has made.

# The commands of an MCP config run outside any confinement too. An mcp.json counts in any folder, since
# `.vscode` or `.cursor` could be made a link to that folder.
_READ_ONLY = (".git", ".mcp.json", "mcp.json")
_HIDDEN = re.compile(rf"\.env(\..*)?|\.agency({re.escape(SET_ASIDE)}.*)?", re.DOTALL)
_TEMPLATE = re.compile(r"\.env(\..*)?\.(example|sample|template|dist)")
_LONGEST_PATH = 4096


class Level(IntEnum):
    OPEN = 0
    READ_ONLY = 1
    HIDDEN = 2


def level_of(path: Path) -> Level:
    """Return the protection that the last part of a path has by its name."""
    name = _canonical(path.name)
    if name in _READ_ONLY:
        return Level.READ_ONLY
    if name == "config" and ".git" in map(_canonical, path.parts):
        return Level.OPEN if without_credentials(path) is None else Level.HIDDEN
    if not _HIDDEN.fullmatch(name) or _TEMPLATE.fullmatch(name):
        return Level.OPEN
    if name.startswith(".env") and not os.path.islink(path):
        return Level.OPEN if is_environment(path) else Level.HIDDEN
    return Level.HIDDEN


def _canonical(name: str) -> str:
    """macOS and Windows ignore case, macOS some invisible characters, and Windows a stream or a last dot."""
    if not name.isascii():
        name = "".join(character for character in name if unicodedata.category(character) != "Cf")
    return name.casefold().partition(":")[0].rstrip(". ")


def target_of(path: Path) -> Path | None:
    """Return what a protected link stands for, or the repository that a `.git` file names."""
    if os.path.islink(path):
        return no_links.real_path(path)
    if _canonical(path.name) == ".git" and os.path.isfile(path):
        with suppress(OSError, ValueError):
            text = os.fsdecode(no_links.read(path, _LONGEST_PATH))
            if text.startswith("gitdir:"):
                return no_links.real_path(path.parent / text.removeprefix("gitdir:").strip())
    return None


def find(top: Path, *, skip: Container[str] = ()) -> dict[Path, Level]:
    """Return the paths below a folder that have a protected name, and the folders that cannot be read."""
    found: dict[Path, Level] = {}
    folders = [str(top)]
    while folders:
        folder = folders.pop()
        try:
            protected, others = _list(folder)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:  # Code could lock a folder to keep its `.env` from being found, and unlock it later.
            found[Path(folder)] = Level.HIDDEN
            continue
        found |= protected
        folders += [other for other in others if other not in skip]
    return found


def _list(folder: str) -> tuple[dict[Path, Level], list[str]]:
    """Return a folder's protected entries, and its other folders."""
    protected, others = {}, []
    with os.scandir(folder) as entries:
        if not os.access(folder, os.X_OK):  # Its names can be read, but nothing can be done with them.
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        for entry in entries:
            if entry.name.lower().startswith((".", "mcp.json")) and (level := level_of(Path(entry))):
                protected[Path(entry)] = level
            elif entry.is_dir(follow_symlinks=False):
                others.append(entry.path)
    return protected, others


class Guard:
    """Checks paths in a workspace. It caches each folder's entries, so make a new one for each tool call."""

    def __init__(self, root: Path, *, allow_protected: bool) -> None:
        self._root = root
        self._allow_protected = allow_protected
        self._targets: dict[Path, list[tuple[Path, Level]]] = {}
        self._hidden: dict[Path, set[Path]] = {}

    def check(self, path: Path, use: Use) -> None:
        """Raise `PermissionError` if a path, or what it leads to, is protected from this use."""
        if self._allow_protected:
            return
        real = no_links.real_path(path)
        level = max(self._level(Path(os.path.normpath(path)), use), self._level(real, use))
        if level is Level.HIDDEN or (level is Level.READ_ONLY and use != "read"):
            raise PermissionError(errno.EACCES, "It is protected")
        if use == "remove" and not os.path.islink(path) and find(real):
            raise PermissionError(errno.EACCES, "It holds something that is protected")

    def may_read(self, path: Path) -> bool:
        return self._allows(path, "read")

    def may_write(self, path: Path) -> bool:
        return self._allows(path, "write")

    def _allows(self, path: Path, use: Use) -> bool:
        try:
            self.check(path, use)
        except PermissionError:
            return False
        return True

    def readable(self, folder: Path, names: Sequence[str]) -> list[str]:
        """Return the names in a real, readable folder that are not hidden. A link counts by its own name.

        It is for a walk of many files, where `may_read` would look at the folders above each of them.
        """
        if self._allow_protected:
            return list(names)
        targets = self._hidden_targets(folder)
        suspects = [name for name in names if _canonical(name).startswith((".", "config"))]
        hidden = {name for name in suspects if level_of(folder / name) is Level.HIDDEN}
        return [
            name
            for name in names
            if name not in hidden and not (targets and _folded(folder / name) in targets)
        ]

    def _hidden_targets(self, folder: Path) -> set[Path]:
        """Return what the hidden links in a folder, and in those above it, stand for."""
        if folder not in self._hidden:
            above = set() if folder == self._root else self._hidden_targets(folder.parent)
            self._hidden[folder] = above | {
                path for path, level in self._targets_in(folder) if level is Level.HIDDEN
            }
        return self._hidden[folder]

    def _level(self, path: Path, use: Use) -> Level:
        if not path.is_relative_to(self._root):
            return Level.OPEN  # Each tool has its own way to stay inside.
        levels, folder, folded = [Level.OPEN], self._root, _folded(path)
        for name in path.relative_to(self._root).parts:
            for target, level in self._targets_in(folder):
                if folded.is_relative_to(target) or (use == "remove" and target.is_relative_to(folded)):
                    levels.append(level)
            folder /= name
            levels.append(level_of(folder))
        return max(levels)

    def _targets_in(self, folder: Path) -> list[tuple[Path, Level]]:
        if folder not in self._targets:
            installed = [*installed_in(folder), *venvs_in(folder)] if folder == self._root else []
            self._targets[folder] = [(_folded(path), Level.READ_ONLY) for path in installed]
            with suppress(OSError):
                for path, level in _list(str(folder))[0].items():
                    if (target := target_of(path)) and self._root in target.parents:
                        self._targets[folder].append((_folded(target), level))
        return self._targets[folder]


def _folded(path: Path) -> Path:
    return Path(str(path).casefold())
