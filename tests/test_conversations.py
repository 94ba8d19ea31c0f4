"""Conversations in a database: what is stored, who may write, and what a failure leaves."""

import asyncio
import random
import threading
from contextlib import nullcontext, suppress
from dataclasses import replace

import psycopg
import pytest

from agency import (
    AgencyError,
    Agent,
    AuthError,
    BufferMemory,
    BusyError,
    CompactingMemory,
    Conversations,
    Decline,
    FormatError,
    Message,
    OutputError,
    Paused,
    Price,
    SummarizerMemory,
    TokenBufferMemory,
    Tool,
    TransientError,
    VectorMemory,
)
from agency._conversations.database import Database, _Queue
from agency.testing import ScriptedClient

from support.helpers import LONG, calling, forever, provider, said, skip_ahead, texts, timing_out, until
from support.replies import IMAGE
from support.servers import postgres_server


@pytest.fixture
async def chats(database):
    async with Conversations(database, lease=LONG) as conversations:
        yield conversations


@pytest.fixture
async def other(database):
    """The same database, as another worker has it."""
    async with Conversations(database, lease=LONG) as conversations:
        yield conversations


@pytest.fixture
def traffic(monkeypatch):
    """Counts the characters of the messages and states that are written, and the rows that are read."""
    counts, write, query = {"written": 0, "read": 0}, Database.write, Database.query

    async def counted_write(self, change):
        counts["written"] += len(change.state or "") + sum(len(row[-1]) for row in change.written)
        return await write(self, change)

    async def counted_query(self, *arguments):
        counts["read"] += len(rows := await query(self, *arguments))
        return rows

    monkeypatch.setattr(Database, "write", counted_write)
    monkeypatch.setattr(Database, "query", counted_query)
    return counts


def clerk(*steps, default="ok", **options):
    agent = Agent("clerk", client=ScriptedClient(*steps, default=default), **options)
    agent.system("Be brief.")
    return agent


def last_sent(agent):
    return texts(agent.config.client.requests[-1].messages)


async def say(chats, agent, *parts, id="c", user="", **options):
    async with chats.open(agent, id, user=user) as opened:
        if parts:
            opened.listen(*parts)
        return await opened.respond(**options)


async def let_the_lease_expire(chats):
    await chats._database.query("UPDATE agency_conversations SET expires = 1")


def look():
    """Look."""
    return "A result of some length. " * 8


def refunds(made):
    return Tool.from_function(lambda: made.append(1), name="refund", needs_approval=True)


async def test_another_worker_goes_on_with_the_messages_after_the_agent_s_own(chats, other):
    await say(chats, clerk("A vase."), "What is this?", IMAGE)
    newer = Agent("clerk", client=ScriptedClient("Old."), messages=[Message("system", "Be kind.")])
    assert await say(other, newer, "How old?") == "Old."
    assert last_sent(newer) == ["Be kind.", "What is this?", "A vase.", "How old?"]
    stored = await chats.messages("c")
    assert (texts(stored), stored[0].attachments) == (
        ["What is this?", "A vase.", "How old?", "Old."],
        (IMAGE,),
    )
    assert len(newer.messages) == 1


async def test_a_deleted_conversation_leaves_no_text_in_sqlites_files(tmp_path):
    async with Conversations(tmp_path / "chats.db") as chats:
        async with chats.open(clerk(), "c") as agent:
            agent.listen("A secret.")
        await chats.delete("c")
        assert [path.name for path in tmp_path.glob("chats.db*") if b"A secret." in path.read_bytes()] == []


async def test_users_with_one_id_share_nothing(chats):
    async with chats.open(clerk(), "c", user="a") as first, chats.open(clerk(), "c", user="b") as second:
        first.listen("A secret.")
        assert (first.config.conversation, second.config.conversation) == ("c", "c")
        assert first.config.branch != second.config.branch
    await chats.delete("c", user="b")
    assert (await chats.messages("c", user="b"), await chats.list(user="b"), await chats.list()) == (
        [],
        [],
        [],
    )
    async with chats.open(clerk(), "c", user="a") as again:
        assert (again.config.branch, again.messages[-1].text) == (first.config.branch, "A secret.")
    await chats.delete("c", user="a")
    async with chats.open(clerk(), "c", user="a") as anew:
        assert (anew.config.branch != first.config.branch, len(anew.messages)) == (True, 1)
    assert await chats._database.query("SELECT key FROM agency_conversations") == []
    assert await chats._database.query("SELECT part FROM agency_messages") == []


