"""The web page, driven in a real browser."""

import asyncio
import re
import threading
import time

import psutil
import pytest
from playwright.async_api import expect

from agency.cli._web.conversation import Conversation
from agency.cli._web.store import Store
from agency.testing import Fault

from support.browser import browser
from support.helpers import PATIENCE, calling, said, until
from support.own_agent import write_shop
from support.site import site
from support.systems import filled
from support.web import opened, send

pytestmark = pytest.mark.integration
expect.set_options(timeout=PATIENCE * 1000)


def open_calls(server):
    port = int(server.url.split(":")[2].split("/")[0])
    return [
        c for c in psutil.Process().net_connections() if c.laddr.port == port and c.status == "ESTABLISHED"
    ]


def held(reply):
    """Return a step that answers only once the event beside it is set."""
    release = threading.Event()

    async def step(_):
        while not release.is_set():
            await asyncio.sleep(0.02)
        return reply

    return step, release


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def test_a_conversation_outlasts_a_reload_and_a_killed_server_and_can_be_deleted(web, server):
    server.add("Hello, Ada.", ["The story so", Fault.stall()], "Ada.")
    await web.start().ready()
    async with browser() as context:
        page = await opened(context, web.printed)
        await send(page, "I am Ada.")
        await expect(page.locator(".record")).to_have_count(1)
        await send(page, "Tell a story.")
        await page.get_by_label("Message").fill("Who am I?")
        await page.reload()
        await expect(page.locator(".agent")).to_have_text(["Hello, Ada.", "The story so"])
        await expect(page.locator("#status")).to_contain_text("Waiting for the model: 2 s")

        web.kill()
        await expect(page.locator("#offline")).to_be_visible()
        await web.restart()
        await expect(page.locator(".mark")).to_have_text("Unfinished: interrupted")
        await expect(page.locator(".agent")).to_have_text(["Hello, Ada.", "The story so"])
        await expect(page.locator("#tree")).to_have_text("agent interrupted")
        await page.get_by_label("Message").press("Enter")  # The draft is still there.
        await expect(page.locator(".agent").last).to_have_text("Ada.")
        sent = [message["content"] for message in server.requests[-1].body["messages"]]
        assert sent == ["I am Ada.", "Hello, Ada.", "Tell a story.", "The story so", "Who am I?"]

        other = await opened(context, web.printed)
        await other.get_by_role("link", name="I am Ada.").click()
        await expect(other.locator(".you")).to_have_count(3)
        assert other.url == page.url
        other.on("dialog", lambda dialog: dialog.accept())
        await button(other, "Delete").click()
        await expect(page.locator("#problem")).to_contain_text("no such conversation")
        await web.restart()
        assert await web.state(page.url[-16:]) is None


async def test_the_page_catches_up_after_a_dropped_connection(web, server):
    step, release = held("Written while you were away.")
    server.add(step, "Second.")
    await web.start().ready()
    async with browser() as context:
        page = await opened(context, web.printed)
        await send(page, "Write.")
        await page.evaluate("window.isSamePage = true")
        await context.set_offline(True)
        await expect(page.locator("#offline")).to_be_visible()
        release.set()
        await web.chat(page.url[-16:])
        await page.get_by_label("Message").fill("And then?")
        await button(page, "Send").click()
        await expect(page.locator("#problem")).to_contain_text("may not have reached the server")

        await context.set_offline(False)
        await expect(page.locator(".agent")).to_have_text("Written while you were away.")
        await expect(page.locator("#offline")).to_be_hidden()
        await button(page, "Send").click()
        await expect(page.locator(".you")).to_have_text(["Write.", "And then?"])
        await expect(page.locator(".agent").last).to_have_text("Second.")
        assert await page.evaluate("window.isSamePage")


