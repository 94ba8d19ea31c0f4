"""What only PostgreSQL can do to a limit. The suites that take the fixture `store` have the rest."""

import asyncio
import time
from contextlib import closing

import psycopg
import pytest

from agency import (
    Agent,
    Budget,
    Conversations,
    Quota,
    RateLimiting,
    Spent,
    TransientError,
    Usage,
    spending,
)
from agency._storage.postgres import CONNECT_TIMEOUT, Postgres
from agency.testing import ScriptedClient
from agency.wrappers.limits.databases import PostgresDatabase

from support.helpers import ask, said, until
from support.servers import postgres_server

pytestmark = pytest.mark.integration

REPLY = said("ok", usage=Usage(5, 900))


async def test_limits_and_conversations_set_up_one_database_together(postgres_url):
    limited = RateLimiting(ScriptedClient(REPLY), quota=Quota(requests=9, store=postgres_url))
    async with Budget(limited, calls=9, store=postgres_url) as budget, Conversations(postgres_url) as chats:
        assert await asyncio.gather(spending(postgres_url), chats.list()) == [{}, []]
        async with chats.open(Agent("a", client=budget), "c") as agent:
            agent.listen("Hi")
            await agent.respond()
        assert len(await chats.messages("c")) == 2
    assert await spending(postgres_url) == {"default": Spent(calls=1, tokens=905)}


async def test_a_restart_costs_no_call_and_an_outage_loses_no_usage(caplog):
    async def as_the_server_stops(_):
        await asyncio.to_thread(server.stop)
        return REPLY

    script = ScriptedClient(REPLY, as_the_server_stops)
    with postgres_server() as server:
        async with Budget(script, tokens=9000, store=server.url()) as budget:
            await budget.complete(ask())
            server.stop()
            server.start("-F")
            await budget.complete(ask())
            with pytest.raises(TransientError, match="PostgreSQL at 127") as caught:
                await budget.complete(ask())
            server.start("-F")
            assert (budget.spent, len(script.requests)) == (Spent(calls=2, tokens=1810), 2)
    assert "kept for later" in caplog.text
    assert "hunter2" not in f"{caplog.text} {caught.value!r} {budget!r} {vars(budget)}"


@pytest.mark.parametrize(("max_tokens", "tokens"), [(1000, 905), (100, 905 + 800)], ids=["refund", "charge"])
async def test_a_write_whose_answer_is_lost_errs_on_the_safe_side(
    postgres_url, monkeypatch, max_tokens, tokens
):
    execute, script = Postgres.execute, ScriptedClient(REPLY)

    def lose_the_answer(self, statement, values):
        rows = execute(self, statement, values)
        if "INSERT" in statement and script.requests:
            monkeypatch.undo()
            raise TransientError("The connection broke.")
        return rows

    monkeypatch.setattr(Postgres, "execute", lose_the_answer)
    async with Budget(script, tokens=9000, store=postgres_url) as budget:
        await budget.complete(ask(max_tokens=max_tokens))
        assert (budget.spent.tokens, Postgres.execute) == (tokens, execute)


async def test_totals_that_a_failover_has_lost_are_restored(postgres_url, caplog):
    async with Budget(ScriptedClient(REPLY), tokens=9000, store=postgres_url) as budget:
        await budget.complete(ask())
        with psycopg.connect(postgres_url) as connection:
            connection.execute("DELETE FROM agency_ledger")
        assert budget.spent.tokens == 905
    assert "has lost writes" in caplog.text


async def test_after_a_timeout_the_calls_that_wait_fail_at_once(postgres_url, monkeypatch):
    tries, monotonic = [], time.monotonic

    def time_out(*_):
        tries.append(1)
        monkeypatch.setattr(time, "monotonic", lambda: start + CONNECT_TIMEOUT)
        raise TransientError("connection timeout expired")

    start = monotonic()
    with closing(PostgresDatabase(postgres_url)) as database:
        monkeypatch.setattr(time, "monotonic", lambda: start)
        monkeypatch.setattr(Postgres, "execute", time_out)
        for _ in range(3):
            with pytest.raises(TransientError):
                database.update(["a"], lambda *_: "text")
        assert len(tries) == 1
        monkeypatch.undo()
        # The store is tried again after the timeout, and a rest of the same length.
        monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 2 * CONNECT_TIMEOUT)
        database.update(["a"], lambda *_: "text")
        assert database.read_all("") == {"a": "text"}


def test_the_time_is_the_server_s(postgres_url, monkeypatch):
    before, seen = time.time(), []
    monkeypatch.setattr(time, "time", lambda: 0.0)
    with closing(PostgresDatabase(postgres_url)) as database:
        database.update(["a"], lambda _key, _text, now: seen.append(now))
    assert seen[0] >= before


async def test_a_write_locks_its_rows_in_the_order_of_their_keys(postgres_url):
    with closing(PostgresDatabase(postgres_url)) as database, psycopg.connect(postgres_url) as other:
        database.update(["b", "a"], lambda *_: "old")
        other.execute("SELECT FROM agency_ledger WHERE key = 'a' FOR UPDATE")
        write = asyncio.create_task(asyncio.to_thread(database.update, ["b", "a"], lambda *_: "new"))
        await until(lambda: other.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone())
        other.execute("SELECT FROM agency_ledger WHERE key = 'b' FOR UPDATE NOWAIT")
        other.commit()
        assert (await write, database.read_all("")) == (set(), {"a": "new", "b": "new"})


@pytest.mark.parametrize("name", ["a\0", "\ud800", "x" * 601], ids=["null", "surrogate", "long"])
def test_a_name_that_the_server_would_refuse_is_refused_at_once(name):
    with pytest.raises(ValueError, match="name"):
        Budget(ScriptedClient(), calls=1, store="postgresql://127.0.0.1/unused", name=name)
