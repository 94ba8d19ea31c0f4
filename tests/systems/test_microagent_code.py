"""The code that microagents keep."""

import asyncio
import json
import re
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from agency.systems import Microagents
from agency.systems.microagents._code import NotReusable, reusable_code
from agency.systems.microagents._purposes import Purposes
from agency.systems.microagents._store import Microagent, MicroagentStore
from agency.testing import FakeServer
from agency.tools import Sandbox

from support.commands import run_agency
from support.systems import Words, filled, of_kind, prompts, scripted

GUESS = "print(sum(' ERROR ' in line for line in open('{}').read().splitlines()))"
LOOK = "print(open('{}').read()[:60])"
RIGHT = "print(sum('|sev=E|' in line for line in open('{}').read().splitlines()))"
KEPT = RIGHT.format("monday.log")
WRITTEN = "Count with code. Reply as:\n```\nCOUNT\n```"
PASS = filled(criticism="Right.", score=5)
DONE = filled(action="answer", input="Done.")


def delegate(request="q", purpose="Count errors"):
    return filled(action="delegate", purpose=purpose, input=request)


def run(code):
    return filled(action="sandbox", input=code)


def reader(name):
    """A model that knows the log's format only if its prompt has it."""

    def reply(request):
        text = request.messages[-1].text
        if text.startswith("Write the instructions"):
            return WRITTEN
        if "Criticise" in text:
            return filled(criticism="Right.", score=5, code=[int(re.findall(r"\(Code (\d)", text)[-1])])
        if count := re.search(r"Result: ([1-9]\d+)\n", text):
            return filled(action="answer", input=count[1])
        if text.startswith("You answer the user"):
            return delegate(f"Count the errors in {name}")
        return run((RIGHT if "sev=E" in text else LOOK if "Result: 0" in text else GUESS).format(name))

    return reply


@pytest.fixture
def team(tmp_path):
    for name, every in ("monday.log", 10), ("tuesday.log", 5):
        lines = [f"t{n}|sev={'I' if n % every else 'E'}|job ran\n" for n in range(1500)]
        (tmp_path / name).write_text("".join(lines))

    def team(*steps, starters=False, **options):
        agent, client = scripted(*steps, tools=[Sandbox(workspace=tmp_path)], **options)
        return Microagents(agent, path=tmp_path / "a.db", embedder=Words(), starters=starters), client

    return team


async def test_a_second_request_starts_from_the_code_that_passed_and_approve_sees_it(team):
    first, client = team(default=reader("monday.log"))
    assert ((await first.run("Errors in monday.log?")).answer, len(client.requests)) == ("150", 8)
    assert [(agent.prompt, agent.code) for agent in await first.agents()] == [(WRITTEN, KEPT)]

    seen = []
    second, client = team(default=reader("tuesday.log"), approve=lambda call: seen.append(call) or True)
    assert ((await second.run("Errors in tuesday.log?")).answer, len(client.requests)) == ("300", 5)
    assert [json.loads(call.arguments) for call in seen] == [{"code": RIGHT.format("tuesday.log")}]
    assert [KEPT in prompt for prompt in prompts(client)] == [False, True, True, False, False]


@pytest.mark.slow
def test_a_new_process_is_shown_the_code(team, tmp_path):
    first, _ = team(default=reader("monday.log"))
    asyncio.run(first.run("Errors in monday.log?"))
    [agent] = asyncio.run(first.agents())
    with FakeServer(delegate(), DONE, PASS, DONE) as server:
        (tmp_path / ".env").write_text(f"OPENAI_KEY=k\nOPENAI_API_BASE={server.url}\nOPENAI_MODEL=m")
        assert run_agency("micro", "--db", "a.db", "Again.", cwd=tmp_path).stdout == "Done.\n"
    assert KEPT in server.requests[1].body["messages"][-1]["content"]
    shown = run_agency("micro", "--db", "a.db", "--show", agent.id, cwd=tmp_path).stdout
    assert shown.endswith(f"\n{WRITTEN}\n\n{KEPT}\n")