async def test_the_list_has_the_newest_first_and_pages_lose_none(chats, server):
    server.add(*["ok"] * 31)
    async with provider("openai-chat", server.url, prices={"m": Price(input=1e5, output=0)}) as client:
        agent = Agent("a", client=client)
        await asyncio.gather(*(say(chats, agent, f"Question\n\0{n}", id=str(n)) for n in range(30)))
        await say(chats, agent, "Another.", id="7")
    async with chats.open(agent, "3"):
        pass
    listed = await chats.list(limit=7)
    while page := await chats.list(limit=7, before=listed[-1].updated):
        listed += page
    assert sorted(int(entry.id) for entry in listed) == list(range(30))
    assert (listed[0].id, listed[0].title, listed[0].usd, listed[1].usd) == ("7", "Question 7", 2.0, 1.0)


async def test_of_twenty_racing_approvals_one_makes_a_refund(chats, other):
    made = []
    agent = clerk(calling("refund"), tools=[refunds(made)])
    with pytest.raises(Paused):
        await say(chats, agent, "Refund me.")
    racing = [say(worker, agent, decisions={"c1": True}) for worker in (chats, other) * 10]
    outcomes = await asyncio.gather(*racing, return_exceptions=True)
    assert (made, outcomes.count("ok")) == ([1], 1)
    assert {type(outcome) for outcome in outcomes} <= {str, BusyError, ValueError}


@pytest.mark.slow
async def test_a_lease_renews_itself(database, other):
    async def expiry():
        return (await other._database.query("SELECT expires FROM agency_conversations"))[0][0]

    async with Conversations(database, lease=0.3) as chats, chats.open(clerk(), "c"):
        seen = {await expiry()}
        async with asyncio.timeout(LONG):
            while len(seen) < 3:
                await asyncio.sleep(0.02)
                seen.add(await expiry())


async def test_a_holder_that_has_lost_its_lease_writes_nothing_and_starts_no_tool(chats, other):
    ran = []

    async def while_frozen(_):
        await let_the_lease_expire(chats)
        async with other._hold(clerk(), "c", "") as holder:
            assert (holder.is_interrupted, holder.agent.unfinished) == (True, True)
            await holder.agent.respond()
        return calling("act")

    agent = clerk(while_frozen, tools=[Tool.from_function(lambda: ran.append(1), name="act")])
    with pytest.raises(BusyError, match="another worker"):
        await say(chats, agent, "Act.")
    assert (ran, texts(await chats.messages("c"))) == ([], ["Act.", "ok"])
    async with other._hold(clerk(), "c", "") as holder:
        assert not holder.is_interrupted


async def test_a_late_result_is_dropped_and_repeating_the_call_needs_a_new_approval(chats, other):
    async def refund():
        await let_the_lease_expire(chats)
        with pytest.raises(Paused):
            await say(other, agent)
        return "Late."

    agent = clerk(default=calling("refund"), tools=[Tool.from_function(refund, needs_approval=True)])
    with pytest.raises(Paused):
        await say(chats, agent, "Refund me.")
    with pytest.raises(BusyError):
        await say(chats, agent, decisions={"c1": True})
    assert "may have taken effect" in (await chats.messages("c"))[2].text
    with pytest.raises(ValueError, match="c1"):
        await say(chats, agent, decisions={"c1": True})


