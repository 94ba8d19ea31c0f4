"""One bad line, answer or write never fails a batch that is paid for, and a full queue only delays one."""

import asyncio
import itertools
import json
import logging
import sys
import time

import pytest

from agency import (
    AgencyError,
    Agent,
    Batched,
    Budget,
    ContextOverflowError,
    RequestError,
    TransientError,
    each,
)
from agency._storage.database import Database
from agency.providers._batch_apis.openai import OpenAIBatches
from agency.testing import FakeServer, Fault, _batch_server
from agency.wrappers.batched import room

from support.batches import Gate, ask_all, batched, echo, on_both_apis, question
from support.helpers import LONG, json_body, provider, skip_ahead, until

PAGE = Fault.raw(b"<html>\n<p>Please wait.</p>\n</html>", content_type="text/html")
ANSWERS = ["re: a", "re: b", "re: c"]


def quick(name, server, *, lines=None, **arguments):
    """A client whose batch goes as soon as it has this many lines, or else without gathering."""
    client = batched(name, server, gather=LONG if lines else 0, **arguments)
    if lines:
        open_batches = client._provider._open_batches

        def open_small_batches():
            api = open_batches()
            api.max_lines = lines
            return api

        client._provider._open_batches = open_small_batches
    return client


def change_results(monkeypatch, change):
    """Have the server pass the lines of each file of results through a function. The last call's is first."""
    original = _batch_server.result_lines

    def changed(*arguments, **options):
        lines = list(original(*arguments, **options))
        return change(lines) if lines else []

    monkeypatch.setattr(_batch_server, "result_lines", changed)


def with_fields(line, **fields):
    return json.dumps(json.loads(line) | fields).encode() + b"\n"


def nested(line, depth):
    return line.replace(b'"re: c"', b"[" * depth + b"]" * depth)


SPOILED = {
    "not JSON": lambda line: b"oops\n",
    "not UTF-8": lambda line: line.replace(b"re: c", b"\xff"),
    "not an object": lambda line: b"[1]\n",
    "no id": lambda line: line.replace(b"custom_id", b"name"),
    "unknown id": lambda line: with_fields(line, custom_id="other"),
    "list as id": lambda line: with_fields(line, custom_id=[]),
    "no result": lambda line: with_fields(line, result=None, response=7),
    "odd status": lambda line: with_fields(line, result={}, response={"status_code": "x"}, error="No."),
    "no reply": lambda line: with_fields(
        line, result={"type": "succeeded", "message": 1}, response={"body": 1}
    ),
    "too deep": lambda line: nested(line, 100_000),
    "absent": lambda line: b"",
}


@on_both_apis
@pytest.mark.parametrize("kind", SPOILED)
async def test_a_line_that_cannot_be_read_fails_only_its_call_and_counts_as_paid(name, kind, monkeypatch):
    change_results(monkeypatch, lambda lines: [SPOILED[kind](lines[0]), *lines[1:]])
    with FakeServer(default=echo) as server:
        async with quick(name, server, lines=3) as client:
            *answers, error = await ask_all(client, *"abc")
    assert (answers, server.batches) == (ANSWERS[:2], [3])
    assert isinstance(error, AgencyError)
    assert error.billable


@on_both_apis
async def test_no_depth_near_pythons_own_limit_raises_a_recursion_error(name, monkeypatch):
    depths = range(sys.getrecursionlimit() - 100, sys.getrecursionlimit(), 2)
    change_results(monkeypatch, lambda lines: list(map(nested, lines, depths)))
    with FakeServer(default=echo) as server:
        async with quick(name, server, lines=len(depths)) as client:
            errors = await ask_all(client, *"c" * len(depths))
    assert {type(error) for error in errors} == {TransientError}


async def test_a_batch_whose_only_line_cannot_be_read_ends(monkeypatch):
    change_results(monkeypatch, lambda lines: [nested(lines[0], 100_000)])
    with FakeServer(echo, "fine") as server:
        async with quick("anthropic", server) as client:
            assert [type(error) for error in await ask_all(client, "c")] == [TransientError]
            assert await ask_all(client, "c") == ["fine"]


@on_both_apis
async def test_stray_and_repeated_lines_harm_no_call_of_a_batch_that_had_to_be_found(name, monkeypatch):
    def add_lines(lines):
        failed = with_fields(lines[0], result={"type": "expired"}, error={"code": "batch_expired"})
        again = lines[1].replace(b"re: b", b"again")
        return [b"oops\n", with_fields(lines[0], custom_id="other"), failed, *lines, again, failed]

    change_results(monkeypatch, add_lines)
    with FakeServer(default=echo) as server:
        server.fail_batch_call("create", Fault.reset())
        async with quick(name, server, lines=3) as client:
            assert await ask_all(client, *"abc") == ANSWERS
    assert server.batches == [3]


