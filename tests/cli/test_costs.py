import pytest

from agency import Usage
from agency.testing import Fault

from support.commands import run_agency
from support.helpers import said
from support.systems import action, chain, filled

pytestmark = pytest.mark.slow

SCRIPTS = {
    "chat": ["Hello"],
    "react": ["Final Answer: Hello"],
    "tasks": ["Done.", filled(lacking="Nothing.", met=True, tasks=[]), "Hello"],
    "program run main.cypher": ["Hello"],
    "society": [filled(steps=[]), "Hello"],
    "micro": [
        filled(action="delegate", purpose="Calculate with numbers", input="1"),
        filled(action="answer", input="1"),
        filled(criticism="Right.", score=5),
        filled(action="answer", input="Hello"),
    ],
}


@pytest.fixture
def run(server, tmp_path):
    (tmp_path / "main.cypher").write_text(chain(action("Speak", prompt="Greet.")))

    def run(command, model, *flags):
        where = ["--model", f"anthropic:{model}", "--base-url", server.url]
        return run_agency(*command.split(), "Hi", *where, *flags, cwd=tmp_path)

    return run


@pytest.mark.parametrize("command", SCRIPTS)
def test_a_command_shows_its_dollars_and_explain_prints_the_table(server, run, command):
    server.add(*(said(text, usage=Usage(1000, 100)) for text in SCRIPTS[command]))
    result = run(command, "claude-sonnet-4-6", "--explain")  # $3 and $15 a million.
    calls = len(SCRIPTS[command])
    dollars = f"${calls * 0.0045:.6f}"
    assert (result.returncode, result.stdout) == (0, "Hello\n"), result.stderr
    cost, heading, *rows, total = result.stderr.splitlines()[-calls - 3 :]
    assert cost == f"({calls}000 tokens in, {calls}00 out, {dollars})"
    assert heading.startswith("agent")
    assert all(row.endswith("$0.004500") for row in rows)
    assert (total.split()[0], total.split()[-1]) == ("total", dollars)


def test_an_unknown_price_shows_no_dollars(server, run):
    server.add("Final Answer: Hello")
    assert run("react", "mystery").stderr.splitlines()[-1] == "(10 tokens in, 5 out)"


@pytest.mark.parametrize("command", ["chat", "react"])
def test_a_run_that_fails_is_explained_too(server, run, command):
    server.add(Fault.status(400))
    result = run(command, "mystery", "--explain")
    assert (result.returncode, result.stdout) == (1, "")
    assert "failed: RequestError" in result.stderr
    assert result.stderr.splitlines()[-1].startswith("error: ")