async def test_after_the_block_the_agent_takes_no_turn_and_no_option_turns_saving_off(chats, tmp_path):
    seen = []
    async with chats.open(clerk(), "c") as agent:
        agent.listen("Hi")
        await agent.respond(checkpoint=seen.append)
        assert (seen, len(await chats.messages("c"))) == ([agent], 2)
        agent.save(tmp_path / "copy.json")
        with pytest.raises(ValueError, match="cannot load"):
            agent.load(tmp_path / "copy.json")
    agent.listen("Again")
    with pytest.raises(BusyError, match="closed"):
        await agent.respond()
    assert (await agent.fork().respond(), len(await chats.messages("c"))) == ("ok", 2)


async def test_a_question_and_steering_are_stored_while_the_model_works(chats):
    async with chats.open(clerk(forever), "c") as agent:
        agent.listen("Hi")
        turn = asyncio.create_task(agent.respond())
        await until(lambda: agent.config.client.requests)
        assert texts(await chats.messages("c")) == ["Hi"]
        await asyncio.to_thread(agent.steer, "In French.")
        async with asyncio.timeout(LONG / 4):  # Sooner than a renewal.
            while len(await chats.messages("c")) < 2:
                await asyncio.sleep(0.01)
        turn.cancel()
        with suppress(asyncio.CancelledError):
            await turn
    await say(chats, later := clerk())
    assert last_sent(later) == ["Be brief.", "Hi", "In French."]


@pytest.mark.parametrize("steps", range(12))
async def test_a_cancellation_at_any_moment_frees_the_conversation(chats, steps):
    task = asyncio.create_task(say(chats, clerk(calling("look"), tools=[look]), "Hi"))
    for _ in range(steps):
        await chats.list()
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task
    assert await say(chats, clerk(), "Again") == "ok"


@pytest.mark.parametrize("memory", [None, BufferMemory(4)])
@pytest.mark.parametrize("has_examples", [False, True])
async def test_a_handoff_and_a_paused_helper_survive(chats, memory, has_examples):
    made = []
    payer = Agent("payer", client=ScriptedClient(calling("refund"), "Paid."), tools=[refunds(made)])
    billing = Agent("billing", client=ScriptedClient(*"abc", calling("payer", message="Pay."), "Done."))
    front = clerk(calling("billing"), memory=memory)
    front = front.fork(tools=[billing.fork(tools=[payer.as_tool("Pays.")]).as_handoff("Money.")])
    if has_examples:
        front.append(Message("user", "An example."), Message("assistant", "Its answer."))
    assert [await say(chats, front, text) for text in "123"] == ["a", "b", "c"]
    with pytest.raises(Paused):
        await say(chats, front, "Refund me.")
    async with chats.open(front, "c") as agent:
        assert texts(agent.messages).count("An example.") == has_examples
        [call] = agent.awaiting
        assert (await chats.messages("c"))[-1] == agent.messages[-1]
        assert (agent.active, await agent.respond(decisions={call.id: True}), made) == (
            "billing",
            "Done.",
            [1],
        )
    assert await chats._database.query("SELECT part FROM agency_messages WHERE part LIKE '/' || ?", "%") == []


async def test_a_cut_reply_is_replaced_in_the_next_request(chats):
    with pytest.raises(OutputError):
        await say(chats, clerk(said("It was the", finish="length")), "Tell me.")
    await say(chats, clerk("Whole."))
    assert texts(await chats.messages("c")) == ["Tell me.", "Whole."]


async def test_a_question_that_failed_in_a_later_block_is_no_part_of_the_next_question(chats):
    async with chats.open(clerk(), "c") as agent:
        agent.listen("One.")
    with pytest.raises(AuthError):
        await say(chats, clerk(AuthError))
    async with chats.open(clerk(), "c") as agent:
        agent.listen("Another.")
        assert agent._state.question.length == 1


async def test_conversations_whose_write_fails_together_each_get_their_own_error(chats):
    def fail(*_):
        raise TransientError("The database is away.")

    may_go_on, queue = threading.Event(), _Queue(chats._database._writer, fail)
    chats._database._writer.submit(lambda _: may_go_on.wait())
    asyncio.get_running_loop().call_later(0, may_go_on.set)
    first, second = await asyncio.gather(queue.run(1), queue.run(2), return_exceptions=True)
    first.add_note("About one user.")
    assert (type(second), hasattr(second, "__notes__")) == (TransientError, False)


