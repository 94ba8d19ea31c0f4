"""Conversations in a database, each of which one worker at a time can open."""

import builtins
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from agency._calls.backend import describe
from agency._runtime.event_loops import finish_despite_cancellation
from agency._runtime.workflows import new_id
from agency._util.checks import check_count, check_number
from agency._util.text import digest
from agency.agent import Agent
from agency.errors import AgencyError, BusyError
from agency.memory.vector import erase_passages
from agency.messages import Message
from agency.wrappers.logged.log import delete_from_logs

if TYPE_CHECKING:
    from agency._conversations.holder import Holder

LONGEST_ID = 256

_LIST = """
SELECT id, title, updated, usd FROM agency_conversations
WHERE owner = ? AND length > 0 AND updated < ? ORDER BY updated DESC LIMIT ?
"""
_BRANCH = "SELECT branch FROM agency_conversations WHERE key = ?"
_MESSAGES = "SELECT part, position, message FROM agency_messages WHERE conversation = ? AND part <> ?"
_MESSAGE = (
    "SELECT part, position, message FROM agency_messages WHERE conversation = ? AND part = ? AND id = ?"
)


@dataclass(frozen=True)
class ConversationInfo:
    """One entry of `Conversations.list`.

    Attributes:
        id: What `open` takes.
        title: The start of its first question.
        updated: When its messages last changed, in Unix seconds.
        usd: What its turns have cost in US dollars, or None if the price of any call is not known.
    """

    id: str
    title: str
    updated: float
    usd: float | None


class Conversations:
    """Keeps conversations in SQLite or PostgreSQL, and lets one worker at a time go on with each.

    Ids are separate for each `user`. An id or a user has at most 256 printable characters.

    Args:
        store: A file's path, or a `postgresql://` URL, which needs the extra `postgres`.
        lease: The seconds after which a worker that has gone silent loses a conversation that it has open.
    """

    def __init__(self, store: str | os.PathLike[str], *, lease: float = 30.0) -> None:
        from agency._conversations.database import Database  # Loads sqlite3, which `import agency` does not.

        check_number("lease", lease)
        self._database = Database(store)
        self._lease = float(lease)

    @asynccontextmanager
    async def open(self, agent: Agent, id: str, *, user: str = "") -> AsyncIterator[Agent]:
        """Go on with a conversation, or begin it: `async with conversations.open(clerk, "c42") as agent`.

        It yields a fork of `agent`, with the stored messages after `agent`'s own, which are not stored. The
        fork saves at each step of a turn, and when the block ends.

        Raises:
            BusyError: Someone else has the conversation open. A turn also raises it once the lease is lost.
        """
        async with self._hold(agent, id, user) as holder:
            yield holder.agent

    async def messages(self, id: str, *, user: str = "") -> builtins.list[Message]:
        """Return every message, also those that a memory has dropped. An unknown conversation has none."""
        from agency._conversations.rows import MESSAGES, WORKING, decode

        stored = await self._database.query(_MESSAGES, key_of(id, user), WORKING)
        return [*decode(stored, [MESSAGES]).values()]

    async def delete(self, id: str, *, user: str = "") -> None:
        """Delete a conversation, if there is one. A worker that has it open saves and starts no more."""
        await self._database.delete(key_of(id, user))

    async def aclose(self) -> None:
        """Close the connections. The next use opens them again."""
        await self._database.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    @asynccontextmanager
    async def _hold(self, agent: Agent, id: str, user: str, *, label: str = "") -> AsyncIterator["Holder"]:
        """Hold a conversation. `label` starts the holder's id, and tells other workers what it is for."""
        from agency._conversations.holder import Holder
        from agency._conversations.tables import Claim

        if not isinstance(agent, Agent):
            raise TypeError(f"open needs an Agent to fork, not {type(agent).__name__}.")
        claim = Claim(key_of(id, user), user, id, branch=new_id(), holder=label + new_id(), lease=self._lease)
        claims: list[Holder] = []

        async def take() -> None:
            if (header := await self._database.claim(claim)) is None:
                raise BusyError(f"The conversation {id!r} is open elsewhere. Wait until its turn has ended.")
            fork = agent.fork(conversation=id)
            # Two users may have the same id, and must not share a memory's passages or a tool's variables.
            fork._config = replace(  # noqa: SLF001
                fork.config, branch=header.branch, _own_messages=fork.messages, _user=user, _copied_from=()
            )
            claims.append(Holder(self._database, claim, header, fork))

        try:
            await finish_despite_cancellation(take())  # A lease that was taken must be given up.
            await claims[0].read()
            yield claims[0]
        except BaseException as error:
            try:
                if claims:
                    await finish_despite_cancellation(claims[0].release())
            except AgencyError as unsaved:
                error.add_note(f"The conversation was not saved as it ended: {unsaved}")
            raise
        await finish_despite_cancellation(claims[0].release())

    async def _erase(self, agent: Agent, id: str, user: str) -> None:
        """Delete a conversation, with the copies that the agent's memory and logs have of its messages."""
        # The passages go first, since only the conversation's row tells which they are.
        for (branch,) in await self._database.query(_BRANCH, key_of(id, user)):
            await erase_passages(agent.config.memory, branch)
        await self.delete(id, user=user)
        await delete_from_logs(describe(agent.config.client).logs, user=user, conversation=id)

    async def _message(self, id: str, user: str, message_id: str) -> Message | None:
        """Return the message whose `agent_data` has this id, without reading the others."""
        from agency._conversations.rows import MESSAGES, decode

        stored = await self._database.query(_MESSAGE, key_of(id, user), MESSAGES, message_id)
        return next(iter(decode(stored, [MESSAGES]).values()), None)

    async def _end_all_leases(self) -> None:
        """Free what killed workers held. The caller must know that no other worker is using the database."""
        await self._database.query("UPDATE agency_conversations SET expires = 0 WHERE expires > 0")

    async def list(
        self, *, user: str = "", limit: int = 50, before: float | None = None
    ) -> builtins.list[ConversationInfo]:
        """Return a user's conversations, the newest first.

        Args:
            user: Whose they are.
            limit: The most to return.
            before: The `updated` of the last one that you have, to get the next ones.
        """
        _check_name("user", user)
        check_count("limit", limit)
        if before is not None:
            check_number("before", before, zero_allowed=True)
        rows = await self._database.query(_LIST, user, float("inf" if before is None else before), limit)
        return [ConversationInfo(*row) for row in rows]


def key_of(id: str, user: str) -> str:
    """Return the key of a conversation's rows."""
    _check_name("user", user)
    _check_name("A conversation's id", id)
    if not id:
        raise ValueError("A conversation's id must not be empty.")
    return digest(user, id)


def _check_name(what: str, name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a text, not {type(name).__name__}.")
    if len(name) > LONGEST_ID or not name.isprintable():
        raise ValueError(f"{what} must have at most {LONGEST_ID} printable characters, not {name!r:.80}.")
