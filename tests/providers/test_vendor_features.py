"""Effort, the vendors' own tools, citations, generated images and unfinished turns."""

import json

import pytest

from agency import (
    Agent,
    BufferMemory,
    Cached,
    Citation,
    Fallback,
    MemoryCache,
    MemoryLimitError,
    Message,
    Request,
    RequestError,
    StepLimitError,
    TransientError,
)
from agency.providers import connect
from agency.systems import ReAct
from agency.testing import ScriptedClient
from agency.tools import CodeExecution, WebSearch

from support.contracts import check_body
from support.helpers import CHAT_PROVIDERS, PROVIDERS, Heard, ask, asking, listening, provider, said, wire_of
from support.replies import IMAGE, IMAGE_BASE64, claude, output_text, response, text_block

SEARCH = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "q"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []}


def add(a: int) -> int:
    return a + 1


def added_by(name, options, **arguments):
    """Return the body fields that these options add."""
    client = connect(name, **arguments)
    plain, body = (client.preview(ask(**fields))[1] for fields in ({}, options))
    body.pop("prompt_cache_key", None)  # It follows the tools.
    return {field: value for field, value in body.items() if plain.get(field) != value}


def thinking(**config):
    return {"generationConfig": {"thinkingConfig": config}}


@pytest.mark.parametrize(
    ("name", "low", "none"),
    [
        ("openai:m", {"reasoning": {"effort": "low"}}, {"reasoning": {"effort": "none"}}),
        ("groq:m", {"reasoning_effort": "low"}, {"reasoning_effort": "none"}),
        ("openrouter:m", {"reasoning": {"effort": "low"}}, {"reasoning": {"effort": "none"}}),
        ("deepseek:m", {"reasoning_effort": "low"}, {"thinking": {"type": "disabled"}}),
        ("mistral:m", {"reasoning_effort": "high"}, {"reasoning_effort": "none"}),
        (
            "anthropic:m",
            {"output_config": {"effort": "low"}, "thinking": {"type": "adaptive"}},
            {"thinking": {"type": "disabled"}},
        ),
        ("gemini:gemini-3.6-flash", thinking(thinkingLevel="LOW"), thinking(thinkingLevel="MINIMAL")),
        ("gemini:gemini-2.5-flash", thinking(thinkingBudget=1024), thinking(thinkingBudget=0)),
    ],
)
def test_effort_in_each_host_s_own_words(name, low, none):
    assert [added_by(name, {"effort": effort}) for effort in ("low", "none")] == [low, none]


@pytest.mark.parametrize("effort", ["none", "low", "medium", "high"])
@pytest.mark.parametrize("name", PROVIDERS)
async def test_effort_survives_a_fallback_beside_a_schema(server, name, effort):
    server.add('{"value": 1}')
    client = provider(name, server.url)
    await asking(Fallback(ScriptedClient(TransientError()), client), effort=effort).respond(output=int)
    body = server.requests[0].body
    check_body(wire_of(name), body)
    with_it, without = [(await asking(client, effort=e).preview(output=int)).body for e in (effort, None)]
    assert with_it == without if name == "huggingface-text" else body == with_it != without


def test_the_new_fields_are_checked_stored_and_absent_until_set():
    with pytest.raises(ValueError, match="effort must be one of"):
        listening(effort="max")
    with pytest.raises(TypeError, match=r"instance as a tool: WebSearch\(\)"):
        listening(tools=[WebSearch])
    with pytest.raises(TypeError, match="must be a Citation"):
        Message("assistant", citations=["https://a.test"])
    cited = Message("assistant", "A", citations=[Citation(title="T")], attachments=[IMAGE])
    request = Request(messages=[cited], effort="low", tools=[WebSearch()])
    assert Request.from_dict(json.loads(json.dumps(request.to_dict()))) == request
    assert ask().to_dict() == {"messages": [{"role": "user", "text": "Hi"}]}


@pytest.mark.parametrize("name", ["openai-responses", "anthropic", "gemini"])
async def test_the_vendor_runs_its_tools_beside_ours_and_approve_never_sees_them(server, name):
    server.add("ok")
    tools = [WebSearch(), add, CodeExecution()]
    await asking(provider(name, server.url), tools=tools, approve=pytest.fail).fork().respond()
    body = server.requests[0].body
    check_body(wire_of(name), body)
    assert len(body["tools"]) == 3
    assert "Search the web" not in str(body)


def test_search_on_chat_completions():
    search = {"tools": [WebSearch()]}
    assert added_by("openai:m", search, api="chat") == {"web_search_options": {}}
    assert added_by("openrouter:m", search) == {"plugins": [{"id": "web"}]}
    assert added_by("openrouter:m", search | {"tool_choice": "none"}) == {}


@pytest.mark.parametrize(
    ("name", "tool"),
    [
        ("openai:m", CodeExecution),
        ("groq:m", WebSearch),
        ("ollama:m", WebSearch),
        ("huggingface:m", WebSearch),
    ],
)
async def test_a_host_without_the_tool_says_so_before_anything_is_sent(server, name, tool):
    with pytest.raises(RequestError, match="of its own"):
        await asking(connect(name, base_url=server.url), tools=[tool()]).respond()
    assert server.requests == []


async def test_a_vendor_s_tool_cannot_be_forced_or_given_to_a_system_that_runs_tools_itself():
    with pytest.raises(RequestError, match="cannot be forced"):
        await listening(tools=[WebSearch()], tool_choice="web_search").respond()
    with pytest.raises(TypeError, match=r"Only the vendor can run WebSearch\(\)"):
        ReAct(listening(tools=[WebSearch()]))


