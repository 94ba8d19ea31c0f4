"""Talk to a leader who invites people and builds tools. In a terminal, the conversation goes on."""

import argparse

from agency.cli._converse import converse
from agency.cli._options import add_system_arguments, make_agent
from agency.cli._systems import limits, make_society
from agency.cli._tools import add_code_arguments, code_options, open_tools
from agency.cli._view import TerminalView


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("message", nargs="*", help="the first message (default: what is piped in)")
    parser.add_argument("--max-people", type=int, default=8, metavar="N", help="with the leader (default: 8)")
    parser.add_argument("--db", metavar="FILE", help="where to keep the people (default: keep nothing)")
    add_code_arguments(parser)
    add_system_arguments(parser, max_steps=40, steps="plans and actions for one message")


async def run(arguments: argparse.Namespace) -> int:
    view = TerminalView()
    async with open_tools(arguments, view, writes_code=True) as opened:
        agent = make_agent("Leader", arguments, tools=opened.tools, approve=opened.approve)
        society = make_society(
            opened.project.add_as_system_message(agent),
            path=arguments.db,
            max_people=arguments.max_people,
            on_event=view,
            **limits(arguments),
            **code_options(opened.tools),
        )
        return await converse(
            society.run, " ".join(arguments.message), "you> ", view, explain=arguments.explain
        )