async def test_a_message_whose_answer_is_lost_is_not_sent_again_after_a_reload(web, server):
    dropped = asyncio.Event()

    async def deliver_and_drop(route):
        await route.fetch()
        await route.abort()
        dropped.set()

    server.add("Final Answer: Paid.")
    await web.start().ready()
    async with browser() as context:
        page = await opened(context, web.printed)
        await page.get_by_label("ReAct").check()
        await page.get_by_label("Message").fill("Pay.")
        await page.reload()
        # A poll that got through would tell the page of the message before the reload.
        await context.route("**/api/state*", lambda poll: poll.abort())
        await expect(page.locator("#offline")).to_be_visible()
        await context.route("**/messages", deliver_and_drop)
        await button(page, "Send").click()
        await until(lambda: dropped.is_set() and server.requests)
        await page.reload()
        await context.unroute_all(behavior="wait")
        await expect(page.locator(".agent")).to_have_text("Paid.")
        await expect(page.get_by_label("Message")).to_have_value("")


async def test_ten_tabs_run_at_once_and_a_run_outlasts_its_tab(web, server):
    wait, release = held(None)

    async def echo(request):
        await wait(request)
        return f"Re: {request.body['messages'][-1]['content']}"

    server.add(*[echo] * 10)
    await web.start().ready()
    async with browser() as context:
        pages = [await opened(context, web.printed) for _ in range(10)]
        for number, page in enumerate(pages):
            await send(page, f"Tab {number}")
        await expect(pages[0].locator("#sidebar .busy")).to_have_count(10)
        closed = pages[-1].url
        await pages.pop().close()
        release.set()
        pages.append(await opened(context, closed))
        for number, page in enumerate(pages):
            await expect(page.locator(".agent")).to_have_text(f"Re: Tab {number}")


async def test_a_tool_is_approved_in_another_tab_or_declined_with_a_reason(web, server):
    server.add(
        calling("bash", command="echo one > a.txt #\u202e"),
        calling("bash", "c2", command="rm a.txt"),
        "Kept.",
    )
    await web.start("--tools", "bash", "--real-machine").ready()
    async with browser() as context:
        page = await opened(context, web.printed)
        await send(page, "Make a file.")
        await expect(page.locator(".approval pre")).to_have_text("bash echo one > a.txt #\\u202e")
        await expect(page.locator("#sidebar .busy")).to_have_text("needs you")
        assert not list(web.folder.rglob("a.txt"))
        await button(await opened(context, page.url), "Approve").click()
        await expect(page.locator(".approval")).to_have_count(2)
        await page.get_by_label("Why not").fill("I need it.")
        await button(page, "Decline").click()
        await expect(page.locator(".agent")).to_have_text("Kept.")
        await expect(page.locator(".approval .mark")).to_have_text(["approved", "declined: I need it."])
        assert "I need it." in server.requests[-1].body["messages"][-1]["content"]

        await page.get_by_role("tab", name="Files").click()
        async with page.expect_download() as download:
            await page.get_by_role("link", name="a.txt").click()
        assert (await (await download.value).path()).read_text() == "one\n"


async def test_a_run_is_seen_and_stopped_from_elsewhere_and_a_click_opens_an_agent(web, server):
    plan = filled(steps=[{"action": "invite", "goal": "x"}, {"action": "talk", "goal": "y"}])
    server.add(plan, filled(name="Ann", persona="A poet.", tools=[]))
    server.add(filled(to="Ann", message="Write."), Fault.stall())
    await web.start().ready()
    [listening] = [c for c in psutil.Process(web.process.pid).net_connections() if c.status == "LISTEN"]
    assert listening.laddr.ip == "127.0.0.1"
    async with browser() as context:
        page = await opened(context, web.printed)
        await send(page, "Write a poem.", to="Society")
        await expect(page.locator("#tree")).to_contain_text("Ann working planner thinking")
        await expect(page.locator("#tree")).to_contain_text("Leader waiting")
        await page.locator("#tree").get_by_text("Ann", exact=True).click()
        await expect(page.locator("#details")).to_contain_text(
            "PromptA poet. Transcript joinedA poet.heardWrite."
        )
        await until(lambda: len(server.requests) == 4)
        assert open_calls(server)

        await page.get_by_role("link", name="New conversation").click()
        await expect(page.locator("#sidebar")).to_contain_text("Society running Stop 30 tokens in, 15 out")
        await button(page, "Stop").click()
        await until(lambda: not open_calls(server))
        await page.get_by_role("link", name="Write a poem.").click()
        await expect(page.locator("#tree")).to_contain_text("Ann cancelled planner cancelled")
        await page.get_by_role("tab", name="Stored").click()
        await expect(page.locator("#panel")).to_contain_text("You invited Ann.")


