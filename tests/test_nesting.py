"""JSON that nests past the limit is refused where it comes in, and fails nothing but its own call."""

import copy
import json
from dataclasses import dataclass

import pydantic
import pytest

from agency import (
    AgencyError,
    Agent,
    Cached,
    MemoryCache,
    Reply,
    Request,
    Retrying,
    Templated,
    Tool,
    ToolCall,
    ToolSpec,
)
from agency._util.nesting import MAX_NESTING, TOO_DEEP, is_text_too_deep, is_too_deep
from agency.testing import Fault

from support.helpers import ask, listening, provider, stream_of, wire_of

FORMATS = ["openai-chat", "openai-responses", "anthropic", "gemini"]
# The levels that no parser or encoder reaches. From Python 3.14, only the size of the stack limits them.
PAST_THE_STACK = 200_000


def deep_text(levels):
    return '{"a":' * levels + "1" + "}" * levels


def deep(levels, inner=1, key="a"):
    for _ in range(levels):
        inner = {key: inner}
    return inner


@pytest.mark.parametrize("levels", [0, 1, MAX_NESTING, MAX_NESTING + 1, 5000])
def test_a_value_and_its_text_meet_the_same_limit(levels):
    assert is_too_deep(deep(levels)) == is_text_too_deep(deep_text(levels)) == (levels > MAX_NESTING)
    assert is_text_too_deep("[" * levels) == (levels > MAX_NESTING)


def test_wide_values_and_brackets_in_texts_are_not_deep():
    value = [{"code": '\\"' + "[{" * 100}] * 100
    assert not is_too_deep(value)
    assert not is_text_too_deep(json.dumps(value))
    assert not is_text_too_deep(json.dumps(value)[:-10])


def test_a_value_that_holds_itself_twice_is_too_deep():
    value = []
    value += [value, (value,)]
    assert is_too_deep(value)


async def put(data: dict) -> str:
    return "Stored."


def deep_model(levels):
    kind = str
    for number in range(levels):
        kind = pydantic.create_model(f"Level{number}", inner=(kind, ...))
    return kind


def deep_list(levels):
    kind = int
    for _ in range(levels):
        kind = list[kind]
    return kind


def taking(kind):
    def take(value): ...

    take.__annotations__["value"] = kind
    return take


def object_schema(levels):
    return {"type": "object"} | deep(levels - 1, {}, "not")


@pytest.mark.parametrize("levels", [MAX_NESTING + 1, 300, 5000])
@pytest.mark.parametrize(
    "use",
    [
        lambda value: listening().respond_sync(output=value),
        lambda value: listening(params=value),
        lambda value: provider("gemini", "http://127.0.0.1:9", params=value),
        lambda value: Request(params=value),
        lambda value: Request(output_schema=value),
        lambda value: ToolSpec(name="t", description="", schema=value),
        lambda value: Tool(name="t", description="", schema=value, run=print),
    ],
)
def test_a_deep_schema_or_deep_params_are_refused_where_they_are_given(use, levels):
    with pytest.raises(ValueError, match=TOO_DEEP):
        use(object_schema(levels))


@pytest.mark.parametrize("kind", [lambda: deep_list(70), lambda: deep_list(2000), lambda: deep_model(150)])
async def test_so_is_a_deep_type(kind):
    kind = kind()
    with pytest.raises(ValueError, match=TOO_DEEP):
        await listening().respond(output=kind)
    with pytest.raises(ValueError, match=TOO_DEEP):
        Tool.from_function(taking(kind))


@pytest.mark.parametrize("name", FORMATS)
async def test_a_schema_and_values_at_the_limit_work(server, name):
    schema = {"type": "object", "properties": {"a": {"anyOf": [{"$ref": "#"}, {"type": "integer"}]}}}
    echo = Tool(name="echo", description="", schema=schema, run=lambda **values: values)
    server.add(ToolCall("c1", "echo", deep_text(MAX_NESTING)), deep_text(MAX_NESTING), "{}")
    async with provider(name, server.url) as client:
        agent = Agent("a", client=client, tools=[echo], messages=ask().messages)
        assert await agent.respond(output=schema) == deep(MAX_NESTING)
        assert agent.messages[2].text == deep_text(MAX_NESTING)
        assert await agent.respond(output={"type": "object"} | deep(MAX_NESTING - 1, {}, "items")) == {}


async def test_a_schema_whose_references_loop_fails_only_its_call():
    tool = Tool(name="t", description="", schema={"type": "object", "$ref": "#"}, run=print)
    assert TOO_DEEP in (await tool.answer(ToolCall("c1", "t"))).text


@pytest.mark.parametrize("levels", [MAX_NESTING + 1, 300, 5000])
@pytest.mark.parametrize("approve", [None, lambda _: True])
@pytest.mark.parametrize("write", [str, json.dumps, lambda text: text.replace('"', "'")])
@pytest.mark.parametrize("tool", [put, Tool(name="put", description="", schema={"type": "object"}, run=put)])
async def test_deep_arguments_fail_only_their_call(tool, write, approve, levels):
    call = ToolCall("c1", "put", write('{"data":' + deep_text(levels - 1) + "}"))
    agent = listening(call, "Done.", tools=[tool], approve=approve)
    assert await agent.respond() == "Done."
    assert agent.messages[2].text.startswith("Error: Invalid arguments")
    assert write is json.dumps or TOO_DEEP in agent.messages[2].text


