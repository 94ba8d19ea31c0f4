"""An application. `python durable_app.py ADDRESS QUEUE MODEL_URL FOLDER` is its worker.

tests/stored/0.2/workflow.json is a run of `Recorded`, so that class must stay as it is.
"""

import asyncio
import os
import sys
import time
from pathlib import Path

from pydantic import BaseModel
from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker

from agency import Agent, Cached, MemoryCache, Message, OutputError, SummarizerMemory, ToolCall, each
from agency.providers import OpenAI
from agency.temporal import AgencyPlugin, DurableClient, durable_tool


class Receipt(BaseModel):
    order: int


def log(line):
    with open(Path(sys.argv[4], "runs.txt"), "a") as file:
        file.write(f"{line}\n")
    while Path(sys.argv[4], f"hold-{line}").exists():
        time.sleep(0.05)


def look_up(order: int) -> str:
    """Look an order up."""
    log("look_up")
    return f"Order {order} is a kettle."


def refund(order: int) -> str:
    """Refund an order."""
    log("refund")
    return f"Order {order} is refunded."


TOOLS = [durable_tool(look_up, idempotent=True), durable_tool(refund)]


@workflow.defn
class Refund:
    def __init__(self) -> None:
        self.asked = self.approved = False

    @workflow.run
    async def run(self) -> dict:
        agent = Agent("clerk", client=DurableClient("main"), tools=TOOLS, approve=self.approve)
        agent.listen("Refund order 7.")
        answer = await agent.respond()
        return {"answer": answer, "results": [m.text for m in agent.messages if m.role == "tool"]}

    async def approve(self, call: ToolCall) -> bool:
        if call.name == "refund":
            self.asked = True
            await workflow.wait_condition(lambda: self.approved)
        return True

    @workflow.signal
    def agree(self) -> None:
        self.approved = True

    @workflow.query
    def is_waiting(self) -> bool:
        return self.asked


@workflow.defn
class Recorded:
    @workflow.run
    async def run(self) -> None:
        async def wait(seconds: float) -> str:
            await asyncio.sleep(seconds)
            return "Waited."

        main = DurableClient("main")
        finder = Agent("finder", client=main, tools=TOOLS[:1])
        billing = Agent("billing", client=main, tools=[TOOLS[1], wait, finder.as_tool("Finds orders.")])
        earlier = [Message(role, "word " * 400) for role in ("user", "assistant", "user", "assistant")]
        agent = Agent(
            "triage",
            client=main,
            messages=earlier,
            tools=[billing.as_handoff("Bills.")],
            memory=SummarizerMemory(1500),
        )
        agent.listen("Refund my kettle.")
        receipt = await agent.respond(output=Receipt)
        async with each(finder, ["Any number?"], output={"type": "integer", "minimum": 0}) as results:
            [result] = [result async for result in results]
        assert isinstance(result.error, OutputError)

        # A replay checks an activity's id, so this puts the outcome, the ids and the clocks under that check.
        record = agent.last_turn
        outcome = [receipt.order, agent.active, len(agent.messages), len(record.calls), len(record.tools)]
        outcome += [f"{record.usd:.6f}", f"{record.seconds:.3f}", agent.config.conversation, workflow.uuid4()]
        workflow.start_activity(
            "none",
            activity_id=" ".join(map(str, outcome)),
            task_queue="none",
            start_to_close_timeout=workflow.info().task_timeout,
        )
        await asyncio.sleep(0.01)


async def main():
    address, queue, url, folder = sys.argv[1:]
    provider = OpenAI(model="m", base_url=url, api_key="none", api="chat", prices={"m": (1, 2)})
    plugin = AgencyPlugin(clients={"main": Cached(provider, MemoryCache())}, tools=[look_up, refund])
    client = await Client.connect(address)
    async with Worker(client, task_queue=queue, workflows=[Refund, Recorded], plugins=[plugin]):
        watch_imports(Path(folder, "imports.txt"))
        await asyncio.to_thread(sys.stdin.read)
    os._exit(0)


def watch_imports(path):
    """List the modules that are loaded on a workflow's thread while it runs."""
    path.touch()

    class Watcher:
        def find_spec(self, name, *_):
            if workflow.in_workflow():
                os.write(file, f"{name}\n".encode())

    file = os.open(path, os.O_WRONLY | os.O_APPEND)
    sys.meta_path.insert(0, Watcher())


if __name__ == "__main__":
    asyncio.run(main())
