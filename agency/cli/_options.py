"""The flags that every command has, and the agent that they describe."""

import argparse
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from agency import (
    Agent,
    Budget,
    Cached,
    Client,
    CompactingMemory,
    DiskCache,
    Options,
    Retrying,
    TokenBufferMemory,
)
from agency._calls.attempt import Limit
from agency._calls.backend import describe
from agency._storage.private import make_private_folder
from agency._util.checks import check_count, check_number
from agency._util.fields import without_unset
from agency.cli._log_flag import logged
from agency.cli._script import open_model
from agency.client import EFFORTS
from agency.config import Memory
from agency.providers import Local, connect_embedder
from agency.providers._base import Provider
from agency.vectors import Embedder

# A tiny model may never stop by itself.
_LOCAL_MAX_TOKENS = 400
STATE_FOLDER = ".agency"
TASK_QUEUE = "agency"
TRIM_TO = 0.75  # A memory that dropped a message at every step would never hit the prompt cache.


def add_model_arguments(parser: argparse.ArgumentParser, *, several: bool = False) -> None:
    model = "provider:model (default: $AGENCY_MODEL, else a tiny local model)"
    if several:
        parser.add_argument("--model", action="append", help=f"{model}; repeat it to compare several")
    else:
        parser.add_argument("--model", help=model)
    add_base_url_argument(parser)
    parser.add_argument("--max-tokens", type=int, metavar="N", help="the limit on one reply")
    parser.add_argument("--temperature", type=float, metavar="T", help="how freely the model samples")
    parser.add_argument("--effort", choices=EFFORTS, help="how hard the model thinks")
    parser.add_argument("--cache", metavar="FOLDER", help="answer repeated requests from this folder")
    parser.add_argument("--budget", type=float, metavar="USD", help="spend no more than this")
    parser.add_argument(
        "--log", type=Path, metavar="FILE", help="keep each request and reply, for agency log"
    )


def add_base_url_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--base-url", metavar="URL", help="the server to use in place of any vendor")


def add_agent_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--memory", type=int, metavar="TOKENS", help="keep each request within this size")
    parser.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="the limit on one call (default: 600)"
    )
    parser.add_argument("--explain", action="store_true", help="print a table of the calls, tools and costs")


def add_system_arguments(
    parser: argparse.ArgumentParser, *, max_steps: int, steps: str, quotes: bool = True
) -> None:
    """Add the flags of a system, and those of its agent. With `quotes`, add `--context-chars`."""
    parser.add_argument(
        "--max-steps",
        type=int,
        default=max_steps,
        metavar="N",
        help=f"the most {steps} (default: {max_steps})",
    )
    if quotes:
        parser.add_argument(
            "--context-chars",
            type=int,
            metavar="N",
            help="how much earlier work a prompt may quote (default: as much as suits the model)",
        )
    add_agent_arguments(parser)


def add_store_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument("--db", metavar="FILE", help=f"what is kept (default: {default_database(name)})")
    add_embedder_argument(parser)


def add_embedder_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--embedder", help="provider:model (default: $AGENCY_EMBEDDER, else a local model)")


def add_limit_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--requests-per-minute", "--rpm", type=int, metavar="N", help="a limit on requests")
    parser.add_argument("--tokens-per-minute", "--tpm", type=int, metavar="N", help="a limit on tokens")


def add_temporal_arguments(parser: argparse.ArgumentParser, *, required: bool) -> None:
    parser.add_argument(
        "--temporal",
        required=required,
        metavar="HOST:PORT",
        help="the Temporal server that shares out the rows",
    )
    parser.add_argument("--task-queue", metavar="NAME", help=f"where workers listen (default: {TASK_QUEUE})")
    parser.add_argument(
        "--store", metavar="URL", help="a redis:// URL or a file, for the workers' limits and for large rows"
    )


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def check_counts(arguments: argparse.Namespace, *names: str) -> None:
    for name in names:
        if (value := getattr(arguments, name)) is not None:
            check_count(flag(name), value)


def default_database(name: str) -> str:
    return f"{STATE_FOLDER}/{name}.db"


def make_state_folder(name: str) -> Path:
    """Make a folder in `.agency` that only its owner can enter, and return its absolute path."""
    folder = Path(STATE_FOLDER, name).absolute()
    make_private_folder(folder)
    return folder


def microagents_database() -> str:
    return setting("MICROAGENTS_DB_FILENAME") or default_database("microagents")


def make_agent(
    name: str,
    arguments: argparse.Namespace,
    connection: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> Agent:
    """Return the agent that the flags describe. `connection` is more arguments for its provider."""
    options["memory"] = make_memory(arguments, has_tools=bool(options.get("tools")))
    limit = {} if arguments.timeout is None else {"timeout": arguments.timeout}
    provider = open_provider(arguments, **(connection or {}), **limit)
    client: Client = provider if arguments.budget is None else Budget(provider, usd=arguments.budget)
    client = Retrying(client, attempts=3, deadline=120)
    if arguments.cache:
        client = Cached(client, DiskCache(arguments.cache))
    options.update(model_options(arguments, provider))
    return Agent(name, client=logged(client, arguments), **options)


def open_provider(arguments: argparse.Namespace, **connection: Any) -> Provider:
    if arguments.base_url:
        connection["base_url"] = arguments.base_url
    return open_model(arguments.model, **connection)


def model_options(arguments: argparse.Namespace, provider: Provider) -> Options:
    max_tokens = arguments.max_tokens
    if max_tokens is None and isinstance(provider, Local):
        max_tokens = _LOCAL_MAX_TOKENS
    return {"temperature": arguments.temperature, "effort": arguments.effort, "max_tokens": max_tokens}


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the model's options that the flags set. A wrong flag is refused now, and not in each row."""
    check_counts(arguments, "max_tokens")
    if arguments.temperature is not None:
        check_number("--temperature", arguments.temperature, zero_allowed=True)
    return without_unset(
        max_tokens=arguments.max_tokens, temperature=arguments.temperature, effort=arguments.effort
    )


def budget_limit(client: Client, usd: float) -> Limit:
    """Return `--budget` as a limit for `limited_by`, which counts the calls of every client in its block.

    A `Budget` around one client would miss a judge, or a helper or a specialist with a client of its own.
    """
    return Budget(client, usd=usd, name="--budget")._account  # noqa: SLF001


def make_memory(arguments: argparse.Namespace, *, has_tools: bool) -> Memory | None:
    if arguments.memory is None:
        return None
    if has_tools:
        return CompactingMemory(arguments.memory)
    return TokenBufferMemory(arguments.memory, trim_to=TRIM_TO)


def make_embedder(arguments: argparse.Namespace) -> Embedder | None:
    name = arguments.embedder or setting("AGENCY_EMBEDDER")
    return connect_embedder(name, **without_unset(base_url=base_url_for(name, arguments))) if name else None


def base_url_for(model: str, arguments: argparse.Namespace) -> str | None:
    """Return the server of a command's second model. With `--base-url`, no text may go to a vendor."""
    is_in_this_process = model.partition(":")[0].strip().lower() == "local"
    return None if is_in_this_process else arguments.base_url or None


def setting(*names: str) -> str | None:
    """Return the first of these environment variables that is not blank."""
    return next((os.environ[name].strip() for name in names if os.environ.get(name, "").strip()), None)


def is_local(agent: Agent) -> bool:
    return isinstance(describe(agent.config.client).backend.provider, Local)
