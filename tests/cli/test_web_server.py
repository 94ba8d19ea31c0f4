"""The web page's server, without a browser."""

import asyncio
import signal

import pytest

from agency import ToolCall, Usage
from agency._storage.database import Database
from agency.cli._web.conversation import Conversation
from agency.cli._web.store import Store
from agency.testing import Fault

from support.helpers import PATIENCE, calling, run_python, said, until
from support.pdfs import pdf
from support.systems import filled
from support.web import Web

pytestmark = pytest.mark.slow

A, B = "a" * 16, "b" * 16
MET = filled(lacking="Nothing", met=True, tasks=[], deliverable=[1, 2])
PNG = b"\x89PNG\r\n\x1a\n"


@pytest.mark.integration
@pytest.mark.usefixtures("real_embedder")
async def test_an_objective_resumes_after_a_cancel_and_a_restart_and_is_stored_with_its_answer(web, server):
    server.add(
        "Bread.", filled(lacking="Drink", met=False, tasks=["Pick a drink"]), Fault.stall(), "Juice.", MET
    )
    await web.start().ready()
    await web.send(A, "Plan a picnic.", "Task loop")
    await until(lambda: len(server.requests) == 3)
    assert "2 running Pick a drink" in await web.panel("Tasks", A)
    await web.call("POST", f"/api/conversations/{A}/cancel", json={})
    assert "2 cancelled Pick a drink" in await web.panel("Tasks", A)
    assert "Plan a picnic. 1 of 2 tasks done, not yet met" in await web.panel("Stored", A)

    await web.restart()
    assert "Bread. Juice." in await web.ask(B, "Plan a picnic.", "Task loop")
    assert "Plan a picnic. 2 of 2 tasks done Bread. Juice." in await web.panel("Stored", B)
    assert "Bread. Juice." in await web.ask(A, "Plan a picnic.")
    assert len(server.requests) == 5


FOLLOW_UPS = {
    "ReAct": ["Final Answer: Noted."],
    "Society": [filled(steps=[]), "Noted."],
    "Microagents": [filled(action="answer", input="Noted.")],
}


@pytest.mark.parametrize(("system", "reply"), [("Agent", "Noted."), ("ReAct", "Final Answer: Noted.")])
async def test_a_memory_deletes_no_stored_message_and_pays_for_no_summary_twice(web, server, system, reply):
    server.add(*[reply] * 30)
    await web.start("--memory", "6000").ready()
    for number in range(5):
        await web.ask(A, f"Mark{number} " + "word " * 1600, system)
    bodies = [str(received.body) for received in server.requests]
    assert "Mark1" not in bodies[-1]
    assert sum("Mark1" in body and "Write the notes" in body for body in bodies) == (system == "ReAct")
    await web.restart()
    await web.ask(A, "And now?", system)
    sent = str(server.requests[-1].body)
    assert ([sent.count(f"Mark{number}") for number in range(5)], sent.count("Noted.")) == ([1] * 5, 5)


async def test_each_system_remembers_its_own_conversation_across_a_restart(web, server):
    await web.start().ready()
    for number, (system, replies) in enumerate(FOLLOW_UPS.items()):
        server.add(*replies)
        assert "Noted." in await web.ask(str(number) * 16, f"My word is word{number}.", system)
    await web.restart()
    for number, replies in enumerate(FOLLOW_UPS.values()):
        server.add(*replies)
        await web.ask(str(number) * 16, "And now?")
        assert [f"word{n}" in str(server.requests[-1].body) for n in range(3)] == [
            n == number for n in range(3)
        ]
    await web.call("DELETE", f"/api/conversations/{'1' * 16}")
    assert sorted(path.name[0] for path in (web.folder / ".agency/web").glob("?" * 16) if path.is_dir()) == [
        "0",
        "2",
    ]


