"""The stack and the agent that answer rows, in `agency map`, `agency worker` and `agency eval`."""

import argparse
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from agency import (
    Agent,
    Budget,
    Cached,
    Client,
    DiskCache,
    Options,
    Quota,
    RateLimiting,
    Request,
    Retrying,
    Usage,
)
from agency._calls.backend import describe
from agency.cli._log_flag import logged
from agency.cli._options import model_options, open_provider
from agency.cli._own_agent import open_agent
from agency.wrappers._base import close


def check_priced(client: Client, arguments: argparse.Namespace) -> None:
    backend = describe(client).backend
    if arguments.budget is not None and backend.price(Request(), Usage(1, 1)) is None:
        raise ValueError(f"No price is known for {backend.model}, so --budget cannot be kept.")


def row_client(client: Client, arguments: argparse.Namespace, name: str = "default") -> Client:
    """Add the flags' limits. Processes with the same `--store` and the same `name` share them."""
    if arguments.budget is not None:
        client = Budget(client, usd=arguments.budget, store=arguments.store, name=name)
    client = _rate_limited(client, arguments, name)
    client = Retrying(client, attempts=3)  # No deadline, since a batch or a wait for quota may take hours.
    return logged(Cached(client, DiskCache(arguments.cache)) if arguments.cache else client, arguments)


def _rate_limited(client: Client, arguments: argparse.Namespace, name: str = "default") -> Client:
    requests, tokens = arguments.requests_per_minute, arguments.tokens_per_minute
    if not (requests or tokens):
        return client
    quota = Quota(requests=requests, tokens=tokens, store=arguments.store, name=name)
    return RateLimiting(client, quota=quota)


def row_agent(client: Client, system: str | None, options: Options, name: str = "map") -> Agent:
    agent = Agent(name, client=client, **options)
    if system:
        agent.system(system)
    return agent


@asynccontextmanager
async def open_row_agent(arguments: argparse.Namespace, name: str = "map") -> AsyncIterator[Agent]:
    """Give the agent of `--agent` with the flags' additions, or else the one that the flags describe."""
    if arguments.agent:
        async with open_agent(name, arguments, adds_tools=False) as own:
            agent = own.fork(client=_rate_limited(own.config.client, arguments))
            if arguments.system:
                agent.system(arguments.system)
            yield agent
        return
    provider = open_provider(arguments)
    check_priced(provider, arguments)
    asks_nothing = arguments.dry_run or arguments.cancel  # So no file is made for --cache or --log.
    client = provider if asks_nothing else row_client(provider, arguments)
    try:
        yield row_agent(client, arguments.system, model_options(arguments, provider), name)
    finally:
        await close(client)
