"""Listing a workspace's protected paths before a call of isolated code, and repairing them after the call.

A mount protects what exists. It can keep code neither from making a new `.git` or `.env`, nor from replacing
a link. So those are looked for after each call.
"""

import itertools
import logging
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from agency.tools.code.installed import venvs_in
from agency.tools.files import no_links
from agency.tools.files.git_config import configs_in, without_credentials
from agency.tools.files.protected import SET_ASIDE, Level, find, level_of, target_of

logger = logging.getLogger(__name__)


class Survey:
    """A workspace's protected paths.

    Args:
        root: The workspace.
        installed: The folders of Python and its packages. They are large, and read-only anyway.
        repositories: The `.git` folders outside the workspace that the code can read.

    Attributes:
        levels: The protection of each path.
        git_configs: For each Git config that has credentials, its text without them.
    """

    def __init__(self, root: Path, installed: Iterable[Path], repositories: Iterable[Path] = ()) -> None:
        self._root = root
        self._skip = {str(folder) for folder in installed}
        self._found = find(root, skip=self._skip)
        self._links = {path: link for path in self._found if (link := _link_text(path)) is not None}
        self._missing_targets: list[Path] = []
        self.levels = dict.fromkeys(venvs_in(root), Level.READ_ONLY)
        self.levels |= {path: level for path, level in self._found.items() if path not in self._links}
        for path, level in self._found.items():
            if (target := target_of(path)) is None or root not in target.parents:
                continue
            if not os.path.lexists(target):
                self._missing_targets.append(target)
            elif not os.path.islink(target):  # A loop of links ends in a link.
                self.levels[target] = max(level, self.levels.get(target, Level.OPEN))
        read_only = [path for path, level in self.levels.items() if level is Level.READ_ONLY]
        folders = [*repositories, *(path for path in read_only if os.path.exists(path / "HEAD"))]
        self.git_configs = {
            config: text
            for folder in folders
            for config in configs_in(folder)
            if (text := without_credentials(config)) is not None
        }

    @property
    def links(self) -> list[Path]:
        return list(self._links)

    def restore(self) -> list[str]:
        """Rename new paths that have protected names, and put protected links back. Return notes on both."""
        made = [
            path
            for path in self._find_again()
            if SET_ASIDE not in path.name
            and (path not in self._found or _link_text(path) != self._links.get(path))
        ]
        made += [path for path in self._missing_targets if os.path.lexists(path) and path not in made]
        notes = []
        for mend, paths in ((self._set_aside, made), (self._put_back, self._links)):
            for path in paths:
                try:
                    done = mend(path)
                except FileNotFoundError:  # Another call has just dealt with this file.
                    continue
                except OSError as error:
                    done = f"it could not be put right ({error.strerror})"
                if done:
                    logger.warning("%r changed while isolated code ran: %s.", str(path), done)
                    notes.append(f"[{path.relative_to(self._root)} is protected: {done}.]")
        return notes

    def _find_again(self) -> list[Path]:
        """Search the workspace, and also the folders that have been locked since the survey."""
        found, tops = [], [self._root]
        tried = set(self._found)
        while tops:
            for path in find(tops.pop(), skip=self._skip):
                if path != self._root and level_of(path):
                    found.append(path)
                elif path not in tried:
                    tried.add(path)
                    with suppress(OSError), _unlocked(path):
                        tops.append(path)
        return found

    def _set_aside(self, path: Path) -> str:
        """Rename a new protected path. It is not deleted, since the user may have made it meanwhile."""
        with _unlocked(path.parent) as folder:
            names = (f"{path.name}{SET_ASIDE}{number or ''}" for number in itertools.count())
            name = next(name for name in names if not os.path.lexists(folder / name))
            (folder / path.name).rename(folder / name)
        return f"the new one was renamed to {name!r}"

    def _put_back(self, path: Path) -> str | None:
        if os.path.lexists(path):
            return None
        with _unlocked(path.parent) as folder:
            (folder / path.name).symlink_to(self._links[path])
        return "the link was put back"


@contextmanager
def _unlocked(path: Path) -> Iterator[Path]:
    """Restore the owner's permissions on a folder. Code can remove them to hide a file that it made."""
    with no_links.pinned(path) as folder:
        if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
            folder.chmod(folder.stat().st_mode | stat.S_IRWXU)
        yield folder


def _link_text(path: Path) -> str | None:
    try:
        return str(path.readlink())
    except OSError:
        return None
