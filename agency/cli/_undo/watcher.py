"""Copying files before a tool call can change them, and noting what the call changed.

The files are scanned before and after each call, so that what the user edits between calls, as in a long
chat, is not taken for the work of the tools.
"""

import asyncio
import inspect
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

from filelock import FileLock

from agency import Tool, ToolError
from agency._runtime.threads import in_thread
from agency.cli._undo.files import Entry, Skipped, entry_at, is_within, walk
from agency.cli._undo.record import HEARTBEAT_SECONDS, Record, Step
from agency.cli._undo.report import summary
from agency.cli._undo.store import Store
from agency.tools import Files
from agency.tools.files.tool import READ_ONLY_ACTIONS

T = TypeVar("T")

_CLOCK_STEP_SECONDS = 2.0  # Two writes this close together may leave a file with the same times.


class Watcher:
    """Keeps the record of one run, for a block. It does nothing until the first call.

    Args:
        command: The command's name, for `agency undo --list`.
        roots: The real paths of the folders that the tools can change.
        tell: Gets each line about what changed, at the end of the block.
    """

    def __init__(
        self, command: str, roots: Sequence[str], skipped: Skipped, tell: Callable[[str], object]
    ) -> None:
        self._command = command
        self._roots = roots
        self._skipped = skipped
        self._tell = tell
        self._thread = ThreadPoolExecutor(1)  # One thread keeps the work in order, even after a cancel.
        self._heartbeat: asyncio.Task[None] | None = None
        self._run: tuple[Store, Record, FileLock] | None = None
        self._calls = 0
        self._watched: Sequence[str] = ()  # The roots that the running calls may change.
        self._ever_watched: set[str] = set()
        self._known: dict[str, Entry] = {}
        self._stamps: dict[str, tuple[int, ...]] = {}  # A file with the same stamp need not be read again.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        try:
            if self._heartbeat is not None:
                self._heartbeat.cancel()
                for line in await self._in_order(self._finish):
                    self._tell(line)
        finally:
            self._thread.shutdown(wait=False)

    def watched(self, tool: Tool) -> Tool:
        """Return the tool, with a copy made before each call that could change a file."""

        async def run(**arguments: Any) -> Any:
            only_reads = isinstance(tool, Files) and arguments["action"] in READ_ONLY_ACTIONS
            if isinstance(tool, Files) and not only_reads:
                self._include(tool._root / arguments.get("path", "."))  # noqa: SLF001
            async with nullcontext() if only_reads else self._call():
                if inspect.iscoroutinefunction(tool.run):
                    return await tool.run(**arguments)
                return await in_thread(lambda: tool.run(**arguments))

        return replace(tool, run=run) if self._roots else tool

    def _include(self, file: Path) -> None:
        """Watch a file from now on, if it is among the installed packages, which are otherwise skipped."""
        with suppress(ValueError):  # A NUL in the path, which the tool will refuse.
            path = os.path.realpath(file)
            if not os.path.isdir(path) and any(is_within(path, each) for each in self._skipped.packages):
                self._roots = sorted({*self._roots, path})

    @asynccontextmanager
    async def overwriting(self, *files: Path | None) -> AsyncIterator[None]:
        """Keep copies of files that the command itself is about to replace, once its tools are done."""
        paths = [os.path.realpath(file) for file in files if file and file.is_file() and file.stat().st_size]
        if paths:
            await self.begin(paths)
        yield
        if paths:
            await self.end()

    async def begin(self, roots: Sequence[str] = ()) -> None:
        """Copy what a call could change. `end` must follow, even if this fails."""
        self._heartbeat = self._heartbeat or asyncio.create_task(self._beat())
        await self._in_order(lambda: self._begin(roots or self._roots))

    async def end(self) -> None:
        # The call has taken effect, so it must not be reported as failed. The next scan raises the error.
        with suppress(OSError):
            await self._in_order(self._end)

    @asynccontextmanager
    async def _call(self) -> AsyncIterator[None]:
        try:
            try:
                await self.begin()
            except OSError as error:
                raise ToolError(
                    f"It was not run, since the files could not be copied first: {error}"
                ) from None
            yield
        finally:
            await self.end()

    async def _in_order(self, work: Callable[[], T]) -> T:
        return await asyncio.shield(asyncio.wrap_future(self._thread.submit(work)))

    async def _beat(self) -> None:
        """Record the time at which a call was last running, in case the process is killed."""
        while True:
            if self._run is not None and self._watched:
                with suppress(OSError):
                    self._run[1].beat()
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def _begin(self, roots: Sequence[str]) -> None:
        self._calls += 1
        # If another call is running, the copies were made before that call began.
        if not roots or (self._watched and self._calls > 1):
            return
        if self._run is None:
            with (store := Store()).locked():
                store.tidy()
                self._run = store, *store.add(self._command, self._skipped)
        record = self._run[1]
        if self._watched:  # The scan after the last call failed.
            self._scan(record, self._watched, by_tools=True)
            self._watched = ()
        self._scan(record, roots, by_tools=False, is_call_next=True)
        self._watched = roots
        self._ever_watched.update(roots)

    def _end(self) -> None:
        self._calls -= 1
        if self._run is not None and self._watched and not self._calls:
            self._scan(self._run[1], self._watched, by_tools=True)
            self._watched = ()

    def _finish(self) -> list[str]:
        if self._run is None:
            return []
        store, record, lock = self._run
        try:
            if not record.copies.is_dir():
                raise OSError(f"The copies in {record.folder} were deleted, so this run cannot be undone.")
            # The last scan also finds changes by a process that ran on after its tool call had ended.
            self._scan(record, sorted(self._ever_watched), by_tools=bool(self._watched))
            with store.locked():
                record.finish()
                lines = summary(record)
                lock.release()
                store.tidy()
        finally:
            lock.release()
        return lines

    def _scan(
        self, record: Record, roots: Sequence[str], *, by_tools: bool, is_call_next: bool = False
    ) -> None:
        """Record what differs from the last scan. Before a call, also copy the files that differ."""
        settled = time.time() - _CLOCK_STEP_SECONDS
        found = {path: status for root in roots for path, status in walk(root, self._skipped)}
        gone = [path for path in self._known.keys() - found.keys() if any(is_within(path, r) for r in roots)]
        differences: dict[str, Entry | None] = dict.fromkeys(gone)
        stamps: dict[str, tuple[int, ...]] = {}
        for path, status in found.items():
            stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            old = self._known.get(path)
            if self._stamps.get(path) != stamp and (old is None or entry_at(path) != old):
                differences[path] = entry_at(path, record.copies if is_call_next else None)
            if status.st_ctime < settled:
                stamps[path] = stamp
        if by_tools or is_call_next:
            record.beat()
        record.add(Step(differences, by_tools, watching=roots if is_call_next else ()))
        self._stamps = stamps
        self._known = {path: entry for path, entry in (self._known | differences).items() if entry}
