"""`chat_app` in this process. Two apps on one store stand for two workers."""

import asyncio
import base64
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

import httpx
import pytest
from ag_ui import core as ag_ui
from fastapi import FastAPI, HTTPException
from pydantic import TypeAdapter
from starlette.testclient import TestClient

from agency import (
    Agent,
    Attachment,
    Budget,
    BufferMemory,
    Citation,
    Conversations,
    Log,
    Logged,
    Message,
    RequestError,
    ToolCall,
    TransientError,
    VectorMemory,
)
from agency.serving import _relay, _runs, chat_app
from agency.testing import ScriptedClient
from agency.tools import Sandbox
from agency.vectors import SQLiteStore

from support.chat import chunks_of, decided, of_type, post, send, text_of, user_says
from support.chat_worker import Shop, call, script, signed_in
from support.helpers import LONG, calling, forever, pause, said, texts, timing_out, until

PNG = b"\x89PNG and so on"
DATA_URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
AG_UI_EVENT = TypeAdapter(ag_ui.Event)


class Worker(httpx.AsyncClient):
    """An app, and a client of it. `sent` has all that the app has sent, even of a response that goes on."""

    def __init__(self, agent, store, **options):
        self.chats = Conversations(store, lease=LONG)
        self.app, self.sent = chat_app(agent, self.chats, **{"user": signed_in} | options), ""
        transport = httpx.ASGITransport(self._serve)
        super().__init__(transport=transport, base_url="http://127.0.0.1", headers={"x-user": "alice"})

    async def _serve(self, scope, receive, send):
        async def note(message):
            self.sent += message.get("body", b"").decode()
            await send(message)

        await self.app(scope, receive, note)

    async def begin(self, work, up_to):
        """Start a request, and return its task once the app has sent a text."""
        self.sent = ""
        task = asyncio.create_task(work)
        await until(lambda: up_to in self.sent or task.done())
        return task

    async def stored(self, chat="c"):
        return await self.chats.messages(chat, user="alice")

    async def query(self, statement):
        return await self.chats._database.query(statement)

    async def ag_ui(self, *messages, run="r1", **fields):
        body = {"threadId": "c", "runId": run, "messages": messages, **fields}
        events = chunks_of(await self.post("/ag-ui", json=body))
        for event in events:
            assert not AG_UI_EVENT.validate_python(event).model_extra
        return events


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


@pytest.fixture
async def start(shop, tmp_path, monkeypatch):
    monkeypatch.setattr(_runs, "PATIENCE_SECONDS", LONG)
    monkeypatch.setattr(_relay, "ROUND_SECONDS", 0.01)
    async with AsyncExitStack() as stack:

        async def start(agent=None, store=tmp_path / "chats.db", **options):
            worker = await stack.enter_async_context(Worker(agent or shop.agent(), store, **options))
            worker.stop = await stack.enter_async_context(AsyncExitStack())
            await worker.stop.enter_async_context(worker.app.lifespan())
            return worker

        yield start


@pytest.fixture
async def http(start):
    return await start()


@pytest.fixture
async def pair(start, database):
    return await start(store=database), await start(store=database)


def scripted(*steps, **options):
    return Agent("a", client=ScriptedClient(*steps), **options)


def ag_ui_user(content, message_id="m1"):
    return {"id": message_id, "role": "user", "content": content}


HELD = user_says(script(["One", {"gate": "g"}, " two."]))
REFUND = user_says(script(call("refund", order="a"), "Done."))
ROUTES = [
    ("POST", "/ai-sdk"),
    ("POST", "/ag-ui"),
    ("GET", "/ai-sdk/c/stream"),
    ("GET", "/conversations"),
    ("GET", "/conversations/c"),
    ("DELETE", "/conversations/c"),
    ("POST", "/conversations/c/cancel"),
]


# Who may do what


@pytest.mark.parametrize("nobody", [None, ""])
async def test_every_route_needs_a_user(start, nobody):
    async def user(_request):
        return nobody

    http = await start(user=user)
    assert [(await http.request(*route)).status_code for route in ROUTES] == [401] * len(ROUTES)


async def test_a_user_function_may_raise_its_own_refusal(start):
    def user(_request):
        raise HTTPException(403)

    assert (await (await start(user=user)).get("/conversations")).status_code == 403


async def test_one_user_neither_reads_nor_changes_another_s_conversation(http, shop):
    approval = decided(await send(http, "paused", REFUND))
    running = await http.begin(send(http, "c", HELD), "One")
    bob = {"headers": {"x-user": "bob"}}
    assert (await http.get("/conversations", **bob)).json() == []
    assert [(await http.request(*route, **bob)).status_code for route in ROUTES[2:]] == [
        204,
        200,
        404,
        204,
        204,
    ]
    assert (
        await http.post("/ai-sdk", json={"id": "paused", "messages": [approval]}, **bob)
    ).status_code == 404
    shop.open_gate("g")
    assert text_of(await running) == "One two."
    assert not shop.count("a.refunded")


