"""Files as release 0.3.0 wrote them. Never rewrite one: for a new version of a format, add a folder."""

import json
import shutil
import sqlite3
import time
from contextlib import closing

import openpyxl
import psycopg
import pytest
import redis
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from agency import (
    Attachment,
    Budget,
    BudgetError,
    Cached,
    Conversations,
    DiskCache,
    Log,
    Message,
    Paused,
    Quota,
    RateLimiting,
    Recordings,
    Spent,
    ToolCall,
    Usage,
    spending,
)
from agency.cli._main import parse_arguments
from agency.cli._map.workflow import MapRows
from agency.cli._places import task_table
from agency.cli._web.chats import open_chats
from agency.providers import OpenAI
from agency.systems import Microagents, TaskLoop
from agency.tables._sent import SentRows
from agency.temporal import AgencyPlugin
from agency.testing import ScriptedClient

from support.changed_app import Changed
from support.commands import run_agency
from support.durable_app import Recorded
from support.helpers import ROOT, ask, calling, texts, until
from support.servers import SHARED_STORES
from support.stored_shop import TERMS, budgeted_batches, shop
from support.systems import Words, filled, prompts, scripted
from support.workflows import RUNNER

NOWHERE = "http://127.0.0.1:9/v1"  # It is part of the stored keys, and is never called.
PICTURE = Attachment(b"\x89PNG", "image/png")
MARCH_2031 = 1930262400.0
REST_OF_THE_TURN = ["Both are made.", calling("read_result", "c6", id="ba7c5d25", find="Clause 50."), "Done."]


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/stored/0.3", tmp_path / "0.3")


def restored(kind, file, request):
    """Return the store that has a file's data: the file, or a server that has been given its dump."""
    if kind == "redis":
        with redis.Redis.from_url(url := request.getfixturevalue("redis_url")) as server:
            server.mset(json.loads(file.with_name("redis.json").read_bytes()))
        return url
    if kind == "postgres":
        with psycopg.connect(url := request.getfixturevalue("postgres_url")) as server:
            server.execute(file.with_name("postgres.sql").read_text(encoding="utf-8"))
        return url
    return file


def check_all_messages(messages):
    assert texts(messages[:2]) == ["Hi! " * 250, "Hello."]
    assert (len(messages), messages[2]) == (10, Message("user", "Café ☕?", attachments=[PICTURE]))


async def finish_the_refunds(agent, client, refunded):
    """The clerk has made one refund, and waits for the approval of another."""
    assert texts(agent.messages[:2]) == ["Earlier in this conversation:\nTwo greetings.", "Refund me."]
    assert (len(agent.messages), agent.active) == (7, "billing")
    assert list(agent.awaiting) == [ToolCall("c3.clerk.c5", "refund", '{"euros": 7}')]
    with pytest.raises(Paused):
        await agent.respond()
    assert await agent.respond(decisions={"c3.clerk.c5": True}) == "Done."
    assert texts(client.requests[0].messages) == [
        "Refund 5 € and 7 €.",
        "",
        "Refunded 5 €.",
        "",
        "Refunded 7 €.",
    ]
    assert (refunded, prompts(client)[-1]) == ([7], "offset=540: Clause 50.")


async def keep_all(messages, config):
    """A memory. An agent that has one goes on from what the stored memory had left."""
    return messages


async def test_a_history_of_version_3(stored):
    whole = shop(ScriptedClient(), [])
    whole.load(stored / "history.json")
    check_all_messages(whole.messages)
    client, refunded = ScriptedClient(*REST_OF_THE_TURN), []
    agent = shop(client, refunded, memory=keep_all)
    agent.load(stored / "history.json")
    await finish_the_refunds(agent, client, refunded)


@pytest.mark.parametrize("kind", ["file", pytest.param("postgres", marks=pytest.mark.integration)])
async def test_conversations(stored, kind, request):
    client, refunded = ScriptedClient(*REST_OF_THE_TURN), []
    async with Conversations(restored(kind, stored / "conversations.db", request)) as conversations:
        [listed] = await conversations.list(user="añn")
        assert (listed.id, listed.title[:7]) == ("c1", "Hi! Hi!")
        assert texts(await conversations.messages("c1", user="bob")) == ["Open?", "Yes."]
        check_all_messages(await conversations.messages("c1", user="añn"))
        async with conversations.open(shop(client, refunded, memory=keep_all), "c1", user="añn") as agent:
            await finish_the_refunds(agent, client, refunded)


