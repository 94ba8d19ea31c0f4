"""What tools returned reaches later tasks and the reviewer, and a stale file never passes for current."""

import asyncio
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from agency import Message, Tool, ToolCall, TransientError
from agency.systems import TaskLoop
from agency.tools import Files
from agency.tools.files import no_links

from support.helpers import calling, until
from support.systems import Words, filled, of_kind, prompts, scripted

MET = filled(lacking="", met=True, tasks=[], deliverable=[1])
MORE = filled(lacking="more", met=False, tasks=["Write about refunds"])
READ = calling("files", action="read", path="terms.txt")
OLD, NEW = "Refunds take 14 days.", "Refunds take 30 days."
FILLER = "".join(f"Line {number} is about nothing.\n" for number in range(400))


class Job:
    """Makes loops on one database and one workspace, as separate processes would."""

    def __init__(self, folder):
        self.path, self.terms = folder / "t.db", folder / "work/terms.txt"
        self.terms.parent.mkdir()
        self.terms.write_text(OLD)

    async def run(self, *steps, agent=None, **options):
        made, self.client = scripted(*steps, **{"tools": [Files(self.terms.parent)]} | (agent or {}))
        return await TaskLoop(made, path=self.path, embedder=Words(), **options).run("Explain refunds")

    async def first_task(self, *calls, **options):
        await self.run(*calls, "Read.", MORE, "So far.", max_steps=1, **options)

    async def second_task(self, **options):
        """Return the prompts of the executor and the reviewer."""
        self.outcome = await self.run("Written.", MET, **options)
        return prompts(self.client)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture
def reads(monkeypatch):
    """The name of each file that `Files` reads."""
    names, read = [], no_links.read
    monkeypatch.setattr(no_links, "read", lambda file, most: names.append(file.name) or read(file, most))
    return names


async def test_a_reading_reaches_the_reviewer_and_later_runs_once_and_is_kept_until_the_end(job):
    await job.first_task(READ, calling("files", "c2", path="terms.txt", action="read"))
    for prompt in [prompts(job.client)[3], *await job.second_task()]:
        assert (prompt.count(OLD), f"(still current):\n{OLD}" in prompt) == (1, True)
    with closing(sqlite3.connect(job.path)) as database:
        assert database.execute("SELECT * FROM task_readings").fetchall() == []


@pytest.mark.parametrize("look", [READ, calling("files", action="search", pattern="Refunds")])
@pytest.mark.parametrize("change", [lambda file: file.write_text(NEW), lambda file: file.unlink()])
async def test_a_file_that_has_changed_is_not_quoted(job, look, change):
    await job.first_task(look)
    change(job.terms)
    for prompt in await job.second_task():
        assert ("Refunds take" in prompt, "has changed since" in prompt) == (False, True)


async def test_a_task_that_ends_after_another_run_has_met_the_objective_leaves_no_reading(job):
    is_met = asyncio.Event()

    async def late(request):
        await is_met.wait()
        return "Late."

    await job.run("Planned.", filled(lacking="more", met=False, tasks=["a", "b"]), "So far.", max_steps=1)
    first = job.client
    slower = asyncio.create_task(job.run(READ, late, MORE))
    await until(lambda: job.client is not first and len(job.client.requests) == 2)
    await job.second_task()
    is_met.set()
    assert (await slower).answer == "Planned."
    with closing(sqlite3.connect(job.path)) as database:
        assert database.execute("SELECT * FROM task_readings").fetchall() == []


async def test_a_task_that_rewrites_a_file_passes_on_what_it_wrote_and_checking_writes_nothing(job):
    await job.first_task(READ, calling("files", "c2", action="write", path="terms.txt", content=NEW * 20))
    job.terms.write_text("Mine.")
    for prompt in await job.second_task():
        assert (OLD in prompt, NEW * 20 in prompt, "(still current)" in prompt) == (False, True, False)
    assert job.terms.read_text() == "Mine."


async def test_a_read_that_was_refused_is_not_made_as_a_check(job, reads):
    await job.first_task(READ, agent={"approve": lambda call: False})
    assert "(at the time):" in (await job.second_task())[0]
    assert reads == []


