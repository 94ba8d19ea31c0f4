"""What `Logged` keeps, and how `Log` finds it."""

import asyncio
import gc
import time
import weakref
from contextlib import suppress
from dataclasses import replace
from functools import reduce

import anthropic
import pytest

from agency import (
    AgencyError,
    Agent,
    Attachment,
    AuthError,
    Budget,
    BudgetError,
    Cached,
    Conversations,
    Fallback,
    IncompleteReplyError,
    Log,
    Logged,
    MemoryCache,
    Message,
    Paused,
    RequestError,
    Retrying,
    SummarizerMemory,
    Usage,
    each,
)
from agency.providers import Anthropic
from agency.systems import ReAct
from agency.testing import FakeServer, Fault, ScriptedClient
from agency.wrappers._base import close

from support.batches import Gate, batched, on_both_apis
from support.helpers import (
    CHAT_PROVIDERS,
    KEY,
    PROVIDERS,
    Heard,
    Passing,
    ask,
    asking,
    calling,
    forever,
    pause,
    provider,
    said,
    until,
)

AWKWARD = 'Grüße 😀 \x00\x01 },{"a":[{"b":1}]}\n\n\\n\\n \x010123456789abcdef0123456789abcdef ' * 20


def add(a: int) -> int:
    return a + 1


@pytest.fixture
def path(tmp_path):
    return tmp_path / "turns.db"


async def calls_of(path, agent):
    async with Log(path) as log:
        return await log.calls(agent.last_turn.id)


async def turns_in(path, **filters):
    async with Log(path) as log:
        return await log.turns(**filters)


def on_disk(path):
    return b"".join(file.read_bytes() for file in path.parent.glob(f"{path.name}*"))


@pytest.mark.parametrize("name", PROVIDERS)
async def test_the_bodies_equal_what_the_server_received(name, server, path, streamed):
    has_tools = name in CHAT_PROVIDERS
    server.add(Fault.status(503), *([calling("add", a=1)] if has_tools else []), AWKWARD)
    # The budget adds a limit to each request, behind the log.
    limited = Budget(Retrying(provider(name, server.url), base_wait=0.001), tokens=100_000)
    async with Logged(limited, path) as client:
        agent = Agent("a", client=client, tools=[add] if has_tools else [], temperature=0.5)
        agent.system(AWKWARD)
        agent.listen("Add one.", *([Attachment(b"\x89PNG\r\n\x1a\n" * 99, "image/png")] if has_tools else []))
        await agent.respond(stream=(lambda text: None) if streamed else None)
    calls = await calls_of(path, agent)
    assert [call.body for call in calls] == [received.body for received in server.requests]
    assert [call.record for call in calls] == list(agent.last_turn.calls)
    assert (calls[0].reply, calls[0].error.partition(":")[0]) == (None, "TransientError")
    assert (calls[-1].reply, calls[-1].reply.id) == (agent.last_reply, agent.last_reply.id)
    assert {call.endpoint for call in calls} == {limited.client.client.endpoint}
    assert KEY.encode() not in on_disk(path)


@on_both_apis
async def test_the_lines_of_a_batch_are_kept(name, server, path):
    server.add(calling("add", a=1), "Two")
    async with Logged(batched(name, server, gather=0), path) as client:
        agent = asking(client, tools=[add])
        await agent.respond()
    assert [call.body for call in await calls_of(path, agent)] == [each.body for each in server.requests]


async def test_a_body_is_kept_as_the_user_s_sdk_client_changed_it(server, path):
    server.add(Fault.status(400))
    vertex = anthropic.AsyncAnthropicVertex(
        access_token="dummy", region="r", project_id="p", base_url=server.url
    )
    async with vertex, Logged(Anthropic(sdk_client=vertex, model="m"), path) as client:
        agent = asking(client)
        with pytest.raises(RequestError):
            await agent.respond()
    [call] = await calls_of(path, agent)
    assert "anthropic_version" in call.body
    assert "model" not in call.body


