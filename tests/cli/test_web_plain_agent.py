"""The page's plain agent, whose messages `Conversations` keeps, and a user's own agent in its place."""

import asyncio
import json
import signal

import pytest

from agency import Log, ToolCall, Usage
from agency.testing import Fault

from support.helpers import PATIENCE, calling, said, until
from support.own_agent import write_shop
from support.replies import IMAGE
from support.small_mcp_server import small_server

pytestmark = pytest.mark.slow

A, B = "a" * 16, "b" * 16
ON_THE_MACHINE = ("--tools", "bash", "--real-machine")


def sent(server):
    return [message["content"] for message in server.requests[-1].body["messages"]]


async def test_the_page_s_turns_are_logged(web, server, tmp_path):
    server.add("Four.")
    await web.start("--log", str(tmp_path / "turns.db")).ready()
    await web.ask(A, "2 + 2?", "Agent")
    async with Log(tmp_path / "turns.db") as log, asyncio.timeout(PATIENCE):
        while not (turns := await log.turns(conversation=A, failed=False)):
            await asyncio.sleep(0.01)
        [call] = await log.calls(turns[0].id)
    assert (call.body, call.reply.message.text) == (server.requests[0].body, "Four.")


async def test_a_cancelled_message_whose_image_is_refused_does_not_fail_the_next(web, server):
    server.add(Fault.stall(), Fault.status(400, "Could not process image"), "Four.", "Six.")
    await web.start().ready()
    await web.send(A, "Look.", "Agent", [("a.png", IMAGE.data)])
    await until(lambda: server.requests)
    await web.cancel(A)
    chat = await web.ask(A, "2 + 2?")
    [note] = [html for _, html in (await web.state(A))["entries"] if "no longer sent" in html]
    assert ("Four." in chat, note.startswith('<p class="note">')) == (True, True)
    await web.restart()
    assert ("Six." in await web.ask(A, "3 + 3?"), "base64" in str(sent(server))) == (True, False)


@pytest.mark.parametrize("ending", ["kill", "cancel"])
async def test_steering_and_the_reason_for_a_decline_reach_the_model(web, server, ending):
    calls = [ToolCall(f"c{number}", "bash", '{"command": "true"}') for number in (1, 2)]
    server.add(Fault.stall(), calls, "Bon.", "Kept.")
    await web.start(*ON_THE_MACHINE).ready()
    await web.send(A, "Tell.", "Agent")
    await until(lambda: server.requests)
    await web.send(B, "Clean up.", "Agent")
    await web.press(B, "approval", approved=False, reason="I need it.")
    await web.send(B, "Be careful.")
    await web.send(A, "In French.")
    await (web.restart(*ON_THE_MACHINE) if ending == "kill" else asyncio.gather(web.cancel(A), web.cancel(B)))

    await web.ask(A, "Well?")
    assert sent(server) == ["Tell.\n\nIn French.\n\nWell?"]
    chat = await web.ask(B, "Well?")
    assert (sent(server)[2].endswith("I need it."), sent(server)[-1]) == (True, "Be careful.\n\nWell?")
    assert [text.rpartition("true ")[2] for text in chat[1:3]] == ["declined: I need it.", "not run"]
    assert chat[3] == "Be careful."  # The declined call is not also shown as a step that failed.


@pytest.mark.parametrize(
    "reply",
    [["Once upon", Fault.reset()], said("Once upon", finish="length")],
    ids=["broken connection", "token limit"],
)
async def test_the_model_remembers_a_reply_that_was_cut_off_once(web, server, reply):
    server.add(reply, Fault.status(401), "The end.")
    await web.start().ready()
    await web.ask(A, "Tell.", "Agent")
    await web.ask(A, "Finish it.")
    await web.ask(A, "Please.")
    assert sent(server) == ["Tell.", "Once upon", "Finish it.\n\nPlease."]