async def test_each_way_that_a_reply_goes_wrong_is_shown(web, server):
    server.add(
        said("Cut sh", finish="length"),
        said(""),
        ["So f", Fault.reset()],
        Fault.status(401, "Bad key."),
        "Fine.",
    )
    await web.start().ready()
    reply, error = (await web.ask(A, "One.", "Agent"))[1:3]
    assert (reply, "Error: The reply was cut" in error) == ("Cut sh Unfinished: failed", True)
    assert (await web.ask(A, "Two."))[-2] == "The reply was empty."
    assert (await web.ask(A, "Three."))[-3] == "So f Unfinished: failed"
    error = (await web.ask(A, "Four."))[-2]
    assert (error.startswith("Error: "), "Bad key." in error) == (True, True)
    assert await web.panel("Agents", A) == "agent failed"
    await web.ask(A, "Five.")
    *_, three, reply, rest = [message["content"] for message in server.requests[-1].body["messages"]]
    assert (three.endswith("Three."), reply, rest) == (True, "So f", "Four.\n\nFive.")

    server.add(Fault.status(401))
    await web.ask(B, "Go.", "Society")
    assert await web.panel("Agents", B) == "Leader failed planner failed"


async def test_a_system_that_gives_up_on_cut_replies_shows_the_text(web, server):
    server.add(*[said("The dose is 1", finish="length")] * 2)
    await web.start().ready()
    reply, stop = (await web.ask(A, "How much?", "Program"))[-3:-1]
    assert (reply, stop.startswith("Stopped: gave up")) == ("The model's last reply The dose is 1", True)


async def until_shown(web, id, text):
    async with asyncio.timeout(PATIENCE):
        while text not in str(await web.state(id)):
            await asyncio.sleep(0.05)


async def test_the_model_learns_of_a_tool_that_was_running_when_the_server_was_killed(web, server):
    server.add("Action: bash\nsleep 60", "Final Answer: No.")
    await web.start("--tools", "bash", "--yes").ready()
    await web.send(A, "Pay.", "ReAct")
    await until_shown(web, A, "Running a tool: 2 s")
    await web.restart()
    await web.ask(A, "Did you?")
    assert [message["content"] for message in server.requests[-1].body["messages"][1:]] == [
        "Question: Pay.",
        "Action: bash\nsleep 60",
        "Observation: Error: interrupted; may have taken effect\n\nQuestion: Did you?",
    ]


async def test_a_request_that_is_too_long_does_not_fail_the_next_one(web, server):
    too_long = Fault.status(400, "Too long.", code="context_length_exceeded")
    server.add(too_long, too_long, "Final Answer: 4", "Final Answer: 6")
    await web.start().ready()
    await web.ask(A, "y" * 9000, "ReAct")
    chat = await web.ask(A, "2 + 2?")
    assert ("4" in chat, sum("no longer sent" in text for text in chat)) == (True, 1)
    await web.restart()
    assert "6" in await web.ask(A, "3 + 3?")
    sent = str(server.requests[-1].body)
    assert ("yyy" in sent, "y" * 3000 in sent) == (True, False)


async def test_a_cancel_keeps_the_order_of_steering_and_marks_a_call_that_never_ran(web, server):
    calls = [ToolCall(f"c{number}", "bash", '{"command": "true"}') for number in (1, 2)]
    server.add(["Once", Fault.stall()], calls)
    await web.start("--tools", "bash", "--real-machine").ready()
    await web.send(A, "Tell.", "Agent")
    await until_shown(web, A, "Once")
    await web.send(A, "In French.")
    await web.call("POST", f"/api/conversations/{A}/cancel", json={})
    await web.send(A, "Go on.")
    await until_shown(web, A, "Waiting for your approval")
    sent = [message["content"] for message in server.requests[-1].body["messages"]]
    assert sent == ["Tell.", "Once", "In French.\n\nGo on."]

    number = await web.press(A, "approval", approved=True)
    await web.call("POST", f"/api/conversations/{A}/cancel", json={})
    first, second = (await web.chat(A))[number : number + 2]
    assert (first.endswith("approved, but not run"), second.endswith("true not run")) == (True, True)


async def test_one_objective_about_other_files_is_another_objective(web, server):
    met = filled(lacking="Nothing", met=True, tasks=[], deliverable=[1])
    server.add("First.", met, "Second.", met)
    await web.start("--tools", "files").ready()
    for id, answer in [(A, "First."), (B, "Second.")]:
        assert answer in await web.ask(id, "Summarise.", "Task loop", [("a.txt", id.encode())])


