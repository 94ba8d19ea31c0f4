"""The panels beside the web page's chat, driven in a real browser."""

from pathlib import Path

import pytest
from playwright.async_api import expect

from agency import Event
from agency.cli._web.conversation import Conversation
from agency.cli._web.store import Store
from agency.systems import Microagent, TaskLoop
from agency.systems.microagents._store import MicroagentStore
from agency.systems.programs._memory import Memory
from agency.systems.society._people import Member
from agency.systems.society._store import SocietyStore

from support.browser import browser
from support.helpers import PATIENCE
from support.systems import Words, filled, scripted
from support.web import opened, send

pytestmark = pytest.mark.integration
expect.set_options(timeout=PATIENCE * 1000)

A = "a" * 16


async def store(web, conversation):
    """Store a conversation for the server to find, and return its own folder."""
    folder = web.folder / ".agency/web" / conversation.id
    folder.mkdir(parents=True)
    stored = Store(folder.parent / "conversations.db")
    await stored.save(conversation)
    await stored.aclose()
    return folder


async def opened_at(context, web, panel):
    page = await opened(context, web.printed)
    await page.goto(f"{web.url}/c/{A}")
    await page.get_by_role("tab", name=panel).click()
    return page


async def test_an_agent_in_a_long_tree_opens_in_view_with_its_system_prompt(web, server):
    conversation = Conversation(A, "ReAct", "A long tree")
    for number in range(60):
        text = f"Question {number}." + "\nAnd more." * 60
        conversation.board.on_event(
            Event("message", agent=f"helper {number}", parent="react", text=text, data={"role": "user"})
        )
    await store(web, conversation)
    server.add("Final Answer: Hello.")
    await web.start().ready()
    async with browser() as context:
        page = await opened_at(context, web, "Agents")
        for name in ("helper 25", "helper 59"):
            await page.locator("#tree").get_by_text(name, exact=True).click()
            await expect(page.locator("#details")).to_contain_text(name.replace("helper", "Question"))
            await expect(page.get_by_role("heading", name="Prompt", exact=True)).to_be_in_viewport()
            await expect(page.locator("#tree [aria-pressed=true]")).to_be_in_viewport()
            await expect(page.get_by_role("heading", name="Transcript")).to_be_in_viewport()
            await page.locator("#details").evaluate("details => details.scrollTo(0, details.scrollHeight)")

        await send(page, "Greet me.")
        await page.locator("#tree").get_by_text("react", exact=True).click()
        await expect(page.get_by_role("heading", name="System prompt")).to_be_in_viewport()
        await expect(page.locator("#details")).to_contain_text(
            server.requests[0].body["messages"][0]["content"]
        )


async def test_a_refused_download_gives_its_reason_and_another_is_saved(web):
    files = await store(web, Conversation(A, "ReAct", "Files")) / "files"
    (files / "notes").mkdir(parents=True)
    (files / "notes/café.html").write_bytes(b"<p>\xff")
    with (files / "huge.bin").open("wb") as file:
        file.truncate(100 * 2**20 + 1)
    await web.start().ready()
    async with browser() as context:
        page = await opened_at(context, web, "Files")
        await page.set_viewport_size({"width": 400, "height": 700})  # The chat is out of sight.
        await page.get_by_role("button", name="Details").click()
        await page.get_by_text("huge.bin").click()
        await expect(page.get_by_role("alert")).to_contain_text("huge.bin is larger than 100 MiB.")
        async with page.expect_download() as started:
            await page.get_by_text("notes/café.html").click()
        download = await started.value
        assert (download.suggested_filename, Path(await download.path()).read_bytes()) == (
            "café.html",
            b"<p>\xff",
        )
        await expect(page.get_by_role("alert")).to_have_count(0)


async def test_stored_has_the_newest_first_and_the_starters_folded_and_deletes_each_kind(web):
    folder, state = await store(web, Conversation(A, "Society", "Stored")), web.folder / ".agency"
    leader = Member(name="Leader", persona="")
    agents, actions = MicroagentStore(state / "microagents.db"), Memory(state / "programs.db", Words(), {})
    await agents.add_starters()
    starters = await agents.all()
    for age in ("Old", "New"):
        agent, _ = scripted("Long.\n\n" * 200, filled(lacking="", met=True, tasks=[], deliverable=[1]))
        await TaskLoop(agent, path=state / "tasks.db", name=age, embedder=Words()).run(f"{age} objective")
        await SocietyStore(folder / "society.db", leader).add_memories(leader, [f"{age} memory"])
        await actions.note_action(f"{age} action")
        await agents.add([Microagent(id=age, purpose=f"{age} agent", prompt="")])
    assert len(await actions.find_actions("action")) == 2
    await web.start().ready()
    async with browser() as context:
        page = await opened_at(context, web, "Stored")
        kinds, listed = ["objective", "agent", "memory", "action"], page.locator(".stored .what:visible")
        await expect(listed).to_have_text([f"{age} {kind}" for kind in kinds for age in ("New", "Old")])
        await expect(page.get_by_text("New agent")).to_be_in_viewport()

        page.on("dialog", lambda dialog: dialog.accept())
        for kind in kinds:
            await page.locator(".stored", has_text=f"New {kind}").get_by_role("button").click()
            await expect(page.get_by_text(f"New {kind}")).to_have_count(0)
        await expect(listed).to_have_text([f"Old {kind}" for kind in kinds])
        assert await actions.find_actions("action") == ["Old action"]

        await page.get_by_text(f"Starters ({len(starters)})").click()
        await page.locator("#starters .stored").first.get_by_role("button").click()
        await expect(page.get_by_text(f"Starters ({len(starters)})")).to_have_count(0)
        await expect(page.locator("#starters .stored").first).to_be_visible()
