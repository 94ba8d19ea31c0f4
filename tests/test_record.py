import asyncio
import gc
import json
import time
import weakref
from dataclasses import replace

import pytest

from agency import (
    Agent,
    Budget,
    BudgetError,
    Cached,
    CacheMissError,
    CallRecord,
    Fallback,
    MemoryCache,
    Message,
    OutputError,
    Paused,
    Quota,
    RateLimiting,
    Request,
    RequestError,
    Retrying,
    SummarizerMemory,
    Tool,
    ToolError,
    ToolRecord,
    TransientError,
    TurnRecord,
    Usage,
)
from agency._calls.scope import current_scope
from agency.systems import Interpreter, Program, ReAct
from agency.testing import Fault, ScriptedClient

from support.helpers import PROVIDERS, calling, forever, listening, provider, run_code, said, until
from support.systems import action, chain

PRICES = {"m": (1000, 2000), "spare": (10_000, 20_000)}
ONE_CALL = 0.02  # The fake server's 10 and 5 tokens, on the model "m".


def asked(client, name="a", **options):
    return Agent(name, client=client, messages=[Message("user", "Hi")], **options)


def outcomes(agent):
    return [call.outcome for call in agent.last_turn.calls]


def paid(text="ok", **fields):
    return said(text, usage=Usage(10, 5), **fields)


@pytest.mark.parametrize("name", PROVIDERS)
async def test_every_provider_records_and_prices_its_attempt(server, name):
    server.add("Hello")
    agent = asked(provider(name, server.url, prices=PRICES), stream=[].append)
    assert agent.last_turn is None
    await agent.respond()
    [call] = agent.last_turn.calls
    assert replace(call, waited=0, seconds=0) == CallRecord(
        agent="a",
        purpose="reply",
        outcome="ok",
        model="m",
        error=None,
        usage=Usage(10, 5),
        usd=ONE_CALL,
        waited=0,
        seconds=0,
    )
    assert 0 < call.seconds <= agent.last_turn.seconds


async def test_retries_and_a_fallback_appear_each_with_its_own_model_and_price(server):
    server.add(Fault.status(429, headers={"retry-after-ms": "50"}), Fault.status(503), "Hello")
    first = Retrying(provider("openai-chat", server.url, prices=PRICES), attempts=2, base_wait=0)
    agent = asked(Fallback(first, provider("anthropic", server.url, model="spare", prices=PRICES)), model="m")
    await agent.respond()
    turn = agent.last_turn
    assert [(call.model, call.outcome, call.error, call.usd) for call in turn.calls] == [
        ("m", "failed", "TransientError", 0),
        ("m", "failed", "TransientError", 0),
        ("spare", "ok", None, 0.2),
    ]
    assert turn.calls[1].waited >= 0.05
    assert (turn.usage, turn.usd) == (agent.usage, 0.2)


async def test_a_wait_for_a_quota_goes_to_the_attempt_that_waited():
    client = RateLimiting(ScriptedClient(default="ok"), quota=Quota(requests=1, per=0.5))
    first, second = asked(client), asked(client)
    await asyncio.gather(first.respond(), second.respond())
    [early], [late] = first.last_turn.calls, second.last_turn.calls
    assert late.waited - early.waited >= 0.4
    assert late.waited + late.seconds <= second.last_turn.seconds + 0.001


async def test_a_client_that_is_none_of_ours_makes_one_record_for_each_complete():
    class Mine:
        def __init__(self, *results):
            self.results, self.client, self.prices = list(results), self, ["not ours"]

        async def complete(self, request):
            if isinstance(result := self.results.pop(0), Exception):
                raise result
            return result

    bare = asked(Mine(KeyError("secret"), paid()))
    with pytest.raises(KeyError):
        await bare.respond()
    assert [(call.outcome, call.error) for call in bare.last_turn.calls] == [("failed", "KeyError")]
    await bare.respond()
    assert (outcomes(bare), bare.last_turn.usage, bare.last_turn.usd) == (["ok"], Usage(10, 5), None)

    retried = asked(Retrying(Mine(TransientError(), paid()), base_wait=0))
    await retried.respond()
    assert outcomes(retried) == ["failed", "ok"]


