"""The Python that a confined shell uses for the project in its workspace.

The model can write the workspace's links and `pyvenv.cfg`, so a path in them is never trusted as a mount. It
only chooses among the Pythons that the user has installed, which are found without looking in the workspace.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from agency.tools.code.bubblewrap import search_path
from agency.tools.code.installed import VENV_NAMES, runtime_paths
from agency.tools.files import no_links
from agency.tools.files.no_links import real_path

_MAX_LINKS = 40  # As in Linux.
_MAX_CONFIG_BYTES = 2**16


@dataclass(frozen=True)
class Project:
    env: dict[str, str] = field(default_factory=dict)
    mounts: dict[Path, Path] = field(default_factory=dict)  # From a path in the sandbox to the real one.
    problem: str | None = None  # Why the workspace's virtual environment is not used.


def find_project(workspace: Path) -> Project:
    problem = None
    for name in VENV_NAMES:
        venv = workspace / name
        if not os.path.lexists(venv / "bin/python"):
            continue
        with suppress(OSError, ValueError):
            if (mounts := _mounts_for(venv, workspace)) is not None:
                return Project({"VIRTUAL_ENV": str(venv), "PATH": search_path(venv / "bin")}, mounts)
        problem = f"[{name} is not in use: it leads to no Python that this shell may run.]"
    # The program's own Python is used. It may have another copy of the project, which must not be imported.
    return Project({"PYTHONPATH": f"{workspace}:{workspace}/src"}, problem=problem)


def _mounts_for(venv: Path, workspace: Path) -> dict[Path, Path] | None:
    """Return what a virtual environment needs from outside the workspace, or None if it may not have that."""
    if not real_path(venv / "bin").is_relative_to(workspace):
        return None
    named = _base_python(venv, workspace)
    real, visible = real_path(named), runtime_paths()
    if not real.is_file() or named.is_relative_to("/proc") or named.is_relative_to("/dev"):
        return None

    mounts = {}
    if not any(real.is_relative_to(folder) for folder in (workspace, *visible)):
        prefix = real.parent.parent
        installed = {real_path(folder) for folder in _installations() if _is_outside(folder, workspace)}
        parts = _parts_of(prefix) if prefix in installed else []
        if real not in parts or any(real_path(part).is_relative_to(workspace) for part in parts):
            return None
        mounts = {part: part for part in parts}
        if real_path(alias := named.parent.parent) == prefix:  # As uv links cpython-3.13 to cpython-3.13.2.
            mounts |= {alias / part.relative_to(prefix): part for part in parts}
    if not real.is_relative_to(workspace):
        mounts[named] = real
    return {
        inside: outside
        for inside, outside in mounts.items()
        if not any(inside.is_relative_to(folder) for folder in (workspace, *visible))
    }


def _base_python(venv: Path, workspace: Path) -> Path:
    """Return the path by which a virtual environment names the Python that it was made from."""
    python = venv / "bin/python"
    for _ in range(_MAX_LINKS):
        if not python.is_relative_to(workspace):
            return python
        if not python.is_symlink():
            break
        python = Path(os.path.normpath(python.parent / python.readlink()))
    with suppress(FileNotFoundError):  # `venv --copies` makes no link. A conda environment has no such file.
        config = os.fsdecode(no_links.read(venv / "pyvenv.cfg", _MAX_CONFIG_BYTES))
        if home := re.search(r"^home *= *(/.*)", config, re.MULTILINE):
            return Path(os.path.normpath(home[1].strip()), "python3")
    return python


def _installations() -> Iterator[Path]:
    """Yield the folders where pyenv, uv, mise, asdf and conda have put a Python, and those on PATH."""
    home = Path.home()
    data = Path(os.environ.get("XDG_DATA_HOME") or home / ".local/share")
    for folder in (
        Path(os.environ.get("PYENV_ROOT") or home / ".pyenv") / "versions",
        Path(os.environ.get("UV_PYTHON_INSTALL_DIR") or data / "uv/python"),
        data / "mise/installs/python",
        home / ".asdf/installs/python",
    ):
        yield from folder.glob("*")
    with suppress(OSError):
        yield from map(Path, os.fsdecode((home / ".conda/environments.txt").read_bytes()).splitlines())
    yield from (Path(folder).parent for folder in (*os.get_exec_path(), "/usr/local/bin"))


def _is_outside(folder: Path, workspace: Path) -> bool:
    """PATH may have a folder such as the workspace's `node_modules/.bin`, where the model can put a link."""
    steps = (folder, *folder.parents)
    return folder.is_absolute() and not any(real_path(step).is_relative_to(workspace) for step in steps)


def _parts_of(prefix: Path) -> list[Path]:
    """Return a Python's programs and libraries. Never the whole prefix, which may be the user's home."""
    libraries = [landmark.parent for landmark in prefix.glob("lib*/python3*/os.py")]
    if not libraries:
        return []
    if (prefix / "conda-meta").is_dir():  # Conda has too many shared libraries to mount one by one.
        libraries = [prefix / "lib"]
    else:
        libraries += [path for path in prefix.glob("lib*/*.so*") if path.is_file()]
    programs = [path for path in prefix.glob("bin/python*") if re.fullmatch(r"python[\d.]*t?", path.name)]
    parts = [*filter(Path.is_file, programs), *libraries]
    return [part for part in parts if real_path(part).parent == part.parent]  # A link may lead to anything.
