"""The flags that choose a command's tools, and making them."""

import argparse
import shlex
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from agency import Decline, Tool, ToolCall
from agency.cli._approval import approver, asker
from agency.cli._script import note
from agency.cli._view import TerminalView
from agency.tools import Bash, Browser, Fetch, Files, Human, Python, Sandbox, mcp_tools
from agency.tools.files import make_folder

DEFAULT_WORKSPACE = "workspace"
TOOL_NAMES = ("sandbox", "python", "bash", "fetch", "browser", "files", "human")
# No MCP tool may have one of these names in a system whose agents write code.
RESERVED_NAMES = (*TOOL_NAMES, "delegate", "answer")

_Folder = str | Path | None


def add_tool_arguments(
    parser: argparse.ArgumentParser,
    default: str,
    *,
    adds_files: bool = False,
    workspace: str = DEFAULT_WORKSPACE,
) -> None:
    """With `adds_files`, --workspace alone is enough to work on files. `workspace` is for --help."""
    parser.set_defaults(default_tools=default, adds_files=adds_files)
    shown = default or "none"
    if adds_files:
        shown += "; with --workspace, files too"
    parser.add_argument("--tools", metavar="A,B", help=f"any of {','.join(TOOL_NAMES)} (default: {shown})")
    parser.add_argument(
        "--workspace", metavar="FOLDER", help=f"the folder that tools work in (default: {workspace})"
    )
    parser.add_argument(
        "--mcp",
        action="append",
        default=[],
        metavar="SERVER",
        help="an MCP server's URL, or its command in quotes; may be repeated",
    )
    parser.add_argument(
        "--yes", action="store_true", help="run risky calls, such as python and bash, without asking"
    )


def add_web_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--allow-web", action="store_true", help="let agents read public web pages")


def add_code_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of a system whose agents write code."""
    add_tool_arguments(parser, "sandbox", adds_files=True)
    add_web_argument(parser)
    parser.add_argument("--real-machine", action="store_true", help="run their code outside the sandbox")


@dataclass(frozen=True)
class Tools:
    """A command's tools, and the `approve` function that goes with them."""

    tools: list[Tool]
    approve: Callable[[ToolCall], Awaitable[bool | Decline]]


def code_options(tools: Sequence[Tool]) -> dict[str, Any]:
    """Return the arguments of a system whose agents write code."""
    named = {tool.name: tool for tool in tools if isinstance(tool, Python | Sandbox | Fetch)}
    return {"code_tool": named.get("python") or named["sandbox"], "fetch": named.get("fetch")}


@asynccontextmanager
async def open_tools(
    arguments: argparse.Namespace, view: TerminalView, *, writes_code: bool = False, has_files: bool = False
) -> AsyncIterator[Tools]:
    """Give the tools that the flags name, for a block.

    Args:
        writes_code: The command has the flags of `add_code_arguments`, and always gets a tool for code.
        has_files: The command works in the workspace whatever its tools are.
    """
    names = _code_tool_names(arguments) if writes_code else tool_names(arguments)
    # Code sees no folder that the user has not asked for: one named "workspace" may hold all of their work.
    shared = arguments.workspace or (DEFAULT_WORKSPACE if has_files or "files" in names else None)
    taken = RESERVED_NAMES if writes_code else names
    async with (
        open_built_in_tools(
            names, workspace=shared, cwd=arguments.workspace, ask=asker(view), code_fetches=writes_code
        ) as tools,
        open_mcp_tools(arguments.mcp, taken) as served,
    ):
        yield Tools([*tools, *served], approver(arguments, view, [tool.name for tool in served]))


@asynccontextmanager
async def open_built_in_tools(
    names: Sequence[str],
    *,
    workspace: _Folder,
    cwd: _Folder,
    ask: Callable[[str], Awaitable[str]],
    code_fetches: bool,
) -> AsyncIterator[list[Tool]]:
    """Give these tools for a block. `cwd` is for `python` and `bash`, and `workspace` for the others."""
    fetch = Fetch()
    functions = [fetch] if code_fetches and "fetch" in names else []
    makers: dict[str, Callable[[], Tool]] = {
        "sandbox": lambda: replace(confined_python(workspace, functions), name="sandbox"),
        "python": lambda: Python(workspace=cwd),
        "bash": lambda: Bash(cwd=None if cwd is None else make_folder(cwd)),
        "fetch": lambda: fetch,
        "browser": Browser,
        "files": lambda: Files(workspace or DEFAULT_WORKSPACE),
        "human": lambda: Human(ask),
    }
    async with AsyncExitStack() as stack:
        tools = [makers[name]() for name in names]
        for tool in tools:
            if isinstance(tool, Python | Browser):
                stack.push_async_callback(tool.aclose)
        yield tools


def confined_python(workspace: _Folder, functions: Sequence[Tool] = ()) -> Tool:
    """Return real Python under bubblewrap where that works, and else a `Sandbox`."""
    if can_isolate():
        return Python(workspace=workspace, isolated=True, functions=functions)
    return Sandbox(workspace=workspace, functions=functions)


@cache
def can_isolate() -> bool:
    try:
        Python(isolated=True)
    except OSError as error:
        if sys.platform == "linux":
            note(f"Code runs in a subset of Python. {error}")
        return False
    return True


def tool_names(arguments: argparse.Namespace) -> list[str]:
    text = arguments.tools
    if text is None:
        adds_files = arguments.adds_files and arguments.workspace
        text = f"{arguments.default_tools},files" if adds_files else arguments.default_tools
    names = list(dict.fromkeys(text.replace(",", " ").lower().split()))
    for name in names:
        if name not in TOOL_NAMES:
            raise ValueError(f"There is no tool {name!r}. Choose from {', '.join(TOOL_NAMES)}.")
    return names


def _code_tool_names(arguments: argparse.Namespace) -> list[str]:
    names = tool_names(arguments)
    if arguments.allow_web:
        names.append("fetch")
    code = "python" if arguments.real_machine or "python" in names else "sandbox"
    return list(dict.fromkeys([code, *(name for name in names if name != "sandbox")]))


@asynccontextmanager
async def open_mcp_tools(servers: list[str], taken: Collection[str]) -> AsyncIterator[list[Tool]]:
    """Give the tools of these servers for a block. One whose name is taken gets its server's number."""
    async with AsyncExitStack() as stack:
        tools: dict[str, Tool] = {}
        for number, server in enumerate(servers, start=1):
            for tool in await stack.enter_async_context(mcp_tools(*_split_command(server))):
                if tool.name in taken or tool.name in tools:
                    tool = replace(tool, name=f"mcp{number}_{tool.name}"[:64])
                tools[tool.name] = tool
        yield list(tools.values())


def _split_command(server: str) -> list[str]:
    try:
        words = shlex.split(server)
    except ValueError as error:
        raise ValueError(f"--mcp {server!r} cannot be read as a command: {error}.") from None
    if not words:
        raise ValueError("--mcp needs a server's URL or command.")
    return words
