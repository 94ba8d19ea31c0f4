"""The flags that choose a command's tools, and making them."""

import argparse
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agency import Decline, Tool, ToolCall
from agency.cli._approval import approver, asker, tools_to_confirm
from agency.cli._mcp import add_mcp_argument, open_mcp_tools, refuse_configs_in_reach, start_folders
from agency.cli._project import Project, read_project
from agency.cli._script import note
from agency.cli._undo.survey import choose_skipped, real_roots
from agency.cli._undo.watcher import Watcher
from agency.cli._view import TerminalView
from agency.tools import Bash, Browser, Fetch, Files, Human, Python

DEFAULT_WORKSPACE = "workspace"
TOOL_NAMES = ("sandbox", "python", "bash", "fetch", "browser", "files", "human")
# No MCP tool may have one of these names in a system whose agents write code.
RESERVED_NAMES = (*TOOL_NAMES, "skill", "delegate", "answer")
FILE_TOOLS = frozenset({"sandbox", "python", "bash", "files"})

_Folder = str | Path | None


def add_tool_arguments(
    parser: argparse.ArgumentParser,
    default: str,
    *,
    with_workspace: str = "",
    workspace: str = DEFAULT_WORKSPACE,
) -> None:
    """--workspace adds the tools `with_workspace` to the `default`. `workspace` is the default in --help."""
    parser.set_defaults(default_tools=default, workspace_tools=with_workspace)
    shown = default or "none"
    if with_workspace:
        shown += f"; --workspace adds {with_workspace}"
    parser.add_argument("--tools", metavar="A,B", help=f"any of {','.join(TOOL_NAMES)} (default: {shown})")
    parser.add_argument(
        "--workspace", metavar="FOLDER", help=f"the folder that tools work in (default: {workspace})"
    )
    add_mcp_argument(parser)
    parser.add_argument(
        "--real-machine",
        action="store_true",
        help="run python and bash with all your rights, asking each time",
    )
    parser.add_argument(
        "--allow-protected",
        action="store_true",
        help="let confined tools reach the workspace's .env files and .agency, and change .git and mcp.json",
    )
    parser.add_argument(
        "--yes",
        action="store_true",
        help="do not ask about calls to the real machine or an MCP server, or files too large to copy",
    )


def add_web_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--allow-web", action="store_true", help="let agents read and search the public web")


