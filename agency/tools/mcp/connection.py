"""A connection to an MCP server, which starts a new session when the server has lost the last one."""

import asyncio
import json
import logging
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import anyio
import httpx2
from mcp import Client, MCPError
from mcp.shared.exceptions import ConnectionClosedError, RequestTimeoutError

from agency._runtime.event_loops import restore
from agency._runtime.semaphore import FairSemaphore
from agency.errors import AgencyError, AuthError, ToolError
from agency.messages import Attachment
from agency.tools.mcp.failures import Failure, without_secrets
from agency.tools.mcp.logs import current_secrets
from agency.tools.mcp.replies import repair_reply
from agency.tools.mcp.results import read_result
from agency.tools.mcp.server import Server
from agency.tools.mcp.transports import http_responses, over_http, over_sse, over_stdio
from agency.tools.tool import DEFAULT_TIMEOUT

logger = logging.getLogger(__name__)

T = TypeVar("T")

_CLOSED = "The connection to the MCP server is closed."
_MAX_PAGES = 1000
_MOST_HTTP_CALLS = 100
_START_TIMEOUT = 60.0


class Connection:
    """A call is sent a second time only after the server has refused it for its unknown session.

    Attributes:
        slot: A call holds this while it runs. It limits the calls to a URL, since each takes a socket.
        instructions: What the server said about its tools when they were listed.
    """

    def __init__(self, server: Server) -> None:
        self.slot = FairSemaphore(_MOST_HTTP_CALLS) if server.is_url else nullcontext()
        self.instructions = ""
        self._server = server
        self._uses_sse = server.sse_first
        self._last_lines = deque[str](maxlen=8)
        self._session: _Session | None = None
        self._unfinished: set[_Session] = set()  # A lost session stays open until its last call has ended.
        self._is_closed = False

    async def list_tools(self) -> list[Any]:
        """Open the first session. A URL that refuses one transport is tried with the other."""
        try:
            return await self._ask_for_tools()
        except Failure as failure:
            if not failure.is_wrong_transport:
                raise self._unusable(failure) from None
            refusal = failure
        self._uses_sse, self._session = not self._uses_sse, None
        try:
            return await self._ask_for_tools()
        except Failure as failure:
            raise self._unusable(failure if failure.is_unauthorized else refusal) from None

    async def call(self, name: str, arguments: dict[str, Any]) -> tuple[str, list[Attachment]]:
        """Return a call's text and attachments. A 401 is an `AuthError`, and other failures a `ToolError`."""
        server = self._server
        try:
            json.dumps(arguments, ensure_ascii=False).encode()
        except UnicodeEncodeError:  # In the SDK, this error would end the session and all its calls.
            raise ToolError("Invalid arguments: a text has half of a surrogate pair.") from None
        try:
            with _server_context(server) as responses:
                result = await self._run(lambda client: client.call_tool(name, arguments, server.timeout))
        except Failure as failure:
            if failure.is_unauthorized:
                raise self._unusable(failure) from None
            warning = "\nThe call may have taken effect." if failure.may_have_run else ""
            raise ToolError(f"The MCP server failed: {failure.describe(server.secrets)}{warning}") from None
        text, files = read_result(result)
        if result.is_error:
            reason = without_secrets(text, server.secrets, responses)
            raise ToolError(reason or "The tool failed and gave no reason.")
        return text, files

    async def aclose(self) -> None:
        self._is_closed = True
        await asyncio.gather(*[session.close() for session in self._unfinished], return_exceptions=True)

    async def _ask_for_tools(self) -> list[Any]:
        async def request(client: Client) -> list[Any]:
            self.instructions = client.instructions or ""
            return await _list_tools(client)

        with _server_context(self._server):
            return await self._run(request)

    async def _run(self, request: Callable[[Client], Awaitable[T]]) -> T:
        try:
            return await self._live_session().run(request)
        except Failure as failure:
            if not failure.is_unknown_session:
                raise
        return await self._live_session().run(request)

    def _live_session(self) -> "_Session":
        """Calls that find the latest session lost all get the same new session."""
        if self._is_closed:
            raise ToolError(_CLOSED)
        if self._session is not None:
            if not self._session.is_lost:
                return self._session
            logger.warning("The session with the MCP server %s was lost. Starting another.", self._server)
        session = self._session = _Session(self._server, self._uses_sse, self._last_lines)
        self._unfinished.add(session)
        session.task.add_done_callback(lambda _: self._unfinished.discard(session))
        return session

    def _unusable(self, failure: Failure) -> AgencyError:
        text = f"Could not use the MCP server {self._server}: {failure.describe(self._server.secrets)}"
        if self._last_lines:
            text += "\n    ".join(["\nIt last printed:", *self._last_lines.copy()])
        if failure.is_unauthorized or failure.status == 403:
            return AuthError(f"{text}\nGive it a valid token or login.")
        return AgencyError(text)


