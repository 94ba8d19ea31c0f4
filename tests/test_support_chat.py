"""The example service, as a real process behind real HTTP."""

import sqlite3
import sys
from contextlib import asynccontextmanager, closing

import httpx
import pytest

from agency import Usage, spending

from support.chat import decided, of_type, post, send, text_of, user_says
from support.helpers import PATIENCE, ROOT, calling, free_port, said
from support.servers import running

pytestmark = pytest.mark.slow


@pytest.fixture
def service(server, tmp_path, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.chdir(tmp_path)

    @asynccontextmanager
    async def start():
        port = free_port()
        command = [sys.executable, ROOT / "examples/support_chat.py", "--port", port, "--cap", 1]
        with running([*command, "--model", "anthropic:claude-sonnet-5-5"], port):
            url, headers = f"http://127.0.0.1:{port}", {"X-User": "acme/ann"}
            async with httpx.AsyncClient(base_url=url, headers=headers, timeout=PATIENCE) as http:
                yield http

    return start


def refunded():
    with closing(sqlite3.connect("orders.db")) as database:
        return [flag for (flag,) in database.execute("SELECT refunded FROM orders")]


async def test_a_specialist_s_refund_is_approved_in_another_process_and_only_for_its_owner(server, service):
    server.add(calling("billing"), calling("list_orders"), calling("refund", "r1", order=1))
    async with service() as http:
        chunks = await send(http, "c1", user_says("Refund my kettle"))
    assert of_type(chunks, "tool-output-available")[1]["output"] == [[1, "kettle", 0]]
    assert refunded() == [0, 0]

    server.add(calling("billing"), calling("refund", "r2", order=1), "Sorry.", "Done.")
    async with service() as http:
        http.headers["X-User"] = "zenith/bo"
        assert (await post(http, "c1", decided(chunks))).status_code == 404
        await send(http, "c1", decided(await send(http, "c1", user_says("Refund order 1"))))
        assert "no such order" in str(server.requests[-1].body["messages"])
        assert refunded() == [0, 0]
        http.headers["X-User"] = "acme/ann"
        assert text_of(await send(http, "c1", decided(chunks))) == "Done."
    assert "refunds" in server.requests[-1].body["system"]
    assert refunded() == [1, 0]


async def test_the_users_of_a_tenant_share_its_monthly_cap(server, service):
    server.add(said("Hello.", usage=Usage(1_000_000, 0)), "Welcome.")
    async with service() as http:
        assert text_of(await send(http, "c1", user_says("Hi"))) == "Hello."
        http.headers["X-User"] = "acme/cy"
        assert (await send(http, "c1", user_says("Hi")))[-1] == {"type": "error", "errorText": "BudgetError"}
        http.headers["X-User"] = "zenith/bo"
        assert text_of(await send(http, "c1", user_says("Hi"))) == "Welcome."
    spent = await spending("support.db")
    assert spent["acme"].usd > 1 > spent["zenith"].usd > 0
