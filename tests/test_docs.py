"""Runs the Python blocks of each page, in order, with a FakeServer in place of the vendors."""

import ast
import asyncio
import inspect
import re
import shlex
import shutil

import pytest

from agency import Agent, ToolCall
from agency.cli._main import make_parser
from agency.testing import FakeServer, Fault, ScriptedClient

from support.helpers import ROOT, run_python

BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
# tests/temporal/test_durable_manual.py runs what is in durable.md, with the servers that it needs.
MANUAL = [page for page in sorted(ROOT.glob("docs/*.md")) if page.name != "durable.md"]
PAGES = [page for page in [ROOT / "README.md", *MANUAL] if BLOCK.search(page.read_text())]

# What the model says first on a page. After that it always says "Fine."
SCRIPTS = {
    "tools.md": [
        ToolCall("c1", "weather", '{"city": "Oslo"}'),
        "Cold.",
    ],
    "teams.md": [
        ToolCall("c1", "billing"),
        ToolCall("c2", "refund", '{"order": 7}'),
        "Refunded.",
        ToolCall("c3", "translator", '{"message": "Hello."}'),
    ],
    "people.md": [
        ToolCall("c1", "refund", '{"dollars": 120}'),
        "Paid.",
        ToolCall("c2", "refund", '{"dollars": 30}'),
    ],
    "bulk.md": ['{"value": "bad"}', '{"value": "good"}'],
    "costs.md": [Fault.status(429), ToolCall("c1", "weather", '{"city": "Oslo"}')],
    "output.md": [
        '{"title": "Emma", "year": 1815}',
        '{"value": "positive"}',
        '{"title": "Middlemarch", "year": 1871}',
        '{"title": "Persuasion", "year": 1817}',
        ['{"value": ["Sense and', ' Sensibility", "Pride and Prejudice"]}'],
    ],
    "react.md": ["Action: sandbox\n2 ** 64", "Final Answer: 18446744073709551616", "Final Answer: 20"],
    "tasks.md": ["Bread.", '{"lacking": "Nothing.", "met": true, "tasks": []}'],
    "programs.md": ['{"reason": "Clear.", "answer": "YES"}', "Soup."] * 4,
    "society.md": ['{"steps": []}', '{"opinion": "Good.", "approved": true}', "A name."] * 2,
    "microagents.md": [
        '{"action": "delegate", "purpose": "Calculate with numbers", "input": "17 * 23"}',
        '{"action": "answer", "input": "391"}',
        '{"criticism": "Right.", "score": 5}',
        '{"action": "answer", "input": "391"}',
    ],
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_on_a_page_run(page, tmp_path, monkeypatch, request):
    if page.name == "vectors.md":
        request.getfixturevalue("real_embedder")

    async def run():
        names = {"__name__": "example"}
        for block in BLOCK.findall(page.read_text()):
            result = eval(compile(block, page.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
            if inspect.iscoroutine(result):
                await result

    monkeypatch.chdir(tmp_path)
    script = SCRIPTS.get(page.name, [])
    with FakeServer(*script, default="Fine.") as server:
        for variable in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"):
            monkeypatch.setenv(variable, server.url)
        asyncio.run(run())
    assert len(server.requests) >= len(script)


COMMANDS = [
    shlex.split(line, comments=True)
    for page in MANUAL
    for block in re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    for line in re.findall(r"(?:^|\| )agency (.*)", block, re.MULTILINE)
]
COMMAND_SCRIPTS = {
    "map": ['{"mood": "happy", "stars": 5}'] * 3,
    "react": ["Final Answer: 5"],
    "tasks": SCRIPTS["tasks.md"],
    "program": SCRIPTS["programs.md"],
    "optimize": [*SCRIPTS["programs.md"][:2], '{"criticism": "None.", "score": 9}'] * 4,
    "society": SCRIPTS["society.md"],
    "micro": SCRIPTS["microagents.md"],
}


@pytest.mark.parametrize("words", COMMANDS, ids=lambda words: " ".join(words[:2]))
def test_the_commands_on_a_page_run(words, tmp_path):
    if words[0] == "web":  # It never ends. cli/test_web.py runs it.
        assert make_parser().parse_args(words).model
        return
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    script = COMMAND_SCRIPTS.get(words[1] if words[1] == "optimize" else words[0], [])
    with FakeServer(*script, default="Fine.") as server:
        env = {"OPENAI_BASE_URL": server.url, "ANTHROPIC_BASE_URL": server.url, "AGENCY_MODEL": "openai:m"}
        result = run_python("-m", "agency", *words, stdin="Hello.", cwd=tmp_path, env=env)
    written = words[0] == "map" and (tmp_path / words[words.index("--out") + 1]).exists()
    assert (result.returncode, bool(result.stdout or written)) == (0, True), result.stderr


def test_the_history_that_is_shown_loads(tmp_path):
    shown = re.search(r"```json\n(.*?)```", (ROOT / "docs/formats.md").read_text(), re.DOTALL)[1]
    (tmp_path / "history.json").write_text(shown)
    agent = Agent("a", client=ScriptedClient())
    agent.load(tmp_path / "history.json")
    assert agent.messages[0].text == "Hello"
