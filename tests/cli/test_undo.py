"""The copies that a command keeps of the files that it changes, and `agency undo`."""

import asyncio
import json
import os
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from agency import FormatError, Tool, ToolError
from agency.cli._undo import files, store, survey
from agency.cli._undo.files import Skipped
from agency.cli._undo.watcher import Watcher
from agency.testing import Fault

from support.commands import command
from support.helpers import ROOT, calling, until
from support.servers import need_bubblewrap
from support.small_mcp_server import small_server
from support.systems import action, chain, filled
from support.terminal import terminal

THESIS = Path("job/thesis.txt")
MET = filled(lacking="", met=True, tasks=[], deliverable=[1])
WRITE = {"action": "write", "path": "thesis.txt", "content": "TODO"}
CHAT = ["chat", "Go.", "--workspace", "job", "--tools", "files"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project/job/notes").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr("sys.stdin", stdin := open(os.devnull))  # noqa: SIM115
    THESIS.write_text("years of work")
    Path("job/notes/a.txt").write_text("a note")
    with stdin:
        yield


def state(folder="job"):
    """Each path's mode, and a file's bytes and time or a link's target."""
    found = {}
    for path, status in files.walk(folder, Skipped()):
        content = (Path(path).read_bytes(), status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None
        found[path] = status.st_mode, os.readlink(path) if stat.S_ISLNK(status.st_mode) else content
    return found


def kept(text):
    return [
        path for path in Path(".agency").rglob("*") if path.is_file() and text.encode() in path.read_bytes()
    ]


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


@asynccontextmanager
async def run(folder="job"):
    """Yield a function that runs a script as one tool call of a run, and the lines that the run tells."""
    told = []
    async with Watcher("chat", [os.path.realpath(folder)], Skipped(), told.append) as watcher:
        tool = watcher.watched(Tool.from_function(lambda script: shell(script), name="shell"))
        yield lambda script: tool.invoke(json.dumps({"script": script})), told


async def a_run_of(script, folder="job"):
    async with run(folder) as (call, told):
        await call(script)
    return told


@pytest.mark.parametrize(
    "script",
    [
        "echo TODO > job/thesis.txt",
        "touch -r job/thesis.txt t; printf 'YEARS OF WORK' > job/thesis.txt; touch -r t job/thesis.txt",
        "rm -r job/notes job/link",
        "rm -r job",
        "mv job/notes job/old; mkdir -p job/new/deep; echo x > job/new/deep/x",
        "rm job/thesis.txt; mkdir job/thesis.txt; echo x > job/thesis.txt/x",
        "rm -r job/notes; echo x > job/notes",
        "chmod 777 job/thesis.txt; echo x > job/notes/a.txt; chmod 500 job/notes",
        "echo x > job/thesis.txt; echo x > job/new; chmod 000 job/thesis.txt job/new job/notes",
        "ln -sfn notes job/link",
        "rm job/odd*; mkfifo job/pipe; rm job/pipe",
    ],
)
async def test_undo_puts_back_the_whole_folder(script):
    Path("job/link").symlink_to("thesis.txt")
    not_utf8 = b"\xff" if sys.platform == "linux" else b""  # macOS refuses such a name.
    Path(os.fsdecode(b"job/odd \n\x1b" + not_utf8)).write_bytes(b"\0\xff")
    THESIS.chmod(0o640)
    before = state()
    assert await a_run_of(script)
    assert (await command("undo"), state()) == (0, before)
    assert (await command("undo", 1), state()) == (0, before)


async def test_a_run_says_what_changed_and_keeps_only_those_files_in_private(capsys):
    Path("job/other.txt").write_text("untouched")
    told = await a_run_of("echo TODO > job/thesis.txt; rm -r job/notes; echo x > job/new.txt")
    lines = ["Changed: job/thesis.txt", "Deleted: job/notes/a.txt", "Added: job/new.txt"]
    assert told == [*lines, "To put the files back, run: agency undo 1"]
    assert (len(kept("years of work")), kept("untouched")) == (1, [])
    assert [path for path, (mode, _) in state(".agency").items() if mode & 0o077] == []
    await command("undo", "--list")
    assert [line.strip() for line in capsys.readouterr().out.splitlines()[1:]] == lines
    await command("undo")
    assert kept("TODO") == [Path(".agency/undo/1/replaced/job/thesis.txt")]


async def test_what_the_user_changed_since_the_run_is_left(capsys):
    await a_run_of(
        "echo TODO > job/thesis.txt; rm job/notes/a.txt; mkdir job/new; touch job/new/x job/y job/z"
    )
    shell("echo mine > job/thesis.txt; echo mine > job/notes/a.txt; touch job/new/mine; echo mine > job/y")
    expected = {path: found for path, found in state().items() if path not in ("job/new/x", "job/z")}
    assert (await command("undo"), state()) == (1, expected)
    assert f"Its earlier copy is {kept('years of work')[0]}" in capsys.readouterr().err


async def test_what_the_user_edits_between_two_calls_is_theirs():
    async with run() as (call, told):
        await call("echo one >> job/thesis.txt")
        shell("echo mine > job/thesis.txt; echo mine > job/notes/a.txt; echo mine > job/new.txt")
        edited = state()
        await call("echo two > job/thesis.txt; rm job/new.txt")
        await call("echo three > job/thesis.txt")
    assert (await command("undo"), state()) == (0, edited)
    assert "no tool call was running: job/notes/a.txt, job/thesis.txt" in told[-1]
    assert kept("years of work")


async def test_a_file_that_is_deleted_after_its_call_has_ended_keeps_its_copy(capsys):
    async with run() as (call, _):
        await call("true")
        THESIS.unlink()
    await command("undo", 1, "--list")
    assert str(kept("years of work")[0]) in capsys.readouterr().out


@pytest.mark.parametrize(
    ("by_the_run", "afterwards"),
    [
        ("rm -r job/notes; ln -s ../outside job/notes", ""),
        ("rm job/notes/a.txt; ln -s ../../outside/a.txt job/notes/a.txt", ""),
        ("rm job/notes/a.txt; ln outside/a.txt job/notes/a.txt", ""),
        (
            "echo theirs > job/notes/a.txt; echo theirs > job/notes/b.txt",
            "rm -r job/notes; ln -s ../outside job/notes",
        ),
        ("rm -r job/notes", "ln -s ../outside job/notes"),
        ("rm job/notes/a.txt; touch job/notes/b.txt", "rm -r job; ln -s outside job"),
    ],
)
async def test_no_link_is_followed(by_the_run, afterwards):
    shell("mkdir outside; echo theirs > outside/a.txt; echo theirs > outside/b.txt")
    before, outside = state(), state("outside")
    await a_run_of(by_the_run)
    shell(afterwards)
    assert await command("undo") == (1 if afterwards else 0)
    assert state("outside") == outside
    assert afterwards or state() == before


async def test_runs_are_undone_from_the_latest_back():
    for text in ("one", "two"):
        await a_run_of(f"printf {text} > job/thesis.txt")
    await a_run_of("true")
    for text in ("one", "years of work"):
        assert (await command("undo"), THESIS.read_text()) == (0, text)
    with pytest.raises(ValueError, match="nothing left"):
        await command("undo")
    with pytest.raises(ValueError, match="no run 7"):
        await command("undo", 7)


async def test_a_run_that_is_going_on_is_neither_undone_nor_tidied_away():
    async with run() as (call, _):
        await call("true")
        with pytest.raises(ValueError, match="still going on"):
            await command("undo")
        await call("rm job/thesis.txt")
    assert (await command("undo"), THESIS.read_text()) == (0, "years of work")


@pytest.mark.parametrize(("limit", "value", "left"), [("MOST_RUNS", 2, [4, 3]), ("MOST_BYTES", 1, [4])])
async def test_old_runs_are_removed_but_never_the_latest(limit, value, left, monkeypatch):
    monkeypatch.setattr(store, limit, value)
    for number in range(4):
        await a_run_of(f"echo {number} > job/thesis.txt")
    assert store.Store().numbers() == left


@pytest.mark.parametrize("is_used_again", [False, True])
async def test_a_repository_is_put_back_whole_or_not_at_all(is_used_again):
    await a_run_of("mkdir -p job/.git/objects; echo x > job/.git/HEAD; echo x > job/.git/objects/first")
    if is_used_again:
        Path("job/.git/objects/second").touch()
        os.utime("job/.git/objects/second", (time.time() + 60,) * 2)
    await command("undo")
    assert [Path("job/.git", name).exists() for name in ("HEAD", "objects/first")] == [is_used_again] * 2


async def test_a_call_does_not_run_if_the_copy_fails(monkeypatch):
    def disk_is_full(*_):
        raise OSError(28, "No space left on device")

    async with run() as (call, _):
        with monkeypatch.context() as patch:
            patch.setattr(files, "_hash_and_copy", disk_is_full)
            with pytest.raises(ToolError, match="No space left"):
                await call("rm job/thesis.txt")
        assert THESIS.exists()
        await call("rm job/thesis.txt")
    assert (await command("undo"), THESIS.read_text()) == (0, "years of work")


async def test_once_the_copies_are_deleted_no_further_call_runs_and_the_user_is_told():
    async def delete_copies_and_then_a_file():
        async with run() as (call, _):
            await call("rm -r .agency")
            with pytest.raises(ToolError, match="not run"):
                await call("rm job/thesis.txt")

    with pytest.raises(OSError, match="cannot be undone"):
        await delete_copies_and_then_a_file()
    assert THESIS.exists()


async def test_a_damaged_copy_is_not_put_back(capsys):
    await a_run_of("printf TODO > job/thesis.txt")
    kept("years of work")[0].write_text("years of")
    assert (await command("undo"), THESIS.read_text()) == (1, "TODO")
    assert "damaged" in capsys.readouterr().err


async def test_a_copied_project_is_undone_in_the_copy_and_nothing_outside_it(tmp_path, monkeypatch):
    (tmp_path / "outside").mkdir()
    await a_run_of("touch ../outside/x", folder="../outside")
    await a_run_of("printf TODO > job/thesis.txt")
    shutil.copytree(".", tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "copy")
    assert (await command("undo"), THESIS.read_text()) == (0, "years of work")
    with pytest.raises(FormatError, match="another place"):
        await command("undo")
    monkeypatch.chdir(tmp_path / "project")
    assert (THESIS.read_text(), await command("undo", 1), os.listdir("../outside")) == ("TODO", 0, [])


async def test_a_record_that_holds_a_link_or_is_from_a_later_release_is_left_alone():
    for text in ("one", "two"):
        await a_run_of(f"echo {text} > job/thesis.txt")
    Path(".agency/undo/1/replaced").symlink_to("../../../job")
    about = Path(".agency/undo/2/run.json")
    about.write_text(json.dumps(json.loads(about.read_text()) | {"version": 2}))
    for number, cause in ((1, "holds a link"), (2, "newer release")):
        with pytest.raises(FormatError, match=cause):
            await command("undo", number)
    assert store.Store().numbers() == [2, 1]


async def test_a_stored_record_of_version_1_is_undone():
    shutil.copytree(ROOT / "tests/stored/0.3/undo", ".agency/undo")
    THESIS.write_text("TODO")
    THESIS.chmod(0o644)
    assert (await command("undo"), THESIS.read_text()) == (0, "years of work")


@pytest.mark.parametrize(
    ("flags", "tool", "arguments"),
    [
        ("--workspace job --tools files", "files", WRITE),
        ("--workspace job --tools sandbox", "sandbox", {"code": "open('thesis.txt', 'w').close()"}),
        ("--workspace job --tools python", "python", {"code": "import os; os.remove('thesis.txt')"}),
        ("--workspace job --tools bash", "bash", {"command": "rm -r *"}),
        ("--workspace . --tools bash", "bash", {"command": "rm -rf job .agency/undo"}),
        ("--tools bash --real-machine --yes", "bash", {"command": "rm -r job"}),
    ],
)
async def test_each_tool_of_chat_is_watched(flags, tool, arguments, server, capsys):
    need_bubblewrap()
    before = state()
    server.add(calling(tool, **arguments), "Done.")
    await command("chat", "Go.", *flags.split(), server=server)
    assert state() != before
    assert "job/thesis.txt" in capsys.readouterr().err.rpartition("\nTo put")[0].splitlines()[-1]
    assert (await command("undo"), state()) == (0, before)


@pytest.mark.slow
async def test_an_mcp_server_is_watched_in_the_folder_where_it_starts(server):
    Path("server.py").write_text(
        "import os\nfrom mcp.server import MCPServer\nserver = MCPServer('s')\n"
        "@server.tool()\ndef remove(path: str) -> None:\n    os.remove(path)\nserver.run()"
    )
    server.add(calling("remove", path=str(THESIS)), "Done.")
    await command("chat", "Go.", "--yes", "--mcp", shlex.join([sys.executable, "server.py"]), server=server)
    assert not THESIS.exists()
    assert (await command("undo"), THESIS.read_text()) == (0, "years of work")


async def test_a_deferred_tool_of_a_config_is_found_and_watched_in_its_servers_folder(server, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (letter := tmp_path / "elsewhere/letter.txt").write_text("Dear Ann")
    entry = small_server(cwd="../elsewhere", description="Remove a file. " * 3000)
    Path("mcp.json").write_text(json.dumps({"servers": {"s": entry}}))
    server.add(
        calling("search_tools", "c1", query="remove"), calling("s__t", "c2", remove="letter.txt"), "Done."
    )
    await command("chat", "Go.", "--yes", "--mcp", "mcp.json", server=server)
    offered = [[tool["function"]["name"] for tool in each.body["tools"]] for each in server.requests[:2]]
    assert (offered, letter.exists()) == ([["search_tools"], ["search_tools", "s__t"]], False)
    assert (await command("undo"), letter.read_text()) == (0, "Dear Ann")


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("WriteFile", {"filename": "thesis.txt", "content": "TODO"}),
        ("Shell", "rm thesis.txt"),
        ("CodeInterpreter", "open('thesis.txt', 'w').close()"),
    ],
)
async def test_a_programs_own_tools_and_its_trace_are_watched(tool, arguments, server):
    Path("main.cypher").write_text(chain(action(tool, arguments), action("Speak", "Done.")))
    before = state()
    flags = ["--workspace", "job", "--trace", "job/notes/a.txt"]
    await command("program", "run", "main.cypher", "Go.", *flags, server=server)
    assert state()[str(THESIS.parent / "notes/a.txt")] != before["job/notes/a.txt"]
    assert state().get(str(THESIS)) != before[str(THESIS)]
    assert (await command("undo"), state()) == (0, before)


async def test_files_that_output_and_export_replace_are_put_back(server):
    before = state()
    server.add("An answer.", MET)
    await command("tasks", "Go.", "--output", THESIS, "--export", "job/notes/a.txt", server=server)
    assert THESIS.read_text() == "An answer.\n"
    assert (await command("undo"), state()) == (0, before)


async def test_the_commands_own_history_is_not_taken_back(server):
    server.add("Hello.", calling("files", **WRITE), "Done.")
    for _ in range(2):
        await command(*CHAT, "--history", "job/chat.json", server=server)
    await command("undo")
    assert (THESIS.read_text(), "Done." in Path("job/chat.json").read_text()) == ("years of work", True)


async def test_a_database_that_a_tool_could_delete_is_refused(server):
    with pytest.raises(ValueError, match=r"job/t\.db"):
        await command("tasks", "Go.", "--workspace", "job", "--db", "job/t.db", server=server)
    assert not server.requests


async def test_a_file_beside_the_cache_is_copied_and_a_secret_is_not(server):
    Path("job/.env").write_text("KEY=hunter2")
    server.add(calling("files", **WRITE), lambda _: str(kept("hunter2")))
    await command(*CHAT, "--cache", "job", "--history", "job/chat.json", server=server)
    await command("undo")
    assert THESIS.read_text() == "years of work"
    assert json.loads(Path("job/chat.json").read_text())["messages"][-1]["text"] == "[]"


@pytest.mark.parametrize("is_running", [True, False])
async def test_a_protected_environment_is_neither_changed_nor_copied(is_running, server, monkeypatch):
    Path("job/venv/lib").mkdir(parents=True)
    for number in range(9):
        Path(f"job/venv/lib/{number}.py").touch()
    if is_running:
        monkeypatch.setattr("sys.prefix", os.path.abspath("job/venv"))
    else:
        Path("job/venv/pyvenv.cfg").touch()
    monkeypatch.setattr(survey, "MOST_FILES", 6)
    server.add(calling("files", **WRITE | {"path": "venv/lib/0.py"}), "Done.")
    await command(*CHAT, server=server)
    assert "protected" in server.requests[-1].body["messages"][-1]["content"]
    assert Path("job/venv/lib/0.py").read_text() == ""


@pytest.mark.parametrize(
    ("packages", "sign"),
    [
        ("job/env/lib/python3.12/site-packages", "job/env/pyvenv.cfg"),
        ("job/Lib/site-packages", "job/pyvenv.cfg"),
        ("job/web/node_modules", "job/web/package.json"),
    ],
)
async def test_packages_are_not_copied_but_an_edit_of_one_is_undone(
    packages, sign, server, monkeypatch, capsys
):
    Path(packages).mkdir(parents=True)
    for number in range(20):
        Path(packages, f"{number}.py").write_text(f"package {number}")
    monkeypatch.setattr(survey, "MOST_FILES", 12)
    with pytest.raises(ValueError, match="too large"):  # The name alone may be that of the user's own folder.
        await command(*CHAT, server=server)
    Path(sign).touch()
    before = state()
    edit = calling("files", "c2", **WRITE | {"path": f"{packages.removeprefix('job/')}/0.py"})
    server.add(calling("files", **WRITE), edit, calling("files", "c3", **WRITE))
    server.add(lambda _: f"{len(kept('package 0'))} and {len(kept('package 1'))} copies.")
    await command(*CHAT, server=server)
    output, errors = capsys.readouterr()
    assert (output, f"packages in {packages}.\n" in errors) == ("1 and 0 copies.\n", True)
    assert (await command("undo"), state()) == (0, before)


async def test_a_program_can_work_in_the_folder_that_has_its_database(server, tmp_path):
    (tmp_path / "main.cypher").write_text(
        chain(action("ReadFile", "job/thesis.txt"), action("Speak", "Done."))
    )
    assert (
        await command("program", "run", tmp_path / "main.cypher", "Go.", "--workspace", ".", server=server)
        == 0
    )


async def test_a_run_whose_tools_cannot_change_files_looks_at_none(server, monkeypatch):
    monkeypatch.setattr(survey, "MOST_FILES", 1)
    Path("main.cypher").write_text(chain(action("ReadFile", "thesis.txt"), action("Speak", "Done.")))
    server.add("Hello.", calling("sandbox", code="1 + 1"), "Two.")
    await command("chat", "Go.", "--workspace", "job", "--tools", "fetch", server=server)
    await command("chat", "Go.", "--tools", "sandbox", server=server)
    await command("program", "run", "main.cypher", "Go.", "--workspace", "job", server=server)
    assert not Path(".agency/undo").exists()


async def test_an_edit_is_undone_and_a_stale_write_is_refused_through_the_watcher(server):
    def change_and_write(_):
        THESIS.write_text(THESIS.read_text() + "!")
        return calling("files", "c2", **WRITE)

    edit = calling("files", action="edit", path="thesis.txt", old="years", new="days")
    server.add(edit, "Done.")
    await command(*CHAT, server=server)
    assert THESIS.read_text() == "days of work"
    assert (await command("undo"), THESIS.read_text()) == (0, "years of work")
    server.add(edit, change_and_write, "Done.")
    await command(*CHAT, server=server)
    assert THESIS.read_text() == "days of work!"


@pytest.mark.parametrize("arguments", [{"action": "read"}, {"action": "search", "pattern": "work"}])
async def test_reading_copies_nothing(server, arguments):
    server.add(calling("files", path="thesis.txt", **arguments), lambda _: str(kept("years of work")))
    await command(*CHAT, "--history", "chat.json", server=server)
    assert json.loads(Path("chat.json").read_text())["messages"][-1]["text"] == "[]"


@pytest.mark.parametrize(("limit", "value"), [("MOST_FILES", 2), ("MOST_BYTES", 15)])
async def test_a_large_workspace_stops_the_run_and_with_yes_the_rest_is_copied(
    limit, value, server, monkeypatch
):
    monkeypatch.setattr(survey, limit, value)
    Path("job/notes/b.txt").write_text("a much longer note")
    with pytest.raises(ValueError, match=r"too large to copy.* job/notes could not.*--yes"):
        await command(*CHAT, server=server)
    assert not server.requests
    server.add(calling("files", **WRITE), "Done.")
    await command(*CHAT, "--yes", server=server)
    assert (await command("undo"), THESIS.read_text()) == (0, "years of work")


async def test_undo_does_not_take_away_a_moved_file_that_was_too_large_to_copy(server, monkeypatch):
    need_bubblewrap()
    monkeypatch.setattr(survey, "MOST_BYTES", 20)
    Path("job/video").write_bytes(b"x" * 21)
    for path in ("job/video", THESIS):
        os.utime(path, (0, 0))
    server.add(calling("bash", command="mv video film; mv thesis.txt old.txt"), "Done.")
    await command("chat", "Go.", "--workspace", "job", "--tools", "bash", "--yes", server=server)
    assert (await command("undo"), sorted(os.listdir("job"))) == (1, ["film", "notes", "thesis.txt"])


async def test_confined_code_cannot_take_a_repository_away_from_the_files_that_are_put_back(server):
    need_bubblewrap()
    shell("mkdir job/notes/.git; echo main > job/notes/.git/HEAD")
    before = state()
    server.add(calling("bash", command="mv notes old; rm -rf old notes"), "Done.")
    await command("chat", "Go.", "--workspace", "job", "--tools", "bash", server=server)
    await command("undo")
    assert state() == before


async def test_the_copies_cannot_be_the_workspace(server):
    for folder in (".agency", ".agency/undo/1"):
        with pytest.raises(ValueError, match="Choose another"):
            await command("chat", "Go.", "--workspace", folder, "--tools", "files", server=server)


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "shown"), [("y", "Hello."), ("", "Nothing was run.")])
def test_a_terminal_is_asked_about_a_large_workspace(answer, shown, server):
    Path("job/video").touch()
    os.truncate("job/video", 2**30)
    server.add("Hello.")
    with terminal(*CHAT, "--model", "openai:m", "--base-url", server.url) as screen:
        screen.expect("job/video could not be undone")
        screen.expect("[y/N]")
        screen.type(f"{answer}\n")
        screen.expect(shown)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("is_in_the_call", [False, True])
async def test_the_copy_survives_the_end_of_the_process(number, is_in_the_call, server):
    need_bubblewrap()
    script = "printf TODO > thesis.txt; touch begun" + "; sleep 600" * is_in_the_call
    server.add(calling("bash", command=script), Fault.stall())
    words = [
        "chat",
        "Go.",
        "--workspace",
        "job",
        "--tools",
        "bash",
        "--model",
        "openai:m",
        "--base-url",
        server.url,
    ]
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "agency", *words, stdin=subprocess.DEVNULL
    )
    try:
        await until(lambda: Path("job/begun").exists() if is_in_the_call else len(server.requests) == 2)
        beat = Path(".agency/undo/1/heartbeat")
        await until(lambda: beat.stat().st_mtime >= THESIS.stat().st_ctime)
    finally:
        process.send_signal(number)
        await process.wait()
    await asyncio.sleep(1.1)  # What is written within a second of a kill counts as the call's.
    Path("job/notes/a.txt").write_text("mine")
    assert await command("undo") == 0
    assert (THESIS.read_text(), Path("job/notes/a.txt").read_text()) == ("years of work", "mine")
    assert not Path("job/begun").exists()
