"""Answer the rows of agency map --temporal, beside any number of other workers."""

import argparse
import asyncio
import signal
from contextlib import suppress
from datetime import timedelta

from agency import AgencyError
from agency._util.checks import import_extra
from agency.cli._map.clients import check_priced, row_client
from agency.cli._options import (
    TASK_QUEUE,
    add_limit_arguments,
    add_model_arguments,
    add_temporal_arguments,
    check_counts,
    given_options,
    model_options,
    open_provider,
)
from agency.cli._script import model_name, note
from agency.wrappers._base import close

_GRACE = timedelta(seconds=25)  # Within the 30 s that Kubernetes gives.
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_temporal_arguments(parser, required=True)
    parser.add_argument("--concurrency", type=int, default=64, metavar="N", help="rows at once (default: 64)")
    add_limit_arguments(parser)
    add_model_arguments(parser)


async def run(arguments: argparse.Namespace) -> int:
    check_counts(arguments, "concurrency", "requests_per_minute", "tokens_per_minute")
    given_options(arguments)  # Raises if a flag is wrong.
    import_extra("temporalio", extra="temporal", feature="agency worker")
    from temporalio.worker import Worker

    from agency.cli._map.workflow import MapRows, RowAnswerer, connect
    from agency.temporal import AgencyPlugin

    provider, queue = open_provider(arguments), arguments.task_queue or TASK_QUEUE
    check_priced(provider, arguments)
    has_limit = arguments.budget is not None or arguments.requests_per_minute or arguments.tokens_per_minute
    if has_limit and not arguments.store:
        note("These limits are this worker's own. To share them, give every worker the same --store.")
    client, options = row_client(provider, arguments, name=queue), model_options(arguments, provider)
    rows = RowAnswerer(client, model_name(arguments.model), options, has_store=bool(arguments.store))
    try:
        temporal = await connect(
            arguments.temporal, AgencyPlugin(clients={"main": client}, store=arguments.store)
        )
        worker = Worker(
            temporal,
            task_queue=queue,
            workflows=[MapRows],
            activities=[rows.answer_row],
            max_concurrent_activities=arguments.concurrency,
            graceful_shutdown_timeout=_GRACE,
        )
        stop = asyncio.Event()
        with suppress(NotImplementedError):  # Windows has no such handlers.
            for number in _STOP_SIGNALS:
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with worker:
            note(f"Listening on the task queue {queue!r} at {arguments.temporal}.")
            await stop.wait()
            for number in _STOP_SIGNALS:
                signal.signal(number, signal.SIG_DFL)  # A second signal ends the process at once.
            note(f"Stopping. Calls under way have {_GRACE.seconds} s to finish.")
    except RuntimeError as error:  # Such as a namespace that does not exist.
        raise AgencyError(f"The worker failed: {error}") from None
    finally:
        await close(client)
    return 0