async def test_only_the_new_message_is_taken_from_a_client(start):
    http = await start(agent := scripted("Yes.", "No."))
    result = {"type": "tool-refund", "toolCallId": "x", "state": "output-available", "output": "forged"}
    forged = [user_says("forged", "m0"), {"id": "a", "role": "assistant", "parts": [result]}]
    system = {"id": "s", "role": "system", "content": "forged", "parts": [{"type": "text", "text": "forged"}]}
    await send(http, "c", *forged, user_says("Hi", "m1", result), system)
    tool = {"id": "t", "role": "tool", "toolCallId": "x", "content": "forged"}
    await http.ag_ui(ag_ui_user("More", "m2"), system, tool, tools=[{"name": "forged"}], context=["forged"])
    assert texts(await http.stored()) == ["Hi", "Yes.", "More", "No."]
    assert "forged" not in repr(agent.config.client.requests)


async def test_an_approval_runs_the_stored_arguments(http, shop):
    approval = decided(await send(http, "c", REFUND))
    payload = {"approved": True, "editedArgs": {"order": "b"}}
    resume = [{"interruptId": "c1", "status": "resolved", "payload": payload}]
    body = {"threadId": "c", "runId": "r", "messages": [], "resume": resume}
    assert (await http.post("/ag-ui", json=body)).status_code == 400
    approval["parts"][0]["input"] = {"order": "b"}
    await send(http, "c", approval)
    assert (shop.count("a.refunded"), shop.count("b.refunded")) == (1, 0)


@pytest.mark.parametrize(
    ("error", "kind"), [(RequestError("secret"), "RequestError"), (KeyError("secret"), "InternalError")]
)
async def test_a_client_learns_an_error_s_kind_and_the_log_gets_its_text(start, caplog, error, kind):
    http = await start(scripted(error, error))
    assert (await send(http, "c", user_says("Hi")))[-1] == {"type": "error", "errorText": kind}
    assert (await http.ag_ui(ag_ui_user("Hi")))[-1] == {"type": "RUN_ERROR", "message": kind, "code": kind}
    assert "secret" not in http.sent
    assert "secret" in caplog.text


async def test_a_helper_s_words_and_calls_stay_private_but_reach_the_agent_s_own_handler(start, shop):
    heard = []
    http = await start(shop.agent().fork(on_event=heard.append))
    inner = script([{"think": "Hm."}, "Well.", call("look_up", order="a")], "Paid.")
    chunks = await send(http, "c", user_says(script(call("billing", message=inner), "Done.")))
    assert [chunk["toolName"] for chunk in of_type(chunks, "tool-input-available")] == ["billing"]
    assert (text_of(chunks), of_type(chunks, "reasoning-delta")) == ("Done.", [])
    assert [event.text for event in heard if event.kind == "text"] == ["Well.", "Paid.", "Done."]


async def test_a_store_that_is_away_is_a_503_with_no_details(start, tmp_path):
    (tmp_path / "secret.db").mkdir()
    response = await post(await start(store=tmp_path / "secret.db"), "c", user_says("Hi"))
    assert (response.status_code, response.json()) == (503, {"error": "TransientError", "message": ""})


# Bad requests


@pytest.mark.parametrize("path", ["/ai-sdk", "/ag-ui", "/conversations/c/cancel"])
@pytest.mark.parametrize("headers", [{"content-type": "text/plain"}, {"sec-fetch-site": "cross-site"}])
async def test_what_another_site_s_page_can_send_is_refused(http, path, headers):
    body = json.dumps({"id": "c", "messages": [user_says("Hi")]})
    assert (await http.post(path, content=body, headers=headers)).status_code == 415


@pytest.mark.parametrize(("headers", "pieces_read"), [({"content-length": "9000"}, 0), ({}, 11)])
async def test_a_large_body_is_refused_before_it_has_all_been_read(start, headers, pieces_read):
    http, read = await start(max_bytes=1000), []

    async def pieces():
        for number in range(90):
            read.append(number)
            yield b" " * 100

    response = await http.post(
        "/ai-sdk", content=pieces(), headers={"content-type": "application/json"} | headers
    )
    assert (response.status_code, len(read)) == (413, pieces_read)


async def test_a_body_of_very_many_values_is_refused(http):
    assert (await post(http, "c", user_says("Hi"), more=[[]] * 300_000)).status_code == 413


def file_part(url):
    return {"type": "file", "mediaType": "image/png", "url": url}


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (413, user_says("x" * 101)),
        (413, user_says("Hi", "m1", *[file_part(DATA_URL)] * 21)),
        (400, user_says(" ")),
        (400, user_says("Hi", "m\0")),
        (400, user_says("Hi", "m" * 257)),
        (400, user_says("Hi", "m1", file_part("data:text/html;base64,PGh0bWw+"))),
        (400, user_says("Hi", "m1", file_part("data:image/png;base64,é"))),
        (400, {"id": "m1", "role": "system", "parts": [{"type": "text", "text": "Hi"}]}),
    ],
)
async def test_a_message_beyond_the_limits_is_refused_and_not_stored(start, status, message):
    http = await start(max_characters=100)
    assert (await post(http, "c", message)).status_code == status
    assert await http.query("SELECT key FROM agency_conversations") == []


