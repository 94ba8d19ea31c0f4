"""In every order of the wrappers, the vendor's bill stays within the budget, and the records equal it."""

import asyncio
import contextvars
import itertools
import random
from dataclasses import replace

import pytest

from agency import (
    AgencyError,
    Agent,
    Budget,
    BudgetError,
    Cached,
    Fallback,
    MemoryCache,
    Message,
    Quota,
    RateLimiting,
    Request,
    Retrying,
    TransientError,
    Usage,
)
from agency.testing import FakeServer, Fault, ScriptedClient

from support.helpers import Passing, ask, provider, said, until

PRICES = {"openai-chat": (1, 2), "anthropic": (3, 5), "openai-responses": (7, 11)}
FAILURES = [
    Fault.status(429),
    Fault.status(500),
    Fault.status(402),
    Fault.reset(),
    Fault.cut(),
    Fault.status(504),
]
WRAPPERS = ["budget", "retrying", "limiting", "cached", "fallback", "user"]
STOPPED = "Stop me."


class Vendor:
    """Bills what its models write. They write as much as they may, or a little, or until they are cut."""

    def __init__(self):
        self.rng, self.stop, self.usd = None, None, 0.0

    async def __call__(self, received):
        body = received.body
        limit = body.get("max_tokens") or body.get("max_output_tokens") or 100_000
        step = self.rng.choice(["long", "long", "short", "short", *self.rng.sample(FAILURES, 2)])
        if STOPPED in str(body):
            step = Fault.stall()
        if isinstance(step, Fault) and step.kind == "status" and step.http_status != 504:
            return step
        usage = Usage(3, min(limit, 100_000 if step == "long" else 200))
        price = PRICES[body["model"]]
        self.usd += (usage.input_tokens * price[0] + usage.output_tokens * price[1]) / 1e6
        if STOPPED in str(body):
            self.stop()  # After the billing, since this ends the run and the next one starts a new bill.
        if isinstance(step, Fault):
            return [*self.rng.choice([[], ["Once"]]), step]
        finish = "length" if usage.output_tokens == limit else "stop"
        return replace(said("ok", usage=usage), finish=finish, model=body["model"])


class Rebuilding(Passing):
    async def complete(self, request):
        await asyncio.sleep(0)
        own = Request(messages=request.messages, max_tokens=request.max_tokens, sink=request.sink)
        return await asyncio.create_task(self.client.complete(own))


def stack(order, rng, providers, budget):
    """Return the wrappers in this order, inside out. Those inside the fallback hold each of its clients."""
    wrap = {
        "budget": budget,
        "retrying": lambda client: Retrying(client, attempts=3, base_wait=0),
        "limiting": lambda client: RateLimiting(client, concurrency=3, quota=Quota(requests=1000)),
        "cached": lambda client: Cached(client, MemoryCache()),
        "user": rng.choice([Passing, Rebuilding, Detached]),
    }
    clients = rng.sample(providers, 2)
    for name in order:
        clients = [Fallback(*clients)] if name == "fallback" else [wrap[name](client) for client in clients]
    return clients[0]


async def run_agents(order, vendor, providers, store):
    rng = vendor.rng = random.Random(" ".join(order))
    limit, budgets, vendor.usd = rng.choice([0.01, 0.2, 5]), [], 0.0

    def budget(client):
        budgets.append(Budget(client, usd=limit, prices=PRICES, store=store, name=" ".join(order)))
        return budgets[-1]

    client = stack(order, rng, providers, budget)
    agents = [
        Agent("a", client=client, messages=[Message("user", text)], max_tokens=rng.choice([None, None, 500]))
        for text in [STOPPED, "A", "A", "B"]
    ]
    turns = [asyncio.create_task(agent.respond(stream=rng.choice([None, len]))) for agent in agents]
    loop = asyncio.get_running_loop()
    vendor.stop = lambda: loop.call_soon_threadsafe(turns[0].cancel)
    for outcome in await asyncio.gather(*turns, return_exceptions=True):
        assert isinstance(outcome, str | AgencyError | asyncio.CancelledError), order

    calls = [call for agent in agents for call in agent.last_turn.calls if call.outcome != "cached"]
    spent = budgets[0].spent
    assert vendor.usd - 1e-9 <= spent.usd <= limit, order
    assert spent.usd == pytest.approx(sum(call.usd for call in calls)), order
    assert spent.tokens == sum(call.usage.input_tokens + call.usage.output_tokens for call in calls), order
    assert spent.calls == len(calls), order
    return vendor.usd / limit


@pytest.mark.slow
@pytest.mark.parametrize("innermost", WRAPPERS)
async def test_the_bill_never_passes_the_budget_and_the_records_equal_it(innermost, tmp_path):
    vendor = Vendor()
    orders = [order for order in itertools.permutations(WRAPPERS) if order[0] == innermost]
    with FakeServer(default=vendor) as server:
        providers = [provider(name, server.url, model=name) for name in PRICES]
        shares = [await run_agents(order, vendor, providers, tmp_path / "limits.db") for order in orders]
        for each in providers:
            await each.aclose()
    assert max(shares) > 0.95  # So the limit was really met.


