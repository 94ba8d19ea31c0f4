"""agency map --temporal and agency worker, against a real Temporal server."""

import asyncio
import csv
import json
import signal
import threading
import time
import uuid
from collections import Counter
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import pytest
from temporalio.client import Client, WorkflowExecutionStatus, WorkflowHistory
from temporalio.worker import Replayer

from agency import AgencyError, AuthError, BudgetError, Log, RequestError
from agency.cli import _map, _worker
from agency.cli._main import make_parser
from agency.cli._map import remote
from agency.cli._map.workflow import MapRows
from agency.tables._sent import SentRows
from agency.testing import FakeServer, Fault

from support.helpers import PATIENCE, ROOT, free_port, said, started, until

pytestmark = pytest.mark.integration


def question(received):
    content = received.body["messages"][-1]["content"]
    return content if isinstance(content, str) else "a file"


def write_input(texts):
    with open("in.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["text"], *([text] for text in texts)])


def output():
    path = Path("out.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def values():
    return [row.get("value") for row in output()]


def all_rows_are_sent():
    """While it sends, the command notes more workflows than any test has."""
    sent = Path(".out.jsonl.workflows.json")
    return sent.exists() and json.loads(sent.read_text())["end"] < 50


class Fleet:
    """The commands of one task queue. The model repeats its question, unless `answer` is replaced."""

    def __init__(self, address):
        self.address, self.queue = address, uuid.uuid4().hex
        self.answer = question
        self.server = FakeServer(default=lambda received: self.answer(received))

    def map_words(self, *flags, source="in.csv", prompt="{{ text }}"):
        return ["map", source, "--prompt", prompt, "--out", "out.jsonl", *self._where(), *flags]

    def worker_words(self, *flags):
        return [
            "worker",
            "--model",
            "openai:gpt-6-luna",
            "--base-url",
            self.server.url,
            *self._where(),
            *flags,
        ]

    async def map(self, *flags, **names):
        return await _map.run(make_parser().parse_args(self.map_words(*flags, **names)))

    async def send(self, *flags):
        """Start a job and leave it."""
        task = asyncio.create_task(self.map(*flags))
        await until(all_rows_are_sent)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    @asynccontextmanager
    async def worker(self, *flags):
        task = asyncio.create_task(_worker.run(make_parser().parse_args(self.worker_words(*flags))))
        try:
            yield
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    @property
    def asked(self):
        return Counter(map(question, self.server.requests))

    def _where(self):
        return ["--temporal", self.address, "--task-queue", self.queue]


@pytest.fixture
def fleet(temporal_address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_input("abc")
    made = Fleet(temporal_address)
    with made.server:
        yield made


async def test_a_worker_logs_each_row(fleet):
    async with fleet.worker("--log", "turns.db"):
        assert await fleet.map() == 0
    async with Log("turns.db") as log:
        calls = [call for turn in await log.turns() for call in await log.calls(turn.id)]
    assert sorted(call.reply.message.text for call in calls) == ["a", "b", "c"]


async def test_three_workers_finish_a_job_within_their_quota_though_one_and_the_command_are_killed(
    fleet, redis_url
):
    rows, limit, arrivals = [f"row {n}" for n in range(500)], 300, []
    write_input(rows)
    fleet.answer = lambda received: arrivals.append(time.monotonic()) or question(received)
    flags = [
        "--store",
        redis_url,
        "--rpm",
        str(limit),
        "--budget",
        "5",
        "--max-tokens",
        "9",
        "--concurrency",
        "20",
    ]
    with ExitStack() as stack:
        workers = [stack.enter_context(started(fleet.worker_words(*flags))) for _ in range(3)]
        began = time.monotonic()
        with started(fleet.map_words()):
            await until(lambda: all_rows_are_sent() and len(arrivals) > 100)
            workers[0].kill()
        await until(lambda: len(arrivals) > limit + 20, seconds=60 + PATIENCE)  # With no command attached.
        assert await fleet.map() == 0

    assert [(row["key"], row["value"]) for row in output()] == list(enumerate(rows, start=1))
    assert len(arrivals) - len(rows) <= 20  # Only what the dead worker had under way is asked again.
    assert arrivals[limit] - began > 60
    assert not Path(".out.jsonl.workflows.json").exists()
    client = await Client.connect(fleet.address)
    lengths = [run.history_length async for run in client.list_workflows(f"TaskQueue = '{fleet.queue}'")]
    assert (len(lengths), max(lengths) < 1000) == (5, True)


async def test_rows_have_a_schema_a_system_prompt_options_and_a_price_and_failures_are_asked_again(fleet):
    Path("schema.json").write_text('{"type": "object", "properties": {"z": {}, "a": {}}}')
    flags = [
        "--schema",
        "schema.json",
        "--system",
        "Be brief.",
        "--temperature",
        "0",
        "--model",
        "openai:gpt-6-luna",
    ]
    fleet.answer = lambda received: Fault.status(400) if question(received) == "b" else '{"z": 1, "a": 2}'
    async with fleet.worker("--temperature", "1", "--max-tokens", "7"):
        assert await fleet.map(*flags) == 3
        assert "Scripted failure" in output()[1]["error"]
        fleet.answer = lambda _: '{"z": 3, "a": 4}'
        assert await fleet.map(*flags) == 0
    assert json.dumps(values()) == '[{"z": 1, "a": 2}, {"z": 3, "a": 4}, {"z": 1, "a": 2}]'
    assert fleet.asked == {"a": 1, "b": 2, "c": 1}
    assert all(row["usd"] > 0 for row in output())
    body = fleet.server.requests[0].body
    assert (body["temperature"], body["max_tokens"]) == (0, 7)
    assert "Be brief." in body["messages"][0]["content"]


async def test_answers_find_their_rows_after_the_input_was_edited(fleet, capsys):
    await fleet.send()
    assert "No worker listens" in capsys.readouterr().err
    write_input(["new", "c", "a"])
    async with fleet.worker():
        assert await fleet.map() == 0
    assert (values(), set(fleet.asked.values())) == (["new", "c", "a"], {1})
    kept = [json.loads(line) for line in Path("out.old-1.jsonl").read_text().splitlines()]
    assert [row["key"] for row in kept if row["value"] == "b"] == [2]


async def test_rows_that_release_0_2_sent_find_their_places(fleet):
    write_input(["a", "b", "b", "c"])  # How release 0.2 read and numbered the input below.
    await fleet.send()
    sent = Path(".out.jsonl.workflows.json")
    sent.write_text(json.dumps(json.loads(sent.read_text()) | {"version": 1}))
    write_input(["a", "", "b", "b", " c"])
    async with fleet.worker():
        assert [await fleet.map(), await fleet.map()] == [0, 0]
    assert [(row["key"], row["value"]) for row in output()] == [(1, "a"), (3, "b"), (4, "b"), (5, "c")]
    assert (len(fleet.server.requests), output()[0]["model"]) == (4, "openai:gpt-6-luna")


async def test_a_cut_or_empty_answer_fails_its_row(fleet):
    answers = {"a": said("Half a", finish="length"), "b": " ", "c": "Whole."}
    fleet.answer = lambda received: answers[question(received)]
    async with fleet.worker():
        assert await fleet.map() == 3
    assert (values(), "Half a" in output()[0]["error"]) == ([None, None, "Whole."], True)


async def test_rows_under_way_are_not_paid_for_again_by_another_command(fleet):
    await fleet.send()
    with pytest.raises(ValueError, match="its prompt has changed"):
        await fleet.map(prompt="Say {{ text }}")
    plain = [*fleet.map_words()[:-4], "--model", "openai:m", "--base-url", fleet.server.url]
    for words in (plain, [*plain, "--cancel"]):
        with pytest.raises(ValueError, match="Add --temporal"):
            await _map.run(make_parser().parse_args(words))
    assert not fleet.asked


async def test_cancel_stops_the_rows_that_have_not_begun_and_keeps_the_one_under_way(fleet):
    async def held(received):
        await until(may_answer.is_set)
        return question(received)

    async def rows_left():
        runs = [await client.get_workflow_handle(id).describe() for id in workflow_ids]
        # A terminated workflow still lists its rows, though none of them can start.
        running = [run for run in runs if run.status == WorkflowExecutionStatus.RUNNING]
        return sum(len(run.raw_description.pending_activities) for run in running)

    may_answer, client = threading.Event(), await Client.connect(fleet.address)
    write_input(map(str, range(150)))
    fleet.answer = held
    await fleet.send()
    workflow_ids = SentRows(Path("out.jsonl")).ids()
    async with fleet.worker("--concurrency", "1"):
        await until(lambda: fleet.asked)
        async with asyncio.timeout(PATIENCE):
            while await rows_left() < 150:
                await asyncio.sleep(0.1)
            cancelling = asyncio.create_task(fleet.map("--cancel"))
            while await rows_left() > 1:
                await asyncio.sleep(0.1)
        await asyncio.sleep(3)  # A row that wrongly stopped at its next heartbeat would have done so by now.
        may_answer.set()
        assert await cancelling == 0
        assert values() == [*fleet.asked]
        await asyncio.sleep(2)
        assert len(fleet.asked) == 1
    async with fleet.worker():
        assert await fleet.map() == 0
    assert (values(), set(fleet.asked.values())) == (list(map(str, range(150))), {1})


async def test_cancel_stops_the_rows_that_wait_for_the_quota(fleet):
    await fleet.send()
    async with fleet.worker("--rpm", "1"):
        await until(lambda: fleet.asked)
        assert await fleet.map("--cancel") == 0
    assert (len(fleet.asked), values()) == (1, [*fleet.asked])


async def test_cancel_needs_no_worker_and_frees_the_output_for_another_queue_and_prompt(fleet):
    await fleet.send()
    with pytest.raises(ValueError, match="its task-queue has changed"):
        await fleet.map("--task-queue", "another")
    assert await fleet.map("--task-queue", "another", "--cancel") == 0
    async with fleet.worker():
        assert await fleet.map(prompt="{{ text }}!") == 0
    assert fleet.asked == {"a!": 1, "b!": 1, "c!": 1}


async def test_a_wait_that_may_not_end_is_explained(fleet, capsys, monkeypatch):
    monkeypatch.setattr(remote, "_QUIET_SECONDS", 0.2)
    write_input(["word " * 60_000])
    said = []

    def has_said(words):
        said.append(capsys.readouterr().err)
        return words in "".join(said)

    async with fleet.worker():
        job = asyncio.create_task(fleet.map("--store", "store.db"))
        await until(lambda: has_said("could not read its rows") and has_said("No answer has come"))
        job.cancel()
        await asyncio.gather(job, return_exceptions=True)
        assert await fleet.map("--cancel") == 0
        assert await fleet.map() == 0
    assert len(fleet.server.requests) == 1


async def test_cancel_gives_up_the_answers_that_the_store_has_lost(fleet):
    fleet.answer = lambda received: question(received) * (300_000 if question(received) == "b" else 1)
    await fleet.send()
    async with fleet.worker("--store", "lost.db"):
        await until(lambda: len(fleet.asked) == 3)
        with pytest.raises(AgencyError, match="lacks a payload"):
            await fleet.map("--store", "new.db")
        assert await fleet.map("--store", "new.db", "--cancel") == 0
    assert values() == ["a", "c"]


async def test_a_worker_refuses_a_wrong_option_at_once(fleet):
    with pytest.raises(ValueError, match="--temperature must be"):
        await _worker.run(make_parser().parse_args(fleet.worker_words("--temperature", "-1")))


async def test_a_shared_budget_stops_the_job_and_a_raised_one_lets_it_go_on(fleet, redis_url):
    write_input(map(str, range(120)))
    flags = ["--store", redis_url, "--max-tokens", "5", "--budget"]
    async with fleet.worker(*flags, "0.0001"), fleet.worker(*flags, "0.0001"):
        with pytest.raises(BudgetError):
            await fleet.map()
    assert 0 < len(output()) == len(fleet.asked) < 120
    # The fake server counts 10 input tokens for a row that is estimated at 5, so each call may pass its
    # reservation by $0.0000005.
    assert sum(row["usd"] for row in output()) <= 0.0001 + len(output()) * 0.0000005
    async with fleet.worker(*flags, "1"):
        assert await fleet.map() == 0
    assert (len(values()), set(fleet.asked.values())) == (120, {1})


async def test_a_bad_key_or_another_model_stops_the_job_at_once(fleet):
    write_input(map(str, range(300)))
    fleet.answer = lambda _: Fault.status(401)
    async with fleet.worker("--concurrency", "4"):
        with pytest.raises(AuthError):
            await fleet.map()
        with pytest.raises(RequestError, match="a worker has openai:gpt-6-luna"):
            await fleet.map("--model", "openai:other")
    assert len(fleet.server.requests) <= 4
    assert output() == []


@pytest.mark.filterwarnings("ignore:Sending a large body:ResourceWarning")
async def test_a_large_document_needs_the_store_which_is_emptied_afterwards(fleet, redis_url):
    import redis

    Path("papers").mkdir()
    Path("papers/big.pdf").write_bytes(b"%PDF" + bytes(10 * 2**20))
    Path("papers/empty.txt").touch()
    Path("papers/small.txt").write_text("Short.")
    async with fleet.worker("--store", redis_url):
        assert await fleet.map(source="papers", prompt="Read.") == 3
        assert "--store" in output()[0]["error"]
        assert await fleet.map("--store", redis_url, source="papers", prompt="Read.") == 3
    assert values() == ["a file", None, "Read.\n\nShort."]
    with redis.Redis.from_url(redis_url) as client:
        assert client.keys("agency:payloads:*") == []


async def test_a_large_answer_waits_for_a_command_with_the_store(fleet):
    fleet.answer = lambda received: question(received) * 300_000
    async with fleet.worker("--store", "store.db"):
        with pytest.raises(AgencyError, match="same --store"):
            await fleet.map()
        assert await fleet.map("--store", "store.db") == 0
    assert (values(), len(fleet.server.requests)) == ([text * 300_000 for text in "abc"], 3)


async def test_sigterm_lets_a_worker_finish_its_calls(fleet):
    async def held(received):
        await until(is_signalled.is_set)
        await asyncio.sleep(2)  # A worker that did not wait for its calls would have stopped by now.
        return question(received)

    is_signalled = threading.Event()
    fleet.answer = held
    await fleet.send()
    with started(fleet.worker_words()) as worker:
        await until(lambda: len(fleet.asked) == 3)
        worker.send_signal(signal.SIGTERM)
        is_signalled.set()
        assert await asyncio.to_thread(worker.wait, PATIENCE) == 0
    async with fleet.worker():
        assert await fleet.map() == 0
    assert (values(), len(fleet.server.requests)) == (list("abc"), 3)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--budget", "1"], "give --budget to agency worker"),
        (["--rpm", "1"], "give --requests-per-minute to agency worker"),
        (["--batch"], "Choose --batch or --temporal"),
        (["--max-tokens", "0"], "--max-tokens must be"),
        (["--dry-run"], "needs the workers' --model"),
        (["--dry-run", "--cancel"], "Choose --cancel or --dry-run"),
        (["--temporal", f"127.0.0.1:{free_port()}"], "Cannot reach Temporal"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
async def test_a_mistake_is_named_and_nothing_is_written(fleet, flags, words):
    with pytest.raises((ValueError, AgencyError), match=words):
        await fleet.map(*flags)
    assert not Path("out.jsonl").exists()


async def test_a_namespace_that_does_not_exist_is_named(fleet, monkeypatch):
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "nowhere")
    with pytest.raises(AgencyError, match="nowhere"):
        await fleet.map()
    with pytest.raises(AgencyError, match="nowhere"):
        await _worker.run(make_parser().parse_args(fleet.worker_words()))


async def test_the_recorded_job_replays():
    history = json.loads((ROOT / "tests/stored/0.2/map-workflow.json").read_text())
    await Replayer(workflows=[MapRows]).replay_workflow(WorkflowHistory.from_json("recorded", history))