async def test_requests_that_were_refused_and_sent_again_are_kept(server, path):
    too_large = "max_tokens is too large: 50000. This model supports at most 4096 completion tokens"
    server.add(Fault.status(400, message=too_large), "Hello")
    async with Logged(Budget(provider("openai-chat", server.url), tokens=10**6), path) as client:
        agent = asking(client)
        await agent.respond()
    assert len(server.requests) == 2
    calls = await calls_of(path, agent)
    assert [call.body for call in calls] == [each.body for each in server.requests]
    assert [(call.record.agent, call.record.outcome) for call in calls] == [("a", "failed"), ("a", "ok")]


async def test_a_fallback_and_a_cache_hit(path):
    with FakeServer(default=Fault.status(500)) as down, FakeServer(default="Hello") as up:
        chain = Fallback(provider("openai-chat", down.url), provider("anthropic", up.url))
        async with Logged(chain, path) as client:
            agent = asking(client)
            await agent.respond()
        calls = await calls_of(path, agent)
        assert [call.body for call in calls] == [down.requests[0].body, up.requests[0].body]

        async with Logged(Cached(provider("gemini", up.url), MemoryCache()), path) as client:
            first, second = asking(client), asking(client)
            await asyncio.gather(first.respond(), second.respond())
    [paid], [hit] = await calls_of(path, first), await calls_of(path, second)
    assert (paid.record.outcome, hit.record.outcome) == ("ok", "cached")
    assert paid.body == hit.body == up.requests[1].body
    assert hit.reply.message.text == "Hello"


async def test_a_shared_call_is_kept_for_the_turn_that_pays_for_it(path):
    gate = asyncio.Event()

    async def slowly(request):
        await gate.wait()
        return "Hello"

    scripted = ScriptedClient(slowly)
    async with Logged(Cached(scripted, MemoryCache()), path) as client:
        leaver, stayer = asking(client), asking(client)
        leaving, staying = asyncio.create_task(leaver.respond()), asyncio.create_task(stayer.respond())
        await until(lambda: scripted.requests)
        leaving.cancel()
        await asyncio.wait([leaving])
        gate.set()
        await staying
    assert await calls_of(path, leaver) == []
    assert [call.record for call in await calls_of(path, stayer)] == list(stayer.last_turn.calls)


@pytest.mark.parametrize(
    "stack",
    [
        lambda client, path: Logged(client, path),
        lambda client, path: Cached(Logged(client, path), MemoryCache()),
        lambda client, path: Passing(Logged(Passing(client), path)),
        lambda client, path: Budget(Passing(Logged(client, path)), tokens=10**6),
        lambda client, path: Logged(Cached(Logged(client, path), MemoryCache()), path),
    ],
)
async def test_summaries_and_helpers_are_in_their_turn_once_wherever_the_log_is(stack, server, path):
    def answer(received):
        last = received.body["messages"][-1]["content"]
        return calling("clerk", message="Look") if last == "Go" else "Short."

    server.add(*[answer] * 9)
    client = stack(provider("openai-chat", server.url), path)
    clerk = Agent("clerk", client=client).as_tool("Looks.")
    agent = Agent("boss", client=client, tools=[clerk], memory=SummarizerMemory(1000))
    for _ in range(6):
        agent.listen("Question " * 100)
        agent.inject("Answer")
    agent.listen("Go")
    await agent.respond()
    await close(client)
    calls = await calls_of(path, agent)
    kinds = [(call.record.agent, call.record.purpose) for call in calls]
    assert kinds == [(call.agent, call.purpose) for call in agent.last_turn.calls]
    assert set(kinds) == {("boss", "memory"), ("boss", "reply"), ("clerk", "reply")}
    assert [call.body for call in calls] == [each.body for each in server.requests]
    [turn] = await turns_in(path)
    record = agent.last_turn
    assert (turn.id, turn.started, turn.agent, turn.outcome) == (record.id, record.started, "boss", "ok")
    assert (turn.calls, turn.usage, turn.conversation) == (
        len(calls),
        record.usage,
        agent.config.conversation,
    )


