"""A child process with limits, that can be stopped together with everything that it started.

Each exchange with the process has a thread of its own, so that no busy event loop delays the limits.
"""

import os
import selectors
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from agency._runtime.threads import in_thread
from agency._runtime.workflows import refuse_io
from agency._util.checks import check_count, check_number
from agency.errors import ToolError
from agency.tools._concurrency import ConcurrencyLimit
from agency.tools.code.output import Output

if TYPE_CHECKING:
    import psutil

_INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "TMPDIR", "VIRTUAL_ENV")
_POLL_SECONDS = 0.05
_MAX_CALL_BYTES = 16 * 2**20
_MAX_REPORT_BYTES = 8192

# Limits the processes of all `Sandbox` and `Bash` tools together, since they share the file descriptors.
WORKERS = ConcurrencyLimit(64)


@dataclass(frozen=True, kw_only=True)
class Settings:
    timeout: float
    max_output: int
    max_memory: int
    cwd: str | os.PathLike[str] | None
    env: Mapping[str, str] | None
    max_processes: int = 0  # With a limit here, the launcher also watches the threads and the total memory.
    max_threads: int = 0

    def __post_init__(self) -> None:
        if os.name != "posix":
            raise OSError("The Python and Bash tools need Linux or macOS. Use Sandbox.")
        check_number("timeout", self.timeout)
        check_count("max_output", self.max_output)
        check_count("max_memory", self.max_memory)
        if self.cwd is not None and not Path(self.cwd).is_dir():
            raise ValueError(f"cwd must be a folder, and {self.cwd} is not one.")


@dataclass(frozen=True)
class Outcome:
    output: str
    report: str | None
    problem: str | None  # A note on why the process was stopped.


@dataclass
class _Exchange:
    """The state of one `communicate`, which is kept while a call is answered."""

    unsent: bytes
    marker: bytes
    seconds_left: float
    output: Output
    held: bytes = b""  # The last bytes that were read, which may be the start of the report.
    report: str | None = None
    call: bytearray = field(default_factory=bytearray)

    def add_output(self, data: bytes) -> None:
        data = self.held + data
        before, _, rest = data.partition(self.marker)
        report, is_whole, after = rest.partition(b"\0")
        if is_whole and len(report) < _MAX_REPORT_BYTES:
            self.report, data = os.fsdecode(report), before + after
        self.output.add(data[:-_MAX_REPORT_BYTES])
        self.held = data[-_MAX_REPORT_BYTES:]

    def has_call(self) -> bool:
        return self.call.endswith(b"\n")


