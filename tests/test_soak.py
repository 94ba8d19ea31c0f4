"""Many turns through the full stack while the server misbehaves. `make soak` runs 10,000 of them."""

import asyncio
import json
import logging
import os
import random
import re
import sqlite3
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
from opentelemetry.sdk.trace import TracerProvider

from agency import (
    AgencyError,
    Agent,
    Budget,
    BufferMemory,
    Cached,
    DiskCache,
    Fallback,
    IncompleteReplyError,
    Quota,
    RateLimiting,
    Retrying,
    Traced,
    Usage,
)
from agency._calls.scope import recorded
from agency.testing import FakeServer, Fault

from support.contracts import check_calls_are_answered
from support.helpers import calling, provider, until

TURNS = int(os.environ.get("SOAK_TURNS", "600"))
AGENTS = 50
FAULTS = [
    Fault.status(429, headers={"retry-after-ms": "5"}),
    Fault.status(500),
    Fault.reset(),
    Fault.stall(),
    Fault.cut(),
]
# Each format serves a model of its own, so that a call which is priced as another's shows in the total.
PRICES = {"openai-chat": (1, 2), "anthropic": (30, 50), "openai-responses": (700, 1100)}
MAX_TOKENS = 100


def dollars(model, input_tokens, output_tokens):
    return (input_tokens * PRICES[model][0] + output_tokens * PRICES[model][1]) / 1e6


def pieces_for(question):
    return [f"{question}.{n} " for n in range(4)]


def is_held(question):
    """Whether the server leaves its reply unfinished, so that the turn is cancelled with a call in flight."""
    return random.Random(f"hold {question}").random() < 0.15


class Model:
    """Answers each question in its own words. Its faults are seeded by the question and the attempt."""

    def __init__(self):
        self.attempts, self.faults, self.held, self.answered = Counter(), 0, 0, {}

    def __call__(self, received):
        last = json.dumps((received.body.get("messages") or received.body["input"])[-1])
        question = re.findall(r"[qr]\d+-\d+", last)[-1]
        self.attempts[question] += 1
        rng = random.Random(f"{question} {self.attempts[question]}")
        wants_tool = question.startswith("q") and random.Random(question).random() < 0.2
        step = (
            [calling("look_up", f"call_{question[1:]}", key=question[1:])]
            if wants_tool
            else pieces_for(question[1:])
        )
        if question.startswith("q") and is_held(question):
            self.held += 1
            return [*step[: rng.randrange(len(step))], Fault.stall()]
        if rng.random() >= 0.3:
            self.answered[received.body["number"]] = received.body["model"]
            return step
        self.faults += 1
        return [*step[: rng.randrange(len(step))], rng.choice(FAULTS)]


class Numbered:
    """Numbers each request for the server, and notes the error of one that fails."""

    def __init__(self, client, failures):
        self.client, self.failures = client, failures

    async def complete(self, request):
        number = os.urandom(8).hex()
        with recorded() as recorder:
            try:
                return await self.client.complete(replace(request, params={"number": number}))
            except BaseException as error:
                # A stream is read ahead, so its attempt may have ended before its reader was cancelled.
                ended = recorder.attempts[0].error if recorder.attempts else type(error).__name__
                if ended is not None:
                    self.failures[number] = ended
                raise

    async def aclose(self):
        await self.client.aclose()


def check_the_records(records, server, model, failures, spent):
    calls = [call for record in records for call in record.calls if call.outcome != "cached"]
    # Whether a cancelled request had reached the server is a race, so those are counted on their own.
    cancelled = {number for number, kind in failures.items() if kind == "CancelledError"}
    seen = [received for received in server.requests if received.body["number"] not in cancelled]
    assert Counter(call.model for call in calls if call.error != "CancelledError") == Counter(
        received.body["model"] for received in seen
    )
    # A call that was cancelled while it waited for a limit was never sent, and has no record.
    assert len(server.requests) <= len(calls) <= len(seen) + len(cancelled)

    delivered = [name for number, name in model.answered.items() if number not in failures]
    reported = [call for call in calls if not call.estimated]
    assert sum((call.usage for call in reported), Usage()) == Usage(10 * len(delivered), 5 * len(delivered))
    billed = sum(dollars(name, 10, 5) for name in delivered)
    assert sum(call.usd for call in reported) == pytest.approx(billed, rel=1e-9)
    assert sum(record.usd for record in records) == pytest.approx(spent.usd, rel=1e-9)
    assert spent.calls == len(calls)
    assert len(set(delivered)) > 1
    assert len(cancelled) >= TURNS // 30
    print(f"{len(calls)} attempts, {len(cancelled)} cancelled; ${spent.usd:.6f}, ${billed:.6f} reported")


