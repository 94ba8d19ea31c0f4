"""A log's file: its size, its sharing between processes, and its faults."""

import json
import random
import sqlite3
import stat
from contextlib import closing

import pytest

from agency import Agent, BufferMemory, FormatError, Log, Logged
from agency.testing import ScriptedClient
from agency.wrappers.logged import pieces, writer

from support.helpers import asking, calling, provider, run_code, until


@pytest.fixture
def path(tmp_path):
    return tmp_path / "turns.db"


def text_of(seed, size):
    return random.Random(seed).randbytes(size // 2).hex()


def count(path, table):
    with closing(sqlite3.connect(path)) as database:
        return database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-chat", "openai-responses", "anthropic", "gemini"])
async def test_a_turn_of_200_steps_takes_space_in_proportion_to_its_history(name, server, tmp_path):
    def read(page: int) -> str:
        return text_of(page, 2000)

    sizes = {}
    for steps in (50, 200):
        server.add(*(calling("read", f"c{page}", page=page) for page in range(steps)), "Done")
        path = tmp_path / f"{steps}.db"
        async with Logged(provider(name, server.url), path) as client:
            agent = asking(client, tools=[read], max_steps=steps + 1)
            await agent.respond()
        sizes[steps] = path.stat().st_size
    assert sizes[200] < 4.2 * sizes[50]
    assert sizes[200] < 3 * len(json.dumps(server.requests[-1].body))
    async with Log(path) as log:
        calls = await log.calls(agent.last_turn.id)
    assert [call.body for call in calls[::20]] == [each.body for each in server.requests[51::20]]


async def test_a_sliding_window_stores_each_message_once(path):
    async with Logged(ScriptedClient(default="Noted"), path) as client:
        agent = Agent("a", client=client, memory=BufferMemory(40))
        for number in range(100):
            agent.listen(text_of(number, 4000))
            await agent.respond()
    assert path.stat().st_size < 2 * 100 * 4000


async def test_what_conversations_share_is_stored_once(path):
    system, template = text_of("system", 20_000), "\n\n".join(text_of(n, 500) for n in range(40))
    async with Logged(ScriptedClient(default="Noted"), path) as client:
        for number in range(100):
            agent = Agent("a", client=client)
            agent.system(system)
            agent.listen(f"{template}\n\nRow {number}")
            await agent.respond()
    assert path.stat().st_size < 100 * 40_000 / 10


def test_any_json_comes_back_exactly_and_leaves_nothing_when_deleted():
    chance = random.Random(7)
    bits = ['},{"', "}]", '[{"', "\n\n", "\\n\\n", "\0", "\1" + "a" * 32, "é", "word " * 9, "x" * 300]

    def value(depth):
        if depth and chance.random() < 0.7:
            return [{"k": value(depth - 1)} for _ in range(chance.choice([0, 1, 3, 12]))]
        return "".join(chance.choices(bits, k=chance.choice([0, 2, 14, 40])))

    texts = [json.dumps({"v": value(2)}, separators=(",", ":")).encode() for _ in range(100)] * 2
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE log_pieces (hash TEXT PRIMARY KEY, uses INTEGER, data BLOB)")
        folded = []
        for start in range(0, len(texts), 7):
            new = pieces.NewPieces()
            folded += (some := [new.fold(text) for text in texts[start : start + 7]])
            new.store(database, some)
        pieces.release_pieces(database, folded[:150])
        found = pieces.read_pieces(database, folded[150:])
        assert [pieces.unfold(text, found) for text in folded[150:]] == texts[150:]
        assert database.execute("SELECT count(*) FROM log_pieces").fetchone() == (len(found),)
        pieces.release_pieces(database, folded[150:])
        assert database.execute("SELECT count(*) FROM log_pieces").fetchone() == (0,)


async def test_a_new_file_is_private(tmp_path):
    path = tmp_path / "logs/turns.db"
    async with Logged(ScriptedClient("Hi"), path) as client, Log(path) as log:
        await asking(client).respond()
        await log.turns()
        modes = {stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()}
    assert (modes, stat.S_IMODE(path.parent.stat().st_mode)) == ({0o600}, 0o700)


async def test_a_locked_file_holds_up_no_call_and_loses_none(path, monkeypatch, caplog):
    monkeypatch.setattr("agency._storage.sqlite._LOCK_TIMEOUT", 0.01)
    async with Logged(ScriptedClient(default="Hi"), path) as client:
        with closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            for _ in range(2):  # The first time, the writer cannot even open the file.
                caplog.clear()
                client._writer._next_warning.clear()
                assert await asking(client).respond() == "Hi"
                await until(lambda: "cannot be written (database is locked)" in caplog.text)
                other.execute("COMMIT")
                await client._writer.flush()
                other.execute("BEGIN IMMEDIATE")
    assert count(path, "log_calls") == 2


async def test_a_locked_file_can_be_read(path, monkeypatch):
    monkeypatch.setattr("agency._storage.sqlite._LOCK_TIMEOUT", 0.01)
    async with Logged(ScriptedClient("Hi"), path) as client:
        await asking(client).respond()
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        async with Log(path) as log:
            assert len(await log.turns()) == 1


@pytest.mark.parametrize("is_kept", [False, True])
async def test_a_file_that_is_removed_or_renamed_is_begun_again(path, is_kept):
    old = path.with_name("old.db")
    async with (
        Logged(ScriptedClient(default="Hi"), path) as first,
        Logged(ScriptedClient(default="Hi"), path) as second,
        Log(path) as log,
    ):
        for client in (first, second):
            await asking(client).respond()
        assert len(await log.turns()) == 2
        path.rename(old) if is_kept else path.unlink()
        await first._writer.flush()
        agents = [asking(first), asking(second), asking(first)]
        for agent in agents:
            await agent.respond()
        assert [turn.id for turn in await log.turns()] == [agent.last_turn.id for agent in agents[::-1]]
    assert count(path, "log_calls") == 3
    assert not is_kept or count(old, "log_calls") == 2


async def test_what_waits_for_a_locked_file_is_bounded(path, monkeypatch, caplog):
    monkeypatch.setattr(writer, "_MOST_BYTES_WAITING", 10 * writer._ENTRY_BYTES)
    async with Logged(ScriptedClient(default="Hi"), path) as client:
        with closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            for _ in range(20):
                await asking(client).respond()
    assert caplog.text.count("leaving out calls") == 1
    assert count(path, "log_calls") == 5


async def test_a_call_that_cannot_be_written_spoils_no_other(path, caplog):
    async with Logged(ScriptedClient(default="Hi"), path) as client:
        await asking(client, params={"logit_bias": {(1, 2): 3}}).respond()
        await asking(client).respond()
    assert "left out a call" in caplog.text
    assert count(path, "log_calls") == 1


async def test_a_newer_format_is_refused(path):
    await Logged(ScriptedClient(), path).aclose()
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE formats SET version = 2")
    with pytest.raises(FormatError, match="newer release"):
        Log(path)


@pytest.mark.slow
async def test_forked_processes_share_a_file_while_one_deletes_and_none_closes_it(path):
    code = """
        import asyncio, multiprocessing, sys
        from agency import Agent, Log, Logged
        from agency.testing import ScriptedClient

        client = Logged(ScriptedClient(default="Hi"), sys.argv[1])

        async def work(name):
            for number in range(40):
                agent = Agent(name, client=client, conversation=name)
                agent.system("Shared. " * 100)
                agent.listen(f"{name} {number} " * 100)
                await agent.respond()
                await asyncio.sleep(0.005)
                if name == "gone":
                    async with Log(sys.argv[1]) as log:
                        await log.delete(conversation=name)

        asyncio.run(work("parent"))
        fork = multiprocessing.get_context("fork")
        children = [fork.Process(target=lambda n=n: asyncio.run(work(n))) for n in ("a", "b", "gone")]
        for child in children:
            child.start()
        asyncio.run(work("parent"))
        for child in children:
            child.join()
    """
    assert run_code(code, path).stderr == ""
    async with Log(path) as log:
        totals = await log.totals()
        calls = [call for turn in await log.turns(limit=1000) for call in await log.calls(turn.id)]
    assert {name: sum(t.calls for t in totals if t.agent == name) for name in ("a", "b", "parent")} == {
        "a": 40,
        "b": 40,
        "parent": 80,
    }
    assert [call.body["messages"][0]["text"] for call in calls] == ["Shared. " * 100] * 160


async def test_a_history_waits_for_the_file_only_once(path, monkeypatch):
    monkeypatch.setattr(writer, "_MOST_BYTES_WAITING", 1_000_000)
    async with Logged(ScriptedClient(default="Hi"), path) as client:
        with closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            agent = asking(client, text_of(1, 200_000))
            for _ in range(30):
                agent.listen("More")
                await agent.respond()
    assert count(path, "log_calls") == 30
