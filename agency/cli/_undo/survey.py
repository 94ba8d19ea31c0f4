"""Choosing what to copy, and asking the user about what is too large."""

import argparse
import os
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from agency.cli._options import STATE_FOLDER, setting
from agency.cli._paths import resolve_user_path, tools_can_read
from agency.cli._prompt import read_answer
from agency.cli._script import note
from agency.cli._undo.files import Skipped, children, is_within, walk
from agency.cli._undo.report import listed
from agency.cli._undo.store import Store
from agency.tools.code.installed import installed_in, venvs_in
from agency.tools.files.protected import find, level_of

MOST_FILES = 20_000
MOST_BYTES = 512 * 2**20

_BESIDE_A_STORE = ("", "-wal", "-shm", "-journal", ".workers", ".lock")
# For each name of a folder of packages: what its installer leaves nearby, by its path from that folder.
_SIGNS_OF_PACKAGES = {
    "node_modules": ("../package.json",),
    "site-packages": ("../../../pyvenv.cfg", "../../../conda-meta", "../../pyvenv.cfg", "../../conda-meta"),
}


def real_roots(folders: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Return these folders' real paths, without any that is inside another."""
    paths = {str(resolve_user_path(folder)) for folder in folders}
    return sorted(path for path in paths if not any(is_within(path, other) for other in paths - {path}))


async def choose_skipped(roots: Sequence[str], arguments: argparse.Namespace) -> Skipped:
    """Return what will have no copy. If that includes any of the user's own files, the user must agree."""
    # The command writes its own stores as it goes, and an undo must not take those back.
    database, history = _database(arguments), getattr(arguments, "history", None)
    cache = arguments.cache and os.path.join(arguments.cache, "cache.db")
    stores = [database, history, cache, arguments.log]
    own = [str(resolve_user_path(path)) for path in stores if path]
    paths = {os.path.realpath(STATE_FOLDER), *(path + suffix for path in own for suffix in _BESIDE_A_STORE)}
    names: frozenset[str] = frozenset()
    if not (arguments.real_machine or arguments.mcp or arguments.allow_protected):
        # Confined tools cannot change these folders, installed packages or protected files.
        names = frozenset([".git", STATE_FOLDER])
        for root in map(Path, roots):
            installed = set(map(str, [*installed_in(root), *venvs_in(root)]))
            protected = [path for path in find(root, skip=installed) if level_of(path)]
            paths |= installed | set(map(str, protected))
            if database:
                _refuse_in_reach(database, root)
    skipped = Skipped(frozenset(paths), names)
    if not roots:
        return skipped

    store = Store()
    copies = os.path.realpath(store.folder)
    if any(is_within(root, copies) or root == os.path.dirname(copies) for root in roots):
        raise ValueError(f"The workspace cannot be in {store.folder}, or be its parent. Choose another.")
    store.create()  # Before any tool starts, so that confined code finds the folder there and hidden.
    # Packages are most of a project's files, and can be installed again.
    if packages := frozenset(path for root in roots for path in _packages_in(root, skipped)):
        shown = listed(sorted(map(os.path.relpath, packages)))
        note(f"agency undo will not take back what code does to the packages in {shown}.")
        skipped = Skipped(skipped.paths | packages, names)
    too_large, unreadable = _survey(roots, skipped)
    causes = []
    if too_large:
        limits = f"{MOST_BYTES // 2**20} MiB or {MOST_FILES:,} files"
        causes.append(f"The workspace is too large to copy (over {limits}).")
    if unreadable:
        causes.append("Some of the workspace cannot be read.")
    if left_out := [*too_large, *unreadable]:
        shown = listed([os.path.relpath(path) for path in left_out])
        await _agree(f"{' '.join(causes)} Changes to {shown} could not be undone.", arguments)
    return Skipped(skipped.paths.union(left_out), names, has_users_files=bool(left_out), packages=packages)


def _packages_in(root: str, skipped: Skipped) -> Iterator[str]:
    for parent, folders, _ in islice(os.walk(root), MOST_FILES):
        for name in list(folders):
            path, signs = os.path.join(parent, name), _SIGNS_OF_PACKAGES.get(name, ())
            if name in skipped.names or path in skipped.paths or os.path.islink(path):
                folders.remove(name)
            elif any(os.path.exists(os.path.join(path, sign)) for sign in signs):
                folders.remove(name)
                yield path


def _database(arguments: argparse.Namespace) -> str | None:
    named = setting("MICROAGENTS_DB_FILENAME") if arguments.command in ("micro", "web") else None
    path = getattr(arguments, "db", None) or named
    return None if path == ":memory:" else path


def _refuse_in_reach(database: str, workspace: Path) -> None:
    if tools_can_read(database, workspace):
        raise ValueError(
            f"A tool could delete the database {database}, which is in the workspace. Move it out, or into "
            f"{STATE_FOLDER}/."
        )


def _survey(roots: Sequence[str], skipped: Skipped) -> tuple[list[str], list[str]]:
    """Return the largest entries, which must be left out for the rest to fit, and the unreadable paths."""
    parts, unreadable = [], []
    for root in roots:
        with suppress(FileNotFoundError):
            for part in children(root, skipped):
                found = dict(islice(walk(part, skipped), MOST_FILES + 1))
                size = sum(status.st_size for status in found.values() if stat.S_ISREG(status.st_mode))
                parts.append((max(len(found) / MOST_FILES, size / MOST_BYTES), len(found), size, part))
                unreadable += [
                    path
                    for path, status in found.items()
                    if not (stat.S_ISLNK(status.st_mode) or os.access(path, os.R_OK))
                ]
    too_large, all_files, all_bytes = [], 0, 0
    for _, files, size, part in sorted(parts):
        if all_files + files > MOST_FILES or all_bytes + size > MOST_BYTES:
            too_large.append(part)
        else:
            all_files, all_bytes = all_files + files, all_bytes + size
    return too_large[::-1], unreadable


async def _agree(problem: str, arguments: argparse.Namespace) -> None:
    if not (arguments.yes or sys.stdin.isatty()):
        raise ValueError(f"{problem} Use another folder, or pass --yes to go on.")
    note(problem)
    if not arguments.yes:
        answer = ""
        with suppress(EOFError):
            answer = await read_answer("Go on? [y/N] ")
        if answer.lower() not in ("y", "yes"):
            raise ValueError("Nothing was run.")
