"""The flags that every command has, the agent that they describe, and how a run is reported."""

import argparse
from typing import Unpack

from agency import Agent, Cached, Client, DiskCache, Options, Retrying, TokenBufferMemory
from agency.cli._script import note, open_model, show
from agency.providers import Local
from agency.systems import Outcome
from agency.wrappers._base import find_provider

# A tiny model may never stop by itself.
_LOCAL_MAX_TOKENS = 400


def add_agent_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="provider:model (default: $AGENCY_MODEL, else a tiny local model)")
    parser.add_argument("--base-url", metavar="URL", help="the server to use in place of the provider's own")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="the limit on one reply")
    parser.add_argument("--temperature", type=float, metavar="T", help="how freely the model samples")
    parser.add_argument(
        "--memory", type=int, metavar="TOKENS", help="forget the oldest messages past this size"
    )
    parser.add_argument("--cache", metavar="FOLDER", help="answer repeated requests from this folder")


def make_agent(name: str, arguments: argparse.Namespace, **options: Unpack[Options]) -> Agent:
    if arguments.memory is not None:
        options["memory"] = TokenBufferMemory(arguments.memory)
    provider = open_model(arguments.model, **({"base_url": arguments.base_url} if arguments.base_url else {}))
    client: Client = Retrying(provider, attempts=3, deadline=120)
    if arguments.cache:
        client = Cached(client, DiskCache(arguments.cache))
    options["temperature"] = arguments.temperature
    options["max_tokens"] = arguments.max_tokens
    if arguments.max_tokens is None and isinstance(provider, Local):
        options["max_tokens"] = _LOCAL_MAX_TOKENS
    return Agent(name, client=client, **options)


def is_local(agent: Agent) -> bool:
    return isinstance(find_provider(agent.config.client), Local)


def report(outcome: Outcome) -> int:
    """Print a run's answer and cost, and return the exit status: 3 if it stopped before it was done."""
    if outcome.answer:
        show(f"{outcome.answer}\n")
    note(f"({outcome.usage.input_tokens} tokens in, {outcome.usage.output_tokens} out)")
    return 0 if outcome.stop == "done" else 3
