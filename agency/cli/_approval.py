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


def place_of_risk(call: ToolCall, mcp_names: Collection[str]) -> str | None:
    """Return where a call would run, if the user must be asked first."""
    if call.name in mcp_names:
        return "an MCP server"
    return "your machine" if call.name in _ON_THE_HOST else None


def spelled_out(call: ToolCall) -> str:
    """Return a call whole, and with anything invisible written out, since this is what the user agrees to."""
    text = describe_call(call.name, call.arguments)
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def approver(
    arguments: argparse.Namespace, view: TerminalView, mcp_names: Collection[str] = ()
) -> Callable[[ToolCall], Awaitable[bool | Decline]]:
    """Ask before a call that runs on the real machine, or on an MCP server, whose tools may do anything."""

    async def approve(call: ToolCall) -> bool | Decline:
        if arguments.yes or (where := place_of_risk(call, mcp_names)) is None:
            return True
        with view.paused():
            print(f"The model wants to run this on {where}: {spelled_out(call)}", file=sys.stderr)
            try:
                answer = await read_answer("Run it? [y/N] or say why not: ")
            except EOFError:
                print(file=sys.stderr)
                return False
        if answer.lower() in ("y", "yes"):
            return True
        return Decline("" if answer.lower() in ("n", "no") else answer)

    return approve
