"""Have agents written for a request, and reuse them later. In a terminal, it takes follow-ups."""

import argparse
import os
from dataclasses import asdict
from typing import Any

from agency.cli._converse import converse
from agency.cli._dotenv import ALIASES
from agency.cli._options import (
    add_store_arguments,
    add_system_arguments,
    make_agent,
    make_embedder,
    microagents_database,
    setting,
)
from agency.cli._script import show
from agency.cli._systems import limits, make_microagents
from agency.cli._tools import add_code_arguments, code_options, open_tools
from agency.cli._view import TerminalView
from agency.providers import connect_embedder
from agency.systems import Microagent
from agency.systems.microagents._store import PRIME, MicroagentStore


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("request", nargs="*", help="the request (default: what is piped in)")
    stored = parser.add_mutually_exclusive_group()
    stored.add_argument("--list", action="store_true", help="list the stored agents")
    stored.add_argument("--show", metavar="ID", help="show one agent's prompt, code and statistics")
    stored.add_argument("--delete", metavar="ID", help="delete one agent, and all that it created")
    add_store_arguments(parser, "microagents")
    add_code_arguments(parser)
    add_system_arguments(parser, max_steps=60, steps="actions of all agents for one request")


async def run(arguments: argparse.Namespace) -> int:
    path = arguments.db or microagents_database()
    match arguments.request:  # A flag that was typed without its dashes must not be sent to a model.
        case ["list"]:
            arguments.list, arguments.request = True, []
        case ["show", id]:
            arguments.show, arguments.request = id, []
        case ["delete", id]:
            arguments.delete, arguments.request = id, []
    if arguments.list or arguments.show or arguments.delete:
        if arguments.request:
            raise ValueError("--list, --show and --delete take no request.")
        return await _manage(MicroagentStore(path), arguments)

    # The aliases are set as variables. As arguments, they would escape the rule for where a key may be sent.
    for alias, name in ALIASES.items():
        if value := setting(name, alias):
            os.environ[name] = value
    connection: dict[str, Any] = {}
    as_original = not (arguments.model or arguments.base_url or setting("AGENCY_MODEL"))
    if as_original and (model := setting("OPENAI_MODEL")):
        provider, connection = original_provider()
        arguments.model = f"{provider}:{model}"
    embedder = make_embedder(arguments)
    if embedder is None and as_original and (model := setting("OPENAI_EMBEDDING")):
        provider, more = original_provider()
        embedder = connect_embedder(f"{provider}:{model}", **more)

    view = TerminalView()
    async with open_tools(arguments, view, writes_code=True) as opened:
        agent = make_agent("prime", arguments, connection, tools=opened.tools, approve=opened.approve)
        microagents = make_microagents(
            opened.project.add_as_system_message(agent),
            path=path,
            embedder=embedder,
            on_event=view,
            **limits(arguments),
            **code_options(opened.tools),
        )
        return await converse(
            microagents.run, " ".join(arguments.request), "request> ", view, explain=arguments.explain
        )


def original_provider() -> tuple[str, dict[str, Any]]:
    """Return the provider that the original Microagents project's variables name, and its arguments."""
    if not setting("AZURE_OPENAI_ENDPOINT"):
        return "openai", {}
    connection = {"api_version": setting("AZURE_OPENAI_API_VERSION")}
    asked = (setting("AZURE_OPENAI_USE_AAD") or "").lower() in ("true", "1", "yes")
    implied = setting("AZURE_CLIENT_ID") and not setting("AZURE_OPENAI_API_KEY")
    if (asked or implied) and not setting("AZURE_OPENAI_AD_TOKEN"):
        connection["credential"] = "default"
    return "azure", connection


async def _manage(store: MicroagentStore, arguments: argparse.Namespace) -> int:
    await store.add_starters()
    agents = await store.all()
    if arguments.list:
        _list(agents, PRIME, "")
        return 0
    wanted = arguments.show or arguments.delete
    agent = next((agent for agent in agents if agent.id == wanted), None)
    if agent is None:
        raise ValueError(f"There is no agent {wanted!r}. --list shows their ids.")
    if arguments.delete:
        await store.delete(agent.id)
        show(f"Agents deleted: {len(agents) - len(await store.all())}\n")
    else:
        fields = asdict(agent) | {"demoted": agent.demoted}
        del fields["prompt"], fields["code"]
        prompt = f"{agent.prompt}\n\n{agent.code}".rstrip()
        show("".join(f"{name}: {value}\n" for name, value in fields.items()) + f"\n{prompt}\n")
    return 0


def _list(agents: list[Microagent], parent: str, indent: str) -> None:
    for agent in agents:
        if agent.parent == parent:
            notes = [f"uses: {agent.uses}", f"failures: {agent.failures}"]
            notes += ["demoted"] * agent.demoted + ["needs --allow-web"] * agent.needs_web
            show(f"{agent.id:<10} {indent}{agent.purpose} ({', '.join(notes)})\n")
            _list(agents, agent.id, f"{indent}  ")
