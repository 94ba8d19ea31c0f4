"""What a step and a row cost on Temporal, against plain ones. It needs `temporal` on PATH."""

import asyncio
import json
import shutil
import socket
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker

from agency import Agent
from agency.providers import OpenAI
from agency.temporal import AgencyPlugin, DurableClient, durable_tool

with workflow.unsafe.imports_passed_through():
    from run import HERE, started
    from tool_turn import MODEL, QUESTION, STEPS, TOOLS

ROUNDS = 7
AT_ONCE = 25
ROWS = 5000
WORKERS = 3


async def turn(client, tools, **options):
    agent = Agent("bench", client=client, tools=tools, max_steps=STEPS + 1, **options)
    agent.listen(QUESTION)
    assert (await agent.respond()).startswith("w0 ")


@workflow.defn
class Turn:
    @workflow.run
    async def run(self) -> None:
        await turn(DurableClient("main"), [durable_tool(tool) for tool in TOOLS])


async def steps(temporal, url, folder):
    provider = OpenAI(base_url=f"{url}/tools/v1", api_key="none", model=MODEL, api="responses")
    plugin = AgencyPlugin(clients={"main": provider}, tools=TOOLS, store=folder / "payloads.db")
    ways = {
        "plain": lambda: turn(provider, TOOLS),
        "checkpoint": lambda: turn(
            provider, TOOLS, checkpoint=lambda agent: agent.save(folder / "turn.json")
        ),
        "Temporal": lambda: temporal.execute_workflow(Turn.run, id=uuid.uuid4().hex, task_queue="steps"),
    }
    seconds = {(way, count): [] for count in (1, AT_ONCE) for way in ways}
    async with provider, Worker(temporal, task_queue="steps", workflows=[Turn], plugins=[plugin]):
        for _ in range(ROUNDS):
            for (way, count), times in seconds.items():
                start = time.perf_counter()
                await asyncio.gather(*(ways[way]() for _ in range(count)))
                times.append((time.perf_counter() - start) / count / STEPS)
    for (way, count), times in seconds.items():
        ratio = median(times) / median(seconds["plain", count])
        print(f"{count} at once, {way}: {ratio:.1f}x a plain step ({median(times) * 1000:.1f} ms)")
    await show_history(temporal, "steps", STEPS, "step")


async def rows(temporal, address, url, folder):
    source = folder / "reviews.csv"
    source.write_text("review\n" + "".join(f"Order {n} came late but it works well.\n" for n in range(ROWS)))
    agency, model = (
        [sys.executable, "-m", "agency"],
        ["--model", "openai:gpt-6-luna", "--base-url", f"{url}/v1"],
    )

    def run(name, *flags):
        start, out = time.perf_counter(), folder / name
        with started(
            *agency, "map", source, "--prompt", "Rate this: {{ review }}", "--out", out, *flags
        ) as process:
            assert process.wait() == 0
        assert [json.loads(line)["key"] for line in out.read_text().splitlines()] == list(range(1, ROWS + 1))
        return time.perf_counter() - start

    before = run("before.jsonl", *model)
    with ExitStack() as stack:
        for _ in range(WORKERS):
            stack.enter_context(started(*agency, "worker", "--temporal", address, *model))
        durable = run("durable.jsonl", "--temporal", address)
    plain = (before + run("after.jsonl", *model)) / 2
    print(
        f"{ROWS:,} rows on {WORKERS} workers: {durable / plain:.1f}x plain map ({ROWS / durable:.0f} rows/s)"
    )
    await show_history(temporal, "agency", 100, "row")


async def show_history(temporal, queue, count, unit):
    run = await anext(temporal.list_workflows(f"TaskQueue = '{queue}'"))
    events = (await temporal.get_workflow_handle(run.id).fetch_history()).events
    size = sum(event.ByteSize() for event in events)
    print(f"A {unit} adds {len(events) / count:.1f} events and {size / count / 1000:.1f} kB to a history.")


async def main():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    address = f"127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        flags = f"--ip 127.0.0.1 --port {port} --headless --log-level never --disable-config-file".split()
        stack.enter_context(
            started("temporal", "server", "start-dev", *flags, "--db-filename", f"{folder}/temporal.db")
        )
        server = stack.enter_context(started(sys.executable, HERE / "server.py"))
        url = f"http://127.0.0.1:{server.stdout.readline().strip()}"
        await asyncio.sleep(5)  # For Temporal to start.
        temporal = await Client.connect(address)
        await steps(temporal, url, Path(folder))
        await rows(temporal, address, url, Path(folder))


if __name__ == "__main__":
    if not shutil.which("temporal"):
        sys.exit("This needs the Temporal CLI on PATH.")
    asyncio.run(main())