async def test_a_retry_is_shown_while_it_waits_for_the_model(web, server):
    server.add(Fault.status(503), Fault.stall())
    await web.start().ready()
    await web.send(A, "Hi", "Agent")
    await until(lambda: len(server.requests) == 2)
    state = await web.state(A)
    assert state["status"].startswith("Waiting for the model: ")
    assert "Attempt 1 failed; trying again" in str(state["entries"])


async def test_a_hung_server_is_given_up_on(web, server):
    server.add(Fault.stall(), Fault.stall(), Fault.stall())
    await web.start("--timeout", "0.2").ready()
    await web.send(A, "Hi", "Agent")
    assert (await web.chat(A))[-2].startswith("Error: ")


async def test_dollars_add_up_and_each_turn_has_its_record(web, server):
    server.add(*[said("Hello", usage=Usage(1000, 100))] * 2)
    await web.start("--model", "anthropic:claude-sonnet-4-6", "--explain").ready()
    await web.ask(A, "Hi", "Agent")
    record = (await web.ask(A, "Hi"))[-1]
    assert record.startswith("1,000 tokens in, 100 out, $0.004500, ")
    assert "agent reply claude-sonnet-4-6 ok 1000 100" in record
    assert web.log.count("$0.004500") == 4  # A call and the total, in each of two tables.
    await web.restart()
    assert (await web.state(A))["spent"] == "2,000 tokens in, 200 out, $0.009000"


async def test_a_message_that_is_sent_twice_is_taken_once_and_a_busy_system_refuses_another(web, server):
    server.add(Fault.stall())
    await web.start().ready()
    twice = await asyncio.gather(*(web.send(A, "Go.", "ReAct", key="k") for _ in range(2)))
    assert [response.status_code for response in twice] == [204, 204]
    assert "takes no message now" in (await web.send(A, "More.")).text
    assert (await web.send(B, "Hello.")).status_code == 404

    await until(lambda: server.requests)
    web.process.send_signal(signal.SIGINT)
    await until(lambda: web.process.poll() is not None)
    assert "Traceback" not in web.log
    await web.restart()
    assert (await web.chat(A))[:2] == ["Go.", "The server stopped in the middle of this run."]


async def test_files_go_to_the_model_or_the_workspace_and_nowhere_else(web, server):
    server.add("Seen.", "Final Answer: Seen.")
    await web.start().ready()
    await web.ask(A, "Look.", "Agent", [("a.PNG", PNG), ("notes.txt", "\ufeffCafé\r\nau lait".encode())])
    content = str(server.requests[0].body["messages"][0]["content"])
    assert ("data:image/png;base64" in content, "The file notes.txt:\\nCafé\\nau lait" in content) == (
        True,
        True,
    )
    assert "a.bin is not UTF-8 text" in (await web.send(A, "Look.", files=[("a.bin", b"\xff\x00")])).text
    assert "larger than 10 MiB" in (await web.send(A, "", files=[("a.txt", bytes(10 * 2**20 + 1))])).text

    files = [("../../up é.pdf", pdf("One.")), ("C:\\x\\up é.pdf", b"two"), (".env", b"three")]
    await web.ask(B, "", "ReAct", files)
    workspace = web.folder / f".agency/web/{B}/files"
    assert await web.panel("Files", B) == "env up é-2.pdf up é.pdf"
    assert "Its path is: up é-2.pdf)" in server.requests[1].body["messages"][-1]["content"]
    got = await web.call("GET", "/api/files", params={"id": B, "name": "up é-2.pdf"})
    assert (got.content, got.headers["content-disposition"]) == (
        b"two",
        "attachment; filename*=UTF-8''up%20%C3%A9-2.pdf",
    )

    (web.folder / "secret").write_text("key")
    (workspace / "link").symlink_to(web.folder / "secret")
    (workspace / ".hidden").write_text("key")
    (workspace / "alias").symlink_to(".hidden")
    for name in ("link", "alias", "../../../../secret", str(web.folder / "secret"), ".hidden", "a\0b", ""):
        assert (await web.call("GET", "/api/files", params={"id": B, "name": name})).status_code == 404
    assert (await web.send("%2E%2E", "Hi", "ReAct")).status_code in (404, 405, 422)