async def test_an_agent_is_steered_and_a_cancelled_reply_stays(web, server):
    step, release = held("In English.")
    server.add(step, ["En fran", Fault.stall()], "çais.")
    await web.start().ready()
    async with browser() as context:
        page = await opened(context, web.printed)
        await send(page, "Greet me.")
        await until(lambda: server.requests)
        await send(page, "In French, please.")
        release.set()
        await expect(page.locator(".agent")).to_have_text(["In English.", "En fran"])
        await button(page, "Cancel").click()
        await expect(page.locator(".mark")).to_have_text("Unfinished: cancelled")
        await send(page, "Go on.")
        await expect(page.locator(".agent")).to_have_text(["In English.", "En fran", "çais."])
    sent = [message["content"] for message in server.requests[-1].body["messages"]]
    assert sent == ["Greet me.", "In English.", "In French, please.", "En fran", "Go on."]


async def test_a_failed_message_is_tried_again_or_goes_with_the_next(web, server):
    server.add(Fault.status(401, "Bad key."), "Paris.", Fault.status(401, "Bad key."), "Rome.")
    await web.start().ready()
    async with browser() as context:
        page = await opened(context, web.printed)
        await send(page, "France?")
        await button(page, "Try again").dblclick()
        await expect(page.locator(".agent")).to_have_text("Paris.")
        await send(page, "Italy?")
        await expect(button(page, "Try again")).to_have_count(1)
        await send(page, "try again")
        await expect(page.locator(".agent")).to_have_text(["Paris.", "Rome."])
        await expect(button(page, "Try again")).to_have_count(0)
    sent = [message["content"] for message in server.requests[-1].body["messages"]]
    assert sent == ["France?", "Paris.", "Italy?\n\ntry again"]


async def test_a_refused_file_is_removed_and_an_image_is_shown_before_and_after_it_is_sent(web, server):
    server.add("Seen.")
    await web.start().ready()
    async with browser() as context:
        page = await opened(context, web.printed)
        image = await page.screenshot(clip={"x": 0, "y": 0, "width": 90, "height": 60})
        for name, kind, data in [("a.png", "image/png", image), ("b.bin", "x/y", b"\xff\x00")]:
            async with page.expect_file_chooser() as chooser:
                await button(page, "Attach").click()
            await (await chooser.value).set_files({"name": name, "mimeType": kind, "buffer": data})
        await expect(page.locator("#chosen img")).to_have_js_property("naturalWidth", 90)
        await button(page, "Send").click()
        await expect(page.locator("#problem")).to_contain_text("b.bin is not UTF-8")
        await button(page, "Remove b.bin").click()
        await expect(page.locator("#problem")).to_be_hidden()
        await send(page, "Look.")
        await expect(page.locator("#chosen")).to_be_empty()
        await page.reload()
        await expect(page.locator(".you")).to_have_text("Look.Attached: a.png")
        await expect(page.locator(".you img")).to_have_js_property("naturalWidth", 90)


TALKER = """
import asyncio, os
from agency import Agent, Delta

class Endless:
    async def complete(self, request):
        while not os.path.exists("speak"):
            await request.sink(Delta(reasoning="Hmm. "))
            await asyncio.sleep(0.05)
        while True:
            await request.sink(Delta("Pick **me** now. "))
            await asyncio.sleep(0.05)

agent = Agent("talker", client=Endless())
"""


