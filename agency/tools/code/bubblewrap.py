"""The bubblewrap command that isolates the code of `Python` and `Bash`."""

import atexit
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from agency._runtime.threads import in_thread
from agency._storage.files import overwrite
from agency.errors import ToolError
from agency.tools.code.installed import installed_in, runtime_paths
from agency.tools.code.process import Process
from agency.tools.code.survey import Survey
from agency.tools.files import no_links
from agency.tools.files.protected import Level, target_of

MAX_PROCESSES = 64
MAX_THREADS = 1024
MAX_FILE_BYTES = 2**30
TMP_BYTES = 256 * 2**20
INTERPRETER = Path(__file__).resolve().with_name("interpreter_script.py")

PROGRAMS = Path("/run/agency/bin")  # Where the sandbox has the `bin` folder that is beside this file.

_OWN_FILES = {
    INTERPRETER: INTERPRETER,
    INTERPRETER.with_name("fresh_imports.py"): INTERPRETER.with_name("fresh_imports.py"),
    PROGRAMS: INTERPRETER.with_name("bin"),
}
_SHARED_MEMORY_BYTES = 64 * 2**20
_CHECK_SECONDS = 60


def problem() -> str | None:
    """Return why bubblewrap cannot be used here, or None if it can."""
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        return "Isolation needs Linux and the bubblewrap package, and bwrap is not on PATH."
    if (cause := _try(os.path.abspath(bwrap))) is None:
        return None
    return (
        f"Bubblewrap cannot start ({cause}). Isolation needs version 0.8 or later, and permission to make "
        "user namespaces."
    )


class Isolation:
    """What one tool's processes may reach. The caller first checks that `problem()` is None."""

    def __init__(self, workspace: Path | None, *, allow_protected: bool) -> None:
        if workspace is not None and workspace == workspace.parent:
            raise ValueError("The workspace of isolated code cannot be the root folder.")
        self._bwrap = os.path.abspath(shutil.which("bwrap") or "bwrap")
        self.workspace = workspace
        self._repository = {} if workspace is None else _main_repository(workspace)
        self._watched = None if allow_protected else workspace

    def command(self, survey: Survey | None, readable: Mapping[Path, Path] | None = None) -> list[str]:
        """Return the prefix of a command. `readable` adds read-only mounts, from inside to outside."""
        return _command(self._bwrap, self.workspace, survey, {**self._repository, **(readable or {})})

    async def watch(self, call: Callable[[Survey | None], Awaitable[str]]) -> str:
        """Run one call of isolated code, and then undo its changes to protected paths.

        The code must have ended or be suspended when `call` returns. The result gains a line for each repair.
        """
        if (workspace := self._watched) is None:
            return await call(None)
        installed = (path.resolve() for path in runtime_paths())
        survey = await in_thread(lambda: Survey(workspace, installed, self._repository))
        try:
            output = await call(survey)
        except ToolError as error:
            raise ToolError("\n".join([str(error), *await in_thread(survey.restore)])) from None
        except BaseException:
            survey.restore()  # Not in a thread: the program may be about to exit.
            raise
        return "\n".join([output, *await in_thread(survey.restore)])


def covers(process: Process, survey: Survey) -> bool:
    """Whether a running process has a mount on all that is protected now.

    The kernel is asked, since it drops the mount on a file that an editor replaces.
    """
    if not (needed := [*_outermost(survey.levels), *survey.git_configs]):
        return True
    try:
        _, inside, *_ = process.descendants()  # The first is the part of bubblewrap that stays outside.
        lines = Path(f"/proc/{inside.pid}/mountinfo").read_bytes().split(b"\n")[:-1]
    except (ValueError, OSError):
        return False
    mounted = {}
    for line in lines:
        point, options = line.split(b" ")[4:6]
        point = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), point)
        mounted[Path(os.fsdecode(point))] = options.startswith(b"ro")
    return all(mounted.get(path) for path in needed)


def _main_repository(workspace: Path) -> dict[Path, Path]:
    """Return the mount of the `.git` folder that holds the history, if the workspace is a linked worktree.

    The workspace's own `.git` file is not believed, unless that repository names the workspace in turn.
    """
    own = target_of(workspace / ".git")
    if own is None or own.parts[-3:-1] != (".git", "worktrees") or own.is_relative_to(workspace):
        return {}
    with suppress(OSError):
        named = own / os.fsdecode(no_links.read(own / "gitdir", 4096)).strip()
        if os.path.normpath(named) == str(workspace / ".git"):
            return {own.parents[1]: own.parents[1]}
    return {}


