"""OpenTelemetry spans for calls."""

import json
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import pydantic_core

from agency._calls.backend import Backend, Stack, describe
from agency._calls.scope import recorded
from agency._calls.sinks import joined, noting_deltas
from agency._calls.tracing import Tracer, provider_name
from agency._calls.user_clients import complete_and_record, records_attempts
from agency._util.fields import without_unset
from agency.client import Client, Delta, HostedTool, Reply, Request, ToolSpec
from agency.errors import IncompleteReplyError
from agency.messages import Message
from agency.wrappers._base import Wrapper

# `params` may hold a secret or a person's name, so a span gets only these fields, and only as numbers.
_SAMPLING_PARAMS = {
    "top_p": "gen_ai.request.top_p",
    "top_k": "gen_ai.request.top_k",
    "seed": "gen_ai.request.seed",
    "frequency_penalty": "gen_ai.request.frequency_penalty",
    "presence_penalty": "gen_ai.request.presence_penalty",
    "n": "gen_ai.request.choice.count",
}


class Traced(Wrapper):
    """Records each call as an OpenTelemetry span, by the GenAI conventions.

    Outermost, it shows what the caller waited for; inside `Retrying`, each attempt. Wherever it is in an
    agent's stack, each turn is one trace: a span for the agent, with its calls, tools and helpers under it.

    Args:
        client: The client to call.
        content: Also records what may hold private data: messages, the text of a cut stream, tools'
            definitions, arguments and results, the output schema, stop texts and the text of errors.
        tracer_provider: The default is OpenTelemetry's global one.
    """

    def __init__(self, client: Client, *, content: bool = False, tracer_provider: Any = None) -> None:
        super().__init__(client)
        self._tracer = Tracer(tracer_provider, content=content)

    @property
    def _stack(self) -> Stack:
        return super()._stack._replace(tracer=self._tracer)

    @records_attempts
    async def complete(self, request: Request) -> Reply:
        """Call the client within a span."""
        first = describe(self.client).backend
        model = request.model or first.model
        asked = _destination(first, model) | _options(request)
        with self._tracer.span("chat", model, asked) as span, recorded() as recorder:
            with_content = self._tracer.content and span.is_recording()
            streamed: list[Delta] = []
            if with_content:
                span.set_attributes(_content(request))
                request = noting_deltas(request, streamed)
            try:
                reply = await complete_and_record(self.client, request)
            except BaseException as error:
                partial = error.partial if isinstance(error, IncompleteReplyError) else ""
                if with_content and (text := partial or joined(streamed).text):
                    span.set_attributes(_output(Message("assistant", text), "error"))
                raise
            finally:
                last = recorder.last_success or next(reversed(recorder.attempts), None)
                if last is not None and last.backend.provider not in (None, first.provider):  # A fallback.
                    span.update_name(f"chat {last.asked_model or ''}".strip())
                    span.set_attributes(_destination(last.backend, last.asked_model))
            span.set_attributes(_answered(reply))
            if with_content:
                span.set_attributes(_output(reply.message, _finish_reason(reply)))
            return reply


def _destination(backend: Backend, model: str | None) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "gen_ai.provider.name": provider_name(backend.name),
        "gen_ai.request.model": model,
    }
    with suppress(ValueError):  # A user's client may have any text as its endpoint.
        address = urlsplit(backend.endpoint or "")
        attributes["server.address"] = address.hostname
        attributes["server.port"] = address.port or {"http": 80, "https": 443}.get(address.scheme)
    return without_unset(**attributes)


def _options(request: Request) -> dict[str, Any]:
    """Return the options that cannot hold private data."""
    attributes: dict[str, Any] = {
        "gen_ai.request.max_tokens": request.max_tokens,
        "gen_ai.request.temperature": request.temperature,
        "gen_ai.request.reasoning.level": request.effort,
        "gen_ai.request.stream": request.sink is not None,
        "gen_ai.output.type": None if request.output_schema is None else "json",
        "agency.request.tool_choice": request.tool_choice,
    }
    for name, value in request.params.items():
        if name in _SAMPLING_PARAMS and isinstance(value, int | float):
            attributes[_SAMPLING_PARAMS[name]] = value
    return attributes


def _content(request: Request) -> dict[str, Any]:
    values: dict[str, Any] = {
        "gen_ai.input.messages": [_parts(message) for message in request.messages],
        "gen_ai.tool.definitions": [_definition(tool) for tool in request.tools],
        "agency.request.output_schema": dict(request.output_schema or {}),
    }
    # A schema that is not JSON must fail in the provider, which explains it, and not here.
    attributes = {name: json.dumps(value, default=repr) for name, value in values.items() if value}
    return without_unset(**attributes, **{"gen_ai.request.stop_sequences": request.stop})


def _definition(tool: ToolSpec) -> dict[str, Any]:
    if isinstance(tool, HostedTool):
        return {"type": tool.name, "name": tool.name}
    return {
        "type": "function",
        "name": tool.name,
        "description": tool.description,
        "parameters": dict(tool.schema),
    }


def _output(message: Message, finish_reason: str) -> dict[str, Any]:
    return {"gen_ai.output.messages": json.dumps([_parts(message) | {"finish_reason": finish_reason}])}


def _answered(reply: Reply) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "gen_ai.response.id": reply.id,
        "gen_ai.response.model": reply.model,
        "gen_ai.response.finish_reasons": [_finish_reason(reply)],
        "agency.cached": reply.cached,
        "agency.fallback": reply.fallback,
    }
    if not reply.cached:  # So that summing the spans gives what was spent.
        attributes["gen_ai.usage.input_tokens"] = reply.usage.input_tokens
        attributes["gen_ai.usage.output_tokens"] = reply.usage.output_tokens
        attributes["gen_ai.usage.cache_read.input_tokens"] = reply.usage.cache_read_tokens
        attributes["gen_ai.usage.cache_creation.input_tokens"] = reply.usage.cache_write_tokens or None
        attributes["gen_ai.usage.reasoning.output_tokens"] = reply.usage.reasoning_tokens or None
    return without_unset(**attributes)


def _finish_reason(reply: Reply) -> str:
    return {"tool_calls": "tool_call", "refusal": "content_filter"}.get(reply.finish, reply.finish)


def _as_value(arguments: str) -> Any:
    """Return a call's arguments as a JSON value, or as they were written if they are not JSON."""
    try:
        return pydantic_core.from_json(arguments, allow_inf_nan=False)
    except ValueError:
        return arguments


def _parts(message: Message) -> dict[str, Any]:
    parts: list[dict[str, Any]] = []
    if message.role == "tool":
        parts.append({"type": "tool_call_response", "id": message.tool_call_id, "response": message.text})
    elif message.text:
        parts.append({"type": "text", "content": message.text})
    parts += [
        {"type": "tool_call", "id": call.id, "name": call.name, "arguments": _as_value(call.arguments)}
        for call in message.tool_calls
    ]
    return {"role": message.role, "parts": parts}