async def test_thinking_is_a_sign_of_work_and_a_selection_stays_while_text_streams(web):
    (web.folder / "talker.py").write_text(TALKER)
    await web.start("--agent", "talker:agent").ready()
    async with browser() as context:
        page = await opened(context, web.printed)
        await send(page, "Talk.", to="talker")
        await page.locator(".reasoning summary").click()
        await expect(page.locator("#status")).to_have_text(re.compile(r"Thinking: [1-9]\d* s"))
        await expect(page.locator(".reasoning pre")).to_be_visible()

        (web.folder / "speak").touch()
        await page.locator(".agent p").evaluate(
            "p => getSelection().setBaseAndExtent(p.childNodes[0], 1, p.childNodes[2], 4)"
        )
        words = await page.locator(".agent strong").count()
        await expect(page.locator(".agent strong").nth(words + 5)).to_be_attached()
        assert await page.evaluate("getSelection().toString()") == "ick me now"


async def test_the_list_has_the_running_and_the_latest_first_with_dates_and_keeps_its_place(web, server):
    (web.folder / ".agency/web").mkdir(parents=True)
    store = Store(web.folder / ".agency/web/conversations.db")
    for number in range(40):  # The order of their use is the reverse of the order of their making.
        updated = time.mktime((2020, 3, 15, 12, 0, 0, 0, 0, -1)) - number
        await store.save(Conversation(f"{number:016x}", "Agent", f"Chat {number}", updated=updated))
    await store.aclose()
    server.add(Fault.stall(), "Done.")
    await web.start().ready()
    await web.send(f"{39:016x}", "Stall.")
    await until(lambda: server.requests)
    await web.ask(f"{38:016x}", "Finish.")
    async with browser() as context:
        page = await opened(context, web.printed)
        titles = page.locator("#sidebar .title")
        await expect(titles).to_have_text([f"Chat {number}" for number in (39, 38, *range(28))])
        await expect(page.locator("#sidebar time").last).to_have_text("Mar 15, 2020")
        await button(page, "Show older").click()
        await expect(titles).to_have_count(40)
        link = page.get_by_role("link", name="Chat 35")
        await link.scroll_into_view_if_needed()
        place = await link.bounding_box()
        await link.click()
        await expect(page.locator("#title")).to_have_text("Chat 35")
        assert await link.bounding_box() == place
        await web.cancel(f"{39:016x}")
        await expect(page.locator("#sidebar .busy")).to_have_count(0)
        assert abs((await link.bounding_box())["y"] - place["y"]) < 2


async def test_a_double_click_approves_once_and_the_step_limit_offers_to_go_on(web, server):
    write_shop(web.folder, server.url)
    with (web.folder / "shop.py").open("a") as file:
        file.write("brief = clerk.fork(max_steps=1)\n")
    server.add(calling("refund", order=7), calling("billing", "c2"), "Refunded.")
    await web.start("--agent", "shop:brief").ready()
    async with browser() as context:
        page = await opened(context, web.printed)
        answers = []
        page.on("response", lambda answer: "approvals" in answer.url and answers.append(answer.status))
        await send(page, "Refund me.")
        await expect(button(page, "Approve")).to_be_enabled()
        await button(page, "Approve").evaluate("button => { button.click(); button.click(); }")
        await expect(page.locator(".note")).to_have_text("It has taken all the steps that one turn may take.")
        await until(lambda: len(answers) == 2)
        assert (answers, await page.locator(".problem:visible").count()) == ([204, 204], 0)
        await button(page, "Go on").click()
        await expect(page.locator(".agent")).to_have_text("Refunded.")
    assert (web.folder / "refunds").read_text() == "7\n"


HOSTILE = "<img src=x onerror=alert(1)> <script>alert(1)</script> "
HOSTILE += "![a](http://127.0.0.1:9/a) [b](javascript:alert(1))"
TABLE = "| Internationalisation | Responsibilities | Characteristics | Accomplishments |\n"
TABLE += "|-|-|-|-|\n| a | b | c | d |"