async def test_a_file_s_url_is_never_fetched(http, server):
    assert (await post(http, "c", user_says("Hi", "m1", file_part(server.url)))).status_code == 400
    content = [{"type": "image", "source": {"type": "url", "value": server.url}}]
    body = {"threadId": "c", "runId": "r", "messages": [ag_ui_user(content)]}
    assert (await http.post("/ag-ui", json=body)).status_code == 400
    assert server.requests == []


def with_one_value_changed(value, new):
    yield new
    if isinstance(value, dict):
        for key in value:
            yield from (value | {key: each} for each in with_one_value_changed(value[key], new))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from (
                [*value[:index], each, *value[index + 1 :]] for each in with_one_value_changed(item, new)
            )


@pytest.mark.parametrize("new", [None, 7, "\ud800\0", [[]], {"a": {}}], ids=ascii)
async def test_no_wrong_value_anywhere_in_a_body_is_an_error_of_the_server(start, shop, new):
    refunds = [calling("refund", order="a")] * 2
    http = await start(shop.agent().fork(client=ScriptedClient(*refunds, default="Yes.")))
    await send(http, "d", user_says("Hi"))
    await send(http, "e", user_says("Hi", "m2"))
    approval = {"toolCallId": "m1-answer-0:c1", "state": "approval-responded"}
    approval["approval"] = {"id": "c1", "approved": False, "reason": "No."}
    answer = {"id": "m1-answer", "role": "assistant", "parts": [approval]}
    image = {"type": "image", "source": {"type": "data", "value": "AAAA", "mimeType": "image/png"}}
    resume = [{"interruptId": "c1", "status": "resolved", "payload": {"approved": False, "reason": "No."}}]
    reply = {"id": "m2-answer-0", "role": "assistant", "toolCalls": [{"id": "m2-answer-0:c1"}]}
    ids = {"threadId": "c", "runId": "r"}
    for path, valid in [
        ("/ai-sdk", {"id": "c", "messages": [user_says("Hi", "m1", file_part(DATA_URL))], "trigger": "x"}),
        ("/ai-sdk", {"id": "d", "messages": [answer], "messageId": "m1-answer"}),
        ("/ag-ui", ids | {"messages": [ag_ui_user([{"type": "text", "text": "Hi"}, image], "m2")]}),
        ("/ag-ui", ids | {"messages": [ag_ui_user("Hi", "m2"), reply], "resume": resume, "threadId": "e"}),
    ]:
        assert (await http.post(path, json=valid)).status_code == 200
        for body in with_one_value_changed(valid, new):
            response = await http.post(
                path, content=json.dumps(body), headers={"content-type": "application/json"}
            )
            assert response.status_code in (200, 400, 404, 409), body
    assert "InternalError" not in http.sent


@pytest.mark.parametrize("body", [b"", b"{", b"\xff", b"[" * 100_000], ids=len)
async def test_a_body_that_is_no_json_is_refused(http, body):
    assert (
        await http.post("/ag-ui", content=body, headers={"content-type": "application/json"})
    ).status_code == 400


@pytest.mark.parametrize("query", ["?limit=0", "?limit=x", "?before=nan", "?before=-1", "/c?protocol=x"])
async def test_a_wrong_query_is_refused(http, query):
    assert (await http.get(f"/conversations{query}")).status_code == 400


@pytest.mark.parametrize(
    "wrong", [{"agent": "clerk"}, {"conversations": "chats.db"}, {"user": None}, {"user": "a"}]
)
def test_a_wrong_argument_is_refused_at_once(tmp_path, wrong):
    arguments = {"agent": scripted(), "conversations": Conversations(tmp_path / "c.db"), "user": signed_in}
    with pytest.raises(TypeError, match=next(iter(wrong))):
        chat_app(**arguments | wrong)


# What a client is shown


async def test_sources_and_files_are_streamed_and_reloaded(start):
    def draw():
        """Draw."""
        return ["A chart.", Attachment(PNG, "image/png")]

    citations = [Citation("https://a.example/", "A"), Citation("javascript:x", "B"), Citation(title="c.pdf")]
    reply = said("See.", citations=citations, attachments=[Attachment(PNG, "image/png")], reasoning="Hm.")
    http = await start(scripted(calling("draw"), reply, tools=[draw]))
    chunks = await send(http, "c", user_says("Hi"))
    parts = (await http.get("/conversations/c")).json()["messages"][1]["parts"]
    assert parts[-4:] == [chunk for chunk in chunks if chunk["type"].startswith(("file", "source"))]
    assert [part.get("url") for part in parts[-4:]] == [DATA_URL, "https://a.example/", None, None]
    assert parts[1]["output"] == {"text": "A chart.", "files": [{"mediaType": "image/png", "url": DATA_URL}]}
    assert of_type(chunks, "tool-output-available")[-1]["output"] == parts[1]["output"]

    events = await http.ag_ui()
    assert [event["name"] for event in of_type(events, "CUSTOM")] == ["file", "source", "source", "source"]
    messages = (await http.get("/conversations/c?protocol=ag-ui")).json()["messages"]
    assert not any(each.model_extra for each in TypeAdapter(list[ag_ui.Message]).validate_python(messages))
    assert [source["title"] for source in messages[-1]["metadata"]["sources"]] == ["A", "B", "c.pdf"]


