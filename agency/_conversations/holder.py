"""Holding one conversation: saving its agent's history, and renewing and giving up its lease."""

import asyncio
import logging
import time
from dataclasses import replace
from itertools import takewhile
from typing import Any

from agency._calls.recorder import Recorder
from agency._conversations.database import Database
from agency._conversations.history import Snapshot, StoredHistory
from agency._conversations.rows import MESSAGES, WORKING, Place, changed_places, decode, encode
from agency._conversations.tables import Change, Claim, Header
from agency._runtime.workflows import new_id
from agency._turn.question import Question
from agency._turn.teams.progress import waited_ids
from agency._util.text import one_line, printable
from agency.agent import Agent
from agency.errors import AgencyError, BusyError, TransientError
from agency.memory.vector import erase_passages
from agency.messages import STEERING, Message

logger = logging.getLogger(__name__)

_RENEWALS_PER_LEASE = 3
_NEARLY_ALL = 0.9
_SOON = 0.05
_FIRST_WAIT, _LONGEST_WAIT = 0.05, 1.0
_TITLE_CHARACTERS = 80

# The part `MESSAGES` is "", so this is its rows from a position on, and all rows of the other parts.
_ROWS_FROM = """
SELECT part, position, message FROM agency_messages WHERE conversation = ? AND (part, position) >= ('', ?)
"""
_SET_BRANCH = "UPDATE agency_conversations SET branch = ? WHERE key = ? AND holder = ?"
_POSITION_OF = "SELECT max(position) FROM agency_messages WHERE conversation = ? AND part = '' AND id = ?"


