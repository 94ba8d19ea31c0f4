"""Gathering one event loop's calls into batches, and waking each when its result has come."""

import asyncio
import contextvars
import copy
import logging
import os
from collections import defaultdict
from collections.abc import Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from agency._calls.receipt import Receipt
from agency._runtime.event_loops import cancel_and_wait
from agency.client import Request
from agency.errors import AgencyError, ContextOverflowError, RequestError, TransientError
from agency.providers._batch_apis.api import BatchApi, LineResult, QueueFull, line_id
from agency.tokens import estimate_input
from agency.wrappers.batched.jobs import Jobs
from agency.wrappers.batched.room import Room
from agency.wrappers.batched.store import BatchStore, StoredLine

logger = logging.getLogger(__package__)

_CANCELLED = "Its batch was cancelled before it was sent."


@dataclass
class Call:
    """A request, ready to be a line.

    Attributes:
        key: The same for one tenant's equal requests, in any run.
        path: Its route. All of a batch's lines have one route and one model.
        request: What it asks.
        body: Its JSON.
        receipt: What budgets have reserved for it.
        is_sent: Whether its batch has begun to go out, and has not been refused.
        line: The id of its line, once it has one.
    """

    key: str
    path: str
    request: Request
    body: bytes
    receipt: Receipt
    is_sent: bool = False
    line: str | None = None


@dataclass(eq=False)
class _Group:
    """The calls of the next batch. Each has a future for its line's id and its batch's tag."""

    path: str
    model: str | None
    calls: dict[asyncio.Future[tuple[str, str]], Call] = field(default_factory=dict)
    size: int = 0
    is_full: asyncio.Event = field(default_factory=asyncio.Event)
    is_sent: asyncio.Event = field(default_factory=asyncio.Event)
    # The keys of calls that were cancelled while the batch was going out. Their lines are sent all the same.
    abandoned: set[str] = field(default_factory=set)


