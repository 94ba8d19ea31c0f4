"""Reading a log, and deleting from it. The methods import what loads sqlite3: `import agency` does not."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

from agency._util.checks import check_count
from agency._util.text import fix_surrogates
from agency.wrappers.logged.records import LoggedCall, LoggedTurn, LogTotal

if TYPE_CHECKING:
    from sqlite3 import Connection

T = TypeVar("T")


class Log:
    """Reads the file of a `Logged`. What this process has logged is there at once.

    Args:
        path: The file. One that is missing, or holds no log, raises `AgencyError`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        from agency._storage.sqlite import file_id
        from agency.wrappers.logged import tables

        self._path = Path(path).expanduser().resolve()
        self._database = tables.open_existing_log(self._path)
        self._file_id = file_id(self._path)

    async def turns(
        self,
        *,
        user: str | None = None,
        conversation: str | None = None,
        failed: bool | None = None,
        since: float | None = None,
        until: float | None = None,
        limit: int = 50,
    ) -> list[LoggedTurn]:
        """Return turns, the newest first. A helper's turn is a part of its caller's.

        Args:
            user: Only those of this user of `Conversations.open`.
            conversation: Only those with this conversation id.
            failed: True gives those that have ended in neither an answer nor a pause, and False the others.
            since: Only those that began at this Unix time or later.
            until: Only those that began before it. Pass the `started` of your last one to get the next ones.
            limit: The most to return.
        """
        from agency.wrappers.logged import queries

        check_count("limit", limit)
        chosen = queries.listed(queries.belonging_to(user, conversation), failed, since, until)
        return await self._read(lambda database: queries.read_turns(database, chosen, limit))

    async def turn(self, turn_id: str) -> LoggedTurn | None:
        """Return the turn with this id, or None."""
        from agency.wrappers.logged import queries

        chosen = queries.Condition("id = ?", [_checked_id(turn_id)])
        found = await self._read(lambda database: queries.read_turns(database, chosen, 1))
        return found[0] if found else None

    async def calls(self, turn_id: str) -> list[LoggedCall]:
        """Return a turn's calls with its helpers', in the order in which they were sent."""
        from agency.wrappers.logged import queries

        return await self._read(lambda database: queries.read_calls(database, _checked_id(turn_id)))

    async def totals(
        self,
        *,
        user: str | None = None,
        conversation: str | None = None,
        failed: bool | None = None,
        since: float | None = None,
        until: float | None = None,
    ) -> list[LogTotal]:
        """Add up the calls of the turns that `turns` would choose, by day, agent and model."""
        from agency.wrappers.logged import queries

        chosen = queries.listed(queries.belonging_to(user, conversation), failed, since, until)
        return await self._read(lambda database: queries.read_totals(database, chosen))

    async def delete(self, *, user: str | None = None, conversation: str | None = None) -> int:
        """Erase the turns of a user, of a conversation, or of that user's conversation. Return how many.

        The turns of their helpers go too, and those of the forks that have copied the conversation.
        A turn that is under way, in any process, writes no more.
        """
        from agency.wrappers.logged import deletions, queries

        if user is None and conversation is None:
            raise TypeError("delete needs user=, conversation= or both.")
        chosen = queries.belonging_to(user, conversation, with_forks=True)
        await self._catch_up()
        await self._database.write(lambda file: deletions.note(file, user, conversation))
        deleted = await self._database.run(lambda file: sum(deletions.delete_turns(file, *chosen)))
        await self._database.erase_deleted()
        return deleted

    async def aclose(self) -> None:
        """Close the file. The next use opens it again."""
        await self._database.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _read(self, work: Callable[["Connection"], T]) -> T:
        await self._catch_up()
        return await self._database.read(work)

    async def _catch_up(self) -> None:
        """Write what this process has queued, and let go of a file that has been removed or renamed."""
        from agency._storage.sqlite import file_id
        from agency.wrappers.logged import tables, writer

        await writer.flush_writers(self._path)
        if (found := file_id(self._path)) != self._file_id:
            await self._database.aclose()
            self._database, self._file_id = tables.open_existing_log(self._path), found


async def delete_from_logs(paths: Iterable[Path], *, user: str, conversation: str) -> None:
    """Erase a conversation from each of these logs that still exists."""
    for path in filter(Path.exists, set(paths)):
        async with Log(path) as log:
            await log.delete(user=user, conversation=conversation)


def _checked_id(turn_id: object) -> str:
    if not isinstance(turn_id, str):
        raise TypeError(f"A turn's id is a text, such as agent.last_turn.id, not {type(turn_id).__name__}.")
    return fix_surrogates(turn_id)
