"""The first pages that a reader meets."""

import json
import re
import shlex
import sys

import httpx
import pytest

from agency.testing import ScriptedClient

from support.chat import chunks_of, text_of
from support.helpers import PATIENCE, calling, free_port, run_python
from support.manual import blocks, titled_blocks
from support.servers import running
from support.systems import filled

TUTORIAL = "docs/tutorial.md"


@pytest.fixture
def pasted(manual):
    manual.paste(TUTORIAL)
    yield manual
    sys.modules.pop("shop", None)


def test_the_readme_calls_a_tool_and_prices_the_turn(manual):
    run = manual.run_page("README.md", calling("weather", city="Oslo"), "Yes.")
    answer, _, *rows, total = run.out.splitlines()
    assert answer == "Yes."
    assert [row.split()[2] for row in rows] == ["gpt-6-luna", "gpt-6-luna", "weather"]
    assert float(total.partition("$")[2]) > 0
    assert run.bodies[1]["input"][-1]["output"] == "2 degrees and raining"


def test_the_first_page_asks_a_question(manual):
    run = manual.run_page("docs/index.md", "Air scatters blue light.")
    assert run.out == "Air scatters blue light.\n"
    assert "You answer in one sentence." in str(run.bodies[0])


@pytest.mark.integration
@pytest.mark.parametrize("name", ["hello.py", "order.py"])
def test_the_local_model_says_what_is_shown(name, pasted, model_folder):
    assert pasted.run_file([name]).out == titled_blocks(TUTORIAL)[f"{name} prints"]


@pytest.mark.integration
def test_the_local_model_uses_the_tool(pasted, model_folder):
    run = pasted.run_file(["ask_local.py"])
    result = titled_blocks(TUTORIAL)["ask_local.py prints"].splitlines()[2]
    assert result.startswith("clerk result:")
    assert result in run.err.splitlines()


@pytest.mark.integration
def test_the_local_run_is_priced_and_the_small_budget_stops_it(pasted, model_folder):
    first, second = pasted.run_file(["priced.py"]).out.splitlines()
    tokens_in, tokens_out, usd = map(float, re.findall(r"[\d.]+", first))
    assert usd == pytest.approx((3 * tokens_in + 15 * tokens_out) / 1e6, abs=0.0001)
    assert usd > 0
    assert second == titled_blocks(TUTORIAL)["priced.py prints"].splitlines()[1]


def test_the_tutorials_own_tests_pass(pasted):
    result = run_python("-m", "pytest", "test_shop.py", env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert "2 passed" in result.stdout, result.stdout


@pytest.mark.parametrize(("answer", "pears"), [("y", 4), ("n", 7)])
def test_fruit_is_reserved_only_after_a_yes(pasted, monkeypatch, answer, pears):
    arguments = '{"fruit": "pears", "count": 3}'
    model = ScriptedClient(
        filled(thought="x", action="reserve", input=arguments),
        filled(thought="x", action="final_answer", input="Done."),
    )
    monkeypatch.setattr("agency.providers.connect", lambda name: model)
    run = pasted.run_file(["approve.py"], stdin=f"{answer}\n")
    assert run.out == f"Allow reserve {arguments}? (y/n) {{'apples': 42, 'pears': {pears}, 'plums': 0}}\n"


@pytest.mark.integration
def test_the_local_model_asks_to_reserve(pasted, model_folder, monkeypatch):
    # The date is in ReAct's prompt, and any change to a prompt may change what a tiny model does.
    monkeypatch.setattr("agency.systems._run._today", lambda: "Thursday, 2026-12-31")
    shelves = titled_blocks(TUTORIAL)["approve.py prints"].splitlines()[1]
    question, _, rest = pasted.run_file(["approve.py"], stdin="n\n").out.partition("? (y/n) ")
    assert question.startswith("Allow reserve {")
    assert rest == f"{shelves}\n"


@pytest.mark.integration
def test_the_served_clerk_answers_the_curl_command(pasted, model_folder):
    serve, curl = map(shlex.split, blocks(TUTORIAL, "sh")[1].splitlines())
    shown = "".join(re.findall(r'"delta":"(.*?)"', titled_blocks(TUTORIAL)["curl prints"]))
    port = free_port()
    url = "http://" + curl[2].replace("localhost:8000", f"127.0.0.1:{port}")
    with running([sys.executable, "-m", *serve, "--port", port], port):
        headers = dict([curl[4].split(": ")])
        response = httpx.post(url, headers=headers, json=json.loads(curl[6]), timeout=PATIENCE)
    assert shown == " pears at half price"
    assert shown in text_of(chunks_of(response))


@pytest.mark.integration
def test_the_comparison_is_as_shown_but_for_its_seconds(pasted, model_folder):
    printed, shown = pasted.run_file(["compare.py"]).out, titled_blocks(TUTORIAL)["compare.py prints"]
    seconds = re.compile(r" +[\d.]+$", re.MULTILINE)
    assert seconds.sub("", printed) == seconds.sub("", shown)


def test_the_clerk_reserves_fruit_on_a_hosted_model(pasted):
    run = pasted.run_file(["ask.py"], calling("reserve", fruit="pears", count=3), "Done.")
    assert sys.modules["shop"].SHELVES["pears"] == 4
    assert re.fullmatch(r"Done\.\n.*reserve +ok.*total.*\$0\.0+[1-9]\d*\n", run.out, re.DOTALL)
