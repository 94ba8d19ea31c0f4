"""`Python` with a workspace, under bubblewrap, and with functions."""

import asyncio
import dataclasses
import datetime
import os
import socket
import subprocess
import venv
from pathlib import Path

import psutil
import pytest

from agency import BudgetError, ToolError
from agency.tools import Bash, Python, Sandbox
from agency.tools.code import bubblewrap

from support.helpers import ROOT, until, use, waiting_function
from support.servers import need_bubblewrap

SLEEPERS = "import subprocess\nchildren = [subprocess.Popen(['sleep', '99']) for _ in range({})]\n"


def isolated(**options):
    need_bubblewrap()
    return Python(isolated=True, **options)


def on_the_machine(**options):
    return Python(isolated=False, **options)


@pytest.fixture(params=[on_the_machine, isolated], ids=["open", "isolated"])
def make(request):
    return request.param


def descendants():
    return set(psutil.Process().children(recursive=True))


async def test_the_workspace_is_made_and_is_the_working_folder(make, tmp_path):
    workspace = tmp_path / "a/b"
    async with make(workspace=workspace) as python:
        (workspace / "numbers_in.py").write_text("N = 21")
        await python.execute("from numbers_in import N; from pathlib import Path")
        copy = dataclasses.replace(python, name="sandbox")
        await use(copy, code="Path('out').write_text(str(N * 2))")
    assert (workspace / "out").read_text() == "42"
    assert python.isolated == copy.isolated == (make is isolated)
    with pytest.raises(AttributeError):
        python.isolated = False


def test_cwd_goes_with_neither_a_workspace_nor_isolation(tmp_path):
    for kind in (Python, Bash):
        with pytest.raises(ValueError, match="not both"):
            kind(cwd=tmp_path, workspace=tmp_path / "new", isolated=False)
        for options in ({}, {"isolated": True}):
            with pytest.raises(ValueError, match=r"workspace= in place of cwd=.*isolated=False"):
                kind(cwd=tmp_path, **options)
        with pytest.raises(TypeError, match="isolated must be"):
            kind(isolated=0)
    assert not (tmp_path / "new").exists()
    with pytest.raises(ValueError, match="root folder"):
        isolated(workspace="/")


def test_the_description_fits_the_mode(tmp_path):
    assert on_the_machine().description.startswith(
        "Run Python on the user's machine. See what it prints and its last expression. Variables last."
    )
    tools = [on_the_machine(workspace=tmp_path), isolated(workspace=tmp_path), isolated()]
    claims = ("user's machine", "No network", "workspace")
    assert [[claim in tool.description for claim in claims] for tool in tools] == [
        [True, False, True],
        [False, True, True],
        [False, True, False],
    ]


