"""The routes, who may use them, and the limits on a request."""

import json
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from agency._runtime.event_loops import PerLoop, call_and_await
from agency._util.checks import check_callable, check_count, check_number
from agency.agent import Agent
from agency.config import Decline
from agency.conversations import Conversations
from agency.errors import AgencyError, TransientError
from agency.serving import _ag_ui, _ai_sdk
from agency.serving._answers import ANSWER_SUFFIX, ChatEvent, Exchange, exchanges
from agency.serving._relay import Feed
from agency.serving._requests import ChatRequest, Refusal, checked_id, read
from agency.serving._runs import AgentFor, Chat, Runs
from agency.serving._screen import Screen

logger = logging.getLogger(__name__)

UserOf = Callable[[Request], str | Awaitable[str | None] | None]

_MOST_LISTED = 200
_MOST_DECISIONS = 1000
_MOST_VALUES = 500_000
_PRIVATE = {"cache-control": "no-store"}
_STREAM_HEADERS = {"cache-control": "no-cache, no-store, no-transform", "x-accel-buffering": "no"}
_SIGN_OF_LIFE = ":\n\n"  # An empty comment of server-sent events, which clients skip.


def chat_app(
    agent: Agent | AgentFor,
    conversations: Conversations,
    *,
    user: UserOf,
    max_bytes: int = 20 * 2**20,
    max_characters: int = 100_000,
) -> "ChatApp":
    """Return an ASGI app that serves an agent to front ends that speak the AI SDK's UI stream or AG-UI.

    Args:
        agent: The agent that each conversation forks, or a sync or async `f(user)` that returns it.
        conversations: Where the conversations are kept. All workers must use the same store.
        user: A sync or async `f(request)` that returns who sent a Starlette request. None or "" is a 401.
        max_bytes: The most bytes in a request's body.
        max_characters: The most characters in a request's new message and decisions.
    """
    if not (isinstance(agent, Agent) or callable(agent)):
        raise TypeError(f"agent must be an Agent or a function of the user, not {type(agent).__name__}.")
    if not isinstance(conversations, Conversations):
        raise TypeError(f"conversations must be a Conversations, not {type(conversations).__name__}.")
    check_callable("user", user)
    if user is None:
        raise TypeError("user must be a function that returns who sent a request.")
    check_count("max_bytes", max_bytes)
    check_count("max_characters", max_characters)
    agent_for = (lambda _: agent) if isinstance(agent, Agent) else agent
    return ChatApp(agent_for, conversations, user, max_bytes, max_characters)