@pytest.mark.parametrize("end", [0, 40, "a line", -20])
async def test_a_download_that_is_cut_with_no_error_is_made_again(end, monkeypatch):
    ends = iter([end])

    def cut_once(lines):
        end = next(ends, None)
        return lines[:1] if end == "a line" else [b"".join(lines)[:end]]

    change_results(monkeypatch, cut_once)
    with FakeServer(default=echo) as server:
        async with quick("anthropic", server, lines=3) as client:
            assert await ask_all(client, *"abc") == ANSWERS
    assert server.batches == [3]


@on_both_apis
@pytest.mark.parametrize("call", ["status", "list", "results"])
async def test_refusals_and_error_pages_about_a_paid_batch_are_waited_out(name, call):
    with FakeServer(default=echo) as server:
        if call == "list":
            server.fail_batch_call("create", Fault.reset())
        server.fail_batch_call(
            call, *[Fault.status(404)] * 12, *[PAGE] * 4, Fault.status(400), Fault.status(502)
        )
        async with quick(name, server, lines=3) as client:
            assert await ask_all(client, *"abc") == ANSWERS
    assert server.batches == [3]


@on_both_apis
async def test_an_error_page_while_sending_is_not_taken_for_a_host_without_batches(name):
    with FakeServer(default=echo) as server:
        server.fail_batch_call("upload", PAGE)
        server.fail_batch_call("create", PAGE)
        async with quick(name, server, lines=3) as client:
            assert await ask_all(client, *"abc") == ANSWERS
    assert server.batches == [3]


async def test_the_first_look_at_a_new_batch_comes_after_a_pause(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "agency")
    monkeypatch.setattr(OpenAIBatches, "least_poll", LONG)
    with FakeServer("ok") as server:
        async with Batched(provider("openai-chat", server.url), gather=0, poll=LONG) as client:
            asked = asyncio.create_task(ask_all(client, "a"))
            await until(lambda: "sent, with 1" in caplog.text)
            await asyncio.sleep(0.2)
            assert "of 1 done" not in caplog.text
            skip_ahead(LONG)
            assert await asked == ["ok"]


async def test_a_lost_error_file_fails_only_the_calls_in_it(monkeypatch):
    original = _batch_server.BatchServer._end

    def end(self, batch, status):
        original(self, batch, status)
        batch.files["error_file_id"] = "file-lost"

    monkeypatch.setattr(_batch_server.BatchServer, "_end", end)
    monkeypatch.setattr("agency.wrappers.batched.jobs._LONGEST_REFUSAL", -1)
    with FakeServer(echo, echo, Fault.status(400)) as server:
        async with quick("openai-chat", server, lines=3) as client:
            *answers, error = await ask_all(client, *"abc")
    assert (answers, isinstance(error, RequestError), error.billable) == (ANSWERS[:2], True, True)


@on_both_apis
async def test_a_batch_that_is_too_old_for_the_vendor_to_have_is_sent_again(name, tmp_path):
    with FakeServer(default=echo) as server:
        server.fail_batch_call("status", Fault.status(401))
        async with quick(name, server, store=tmp_path / "b.db") as client:
            await ask_all(client, "a")
            await client._store._database.execute("UPDATE batches SET time = ?", time.time() - 40 * 86_400)
        server.fail_batch_call("results", Fault.status(404))
        async with quick(name, server, store=tmp_path / "b.db") as client:
            assert await ask_all(client, "a") == ["re: a"]
    assert server.batches == [1, 1]


@pytest.mark.parametrize(
    ("name", "call", "fault"),
    [
        ("openai-chat", "upload", Fault.status(404)),
        ("openai-chat", "create", json_body({"batch_id": "b"})),
        ("anthropic", "create", Fault.status(405)),
    ],
)
async def test_a_host_without_this_batch_api_stops_a_job_at_its_first_batch(name, call, fault, server):
    server.fail_batch_call(call, fault, fault)
    async with quick(name, server) as client:
        with pytest.raises(RequestError, match=r"no batches of this shape|as a batch API") as caught:
            async with each(Agent("a", client=client), range(50), concurrency=1) as results:
                await anext(results)
    assert (len(server._batches.faults[call]), caught.value.billable) == (1, False)


