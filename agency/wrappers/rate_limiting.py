"""Making calls wait their turn."""

import asyncio
import time
from contextlib import nullcontext
from functools import partial
from typing import Protocol

from agency._checks import check_count, check_number
from agency._loops import Gate
from agency.client import Client, Reply, Request
from agency.wrappers._base import Wrapper


class Limiter(Protocol):
    async def acquire(self) -> object: ...


class RateLimiting(Wrapper):
    """Makes calls wait until every limit allows them, first come first served.

    `per_second` and `concurrency` hold for this object, across all of the process's loops and threads.

    Args:
        client: The client to call.
        *limiters: Objects with `async acquire()`, such as `aiolimiter.AsyncLimiter`. Such a limiter
            belongs to one event loop.
        per_second: Spaces the calls evenly, with no burst. 0.5 is one call in two seconds.
        concurrency: The most calls in flight at once.
    """

    def __init__(
        self,
        client: Client,
        *limiters: Limiter,
        per_second: float | None = None,
        concurrency: int | None = None,
    ) -> None:
        super().__init__(client)
        for limiter in limiters:
            if not callable(getattr(limiter, "acquire", None)):
                raise TypeError(f"A limiter needs `async acquire()`; for a rate, say per_second={limiter!r}.")
        self._limiters = list(limiters)
        if per_second is not None:
            check_number("per_second", per_second)
            self._limiters.append(_Pace(per_second))
        if concurrency is not None:
            check_count("concurrency", concurrency)
        if not self._limiters and concurrency is None:
            raise ValueError("RateLimiting needs a limit: per_second, concurrency or a limiter.")
        self._places = nullcontext() if concurrency is None else Gate(concurrency)
        self._line = Gate(1)

    async def complete(self, request: Request) -> Reply:
        """Wait, then call the client."""
        async with self._places:
            async with self._line:
                for limiter in self._limiters:
                    await limiter.acquire()
            return await self.client.complete(request)


class _Pace:
    """An `AsyncLimiter` with no burst that follows its callers from loop to loop, one caller at a time."""

    def __init__(self, per_second: float) -> None:
        from aiolimiter import AsyncLimiter

        self._interval = 1 / per_second
        self._new_limiter = partial(AsyncLimiter, 1, self._interval)
        self._limiter = self._new_limiter()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._next_at = 0.0

    async def acquire(self) -> None:
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            await asyncio.sleep(self._next_at - time.monotonic())
            self._loop, self._limiter = loop, self._new_limiter()
        await self._limiter.acquire()
        self._next_at = time.monotonic() + self._interval
