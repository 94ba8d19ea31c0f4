"""The flags that the systems' commands share, and the commands for programs."""

import io
import json
import re
import shlex
import sys
from contextlib import suppress

import pytest

from agency import Event, OutputError, RequestError
from agency.cli import TerminalView
from agency.cli._main import parse_arguments
from agency.systems import Optimization
from agency.testing import FakeServer, Fault

from support.commands import command as in_process
from support.commands import run_agency
from support.helpers import ROOT, run_python, said
from support.servers import need_bubblewrap
from support.site import api
from support.small_mcp_server import small_server
from support.systems import action, chain, filled, using

MCP_SERVER = shlex.join([sys.executable, str(ROOT / "tests/support/mcp_server.py")])
# Only real Python has generators and this module.
COPY = """import string
def lines():
    yield open("in.txt").read()
open("out.txt", "w").write(string.capwords(*lines()))"""


def agency(server, *words, cwd, **options):
    return run_agency(*words, "--model", "openai:m", "--base-url", server.url, cwd=cwd, **options)


COMMANDS = ["react", "tasks", "program", "society", "micro"]


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_real_python_works_on_the_workspaces_files_without_asking(command, server, tmp_path):
    need_bubblewrap()
    (tmp_path / "job").mkdir()
    (tmp_path / "job/in.txt").write_text("hello there")
    words, replies = using(command, "sandbox", {"code": COPY}, tmp_path)
    server.add(*replies)
    ran = agency(server, *words, "--workspace", "job", "--tools", "sandbox", "Go.", cwd=tmp_path)
    assert (ran.returncode, ran.stdout) == (0, "Done.\n"), ran.stderr
    assert (tmp_path / "job/out.txt").read_text() == "Hello There"


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_an_mcp_servers_tools_are_offered(command, server, tmp_path):
    words, replies = using(command, "math_add", {"a": 40, "b": 2}, tmp_path)
    server.add(*replies)
    flags = ["--mcp", MCP_SERVER, "--yes", "--model", "openai:m", "--base-url", server.url]
    ran = run_python("-m", "agency", *words, "Go.", *flags, cwd=tmp_path)
    assert (ran.returncode, "result: 42\n" in ran.stderr) == (0, True), ran.stderr


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_a_deferred_mcp_tool_can_be_used_and_undone(command, server, tmp_path):
    (letter := tmp_path / "letter.txt").write_text("Dear Ann")
    entry = small_server(description="Remove a file. " * 3000)
    (tmp_path / ".mcp.json").write_text(json.dumps({"mcpServers": {"s": entry}}))
    words, replies = using(command, "s__t", {"remove": "letter.txt"}, tmp_path)
    if searches := command in ("react", "tasks"):  # The other systems are told of every tool.
        server.add(using(command, "search_tools", {"query": "remove"}, tmp_path)[1][0])
    server.add(*replies)
    ran = agency(server, *words, "Go.", "--mcp", ".mcp.json", "--yes", cwd=tmp_path)
    assert (ran.returncode, ran.stdout, letter.exists()) == (0, "Done.\n", False), ran.stderr
    if searches:
        assert ["Remove a file. " * 100 in str(each.body) for each in server.requests[:2]] == [False, True]
    assert (run_agency("undo", cwd=tmp_path).returncode, letter.read_text()) == (0, "Dear Ann")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["tasks", "society"])
def test_naming_a_workspace_is_enough_to_write_a_file(command, server, tmp_path):
    words, replies = using(
        command, "files", {"action": "write", "path": "a.txt", "content": "one\ntwo"}, tmp_path
    )
    server.add(*replies)
    ran = agency(server, *words, "Go.", "--workspace", "job", cwd=tmp_path)
    assert (tmp_path / "job/a.txt").read_text() == "one\ntwo", ran.stderr
    assert "\\n" not in ran.stderr


