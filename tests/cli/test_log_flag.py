"""`--log` on the commands that call a model."""

import sys
from collections import Counter
from pathlib import Path

import pytest

from agency import Log
from agency.cli._main import make_parser

from support.commands import command
from support.helpers import KEY, calling

OWN_AGENT = """
from agency import Agent, Cached, Logged, MemoryCache, ToolCall
from agency.testing import ScriptedClient
from agency.tools import Bash, Files, Python

helper = Agent("helper", client=ScriptedClient(default="Helped."))
script = ScriptedClient(ToolCall("c1", "helper", '{"message": "Help"}'), "Done.")
boss = Agent("boss", client=Cached(script, MemoryCache()), tools=[helper.as_tool("Helps.")])
plain = Agent("plain", client=ScriptedClient(default="one"))
plain.system("Be plain.")  # Or it would share cache entries with the helper.
already_logged = boss.fork(client=Logged(script, "own.db"))
filer = boss.fork(tools=[Files("notes")])
coder = boss.fork(tools=[Python(workspace="notes")])
shell = boss.fork(tools=[Bash(workspace="notes", isolated=False)])
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr("agency.cli._chat.piped_text", lambda: "")
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("rows.csv").write_text("word\none\ntwo\n")
    Path("logged_shop.py").write_text(OWN_AGENT)
    yield
    sys.modules.pop("logged_shop", None)


async def logged_turns(path="turns.db"):
    """Return the agent and the outcome of each call, for each turn, oldest first."""
    async with Log(path) as log:
        turns = [await log.calls(turn.id) for turn in reversed(await log.turns())]
    return [[(call.record.agent, call.record.outcome) for call in calls] for calls in turns]


def test_every_command_with_a_model_takes_a_log():
    def parsers(parser):
        yield parser
        for action in parser._actions:
            for inner in action.choices.values() if isinstance(action.choices, dict) else ():
                yield from parsers(inner)

    flags = [parser._option_string_actions for parser in parsers(make_parser())]
    assert {"--log" in each for each in flags if "--model" in each} == {True}


async def test_chat_logs_a_call_and_then_a_cache_hit(server):
    server.add("Hello.")
    for _ in range(2):
        assert await command("chat", "Hi", "--cache", "cache", "--log", "turns.db", server=server) == 0
    assert await logged_turns() == [[("chat", "ok")], [("chat", "cached")]]


async def test_a_system_s_run_is_one_turn(server):
    server.add("Final Answer: 4")
    assert await command("react", "2 + 2?", "--tools", "", "--log", "turns.db", server=server) == 0
    assert await logged_turns() == [[("react", "ok")]]


@pytest.mark.parametrize("flags", [[], ["--batch"]])
async def test_map_logs_each_row_but_a_dry_run_makes_no_log(server, monkeypatch, flags):
    monkeypatch.setattr("agency.tables._batches._GATHER_SECONDS", 0.01)
    words = ["map", "rows.csv", "--prompt", "{{ word }}", "--out", "out.csv", "--log", "turns.db", *flags]
    await command(*words, "--dry-run", server=server)
    assert not Path("turns.db").exists()
    server.add("1", "2")
    assert await command(*words, server=server) == 0
    assert await logged_turns() == [[("map", "ok")]] * 2


async def test_eval_logs_each_call_and_cache_hit_once_for_models_and_own_agents(server):
    server.add("one", "two")
    words = ["eval", "rows.csv", "--prompt", "{{ word }}", "--expect", "word", "--cache", "cache"]
    words += ["--agent", "logged_shop:plain", "--agent", "logged_shop:helper", "--log", "turns.db"]
    for _ in range(2):
        assert await command(*words, server=server) == 0
    assert Counter(call for [call] in await logged_turns()) == {
        (agent, outcome): 2 for agent in ("eval", "plain", "helper") for outcome in ("ok", "cached")
    }


async def test_map_leaves_the_log_to_the_workers():
    with pytest.raises(ValueError, match="give --log to agency worker"):
        await command(
            "map", "rows.csv", "--prompt", "x", "--out", "o.csv", "--temporal", "h:1", "--log", "t.db"
        )


@pytest.mark.parametrize(("name", "path"), [("boss", "turns.db"), ("already_logged", "own.db")])
async def test_an_own_agent_s_calls_are_logged_once_with_those_of_a_helper_on_another_client(name, path):
    assert await command("chat", "Hi", "--agent", f"logged_shop:{name}", "--log", path) == 0
    assert await logged_turns(path) == [[("boss", "ok"), ("helper", "ok"), ("boss", "ok")]]


@pytest.mark.parametrize(
    "words",
    [
        ["chat", "Hi", "--workspace", ".", "--log", "turns.db"],
        ["chat", "Hi", "--workspace", "link", "--log", "notes/.git/turns.db"],
        ["react", "Hi", "--tools", "files", "--log", "workspace/turns.db"],
        ["web", "--workspace", "notes", "--log", "link/turns.db"],
        *(
            ["chat", "Hi", "--agent", f"logged_shop:{name}", "--log", "notes/turns.db"]
            for name in ("filer", "coder", "shell")
        ),
    ],
)
async def test_a_log_that_a_tool_could_reach_is_refused_before_it_is_made(words):
    Path("notes").mkdir()
    Path("link").symlink_to("notes")
    with pytest.raises(ValueError, match="A tool could read or change the log"):
        await command(*words)
    assert not Path(words[-1]).exists()


async def test_a_log_in_the_state_folder_is_hidden_from_tools_and_outlasts_an_undo(server):
    server.add(
        [
            calling("files", "c1", action="read", path=".agency/turns.db"),
            calling("files", "c2", action="write", path="new.txt", content="x"),
        ],
        "Done.",
    )
    words = ["chat", "Hi", "--workspace", ".", "--tools", "files", "--log", ".agency/turns.db"]
    assert await command(*words, server=server) == 0
    assert "protected" in server.requests[-1].body["messages"][-2]["content"]
    assert await command("undo") == 0
    assert not Path("new.txt").exists()
    assert await logged_turns(".agency/turns.db") == [[("chat", "ok")] * 2]


async def test_undo_leaves_a_log_in_the_folder_where_code_on_the_real_machine_starts(server, capsys):
    server.add(calling("bash", command="touch new.txt; touch turns.db"), "Done.")
    words = ["chat", "Hi", "--tools", "bash", "--real-machine", "--yes", "--log", "turns.db"]
    assert await command(*words, server=server) == 0
    assert await command("undo") == 0
    printed = "".join(capsys.readouterr())
    assert "Removed: new.txt\n" in printed
    assert await logged_turns() == [[("chat", "ok")] * 2]


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["chat", "Hi", "--history", "a.json", "--log", "./a.json"], "already uses a.json"),
        (["map", "rows.csv", "--prompt", "x", "--out", "o.csv", "--log", "o.csv"], "already uses o.csv"),
        (
            ["map", "rows.csv", "--prompt", "x", "--out", "o.csv", "--log", "rows.csv"],
            "already uses rows.csv",
        ),
        (["map", ".", "--prompt", "x", "--out", "o.csv", "--log", "turns.db"], "read as a document"),
    ],
)
async def test_a_log_cannot_be_another_of_the_command_s_files(words, problem):
    with pytest.raises(ValueError, match=problem):
        await command(*words)
