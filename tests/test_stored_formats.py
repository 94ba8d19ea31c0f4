"""Files as each release wrote them. Never rewrite one: for a new version of a format, add a folder."""

import json
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from temporalio.common import RawValue
from temporalio.converter import StorageDriverClaim, StorageDriverRetrieveContext

from agency import (
    Agent,
    Attachment,
    Batched,
    Budget,
    BudgetError,
    Cached,
    Citation,
    DiskCache,
    MemoryCache,
    Message,
    Paused,
    Quota,
    RateLimiting,
    Recordings,
    RedisCache,
    Reply,
    Request,
    Spent,
    ToolCall,
    ToolSpec,
    Usage,
)
from agency.providers import OpenAI
from agency.systems import Microagents, Optimization, Society, TaskLoop
from agency.tables._sent import SentRows
from agency.temporal._payloads import decode
from agency.temporal._store import PayloadStore
from agency.testing import ScriptedClient
from agency.tools import WebSearch
from agency.vectors import ChromaStore, SQLiteStore

from support.commands import run_agency
from support.helpers import ask, texts
from support.systems import Words, action, chain, filled, interpreting, of_kind, prompts, scripted

HISTORY = (
    Message("system", "Earlier: a greeting.", origin="summary"),
    Message("user", "Café ☕?", attachments=[Attachment(b"\x89PNG", "image/png")]),
    Message("assistant", "", tool_calls=[ToolCall("c1", "look", '{"at": 1}')], reasoning="Hm."),
    Message("tool", "Error: Too dark.", tool_call_id="c1", is_error=True),
    Message("assistant", "Perhaps.", provider_data={"signature": "abc"}),
)
REQUEST = Request(
    messages=HISTORY,
    tools=[ToolSpec(name="look", description="Looks.", schema={"type": "object"})],
    tool_choice="auto",
    output_schema={"type": "object"},
    max_tokens=9,
    temperature=0.5,
    stop=["x"],
    params={"seed": 1},
    sample=2,
)
OPTIMISED = chain(action("Speak", prompt="Tell"))
PICTURE = Attachment(b"\x89PNG", "image/png")
SEARCH = Request(messages=[Message("user", "Café?")], tools=[WebSearch()], effort="low")
SEARCHED = Reply(
    Message(
        "assistant", "Here.", attachments=[PICTURE], citations=[Citation("https://a.test", "Menu", "☕")]
    ),
    finish="unfinished",
    usage=Usage(7, 2, cache_write_tokens=3, cache_write_1h_tokens=3, web_searches=1),
    reported_usd=0.25,
    tier="priority",
)


def provider():
    """Never called. Its endpoint, format, model and params are part of a cache key."""
    return OpenAI(base_url="http://127.0.0.1:9/v1", model="m", params={"top_p": 1})


def dated(today):
    return ask(f"Today is {today}. Which day is it?", today=today)


def team(client, **options):
    """Triage hands off to billing, whose helper is a clerk."""

    def receipt() -> list:
        """Show the receipt."""
        return ["Paid.", PICTURE]

    def refund(euros: int) -> str:
        """Pay back."""
        return f"Refunded {euros} €."

    clerk = Agent("clerk", client=client, tools=[refund]).as_tool("Refunds.", share_approve=True)
    billing = Agent("billing", client=client, tools=[receipt, clerk])
    return Agent("triage", client=client, tools=[billing.as_handoff("Payments.")], **options)


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).with_name("stored") / "1", tmp_path / "copy")


@pytest.fixture
def stored_0_2(tmp_path):
    return shutil.copytree(Path(__file__).with_name("stored") / "0.2", tmp_path / "0.2")


def test_a_history(stored):
    agent, _ = scripted()
    agent.load(stored / "history.json")
    assert (agent.messages, agent.config.conversation) == (HISTORY, "child")
    assert [name for name, _ in agent.config.ancestors] == ["parent", "child"]


