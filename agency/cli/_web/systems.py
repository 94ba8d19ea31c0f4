"""What the page can talk to."""

import argparse
import os
from collections.abc import Awaitable, Callable
from typing import Protocol

from agency import Agent
from agency._metering.backend import describe
from agency.cli._options import (
    make_agent,
    make_embedder,
    make_memory,
)
from agency.cli._systems import make_interpreter, make_microagents, make_react, make_society, make_task_loop
from agency.providers import LocalEmbedder
from agency.systems import Outcome, Program, Programs
from agency.tools import Fetch, Sandbox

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
        self.model = describe(self.agent.config.client).model
        self.explain: bool = arguments.explain
        if arguments.programs:
            self.programs = Programs.load(arguments.programs)
        else:
            self.programs = Programs([Program.parse(_DEFAULT_PROGRAM, "main")])
        if self.programs.entry not in self.programs:
            raise ValueError(f"{arguments.programs} has no main.cypher. Name the file to start with.")
        self._embedder = make_embedder(arguments) or LocalEmbedder()
        self._fetch = Fetch() if arguments.allow_web else None
        self._workspace = arguments.workspace
        self._memory_for_tools = make_memory(arguments, has_tools=True)

    def make(self, name: str, agent: Agent, ask: Callable[[str], Awaitable[str]]) -> Runnable:
        """Return a system for one conversation."""
        fetch, embedder = self._fetch, self._embedder
        web = [] if fetch is None else [fetch]
        if name == "Agent":
            return _Chat(agent)
        if name == "ReAct":
            return make_react(
                agent.fork("react", memory=self._memory_for_tools), [Sandbox(functions=web), *web]
            )
        if name == "Society":
            return make_society(agent.fork("Leader"), fetch=fetch)
        if name == "Task loop":  # Under a name of its own, or two tabs would join one objective.
            memory = self._memory_for_tools if web else agent.config.memory
            worker = agent.fork("tasks", tools=web, memory=memory)
            return make_task_loop(worker, name=os.urandom(8).hex(), embedder=embedder)
        if name == "Program":
            return make_interpreter(
                agent.fork("program"),
                self.programs,
                tools=web,
                ask_user=ask,
                workspace=self._workspace,
                embedder=embedder,
            )
        return make_microagents(agent.fork("prime"), fetch=fetch, embedder=embedder)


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
