"""Chat with a model in the terminal. Ctrl-C stops a reply, and Ctrl-D leaves."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from agency import AgencyError, Agent, Attachment, AuthError, Message
from agency._util.text import one_line
from agency.cli._options import add_agent_arguments, make_agent
from agency.cli._prompt import piped_text, read_line, until_ctrl_c
from agency.cli._report import note_cost, recording
from agency.cli._script import note, show
from agency.tools import WebSearch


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
    add_agent_arguments(parser)


async def run(arguments: argparse.Namespace) -> int:
    attachments = [_read_attachment(path) for path in arguments.attach]
    agent = make_agent("chat", arguments, tools=[WebSearch()] if arguments.search else None)
    if arguments.history and arguments.history.exists():
        agent.load(arguments.history)
    if arguments.system:
        rest = [message for message in agent.messages if message.role != "system" or message.origin]
        agent = _branch(agent, [Message("system", arguments.system), *rest])

    if arguments.prompt or not sys.stdin.isatty():
        prompt = "\n\n".join(part for part in (" ".join(arguments.prompt), piped_text()) if part)
        if not (prompt or attachments):
            raise ValueError("There is nothing to answer. Give a prompt, pipe one in, or use a terminal.")
        await _exchange(agent, prompt, attachments, arguments)
        return 0

    while (line := read_line("you> ")) is not None:
        # An exchange that fails or is stopped happened on a branch, and leaves no trace.
        attempt = _branch(agent, list(agent.messages))
        try:
            if await until_ctrl_c(_exchange(attempt, line, attachments, arguments)):
                agent, attachments = attempt, []
            else:
                note("(stopped)")
        except AuthError:
            raise
        except AgencyError as error:
            note(f"error: {error}")
    return 0


def _branch(agent: Agent, messages: list[Message]) -> Agent:
    return agent.fork(messages=messages, conversation=agent.config.conversation)


def _read_attachment(path: Path) -> Attachment:
    try:
        return Attachment.from_path(path)
    except ValueError as error:  # With several files, the user must learn which.
        raise ValueError(str(error) if str(path) in str(error) else f"{path}: {error}") from None


async def _exchange(
    agent: Agent, prompt: str, attachments: Sequence[Attachment], arguments: argparse.Namespace
) -> None:
    """Stream the answer to one prompt. The saved history keeps what the memory does not send."""
    agent.listen(prompt, *attachments)
    asked = len(agent.messages)
    pieces: list[str] = []

    def write(text: str) -> None:
        pieces.append(text)
        show(text)

    with recording(explain=arguments.explain) as recorder:
        try:
            await agent.respond(stream=write, memory=agent.config.memory)
        finally:
            if pieces:
                show("\n")
        if arguments.history:
            agent.save(arguments.history)
        _list_sources(agent.messages[asked:])
        _save_images(agent.messages[asked:])
        record = recorder.record()
        if record.usd is not None:
            note_cost(record.usage, record.usd)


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
    for image in (image for reply in replies for image in reply.attachments):
        suffix = "." + image.media_type.partition("/")[2]
        with tempfile.NamedTemporaryFile(prefix="agency-", suffix=suffix, delete=False) as file:
            file.write(image.data)
        note(f"The model made a file: {file.name}")
