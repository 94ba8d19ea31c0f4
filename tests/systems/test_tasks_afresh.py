"""Stored answers, fresh runs, and deleting an objective."""

import asyncio

import pytest

from agency import BusyError, RequestError
from agency.systems import TaskLoop
from agency.systems.tasks._queue import latest_objectives
from agency.testing import FakeServer
from agency.vectors import SQLiteStore

from support.commands import command
from support.helpers import ROOT, calling, forever, spawned, until
from support.systems import Words, filled, of_kind, prompts, scripted

MET = filled(lacking="", met=True, tasks=[], deliverable=[1])
MORE = filled(lacking="more", met=False, tasks=["second"])


def looping(path, *steps, **options):
    agent, client = scripted(*steps, **options)
    return TaskLoop(agent, path=path, embedder=Words()), client


async def test_a_stored_answer_says_that_it_is_one():
    loop, _ = looping(None, "Old.", MET)
    first, again = await loop.run("Go"), await loop.run("Go", first_task="another")
    assert (first.is_stored, of_kind(first, "stored")) == (False, [])
    assert (again.answer, again.is_stored) == ("Old.", True)
    assert [event.kind for event in again.events] == ["stored", "queue", "stop"]
    assert len(await loop.tasks("Go")) == 1


async def test_a_fresh_run_sees_nothing_of_the_earlier_one(tmp_path):
    old = ["Old one.", MORE, "Old two.", filled(lacking="", met=False, tasks=["third"]), "Old three.", MET]
    loop, client = looping(tmp_path / "t.db", *old, "New.", MORE, "Newer.", MET)
    await loop.run("Go")
    outcome = await loop.run("Go", afresh=True)
    assert (outcome.answer, outcome.is_stored, await loop.answer("Go")) == ("New.", False, "New.")
    assert "Old" not in "".join(prompts(client)[6:]) + await loop.markdown("Go")
    assert len(await SQLiteStore(tmp_path / "t.db", embedder=Words()).records()) == 1


async def test_fresh_runs_that_fail_keep_the_earlier_answer_and_can_be_resumed(tmp_path):
    loop, _ = looping(tmp_path / "t.db", "Old.", MET, RequestError("Bad."), "New.", RequestError("Bad."), MET)
    await loop.run("Go")
    for _ in range(2):
        with pytest.raises(RequestError):
            await loop.run("Go", afresh=True)
    assert await loop.answer("Go") == "Old."
    assert "not yet met.\n\n## The answer of an earlier run\n\nOld." in await loop.markdown("Go")
    [row] = await latest_objectives(tmp_path / "t.db", 5)
    assert (row["name"], row["answer"], row["earlier_answer"]) == ("tasks", None, "Old.")
    assert (await loop.run("Go")).answer == "New."


async def test_deleting_leaves_nothing_of_an_objective_on_disk_and_spares_the_others(tmp_path):
    def look() -> str:
        return "secret reading"

    steps = ["Kept.", MORE, "Too.", MET, "secret answer", MET]
    steps += [calling("look"), "secret result", MORE, calling("look"), RequestError("Bad.")]
    loop, _ = looping(tmp_path / "t.db", *steps, tools=[look])
    await loop.run("Other")
    await loop.run("secret aim")
    with pytest.raises(RequestError):
        await loop.run("secret aim", afresh=True)
    await loop.delete("secret aim")
    await loop.delete("Never run")
    assert (await loop.tasks("secret aim"), await loop.answer("secret aim")) == ([], None)
    assert not any(b"secret" in file.read_bytes() for file in tmp_path.glob("t.db*") if file.is_file())
    assert await loop.answer("Other") == "Kept."
    assert len(await SQLiteStore(tmp_path / "t.db", embedder=Words()).records()) == 1


@pytest.mark.parametrize("file", ["t.db", None])
async def test_both_are_refused_while_a_run_is_at_work_even_if_it_holds_no_task(tmp_path, file):
    none_left = filled(lacking="more", met=False, tasks=[])
    loop, client = looping(file and tmp_path / file, "R1", none_left, forever)
    running = asyncio.create_task(loop.run("Go"))
    await until(lambda: len(client.requests) == 3)
    for attempt in (loop.delete("Go"), loop.run("Go", afresh=True)):
        with pytest.raises(BusyError):
            await attempt
    assert [task.result for task in await loop.tasks("Go")] == ["R1"]
    running.cancel()
    await asyncio.wait([running])
    await loop.delete("Go")
    assert await loop.tasks("Go") == []


WORKER = """
    import asyncio, sys
    sys.path.insert(0, sys.argv[1])
    from agency.systems import TaskLoop
    from support.systems import Words, scripted

    async def hang(request):
        print("working", flush=True)
        await asyncio.sleep(600)

    asyncio.run(TaskLoop(scripted(hang)[0], path=sys.argv[2], embedder=Words()).run("Go"))
"""


@pytest.mark.slow
async def test_another_process_stands_in_the_way_only_while_it_lives(tmp_path):
    with spawned(WORKER, ROOT / "tests", tmp_path / "t.db") as worker:
        assert worker.stdout.readline() == "working\n"
        loop, _ = looping(tmp_path / "t.db", "New.", MET)
        with pytest.raises(BusyError):
            await loop.delete("Go")
    assert (await loop.run("Go", afresh=True)).answer == "New."


async def test_the_command_says_that_an_answer_is_stored_and_can_begin_afresh(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shown = []
    with FakeServer("Old.", MET, "New.", MET) as server:
        for flags in ([], [], ["--afresh"]):
            assert await command("tasks", "Go.", *flags, server=server) == 0
            out, err = capsys.readouterr()
            shown.append((out, "stored from an earlier run. --afresh" in err))
    assert shown == [("Old.\n", False), ("Old.\n", True), ("New.\n", False)]
