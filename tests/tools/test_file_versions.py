"""A model cannot overwrite a file that has changed since it read it."""

import pytest

from agency import Agent, BufferMemory, Conversations, ToolError
from agency.systems import ReAct
from agency.testing import ScriptedClient
from agency.tools import Files

from support.helpers import calling

READ = {"action": "read"}
LINE = {"action": "read", "end_line": 1}
WRITE = {"action": "write", "content": "mine\n"}
EDIT = {"action": "edit", "old": "one", "new": "1"}
APPEND = {"action": "append", "content": "more\n"}
CHANGE = "someone else changes the file"
REFUSAL = "Error: a has changed since you last read or wrote it"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "a").write_text("one\ntwo\n")
    return tmp_path / "a"


@pytest.fixture
def agent(file):
    return Agent("a", client=ScriptedClient(), tools=[Files(file.parent)])


def change(file):
    file.write_text(file.read_text() + "theirs\n")


async def act(agent, arguments):
    agent.listen("Go on.")
    await agent.respond(client=ScriptedClient(calling("files", **{"path": "a"} | arguments), "Done."))
    return agent.messages[-2].text


@pytest.mark.parametrize(
    ("steps", "is_refused"),
    [
        ([], False),
        ([READ, EDIT, APPEND, {**WRITE, "content": "first"}], False),
        ([READ, CHANGE], True),
        ([READ | {"path": "./b/../a"}, CHANGE], True),
        ([LINE, CHANGE], True),
        ([WRITE, CHANGE], True),
        ([READ, CHANGE, WRITE], True),
        ([READ, CHANGE, READ], False),
        ([READ, CHANGE, LINE], True),
        ([READ, CHANGE, LINE | {"end_line": 3}], False),
        ([READ, CHANGE, EDIT], True),
        ([READ, CHANGE, APPEND], True),
    ],
)
async def test_a_write_needs_the_version_that_the_model_knows(agent, file, steps, is_refused):
    for step in steps:
        change(file) if step == CHANGE else await act(agent, step)
    assert (await act(agent, WRITE)).startswith(REFUSAL if is_refused else "Wrote")
    assert ("theirs" in file.read_text()) == is_refused


@pytest.mark.parametrize(
    ("is_changed", "calls", "is_refused"),
    [
        (True, [READ], True),
        (True, [READ, EDIT], True),
        (False, [READ], False),
        (False, [EDIT, APPEND], False),
    ],
)
async def test_a_reading_in_the_same_reply_does_not_allow_a_write(agent, file, is_changed, calls, is_refused):
    await act(agent, READ)
    if is_changed:
        change(file)
    agent.listen("Go on.")
    reply = [calling("files", f"c{n}", path="a", **each) for n, each in enumerate([*calls, WRITE])]
    await agent.respond(client=ScriptedClient(reply, "Done."))
    assert agent.messages[-2].text.startswith(REFUSAL if is_refused else "Wrote")
    assert ("theirs" in file.read_text()) == is_refused


@pytest.mark.parametrize("step", [None, LINE, EDIT, APPEND])
async def test_it_holds_once_a_memory_has_dropped_the_reading(agent, file, step):
    agent = agent.fork(memory=BufferMemory(7))
    await act(agent, READ)
    change(file)
    for _ in range(3):
        assert (await act(agent, WRITE | {"path": "new"})).startswith("Wrote")
    if step:
        await act(agent, step)
    assert (await act(agent, WRITE)).startswith("Error: a may have text that you have not read")
    assert "theirs" in file.read_text()
    await act(agent, READ)
    assert (await act(agent, WRITE)).startswith("Wrote")


async def test_a_system_forgets_no_reading_whatever_memory_its_agent_has(agent):
    run, [files] = ReAct(agent.fork(memory=BufferMemory(7)))._start("Go."), agent.config.tools
    assert (await run.use("a", files, calling("files", path="a", **WRITE).arguments)).startswith("Wrote")


async def test_an_edit_keeps_the_change_of_another_and_tells_of_it(agent, file):
    await act(agent, READ)
    change(file)
    assert (await act(agent, EDIT)).endswith("The file has other changes that you have not read.")
    assert file.read_text() == "1\ntwo\ntheirs\n"


@pytest.mark.parametrize("event", ["removed", "touched", "made the same", "made binary and read"])
async def test_a_write_that_loses_nothing_unseen_is_allowed(agent, file, event):
    await act(agent, READ)
    file.unlink()
    if event != "removed":
        file.write_bytes({"touched": b"one\ntwo\n", "made the same": b"mine\n"}.get(event, b"\xff"))
    if event == "made binary and read":
        assert "not UTF-8" in await act(agent, READ)
    assert (await act(agent, WRITE)).startswith("Wrote")


async def test_each_fork_knows_what_its_own_history_has(agent):
    await act(agent, READ)
    first, second = (agent.fork(messages=agent.messages) for _ in range(2))
    assert (await act(first, EDIT)).startswith("Replaced")
    assert (await act(second, WRITE)).startswith(REFUSAL)
    assert (await act(first, WRITE)).startswith("Wrote")


async def test_a_helpers_change_is_unknown_to_its_caller(agent):
    await act(agent, READ)
    helper = agent.fork("helper", client=ScriptedClient(calling("files", path="a", **EDIT), "Edited."))
    agent.listen("Ask the helper.")
    script = ScriptedClient(calling("helper", message="Edit."), "Done.")
    await agent.respond(client=script, tools=[helper.as_tool("Edits.")])
    assert (await act(agent, WRITE)).startswith(REFUSAL)


async def test_it_holds_after_saving_and_on_another_worker(agent, file, tmp_path):
    other = agent.fork(tools=[Files(tmp_path)])
    async with Conversations(tmp_path / "chats.db").open(agent, "c") as opened:
        await act(opened, READ)
        opened.save(tmp_path / "saved.json")
    change(file)
    async with Conversations(tmp_path / "chats.db").open(other, "c") as opened:
        assert (await act(opened, WRITE)).startswith(REFUSAL)
    other.load(tmp_path / "saved.json")
    assert (await act(other, WRITE)).startswith(REFUSAL)


async def test_the_methods_are_neither_checked_nor_taken_for_the_models_reading(agent, file):
    files = Files(file.parent)

    def tidy() -> str:
        """Tidy the file."""
        change(file)
        files.write("a", files.read("a").upper())
        return "Tidied."

    await act(agent, READ)
    agent.listen("Tidy it.")
    await agent.respond(client=ScriptedClient(calling("tidy"), "Done."), tools=[tidy])
    assert (await act(agent, WRITE)).startswith(REFUSAL)
    assert file.read_text() == "ONE\nTWO\nTHEIRS\n"


async def test_it_holds_for_the_calls_that_a_system_makes(agent, file):
    run, [files] = ReAct(agent)._start("Go."), agent.config.tools
    await run.use("a", files, calling("files", path="a", **READ).arguments)
    await run.use("b", files, calling("files", path="a", **EDIT).arguments)
    assert (await run.use("a", files, calling("files", path="a", **WRITE).arguments)).startswith("Wrote")
    change(file)
    with pytest.raises(ToolError, match="has changed since"):
        await run.use("a", files, calling("files", path="a", **WRITE).arguments)
