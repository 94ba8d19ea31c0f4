"""A script that runs a program within limits, and leaves none of its processes behind.

    launch_script.py PARENT_PID PSUTIL_FOLDER MAX_MEMORY MAX_PROCESSES MAX_THREADS PROGRAM ARGUMENT...

When the program ends, the parent ends or SIGTERM arrives, it kills all that the program started. It exits as
the program did.

MAX_MEMORY binds each process. Unless MAX_PROCESSES is 0, the three limits also bind all of them together.
Past one, the script kills them and names the limit on its standard error, which the program does not share.
"""

import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_AWAITED = {signal.SIGCHLD, signal.SIGALRM, signal.SIGTERM}
_POLL_SECONDS = 0.2
_KILL_SECONDS = 2.0  # A process of another user, as sudo starts, cannot be killed.


def prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def exec_program(command: list[str], max_memory: int) -> None:
    os.dup2(1, 2)
    os.setsid()
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # In case this script is killed outright.
    if sys.platform == "linux":
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        limit = max_memory if hard == resource.RLIM_INFINITY else min(max_memory, hard)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores SIGPIPE, and a shell would too.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _AWAITED)
    os.execvp(command[0], command)


def descendants(known: dict[int, bool]) -> list["psutil.Process"]:
    """`known` caches whether each pid is a descendant. Reading all processes at each poll takes a core."""
    import psutil

    def is_descendant(pid: int) -> bool:
        if pid not in known:
            parent = psutil.Process(pid).ppid()
            known[pid] = parent == os.getpid() or (parent != 0 and is_descendant(parent))
        return known[pid]

    pids, found = psutil.pids(), []
    for ended in known.keys() - pids:
        del known[ended]
    for pid in pids:
        with suppress(psutil.Error):
            if is_descendant(pid):
                found.append(psutil.Process(pid))
    return found


def passed_limit(known: dict[int, bool], max_memory: int, max_processes: int, max_threads: int) -> str | None:
    """Measure all the descendants. RLIMIT_NPROC does not bind root, and RLIMIT_DATA binds one process."""
    if not max_processes:
        return None
    import psutil

    processes = descendants(known)
    if len(processes) > max_processes:
        return f"it had more than {max_processes} processes"
    threads, sizes = 0, {}
    for process in processes:
        with suppress(psutil.Error):
            threads += process.num_threads()
            sizes[process] = process.memory_info().rss
    if threads > max_threads:
        return f"it had more than {max_threads} threads"
    if sum(sizes.values()) > max_memory:
        for process in sizes:  # PSS counts a page that forks share only once, but is slow to read.
            try:
                sizes[process] = process.memory_full_info().pss
            except psutil.NoSuchProcess:
                sizes[process] = 0
            except psutil.AccessDenied:
                pass
    if sum(sizes.values()) > max_memory:
        return f"its processes held more than {max_memory} bytes of memory"
    return None


def wait_for(program: int, parent: int, measure: Callable[[], str | None]) -> int:
    """Return the program's status, or that of a killed program if it has to be stopped."""
    # Polled, since PR_SET_PDEATHSIG follows one thread of the parent, and its forks would hold a pipe open.
    signal.setitimer(signal.ITIMER_REAL, _POLL_SECONDS, _POLL_SECONDS)
    while os.getppid() == parent:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == program:
            return os.waitstatus_to_exitcode(status)
        if pid:
            continue
        # If measuring is slow, SIGALRM is always pending, and `sigwait` returns it before SIGTERM.
        if signal.sigwait(_AWAITED) == signal.SIGTERM or signal.SIGTERM in signal.sigpending():
            break
        if limit := measure():
            with suppress(OSError):
                os.write(2, limit.encode())
            break
    return -signal.SIGKILL


def has_children() -> bool:
    """Reap the children that have ended, and return whether any are left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def kill_group(program: int) -> None:
    with suppress(OSError):
        os.killpg(program, signal.SIGKILL)
        time.sleep(0.002)  # Mostly enough for the processes to end, which saves importing psutil.


def kill_descendants() -> None:
    deadline = time.monotonic() + _KILL_SECONDS
    while has_children() and time.monotonic() < deadline:
        import psutil

        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.002)


def main() -> None:
    parent, psutil_folder, max_memory, max_processes, max_threads, *command = sys.argv[1:]
    sys.path.append(psutil_folder)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans then stay among the descendants, where they can be found.
    signal.signal(signal.SIGCHLD, lambda *_: None)  # An ignored signal may never reach `sigwait`.
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    program = os.fork()
    if program == 0:
        exec_program(command, int(max_memory))

    limits = int(max_memory), int(max_processes), int(max_threads)
    known: dict[int, bool] = {}
    status = wait_for(program, int(parent), lambda: passed_limit(known, *limits))
    if sys.platform != "linux":  # Only on Linux can a process be found once its parent has died.
        kill_descendants()
    kill_group(program)
    kill_descendants()

    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    os._exit(status)


if __name__ == "__main__":
    main()