class Dispatcher:
    """One event loop's calls and batches. `gather` and `poll` are those of `Batched`."""

    def __init__(self, api: BatchApi, store: BatchStore, *, gather: float, poll: float) -> None:
        self.jobs = Jobs(api, store, poll)
        self._api = api
        self._store = store
        self._gather = gather
        self._rooms: dict[str | None, Room] = defaultdict(lambda: Room(api.max_bytes, poll))  # By model.
        self._groups: list[_Group] = []  # Those that gather calls or wait for room.
        self._sending: list[_Group] = []
        self._waiting: dict[str, set[asyncio.Future[None]]] = {}  # By the tag of a batch that is followed.
        self._cancellations = 0
        self._tasks: set[asyncio.Task[None]] = set()

    async def aclose(self) -> None:
        """Stop following batches, without cancelling any."""
        await cancel_and_wait(*self._tasks)
        await self._api.aclose()

    async def claim(self, key: str, other_keys: Sequence[str]) -> StoredLine | None:
        for group in [group for group in self._sending if key in group.abandoned]:
            await group.is_sent.wait()  # The cancelled call's line can then be claimed.
        return await self._store.claim(key, other_keys)

    async def collect(self, line: StoredLine, model: str | None) -> LineResult | None:
        """Return a claimed line's result, or None if the line has to be sent again."""
        if line.result is not None:
            return line.result if "reply" in line.result else None
        batch = await self._store.batch(line.tag)
        try:
            result = await self._result(line.id, line.tag, model)
        except QueueFull:
            return None
        # A cancellation that came before this call was not meant for it.
        return None if result and batch and batch.cancelled and "unanswered" in result else result

    async def send(self, call: Call) -> tuple[str, LineResult | None]:
        """Return the id of a new line, with its result, or with None if its batch never started."""
        cancellations = self._cancellations
        while cancellations == self._cancellations:
            try:
                return await self._send_once(call)
            except QueueFull as refusal:
                limit = refusal.token_limit
                if refusal.was_alone and limit is not None and estimate_input(call.request) > limit:
                    raise ContextOverflowError(
                        f"The request is larger than the vendor's whole queue of batches. {refusal}"
                    ) from None
                if refusal.is_final:
                    raise TransientError(
                        f"The vendor's queue of batches has stayed full. {refusal}"
                    ) from None
        raise RequestError(_CANCELLED)

    async def cancel(self) -> None:
        """Fail the calls that are not yet sent, and cancel every stored batch."""
        self._cancellations += 1
        for group in self._groups:
            _fail(group.calls, RequestError(_CANCELLED))
        for group in list(self._sending):  # A batch is in the store only after its upload.
            await group.is_sent.wait()
        # They go together, so that a batch that is slow to be cancelled, or cannot be, delays no other.
        cancellations = map(self.jobs.cancel, await self._store.open_tags())
        for error in await asyncio.gather(*cancellations, return_exceptions=True):
            if error is not None:
                raise error

    async def _send_once(self, call: Call) -> tuple[str, LineResult | None]:
        if self._size(call) > self._api.max_bytes:
            raise ContextOverflowError(
                f"The request is larger than a whole batch may be: {self._api.max_bytes} bytes."
            )
        sent: asyncio.Future[tuple[str, str]] = asyncio.get_running_loop().create_future()
        self._add(sent, call)
        try:
            call.line, tag = await sent
            return call.line, await self._result(call.line, tag, call.request.model)
        except QueueFull:
            call.is_sent = False  # Its line is gone from the store.
            raise
        except BaseException:
            if sent.cancelled():
                for group in self._sending:
                    if sent in group.calls:
                        group.abandoned.add(call.key)
            elif sent.done() and sent.exception() is None:
                self._store.release(call.key, sent.result()[0])
            raise

    def _size(self, call: Call) -> int:
        return len(call.body) + self._api.line_overhead

    def _add(self, sent: asyncio.Future[tuple[str, str]], call: Call) -> None:
        """Put a call in the newest group of its route and model, or in a new group if that one is full."""
        api, kind = self._api, (call.path, call.request.model)
        group = next((each for each in reversed(self._groups) if (each.path, each.model) == kind), None)
        if (
            group is None
            or len(group.calls) == api.max_lines
            or group.size + self._size(call) > api.max_bytes
        ):
            if group is not None:
                group.is_full.set()
            self._groups.append(group := _Group(*kind))
            self._start(self._gather_and_send(group))
        group.calls[sent] = call
        group.size += self._size(call)
        if len(group.calls) == api.max_lines:
            group.is_full.set()

    async def _gather_and_send(self, group: _Group) -> None:
        timer = asyncio.get_running_loop().call_later(self._gather, group.is_full.set)
        try:
            await group.is_full.wait()
        finally:
            timer.cancel()
        room = self._rooms[group.model]
        await room.wait()
        self._groups.remove(group)
        # The group keeps the calls that fit in the room. The others join a later group.
        calls, group.calls, group.size = group.calls, {}, 0
        for sent, call in calls.items():
            if sent.done():
                continue
            if group.calls and group.size + self._size(call) > room.max_bytes:
                self._add(sent, call)
            else:
                group.calls[sent] = call
                group.size += self._size(call)
        if group.calls:
            tag = os.urandom(12).hex()
            self._waiting[tag] = set()
            await self._run(tag, group.model, group)

    async def _run(self, tag: str, model: str | None, group: _Group | None = None) -> None:
        """Send a group as a batch, if one is given. Then follow the batch, and wake the calls that wait."""
        room, unsent = self._rooms[model], group.calls if group else {}
        try:
            with room.taken(group.size if group else None):
                if group is not None:
                    await self._send(tag, group)
                await self.jobs.follow(tag, is_new=group is not None)
        except Exception as error:
            if isinstance(error, QueueFull):
                error.was_alone = len(unsent) == 1 and not room.running
                self._on_refusal(error, model)
            _fail([*unsent, *self._waiting.pop(tag)], error)
            return
        for ended in self._waiting.pop(tag):
            if not ended.done():
                ended.set_result(None)

    async def _send(self, tag: str, group: _Group) -> None:
        calls = group.calls.values()
        for call in calls:
            call.is_sent = True
        self._sending.append(group)
        try:
            lines = [(call.key, call.receipt) for call in calls]
            await self.jobs.send(tag, group.path, lines, [call.body for call in calls])
            for number, (sent, call) in enumerate(group.calls.items()):
                if sent.cancelled():
                    self._store.release(call.key, line_id(tag, number))
                else:
                    sent.set_result((line_id(tag, number), tag))
        except asyncio.CancelledError:
            for number, call in enumerate(calls):
                self._store.release(call.key, line_id(tag, number))
            raise
        except Exception:
            for call in calls:
                call.is_sent = False
            raise
        finally:
            self._sending.remove(group)
            group.is_sent.set()

    def _on_refusal(self, refusal: QueueFull, model: str | None) -> None:
        refusal.is_final = self._rooms[model].give_up()
        if not refusal.is_final:
            logger.warning("The vendor's queue is full, so a batch will wait for room. %s", refusal)
            return
        for group in self._groups:
            if group.model == model:
                _fail(group.calls, refusal)

    async def _result(self, line: str, tag: str, model: str | None) -> LineResult | None:
        """Wait for a batch to end, and return the result of one of its lines."""
        if tag not in self._waiting:
            self._waiting[tag] = set()
            self._start(self._run(tag, model))
        ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting[tag].add(ended)
        try:
            await ended
        except AgencyError:
            if (result := await self._store.result(line)) is None:
                raise
            return result  # It came before the download failed.
        return await self.jobs.result(line)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        # It serves many callers, so it must not hold the recorder and the trace of the first.
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _fail(futures: Iterable[asyncio.Future[Any]], error: Exception) -> None:
    for future in futures:
        if not future.done():
            future.set_exception(copy.copy(error))  # A shared one would collect every caller's traceback.
