import asyncio
import json
from urllib.parse import urlsplit

import anthropic
import openai
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from agency import (
    AuthError,
    BillingError,
    BudgetError,
    Cached,
    ContextOverflowError,
    Fallback,
    IncompleteReplyError,
    MemoryCache,
    RequestError,
    Retrying,
    ToolCall,
    ToolSpec,
    Traced,
    TransientError,
    Usage,
)
from agency.providers import Anthropic, OpenAI, connect
from agency.testing import Fault, ScriptedClient
from agency.tools import WebSearch

from support.helpers import (
    KEY,
    PROVIDERS,
    Heard,
    ask,
    calling,
    free_port,
    json_body,
    provider,
    said,
    until,
    wire_of,
)


@pytest.mark.parametrize("error", [TransientError, BillingError, ContextOverflowError])
async def test_fallback_moves_on_without_the_model_or_params_and_is_not_cached(error, caplog):
    last = ScriptedClient("third")
    client = Cached(Fallback(ScriptedClient(error, "first"), ScriptedClient(error), last), MemoryCache())
    replies = [await client.complete(ask(model="m", params={"a": 1}, max_tokens=5)) for _ in range(2)]
    assert [(reply.message.text, reply.fallback) for reply in replies] == [("third", True), ("first", False)]
    assert last.requests == [ask(max_tokens=5)]
    assert caplog.text.count("Falling back") == 2


@pytest.mark.parametrize("error", [AuthError, RequestError, BudgetError])
async def test_other_errors_do_not_fall_back(error):
    with pytest.raises(error):
        await Fallback(ScriptedClient(error), ScriptedClient()).complete(ask())


async def test_fallback_never_repeats_text_and_raises_the_last_error():
    heard = Heard()
    with pytest.raises(IncompleteReplyError) as caught:
        await Fallback(ScriptedClient(["He", TransientError]), ScriptedClient()).complete(ask(sink=heard))
    assert heard.text == caught.value.partial == "He"
    with pytest.raises(BillingError):
        await Fallback(ScriptedClient(TransientError), ScriptedClient(BillingError)).complete(ask())


async def test_fallback_crosses_providers_and_closes_them_all(server):
    server.add(Fault.status(429, code="insufficient_quota"), ["He", "llo"])
    heard, spare = Heard(), Retrying(provider("anthropic", server.url, model="spare"))
    async with Fallback(provider("openai-responses", server.url), spare) as client:
        assert (await client.complete(ask(model="main", sink=heard))).model == "spare"
    assert heard.text == "Hello"
    await until(lambda: server.connections == 0)
    with pytest.raises(ValueError, match="needs a model of its own"):
        Fallback(spare, provider("anthropic", server.url, model=None))


@pytest.fixture
def tracing():
    exporter, tracer_provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    tracer_provider.add_span_processor(SimpleSpanProcessor(exporter))
    return tracer_provider, exporter.get_finished_spans


async def test_spans_follow_the_conventions_and_hold_no_content(server, tracing):
    tracer_provider, finished = tracing
    server.add("private answer", Fault.status(400, "private prompt"))
    client = Traced(Cached(provider("anthropic", server.url), MemoryCache()), tracer_provider=tracer_provider)
    with tracer_provider.get_tracer("app").start_as_current_span("request"):
        for _ in range(2):
            await client.complete(ask("private prompt", max_tokens=9))
        with pytest.raises(RequestError):
            await client.complete(ask("private"))
    first, hit, failed, parent = finished()
    assert (first.name, first.kind, first.parent.span_id) == (
        "chat m",
        SpanKind.CLIENT,
        parent.context.span_id,
    )
    assert dict(first.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "anthropic",
        "server.address": "127.0.0.1",
        "server.port": urlsplit(server.url).port,
        "gen_ai.request.model": "m",
        "gen_ai.request.max_tokens": 9,
        "gen_ai.response.id": "msg_fake",
        "gen_ai.response.model": "m",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.usage.cache_read.input_tokens": 0,
    }
    assert (hit.attributes["agency.cached"], hit.attributes.get("gen_ai.usage.input_tokens")) == (True, None)
    assert (failed.status.status_code, failed.attributes["error.type"]) == (StatusCode.ERROR, "RequestError")
    assert "private" not in "".join(span.to_json() for span in finished())


