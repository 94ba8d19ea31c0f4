import asyncio
import gc
import sys
import threading

import psutil
import pytest

from agency import AgencyError, BudgetError, ToolError
from agency.tools import Bash, Python, Sandbox

from support.helpers import PATIENCE, until, use


@pytest.fixture
def timeout():
    return PATIENCE


@pytest.fixture(params=[Sandbox, Python])
async def python(request, timeout):
    limits = {"timeout": timeout, "max_memory": 200 * 2**20}
    tool = Sandbox(**limits) if request.param is Sandbox else Python(isolated=False, **limits)
    yield tool
    if request.param is Python:
        await tool.aclose()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_output_the_last_expression_and_errors(python):
    assert (await use(python, code="print('é')\nx = 6\nx * 7")).text == "é\n42"
    assert (await use(python, code="x = 1")).text == "(no output)"
    failed = await use(python, code="print('before')\n1 / 0")
    assert failed.is_error
    assert all(part in failed.text for part in ("before", "line 2", "ZeroDivisionError"))
    assert "SyntaxError" in (await use(python, code="def (")).text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "signs", "timeout"),
    [
        ("while True: pass", ("timed out", "TimeoutError"), 5),
        ("import time\ntime.sleep(999)", ("timed out", "TimeoutError"), 5),
        ("while True: print('x' * 1000)", ("timed out", "TimeoutError"), 5),
        pytest.param(
            "a = []\nwhile True: a.append('x' * 10**7 + str(len(a)))",
            ("MemoryError",),
            PATIENCE,
            marks=pytest.mark.skipif(sys.platform != "linux", reason="Only Linux limits a process's memory."),
        ),
        ("def f(): f()\nf()", ("RecursionError",), PATIENCE),
    ],
    ids=["loop", "sleep", "printer", "hog", "recursion"],
)
async def test_runaway_code_comes_back_as_an_observation_and_the_tool_still_works(python, code, signs):
    result = await use(python, code=code)
    assert result.is_error
    assert any(sign in result.text for sign in signs)
    assert len(result.text) < 21_000
    assert (await use(python, code="1 + 1")).text == "2"


@pytest.mark.parametrize(
    "code",
    [
        "open('/etc/hostname').read()",
        "import os\nos.environ['HOME']",
        "import socket",
        "import subprocess",
        "secret()",
    ],
)
async def test_the_sandbox_has_no_way_out(code):
    assert (await use(Sandbox(), code=code)).is_error


async def test_the_sandbox_calls_only_what_it_is_given():
    loop_thread = threading.current_thread()

    def double(n: int):
        """Doubles."""
        assert threading.current_thread() is not loop_thread
        return {"n": n * 2}

    async def crash():
        raise KeyError("secret")

    def spend():
        raise BudgetError

    sandbox = Sandbox(functions=[double, crash, spend], max_calls=3)
    assert "double(n): Doubles." in sandbox.description
    assert (
        await sandbox.execute("[double(1)['n'], double(n=2), list(map(lambda n: double(n), []))]")
        == "[2, {'n': 4}, []]"
    )
    assert await sandbox.execute("f = double\nf(4)") == "{'n': 8}"
    assert "valid integer" in (await use(sandbox, code="double('x')")).text
    assert "secret" not in (await use(sandbox, code="crash()")).text
    assert "more than 3 calls" in (await use(sandbox, code="while True: double(1)")).text
    with pytest.raises(BudgetError):
        await sandbox.execute("try:\n    spend()\nexcept Exception:\n    pass")


@pytest.mark.parametrize("ending", ["cancel", "kill"])
async def test_a_sandbox_worker_that_is_cancelled_or_crashes_is_gone(ending):
    me = psutil.Process()
    before = set(me.children())
    run = asyncio.create_task(use(Sandbox(timeout=100), code="while True: pass"))
    await until(lambda: any(child.cpu_times().user > 0.1 for child in set(me.children()) - before))
    [worker] = set(me.children()) - before
    if ending == "kill":
        worker.kill()
        assert "The sandbox stopped" in (await run).text
    run.cancel()
    await until(lambda: is_gone(worker.pid))


