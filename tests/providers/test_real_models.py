"""One behaviour suite on a real model: in the process, and through llama-server on each wire format."""

import asyncio
import json
from typing import Literal

import pydantic
import pytest

from agency import (
    Agent,
    Attachment,
    BufferMemory,
    ContextOverflowError,
    Message,
    OutputError,
    RequestError,
    StepLimitError,
    SummarizerMemory,
    ToolSpec,
    TransientError,
)
from agency.providers import Local
from agency.tools import WebSearch

from support.helpers import ROOT, ask, calling, provider, run_python
from support.models import CHAT_MODEL
from support.replies import IMAGE
from support.site import site

pytestmark = pytest.mark.usefixtures("model_folder")

SERVED = ["openai-chat", "openai-responses", "anthropic", "huggingface-chat"]
STORY = "Write a long story about a lighthouse keeper."


@pytest.fixture(scope="module")
def local(model_folder):
    return Local(CHAT_MODEL)


@pytest.fixture(params=[*SERVED, "local"])
def agent(request):
    """Its replies are cut short, to keep the tests quick."""
    short = {"max_tokens": 20, "accept_cut": True}
    if request.param == "local":
        return Agent("a", client=request.getfixturevalue("local"), temperature=0, **short)
    return Agent("a", client=provider(request.param, request.getfixturevalue("llama_url")), **short)


async def test_it_answers_alike_plain_and_streamed(agent):
    agent.system("You answer in one short sentence.")
    agent.listen("What is the capital of France?")
    twin, pieces = agent.fork(), []
    assert "Paris" in await agent.respond()
    await twin.respond(stream=pieces.append)
    assert twin.messages == agent.messages
    assert len(pieces) > 1
    assert "".join(pieces) == agent.messages[-1].text
    assert agent.last_reply.finish == twin.last_reply.finish == "stop"
    assert twin.usage.input_tokens == agent.usage.input_tokens > 15
    assert twin.usage.output_tokens == agent.usage.output_tokens > 1


async def test_the_token_limit_and_stops(agent, streamed):
    agent.listen(STORY)
    pieces = []
    stream = pieces.append if streamed else None
    with pytest.raises(OutputError, match="cut") as caught:
        await (cut := agent.fork(accept_cut=False)).respond()
    whole = caught.value.text
    assert (cut.last_reply.finish, cut.usage.output_tokens) == ("length", 20)
    stop = whole[10:16]
    assert await agent.respond(stop=stop, stream=stream) == whole[: whole.index(stop)]
    assert agent.last_reply.finish == "stop"
    assert not streamed or "".join(pieces) == agent.messages[-1].text


async def test_any_history_is_accepted(agent):
    agent.inject("Welcome.")
    agent.inject("")
    agent.listen("Hello.")
    agent.system("Be brief.")
    agent.listen("Name a colour.")
    assert await agent.respond(max_tokens=4)
    assert await agent.respond(max_tokens=4)


@pytest.mark.parametrize("agent", SERVED, indirect=True)
async def test_one_stream_may_follow_another_at_once(agent):
    agent.listen("Hello.")
    for _ in range(20):
        assert await agent.fork().respond(max_tokens=2, stream=[].append)


async def test_overflow(agent, streamed):
    agent.listen("one two " * 9000)
    with pytest.raises(ContextOverflowError):
        await agent.respond(stream=[].append if streamed else None)


async def test_a_cancelled_stream_leaves_the_model_ready(agent):
    agent.listen(STORY)
    async with agent.stream(max_tokens=1000) as chunks:
        await anext(chunks)
    assert len(agent.messages) == 1
    assert all(await asyncio.gather(*(agent.fork().respond(max_tokens=3) for _ in range(3))))


async def test_local_leaves_the_loop_free_while_it_loads_and_writes(model_folder):
    call = asyncio.create_task(Local(model_folder).complete(ask(STORY, max_tokens=1)))
    ticks = 0
    while not call.done():
        await asyncio.sleep(0.001)
        ticks += 1
    assert (await call).message.text
    assert ticks > 20


