"""The ordinary agent in a workflow. Each run is also replayed."""

import asyncio
import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from pydantic import BaseModel
from temporalio import workflow

from agency import (
    Agent,
    Attachment,
    BufferMemory,
    Cached,
    CompactingMemory,
    Decline,
    MemoryCache,
    Message,
    OutputError,
    Paused,
    RequestError,
    Retrying,
    SummarizerMemory,
    TokenBufferMemory,
    Tool,
    ToolCall,
    ToolError,
    ToolSpec,
    VectorMemory,
    each,
)
from agency.providers import OpenAI, connect_embedder
from agency.systems import ReAct, TaskLoop
from agency.temporal import AgencyPlugin, DurableClient, durable_tool
from agency.testing import ScriptedClient
from agency.tools import Bash, Browser, Fetch, Files, Human, Python, Sandbox, ToolSearch, mcp_tools
from agency.vectors import ChromaStore, SQLiteStore

from support.deferred import REFUND, WEATHER, call, offered, search
from support.helpers import ROOT, ask, asking, calling, forever, provider, results, run_code, texts
from support.systems import Words

pytestmark = pytest.mark.integration

MAIN = DurableClient("main")
PNG = Attachment(b"\x89PNG one", "image/png")


class Verdict(BaseModel):
    reason: str
    answer: int


def double(number: int) -> int:
    """Double a number."""
    return 2 * number


def orders(user: str = "everyone", status: str = "open") -> str:
    """List orders."""
    return f"{status} orders of {user}"


async def test_a_typed_turn_with_a_tool_sends_and_records_what_a_plain_one_does(workflows, server):
    async def turn(client, tool):
        agent = asking(client, tools=[tool], temperature=0.5)
        verdict = await agent.respond(output=Verdict)
        record = agent.last_turn
        calls = [[c.agent, c.outcome, c.error, c.model, c.usage.to_dict(), c.usd] for c in record.calls]
        return [
            verdict.answer,
            texts(agent.messages),
            calls,
            [t.outcome for t in record.tools],
            agent.usage.to_dict(),
        ]

    server.add(*[calling("double", number=21), "{}", '{"reason": "Twice.", "answer": 42}'] * 2)
    async with provider("openai-chat", server.url, prices={"m": (1, 2)}) as real:
        plain = await turn(real, double)
        durable = await workflows.run(
            lambda: turn(MAIN, durable_tool(double)), clients={"main": real}, tools=[double]
        )
    assert durable == plain
    assert [call[1] for call in durable[2]] == ["ok", "rejected", "ok"]
    assert durable[2][0][-1] == pytest.approx(20e-6)
    bodies = [json.dumps(received.body) for received in server.requests]  # With the order of their keys.
    assert bodies[3:] == bodies[:3]


async def test_ids_and_clocks_are_the_same_in_a_replay_and_differ_between_runs(workflows):
    seen = []

    async def turn():
        agent = asking(MAIN, tools=[durable_tool(double)])
        await agent.respond()
        fork = agent.fork()
        seen.append(
            (agent.config.conversation, fork.config.conversation, fork.config.ancestors, agent.last_turn)
        )

    for _ in range(2):
        client = ScriptedClient(calling("double", number=1), "Two.")
        await workflows.run(turn, clients={"main": client}, tools=[double])
    first, replayed, second, _ = seen
    assert first == replayed
    assert len({first[0], first[1], second[0]}) == 3
    assert first[3].seconds > first[3].tools[0].seconds > 0


async def test_a_file_that_has_changed_since_the_model_read_it_is_not_overwritten(workflows, tmp_path):
    def change() -> None:
        """Change the file."""
        (tmp_path / "a").write_text("theirs")

    async def turn():
        agent = asking(MAIN, tools=[durable_tool(files), durable_tool(change)])
        await agent.respond()
        return [message.is_error for message in agent.messages if message.role == "tool"]

    files = Files(tmp_path)
    write = calling("files", action="write", path="a", content="mine")
    client = ScriptedClient(
        write, calling("change"), write, calling("files", action="read", path="a"), write, "Done."
    )
    failed = await workflows.run(turn, clients={"main": client}, tools=[files, change])
    assert failed == [False, False, True, False, False]


