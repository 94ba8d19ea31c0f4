"""The program and the agency commands of docs/durable.md."""

import csv
import re
import shlex
import shutil

import pytest

from support.helpers import ROOT, calling, run_python, started

pytestmark = pytest.mark.integration


@pytest.fixture
def page(temporal_address):
    return (ROOT / "docs/durable.md").read_text().replace("localhost:7233", temporal_address)


def test_the_program_refunds_an_order(page, server, tmp_path):
    [program] = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    (tmp_path / "shop.py").write_text(program)
    server.add(calling("refund", "c1", order=7), "Done.")
    result = run_python("shop.py", cwd=tmp_path, env={"OPENAI_BASE_URL": server.url})
    assert (result.stdout, result.stderr) == ("Done.\n", "")
    assert "Order 7 is refunded." in str(server.requests[1].body)


def test_the_stack_and_the_tools_may_be_made_at_the_top_of_the_workflows_file(page, server, tmp_path):
    [program] = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    made = """
from agency import Cached, DiskCache, RateLimiting, Traced
from agency.tools import Fetch, Sandbox

STACK = Traced(Cached(RateLimiting(connect("anthropic:m"), per_second=5), DiskCache("cache")))
TOOLS = [Fetch(), Sandbox()]
"""
    (tmp_path / "shop.py").write_text(program.replace("@workflow.defn", f"{made}\n@workflow.defn"))
    server.add("Done.")
    env = {"OPENAI_BASE_URL": server.url, "ANTHROPIC_BASE_URL": server.url}
    result = run_python("shop.py", cwd=tmp_path, env=env)
    assert (result.stdout, result.stderr) == ("Done.\n", "")


def test_the_commands_rate_the_reviews(page, redis_url, server, tmp_path, monkeypatch):
    page = page.replace("redis://localhost:6379/0", redis_url)
    work, job = map(shlex.split, re.findall(r"^agency .*", page, re.MULTILINE))
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    server.add(*["Good."] * 3)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    with started(work[1:]):
        result = run_python("-m", *job)
    assert result.returncode == 0, result.stderr
    with (tmp_path / "ratings.csv").open(encoding="utf-8-sig") as file:
        assert [row["value"] for row in csv.DictReader(file)] == ["Good."] * 3
