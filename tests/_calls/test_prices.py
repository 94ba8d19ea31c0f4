import random
import re
from contextlib import nullcontext
from dataclasses import replace

import genai_prices
import pytest

from agency import Agent, Budget, BudgetError, Fallback, Message, Price, TransientError, Usage
from agency._calls import prices
from agency.providers import OpenAI, connect
from agency.testing import Fault, ScriptedClient

from support.helpers import ROOT, Heard, ask, asking, json_body, provider, said
from support.replies import completion, output_text, response

MILLION = Usage(1_000_000, 0)


async def cost(client):
    agent = Agent("a", client=client, messages=[Message("user", "Hi")], max_tokens=10)
    await agent.respond()
    return agent.last_turn.usd


def published(model, **counts):
    return float(genai_prices.calc_price(genai_prices.Usage(**counts), model).total_price)


@pytest.mark.parametrize("name", ["openai-chat", "openai-responses"])
async def test_the_budget_s_price_comes_first_then_the_provider_s_the_server_s_and_the_library_s(
    server, name, streamed
):
    model = "gpt-6-luna"
    sources = [({model: (1, 0)}, {model: (2, 0)}, 3), ({}, {model: (2, 0)}, 3), ({}, {}, 3), ({}, {}, None)]
    costs = []
    for at_budget, at_provider, reported in sources:
        server.add(replace(said("ok", usage=MILLION), reported_usd=reported))
        client = provider(name, server.url, model=model, prices=at_provider)
        async with Budget(client, usd=100, prices=at_budget) as budget:
            agent = Agent("a", client=budget, messages=[Message("user", "Hi")])
            await agent.respond(stream=[].append if streamed else None)
        assert agent.last_turn.usd == pytest.approx(budget.spent.usd)
        costs.append(agent.last_turn.usd)
    assert costs == [1, 2, 3, published(model, input_tokens=1_000_000)]


@pytest.mark.parametrize(
    ("price", "expected"),
    [
        ((2, 10), 0.4 * 2 + 0.3 * 2 + 0.2 * 2.5 + 0.1 * 4 + 0.05 * 10),
        (Price(input=2, output=10, cache_read=0.2), 0.4 * 2 + 0.3 * 0.2 + 0.2 * 2.5 + 0.1 * 4 + 0.05 * 10),
        (Price(input=2, output=10, cache_read=0, cache_write=3), 0.4 * 2 + 0.3 * 3 + 0.05 * 10),
        (Price(input=0, output=0), 0),
    ],
)
async def test_cached_input_has_prices_of_its_own(server, price, expected):
    cached = {"cache_read_tokens": 300_000, "cache_write_tokens": 300_000, "cache_write_1h_tokens": 100_000}
    server.add(said("ok", usage=Usage(1_000_000, 50_000, **cached)))
    assert await cost(provider("anthropic", server.url, prices={"m": price})) == pytest.approx(expected)


async def test_a_published_price_knows_of_cache_writes_for_an_hour(server):
    server.add(said("ok", usage=Usage(100_000, cache_write_tokens=100_000, cache_write_1h_tokens=100_000)))
    assert await cost(provider("anthropic", server.url, model="claude-sonnet-4-6")) == pytest.approx(0.60)


async def test_the_model_that_the_server_names_prices_a_deployment(server):
    server.add(*[replace(said("ok", usage=Usage(1000)), model="gpt-6-luna")] * 2)
    assert await cost(provider("azure-chat", server.url, model="ours")) == published(
        "gpt-6-luna", input_tokens=1000
    )
    assert await cost(provider("azure-chat", server.url, model="ours", prices={"ours": (7000, 0)})) == 7


@pytest.mark.parametrize("where", ["budget", "provider"])
async def test_a_budget_over_a_fallback_charges_the_client_that_answered(server, where):
    server.add(Fault.status(503), replace(said("ok", usage=MILLION), model="big-2026-01-01"))
    big = {"big": (15, 75)}
    spare = provider("anthropic", server.url, model="big", prices=big if where == "provider" else None)
    prices = {"m": (0.1, 0.4)} | (big if where == "budget" else {})
    budget = Budget(Fallback(provider("openai-chat", server.url), spare), usd=100, prices=prices)
    assert await cost(budget) == budget.spent.usd == 15


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"cost": 0}, 0),
        ({"cost": 0.5, "is_byok": False, "cost_details": {"upstream_inference_cost": 0.5}}, 0.5),
        ({"cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 5}}, 5.25),
        ({"cost": 0, "is_byok": True, "cost_details": None}, None),
        *[({"cost": odd}, None) for odd in (None, -1, "0.5", {"total": 1}, float("nan"), float("inf"))],
    ],
)
async def test_a_reported_cost_counts_the_user_s_own_key_and_nonsense_is_ignored(server, fields, expected):
    choice = {"message": {"content": "ok"}, "finish_reason": "stop"}
    server.add(json_body({"choices": [choice], "usage": {"prompt_tokens": 3} | fields}))
    assert await cost(provider("openai-chat", server.url)) == expected