async def test_a_history_of_version_2_goes_on_inside_a_helper_of_a_specialist(stored_0_2):
    client = ScriptedClient("Done.", "Remboursé.")
    agent = team(client)
    agent.load(stored_0_2 / "history.json")
    assert (len(agent.messages), agent.active) == (9, "billing")
    assert (agent.messages[1], agent.messages[6].attachments) == (SEARCHED.message, (PICTURE,))
    assert agent.messages[8] == Message("user", "In French.", origin="steer")
    assert list(agent.awaiting) == [ToolCall("c3.clerk.c4", "refund", '{"euros": 5}')]
    with pytest.raises(Paused):
        await agent.respond()
    assert await agent.respond(decisions={"c3.clerk.c4": True}) == "Remboursé."
    clerk, billing = (texts(request.messages) for request in client.requests)
    assert clerk == ["Refund 5 €.", "", "Refunded 5 €."]
    assert ("Refund 5 €." in billing[-2], billing[-1]) == (True, "In French.")


@pytest.mark.parametrize("kind", ["disk", "recordings", pytest.param("redis", marks=pytest.mark.integration)])
async def test_a_cache(stored, kind, request):
    if kind == "redis":
        import redis

        [entry] = (stored / "recordings").iterdir()
        with redis.Redis.from_url(url := request.getfixturevalue("redis_url")) as server:
            server.set(f"agency:cache:{entry.stem}", entry.read_bytes())
        cache = RedisCache(url)
    else:
        cache = {"disk": DiskCache, "recordings": Recordings}[kind](stored / kind)
    async with Cached(provider(), cache, replay_only=True) as client:
        reply = await client.complete(REQUEST)
    assert (reply.message, reply.usage) == (HISTORY[-1], Usage(7, 2, reasoning_tokens=1))


async def test_cache_entries_with_the_fields_of_release_0_2(stored_0_2):
    async with Cached(provider(), Recordings(stored_0_2 / "recordings"), replay_only=True) as client:
        assert await client.complete(SEARCH) == replace(SEARCHED, cached=True)
        assert (await client.complete(ask("Refuse."))).finish == "refusal"
        assert (await client.complete(dated("Tuesday, 2031-03-04"))).message.text == "Monday."


async def test_a_rejected_entry_and_one_of_another_day_are_misses(stored_0_2, monkeypatch):
    cache, live = MemoryCache(), provider()
    for entry in (stored_0_2 / "recordings").iterdir():
        await cache.set(entry.stem, entry.read_text(encoding="utf-8"))
    monkeypatch.setattr(live, "complete", ScriptedClient(default="New.").complete)
    requests = [ask("Refuse."), dated("Monday, 2031-03-03"), dated("Tuesday, 2031-03-04")]
    async with Cached(live, cache) as client:
        replies = [await client.complete(request) for request in requests]
    assert [reply.message.text for reply in replies] == ["New.", "Monday.", "New."]


@pytest.mark.parametrize("kind", ["file", pytest.param("redis", marks=pytest.mark.integration)])
async def test_a_budget_whose_sharer_died_with_a_call_in_flight(stored_0_2, kind, request):
    store = stored_0_2 / "limits.db"
    if kind == "redis":
        import redis

        with redis.Redis.from_url(store := request.getfixturevalue("redis_url")) as server:
            server.set("agency:budget:all", (stored_0_2 / "redis-budget.json").read_bytes())
    async with Budget(ScriptedClient("ok"), calls=3, store=store, name="all") as budget:
        assert budget.spent == Spent(calls=2, tokens=64, usd=0)
        await budget.complete(ask())
        with pytest.raises(BudgetError):
            await budget.complete(ask())


async def test_a_budget_and_a_quota(stored):
    async with Budget(ScriptedClient(), calls=1, store=stored / "limits.db", name="all") as budget:
        assert budget.spent == Spent(calls=1, tokens=9, usd=0.000011)
        with pytest.raises(BudgetError):
            await budget.complete(ask())
    quota = Quota(requests=1, store=stored / "limits.db")  # Its window has long passed.
    async with RateLimiting(ScriptedClient("ok"), quota=quota) as client:
        assert (await client.complete(ask())).message.text == "ok"


