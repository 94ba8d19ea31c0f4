"""Failing at once while a store does not answer."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from agency.errors import TransientError


class CircuitBreaker:
    """After an operation has timed out, refuses the next ones for a while.

    Otherwise each operation in the queue would wait for a timeout of its own.

    Args:
        where: Names the store in an error.
        timeout: The store's time limit, in seconds. A failure that takes half as long counts as a timeout,
            and operations are then refused for this long.
    """

    def __init__(self, where: str, *, timeout: float) -> None:
        self._where = where
        self._timeout = timeout
        self._retry_at = 0.0

    @contextmanager
    def guard(self, explanation: str) -> Iterator[None]:
        """Run one operation. `explanation` ends the error of a refused one, as in "so no call is made"."""
        if (started := time.monotonic()) < self._retry_at:
            raise TransientError(f"{self._where} is not answering, {explanation}.")
        try:
            yield
        except Exception:
            if (now := time.monotonic()) - started > self._timeout / 2:
                self._retry_at = now + self._timeout
            raise