async def test_the_text_of_a_cut_stream_is_kept(server, path):
    server.add(["Half an ", "answer", Fault.cut()], ["Half", Fault.stall()])
    async with Logged(provider("anthropic", server.url), path) as client:
        with pytest.raises(IncompleteReplyError):
            await client.complete(ask(sink=Heard()))
        cancelled = asyncio.create_task(client.complete(ask(sink=(heard := Heard()))))
        await until(lambda: heard.text)
        cancelled.cancel()
        await asyncio.wait([cancelled])
    async with Log(path) as log:
        found = [(t.outcome, (await log.calls(t.id))[0].partial) for t in await log.turns(failed=True)]
    assert found == [("cancelled", "Half"), ("failed", "Half an answer")]


async def test_a_reply_that_is_rejected_after_it_was_written_is_marked(path):
    async with Logged(ScriptedClient("bad", "good"), path) as client:

        async def check(text):
            assert (await turns_in(path))[0].outcome == "unfinished"
            return text == "good"

        agent = asking(client)
        await agent.respond(check=check)
    assert [call.record.outcome for call in await calls_of(path, agent)] == ["rejected", "ok"]


async def test_usage_that_a_wrapper_corrects_is_corrected(path):
    class Correcting(Passing):
        async def complete(self, request):
            reply = await self.client.complete(request)
            await turns_in(path)
            return replace(reply, usage=Usage(70, 7))

    agent = asking(Correcting(Logged(ScriptedClient(said("Hi", usage=Usage(1, 1))), path)))
    await agent.respond()
    assert [call.record.usage for call in await calls_of(path, agent)] == [Usage(70, 7)]


async def test_each_way_that_a_turn_ends(path):
    scripted = ScriptedClient("Hi", calling("add", a=1), AuthError("Bad key."), OSError("password=hunter22"))
    client = Logged(scripted, path)
    agents = [asking(client, tools=[add], approve=pause) for _ in range(4)]
    for agent in [*agents, asking(Budget(client, tokens=1))]:
        with suppress(AuthError, OSError, Paused, BudgetError):
            await agent.respond()
    turns = (await turns_in(path))[::-1]
    assert [(turn.outcome, turn.calls) for turn in turns] == [
        ("ok", 1),
        ("paused", 1),
        ("failed", 1),
        ("failed", 1),
        ("failed", 0),
    ]
    assert [turn.error for turn in turns[:4]] == [None, None, "AuthError: Bad key.", "OSError"]
    assert turns[4].error.startswith("BudgetError: ")
    assert await turns_in(path, failed=True) == turns[:1:-1]
    assert await turns_in(path, failed=False) == turns[1::-1]
    assert await turns_in(path, limit=2, until=turns[3].started) == turns[2:0:-1]
    assert await turns_in(path, since=turns[3].started) == turns[:2:-1]
    assert await turns_in(path, conversation=agents[1].config.conversation) == [turns[1]]


async def test_a_system_s_run_is_one_turn(path):
    client = Logged(ScriptedClient(default=calling("add", a=1)), path)
    outcome = await ReAct(Agent("solver", client=client, tools=[add]), max_steps=2).run("Count.")
    [turn] = await turns_in(path)
    assert (turn.agent, turn.outcome, turn.usage) == ("solver", "failed", outcome.usage)
    assert turn.calls == len(client.client.requests) > 1


async def test_keys_in_params_are_not_kept(server, path):
    secrets = ["token-for-mcp", 'a "quoted" header', "gateway-key-1"]
    tool = {"type": "mcp", "authorization": secrets[0], "headers": {"X-Own": secrets[1]}}
    kept = {"prompt_cache_key": "tenant-seven", "schema": {"password": {"type": "string"}}}
    server.add(Fault.status(400, message=f"Bad {secrets[0]}"))
    client = Logged(provider("openai-responses", server.url, params={"api_key": secrets[2]}), path)
    agent = asking(client, params={"tools": [tool], **kept})
    async with client:
        with pytest.raises(RequestError):
            await agent.respond()
    [call] = await calls_of(path, agent)
    assert call.body["tools"] == [{"type": "mcp", "authorization": "***", "headers": {"X-Own": "***"}}]
    assert call.body.items() >= (kept | {"api_key": "***"}).items()
    assert not any(secret.encode() in on_disk(path) for secret in secrets)


