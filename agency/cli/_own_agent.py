"""`--agent MODULE:NAME`, which gives a command the user's own agent."""

import argparse
import importlib
import os
import sys
import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from types import ModuleType

from agency import Agent
from agency._calls.scope import limited_by
from agency.cli._log_flag import logging_all_calls
from agency.cli._options import budget_limit, flag, given_options, make_agent, make_memory
from agency.wrappers._base import close

_CLIENT_FLAGS = ("model", "base_url", "timeout", "cache")


def add_own_agent_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--agent", metavar="MODULE:NAME", help="an Agent of your own, such as shop:clerk for clerk in shop.py"
    )


@asynccontextmanager
async def open_agent(name: str, arguments: argparse.Namespace, *, adds_tools: bool) -> AsyncIterator[Agent]:
    """Give the agent of `--agent`, or else the one that the flags describe. Close its client afterwards.

    Args:
        name: The name of an agent that the flags describe.
        adds_tools: Whether the command will give the agent tools, which decides the kind of `--memory`.
    """
    agent = make_agent(name, arguments) if arguments.agent is None else _with_flags(arguments)
    if memory := make_memory(arguments, has_tools=adds_tools or bool(agent.config.tools)):
        agent = agent.fork(memory=memory)
    limits = []
    if arguments.agent is not None and arguments.budget is not None:
        limits.append(budget_limit(agent.config.client, arguments.budget))
    try:
        async with logging_all_calls(agent, None if arguments.agent is None else arguments.log):
            with limited_by(*limits):
                yield agent
    finally:
        await close(agent.config.client)


def _with_flags(arguments: argparse.Namespace) -> Agent:
    for name in _CLIENT_FLAGS:
        if getattr(arguments, name, None) is not None:
            raise ValueError(f"{flag(name)} does not go with --agent, which brings its own client.")
    return load_agent(arguments.agent).fork(**given_options(arguments))


def load_agent(target: str) -> Agent:
    """Return the agent that `MODULE:NAME` or `PATH.py:NAME` names."""
    where, _, name = target.rpartition(":")
    if not (where and name):
        raise ValueError(f"--agent takes MODULE:NAME, such as shop:clerk for shop.py, not {target!r}.")
    module = _import(where)
    if not hasattr(module, name):
        agents = ", ".join(each for each, value in vars(module).items() if isinstance(value, Agent))
        file = getattr(module, "__file__", None) or where
        raise ValueError(f"{file} has no {name!r}. Its agents are: {agents or 'none'}.")
    if not isinstance(agent := getattr(module, name), Agent):
        raise ValueError(f"{target} must be an Agent, not a {type(agent).__name__}.")
    return agent


def _import(where: str) -> ModuleType:
    path = Path(where).expanduser()
    folder, name = (path.parent, path.stem) if path.suffix == ".py" else (Path(), where)
    sys.path.insert(0, os.path.abspath(folder))  # It stays, since a tool may import a neighbour later.
    try:
        return importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise ValueError(
                f"There is no module {name!r} in {sys.path[0]}, and none is installed."
            ) from None
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" at line {frames[-1].lineno} of {frames[-1].filename}" if frames else ""
        raise ValueError(f"Importing {name} failed{place}. {type(error).__name__}: {error}") from None
