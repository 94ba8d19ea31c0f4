"""What Anthropic's cache marks cost by default, on a simulated bill."""

import asyncio
import itertools
import json
import random
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from agency import (
    Agent,
    BufferMemory,
    CompactingMemory,
    Message,
    Request,
    SummarizerMemory,
    TokenBufferMemory,
    TransientError,
    VectorMemory,
)
from agency.providers import Anthropic, connect
from agency.providers._wire import forecast
from agency.vectors import SQLiteStore

from support.contracts import check_body

LIFETIME, LOOK_BACK = 300, 20


class Vendor:
    """Stands in for a provider's connection, and bills by the character as Anthropic's cache would.

    It makes `steps` tool calls after each question, and then answers.
    """

    def __init__(self, clock, *, steps=0, **options):
        self.clock, self.steps, self.bodies, self.fails = clock, steps, [], False
        self.expiry, self.bill, self.plain, self.largest = {}, 0, 0, 0
        self.client = Anthropic(api_key="k", model="m", **options)
        self.client._sessions = self  # The default marks only requests to Anthropic's own host.

    @asynccontextmanager
    async def use(self, _open):
        yield self

    def current(self):
        return self

    async def exchange(self, _attempt, _url, content, reader, _writer):
        body = json.loads(content)
        self.bodies.append(body)
        if self.fails:
            raise TransientError("Overloaded.")
        stored = self.charge(body)
        await asyncio.sleep(0)  # What a request stores can be read only once its reply has begun.
        self.expiry |= dict.fromkeys(stored, self.clock.now + LIFETIME)
        last = body["messages"][-1]["content"][-1]
        step = int(last["tool_use_id"].split("_")[1]) + 1 if last["type"] == "tool_result" else 0
        block = {"type": "text", "text": "Noted."}
        if "tools" in body and step < self.steps:
            block = {"type": "tool_use", "id": f"c{len(self.bodies)}_{step}", "name": "read", "input": {}}
        reader.read({"content": [block], "stop_reason": "end_turn", "usage": {}})
        return reader.reply()

    def charge(self, body):
        system = body.get("system", [])
        blocks = [
            *body.get("tools", []),
            *([{"type": "text", "text": system}] if isinstance(system, str) else system),
        ]
        blocks += [block for turn in body["messages"] for block in turn["content"]]
        marks = [end for end, block in enumerate(blocks, start=1) if "cache_control" in block]
        texts = [json.dumps({k: v for k, v in block.items() if k != "cache_control"}) for block in blocks]
        sizes = list(itertools.accumulate(map(len, texts), initial=0))
        keys = list(itertools.accumulate(texts, lambda key, text: hash((key, text)), initial=0))
        searched = [end for mark in marks for end in range(max(1, mark - LOOK_BACK), mark + 1)]
        read = max((end for end in searched if self.expiry.get(keys[end], 0) > self.clock.now), default=0)
        assert len(marks) <= 4
        self.largest = max(self.largest, sizes[-1])
        marked = sizes[max(marks, default=0)]
        self.bill += 0.1 * sizes[read] + 1.25 * (marked - sizes[read]) + sizes[-1] - marked
        self.plain += sizes[-1]
        return [keys[end] for end in (read, *marks)]

    @property
    def ratio(self):
        return self.bill / self.plain


class Router(Vendor):
    """Like `Vendor`, for a model behind OpenRouter."""

    def __init__(self, clock, *, steps=0, model="anthropic/claude", **options):
        super().__init__(clock, steps=steps)
        self.client = connect(f"openrouter:{model}", api_key="k", **options)
        self.client._sessions = self

    async def exchange(self, _attempt, _url, content, reader, _writer):
        body = json.loads(content)
        self.bodies.append(body)
        for turn in body["messages"]:
            if isinstance(turn["content"], str):
                turn["content"] = [{"type": "text", "text": turn["content"]}]
        stored = self.charge(body)
        await asyncio.sleep(0)
        self.expiry |= dict.fromkeys(stored, self.clock.now + LIFETIME)
        last = body["messages"][-1]
        step = int(last["tool_call_id"].split("_")[1]) + 1 if last["role"] == "tool" else 0
        message = {"content": "Noted."}
        if "tools" in body and step < self.steps:
            message = {"tool_calls": [{"id": f"c{len(self.bodies)}_{step}", "function": {"name": "read"}}]}
        reader.read({"choices": [{"message": message, "finish_reason": "stop"}]})
        return reader.reply()


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(forecast, "time", clock)
    return clock