async def test_totals_by_day_agent_and_model(server, path):
    server.add("a", "b", Fault.status(400), "c")
    async with Logged(provider("openai-chat", server.url, prices={"m": (1e5, 2e5)}), path) as client:
        for name, model in [("a", "m"), ("a", "m"), ("a", "m"), ("b", "unlisted")]:
            with suppress(RequestError):
                await asking(client, model=model).fork(name).respond()
    async with Log(path) as log:
        totals, turns = await log.totals(), await log.turns()
    days = {time.strftime("%Y-%m-%d", time.localtime(turn.started)) for turn in turns}
    assert {total.day for total in totals} == days
    assert [(t.agent, t.model, t.calls, t.failed, t.usage, t.usd) for t in totals] == [
        ("a", "m", 3, 1, Usage(20, 10), pytest.approx(4.0)),
        ("b", "unlisted", 1, 0, Usage(10, 5), None),
    ]


async def test_deleting_a_user_erases_their_turns_helpers_and_forks_and_no_one_else_s(path, tmp_path):
    def answer(request):
        last = request.messages[-1]
        is_question = last.role == "user" and request.tools
        return calling("clerk", message=last.text) if is_question else f"re {last.text}"

    client = Logged(ScriptedClient(default=answer), path)
    boss = Agent("boss", client=client, tools=[Agent("clerk", client=client).as_tool("Looks.")])
    boss.system("A long prompt that all users share. " * 50)
    async with Conversations(tmp_path / "chats.db") as conversations:
        for user in ("user-one", "user-two"):
            for name in ("c1", "c2"):
                async with conversations.open(boss, name, user=user) as agent:
                    agent.listen(f"{user}-{name}-private " * 40)
                    await agent.respond()
                    async with each(agent.fork(), ["A title?"]) as results:
                        assert [result.error async for result in results] == [None]
    async with Log(path) as log:
        kept = [(t, [c.body for c in await log.calls(t.id)]) for t in await log.turns(user="user-two")]
        assert len(kept) == 4
        assert await log.delete(user="user-one", conversation="c1") == 4
        assert b"user-one-c1" not in on_disk(path)
        assert b"user-one-c2" in on_disk(path)
        assert await log.delete(user="user-one") == 4
        assert b"user-one" not in on_disk(path)
        assert [(t, [c.body for c in await log.calls(t.id)]) for t in await log.turns()] == kept
        with pytest.raises(TypeError, match="user=, conversation= or both"):
            await log.delete()
        await log.delete(user="user-two")
        assert b"all users share" not in on_disk(path)


@pytest.mark.parametrize(
    "fork",
    [
        lambda chat: chat.fork(),
        lambda chat: chat.fork().fork(),
        lambda chat: chat.fork(conversation="named"),
        lambda chat: chat.fork(messages=chat.messages[:-1]),
        lambda chat: reduce(lambda agent, _: agent.fork(), range(99), chat),
    ],
)
async def test_deleting_a_conversation_that_is_itself_a_fork_erases_its_forks(fork, path):
    template = asking(Logged(ScriptedClient(default="Hello"), path))
    chat, sibling = template.fork(), template.fork()
    chat.listen("private")
    await chat.respond()
    copy, fresh = fork(chat), chat.fork(messages=())
    for agent in (copy, fresh, sibling):
        agent.listen("A title?")
        await agent.respond()
    async with Log(path) as log:
        assert await log.delete(conversation=chat.config.conversation) == 2
        assert b"private" not in on_disk(path)
        assert {turn.id for turn in await log.turns()} == {fresh.last_turn.id, sibling.last_turn.id}
    assert len(copy.config._copied_from) <= 16


async def test_keep_days_deletes_older_turns(path, monkeypatch):
    client = Logged(ScriptedClient(default="Hello"), path)
    for days in (10, 8, 6):
        with monkeypatch.context() as patch:
            patch.setattr("agency._calls.recorder.unix_time", lambda days=days: time.time() - days * 86_400)
            await asking(client, f"Asked {days} days ago. " * 30).respond()
    await client.aclose()
    await Logged(ScriptedClient(), path, keep_days=7).aclose()
    assert len(await turns_in(path)) == 1
    assert [f"Asked {days} days".encode() in on_disk(path) for days in (10, 8, 6)] == [False, False, True]