@pytest.mark.parametrize("kind", SHARED_STORES)
async def test_a_budget_whose_sharer_died_with_a_call_in_flight(stored, kind, request):
    store = restored(kind, stored / "limits.db", request)
    assert (await spending(store))["all"] == Spent(calls=2, tokens=65, usd=0)
    async with Budget(ScriptedClient("ok"), calls=3, store=store, name="all") as budget:
        await budget.complete(ask())
        with pytest.raises(BudgetError):
            await budget.complete(ask())


async def test_a_monthly_budget_is_spent_until_its_month_ends(stored, monkeypatch):
    store = stored / "limits.db"
    monkeypatch.setattr(time, "time", lambda: MARCH_2031)
    async with Budget(ScriptedClient("ok"), calls=1, period="month", store=store, name="monthly") as budget:
        with pytest.raises(BudgetError):
            await budget.complete(ask())
        monkeypatch.setattr(time, "time", lambda: MARCH_2031 + 31 * 86400)
        assert (await budget.complete(ask())).message.text == "ok"


async def test_a_quota_still_counts_the_call_in_its_window(stored, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: MARCH_2031)
    quota = Quota(requests=2, per=3600, store=stored / "limits.db")
    async with RateLimiting(ScriptedClient("ok"), quota=quota) as client:
        await client.complete(ask())
    await quota.aclose()
    with closing(sqlite3.connect(stored / "limits.db")) as database:
        [(document,)] = database.execute("SELECT document FROM ledger WHERE key LIKE 'quota:%'")
    [(_, requests, _)] = json.loads(document)["state"]["slots"].values()
    assert requests == 2


async def test_a_batch_line_is_found_by_its_alias_and_settles_its_reservation(stored):
    async with budgeted_batches(stored) as budget:
        assert budget.spent == Spent(calls=4, tokens=1022, usd=0)
        reply = await budget.complete(ask("Café?", max_tokens=1000))
    assert (reply.message.text, reply.fallback) == ("re: Café?", True)
    assert budget.spent == Spent(calls=4, tokens=30, usd=0)


async def test_a_log(stored):
    async with Log(stored / "log.db") as log:
        failed, answered = await log.turns()
        calls = await log.calls(answered.id)
        assert (failed.agent, failed.outcome, "401" in failed.error) == ("other", "failed", True)
        assert (answered.user, answered.conversation, answered.usage) == ("añn", "c1", Usage(40, 20))
        assert answered.usd == pytest.approx(80e-6)
        assert [call.record.agent for call in calls] == ["triage", "billing", "billing", "clerk", "billing"]
        assert ("503" in calls[1].error, calls[-1].reply.message.text) == (True, "Nothing is due.")
        assert calls[-1].body["messages"][0]["content"] == f"Café ☕? {TERMS}"
        await log.delete(user="añn")
        assert await log.turns() == [failed]


async def test_a_recording_with_the_new_fields(stored):
    provider = OpenAI(base_url=NOWHERE, model="m", params={"top_p": 1})
    async with Cached(provider, Recordings(stored / "recordings"), replay_only=True) as client:
        reply = await client.complete(ask("Draw."))
    assert (reply.message.attachments, reply.usage) == ((PICTURE,), Usage(7, 9, image_tokens=8))


async def test_a_tenant_s_cache_entry(stored):
    provider = OpenAI(base_url=NOWHERE, model="m", api_key="none", headers={"X-Team": "a"})
    async with Cached(provider, DiskCache(stored / "disk"), replay_only=True) as client:
        assert (await client.complete(ask("Draw."))).message.text == "Drawn."


async def test_a_fresh_run_of_a_task_loop_resumes_inside_its_second_task(stored):
    agent, client = scripted("Bought too.", filled(lacking="", met=True, tasks=[], deliverable=[2]))
    loop = TaskLoop(agent, path=stored / "systems.db", embedder=Words(size=16))
    assert await loop.answer("Picnic") == "Old answer."
    assert (await loop.run("Picnic")).answer == "Bought too."
    resumed, review = ("\n".join(texts(request.messages)) for request in client.requests)
    assert ("juice: 3 €" in resumed, "bread: 3 €" in review) == (True, True)


