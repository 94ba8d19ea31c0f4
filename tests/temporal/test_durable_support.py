"""examples/durable_support.py, with the commands that the manual gives."""

import asyncio
import json
import os
import re
import shlex
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest
from temporalio.client import Client

from agency.testing import Fault

from support.helpers import ROOT, calling, run_python

pytestmark = pytest.mark.integration

EXAMPLE = ROOT / "examples/durable_support.py"


async def test_a_refund_waits_through_a_kill_and_the_conversation_continues_as_new(
    temporal_address, server, tmp_path
):
    manual = (ROOT / "docs/durable.md").read_text().replace("THE_CALL_ID", "c2")
    work, say, decide = map(
        shlex.split, re.findall(r"^python examples/durable_support.py (.*)", manual, re.MULTILINE)
    )

    @contextmanager
    def worker():
        command = [sys.executable, EXAMPLE, "--temporal", temporal_address, *work]
        with subprocess.Popen(
            command, cwd=tmp_path, env=os.environ | {"OPENAI_BASE_URL": server.url}
        ) as process:
            try:
                yield
            finally:
                process.kill()

    async def run(*words):
        result = await asyncio.to_thread(
            run_python, EXAMPLE, "--temporal", temporal_address, *words, cwd=tmp_path
        )
        return json.loads(result.stdout) if result.stdout else result.stderr

    server.add(calling("list_orders", "c1"), calling("refund", "c2", order=1), "Refunded.")
    with worker():
        assert await run(*say) == {"waiting": [calling("refund", "c2", order=1).to_dict()]}
    with worker():
        assert "No such refund" in (await run("decide", "demo", "other-id", "yes"))["error"]
        assert await run(*decide) == {"answer": "Refunded."}
        server.add(Fault.status(400, "Refused."), *["Fine."] * 25, calling("refund", "c3", order=2), "Sorry.")
        assert "Refused." in await run(*say)

        handle = (await Client.connect(temporal_address)).get_workflow_handle("support-demo")
        first = (await handle.describe()).run_id
        for number in range(26):
            await handle.execute_update("say", f"Message {number}")
        assert (await handle.describe()).run_id != first
        assert await run("decide", "demo", "c3", "yes") == {"answer": "Sorry."}
    sent = json.dumps(server.requests[-1].body["messages"])
    assert all(text in sent for text in ("kettle", "Refunded.", "Message 0", "Message 25", "no such order"))
    assert len(server.requests) == 31
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        assert database.execute("SELECT id FROM orders WHERE refunded").fetchall() == [(1,)]