def test_a_missing_or_broken_bubblewrap_is_an_error_that_names_the_cause(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(OSError, match="bwrap is not on PATH"):
        Python(isolated=True)
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: no namespaces' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(OSError, match="bwrap: no namespaces"):
        Python(isolated=True)


async def test_without_bubblewrap_python_is_the_subset_and_bash_is_an_error(tmp_path, monkeypatch):
    def double(n: int):
        return n * 2

    monkeypatch.setenv("PATH", "")
    with pytest.raises(OSError, match=r"bwrap is not on PATH.*isolated=False"):
        Bash()
    async with Python(workspace=tmp_path / "job", functions=iter([double])) as python:
        assert (python.name, python.isolated) == ("python", True)
        assert python.description == Sandbox(workspace=tmp_path, functions=[double]).description
        await python.execute("open('out', 'w').write(str(double(21)))")
        assert "PermissionError" in (await use(python, code="open('../out', 'w')")).text
    assert [path.read_text() for path in tmp_path.rglob("out")] == ["42"]
    assert (python.sequential, Python().sequential, Python().has_side_effects) == (True, False, False)


def test_bubblewrap_is_tried_once(tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text(f"#!/bin/sh\necho tried >> {tmp_path}/log")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    tools = [Python(), Python(isolated=True), Bash(workspace=tmp_path)]
    assert all(tool.isolated and tool.sequential for tool in tools)
    assert (tmp_path / "log").read_text() == "tried\n"


async def test_bash_is_confined_and_limited_by_default(tmp_path, monkeypatch):
    need_bubblewrap()
    monkeypatch.setattr(bubblewrap, "MAX_FILE_BYTES", 2**20)
    (tmp_path / "secret").write_text("secret")
    bash = Bash(workspace=tmp_path / "job", env={"GIVEN": "yes"})
    assert (await use(bash, command='echo "$GIVEN $0 $#" | tee out')).text == "yes bash 0"
    assert (tmp_path / "job/out").read_text() == "yes bash 0\n"
    assert "No such file" in (await use(bash, command="cat ../secret")).text
    assert (await use(bash, command="exit 3")).text == "Error: [Exit status 3.]"
    assert (await use(bash, command="head -c 2000000 /dev/zero > big")).is_error
    assert (tmp_path / "job/big").stat().st_size == 2**20


async def test_ordinary_python_works_without_a_workspace():
    code = """
import multiprocessing, sqlite3, ssl, subprocess, sys, zoneinfo, numpy
with multiprocessing.Pool(2) as pool:
    print(pool.map(abs, [-1, -2]))
open('scratch', 'w').write('a b')
print(subprocess.check_output("wc -w < scratch; python -c 'print(3)'", shell=True, text=True).split())
int(numpy.arange(4).sum()), sys.argv[1:]
"""
    async with isolated() as python:
        assert await python.execute(code) == "[1, 2]\n['2', '3']\n(6, [])"


async def test_only_open_code_reaches_the_network_other_files_and_other_processes(make, tmp_path):
    (tmp_path / "secret").write_text("secret")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        attempts = [
            f"import socket; socket.create_connection({listener.getsockname()}).close()",
            f"open({str(tmp_path / 'secret')!r}).read()",
            "open('../secret').read()",
            "import os; os.symlink('../secret', 'link'); open('link').read()",
            "open('../new', 'w').close(); assert os.path.exists('../secret')",
            f"os.stat('/proc/{os.getpid()}')",
            f"os.stat({__file__!r})",
        ]
        async with make(workspace=tmp_path / "workspace") as python:
            failed = [(await use(python, code=code)).is_error for code in attempts]
    assert failed == [make is isolated] * len(attempts)
    assert (tmp_path / "new").exists() != (make is isolated)


async def test_it_has_no_keys_or_capabilities_and_few_places_to_write(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-hunter2")
    async with isolated(workspace=tmp_path, env={"GIVEN": "yes"}) as python:
        seen = await python.execute("import glob; [open(p).read() for p in glob.glob('/proc/*/environ')]")
        assert "GIVEN=yes" in seen
        assert "hunter2" not in seen
        status = await python.execute("print(open('/proc/self/status').read())")
        assert f"CapEff:\t{0:016}" in status
        mounts = [
            line.split() for line in (await python.execute("print(open('/proc/mounts').read())")).split("\n")
        ]
    writable = {mount[1] for mount in mounts if mount[3].startswith("rw")}
    devices = {f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty", "pts")}
    assert writable - devices == {str(tmp_path), "/tmp", "/dev/shm"}


@pytest.mark.parametrize("venv_is_in_workspace", [False, True])
def test_a_venv_is_read_only_and_the_files_beside_its_folders_are_hidden(tmp_path, venv_is_in_workspace):
    isolated()
    prefix = tmp_path / "project/env"
    venv.create(prefix, symlinks=True)
    (prefix / ".env").write_text("KEY=secret")
    program = """
import asyncio, sys
from agency.tools import Python
print(asyncio.run(Python(workspace=sys.argv[1], isolated=True).execute(sys.argv[2])))
"""
    code = """
import os, sys
print(os.path.exists(sys.prefix + '/.env'), os.access(sys.prefix + '/lib', os.W_OK))
for folder in (sys.prefix, os.path.dirname(sys.prefix)):
    try:
        os.rename(folder, folder + '2')
    except OSError:
        pass
"""
    workspace = tmp_path if venv_is_in_workspace else tmp_path / "workspace"
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(Path(psutil.__file__).parents[1])])}
    printed = subprocess.check_output(
        [prefix / "bin/python", "-c", program, workspace, code], env=env, text=True
    )
    assert printed.split() == [str(venv_is_in_workspace), "False"]
    assert prefix.exists()


async def test_files_and_tmp_have_size_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(bubblewrap, "MAX_FILE_BYTES", 2**21)
    monkeypatch.setattr(bubblewrap, "TMP_BYTES", 2**20)
    async with isolated(workspace=tmp_path) as python:
        for path, cause in (("big", "File too large"), ("/tmp/big", "No space left")):
            with pytest.raises(ToolError, match=cause):
                await python.execute(f"open({path!r}, 'wb').write(bytes(2**22))")


HOLDERS = """
import subprocess
for _ in range(4):
    subprocess.Popen(['python', '-c', 'import time; a = b"x" * 80 * 2**20; time.sleep(99)'])
"""
THREADS = (
    "import threading, time\nfor _ in range(12): threading.Thread(target=time.sleep, args=[99]).start()\n"
)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (SLEEPERS.format(100), "more than 64 processes"),
        (HOLDERS, f"more than {200 * 2**20} bytes of memory"),
        (THREADS, "more than 10 threads"),
    ],
    ids=["processes", "memory", "threads"],
)
async def test_a_limit_on_all_the_processes_stops_them_and_is_named(code, cause, monkeypatch):
    before = descendants()
    with monkeypatch.context() as patch:
        if code is THREADS:  # Only the launcher's limit is lowered: RLIMIT_NPROC would act first.
            patch.setattr(bubblewrap, "MAX_THREADS", 10)
        python = isolated(max_memory=200 * 2**20)
    async with python:
        with pytest.raises(ToolError, match=rf"(?s)output:\nbefore\n.*{cause}\.\] The variables are gone"):
            await python.execute(f"print('before')\n{code}\nimport time; time.sleep(99)")
        assert descendants() <= before
        assert await python.execute("1 + 1") == "2"


