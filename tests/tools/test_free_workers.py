"""Calls that wait for a free worker."""

import asyncio
import resource

import pytest

from agency.tools import Bash, Fetch, Files, Python, Sandbox
from agency.tools._concurrency import ConcurrencyLimit
from agency.tools.code.process import WORKERS
from agency.tools.files import tool as files_tool
from agency.tools.web import fetch

from support.helpers import LONG, run_code, skip_ahead, until, use
from support.site import site


@pytest.fixture
def one_slot(monkeypatch):
    monkeypatch.setattr(ConcurrencyLimit, "count", 1)
    for places in (WORKERS, fetch._CONNECTIONS, files_tool._THREADS):
        monkeypatch.setattr(places, "_by_depth", {})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sandbox", "bash", "python", "fetch"])
def test_a_crowd_of_turns_does_not_run_out_of_descriptors(kind):
    program = """
        import asyncio, json, resource, sys
        from agency import Agent, ToolCall, each
        from agency.testing import ScriptedClient
        from agency.tools import Bash, Fetch, Python, Sandbox

        tool, arguments, turns = {
            "sandbox": (Sandbox(), {"code": "42"}, 30),
            "bash": (Bash(isolated=False), {"command": "echo 42"}, 20),
            "python": (Python(isolated=False), {"code": "42"}, 20),
            "fetch": (Fetch(allow_hosts=["127.0.0.1"]), {"url": sys.argv[2]}, 80),
        }[sys.argv[1]]
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))

        def model(request):
            last = request.messages[-1]
            return last.text if last.role == "tool" else ToolCall("c", tool.name, json.dumps(arguments))

        async def main():
            agent = Agent("a", client=ScriptedClient(default=model), tools=[tool])
            async with each(agent, range(turns), concurrency=turns) as results:
                print(json.dumps(list({result.value async for result in results})))

        asyncio.run(main())
    """
    with site({"/": (200, {}, b"42")}) as (port, _):
        result = run_code(program, kind, f"http://127.0.0.1:{port}/")
    assert (result.stdout, result.stderr) == ('["42"]\n', "")


@pytest.mark.parametrize(("files", "count"), [(8, 1), (256, 16), (10**6, 64), (resource.RLIM_INFINITY, 64)])
def test_the_number_of_places_follows_the_limit_on_open_files(files, count, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (files, files))
    assert ConcurrencyLimit(64).count == count


@pytest.mark.parametrize("kind", ["sandbox", "bash", "fetch", "files"])
async def test_a_wait_takes_none_of_the_timeout_and_a_cancelled_wait_takes_no_place(kind, one_slot, tmp_path):
    (tmp_path / "a").write_text("42")
    with site({"/": (200, {}, b"42")}) as (port, _):
        tool, places, arguments = {
            "sandbox": (Sandbox(), WORKERS, {"code": "42"}),
            "bash": (Bash(isolated=False), WORKERS, {"command": "echo 42"}),
            "fetch": (Fetch(allow_private=True), fetch._CONNECTIONS, {"url": f"http://127.0.0.1:{port}/"}),
            "files": (Files(tmp_path), files_tool._THREADS, {"action": "read", "path": "a"}),
        }[kind]
        # The tasks are made first, so that they are not calls from within the place.
        cancelled, patient = (asyncio.create_task(use(tool, **arguments)) for _ in range(2))
        async with places.slot():
            await until(lambda: len(places._by_depth[0]._waiters) == 2 or patient.done())
            skip_ahead(LONG)
            cancelled.cancel()
            await asyncio.wait([cancelled])
            assert (cancelled.cancelled(), patient.done()) == (True, False)
        assert (await patient).text == "42"
        assert (await use(tool, **arguments)).text == "42"


async def test_code_that_holds_every_place_can_call_tools_that_run_code(one_slot):
    inner = Sandbox(functions=[Bash(isolated=False)])
    async with Python(isolated=False, functions=[inner]) as python:
        outer = Sandbox(functions=[python])
        code = """sandbox("bash('echo 42')")"""
        results = await asyncio.gather(outer.execute(f"python({code!r})"), python.execute(code))
    assert all("42" in result for result in results)


async def test_the_calls_of_a_function_wait_for_each_other_too(one_slot):
    running, most = [], []

    async def step():
        running.append(1)
        most.append(len(running))
        await asyncio.sleep(0.02)
        running.pop()

    async def fan_out():
        await asyncio.gather(*(Sandbox(functions=[step]).execute("step()") for _ in range(4)))

    await Sandbox(functions=[fan_out]).execute("fan_out()")
    assert most == [1] * 4


async def test_a_function_cannot_wait_for_the_interpreter_that_waits_for_it():
    async def again():
        return await python.execute("1")

    async with Python(isolated=False, functions=[again]) as python:
        assert "waiting for its result" in (await use(python, code="x = 7; again()")).text
        assert await python.execute("x") == "7"
