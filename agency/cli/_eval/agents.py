"""The agents that the flags of `agency eval` describe, and their names."""

import argparse
import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any

from agency import Agent, Cached, DiskCache
from agency._calls.scope import limited_by
from agency._util.text import digest
from agency.cli._map.clients import check_priced, open_row_agent
from agency.cli._options import budget_limit, given_options, make_state_folder
from agency.cli._script import model_name, note
from agency.tables._batches import JobBatches, in_batches

# `open_row_agent` reads these flags. `agency eval` lacks them, or applies them itself to all of its agents.
_UNSET = dict.fromkeys(("model", "agent", "system", "budget", "store", "memory", "dry_run", "cancel"))


class Agents:
    """Opens each agent as `agency map` would. `stack` closes them, and holds the one budget for them all."""

    def __init__(self, arguments: argparse.Namespace, stack: AsyncExitStack) -> None:
        self._arguments = arguments
        self._stack = stack
        self._by_model: dict[str, Agent] = {}  # A model is loaded once, and has one limit per minute.
        self._batches: JobBatches | None = None
        if arguments.batch:
            logging.getLogger("agency.wrappers.batched").setLevel(logging.INFO)
            asked = [getattr(arguments, name) for name in ("cases", "prompt", "model", "system", "agent")]
            self._batches = JobBatches(make_state_folder("eval") / digest(repr(asked)))

    async def to_compare(self) -> dict[str, Agent]:
        """Return each `--model` and then each `--agent`, with each `--system`, by name."""
        arguments = self._arguments
        targets, systems = arguments.agent or [], arguments.system or [""]
        models = arguments.model or ([] if targets else [model_name(None)])
        for flag, values in (("--model", models), ("--agent", targets), ("--system", systems)):
            if len(set(values)) < len(values):
                raise ValueError(f"The same {flag} is given twice. To ask each case again, use --repeats.")
        if arguments.base_url and not (models or arguments.judge_model):
            raise ValueError("--base-url does not go with --agent, which brings its own client.")
        options = given_options(arguments)
        bases = [await self._model(name) for name in models] + [await self._own(name) for name in targets]
        bases = [self._batched(base).fork(**options) for base in bases]
        if arguments.budget is not None:
            self._stack.enter_context(limited_by(budget_limit(bases[0].config.client, arguments.budget)))

        agents = {}
        for name, base in zip(short_names([*models, *targets]), bases, strict=True):
            for number, system in enumerate(systems, start=1):
                label = name
                if len(systems) > 1:
                    label = f"{name}, system {number}" if len(bases) > 1 else f"system {number}"
                agents[label] = agent = base.fork()
                if system:
                    agent.system(system)
        for number, system in enumerate(systems if len(systems) > 1 else (), start=1):
            note(f"system {number}: {system[:80] or '(none)'}{'...' * (len(system) > 80)}")
        return agents

    async def judge(self) -> Agent:
        """Return the judge. The options of the agents, such as a small `--max-tokens`, are not for it."""
        agent = await self._model(self._arguments.judge_model)
        with suppress(ValueError):  # A judge whose vendor has no batches is asked directly.
            return self._batched(agent)
        return agent

    async def tidy_batches(self, *, is_done: bool) -> None:
        if self._batches and is_done:
            await self._batches.delete_if_collected()
        elif self._batches and await self._batches.has_any():
            note("Any batches go on. Run this again to collect them.")

    async def _model(self, name: str) -> Agent:
        if name not in self._by_model:
            # `open_model` says that the default is a tiny model only if it is given no name.
            is_default = not self._arguments.model and name == model_name(None)
            agent = await self._open(
                model=None if is_default else name, max_tokens=None, temperature=None, effort=None
            )
            check_priced(agent.config.client, self._arguments)
            self._by_model[name] = agent
        return self._by_model[name]

    async def _own(self, target: str) -> Agent:
        agent, folder = await self._open(agent=target, base_url=None, cache=None), self._arguments.cache
        return agent.fork(client=Cached(agent.config.client, DiskCache(folder))) if folder else agent

    async def _open(self, **flags: Any) -> Agent:
        arguments = argparse.Namespace(**vars(self._arguments) | _UNSET | flags)
        return await self._stack.enter_async_context(open_row_agent(arguments, "eval"))

    def _batched(self, agent: Agent) -> Agent:
        if self._batches is None:
            return agent
        client, batched = in_batches(agent.config.client, self._batches.store)
        self._stack.push_async_callback(batched.aclose)
        return agent.fork(client=client)


def short_names(given: Sequence[str]) -> list[str]:
    """Drop the provider or the module, and a model's publisher, from each name that stays distinct."""
    short = [name.partition(":")[2].rstrip("/").rpartition("/")[2] or name for name in given]
    return [name if short.count(name) == 1 else whole for name, whole in zip(short, given, strict=True)]