class ChatApp:
    """The ASGI app that `chat_app` returns."""

    def __init__(
        self, _agent: AgentFor, _conversations: Conversations, _user: UserOf, _bytes: int, _characters: int
    ) -> None:
        # Each event loop counts as a worker. Starlette's `TestClient` makes a loop for each request.
        self._runs_by_loop = PerLoop[Runs]()
        self._new_runs = lambda: aclosing(Runs(_agent, _conversations))
        self._conversations = _conversations
        self._agent_for = _agent
        self._user_of = _user
        self._max_bytes = _bytes
        self._max_characters = _characters
        routes = [
            Route("/ai-sdk", self._ai_sdk, methods=["POST"]),
            Route("/ai-sdk/{id:path}/stream", self._resume),
            Route("/ag-ui", self._ag_ui, methods=["POST"]),
            Route("/conversations", self._list),
            Route("/conversations/{id:path}/cancel", self._cancel, methods=["POST"]),
            Route("/conversations/{id:path}", self._show),
            Route("/conversations/{id:path}", self._delete, methods=["DELETE"]),
        ]
        handlers: dict[Any, Any] = {Refusal: _refuse, AgencyError: _refuse}
        self._app = Starlette(routes=routes, exception_handlers=handlers, lifespan=self.lifespan)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._runs_by_loop.get(self._new_runs)
        await self._app(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self, _app: object = None) -> AsyncIterator[None]:
        """For an app that mounts this one: `FastAPI(lifespan=chat.lifespan)`.

        When the block ends, model calls are cancelled, approved calls finish, and each turn is left to the
        next worker. The store's connections are closed.
        """
        runs = await self._runs_by_loop.get(self._new_runs)
        runs.has_lifespan, runs.is_stopped = True, False
        try:
            yield
        finally:
            await runs.aclose()
            await self._conversations.aclose()

    @property
    def _runs(self) -> Runs:
        return self._runs_by_loop.current()

    async def _ai_sdk(self, request: Request) -> Response:
        user, body = await self._user(request), await self._body(request)
        chat, asked = Chat(user, checked_id(read(body, "id", str))), _ai_sdk.read_request(body)
        return self._ai_sdk_stream(chat, asked, await self._ask(chat, asked))

    async def _resume(self, request: Request) -> Response:
        chat = await self._chat(request)
        if (feed := await self._runs.resume(chat)) is None:
            return Response(status_code=204, headers=_PRIVATE)
        return self._ai_sdk_stream(chat, ChatRequest(), feed)

    def _ai_sdk_stream(self, chat: Chat, asked: ChatRequest, feed: Feed) -> Response:
        async def frames() -> AsyncGenerator[str]:
            screen = Screen(asked)
            async with aclosing(self._runs.read(chat, feed, asked.question)) as batches:
                async for events in batches:
                    yield _frames([chunk for event in screen.news(events) for chunk in _ai_sdk.chunks(event)])
            yield "data: [DONE]\n\n"

        return self._stream(chat, frames(), {"x-vercel-ai-ui-message-stream": "v1"})

    async def _ag_ui(self, request: Request) -> Response:
        user, body = await self._user(request), await self._body(request)
        chat, asked = Chat(user, checked_id(read(body, "threadId", str))), _ag_ui.read_request(body)
        feed, ids = await self._ask(chat, asked), {"threadId": chat.id, "runId": body["runId"]}

        async def frames() -> AsyncGenerator[str]:
            screen = Screen(asked)
            yield _frames([{"type": "RUN_STARTED", **ids}])
            async with aclosing(self._runs.read(chat, feed, asked.question)) as batches:
                async for events in batches:
                    chunks = []
                    for event in screen.news(events):
                        if event["kind"] == "reset":
                            chunks.append(await self._snapshot(chat, event))
                        chunks += _ag_ui.chunks(event, ids)
                    yield _frames(chunks)

        return self._stream(chat, frames(), {})

    async def _snapshot(self, chat: Chat, reset: ChatEvent) -> dict[str, Any]:
        """AG-UI can take back a step only by replacing all messages with those before that step."""
        messages = []
        for exchange in exchanges(await self._conversations.messages(chat.id, user=chat.user)):
            if is_current := exchange.id + ANSWER_SUFFIX == reset["id"]:
                exchange.keep_steps(reset["number"])
            messages += _ag_ui.messages(exchange, _shown(exchange))
            if is_current:
                break
        return {"type": "MESSAGES_SNAPSHOT", "messages": messages}

    async def _list(self, request: Request) -> Response:
        user, query = await self._user(request), request.query_params
        try:
            limit = min(int(query.get("limit", 50)), _MOST_LISTED)
            before = float(query["before"]) if "before" in query else None
            check_count("limit", limit)
            check_number("before", before or 0, zero_allowed=True)
        except ValueError:
            raise Refusal(400, "limit must be a count, and before a time.") from None
        found = await self._conversations.list(user=user, limit=limit, before=before)
        return JSONResponse(
            [{"id": c.id, "title": c.title, "updated": c.updated} for c in found], 200, _PRIVATE
        )

    async def _show(self, request: Request) -> Response:
        chat, protocol = await self._chat(request), request.query_params.get("protocol", "ai-sdk")
        if protocol not in ("ai-sdk", "ag-ui"):
            raise Refusal(400, "protocol must be ai-sdk or ag-ui.")
        # A turn may end or begin while the messages are read, so the status is read before and after.
        is_running = (await self._runs.relay.status(chat.key)).is_running
        if not (stored := await self._conversations.messages(chat.id, user=chat.user)):
            raise Refusal(404, "There is no such conversation.")
        is_running = is_running or (await self._runs.relay.status(chat.key)).is_running

        found = exchanges(stored)
        # A running call is stored as interrupted, in case its worker dies. So only a stream shows it.
        if is_running and found:
            found[-1].answer.clear()
        shown = [(exchange, _shown(exchange)) for exchange in found]
        write = _ag_ui.messages if protocol == "ag-ui" else _ai_sdk.messages
        body = {"id": chat.id, "running": is_running, "messages": [m for pair in shown for m in write(*pair)]}
        if protocol == "ag-ui" and shown:
            latest, events = shown[-1]
            body |= {"interrupts": _ag_ui.interrupts(events[-1]), "runId": latest.run}
        return Response(json.dumps(body), headers=_PRIVATE, media_type="application/json")

    async def _delete(self, request: Request) -> Response:
        chat = await self._chat(request)
        agent = await call_and_await(self._agent_for, chat.user)
        await self._conversations._erase(agent, chat.id, chat.user)  # noqa: SLF001
        return Response(status_code=204)

    async def _cancel(self, request: Request) -> Response:
        chat = await self._chat(request)
        if "content-type" in request.headers or request.headers.get("sec-fetch-site") == "cross-site":
            _check_is_json(request)
        return Response(status_code=204 if await self._runs.cancel(chat) else 202)

    async def _user(self, request: Request) -> str:
        if not (user := await call_and_await(self._user_of, request)):
            raise Refusal(401, "Sign in first.")
        if not isinstance(user, str):
            raise TypeError(f"user must return a text or None, not {type(user).__name__}.")
        return checked_id(user)

    async def _chat(self, request: Request) -> Chat:
        return Chat(await self._user(request), checked_id(request.path_params["id"]))

    async def _body(self, request: Request) -> dict[str, Any]:
        _check_is_json(request)
        too_large = Refusal(413, f"A request may have at most {self._max_bytes} bytes.")
        data = bytearray()
        try:
            if int(request.headers.get("content-length", 0)) > self._max_bytes:
                raise too_large
            async with aclosing(request.stream()) as pieces:
                async for piece in pieces:
                    data += piece
                    if len(data) > self._max_bytes:
                        raise too_large
            # Parsing millions of tiny values would block the event loop, so they are counted first.
            if sum(map(data.count, b",[{")) > _MOST_VALUES:
                raise Refusal(413, f"A request may have at most {_MOST_VALUES} commas and brackets.")
            if isinstance(body := json.loads(data), dict):
                return body
        except (ValueError, RecursionError, ClientDisconnect):
            pass
        raise Refusal(400, "The body must be a JSON object.")

    async def _ask(self, chat: Chat, asked: ChatRequest) -> Feed:
        texts = [each.reason for each in asked.decisions.values() if isinstance(each, Decline)]
        texts += [*asked.decisions, "" if asked.message is None else asked.message.text]
        if sum(map(len, texts)) > self._max_characters:
            raise Refusal(413, f"A message may have at most {self._max_characters} characters.")
        if len(asked.decisions) > _MOST_DECISIONS:
            raise Refusal(413, f"A request may have at most {_MOST_DECISIONS} decisions.")
        return await self._runs.ask(chat, asked)

    def _stream(self, chat: Chat, frames: AsyncGenerator[str], headers: dict[str, str]) -> Response:
        return _EventStream(frames, _STREAM_HEADERS | headers, lambda: self._runs.linger(chat))


