"""kill -9 in the middle of writing."""

import asyncio
import json
import random
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from agency import Agent, Budget, DiskCache, Quota, RateLimiting
from agency.testing import FakeServer, ScriptedClient

from support.helpers import ROOT, ask, forever, run_python, spawned, until

WRITER = """
    import asyncio, itertools, sys
    from agency import Agent, Budget, DiskCache, Message, Quota, RateLimiting, Reply, Request

    class Model:
        async def complete(self, request):
            return Reply(Message("assistant", "ok"))

    async def main(what, path):
        agent = Agent("a", client=Model(), messages=[Message("user", "x" * 200_000)] * 10)
        cache, quota = DiskCache(path), Quota(requests=10**9, store=path)
        client = RateLimiting(Budget(Model(), calls=10**9, store=path), quota=quota)
        for number in itertools.count():
            if what == "history":
                agent.save(path)
            elif what == "cache":
                await cache.set(str(number % 5), str(number % 5) * 1_000_000)
            else:
                await client.complete(Request())
            if number == 5:
                print("writing")

    asyncio.run(main(*sys.argv[1:]))
"""


def check_database(path):
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.parametrize("what", ["history", "cache", "limits"])
async def test_a_store_is_usable_after_its_writer_is_killed(what, tmp_path):
    path, rng, calls = tmp_path / what, random.Random(what), 0
    for _ in range(8):
        with spawned(WRITER, what, path) as writer:
            assert writer.stdout.readline() == "writing\n"
            time.sleep(rng.random() * 0.05)
        if what == "history":
            agent = Agent("a", client=ScriptedClient())
            agent.load(path)
            assert [len(message.text) for message in agent.messages] == [200_000] * 10
        elif what == "cache":
            cache = DiskCache(path)
            assert [await cache.get(key) for key in "01234"] == [key * 1_000_000 for key in "01234"]
            await cache.set("new", "x")
            await cache.aclose()
            check_database(path / "cache.db")
        else:
            budget = Budget(ScriptedClient("ok"), calls=10**9, store=path)
            async with RateLimiting(budget, quota=Quota(requests=10**9, store=path)) as client:
                await client.complete(ask())
                assert budget.spent.calls >= calls + 7
                calls = budget.spent.calls
            check_database(path)


RECORD = '{"topic": "t", "kind": "other", "urgent": false}'


async def test_the_extract_example_pays_only_for_what_was_not_finished(tmp_path, monkeypatch):
    folder = tmp_path / "in"
    folder.mkdir()
    for number in range(10):
        (folder / f"{number}.txt").write_text(f"Letter {number}\n")
    command = [ROOT / "examples/extract.py", folder, "--model", "openai:m", "--state", tmp_path / "state"]
    with FakeServer(*[RECORD] * 6, *[forever] * 4, default=RECORD) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, cwd=tmp_path) as first:
            for _ in range(6):
                await asyncio.to_thread(first.stdout.readline)
            await until(lambda: len(server.requests) == 10)
            first.kill()
        (folder / "0.txt").write_bytes(b"\xef\xbb\xbfLetter 0\r\n")  # Saved again, but the same document.
        (folder / "old.txt").write_bytes(b"caf\xe9")
        second = run_python(*command, cwd=tmp_path)
        assert len(server.requests) == 14
        (folder / "new.txt").write_text("New")
        third = run_python(*command, "--tokens", "100", cwd=tmp_path)
        assert len(server.requests) == 14
    lines = {line["file"]: line for line in map(json.loads, second.stdout.splitlines())}
    assert "not UTF-8" in lines.pop("old.txt")["error"]
    assert [line["kind"] for line in lines.values()] == ["other"] * 10
    assert "Over all runs: 14 calls" in second.stderr
    assert (third.returncode, third.stdout.count('"kind"')) == (1, 10)
    assert "error: The budget of 100 tokens" in third.stderr
