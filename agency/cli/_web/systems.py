"""What the page can talk to. Each run makes its system anew, from what the conversation has stored."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from agency import Agent, Decline, Event, Message, Tool, ToolCall
from agency._metering.backend import describe
from agency.cli._approval import place_of_risk
from agency.cli._options import make_agent, make_embedder, make_memory
from agency.cli._systems import (
    make_interpreter,
    make_microagents,
    make_react,
    make_society,
    make_task_loop,
    runs_code,
)
from agency.cli._tools import DEFAULT_WORKSPACE, can_isolate, code_options, open_built_in_tools, tool_names
from agency.cli._web.conversation import Conversation
from agency.providers import LocalEmbedder
from agency.systems import Outcome, Program, Programs

# Each system, and the name of the agent at the root of its events.
ROOT_NAMES = {
    "Agent": "agent",
    "ReAct": "react",
    "Task loop": "tasks",
    "Program": "program",
    "Society": "Leader",
    "Microagents": "prime",
}
_WRITE_CODE = ("ReAct", "Society", "Microagents")

_DEFAULT_PROGRAM = """CREATE
(start:Control {name:"Start"})-[:NEXT]->
(ask:Action {name:"Ask for a detail", tool:"AskUser", prompt:"Ask the one question that would help most."})
-[:NEXT]->(enough:Decision {name:"Check", question:"Do you know enough to answer?"}),
(enough)-[:NO]->(ask),
(enough)-[:YES]->(answer:Action {name:"Answer", tool:"Speak", prompt:"Answer the objective."})
-[:NEXT]->(end:Control {name:"End"})
"""


class User(Protocol):
    """What a system needs of the run that shows it."""

    agent: Agent | None

    @property
    def partial(self) -> str: ...

    def hear(self, event: Event) -> None: ...

    async def ask(self, question: str) -> str: ...

    async def approve(self, call: ToolCall) -> bool | Decline: ...


class Systems:
    """What all conversations share: the client, the embedder, the programs and the MCP servers' tools."""

    def __init__(self, arguments: argparse.Namespace, folder: Path, served: Sequence[Tool]) -> None:
        self._agent = make_agent("agent", arguments)
        self.model = describe(self._agent.config.client).model
        self.explain: bool = arguments.explain
        if arguments.programs:
            self.programs = Programs.load(arguments.programs)
        else:
            self.programs = Programs([Program.parse(_DEFAULT_PROGRAM, "main")])
        if self.programs.entry not in self.programs:
            raise ValueError(f"{arguments.programs} has no main.cypher. Name the file to start with.")
        self._arguments = arguments
        self._named_tools = tool_names(arguments)
        self._folder = folder
        self._served = served
        self._embedder = make_embedder(arguments) or LocalEmbedder()
        self._memory_for_tools = make_memory(arguments, has_tools=True)

    def folder_of(self, conversation: Conversation) -> Path:
        """Return the folder that is deleted with a conversation."""
        return self._folder / conversation.id

    def society_of(self, conversation: Conversation) -> Path:
        return self.folder_of(conversation) / "society.db"

    def workspace_of(self, conversation: Conversation) -> Path:
        if self._arguments.workspace or conversation.system == "Program":
            return Path(self._arguments.workspace or DEFAULT_WORKSPACE).expanduser()
        return self.folder_of(conversation) / "files"

    def reads_files(self, conversation: Conversation) -> bool:
        names = set(self._tool_names(conversation.system))
        return conversation.system == "Program" or bool(names & {"files", "sandbox", "python", "bash"})

    def place_of_risk(self, call: ToolCall) -> str | None:
        return None if self._arguments.yes else place_of_risk(call, [tool.name for tool in self._served])

    async def run(self, conversation: Conversation, message: Message, user: User) -> Outcome:
        system, workspace = conversation.system, self.workspace_of(conversation)
        async with open_built_in_tools(
            self._tool_names(system),
            workspace=workspace,
            cwd=workspace,
            ask=user.ask,
            code_fetches=system in _WRITE_CODE,
        ) as built_in:
            tools = [*built_in, *self._served]
            agent = self._agent.fork(
                ROOT_NAMES[system],
                conversation=conversation.id,
                tools=tools,
                memory=self._memory_for_tools if tools else self._agent.config.memory,
                approve=user.approve,
                on_event=user.hear,
            )
            if system == "Agent":
                return await _take_turn(agent, conversation, message, user)
            return await self._run_system(agent, tools, conversation, message.text, user)

    async def _run_system(
        self, agent: Agent, tools: Sequence[Tool], conversation: Conversation, text: str, user: User
    ) -> Outcome:
        match conversation.system:
            case "ReAct":
                react = make_react(agent, [])
                react.history = _messages(conversation) or react.history
                try:
                    return await react.run(text)
                finally:
                    conversation.history = [message.to_dict() for message in react.history]
            case "Task loop":
                return await make_task_loop(agent, embedder=self._embedder).run(text)
            case "Program":
                options: dict[str, Any] = {"ask_user": user.ask, "embedder": self._embedder}
                options["workspace"] = self.workspace_of(conversation)
                options["isolated"] = runs_code(self.programs) and can_isolate()
                return await make_interpreter(agent, self.programs, **options).run(text)
            case "Society":
                return await make_society(
                    agent, path=self.society_of(conversation), **code_options(tools)
                ).run(text)
        team = make_microagents(agent, embedder=self._embedder, **code_options(tools))
        team.conversation.extend(conversation.history)
        outcome = await team.run(text)
        conversation.history = list(team.conversation)
        return outcome

    def _tool_names(self, system: str) -> list[str]:
        names = ["sandbox", "files"] if system in _WRITE_CODE else []
        if self._arguments.allow_web and system != "Agent":
            names.append("fetch")
        return list(dict.fromkeys(names + self._named_tools))


def _messages(conversation: Conversation) -> list[Message]:
    return [Message.from_dict(message) for message in conversation.history]


async def _take_turn(agent: Agent, conversation: Conversation, message: Message, user: User) -> Outcome:
    """Run a plain agent. An exchange that ends before the model has said anything is left out."""

    def keep(agent: Agent) -> None:
        conversation.history = [message.to_dict() for message in agent.messages]

    agent = agent.fork(messages=_messages(conversation), conversation=conversation.id)
    before = conversation.history
    agent.append(message)
    user.agent = agent
    try:
        answer = await agent.respond(checkpoint=keep)
    except BaseException:
        if user.partial or conversation.history is not before:
            keep(agent)
        if user.partial:  # The user has read it, and may ask for the rest.
            conversation.history = [*conversation.history, Message("assistant", user.partial).to_dict()]
        raise
    finally:
        user.agent = None
    return Outcome(answer=answer, stop="done", usage=agent.usage, events=())
