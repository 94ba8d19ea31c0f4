"""What `--workspace` brings: AGENTS.md, skills, the default tools of chat, and edits shown as diffs."""

import json
import sys

import pytest

from agency import Event
from agency.cli import TerminalView
from agency.cli._main import parse_arguments
from agency.cli._web.chats import open_chats

from support.commands import run_agency
from support.helpers import calling
from support.own_agent import write_shop
from support.servers import need_bubblewrap
from support.systems import action, chain, filled, using


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    skill = tmp_path / "job/.claude/skills/notes"
    skill.mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\ndescription: Writes notes.\n---\nThree lines.")
    (tmp_path / "job/AGENTS.md").write_text("Use tabs.")
    return tmp_path / "job"


def agency(server, *words):
    ran = run_agency(*words, "--workspace", "job", "--model", "openai:m", "--base-url", server.url)
    assert ran.returncode == 0, ran.stderr
    return ran


def system_prompt(received):
    return "\n".join(m["content"] for m in received.body["messages"] if m["role"] == "system")


def tools(received):
    return [tool["function"]["name"] for tool in received.body.get("tools", ())]


def test_a_changed_agents_file_replaces_the_old_one_in_a_resumed_chat(server, job):
    server.add("One.", "Two.")
    ran = agency(server, "chat", "Hi", "--history", "h.json", "--system", "Be brief.", "--tools", "files")
    assert ran.stderr.splitlines()[0] == "Loaded AGENTS.md and 1 skill (notes)."
    (job / "AGENTS.md").write_text("Use spaces.")
    agency(server, "chat", "Again", "--history", "h.json", "--tools", "files")
    texts = ("Be brief.", "- notes: Writes notes.", "Use tabs.", "Use spaces.")
    counts = [[system_prompt(received).count(text) for text in texts] for received in server.requests]
    assert counts == [[1, 1, 1, 0], [1, 1, 0, 1]]
    assert "AGENTS.md" not in (job.parent / "h.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["react", "tasks", "society", "micro"])
def test_a_system_gets_the_instructions_once_and_can_load_a_skill(server, job, command):
    words, replies = using(command, "skill", {"name": "notes"}, job.parent)
    server.add(*replies)
    assert "result: Three lines." in agency(server, *words, "Go.").stderr
    assert {system_prompt(received).count("Use tabs.") for received in server.requests} == {1}
    assert max(str(received.body).count("notes: Writes notes.") for received in server.requests) == 1


@pytest.mark.slow
def test_a_program_gets_the_instructions(server, job):
    (job.parent / "main.cypher").write_text(chain(action("Speak", prompt="Greet.")))
    server.add("Hello.")
    assert "Loaded AGENTS.md.\n" in agency(server, "program", "run", "main.cypher", "Go.").stderr
    assert "Use tabs." in system_prompt(server.requests[0])


@pytest.mark.slow
@pytest.mark.parametrize("system", ["Agent", "ReAct", "Society"])
async def test_the_page_gives_the_instructions_and_stores_none(server, job, system):
    edit = {"action": "edit", "path": "a.txt", "old": "one", "new": "<b>two"}
    steps = (
        [calling("files", **edit), "Done."]
        if system == "Agent"
        else using(system.lower(), "files", edit, job)[1]
    )
    server.add(*steps)
    (job / "a.txt").write_text("one\n")
    flags = ["--workspace", "job", "--tools", "files", "--model", "openai:m", "--base-url", server.url]
    async with open_chats(parse_arguments(["web", *flags]), job.parent) as chats:
        await chats.send("a" * 16, "key", "Go.", [], system)
        run = chats.runs["a" * 16]
        await run.ended
    [shown] = [entry.text for entry in run.conversation.entries if entry.label.endswith(" edit")]
    assert shown.endswith("\n-one\n+<b>two")
    assert {system_prompt(received).count("Use tabs.") for received in server.requests} == {1}
    assert any("notes: Writes notes." in str(received.body) for received in server.requests)
    if system != "Society":  # Its panel keeps a transcript of each prompt.
        assert not any(b"Use tabs." in file.read_bytes() for file in job.parent.glob("conversations.db*"))


@pytest.mark.parametrize(
    ("target", "cause"),
    [("../private.txt", "outside the workspace"), (".env", "protected"), ("gone", "No such")],
)
def test_an_agents_file_that_links_to_a_private_file_is_not_loaded(server, job, target, cause):
    for private in (job / ".env", job.parent / "private.txt"):
        private.write_text("SECRET")
    (job / "AGENTS.md").unlink()
    (job / "AGENTS.md").symlink_to(target)
    server.add("Hello.")
    warning, loaded, *_ = agency(server, "chat", "Hi", "--tools", "files").stderr.splitlines()
    assert (cause in warning, loaded) == (True, "Loaded 1 skill (notes).")
    assert "SECRET" not in str(server.requests[0].body)


@pytest.mark.parametrize(
    ("config", "target", "is_refused"),
    [
        ("job/servers.json", None, True),
        ("job/servers.json", "../shared.json", True),
        ("servers.json", "job/shared.json", True),
        ("job/.mcp.json", "shared.json", False),
        ("job/up/servers.json", None, True),
        ("job/../servers.json", None, False),
        ("job/mcp.json", None, False),
        ("servers.json", None, False),
    ],
)
def test_no_mcp_config_is_run_that_a_tool_could_change(server, job, config, target, is_refused):
    path, text = job.parent / config, json.dumps({"mcpServers": {}})
    (job / "up").symlink_to("..")
    if target:
        path.symlink_to(target)
    path.write_text(text)
    server.add(calling("files", action="write", path=str(path), content="{}"), "Done.")
    flags = ["--workspace", "job", "--tools", "files", "--model", "openai:m", "--base-url", server.url]
    ran = run_agency("chat", "Go.", "--mcp", config, *flags)
    assert (ran.returncode, "could change the MCP config" in ran.stderr) == (int(is_refused), is_refused)
    assert path.read_text() == text


def test_a_huge_agents_file_is_cut_and_both_the_user_and_the_model_are_told(server, job):
    (job / "CLAUDE.md").write_text("Use tabs.\n" * 50_000)
    (job / "AGENTS.md").unlink()
    (job / "AGENTS.md").symlink_to("CLAUDE.md")
    server.add("Hello.")
    assert (
        "the first 32,000 characters of AGENTS.md" in agency(server, "chat", "Hi", "--tools", "files").stderr
    )
    prompt = system_prompt(server.requests[0])
    assert (prompt.count("Use tabs."), "AGENTS.md goes on" in prompt) == (3200, True)


def test_a_chat_with_no_tools_for_the_workspace_loads_nothing(server, job):
    server.add("Hello.")
    assert "Loaded" not in agency(server, "chat", "Hi", "--tools", "").stderr
    assert (tools(server.requests[0]), system_prompt(server.requests[0])) == ([], "")


def test_without_bubblewrap_chat_has_a_shell_only_if_it_may_ask(server, job, monkeypatch):
    monkeypatch.setenv("PATH", "")
    server.add("Hello.", calling("bash", command="touch made"), "I may not.")
    assert "The model has no shell." in agency(server, "chat", "Hi").stderr
    assert tools(server.requests[0]) == ["files", "skill"]
    assert "wants to run this on your machine" in agency(server, "chat", "Hi", "--real-machine").stderr
    assert not (job / "made").exists()


@pytest.mark.slow
def test_a_workspace_allows_more_steps_than_twenty(server, job):
    server.add(*(calling("files", f"c{number}", action="list") for number in range(21)), "Done.")
    assert agency(server, "chat", "Go.", "--tools", "files").stdout == "Done.\n"
    server.add(calling("files", action="list"))
    flags = ["--workspace", "job", "--model", "openai:m", "--base-url", server.url]
    assert "taken 1 steps" in run_agency("chat", "Go.", "--max-steps", "1", *flags).stderr


@pytest.mark.slow
def test_your_own_agent_keeps_its_prompt_and_its_tools_of_the_same_names(server, job, monkeypatch):
    need_bubblewrap()
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_shop(job.parent, server.url)
    with open("shop.py", "a") as file:
        file.write('own = clerk.fork(tools=[Tool.from_function(refund, name=n) for n in ("files", "skill")])')
    server.add("Hello.")
    try:
        ran = run_agency("chat", "Hi", "--agent", "shop:own", "--workspace", "job")
    finally:
        sys.modules.pop("shop", None)
    assert ran.stderr.startswith("Loaded AGENTS.md.\n")
    [received] = server.requests
    assert tools(received) == ["files", "skill", "bash", "read_result"]
    assert str(received.body["tools"]).count("Refund an order.") == 2
    assert system_prompt(received).startswith("You are a clerk.")
    assert "Use tabs." in system_prompt(received)


def test_a_write_over_a_long_file_shows_only_the_lines_that_change(server, job):
    text = "".join(f"line {number}\r\n" for number in range(2000))
    (job / "a.txt").write_bytes(text.encode())
    write = {"action": "write", "content": text.replace("line 900\r", "new\r")}
    server.add(calling("files", path="a.txt", **write), calling("files", path="new.txt", **write), "Done.")
    shown = agency(server, "chat", "Go.", "--tools", "files").stderr.splitlines()[1:]
    assert shown[0] == "chat action: files write a.txt"
    context = [f"     line {number}" for number in range(897, 904)]
    assert shown[2:10] == [*context[:3], "    -line 900", "    +new", *context[4:]]
    assert shown[10].startswith("chat action: files")
    assert sum(line.startswith("chat edit:") for line in shown) == 1


@pytest.mark.parametrize(
    ("timeout", "shown"),
    [(None, "bash ls"), (90, "bash (timeout 90) ls"), ("x", 'bash {"command": "ls", "timeout": "x"}')],
)
def test_a_command_with_a_timeout_reads_as_a_command(capsys, timeout, shown):
    call = {"id": "c", "name": "bash", "arguments": json.dumps({"command": "ls", "timeout": timeout})}
    TerminalView()(Event("tool_start", agent="a", text="bash", data=call))
    assert capsys.readouterr().err == f"a action: {shown}\n"


def shown_edit(capsys, old, new, result="Replaced.", is_error=False):
    call = {"id": "c", "name": "files", "arguments": filled(action="edit", path="a.py", old=old, new=new)}
    view = TerminalView()
    view(Event("tool_start", agent="a", text="files", data=call))
    view(Event("tool_end", agent="a", text=result, data=call | {"is_error": is_error}))
    start, *rest = capsys.readouterr().err.splitlines()
    assert start == "a action: files edit a.py"
    return [line.removeprefix("    ") for line in rest]


@pytest.mark.parametrize(
    ("old", "new", "diff"),
    [
        ("if a:\n    b\n", "if a:\n    c\n", [" if a:", "-    b", "+    c"]),
        ("gone\n", "", ["-gone"]),
        ("a", "a\n", [" a", "+"]),
        ("-- a\n@@ b", "++ a\n@@ b", ["--- a", "+++ a", " @@ b"]),
        ("a", "\x1b[2J[red]b\r", ["-a", "+[2J[red]b"]),
    ],
)
def test_an_edit_is_shown_as_a_diff_of_plain_text(capsys, old, new, diff):
    assert shown_edit(capsys, old, new) == ["a edit: Replaced.", *diff]


@pytest.mark.parametrize("new", ["x\n" * 20_000, "x\n" * 400, "x" * 100_000], ids=len)
def test_a_long_diff_is_cut(capsys, new):
    lines = shown_edit(capsys, "a", new)
    assert (len(lines) <= 80, len("".join(lines)) < 6100, " cut ...]" in json.dumps(lines)) == (True,) * 3


def test_an_edit_that_failed_shows_its_cause_and_no_diff(capsys):
    assert shown_edit(capsys, "a", "b", "Error: No match.", is_error=True) == ["a error: No match."]
