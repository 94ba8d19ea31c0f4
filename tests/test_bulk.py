import asyncio
import itertools

import pandas
import pydantic
import pytest

from agency import (
    Agent,
    Attachment,
    AuthError,
    Batched,
    BillingError,
    Budget,
    BudgetError,
    OutputError,
    RequestError,
    each,
)
from agency.testing import FakeServer, ScriptedClient

from support.helpers import forever, provider, said, texts, until


def echo(request):
    return request.messages[-1].text


async def collect(*arguments, **options):
    async with each(*arguments, **options) as results:
        return [result async for result in results]


async def slowly(items):
    for item in items:
        await asyncio.sleep(0)
        yield item


@pytest.mark.parametrize("source", [list, iter, slowly])
async def test_each_item_is_answered_on_a_fork(source):
    agent = Agent("a", client=ScriptedClient(default=echo))
    agent.system("Repeat.")
    results = await collect(agent, source(range(100, 300)), output=int, temperature=0.5)
    assert sorted((r.index, r.item, r.value, r.error) for r in results) == [
        (n, 100 + n, 100 + n, None) for n in range(200)
    ]
    assert {len(result.turn.calls) for result in results} == {1}
    assert {(len(r.messages), r.temperature) for r in agent.config.client.requests} == {(2, 0.5)}
    assert texts(agent.messages) == ["Repeat."]
    assert await collect(agent, source([])) == []


async def test_results_come_as_they_finish_even_while_the_source_waits():
    release = asyncio.Event()

    async def step(request):
        if echo(request) == "slow":
            await release.wait()
        return echo(request)

    async def source():
        yield "slow"
        yield "quick"
        await release.wait()

    async with each(Agent("a", client=ScriptedClient(default=step)), source()) as results:
        assert (await anext(results)).value == "quick"
        release.set()
        assert [result.value async for result in results] == ["slow"]


async def test_an_endless_source_is_read_no_faster_than_the_results_and_leaving_cancels_the_rest():
    numbers, tasks = itertools.count(), asyncio.all_tasks()
    client = ScriptedClient("a", "b", "c", default=forever)
    async with each(Agent("a", client=client), numbers, concurrency=5) as results:
        await until(lambda: len(client.requests) == 5)
        await anext(results)
        await until(lambda: len(client.requests) == 6)
        await asyncio.sleep(0.02)
    assert next(numbers) == 6
    assert asyncio.all_tasks() == tasks


async def test_a_failure_of_a_turn_or_a_prompt_stops_no_other_item():
    async def prompt(item):
        return ["Look.", Attachment(b"\x89PNG", "image/png")] if item == 3 else {0: "a", 1: "b", 2: 7}[item]

    client = ScriptedClient(RequestError("no"), default=echo)
    results = sorted(await collect(Agent("a", client=client), range(5), prompt=prompt), key=lambda r: r.index)
    assert [result.value or type(result.error) for result in results] == [
        RequestError,
        "b",
        TypeError,
        "Look.",
        KeyError,
    ]
    assert [len(result.turn.calls) for result in results] == [1, 1, 0, 1, 0]
    assert len(client.requests[-1].messages[-1].attachments) == 1


async def await_cancelled():
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    await future


async def test_a_prompt_that_awaits_something_cancelled_fails_only_its_item():
    async def prompt(item):
        return await await_cancelled() if item == "b" else item

    results = await collect(Agent("a", client=ScriptedClient(default=echo)), [*"abc"], prompt=prompt)
    assert {result.value or type(result.error) for result in results} == {"a", RuntimeError, "c"}


async def test_a_source_that_awaits_something_cancelled_does_not_pass_for_finished():
    async def source():
        yield "a"
        await await_cancelled()

    async with each(Agent("a", client=ScriptedClient(default=echo)), source()) as results:
        assert (await anext(results)).value == "a"
        with pytest.raises(RuntimeError, match="cancelled"):
            await anext(results)


@pytest.mark.parametrize("error", [AuthError, BillingError, BudgetError])
async def test_an_error_that_every_item_would_meet_is_raised_after_what_was_paid_for(error):
    async def slow(request):
        await asyncio.sleep(0.02)
        return "paid"

    client, values = ScriptedClient(slow, error("stop")), []
    async with each(Agent("a", client=client), range(100), concurrency=2) as results:
        values.append((await anext(results)).value)
        with pytest.raises(error):
            await anext(results)
    assert (values, len(client.requests)) == (["paid"], 2)


async def test_a_failing_source_or_a_spent_budget_loses_no_result():
    def source():
        yield from "abc"
        raise OSError("The disk failed.")

    script = ScriptedClient(default=echo)
    for client, items, error in (
        (script, source(), OSError),
        (Budget(script, calls=3), [*"abcdef"], BudgetError),
    ):
        async with each(Agent("a", client=client), items) as results:
            assert sorted([(await anext(results)).value for _ in range(3)]) == ["a", "b", "c"]
            with pytest.raises(error):
                await anext(results)


