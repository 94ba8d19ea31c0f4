"""The tools of Model Context Protocol servers."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from agency._runtime.event_loops import cancel_and_wait, finish_despite_cancellation
from agency._runtime.threads import in_thread
from agency._runtime.workflows import refuse_io
from agency._schemas.checker import SchemaChecker
from agency._util.checks import import_extra
from agency._util.headers import checked_headers
from agency._util.nesting import is_too_deep
from agency._util.text import shorten
from agency.errors import AgencyError, AuthError
from agency.messages import Attachment
from agency.tokens import MessageCounter
from agency.tools.mcp.schemas import AdaptedSchema, ArgumentChecker, adapt_schema, distinct_names
from agency.tools.tool import DEFAULT_TIMEOUT, Tool, as_name

if TYPE_CHECKING:
    import httpx2

    from agency.tools.mcp.connection import Connection
    from agency.tools.mcp.server import Server

logger = logging.getLogger(__name__)

_DEFER_ABOVE_TOKENS = 10_000
_MAX_INSTRUCTION_CHARS = 4_000
_AGENTS_OWN_TOOLS = ("search_tools", "read_result")


@asynccontextmanager
async def mcp_tools(
    server: str | os.PathLike[str],
    *arguments: str | os.PathLike[str],
    env: Mapping[str, str] | None = None,
    headers: Mapping[str, str] | None = None,
    auth: "httpx2.Auth | None" = None,
    prefix: str = "",
    timeout: float = DEFAULT_TIMEOUT,
    deferred: bool | None = None,
) -> AsyncIterator[list[Tool]]:
    """Connect to an MCP server for an `async with` block, and give its tools. It needs the `mcp` extra.

    A name or a schema that a vendor would refuse is rewritten for the model. Arguments are checked against
    the server's own schema. A tool is `sequential` unless the server marks it as read-only. The server's
    instructions go into the system prompt.

    If the session expires or the program dies, the next call starts another. No call is repeated that the
    server may have run. A 401 raises `AuthError`.

    Args:
        server: A program to start and speak to over stdio, or a URL, which may use streamable HTTP or SSE.
        *arguments: The program's arguments.
        env: Variables for the program. It inherits only `PATH`, `HOME` and a few like them.
        headers: Sent with each request to the URL, such as `{"Authorization": f"Bearer {token}"}`.
        auth: Signs each request to the URL. `mcp.client.oauth` has classes for logins and changing tokens.
        prefix: Goes before each tool's name, to tell two servers' tools apart.
        timeout: The seconds that one call may take. A wait for a free connection does not count.
        deferred: Whether the model must search for the tools. None defers them if their definitions would
            take more than about 10,000 tokens.
    """
    import_extra("mcp", extra="mcp", feature="mcp_tools")
    from agency.tools.mcp.server import Server

    described = Server(
        target=os.fspath(server),
        arguments=list(map(str, arguments)),
        env=dict(env or {}),
        headers=checked_headers(headers),
        auth=auth,
        prefix=prefix,
        timeout=timeout,
    )
    async with open_servers([described], deferred) as [tools]:
        yield tools


@asynccontextmanager
async def mcp_servers(
    config: str | os.PathLike[str] | Mapping[str, Any], *, deferred: bool | None = None
) -> AsyncIterator[list[Tool]]:
    """Start the MCP servers of a config together, for an `async with` block, and give all their tools.

    The tool `status` of the server `git` is named `git__status`, and is otherwise as in `mcp_tools`. A
    server that cannot be used, or that has not answered after 60 seconds, is left out with a logged warning.
    It needs the `mcp` extra.

    Args:
        config: The path of a config of Claude, Cursor or VS Code, or its content as a dict. Its commands run
            with your rights.
        deferred: Whether the model must search for the tools. None defers them if all the definitions would
            take more than about 10,000 tokens. A server with `alwaysLoad` is not deferred.

    Raises:
        ValueError: The config cannot be read.
        AgencyError: None of its servers can be used.
    """
    import_extra("mcp", extra="mcp", feature="mcp_servers")
    import_extra("jsonc", extra="mcp", feature="mcp_servers")
    from agency.tools.mcp.config import read_config

    servers = await in_thread(lambda: read_config(config))
    async with open_servers(list(servers.values()), deferred) as lists:
        yield [tool for tools in lists for tool in tools]


@asynccontextmanager
async def open_servers(
    servers: Sequence["Server | AgencyError"], deferred: bool | None
) -> AsyncIterator[list[list[Tool]]]:
    """Give the tools of each server for a block. A config's server that fails gives none. Others raise."""
    from agency.tools.mcp.connection import Connection

    if not isinstance(deferred, bool | None):
        raise TypeError(f"deferred must be True, False or None, not {deferred!r}.")
    connections: list[Connection] = []
    failures: list[AgencyError] = []

    async def start(server: "Server | AgencyError") -> list[_McpTool]:
        if isinstance(server, AgencyError):
            failures.append(server)
            return []
        connections.append(connection := Connection(server))
        try:
            listed = await connection.list_tools()
        except AgencyError as error:
            if server.name is None:
                raise
            failures.append(error)
            await finish_despite_cancellation(connection.aclose())
            return []
        # Checking hundreds of schemas takes seconds.
        return await in_thread(lambda: _as_tools(server, connection, listed))

    async def close() -> None:
        await cancel_and_wait(*tasks)
        await asyncio.gather(*(connection.aclose() for connection in connections))

    tasks = [asyncio.create_task(start(server)) for server in servers]
    try:
        lists = await asyncio.gather(*tasks)
        causes = sorted(map(str, failures))
        if failures and len(failures) == len(servers):
            kind = AuthError if all(isinstance(error, AuthError) for error in failures) else AgencyError
            raise kind("\n".join(causes))
        for cause in causes:
            logger.warning("%s", cause)
        yield await in_thread(lambda: _with_deferral(lists, deferred))
    finally:
        await finish_despite_cancellation(close())