async def test_content_is_recorded_on_request(tracing):
    tracer_provider, finished = tracing
    await Traced(ScriptedClient("Hello"), content=True, tracer_provider=tracer_provider).complete(ask())
    attributes = finished()[0].attributes
    assert json.loads(attributes["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "Hi"}]}
    ]
    assert json.loads(attributes["gen_ai.output.messages"])[0]["parts"][0]["content"] == "Hello"


@pytest.mark.parametrize("content", [False, True])
async def test_options_are_always_recorded_and_definitions_only_with_content(tracing, content):
    tracer_provider, finished = tracing
    schema = {"type": "object", "description": "private"}
    request = ask(
        tools=[ToolSpec(name="add", description="private", schema=schema), WebSearch()],
        tool_choice="required",
        output_schema=schema,
        temperature=0,
        effort="low",
        stop=["private"],
        params={"top_p": 0.5, "n": 2, "seed": "secret", "api_key": "secret", "secret": 1},
        sink=Heard(),
    )
    await Traced(ScriptedClient("{}"), content=content, tracer_provider=tracer_provider).complete(request)
    [span] = finished()
    options = {
        "gen_ai.request.temperature": 0,
        "gen_ai.request.reasoning.level": "low",
        "gen_ai.request.stream": True,
        "gen_ai.request.top_p": 0.5,
        "gen_ai.request.choice.count": 2,
        "gen_ai.output.type": "json",
        "agency.request.tool_choice": "required",
    }
    assert options.items() <= span.attributes.items()
    assert ("private" in span.to_json(), "secret" in span.to_json()) == (content, False)
    if content:
        assert json.loads(span.attributes["gen_ai.tool.definitions"]) == [
            {"type": "function", "name": "add", "description": "private", "parameters": schema},
            {"type": "web_search", "name": "web_search"},
        ]
        assert json.loads(span.attributes["agency.request.output_schema"]) == schema
        assert span.attributes["gen_ai.request.stop_sequences"] == ("private",)


@pytest.mark.parametrize("name", PROVIDERS)
async def test_a_span_has_the_response_s_id_which_is_not_stored(server, tracing, name):
    tracer_provider, finished = tracing
    ids = {
        "chat": "chatcmpl-fake",
        "responses": "resp_fake",
        "anthropic": "msg_fake",
        "gemini": "gemini-fake",
    }
    server.add("Hello", ["He", "llo"])
    async with Traced(provider(name, server.url), tracer_provider=tracer_provider) as client:
        replies = [await client.complete(ask(sink=sink)) for sink in (None, Heard())]
    expected = [ids.get(wire_of(name))] * 2
    assert [reply.id for reply in replies] == expected
    assert [span.attributes.get("gen_ai.response.id") for span in finished()] == expected
    assert "id" not in replies[0].to_dict()  # An older release refuses a stored field that it does not know.


async def test_a_response_s_id_that_is_not_text_is_left_out(server):
    server.add(
        json_body({"id": {"a": 1}, "choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]})
    )
    async with provider("openai-chat", server.url) as client:
        assert (await client.complete(ask())).id is None


def cut_output(text):
    return [{"role": "assistant", "parts": [{"type": "text", "content": text}], "finish_reason": "error"}]


@pytest.mark.parametrize("content", [False, True])
async def test_a_cut_stream_s_text_is_recorded_with_content(server, tracing, content):
    tracer_provider, finished = tracing
    server.add(["pri", "vate", Fault.cut()])
    async with Traced(
        provider("anthropic", server.url), content=content, tracer_provider=tracer_provider
    ) as client:
        with pytest.raises(IncompleteReplyError):
            await client.complete(ask(sink=Heard()))
    [span] = finished()
    if content:
        assert json.loads(span.attributes["gen_ai.output.messages"]) == cut_output("private")
    else:
        assert "private" not in span.to_json()


async def test_a_cancelled_stream_s_span_has_the_text_of_its_last_attempt(server, tracing):
    tracer_provider, finished = tracing
    server.add(["first", Fault.cut()], ["sec", "ond", Fault.stall()])
    heard, inner = Heard(), Retrying(provider("openai-chat", server.url), base_wait=0)
    async with Traced(inner, content=True, tracer_provider=tracer_provider) as client:
        call = asyncio.create_task(client.complete(ask(sink=heard, restart=heard.deltas.clear)))
        await until(lambda: heard.text == "second")
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
    assert json.loads(finished()[0].attributes["gen_ai.output.messages"]) == cut_output("second")


async def test_when_all_fail_the_error_tells_of_each():
    with pytest.raises(TransientError, match=r"(?s)^second.*failed: first\n.*failed: second"):
        await Fallback(*(ScriptedClient(TransientError(text)) for text in ("first", "second"))).complete(
            ask()
        )


@pytest.mark.parametrize("endpoint", ["grpc://[model]", "grpc://host:model"])
async def test_a_client_s_endpoint_need_not_be_a_valid_url(tracing, endpoint):
    tracer_provider, finished = tracing
    inner = ScriptedClient("Hello")
    inner.endpoint = endpoint
    reply = await Traced(inner, tracer_provider=tracer_provider).complete(ask())
    assert reply.message.text == "Hello"
    assert "server.port" not in finished()[0].attributes


async def test_a_span_counts_tokens_written_to_the_cache_and_spent_on_reasoning(tracing):
    tracer_provider, finished = tracing
    usage = Usage(input_tokens=100, output_tokens=50, cache_write_tokens=70, reasoning_tokens=30)
    await Traced(ScriptedClient(said("Hello", usage=usage)), tracer_provider=tracer_provider).complete(ask())
    attributes = finished()[0].attributes
    assert attributes["gen_ai.usage.cache_creation.input_tokens"] == 70
    assert attributes["gen_ai.usage.reasoning.output_tokens"] == 30


@pytest.mark.parametrize(
    ("prefix", "name"),
    [("gemini", "gcp.gemini"), ("mistral", "mistral_ai"), ("xai", "x_ai"), ("groq", "groq")],
)
async def test_a_span_names_the_service_as_the_conventions_do(server, tracing, prefix, name):
    tracer_provider, finished = tracing
    server.add("Hello")
    client = connect(f"{prefix}:m", base_url=server.url, api_key=KEY)
    await Traced(client, tracer_provider=tracer_provider).complete(ask())
    assert finished()[0].attributes["gen_ai.provider.name"] == name


@pytest.mark.parametrize(
    ("kind", "sdk_kind", "arguments", "name"),
    [
        (
            Anthropic,
            anthropic.AsyncAnthropicBedrock,
            {"aws_access_key": "dummy", "aws_secret_key": "dummy", "aws_region": "r"},
            "aws.bedrock",
        ),
        (
            Anthropic,
            anthropic.AsyncAnthropicVertex,
            {"access_token": "dummy", "region": "r", "project_id": "p"},
            "gcp.vertex_ai",
        ),
        (OpenAI, openai.AsyncAzureOpenAI, {"api_key": KEY, "api_version": "v"}, "azure.ai.openai"),
    ],
)
async def test_a_span_names_the_cloud_of_an_sdk_client(tracing, kind, sdk_kind, arguments, name):
    tracer_provider, finished = tracing
    async with sdk_kind(base_url=f"http://127.0.0.1:{free_port()}", **arguments) as sdk_client:
        with pytest.raises(TransientError):
            await Traced(kind(sdk_client=sdk_client, model="m"), tracer_provider=tracer_provider).complete(
                ask()
            )
    assert finished()[0].attributes["gen_ai.provider.name"] == name


async def test_calls_and_finish_reasons_are_written_as_the_conventions_say(tracing):
    tracer_provider, finished = tracing
    scripted = ScriptedClient(
        [calling("add", a=1), ToolCall("c2", "add", "{a")], said("No.", finish="refusal")
    )
    for _ in range(2):
        await Traced(scripted, content=True, tracer_provider=tracer_provider).complete(ask())
    outputs = [json.loads(span.attributes["gen_ai.output.messages"])[0] for span in finished()]
    assert [part["arguments"] for part in outputs[0]["parts"]] == [{"a": 1}, "{a"]
    reasons = [span.attributes["gen_ai.response.finish_reasons"][0] for span in finished()]
    assert reasons == [output["finish_reason"] for output in outputs] == ["tool_call", "content_filter"]