async def test_a_turn_that_a_kill_cut_off_goes_on_at_once_and_runs_no_tool_twice(web, server):
    server.add(calling("bash", command="echo x >> runs"), Fault.stall(), "Done.")
    await web.start(*ON_THE_MACHINE, "--yes").ready()
    await web.send(A, "Go.", "Agent")
    await until(lambda: len(server.requests) == 2)
    await web.restart(*ON_THE_MACHINE, "--yes")
    number = await web.press(A, "offer")
    assert "Done." in await web.chat(A)
    await web.call("POST", f"/api/conversations/{A}/offers/{number}", json={})  # As from a second tab.
    assert ((await web.state(A))["status"], len(server.requests)) == ("", 3)
    assert [path.read_text() for path in web.folder.glob(".agency/web/*/files/runs")] == ["x\n"]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
async def test_an_own_agents_approval_waits_through_a_restart_inside_a_helper(web, server, stop):
    write_shop(web.folder, server.url)
    calls = [calling("refund", f"r{order}", order=order) for order in (1, 2)]
    server.add(calling("helper", message="Do it."), calls, "Inner words.", "Refunded.")
    await web.start("--agent", "shop:clerk").ready()
    await web.send(A, "Refund me.", "Agent")
    first = await web.press(A, "approval", approved=True)
    web.process.send_signal(stop)
    await until(lambda: web.process.poll() is not None)
    assert not (web.folder / "refunds").exists()
    assert (web.folder / "closed").exists() == (stop == signal.SIGINT)

    await web.start("--agent", "shop:clerk").ready()
    second = await web.press(A, "approval", approved=False, reason="Once is enough.")
    chat = await web.chat(A)
    assert (chat[first][-9:], chat[second][-15:], chat[-2]) == (" approved", "Once is enough.", "Refunded.")
    assert ((web.folder / "refunds").read_text(), "Inner words." in chat) == ("1\n", False)
    assert sent(server)[:2] == ["You are a clerk.", "Refund me."]
    late = await web.call("POST", f"/api/conversations/{A}/approvals/{second}", json={"approved": True})
    assert (late.status_code, "It was declined" in late.text) == (400, True)


async def test_an_own_agent_hands_over_and_the_systems_get_only_its_model(web, server):
    write_shop(web.folder, server.url)
    dear = said("Final Answer: 4", usage=Usage(1_000_000, 1))
    server.add(calling("billing"), "Billing here.", "Still billing.", dear)
    await web.start("--agent", "shop:clerk", "--budget", "0.1").ready()
    await web.ask(A, "Bill?", "Agent")
    await web.ask(A, "More?")
    assert (sent(server)[0], (await web.state(A))["system"]) == ("You do bills.", "clerk")
    assert "4" in await web.ask(B, "2 + 2?", "ReAct")
    assert ("clerk" in str(sent(server)), "refund" in str(server.requests[-1].body)) == (False, False)
    assert ("budget" in (await web.ask(A, "Again?"))[-1], len(server.requests)) == (True, 4)


async def test_an_own_approve_does_not_stand_in_for_the_users_yes_to_the_real_machine(web, server):
    write_shop(web.folder, server.url)
    with (web.folder / "shop.py").open("a") as file:
        file.write("lax = clerk.fork(approve=lambda call: True)\n")
    server.add(calling("bash", command="touch made"), "Not made.")
    await web.start("--agent", "shop:lax", *ON_THE_MACHINE).ready()
    await web.send(A, "Go.", "Agent")
    await web.press(A, "approval", approved=False)
    assert ("Not made." in await web.chat(A), list(web.folder.rglob("made"))) == (True, [])


async def test_the_tool_of_a_config_waits_for_approval_and_the_config_is_read_once(web, server):
    config, letter = web.folder / "mcp.json", web.folder / "letter.txt"
    config.write_text(json.dumps({"servers": {"s": small_server()}}))
    letter.write_text("Dear Ann")
    server.add(calling("s__t", remove="letter.txt"), "Removed.")
    await web.start("--mcp", "mcp.json").ready()
    config.unlink()
    await web.send(A, "Go.", "Agent")
    await web.press(A, "approval", approved=True)
    assert ("Removed." in await web.chat(A), letter.exists()) == (True, False)