@pytest.mark.parametrize(
    ("moves", "kept", "reasons"),
    [
        ([run("len('new')"), run("1 / 0"), DONE, PASS], "len('new')", []),
        (
            [run("len('new')"), run("len('check')"), DONE, filled(criticism="-", score=4, code=[1])],
            "len('new')",
            [],
        ),
        ([run("len('new')"), DONE, filled(criticism="Wrong.", score=2)], "len('old')", []),
        ([run("len('new')"), DONE, filled(criticism="Unused.", score=5, code=[])], "len('old')", []),
        ([run("print(6 * 7)"), DONE, PASS], "len('old')", []),
        ([run("x = 1\n" * 700), DONE, PASS], "len('old')", ["It is longer than 4,000 characters."]),
        ([DONE, PASS], "len('old')", []),
    ],
)
async def test_only_code_that_ran_and_passed_replaces_the_old(team, moves, kept, reasons):
    system, _ = team(delegate(), "Count.", run("len('old')"), DONE, PASS, DONE, delegate(), *moves, DONE)
    await system.run("Go.")
    assert of_kind(await system.run("Go."), "code_not_kept") == reasons
    assert [agent.code for agent in await system.agents()] == [kept]


@pytest.mark.parametrize(
    ("verdict", "kept"), [(filled(criticism="-", score=5, code=[1]), "len('a')"), (PASS, "")]
)
async def test_code_of_a_failed_attempt_is_kept_only_if_the_judge_names_it(team, verdict, kept):
    failed = ["Count.", run("len('a')"), DONE, filled(criticism="Say the number.", score=2)]
    system, client = team(delegate(), *failed, "Say it.", DONE, verdict, DONE)
    await system.run("Go.")
    assert "(Code 1) An earlier attempt" in prompts(client)[-2]
    assert [agent.code for agent in await system.agents()] == [kept]


async def test_code_that_approve_changed_is_kept_as_it_ran(team):
    def approve(call):
        return replace(call, arguments=filled(code="len('safe')"))

    system, _ = team(delegate(), "Count.", run("len('risky')"), DONE, PASS, DONE, approve=approve)
    await system.run("Go.")
    assert [agent.code for agent in await system.agents()] == ["len('safe')"]


async def test_a_starter_keeps_its_tested_sample_and_deleting_it_deletes_its_code(team, tmp_path):
    moves = [delegate(purpose="Calculate with numbers"), run("pow(2, 9)"), DONE, PASS, DONE]
    system, _ = team(*moves, starters=True)
    before = (await system.agents())[0]
    await system.run("Go.")
    after = (await system.agents())[0]
    assert (after.prompt, after.code) == (before.prompt, "pow(2, 9)")
    await system.delete(after.id)
    with closing(sqlite3.connect(tmp_path / "a.db")) as database:
        assert database.execute("SELECT * FROM microagent_code").fetchall() == []


async def test_a_deleted_agent_leaves_none_of_its_requests_values_on_disk(team, tmp_path):
    system, _ = team(delegate("Find Ms Private."), "Count.", run("len('Ms Private')"), DONE, PASS, DONE)
    await system.run("Go.")
    [agent] = await system.agents()
    assert "Ms Private" in agent.code
    await system.delete(agent.id)
    assert [file.name for file in tmp_path.glob("a.db*") if b"Ms Private" in file.read_bytes()] == []


async def test_a_deleted_agents_purpose_is_in_no_file(tmp_path):
    purposes = ["write to Ms Private", "add numbers"]
    store = MicroagentStore(tmp_path / "a.db")
    await store.add(Microagent(id=purpose[:3], purpose=purpose, prompt="") for purpose in purposes)
    await Purposes(tmp_path / "a.db", Words()).nearest("write a letter", purposes)
    await store.delete("wri")
    assert [file.name for file in tmp_path.glob("a.db*") if b"Ms Private" in file.read_bytes()] == []


def keep(*snippets):
    def fetch(url: str) -> str:
        return url

    description = Sandbox(functions=[fetch]).description
    return reusable_code(snippets, [len(snippets) - 1], tool_description=description)


def test_the_snippets_that_the_last_needs_are_kept_in_order():
    needed = ["import re", "rows = fetch('u')", "rows = rows[1:]", "print(re.findall('E', rows))"]
    assert keep(needed[0], "rows = 'stale'", needed[1], "print(rows)", *needed[2:]) == "\n".join(needed)


def test_code_that_needs_another_requests_variable_is_not_kept():
    with pytest.raises(NotReusable, match="left behind: total"):
        keep("total += 1")


async def test_code_is_kept_whole_though_it_has_words_of_the_request(team):
    code = """import re\nprint(re.findall(r"Error (\\d+)", ""), {"Total": 2024})  # A note."""
    system, _ = team(delegate("Total the Error codes of 2024."), "Count.", run(code), DONE, PASS, DONE)
    await system.run("Go.")
    assert [agent.code for agent in await system.agents()] == [code]