async def test_a_pool_of_processes_runs_a_function_that_the_code_defines():
    code = """
from concurrent.futures import ProcessPoolExecutor
def square(x): return x * x
with ProcessPoolExecutor(2) as pool:
    print(list(pool.map(square, [2, 3])))
"""
    async with isolated() as python:
        assert await python.execute(code) == "[4, 9]"


async def test_forks_are_not_charged_for_the_memory_that_they_share():
    code = """
import multiprocessing, time
a = b'x' * 80 * 2**20
with multiprocessing.get_context('fork').Pool(4) as pool:
    pool.map(time.sleep, [1] * 4)
"""
    async with isolated(max_memory=250 * 2**20) as python:
        assert await python.execute(code) == "(no output)"


async def test_a_limit_that_is_passed_between_calls_is_named_by_the_next(tmp_path):
    code = f"""
import os, threading, time
def later():
    while not os.path.exists('go'): time.sleep(0.01)
    exec({SLEEPERS.format(100)!r}, {{}})
threading.Thread(target=later).start()
"""
    async with isolated(workspace=tmp_path, allow_protected=True) as python:
        await python.execute(code)
        (tmp_path / "go").touch()
        await until(lambda: not python._runner._live[None]._process.is_running())
        assert await python.execute("1 + 1") == (
            "[Stopped after the last call: it had more than 64 processes.] The variables are gone.\n2"
        )
        assert await python.execute("1 + 1") == "2"


async def test_a_timeout_leaves_no_process():
    before = descendants()
    with pytest.raises(ToolError, match="timed out"):
        await isolated(timeout=2).execute(SLEEPERS.format(2) + "children[0].wait()")
    assert descendants() <= before