async def test_attempts_are_seen_through_a_wrapper_that_builds_its_own_requests(server):
    inner = provider("openai-chat", server.url, prices=PRICES)

    class BestOfTwo:
        async def complete(self, request):
            replies = await asyncio.gather(
                *(inner.complete(Request(messages=request.messages)) for _ in "ab")
            )
            return replies[0]

    server.add("one", "two")
    budget = Budget(BestOfTwo(), usd=100, prices=PRICES)
    agent = asked(budget, model="m")
    await agent.respond()
    assert outcomes(agent) == ["ok", "ok"]
    assert agent.last_turn.usd == pytest.approx(budget.spent.usd) == 2 * ONE_CALL


@pytest.mark.parametrize(
    ("wrap", "error"),
    [
        (lambda client: Budget(client, calls=0), BudgetError),
        (lambda client: Cached(client, MemoryCache(), replay_only=True), CacheMissError),
    ],
)
async def test_a_call_that_a_wrapper_stopped_is_no_attempt(wrap, error):
    agent = asked(Retrying(wrap(ScriptedClient())))
    with pytest.raises(error):
        await agent.respond()
    assert (agent.last_turn.calls, agent.last_turn.usd) == ((), 0)


async def test_a_turn_has_a_record_however_it_ends_and_a_fork_starts_without_one():
    agent = listening(paid(tool_calls=[calling("forever")]), forever, RequestError, tools=[forever])
    for begun in (lambda: agent.messages[-1].role == "tool", lambda: agent.config.client.remaining == 1):
        turn = asyncio.create_task(agent.respond())
        await until(begun)
        turn.cancel()
        await asyncio.wait([turn])
        if agent.last_turn.tools:
            assert (outcomes(agent), agent.last_turn.tools[0].outcome) == (["ok"], "failed")
    assert [call.error for call in agent.last_turn.calls] == ["CancelledError"]
    with pytest.raises(RequestError):
        await agent.respond()
    assert [call.error for call in agent.last_turn.calls] == ["RequestError"]
    assert agent.fork().last_turn is None


async def test_rejected_outputs_are_paid_for_and_a_cached_one_stays_a_hit():
    client = Cached(ScriptedClient(paid("many"), paid("3")), MemoryCache())
    first, second = asked(client), asked(client)
    assert await first.respond(output=int) == await second.respond(output=int) == 3
    assert (outcomes(first), first.last_turn.usage) == (["rejected", "ok"], Usage(20, 10))
    assert [(call.outcome, call.error) for call in second.last_turn.calls] == [
        ("cached", "OutputError"),
        ("cached", None),
    ]
    assert (second.last_turn.usage, second.last_turn.usd) == (Usage(), 0)

    hopeless = listening(default := paid("many"), default, default)
    with pytest.raises(OutputError):
        await hopeless.respond(output=int)
    assert outcomes(hopeless) == ["rejected"] * 3


@pytest.mark.parametrize("own_client", [False, True])
async def test_a_summary_is_a_call_of_the_memory(own_client):
    main = ScriptedClient(default=paid())
    memory = SummarizerMemory(100, client=ScriptedClient(paid()) if own_client else None)
    agent = Agent("a", client=main, memory=memory, messages=[Message("user", "word " * 200)])
    agent.inject("Noted.")
    agent.listen("Hi")
    await agent.respond()
    assert [(call.agent, call.purpose) for call in agent.last_turn.calls] == [("a", "memory"), ("a", "reply")]
    assert agent.last_turn.usage == agent.usage == Usage(20, 10)


async def test_each_way_that_a_tool_ends():
    def works():
        return "fine"

    def breaks():
        raise ToolError("No.")

    def pauses():
        raise Paused

    def approve(call):
        if call.id == "later":
            raise Paused
        return call.id != "refused"

    calls = [calling(name, name) for name in ("works", "breaks", "missing", "pauses")]
    agent = listening([*calls, calling("works", "refused")], tools=[works, breaks, pauses], approve=approve)
    with pytest.raises(Paused):
        await agent.respond()
    assert [(tool.name, tool.outcome) for tool in agent.last_turn.tools] == [
        ("works", "ok"),
        ("breaks", "failed"),
        ("missing", "failed"),
        ("pauses", "paused"),
        ("works", "declined"),
    ]
    agent = listening(calling("works", "later"), tools=[works], approve=approve)
    with pytest.raises(Paused):
        await agent.respond()
    assert [(tool.agent, tool.outcome) for tool in agent.last_turn.tools] == [("a", "paused")]


