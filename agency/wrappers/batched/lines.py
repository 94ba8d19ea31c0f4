"""Making an attempt as a line of a batch: one that an earlier run has sent, or else a new one."""

# A `Batched` is a part of its provider that lives in another package.
# ruff: noqa: SLF001

import asyncio
import hashlib
import json
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import replace
from functools import partial

from agency._calls.attempt import Attempt
from agency._calls.backend import Backend
from agency._calls.receipt import Receipt
from agency._calls.scope import current_scope
from agency._calls.sending import make_attempt
from agency._calls.usage import BATCH_TIER
from agency.client import Reply, Request
from agency.errors import AgencyError, AuthError, BudgetError, RequestError, TransientError
from agency.providers._batch_apis.api import LineResult, reply_body
from agency.providers._batch_apis.provider import Batchable
from agency.providers._http.session import read_document
from agency.providers._http.tenant import Tenant
from agency.providers._sink_writer import SinkWriter
from agency.providers._wire.target import Target
from agency.wrappers._dates import without_date
from agency.wrappers.batched.dispatcher import Call, Dispatcher
from agency.wrappers.batched.store import BatchStore, StoredLine

_MOST_SENDS = 3


class _SendAgain(Exception):
    """The line cost nothing: its batch never started, or an earlier run left it failed."""


