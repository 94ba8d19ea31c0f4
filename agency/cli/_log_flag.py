"""`--log FILE`: where the file may be, and having calls written to it."""

import argparse
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from agency import Agent, Client, Logged
from agency._calls.attempt import Attempt
from agency._calls.recorder import Recorder
from agency._calls.scope import recorded, recorders_around
from agency.cli._paths import resolve_user_path, tools_can_read
from agency.tools import Bash, Files, Python
from agency.wrappers.logged.calls import logged_call
from agency.wrappers.logged.writer import Writer


def logged(client: Client, arguments: argparse.Namespace) -> Client:
    """Add `--log` to a client. Make it the outermost wrapper, so that the log also has the cache's hits."""
    return client if arguments.log is None else Logged(client, arguments.log)


@asynccontextmanager
async def logging_all_calls(agent: Agent, log: Path | None) -> AsyncIterator[None]:
    """Log every call in a block. A `Logged` would miss helpers and specialists that have other clients."""
    if log is not None:
        tools = [tool for tool in agent.config.tools if isinstance(tool, Files | Bash | Python)]
        refuse_in_reach(log, filter(None, (tool._root for tool in tools)))  # noqa: SLF001
    if log is None or any(isinstance(recorder, _AllCalls) for recorder in recorders_around()):
        yield
        return
    async with aclosing(Writer(log, keep_days=None)) as writer:
        with recorded(_AllCalls(writer)):
            yield


class _AllCalls(Recorder):
    """Logs each attempt under the turn that made it. It keeps no record, since a command may run for days."""

    def __init__(self, writer: Writer) -> None:
        super().__init__()
        self._writer = writer
        self.log = self

    def add_attempt(self, attempt: Attempt) -> None:
        self.tools.clear()

    def add(self, attempt: Attempt) -> None:
        # There is no recorder if the attempt is behind a `Logged` that writes to the same file.
        with logged_call(self._writer) as recorder:
            if isinstance(recorder, Recorder) and recorder.log is not None:
                recorder.log.add(attempt)


def refuse_other_uses(arguments: argparse.Namespace) -> None:
    """Raise if the command would also read or write the log as one of its inputs or outputs."""
    log = resolve_user_path(arguments.log)
    for name, value in vars(arguments).items():
        for path in value if isinstance(value, list) else [value]:
            if name == "log" or not isinstance(path, Path):
                continue
            if log == (other := resolve_user_path(path)):
                raise ValueError(f"The command already uses {path}. Give --log a file of its own.")
            # A folder of documents is read without its hidden files.
            if log.is_relative_to(other) and "/." not in f"/{log.relative_to(other).as_posix()}":
                raise ValueError(
                    f"The log {arguments.log} would be read as a document of {path}. Move it out."
                )


def refuse_in_reach(log: Path, workspaces: Iterable[str | os.PathLike[str]]) -> None:
    """A log holds other conversations, and is the evidence of what a model did."""
    if any(tools_can_read(log, workspace) for workspace in workspaces):
        raise ValueError(
            f"A tool could read or change the log {log}, which is in the workspace. Move it out, or "
            "into .agency/."
        )
