"""Keeping a `Sandbox` out of the protected files. Monty's mount does the file operations that pass."""

import os
from pathlib import Path, PurePosixPath
from typing import Any

from agency.tools.files.no_links import real_path
from agency.tools.files.protected import Guard, Use

MOUNT = "/workspace"

_MAX_SCANNED = 1_000_000
_LOOKS = ("Path.exists", "Path.is_file", "Path.is_dir", "Path.is_symlink", "Path.stat", "Path.resolve")
_READS = ("Path.read_text", "Path.read_bytes", "Path.iterdir", "Path.scan", "Path.absolute")
_REMOVES = ("Path.rename", "Path.unlink", "Path.rmdir")


class GuardedFiles:
    """The workspace during one run."""

    def __init__(self, root: Path, *, allow_protected: bool) -> None:
        self._root = root
        self._guard = Guard(root, allow_protected=allow_protected)
        self._allow_protected = allow_protected

    def resume(self, call: Any) -> Any:
        """Answer or refuse a call of the operating system, and return Monty's next state."""
        name = call.function_name
        # Monty gives each path whole, with no "..". The mount refuses the paths that are outside it.
        paths = [path for path in call.args if isinstance(path, PurePosixPath) and path.is_relative_to(MOUNT)]
        for path in paths:
            real = self._root / path.relative_to(MOUNT)
            try:
                self._guard.check(real.parent if name in _LOOKS else real, _use(call))
                goes_deep = name == "Path.scan" and call.kwargs["max_depth"] not in (0, 1)
                if goes_deep and not self._allow_protected and self._is_folder(real):
                    found = self._scan(real, call.kwargs["max_depth"], call.kwargs["follow_symlinks"])
                    return call.resume({"return_value": found})
            except OSError as error:
                return call.resume({"exception": type(error)(f"{error.strerror}: {str(path)!r}")})
            except ValueError as error:  # A NUL in the path.
                return call.resume({"exception": ValueError(str(error))})
        return call.resume_auto()

    def _is_folder(self, path: Path) -> bool:
        return os.path.isdir(path) and self._is_inside(path)

    def _is_inside(self, path: Path) -> bool:
        return real_path(path).is_relative_to(self._root)

    def _scan(self, top: Path, max_depth: int | None, follow_links: bool) -> list[Any]:
        """List a tree for `glob` and `walk`. Monty's own scan would go into `.agency`."""
        from pydantic_monty import ScanEntry

        found = [ScanEntry("", True, False, top.is_symlink())]
        folders = [(top, [os.path.realpath(top)])]  # Each with the real paths that lead to it.
        while folders:
            folder, above = folders.pop()
            try:
                entries = list(os.scandir(folder))
            except OSError:
                continue
            for entry in entries:
                path, is_link = Path(entry), entry.is_symlink()
                is_seen = not is_link or self._is_inside(path)
                is_folder, is_file = is_seen and os.path.isdir(path), is_seen and os.path.isfile(path)
                found.append(ScanEntry(path.relative_to(top).as_posix(), is_folder, is_file, is_link))
                is_in_reach = (follow_links or not is_link) and (max_depth is None or len(above) < max_depth)
                if not (is_folder and is_in_reach and self._guard.may_read(path)):
                    continue
                if (real := os.path.realpath(path)) not in above:
                    folders.append((path, [*above, real]))
            if len(found) > _MAX_SCANNED:
                raise OSError(0, f"More than {_MAX_SCANNED} files are below this folder")
        return found


def _use(call: Any) -> Use:
    """An operation that is not known here counts as a write."""
    name = call.function_name
    if name in _REMOVES:
        return "remove"
    if name in _LOOKS or name in _READS or (name == "open" and set(call.args[1]) <= set("rbt")):
        return "read"
    return "write"