@pytest.mark.slow
def test_code_sees_no_folder_that_was_not_asked_for(server, tmp_path):
    (tmp_path / "workspace").mkdir()
    (tmp_path / "workspace/in.txt").write_text("private")
    server.add("Action: sandbox\nopen('in.txt').read()", "Final Answer: No.")
    ran = agency(server, "react", "Go.", cwd=tmp_path)
    assert ("react error: " in ran.stderr, "private" in ran.stderr) == (True, False)


@pytest.mark.slow
def test_without_bubblewrap_code_runs_in_the_sandbox_and_never_on_the_machine(server, tmp_path):
    (tmp_path / "outside.txt").write_text("private")
    code = f"open('out.txt', 'w').write('x')\nopen({str(tmp_path / 'outside.txt')!r}).read()"
    server.add(f"Action: sandbox\n{code}", "Final Answer: No.")
    ran = agency(server, "react", "Go.", "--workspace", "job", cwd=tmp_path, env={"PATH": str(tmp_path)})
    assert ((tmp_path / "job/out.txt").read_text(), "private" in ran.stderr) == ("x", False)
    assert "subset of Python" in json.dumps(server.requests[0].body)


@pytest.fixture
def no_terminal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO())


@pytest.mark.usefixtures("no_terminal")
@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("tool", ["python", "bash"])
@pytest.mark.parametrize("flags", ["", "--yes", "--real-machine", "--real-machine --yes"])
async def test_only_real_machine_opens_the_machine_and_then_it_asks(
    command, tool, flags, server, tmp_path, capsys
):
    need_bubblewrap()
    outside = tmp_path / "outside.txt"
    arguments = (
        {"code": f"open({str(outside)!r}, 'w').close()"}
        if tool == "python"
        else {"command": f"touch {outside}"}
    )
    words, replies = using(command, tool, arguments, tmp_path)
    server.add(*replies, *[Fault.status(400)] * 3)
    with suppress(RequestError):  # After a failed call, a society needs more replies.
        await in_process(*words, "Go.", "--workspace", "job", "--tools", tool, *flags.split(), server=server)
    assert outside.exists() == (flags == "--real-machine --yes")
    assert ("run this on your machine" in capsys.readouterr().err) == (flags == "--real-machine")


@pytest.mark.usefixtures("no_terminal")
@pytest.mark.parametrize("is_allowed", [False, True])
@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("files", {"action": "read", "path": ".env"}),
        ("bash", {"command": "cat .env"}),
        ("sandbox", {"code": "open('.env').read()"}),
        ("ReadFile", ".env"),
    ],
)
async def test_a_workspaces_env_file_needs_allow_protected(
    tool, arguments, is_allowed, server, tmp_path, capsys
):
    need_bubblewrap()
    (tmp_path / "job").mkdir()
    (tmp_path / "job/.env").write_text("the secret")
    words, _ = using("program", tool, arguments, tmp_path)
    flags = ["--tools", "files,bash,sandbox", *["--allow-protected"] * is_allowed]
    await in_process(*words, "Go.", "--workspace", "job", *flags, server=server)
    assert ("the secret" in capsys.readouterr().err) == is_allowed


@pytest.mark.usefixtures("no_terminal")
@pytest.mark.parametrize("is_allowed", [False, True])
async def test_a_written_program_may_search_only_with_allow_web(is_allowed, server, tmp_path, capsys):
    written = {"filename": "sub", "content": chain(action("DuckDuckGoSearch", "payroll"))}
    words, _ = using("program", "WriteProgram", written, tmp_path)  # It is written, and never run.
    await in_process(*words, "Go.", *["--allow-web"] * is_allowed, server=server)
    assert ("may search the web only" in capsys.readouterr().err) != is_allowed


@pytest.mark.usefixtures("no_terminal")
async def test_the_model_answers_for_the_user_only_if_told_to(server, tmp_path, capsys):
    words, _ = using("program", "AskUser", "May I pay?", tmp_path)
    assert (await in_process(*words, "Go.", server=server), server.requests) == (3, [])
    server.add("Yes, pay.")
    assert await in_process(*words, "Go.", "--simulate-user", server=server) == 0
    assert "Yes, pay." in capsys.readouterr().err