async def look_up(key: str):
    await asyncio.sleep(0.005)
    return f"r{key}"


async def converse(number, client, model, outcomes, records):
    # Pairs of agents ask the same questions, so that the cache has hits and merges calls.
    agent = Agent("a", client=client, tools=[look_up], memory=BufferMemory(6), max_tokens=MAX_TOKENS)
    rng = random.Random(number)
    for turn in range(TURNS // AGENTS):
        question, heard = f"{number // 2}-{turn}", []
        whole, streamed = "".join(pieces_for(question)), rng.random() < 0.5
        agent.listen(f"q{question}")
        attempts = model.attempts[f"q{question}"]
        task = asyncio.create_task(agent.respond(stream=heard.append if streamed else None))
        if is_held(f"q{question}"):
            while model.attempts[f"q{question}"] == attempts and not task.done():
                await asyncio.sleep(0.005)
            await asyncio.sleep(rng.random() * 0.05)
            task.cancel()
        elif rng.random() < 0.05:  # Most of these turns are still waiting for the cache or for a limit.
            await asyncio.sleep(rng.random() * 0.05)
            task.cancel()
        await asyncio.wait([task])
        records.append(agent.last_turn)

        assert whole.startswith("".join(heard))
        check_calls_are_answered(agent.messages)
        answers = [m.text for m in agent.messages if m.role == "assistant" and not m.tool_calls]
        assert all(text == "".join(pieces_for(text.partition(".")[0])) for text in answers)
        assert len(set(answers)) == len(answers)
        if task.cancelled():
            outcomes["cancelled"] += 1
        elif task.exception() is None:
            assert task.result() == agent.messages[-1].text == whole
            assert not streamed or "".join(heard) == whole
            outcomes["succeeded"] += 1
            outcomes["from the cache"] += agent.last_reply.cached
        else:
            assert isinstance(task.exception(), AgencyError)
            assert whole not in answers
            if heard:
                assert isinstance(task.exception(), IncompleteReplyError)
                assert task.exception().partial == "".join(heard)
            outcomes["broken after text" if heard else "failed"] += 1


@pytest.mark.slow
async def test_soak(tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.ERROR)
    # aiohttp closes an idle connection after up to twice this many seconds, which the test waits for.
    monkeypatch.setattr("agency.providers._http.pool._KEEPALIVE", 2)
    model, outcomes, records, failures, budgets = Model(), Counter(), [], {}, []
    with FakeServer(default=model) as server:
        quota = Quota(requests=10**6, tokens=10**9, store=tmp_path / "limits.db")

        def guarded(name):
            client = Numbered(provider(name, server.url, idle_timeout=1, model=name, prices=PRICES), failures)
            budget = Budget(client, tokens=10**12, usd=10**6, store=tmp_path / "limits.db")
            budgets.append(budget)
            return Retrying(RateLimiting(budget, quota=quota, concurrency=40), attempts=3, base_wait=0.01)

        chain = Fallback(*map(guarded, PRICES))
        stack = Traced(Cached(chain, DiskCache(tmp_path / "cache")), tracer_provider=TracerProvider())
        async with stack:
            await asyncio.gather(*(converse(n, stack, model, outcomes, records) for n in range(AGENTS)))
            await until(lambda: asyncio.all_tasks() == {asyncio.current_task()})
            # Idle connections lapse by themselves within seconds; one that was leaked would stay.
            await until(lambda: server.connections == 0)
            check_the_records(records, server, model, failures, budgets[0].spent)

    with closing(sqlite3.connect(tmp_path / "cache/cache.db")) as database:
        replies = [json.loads(value)["reply"] for (value,) in database.execute("SELECT value FROM Cache")]
    for reply in replies:
        text = reply["message"]["text"]
        assert text == "".join(pieces_for(text.partition(".")[0])) or reply["finish"] == "tool_calls"
        assert not reply.get("fallback")
    print(
        f"{dict(outcomes)}; {model.faults} faults in {len(server.requests)} requests; {len(replies)} entries"
    )
    assert 0.25 < model.faults / (len(server.requests) - model.held) < 0.35
    assert all(outcomes[kind] for kind in ("cancelled", "broken after text", "from the cache"))
    assert outcomes["succeeded"] / (outcomes["succeeded"] + outcomes["failed"]) >= 0.99
    assert not caplog.records
