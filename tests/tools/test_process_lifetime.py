"""What becomes of the tools when their program is killed, or forks."""

import asyncio
import signal
import sys
import textwrap
import threading

import psutil
import pytest

from agency.tools import Bash, Python

from support.helpers import run_code, spawned, until, use

CHILD = "sleep 99 & echo $! >> pids; "
DAEMON = "(setsid sleep 99 & echo $! >> pids); "
CHILDREN = CHILD + (DAEMON if sys.platform == "linux" else CHILD)  # Only on Linux can a daemon be found.


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("kind", ["Bash", "Python"])
async def test_no_process_outlives_the_program(kind, ending, tmp_path):
    code = {
        "Bash": CHILDREN + "echo $$ >> pids; trap '' TERM; sleep 99",
        "Python": f"import os; os.system({CHILDREN + 'echo $PPID >> pids'!r})\nwhile True: pass",
    }
    program = """
        import asyncio, sys
        from agency import tools

        asyncio.run(getattr(tools, sys.argv[1])(cwd=sys.argv[2], isolated=False).run(sys.argv[3]))
    """
    pids = tmp_path / "pids"
    with spawned(program, kind, tmp_path, code[kind]) as process:
        await until(lambda: pids.exists() and len(pids.read_text().split()) == 3)
        started = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        assert set(map(int, pids.read_text().split())) <= set(started)
        process.send_signal(ending)
        await until(lambda: all(map(is_gone, started)))


async def test_no_process_outlives_its_command(tmp_path):
    await use(Bash(isolated=False, cwd=tmp_path), command=CHILDREN + "sleep 0.1")
    assert [is_gone(pid) for pid in (tmp_path / "pids").read_text().split()] == [True, True]


async def test_a_command_gets_signals_as_usual():
    for name in ("TERM", "KILL", "INT", "ALRM", "PIPE"):
        status = -getattr(signal, f"SIG{name}")
        command = f"exec sh -c 'kill -{name} $$'"
        if signal.getsignal(-status) != signal.SIG_IGN or name == "PIPE":
            assert (
                await use(Bash(isolated=False), command=command)
            ).text == f"Error: [Exit status {status}.]"
    assert (await use(Bash(isolated=False), command="trap 'echo caught' TERM; kill 0")).text == "caught"


async def test_the_interpreter_outlives_the_thread_that_started_it():
    async with Python(isolated=False) as python:
        starter = threading.Thread(target=asyncio.run, args=[python.execute("x = 1")])
        starter.start()
        starter.join()
        assert await python.execute("import time; time.sleep(0.3); x") == "1"


def forked(before, child, after=""):
    """Run code, then more in a forked child that exits normally, then more in the parent."""
    program = "\n".join(
        [
            "import asyncio, os, signal, sys, threading, time, warnings",
            "from agency import AgencyError",
            "from agency.tools import Bash, Files, Python, Sandbox",
            "warnings.filterwarnings('ignore', '.*fork', DeprecationWarning)",
            textwrap.dedent(before),
            "if os.fork() == 0:",
            "    signal.alarm(30)",
            textwrap.indent(textwrap.dedent(child), "    "),
            "    sys.exit()",
            "assert os.wait()[1] == 0",
            textwrap.dedent(after),
        ]
    )
    result = run_code(program, env={"PYTHONUNBUFFERED": "1"})
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("child", "printed"),
    [
        ("pass", []),
        ("asyncio.run(python.aclose())", []),
        ("print(asyncio.run(python.execute('x = globals().get(\"x\", 0) + 5; x')))", ["5"]),
    ],
    ids=["exit", "close", "use"],
)
def test_a_forked_child_leaves_its_parents_interpreter_alone(child, printed):
    before = "python = Python(isolated=False); asyncio.run(python.execute('x = 1'))"
    assert forked(before, child, "print(asyncio.run(python.execute('x')))") == [*printed, "1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "slow", "quick"),
    [
        ("Bash", "touch began; until [ -e go ]; do sleep 0.01; done; echo parent", "echo child"),
        (
            "Python",
            "import os; os.mkdir('began')\nwhile not os.path.exists('go'): pass\nprint('parent')",
            "print('child')",
        ),
    ],
    ids=["Bash", "Python"],
)
def test_a_fork_during_a_call(kind, slow, quick, tmp_path):
    before = f"""
        os.chdir({str(tmp_path)!r})
        tool = {kind}(isolated=False)
        call = threading.Thread(target=lambda: print(asyncio.run(tool.run({slow!r}))))
        call.start()
        while not os.path.exists("began"):
            time.sleep(0.01)
    """
    child = f"print(asyncio.run(tool.run({quick!r})))"
    assert forked(before, child, "os.mkdir('go'); call.join()") == ["child", "parent"]


@pytest.mark.slow
def test_a_sandbox_works_after_a_fork_or_says_why_not():
    use_it = """
        try:
            print(asyncio.run(sandbox.execute("1 + 1")))
        except AgencyError as error:
            print(str(error).partition(".")[0])
    """
    assert forked("sandbox = Sandbox()", use_it, use_it) == ["2", "2"]
    assert forked("sandbox = Sandbox(); asyncio.run(sandbox.execute('1'))", use_it, use_it) == [
        "Sandbox cannot run in a process that was forked after a sandbox had run",
        "2",
    ]


@pytest.mark.slow
def test_a_workspace_survives_a_fork_while_it_is_in_use():
    before = """
        from agency.systems.programs._workspace import Workspace

        files = Workspace(None)
        in_use = files._using(".", 'read')
        in_use.__enter__()
    """
    after = "in_use.__exit__(None, None, None); print(files.read('a'))"
    assert forked(before, "files.write('a', 'from the child')", after) == ["from the child"]