def add_code_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of a system whose agents write code."""
    add_tool_arguments(parser, "sandbox", with_workspace="files")
    add_web_argument(parser)


@dataclass(frozen=True)
class Tools:
    """A command's tools, and what goes with them.

    Attributes:
        folders: The user's folders that the tools work in.
        watcher: Keeps a copy of each file that a call changes in them.
        project: The workspace's instructions, which the command gives to its agent.
    """

    tools: list[Tool]
    approve: Callable[[ToolCall], Awaitable[bool | Decline]]
    folders: list[str | Path]
    watcher: Watcher
    project: Project


def code_options(tools: Sequence[Tool]) -> dict[str, Any]:
    """Return the arguments of a system whose agents write code."""
    named = {tool.name: tool for tool in tools if isinstance(tool, Python | Fetch)}
    return {"code_tool": named.get("python") or named["sandbox"], "fetch": named.get("fetch")}


@asynccontextmanager
async def open_tools(
    arguments: argparse.Namespace,
    view: TerminalView,
    *,
    writes_code: bool = False,
    has_files: bool = False,
    changes_files: bool = False,
    own: Collection[str] = (),
) -> AsyncIterator[Tools]:
    """Give the tools that the flags name, for a block. At its end, say which files they changed.

    Args:
        writes_code: The command has the flags of `add_code_arguments`, and always gets a tool for code.
        has_files: The command works in the workspace whatever its tools are.
        changes_files: The command may also change files there without these tools.
        own: The names of the tools that the agent already has.
    """
    names = _code_tool_names(arguments) if writes_code else tool_names(arguments)
    # Code sees only a folder that the user asked for. A folder named "workspace" may hold all of their work.
    shared = arguments.workspace or (DEFAULT_WORKSPACE if has_files or "files" in names else None)
    folders = reached_folders(names, arguments, shared, changes_files=changes_files)
    if arguments.real_machine and {"python", "bash"}.intersection(names) and not arguments.workspace:
        folders.append(".")  # Code on the real machine starts here.
    roots = real_roots(folders)
    project, has_file_tool = Project(), not FILE_TOOLS.isdisjoint([*names, *own])
    if arguments.workspace and (has_files or has_file_tool):
        project = read_project(arguments.workspace, with_skills=has_file_tool and "skill" not in own)
    taken = RESERVED_NAMES if writes_code else [*names, *own, *(tool.name for tool in project.tools)]
    async with (
        Watcher(arguments.command, roots, await choose_skipped(roots, arguments), note) as watcher,
        open_built_in_tools(
            names,
            arguments,
            watcher,
            workspace=shared,
            start=arguments.workspace,
            ask=asker(view),
            code_fetches=writes_code,
        ) as tools,
        open_mcp_tools(arguments, taken) as served,
    ):
        view.files = next((tool for tool in tools if isinstance(tool, Files)), None)
        approve = approver(arguments, view, tools_to_confirm(tools, served))
        yield Tools(
            [*tools, *project.tools, *map(watcher.watched, served)], approve, folders, watcher, project
        )


def reached_folders(
    names: Collection[str], arguments: argparse.Namespace, workspace: _Folder, *, changes_files: bool
) -> list[str | Path]:
    """Return the workspace if a tool may work in it, and the folders where MCP servers start."""
    folders = start_folders(arguments)
    is_changed = changes_files or not FILE_TOOLS.isdisjoint(names)
    if workspace and is_changed and not arguments.allow_protected:
        refuse_configs_in_reach(arguments, workspace)
    return [workspace, *folders] if workspace and (is_changed or arguments.mcp) else folders


@asynccontextmanager
async def open_built_in_tools(
    names: Sequence[str],
    arguments: argparse.Namespace,
    watcher: Watcher,
    *,
    workspace: _Folder,
    start: _Folder,
    ask: Callable[[str], Awaitable[str]],
    code_fetches: bool,
) -> AsyncIterator[list[Tool]]:
    """Give these tools for a block. Confined tools work in `workspace`, and unconfined tools in `start`."""
    confined: dict[str, Any] = {"workspace": workspace, "allow_protected": arguments.allow_protected}
    place = {"workspace": start, "isolated": False} if arguments.real_machine else confined
    fetch = Fetch()
    functions = [fetch] if code_fetches and "fetch" in names else []
    makers: dict[str, Callable[[], Tool]] = {
        "sandbox": lambda: replace(Python(**confined, functions=functions), name="sandbox"),
        "python": lambda: Python(**place, functions=functions),
        "bash": lambda: _bash(place),
        "fetch": lambda: fetch,
        "browser": Browser,
        "files": lambda: Files(workspace or DEFAULT_WORKSPACE, allow_protected=arguments.allow_protected),
        "human": lambda: Human(ask),
    }
    async with AsyncExitStack() as stack:
        tools = [makers[name]() for name in names]
        for tool in tools:
            if isinstance(tool, Python | Browser):
                stack.push_async_callback(tool.aclose)
        yield [watcher.watched(tool) if isinstance(tool, Python | Bash | Files) else tool for tool in tools]


def _bash(place: dict[str, Any]) -> Bash:
    try:
        return Bash(**place)
    except OSError as error:  # The error advises an argument, where a command has a flag.
        raise OSError(str(error).replace("Bash(isolated=False)", "--real-machine")) from None


def tool_names(arguments: argparse.Namespace) -> list[str]:
    text = arguments.tools
    if text is None:
        text = f"{arguments.default_tools},{arguments.workspace_tools if arguments.workspace else ''}"
        text = text.replace("sandbox", default_code_tool(arguments))
    names = list(dict.fromkeys(text.replace(",", " ").lower().split()))
    for name in names:
        if name not in TOOL_NAMES:
            raise ValueError(f"There is no tool {name!r}. Choose from {', '.join(TOOL_NAMES)}.")
    return names


def default_code_tool(arguments: argparse.Namespace) -> str:
    return "python" if arguments.real_machine else "sandbox"


def _code_tool_names(arguments: argparse.Namespace) -> list[str]:
    names = tool_names(arguments)
    if arguments.allow_web:
        names.append("fetch")
    code = "python" if "python" in names else default_code_tool(arguments)
    return list(dict.fromkeys([code, *(name for name in names if name != "sandbox")]))
