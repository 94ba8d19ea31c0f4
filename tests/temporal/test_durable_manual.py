"""The program and the agency commands of docs/durable.md."""

import csv
import re
import shlex
import shutil

import pytest

from support.helpers import ROOT, calling, run_python, started
from support.manual import use_vendor_endpoint_in_subprocesses

pytestmark = pytest.mark.integration


@pytest.fixture
def page(temporal_address):
    return (ROOT / "docs/durable.md").read_text().replace("localhost:7233", temporal_address)


@pytest.fixture
def vendor(server, tmp_path, monkeypatch):
    """The fake server, which new processes take for OpenAI itself, so that they use Responses."""
    use_vendor_endpoint_in_subprocesses(monkeypatch, tmp_path)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    yield server
    assert all(received.path.endswith("/responses") for received in server.requests)


def test_the_program_refunds_an_order(page, vendor, tmp_path):
    [program] = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    (tmp_path / "shop.py").write_text(program)
    vendor.add(calling("refund", "c1", order=7), "Done.")
    result = run_python("shop.py", cwd=tmp_path)
    assert (result.stdout, result.stderr) == ("Done.\n", "")
    assert "Order 7 is refunded." in str(vendor.requests[1].body)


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


def test_the_commands_rate_the_reviews(page, redis_url, vendor, tmp_path, monkeypatch):
    page = page.replace("redis://localhost:6379/0", redis_url)
    work, job = map(shlex.split, re.findall(r"^agency .*", page, re.MULTILINE))
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    vendor.add(*["Good."] * 3)
    monkeypatch.chdir(tmp_path)
    with started(work[1:]):
        result = run_python("-m", *job)
    assert result.returncode == 0, result.stderr
    with (tmp_path / "ratings.csv").open(encoding="utf-8-sig") as file:
        assert [row["value"] for row in csv.DictReader(file)] == ["Good."] * 3
    assert [received.body["max_output_tokens"] for received in vendor.requests] == [200] * 3