async def test_the_reader_of_local_s_stream_may_call_it(local):
    checks = []

    async def check(_delta):
        checks.append(await local.complete(ask(max_tokens=1)))

    await local.complete(ask(STORY, max_tokens=2, sink=check))
    assert checks


async def test_local_runs_a_gguf_file(gguf_file):
    reply = await Local(gguf_file).complete(
        ask("What is the capital of France?", temperature=0, max_tokens=20)
    )
    assert "Paris" in reply.message.text


@pytest.mark.parametrize("effort", ["none", "low", "medium", "high"])
async def test_local_takes_every_effort(local, effort):
    reply = await local.complete(ask(STORY, effort=effort, max_tokens=2))
    assert reply.usage.output_tokens == 2


async def test_local_writes_a_real_summary(local):
    agent = Agent("a", client=local, temperature=0, max_tokens=5, accept_cut=True)
    for text in ("My name is Ada. " * 12, "I live in Lyon. " * 12, "I keep bees. " * 12):
        agent.listen(text)
        agent.inject("Noted.")
    agent.listen("Hello.")
    summarizer = Local(CHAT_MODEL, params={"temperature": 0.0, "stop_seqs": ["."]})
    memory = SummarizerMemory(150, client=summarizer)
    agent = agent.fork(memory=memory)
    await agent.respond()
    assert agent.messages[0].origin == "summary"
    assert agent.usage.input_tokens > agent.last_reply.usage.input_tokens + 100


async def test_local_refuses_what_it_cannot_do(local, tmp_path):
    tool = ToolSpec(name="f", description="A tool.", schema={"type": "object"})
    agent = Agent("a", client=local)
    agent.listen("Look.", Attachment(b"x", "image/png"))
    with pytest.raises(RequestError, match="attachment"):
        await agent.respond()
    with pytest.raises(RequestError, match="no place for tools"):
        await local.complete(ask(tools=[tool]))
    with pytest.raises(RequestError, match="no web search"):
        await local.complete(ask(tools=[WebSearch()]))
    with pytest.raises(RequestError, match="not 'other'"):
        await local.complete(ask(model="other"))
    with pytest.raises(RequestError, match="nonsense"):
        await local.complete(ask(params={"nonsense": 1}))
    for missing in (tmp_path, tmp_path / "nothing", "model.gguf"):
        with pytest.raises(RequestError, match="There is no model at"):
            await Local(missing).complete(ask())


async def test_local_has_a_time_limit(model_folder):
    with pytest.raises(TransientError, match="within timeout"):
        await Local(model_folder, timeout=0.01).complete(ask(STORY))


def test_a_model_that_the_hub_does_not_have_is_one_line():
    with site({}) as (port, _):
        arguments = ["chat", "--model", "local:nobody/nothing", "Hi"]
        result = run_python("-m", "agency", *arguments, env={"HF_ENDPOINT": f"http://127.0.0.1:{port}"})
    assert result.stderr.endswith(
        "error: There is no model 'nobody/nothing', on disk or on Hugging Face. Check its name.\n"
    )
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("name", SERVED)
async def test_a_tool_call_makes_the_round_trip(llama_url, name, streamed):
    asked = []

    def get_time(city: Literal["Paris", "Rome"]) -> str:
        """Tell the time in a city."""
        asked.append(city)
        return "12:34"

    agent = Agent("a", client=provider(name, llama_url), tools=[get_time], max_tokens=60, accept_cut=True)
    agent.listen("What time is it in Paris?")
    stream = [].append if streamed else None
    with pytest.raises(StepLimitError):
        await agent.respond(tool_choice="required", max_steps=1, stream=stream)
    without_the_call = agent.fork(messages=agent.messages[:1])
    await without_the_call.respond(tool_choice="none", max_tokens=1)
    assert await agent.respond(tool_choice="none", stream=stream)
    assert asked == ["Paris"]
    assert [message.role for message in agent.messages] == ["user", "assistant", "tool", "assistant"]
    assert agent.messages[2].text == "12:34"
    assert agent.last_reply.usage.input_tokens > without_the_call.usage.input_tokens + 30


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    size: Literal["small", "large"]


