import argparse
import asyncio
import re

import pytest

from agency import Agent, Budget, ContextOverflowError, RequestError
from agency.cli import _tasks
from agency.systems import TaskLoop
from agency.testing import FakeServer

from support.commands import run_agency
from support.helpers import ROOT, calling, forever, said, spawned, until
from support.systems import Words, filled, of_kind, prompts, roles, scripted

MET = filled(lacking="", met=True, tasks=[])


def more(*tasks):
    return filled(lacking="more", met=False, tasks=tasks)


def looping(*steps, agent=None, **options):
    made, client = scripted(*steps, **(agent or {}))
    return TaskLoop(made, **{"embedder": Words()} | options), client


async def listed(loop, objective="Go"):
    return [(task.id, task.text, task.status, task.result) for task in await loop.tasks(objective)]


async def test_the_loop_executes_reviews_reorders_and_answers():
    loop, client = looping(
        *["R1", more("look about", "buy bread")],
        *["R2", more("find park"), filled(order=[4, 3])],
        *["R4", more()],
        *["R3", MET, "The plan."],
    )
    outcome = await loop.run("Go", first_task="start")
    assert (outcome.stop, outcome.answer, client.remaining) == ("done", "The plan.", 0)
    asked = "executor reviewer executor reviewer prioritiser executor reviewer executor reviewer writer"
    assert roles(outcome) == [f"a/{role}" for role in asked.split()]
    assert await listed(loop) == [
        (1, "start", "done", "R1"),
        (2, "look about", "done", "R2"),
        (4, "find park", "done", "R4"),
        (3, "buy bread", "done", "R3"),
    ]
    assert all(text in prompts(client)[-2] for text in ["start", "R1", "find park", "buy bread", "R2"])
    assert await loop.markdown("Go") == (
        "# Go\n\nThe plan.\n\n## 1. start\n\nR1\n\n## 2. look about\n\nR2\n\n"
        "## 4. find park\n\nR4\n\n## 3. buy bread\n\nR3\n"
    )
    assert (await loop.run("Go")).answer == "The plan."
    assert len(client.requests) == 10


@pytest.mark.parametrize(
    ("ranking", "order"),
    [
        ([filled(order=[4, 99, 4, 1, -2])], [4, 2, 3]),
        ([filled(order=[])], [2, 3, 4]),
        (["1. Something else"] * 3, [2, 3, 4]),
    ],
)
async def test_prioritising_can_only_reorder(ranking, order):
    tasks = {2: "read https://a.example/b?c=1.5", 3: "save notes.v2.md", 4: "pay $3.50!"}
    loop, _ = looping("R1", more(*tasks.values()), *ranking, "R", more(), "So far.", max_steps=2)
    outcome = await loop.run("Go")
    assert (outcome.stop, outcome.answer) == ("step_limit", "So far.")
    assert [task[:2] for task in (await listed(loop))[1:]] == [(id, tasks[id]) for id in order]


async def test_the_prioritiser_is_told_when_the_steps_will_not_reach_every_task():
    steps = ["R", more("a", "b"), "R", more("c"), filled(order=[]), "R", more("d"), filled(order=[])]
    loop, client = looping(*steps, "R", MET, "End.", max_steps=4)
    assert (await loop.run("Go")).answer == "End."
    assert prompts(client)[4].endswith("that it depends on.")
    assert "Only the first 1 will be done" in prompts(client)[7]


async def test_one_reviews_tasks_keep_its_order_and_need_no_prioritiser():
    loop, client = looping("R", more("a", "b", "c"), "R", more(), "R", more("a"), "R", MET, "End.")
    outcome = await loop.run("Go", first_task="start")
    assert (of_kind(outcome, "task"), outcome.answer) == (["1. start", "2. a", "3. b", "4. c"], "End.")
    assert "in the order in which to do them" in prompts(client)[1]


@pytest.mark.parametrize("name", ["prioritise", "review"])
async def test_with_a_prompt_of_the_users_own_they_are_ordered_all_the_same(name):
    steps = ["R", more("a", "b"), filled(order=[3]), "R", MET, "End."]
    loop, _ = looping(*steps, prompts={name: "Cheapest first: {{ waiting }}"})
    assert of_kind(await loop.run("Go"), "task")[1] == "3. b"


async def test_with_no_step_left_the_ordering_is_left_to_the_next_run(tmp_path):
    loop, _ = looping(
        "R", more("a", "b"), filled(order=[]), "R", more("c"), "So far.", path=tmp_path / "t.db", max_steps=2
    )
    assert (await loop.run("Go")).answer == "So far."
    loop, _ = looping(filled(order=[4, 3]), "R", MET, "End.", path=tmp_path / "t.db")
    assert of_kind(await loop.run("Go"), "task") == ["4. c"]


