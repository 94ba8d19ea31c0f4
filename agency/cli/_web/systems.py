"""What the page can talk to."""

import argparse
import os
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from agency import Agent
from agency.cli._options import (
    default_database,
    is_local,
    make_agent,
    make_embedder,
    microagents_database,
    sized_for,
)
from agency.cli._tools import allowed_fetch
from agency.providers import LocalEmbedder
from agency.systems import Interpreter, Microagents, Outcome, Program, Programs, ReAct, Society, TaskLoop
from agency.tools import Sandbox
from agency.wrappers._base import find_provider

NAMES = ("Agent", "ReAct", "Task loop", "Program", "Society", "Microagents")

_DEFAULT_PROGRAM = """CREATE
(start:Control {name:"Start"})-[:NEXT]->
(ask:Action {name:"Ask for a detail", tool:"AskUser", prompt:"Ask the one question that would help most."})
-[:NEXT]->(enough:Decision {name:"Check", question:"Do you know enough to answer?"}),
(enough)-[:NO]->(ask),
(enough)-[:YES]->(answer:Action {name:"Answer", tool:"Speak", prompt:"Answer the objective."})
-[:NEXT]->(end:Control {name:"End"})
"""


class Runnable(Protocol):
    async def run(self, message: str, /) -> Outcome: ...


class Systems:
    """What all tabs share: the client, the embedder, the programs and the databases."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.agent = make_agent("agent", arguments)
        self.model = getattr(find_provider(self.agent.config.client), "model", "")
        if arguments.programs:
            self.programs = Programs.load(arguments.programs)
        else:
            self.programs = Programs([Program.parse(_DEFAULT_PROGRAM, "main")])
        if self.programs.entry not in self.programs:
            raise ValueError(f"{arguments.programs} has no main.cypher. Name the file to start with.")
        self._embedder = make_embedder(arguments) or LocalEmbedder()
        self._fetch = allowed_fetch(arguments)
        self._workspace = arguments.workspace

    def make(self, name: str, agent: Agent, ask: Callable[[str], Awaitable[str]]) -> Runnable:
        """Return a system for one conversation."""
        options: dict[str, Any] = sized_for(agent)
        web = [] if self._fetch is None else [self._fetch]
        if name == "Agent":
            return _Chat(agent)
        if name == "ReAct":
            return ReAct(agent.fork("react"), [Sandbox(functions=web), *web], structured=is_local(agent))
        if name == "Society":
            return Society(agent.fork("Leader"), fetch=self._fetch, **options)
        options["embedder"] = self._embedder
        if name == "Task loop":  # Under a name of its own, or two tabs would join one objective.
            worker = agent.fork("tasks", tools=web)
            return TaskLoop(worker, path=default_database("tasks"), name=os.urandom(8).hex(), **options)
        if name == "Program":
            options |= {"path": default_database("programs"), "workspace": self._workspace}
            return Interpreter(agent.fork("program"), self.programs, tools=web, ask_user=ask, **options)
        return Microagents(agent.fork("prime"), path=microagents_database(), fetch=self._fetch, **options)


class _Chat:
    """A plain agent, run as a system is. An exchange that fails or is cancelled is left out."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    async def run(self, message: str) -> Outcome:
        turn = self._agent.fork(conversation=self._agent.config.conversation)
        turn.listen(message)
        answer = await turn.respond()
        self._agent = turn
        return Outcome(answer=answer, stop="done", usage=turn.usage, events=())