@dataclass(frozen=True, kw_only=True)
class _McpTool(Tool):
    _adapted: AdaptedSchema = field(repr=False, compare=False)
    always_load: bool = field(repr=False, compare=False)
    _slot: AbstractAsyncContextManager[object] = field(repr=False, compare=False)

    async def invoke(self, arguments: str) -> Any:
        async with self._slot:  # The timeout starts in `invoke`, so this wait does not count.
            return await super().invoke(arguments)

    @cached_property
    def _checker(self) -> SchemaChecker:
        if self.schema is not self._adapted.sent:  # `dataclasses.replace` gave the tool another schema.
            return SchemaChecker(self.schema)
        return ArgumentChecker(self._adapted)


def _with_deferral(lists: list[list[_McpTool]], deferred: bool | None) -> list[list[Tool]]:
    if deferred is None:
        counts = MessageCounter().count_now([tool for tools in lists for tool in tools])
        deferred = sum(counts) > _DEFER_ABOVE_TOKENS
    return [
        [replace(tool, deferred=True) if deferred and not tool.always_load else tool for tool in tools]
        for tools in lists
    ]


def _as_tools(server: "Server", connection: "Connection", listed: list[Any]) -> list[_McpTool]:
    prefix = server.prefix
    cleaned = {prefix + entry.name: as_name(prefix + entry.name) for entry in listed}
    cleaned = {old: f"mcp_{new}" if new in _AGENTS_OWN_TOOLS else new for old, new in cleaned.items()}
    names = distinct_names(cleaned)
    instructions = _instructions(connection.instructions, prefix, list(names.values()))
    tools = []
    for entry in listed:
        if entry.name in server.disabled_tools:
            continue
        name, description = names[prefix + entry.name], entry.description or ""
        # A digest, or a row of underscores, does not tell a model which tool is which.
        if name != cleaned[prefix + entry.name] or not as_name(entry.name).strip("_-"):
            description = f"{entry.name}\n{description}".strip()
        try:
            schema = adapt_schema(entry.input_schema)
        except RecursionError:
            schema = None
        if schema is None or is_too_deep(schema.sent):
            logger.warning("An MCP tool is left out, as its schema is nested too deeply: %r", entry.name)
            continue
        run = _caller(connection, entry.name, schema)
        tools.append(
            _McpTool(
                name=name,
                description=description,
                schema=schema.sent,
                run=run,
                timeout=server.timeout,
                instructions=instructions,
                sequential=not entry.annotations.read_only_hint,
                always_load=server.always_load or entry.meta["alwaysLoad"],
                _adapted=schema,
                _slot=connection.slot,
            )
        )
    return tools


def _instructions(text: str, prefix: str, names: list[str]) -> str | None:
    if not (text := shorten(text.strip(), _MAX_INSTRUCTION_CHARS)):
        return None
    if prefix:
        tools = f"the tools whose names start with {as_name(prefix)}"
    else:
        tools = f"the tools {', '.join(names[:10])}" + (" and others" if names[10:] else "")
    return f"An MCP server provides {tools}. It says of them:\n{text}"


def _caller(connection: "Connection", name: str, schema: AdaptedSchema) -> Callable[..., Awaitable[Any]]:
    async def run(**arguments: Any) -> str | list[str | Attachment]:
        refuse_io()
        text, files = await connection.call(name, schema.restore_names(arguments))
        if files:
            return [text, *files] if text else [*files]
        return text or "The tool succeeded and returned nothing."

    return run
