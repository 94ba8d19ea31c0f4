"""A server that refuses an optional feature gets the request once more without it."""

import asyncio

import pytest

from agency import Budget, RequestError, TransientError
from agency.testing import FakeServer, Fault

from support.helpers import CHAT_PROVIDERS, Heard, ask, asking, json_body, provider
from support.replies import claude, text_block

NO_SCHEMA = Fault.status(400, "This response_format type is unavailable now")
NO_STOP = Fault.status(400, "Unsupported parameter: 'stop' is not supported with this model.")
SCHEMA_FIELDS = ("json_schema", "responseJsonSchema")


def has_schema(received):
    return any(field in str(received.body) for field in SCHEMA_FIELDS)


@pytest.mark.parametrize("name", CHAT_PROVIDERS)
async def test_a_refused_schema_goes_in_the_prompt_and_that_is_remembered_for_the_model(server, name):
    server.add(NO_SCHEMA, *['{"value": 1}'] * 3)
    client = provider(name, server.url, prices={"m": (1, 1)})
    agent = asking(Budget(client, usd=1))
    assert await agent.respond(output=int) == 1
    assert [(call.outcome, call.usd > 0) for call in agent.last_turn.calls] == [
        ("failed", False),
        ("ok", True),
    ]
    await asking(client).respond(output=int)
    await asking(client).respond(output=int, model="other")
    assert [has_schema(received) for received in server.requests] == [True, False, False, True]
    assert "fits this schema" in str(server.requests[1].body)
    assert (await asking(client).preview(output=int)).body == server.requests[2].body


@pytest.mark.parametrize("name", ["openai-chat", "azure-chat", "anthropic", "gemini", "huggingface-text"])
async def test_refused_stops_are_applied_here(server, name, streamed):
    server.add(NO_STOP, ["one EN", "D two"], "three END")
    client, heard = provider(name, server.url), Heard() if streamed else None
    replies = [await client.complete(ask(stop="END", sink=heard)) for _ in range(2)]
    assert [reply.message.text for reply in replies] == ["one ", "three "]
    assert ["END" in str(received.body) for received in server.requests] == [True, False, False]
    assert heard is None or heard.text == "one three "


async def test_each_feature_is_dropped_once_and_nothing_is_learned_from_a_failure(server):
    complaint = json_body({"error": {"message": "No stop here.", "param": "response_format"}}, 400)
    server.add(complaint, complaint, complaint, NO_STOP, Fault.status(500), "ok")
    client, request = provider("openai-chat", server.url), ask(stop="END", output_schema={"type": "object"})
    with pytest.raises(RequestError, match="No stop here"):
        await client.complete(request)
    with pytest.raises(TransientError):
        await client.complete(request)
    await client.complete(request)
    assert server.requests[5].body == server.requests[0].body


@pytest.mark.parametrize("options", [{}, {"params": {"stop": ["END"]}}])
async def test_a_complaint_about_what_the_library_did_not_send_is_raised(server, options):
    server.add(NO_STOP)
    with pytest.raises(RequestError, match="Unsupported parameter"):
        await provider("openai-chat", server.url).complete(ask(**options))


async def test_a_complaint_about_one_schema_is_not_held_against_the_next(server):
    server.add(Fault.status(400, "Invalid schema for response_format 'output'"), *['{"value": 1}'] * 2)
    client = provider("azure-chat", server.url)
    for _ in range(2):
        await asking(client).respond(output=int)
    assert [has_schema(received) for received in server.requests] == [True, False, True]


async def test_calls_that_are_refused_together_all_succeed():
    with FakeServer(default=lambda received: NO_SCHEMA if has_schema(received) else '{"value": 1}') as server:
        client = provider("openai-chat", server.url)
        assert await asyncio.gather(*(asking(client).respond(output=int) for _ in range(20))) == [1] * 20


async def test_a_model_with_no_encrypted_reasoning(server):
    server.add(Fault.status(400, "Encrypted content is not supported with this model."), "a", "b")
    client = provider("azure-responses", server.url)
    for _ in range(2):
        await client.complete(ask())
    assert ["include" in received.body for received in server.requests] == [True, False, False]


async def test_a_model_that_cannot_stop_thinking_thinks_little(server):
    server.add(Fault.status(400, "Thinking level MINIMAL is not supported for this model."), "a")
    await provider("gemini", server.url).complete(ask(effort="none"))
    assert server.requests[1].body["generationConfig"] == {"thinkingConfig": {"thinkingLevel": "LOW"}}


async def test_an_expired_container_is_replaced(server):
    replies = [claude(text_block("Ran."), container={"id": name}) for name in ("old", "new")]
    server.add(replies[0], Fault.status(404, "The container has expired."), "ok", replies[1], "ok")
    agent = asking(provider("anthropic", server.url))
    for _ in range(4):
        await agent.respond()
    assert [received.body.get("container") for received in server.requests] == [
        None,
        "old",
        None,
        None,
        "new",
    ]


async def test_a_feature_that_was_blamed_wrongly_is_not_remembered(server):
    complaint = Fault.status(400, "Unsupported parameter: stop. Supported: temperature, response_format.")
    server.add(complaint, complaint, "a", "b")
    client = provider("openai-chat", server.url)
    for _ in range(2):
        await client.complete(ask(stop="END", output_schema={"type": "object"}))
    assert (has_schema(server.requests[3]), "stop" in server.requests[3].body) == (True, False)