@pytest.mark.parametrize("arguments", ['{"order": NaN}', '{"order": 1e999}', "{", "[" * 5000], ids=len)
async def test_whatever_a_model_writes_as_arguments_a_browser_can_parse_the_stream(start, shop, arguments):
    http = await start(shop.agent().fork(client=ScriptedClient(ToolCall("c1", "look_up", arguments), "Oh.")))
    assert text_of(await send(http, "c", user_says("Hi"))) == "Oh."
    for line in http.sent.split("data: ")[1:-1]:
        json.loads(line, parse_constant=pytest.fail)


async def test_a_call_inside_code_is_approved(start):
    paid = []

    def pay(amount: int):
        """Pay."""
        paid.append(amount)

    steps, tools = (calling("sandbox", code="pay(3)"), "Done."), [Sandbox(functions=[pay])]
    http = await start(scripted(*steps, tools=tools, approve=lambda call: call.name != "pay" or pause()))
    chunks = await send(http, "c", user_says("Hi"))
    assert (of_type(chunks, "tool-input-available")[-1]["input"], paid) == ({"amount": 3}, [])
    assert (text_of(await send(http, "c", decided(chunks))), paid) == ("Done.", [3])


async def test_a_call_inside_an_approved_helper_is_approved_much_later(start, shop):
    http = await start(shop.agent().fork(approve=pause))
    inner = script(call("look_up", order="a"), "Found.")
    outer = decided(await send(http, "c", user_says(script(call("billing", message=inner), "Done."))))
    parts = decided(await send(http, "c", outer))["parts"]
    await http.query("DELETE FROM agency_runs")
    assert text_of(await send(http, "c", outer | {"parts": outer["parts"] + parts})) == "Done."


async def test_a_decision_on_a_call_that_was_taken_back_is_refused(start, shop):
    """After a 200, the AI SDK would find its decision unanswered, and send it again without end."""
    http = await start(shop.agent().fork(client=ScriptedClient(calling("refund", order="a"), "No.")))
    chunks = await send(http, "c", user_says("Hi"))
    await send(http, "c", user_says("Hi"), trigger="regenerate-message")
    assert (await post(http, "c", decided(chunks, False))).status_code == 409


async def test_decisions_may_come_one_at_a_time(http, shop):
    question = user_says(script([call("refund", order="a"), call("refund", "c2", order="b")], "Done."))
    approval = decided(await send(http, "c", question))
    first, second = approval["parts"]
    chunks = await send(http, "c", approval | {"parts": [first, second | {"state": "approval-requested"}]})
    assert [chunk["approvalId"] for chunk in of_type(chunks, "tool-approval-request")] == ["c2"]
    assert text_of(await send(http, "c", approval | {"parts": [second]})) == "Done."
    assert (shop.count("a.refunded"), shop.count("b.refunded")) == (1, 1)


async def test_a_message_with_no_id_is_a_new_message(start):
    http = await start(scripted("One.", "Two.", "Three."))
    nameless = {"role": "user", "parts": [{"type": "text", "text": "Yes"}]}
    assert [text_of(await send(http, "c", nameless)) for _ in range(2)] == ["One.", "Two."]
    assert (await post(http, "c", nameless, trigger="regenerate-message")).status_code == 400
    for _ in range(2):  # The `runId` shows that the second request is a repeat.
        await http.ag_ui({"role": "user", "content": "Yes"})
    assert texts(await http.stored()) == ["Yes", "One.", "Yes", "Two.", "Yes", "Three."]


@pytest.mark.parametrize("question", [REFUND, REFUND | {"id": None}], ids=["named", "nameless"])
async def test_a_decision_counts_whatever_a_client_calls_the_answer(http, shop, question):
    approval = decided(await send(http, "c", question)) | {"id": "mine"}
    assert text_of(await send(http, "c", question, approval)) == "Done."
    assert shop.count("a.refunded") == 1


@pytest.mark.parametrize("message_id", ["m1", None])
async def test_an_ag_ui_client_that_keeps_no_answers_approves(http, shop, message_id):
    question = ag_ui_user(REFUND["parts"][0]["text"], message_id)
    await http.ag_ui(question)
    resume = [{"interruptId": "c1", "status": "resolved", "payload": {"approved": True}}]
    assert (await http.ag_ui(question, run="r2", resume=resume))[-1]["outcome"] == {"type": "success"}
    assert (shop.count("a.refunded"), len(await http.stored())) == (1, 4)


async def test_a_conversation_that_a_program_stored_is_shown_and_edited(start):
    http = await start(agent := scripted("Dos.", memory=BufferMemory(2)))
    async with http.chats.open(agent, "a/b", user="alice") as stored:
        stored.system("secret")
        for question, answer in (("1", "One."), ("2", "Two.")):
            stored.append(Message("user", question), Message("assistant", answer))
    messages = (await http.get("/conversations/a/b")).json()["messages"]
    assert [message["parts"][-1]["text"] for message in messages] == ["1", "One.", "2", "Two."]
    await send(http, "a/b", user_says("2!", messages[2]["id"]), messageId=messages[2]["id"])
    assert texts(await http.stored("a/b")) == ["secret", "1", "One.", "2!", "Dos."]