class Lines:
    """The attempts of one `Batched`.

    Args:
        provider: Writes the requests and reads the replies.
        store: Where the lines are.
        dispatcher: Lends the running event loop's dispatcher.
        gather: The seconds within which calls count as made together.
        any_key: Takes a stored line whatever tenant asked for it.
    """

    def __init__(
        self,
        provider: Batchable,
        store: BatchStore,
        dispatcher: Callable[[], AbstractAsyncContextManager[Dispatcher]],
        *,
        gather: float,
        any_key: bool,
    ) -> None:
        self._provider = provider
        self._store = store
        self._dispatcher = dispatcher
        self._gather = gather
        self._any_key = any_key
        self._tenant: Tenant | None = None
        self._set_aside: defaultdict[str, list[tuple[object, StoredLine]]] = defaultdict(list)

    def backend(self) -> Backend:
        return self._provider._backend()._replace(claim_batch_line=self._set_line_aside)

    async def complete(self, request: Request) -> Reply:
        return await self._provider._complete_through(request, self._attempt_after_refunds)

    async def is_stored(self, request: Request) -> bool:
        return bool(await self._store.keys_starting_with(self._first_hash(request)))

    async def _set_line_aside(self, request: Request) -> bool:
        """Claim a stored line for the attempt that is about to be made, so that no equal call takes it."""
        try:
            as_given = self._first_hash(request)
            for asked in (as_given, *await self._store.hashes_known_as(as_given)):
                # The key function is asked only if there is a line, since it may be slow or down.
                if await self._store.keys_starting_with(asked) and await self._claim_for(request, asked):
                    return True
        except AgencyError:
            pass  # The attempt raises the error again, if this client's turn comes.
        return False

    async def _claim_for(self, request: Request, asked: str) -> bool:
        key, other_keys = await self._keys(asked)
        # A Fallback inside another asks again for the same call, with the same tuple of messages.
        if any(messages is request.messages for messages, _ in self._set_aside.get(key, ())):
            return True
        if (line := await self._store.claim(key, other_keys)) is not None:
            self._set_aside[key].append((request.messages, line))
        return line is not None

    async def _attempt_after_refunds(self, writer: SinkWriter, request: Request, target: Target) -> Reply:
        try:
            return await self._attempt(writer, request, target)
        except BudgetError as error:
            if error.billable or self._store.path is None:
                raise
        # A budget takes a killed run's reservations as spent until calls claim that run's lines. Once the
        # calls that were made with this one have done so, the budget has this one wait for their refunds.
        await asyncio.sleep(self._gather)
        return await self._attempt(writer, request, target)

    async def _attempt(self, writer: SinkWriter, request: Request, target: Target) -> Reply:
        # The key is made before a budget limits the reply, since the limit differs from run to run.
        asked = self._hash(request, target)
        key, other_keys = await self._keys(asked)
        # A user's wrapper may have changed the request since a Fallback, which will look it up as it was.
        for earlier in current_scope().fallback_requests:
            with suppress(RequestError):  # It may have had no model until that wrapper gave it one.
                if (alias := self._first_hash(earlier)) != asked:
                    await self._store.add_alias(alias, asked)
        async with self._dispatcher() as dispatcher:
            sends = 0
            while sends < _MOST_SENDS:  # A round that sends nothing removes a stored line.
                stored = self._take_set_aside(key) or await dispatcher.claim(key, other_keys)
                sends += stored is None
                send = partial(self._send, dispatcher, key, stored, target, writer)
                try:
                    with suppress(_SendAgain):
                        return await make_attempt(
                            self.backend(), request, send, stored.receipt if stored else Receipt()
                        )
                except BaseException:
                    if stored is not None:
                        self._store.release(key, stored.id)
                    raise
        raise TransientError(f"The batch API did not start this call's batch in {_MOST_SENDS} tries.")

    async def _send(
        self,
        dispatcher: Dispatcher,
        key: str,
        stored: StoredLine | None,
        target: Target,
        writer: SinkWriter,
        attempt: Attempt,
        request: Request,
    ) -> Reply:
        path, body, reader = self._provider._write(request, target, writer)
        receipt, limit = attempt.receipt or Receipt(), attempt.reply_limit
        attempt.body = body
        attempt.start()
        if stored is not None and receipt.is_stored:
            attempt.batch_line = stored.id
            try:
                if receipt.reserved:  # A budget that is new in this run may be among them.
                    await self._store.add_to_receipt(stored.id, receipt.reserved)
                line, result = stored.id, await dispatcher.collect(stored, request.model)
            except AgencyError as error:
                error.billable = True
                raise
        else:
            receipt.limit, receipt.cut_by = limit.tokens if limit.is_reserved else None, limit.cut_by
            line, result = await _send_new(dispatcher, Call(key, path, request, body, receipt), attempt)
        if receipt.reserved:
            # This comes before the budgets settle. A kill between the two then loses a refund, and never
            # makes one twice.
            receipt.settled += await self._store.settle_receipt(line, receipt.reserved)

        try:
            if result is None:
                attempt.is_sent = False
                raise _SendAgain
            reply = read_document(self._provider.endpoint + path, reply_body(result), reader)
        except (AgencyError, _SendAgain):
            await self._store.remove_line(line)
            raise
        if self._store.path is None:
            await self._store.remove_line(line)  # No later run can ask for it.
        attempt.invalidators += (partial(self._store.remove_line, line),)
        return writer.with_stops_applied(replace(reply, tier=BATCH_TIER))

    def _take_set_aside(self, key: str) -> StoredLine | None:
        if key not in self._set_aside:
            return None
        _, line = self._set_aside[key].pop()
        if not self._set_aside[key]:
            del self._set_aside[key]
        return line

    def _first_hash(self, request: Request) -> str:
        return self._hash(*self._provider._first_attempt(request))

    def _hash(self, request: Request, target: Target) -> str:
        # Not a hash of the body, which a later release may write differently.
        url = self._provider.endpoint + self._provider._path(request)
        asked = [url, without_date(request).to_dict(), sorted(target.refused)]
        return hashlib.sha256(json.dumps(asked, sort_keys=True, default=str).encode()).hexdigest()

    async def _keys(self, asked: str) -> tuple[str, list[str]]:
        """Return the key for a line of this request, and the keys of other lines that may answer it.

        A key is the request's hash, a mark that says whether the tenant's id may change, and that id. Release
        0.2 stored only the hash, so such a line goes to the first tenant that asks.
        """
        if self._store.path is None:
            return asked, []
        if self._tenant is None:
            tenant = await self._provider._tenant()
            self._tenant = self._tenant or tenant  # One id for the whole run, even if the key changes.
        key = f"{asked}{'~' if self._tenant.may_change else ':'}{self._tenant.id}"
        stored = await self._store.keys_starting_with(asked)
        usable = [each for each in stored if self._any_key or each in (key, asked)]
        if self._tenant.may_change and not usable and any(each.startswith(f"{asked}~") for each in stored):
            raise AuthError(
                f"{self._store.path} has this request under another key, which may be this tenant's earlier "
                "one. If so, pass any_key=True to Batched, to collect it. If not, give each tenant a store."
            )
        return key, [each for each in usable if each != key]


async def _send_new(dispatcher: Dispatcher, call: Call, attempt: Attempt) -> tuple[str, LineResult | None]:
    try:
        return await dispatcher.send(call)
    except AgencyError as error:
        error.billable = call.is_sent
        raise
    except asyncio.CancelledError:
        attempt.is_sent = call.is_sent  # A call that is cancelled while its batch gathers costs nothing.
        raise
    finally:
        attempt.batch_line = call.line