class FailingStore:
    """Fails the work on the batch store that has this number, from 0, and with `lasts` all that follows."""

    def __init__(self, monkeypatch, first, *, lasts):
        self.has_failed, self.is_mended = False, False
        numbers, original = itertools.count(), Database.run

        async def submit(database, work):
            number = next(numbers)
            if not self.is_mended and (number == first or (lasts and number > first)):
                self.has_failed = True
                raise AgencyError("Cannot use the database: disk I/O error.")
            return await original(database, work)

        monkeypatch.setattr(Database, "run", submit)


@pytest.mark.slow
@on_both_apis
@pytest.mark.parametrize("lasts", [False, True])
async def test_a_store_that_fails_at_any_step_never_has_a_call_paid_twice(name, lasts, tmp_path, monkeypatch):
    for first in itertools.count():
        with FakeServer(default=echo) as server, monkeypatch.context() as patch:
            store = FailingStore(patch, first, lasts=lasts)
            inner = batched(name, server, gather=0, store=tmp_path / f"{first}.db")
            async with Budget(inner, tokens=10**6) as budget:
                [answer] = await ask_all(budget, "a")
                assert bool(budget.spent.tokens) == bool(server.batches), first
                store.is_mended = True
                if isinstance(answer, AgencyError):
                    assert lasts or not server.batches, first
                    [answer] = await ask_all(budget, "a")
        assert (answer, server.batches) == ("re: a", [1]), first
        if not store.has_failed:
            break
    assert first > 8


class Queue:
    """Has a server refuse a batch that would bring the lines under way above `limit`.

    OpenAI fails the batch after it has given it an id. With `at_once`, `create` is refused, as on Azure.
    """

    def __init__(self, server, limit, *, at_once):
        self.limit, self.refused, self._at_once = limit, [], at_once
        self.error = {"code": "token_limit_exceeded", "message": "Full."}
        self._batches = server._batches
        self._create, server._batches._create = server._batches._create, self.create

    def create(self, *arguments):
        batch = self._create(*arguments)
        if sum(len(each.lines) for each in self._batches.batches if not each.ended) > self.limit:
            self.refused.append(len(batch.lines))
            self._batches._work[batch.id].cancel()
            batch.status = "failed"
            batch.request["errors"] = {"data": [self.error]}
            if self._at_once:
                raise _batch_server._Refused(400, "{code}: {message}".format(**self.error))
        return batch


on_both_refusals = pytest.mark.parametrize("at_once", [False, True])


@on_both_refusals
async def test_a_batch_that_is_larger_than_the_queue_goes_in_parts(at_once, tmp_path):
    texts = [f"{number:02}" for number in range(16)]
    with FakeServer(default=echo) as server:
        queue = Queue(server, 5, at_once=at_once)
        async with Budget(
            batched("openai-chat", server, gather=0.05, store=tmp_path / "b.db"), tokens=10**7
        ) as budget:
            assert await ask_all(budget, *texts) == [f"re: {text}" for text in texts]
        async with batched("openai-chat", server, gather=0.05, store=tmp_path / "b.db") as later:
            assert await ask_all(later, *texts) == [f"re: {text}" for text in texts]
    assert sorted(map(question, server.requests)) == texts
    assert (budget.spent.calls, budget.spent.tokens) == (16, 16 * 15)
    assert sum(queue.refused) <= 4 * 16


@pytest.mark.slow
@on_both_refusals
async def test_a_refused_batch_is_not_tried_again_while_one_of_ours_runs(at_once):
    with FakeServer(gate := Gate(), default=echo) as server:
        queue = Queue(server, 2, at_once=at_once)
        async with batched("openai-chat", server) as client:
            first = asyncio.create_task(ask_all(client, "a"))
            await until(lambda: server.requests)
            second = asyncio.create_task(ask_all(client, "b", "c"))
            await until(lambda: queue.refused)
            await asyncio.sleep(0.6)
            gate.event.set()
            assert await first + await second == ANSWERS
    assert (queue.refused, server.batches[-1]) == ([2], 2)


async def test_batches_soon_grow_again_when_another_program_has_left_the_queue():
    with FakeServer(default="ok") as server:
        queue = Queue(server, 0, at_once=True)
        async with batched("openai-chat", server, gather=0.05) as client:
            asked = asyncio.create_task(ask_all(client, *["a"] * 64))
            await until(lambda: 1 in queue.refused)
            queue.limit = 64
            assert await asked == ["ok"] * 64
    assert len(server.batches) - len(queue.refused) <= 4


