"""One exchange over HTTP: sending a body, and reading a reply, a stream or an error."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, TypeVar

import aiohttp
import httpx2
import pydantic_core

from agency._calls.attempt import Attempt
from agency.client import Reply
from agency.errors import AgencyError, IncompleteReplyError, RequestError, TransientError
from agency.providers._http.headers import hide_secrets
from agency.providers._http.keys import Key, KeyFunction
from agency.providers._http.senders import ClientSender, DirectSender
from agency.providers._sink_writer import SinkWriter
from agency.providers._wire.failures import billable, failure
from agency.providers._wire.reader import BaseReader

T = TypeVar("T")

_DRAIN_TIMEOUT = 0.5
_LARGEST_BODY = 64 * 2**20
_LARGEST_STREAM = 128 * 2**20  # Each token comes in an event of a few hundred bytes.
_LARGEST_ERROR = 2**20
_MALFORMED = (KeyError, IndexError, TypeError, AttributeError, ValueError, RecursionError)
_TIMEOUTS = (aiohttp.SocketTimeoutError, httpx2.ReadTimeout)
_BROKEN = (httpx2.HTTPError, aiohttp.ClientError, OSError)
_NOT_CONNECTED = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
    httpx2.ConnectError,
    httpx2.ConnectTimeout,
    httpx2.ProxyError,
)


class Session:
    """A provider's connections on one event loop.

    Attributes:
        key: The key, or the function that gives it.
    """

    def __init__(self, sender: DirectSender | ClientSender, key: Key | KeyFunction) -> None:
        self.key = key
        self._sender = sender

    async def aclose(self) -> None:
        await self._sender.aclose()

    async def exchange(
        self, attempt: Attempt, url: str, content: bytes, reader: BaseReader, writer: SinkWriter
    ) -> Reply:
        """Send a body, and read the reply, whether or not the server streams it."""
        attempt.body = content
        response = await self._send(url, content, stream=reader.request.sink is not None)
        with suppress(httpx2.RequestNotRead):
            if response.request.content.startswith(b"{"):  # A user's SDK client may have changed the body.
                attempt.body = response.request.content
        return await _finish(response, partial(_read_reply, url, response, reader, writer))

    async def post(self, url: str, content: bytes, timeout: float) -> Any:
        """Send a body, and return the JSON that comes back within `timeout` seconds."""
        try:
            async with asyncio.timeout(timeout):
                response = await self._send(url, content, stream=False)
                return await _finish(response, partial(_read_json, url, response, _LARGEST_STREAM))
        except TimeoutError:
            raise TransientError(f"{url} did not finish within timeout={timeout} s.") from None

    async def _send(self, url: str, content: bytes, *, stream: bool) -> httpx2.Response:
        try:
            return await self._sender.send(url, content, await self.key.ask(), stream=stream)
        except _BROKEN as error:
            raise connection_failure(url, error) from None


async def _finish(response: httpx2.Response, read: Callable[[], Awaitable[T]]) -> T:
    """Read a response, or raise the error that it holds. Either way it is closed."""
    try:
        if 200 <= response.status_code < 300:
            return await read()
        body = b""
        with suppress(*_BROKEN):  # The status alone says enough.
            body = await _read_up_to(response, _LARGEST_ERROR)
        raise status_failure(response, body)
    except AgencyError as error:
        hide_secrets(error, response.request.headers)
        raise
    finally:
        await response.aclose()


async def _read_reply(url: str, response: httpx2.Response, reader: BaseReader, writer: SinkWriter) -> Reply:
    if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
        return read_document(url, await _read_json(url, response, _LARGEST_BODY), reader)
    try:
        await _read_stream(url, response, reader, writer)
        try:
            return reader.reply()
        except _MALFORMED as error:
            raise _unreadable(url, error) from None
    except AgencyError as error:
        _note_spending(error, reader, is_whole=reader.complete or reader.ended)
        raise


def read_document(url: str, document: Any, reader: BaseReader) -> Reply:
    """Read a reply that was not streamed."""
    try:
        try:
            reader.read(document)
            return reader.reply()
        except _MALFORMED as error:
            raise _unreadable(url, error) from None
    except AgencyError as error:
        _note_spending(error, reader, is_whole=True)
        raise


def _note_spending(error: AgencyError, reader: BaseReader, *, is_whole: bool) -> None:
    """Tell a budget, through the error, what the failed attempt may cost."""
    error.billable |= reader.has_output  # The model had begun, whatever then went wrong.
    if reader.usage_is_final and is_whole:
        error.usage = reader.usage


async def _read_json(url: str, response: httpx2.Response, limit: int) -> Any:
    try:
        content = await _read_up_to(response, limit)
    except _BROKEN as error:
        raise connection_failure(url, error) from None
    if len(content) > limit:
        raise _too_large(url, limit)
    try:
        return from_json(content)
    except (ValueError, RecursionError):
        if not content.strip() or content.lstrip().startswith(b"{"):
            raise billable(TransientError(f"{url} sent an empty or broken JSON body.")) from None
        kind = response.headers.get("content-type", "something else")
        raise RequestError(f"{url} answered with {kind}, not JSON. Check base_url.") from None


async def _read_stream(url: str, response: httpx2.Response, reader: BaseReader, writer: SinkWriter) -> None:
    async with aclosing(_events(url, response, reader)) as events:
        async for data in events:
            if data == "[DONE]":
                reader.complete = reader.ended = True
                break
            try:
                delta = reader.feed(event := from_json(data))
                reader.has_output = reader.has_output or not reader.is_opening(event)
            except _MALFORMED as error:
                raise _unreadable(url, error) from None
            if delta is not None:
                await writer.send(delta)
            if reader.ended:
                break
        if reader.ended:
            # Only a body that was read to its end leaves a reusable connection.
            with suppress(TimeoutError):
                async with asyncio.timeout(_DRAIN_TIMEOUT):
                    async for _ in events:
                        pass
    if not reader.complete:
        raise IncompleteReplyError(f"The stream from {url} ended before the reply did.")


async def _events(url: str, response: httpx2.Response, reader: BaseReader) -> AsyncGenerator[str, None]:
    response.encoding = "utf-8-sig"
    size = 0
    try:
        async for event in httpx2.EventSource(response, max_event_size=_LARGEST_BODY):
            size += len(event.data)
            if size > _LARGEST_STREAM:
                raise _too_large(url, _LARGEST_STREAM)
            if event.data and event.event != "ping":
                yield event.data
    except _BROKEN as error:
        if not reader.complete:
            cut = IncompleteReplyError(str(connection_failure(url, error)))
            cut.timed_out = isinstance(_cause(error), _TIMEOUTS)
            raise cut from None


async def _read_up_to(response: httpx2.Response, limit: int) -> bytes:
    """Return the body, or a little more than `limit` bytes of it."""
    pieces, size = [], 0
    # httpx's decoders and chunkers are worth their time only for a compressed body.
    is_plain = not response.is_stream_consumed and "content-encoding" not in response.headers
    body: Any = aiter(response.stream) if is_plain else response.aiter_bytes()  # type: ignore[arg-type]
    async with aclosing(body) as chunks:
        async for chunk in chunks:
            pieces.append(chunk)
            if (size := size + len(chunk)) > limit:
                break
    return b"".join(pieces)


def from_json(text: str | bytes) -> Any:
    try:
        return pydantic_core.from_json(text)
    except ValueError:  # The quick parser refuses half of a surrogate pair, and servers split pairs.
        return json.loads(text)


def _unreadable(url: str, error: Exception) -> AgencyError:
    if isinstance(error, json.JSONDecodeError):
        return billable(TransientError(f"{url} sent an event that is not JSON."))
    return billable(
        RequestError(f"{url} did not answer in the expected format ({error!r}). Check base_url and api.")
    )


def _too_large(url: str, limit: int) -> AgencyError:
    return billable(RequestError(f"{url} sent a reply of more than {limit // 2**20} MiB."))


def status_failure(response: httpx2.Response, content: bytes) -> AgencyError:
    headers: Mapping[str, str] = response.headers
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        is_html = "html" in headers.get("content-type", "")
        body = "an HTML page" if is_html else content.decode(errors="replace")
    return failure(body, status=response.status_code, headers=headers)


def _cause(error: BaseException) -> BaseException:
    """Return a failure's aiohttp cause: the SDKs' own words for most of them are "timed out"."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, aiohttp.ClientError):
        cause = cause.__cause__
    return cause or error


def connection_failure(url: str, error: BaseException) -> AgencyError:
    error = _cause(error)
    if isinstance(error, _TIMEOUTS):
        failure = TransientError(f"{url} was silent for longer than idle_timeout.")
        failure.billable = failure.timed_out = True
        return failure
    if isinstance(error, aiohttp.ClientSSLError):
        return RequestError(f"Could not make a secure connection to {url}; check base_url. {error}")
    if isinstance(error, _NOT_CONNECTED):
        reason = getattr(error, "strerror", None) or type(error).__name__
        return TransientError(
            f"Could not connect to {url} ({reason}). Check base_url and that the server is up."
        )
    return billable(TransientError(f"The connection to {url} broke ({type(error).__name__})."))