def texts(lengths):
    """Return a function that makes a new text each time, of about one of these numbers of words."""
    numbers, chance = itertools.count(), random.Random(0)
    return lambda: f"Report {next(numbers)}. " + "ship " * chance.choice(lengths)


def agent_on(vendor, text, *, system=None, **options):
    def read() -> str:
        """Read the next report."""
        return text()

    tools = [read] if vendor.steps or options.pop("has_tools", False) else []
    messages = [Message("system", system)] if system else []
    return Agent("a", client=vendor.client, tools=tools, messages=messages, max_steps=100, **options)


async def converse(agent, text, turns):
    for _ in range(turns):
        agent.listen(text())
        await agent.respond()


class OneTopic:
    model = "one"

    async def embed(self, texts):
        return [[1.0, len(text) % 7] for text in texts]


async def last_three_questions(messages, _config):
    return messages[[n for n, message in enumerate(messages) if message.role == "user"][-3:][0] :]


EVEN, UNEVEN = [500], [20, 100, 500, 1500]
SLIDING = {
    "4 messages": lambda: BufferMemory(4),
    "12 messages": lambda: BufferMemory(12),
    "tokens": lambda: TokenBufferMemory(5000),
    "vectors": lambda: VectorMemory(SQLiteStore(embedder=OneTopic()), 5000),
    "a user's": lambda: last_three_questions,
}


@pytest.mark.parametrize("lengths", [EVEN, UNEVEN], ids=["even", "uneven"])
@pytest.mark.parametrize(("turns", "steps"), [(60, 0), (30, 1), (1, 60)], ids=["chat", "mixed", "loop"])
@pytest.mark.parametrize("memory", SLIDING)
async def test_a_sliding_memory_costs_at_most_one_lost_bet_more_than_no_marks(
    clock, memory, turns, steps, lengths
):
    vendor, text = Vendor(clock, steps=steps), texts(lengths)
    await converse(agent_on(vendor, text, memory=SLIDING[memory]()), text, turns)
    assert vendor.bill <= vendor.plain + 0.25 * vendor.largest
    check_body("anthropic", vendor.bodies[-1])


async def test_a_sliding_memory_costs_no_more_when_its_agent_or_provider_is_built_anew_for_each_turn(clock):
    for is_provider_new in (False, True):
        vendor, text, history = Vendor(clock), texts(EVEN), ()
        for _ in range(60):
            if is_provider_new:
                vendor.client = Anthropic(api_key="k", model="m")
                vendor.client._sessions = vendor
            agent = Agent("a", client=vendor.client, messages=history, memory=BufferMemory(12))
            await converse(agent, text, 1)
            history = agent.messages
        assert vendor.ratio <= 1


@pytest.mark.parametrize("questions", [1, 40])
async def test_lone_questions_with_tools_pay_nothing_extra(clock, questions):
    vendor, text = Vendor(clock), texts(EVEN)
    for _ in range(questions):
        await converse(agent_on(vendor, text, has_tools=True), text, 1)
    assert vendor.ratio <= 1


async def test_a_conversation_slower_than_the_cache_or_with_a_changing_system_prompt_is_not_marked(clock):
    slow, changing, text = Vendor(clock), Vendor(clock), texts(EVEN)
    agent = agent_on(slow, text, system=text())
    for _ in range(10):
        await converse(agent, text, 1)
        clock.now += LIFETIME + 1
        await agent.fork(
            client=changing.client, messages=[Message("system", text()), *agent.messages[1:-1]]
        ).respond()
    assert (slow.ratio, changing.ratio) == (1, 1)


async def test_of_the_requests_that_start_together_one_at_most_pays_to_store_what_they_share(clock):
    vendor, text = Vendor(clock), texts([5])
    agents = [agent_on(vendor, text, system="Rules. " * 1000) for _ in range(40)]
    ratios = []
    for _ in range(3):
        vendor.bill = vendor.plain = 0
        await asyncio.gather(*(converse(agent.fork(), text, 1) for agent in agents))
        ratios.append(round(vendor.ratio, 1))
    assert ratios == [1, 1, 0.1]


