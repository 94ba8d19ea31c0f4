"""Work a question through with tools. In a terminal, it then takes follow-up questions."""

import argparse

from agency.cli._converse import converse
from agency.cli._options import add_system_arguments, make_agent
from agency.cli._systems import make_react
from agency.cli._tools import add_tool_arguments, open_tools
from agency.cli._view import TerminalView


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("question", nargs="*", help="the question (default: what is piped in)")
    parser.add_argument(
        "--structured",
        action=argparse.BooleanOptionalAction,
        help="ask for each step as JSON (default: only for a local model)",
    )
    add_tool_arguments(parser, "sandbox", with_workspace="files")
    add_system_arguments(parser, max_steps=15, steps="steps for one question", quotes=False)


async def run(arguments: argparse.Namespace) -> int:
    view = TerminalView()
    async with open_tools(arguments, view) as opened:
        tools = opened.project.add_as_tool_instructions(opened.tools)
        agent = make_agent("react", arguments, tools=tools, approve=opened.approve)
        react = make_react(
            agent, structured=arguments.structured, max_steps=arguments.max_steps, on_event=view
        )
        return await converse(
            react.run, " ".join(arguments.question), "question> ", view, explain=arguments.explain
        )