async def test_an_objective_still_belongs_to_its_first_workspace(stored):
    path = str(stored / "places.db")
    names = [await task_table(path, "tasks", "Picnic", [stored / name], []) for name in ("second", "first")]
    assert names == ["tasks-fad937724c3c", "tasks"]


async def test_a_microagent_s_code(stored):
    team = Microagents(scripted()[0], path=stored / "systems.db", embedder=Words(size=16), starters=False)
    [agent] = await team.agents()
    assert (agent.purpose, agent.code) == ("Multiply", "a, b = 6, 7\nprint(a * b)")


@pytest.mark.slow
async def test_the_web_page_s_approval_still_waits(stored, server, monkeypatch):
    monkeypatch.chdir(stored / "web")
    server.add("Paid.")
    words = ["web", "--model", "openai:m", "--base-url", server.url, "--tools", "bash", "--real-machine"]
    waiting, other = "a" * 16, "b" * 16
    async with open_chats(parse_arguments(words), stored / "web") as chats:
        assert {listed.id for listed in await chats.latest(9)} == {waiting, other}
        assert [entry.text for entry in (await chats.find(other)).entries[:2]] == ["Hi", "Hello."]
        entries = (await chats.find(waiting)).entries
        assert [entry.kind for entry in entries] == ["you", "agent", "record", "you", "approval"]
        await chats.decide(waiting, 4, True)
        await until(lambda: waiting not in chats.runs)
    sent = [message["content"] for message in server.requests[0].body["messages"]]
    assert (sent[:3], sent[-1].strip()) == (["Café?", "Un café.", "Pay."], "paid")


def run_map(folder, rows, out, *flags, url=NOWHERE):
    (folder / "in.csv").write_text(f"text,model\n{rows}", encoding="utf-8")
    model = ["--model", "openai:m", "--base-url", url]
    return run_agency("map", "in.csv", "--prompt", "Say {{ text }}", "--out", out, *model, *flags, cwd=folder)


@pytest.mark.slow
def test_a_row_that_comes_back_to_a_map_job_has_its_answer(stored, server):
    before = (stored / "map/out.csv").read_text(encoding="utf-8")
    result = run_map(stored / "map", "Café?,A1\nTea?,B2\nGone?,C3\n", "out.csv", url=server.url)
    after = (stored / "map/out.csv").read_text(encoding="utf-8")
    assert (result.returncode, server.requests) == (0, [])
    assert after.startswith(f'{before}"Gone?","C3","3","re: Say Gone?"')
    assert not list(stored.glob("map/out.old-*"))  # By its checksum, nobody has edited the output.


@pytest.mark.slow
def test_a_killed_map_job_keeps_the_answer_in_its_journal(stored, server):
    server.add("Later.")
    assert run_map(stored / "map", "Café?,A1\nTea?,B2\n", "out.xlsx", url=server.url).returncode == 0
    header, *rows = openpyxl.load_workbook(stored / "map/out.xlsx").active.values
    assert [row[header.index("value")] for row in rows] == ["re: Say Café?", "Later."]


@pytest.mark.slow
def test_a_map_job_remembers_where_its_batches_are(stored, server):
    result = run_map(stored / "map", "Café?,A1\nTea?,B2\n", "batched.csv", "--batch", url=server.url)
    assert (result.returncode, server.requests) == (1, [])
    assert f"Go back to '{NOWHERE}'" in result.stderr


def test_the_workflows_of_a_map_job_are_found_again(stored):
    sent = SentRows(stored / "map/sent.csv")
    assert (sent.ids(), sent.is_old) == (["agency-map-0dbf4a7dac1ab385-0"], False)
    assert sent.flags["--prompt"] == "Say {{ text }}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "workflow"), [("workflow", Recorded), ("changed-workflow", Changed), ("map-workflow", MapRows)]
)
async def test_a_run_on_temporal_replays(stored, name, workflow):
    history = WorkflowHistory.from_json(name, (stored / f"{name}.json").read_text(encoding="utf-8"))
    replayer = Replayer(workflows=[workflow], workflow_runner=RUNNER, plugins=[AgencyPlugin()])
    assert (await replayer.replay_workflow(history)).replay_failure is None