class Opaque:
    """A wrapper that does not say what it holds."""

    def __init__(self, inner):
        self._inner = inner

    async def complete(self, request):
        return await self._inner.complete(request)


class Detached(Passing):
    """A wrapper whose calls are made where no scope reaches them."""

    async def complete(self, request):
        return await asyncio.create_task(self.client.complete(request), context=contextvars.Context())


class WithEndpoint(Opaque):
    endpoint = "own"


USERS = [lambda client: client, Passing, Rebuilding, Opaque, Detached, WithEndpoint]


@pytest.mark.parametrize("user", USERS)
async def test_each_retry_inside_a_budget_is_a_call(user):
    with FakeServer(default=Fault.status(503)) as server:
        budget = Budget(user(Retrying(provider("openai-chat", server.url), base_wait=0)), calls=2)
        async with budget:
            with pytest.raises(BudgetError):
                await budget.complete(ask())
    assert len(server.requests) == budget.spent.calls == 2


@pytest.mark.parametrize("user", USERS)
async def test_each_retry_inside_a_rate_limit_waits_once(user):
    class Counting:
        turns = 0

        async def acquire(self):
            self.turns += 1

    script, limiter = ScriptedClient(TransientError, TransientError, "ok"), Counting()
    await RateLimiting(user(Retrying(script, base_wait=0)), limiter).complete(ask())
    assert limiter.turns == 3


@pytest.mark.parametrize("user", [lambda client: client, Passing, Rebuilding, Detached])
async def test_a_cache_hit_is_free_and_its_key_has_no_budget_s_limit(user):
    script = ScriptedClient(said("hello", usage=Usage(5, 900)))
    budget = Budget(user(Cached(script, MemoryCache())), calls=1, tokens=10_000)
    assert [(await budget.complete(ask())).cached for _ in range(2)] == [False, True]
    assert (budget.spent.calls, budget.spent.tokens) == (1, 905)


async def test_a_budget_holds_around_a_wrapper_that_calls_from_a_task_of_its_own():
    def as_much_as_it_may(received):
        return said("ok", usage=Usage(5, received.body.get("max_tokens", 100_000)))

    with FakeServer(default=as_much_as_it_may) as server:
        async with Budget(Detached(provider("openai-chat", server.url)), tokens=50_000) as budget:
            for _ in range(3):
                await asyncio.gather(*(budget.complete(ask()) for _ in range(8)), return_exceptions=True)
    assert sum(5 + request.body["max_tokens"] for request in server.requests) == budget.spent.tokens == 50_000


async def test_a_task_that_outlives_its_call_keeps_its_limits():
    release, tasks = asyncio.Event(), []

    async def fail_later(_request):
        await release.wait()
        return TransientError()

    class Leaving(Passing):
        async def complete(self, request):
            tasks.append(asyncio.create_task(self.client.complete(request)))
            await until(lambda: script.requests)
            raise TimeoutError

    script = ScriptedClient(default=fail_later)
    inner = Budget(Retrying(script, base_wait=0), calls=3)
    outer = Budget(Leaving(inner), calls=100)
    with pytest.raises(TimeoutError):
        await outer.complete(ask())
    release.set()
    with pytest.raises(BudgetError):
        await tasks[0]
    assert (inner.spent.calls, outer.spent.calls) == (3, 3)


async def test_a_pause_of_one_model_does_not_stop_the_fallback_inside_its_quota():
    with FakeServer(Fault.status(429, headers={"retry-after": "50"}), default="ok") as server:
        chain = Fallback(*(provider("openai-chat", server.url, model=name) for name in "ab"))
        async with RateLimiting(chain, quota=Quota(requests=100)) as client:
            reply = await Retrying(client, attempts=1, deadline=30).complete(ask())
    assert reply.fallback


async def test_callers_under_other_limits_share_no_call():
    shared = Cached(ScriptedClient(default=said("ok", usage=Usage(5, 5))), MemoryCache())
    poor, rich = Budget(shared, tokens=1), Budget(shared, tokens=1000)
    calls = [client.complete(ask()) for client in (poor, rich, rich)]
    refused, *replies = await asyncio.gather(*calls, return_exceptions=True)
    assert (type(refused), [reply.cached for reply in replies]) == (BudgetError, [False, True])
    assert (poor.spent.tokens, rich.spent.tokens) == (0, 10)


async def own_model(_request):
    await asyncio.sleep(0)
    return said("mine", usage=Usage(5, 95))


async def test_a_router_s_own_model_is_limited_after_it_has_used_ours(server):
    class Router(Passing):
        async def complete(self, request):
            return await (self.client.complete if request.messages[0].text == "easy" else own_model)(request)

    server.add("ok")
    async with Budget(Router(provider("openai-chat", server.url)), calls=3) as budget:
        await budget.complete(ask("easy"))
        outcomes = await asyncio.gather(*(budget.complete(ask()) for _ in range(9)), return_exceptions=True)
    assert sum(not isinstance(outcome, BudgetError) for outcome in outcomes) == 2


