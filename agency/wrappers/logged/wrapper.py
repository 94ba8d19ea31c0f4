"""Keeping every attempt, with what it sent and got."""

import os
from functools import partial

from agency._calls.backend import Stack
from agency._calls.user_clients import complete_and_record, records_attempts
from agency._util.checks import check_number
from agency.client import Client, Reply, Request
from agency.wrappers._base import Wrapper


class Logged(Wrapper):
    """Keeps each attempt behind it in a SQLite file: the body that was sent, the reply or error, its record.

    Put it outermost, so that cache hits and fallbacks are behind it too. `Log` and `agency log` read the
    file. A thread writes it, so no call waits, and a file that cannot be written is a logged warning.

    Args:
        client: The client to call.
        path: The file. Several processes may share it, and only you can read a new one.
        keep_days: Deletes the turns in the file that are older. The default keeps them all.
    """

    def __init__(
        self, client: Client, path: str | os.PathLike[str], *, keep_days: float | None = None
    ) -> None:
        # These load sqlite3, which `import agency` does not.
        from agency.wrappers.logged.calls import logged_call
        from agency.wrappers.logged.writer import Writer

        super().__init__(client)
        if not isinstance(path, str | os.PathLike) or os.fspath(path) in ("", ":memory:"):
            raise TypeError(f"Logged needs the path of a file, such as 'turns.db', not {path!r}.")
        if keep_days is not None:
            check_number("keep_days", keep_days)
        self._writer = Writer(path, keep_days)
        self._logged_call = partial(logged_call, self._writer)

    @property
    def _stack(self) -> Stack:
        stack = super()._stack
        return stack._replace(logs=(self._writer.path, *stack.logs))

    @records_attempts
    async def complete(self, request: Request) -> Reply:
        """Call the client, and queue its attempts."""
        with self._logged_call():
            return await complete_and_record(self.client, request)

    async def aclose(self) -> None:
        """Write what is queued, and close the file and the client. Python's exit writes it too."""
        try:
            await super().aclose()
        finally:
            await self._writer.aclose()
