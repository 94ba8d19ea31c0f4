"""Tools that run a model's code in real processes: with your user's rights, or isolated by bubblewrap."""

import itertools
import json
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from agency._util.semaphore import FairSemaphore
from agency.errors import ToolError
from agency.tools import _bubblewrap
from agency.tools._functions import Functions
from agency.tools._process import Process, Settings
from agency.tools.files import make_folder
from agency.tools.tool import FunctionTool, Tool

_PYTHON_PROMPT = (
    "Run Python on the user's machine. See what it prints and its last expression. Variables last."
)
_ISOLATED_PROMPT = "Run Python and see what it prints and its last expression. Variables last. No network."
_WORKSPACE_PROMPT = "Open the workspace's files by relative path."
_NO_FILES_PROMPT = "It cannot open the user's files."
_RESTARTED = "The variables are gone."
_SCRIPT = Path(__file__).resolve().with_name("_interpreter.py")


class Bash(FunctionTool):
    """Runs each command in a new `bash` on the real machine. Give the agent an `approve` function.

    When a command ends, passes a limit or is cancelled, the processes that it started are killed. So they are
    when your program ends, even by a signal.

    Args:
        timeout: The seconds that a command may take.
        max_output: A command that prints more bytes than this is stopped.
        max_memory: The bytes of data that each process may hold, on Linux.
        cwd: The folder to start in.
        env: Variables to set. Only `PATH`, `HOME`, the locale and a few like them are inherited.
    """

    def __init__(
        self,
        *,
        timeout: float = 60.0,
        max_output: int = 2**20,
        max_memory: int = 2 * 2**30,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._settings = Settings(
            timeout=timeout, max_output=max_output, max_memory=max_memory, cwd=cwd, env=env
        )
        super().__init__(self._bash, name="bash", timeout=None)

    async def _bash(self, command: str) -> str:
        """Run a bash command on the user's machine and see its output. Each call gets a new shell."""
        process = Process(["bash", "-c", command], self._settings, interactive=False)
        output = (await process.communicate()).rstrip("\n")
        process.stop()
        if process.status:
            raise ToolError(f"{output}\n[Exit status {process.status}.]".lstrip("\n"))
        return output or "(no output)"


class Python(FunctionTool):
    """A lasting Python interpreter. Unless it is `isolated`, give the agent an `approve` function.

    It takes the arguments of `Bash`, and those below. Every agent that has this object shares its variables.
    After a crash, a limit or a cancellation, the next call gets a new interpreter. So does a forked child.

    Args:
        workspace: The working folder, in place of `cwd`. It is made if it is missing.
        isolated: Runs the interpreter under bubblewrap, with no network and none of your files but the
            workspace. It may have 64 processes, which share `max_memory`, and write files of up to 1 GiB.
            If bubblewrap is missing or does not work, the constructor raises `OSError`.
        functions: Functions or tools that the code may call, without `await`, up to 100 times in one run.
            They run in your program. Their arguments are validated, their results cross as JSON values, and
            their time does not count.
    """

    def __init__(
        self,
        *,
        timeout: float = 60.0,
        max_output: int = 2**20,
        max_memory: int = 2 * 2**30,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        workspace: str | os.PathLike[str] | None = None,
        isolated: bool = False,
        functions: Iterable[Tool | Callable[..., Any]] = (),
    ) -> None:
        if cwd is not None and workspace is not None:
            raise ValueError("Give cwd or workspace, not both: the workspace is the working folder.")
        if cwd is not None and isolated:
            raise ValueError("An isolated Python has no cwd. Give the folder as workspace.")
        settings = Settings(timeout=timeout, max_output=max_output, max_memory=max_memory, cwd=cwd, env=env)
        self._functions = Functions(functions)
        self._isolated = isolated
        folder = None if workspace is None else make_folder(workspace)
        if folder is not None:
            settings = replace(settings, cwd=folder)

        if isolated:
            prompt = f"{_ISOLATED_PROMPT} {_WORKSPACE_PROMPT if folder else _NO_FILES_PROMPT}"
            command = _bubblewrap.isolating_command(_SCRIPT, folder)
            limits = {"RLIMIT_FSIZE": _bubblewrap.MAX_FILE_BYTES, "RLIMIT_NPROC": _bubblewrap.MAX_THREADS}
            settings = replace(
                settings,
                env=_bubblewrap.isolated_environment() | dict(env or {}),
                max_processes=_bubblewrap.MAX_PROCESSES,
                max_threads=_bubblewrap.MAX_THREADS,
            )
        else:
            prompt = f"{_PYTHON_PROMPT} {_WORKSPACE_PROMPT}" if folder else _PYTHON_PROMPT
            command, limits = [], {}
        setup = json.dumps([list(self._functions.tools), limits])
        command += [sys.executable, "-u", "-P", "-X", "utf8", str(_SCRIPT), setup]
        self._interpreter = _Interpreter(command, settings)
        self._one_at_a_time = FairSemaphore(1)
        description = self._functions.describe(prompt)
        super().__init__(self.execute, name="python", description=description, timeout=None)

    @property
    def isolated(self) -> bool:
        """Whether the code runs under bubblewrap."""
        return self._isolated

    async def execute(self, code: str) -> str:
        """Return what the code printed and its last expression. If it fails, raise `ToolError`."""
        marker = os.urandom(16).hex()
        calls = itertools.count(1)
        async with self._one_at_a_time:
            limit = self._interpreter.passed_limit()
            note = f"[Stopped after the last call: {limit}.] {_RESTARTED}\n" if limit else ""
            process = self._interpreter.running()
            try:
                answer = note + await process.communicate(
                    _as_line([code, marker]),
                    marker=marker.encode(),
                    answer=lambda call: self._answer_call(call, next(calls)),
                )
            except ToolError as error:
                raise ToolError(f"{note}{error} {_RESTARTED}") from None
            output, finished, verdict = answer.partition(marker)
            if not finished:
                process.stop()
                raise ToolError(
                    f"{output}[The interpreter exited with status {process.status}.] {_RESTARTED}"
                )
        if not verdict.startswith("ok"):
            raise ToolError(output.rstrip("\n"))
        return output.rstrip("\n") or "(no output)"

    async def _answer_call(self, line: bytes, number: int) -> bytes:
        self._functions.check_calls(number)
        try:
            call = json.loads(line)
        except (ValueError, RecursionError):
            call = None
        match call:  # The code can write anything to the pipe.
            case [str(name), list(positional), dict(keywords)] if name in self._functions.tools:
                try:
                    values = self._functions.bind(name, positional, keywords)
                    return _as_line([True, await self._functions.call(name, values)])
                except (ToolError, ValueError) as error:
                    return _as_line([False, str(error)])
        raise ToolError("[Stopped: it sent a call that cannot be read.]")

    async def aclose(self) -> None:
        """Stop the interpreter, as also happens when the program exits."""
        self._interpreter.stop()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


class _Interpreter:
    """The process of a `Python` tool and of its copies. It is stopped when they are all collected."""

    def __init__(self, command: list[str], settings: Settings) -> None:
        self._command = command
        self._settings = settings
        self._process: Process | None = None

    def running(self) -> Process:
        if self._process is None or not self._process.is_running():
            self.stop()
            self._process = Process(self._command, self._settings, interactive=True)
            self._stop: weakref.finalize[[], _Interpreter] = weakref.finalize(self, self._process.stop)
        return self._process

    def passed_limit(self) -> str | None:
        return None if self._process is None else self._process.passed_limit()

    def stop(self) -> None:
        if self._process is not None:
            self._stop()
            self._process = None


def _as_line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"
