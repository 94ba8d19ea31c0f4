"""What the page can talk to. Each run makes its system anew, from what the conversation has stored."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from agency import Agent, Decline, Event, Message, Paused, Tool, ToolCall, Usage
from agency._calls.left_out import model_name
from agency._calls.scope import current_scope, limited_by
from agency._turn.reporting import combine_handlers
from agency.cli._approval import tools_to_confirm
from agency.cli._options import default_database, make_embedder, make_memory
from agency.cli._places import programs_database
from agency.cli._project import Project, read_project
from agency.cli._systems import (
    changes_files,
    make_interpreter,
    make_microagents,
    make_society,
    make_task_loop,
)
from agency.cli._tools import (
    DEFAULT_WORKSPACE,
    FILE_TOOLS,
    code_options,
    default_code_tool,
    open_built_in_tools,
    reached_folders,
    tool_names,
)
from agency.cli._undo.files import Skipped
from agency.cli._undo.survey import choose_skipped, real_roots
from agency.cli._undo.watcher import Watcher
from agency.cli._web.conversation import Conversation
from agency.cli._web.histories import Histories, TurnView
from agency.providers import LocalEmbedder
from agency.systems import Microagents, Outcome, Program, Programs, TaskLoop
from agency.wrappers.logged.log import delete_from_logs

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
_MODEL_OPTIONS = ("model", "max_tokens", "temperature", "effort", "params")

_DEFAULT_PROGRAM = """CREATE
(start:Control {name:"Start"})-[:NEXT]->
(ask:Action {name:"Ask for a detail", tool:"AskUser", prompt:"Ask the one question that would help most."})
-[:NEXT]->(enough:Decision {name:"Check", question:"Do you know enough to answer?"}),
(enough)-[:NO]->(ask),
(enough)-[:YES]->(answer:Action {name:"Answer", tool:"Speak", prompt:"Answer the objective."})
-[:NEXT]->(end:Control {name:"End"})
"""


class RunView(TurnView, Protocol):
    """What a system needs of the run that shows it.

    Attributes:
        to_confirm: The names of the tools whose calls the user must confirm, each with where it runs.
    """

    to_confirm: dict[str, str]

    def on_event(self, event: Event) -> None: ...

    async def ask(self, question: str) -> str: ...

    def note(self, line: str) -> None: ...

    async def approve(self, call: ToolCall) -> bool | Decline: ...


class Systems:
    """What all conversations share: the agent, the embedder, the programs and the MCP servers' tools."""

    def __init__(
        self,
        arguments: argparse.Namespace,
        agent: Agent,
        folder: Path,
        histories: Histories,
        served: Sequence[Tool],
    ) -> None:
        self._plain = agent
        self._for_systems = Agent(
            "agent",
            client=agent.config.client,
            memory=make_memory(arguments, has_tools=False),
            **{name: getattr(agent.config, name) for name in _MODEL_OPTIONS},
        )
        self._limits = current_scope().limits  # The server starts each request in an empty context.
        self.histories = histories
        self.model = model_name(agent.config)
        self.labels = {name: name for name in ROOT_NAMES} | ({"Agent": agent.name} if arguments.agent else {})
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
        self._skipped = Skipped()
        self._project = (
            read_project(arguments.workspace, with_skills=True) if arguments.workspace else Project()
        )

    async def check_sizes(self) -> None:
        """Ask now, in the terminal, about any of the user's files that are too large to copy."""
        roots = real_roots(folder for system in ROOT_NAMES for folder in self._users_folders(system))
        self._skipped = await choose_skipped(roots, self._arguments)

    async def programs_database(self) -> str:
        return await programs_database(self._arguments.workspace or DEFAULT_WORKSPACE, is_a_run=False)

    async def erase_history(self, id: str) -> None:
        """Delete a conversation's messages, with their copies in the agent's memory and in the logs."""
        await self.histories.conversations._erase(self._plain, id, "")  # noqa: SLF001
        await delete_from_logs(filter(None, [self._arguments.log]), user="", conversation=id)

    def folder_of(self, conversation: Conversation) -> Path:
        """Return the folder that is deleted with a conversation."""
        return self._folder / conversation.id

    def society_of(self, conversation: Conversation) -> Path:
        return self.folder_of(conversation) / "society.db"

    def workspace_of(self, conversation: Conversation) -> Path:
        return self._shared_workspace(conversation.system) or self.folder_of(conversation) / "files"

    def reads_files(self, conversation: Conversation) -> bool:
        return conversation.system == "Program" or not FILE_TOOLS.isdisjoint(
            self._tool_names(conversation.system)
        )

    def root_name(self, conversation: Conversation) -> str:
        return self._plain.name if conversation.system == "Agent" else ROOT_NAMES[conversation.system]

    async def delete_objective(self, name: str, objective: str) -> None:
        loop = TaskLoop(self._for_systems, path=default_database("tasks"), name=name, embedder=self._embedder)
        await loop.delete(objective)

    async def store_message(self, conversation: Conversation, key: str, message: Message) -> None:
        """Give the plain agent a message, which its next run answers."""
        on_event = combine_handlers(self._plain.config.on_event, conversation.board.on_event)
        await self.histories.add(self._plain.fork(on_event=on_event), conversation, key, message)

    async def run(self, conversation: Conversation, text: str, view: RunView, *, afresh: bool) -> Outcome:
        """Have a system work on a text. The plain agent needs none, as its messages are stored.

        With `afresh`, the task loop begins an objective again.
        """
        system, workspace = conversation.system, self.workspace_of(conversation)
        async with (
            Watcher("web", real_roots(self._users_folders(system)), self._skipped, view.note) as watcher,
            open_built_in_tools(
                self._tool_names(system),
                self._arguments,
                watcher,
                workspace=workspace,
                start=workspace,
                ask=view.ask,
                code_fetches=system in _WRITE_CODE,
            ) as built_in,
        ):
            view.to_confirm = {} if self._arguments.yes else tools_to_confirm(built_in, self._served)
            tools = [*built_in, *map(watcher.watched, self._served)]
            with limited_by(*self._limits):
                if system == "Agent":
                    return await self._run_plain(tools, conversation, view)
                project = self._project if self.reads_files(conversation) else Project()
                tools += project.tools
                agent = self._for_systems.fork(
                    ROOT_NAMES[system],
                    conversation=conversation.id,
                    tools=project.add_as_tool_instructions(tools) if system == "ReAct" else tools,
                    memory=self._memory_for_tools if tools else self._for_systems.config.memory,
                    approve=view.approve,
                    on_event=view.on_event,
                )
                if system != "ReAct":
                    agent = project.add_as_system_message(agent)
                if system == "Task loop":
                    return await self._run_tasks(agent, conversation, text, afresh=afresh)
                return await self._run_system(agent, tools, watcher, conversation, text, view)

    async def _run_plain(self, tools: Sequence[Tool], conversation: Conversation, view: RunView) -> Outcome:
        own = self._plain.config

        def pause(call: ToolCall) -> bool:
            if call.name in view.to_confirm:
                raise Paused(f"The call of {call.name!r} waits for approval.")
            return True

        # A call that the user must confirm pauses the turn. `needs_approval` is used for that only if the
        # agent has its own `approve`, since Cancel cannot stop such a tool once it has started.
        if own.approve is not None:
            tools = [replace(t, needs_approval=True) if t.name in view.to_confirm else t for t in tools]
        tools = [*(tool for tool in own.tools if isinstance(tool, Tool)), *tools]
        if not FILE_TOOLS.isdisjoint(names := {tool.name for tool in tools}):
            skills = [tool for tool in self._project.tools if tool.name not in names]
            tools = self._project.add_as_tool_instructions([*tools, *skills])
        agent = self._plain.fork(
            tools=[*tools, *(tool for tool in own.tools if not isinstance(tool, Tool))],
            approve=own.approve or pause,
            on_event=combine_handlers(own.on_event, view.on_event),
        )
        answer = await self.histories.take_turn(agent, conversation.id, view)
        return Outcome(answer=answer, stop="done", usage=Usage(), events=())

    async def _run_tasks(
        self, agent: Agent, conversation: Conversation, text: str, *, afresh: bool
    ) -> Outcome:
        async def show_tasks() -> None:
            tasks = await loop.tasks(text)
            conversation.board.tasks = [{"id": t.id, "text": t.text, "status": t.status} for t in tasks]

        async def before_each_call(event: Event) -> None:
            if event.kind == "message" and event.data["role"] == "user":
                await show_tasks()  # A `queue` event comes only with the next task, long after a review.

        has_own_files = self.reads_files(conversation) and not self._arguments.workspace
        loop = await make_task_loop(
            agent,
            text,
            self._users_folders(conversation.system),
            self._arguments.mcp,
            name=conversation.id if has_own_files else "tasks",
            embedder=self._embedder,
            on_event=before_each_call,
        )
        try:
            return await loop.run(text, afresh=afresh)
        finally:
            await show_tasks()

    async def _run_system(
        self,
        agent: Agent,
        tools: Sequence[Tool],
        watcher: Watcher,
        conversation: Conversation,
        text: str,
        view: RunView,
    ) -> Outcome:
        embedder = self._embedder
        match conversation.system:
            case "ReAct":
                return await self.histories.run_react(agent, conversation.id, text)
            case "Program":
                interpreter = await make_interpreter(
                    agent,
                    self.programs,
                    self._arguments,
                    watcher,
                    ask_user=view.ask,
                    embedder=embedder,
                    workspace=self.workspace_of(conversation),
                )
                return await interpreter.run(text)
            case "Society":
                society = make_society(agent, path=self.society_of(conversation), **code_options(tools))
                return await society.run(text)
            case "Microagents":
                team = make_microagents(agent, embedder=embedder, **code_options(tools))
                return await _run_microagents(team, conversation, text)
        raise ValueError(f"There is no system {conversation.system!r}.")

    def _shared_workspace(self, system: str) -> Path | None:
        if self._arguments.workspace or system == "Program":
            return Path(self._arguments.workspace or DEFAULT_WORKSPACE).expanduser()
        return None

    def _users_folders(self, system: str) -> list[str | Path]:
        """Return the folders that a system's tools work in, except a conversation's own."""
        return reached_folders(
            self._tool_names(system),
            self._arguments,
            self._shared_workspace(system),
            changes_files=system == "Program" and changes_files(self.programs),
        )

    def _tool_names(self, system: str) -> list[str]:
        names = [default_code_tool(self._arguments), "files"] if system in _WRITE_CODE else []
        if self._arguments.allow_web and system != "Agent":
            names.append("fetch")
        return list(dict.fromkeys(names + self._named_tools))


async def _run_microagents(team: Microagents, conversation: Conversation, text: str) -> Outcome:
    team.conversation.extend(conversation.history)
    before = list(team.conversation)
    conversation.history = [*before, f"User: {text}"]  # This stays if the run ends with nothing to remember.
    try:
        return await team.run(text)
    finally:  # A run that failed or was cancelled has added its calls, which the next must not repeat.
        if (after := list(team.conversation)) != before:
            conversation.history = after