async def test_an_ordering_that_an_error_stops_is_left_to_the_next_run():
    steps = ["R", more("a", "b"), "R", more("c"), RequestError("Bad.")]
    loop, _ = looping(*steps, filled(order=[4, 3]), "R", MET, "End.")
    with pytest.raises(RequestError):
        await loop.run("Go")
    assert of_kind(await loop.run("Go"), "task") == ["4. c"]


async def test_the_executor_is_told_that_its_reply_may_be_delivered():
    loop, client = looping("Text.", filled(lacking="", met=True, tasks=[], deliverable=[1]))
    await loop.run("Go")
    assert "Your reply may go to the user as it stands" in prompts(client)[0]
    assert "Work out" not in prompts(client)[0]


async def test_repeats_of_finished_waiting_and_new_tasks_are_dropped():
    loop, _ = looping(
        *["R", more("write chapter 1 of the long long book", "Start here.", " ")],
        *["R", more("Write  chapter 1 of the long long book.", "write chapter 2 of the long long book")],
        *["R", more("rest", "REST"), "End."],
        max_steps=3,
    )
    outcome = await loop.run("Go", first_task="start  here")
    assert [task.text for task in await loop.tasks("Go")][1:] == [
        "write chapter 1 of the long long book",
        "write chapter 2 of the long long book",
        "rest",
    ]
    assert len(of_kind(outcome, "dropped")) == 3


async def test_only_an_equal_task_is_dropped():
    tasks = ["Convert CSV to JSON", "Convert JSON to CSV", "convert  JSON to CSV."]
    embedder = Words()  # It gives all three the same vector.
    loop, _ = looping("R", more(*tasks), "End.", embedder=embedder, max_steps=1)
    await loop.run("Go")
    assert ([task.text for task in await loop.tasks("Go")][1:], embedder.seen) == (tasks[:2], [])


PARTS = [" ".join(f"{part}{number}" for number in range(1500)) for part in ("one", "two")]


async def test_the_results_that_the_reviewer_names_are_the_answer_word_for_word(tmp_path):
    met = filled(lacking="Nothing", met=True, tasks=[], deliverable=[3, 2, 3])
    steps = ["Outline.", more("part two", "part one"), PARTS[1], more(), PARTS[0], met]
    loop, client = looping(*steps, path=tmp_path / "t.db")
    answer = (await loop.run("Go")).answer
    assert (answer, len(answer) > 21_000, client.remaining) == ("\n\n".join(PARTS), True, 0)
    assert (await loop.run("Go")).answer == answer
    assert "2. part two\n" in prompts(client)[-1]
    assert "Task just done: 3. part one" in prompts(client)[-1]


@pytest.mark.parametrize("deliverable", [[], [1, 99]])
async def test_otherwise_the_writer_reads_every_result_whole(deliverable):
    met = filled(lacking="Nothing", met=True, tasks=[], deliverable=deliverable)
    loop, client = looping(PARTS[0], more("part two"), PARTS[1], met, "End.")
    assert (await loop.run("Go")).answer == "End."
    assert all(part in prompts(client)[-1] for part in PARTS)


async def test_results_are_shortened_for_the_writer_only_if_the_model_cannot_read_them():
    loop, client = looping(PARTS[0], MET, ContextOverflowError("Too long."), "End.", context_chars=1000)
    outcome = await loop.run("Go")
    assert outcome.answer == "End."
    assert "the results for the answer" in of_kind(outcome, "shortened")[-1]
    assert len(prompts(client)[-1]) < 1500


async def test_a_cut_reply_that_the_agent_accepts_is_not_passed_off_as_whole():
    steps = [said("Chapter on", finish="length"), more("finish it"), "e.", MET, said("Chap", finish="length")]
    loop, client = looping(*steps, agent={"accept_cut": True})
    note = "Chapter on\n[The reply was cut here, at the token limit.]"
    assert ((await loop.run("Go")).answer, note in prompts(client)[1]) == (f"{note}\n\ne.", True)


async def test_an_answer_prompt_of_the_users_own_is_always_used():
    met = filled(lacking="", met=True, tasks=[], deliverable=[1])
    loop, _ = looping("Hello", met, "Bonjour", prompts={"answer": "In French: {{ results }}"})
    assert (await loop.run("Go")).answer == "Bonjour"


async def test_the_reviewer_is_told_how_many_steps_remain():
    loop, client = looping("R", more("next"), "R", more("last"), "End.", max_steps=2)
    await loop.run("Go")
    assert re.findall(r"Steps left, one for each task: (\d+)", "".join(prompts(client))) == ["1", "0"]


