"""Hugging Face's router and dedicated endpoints."""

import asyncio
import inspect
import json
from collections.abc import Mapping
from dataclasses import asdict
from types import ModuleType
from typing import Any, Literal

from agency._calls.attempt import Attempt
from agency._calls.prices import Prices
from agency._runtime.event_loops import background_loop
from agency._util.checks import check_choice
from agency.client import Reply, Request
from agency.errors import AgencyError, IncompleteReplyError, RequestError
from agency.providers._base import DEFAULT_TIMEOUT
from agency.providers._http.headers import hide_secrets
from agency.providers._http.keys import ApiKey, Endpoint, Key, key_from
from agency.providers._http.provider import Hosted
from agency.providers._local.hub import import_hub
from agency.providers._sink_writer import SinkWriter
from agency.providers._wire import chat, textgen
from agency.providers._wire.common import to_json
from agency.providers._wire.target import Quirks, SendReasoning, Target
from agency.providers._wire.tool_files import TOOL_FILES

ROUTER = "https://router.huggingface.co/v1"


class HuggingFace(Hosted):
    """Models on Hugging Face's router, or on a dedicated endpoint.

    Args:
        api_key: The default is `HF_TOKEN`, else the token that `hf auth login` saved. Those are only sent
            to Hugging Face or to `HF_INFERENCE_ENDPOINT`. It may be a function, as for `OpenAI`.
        base_url: A dedicated endpoint's URL. The default is `HF_INFERENCE_ENDPOINT`, else the router.
        model: The model for requests that name none. On the router, `"org/model:provider"` pins a
            provider for chat.
        params: Body fields for every request. For text generation they are its `parameters`.
        api: `"chat"`, or `"text"` for a model that only continues a text. Text generation on the router
            is not streamed: its reply arrives as one piece.
        timeout: As for `OpenAI`.
        idle_timeout: As for `OpenAI`.
        send_reasoning: As for `OpenAI`.
        prices: As for `OpenAI`.
        headers: As for `OpenAI`.
    """

    _KEY_VARIABLES = ("HF_TOKEN",)

    def __init__(
        self,
        *,
        api_key: ApiKey | None = None,
        base_url: str | None = None,
        model: str | None = None,
        params: Mapping[str, Any] | None = None,
        api: Literal["chat", "text"] = "chat",
        timeout: float = DEFAULT_TIMEOUT,
        idle_timeout: float | None = None,
        send_reasoning: SendReasoning = "tool_calls",
        prices: Prices | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        domains = ["huggingface.co", "endpoints.huggingface.cloud"]
        location = Endpoint(base_url, variable="HF_INFERENCE_ENDPOINT", default=ROUTER, domains=domains)
        check_choice("api", api, ("chat", "text"))
        if api == "chat" and not location.url.endswith("/v1"):
            location.url += "/v1"
        self.api = api
        self._hub = import_hub()
        target = Target(
            endpoint=location.url,
            native=False,
            send_reasoning=send_reasoning,
            quirks=Quirks(search=None),
            refused=TOOL_FILES if api == "text" else frozenset(),
        )
        super().__init__(location, target, api_key, model, params, timeout, idle_timeout, prices, headers)

    def _ambient_key(self) -> Key | None:
        return key_from(self._hub.get_token())

    def _route(self, request: Request) -> tuple[ModuleType, str]:
        return (chat, "/chat/completions") if self.api == "chat" else (textgen, "")

    async def _attempt(self, attempt: Attempt, request: Request, target: Target, writer: SinkWriter) -> Reply:
        if self.api == "chat":
            return await super()._attempt(attempt, request, target, writer)
        writer.stops = [textgen.NEXT_TURN, *request.stop]  # The server leaves a stop in the text.
        session = self._sessions.current()
        body, reader = textgen.encode(request, target), textgen.Reader(request, target)
        if request.sink is not None and self.endpoint != ROUTER:
            # The hub's own stream reader fails on U+2028 and loses the bodies of errors.
            return await session.exchange(attempt, self.endpoint, to_json(body), reader, writer)
        key = await session.key.ask()
        # The hub's async client blocks while it looks up a model's provider, so it gets another loop.
        future = asyncio.run_coroutine_threadsafe(
            self._generate(attempt, request, body, reader, key), background_loop()
        )
        try:
            return await asyncio.wrap_future(future)
        except AgencyError as error:
            hide_secrets(error, {"token": key.reveal()})
            hide_secrets(error, self._headers.values)
            raise

    async def _generate(
        self, attempt: Attempt, request: Request, body: dict[str, Any], reader: textgen.Reader, key: Key
    ) -> Reply:
        model = request.model if self.endpoint == ROUTER else self.endpoint
        if self.endpoint == ROUTER and "://" in str(model):
            raise RequestError("A model's name cannot be a URL. Pass a dedicated endpoint as base_url=.")
        async with _noting_body(self._hub.AsyncInferenceClient, attempt)(
            token=key.reveal(), headers=self._headers.values, timeout=self._idle_timeout
        ) as client:
            unknown = body["parameters"].keys() - inspect.signature(client.text_generation).parameters.keys()
            if unknown:
                raise RequestError(f"Text generation has no parameter {', '.join(sorted(unknown))}.")
            try:
                output = await client.text_generation(body["inputs"], model=model, **body["parameters"])
                reader.read({"generated_text": output} if isinstance(output, str) else asdict(output))
            except Exception as error:
                raise self._translate(error) from None
        return reader.reply()

    def _translate(self, error: Exception) -> AgencyError:
        import httpx2

        from agency.providers._http.session import connection_failure, status_failure

        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if response is not None:
            return status_failure(response, response.content)
        if isinstance(error, self._hub.InferenceTimeoutError):
            return connection_failure(self.endpoint, httpx2.ReadTimeout(str(error)))
        if isinstance(error, httpx2.TransportError):
            return connection_failure(self.endpoint, error)
        if isinstance(error, json.JSONDecodeError) and error.doc.lstrip()[:1] in ("", "{", "["):
            return IncompleteReplyError(f"{self.endpoint} sent an empty or broken JSON body.")
        return RequestError(
            f"Text generation at {self.endpoint} failed; check base_url and the model. {error!r}"
        )


def _noting_body(client_class: Any, attempt: Attempt) -> Any:
    """The hub writes the body anew for each of its providers, and shows it only to this private method."""

    class NotingClient(client_class):  # type: ignore[misc]
        async def _inner_post(self, request_parameters: Any, **options: Any) -> Any:
            attempt.body = request_parameters.json
            return await super()._inner_post(request_parameters, **options)

    return NotingClient
