"""Running a model's Python away from the real machine."""

import asyncio
import math
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import cache, partial
from typing import Any

from agency._runtime.threads import in_thread, start_thread
from agency._runtime.workflows import refuse_io
from agency._util.checks import check_count, check_number, import_extra
from agency._util.text import shorten
from agency.errors import AgencyError, ToolError
from agency.tools.code.functions import MAX_CALLS, Functions
from agency.tools.code.output import MAX_OUTPUT, Output, failure
from agency.tools.code.process import WORKERS
from agency.tools.code.sandbox_files import MOUNT, GuardedFiles
from agency.tools.code.value_size import check_size
from agency.tools.files.tool import make_folder
from agency.tools.tool import FunctionTool, Tool
from agency.tools.web.fetch import Fetch

SANDBOX_PROMPT = """\
Run a subset of Python and see what it prints and its last expression. Variables do not last. \
Modules: json, csv, re, math, statistics, decimal, random, datetime, collections, itertools, functools, \
pathlib. No io, string, unittest, packages or network. These fail: yield, del, @property, subclassing \
Exception, next(x for ...), a method as a value (key=d.get; use a lambda), re.sub with a function, \
floats in timedelta."""
_WORKSPACE_PROMPT = "Open the workspace's files by relative path; write with f.write, not print."
_NO_FILES_PROMPT = "No files."

_SLEEPS = ("system.sleep", "system.async_sleep")
_MAX_WRITTEN_BYTES = 100 * 2**20
_MAX_FILE_OPERATIONS = 1_000_000  # Monty's default is 1,000, and each row of a CSV file is one.


