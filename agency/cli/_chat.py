"""Chat with a model in the terminal. Ctrl-C stops a reply, and Ctrl-D leaves."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Unpack

from agency import (
    AgencyError,
    Agent,
    Attachment,
    AuthError,
    CompactingMemory,
    Config,
    Event,
    Message,
    Options,
    Paused,
    StepLimitError,
    TokenBufferMemory,
    Tool,
)
from agency._turn.reporting import combine_handlers
from agency._turn.teams.progress import agent_data
from agency._util.text import one_line
from agency.cli._approval import ask_about, chained
from agency.cli._history import HistoryFile
from agency.cli._options import TRIM_TO, add_agent_arguments, check_counts
from agency.cli._own_agent import add_own_agent_argument, open_agent
from agency.cli._prompt import piped_text, read_line, until_ctrl_c
from agency.cli._report import note_cost, recording
from agency.cli._script import note, show
from agency.cli._tools import add_tool_arguments, open_tools, tool_names
from agency.cli._view import TerminalView
from agency.config import Decision
from agency.messages import is_instruction
from agency.tools import WebSearch
from agency.tools.code import bubblewrap

_WORKSPACE_TOOLS = ("files", "bash")
_WORKSPACE_STEPS = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="*", help="answer this, and anything piped in, and exit")
    parser.add_argument("--system", metavar="TEXT", help="the system prompt, in place of a saved one")
    parser.add_argument("--history", type=Path, metavar="FILE", help="resume from this file, and save to it")
    parser.add_argument("--search", action="store_true", help="let the model use its vendor's web search")
    parser.add_argument(
        "--attach",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="an image or a PDF for the first message; may be repeated",
    )
    parser.add_argument(
        "--max-steps",
        type=int,
        metavar="N",
        help=f"the most requests for one answer (default: 20, or {_WORKSPACE_STEPS} with --workspace)",
    )
    add_own_agent_argument(parser)
    add_tool_arguments(parser, "", with_workspace=",".join(_WORKSPACE_TOOLS))
    add_agent_arguments(parser)


async def run(arguments: argparse.Namespace) -> int:
    attachments = [_read_attachment(path) for path in arguments.attach]
    view = TerminalView()
    check_counts(arguments, "max_steps")
    adds_tools = bool(tool_names(arguments) or arguments.mcp or arguments.search)
    async with open_agent("chat", arguments, adds_tools=adds_tools) as own:
        own_tools = [tool for tool in own.config.tools if isinstance(tool, Tool)]
        own_names = [tool.name for tool in own_tools]
        if arguments.workspace and arguments.tools is None:
            arguments.workspace_tools = _workspace_tools(arguments, own_names)
        hosted = [tool for tool in own.config.tools if not isinstance(tool, Tool)]
        if arguments.search:
            hosted.append(WebSearch())
        steps = _WORKSPACE_STEPS if arguments.workspace and not arguments.agent else own.config.max_steps
        async with open_tools(arguments, view, own=own_names) as opened:
            agent = own.fork(
                tools=[*opened.project.add_as_tool_instructions([*own_tools, *opened.tools]), *hosted],
                max_steps=arguments.max_steps or steps,
                approve=chained(own.config.approve, opened.approve),
                on_event=combine_handlers(own.config.on_event, view),
            )
            await _chat(agent, attachments, arguments, view)
    return 0


def _workspace_tools(arguments: argparse.Namespace, own: Sequence[str]) -> str:
    """Return the default tools for a workspace, without those that the agent has or that cannot run here."""
    names = [name for name in _WORKSPACE_TOOLS if name not in own]
    if "bash" in names and not arguments.real_machine and (problem := bubblewrap.problem()):
        note(f"The model has no shell. {problem} With --real-machine, it gets one that asks you each time.")
        names.remove("bash")
    return ",".join(names)


async def _chat(
    blank: Agent, attachments: list[Attachment], arguments: argparse.Namespace, view: TerminalView
) -> None:
    history = HistoryFile(arguments.history) if arguments.history else None
    agent = await _resumed(blank, history, arguments)

    async def answer(prompt: str) -> None:
        nonlocal agent, attachments
        async with nullcontext() if history is None else history.locked():
            if history is not None and history.has_changed():
                agent = await _resumed(blank, history, arguments)
            # An exchange runs on a fork, which is discarded if the model gave no reply.
            attempt = agent.fork(conversation=agent.config.conversation)
            try:
                await _exchange(attempt, prompt, attachments, arguments, view)
            finally:
                if any(map(_is_worth_keeping, attempt.messages[len(agent.messages) :])):
                    agent, attachments = attempt, []
                    if history is not None:
                        history.save(agent)

    if arguments.prompt or not sys.stdin.isatty():
        prompt = "\n\n".join(part for part in (" ".join(arguments.prompt), piped_text()) if part)
        if not (prompt or attachments):
            raise ValueError("There is nothing to answer. Give a prompt, pipe one in, or use a terminal.")
        await answer(prompt)
        return

    while (line := read_line("you> ")) is not None:
        try:
            if not await until_ctrl_c(answer(line)):
                note("(stopped)")
        except AuthError:
            raise
        except AgencyError as error:
            note(f"error: {error}")


def _is_worth_keeping(message: Message) -> bool:
    """Whether it is a reply, or a question that a filter stopped.

    The filter's cause may be an earlier message, and an agent looks for that only after a failed turn.
    """
    return message.role == "assistant" or agent_data(message).get("refused") == "content"


async def _resumed(blank: Agent, history: HistoryFile | None, arguments: argparse.Namespace) -> Agent:
    """Return the agent with the whole of the saved history, if there is one, and the system prompt."""
    agent = blank.fork(memory=None)
    if history is not None:
        history.load(agent)
    messages = list(agent.messages)
    own = [*filter(is_instruction, blank.messages)]
    instructions = [Message("system", arguments.system)] if arguments.system else own
    if instructions and instructions != [*filter(is_instruction, messages)]:
        messages = [*instructions, *(message for message in messages if not is_instruction(message))]
    agent = agent.fork(messages=messages, conversation=agent.config.conversation, memory=blank.config.memory)
    if history is not None and agent.messages and isinstance(agent.config.memory, CompactingMemory):
        return await _without_backlog(agent, agent.config.memory)
    return agent


async def _without_backlog(agent: Agent, memory: CompactingMemory) -> Agent:
    """Hide the saved messages that do not fit from the memory, or every run would summarise them again."""
    window = TokenBufferMemory(memory._max_tokens, trim_to=TRIM_TO)  # noqa: SLF001
    kept = set(map(id, await window([*agent.messages, Message("user")], agent.config)))
    hidden = {id(message): message for message in agent.messages if id(message) not in kept}

    async def compact(messages: Sequence[Message], config: Config) -> list[Message]:
        return await memory([message for message in messages if id(message) not in hidden], config)

    return agent.fork(memory=compact, conversation=agent.config.conversation)


def _read_attachment(path: Path) -> Attachment:
    try:
        return Attachment.from_path(path)
    except ValueError as error:  # With several files, the message must name the file that failed.
        raise ValueError(str(error) if str(path) in str(error) else f"{path}: {error}") from None


async def _exchange(
    agent: Agent,
    prompt: str,
    attachments: Sequence[Attachment],
    arguments: argparse.Namespace,
    view: TerminalView,
) -> None:
    """Stream the answer to one prompt. The saved history keeps what the memory does not send."""
    agent.listen(prompt, *attachments)
    asked = len(agent.messages)
    is_mid_reply = False

    def write(event: Event) -> None:
        nonlocal is_mid_reply
        if event.kind == "text" and event.parent is None:
            is_mid_reply = True
            show(event.text)

    def end_reply() -> None:
        nonlocal is_mid_reply
        if is_mid_reply:
            show("\n")
        is_mid_reply = False

    def checkpoint(_: Agent) -> None:
        end_reply()  # A tool's line, or a question about it, may come next.
        if arguments.history:
            agent.save(arguments.history)

    with recording(explain=arguments.explain) as recorder:
        try:
            await _respond(
                agent,
                view,
                stream=False if agent.config.stream is False else None,  # `write` shows the text, once.
                on_event=combine_handlers(agent.config.on_event, write),
                memory=agent.config.memory,
                checkpoint=checkpoint,
            )
            end_reply()
            _list_sources(agent.messages[asked:])
            _save_images(agent.messages[asked:])
        finally:
            end_reply()
            record = recorder.record()
            if record.usd or (record.usd is not None and recorder.last_success is not None):
                note_cost(record.usage, record.usd)


async def _respond(agent: Agent, view: TerminalView, **options: Unpack[Options]) -> None:
    """Take a turn to its end, and ask the user about each call that pauses it."""
    decisions: dict[str, Decision] = {}
    while True:
        try:
            await agent.respond(decisions=decisions, **options)
            return
        except StepLimitError:
            raise StepLimitError(f"It has taken {agent.config.max_steps} steps. Tell it to go on.") from None
        except Paused:
            if not agent.awaiting:
                raise
        try:
            decisions = {call.id: await ask_about(call, view) for call in agent.awaiting}
        except EOFError:
            raise Paused("A call needs your approval, and no answer came. Use a terminal.") from None


def _list_sources(replies: Sequence[Message]) -> None:
    sources: dict[str, str] = {}  # A page is cited once for each passage.
    for citation in (citation for reply in replies for citation in reply.citations):
        if name := citation.url or citation.title:
            sources.setdefault(name, " ".join(filter(None, (citation.title, citation.url))))
    if sources:
        show("\nSources:\n")
    for number, source in enumerate(sources.values(), start=1):
        show(f"[{number}] {one_line(source)}\n")


def _save_images(replies: Sequence[Message]) -> None:
    for image in (image for reply in replies if reply.role == "assistant" for image in reply.attachments):
        suffix = "." + image.media_type.partition("/")[2]
        with tempfile.NamedTemporaryFile(prefix="agency-", suffix=suffix, delete=False) as file:
            file.write(image.data)
        note(f"The model made a file: {file.name}")