class Process:
    """If `interactive`, the process takes input, and its last argument is a descriptor to write calls to."""

    def __init__(self, command: Sequence[str], settings: Settings, *, interactive: bool) -> None:
        refuse_io()
        import psutil

        # An allow list, since a variable's name does not show whether it holds a secret.
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ} | dict(settings.env or {})
        self._owner = os.getpid()
        launcher = [sys.executable, "-I", "-S", str(Path(__file__).with_name("launch_script.py"))]
        launcher += [str(self._owner), str(Path(psutil.__file__).parents[1])]
        launcher += map(str, (settings.max_memory, settings.max_processes, settings.max_threads))
        reader, writer = os.pipe()
        passed = [writer] if interactive else []
        try:
            self._child = subprocess.Popen(
                [*launcher, *command, *map(str, passed)],
                stdin=subprocess.PIPE if interactive else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=passed,
                bufsize=0,
                cwd=settings.cwd,
                env=env,
                start_new_session=True,
            )
        except BaseException:
            os.close(reader)
            raise
        finally:
            os.close(writer)
        self._calls = os.fdopen(reader, "rb", buffering=0)
        self._settings = settings
        self._io_lock = threading.Lock()
        self._stop_lock = threading.Lock()
        self._suspended: set[psutil.Process] = set()
        self.stopped = False

    @property
    def status(self) -> int | None:
        return self._child.returncode

    async def communicate(
        self,
        message: bytes = b"",
        *,
        marker: str,
        answer: Callable[[bytes], Awaitable[bytes]] | None = None,
    ) -> Outcome:
        """Send a message, and read until the process ends or, if it is interactive, until it reports.

        A report is a short text in the output, after a NUL and the marker and before another NUL.

        Each call that the process writes is given to `answer`, whose result is sent back. The time that
        `answer` takes does not count. A limit, an error or a cancellation stops the process.
        """
        output, problem = Output(self._settings.max_output), None
        exchange = _Exchange(message, f"\0{marker}".encode(), self._settings.timeout, output)
        try:
            await in_thread(lambda: self._advance(exchange))
            while answer is not None and exchange.has_call():
                exchange.unsent = await answer(bytes(exchange.call))
                exchange.call.clear()
                await in_thread(lambda: self._advance(exchange))
        except BaseException as error:
            self.stop()
            if not isinstance(error, ToolError):
                raise
            problem = str(error)
        output.add(exchange.held)
        return Outcome(output.text, exchange.report, problem)

    def _advance(self, exchange: _Exchange) -> None:
        deadline = time.monotonic() + exchange.seconds_left
        with self._io_lock:
            problem = None if self.stopped else self._write_and_read(exchange, deadline)
        exchange.seconds_left = deadline - time.monotonic()
        if problem:
            raise ToolError(f"[Stopped: {problem}.]")

    def _write_and_read(self, exchange: _Exchange, deadline: float) -> str | None:
        """Write and read until the answer or a call is whole. Return the limit that was passed, if any."""
        stdin, stdout = self._child.stdin, self._child.stdout
        assert stdout is not None
        with selectors.DefaultSelector() as selector:
            selector.register(stdout, selectors.EVENT_READ, exchange.add_output)
            selector.register(self._calls, selectors.EVENT_READ, exchange.call.extend)
            if exchange.unsent and stdin is not None:
                os.set_blocking(stdin.fileno(), False)
                selector.register(stdin, selectors.EVENT_WRITE)
            is_late = False
            while not (exchange.has_call() or (stdin is not None and exchange.report is not None)):
                if len(exchange.call) > _MAX_CALL_BYTES:
                    return f"the arguments of a call took more than {_MAX_CALL_BYTES} bytes"
                if is_late:
                    return f"it timed out after {self._settings.timeout} s"
                is_late = time.monotonic() > deadline  # What is in the pipe by now is still read.
                ended = self.stopped or self._child.poll() is not None
                ready = selector.select(0 if ended else _POLL_SECONDS if selector.get_map() else 0.001)
                if ended and (self.stopped or not ready):
                    return self.passed_limit()
                for key, _ in ready:
                    if key.fileobj is stdin:
                        try:
                            exchange.unsent = exchange.unsent[os.write(key.fd, exchange.unsent) :]
                        except BrokenPipeError:
                            exchange.unsent = b""
                        finished = not exchange.unsent
                    else:
                        key.data(data := os.read(key.fd, 65536))
                        finished = not data
                    if finished:
                        selector.unregister(key.fileobj)
        return None

    def passed_limit(self) -> str | None:
        """Return, once, the limit for which the launcher has killed the process."""
        if os.getpid() != self._owner or self.stopped or self._child.poll() is None:
            return None
        assert self._child.stderr is not None
        os.set_blocking(self._child.stderr.fileno(), False)
        return (self._child.stderr.read(65536) or b"").decode(errors="replace") or None

    def is_running(self) -> bool:
        return os.getpid() == self._owner and not self.stopped and self._child.poll() is None

    def descendants(self) -> list["psutil.Process"]:
        """Return the program and all that it started, each after its parent."""
        import psutil

        try:
            return psutil.Process(self._child.pid).children(recursive=True) if self.is_running() else []
        except psutil.NoSuchProcess:
            return []

    def suspend(self) -> None:
        """Keep the program and all that it started from running, until `resume`."""
        while running := set(self.descendants()) - self._suspended:  # A process may have forked meanwhile.
            _send(signal.SIGSTOP, running)
            self._suspended |= running

    def resume(self) -> None:
        _send(signal.SIGCONT, self._suspended)
        self._suspended = set()

    def stop(self) -> None:
        """Kill the process and all that it started. In a forked child, only close the inherited pipes."""
        if os.getpid() != self._owner:
            self.stopped = True
            self._child.returncode = 0  # Otherwise `Popen` warns that the process is still running.
            self._close_pipes()
            return
        with self._stop_lock:
            if self.stopped:
                return
            self.stopped = True
            while self._child.poll() is None:
                self._child.terminate()  # The launcher does the killing.
                self._child.send_signal(signal.SIGCONT)  # The command may have suspended the launcher.
                with suppress(subprocess.TimeoutExpired):
                    self._child.wait(_POLL_SECONDS)
        with self._io_lock:
            self._close_pipes()

    def _close_pipes(self) -> None:
        for pipe in (self._child.stdin, self._child.stdout, self._child.stderr, self._calls):
            if pipe is not None:
                pipe.close()


def _send(number: int, processes: set["psutil.Process"]) -> None:
    import psutil

    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