def deep_reply(wire, streamed):
    """Return the events, or the one body, of a reply. "DEEP" stands for its arguments and for opaque data."""
    if wire == "gemini":
        part = {"functionCall": {"name": "put", "args": "DEEP"}, "thoughtSignature": "c2ln"}
        return [{"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}]
    if wire == "chat":
        call = {"id": "c1", "function": {"name": "put", "arguments": "DEEP"}, "extra_content": "DEEP"}
        message = {"delta" if streamed else "message": {"tool_calls": [call]}}
        return [{"choices": [message | {"finish_reason": "tool_calls"}]}]
    if wire == "responses":
        call = {"type": "function_call", "call_id": "c1", "name": "put", "arguments": "DEEP"}
        body = {"output": [{"type": "reasoning", "id": "r1", "encrypted_content": "e", "more": "DEEP"}, call]}
        return [{"type": "response.completed", "response": body} if streamed else body]
    blocks = [
        {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": "DEEP"},
        {"type": "tool_use", "id": "c1", "name": "put", "input": "DEEP"},
    ]
    if not streamed:
        return [{"content": blocks, "stop_reason": "tool_use"}]
    events = [{"type": "content_block_start", "index": n, "content_block": b} for n, b in enumerate(blocks)]
    return [*events, {"type": "message_delta", "delta": {"stop_reason": "tool_use"}}]


def serving(wire, streamed, levels):
    texts = [json.dumps(event).replace('"DEEP"', deep_text(levels)) for event in deep_reply(wire, streamed)]
    return stream_of(*texts) if streamed else Fault.raw(texts[0].encode(), content_type="application/json")


@pytest.mark.parametrize("levels", [MAX_NESTING + 1, 300, 800, PAST_THE_STACK])
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", FORMATS)
async def test_a_deep_reply_fails_no_later_turn_save_cache_or_event(server, tmp_path, name, streamed, levels):
    server.add(serving(wire_of(name), streamed, levels), "Done.", "Hello.")
    async with provider(name, server.url) as client:
        agent = Agent(
            "a",
            client=Cached(Retrying(client, attempts=1), MemoryCache()),
            messages=ask().messages,
            tools=[put],
            stream=None if streamed else False,
            on_event=lambda event: json.dumps(copy.deepcopy(dict(event.data))),
            checkpoint=lambda agent: agent.save(tmp_path / "h.json"),
        )
        if levels == PAST_THE_STACK:  # No parser reads the reply, so its step fails.
            with pytest.raises(AgencyError):
                await agent.respond()
        assert await agent.respond() == "Done."
        assert levels == PAST_THE_STACK or TOO_DEEP in agent.messages[2].text
        agent.load(tmp_path / "h.json")
        agent.listen("Hello?")
        assert await agent.respond() == "Hello."
    assert not is_too_deep(server.requests[-1].body)


async def test_a_history_and_a_cache_entry_that_hold_a_deep_reply_go_on(server, tmp_path):
    """Release 0.2.0 stored Gemini's parts at any depth."""
    server.add(serving("gemini", False, 2), "Done.", "Hello.")
    async with provider("gemini", server.url) as client:
        agent = Agent("a", client=client, tools=[put], messages=ask().messages)
        await agent.respond()
        stored = [message.to_dict() for message in agent.messages]
        stored[1]["provider_data"]["data"][0]["functionCall"]["args"] = deep(600)
        document = {"format": "agency-history", "version": 2, "conversation": "c", "messages": stored}
        (tmp_path / "h.json").write_text(json.dumps(document))
        agent.load(tmp_path / "h.json")
        agent.listen("Hello?")
        assert await agent.respond() == "Hello."
    assert Reply.from_dict({"message": stored[1]}).message == agent.messages[1]
    assert agent.messages[1].tool_calls[0].arguments == json.dumps(deep(2))


@dataclass
class Link:
    next: object


async def test_a_result_such_as_a_page_s_tree_is_shown_past_the_limit():
    tree = {"text": "Buy now"}
    for _ in range(40):
        tree = {"children": [tree]}
    tool = Tool(name="t", description="", schema={"type": "object"}, run=lambda: tree)
    assert json.loads((await tool.answer(ToolCall("c1", "t"))).text) == tree


@pytest.mark.parametrize("levels", [1000, 5000])
@pytest.mark.parametrize("wrap", [lambda inner: [inner], Link])
async def test_a_result_too_deep_to_write_is_a_note_and_no_failure(wrap, levels):
    value = None
    for _ in range(levels):
        value = wrap(value)
    tool = Tool(name="t", description="", schema={"type": "object"}, run=lambda: value)
    result = await tool.answer(ToolCall("c1", "t"))
    assert TOO_DEEP in result.text
    assert not result.is_error


@pytest.mark.parametrize("levels", [MAX_NESTING + 1, 5000])
@pytest.mark.parametrize("output", [dict, object, {"type": "object"}])
async def test_a_deep_answer_is_asked_for_again_and_never_shown(output, levels):
    shown = []
    agent = listening(["[" * 10, "[" * (levels - 10), "]" * levels], '{"a": 1}')
    assert await agent.respond(output=output, on_partial=shown.append) == {"a": 1}
    assert TOO_DEEP in agent.config.client.requests[1].messages[-1].text
    assert len(shown) == 2


@pytest.mark.parametrize("source", ["{{ data }}", "{{ data | tojson }}", "{{ data | pprint }}"])
def test_a_template_names_data_that_is_too_deep_to_write(source):
    with pytest.raises(ValueError, match=TOO_DEEP):
        Templated(listening(), {"t": source}).listen("t", data=deep(PAST_THE_STACK))
