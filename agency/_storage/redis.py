"""Connections to Redis, and its failures."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from agency._runtime.event_loops import PerLoop
from agency._storage.breaker import CircuitBreaker
from agency._util.checks import import_extra
from agency.errors import TransientError

REDIS_SCHEMES = ("redis://", "rediss://", "unix://")

_TIMEOUT = 3.0
_CONNECTIONS = 32


def redis_options() -> dict[str, Any]:
    """Return short time limits, and no retries: a write that is sent twice would be counted twice."""
    return {"socket_timeout": _TIMEOUT, "socket_connect_timeout": _TIMEOUT, "retry": None}


class RedisFailures:
    """Turns one server's failures into ours.

    Attributes:
        where: The server, without its password.
    """

    def __init__(self, redis: ModuleType, url: str) -> None:
        parts = urlsplit(url)
        self.where = f"Redis at {parts.netloc.rpartition('@')[2]}{parts.path}"
        self._redis = redis
        self._breaker = CircuitBreaker(self.where, timeout=_TIMEOUT)

    @contextmanager
    def guard(self, consequence: str) -> Iterator[None]:
        try:
            with self._breaker.guard(consequence):
                yield
        except self._redis.RedisError as error:
            raise TransientError(f"{self.where} cannot be used, {consequence}: {error}") from None


class AsyncRedis:
    """A pool of connections for each event loop. `consequence` says, in an error, what a failure means."""

    def __init__(self, url: str, *, feature: str, consequence: str) -> None:
        self._redis = import_extra("redis.asyncio", extra="redis", feature=feature)
        self._url = url
        self._consequence = consequence
        self._failures = RedisFailures(self._redis, url)
        self._clients: PerLoop[Any] = PerLoop()

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[Any]:
        async with self._clients.use(partial(_open, self._redis, self._url)) as (client, slots), slots:
            with self._failures.guard(self._consequence):
                yield client

    async def aclose(self) -> None:
        await self._clients.aclose()


@asynccontextmanager
async def _open(redis: ModuleType, url: str) -> AsyncIterator[tuple[Any, asyncio.Semaphore]]:
    client = redis.Redis.from_url(url, **redis_options())
    try:
        yield client, asyncio.Semaphore(_CONNECTIONS)
    finally:
        await client.aclose()
