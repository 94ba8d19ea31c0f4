"""One behaviour suite on a real model: in the process, and through llama-server on each wire format."""

import asyncio
import http.server
import threading

import pytest

from agency import (
    Agent,
    Attachment,
    ContextOverflowError,
    RequestError,
    SummarizerMemory,
    ToolSpec,
    TransientError,
)
from agency.providers import Local

from support.helpers import ask, provider, run_code
from support.models import CHAT_MODEL

pytestmark = pytest.mark.integration

SERVED = ["openai-chat", "openai-responses", "anthropic", "huggingface-chat"]
STORY = "Write a long story about a lighthouse keeper."


@pytest.fixture(scope="module")
def local(model_folder):
    return Local(CHAT_MODEL)


@pytest.fixture(params=[*SERVED, "local"])
def agent(request):
    if request.param == "local":
        return Agent("a", client=request.getfixturevalue("local"), temperature=0, max_tokens=20)
    return Agent("a", client=provider(request.param, request.getfixturevalue("llama_url")), max_tokens=20)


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
    whole = await (cut := agent.fork()).respond()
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


async def test_local_runs_a_gguf_file(gguf_file):
    reply = await Local(gguf_file).complete(
        ask("What is the capital of France?", temperature=0, max_tokens=20)
    )
    assert "Paris" in reply.message.text


async def test_local_writes_a_real_summary(local):
    agent = Agent("a", client=local, temperature=0, max_tokens=5)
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
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        result = run_code(
            "from agency.cli import main; main()",
            *["chat", "--model", "local:nobody/nothing", "Hi"],
            env={"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"},
        )
        hub.shutdown()
    assert result.stderr.endswith(
        "error: There is no model 'nobody/nothing', on disk or on Hugging Face. Check its name.\n"
    )
    assert "Traceback" not in result.stderr