async def test_a_save_in_the_background_is_not_put_off_by_a_busy_loop_and_is_not_made_twice(chats):
    async with chats._hold(clerk(), "c", "") as holder:
        for _ in range(4):
            holder.agent.listen("Hi")
            skip_ahead(1)
            await asyncio.sleep(0)
        earlier = holder._renewal
        assert earlier is not None
        holder.agent.listen("Last.")
        await holder.save()
        revision = holder._revision
        await until(lambda: holder._renewal is not earlier and holder._renewal.done())
        assert holder._revision == revision


def looking(steps):
    calls = [calling("look", f"c{n}") for n in range(steps)]
    return lambda request: (calls.pop() if calls else "Done.") if request.tools else "Notes."


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "buffer", "compacting", "helper"])
async def test_ten_times_the_steps_write_about_ten_times_as_much(chats, traffic, kind):
    written = []
    for steps in (20, 200):
        memory = {"buffer": BufferMemory(10), "compacting": CompactingMemory(600)}.get(kind)
        agent = clerk(default=looking(steps), tools=[look], max_steps=300, memory=memory)
        if kind == "helper":
            agent = clerk(calling("clerk", message="Look."), tools=[agent.as_tool("Looks.")])
        traffic["written"] = 0
        await say(chats, agent, "Look.", id=str(steps))
        written.append(traffic["written"])
    assert written[1] < 13 * written[0]


async def test_opening_reads_only_the_working_history_and_pays_for_no_summary_again(chats, traffic):
    agent = clerk(default="An answer. " * 10, memory=SummarizerMemory(400))
    for number in range(30):
        await say(chats, agent, f"Question {number}.")
    traffic["read"], asked = 0, len(agent.config.client.requests)
    async with chats.open(agent, "c") as opened:
        assert traffic["read"] == len(opened.messages) - 1 < 20
        assert [message.origin for message in opened.messages].count("summary") == 1
    assert asked < 40
    async with chats.open(clerk(), "c") as with_no_memory:
        assert list(with_no_memory.messages[1:]) == await chats.messages("c")
        assert len(with_no_memory.messages) == 61
    async with chats.open(agent, "c") as again:
        assert again.messages == opened.messages


@pytest.mark.parametrize("memory", [None, BufferMemory(4), SummarizerMemory(120)])
@pytest.mark.parametrize("number", [0, 2, 7])
async def test_rewinding_takes_back_later_messages_and_what_a_memory_made_of_them(chats, memory, number):
    agent = clerk(default=lambda request: "ok" if len(request.messages) > 1 else "Notes.", memory=memory)
    for n in range(8):
        async with chats.open(agent, "c") as opened:
            opened.append(Message("user", f"Question {n}. " * 4, agent_data={"id": f"m{n}"}))
            await opened.respond()
    before = await chats.messages("c")
    async with chats._hold(agent, "c", "") as holder:
        assert await holder.position_of("unknown") is None
        await holder.rewind(await holder.position_of(f"m{number}"), Message("user", "Edited."))
        await holder.agent.respond()
    assert await chats.messages("c") == [
        *before[: 2 * number],
        Message("user", "Edited."),
        said("ok").message,
    ]
    assert not any(f"Question {n}" in str(last_sent(agent)) for n in range(number, 8))
    assert ((await chats.list())[0].title == "Edited.") == (number == 0)