async def test_helpers_at_any_depth_are_in_the_record_once():
    def delegating(name, helper):
        def answer(request):
            is_first = request.messages[-1].role == "user"
            return paid(tool_calls=[calling(helper.name, message="Go")] if is_first else [])

        return asked(ScriptedClient(default=answer), name, tools=[helper.as_tool("Helps.")])

    top = delegating("top", delegating("middle", asked(ScriptedClient(default=paid()), "bottom")))
    others = [top.fork(), top.fork()]
    await asyncio.gather(top.respond(), *(other.respond() for other in others))
    assert [call.agent for call in top.last_turn.calls] == ["top", "middle", "bottom", "middle", "top"]
    assert [(tool.agent, tool.name) for tool in top.last_turn.tools] == [
        ("top", "middle"),
        ("middle", "bottom"),
    ]
    assert top.last_turn.usage == top.usage == Usage(50, 25)


async def test_an_agent_that_a_handler_runs_is_in_the_record_and_not_charged_to_the_caller_s_budget():
    async def moderate(_text):
        await asked(ScriptedClient(said("fine", usage=Usage(100, 100))), "moderator").respond()

    budget = Budget(ScriptedClient(paid()), tokens=10_000)
    agent = asked(budget, stream=moderate)
    await agent.respond()
    assert [call.agent for call in agent.last_turn.calls] == ["a", "moderator"]
    assert (budget.spent.tokens, agent.usage) == (15, Usage(10, 5))


async def test_a_task_that_outlives_the_turn_does_not_change_its_record():
    release, background = asyncio.Event(), []

    async def later():
        await release.wait()
        await listening("late").respond()

    async def start():
        background.append(asyncio.create_task(later()))

    agent = listening(calling("start"), "done", tools=[start])
    await agent.respond()
    release.set()
    await background[0]
    assert outcomes(agent) == ["ok", "ok"]


@pytest.mark.parametrize("leaving", [0, 1, 4, 5])
async def test_of_merged_requests_exactly_one_has_the_attempts_whoever_leaves(leaving):
    release = asyncio.Event()

    async def slowly(_request):
        await release.wait()
        return paid()

    script = ScriptedClient(TransientError, slowly)
    budget = Budget(script, usd=100, prices={"scripted": PRICES["m"]})
    client = Cached(Retrying(budget, base_wait=0), MemoryCache())
    agents = [asked(client, f"agent {n}") for n in range(5)]
    turns = [asyncio.create_task(agent.respond()) for agent in agents]
    await until(lambda: not script.remaining)
    for turn in turns[:leaving]:
        turn.cancel()
        await asyncio.wait([turn])
    release.set()
    await asyncio.wait(turns)
    if leaving == 5:
        assert [outcomes(agent) for agent in agents] == [[]] * 4 + [["failed", "failed"]]
        return
    assert [outcomes(agent) for agent in agents] == [[]] * leaving + [["failed", "ok"]] + [["cached"]] * (
        4 - leaving
    )
    assert all(call.agent == agent.name for agent in agents for call in agent.last_turn.calls)
    assert all(agent.usage == agent.last_turn.usage for agent in agents)
    assert sum(agent.last_turn.usd for agent in agents) == pytest.approx(budget.spent.usd) == ONE_CALL


@pytest.mark.parametrize("is_same_reply", [True, False])
async def test_the_record_has_no_fewer_tokens_than_the_reply_of_a_user_s_client(server, is_same_reply):
    ours, large = provider("openai-chat", server.url), Usage(5000, 100)

    class Mine:
        @property
        def client(self):
            raise RuntimeError("Not connected.")

        async def complete(self, request):
            reply = await ours.complete(request)
            return replace(reply, usage=large) if is_same_reply else said("Mine.", usage=large)

    server.add("Ours.")
    agent = asked(Mine())
    await agent.respond()
    assert [call.usage for call in agent.last_turn.calls] == [Usage(10, 5)] * (not is_same_reply) + [large]


async def test_turns_that_each_start_the_next_keep_no_chain_in_memory():
    tasks, recorders = [], weakref.WeakSet()

    async def again():
        recorders.add(current_scope().recorder)
        if len(tasks) < 50:
            tasks.append(asyncio.create_task(turn()))

    tool = Tool.from_function(again, timeout=None)  # A cancelled timer keeps its context for a while.

    async def turn():
        await listening(calling("again"), "ok", tools=[tool]).respond()

    await turn()
    await until(lambda: len(tasks) == 50 and all(task.done() for task in tasks))
    del tasks[:-1]
    gc.collect()
    assert len(recorders) < 5