@pytest.mark.parametrize("own_endpoint", ["own", None])
async def test_a_provider_that_asks_ours_to_moderate_keeps_its_reservation_and_pays_for_both(own_endpoint):
    class Moderated:
        endpoint = own_endpoint

        async def complete(self, request):
            await guard.complete(ask("Is it safe?"))
            return await own_model(request)

    guard = Retrying(ScriptedClient(default=said("yes", usage=Usage(200, 1))))
    budget = Budget(RateLimiting(Moderated(), concurrency=1), tokens=700)
    outcomes = await asyncio.gather(
        *(budget.complete(ask(max_tokens=95)) for _ in range(9)), return_exceptions=True
    )
    assert sum(not isinstance(outcome, BudgetError) for outcome in outcomes) == 2
    assert (budget.spent.calls, budget.spent.tokens) == (4, 602)


async def test_a_wrapper_keeps_its_own_default_for_max_tokens(server):
    class Brief(Passing):
        async def complete(self, request):
            return await self.client.complete(replace(request, max_tokens=request.max_tokens or 200))

    server.add("ok")
    async with Budget(Brief(provider("openai-chat", server.url)), tokens=10_000) as budget:
        await budget.complete(ask())
    assert server.requests[0].body["max_tokens"] == 200


async def test_an_idle_budget_does_not_stop_a_fallback_that_begins_after_the_deadline():
    async def fail_slowly(_request):
        await asyncio.sleep(0.35)
        return TransientError()

    chain = Fallback(ScriptedClient(fail_slowly), Budget(ScriptedClient("ok"), tokens=10**6))
    assert (await Retrying(chain, deadline=0.3).complete(ask())).fallback


class Gate(Passing):
    """A wrapper that retries once while it holds a lock of its own."""

    def __init__(self, client):
        super().__init__(client)
        self.lock = asyncio.Semaphore(2)

    async def complete(self, request):
        async with self.lock:
            try:
                return await self.client.complete(request)
            except TransientError:
                return await self.client.complete(request)


@pytest.mark.parametrize(
    "limit",
    [lambda client: Budget(client, tokens=30_000), lambda client: RateLimiting(client, concurrency=4)],
)
async def test_a_wrapper_s_own_lock_never_waits_in_a_circle_with_a_limit(limit):
    with FakeServer(Fault.status(503), default="ok") as server:
        async with limit(Gate(provider("openai-chat", server.url))) as client, asyncio.timeout(60):
            await asyncio.gather(*(client.complete(ask()) for _ in range(20)))
    assert len(server.requests) == 21


async def test_a_wrapper_that_caches_by_request_sees_the_same_request_each_time(server):
    class Memo(Passing):
        async def complete(self, request):
            if request not in replies:
                replies[request] = await self.client.complete(request)
            return replies[request]

    replies = {}
    server.add("ok")
    async with Budget(Memo(provider("openai-chat", server.url)), tokens=20_000) as budget:
        for _ in range(4):
            await budget.complete(ask())
    assert len(server.requests) == 1


async def test_a_wrapper_that_has_answered_with_its_own_model_is_sent_the_budgets_limit(server):
    class Router(Passing):
        async def complete(self, request):
            written.append(min(request.max_tokens or 3000, 3000))
            return said("Own.", usage=Usage(1, written[-1]))

    written = []
    async with Budget(Router(provider("openai-chat", server.url)), tokens=5000) as budget:
        for _ in range(2):
            await budget.complete(ask())
    assert 4000 < sum(written) <= 5000


async def test_a_wrapper_s_first_own_answers_stay_within_the_budget_though_they_come_together(server):
    class Router(Passing):
        async def complete(self, request):
            await asyncio.sleep(0.01)
            written.append(min(request.max_tokens or 12_000, 12_000))
            return said("Own.", usage=Usage(1, written[-1]))

    written = []
    async with Budget(Router(provider("openai-chat", server.url)), tokens=100_000) as budget:
        await asyncio.gather(*(budget.complete(ask()) for _ in range(30)), return_exceptions=True)
    assert 90_000 < sum(written) <= 100_000


async def test_a_call_that_a_wrapper_starts_as_it_returns_is_under_the_budget():
    class Auditing(Passing):
        async def complete(self, request):
            reply = await self.client.complete(request)
            audits.append(asyncio.create_task(self.client.complete(ask("Was that right?"))))
            return reply

    audits = []
    await Budget(Auditing(Retrying(ScriptedClient(default="ok"))), calls=1).complete(ask())
    with pytest.raises(BudgetError):
        await audits[0]


async def test_a_wrapper_that_repeats_its_client_s_endpoint_and_changes_the_messages_is_still_a_wrapper():
    class Named(Passing):
        endpoint = ScriptedClient.endpoint

        async def complete(self, request):
            return await self.client.complete(ask("Changed"))

    script = ScriptedClient(default=TransientError)
    with pytest.raises(BudgetError):
        await Budget(Named(Retrying(script, base_wait=0)), calls=2).complete(ask())
    assert len(script.requests) == 2