async def test_a_reply_without_usage_has_the_same_estimate_with_and_without_a_budget(server):
    server.add(said("ok"), said("ok"))
    client = provider("openai-chat", server.url, prices={"m": (1, 1)})
    assert await cost(client) == 6e-6
    budget = Budget(client, usd=1)
    assert await cost(budget) == pytest.approx(budget.spent.usd) == 6e-6


async def test_a_local_model_is_free_even_under_a_budget_in_dollars(monkeypatch):
    async def answer(*_):
        return said("ok", usage=MILLION)

    async def load_nothing(_):
        return nullcontext()

    monkeypatch.setattr("agency.providers.Local._prepare", load_nothing)
    monkeypatch.setattr("agency.providers.Local._attempt", answer)
    assert await cost(Budget(connect("local:gpt-6-luna"), usd=0)) == 0
    assert await cost(connect("local:m", prices={"m": (4, 0)})) == 4


@pytest.mark.parametrize("prices", [{"m": 3}, {"m": (1, 2, 3)}, {"m": (1, -2)}, {"m": ("1", 2)}, [(1, 2)]])
@pytest.mark.parametrize("make", [OpenAI, lambda prices: Budget(ScriptedClient(), usd=1, prices=prices)])
def test_nonsense_prices_are_refused(make, prices):
    with pytest.raises((ValueError, TypeError), match=r"'m'|prices must be a dict"):
        make(prices=prices)


@pytest.mark.parametrize("fields", [{"input": None}, {"output": float("nan")}, {"cache_read": -1}])
def test_a_nonsense_price_names_its_field(fields):
    with pytest.raises(ValueError, match=f"The {next(iter(fields))} price"):
        Price(**{"input": 1, "output": 1} | fields)


async def test_a_budget_charges_no_less_than_the_reply_that_a_wrapper_returns(server):
    class Screened:
        """Asks one of our providers first, and then a service of its own."""

        client = provider("openai-chat", server.url)

        async def complete(self, request):
            await self.client.complete(request)
            return said("ok", usage=MILLION)

    server.add("safe")
    budget = Budget(Screened(), usd=100, prices={"m": (2, 2)})
    await cost(budget)
    assert (budget.spent.tokens, budget.spent.usd) == (1_000_015, 2.00003)


@pytest.mark.parametrize(
    ("name", "model", "params", "served", "expected"),
    [
        ("openai-responses", "gpt-5.5", {}, None, 0.08),
        ("openai-responses", "gpt-5.5", {}, "priority", 0.20),
        ("openai-chat", "gpt-5.5", {}, "priority", 0.20),
        ("openai-chat", "gpt-5.5", {"service_tier": "flex"}, "flex", 0.04),
        ("openai-chat", "gpt-5.5", {"service_tier": "flex"}, None, 0.08),
        ("openai-chat", "gpt-5.5", {"service_tier": "priority"}, None, 0.20),
        ("openai-chat", "gpt-5.5", {"service_tier": "priority"}, "default", 0.08),
        ("anthropic", "claude-opus-5", {"speed": "fast"}, "fast", 0.15),
        ("anthropic", "claude-opus-5", {"speed": "fast"}, "standard", 0.075),
    ],
)
async def test_a_call_is_priced_at_the_tier_that_served_it(
    server, streamed, name, model, params, served, expected
):
    server.add(replace(said("ok", usage=Usage(10_000, 1000)), tier=served))
    budget = Budget(provider(name, server.url, model=model, params=params), usd=100)
    await budget.complete(ask(sink=Heard() if streamed else None))
    assert budget.spent.usd == pytest.approx(expected)


async def test_a_call_is_reserved_for_at_the_tier_that_it_asks_for():
    budget = Budget(ScriptedClient(), usd=0.05)
    with pytest.raises(BudgetError, match=r"needs about 0\.075"):
        await budget.complete(ask(model="gpt-5.5", max_tokens=1000, params={"service_tier": "priority"}))


@pytest.mark.parametrize("prices", [None, {"gpt-5.5": (5, 30), "claude-opus-5": (5, 25)}])
@pytest.mark.parametrize(("name", "model"), [("openai-responses", "gpt-5.5"), ("anthropic", "claude-opus-5")])
async def test_a_vendor_s_web_searches_are_charged(server, name, model, prices):
    server.add(said("ok", usage=Usage(1000, web_searches=3)))
    assert await cost(provider(name, server.url, model=model, prices=prices)) == pytest.approx(0.005 + 0.03)


@pytest.mark.parametrize(
    "counts",
    [
        {"completion_tokens": 9, "total_tokens": 135, "completion_tokens_details": {"reasoning_tokens": 94}},
        {"completion_tokens": 9, "total_tokens": 135},
        {"completion_tokens": 9, "completion_tokens_details": {"reasoning_tokens": 94}},
        {
            "completion_tokens": 103,
            "total_tokens": 135,
            "completion_tokens_details": {"reasoning_tokens": 94},
        },
    ],
)
async def test_thinking_is_output_whether_or_not_the_server_counts_it_so(server, counts):
    server.add(
        json_body({"choices": [{"message": {"content": "ok"}}], "usage": {"prompt_tokens": 32} | counts})
    )
    reply = await provider("openai-chat", server.url).complete(ask())
    assert reply.usage == Usage(32, 103, reasoning_tokens=94)


