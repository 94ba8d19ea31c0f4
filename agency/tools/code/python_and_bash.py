"""Tools that run a model's code in real processes: isolated by bubblewrap, or with your user's rights."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

from agency._util.checks import check_number, import_extra
from agency.errors import ToolError
from agency.tools.code import bubblewrap
from agency.tools.code.functions import Functions
from agency.tools.code.installed import main_packages
from agency.tools.code.interpreters import Interpreters
from agency.tools.code.output import MAX_OUTPUT
from agency.tools.code.process import Settings
from agency.tools.code.sandbox import Sandbox
from agency.tools.code.shell import Shell
from agency.tools.files.tool import make_folder
from agency.tools.tool import FunctionTool, Tool

_OPEN_BASH_PROMPT = (
    "Run a bash command on the user's machine and see its output. The working folder lasts between calls; "
    "variables and background jobs do not."
)
_ISOLATED_BASH_PROMPT = (
    "Run a bash command and see its output. The working folder lasts between calls; variables, background "
    "jobs and /tmp do not. No network."
)
_PROJECT_PROMPT = "Its .venv or venv, if any, is active."
_PROTECTED_PROMPT = "That and .git are read-only."
_OPEN_PYTHON_PROMPT = (
    "Run Python on the user's machine. See what it prints and its last expression. Variables last."
)
_ISOLATED_PYTHON_PROMPT = (
    "Run Python and see what it prints and its last expression. Variables last. No network."
)
_WORKSPACE_PROMPT = "Open the workspace's files by relative path."
_NO_FILES_PROMPT = "It cannot open the user's files."

_Folder = str | os.PathLike[str] | None


class Bash(FunctionTool):
    """Runs each command in a new `bash`, with no network and none of your files but the workspace.

    Each conversation keeps its working folder between calls. A confined command uses the workspace's `.venv`
    or `venv`, or else your program's Python.

    When a command ends, passes a limit or is cancelled, the processes that it started are killed. So they are
    when your program ends, even by a signal.

    Args:
        workspace: The working folder. It is made if it is missing.
        isolated: None and True run the command under bubblewrap, and raise `OSError` if that does not work
            here. It may have 64 processes, which share `max_memory`, and write files of up to 1 GiB. False
            runs it on the open machine, where it can do all that your user can.
        allow_protected: Lets the code reach what is protected in the workspace, such as `.env` and `.git`.
        timeout: The seconds that a command may take unless the model asks for another time. None is 60.
            A wait for a free worker does not count.
        max_timeout: The most seconds that the model may ask for. None is `timeout` if you give that, or 600.
        max_output: The bytes of output that are kept. Past them, the middle is dropped.
        max_memory: The bytes of data that each process may hold, on Linux.
        cwd: With `isolated=False`, an existing folder to start in, in place of `workspace`.
        env: Variables to set. Only the locale and a few like it are inherited.
    """

    _has_long_results = True

    def __init__(
        self,
        *,
        timeout: float | None = None,
        max_timeout: float | None = None,
        max_output: int = MAX_OUTPUT,
        max_memory: int = 2 * 2**30,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        workspace: str | os.PathLike[str] | None = None,
        isolated: bool | None = None,
        allow_protected: bool = False,
    ) -> None:
        _check_folder_arguments(cwd, workspace, isolated)
        if isolated is not False and (problem := bubblewrap.problem()):
            raise OSError(f"{problem} Bash(isolated=False) runs commands with all your user's rights.")
        self._root = workspace
        self._usual_timeout, self._max_timeout = _timeouts(timeout, max_timeout)
        settings = Settings(
            timeout=self._usual_timeout, max_output=max_output, max_memory=max_memory, cwd=cwd, env=env
        )
        settings, self._isolation = _set_up_workspace(settings, workspace, isolated, allow_protected)
        self._shell = Shell(settings, self._isolation, set(env or ()))
        prompt = _OPEN_BASH_PROMPT if isolated is False else _ISOLATED_BASH_PROMPT
        description = _describe_files(prompt, workspace, isolated)
        if self._isolation is not None and workspace is not None:
            description += f" {_PROJECT_PROMPT}" + ("" if allow_protected else f" {_PROTECTED_PROMPT}")
        description += (
            f" timeout is in seconds: {self._usual_timeout:g} by default, {self._max_timeout:g} at most."
        )
        super().__init__(self._bash, name="bash", description=description, timeout=None, sequential=True)

    @property
    def isolated(self) -> bool:
        """Whether commands are kept from the open machine."""
        return self._isolation is not None

    async def _bash(self, command: str, timeout: float | None = None) -> str:
        if timeout is not None and not timeout > 0:
            raise ToolError("timeout must be a positive number of seconds.")
        return await self._shell.execute(command, min(timeout or self._usual_timeout, self._max_timeout))


class Python(FunctionTool):
    """A lasting Python interpreter, with no network and none of your files but the workspace.

    It takes the arguments of `Bash` except `max_timeout`, and those below. Each conversation has variables of
    its own, as does the application when it calls `execute` outside a turn. The 64 latest conversations keep
    theirs. After a crash, a limit or a cancellation, the next call gets a new interpreter. So does a forked
    child. A module in the workspace is imported afresh once it has changed.

    Args:
        isolated: None is bubblewrap where that works. Elsewhere the code runs as in `Sandbox`, which has no
            `env` or `max_output`, and the model is told so. True is bubblewrap or an `OSError`. False is the
            open machine, where the code can do all that your user can.
        functions: Functions or tools that the code may call, without `await`, up to 100 times in one run.
            They run in your program. Their arguments are validated, their results cross as JSON values, and
            their time does not count.
    """

    def __init__(
        self,
        *,
        timeout: float = 60.0,
        max_output: int = MAX_OUTPUT,
        max_memory: int = 2 * 2**30,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        workspace: str | os.PathLike[str] | None = None,
        isolated: bool | None = None,
        functions: Iterable[Tool | Callable[..., Any]] = (),
        allow_protected: bool = False,
    ) -> None:
        _check_folder_arguments(cwd, workspace, isolated)
        problem = None if isolated is False else bubblewrap.problem()
        if problem and isolated:
            raise OSError(f"{problem} Without isolated=True, Python falls back to a subset of the language.")
        self._root = workspace
        self._isolated = isolated is not False
        self._functions = Functions(functions)
        self._runner: Sandbox | Interpreters
        if problem:
            import_extra("pydantic_monty", extra="sandbox", feature="Python without bubblewrap")
            self._runner = Sandbox(
                functions=self._functions.tools.values(),
                timeout=timeout,
                max_memory=max_memory,
                workspace=workspace,
                allow_protected=allow_protected,
            )
            description = self._runner.description
        else:
            settings = Settings(
                timeout=timeout, max_output=max_output, max_memory=max_memory, cwd=cwd, env=env
            )
            settings, isolation = _set_up_workspace(settings, workspace, isolated, allow_protected)
            self._runner = Interpreters(settings, isolation, self._functions)
            prompt = _OPEN_PYTHON_PROMPT if isolated is False else _ISOLATED_PYTHON_PROMPT
            prompt = _describe_files(prompt, workspace, isolated)
            if packages := main_packages():
                prompt += f" Packages include {', '.join(packages)}."
            description = self._functions.describe(prompt)
        super().__init__(
            self.execute,
            name="python",
            description=description,
            timeout=None,
            sequential=self.has_side_effects,
        )

    @property
    def isolated(self) -> bool:
        """Whether the code is kept from the open machine, by bubblewrap or as in `Sandbox`."""
        return self._isolated

    @property
    def has_side_effects(self) -> bool:
        """Whether a run may change something, if only the variables."""
        return not isinstance(self._runner, Sandbox) or self._runner.has_side_effects

    async def execute(self, code: str) -> str:
        """Return what the code printed and its last expression. If it fails, raise `ToolError`."""
        return await self._runner.execute(code)

    async def aclose(self) -> None:
        """Stop every interpreter, as also happens when the program exits."""
        if isinstance(self._runner, Interpreters):
            await self._runner.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


def _timeouts(timeout: float | None, max_timeout: float | None) -> tuple[float, float]:
    """Return the seconds that a command gets by default, and the most that the model may ask for."""
    for name, seconds in (("timeout", timeout), ("max_timeout", max_timeout)):
        if seconds is not None:
            check_number(name, seconds)
    most = max_timeout or timeout or 600.0
    if timeout is not None and timeout > most:
        raise ValueError(f"timeout cannot be more than max_timeout, which is {most}.")
    return timeout or min(60.0, most), most


def _check_folder_arguments(cwd: _Folder, workspace: _Folder, isolated: bool | None) -> None:
    if not (isolated is None or isinstance(isolated, bool)):
        raise TypeError(f"isolated must be None, True or False, not {isolated!r}.")
    if cwd is not None and workspace is not None:
        raise ValueError("Give cwd or workspace, not both: the workspace is the working folder.")
    if cwd is not None and isolated is not False:
        raise ValueError(
            "Isolated code has no cwd. Write workspace= in place of cwd= to confine the code to that folder, "
            "or add isolated=False to let it do all that your user can."
        )


def _set_up_workspace(
    settings: Settings, workspace: _Folder, isolated: bool | None, allow_protected: bool
) -> tuple[Settings, bubblewrap.Isolation | None]:
    """Make the workspace, and return the settings and the isolation of the processes that work in it."""
    folder = None if workspace is None else make_folder(workspace)
    settings = replace(settings, cwd=folder or settings.cwd)
    if isolated is False:
        return settings, None
    settings = replace(
        settings,
        env=bubblewrap.isolated_environment() | dict(settings.env or {}),
        max_processes=bubblewrap.MAX_PROCESSES,
        max_threads=bubblewrap.MAX_THREADS,
    )
    return settings, bubblewrap.Isolation(folder, allow_protected=allow_protected)


def _describe_files(prompt: str, workspace: _Folder, isolated: bool | None) -> str:
    if workspace is not None:
        return f"{prompt} {_WORKSPACE_PROMPT}"
    return prompt if isolated is False else f"{prompt} {_NO_FILES_PROMPT}"