@pytest.mark.parametrize("name", CHAT_PROVIDERS)
async def test_citations_are_kept_once_each_and_saved(server, name, streamed, tmp_path):
    citations = (Citation("https://a.test", "A"), Citation("https://b.test"))
    server.add(said("So.", citations=[*citations, citations[0]]))
    agent = asking(provider(name, server.url), stream=[].append if streamed else None)
    await agent.respond()
    agent.save(tmp_path / "new.json")
    other = listening()
    other.load(tmp_path / "new.json")
    assert other.messages[-1].citations == citations


async def test_a_document_s_citation_has_its_title_and_its_passage(server):
    source = {"type": "page_location", "document_title": "Report", "cited_text": "It rose."}
    server.add(claude(text_block("Up.") | {"citations": [source]}))
    reply = await provider("anthropic", server.url).complete(ask())
    assert reply.message.citations == (Citation(None, "Report", "It rose."),)


@pytest.mark.parametrize("name", ["openai-chat", "azure-responses", "gemini"])
async def test_a_generated_image_is_an_attachment_that_is_stored_once(server, name, streamed):
    server.add(said(attachments=[IMAGE], reasoning="Hm"), "Bluer.")
    client = Cached(provider(name, server.url), MemoryCache())
    reply, again = [await client.complete(ask(sink=Heard() if streamed else None)) for _ in range(2)]
    assert reply.message.attachments == again.message.attachments == (IMAGE,)
    assert json.dumps(reply.message.to_dict()).count(IMAGE_BASE64) == 1

    history = [Message("user", "Hi"), reply.message, Message("user", "Make it bluer")]
    await client.complete(Request(messages=history))
    assert str(server.requests[1].body).count(IMAGE_BASE64) == (0 if name == "openai-chat" else 1)
    for other in PROVIDERS:
        server.add("ok")
        await provider(other, server.url, model="other").complete(Request(messages=history))
        check_body(wire_of(other), server.requests[-1].body)


async def test_a_chart_is_an_attachment_and_a_broken_image_loses_nothing_else(server, caplog):
    outputs = [
        {"type": "logs", "logs": "1"},
        {"type": "image", "url": f"data:image/png;base64,{IMAGE_BASE64}"},
    ]
    code = {"type": "code_interpreter_call", "id": "ci_1", "outputs": outputs}
    server.add(
        response(code, {"type": "image_generation_call", "id": "ig_1", "result": "?"}, output_text("Here."))
    )
    message = (await provider("azure-responses", server.url).complete(ask())).message
    assert (message.text, message.attachments) == ("Here.", (IMAGE,))
    assert IMAGE_BASE64 not in str(message.provider_data)
    assert "not among the reply's attachments" in caplog.text


@pytest.mark.parametrize("output", [None, int])
async def test_an_unfinished_turn_goes_back_as_it_is_as_one_more_step(server, streamed, output):
    streamed = streamed and output is None
    server.add(
        claude(SEARCH, stop_reason="pause_turn", streamed=streamed),
        claude(FOUND, text_block("7"), streamed=streamed),
        "ok",
    )
    agent = asking(provider("anthropic", server.url), tools=[WebSearch()], tool_choice="required")
    assert await agent.respond(output=output, stream=[].append if streamed else None) == (output or str)(7)
    first, second = (received.body for received in server.requests)
    assert second["messages"] == [*first["messages"], {"role": "assistant", "content": [SEARCH]}]
    assert ("tool_choice" in first, "tool_choice" in second) == (True, False)

    agent.listen("More")
    await agent.respond()
    whole = [text_block("7")] if output else [SEARCH, FOUND, text_block("7")]  # The schema left the prompt.
    assert server.requests[2].body["messages"][1]["content"] == whole


async def test_the_answer_has_the_text_from_before_the_server_paused(server):
    server.add(
        claude(text_block("Oslo has 720,000 people."), SEARCH, stop_reason="pause_turn"),
        claude(FOUND, text_block("Bergen has 290,000.")),
    )
    agent = asking(provider("anthropic", server.url), tools=[WebSearch()])
    assert await agent.respond() == "Oslo has 720,000 people.\n\nBergen has 290,000."


async def test_unfinished_turns_are_bounded_and_can_be_resumed_or_abandoned(server, tmp_path):
    server.add(claude(text_block("Looking."), SEARCH, stop_reason="pause_turn"), "resumed", "abandoned")
    agent = asking(provider("anthropic", server.url), tools=[WebSearch()], max_steps=1)
    with pytest.raises(StepLimitError):
        await agent.respond()
    assert agent.last_reply.finish == "unfinished"
    agent.save(tmp_path / "history.json")
    later = Agent("a", client=agent.config.client, tools=[WebSearch()])
    later.load(tmp_path / "history.json")
    await later.respond()
    agent.listen("Never mind.")
    await agent.respond()
    resumed, abandoned = (received.body["messages"] for received in server.requests[1:])
    assert resumed[-1]["content"] == [text_block("Looking."), SEARCH]
    assert [turn["content"] for turn in abandoned[1:]] == [
        [text_block("Looking.")],
        [text_block("Never mind.")],
    ]


async def test_a_memory_keeps_an_unfinished_turn_whole_or_says_that_it_cannot(server):
    pauses = [claude(block, stop_reason="pause_turn") for block in (SEARCH, FOUND)]
    server.add(*pauses, "Done", *pauses)
    client = provider("anthropic", server.url)
    await asking(client, tools=[WebSearch()], memory=BufferMemory(3)).respond()
    assert server.requests[2].body["messages"][-1]["content"] == [SEARCH, FOUND]
    with pytest.raises(MemoryLimitError):
        await asking(client, tools=[WebSearch()], memory=BufferMemory(2)).respond()