def test_the_sandbox_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic_monty", None)
    with pytest.raises(AgencyError, match=r"agency-llm\[sandbox\]"):
        Sandbox()


@pytest.mark.parametrize("crash", ["import os; os._exit(3)", "import ctypes; ctypes.string_at(0)"])
async def test_python_keeps_its_variables_until_it_crashes(crash):
    async with Python(isolated=False) as python:
        await python.execute(f"x = 1; big = {'a' * 300_000!r}")
        assert await asyncio.gather(python.execute("x += 1"), python.execute("x")) == ["(no output)", "2"]
        for harmless in ("input()", "exit()"):
            assert (await use(python, code=harmless)).is_error
        assert await python.execute("len(big)") == "300000"
        with pytest.raises(ToolError, match=r"(?s)before.*exited with status.*variables are gone"):
            await python.execute(f"print('before'); {crash}")
        assert "NameError" in (await use(python, code="x")).text
        pid = int(await python.execute("import os; os.getpid()"))
    assert is_gone(pid)


def test_python_outlives_a_loop_but_not_its_tool():
    python = Python(isolated=False)
    pid = asyncio.run(python.execute("import os; os.getpid()"))
    assert asyncio.run(python.execute("os.getpid()")) == pid
    del python
    gc.collect()
    assert is_gone(int(pid))


@pytest.mark.slow
async def test_bash(tmp_path):
    bash = Bash(isolated=False, cwd=tmp_path, max_memory=200 * 2**20)
    assert (await use(bash, command="pwd; echo é >&2; cat; yes | head -1")).text == f"{tmp_path}\né\ny"
    assert (await use(bash, command="printf 'a\\xff'; exit 3")).text == "Error: a\ufffd\n[Exit status 3.]"
    hasty = Bash(isolated=False, cwd=tmp_path, timeout=1)
    assert "timed out" in (await use(hasty, command="exec >&- 2>&-; while :; do :; done")).text
    if sys.platform == "linux":
        assert "MemoryError" in (await use(bash, command=f"{sys.executable} -c 'bytearray(10**9)'")).text
    pid = int((await use(bash, command="sleep 999 & echo $!")).text)
    await until(lambda: is_gone(pid))


async def test_no_secret_is_inherited(monkeypatch):
    for name in ("OPENAI_API_KEY", "DATABASE_URL"):
        monkeypatch.setenv(name, "secret")
    async with Python(isolated=False, env={"GIVEN": "yes"}) as python:
        seen = [
            await python.execute("import os; dict(os.environ)"),
            (await use(Bash(isolated=False, env={"GIVEN": "yes"}), command="env")).text,
        ]
    assert all("GIVEN" in text and "secret" not in text for text in seen)


@pytest.mark.parametrize("ending", [pytest.param("timeout", marks=pytest.mark.slow), "cancel"])
@pytest.mark.parametrize("kind", [Bash, Python])
async def test_no_process_is_left_behind(kind, ending, tmp_path):
    script = "sleep 999 & echo $! >> pids; (setsid sleep 999 & echo $! >> pids); "
    script += "echo $$ >> pids; trap '' TERM; sleep 999"
    tool = kind(isolated=False, cwd=tmp_path, timeout=10 if ending == "timeout" else 100)
    arguments = {"command": script} if kind is Bash else {"code": f"import os; os.system({script!r})"}
    pids = tmp_path / "pids"
    run = asyncio.create_task(use(tool, **arguments))
    await until(lambda: pids.exists() and len(pids.read_text().split()) == 3)
    if ending == "cancel":
        run.cancel()
    await asyncio.wait([run])
    await until(lambda: all(is_gone(int(pid)) for pid in pids.read_text().split()))
