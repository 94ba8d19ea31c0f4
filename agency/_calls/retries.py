"""The retries that an agent makes by itself."""

import logging

from agency._calls.scope import record_wait
from agency._calls.sinks import SinkTracker
from agency._calls.user_clients import complete_and_record
from agency._runtime.backoff import RetryPolicy
from agency.client import Client, Reply, Request
from agency.errors import TransientError

logger = logging.getLogger("agency.wrappers.retrying")

# As in the vendors' SDKs.
_DEFAULT_POLICY = RetryPolicy(attempts=3, base_wait=0.5, max_wait=1.0)
_LONGEST_RETRY_AFTER = 60.0


async def complete_with_default_retries(client: Client, request: Request) -> Reply:
    """Call a client, and try twice more after a hosted provider's error that no wrapper has dealt with."""
    tracker = SinkTracker(request)

    def may_retry(error: TransientError) -> bool:
        return error.needs_retry and not tracker.has_text and (error.retry_after or 0) <= _LONGEST_RETRY_AFTER

    try:
        return await _DEFAULT_POLICY.run(
            lambda: complete_and_record(client, tracker.next_request()),
            on_retry=report_retry,
            may_retry=may_retry,
        )
    except TransientError as error:
        error.needs_retry = False  # This call may be inside another agent's.
        raise


def report_retry(attempt: int, wait: float, error: TransientError) -> None:
    logger.warning("Attempt %d failed; trying again in %.2f s. %s", attempt, wait, error)
    record_wait(wait)