async def test_markdown_is_safe_and_readable_in_a_narrow_window_and_sending_scrolls_down(web, server):
    server.add(
        f"{HOSTILE} **bold**\n\n```\ncode {'x' * 200}\n```\n\n{TABLE}\n\n" + "Line.\n\n" * 60, Fault.stall()
    )
    await web.start().ready()
    async with browser() as context:
        page = await opened(context, web.printed)
        await page.set_viewport_size({"width": 360, "height": 640})
        await send(page, HOSTILE)
        await expect(page.locator(".agent strong")).to_have_text("bold")
        await expect(page.locator(".you")).to_have_text(HOSTILE)
        assert await page.locator("body img, body script, a[href^=javascript]").count() == 0
        assert "monospace" in await page.locator(".agent code").evaluate(
            "e => getComputedStyle(e).fontFamily"
        )
        assert (await page.locator(".agent th").first.bounding_box())["height"] < 40
        assert await page.evaluate("document.documentElement.scrollWidth") == 360
        assert await page.locator("#chat").evaluate("e => e.scrollWidth") <= 360

        await page.locator("#chat").evaluate("e => e.scrollTop = 0")
        await send(page, "More.")
        await expect(page.get_by_text("More.", exact=True)).to_be_in_viewport()
        await expect(page.locator("#running")).to_have_text("1 running")


async def test_react_shows_its_steps_on_an_attached_file_and_a_program_asks_and_is_drawn(web, server):
    server.add("Action: sandbox\nint(open('n.txt').read()) * 2", said("Final Answer: 42"))
    server.add("For how many?", filled(reason="Yes.", answer="YES"), "Soup for two.")
    await web.start().ready()
    async with browser() as context:
        page = await opened(context, web.printed)
        await page.get_by_label("Attach files").set_input_files(
            {"name": "n.txt", "mimeType": "text/plain", "buffer": b"21"}
        )
        await send(page, "Double it.", to="ReAct")
        await expect(page.locator(".agent")).to_have_text("42")
        await expect(page.locator(".step").last).to_have_text("react result42")

        await page.get_by_role("link", name="New conversation").click()
        await send(page, "What should I cook?", to="Program")
        await expect(page.locator(".agent")).to_have_text(["For how many?"])
        await page.get_by_role("tab", name="Graph").click()
        await expect(page.locator("svg .current")).to_contain_text("Ask for a detail")
        await send(page, "Two.")
        await expect(page.locator(".agent")).to_have_text(["For how many?", "Soup for two."])
        assert '"answer": "Two."' in server.requests[3].body["messages"][-1]["content"]


async def test_another_site_can_neither_send_nor_frame_the_page(web, server):
    await web.start().ready()
    path = f"{web.url}/api/conversations/{'a' * 16}/messages"
    script = """async (url) => {
        const body = JSON.stringify({key: "k", text: "Hi", system: "Agent"});
        await fetch(url, {method: "POST", body, mode: "no-cors"}).catch(() => {});
        const headers = {"Content-Type": "application/json"};
        await fetch(url, {method: "POST", body, headers}).catch(() => {});
    }"""
    with site({"/": (200, {"Content-Type": "text/html"}, f"<iframe src='{web.url}'></iframe>".encode())}) as (
        port,
        _,
    ):
        async with browser() as context:
            page = await context.new_page()
            await page.goto(web.printed)  # The browser now has the token.
            await page.goto(f"http://127.0.0.1:{port}/")
            await page.evaluate(script, path)
            assert await page.frames[1].locator("#composer").count() == 0
    assert (await web.state("a" * 16), server.requests) == (None, [])


async def test_a_chat_with_a_real_server(web, llama_url):
    await web.start("--model", "openai:smol", "--base-url", llama_url, "--max-tokens", "12").ready()
    async with browser() as context:
        page = await opened(context, web.printed)
        await send(page, "Tell me a long story about a lighthouse.")
        await expect(page.locator(".record summary")).to_contain_text("12 out")
        await expect(page.locator(".problem:visible")).to_contain_text("cut at the token limit")
        story = await page.locator(".agent").inner_text()
        assert len(story.split()) > 4
        await page.reload()
        await expect(page.locator(".agent")).to_have_text(story)
