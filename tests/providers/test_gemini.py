"""What is particular to Gemini. The rest is in the suites that every provider shares."""

from dataclasses import replace
from typing import Literal

import pytest
from google.genai.types import GenerateContentResponse

from agency import Citation, Message, Request, Tool, ToolCall, TransientError, Usage
from agency.providers import Gemini
from agency.providers._wire.gemini.request import NO_SIGNATURE
from agency.testing import _formats
from agency.testing.steps import ScriptedAnswer

from support.contracts import check_body
from support.helpers import Heard, ask, asking, json_body, provider, said
from support.replies import IMAGE, gemini


def add(a: int) -> int:
    return a + 1


def call(name="add", **arguments):
    return {"functionCall": {"name": name, "args": arguments}}


def test_the_model_and_the_method_are_in_the_path():
    base = "https://generativelanguage.googleapis.com/v1beta/models"
    assert Gemini(model="models/m").preview(ask())[0] == f"{base}/m:generateContent"
    url, _ = Gemini(model="../a?b").preview(ask(sink=Heard()))
    assert url == f"{base}/..%2Fa%3Fb:streamGenerateContent?alt=sse"


async def test_each_signature_goes_back_on_its_own_part_while_its_message_is_unchanged(server, streamed):
    calls = [call(a=1) | {"thoughtSignature": "b25l"}, call(a=2)]
    signature = {"text": "", "thoughtSignature": "dHdv"}
    server.add(
        gemini({"text": "Hm", "thought": True}, *calls, streamed=streamed),
        gemini({"text": "2 and "}, {"text": "3"}, signature, streamed=streamed),
        *"ab",
    )
    agent = asking(provider("gemini", server.url), tools=[add], stream=[].append if streamed else None)
    assert await agent.respond() == "2 and 3"
    await agent.fork(messages=[Message("user", "Trimmed"), *agent.messages[1:]]).respond()
    check_body("gemini", server.requests[2].body)
    assert [content["parts"] for content in server.requests[2].body["contents"][1:4]] == [
        [{"text": "Hm", "thought": True}, *calls],
        [{"functionResponse": {"name": "add", "response": {"output": text}}} for text in "23"],
        [{"text": "2 and 3"}, signature],
    ]
    await agent.fork(messages=[*agent.messages[:-1], replace(agent.messages[-1], text="Edited")]).respond()
    assert server.requests[3].body["contents"][3]["parts"] == [{"text": "Edited"}]


def test_another_model_s_calls_get_the_stand_in_signature_and_their_results_in_order():
    messages = [
        Message("assistant", tool_calls=[ToolCall("c1", "add"), ToolCall("c2", "add")]),
        Message("tool", "Broke", tool_call_id="c2", is_error=True),
        Message("tool", "One", tool_call_id="c1"),
        Message("user", "And?"),
    ]
    _, body = Gemini(model="m").preview(Request(messages=messages))
    check_body("gemini", body)
    _, calls, results, _ = (content["parts"] for content in body["contents"])
    assert calls == [call() | {"thoughtSignature": NO_SIGNATURE}, call()]
    assert [part["functionResponse"]["response"] for part in results] == [
        {"output": "One"},
        {"error": "Broke"},
    ]


async def test_a_tool_whose_name_starts_with_a_digit(server):
    server.add(gemini(call("_1up", a=1)), "ok")
    agent = asking(provider("gemini", server.url), tools=[Tool.from_function(add, name="1up")])
    await agent.respond()
    assert (agent.messages[1].tool_calls[0].name, agent.messages[2].text) == ("1up", "2")
    assert server.requests[0].body["tools"][0]["functionDeclarations"][0]["name"] == "_1up"


@pytest.mark.parametrize(("model", "enforced"), [("gemini-3.6-flash", True), ("gemini-2.5-pro", False)])
async def test_a_schema_beside_tools(model, enforced):
    body = (await asking(Gemini(model=model), tools=[add]).preview(output=Literal["yes"])).body
    assert ("systemInstruction" in body) is not enforced
    if enforced:
        assert body["generationConfig"]["responseJsonSchema"]["properties"]["value"]["enum"] == ["yes"]


def test_params_join_the_effort_or_replace_it():
    def sent(**given):
        params = {"generationConfig": {"topP": 0.5, "thinkingConfig": given}}
        return Gemini(model="m", params=params).preview(ask(effort="low", max_tokens=9))[1][
            "generationConfig"
        ]

    joined = {"thinkingLevel": "LOW", "includeThoughts": True}
    assert sent(includeThoughts=True) == {"maxOutputTokens": 9, "topP": 0.5, "thinkingConfig": joined}
    assert sent(thinkingBudget=5)["thinkingConfig"] == {"thinkingBudget": 5}


@pytest.mark.parametrize(("model", "searches"), [("gemini-3.6-flash", 2), ("gemini-2.5-pro", 1)])
async def test_usage_counts_thoughts_tools_and_searches(server, streamed, model, searches):
    counts = {"prompt": 10, "toolUsePrompt": 20, "cachedContent": 4, "candidates": 5, "thoughts": 7}
    usage = {f"{name}TokenCount": count for name, count in counts.items()} | {"serviceTier": "flex"}
    grounding = {"webSearchQueries": ["a", "b", "a"]}
    server.add(gemini({"text": "x"}, usage=usage, groundingMetadata=grounding, streamed=streamed))
    reply = await provider("gemini", server.url, model=model).complete(ask())
    assert reply.usage == Usage(30, 12, cache_read_tokens=4, reasoning_tokens=7, web_searches=searches)
    assert reply.tier == "flex"


async def test_a_blocked_prompt_is_a_refusal_and_a_malformed_call_is_transient_and_paid(server, streamed):
    server.add(
        json_body({"promptFeedback": {"blockReason": "SAFETY"}}),
        gemini(finish="MALFORMED_FUNCTION_CALL", finishMessage="print(add(", streamed=streamed),
    )
    client = provider("gemini", server.url)
    assert (await client.complete(ask())).finish == "refusal"
    with pytest.raises(TransientError, match=r"print\(add") as caught:
        await client.complete(ask())
    assert caught.value.usage == Usage(10, 5)


def test_the_fake_s_replies_fit_google_s_types():
    fields = {
        "tool_calls": [ToolCall("c1", "add")],
        "attachments": [IMAGE],
        "citations": [Citation("u", "t")],
    }
    reply = said("A", reasoning="Hm", usage=Usage(9, 5, reasoning_tokens=2, web_searches=1), **fields)
    rendering = _formats.gemini(ScriptedAnswer([], reply, None), "m")
    for document in (rendering.plain, *rendering.ending):
        [candidate] = GenerateContentResponse.model_validate(document).candidates
        assert candidate.content.parts[-1].function_call.name == "add"