class _EventStream(StreamingResponse):
    """A response that closes its generator and awaits `linger`, even if the client has gone."""

    def __init__(
        self, frames: AsyncGenerator[str], headers: dict[str, str], linger: Callable[[], Awaitable[None]]
    ) -> None:
        super().__init__(frames, headers=headers, media_type="text/event-stream")
        self._frames = frames
        self._linger = linger

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._frames):
            with suppress(ClientDisconnect):
                await super().__call__(scope, receive, send)
        await self._linger()


def _check_is_json(request: Request) -> None:
    """Another site's page can send a form with the user's cookies, but needs CORS to send JSON."""
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "The content type must be application/json.")


def _shown(exchange: Exchange) -> list[ChatEvent]:
    return list(Screen(ChatRequest()).news(exchange.events()))


def _frames(chunks: Sequence[object]) -> str:
    return (
        "".join(f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n" for chunk in chunks) or _SIGN_OF_LIFE
    )


async def _refuse(_request: Request, error: Exception) -> Response:
    if not isinstance(error, Refusal):
        logger.error("A request failed with %s. %s", type(error).__name__, error)
        error = Refusal(503 if isinstance(error, TransientError) else 500, "", type(error).__name__)
    return JSONResponse({"error": error.kind, "message": str(error)}, error.status, _PRIVATE)
