"""The --mcp flag, and the tools of the servers that it names."""

import argparse
import os
import shlex
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from agency import AgencyError, Tool
from agency._util.checks import import_extra
from agency._util.headers import checked_headers
from agency.cli._paths import resolve_user_path
from agency.tools.files.protected import Guard
from agency.tools.mcp.tool import open_servers

if TYPE_CHECKING:
    from agency.tools.mcp.server import Server


def add_mcp_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mcp",
        action="append",
        default=[],
        metavar="SERVER",
        help="a .json config of MCP servers, a server's command in quotes, its URL, or 'URL token=VARIABLE'; "
        "may be repeated",
    )


def start_folders(arguments: argparse.Namespace) -> list[str | Path]:
    """Return the folders in which the servers' programs start."""
    servers = [server for server in _servers(arguments) if not isinstance(server, AgencyError)]
    return list(dict.fromkeys(server.cwd or "." for server in servers if not server.is_url))


def refuse_configs_in_reach(arguments: argparse.Namespace, workspace: str | Path) -> None:
    """A config that confined tools can change would let a model choose what the next run starts."""
    root = resolve_user_path(workspace)
    for config in filter(_is_config, arguments.mcp):
        named = Path(config).expanduser().absolute()
        # A tool could also replace a link on the way to the config, so each is tried unresolved.
        ways = [Path(os.path.realpath(start), named.relative_to(start)) for start in (named, *named.parents)]
        for path in map(Path, map(os.path.normpath, ways)):
            if path.is_relative_to(root) and Guard(root, allow_protected=False).may_write(path):
                raise ValueError(
                    f"A tool could change the MCP config {config}, whose commands run with your rights. "
                    "Name it mcp.json or .mcp.json, or move it out of the workspace."
                )


@asynccontextmanager
async def open_mcp_tools(arguments: argparse.Namespace, taken: Collection[str]) -> AsyncIterator[list[Tool]]:
    """Give the servers' tools for a block. A tool whose name is taken gets its server's number."""
    if not (servers := _servers(arguments)):
        yield []
        return
    prefixes = ["" if isinstance(server, AgencyError) else server.prefix for server in servers]
    reserved = tuple(filter(None, prefixes))  # A config's server keeps its names even if it does not start.
    async with open_servers(servers, deferred=None) as lists:
        tools: dict[str, Tool] = {}
        for number, (prefix, served) in enumerate(zip(prefixes, lists, strict=True), start=1):
            for tool in served:
                is_taken = tool.name in taken or tool.name in tools or tool.name.startswith(reserved)
                if is_taken and not prefix:
                    tool = replace(tool, name=f"mcp{number}_{tool.name}"[:64])
                tools[tool.name] = tool
        yield list(tools.values())


def _servers(arguments: argparse.Namespace) -> list["Server | AgencyError"]:
    """Return the commands and URLs, and then the configs' servers. Of two with one name, the later stays.

    The configs are read once, so the folders that are watched stay those of the programs that are running.
    """
    if not arguments.mcp:
        return []
    if "mcp_servers" not in arguments:
        import_extra("mcp", extra="mcp", feature="--mcp")
        import_extra("jsonc", extra="mcp", feature="--mcp")
        from agency.tools.mcp.config import read_config

        unnamed = [_server(text) for text in arguments.mcp if not _is_config(text)]
        configs = [read_config(text) for text in arguments.mcp if _is_config(text)]
        named = {name: server for config in configs for name, server in config.items()}
        arguments.mcp_servers = [*unnamed, *named.values()]
    return list(arguments.mcp_servers)


def _is_config(text: str) -> bool:
    if text.lstrip().startswith("{"):  # `read_config` refuses JSON itself, without showing it.
        return True
    if "://" in text or not text.lower().endswith((".json", ".jsonc")):
        return False
    return " " not in text or os.path.exists(os.path.expanduser(text))  # A command may end with a file.


def _server(text: str) -> "Server":
    from agency.tools.mcp.server import Server

    try:
        words = shlex.split(text)
    except ValueError as error:  # The text is not shown, as it may hold a secret.
        raise ValueError(f"--mcp cannot be read as a command: {error}.") from None
    if not words:
        raise ValueError("--mcp needs a server's URL or command, or a config.")
    if text.startswith(("http://", "https://")):
        return Server(target=words[0], headers=checked_headers(dict(map(_header, words[1:]))))
    return Server(target=words[0], arguments=words[1:])


def _header(word: str) -> tuple[str, str]:
    """Read `token=VARIABLE` or `Header-Name=VARIABLE`. Other users can see a secret on a command line."""
    name, _, variable = word.partition("=")
    if not (value := os.environ.get(variable, "").strip()):
        # The word is not shown, as it may be the secret itself.
        raise ValueError(
            "After its URL, --mcp takes token=VARIABLE or Header-Name=VARIABLE, where VARIABLE is the name "
            "of an exported variable that holds the secret."
        )
    return ("Authorization", f"Bearer {value}") if name == "token" else (name, value)