class _Session:
    """An open client of the SDK. It has a task of its own, since the task that opens one must close it."""

    def __init__(self, server: Server, uses_sse: bool, last_lines: deque[str]) -> None:
        self._server = server
        self._uses_sse = uses_sse
        self._last_lines = last_lines
        # Cancelling the task itself would interrupt the SDK while it ends the program.
        self._opening = anyio.CancelScope(deadline=anyio.current_time() + _START_TIMEOUT)
        self._client: Client | None = None
        self._failure = Failure(ToolError(_CLOSED), (), was_sent=False)  # Unless opening fails first.
        self._calls = 0
        self._has_tried = asyncio.Event()
        self._closing = asyncio.Event()
        self.is_lost = False
        self.task = asyncio.create_task(self._stay_open())
        self.task.add_done_callback(lambda _: self._has_tried.set())

    async def run(self, request: Callable[[Client], Awaitable[T]]) -> T:
        """Make a request once the session is open. Every error is raised as a `Failure`."""
        await self._has_tried.wait()
        if self._client is None:
            raise self._failure
        self._calls += 1
        try:
            return await request(self._client)
        except Exception as error:
            failure = Failure(error, http_responses.get(), was_sent=True)
            self.is_lost |= failure.is_unknown_session
            raise failure from None
        finally:
            self._calls -= 1
            if self.is_lost:
                self.lose()

    def lose(self) -> None:
        """Take no more calls, and close when those under way have ended."""
        self.is_lost = True
        if not self._calls:
            self._closing.set()

    def close(self) -> asyncio.Task[None]:
        self._closing.set()
        if self._client is None:
            self._opening.cancel()
        return self.task

    async def _stay_open(self) -> None:
        with _server_context(self._server) as responses:
            try:
                with self._opening:
                    async with Client(
                        self._transport(),
                        read_timeout_seconds=_START_TIMEOUT,
                        validate_tool_results=False,  # A result that misses its output schema is still used.
                        middleware=[repair_reply],
                    ) as self._client:
                        self._opening.deadline = math.inf
                        self._has_tried.set()
                        await self._closing.wait()
                if not self._closing.is_set():
                    raise TimeoutError(f"It did not answer within {_START_TIMEOUT:g} s.")
            except Exception as error:
                self._failure = Failure(error, responses, was_sent=False)
                if self._client is not None:
                    cause = self._failure.describe(self._server.secrets)
                    logger.warning("The session with the MCP server %s broke: %s", self._server, cause)
            finally:
                self.is_lost = True

    def _transport(self) -> Any:
        server = self._server
        if not server.is_url:
            return over_stdio(server, self._last_lines, on_end=self.lose)
        limits = httpx2.Timeout(_START_TIMEOUT, read=max(server.timeout or 0, DEFAULT_TIMEOUT))
        return over_sse(server, limits, on_end=self.lose) if self._uses_sse else over_http(server, limits)


@contextmanager
def _server_context(server: Server) -> Iterator[Sequence[httpx2.Response]]:
    """Give the HTTP responses of a block, and hide the server's secrets in what the SDK logs there."""
    responses = http_responses.set(deque(maxlen=4))  # Enough to hold a token that `auth` has since replaced.
    secrets = current_secrets.set(server.secrets)
    try:
        yield http_responses.get()
    finally:
        restore(current_secrets, secrets)
        restore(http_responses, responses)


async def _list_tools(client: Client) -> list[Any]:
    tools: dict[str, Any] = {}
    cursor, followed = None, set()
    for _ in range(_MAX_PAGES):
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if cursor != "" or isinstance(error, ConnectionClosedError | RequestTimeoutError):
                raise
            # An empty cursor is valid, but some servers end their list with one and then refuse it.
            logger.warning("The MCP server gave no page for its empty cursor (error %s).", error.code)
            return list(tools.values())
        new = {entry.name: entry for entry in page.tools if entry.name not in tools}
        tools |= new
        cursor = page.next_cursor
        if cursor is None or (cursor in followed and not new):
            return list(tools.values())
        followed.add(cursor)
    raise AgencyError(f"it lists more than {_MAX_PAGES} pages of tools")