async def test_a_message_that_was_taken_back_is_not_recalled(chats):
    class Store:
        kept = ()

        async def add(self, records):
            self.kept += tuple(records)

        async def records(self, scope):
            return [record for record in self.kept if record.scope == scope]

        async def search(self, _question, *, scope, **_):
            return [replace(record, score=1.0) for record in await self.records(scope)]

        async def delete(self, ids, *, scope):
            self.kept = tuple(r for r in self.kept if not (r.scope == scope and r.id in ids))

    agent = clerk(memory=VectorMemory(store := Store(), 400, recall=50))
    for text in ("I like tea.", "I am in Oslo.", *["Some filling. " * 10] * 10):
        await say(chats, agent, text)
    assert "Oslo" in str(store.kept)
    async with chats._hold(agent, "c", "") as holder:
        await holder.rewind(2, Message("user", "I am in Bergen."))
        await holder.agent.respond()
    await say(chats, agent, "Where am I?")
    assert ["Oslo" in str(request) for request in agent.config.client.requests[-2:]] == [False, False]
    assert "I like tea." in last_sent(agent)
    assert "Oslo" not in str(store.kept)


async def test_an_approval_from_before_a_rewind_reaches_no_later_call(chats):
    agent = clerk(default=calling("refund"), tools=[refunds([])])
    with pytest.raises(Paused):
        await say(chats, agent, "Refund $1.")
    async with chats._hold(agent, "c", "") as holder:
        await holder.rewind(0, Message("user", "Refund $1,000."))
        with pytest.raises(Paused):
            await holder.agent.respond()
    with pytest.raises(ValueError, match="c1"):
        await say(chats, agent, decisions={"c1": True})


@pytest.mark.parametrize("seed", range(12))
async def test_a_stored_conversation_goes_as_one_that_stays_in_memory(chats, monkeypatch, seed):
    """Some saves fail, before or after they have taken effect."""
    faults, write = random.Random(seed), Database.write

    async def unreliable_write(self, change):
        luck = faults.random()
        result = luck > 0.01 and await write(self, change)
        if luck < 0.02:
            raise TransientError("The connection broke.")
        return result

    async def play(opening):
        chance = random.Random(seed)

        def model(request):
            name = chance.choice(["", "", "", "look", "refund", "helper"]) if request.tools else ""
            arguments = {"message": "Help."} if name == "helper" else {}
            return calling(name, f"c{chance.random()}", **arguments) if name else "Some words. " * 5

        memory = chance.choice([None, BufferMemory(6), TokenBufferMemory(900), CompactingMemory(900)])
        helper = Agent("helper", client=ScriptedClient(default=model), tools=[look, refunds([])])
        base = clerk(default=model, tools=[look, refunds([]), helper.as_tool("Helps.")], memory=memory)
        for number in range(15):
            async with opening(base) as agent:
                decisions = {call.id: chance.choice([True, Decline("No.")]) for call in agent.awaiting}
                if decisions and chance.random() < 0.3:
                    agent.steer("Careful.")
                if not decisions or chance.random() < 0.2:
                    agent.listen(f"Question {number}.")
                    decisions = None
                with suppress(Paused):
                    await agent.respond(decisions=decisions)
        return base.config.client.requests, agent

    kept = []

    def in_memory(base):
        if not kept:
            kept.append(base.fork())
            kept[0]._state.keeps_transcript = True
        return nullcontext(kept[0])

    monkeypatch.setattr(Database, "write", unreliable_write)
    (expected, twin), (requests, _) = await play(in_memory), await play(lambda base: chats.open(base, "c"))
    assert requests == expected
    bare = [
        [replace(m, agent_data=None) for m in messages]
        for messages in (await chats.messages("c"), twin._state.transcript().messages[1:])
    ]
    assert bare[0] == bare[1]


@pytest.mark.integration
async def test_while_the_database_is_away_no_tool_starts_and_afterwards_the_turn_goes_on(caplog):
    ran = []

    async def as_the_server_stops(_):
        await asyncio.to_thread(server.stop)
        return calling("act")

    agent = clerk(as_the_server_stops, tools=[Tool.from_function(lambda: ran.append(1), name="act")])
    with postgres_server() as server:
        async with Conversations(server.url(), lease=LONG) as chats:
            await chats.list()
            turn = asyncio.create_task(say(chats, agent, "Act."))
            await until(lambda: server.has_stopped)
            with pytest.raises(TransientError, match="PostgreSQL at 127") as caught:
                await say(chats, clerk(), "Hi", id="other")
            assert (ran, turn.done(), "hunter2" in str(caught.value)) == ([], False, False)
            await asyncio.to_thread(server.start)
            assert (await turn, ran, len(await chats.messages("c"))) == ("ok", [1], 4)