async def test_only_the_page_itself_is_served(web, server):
    await web.start().ready()
    path, body = f"/api/conversations/{A}/messages", {"key": "k", "text": "Hi", "system": "Agent"}
    for headers, status in [
        ({"Host": f"elsewhere.example:{web.port}"}, 400),
        ({"Origin": "http://elsewhere.example"}, 403),
        ({"Origin": "http://127.0.0.1:9"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Content-Type": "text/plain"}, 415),
    ]:
        assert (await web.call("POST", path, json=body, headers=headers)).status_code == status
    assert (await web.state(A), server.requests) == (None, [])


@pytest.mark.parametrize("flags", [[], ["--host", "127.0.0.2"]])
async def test_the_page_needs_the_printed_token_which_outlasts_a_restart(web, server, flags):
    (web.folder / ".agency/web").mkdir(parents=True)
    (web.folder / ".agency/web/token").write_text("cloned")
    (web.folder / ".agency/web/token").chmod(0o644)
    await web.start(*flags).ready()
    cookie, web.cookie = web.cookie, {}
    for path in ("/", "/api/state", "/static/page.js", "/?token=cloned", "/?token=é"):
        assert (await web.call("GET", path)).status_code == 401
    assert ((await web.send(A, "Hi", "Agent")).status_code, server.requests) == (401, [])
    entered = await web.call("GET", web.printed.removeprefix(web.url))
    assert (entered.headers["location"], "HttpOnly" in entered.headers["set-cookie"]) == ("/", True)
    await web.restart(*flags)
    assert web.cookie == cookie
    assert (await web.call("GET", "/api/state")).status_code == 200


async def test_a_change_to_the_users_folder_is_told_in_the_chat_and_can_be_undone(web, server):
    (web.folder / "job").mkdir()
    (web.folder / "job/a.txt").write_text("mine")
    server.add(calling("files", action="write", path="a.txt", content="lost"), "Done.")
    await web.start("--workspace", "job", "--tools", "files").ready()
    assert "Changed: job/a.txt" in await web.ask(A, "Go.", "Agent")
    assert run_python("-m", "agency", "undo", cwd=web.folder).returncode == 0
    assert (web.folder / "job/a.txt").read_text() == "mine"


async def test_an_objective_is_not_answered_from_the_workspace_of_an_earlier_server(web, server):
    for id, name in ((A, "alice"), (B, "bob")):
        server.add(f"Of {name}.", filled(lacking="", met=True, tasks=[], deliverable=[1]))
        await web.restart("--workspace", name, "--tools", "files")
        assert f"Of {name}." in await web.ask(id, "Sum up the bill.", "Task loop")


async def test_a_second_server_in_the_folder_leaves_the_first_ones_run_alone(web, server):
    server.add(Fault.stall())
    await web.start().ready()
    await web.send(A, "Hi", "Agent")
    second = Web(web.folder, server.url)
    try:
        await second.start().ready()
        assert (await second.state(A), "keeps its own" in second.log) == (None, True)
    finally:
        second.kill()
    assert (await web.state(A))["status"]


async def test_a_conversation_is_written_only_when_it_has_changed(tmp_path, monkeypatch):
    writes, write = [], Database.write
    monkeypatch.setattr(Database, "write", lambda self, work: writes.append(work) or write(self, work))
    store, conversation = Store(tmp_path / "conversations.db"), Conversation(A, "Agent", "Title")
    changes = [
        lambda: None,
        lambda: conversation.add("you", "Hello."),
        lambda: conversation.board.begin("agent"),
        lambda: setattr(conversation, "history", ["User: Hello."]),
    ]
    for count, change in enumerate(changes, start=1):
        change()
        await store.save(conversation)
        await store.save(conversation)
        assert len(writes) == count
    loaded = await store.load(A)
    assert (loaded.entries, loaded.history) == (conversation.entries, conversation.history)
    assert list(loaded.board.cards) == ["agent"]