async def test_an_agent_with_a_memory_overwrites_no_unread_file(workflows, tmp_path):
    async def turn():
        agent = asking(MAIN, tools=[durable_tool(files)], memory=BufferMemory(9))
        await agent.respond()

    files = Files(tmp_path)
    files.write("a", "theirs")
    client = ScriptedClient(calling("files", action="write", path="a", content="mine"), "Done.")
    await workflows.run(turn, clients={"main": client}, tools=[files])
    assert files.read("a") == "theirs"


async def test_a_query_may_fork_an_agent(workflows):
    async def turn():
        agent = asking(MAIN)
        workflow.set_query_handler("size", lambda: len(agent.fork().messages))
        await agent.respond()

    async with workflows.started(turn, clients={"main": ScriptedClient("Hello.")}) as handle:
        await handle.result()
        assert await handle.query("size") == 2


async def test_helpers_handoffs_and_a_pause(workflows):
    async def turn():
        def approve(call):
            if call.name == "double" and not decided:
                raise Paused
            return True

        decided = False
        helper = Agent("sums", client=MAIN, tools=[durable_tool(double)])
        billing = Agent(
            "billing", client=DurableClient("other"), tools=[helper.as_tool("Sums.", share_approve=True)]
        )
        agent = asking(MAIN, tools=[billing.as_handoff("Bills.")], approve=approve)
        try:
            await agent.respond()
        except Paused:
            waiting, decided = [call.name for call in agent.awaiting], True
        return [waiting, await agent.respond(), agent.active, [call.agent for call in agent.last_turn.calls]]

    clients = {
        "main": ScriptedClient(calling("billing"), calling("double", number=4), "Eight."),
        "other": ScriptedClient(calling("sums", "c2", message="Double 4."), "You owe 8."),
    }
    result = await workflows.run(turn, clients=clients, tools=[double])
    assert result == [["double"], "You owe 8.", "billing", ["sums", "billing"]]


LONG = [Message(role, f"{n} " + "word " * 60) for n in range(6) for role in ("user", "assistant")]
LONG.append(Message("user", "And now?"))