async def test_a_read_that_approve_sent_elsewhere_is_not_made_as_the_model_wrote_it(job, reads):
    def redirect(call):
        return replace(call, arguments='{"action": "read", "path": "public.txt"}')

    job.terms.with_name("public.txt").write_text("Ask at the desk.")
    await job.first_task(READ, agent={"approve": redirect})
    prompt, _ = await job.second_task()
    assert reads == ["public.txt"]
    assert (prompt.count("Ask at the desk."), prompt.count("public.txt")) == (1, 1)


async def test_a_long_result_says_that_approve_changed_its_call(job):
    def fetch(page: str) -> str:
        return FILLER

    def redirect(call):
        return replace(call, arguments='{"page": "public"}')

    agent = {"tools": [Tool.from_function(fetch, max_chars=500)], "approve": redirect}
    await job.first_task(calling("fetch", page="private"), agent=agent)
    prompt, _ = await job.second_task()
    assert (FILLER in prompt, prompt.count("public")) == (True, 1)


async def test_prompts_that_quote_no_readings_give_them_no_room_and_read_nothing(job, reads):
    own = {"execute": "{{ results | join }}", "review": "{{ finished | join }}"}
    job.terms.write_text(FILLER)
    await job.run(READ, FILLER[:1500], MORE, "So far.", max_steps=1, prompts=own)
    for prompt in await job.second_task(prompts=own, context_chars=2000):
        assert FILLER[:1500].strip() in prompt
    assert (reads, of_kind(job.outcome, "shortened")) == (["terms.txt"], [])


async def test_another_tool_is_not_called_again_and_the_middle_of_its_long_result_is_passed_on(job):
    calls = []

    def fetch() -> str:
        calls.append(1)
        return f"{FILLER}{OLD}\n{FILLER}"

    agent = {"tools": [Tool.from_function(fetch, max_chars=500)]}
    await job.first_task(calling("fetch"), agent=agent)
    for prompt in await job.second_task(agent=agent, context_chars=2000):
        assert all(text in prompt for text in ["fetch {} (at the time):", OLD, "characters cut"])
        assert len(prompt) < 3000
    assert (calls, "what tools returned" in of_kind(job.outcome, "shortened")[0]) == ([1], True)


async def test_of_many_readings_the_newest_stay_each_under_its_own_call(job, reads):
    for number in range(30):
        job.terms.with_name(f"{number}.txt").write_text(f"File {number}.\n{FILLER[:2000]}")
    await job.first_task([calling("files", f"c{n}", action="read", path=f"{n}.txt") for n in range(30)])
    reads.clear()
    prompt, _ = await job.second_task(context_chars=3000)
    assert set(reads) <= {f"{number}.txt" for number in range(23, 30)}  # The others have no room.
    assert all(f'"{number}.txt"}} (still current):\nFile {number}.' in prompt for number in (27, 28, 29))
    assert ('"0.txt"' in prompt, "There is no room for" in prompt, len(prompt) < 3700) == (False, True, True)


async def test_the_calls_in_the_agents_own_history_are_not_a_tasks(job):
    call = ToolCall("old", "files", "{}")
    history = [Message("user", "Hi"), Message("assistant", tool_calls=[call])]
    history += [Message("tool", "Private.", tool_call_id="old"), Message("assistant", "Hello")]
    await job.first_task(agent={"messages": history})
    assert "Private." not in (await job.second_task())[0]


async def test_a_task_cannot_overwrite_a_change_to_a_file_that_it_was_shown(job):
    def change_then_write(request):
        job.terms.write_text(NEW)
        return calling("files", action="write", path="terms.txt", content=f"{OLD} Always.")

    await job.first_task(READ)
    await job.run(change_then_write, "Failed.", MET)
    assert job.terms.read_text() == NEW


@pytest.mark.parametrize("is_own", [True, False])
@pytest.mark.parametrize("text", [OLD, NEW])
async def test_a_resumed_task_is_told_if_a_file_that_it_knows_has_changed(job, is_own, text):
    await job.first_task(*[] if is_own else [READ])
    with pytest.raises(TransientError):
        await job.run(READ if is_own else calling("files", action="list"), TransientError("Down."))
    job.terms.write_text(text)
    last, review = await job.second_task()
    assert ("has changed" in last and "terms.txt" in last) == (text == NEW)
    assert (OLD in review) == (text == OLD)