async def test_a_request_that_failed_and_is_sent_again_does_not_count_as_a_repeat(clock):
    vendor, request = Vendor(clock), Request(messages=[Message("user", "ship " * 500)])
    vendor.fails = True
    with pytest.raises(TransientError):
        await vendor.client.complete(request)
    vendor.fails = False
    await vendor.client.complete(request)
    assert vendor.ratio == 1
    for _ in range(8):
        await vendor.client.complete(request)
    assert vendor.ratio < 0.4


@pytest.mark.parametrize(
    ("memory", "turns", "steps"),
    [
        (lambda: None, 40, 0),
        (lambda: None, 1, 40),
        (lambda: None, 10, 3),
        (lambda: CompactingMemory(8000), 1, 90),
        (lambda: SummarizerMemory(10_000), 90, 0),
        (lambda: TokenBufferMemory(10_000, trim_to=0.5), 90, 0),
    ],
    ids=["chat", "loop", "mixed", "compacting", "summarizer", "trim_to"],
)
async def test_a_history_that_grows_saves_about_as_much_as_marking_every_request(clock, memory, turns, steps):
    default, always = Vendor(clock, steps=steps), Vendor(clock, steps=steps, prompt_cache=True)
    for vendor in (default, always):
        text = texts(EVEN)
        await converse(agent_on(vendor, text, system="Rules. " * 100, memory=memory()), text, turns)
    assert default.ratio < min(always.ratio * 1.1, 0.4)


@pytest.mark.parametrize("steps", [0, 1, 2])
async def test_many_short_tasks_save_at_least_as_much_as_marking_every_request(clock, steps):
    default, always = Vendor(clock, steps=steps), Vendor(clock, steps=steps, prompt_cache=True)
    for vendor in (default, always):
        text = texts(EVEN)
        for _ in range(40):
            await converse(agent_on(vendor, text, system="Rules. " * 1000), text, 1)
    assert default.ratio < always.ratio


async def test_a_sliding_memory_still_saves_on_the_system_prompt_and_the_task(clock):
    vendor, text = Vendor(clock, steps=60), texts([50])
    await converse(agent_on(vendor, text, system="Rules. " * 1000, memory=BufferMemory(7)), texts([1500]), 1)
    assert vendor.ratio < 0.25


async def test_a_preview_shows_the_marks_that_are_then_sent_however_often_it_is_made(clock):
    vendor, text = Vendor(clock), texts(EVEN)
    agent = agent_on(vendor, text, system="Rules.")
    for _ in range(4):
        agent.listen(text())
        previews = [(await agent.preview()).body for _ in range(2)]
        await agent.respond()
        assert previews == [vendor.bodies[-1]] * 2
    assert ["cache_control" in str(body) for body in vendor.bodies] == [False, True, True, True]


@pytest.mark.parametrize("system", [None, "Rules. " * 1000], ids=["bare", "system"])
@pytest.mark.parametrize(("turns", "steps"), [(40, 0), (1, 40), (10, 3)], ids=["chat", "loop", "mixed"])
async def test_claude_saves_as_much_behind_openrouter(clock, turns, steps, system):
    direct, routed = Vendor(clock, steps=steps), Router(clock, steps=steps)
    for vendor in (direct, routed):
        text = texts(EVEN)
        await converse(agent_on(vendor, text, system=system), text, turns)
    assert routed.ratio < min(direct.ratio * 1.1, 0.2)


async def test_behind_openrouter_only_what_is_reused_is_stored(clock):
    rows, sliding, text = Router(clock), Router(clock), texts(EVEN)
    for _ in range(3):
        rows.bill = rows.plain = 0
        agents = [agent_on(rows, text, system="Rules. " * 10_000) for _ in range(20)]
        await asyncio.gather(*(converse(agent, text, 1) for agent in agents))
    await converse(agent_on(sliding, text, memory=BufferMemory(12)), text, 60)
    assert rows.ratio < 0.135
    assert sliding.bill <= sliding.plain + 0.25 * sliding.largest


@pytest.mark.parametrize(
    "options", [{"model": "openai/gpt"}, {"params": {"cache_control": {"type": "ephemeral"}}}]
)
async def test_openrouter_gets_no_marks_for_other_models_or_beside_the_user_s_own(clock, options):
    vendor, text = Router(clock, **options), texts(EVEN)
    await converse(agent_on(vendor, text), text, 4)
    assert "cache_control" not in str([body["messages"] for body in vendor.bodies])
