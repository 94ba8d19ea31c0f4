"""Work a question through with tools. In a terminal, it then takes follow-up questions."""

import argparse
import sys

from agency.cli._options import add_agent_arguments, is_local, make_agent, report
from agency.cli._prompt import piped_text, read_line
from agency.cli._tools import add_tool_arguments, approver, make_tools
from agency.cli._view import TerminalView
from agency.systems import ReAct


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("question", nargs="*", help="the question (default: what is piped in)")
    parser.add_argument(
        "--max-steps", type=int, default=15, metavar="N", help="the most steps for one question"
    )
    parser.add_argument(
        "--structured",
        action=argparse.BooleanOptionalAction,
        help="ask for each step as JSON (default: only for a local model)",
    )
    add_tool_arguments(parser, "sandbox")
    add_agent_arguments(parser)


async def run(arguments: argparse.Namespace) -> int:
    view = TerminalView()
    agent = make_agent("react", arguments, approve=approver(arguments, view))
    react = ReAct(
        agent,
        make_tools(arguments, view),
        structured=is_local(agent) if arguments.structured is None else arguments.structured,
        max_steps=arguments.max_steps,
        on_event=view,
    )
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    question = " ".join(arguments.question) or (read_line("question> ") if interactive else piped_text())
    status = 0
    while question is not None:
        with view:
            outcome = await react.run(question)
        status = report(outcome)
        question = read_line("question> ") if interactive else None
    return status
