"""What the page's server stores and keeps in memory. These tests need no process of their own."""

import asyncio
import gc
import json
import shutil
import sqlite3
import threading
import weakref
from contextlib import closing
from functools import partial

import httpx
import pytest

from agency import AgencyError, Agent, Conversations, FormatError, Log, Message, Tool
from agency._conversations.tables import SqliteTables
from agency._storage.database import Database
from agency.cli._main import parse_arguments
from agency.cli._web.app import make_app
from agency.cli._web.chats import open_chats
from agency.cli._web.conversation import Conversation
from agency.cli._web.guard import Guard
from agency.cli._web.store import Store
from agency.testing import ScriptedClient

from support.helpers import PATIENCE, ROOT, calling, until
from support.replies import IMAGE

pytestmark = pytest.mark.slow

A, B, C = "a" * 16, "b" * 16, "c" * 16


@pytest.fixture
def start(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = ["web", "--model", "openai:m", "--base-url", server.url]
    return lambda *more: open_chats(parse_arguments([*words, *more]), tmp_path)


async def ask(chats, id, text, system=None):
    await chats.send(id, text[:20], text, [], system)
    if run := chats.runs.get(id):
        await run.ended


def sql(folder, statement, *values):
    with closing(sqlite3.connect(folder / "conversations.db", isolation_level=None)) as database:
        return database.execute(statement, values).fetchall()


def add_in_version_1(folder, id, system, history):
    sql(folder, "INSERT INTO conversations SELECT ?, ?, title, state FROM conversations LIMIT 1", id, system)
    sql(folder, "INSERT INTO histories VALUES (?, ?)", id, json.dumps(history))


@pytest.fixture
def released(tmp_path):
    shutil.copy(ROOT / "tests/stored/0.2/conversations.db", tmp_path)


@pytest.mark.usefixtures("released")
async def test_conversations_stored_by_release_0_2_open_and_go_on(server, start, tmp_path):
    server.add("Yes.")
    async with start() as chats:
        conversation = await chats.find(A)
        assert [entry.text for entry in conversation.entries[:2]] == ["Café?", "Un café."]
        assert (str(conversation.spent), list(conversation.board.cards)) == ("10 tokens in, 5 out", ["agent"])
        await ask(chats, A, "Sure?")
    assert [each["content"] for each in server.requests[0].body["messages"]] == ["Café?", "Un café.", "Sure?"]
    async with start(), Conversations(tmp_path / "conversations.db") as conversations:
        assert len(await conversations.messages(A)) == 4  # The second start has moved nothing again.


@pytest.mark.usefixtures("released")
@pytest.mark.parametrize("failing_step", range(1, 7))
async def test_a_migration_that_is_cut_short_is_finished_by_the_next(
    start, tmp_path, monkeypatch, failing_step
):
    killed = [Message("user", "Pay.", attachments=[IMAGE]), Message("assistant", tool_calls=[calling("pay")])]
    add_in_version_1(tmp_path, B, "ReAct", [message.to_dict() for message in killed])
    add_in_version_1(tmp_path, C, "Microagents", ["User: Hi"])
    steps, delete = [], Conversations.delete

    def step():
        steps.append(None)
        if len(steps) >= failing_step:  # Nothing works after the cut, so a lease stays taken.
            raise AgencyError("The power is off.")

    def between_steps(work):
        def cut_short(*arguments):
            result = work(*arguments)
            step()
            return result

        return cut_short

    async def delete_and_step(*arguments):
        await delete(*arguments)
        step()

    with monkeypatch.context() as patch:
        patch.setattr(Conversations, "delete", delete_and_step)
        patch.setattr(SqliteTables, "claim", between_steps(SqliteTables.claim))
        patch.setattr(SqliteTables, "write", between_steps(SqliteTables.write))
        with pytest.raises(AgencyError, match="power"):
            await start().__aenter__()
    with pytest.raises(FormatError):  # Release 0.2 would find some histories missing.
        Database(tmp_path / "conversations.db", "web", 1, "")

    async with start() as chats:
        conversations = chats.systems.histories.conversations
        assert [message.text for message in await conversations.messages(A)] == ["Café?", "Un café."]
        *moved, result = await conversations.messages(B)
        assert (moved, "may have taken effect" in result.text) == (killed, True)
        assert (await chats.find(C)).history == ["User: Hi"]
        assert [each.id for each in await chats.latest(9)] == [C, B, A]


@pytest.mark.usefixtures("released")
async def test_a_run_that_was_killed_in_release_0_2_keeps_its_reply_and_its_steering(server, start, tmp_path):
    add_in_version_1(tmp_path, B, "Agent", [Message("user", "Tell.").to_dict()])
    sql(tmp_path, "UPDATE conversations SET state = json_set(state, '$.is_running', 1) WHERE id = ?", B)
    for number, (kind, text) in enumerate([("you", "Tell."), ("agent", "Once"), ("you", "In French.")]):
        entry = {"kind": kind, "text": text, "is_open": kind == "agent", "version": number + 1}
        sql(tmp_path, "INSERT INTO entries VALUES (?, ?, ?)", B, number, json.dumps(entry))
    server.add("Il était.")
    async with start() as chats:
        await ask(chats, B, "Well?")
    sent = [each["content"] for each in server.requests[0].body["messages"]]
    assert sent == ["Tell.", "Once", "In French.\n\nWell?"]


@pytest.mark.usefixtures("released")
async def test_one_damaged_history_does_not_keep_the_others_from_opening(start, tmp_path, capsys):
    add_in_version_1(tmp_path, B, "Agent", [{"role": "nobody"}])
    async with start() as chats:
        assert len(await chats.systems.histories.conversations.messages(A)) == 2
    assert f"{B} is damaged" in capsys.readouterr().err
    assert "nobody" in str(sql(tmp_path, "SELECT history FROM histories"))


@pytest.mark.usefixtures("released")
async def test_a_deleted_conversation_leaves_no_text_on_disk(server, start, tmp_path, monkeypatch):
    connect = sqlite3.connect

    def connect_as_other_builds_do(*arguments, **options):
        database = connect(*arguments, **options)
        database.execute("PRAGMA secure_delete = OFF")
        return database

    def on_disk():
        return b"Secret." in b"".join(path.read_bytes() for path in tmp_path.glob("conversations.db*"))

    monkeypatch.setattr(sqlite3, "connect", connect_as_other_builds_do)
    sql(tmp_path, "INSERT INTO histories VALUES (?, ?)", C, "Secret. " * 50_000)
    sql(tmp_path, "DELETE FROM histories WHERE conversation = ?", C)
    server.add("Noted.", "Yes.")
    async with start() as chats:
        await ask(chats, B, "Secret. " * 5000, "Agent")
        await ask(chats, B, "Sure?")
        await chats.delete(B)
        assert not on_disk()  # The server still runs, and could be killed.


@pytest.mark.parametrize("system", ["Agent", "ReAct"])
async def test_a_deleted_conversation_is_erased_from_the_log(server, start, system):
    server.add("Kept.", "Final Answer: Noted.")
    async with start("--log", "turns.db") as chats:
        await ask(chats, B, "Hello.", "Agent")
        await ask(chats, C, "Secret.", system)
        await chats.delete(C)
        async with Log("turns.db") as log:
            assert [turn.conversation for turn in await log.turns()] == [B]


@pytest.fixture
def approve_payment(monkeypatch):
    """Give the page an agent that calls `pay`. Return a function that gets that call approved."""

    def prepare(pay):
        tool = Tool.from_function(pay, description="Pay.", needs_approval=True)
        agent = Agent("clerk", client=ScriptedClient(calling("pay"), default="Done."), tools=[tool])
        monkeypatch.setattr("agency.cli._own_agent.make_agent", lambda *_: agent)
        return approve

    async def approve(chats):
        await chats.send(A, "key", "Pay.", [], "Agent")
        run = chats.runs[A]
        await until(lambda: run.needs_user)
        await chats.decide(A, 1, True)
        return run

    return prepare


async def test_an_approval_is_stored_before_its_tool_starts(start, approve_payment, tmp_path, monkeypatch):
    stored, write = [], Database.write

    async def write_late(*arguments):
        await asyncio.sleep(0.1)
        return await write(*arguments)

    async def pay():
        stored.extend(sql(tmp_path, "SELECT json_extract(entry, '$.mark') FROM entries WHERE number = 1"))

    monkeypatch.setattr(Database, "write", write_late)
    approve = approve_payment(pay)
    async with start() as chats:
        await (await approve(chats)).ended
    assert stored == [("approved",)]


async def test_a_deletion_that_waits_for_a_tool_holds_up_no_other_chat(start, approve_payment):
    has_started, may_end = asyncio.Event(), asyncio.Event()

    async def pay():
        has_started.set()
        await may_end.wait()

    approve = approve_payment(pay)
    async with start() as chats:
        run = await approve(chats)
        await has_started.wait()
        deletion = asyncio.create_task(chats.delete(A))
        await until(lambda: run._stopped_as)
        try:
            await asyncio.wait_for(ask(chats, B, "Hello.", "Agent"), PATIENCE)
            assert not deletion.done()
        finally:
            may_end.set()
        await deletion
        assert [each.id for each in await chats.latest(9)] == [B]


async def test_only_the_latest_and_the_unstored_conversations_stay_in_memory(server, start, monkeypatch):
    async def fail(*_):
        raise AgencyError("The disk is full.")

    async def answer_when(event, text, _request):
        await until(event.is_set)
        return text

    held = []
    async with start() as chats:
        for number in range(12):
            may_answer = threading.Event()  # Otherwise the run could end before `send` returns.
            server.add(partial(answer_when, may_answer, f"Answer {number}."))
            await chats.send(str(number), "key", "Hello.", [], "Agent")
            run = chats.runs[str(number)]
            held.append(weakref.ref(run.conversation))
            with monkeypatch.context() as patch:
                if number == 0:
                    patch.setattr(Database, "write", fail)
                may_answer.set()
                await run.ended
        gc.collect()
        assert [number for number, reference in enumerate(held) if reference()] == [0, 7, 8, 9, 10, 11]
        answers = [each for each in gc.get_objects() if type(each) is Message and "Answer " in each.text]
        assert len(answers) <= 1
        for number in range(12):
            assert (await chats.find(str(number))).entries[1].text == f"Answer {number}."


async def test_a_poll_stays_small_beside_1000_conversations(start, tmp_path):
    store = Store(tmp_path / "conversations.db")
    for number in range(1000):
        await store.save(Conversation(f"{number:016x}", "Agent", "word " * 16, updated=number + 1))
    await store.aclose()
    async with start() as chats:
        transport = httpx.ASGITransport(make_app(chats, Guard("127.0.0.1", 1, "t")))
        async with httpx.AsyncClient(transport=transport, cookies={"agency-1": "t"}) as page:
            first = await page.get("http://127.0.0.1/api/state")
            second = await page.get(f"http://127.0.0.1/api/state?seen={first.json()['digest']}")
    assert (first.text.count("<time"), len(first.content) < 12_000, len(second.content) < 100) == (
        30,
        True,
        True,
    )
