"""Asking the user: a model's question, or whether a call may touch the real machine."""

import argparse
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping

from agency import Decline, Tool, ToolCall
from agency._runtime.event_loops import call_and_await
from agency.cli._prompt import read_answer
from agency.cli._view import TerminalView, describe_call
from agency.config import Approve, Decision
from agency.tools import Bash, Python


def asker(view: TerminalView) -> Callable[[str], Awaitable[str]]:
    async def ask(question: str) -> str:
        with view.paused():  # The view has just shown the question.
            return await read_answer("> ")

    return ask


def tools_to_confirm(built_in: Iterable[Tool], served: Iterable[Tool]) -> dict[str, str]:
    """Return the names of the tools whose calls the user must confirm, each with where it runs."""
    on_the_machine = [tool for tool in built_in if isinstance(tool, Python | Bash) and not tool.isolated]
    where_run = {tool.name: "your machine" for tool in on_the_machine}
    return where_run | {tool.name: "an MCP server" for tool in served}


def spelled_out(call: ToolCall) -> str:
    """Return a call whole, and with anything invisible written out, since this is what the user agrees to."""
    text = describe_call(call.name, call.arguments)
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def approver(
    arguments: argparse.Namespace, view: TerminalView, where_run: Mapping[str, str]
) -> Callable[[ToolCall], Awaitable[bool | Decline]]:
    """Ask before a call that runs on the real machine, or on an MCP server, whose tools may do anything."""

    async def approve(call: ToolCall) -> bool | Decline:
        if arguments.yes or (where := where_run.get(call.name)) is None:
            return True
        try:
            return await ask_about(call, view, where)
        except EOFError:
            return False

    return approve


def chained(first: Approve | None, second: Approve) -> Approve:
    """Return an `approve` that puts a call to `second` once `first` has agreed to it or changed it."""

    async def approve(call: ToolCall) -> Decision:
        answer: Decision = True if first is None else await call_and_await(first, call)
        if not answer:
            return answer
        final: Decision = await call_and_await(second, answer if isinstance(answer, ToolCall) else call)
        return answer if final else final

    return approve


async def ask_about(call: ToolCall, view: TerminalView, where: str = "") -> bool | Decline:
    """Ask in the terminal whether a call may run. The end of input raises `EOFError`."""
    with view.paused():
        print(f"The model wants to run this{where and f' on {where}'}: {spelled_out(call)}", file=sys.stderr)
        try:
            answer = await read_answer("Run it? [y/N] or say why not: ")
        except EOFError:
            print(file=sys.stderr)
            raise
    if answer.lower() in ("y", "yes"):
        return True
    return Decline("" if answer.lower() in ("n", "no") else answer)