async def test_a_turn_s_record_keeps_no_message_alive(path):
    async with Logged(Cached(ScriptedClient(default="Hello"), MemoryCache()), path) as client:
        agent = asking(client)
        message = weakref.ref(agent.messages[0])
        await agent.respond()
    recorder = agent._state.last_recorder
    del agent
    client.client.client.requests.clear()
    gc.collect()
    assert (message(), len(recorder.attempts)) == (None, 1)


async def test_names_and_texts_that_utf8_cannot_hold_are_kept(path):
    agent = Agent(
        "a\ud800", client=Logged(ScriptedClient(RequestError("\udc00")), path), conversation="\ud800"
    )
    agent.append(Message("user", "x\ud800"))
    with pytest.raises(RequestError):
        await agent.respond()
    [turn] = await turns_in(path, conversation="\ud800")
    assert (turn.agent, turn.error, turn.calls) == ("a\ufffd", "RequestError: \ufffd", 1)
    async with Log(path) as log:
        assert [total.agent for total in await log.totals()] == ["a\ufffd"]


async def test_a_call_under_way_is_not_harmed_by_closing(path):
    client = Logged(ScriptedClient(forever), path)
    task = asyncio.create_task(asking(client).respond())
    await until(lambda: client.client.requests)
    await client.aclose()
    task.cancel()
    await asyncio.wait([task])
    assert [(turn.outcome, turn.calls) for turn in await turns_in(path)] == [("cancelled", 1)]


def test_bad_files_and_arguments_are_refused(path, tmp_path):
    with pytest.raises(AgencyError, match="There is no log"):
        Log(path)
    assert not path.exists()
    path.write_text("Some notes, and no database. " * 10)
    for make in (lambda: Log(path), lambda: Logged(ScriptedClient(), path)):
        with pytest.raises(AgencyError, match="not a database"):
            make()
    with pytest.raises(TypeError, match="path of a file"):
        Logged(ScriptedClient(), None)
    with pytest.raises(ValueError, match="keep_days"):
        Logged(ScriptedClient(), tmp_path / "other.db", keep_days=0)


@pytest.mark.parametrize(
    "owner", [{"user": "u1"}, {"conversation": "c"}, {"user": "u1", "conversation": "c"}]
)
async def test_a_turn_that_is_deleted_while_under_way_does_not_come_back(path, tmp_path, owner):
    async def delete_meanwhile(request):
        async with Log(path) as log:
            await log.delete(**owner)
            await log.delete(user="someone else")
        return "Found"

    client = Logged(ScriptedClient(calling("clerk", message="Private"), delete_meanwhile, "Done", "Hi"), path)
    boss = Agent("boss", client=client, tools=[Agent("clerk", client=client).as_tool("Looks.")])
    async with Conversations(tmp_path / "chats.db") as chats, chats.open(boss, "c", user="u1") as agent:
        agent.listen("Private")
        await agent.respond()
        assert await turns_in(path) == []
        assert b"Private" not in on_disk(path)
        agent.listen("A later turn")
        await agent.respond()
    assert [turn.id for turn in await turns_in(path)] == [agent.last_turn.id]


async def test_a_line_of_a_batch_counts_once_in_the_totals(server, path, tmp_path):
    server.add(gate := Gate())

    def new_client():
        return Logged(batched("openai-chat", server, store=tmp_path / "batches.db", gather=0), path)

    async with new_client() as client:
        leaving = asyncio.create_task(asking(client).respond())
        await until(lambda: server.requests)
        async with client.client._dispatchers.use(client.client._open) as dispatcher:
            await until(lambda: any(dispatcher._waiting.values()))
        leaving.cancel()
        await asyncio.wait([leaving])
    gate.event.set()
    for _ in range(2):
        async with new_client() as client:
            await asking(client).respond()
    async with Log(path) as log:
        assert [turn.calls for turn in await log.turns()] == [1, 1, 1]
        assert [(total.calls, total.usage) for total in await log.totals()] == [(1, Usage(10, 5))]