def _command(
    bwrap: str, workspace: Path | None, survey: Survey | None, readable: Mapping[Path, Path]
) -> list[str]:
    command = [bwrap, "--unshare-all", "--unshare-user", "--disable-userns"]
    command += ["--cap-drop", "ALL", "--die-with-parent", "--new-session", "--hostname", "isolated"]
    command += ["--proc", "/proc", "--dev", "/dev"]
    command += ["--size", str(TMP_BYTES), "--tmpfs", "/tmp"]
    command += ["--size", str(_SHARED_MEMORY_BYTES), "--tmpfs", "/dev/shm"]  # For multiprocessing's locks.
    command += _mounts(
        {path: path for path in runtime_paths()} | _OWN_FILES | dict(readable), workspace, survey
    )
    for name in ("hosts", "passwd"):  # The shell writes these. The machine's own are private.
        command += ["--symlink", f"/dev/shm/.{name}", f"/etc/{name}"]
    if survey is not None:  # For bin/git.
        hidden = [str(path) for path, level in survey.levels.items() if level is Level.HIDDEN]
        command += ["--setenv", "AGENCY_HIDDEN", "\n".join(hidden)]
    # / and /dev are in memory and have no size limit. Root needs no capability to write to /proc/sys.
    for folder in ("/", "/dev", "/proc"):
        command += ["--remount-ro", folder]
    command += ["--chdir", str(workspace or "/tmp"), "--"]
    return command


def search_path(python_folder: Path) -> str:
    return f"{PROGRAMS}:{python_folder}:/usr/bin:/bin"


def isolated_environment() -> dict[str, str]:
    return {"PATH": search_path(Path(sys.executable).parent), "HOME": "/tmp", "TMPDIR": "/tmp"}


def _mounts(readable: Mapping[Path, Path], workspace: Path | None, survey: Survey | None) -> list[str]:
    words = []
    for inside, outside in readable.items():
        words += ["--ro-bind", str(outside), str(inside)]
    if workspace is None:
        return words
    words += ["--bind", str(workspace), str(workspace)]

    levels = dict.fromkeys(installed_in(workspace), Level.READ_ONLY)
    kept = [*levels]
    if survey is not None:
        levels |= survey.levels
        kept += [*survey.levels, *survey.links]
    # The folders above become mount points, which cannot be renamed.
    above = {folder: Level.OPEN for path in kept for folder in path.parents if workspace in folder.parents}
    for path, level in sorted(_outermost(above | levels).items()):
        if level is not Level.HIDDEN:
            words += ["--ro-bind" if level is Level.READ_ONLY else "--bind", str(path), str(path)]
        elif os.path.isdir(path):
            words += ["--tmpfs", str(path), "--remount-ro", str(path)]
        else:  # The mount allows no devices, so opening the file is refused.
            words += ["--ro-bind", os.devnull, str(path)]
    # Git does not run without its config, so it gets a copy with no credentials.
    for path, text in ({} if survey is None else survey.git_configs).items():
        words += ["--ro-bind", str(_file_with(text)), str(path)]
    return words


def _file_with(text: bytes) -> Path:
    """Return a file with this text, which lasts until the program ends."""
    path = _scratch_folder() / hashlib.sha256(text).hexdigest()
    if not path.exists():
        overwrite(path, text)
    return path


@cache
def _scratch_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="agency-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _outermost(levels: dict[Path, Level]) -> dict[Path, Level]:
    """Leave out each path that a folder above it protects as well or better."""
    return {
        path: level
        for path, level in levels.items()
        if not any(levels.get(folder, Level.OPEN) >= max(level, Level.READ_ONLY) for folder in path.parents)
    }


@cache
def _try(bwrap: str) -> str | None:
    """Start an isolated Python once, and return the cause if that fails."""
    try:
        result = subprocess.run(
            [*_command(bwrap, None, None, {}), sys.executable, "-I", "-S", "-c", ""],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=isolated_environment(),
            timeout=_CHECK_SECONDS,
        )
    except OSError as error:
        return str(error.strerror)
    except subprocess.TimeoutExpired:
        return f"it did not end in {_CHECK_SECONDS} s"
    if result.returncode == 0:
        return None
    return result.stderr.decode(errors="replace").strip() or f"exit status {result.returncode}"