class Holder:
    """The `Keeper` of an agent that has a conversation's lease.

    A save names the holder, and the database refuses it once another has taken the lease. Since a turn
    saves before it starts a tool, a holder that has lost its lease starts none.

    Attributes:
        agent: The fork that has the conversation's messages.
        claim: Has the conversation's `key` in the tables, and this lease's `holder`.
        is_interrupted: Whether a turn was cut off by its worker's end, and nobody has gone on with it. It is
            stored, so set it to leave a turn to the next holder.
    """

    def __init__(self, database: Database, claim: Claim, header: Header, agent: Agent) -> None:
        self.agent = agent
        self.claim = claim
        self.is_interrupted = bool(header.is_running)
        self._database = database
        self._state = agent._state  # noqa: SLF001
        self._history = StoredHistory(self._state)
        self._title = header.title
        self._usd = header.usd
        self._recorder, self._priced = Recorder(), 0
        # The rows that may be in the table. A row is None if a save of it may or may not have taken effect.
        self._rows: dict[Place, Any] = {}
        self._stored = Snapshot({}, header.length, header.tail, header.state)
        self._stored_fields: tuple[object, ...] | None = (header.usd, header.is_running)
        self._known_state = header.state  # The agent's `Snapshot.state` when it last read or wrote.
        self._revision = 0
        self._expires = time.monotonic() + claim.lease
        self._end: BusyError | None = None
        self._lock = asyncio.Lock()
        self._loop = asyncio.get_running_loop()
        self._renewal: asyncio.Task[None] | None = None
        self._timer = self._loop.call_later(claim.lease / _RENEWALS_PER_LEASE, self._start_renewal)
        self._is_read = False

    async def read(self) -> None:
        """Give the agent the working history. An agent with no memory gets every message."""
        _, _, tail, state = self._stored
        if self.agent.config.memory is None and tail:
            await self._restore(0, "{}")
        else:
            await self._restore(tail, state)
        self._is_read, self._state.keeper = True, self

    async def position_of(self, message_id: str) -> int | None:
        """Return the position of the stored message whose `agent_data` has this `id`."""
        [(position,)] = await self._database.query(_POSITION_OF, self.claim.key, message_id)
        return None if position is None else int(position)

    async def messages_from(self, position: int) -> list[Message]:
        """Return the stored messages from this position on, also those that a memory has dropped."""
        stored = await self._database.query(_ROWS_FROM, self.claim.key, position)
        return list(decode(stored, [MESSAGES]).values())

    async def rewind(self, position: int, *messages: Message) -> None:
        """Take back the messages from this position on, and add these. A save then stores both together."""
        await self.save()
        async with self._lock:
            ids, (_, _, tail, state) = waited_ids(self._state.messages), self._stored
            was_dropped = position < tail
            # What a memory has made of the history is kept only if none of it rests on a message that goes.
            if was_dropped or self.agent.config.memory is None:
                tail, state = 0, "{}"
            await self._restore(tail, state, position)
            self._state.question = Question()
            self.agent.append(*messages)
            self._history.keep_waited_ids(ids)
            self._title = self._title if position else ""
        if was_dropped:
            await self._start_new_branch()

    async def add_question(self, message: Message) -> None:
        """Add a message as a question of its own, even if no turn has begun since the message before."""
        self._state.question = Question()
        self.agent.append(message)
        await self._state.events.flush()

    def add_unfinished_reply(self, text: str, steered: int) -> None:
        """Add the start of a reply that a user has read, unless the history has that reply.

        Args:
            text: What was streamed before the turn was cut off.
            steered: How many steering messages came while it was streamed. The reply goes before those.
        """
        history = self._state.messages
        steering = [*takewhile(lambda message: message.origin == STEERING, reversed(history))]
        index = len(history) - min(steered, len(steering))
        is_stored = any(m.role == "assistant" and m.text.startswith(text) for m in history[:index][-1:])
        if not (is_stored or self.agent.pending):
            history.insert(index, Message("assistant", text))

    def set_working_history(self, messages: list[Message]) -> None:
        """Take over the history of another agent that took the turn. What a memory dropped stays stored."""
        if self.agent.config.memory is None:
            self._state.set_history(messages)
        else:
            self._state.trim(messages)

    def begin_turn(self, recorder: Recorder) -> None:
        self._add_costs()
        self._recorder, self._priced, self.is_interrupted = recorder, 0, False

    async def save(self) -> None:
        """Write what is new. While the database is away, try until the lease would have expired."""
        await self._save(self.claim.lease, only_if_changed=True)

    def save_soon(self) -> None:
        if self._end is None:
            self._loop.call_soon_threadsafe(self._renew_in, _SOON)

    async def release(self) -> None:
        """Save, and give up the lease."""
        try:
            await self._save(0.0, only_if_changed=False)
        finally:
            self._stop(BusyError(f"The conversation {self.claim.id!r} has been closed. Open it again."))
            if self._renewal is not None:
                self._renewal.cancel()
        if not self._stored.length:
            statement = "DELETE FROM agency_conversations WHERE key = ? AND holder = ?"
            await self._database.query(statement, self.claim.key, self.claim.holder)

    async def _start_new_branch(self) -> None:
        """Have a `VectorMemory` forget what was taken back. It stores the other messages again."""
        await self.save()  # Until the whole history is the working one, its recall needs the old branch.
        await erase_passages(self.agent.config.memory, self.agent.config.branch)
        branch = new_id()
        await self._database.query(_SET_BRANCH, branch, self.claim.key, self.claim.holder)
        self.agent._config = replace(self.agent.config, branch=branch)  # noqa: SLF001

    async def _restore(self, tail: int, state: str, end: int | None = None) -> None:
        stored = await self._database.query(_ROWS_FROM, self.claim.key, tail) if self._stored.length else []
        messages = decode(stored, (MESSAGES, WORKING))
        if end is not None:
            messages = {(part, n): m for (part, n), m in messages.items() if part != MESSAGES or n < end}
        self._history.restore(messages, tail, state)
        self._rows = dict.fromkeys((part, position) for part, position, _ in stored)
        snapshot = self._history.snapshot()
        self._rows.update(snapshot.rows)
        self._known_state = snapshot.state

    async def _save(self, lease: float, *, only_if_changed: bool) -> None:
        async with self._lock:
            wait = _FIRST_WAIT
            while True:
                try:
                    return await self._write(lease, only_if_changed=only_if_changed)
                except TransientError:
                    if time.monotonic() + wait > self._expires:
                        raise
                await asyncio.sleep(wait)
                wait = min(wait * 2, _LONGEST_WAIT)

    async def _write(self, lease: float, *, only_if_changed: bool) -> None:
        if self._end is not None:
            raise BusyError(str(self._end))
        self._add_costs()
        now = self._history.snapshot() if self._is_read else self._stored
        fields = (self._usd, int(self._state.is_running or self.is_interrupted))
        written = changed_places(self._rows, now.rows)
        removed = list(self._rows.keys() - now.rows.keys()) if self._is_read else []
        is_in_doubt = self._stored_fields is None
        state = now.state
        has_changed = written or state != self._known_state or any(part != WORKING for part, _ in removed)
        if not (has_changed or is_in_doubt):
            if only_if_changed and fields == self._stored_fields:
                return
            # An agent with no memory that has only read leaves a memory's working history as it is.
            now, removed = self._stored._replace(rows=self._rows), []

        self._title = self._title or _title(now)
        self._revision += 1
        change = Change(
            key=self.claim.key,
            holder=self.claim.holder,
            revision=self._revision,
            lease=lease,
            title=self._title,
            usd=fields[0],
            length=now.length,
            tail=now.tail,
            is_running=fields[1],
            state=now.state if is_in_doubt or now.state != self._stored.state else None,
            written=[encode(place, now.rows[place]) for place in written],
            removed=removed,
        )
        self._rows.update(dict.fromkeys([*written, *removed]))
        self._stored_fields, sent = None, time.monotonic()
        if not await self._database.write(change):
            self._stop(
                BusyError(f"The conversation {self.claim.id!r} was deleted, or another worker has it now.")
            )
            raise BusyError(str(self._end))
        self._rows, self._stored, self._stored_fields = dict(now.rows), now, fields
        self._known_state, self._expires = state, sent + lease

    def _add_costs(self) -> None:
        for attempt in self._recorder.attempts[self._priced :]:
            usd = attempt.usd()
            self._usd = None if usd is None or self._usd is None else self._usd + usd
        self._priced = len(self._recorder.attempts)

    def _renew_in(self, seconds: float) -> None:
        if self._end is None and self._timer.when() > self._loop.time() + seconds:
            self._timer.cancel()
            self._timer = self._loop.call_later(seconds, self._start_renewal)

    def _start_renewal(self) -> None:
        if self._renewal is None or self._renewal.done():
            self._renewal = self._loop.create_task(self._renew())
            self._timer = self._loop.call_later(self.claim.lease / _RENEWALS_PER_LEASE, self._start_renewal)
        else:
            self._timer = self._loop.call_later(_SOON, self._start_renewal)

    async def _renew(self) -> None:
        is_just_renewed = self._expires - time.monotonic() > self.claim.lease * _NEARLY_ALL
        try:
            await self._save(self.claim.lease, only_if_changed=is_just_renewed)
        except AgencyError as error:  # The turn's next save meets the same error, unless it has passed.
            logger.warning("The lease of the conversation %r was not renewed. %s", self.claim.id, error)

    def _stop(self, reason: BusyError) -> None:
        self._end = self._end or reason
        self._timer.cancel()


def _title(snapshot: Snapshot) -> str:
    for row in snapshot.rows.values():
        if isinstance(row, Message) and row.role == "user" and row.text.strip():
            return printable(one_line(row.text[: 10 * _TITLE_CHARACTERS]))[:_TITLE_CHARACTERS]
    return ""