@pytest.mark.parametrize("kind", ["sqlite", "chroma"])
async def test_a_vector_store(stored, kind):
    embedder = Words(size=16)
    if kind == "chroma":
        with zipfile.ZipFile(stored / "chroma.zip") as archive:
            archive.extractall(stored / "chroma")
        store = ChromaStore(stored / "chroma", embedder=embedder)
    else:
        store = SQLiteStore(stored / "systems.db", embedder=embedder)
    best, other = await store.search("red apples", scope="fruit")
    assert (best.id, best.text, best.data, other.id) == ("a", "red apples", {"n": 1}, "b")
    assert (best.score, embedder.seen) == (pytest.approx(1), ["red apples"])


async def test_a_batch_store_answers_without_a_call(tmp_path):
    store = shutil.copy(Path(__file__).with_name("stored") / "0.2/batches.db", tmp_path)
    async with Batched(OpenAI(base_url="http://127.0.0.1:9/v1", model="m"), store=store) as client:
        assert (await client.complete(ask("Café?", max_tokens=5))).message.text == "Stored."


@pytest.mark.slow
@pytest.mark.parametrize("name", ["answers.jsonl", "answers.csv"])
def test_the_output_of_map_counts_as_done(name, tmp_path):
    shutil.copy(Path(__file__).with_name("stored") / "0.2" / name, tmp_path)
    (tmp_path / "in.csv").write_text("text\nCafé?\n", encoding="utf-8")
    flags = [
        "--prompt",
        "Say {{ text }}",
        "--system",
        "Be brief.",
        "--out",
        name,
        "--dry-run",
        "--model",
        "openai:m",
    ]
    result = run_agency("map", "in.csv", *flags, cwd=tmp_path)
    assert result.stdout == "There is nothing to send.\n"


@pytest.mark.slow
def test_a_map_job_remembers_where_its_batches_are(stored_0_2, server):
    for name in ("batches.db", "batches.json"):
        (stored_0_2 / name).rename(stored_0_2 / f".out.csv.{name}")
    (stored_0_2 / "in.csv").write_text("text\nTea?\n")
    flags = ["--prompt", "{{ text }}", "--out", "out.csv", "--batch", "--model", "openai:m"]
    result = run_agency("map", "in.csv", *flags, "--base-url", server.url, cwd=stored_0_2)
    assert (result.returncode, server.requests) == (1, [])
    assert "Go back to 'http://127.0.0.1:9/v1'" in result.stderr


async def test_a_task_loop_resumes(stored):
    agent, client = scripted("Juice.", filled(lacking="-", met=True, tasks=[]), "Both.")
    loop = TaskLoop(agent, path=stored / "systems.db", embedder=Words(size=16))
    assert (await loop.run("Picnic")).answer == "Both."
    assert "Bread." in prompts(client)[0]
    assert [(t.id, t.text, t.result) for t in await loop.tasks("Picnic")] == [
        (1, "Food", "Bread."),
        (2, "Drink", "Juice."),
    ]


async def test_written_programs_and_past_actions(stored):
    main = chain(action("PastActionSearch", "hello again"), action("CallProgram", "greet"))
    interpreter, _ = interpreting(main, path=stored / "systems.db", embedder=Words(size=16))
    outcome = await interpreter.run("Go.")
    assert outcome.answer == "Stored greeting."
    assert "hello again" in of_kind(outcome, "tool_end")[0].partition("past_actions")[2]


async def test_an_optimization_still_fits_its_node(stored):
    found = Optimization.load(stored / "optimization.json")
    interpreter, client = interpreting(OPTIMISED, "New.", optimization=found)
    await interpreter.run("Go.")
    assert (found.before, client.requests[0].messages[1]) == (1, Message("assistant", "Old."))


