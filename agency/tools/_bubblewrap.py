"""The bubblewrap command that isolates the `Python` tool's interpreter."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

MAX_PROCESSES = 64
MAX_THREADS = 1024
MAX_FILE_BYTES = 2**30
TMP_BYTES = 256 * 2**20

_SHARED_MEMORY_BYTES = 64 * 2**20
_CHECK_SECONDS = 60
_PACKAGE = Path(__file__).resolve().parents[1]
# Never a whole prefix: applications and their .env files are often in /usr/src or beside a venv's folders.
_IN_A_PREFIX = ("bin", "lib", "lib32", "lib64", "pyvenv.cfg", "share/zoneinfo")
_IN_ETC = ("/etc/alternatives", "/etc/ld.so.cache", "/etc/localtime")


def isolating_command(script: Path, workspace: Path | None) -> list[str]:
    """Return the words to put before a command that runs the script. Raise `OSError` if they do not work."""
    if workspace is not None and workspace == workspace.parent:
        raise ValueError("The workspace of an isolated Python cannot be the root folder.")
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        raise OSError(
            "Python(isolated=True) needs Linux and bubblewrap, and bwrap is not on PATH. Install the "
            "bubblewrap package, or use Sandbox."
        )
    command = [os.path.abspath(bwrap), "--unshare-all", "--unshare-user", "--disable-userns"]
    command += ["--cap-drop", "ALL", "--die-with-parent", "--new-session", "--hostname", "isolated"]
    command += ["--proc", "/proc", "--dev", "/dev"]
    command += ["--size", str(TMP_BYTES), "--tmpfs", "/tmp"]
    command += ["--size", str(_SHARED_MEMORY_BYTES), "--tmpfs", "/dev/shm"]  # For multiprocessing's locks.
    command += _mounts([*_runtime_paths(), script], workspace)
    # / and /dev are in memory and have no size limit. Root needs no capability to write to /proc/sys.
    for folder in ("/", "/dev", "/proc"):
        command += ["--remount-ro", folder]
    command += ["--chdir", str(workspace or "/tmp"), "--"]
    _check(command)
    return command


def isolated_environment() -> dict[str, str]:
    return {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "HOME": "/tmp", "TMPDIR": "/tmp"}


def _runtime_paths() -> list[Path]:
    """Return what Python, its packages and the system's programs need to run."""
    prefixes = {Path(prefix) for prefix in ("/", "/usr", sys.prefix, sys.base_prefix, sys.base_exec_prefix)}
    executable = Path(sys.executable)
    while executable.is_symlink():  # A venv may reach its Python through another name of the prefix.
        executable = Path(os.path.normpath(executable.parent / executable.readlink()))
        if executable.parent.name == "bin":
            prefixes.add(executable.parents[1])
    prefixes |= {prefix.resolve() for prefix in prefixes}
    paths = [prefix / name for prefix in sorted(prefixes) for name in _IN_A_PREFIX]
    return [path for path in (*paths, *map(Path, _IN_ETC)) if path.exists()]


def _mounts(readable: list[Path], workspace: Path | None) -> list[str]:
    words = []
    for path in readable:
        words += ["--ro-bind", str(path), str(path)]
    if workspace is None:
        return words
    words += ["--bind", str(workspace), str(workspace)]

    # The host runs this Python and this package outside the isolation, so they stay read-only where the
    # workspace holds them. The folders above them become mount points, which cannot be renamed.
    real_paths = {path.resolve() for path in (*readable, _PACKAGE)}
    protected = {path for path in real_paths if workspace in path.parents}
    above = {folder for path in protected for folder in path.parents if workspace in folder.parents}
    for path in sorted(above | protected):
        is_protected = not protected.isdisjoint([path, *path.parents])
        words += ["--ro-bind" if is_protected else "--bind", str(path), str(path)]
    return words


def _check(command: list[str]) -> None:
    try:
        result = subprocess.run(
            [*command, sys.executable, "-I", "-S", "-c", ""],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=isolated_environment(),
            timeout=_CHECK_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = error.strerror if isinstance(error, OSError) else f"it did not end in {_CHECK_SECONDS} s"
    else:
        if result.returncode == 0:
            return
        cause = result.stderr.decode(errors="replace").strip() or f"exit status {result.returncode}"
    raise OSError(
        f"Python(isolated=True) cannot start bubblewrap ({cause}). It needs version 0.8 or later, and "
        "permission to make user namespaces. Sandbox needs neither."
    )
