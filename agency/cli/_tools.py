"""The flags that choose a command's tools, and asking before one touches the real machine."""

import argparse
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from agency import Tool, ToolCall
from agency.cli._prompt import read_answer
from agency.cli._view import TerminalView, describe_call
from agency.tools import Bash, Fetch, Files, Human, Python, Sandbox

_NAMES = ("sandbox", "python", "bash", "fetch", "files", "human")
_ON_THE_HOST = ("python", "bash")


def add_tool_arguments(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--tools",
        default=default,
        metavar="A,B",
        help=f"any of {','.join(_NAMES)} (default: {default or 'none'})",
    )
    parser.add_argument(
        "--workspace", default="workspace", metavar="FOLDER", help="where the files tool works"
    )
    parser.add_argument("--yes", action="store_true", help="run python and bash commands without asking")


def add_web_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--allow-web", action="store_true", help="let agents read public web pages")


def allowed_fetch(arguments: argparse.Namespace) -> Fetch | None:
    return Fetch() if arguments.allow_web else None


def add_code_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of a system whose agents write code."""
    add_web_argument(parser)
    parser.add_argument("--real-machine", action="store_true", help="run their code outside the sandbox")
    parser.add_argument("--yes", action="store_true", help="run it there without asking")


def code_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        "code_tool": Python() if arguments.real_machine else None,
        "fetch": allowed_fetch(arguments),
    }


def make_tools(arguments: argparse.Namespace, view: TerminalView) -> list[Tool]:
    makers: dict[str, Callable[[], Tool]] = {
        "sandbox": Sandbox,
        "python": Python,
        "bash": Bash,
        "fetch": Fetch,
        "files": lambda: Files(arguments.workspace),
        "human": lambda: Human(asker(view)),
    }
    names = dict.fromkeys(arguments.tools.replace(",", " ").lower().split())
    for name in names:
        if name not in makers:
            raise ValueError(f"There is no tool {name!r}. Choose from {', '.join(_NAMES)}.")
    return [makers[name]() for name in names]


def asker(view: TerminalView) -> Callable[[str], Awaitable[str]]:
    async def ask(question: str) -> str:
        with view.paused():  # The view has just shown the question.
            return await read_answer("> ")

    return ask


def approver(arguments: argparse.Namespace, view: TerminalView) -> Callable[[ToolCall], Awaitable[bool]]:
    async def approve(call: ToolCall) -> bool:
        if arguments.yes or call.name not in _ON_THE_HOST:
            return True
        # Shown whole, and with anything invisible spelled out, since this is what the user agrees to.
        text = describe_call(call.name, call.arguments)
        shown = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
        with view.paused():
            print(f"The model wants to run this on your machine: {shown}", file=sys.stderr)
            try:
                return (await read_answer("Run it? [y/N] ")).lower() in ("y", "yes")
            except EOFError:
                return False

    return approve