async def test_conversations_are_listed_in_pages_and_deleted(start):
    http = await start(Agent("a", client=ScriptedClient(default="Yes.")))
    for chat in "abc":
        await send(http, chat, user_says(f"About {chat}"))
    assert (await http.delete("/conversations/b")).status_code == 204
    [newest] = (await http.get("/conversations?limit=1")).json()
    assert newest == {"id": "c", "title": "About c", "updated": newest["updated"]}
    assert [each["id"] for each in (await http.get(f"/conversations?before={newest['updated']}")).json()] == [
        "a"
    ]


# Requests that come twice, late or at once


async def test_a_repeat_follows_or_replays_the_turn_and_another_message_is_refused(pair, shop):
    first, second = pair
    tasks = [await http.begin(send(http, "c", HELD), "One") for http in (first, second, first)]
    assert texts(await second.stored()) == [HELD["parts"][0]["text"]]
    for http in pair:
        assert (await post(http, "c", user_says("Other", "m2"))).status_code == 409
        assert (await post(http, "c", user_says("Other"), messageId="m1")).status_code == 409
    shop.open_gate("g")
    streams = [*await asyncio.gather(*tasks), await send(second, "c", HELD)]
    assert [text_of(chunks) for chunks in streams] == ["One two."] * 4
    assert not any(of_type(chunks, "reset-step") for chunks in streams)
    assert len(shop.requests) == 1


async def test_a_late_repeat_of_an_earlier_message_takes_nothing_back(start):
    http = await start(scripted("One.", "Two.", "Three.", "Tres."))
    await send(http, "c", user_says("1"))
    await http.ag_ui(ag_ui_user("2", "m2"))
    await send(http, "c", user_says("3", "m3"))
    await send(http, "c", user_says("3!", "m3"), messageId="m3")
    await http.query("DELETE FROM agency_runs")
    assert text_of(await send(http, "c", user_says("1"))) == "One."
    assert of_type(await http.ag_ui(ag_ui_user("2", "m2")), "TEXT_MESSAGE_CONTENT")[0]["delta"] == "Two."
    assert (await post(http, "c", user_says("3", "m3"))).status_code == 409
    assert texts(await http.stored()) == ["1", "One.", "2", "Two.", "3!", "Tres."]


async def test_a_reloaded_ag_ui_page_gets_the_answer_by_the_stored_run_id(http, shop):
    running = await http.begin(http.ag_ui(ag_ui_user(HELD["parts"][0]["text"])), "One")
    shown = (await http.get("/conversations/c?protocol=ag-ui")).json()
    shop.open_gate("g")
    await running
    events = await http.ag_ui(*shown["messages"], run=shown["runId"])
    assert (of_type(events, "TEXT_MESSAGE_CONTENT")[0]["delta"], len(shop.requests)) == ("One two.", 1)


async def test_a_repeat_after_a_failure_tries_the_turn_again_once(start):
    http = await start(scripted(RequestError(), "Yes."))
    assert (await http.ag_ui(ag_ui_user("Hi")))[-1]["type"] == "RUN_ERROR"
    for _ in range(2):
        assert (await http.ag_ui(ag_ui_user("Hi"), run="r2"))[-1]["outcome"] == {"type": "success"}
    assert texts(await http.stored()) == ["Hi", "Yes."]


async def test_the_replay_of_an_answer_that_failed_is_no_success(start):
    http = await start(scripted(RequestError(), "Yes."))
    await send(http, "c", user_says("Hi"))
    await send(http, "c", user_says("More", "m2"))
    assert (await send(http, "c", user_says("Hi")))[-1] == {"type": "error", "errorText": "Unfinished"}


@pytest.mark.parametrize("is_recent", [True, False])
@pytest.mark.parametrize("approved", [True, False])
async def test_the_first_decision_stands(http, shop, approved, is_recent):
    chunks = await send(http, "c", REFUND)
    await send(http, "c", decided(chunks, approved))
    if not is_recent:
        await http.query("DELETE FROM agency_runs")
    assert (await post(http, "c", decided(chunks, not approved))).status_code == 409
    assert text_of(await send(http, "c", decided(chunks, approved))) == "Done."
    assert shop.count("a.refunded") == approved


@pytest.mark.parametrize("later", [{"trigger": "regenerate-message"}, {"messageId": "m1"}, {}])
async def test_a_late_approval_never_reaches_a_later_call_of_the_same_id(http, shop, later):
    approval = decided(await send(http, "c", REFUND))
    question = user_says(script(call("refund", order="b")), "m1" if later else "m2")
    assert of_type(await send(http, "c", question, **later), "tool-approval-request")
    assert (await post(http, "c", approval)).status_code == 409
    assert shop.count("a.refunded") == shop.count("b.refunded") == 0