@on_both_refusals
async def test_calls_fail_at_no_cost_if_the_queue_stays_full(at_once, monkeypatch, server):
    monkeypatch.setattr(room, "_MOST_REFUSALS", 3)
    queue = Queue(server, 0, at_once=at_once)
    async with Budget(batched("openai-chat", server, gather=0.05), tokens=10**7) as budget:
        errors = await ask_all(budget, *"abcdefgh")
    assert [(type(error), "stayed full" in str(error)) for error in errors] == [(TransientError, True)] * 8
    assert (len(queue.refused), budget.spent.tokens) == (3, 0)


@on_both_refusals
async def test_cancelling_reaches_the_calls_that_wait_for_room(at_once, server):
    queue = Queue(server, 0, at_once=at_once)
    async with batched("openai-chat", server, gather=0.05) as client:
        asked = asyncio.create_task(ask_all(client, *"abcd"))
        await until(lambda: len(queue.refused) > 1)
        await client.cancel()
        assert [type(error) for error in await asked] == [RequestError] * 4


async def test_a_stored_line_whose_batch_the_queue_refused_is_sent_again(tmp_path):
    with FakeServer(default=echo) as server:
        queue = Queue(server, 0, at_once=False)
        server.fail_batch_call("status", Fault.status(401))
        async with batched("openai-chat", server, gather=0.05, store=tmp_path / "b.db") as client:
            await ask_all(client, "a")
        queue.limit = 1
        async with batched("openai-chat", server, gather=0.05, store=tmp_path / "b.db") as client:
            assert await ask_all(client, "a") == ["re: a"]


@on_both_apis
async def test_a_batch_that_keeps_getting_a_429_waits_for_room(name):
    with FakeServer(default=echo) as server:
        server.fail_batch_call("create", *[Fault.status(429)] * 12)
        async with quick(name, server) as client:
            assert await ask_all(client, "a") == ["re: a"]
    assert server.batches == [1]


async def test_a_batch_waits_for_room_at_openais_limit_on_queued_requests():
    with FakeServer(default=echo) as server:
        queue = Queue(server, 0, at_once=False)
        queue.error = {"code": "other", "message": "Enqueued request limit reached for m."}
        async with quick("openai-chat", server) as client:
            asked = asyncio.create_task(ask_all(client, "a"))
            await until(lambda: queue.refused)
            queue.limit = 1
            assert await asked == ["re: a"]


@on_both_refusals
@pytest.mark.parametrize("words", ["Limit: 2,000 enqueued tokens.", "the configured limit of 2K for 'm'."])
async def test_a_call_that_is_larger_than_the_whole_queue_fails_at_its_first_refusal(at_once, words):
    with FakeServer(default="ok") as server:
        queue = Queue(server, 0, at_once=at_once)
        queue.error["message"] = words
        async with Budget(quick("openai-chat", server), tokens=10**7) as budget:
            [error] = await ask_all(budget, "word " * 5000)
            assert (type(error), queue.refused, budget.spent.tokens) == (ContextOverflowError, [1], 0)
            smaller = asyncio.create_task(ask_all(budget, "word " * 500))
            await until(lambda: len(queue.refused) > 2)
            queue.limit = 1
            assert await smaller == ["ok"]


@on_both_apis
@pytest.mark.parametrize("call", ["status", "cancel"])
async def test_cancelling_waits_out_a_passing_404(name, call, tmp_path):
    with FakeServer(Fault.stall()) as server:
        server.fail_batch_call("status", Fault.status(401))
        async with quick(name, server, store=tmp_path / "b.db") as client:
            await ask_all(client, "a")
            server.fail_batch_call(call, *[Fault.status(404)] * 7)
            await client.cancel()
    assert [batch.status for batch in server._batches.batches] == ["cancelled"]


async def test_cancelling_reaches_a_batch_that_is_being_uploaded(monkeypatch):
    uploading, go_on, upload = asyncio.Event(), asyncio.Event(), OpenAIBatches.upload

    async def slow_upload(*arguments):
        uploading.set()
        await go_on.wait()
        return await upload(*arguments)

    monkeypatch.setattr(OpenAIBatches, "upload", slow_upload)
    with FakeServer(Fault.stall()) as server:
        async with quick("openai-chat", server) as client:
            asked = asyncio.create_task(ask_all(client, "a"))
            await uploading.wait()
            cancelling = asyncio.create_task(client.cancel())
            await asyncio.wait([cancelling], timeout=0.05)
            go_on.set()
            await cancelling
            assert [batch.status for batch in server._batches.batches] == ["cancelled"]
            assert [type(error) for error in await asked] == [RequestError]
