"""The commands of a `Bash` tool, and the folder that each conversation is in."""

import os
import threading
from collections import OrderedDict
from dataclasses import replace
from functools import partial

from agency._calls.scope import current_conversation
from agency._runtime.forks import after_fork
from agency._runtime.threads import in_thread
from agency._util.text import fix_surrogates
from agency.errors import ToolError
from agency.tools.code import bubblewrap
from agency.tools.code.process import WORKERS, Process, Settings
from agency.tools.code.project import Project, find_project
from agency.tools.code.survey import Survey

MAX_FOLDERS = 10_000

_MAX_COMMAND_BYTES = 2**17 - 1  # The longest argument that Linux passes to a program.
# Runs the command $2 in the folder $1, and reports the folder in which it ends. Descriptor 19 still leads to
# the output if the command redirects its own. It is one line, so that errors have the command's line numbers.
_SCRIPT = (
    "exec 19>&1; "
    r"""trap '{ printf "\0%s%s\0" MARKER "$PWD" >&19; } 2>/dev/null' EXIT; """
    'cd -- "$1" 2>/dev/null || '
    '{ echo "The command was not run, because the folder $1 has gone. The next starts in $PWD."; exit 1; }; '
    '_command=$2; set --; eval "$_command"'
)
# A project's tests often start a server on localhost, or look up their user. /etc links to these files.
_NAMES = (
    'echo "127.0.0.1 localhost $HOSTNAME" > /dev/shm/.hosts; '
    'echo "${USER:-user}:x:$UID:$GROUPS::$HOME:/bin/bash" > /dev/shm/.passwd'
)
_PYTHON_VARIABLES = {
    "PYTHONUNBUFFERED": "1",  # Output that waits in a buffer is lost at a timeout.
    "PYTHONDONTWRITEBYTECODE": "1",  # A .pyc file hides an edit of the same size within the same second.
}


class Shell:
    def __init__(
        self, settings: Settings, isolation: bubblewrap.Isolation | None, own_variables: set[str]
    ) -> None:
        """`own_variables` are those that the developer has set, which nothing here replaces."""
        self._settings = replace(settings, env=_PYTHON_VARIABLES | dict(settings.env or {}))
        self._isolation = isolation
        self._own_variables = own_variables
        # By conversation, with the latest used last. None is the application, outside any turn.
        self._folders: OrderedDict[str | None, str] = OrderedDict()
        self._new_lock()
        after_fork(self, Shell._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.Lock()

    async def execute(self, command: str, timeout: float) -> str:
        if "\0" in command or len(command.encode(errors="replace")) > _MAX_COMMAND_BYTES:
            raise ToolError(
                f"A command cannot have a NUL character, or more than {_MAX_COMMAND_BYTES} bytes."
            )
        run = partial(self._run, command, timeout)
        async with WORKERS.slot():
            return await (run(None) if self._isolation is None else self._isolation.watch(run))

    async def _run(self, command: str, timeout: float, survey: Survey | None) -> str:
        conversation = current_conversation()
        start = os.path.realpath(self._settings.cwd or ("." if self._isolation is None else "/tmp"))
        folder = self._folders.get(conversation, start)

        marker = os.urandom(16).hex()
        words, project = ["bash", "-c", _SCRIPT.replace("MARKER", marker), "bash", folder, command], Project()
        if self._isolation is not None:
            if (workspace := self._isolation.workspace) is not None:
                project = await in_thread(lambda: find_project(workspace))
            words = [*self._isolation.command(survey, project.mounts), *self._preamble(project), *words]
        process = Process(words, replace(self._settings, timeout=timeout), interactive=False)
        outcome = await process.communicate(marker=marker)
        process.stop()

        folder = outcome.report or folder  # A shell that is killed, or replaced by `exec`, reports nothing.
        self._remember(conversation, None if folder == start else folder)
        lines = [
            outcome.output.rstrip("\n"),
            None if folder == start else f"[Working folder: {fix_surrogates(folder)}]",
        ]
        if outcome.problem or process.status:
            if "not a git repository" in outcome.output and self._is_below_a_repository():
                lines.append("[Git does not work here: the repository begins above the workspace.]")
            lines += [project.problem, outcome.problem or f"[Exit status {process.status}.]"]
            raise ToolError("\n".join(filter(None, lines)))
        return "\n".join(filter(None, lines)) or "(no output)"

    def _is_below_a_repository(self) -> bool:
        workspace = None if self._isolation is None else self._isolation.workspace
        if workspace is None or os.path.exists(workspace / ".git"):
            return False
        return any(os.path.exists(folder / ".git") for folder in workspace.parents)

    def _preamble(self, project: Project) -> list[str]:
        """Return the words that set the limits, and only then a PATH on which the model can put a `bash`."""
        # Set inside the user namespace. Outside it, RLIMIT_NPROC counts all the processes of the user.
        # `ulimit` fails only where a lower limit is already in force.
        limits = f"ulimit -f {bubblewrap.MAX_FILE_BYTES // 1024}; ulimit -u {bubblewrap.MAX_THREADS}"
        env = [f"{name}={value}" for name, value in project.env.items() if name not in self._own_variables]
        return ["bash", "-c", f'{{ {limits}; {_NAMES}; }} 2>/dev/null; exec env "$@"', "bash", *env]

    def _remember(self, conversation: str | None, folder: str | None) -> None:
        with self._lock:
            self._folders.pop(conversation, None)
            if folder is not None:
                self._folders[conversation] = folder
            if len(self._folders) > MAX_FOLDERS:
                self._folders.popitem(last=False)