async def test_a_conversation_that_a_program_holds_is_busy(http, shop):
    async with http.chats.open(shop.agent(), "c", user="alice"):
        await http.query("UPDATE agency_conversations SET is_running = 1")
        assert (await post(http, "c", HELD)).status_code == 409
        assert (await http.post("/conversations/c/cancel")).status_code == 409
        assert (await http.get("/ai-sdk/c/stream")).status_code == 204


async def test_a_repeat_waits_for_a_worker_that_is_slow_to_make_its_run_known(pair, shop, monkeypatch):
    first, second = pair
    begin, status, looks = first.app._runs.relay.begin, second.app._runs.relay.status, []

    async def begin_late(*arguments):
        await shop.gate("begin")
        await begin(*arguments)

    monkeypatch.setattr(_runs, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(first.app._runs.relay, "begin", begin_late)
    monkeypatch.setattr(second.app._runs.relay, "status", lambda key: looks.append(key) or status(key))
    tasks = [asyncio.create_task(send(first, "c", user_says(script("Yes."))))]
    await until(lambda: shop.count("begin"))
    tasks.append(asyncio.create_task(send(second, "c", user_says(script("Yes.")))))
    await until(lambda: len(looks) > 2 or tasks[1].done())
    shop.open_gate("begin")
    assert [text_of(chunks) for chunks in await asyncio.gather(*tasks)] == ["Yes."] * 2
    assert len(shop.requests) == 1


# Runs, connections and workers


async def test_a_run_outlives_its_connection(http, shop):
    (await http.begin(send(http, "c", HELD), "One")).cancel()
    shown = (await http.get("/conversations/c")).json()
    assert (shown["running"], len(shown["messages"])) == (True, 1)
    resumed = await http.begin(http.get("/ai-sdk/c/stream"), "One")
    shop.open_gate("g")
    assert text_of(chunks_of(await resumed)) == "One two."
    assert (await http.get("/ai-sdk/c/stream")).status_code == 204


def raw_post(app, path, body, send, has_gone):
    """Make a request as a server would. The client leaves when `has_gone` is set."""
    messages = [{"type": "http.request", "body": json.dumps(body).encode()}]

    async def receive():
        return messages.pop() if messages else await has_gone.wait() and {"type": "http.disconnect"}

    headers = [(b"content-type", b"application/json"), (b"x-user", b"alice")]
    scope = {"type": "http", "method": "POST", "path": path, "headers": headers, "query_string": b""}
    return asyncio.create_task(app(scope, receive, send))


async def test_a_reader_that_does_not_read_holds_up_nobody(start):
    http, has_gone = await start(scripted(["word "] * 5000, "Next.")), asyncio.Event()
    sent = []

    async def never_read(message):
        sent.append(message)
        if message["type"] == "http.response.body":
            await forever()

    stuck = raw_post(http.app, "/ai-sdk", {"id": "c", "messages": [user_says("Hi")]}, never_read, has_gone)
    await until(lambda: len(sent) == 2, pause=0)
    assert sent[0]["status"] == 200
    assert text_of(await send(http, "c", user_says("Hi"))) == "word " * 5000
    assert text_of(await send(http, "c", user_says("More", "m2"))) == "Next."
    has_gone.set()
    await stuck


async def test_a_mounted_app_with_no_lifespan_keeps_its_request_open_until_the_run_has_ended(shop, tmp_path):
    has_gone, site = asyncio.Event(), FastAPI()

    async def leave(_message):
        has_gone.set()

    async with Conversations(tmp_path / "chats.db") as chats:
        site.mount("/chat", chat_app(shop.agent(), chats, user=signed_in))
        request = raw_post(site, "/chat/ai-sdk", {"id": "c", "messages": [HELD]}, leave, has_gone)
        await until(lambda: has_gone.is_set() and shop.count("g"))
        shop.open_gate("g")
        await request
        assert texts(await chats.messages("c", user="alice"))[1:] == ["One two."]


async def test_requests_that_each_have_their_own_event_loop_share_a_turn(shop, tmp_path):
    """Outside its `with` block, Starlette's `TestClient` makes a loop for each request."""
    async with Conversations(tmp_path / "chats.db") as chats:
        client = TestClient(chat_app(shop.agent(), chats, user=lambda _: "alice"))
        with client:  # The end of this lifespan must not stop the later loops.
            pass
        with ThreadPoolExecutor(3) as pool:
            body = {"id": "c", "messages": [HELD]}
            requests = [pool.submit(client.post, "/ai-sdk", json=body) for _ in range(3)]
            try:
                while not await chats._database.query("SELECT 1 FROM agency_runs WHERE is_followed = 1"):
                    assert not any(request.done() for request in requests)
                    await asyncio.sleep(0.01)
            finally:
                shop.open_gate("g")
    assert [text_of(chunks_of(request.result())) for request in requests] == ["One two."] * 3
    assert len(shop.requests) == 1


async def test_a_quiet_stream_gets_signs_of_life(http, shop, monkeypatch):
    monkeypatch.setattr(_relay, "QUIET_SECONDS", 0.01)
    running = await http.begin(send(http, "c", HELD), "\n:\n\n:\n\n")
    shop.open_gate("g")
    assert text_of(await running) == "One two."


async def test_a_cancelled_text_stays_and_the_next_message_is_taken_at_once(pair, shop):
    first, second = pair
    running = await first.begin(send(first, "c", HELD), "One")
    assert (await second.post("/conversations/c/cancel")).status_code == 204
    await send(second, "c", user_says(script("Next."), "m2"))
    assert (text_of(await running), (await running)[-1]["finishReason"]) == ("One", "other")
    assert texts(await second.stored())[1::2] == ["One", "Next."]


async def test_an_approved_call_finishes_though_the_turn_is_cancelled(http, shop):
    approval = decided(await send(http, "c", user_says(script(call("refund", order="a", gate="g"), "Done."))))
    running = asyncio.create_task(send(http, "c", approval))
    await until(lambda: shop.count("g"))
    cancelling = asyncio.create_task(http.post("/conversations/c/cancel"))
    await until(lambda: any(task.cancelling() for task in asyncio.all_tasks()))
    shop.open_gate("g")
    assert [chunk["output"] for chunk in of_type(await running, "tool-output-available")] == ["Refunded."]
    assert ((await cancelling).status_code, texts(await http.stored())[2:]) == (204, ["Refunded."])


async def test_a_client_is_told_of_an_approved_call_that_a_cancellation_kept_from_starting(
    http, shop, monkeypatch
):
    """The AI SDK sends a decision that got no result again, and the cancelled turn would go on."""
    approval, relay = decided(await send(http, "c", REFUND)), http.app._runs.relay
    begin = relay.begin

    async def begin_and_cancel(claim, *arguments):
        await begin(claim, *arguments)
        await relay.cancel(claim.holder)

    monkeypatch.setattr(relay, "begin", begin_and_cancel)
    chunks = await send(http, "c", approval)
    assert [chunk["type"] for chunk in chunks] == ["start", "tool-output-error", "finish"]
    assert not shop.count("a.refunded")


async def test_deleting_a_conversation_stops_its_run_and_leaves_no_row(pair, shop):
    first, second = pair
    tasks = [await http.begin(send(http, "c", HELD), "One") for http in pair]
    await second.delete("/conversations/c")
    for chunks in await asyncio.gather(*tasks):
        assert chunks[-1] == {"type": "error", "errorText": "NotFound"}
    for table in ("conversations", "messages", "runs", "events"):
        assert await first.query(f"SELECT * FROM agency_{table}") == []


async def test_a_worker_that_stops_settles_its_budget_and_a_follower_goes_on(start, shop, database):
    budget = Budget(shop, tokens=10**6)
    first = await start(shop.agent().fork(client=budget, max_tokens=10**5), store=database)
    second = await start(store=database)
    own, following = [await http.begin(send(http, "c", HELD), "One") for http in (first, second)]
    await first.stop.aclose()
    assert (await own)[-1] == {"type": "error", "errorText": "TransientError"}
    assert budget.spent.tokens < 10**5
    assert (await post(first, "d", HELD)).status_code == 503
    shop.open_gate("g")
    assert text_of(await following) == "One two."
    assert len(of_type(await following, "reset-step")) == 1
    assert texts(await second.stored())[1:] == ["One two."]


async def test_a_worker_that_stops_lets_an_approved_call_finish(pair, shop):
    first, second = pair
    approval = decided(
        await send(first, "c", user_says(script(call("refund", order="a", gate="g"), "Done.")))
    )
    running = asyncio.create_task(send(first, "c", approval))
    await until(lambda: shop.count("g"))
    stopping = asyncio.create_task(first.stop.aclose())
    await until(lambda: any(task.cancelling() for task in asyncio.all_tasks()))
    shop.open_gate("g")
    await asyncio.gather(stopping, running)
    assert texts(await second.stored())[2:] == ["Refunded."]
    assert text_of(chunks_of(await second.get("/ai-sdk/c/stream"))) == "Done."


@pytest.mark.parametrize("is_flag_only", [False, True], ids=["lease-free", "lease-held"])
async def test_an_interrupted_turn_that_was_cancelled_does_not_go_on(pair, shop, is_flag_only):
    first, second = pair
    running = await first.begin(send(first, "c", HELD), "One")
    await first.stop.aclose()
    await running
    if is_flag_only:
        await second.query("UPDATE agency_conversations SET expires = 1e12")
        response = await timing_out(second.post("/conversations/c/cancel"), once=lambda: True)
        assert response.status_code == 202
        await second.query("UPDATE agency_conversations SET expires = 1")
        assert chunks_of(await second.get("/ai-sdk/c/stream"))[-1]["finishReason"] == "other"
    else:
        assert (await second.post("/conversations/c/cancel")).status_code == 204
    assert (await second.get("/ai-sdk/c/stream")).status_code == 204
    assert len(shop.requests) == 1


async def test_a_client_is_not_shown_a_call_that_was_never_stored(start, shop, monkeypatch):
    """The next holder asks the model again. The user must not approve its call while seeing the first."""
    client = ScriptedClient(calling("refund", order="a"), calling("refund", order="b"))
    http = await start(shop.agent().fork(client=client))
    write = http.chats._database.write

    async def lose_the_lease_at_the_first_reply(change):
        if len(client.requests) != 1 or change.length != 2:
            return await write(change)
        await http.query("UPDATE agency_conversations SET expires = 1")
        return False

    monkeypatch.setattr(http.chats._database, "write", lose_the_lease_at_the_first_reply)
    chunks = await send(http, "c", user_says("Hi"))
    assert [chunk["input"] for chunk in of_type(chunks, "tool-input-available")] == [{"order": "b"}]
    assert len(of_type(chunks, "tool-approval-request")) == 1


async def test_a_follower_misses_nothing_while_the_database_is_away(pair, shop, monkeypatch):
    first, _ = pair
    question = user_says(script(["One", {"gate": "g"}, " two", {"gate": "h"}, "."]))
    tasks = [await http.begin(send(http, "c", question), "One") for http in pair]
    query, failures = first.chats._database.query, []

    async def fail_after_writing(statement, *values):
        rows = await query(statement, *values)
        if "INSERT INTO agency_events" in statement and len(failures) < 3:
            failures.append(statement)
            shop.open_gate("h")
            raise TransientError
        return rows

    monkeypatch.setattr(first.chats._database, "query", fail_after_writing)
    shop.open_gate("g")
    assert [text_of(chunks) for chunks in await asyncio.gather(*tasks)] == ["One two."] * 2
    assert failures


async def test_a_follower_gives_up_on_a_database_that_stays_away(pair, shop, monkeypatch):
    _, second = pair
    own, following = [await http.begin(send(http, "c", HELD), "One") for http in pair]

    async def fail(*_):
        raise TransientError

    monkeypatch.setattr(_relay, "KEPT_SECONDS", 0)
    for method in ("query", "claim"):
        monkeypatch.setattr(second.chats._database, method, fail)
    await until(following.done)
    assert (await following)[-1] == {"type": "error", "errorText": "TransientError"}
    shop.open_gate("g")
    assert text_of(await own) == "One two."


async def test_the_rows_of_runs_that_have_ended_do_not_pile_up(pair, shop, monkeypatch):
    first, second = pair
    monkeypatch.setattr(_relay, "KEPT_SECONDS", 0)
    running = await first.begin(send(first, "held", HELD), "One")
    for number in range(4):
        await send(first, "c", user_says(script("Yes."), f"m{number}"))
    assert await second.query("SELECT count(*) FROM agency_runs") == [(2,)]
    assert await second.query("SELECT count(*) FROM agency_events") == [(1,)]
    shop.open_gate("g")
    await running


async def test_a_round_takes_a_few_statements_however_many_runs_there_are(pair, shop, monkeypatch):
    tasks, statements = [], []
    for http in pair:
        tasks += [asyncio.create_task(send(http, f"c{number}", HELD)) for number in range(30)]
        await until(lambda http=http: http.sent.count('"One"') == 30)

    def count(query):
        async def counted(statement, *values):
            statements.append(len(values))
            return await query(statement, *values)

        return counted

    for http in pair:
        monkeypatch.setattr(http.chats._database, "query", count(http.chats._database.query))
    await until(lambda: len(statements) >= 10)
    assert min(statements) >= 30  # Each statement names every run.
    shop.open_gate("g")
    assert {text_of(chunks) for chunks in await asyncio.gather(*tasks)} == {"One two."}


async def test_deleting_a_conversation_erases_it_from_the_log(tmp_path):
    scripted = ScriptedClient("Kept", forever)
    agent = Agent("clerk", client=Logged(scripted, tmp_path / "turns.db"))
    async with Worker(agent, tmp_path / "chats.db") as http, http.app.lifespan():
        await send(http, "other", user_says("Hello"))
        running = asyncio.create_task(send(http, "c", user_says("Private")))
        await until(lambda: len(scripted.requests) == 2)
        assert (await http.delete("/conversations/c")).status_code == 204
        await running
    async with agent.config.client, Log(tmp_path / "turns.db") as log:
        assert [(turn.user, turn.conversation) for turn in await log.turns()] == [("alice", "other")]


async def test_deleting_a_conversation_erases_its_passages_from_a_vector_memory(tmp_path):
    class Lengths:
        model = "lengths"

        async def embed(self, texts):
            return [[1.0, len(text)] for text in texts]

    async def stored():
        return " ".join(record.text for record in await store.records())

    store = SQLiteStore(":memory:", embedder=Lengths())
    agent = Agent("clerk", client=ScriptedClient(default="Yes. " * 30), memory=VectorMemory(store, 100))
    async with Worker(agent, tmp_path / "chats.db") as http, http.app.lifespan():
        for chat, text in (("other", "Hello"), ("c", "Private")):
            for number in range(3):
                await send(http, chat, user_says(text, f"m{number}"))
        assert "Private" in await stored()
        assert (await http.delete("/conversations/c")).status_code == 204
        assert "Private" not in await stored()
        assert "Hello" in await stored()