async def test_anthropic_s_extra_iterations_are_counted(server):
    steps = [{"input_tokens": 900, "output_tokens": 80}, {"input_tokens": 100, "output_tokens": 7}]
    server.add(json_body({"content": [], "usage": steps[1] | {"iterations": steps}}))
    assert (await provider("anthropic", server.url).complete(ask())).usage == Usage(1000, 87)


def test_each_hosted_model_in_the_manual_has_a_price():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*.py")]
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    models = set(re.findall(r"\b(?:gpt|claude)-[a-z\d.-]*[a-z\d]", text))
    assert len(models) >= 3
    assert all(published(model, input_tokens=1000) > 0 for model in models)


IMAGE_MODEL = "gemini-3-pro-image-preview"
ONE_IMAGE = Usage(10, 1200, image_tokens=1120)


@pytest.mark.parametrize(
    ("name", "model"), [("gemini", IMAGE_MODEL), ("openai-chat", f"google/{IMAGE_MODEL}")]
)
async def test_a_generated_image_has_its_own_price(server, name, model, streamed):
    server.add(said("Here.", usage=ONE_IMAGE))
    async with Budget(provider(name, server.url, model=model), usd=10) as budget:
        agent = asking(budget)
        await agent.respond(stream=[].append if streamed else None)
    expected = published(IMAGE_MODEL, input_tokens=10, output_tokens=1200, output_image_tokens=1120)
    assert expected > 5 * published(IMAGE_MODEL, input_tokens=10, output_tokens=1200)
    assert agent.last_turn.usd == pytest.approx(expected) == budget.spent.usd
    assert Usage.from_dict(agent.last_turn.usage.to_dict()) == ONE_IMAGE


@pytest.mark.parametrize(("image_output", "expected"), [(None, 1200 * 10), (100, 80 * 10 + 1120 * 100)])
async def test_a_given_price_may_have_one_for_images(server, image_output, expected):
    server.add(said("Here.", usage=ONE_IMAGE))
    prices = {"m": Price(input=0, output=10, image_output=image_output)}
    assert await cost(provider("gemini", server.url, prices=prices)) == pytest.approx(expected / 1e6)


@pytest.mark.parametrize("model", [IMAGE_MODEL, f"google/{IMAGE_MODEL}"])
async def test_a_budget_is_not_passed_by_a_reply_that_is_all_images(server, model):
    def draw(_request):
        limit = server.requests[-1].body["max_tokens"]
        return said("Here.", usage=Usage(5, limit, image_tokens=limit))

    server.add(draw)
    async with Budget(connect(f"openrouter:{model}", base_url=server.url), usd=0.3) as budget:
        await budget.complete(ask())
    assert 0.29 < budget.spent.usd <= 0.3


async def test_an_attempt_that_was_cut_may_have_been_drawing(server):
    server.add(Fault.reset())
    async with Budget(provider("gemini", server.url, model=IMAGE_MODEL), usd=10) as budget:
        with pytest.raises(TransientError):
            await budget.complete(ask(max_tokens=2000))
    assert budget.spent.usd > published(IMAGE_MODEL, output_tokens=2000, output_image_tokens=2000)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"cost": {"request_cost": 0.005, "total_cost": 0.006}}, 0.006),
        ({"cost_in_usd_ticks": 25 * 10**9}, 2.5),
        ({"cost": {"request_cost": 0.005}}, None),
        ({"cost_in_usd_ticks": -1}, None),
        ({"cost": 10**400}, None),
    ],
)
async def test_the_cost_that_perplexity_or_xai_reports_is_read(server, fields, expected):
    server.add(completion(fields, content="ok"), response(output_text("ok"), usage=fields))
    for name in ("openai-chat", "openai-responses"):
        assert (await provider(name, server.url).complete(ask())).reported_usd == expected


@pytest.mark.slow
def test_the_quick_price_of_a_short_call_is_the_listed_one_for_every_model():
    chance, when, quick = random.Random(3), 1_790_000_040.0, 0
    names = {
        model.id for each in genai_prices.data_snapshot.get_snapshot().providers for model in each.models
    }
    for model in sorted(names):
        tier = chance.choice([None, None, "batch", "priority"])
        quick += prices._short_call_price(model, None, tier, when) is not None
        tokens = chance.choice([1, 700, 14_000])
        usage = Usage(tokens, chance.randrange(tokens), cache_read_tokens=chance.randrange(tokens))
        listed = prices._look_up(usage, model, None, tier, when)
        assert prices._published(usage, model, None, tier, when) == pytest.approx(listed, abs=1e-13), model
    assert quick > 100
