"""Trying again after a transient error."""

import time

from agency._calls.backend import Stack
from agency._calls.retries import report_retry
from agency._calls.scope import changed_scope, current_scope
from agency._calls.sending import can_pause_for
from agency._calls.sinks import SinkTracker
from agency._calls.user_clients import complete_and_record, records_attempts
from agency._runtime.backoff import RetryPolicy
from agency._util.checks import check_count, check_number
from agency.client import Client, Reply, Request
from agency.errors import TransientError
from agency.wrappers._base import Wrapper


class Retrying(Wrapper):
    """Repeats a call that raised `TransientError`, unless some of its text has reached the caller.

    The wait doubles each time, with jitter, and is never shorter than the server asked for.

    Args:
        client: The client to call.
        attempts: The most calls to make, the first included. None tries for ever.
        base_wait: The first wait is between half of this many seconds and all of them.
        max_wait: The longest wait, unless the server asks for a longer one.
        deadline: No attempt starts later than this many seconds after the call. It covers the waits of a
            `RateLimiting` or a `Budget`. If a wait would pass it, the error is raised at once.
    """

    def __init__(
        self,
        client: Client,
        *,
        attempts: int | None = 5,
        base_wait: float = 1.0,
        max_wait: float = 60.0,
        deadline: float | None = None,
    ) -> None:
        super().__init__(client)
        if attempts is not None:
            check_count("attempts", attempts)
        check_number("base_wait", base_wait, zero_allowed=True)
        check_number("max_wait", max_wait, zero_allowed=True)
        if deadline is not None:
            check_number("deadline", deadline)
        self._policy = RetryPolicy(
            attempts=attempts, base_wait=base_wait, max_wait=max_wait, deadline=deadline
        )

    @property
    def _stack(self) -> Stack:
        return super()._stack._replace(retries=True)

    @records_attempts
    async def complete(self, request: Request) -> Reply:
        """Call the client until it answers. The last error is raised as it is."""
        tracker = SinkTracker(request)

        def may_retry(error: TransientError) -> bool:
            return not tracker.has_text and can_pause_for(error.retry_after or 0)

        deadline = current_scope().deadline
        if self._policy.deadline is not None:
            deadline = min(deadline, time.monotonic() + self._policy.deadline)
        try:
            with changed_scope(deadline=deadline):
                return await self._policy.run(
                    lambda: complete_and_record(self.client, tracker.next_request()),
                    on_retry=report_retry,
                    may_retry=may_retry,
                )
        except TransientError as error:
            error.needs_retry = False
            if tracker.has_text:
                raise tracker.incomplete(error) from error
            raise
