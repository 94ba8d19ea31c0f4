"""Asking the user: a model's question, or whether a call may touch the real machine."""

import argparse
import sys
from collections.abc import Awaitable, Callable, Collection

from agency import Decline, ToolCall
from agency.cli._prompt import read_answer
from agency.cli._view import TerminalView, describe_call

_ON_THE_HOST = ("python", "bash")


def asker(view: TerminalView) -> Callable[[str], Awaitable[str]]:
    async def ask(question: str) -> str:
        with view.paused():  # The view has just shown the question.
            return await read_answer("> ")

    return ask


def approver(
    arguments: argparse.Namespace, view: TerminalView, mcp_names: Collection[str] = ()
) -> Callable[[ToolCall], Awaitable[bool | Decline]]:
    """Ask before a call that runs on the real machine, or on an MCP server, whose tools may do anything."""

    async def approve(call: ToolCall) -> bool | Decline:
        if arguments.yes or call.name not in (*_ON_THE_HOST, *mcp_names):
            return True
        # Shown whole, and with anything invisible spelled out, since this is what the user agrees to.
        text = describe_call(call.name, call.arguments)
        shown = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
        where = "an MCP server" if call.name in mcp_names else "your machine"
        with view.paused():
            print(f"The model wants to run this on {where}: {shown}", file=sys.stderr)
            try:
                answer = await read_answer("Run it? [y/N] or say why not: ")
            except EOFError:
                print(file=sys.stderr)
                return False
        if answer.lower() in ("y", "yes"):
            return True
        return Decline("" if answer.lower() in ("n", "no") else answer)

    return approve