@pytest.mark.parametrize("agent", ["local", "openai-chat", "huggingface-chat"], indirect=True)
async def test_a_schema_is_enforced(agent):
    agent.listen("Describe the capital of France.")
    assert isinstance(await agent.fork().respond(output=City, max_tokens=100), City)
    assert await agent.respond(output=Literal["north", "south"], max_tokens=100) in ("north", "south")


@pytest.mark.parametrize("agent", ["local", "openai-chat", "huggingface-chat"], indirect=True)
async def test_a_value_arrives_in_parts(agent):
    agent.listen("Describe the capital of France.")
    seen = []
    city = await agent.respond(output=City, on_partial=seen.append, max_tokens=100)
    assert seen[-1] == json.loads(agent.messages[-1].text)
    assert any(value.get("name") and "size" not in value for value in seen)
    assert all(city.name.startswith(value.get("name", "")) for value in seen)


@pytest.mark.parametrize("name", SERVED)
async def test_a_handoff_makes_the_round_trip(llama_url, name):
    specialist = Agent(
        "geographer", client=provider("anthropic", llama_url), max_tokens=20, tool_choice="none"
    )
    specialist.system("You answer in one short sentence.")
    agent = Agent("triage", client=provider(name, llama_url), tools=[specialist.as_handoff("For geography.")])
    agent = agent.fork(tool_choice="required", max_tokens=60, accept_cut=True, stream=[].append)
    agent.listen("What is the capital of France?")
    assert await agent.respond()
    assert [(call.agent, call.outcome) for call in agent.last_turn.calls] == [
        ("triage", "ok"),
        ("geographer", "ok"),
    ]
    assert agent.active == "geographer"

    agent.listen("Please call triage.")
    with pytest.raises(StepLimitError):
        await agent.respond(tool_choice="required", max_steps=1, max_tokens=60, memory=BufferMemory(2))
    assert agent.active == "triage"
    assert await agent.respond(tool_choice="none")


@pytest.mark.parametrize("agent", [*SERVED, "local"], indirect=True)
async def test_a_text_model_goes_on_after_a_tool_has_returned_files(agent):
    files = [IMAGE, Attachment(b"%PDF-1.4", "application/pdf")]
    agent.listen("Take a picture.")
    agent.append(Message("assistant", tool_calls=[calling("camera")]))
    agent.append(Message("tool", "Taken.", tool_call_id="c1", attachments=files))
    assert await agent.respond(max_tokens=4)


async def test_local_calls_a_tool_when_its_chat_template_has_a_place_for_one(model_folder, tmp_path):
    for file in model_folder.iterdir():
        if file.name != "tokenizer_config.json":
            (tmp_path / file.name).symlink_to(file)
    config = json.loads((model_folder / "tokenizer_config.json").read_bytes())
    config["chat_template"] = (ROOT / "tests/support/tools.jinja").read_text()
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))

    def get_time(city: str) -> str:
        """Tell the time in a city."""
        return f"12:34 in {city}"

    agent = Agent("a", client=Local(tmp_path), tools=[get_time], temperature=0, max_tokens=60, max_steps=1)
    agent.listen("What time is it in Paris?")
    with pytest.raises(StepLimitError):
        await agent.respond()
    assert agent.messages[-1].text == "12:34 in Paris"
    assert await agent.respond(tool_choice="none", accept_cut=True)


async def test_the_engine_starts_again_before_its_prefix_cache_grows_too_large(monkeypatch):
    monkeypatch.setattr("agency.providers._local.engine._CACHED_CALLS", 2)
    monkeypatch.setattr("agency.providers._local.engine._CACHED_TOKENS", 1000)
    async with Local(CHAT_MODEL) as local:
        engine, runners, answers = await local._loaded(), [], set()
        for _ in range(3):
            reply = await local.complete(ask("What is the capital of France?", max_tokens=8, temperature=0))
            answers.add(reply.message.text)
            runners.append(engine._runner)
    assert runners[0] is runners[1] is not runners[2]
    assert ["Paris" in answer for answer in answers] == [True]
