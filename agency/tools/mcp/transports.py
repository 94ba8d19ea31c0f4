"""The SDK's three transports to an MCP server, made to report HTTP statuses and lost sessions."""

import json
import re
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any

import anyio
import httpx2
from anyio.streams.memory import MemoryObjectSendStream
from mcp import StdioServerParameters, stdio_client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import INTERNAL_ERROR, PARSE_ERROR, ErrorData, JSONRPCError
from pydantic import ValidationError

from agency.tools.mcp.logs import error_output
from agency.tools.mcp.server import Server

# A bracket, or a JSON string with the whole number that follows it if the string is a key.
_TOKEN = re.compile(r'[][{}]|"((?:[^"\\]|\\.)*+)"?(?:\s*:\s*(\d+))?')

# The SDK's errors have no HTTP status. It does send each message in its caller's context, so a caller that
# sets this variable gets the responses to its own messages.
http_responses: ContextVar[deque[httpx2.Response]] = ContextVar("http_responses")


@asynccontextmanager
async def over_http(server: Server, timeout: httpx2.Timeout) -> AsyncIterator[Any]:
    """Give the streams to a URL. The SDK follows no redirect to another origin, so no header goes there."""
    hooks = {"response": [_keep_response]}
    unlimited = httpx2.Limits(max_keepalive_connections=20)  # `Connection.slot` limits the calls.
    async with (
        httpx2.AsyncClient(
            headers=server.headers, auth=server.auth, timeout=timeout, limits=unlimited, event_hooks=hooks
        ) as client,
        # By default the SDK refuses a streamed result over 1 MiB, and one network error fails every call.
        streamable_http_client(
            server.target, http_client=client, max_sse_event_size=None, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams


async def _keep_response(response: httpx2.Response) -> None:
    if response.request.method == "POST":
        http_responses.get(deque()).append(response)


@asynccontextmanager
async def over_sse(server: Server, timeout: httpx2.Timeout, on_end: Callable[[], None]) -> AsyncIterator[Any]:
    """Give the streams to a URL of the older transport, where one event stream brings all replies."""
    sender, receiver = anyio.create_memory_object_stream[SessionMessage | Exception]()

    class Client(httpx2.AsyncClient):
        """After a POST has failed, the SDK would send nothing more, and leave its calls to wait."""

        async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
            if request.method != "POST":
                request.extensions["timeout"]["read"] = None  # The stream may be idle for hours.
                return await super().send(request, **options)
            try:
                response = await super().send(request, **options)
                await response.aread()
            except httpx2.HTTPError:
                on_end()
                sender.close()
                return httpx2.Response(202, request=request)
            if not response.is_error:
                return response
            if response.status_code in (400, 404, 410):  # Servers answer so for an unknown session.
                on_end()
            if "method" in (message := json.loads(request.content)) and "id" in message:
                error = ErrorData(code=INTERNAL_ERROR, message=response.text)
                await sender.send(SessionMessage(JSONRPCError(jsonrpc="2.0", id=message["id"], error=error)))
            return httpx2.Response(202, request=request)

    def make_client(*_: Any, **__: Any) -> Client:
        hooks = {"response": [_keep_response]}
        return Client(headers=server.headers, auth=server.auth, timeout=timeout, event_hooks=hooks)

    with sender, receiver:
        async with (
            sse_client(server.target, httpx_client_factory=make_client, max_sse_event_size=None) as streams,
            _passing_on(streams[0], sender, on_end),
        ):
            yield receiver, streams[1]


@asynccontextmanager
async def over_stdio(
    server: Server, last_lines: deque[str], on_end: Callable[[], None]
) -> AsyncIterator[Any]:
    """Start a program, and give the streams to it. `last_lines` gets the lines of its standard error."""
    program = StdioServerParameters(
        command=server.target, args=list(server.arguments), env=dict(server.env), cwd=server.cwd
    )
    sender, receiver = anyio.create_memory_object_stream[SessionMessage | Exception]()
    with sender, receiver:
        async with (
            error_output(server.secrets, last_lines) as errors,
            stdio_client(program, errlog=errors) as (output, requests),
            _passing_on(output, sender, on_end),
        ):
            yield receiver, requests


@asynccontextmanager
async def _passing_on(
    output: Any, sender: MemoryObjectSendStream[SessionMessage | Exception], on_end: Callable[[], None]
) -> AsyncIterator[None]:
    """Pass a server's output to `sender` for a block. `on_end` is called if the output ends."""

    async def pass_on() -> None:
        with sender, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for item in output:
                await sender.send(_failed_reply(item) or item)
            on_end()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(pass_on)
        yield
        tasks.cancel_scope.cancel()


def _failed_reply(item: SessionMessage | Exception) -> SessionMessage | None:
    """Turn a reply that the SDK could not read into an error for its request, which would else wait on."""
    if not isinstance(item, ValidationError):
        return None
    problem = item.errors()[0]
    fields = _outer_fields(problem["input"]) if problem["type"] == "json_invalid" else problem["input"]
    if not isinstance(fields, dict) or "method" in fields or not fields.keys() & {"result", "error"}:
        return None  # Servers also print their logs here.
    if type(fields.get("id")) not in (int, str):
        return None
    reason = problem["msg"] if problem["type"] == "json_invalid" else "It is not a JSON-RPC reply"
    error = ErrorData(code=PARSE_ERROR, message=f"Its reply cannot be read. {reason}.")
    return SessionMessage(JSONRPCError(jsonrpc="2.0", id=fields["id"], error=error))


def _outer_fields(line: str) -> dict[str, str | None]:
    """Return the outermost keys of JSON that is broken or too deep to parse, with their whole numbers."""
    fields: dict[str, str | None] = {}
    depth = 0
    for token in _TOKEN.finditer(line if line.lstrip().startswith("{") else ""):
        if token[1] is None:
            depth += 1 if token[0] in "[{" else -1
        elif depth == 1:
            fields.setdefault(token[1], token[2])
    return fields