@pytest.mark.usefixtures("no_terminal")
@pytest.mark.parametrize("finish", ["length", "refusal"])
@pytest.mark.parametrize("command", COMMANDS)
async def test_a_broken_reply_is_shown_but_is_not_the_answer(command, finish, tmp_path, capsys):
    (tmp_path / "main.cypher").write_text(chain(action("Speak", prompt="Say it.")))
    words = ["program", "run", "main.cypher"] if command == "program" else [command]
    status = 1
    with FakeServer(default=said("The dose is 1", finish=finish)) as server, suppress(OutputError):
        status = await in_process(*words, "Go.", "--max-steps", 3, server=server)
    out, err = capsys.readouterr()
    assert (status in (1, 3), out) == (True, "")
    is_a_cut_form = command in ("society", "micro") and finish == "length"  # Half of a plan, in JSON.
    assert ("cut at the token limit" if is_a_cut_form else "The dose is 1") in err


@pytest.mark.slow
def test_a_society_remembers_between_commands_only_with_a_database(server, tmp_path):
    server.add(*[filled(steps=[]), "Noted."] * 4)
    for flags in (["--db", "people.db"], []):
        for message in ("I like tea.", "What do I like?"):
            assert agency(server, "society", *flags, message, cwd=tmp_path).returncode == 0
    assert ["I like tea" in str(server.requests[n].body) for n in (2, 6)] == [True, False]


@pytest.mark.slow
def test_context_chars_bounds_what_a_prompt_quotes(server, tmp_path):
    server.add("x" * 9000, filled(lacking="", met=True, tasks=[], deliverable=[1]))
    ran = agency(server, "tasks", "Go.", "--context-chars", "1000", cwd=tmp_path)
    # The cut keeps whole passages of a quarter of the room. Its note leaves no room for a fourth.
    quoted = "".join(re.findall("x{2,}", str(server.requests[1].body)))
    assert (len(ran.stdout), len(quoted)) == (9001, 750)
    assert (
        "--context-chars must be"
        in agency(server, "micro", "Go.", "--context-chars", "0", cwd=tmp_path).stderr
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("program run p --entry other Cook a meal", ["Cook", "a", "meal"]),
        ("program run --entry other p Cook", ["Cook"]),
        ("program run p --entry other Cook --yes now", ["Cook", "now"]),
        ("program run p Cook --entry other now", ["Cook", "now"]),
        ("program run p --entry other -- --help me", ["--help", "me"]),
        ("program run p --entry other '-5 degrees'", ["-5 degrees"]),
    ],
)
def test_flags_may_come_before_or_among_the_words(line, words):
    arguments = parse_arguments(shlex.split(line))
    assert (arguments.path, arguments.entry, arguments.objective) == ("p", "other", words)


@pytest.mark.parametrize(
    "line",
    ["program run p --yes --entyr other Cook", "program check p more", "chat compare --attach a.png b.png"],
)
def test_an_unknown_flag_is_not_taken_for_a_word(line, capsys):
    with pytest.raises(SystemExit):
        parse_arguments(line.split())
    assert "unrecognized arguments" in capsys.readouterr().err


@pytest.mark.slow
def test_another_entry_runs_beside_a_malformed_main_which_check_reports(server, tmp_path):
    (tmp_path / "p").mkdir()
    (tmp_path / "p/main.cypher").write_text("CREATE (")
    (tmp_path / "p/other.cypher").write_text(chain(action("Speak", "Hello.")))
    ran = agency(server, "program", "run", "p", "--entry", "other", "Go.", cwd=tmp_path)
    assert (ran.stdout, ran.stderr.startswith("warning: p/main.cypher, line 1")) == ("Hello.\n", True)
    checked = run_agency("program", "check", "p", cwd=tmp_path)
    assert (checked.returncode, checked.stderr.startswith("error: p/main.cypher, line 1")) == (1, True)