class Sandbox(FunctionTool):
    """Runs model-written Python in `pydantic-monty`, with no network or environment, and no files by default.

    It needs the `sandbox` extra. Each call starts afresh, in a worker process. Once any sandbox has run,
    none can run in a forked child: it raises `AgencyError`.

    Args:
        functions: Functions or tools that the code may call, without `await`. Their arguments are
            validated, and their results cross as JSON values.
        timeout: The seconds that the code may run. Time inside `functions` does not count, nor does a wait
            for a free worker. The code may also sleep for as long.
        max_memory: The bytes that the code may hold. Its result, and the arguments of a call, must also fit
            in as many when they are written out.
        max_calls: The most calls of `functions` in one run.
        workspace: A folder whose files the code may open, by relative paths too. It is made if it is missing.
            One run may write 100 MiB.
        allow_protected: Lets the code reach what is protected in the workspace, such as `.env` and `.git`.
    """

    def __init__(
        self,
        *,
        functions: Iterable[Tool | Callable[..., Any]] = (),
        timeout: float = 10.0,
        max_memory: int = 256 * 2**20,
        max_calls: int = MAX_CALLS,
        workspace: str | os.PathLike[str] | None = None,
        allow_protected: bool = False,
    ) -> None:
        check_number("timeout", timeout)
        check_count("max_memory", max_memory)
        check_count("max_calls", max_calls)
        self._monty = import_extra("pydantic_monty", extra="sandbox", feature="Sandbox")
        self._functions = Functions(functions, max_calls)
        self._allow_protected = allow_protected
        self._timeout = timeout
        self._max_memory = max_memory
        self._limits = {
            "max_feed_duration_secs": timeout,
            "max_total_sleep_secs": timeout,
            "max_memory": max_memory,
        }
        self._workspace = None if workspace is None else make_folder(workspace)
        if self._workspace is not None:
            self._limits["max_suspensions"] = _MAX_FILE_OPERATIONS
        prompt = f"{SANDBOX_PROMPT} {_WORKSPACE_PROMPT if self._workspace else _NO_FILES_PROMPT}"
        description = self._functions.describe(prompt)
        super().__init__(
            self.execute,
            name="sandbox",
            description=description,
            timeout=None,
            sequential=self.has_side_effects,
        )

    @property
    def has_side_effects(self) -> bool:
        """Whether a run may change something: it has a workspace, or a function that is not a `Fetch`."""
        only_fetches = all(isinstance(tool, Fetch) for tool in self._functions.tools.values())
        return self._workspace is not None or not only_fetches

    async def execute(self, code: str) -> str:
        """Return what the code printed and its last expression. If it fails, raise `ToolError`."""
        refuse_io()
        if _first_process() != os.getpid():
            raise AgencyError(
                "Sandbox cannot run in a process that was forked after a sandbox had run. Fork first, or use "
                "multiprocessing's 'spawn' start method."
            )
        monty, printed = self._monty, Output(MAX_OUTPUT)

        def on_print(_stream: str, text: str) -> None:
            printed.add(text.encode(errors="replace"))

        try:
            async with WORKERS.slot():
                async with self._session() as (session, mount):
                    value = await self._run(session, mount, code, on_print)
                on_print("stdout", await in_thread(lambda: self._show(value)))
            return printed.text.rstrip("\n") or "(no output)"
        except (monty.MontySyntaxError, monty.MontyRuntimeError) as error:
            problem = shorten(error.display(), MAX_OUTPUT)
        except monty.MontyError as error:
            problem = f"The sandbox stopped: {error}"
        except ToolError as error:
            problem = str(error)
        raise failure(printed.text, problem)

    @asynccontextmanager
    async def _session(self) -> AsyncIterator[tuple[Any, Any]]:
        """Start a worker. Yield its session, and the workspace's mount or None.

        The session is driven from our threads. Monty's async API calls into Python from threads of its own,
        which aborts a program that is exiting.
        """
        import psutil

        with ExitStack() as stack:
            mount = None if self._workspace is None else stack.enter_context(self._mount())
            pool = stack.enter_context(self._monty.Monty(min_processes=0, max_processes=1))
            policy = {"sleep_system_max": math.inf}  # By default a long sleep is silently cut short.
            session = stack.enter_context(pool.checkout(limits=self._limits, os_policy=policy))
            worker = psutil.Process(session.worker_pid)
            close = stack.pop_all().close

        try:
            yield session, mount
        except BaseException:
            with suppress(psutil.Error):
                worker.kill()
            start_thread(close)  # Closing waits for the thread that drives the worker.
            raise
        await in_thread(close)

    def _mount(self) -> Any:
        return self._monty.MountDir(
            host_path=self._workspace,
            virtual_path=MOUNT,
            mode="read-write",
            write_bytes_limit=_MAX_WRITTEN_BYTES,
            memory_usage_limit=self._max_memory,
        )

    async def _run(self, session: Any, mount: Any, code: str, on_print: Callable[[str, str], None]) -> Any:
        lookup = {name: _placeholder(name) for name in self._functions.tools}
        files = {} if mount is None else {"mount": mount, "cwd": MOUNT}
        step = partial(session.feed_start, code, external_lookup=lookup, print_callback=on_print, **files)
        guarded = self._workspace and GuardedFiles(self._workspace, allow_protected=self._allow_protected)
        calls, seconds = 0, 0.0
        while True:
            start = time.monotonic()
            state = await in_thread(step)
            seconds += time.monotonic() - start
            if isinstance(state, self._monty.MontyComplete):
                return state.output
            if mount is not None and seconds > self._timeout:  # Monty's clock stops during a file operation.
                raise ToolError(f"TimeoutError: The code ran for more than {self._timeout} s.")
            is_os_call = isinstance(state, self._monty.FunctionSnapshot) and state.is_os_function
            if self._calls_a_function(state):
                calls += 1
                self._functions.check_calls(calls)
                step = partial(state.resume, await self._call(state.function_name, state.args, state.kwargs))
            elif is_os_call and state.function_name in _SLEEPS:  # Monty has checked its limit on sleep.
                await asyncio.sleep(state.args[0])
                step = partial(state.resume, {"return_value": None})
            elif is_os_call and guarded:
                step = partial(guarded.resume, state)
            else:
                step = state.resume_auto

    def _show(self, value: Any) -> str:
        check_size(value, "The result", self._max_memory)
        try:
            return "" if value is None else repr(value)
        except (RecursionError, ValueError) as error:
            raise ToolError(f"{type(error).__name__}: {error}") from None

    def _calls_a_function(self, state: Any) -> bool:
        is_call = isinstance(state, self._monty.FunctionSnapshot)
        return is_call and not state.is_os_function and state.function_name in self._functions.tools

    async def _call(self, name: str, positional: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        try:
            values = self._functions.bind(name, positional, keywords)
            await in_thread(lambda: check_size(values, f"The input of {name}()", self._max_memory))
            return {"return_value": await self._functions.call(name, values)}
        except (ToolError, ValueError) as error:
            return {"exception": RuntimeError(str(error))}


@cache
def _first_process() -> int:
    """Return the process that first ran code. Monty's threads are there, and a fork does not copy them."""
    return os.getpid()


def _placeholder(name: str) -> Callable[[], None]:
    """Tells Monty that a function exists. It is never called: `_run` answers each call on the event loop."""

    def function() -> None: ...

    function.__name__ = function.__qualname__ = name
    return function
