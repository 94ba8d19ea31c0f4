"""The interpreters of a `Python` tool, one for each conversation."""

import asyncio
import itertools
import json
import os
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import partial

from agency._calls.scope import current_conversation
from agency._runtime.event_loops import restore
from agency._runtime.forks import after_fork
from agency._runtime.semaphore import FairSemaphore
from agency._runtime.threads import start_thread
from agency.errors import ToolError
from agency.tools._concurrency import ConcurrencyLimit
from agency.tools.code import bubblewrap
from agency.tools.code.functions import Functions
from agency.tools.code.output import failure
from agency.tools.code.process import Process, Settings
from agency.tools.code.survey import Survey

MAX_LIVE = 64  # As many as `each` runs at once by default.

_MAX_REMEMBERED = 100_000
_GONE = "The variables are gone."
_DROPPED = "its room was needed for another conversation"
_UNCOVERED = "the workspace has new protected files"
_NEW = "[This interpreter is new. It has no variables from earlier calls.]"

# A marker for each call of a function that the running code is inside.
_enclosing_calls: ContextVar[tuple[object, ...]] = ContextVar("enclosing_calls", default=())


class Interpreters:
    """Keeps up to `MAX_LIVE`. For one more, the longest idle is stopped. If none is idle, the call waits."""

    def __init__(
        self, settings: Settings, isolation: bubblewrap.Isolation | None, functions: Functions
    ) -> None:
        self._new = partial(_Interpreter, settings, isolation, functions)
        self._running = ConcurrencyLimit(MAX_LIVE)
        self._reset()
        after_fork(self, Interpreters._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        # By conversation, with the latest used last. None is the application, outside any turn.
        self._live: OrderedDict[str | None, _Interpreter] = OrderedDict()
        self._dropped: OrderedDict[str | None, bool] = OrderedDict()

    async def execute(self, code: str) -> str:
        async with self._running.slot(), self._interpreter_of(current_conversation()) as interpreter:
            return await interpreter.execute(code)

    @asynccontextmanager
    async def _interpreter_of(self, conversation: str | None) -> AsyncIterator["_Interpreter"]:
        with self._lock:
            if conversation not in self._live:
                self._live[conversation] = self._new()
            self._live.move_to_end(conversation)
            interpreter = self._live[conversation]
            if self._dropped.pop(conversation, False):
                interpreter.why_stopped = _DROPPED
            interpreter.calls_under_way += 1
            surplus = self._drop_surplus()
        try:
            await _stop(surplus)
            yield interpreter
        finally:
            with self._lock:
                interpreter.calls_under_way -= 1
                if conversation in self._live:
                    self._live.move_to_end(conversation)

    def _drop_surplus(self) -> list["_Interpreter"]:
        idle = [conversation for conversation, one in self._live.items() if not one.calls_under_way]
        surplus = idle[: max(len(self._live) - self._running.count, 0)]
        self._dropped.update(dict.fromkeys(surplus, True))
        while len(self._dropped) > _MAX_REMEMBERED:
            self._dropped.popitem(last=False)
        return [self._live.pop(conversation) for conversation in surplus]

    async def aclose(self) -> None:
        with self._lock:
            interpreters = list(self._live.values())
        await _stop(interpreters)


async def _stop(interpreters: list["_Interpreter"]) -> None:
    """Stop each in a thread, since stopping blocks. The threads go on if the caller is cancelled."""
    for stopping in [start_thread(interpreter.stop) for interpreter in interpreters]:
        await asyncio.wrap_future(stopping)


class _Interpreter:
    """One conversation's process. It restarts when needed, and stops when this is garbage collected."""

    def __init__(
        self, settings: Settings, isolation: bubblewrap.Isolation | None, functions: Functions
    ) -> None:
        self._settings = settings
        self._isolation = isolation
        self._functions = functions
        self._one_at_a_time = FairSemaphore(1)
        self._process: Process | None = None
        self._awaited_call: object = None  # The marker of the function that the process is waiting for.
        self.calls_under_way = 0
        self.why_stopped: str | None = None

    async def execute(self, code: str) -> str:
        if self._awaited_call in _enclosing_calls.get():
            raise ToolError("A function cannot run code in the interpreter that is waiting for its result.")
        async with self._one_at_a_time:
            if self._isolation is None:
                return await self._run(code, None)
            return await self._isolation.watch(lambda survey: self._run(code, survey))

    async def _run(self, code: str, survey: Survey | None) -> str:
        marker = os.urandom(16).hex()
        calls = itertools.count(1)
        earlier, process = self._process, self._ready(survey)
        note = f"[Stopped after the last call: {self.why_stopped}.] {_GONE}\n" if self.why_stopped else ""
        self.why_stopped = None
        outcome = await process.communicate(
            _as_line([code, marker]), marker=marker, answer=lambda call: self._answer_call(call, next(calls))
        )
        if outcome.problem or not (outcome.report or "").isdecimal():
            process.stop()
            problem = outcome.problem or f"[The interpreter exited with status {process.status}.]"
            raise ToolError(f"{note}{failure(outcome.output, problem)} {_GONE}")
        if survey is not None:  # A thread that ran on could reach files that appear before the next survey.
            process.suspend()
        if length := int(outcome.report or 0):
            printed, traceback = outcome.output[:-length], outcome.output[-length:].rstrip("\n")
            # The history of a fork, or of a loaded file, shows calls that another interpreter ran.
            if process is not earlier and not note and "\nNameError: " in traceback:
                traceback += f"\n{_NEW}"
            raise ToolError(f"{note}{failure(printed, traceback)}")
        return (note + outcome.output).rstrip("\n") or "(no output)"

    def _ready(self, survey: Survey | None) -> Process:
        """Return the process of the last call if it can go on, and else a new one."""
        if (process := self._process) is not None:
            if not process.is_running():
                self.why_stopped = process.passed_limit()
            elif survey is not None and not bubblewrap.covers(process, survey):
                self.why_stopped = _UNCOVERED
            else:
                process.resume()
                return process
            self.stop()
        command, limits, folders = [], {}, [""]
        if self._isolation is not None:
            command = self._isolation.command(survey)
            limits = {"RLIMIT_FSIZE": bubblewrap.MAX_FILE_BYTES, "RLIMIT_NPROC": bubblewrap.MAX_THREADS}
            if self._isolation.workspace is not None:
                folders.append(str(self._isolation.workspace / "src"))
        setup = json.dumps([list(self._functions.tools), limits, folders])
        command += [sys.executable, "-u", "-P", "-X", "utf8", str(bubblewrap.INTERPRETER), setup]
        process = Process(command, self._settings, interactive=True)
        self._stop: weakref.finalize[[], _Interpreter] = weakref.finalize(self, process.stop)
        self._process = process
        return process

    async def _answer_call(self, line: bytes, number: int) -> bytes:
        self._functions.check_calls(number)
        try:
            call = json.loads(line)
        except (ValueError, RecursionError):
            call = None
        match call:  # The code can write anything to the pipe.
            case [str(name), list(positional), dict(keywords)] if name in self._functions.tools:
                self._awaited_call = object()
                token = _enclosing_calls.set((*_enclosing_calls.get(), self._awaited_call))
                try:
                    values = self._functions.bind(name, positional, keywords)
                    return _as_line([True, await self._functions.call(name, values)])
                except (ToolError, ValueError) as error:
                    return _as_line([False, str(error)])
                finally:
                    self._awaited_call = None
                    restore(_enclosing_calls, token)
        raise ToolError("[Stopped: it sent a call that cannot be read.]")

    def stop(self) -> None:
        if self._process is not None:
            self._stop()


def _as_line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"