@pytest.mark.parametrize(("room", "count"), [(None, 7), (2000, 5)])
async def test_a_task_gets_all_results_of_its_own_objective_or_else_the_nearest(room, count):
    topics = ["zebra", "apple", "cloud", "piano", "river", "stone", "tiger"]
    steps = [
        step
        for topic, next in zip(topics, [*topics[1:], "more zebra"], strict=True)
        for step in (f"{topic} facts" + "." * 400, more(next))
    ]
    loop, client = looping("zebra secret", MET, "Other.", *steps, "R", MET, "End.", context_chars=room)
    await loop.run("Other", first_task="zebra")
    await loop.run("apple cloud piano river stone tiger", first_task="zebra")
    last = prompts(client)[-3]
    assert (last.count(" facts"), "no room for 2 more" in last) == (count, count == 5)
    assert "zebra facts" in last
    assert "secret" not in last


async def test_long_results_are_cut_and_the_task_never_is():
    loop, client = looping("x" * 50_000, more("the last task"), "R", MET, "End.", context_chars=1000)
    await loop.run("Go")
    assert max(map(len, prompts(client)[:-1])) < 1900
    assert prompts(client)[2].endswith("the last task")
    assert (await listed(loop))[0][3] == "x" * 50_000


async def test_a_cut_result_keeps_what_bears_on_the_work_and_the_user_is_told():
    result = f"{PARTS[0]}\nThe ferry leaves at nine.\n{PARTS[1]}"
    loop, client = looping(result, more("Book it"), "R", MET, "End.", context_chars=2000)
    outcome = await loop.run("Catch the ferry", first_task="Look")
    for prompt in prompts(client)[1:4]:
        assert ("leaves at nine" in prompt, "characters cut" in prompt, len(prompt) < 3000) == (True,) * 3
    assert len(of_kind(outcome, "shortened")) == 1


async def test_an_empty_queue_gives_up_with_an_answer_and_asks_no_prioritiser():
    loop, client = looping("R", more(), "What I have.")
    outcome = await loop.run("Go")
    assert (outcome.stop, outcome.answer) == ("gave_up", "What I have.")
    assert "unfinished" in prompts(client)[-1]


async def test_a_budget_stops_the_run_with_the_last_result():
    agent, client = scripted("R1", more("next"), "R2")
    outcome = await TaskLoop(agent.fork(client=Budget(client, calls=3)), embedder=Words()).run("Go")
    assert (outcome.stop, outcome.answer) == ("budget", "R2")


async def test_only_tasks_get_the_tools_and_a_tool_loop_is_bounded():
    def look() -> str:
        """Look."""
        return "seen"

    steps = [calling("look"), calling("look", "c2"), "I saw it.", MET, "End."]
    loop, client = looping(*steps, agent={"tools": [look], "max_steps": 2})
    outcome = await loop.run("Go")
    assert of_kind(outcome, "tool_end") == ["seen", "seen"]
    assert [bool(request.tools) for request in client.requests] == [True, True, True, False, False]
    assert client.requests[2].tool_choice == "none"


async def test_an_error_is_not_retried_and_the_next_run_redoes_only_the_review():
    loop, client = looping("R1", RequestError("bad"), MET, "End.")
    with pytest.raises(RequestError):
        await loop.run("Go", first_task="start")
    assert await listed(loop) == [(1, "start", "waiting", "R1")]
    assert roles(await loop.run("Go", first_task="another")) == ["a/reviewer", "a/writer"]
    assert client.remaining == 0


async def test_a_cancelled_run_gives_its_task_back(tmp_path):
    loop, client = looping(forever, path=tmp_path / "t.db")
    running = asyncio.create_task(loop.run("Go", first_task="start"))
    await until(lambda: client.requests)
    running.cancel()
    await asyncio.wait([running])
    assert await listed(loop) == [(1, "start", "waiting", None)]
    assert list((tmp_path / "t.db.workers").iterdir()) == []


WORKER = """
    import asyncio, sys
    sys.path.insert(0, sys.argv[1])
    from agency.systems import TaskLoop
    from support.systems import Words, filled, scripted

    async def hang(request):
        print("working", flush=True)
        await asyncio.sleep(600)

    review = filled(lacking="", met=False, tasks=["second", "third"])
    agent, _ = scripted("R1", review, hang)
    asyncio.run(TaskLoop(agent, path=sys.argv[2], embedder=Words()).run("Go", first_task="first"))
"""


@pytest.mark.slow
async def test_a_joiner_takes_other_tasks_and_then_those_of_a_worker_killed_with_signal_9(tmp_path):
    with spawned(WORKER, ROOT / "tests", tmp_path / "t.db") as worker:
        assert worker.stdout.readline() == "working\n"
        loop, client = looping("R3", more(), "R2", MET, "End.", path=tmp_path / "t.db")
        joiner = asyncio.create_task(loop.run("Go", first_task="mine"))
        await until(lambda: len(client.requests) == 2)
        await asyncio.sleep(0.6)
        assert (await listed(loop))[-1] == (2, "second", "running", None)
        assert len(client.requests) == 2
    assert (await joiner).stop == "done"
    assert sorted(await listed(loop)) == [
        (1, "first", "done", "R1"),
        (2, "second", "done", "R2"),
        (3, "third", "done", "R3"),
    ]