@pytest.mark.parametrize(
    "memory", [SummarizerMemory(400), CompactingMemory(400, counter=lambda text: len(text) // 4)]
)
async def test_a_summary_is_an_activity_even_when_the_replay_shares_its_objects(workflows, memory):
    async def turn():
        agent = Agent("a", client=MAIN, messages=LONG, memory=memory)
        await agent.respond()
        return [call.purpose for call in agent.last_turn.calls]

    assert await workflows.run(turn, clients={"main": ScriptedClient("Notes.", "Fine.")}) == [
        "memory",
        "reply",
    ]


async def test_forks_run_side_by_side_and_each_may_be_left_early(workflows):
    async def answer(request):
        if request.messages[-1].text != "3":
            await forever()
        return "Three."

    async def turn():
        async with each(
            Agent("a", client=MAIN, memory=TokenBufferMemory(99, counter=len)), range(8)
        ) as found:
            first = await anext(found)
        await asyncio.sleep(0.01)
        return first.value

    assert await workflows.run(turn, clients={"main": ScriptedClient(default=answer)}) == "Three."


async def test_a_stream_gets_the_whole_text_once(workflows):
    async def turn():
        async with asking(MAIN).stream() as chunks:
            return [text async for text in chunks]

    assert await workflows.run(turn, clients={"main": ScriptedClient(["Hel", "lo."])}) == ["Hello."]


async def test_react_runs_in_a_workflow(workflows):
    async def run():
        return (await ReAct(Agent("a", client=MAIN), tools=[durable_tool(double)]).run("Twice 4?")).answer

    client = ScriptedClient("Action: double\n4", "Final Answer: 8")
    assert await workflows.run(run, clients={"main": client}, tools=[double]) == "8"
    assert "8" in client.requests[1].messages[-1].text


async def test_the_workers_cache_forgets_replies_that_led_to_an_output_error(workflows):
    async def turn():
        agent = asking(MAIN)
        with pytest.raises(OutputError):
            await agent.respond(output=int)
        return [await agent.respond(output=int), await asking(MAIN).respond(output=int)]

    client = Cached(ScriptedClient("x", "y", "z", "7"), MemoryCache(), namespace="n")
    assert await workflows.run(turn, clients={"main": client}) == [7, 7]


async def call_tool(workflows, make_tool, real, *calls, store=None, **options):
    async def turn():
        agent = asking(MAIN, tools=[make_tool()], **options)
        await agent.respond()
        return results(agent)

    client = ScriptedClient(list(calls), "Done.")
    return await workflows.run(turn, clients={"main": client}, tools=[real], store=store), client.requests


async def test_a_tools_results_and_failures_read_as_in_a_plain_turn(workflows, tmp_path):
    def act(how: str):
        if how == "refuse":
            raise ToolError("No.")
        if how == "break":
            raise KeyError("a-secret")
        return ["Look.", PNG] if how == "show" else "long " * 99

    tool = Tool.from_function(act, max_chars=100)
    calls = [calling("act", how, how=how) for how in ("refuse", "break", "show", "ramble")]
    calls.append(ToolCall("bad", "act", "{"))
    plain = ScriptedClient(calls, "Done.")
    await asking(plain, tools=[tool]).respond()
    store = tmp_path / "payloads.db"  # Only with a store is the rest of a long result kept.
    _, requests = await call_tool(workflows, lambda: durable_tool(tool), tool, *calls, store=store)
    assert requests == plain.requests
    assert b"a-secret" not in workflows.history_bytes


async def test_fixed_arguments_are_hidden_from_the_model(workflows):
    calls = calling("orders", "c1"), calling("orders", "c2", user="another")
    found, requests = await call_tool(
        workflows, lambda: durable_tool(orders, arguments={"user": "u7"}), orders, *calls
    )
    assert list(requests[0].tools[0].schema["properties"]) == ["status"]
    assert found[0] == "open orders of u7"
    assert found[1].startswith("Error: Invalid arguments: user")


@pytest.mark.parametrize("bound", [partial(orders, "a-secret"), partial(orders, user="a-secret")])
async def test_what_partial_binds_stays_out_of_the_history_and_must_be_bound_on_the_worker(workflows, bound):
    found, _ = await call_tool(workflows, lambda: durable_tool(bound), bound, calling("orders"))
    assert found == ["open orders of a-secret"]

    error = await workflows.failure(
        lambda: asking(MAIN, tools=[durable_tool(bound)]).respond(),
        clients={"main": ScriptedClient(calling("orders"))},
        tools=[orders],
    )
    assert "binds 'user'" in error
    assert b"a-secret" not in workflows.history_bytes


async def test_a_spec_stands_for_a_tool_that_only_the_worker_has(workflows):
    spec = ToolSpec(name="double", description="Doubles.", schema={"type": "object"})
    assert (await call_tool(workflows, lambda: durable_tool(spec), double, calling("double", number=2)))[
        0
    ] == ["4"]


async def test_approve_sees_the_arguments_that_will_run(workflows):
    def approve(call):
        return Decline(call.arguments)

    call = calling("orders", arguments={"user": 7})
    found, _ = await call_tool(workflows, lambda: durable_tool(orders), orders, call, approve=approve)
    assert found[0].endswith('{"user": "7"}')
    assert "agency.run_tool" not in workflows.activities


async def test_a_copy_keeps_its_new_name_and_its_guard(workflows):
    def guarded():
        tool = durable_tool(double)

        async def run(number):
            return "Too much." if number > 9 else await tool.run(number=number)

        return replace(tool, name="twice", run=run)

    calls = calling("twice", "c1", number=2), calling("twice", "c2", number=10)
    assert (await call_tool(workflows, guarded, double, *calls))[0] == ["4", "Too much."]


async def test_a_tools_own_model_calls_are_in_the_record(workflows):
    helper = Agent("inner", client=ScriptedClient("Inside.")).as_tool("Helps.")

    async def turn():
        agent = asking(MAIN, tools=[durable_tool(helper)])
        await agent.respond()
        return [call.agent for call in agent.last_turn.calls]

    client = ScriptedClient(calling("inner", message="Hi"), "Done.")
    assert await workflows.run(turn, clients={"main": client}, tools=[helper]) == ["a", "inner", "a"]


BARE = OpenAI(model="m", base_url="http://127.0.0.1:9/v1", api_key="none")


async def sync_call(function):
    function()


async def connects(message: str) -> None:
    await asyncio.get_running_loop().create_connection(asyncio.Protocol, "127.0.0.1", 9)


CANNOT_RUN = {
    "new provider": (
        lambda: asking(OpenAI(model="m", base_url=BARE.endpoint, api_key="none")).respond(),
        "OpenAI(",
        "DurableClient",
    ),
    "new cache": (
        lambda: sync_call(lambda: Cached(MAIN, MemoryCache())),
        "Cached cannot run",
        "AgencyPlugin",
    ),
    "tool with a socket": (
        lambda: asking(MAIN, tools=[Tool.from_function(connects, name="inner")]).respond(),
        "'inner' cannot run",
        "durable_tool",
    ),
    "not JSON": (lambda: asking(MAIN, params={"a": {1}}).respond(), "set is not JSON", "must be JSON values"),
    "provider": (lambda: asking(BARE).respond(), "OpenAI(", "DurableClient"),
    "provider called": (lambda: BARE.complete(ask()), "A provider", "DurableClient"),
    "wrapper": (lambda: asking(Retrying(MAIN)).respond(), "Retrying cannot run", "AgencyPlugin"),
    "memory's provider": (
        lambda: Agent("a", client=MAIN, messages=LONG, memory=SummarizerMemory(400, client=BARE)).respond(),
        "OpenAI(",
        "DurableClient",
    ),
    "helper's provider": (
        lambda: asking(MAIN, tools=[Agent("inner", client=BARE).as_tool("Helps.")]).respond(),
        "OpenAI(",
        "DurableClient",
    ),
    "new store": (lambda: sync_call(lambda: SQLiteStore(embedder=Words())), "vector store", "durable_tool"),
    "task loop": (lambda: sync_call(lambda: TaskLoop(asking(MAIN))), "cannot run", "activity"),
    "respond_sync": (lambda: sync_call(asking(MAIN).respond_sync), "respond_sync", "Await respond"),
    "save": (lambda: sync_call(lambda: asking(MAIN).save("x")), "save()", "to_dict"),
    "unknown client": (lambda: asking(DurableClient("nope")).respond(), "no client 'nope'", "has: main"),
    "unknown tool": (
        lambda: asking(MAIN, tools=[replace(durable_tool(double), name="inner")]).respond(),
        "no tool 'double'",
        "AgencyPlugin(tools",
    ),
}


@pytest.mark.parametrize("case", CANNOT_RUN)
async def test_what_cannot_run_fails_the_workflow_and_says_what_to_use(workflows, case):
    function, what, instead = CANNOT_RUN[case]
    error = await workflows.failure(
        function, clients={"main": ScriptedClient(calling("inner", message="Hi"))}
    )
    assert what in error
    assert instead in error


async def failure_of_call(workflows, tool, **arguments):
    client = ScriptedClient(calling(tool.name, arguments=arguments))
    return await workflows.failure(lambda: asking(MAIN, tools=[tool]).respond(), clients={"main": client})


def refusal_of(tool):
    return f"WorkflowSetupError: The tool {tool.name!r} cannot run in a workflow. Give the tool to"


def touch(path: str) -> None:
    Path(path).touch()


async def touch_in_a_group(path: str) -> None:
    async with asyncio.TaskGroup() as group:
        group.create_task(Bash(isolated=False).run(f"touch {path}"))


@pytest.mark.parametrize(
    ("make_tool", "arguments"),
    [
        (lambda: Tool.from_function(touch), {"path": "made"}),
        (lambda: Tool.from_function(touch_in_a_group), {"path": "made"}),
        (lambda: Bash(isolated=False), {"command": "touch made"}),
        (lambda: Python(isolated=False), {"code": "open('made', 'w')"}),
        (lambda: Python(workspace="."), {"code": "open('made', 'w')"}),
        (lambda: Sandbox(workspace="."), {"code": "open('made', 'w')"}),
        (lambda: Files("."), {"action": "write", "path": "made", "content": "x"}),
        (Fetch, {"url": "http://127.0.0.1:9/"}),
        (Browser, {"action": "open", "url": "http://127.0.0.1:9/"}),
        (Human, {"question": "Why?"}),
    ],
    ids=["sync", "group", "bash", "python", "isolated", "sandbox", "files", "fetch", "browser", "human"],
)
async def test_a_tool_that_does_io_fails_the_workflow_before_it_acts(
    workflows, tmp_path, monkeypatch, make_tool, arguments
):
    monkeypatch.chdir(tmp_path)
    tool = make_tool()
    assert (await failure_of_call(workflows, tool, **arguments)).startswith(refusal_of(tool))
    assert not Path("made").exists()


async def test_a_tool_of_the_workers_mcp_connection_fails_the_workflow(workflows):
    async with mcp_tools(sys.executable, str(ROOT / "tests/support/mcp_server.py")) as tools:
        add = tools[0]
        assert (await failure_of_call(workflows, add, a=1, b=2)).startswith(refusal_of(add))


@pytest.mark.parametrize("kind", [SQLiteStore, ChromaStore])
@pytest.mark.parametrize("is_hosted", [False, True])
async def test_a_vector_memory_made_outside_is_refused_too(workflows, server, kind, is_hosted):
    hosted = connect_embedder("openai:m", base_url=server.url, api_key="none")
    memory = VectorMemory(kind(":memory:", embedder=hosted if is_hosted else Words()))
    assert "CompactingMemory" in await workflows.failure(lambda: asking(MAIN, memory=memory).respond())
    assert not server.requests


async def test_a_persons_answer_is_not_cleared(workflows):
    async def turn():
        agent = asking(MAIN, tools=[durable_tool(Human()), durable_tool(page)], memory=CompactingMemory(2000))
        return await agent.respond()

    def page() -> str:
        return "word " * 300

    answer = "Blue, " * 100
    client = ScriptedClient(
        calling("human", question="Which?"), *(calling("page", f"p{n}") for n in range(7)), default="Done."
    )
    await workflows.run(turn, clients={"main": client}, tools=[Human(lambda _: answer), page])
    sent = [message.text for message in client.requests[-1].messages]
    assert (answer in sent, any("Result cleared" in text for text in sent)) == (True, True)


async def test_outside_a_workflow_the_durable_ones_say_so():
    with pytest.raises(RequestError, match="only in a workflow"):
        await asking(MAIN).respond()
    with pytest.raises(RequestError, match="only in a workflow"):
        await asking(ScriptedClient(calling("double", number=1)), tools=[durable_tool(double)]).respond()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: DurableClient(BARE), "takes the name"),
        (lambda: AgencyPlugin(clients=BARE), "must be a dict"),
        (lambda: AgencyPlugin(clients={"main": MAIN}), "real clients and tools"),
        (lambda: AgencyPlugin(tools=[durable_tool(double)]), "real clients and tools"),
        (lambda: AgencyPlugin(store="s3://bucket"), "a redis:// URL"),
        (lambda: durable_tool(durable_tool(double)), "durable already"),
        (lambda: durable_tool(double, arguments={"user": 1}), "no parameter 'user'"),
        (lambda: durable_tool(asking(MAIN).as_handoff("x")), "handoff"),
    ],
)
def test_mistakes_are_named_where_they_are_written(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()


def test_without_the_extra_the_import_says_what_to_install():
    result = run_code("import sys; sys.modules['temporalio'] = None; import agency.temporal")
    assert "'agency-llm[temporal]'" in result.stderr


async def test_a_durable_tool_keeps_needs_approval_and_sequential(workflows):
    steps = []

    async def write(name: str):
        steps.append(f"+{name}")
        await asyncio.sleep(0.05)
        steps.append(f"-{name}")

    tool = Tool.from_function(write, needs_approval=True, sequential=True)
    durable = durable_tool(tool)

    async def turn():
        agent = Agent("a", client=DurableClient("main"), tools=[durable], messages=[Message("user", "Hi")])
        with pytest.raises(Paused):
            await agent.respond()
        return await agent.respond(decisions={call.id: True for call in agent.awaiting})

    model = ScriptedClient([calling("write", name, name=name) for name in "ab"], "ok")
    assert await workflows.run(turn, clients={"main": model}, tools=[tool]) == "ok"
    assert steps == ["+a", "-a", "+b", "-b"]


async def test_a_deferred_tool_is_found_in_the_workflow_and_run_on_the_worker(workflows):
    client = ScriptedClient(search("refund"), call(REFUND), "Done.")

    async def turn():
        agent = asking(MAIN, tools=[durable_tool(REFUND), durable_tool(WEATHER), ToolSearch(Words())])
        await agent.respond()
        return agent.messages[-2].text

    assert await workflows.run(turn, clients={"main": client}, tools=[REFUND]) == "refund_payment ran"
    assert offered(client) == [["search_tools"], *[["search_tools", "refund_payment"]] * 2]
    assert len(workflows.activities) == 4