async def test_the_default_concurrency_is_64_or_a_large_batch():
    client = ScriptedClient(default=forever)
    async with each(Agent("a", client=client), range(1000)):
        await until(lambda: len(client.requests) >= 64)
        await asyncio.sleep(0.02)
    assert len(client.requests) == 64
    with FakeServer(default="ok") as server:
        async with Budget(
            Batched(provider("anthropic", server.url), gather=1, poll=0.01), calls=200
        ) as stack:
            assert len(await collect(Agent("a", client=client), range(200), client=stack)) == 200
    assert max(server.batches) > 64


@pytest.mark.parametrize(
    ("items", "options", "problem"),
    [
        ("text", {}, "iterable of items"),
        ([], {"concurrency": 0}, "concurrency"),
        ([], {"prompt": "Say {x}"}, "prompt must be a function"),
        ([], {"temprature": 1}, "Unknown option"),
        ([], {"output": {"type": "nonsense"}}, "not a valid JSON Schema"),
    ],
)
def test_wrong_arguments_are_refused_at_once(items, options, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        each(Agent("a", client=ScriptedClient()), items, **options)


async def asked_by(items, **options):
    results = await collect(Agent("a", client=ScriptedClient(default=echo)), items, concurrency=1, **options)
    return [result.error or result.value for result in results]


async def test_a_pandas_frame_gives_its_rows():
    frame = pandas.DataFrame({"id": [1, 2], "the text": ["é" * 99, None], "score": [0.5, None]})
    assert await asked_by(frame) == [
        f'{{"id": 1, "the text": "{"é" * 99}", "score": 0.5}}',
        '{"id": 2, "the text": null, "score": null}',
    ]
    assert await asked_by(frame[1:], prompt=lambda row: str(list(row))) == ["['id', 'the text', 'score']"]
    assert await asked_by(frame.set_index("id")[1:]) == await asked_by(frame[1:])
    assert await asked_by(pandas.DataFrame({"a": [1]}, index=["Oslo"])) == ['{"index": "Oslo", "a": 1}']
    assert await asked_by(frame["id"]) == ["1", "2"]
    for column in (frame["the text"], frame["the text"].astype("string")):
        assert [type(answer) for answer in await asked_by(column)] == [str, ValueError]
    assert [type(error) for error in await asked_by(frame.iterrows())] == [TypeError] * 2
    assert [type(error) for error in await asked_by(frame.to_numpy())] == [TypeError] * 2
    with pytest.raises(ValueError, match="two columns named 'id'"):
        await asked_by(frame[["id", "id"]])


async def test_a_polars_frame_gives_its_rows():
    class DataFrame:
        __module__ = "polars.dataframe.frame"

        def iter_rows(self, *, named):
            return iter([{"a": 1} if named else (1,)])

    assert await asked_by(DataFrame()) == ['{"a": 1}']


class Review(pydantic.BaseModel):
    text: str


class OtherTable:
    columns = ("a", "b")

    def __iter__(self):
        return iter(self.columns)


@pytest.mark.parametrize("items", [{"a": "A review."}, Review(text="a"), OtherTable(), bytearray(b"a")])
async def test_what_a_loop_would_take_apart_is_refused(items):
    with pytest.raises(TypeError, match=type(items).__name__):
        await asked_by(items)


async def test_an_item_that_is_an_attachment_is_attached():
    client, file = ScriptedClient(default="Seen."), Attachment(b"%PDF-1", "application/pdf")
    await collect(Agent("a", client=client), [file, ("Read.", file)], concurrency=1)
    sent = [request.messages[-1] for request in client.requests]
    assert [(message.text, message.attachments) for message in sent] == [("", (file,)), ("Read.", (file,))]


@pytest.mark.parametrize("finish", ["length", "refusal"])
async def test_a_cut_or_filtered_reply_is_an_error_with_its_text(finish):
    [result] = await collect(
        Agent("a", client=ScriptedClient(said("The dose is 1", finish=finish))), ["Dose?"]
    )
    assert (result.value, type(result.error), result.error.text) == (None, OutputError, "The dose is 1")


async def test_a_result_has_its_messages_also_if_it_failed():
    def answer(request):
        return RequestError("no") if request.messages[-1].text == "bad" else "fine"

    agent = Agent("a", client=ScriptedClient(default=answer))
    agent.system("Be brief.")
    async with each(agent, ["good", "bad"]) as results:
        found = {result.item: [m.text for m in result.messages] async for result in results}
    assert found == {"good": ["Be brief.", "good", "fine"], "bad": ["Be brief.", "bad"]}