@pytest.mark.slow
async def test_a_killed_run_resumes_without_redoing_a_task(tmp_path):
    with spawned(WORKER, ROOT / "tests", tmp_path / "t.db") as worker:
        assert worker.stdout.readline() == "working\n"
    loop, client = looping("R2", MET, "End.", path=tmp_path / "t.db")
    assert of_kind(await loop.run("Go", first_task="first"), "task") == ["2. second"]
    assert "R1" in prompts(client)[0]


async def test_workers_that_race_do_each_task_once(tmp_path):
    done = []

    async def model(request):
        await asyncio.sleep(0.01)
        prompt = request.messages[-1].text
        if prompt.startswith("You are doing"):
            done.append(prompt.split()[-1])
            return "R"
        if "Task just done" in prompt:
            return more(*(f"job{n}" for n in range(len(done), min(len(done) + 5, 20))))
        return filled(order=list(range(30, 0, -1))) if request.output_schema else "End."

    agent, _ = scripted(default=model)
    loops = [TaskLoop(agent, path=tmp_path / "t.db", embedder=Words(), max_steps=50) for _ in range(4)]
    outcomes = await asyncio.gather(*(loop.run("Go", first_task="job0") for loop in loops))
    assert sorted(done) == sorted(f"job{n}" for n in range(20))
    assert sum(bool(of_kind(outcome, "task")) for outcome in outcomes) > 1


@pytest.mark.parametrize(
    ("flags", "env", "model"),
    [
        ("", {}, None),
        ("", {"LLM_MODEL": "gpt-x", "LLAMA_MODEL_PATH": "m.gguf"}, "openai:gpt-x"),
        ("", {"LLM_MODEL": "ft:gpt-x:me"}, "openai:ft:gpt-x:me"),
        ("", {"LLM_MODEL": "anthropic:c"}, "anthropic:c"),
        ("", {"LLM_MODEL": "gemini:g"}, "gemini:g"),
        ("", {"LLM_MODEL": "llama", "LLAMA_MODEL_PATH": "m.gguf"}, "local:m.gguf"),
        ("", {"LLM_MODEL": " ", "LLAMA_MODEL_PATH": "m.gguf"}, "local:m.gguf"),
        ("", {"LLM_MODEL": "gpt-x", "AGENCY_MODEL": "openai:y"}, None),
        ("--llama-model-path m.gguf", {"LLM_MODEL": "gpt-x"}, "local:m.gguf"),
        ("--llm-model gpt-z", {"AGENCY_MODEL": "openai:y"}, "openai:gpt-z"),
        ("--model azure:d", {"LLM_MODEL": "gpt-x"}, "azure:d"),
    ],
)
def test_the_model_comes_from_flags_and_then_the_environment(flags, env, model, monkeypatch):
    for name in ("LLM_MODEL", "LLAMA_MODEL_PATH", "AGENCY_MODEL"):
        monkeypatch.setenv(name, env.get(name, ""))
    parser = argparse.ArgumentParser()
    _tasks.add_arguments(parser)
    assert _tasks.chosen_model(parser.parse_args(flags.split())) == model


@pytest.mark.slow
def test_the_command_reads_the_originals_env_file_and_exports(tmp_path):
    with FakeServer("Soup \x1b[2J", MET, "Eat soup.") as server:
        (tmp_path / ".env").write_text(
            f"OPENAI_BASE_URL={server.url}\nOBJECTIVE=Plan a dinner\nINITIAL_TASK=Pick a dish\n"
            "TABLE_NAME=dinners\nBABY_NAME=Chef\nLLM_MODEL=gpt-x # or llama\nLLAMA_MODEL_PATH=\n"
        )
        ran = run_agency("tasks", "--export", "out/plan.md", "--output", "answer.md", cwd=tmp_path)
    assert (ran.returncode, ran.stdout) == (0, "Eat soup.\n"), ran.stderr
    assert "Chef task: 1. Pick a dish" in ran.stderr
    assert "\x1b" not in ran.stderr
    assert server.requests[0].body["model"] == "gpt-x"
    assert (tmp_path / "out/plan.md").read_text().startswith("# Plan a dinner\n\nEat soup.")
    assert (tmp_path / "answer.md").read_text() == "Eat soup.\n"
    stored = TaskLoop(Agent("a", client=scripted()[1]), path=tmp_path / ".agency/tasks.db", name="dinners")
    assert len(asyncio.run(stored.tasks("Plan a dinner"))) == 1
