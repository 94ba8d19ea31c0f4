"""Deferred tools, long results and tools' instructions under the systems."""

import json
import re

import pytest

from agency import Tool, ToolError
from agency.systems import Microagents, Society, TaskLoop
from agency.tools import ToolSearch

from support.deferred import TOOLS, call, deferred, offered, search
from support.helpers import calling, texts
from support.systems import Words, action, chain, filled, interpreting, of_kind, scripted, using

LOG = "".join(f"line {number}\n" for number in range(3000))
READ_LOG = deferred("read_log", "Give the whole log.", run=lambda **_: LOG, instructions="Logs are in UTC.")


def all_text(client):
    return "\n".join(text for request in client.requests for text in texts(request.messages))


async def test_a_task_finds_a_tool_and_reads_the_rest_of_its_result():
    def read(request):
        id = re.search(r'id="(\w+)"', request.messages[-1].text)[1]
        return calling("read_result", "r", id=id, find="line 1700")

    review = filled(lacking="", met=True, tasks=[], deliverable=[1])
    steps = [search("log"), call(READ_LOG), read, lambda request: request.messages[-1].text, review]
    agent, client = scripted(*steps, tools=[*TOOLS, READ_LOG])
    outcome = await TaskLoop(agent, embedder=Words()).run("Read the log.")
    assert outcome.answer.endswith(": line 1700")
    assert offered(client)[:2] == [["search_tools"], ["search_tools", "read_log"]]
    assert READ_LOG.instructions in all_text(client)


@pytest.mark.parametrize(("command", "system"), [("society", Society), ("microagents", Microagents)])
async def test_a_system_that_cannot_search_is_told_of_every_tool_and_of_no_other(command, system):
    _, steps = using(command, "read_log", {"id": "1"}, None)
    agent, client = scripted(*steps, tools=[READ_LOG, ToolSearch()])
    options = {"embedder": Words()} if system is Microagents else {}
    outcome = await system(agent, **options).run("Read the log.")
    assert outcome.answer == "Done."
    assert all(
        text in all_text(client) for text in (READ_LOG.description, READ_LOG.instructions, "line 2999")
    )
    assert not re.search("search_tools|read_result", all_text(client))


@pytest.mark.parametrize("command", ["society", "microagents", "program"])
async def test_a_long_error_keeps_the_failure_in_its_middle(command):
    def check():
        raise ToolError(f"{LOG}FAILED test_slug: 'A-b' is not 'a-b'\n{LOG}")

    tools = [Tool.from_function(check, max_chars=2000)]
    if command == "program":
        main = chain(action("check"), action("Speak", prompt="Sum it up."))
        system, client = interpreting(main, "Done.", agent={"tools": tools})
    elif command == "society":
        steps = using(command, "check", {}, None)[1][:4]
        agent, client = scripted(*steps, filled(steps=[]), "Done.", tools=tools)
        system = Society(agent)
    else:
        agent, client = scripted(*using(command, "check", {}, None)[1], tools=tools)
        system = Microagents(agent, embedder=Words())
    outcome = await system.run("Mend it.")
    assert "'A-b' is not 'a-b'" in all_text(client)
    assert any("an error of check" in text for text in of_kind(outcome, "shortened"))
    assert len(of_kind(outcome, "tool_end")[0]) < 2100


async def test_a_program_uses_a_deferred_tool_by_its_instructions():
    main = chain(action("read_log", prompt="Today's."), action("Speak", prompt="Sum it up."))
    system, client = interpreting(main, json.dumps({"id": "1"}), "Done.", tools=[READ_LOG])
    outcome = await system.run("Read the log.")
    assert outcome.answer == "Done."
    assert all(text in all_text(client) for text in (READ_LOG.instructions, "line 2999"))
    assert "read_result" not in all_text(client)