async def test_the_code_calls_only_its_functions_and_they_run_on_the_loop(make):
    loop = asyncio.get_running_loop()

    async def double(n: int):
        """Doubles."""
        assert asyncio.get_running_loop() is loop
        return {"n": n * 2}

    def year(day: datetime.date, tags: list[int]):
        return [day.year, tags]

    def crash():
        raise KeyError("secret")

    def spend():
        raise BudgetError

    functions = [double, year, crash, spend]
    async with make(functions=functions) as python:
        assert python.description.split("\n")[1:] == Sandbox(functions=functions).description.split("\n")[1:]
        assert await python.execute("print('a'); x = double(1); print('b'); x, double(n=2)['n']") == (
            "a\nb\n({'n': 2}, 4)"
        )
        assert await python.execute("import datetime; year(datetime.date(1815, 1, 1), {3})") == "[1815, [3]]"
        for code, cause in [
            ("double('x')", "valid integer"),
            ("double(1, 2)", "takes 1"),
            ("crash()", "KeyError"),
        ]:
            text = (await use(python, code=code)).text
            assert cause in text
            assert "secret" not in text
            assert "_interpreter" not in text
        for _ in range(2):
            assert await python.execute("len([double(1) for _ in range(100)]), x") == "(100, {'n': 2})"
        with pytest.raises(ToolError, match=r"(?s)output:\nbefore.*more than 100 calls"):
            await python.execute("print('before')\nfor _ in range(101): double(1)")
        with pytest.raises(BudgetError):
            await python.execute("try:\n    spend()\nexcept Exception:\n    pass")
        assert await python.execute("double(4)") == "{'n': 8}"


async def test_threads_may_call_with_large_values_while_they_print_but_forks_may_not(make):
    def echo(text: str):
        return text

    code = """
from concurrent.futures import ThreadPoolExecutor
def check(n):
    print(n)
    return echo(str(n) * 300_000) == str(n) * 300_000
list(ThreadPoolExecutor(4).map(check, range(8)))
"""
    fork = "import multiprocessing as m; p = m.get_context('fork').Process(target=echo); p.start(); p.join()"
    async with make(functions=[echo]) as python:
        assert (await python.execute(code)).endswith(str([True] * 8))
        assert "cannot be called from another process" in await python.execute(fork)
        with pytest.raises(ToolError, match="arguments of a call took more than"):
            await python.execute("echo('x' * 17 * 2**20)")


async def test_a_thread_cannot_call_between_runs(tmp_path):
    code = """
import os, pathlib, threading, time
def later():
    while not os.path.exists('go'): time.sleep(0.01)
    try:
        nothing()
    except RuntimeError as error:
        pathlib.Path('error').write_text(str(error))
threading.Thread(target=later).start()
"""

    def nothing(): ...

    async with on_the_machine(workspace=tmp_path, functions=[nothing]) as python:
        await python.execute(code)
        (tmp_path / "go").touch()
        await until(lambda: (tmp_path / "error").exists() and (tmp_path / "error").read_text())
        assert "after the code has ended" in await python.execute("open('error').read()")


@pytest.mark.parametrize("line", ["not JSON", '["other", [], {}]', '["nothing", 1, 2]'])
async def test_a_malformed_call_stops_the_interpreter(line):
    def nothing(): ...

    code = (
        f"import os, sys; os.write(int(sys.orig_argv[-1]), {line.encode()!r} + b'\\n'); os.system('sleep 99')"
    )
    with pytest.raises(ToolError, match="a call that cannot be read"):
        await on_the_machine(functions=[nothing]).execute(code)


@pytest.mark.slow
async def test_calls_renew_neither_the_output_limit_nor_the_time_and_their_own_time_is_free():
    async def wait(seconds: float):
        await asyncio.sleep(seconds)

    async with on_the_machine(functions=[wait], timeout=3, max_output=1000) as python:
        assert await python.execute("wait(3.1); 1") == "1"
        assert "4050 bytes" in await python.execute("for _ in range(50): print('x' * 100); wait(0)")
        with pytest.raises(ToolError, match="timed out"):
            await python.execute("import time\nfor _ in range(50): time.sleep(0.2); wait(0)")


async def test_cancelling_stops_the_function_and_the_interpreter(make):
    wait, steps = waiting_function()
    before = descendants()
    python = make(functions=[wait])
    run = asyncio.create_task(python.execute("wait()"))
    await until(lambda: steps)
    run.cancel()
    await asyncio.wait([run])
    assert steps == ["called", "stopped"]
    assert descendants() <= before