async def test_an_optimization_with_the_usage_of_release_0_2(stored_0_2):
    found = Optimization.load(stored_0_2 / "optimization.json")
    interpreter, client = interpreting(OPTIMISED, "New.", optimization=found)
    await interpreter.run("Go.")
    assert found.usage == Usage(9, 3, web_searches=3)
    assert client.requests[0].messages[1] == Message("assistant", "Olé.")


async def test_microagents(stored):
    answer = filled(action="answer", input="hat")
    moves = [filled(action="delegate", purpose="rhyme, words", input="cat"), answer]
    moves.insert(1, filled(agent="rhyme words"))
    client = ScriptedClient(*moves, filled(criticism="-", score=5), answer)
    embedder = Words(size=16)
    team = Microagents(Agent("a", client=client), path=stored / "systems.db", embedder=embedder)
    assert (await team.run("Go.")).stop == "done"
    agents = {agent.purpose: agent for agent in await team.agents()}
    assert (agents["rhyme words"].prompt, agents["rhyme words"].uses) == ("Rhyme it.", 3)
    assert "wiki" not in [agent.id for agent in agents.values()]
    assert "rhyme words" not in embedder.seen


def test_a_society(tmp_path):
    path = shutil.copy(Path(__file__).with_name("stored") / "0.2/society.db", tmp_path)
    leader, guest = Society(scripted()[0], path=path).people
    assert (leader.friends, leader.memory[0], guest.tools) == (
        ("Añn",),
        "User said: Get ready.",
        ("double", "sandbox"),
    )
    assert guest.code == {"double": "def run(text):\n    return int(text) * 2"}


def test_the_workflows_of_a_map_job_are_found_again(tmp_path):
    shutil.copy(
        Path(__file__).with_name("stored") / "0.2/workflows.json", tmp_path / ".out.csv.workflows.json"
    )
    sent = SentRows(tmp_path / "out.csv")
    assert (list(sent.ids()), sent.flags["--prompt"]) == ([f"{sent.job}-0"], "{{ text }}")


def test_a_partly_collected_map_job_is_still_known_to_be_from_release_0_2(tmp_path):
    stored = json.loads((Path(__file__).with_name("stored") / "0.2/workflows.json").read_text())
    (tmp_path / ".out.csv.workflows.json").write_text(json.dumps(stored | {"end": 2}))
    SentRows(tmp_path / "out.csv").collected_first()
    sent = SentRows(tmp_path / "out.csv")
    assert (sent.ids(), sent.is_old) == ([f"{sent.job}-1"], True)


async def test_a_stored_payload_is_read(tmp_path):
    store = PayloadStore(shutil.copy(Path(__file__).with_name("stored") / "0.2/payloads.db", tmp_path))
    claim = {
        "version": "1",
        "workflow": "default/w",
        "index": "3a8b50eb8b5d8a0127282f48cdbc4e9c4c5f5b8f631c78ba907157d963832b7f",
    }
    [payload] = await store.retrieve(StorageDriverRetrieveContext(), [StorageDriverClaim(claim)])
    await store.aclose()
    assert decode(RawValue(payload)) == ({"client": "main"}, [{"role": "user", "text": "Café?"}])


@pytest.mark.integration
async def test_a_payload_in_redis_is_read(stored_0_2, redis_url):
    import redis

    with redis.Redis.from_url(redis_url) as server:
        for key, pieces in json.loads((stored_0_2 / "redis-payloads.json").read_text()).items():
            server.hset(
                key, mapping={bytes.fromhex(name): bytes.fromhex(data) for name, data in pieces.items()}
            )
    store = PayloadStore(redis_url)
    claim = {
        "version": "1",
        "workflow": "default/w",
        "index": "9012a957b508cde86c63ae86fc480e60859e899557bddf8b374fcf6c5b4e537b",
    }
    [payload] = await store.retrieve(StorageDriverRetrieveContext(), [StorageDriverClaim(claim)])
    await store.aclose()
    assert decode(RawValue(payload)) == ({"client": "main"}, [{"role": "user", "text": "Café?"}])