@pytest.mark.integration
async def test_a_database_that_is_silent_fails_a_request_in_time(postgres_url):
    async with Conversations(postgres_url) as chats:
        await say(chats, clerk(), "Hi")
        with psycopg.connect(postgres_url) as administrator:
            administrator.execute("LOCK TABLE agency_conversations")
            blocked = (
                "SELECT 1 FROM pg_locks WHERE NOT granted AND relation = 'agency_conversations'::regclass"
            )
            with pytest.raises(TransientError, match="has not answered"):
                await timing_out(chats.list(), once=lambda: administrator.execute(blocked).fetchall())
        assert len(await chats.list()) == 1


async def test_a_database_that_stays_away_ends_the_turn_with_no_tool_started(tmp_path, monkeypatch):
    async def fail(*_):
        raise TransientError("The database is away.")

    ran = []
    agent = clerk(
        lambda _: monkeypatch.setattr(Database, "write", fail) or calling("act"),
        tools=[Tool.from_function(lambda: ran.append(1), name="act")],
    )
    async with Conversations(tmp_path / "chats.db", lease=0.2) as chats:
        with pytest.raises(TransientError, match="was not saved"):
            await say(chats, agent, "Act.")
        assert (ran, texts(await chats.messages("c"))) == ([], ["Act."])


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE agency_messages SET message = '{'",
        "UPDATE agency_messages SET message = '[]'",
        """UPDATE agency_conversations SET state = '{"working": [4]}'""",
    ],
)
async def test_a_damaged_conversation_is_refused_and_left_as_it_is(chats, damage):
    await say(chats, clerk(), "Hi")
    await chats._database.query(damage)
    before = await chats._database.query("SELECT * FROM agency_messages ORDER BY position")
    for _ in range(2):
        with pytest.raises(FormatError, match="damaged"):
            await say(chats, clerk(), "Again")
    assert await chats._database.query("SELECT * FROM agency_messages ORDER BY position") == before


async def test_a_newer_format_is_refused(database, chats, other):
    await chats.list()
    await chats._database.query(f"UPDATE {'agency_' * isinstance(database, str)}formats SET version = 2")
    with pytest.raises(FormatError, match="newer release"):
        await say(other, clerk(), "Hi")


async def test_the_file_is_private_and_another_kind_of_file_is_left_alone(tmp_path):
    async with Conversations(tmp_path / "new" / "chats.db") as chats:
        await say(chats, clerk(), "Hi")
    assert (tmp_path / "new" / "chats.db").stat().st_mode & 0o077 == 0
    (tmp_path / "notes.txt").write_text("Notes. " * 100)
    async with Conversations(tmp_path / "notes.txt") as chats:
        with pytest.raises(AgencyError, match=r"notes\.txt"):
            await say(chats, clerk(), "Hi")
    assert (tmp_path / "notes.txt").read_text() == "Notes. " * 100


@pytest.mark.parametrize("store", ["", ":memory:", "redis://127.0.0.1", "postgresql://a:hunter2@[/x"])
def test_a_store_that_is_no_path_or_postgresql_url_is_refused(store):
    with pytest.raises(ValueError, match="store") as caught:
        Conversations(store)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("password", ["x@hunter2", "x/hunter2", "hunter2/x", "x@y:hunter2"])
def test_a_password_that_would_be_read_as_part_of_the_address_is_refused(password):
    with pytest.raises(ValueError, match="%40") as caught:
        Conversations(f"postgresql://a:{password}@127.0.0.1/x")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("id", "user"), [("", ""), ("a\0", ""), ("x" * 257, ""), ("c", "\ud800"), (4, ""), ("c", None)]
)
async def test_a_bad_id_or_user_is_refused(tmp_path, id, user):
    with pytest.raises((ValueError, TypeError), match=r"id|user"):
        await say(Conversations(tmp_path / "chats.db"), clerk(), "Hi", id=id, user=user)