@pytest.mark.slow
def test_optimize_saves_examples_that_run_then_shows(server, tmp_path):
    (tmp_path / "main.cypher").write_text(chain(action("Speak")))
    (tmp_path / "learn.txt").write_bytes(b"\xef\xbb\xbfGreet me\r\n\r\n")
    (tmp_path / "test.txt").write_text("Greet us")
    for text, score in [("Ahoy!", 9), ("Hm.", 2), ("Ahoy, all!", 8)]:
        server.add(text, filled(criticism="x", score=score))
    files = ["--objectives", "learn.txt", "--held-out", "test.txt", "--out", "new/examples.json"]
    ran = agency(
        server, "program", "optimize", "main.cypher", *files, "--export", "steps.jsonl", cwd=tmp_path
    )
    assert ran.stdout == "Examples: 1. Score before: 0.20. Score after: 0.80.\n", ran.stderr
    assert (
        Optimization.load(tmp_path / "new/examples.json").steps[0].prompt.startswith("Objective: Greet me\n")
    )
    assert "Ahoy!" in (tmp_path / "steps.jsonl").read_text()
    server.add("Hi.")
    agency(
        server, "program", "run", "main.cypher", "Go.", "--optimization", "new/examples.json", cwd=tmp_path
    )
    assert "Ahoy!" in str(server.requests[-1].body)


@pytest.mark.slow
def test_memory_lists_and_searches_what_runs_stored(server, tmp_path):
    def memory(*words, **options):
        return run_agency("program", "memory", *words, cwd=tmp_path, **options)

    assert memory().stderr.startswith("error: There is no database")
    greet = chain(action("Speak", "Hello."), about="Greet the user")
    writes = [
        action("WriteFile", {"filename": "notes.txt", "content": "Tea \x1b[2Jis hot."}, name="Take notes"),
        action("WriteProgram", {"filename": "greet", "content": greet}),
    ]
    (tmp_path / "main.cypher").write_text(chain(*writes, action("Speak", "Done.", name="Report")))
    agency(server, "program", "run", "main.cypher", "Go.", cwd=tmp_path)
    assert memory("--last", "1").stdout == (
        "Written programs:\n- greet: Greet the user\nPast actions:\n- Report\n  Done.\n"
        "Documents:\n- notes.txt (15 characters)\n"
    )
    assert memory("--show", "greet").stdout == f"{greet}\n"

    def vectors(*rows):
        return 200, {"data": [{"index": n, "embedding": row} for n, row in enumerate(rows)]}

    tea, other = [1, 0], [0, 1]
    answers = [
        [other],
        [tea],
        [tea, other, other],
        [tea],
        [tea],
        [tea],
    ]  # Each memory's texts, then the query.
    with api(*(vectors(*rows) for rows in answers)) as (url, _):
        found = memory("tea", "--embedder", "openai:e", env={"OPENAI_BASE_URL": url})
    assert found.stdout.startswith("Written programs: none\nPast actions:\n- Take notes\n"), found.stderr
    assert found.stdout.endswith("Documents:\n- notes.txt: Tea [2Jis hot.\n")


def test_the_terminal_shows_opinions_reasons_and_results_as_text(capsys):
    view = TerminalView()
    result = {"query": "tea", "passages": [{"filename": "a.txt", "text": 'Say "hé".\nThen go.'}], "more": []}
    view(Event("tool_end", agent="a", text=json.dumps(result), data={"is_error": False}))
    view(Event("decision", agent="a", text="Enough? NO", data={"reason": "The size is missing."}))
    view(Event("opinion", agent="a", text="The reviewer objects: Too rude."))
    assert capsys.readouterr().err.splitlines() == [
        "a result: query: tea",
        "    passages:",
        "      - filename: a.txt",
        "        text:",
        '          Say "hé".',
        "          Then go.",
        "    more: []",
        "a decision: Enough? NO (The size is missing.)",
        "a opinion: The reviewer objects: Too rude.",
    ]
