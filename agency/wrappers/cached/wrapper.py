"""Answering a repeated request from a cache."""

import asyncio
import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from agency._calls.attempt import Attempt
from agency._calls.backend import Backend, Stack, describe
from agency._calls.scope import current_scope, record_attempt, recorded
from agency._calls.user_clients import complete_and_record, records_attempts
from agency._util.checks import check_number
from agency._util.fields import without_unset
from agency._util.text import shorten
from agency.client import Client, Reply, Request
from agency.errors import AgencyError, CacheMissError, IncompleteReplyError, RequestError
from agency.record import Price
from agency.wrappers._base import Wrapper
from agency.wrappers._dates import without_date
from agency.wrappers.cached.entries import VERSION, Entries
from agency.wrappers.cached.shared_call import SharedCall
from agency.wrappers.cached.stores import Cache, Recordings

_canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


class Cached(Wrapper):
    """Answers a request that was made before from a cache, and merges equal requests that are in flight.

    The key is the whole request, with the endpoint and the defaults of the provider behind the wrappers.
    Providers whose API keys or headers differ share no replies, except in `Recordings` or a `namespace`.
    A hit is streamed too. Errors, refusals, empty replies, fallback replies and those of a turn that ended in
    `OutputError` are not served again, except that `evaluate` replays the failures of its agents. A damaged
    entry is a miss, and a broken cache is a logged warning. The reply to a request with `today` is served on
    that day only, except as a recording.

    Args:
        client: The client to call on a miss.
        cache: A `MemoryCache`, a `DiskCache`, a `RedisCache`, `Recordings`, or any other `Cache`.
        ttl: The seconds for which an entry is good. The default is for ever.
        replay_only: Never calls the client: a miss raises `CacheMissError`. It turns a cache into recordings
            for offline tests.
        namespace: Stands for the provider, its API key and its headers in the key. It is required if the
            client has no `endpoint`.
        timeout: The seconds to wait for the cache before going on without it. A write is waited for a quarter
            as long, and then goes on in the background.
    """

    def __init__(
        self,
        client: Client,
        cache: Cache,
        *,
        ttl: float | None = None,
        replay_only: bool = False,
        namespace: str | None = None,
        timeout: float = 1.0,
    ) -> None:
        super().__init__(client)
        if ttl is not None:
            check_number("ttl", ttl)
        check_number("timeout", timeout)
        if isinstance(cache, type) or not (hasattr(cache, "get") and hasattr(cache, "set")):
            raise TypeError(f"Cached needs a cache such as MemoryCache() or DiskCache(path), not {cache!r}.")
        self._provider = describe(client).backend.provider
        if self._provider is None and not namespace:
            raise ValueError(
                "Cached found no `endpoint` on the client or on those that it holds as `client`. Pass "
                "namespace=, so that different models never share entries."
            )
        self._inner_prices = describe(client).prices
        self._cache = cache
        self._entries = Entries(cache, ttl=ttl, timeout=timeout, replay_only=replay_only)
        self._replay_only = replay_only
        self._namespace = namespace
        self._is_for_all_tenants = bool(namespace) or isinstance(cache, Recordings)
        self._in_flight: dict[tuple[asyncio.AbstractEventLoop, str, object], SharedCall] = {}

    @property
    def _stack(self) -> Stack:
        stack = super()._stack
        return stack._replace(cache_rejecters=(self._entries.reject, *stack.cache_rejecters))

    @records_attempts
    async def complete(self, request: Request) -> Reply:
        """Return the stored reply, or call the client and store what it says."""
        backend = describe(self.client if self._provider is None else self._provider).backend
        if backend.tenant is None or self._is_for_all_tenants:
            return await self._complete(backend, "", request)
        try:
            tenant = await backend.tenant()
        except AgencyError:
            if self._replay_only:
                raise
            # The key function failed. The wrappers inside may retry it or fall back, with no cache.
            return await complete_and_record(self.client, request)
        with tenant.keeping_key():
            return await self._complete(backend, tenant.id, request)

    async def aclose(self) -> None:
        """Finish the writes that are under way, and close the cache and the client."""
        await self._entries.aclose()
        await super().aclose()

    async def _complete(self, backend: Backend, tenant_id: str, request: Request) -> Reply:
        key = self._key(backend, tenant_id, request)
        with recorded() as recorder:
            reply = await self._join(key, request)
            # With no attempt, it came from the cache, or from a call that another caller pays for.
            if recorder.last_success is None:
                hit = Attempt.made(backend, request, recorder.started, reply)
                hit.prices = self._budgets_prices()
                record_attempt(hit)
        if (attempt := recorder.last_success) is not None:
            attempt.invalidators += (partial(self._entries.reject, key, today=request.today),)
            attempt.cache_keys += (key,)
        return reply

    def _budgets_prices(self) -> Mapping[str, Price]:
        """Return the prices of the budgets inside and around this wrapper, since a hit passes none."""
        prices = self._inner_prices
        for limit in current_scope().limits:
            if around := getattr(limit, "prices", None):
                prices = {**prices, **around}
        return prices

    async def _join(self, key: str, request: Request) -> Reply:
        # A stream that may start afresh cannot be shared with a sink that may not.
        name = key if request.restart is None else f"{key} restartable"
        shared = self._shared_call(name, key, request)
        try:
            return await shared.join(request.sink, request.restart)
        except IncompleteReplyError:
            if request.sink is not None or not shared.streamed:
                raise
        # Another caller's stream could not be retried. This caller has had no text, so its call can be.
        return await self._shared_call(f"{key} plain", key, request).join(None)

    def _shared_call(self, name: str, key: str, request: Request) -> SharedCall:
        # Callers under other limits share no call: one's budget must not pay for another's, or refuse it.
        slot = (asyncio.get_running_loop(), name, current_scope().limits)
        if slot not in self._in_flight:
            self._in_flight[slot] = SharedCall(
                partial(self._fetch, key), request, partial(self._in_flight.pop, slot)
            )
        return self._in_flight[slot]

    def _key(self, backend: Backend, tenant_id: str, request: Request) -> str:
        scope: dict[str, Any] = {"namespace": self._namespace}
        if not self._namespace:
            scope = backend.cache_scope | {"tenant": tenant_id}
        try:
            text = _canonical_json([VERSION, without_unset(**scope), without_date(request).to_dict()])
        except (TypeError, ValueError) as error:
            raise RequestError(f"The request's params must be JSON values: {error}.") from None
        return hashlib.sha256(text.encode()).hexdigest()

    async def _fetch(self, key: str, request: Request) -> Reply:
        trial = current_scope().trial
        stored = await self._entries.read(
            key, today=request.today, rejected_before=trial.time if trial else 0
        )
        if stored is not None:
            return replace(stored, cached=True)
        if self._replay_only:
            last = shorten(request.messages[-1].text, 200) if request.messages else ""
            raise CacheMissError(
                f"No reply is recorded for the request that ends with {last!r}. It was looked for in "
                f"{self._cache!r}, under {self._namespace or self._provider!r}. A change to any message, "
                "tool or option makes a new request, as does another API key or header unless the cache is "
                "Recordings or has a namespace. To record one, run it once without replay_only."
            )
        reply = await complete_and_record(self.client, request)
        message = reply.message
        has_content = message.text.strip() or message.tool_calls or message.attachments
        is_empty = not has_content and reply.finish != "unfinished"
        # An empty value is asked for again, and a replay of that turn needs both replies.
        # An evaluation's replay needs its failures too.
        if not reply.fallback and (not is_empty or request.output_schema is not None or trial is not None):
            rejected = is_empty or reply.finish == "refusal"
            await self._entries.write(key, reply, rejected=rejected, today=request.today)
        return reply
