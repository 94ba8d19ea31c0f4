"""Going on with a system's work in the web page, and what its panels say. The server needs no process."""

import asyncio
import shlex
import sys
from functools import partial
from pathlib import Path

import pytest

from agency import Agent, BusyError, Event, Tool
from agency.cli._main import parse_arguments
from agency.cli._web import histories, systems
from agency.cli._web.attachments import Upload
from agency.cli._web.chats import open_chats
from agency.cli._web.panels import panel
from agency.cli._web.stored import delete_item, stored_items
from agency.testing import Fault, ScriptedClient

from support.helpers import PATIENCE, ROOT, until
from support.systems import Words, action, chain, filled
from support.web import plain

pytestmark = pytest.mark.slow

A = "a" * 16
YES = filled(opinion="Fine.", approved=True)
MORE = filled(lacking="Drink", met=False, tasks=["Pick a drink"])
MET = filled(lacking="Nothing", met=True, tasks=[], deliverable=[1, 2])


@pytest.fixture
def start(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(systems, "LocalEmbedder", Words)
    words = ["web", "--model", "openai:m", "--base-url", server.url]
    return lambda *flags: open_chats(parse_arguments([*words, *flags]), tmp_path)


@pytest.fixture
def one_step(monkeypatch):
    for name in ("make_task_loop", "make_interpreter", "make_society", "make_microagents"):
        monkeypatch.setattr(systems, name, partial(getattr(systems, name), max_steps=1))
    monkeypatch.setattr(histories, "make_react", partial(histories.make_react, max_steps=1))


async def send(chats, text, system=None, files=()):
    conversation = await chats.find_or_blank(A)
    await chats.send(A, str(len(conversation.entries)), text, files, system)


async def ended(chats):
    if run := chats.runs.get(A):
        await asyncio.wait_for(run.ended, PATIENCE)
    return await chats.find(A)


def texts(conversation, kind):
    return [entry.text for entry in conversation.entries if entry.kind == kind]


def offers(conversation):
    return {
        entry.label: n for n, entry in enumerate(conversation.entries) if entry.is_offer and entry.is_open
    }


async def press(chats, label):
    await chats.go_on(A, offers(await chats.find(A))[label])
    return await ended(chats)


async def shown(chats, name, agent=""):
    return plain(await panel(name, await chats.find(A), chats.systems, agent))


async def test_an_objective_and_its_file_resume_when_both_are_sent_again(start, server):
    server.add("Bread.", MORE, Fault.stall(), "Juice.", MET)
    async with start("--tools", "files") as chats:
        files = [Upload("guests.txt", b"Ann"), Upload("guests.txt", b"Bob")]
        await send(chats, "Plan a picnic.", "Task loop", files)
        await until(lambda: len(server.requests) == 3)
        await chats.runs[A].stop("cancelled")
        await send(chats, "Plan a picnic.", files=files)
        conversation = await ended(chats)
        assert await shown(chats, "Files") == "guests-2.txt guests.txt"
        assert (texts(conversation, "agent"), len(server.requests)) == (["Bread.\n\nJuice."], 5)


async def test_the_tasks_are_true_just_after_a_review_and_after_a_cancel_there(start, server):
    for result, tasks in [("Bread.", ["Drink", "Fruit"]), ("Juice.", ["Cups"])]:
        server.add(result, filled(lacking="More", met=False, tasks=tasks))
    server.add(Fault.stall())  # The prioritiser.
    true = " 2 done Drink 3 waiting Fruit 4 waiting Cups"
    async with start() as chats:
        await send(chats, "Plan a picnic.", "Task loop")
        await until(lambda: len(server.requests) == 5)
        assert (await shown(chats, "Tasks")).endswith(true)
        await chats.runs[A].stop("cancelled")
        assert (await shown(chats, "Tasks")).endswith(true)
        assert list(offers(await ended(chats))) == ["Go on"]


async def test_the_task_loop_goes_on_from_its_step_limit_after_a_restart(start, server, one_step):
    server.add("Bread.", MORE, "Only bread so far.", "Juice.", MET)
    async with start() as chats:
        await send(chats, "Plan a picnic.", "Task loop", [Upload("guests.txt", b"Ann")])
        await ended(chats)
    async with start() as chats:
        conversation = await press(chats, "Go on")
        assert texts(conversation, "agent") == ["Only bread so far.", "Bread.\n\nJuice."]
        assert (len(server.requests), offers(conversation)) == (5, {})


@pytest.mark.parametrize(
    ("system", "replies"),
    [
        ("ReAct", ["Action: sandbox\n6 * 7", "Final Answer: Half done."]),
        ("Society", [filled(steps=[{"action": "invite", "goal": "x"}]), "Half done.", "Half done."]),
        (
            "Microagents",
            [
                filled(action="delegate", purpose="Herd", input="x"),
                *[filled(action="answer", input="Half done.")] * 2,
            ],
        ),
    ],
)
async def test_a_system_that_holds_a_conversation_goes_on_from_its_step_limit(
    start, server, one_step, system, replies
):
    waiting = iter(replies)

    def reply(request):
        if "Go on with" in str(request.body):
            return Fault.stall()
        return YES if "approved" in str(request.body.get("response_format")) else next(waiting)

    server.add(*[reply] * 6)
    async with start() as chats:
        await send(chats, "Count the sheep.", system)
        conversation = await ended(chats)
        assert "Stopped: step limit." in texts(conversation, "note")
        before = len(server.requests)
        await chats.go_on(A, offers(conversation)["Go on"])
        await until(lambda: len(server.requests) > before)
        asked = str(server.requests[-1].body["messages"])
        assert ("Half done." in asked, "that is done: Count the sheep." in asked) == (True, True)
        await chats.aclose()


async def test_microagents_remember_what_a_cancelled_run_had_done(start, server):
    write = filled(action="append", path="paid.txt", content="Ann")
    server.add(filled(action="delegate", purpose="Pay", input="Ann"), "Pay them.")
    server.add(filled(action="files", input=write), Fault.stall(), filled(action="answer", input="Done."))
    async with start() as chats:
        await send(chats, "Pay Ann.", "Microagents")
        await until(lambda: len(server.requests) == 4)
        await chats.runs[A].stop("cancelled")
    async with start() as chats:
        await send(chats, "Try again.")
        await ended(chats)
    asked = server.requests[-1].body["messages"][-1]["content"]
    assert (asked.count("User: Pay Ann."), f"Ran files: {write}" in asked) == (1, True)


async def test_a_program_cannot_go_on_and_gets_no_button(start, server, one_step):
    Path("main.cypher").write_text(chain(action("Speak", "One."), action("Speak", "Two.")))
    server.add("Half done.")
    async with start("--programs", "main.cypher") as chats:
        await send(chats, "Count.", "Program")
        conversation = await ended(chats)
    assert (texts(conversation, "note"), offers(conversation)) == (["Stopped: step limit."], {})


async def test_a_program_that_speaks_and_then_asks_gives_its_answer_once(start):
    Path("main.cypher").write_text(chain(action("Speak", "Soup."), action("AskUser", "Anything else?")))
    async with start("--programs", "main.cypher") as chats:
        await send(chats, "What is for lunch?", "Program")
        await until(lambda: chats.runs[A].needs_user)
        await send(chats, "No.")
        assert texts(await ended(chats), "agent") == ["Soup.", "Anything else?"]


async def test_each_agent_shows_the_system_prompt_that_it_was_sent(start, server):
    Path("project").mkdir()
    Path("project/AGENTS.md").write_text("Write in French.")
    server.add("Pain.", filled(lacking="", met=True, tasks=[], deliverable=[1]))
    async with start("--workspace", "project", "--tools", "files") as chats:
        await send(chats, "Plan a picnic.", "Task loop")
        await ended(chats)
        system_prompt = (await shown(chats, "Agents", "tasks/reviewer")).partition("System prompt")[2]
        assert "Write in French." in system_prompt.partition("Prompt Objective")[0]


async def test_an_mcp_tool_gives_way_to_the_agents_own_tool_of_that_name(start, monkeypatch):
    client = ScriptedClient("Hello.")
    agent = Agent("clerk", client=client, tools=[Tool.from_function(lambda: "Own.", name="math_add")])
    monkeypatch.setattr("agency.cli._own_agent.make_agent", lambda *_: agent)
    async with start(
        "--mcp", shlex.join([sys.executable, str(ROOT / "tests/support/mcp_server.py")])
    ) as chats:
        await send(chats, "Hello.", "Agent")
        assert texts(await ended(chats), "error") == []
    assert {"math_add", "mcp1_math_add"} <= {tool.name for tool in client.requests[0].tools}


async def test_a_shortened_text_is_a_note_in_the_chat(start, server):
    server.add(Fault.stall())
    async with start() as chats:
        await send(chats, "Read it.", "Task loop")
        chats.runs[A].on_event(Event("shortened", agent="tasks", text="Only a part of a.txt fits."))
        await chats.runs[A].stop("cancelled")
        assert texts(await ended(chats), "note") == ["Only a part of a.txt fits.", "Cancelled."]


async def test_an_objective_cannot_be_deleted_while_it_runs(start, server):
    server.add(Fault.stall())
    async with start() as chats:
        await send(chats, "Plan a picnic.", "Task loop")
        await until(lambda: server.requests)
        conversation = await chats.find(A)
        [item] = (await stored_items(conversation, chats.systems))["objective"]
        delete = partial(delete_item, "objective", item.key, conversation, chats.systems)
        with pytest.raises(BusyError):
            await delete()
        await chats.runs[A].stop("cancelled")
        await delete()
        with pytest.raises(ValueError, match="no longer listed"):
            await delete()


async def test_a_stored_answer_says_so_and_offers_a_fresh_run(start, server):
    met = filled(lacking="", met=True, tasks=[], deliverable=[1])
    server.add("Bread.", met, "Cake.", met)
    async with start() as chats:
        await send(chats, "Plan a picnic.", "Task loop")
        assert offers(await ended(chats)) == {}
        await send(chats, "Plan a picnic.")
        assert "stored" in texts(await ended(chats), "note")[-1]
        conversation = await press(chats, "Run afresh")
        assert (texts(conversation, "agent"), offers(conversation)) == (["Bread.", "Bread.", "Cake."], {})