async def test_the_record_holds_no_text_and_keeps_no_message_alive(server):
    def private(text: str):
        return "private result"

    calls = [calling("private", text="private argument"), calling("private name", "c2")]
    server.add(Fault.status(500, "private error"), calls, "private answer")
    agent = Agent("a", client=Retrying(provider("anthropic", server.url), base_wait=0), tools=[private])
    agent.listen("private question")
    await agent.respond()
    turn = agent.last_turn
    assert "private " not in (repr(turn) + json.dumps(turn.to_dict()))

    agent = listening("Hello")
    await agent.respond()
    agent.config.client.requests.clear()
    message, turn = weakref.ref(agent.messages[0]), agent.last_turn
    del agent
    gc.collect()
    assert message() is None


def test_the_table_and_the_dict():
    common = {
        "agent": "a",
        "purpose": "reply",
        "model": "m",
        "estimated": False,
        "waited": 0.5,
        "seconds": 1.25,
    }
    calls = [
        CallRecord(**common, outcome="failed", error="TransientError", usage=Usage(), usd=0.0),
        CallRecord(**common, outcome="ok", error=None, usage=Usage(1200, 34), usd=0.00123),
    ]
    turn = TurnRecord(
        calls=calls, tools=[ToolRecord(agent="a", name="x\x1b[2J\ny", outcome="ok", seconds=0.1)], seconds=4
    )
    assert str(turn).splitlines() == [
        "agent  step   model or tool  outcome                   in  out  waited  seconds       cost",
        "a      reply  m              failed: TransientError     0    0    0.50     1.25  $0.000000",
        "a      reply  m              ok                      1200   34    0.50     1.25  $0.001230",
        "a      tool   x[2J y         ok                                            0.10",
        "total                                                1200   34    1.00     4.00  $0.001230",
    ]
    data = json.loads(json.dumps(turn.to_dict()))
    assert data["calls"][1] == common | {"outcome": "ok", "usage": data["usage"], "usd": 0.00123}
    assert (data["usage"], data["usd"]) == ({"input_tokens": 1200, "output_tokens": 34}, 0.00123)
    unpriced = replace(turn, calls=[*calls, replace(calls[1], usd=None)])
    assert (unpriced.usd, str(unpriced).split()[-1], "usd" in unpriced.to_dict()) == (None, "unknown", False)


@pytest.mark.parametrize("prices", [PRICES, None])
@pytest.mark.parametrize("structured", [False, True])
async def test_a_system_s_outcome_has_the_dollars_of_its_roles_and_helpers(server, structured, prices):
    step = '{{"thought": "Hm.", "action": "{}", "input": "Hi"}}'.format
    steps = (
        [step("helper"), step("final_answer")] if structured else ["Action: helper\nHi", "Final Answer: Hi"]
    )
    server.add(steps[0], "Helped.", steps[1], "Helped.", "Done.")
    agent = Agent("a", client=provider("openai-chat", server.url, prices=prices))
    helper = agent.fork("helper").as_tool("Helps.")
    react = await ReAct(agent, [helper], structured=structured).run("Hi?")
    program = await Interpreter(agent, Program.parse(chain(action("helper", "Hi"))), tools=[helper]).run(
        "Hi?"
    )
    assert (react.usage, program.usage) == (Usage(30, 15), Usage(20, 10))
    assert [react.usd, program.usd] == (pytest.approx([3 * ONE_CALL, 2 * ONE_CALL]) if prices else [None] * 2)


@pytest.mark.slow
def test_the_price_library_is_loaded_only_when_a_record_is_read():
    result = run_code("""
        import sys
        from agency import Agent, Message, Reply, Usage
        from agency.testing import ScriptedClient

        agent = Agent("a", client=ScriptedClient(Reply(Message("assistant", "ok"), usage=Usage(1, 1))))
        agent.listen("Hi")
        agent.respond_sync(model="gpt-6-luna")
        print("genai_prices" in sys.modules, agent.last_turn.usd > 0, "genai_prices" in sys.modules)
    """)
    assert (result.stdout, result.stderr) == ("False True True\n", "")


async def test_each_turn_has_its_own_id_and_ids_sort_by_time():
    agent = Agent("a", client=ScriptedClient("one", "two"))
    before = time.time()
    agent.listen("hi")
    await agent.respond()
    first = agent.last_turn
    agent.listen("again")
    await agent.respond()
    assert first.id < agent.last_turn.id
    assert before <= first.started <= agent.last_turn.started <= time.time()
    assert (first.to_dict()["id"], first.to_dict()["started"]) == (first.id, first.started)
