"""What a program, or `ReAct`, keeps of more text than a prompt has room for."""

import threading

import pytest

from agency import Agent, ContextOverflowError
from agency.memory import TokenBufferMemory
from agency.systems import Interpreter, Program, ReAct, _room, react
from agency.testing import ScriptedClient

from support.systems import Words, action, chain, filled, interpreting, of_kind, prompts, scripted, served

READ_TO_ANSWER = """CREATE (start:Control {name:"Start"}), (end:Control {name:"End"}),
(read:Action {name:"Read the next part", tool:"ReadFile", prompt:"Read the file that the objective names."}),
(enough:Decision {name:"Check", question:"Can you answer now?"}),
(answer:Action {name:"Answer", tool:"Speak"}),
(start)-[:NEXT]->(read)-[:NEXT]->(enough)-[:NO]->(read), (enough)-[:YES]->(answer)-[:NEXT]->(end)"""
QUESTION = "According to notes.txt, which code opens the cellar door?"
FACT = "The door of the cellar is opened with the code 7351."


def notes(size, place, between="\n"):
    """A text with the fact at one of 13 places. Its other sentences share words with the question too."""
    kinds = ["has a door to the garden", "opens at nine", "has a dress code", "is above the cellar"]
    sentences = [f"Room {n:05} {kinds[n % 4]}, and its rent is due in May." for n in range(size // 60)]
    sentences.insert(len(sentences) * place // 12, FACT)
    return between.join(sentences) + " THE END"


def reader(request):
    """Play a model that reads to the end of the file, and then answers from what it is shown."""
    prompt = request.messages[-1].text
    if "Give the arguments" in prompt:
        return filled(filename="notes.txt")
    if "Give a short reason" in prompt:
        return filled(reason="x", answer="YES" if "THE END" in prompt else "NO")
    return "7351" if FACT in prompt else "Not found."


def refusing_over(chars, model=reader):
    return lambda request: (
        ContextOverflowError() if len(request.messages[-1].text) > chars else model(request)
    )


async def read(text, folder, client, memory=None, **options):
    (folder / "notes.txt").write_text(text)
    agent, program = Agent("a", client=client, memory=memory), Program.parse(READ_TO_ANSWER, "main")
    interpreter = Interpreter(agent, program, workspace=folder, embedder=Words(), max_steps=1000, **options)
    return await interpreter.run(QUESTION)


@pytest.mark.parametrize("place", range(13))
@pytest.mark.parametrize(("room", "between"), [(None, "\n"), pytest.param(3000, " ", marks=pytest.mark.slow)])
async def test_a_fact_anywhere_reaches_the_answer_and_the_cut_is_told(place, room, between, tmp_path):
    client = ScriptedClient(default=reader)
    outcome = await read(notes(30_000, place, between), tmp_path, client, context_chars=room)
    assert (outcome.stop, outcome.answer) == ("done", "7351")
    assert max(map(len, prompts(client))) < (room or 16_000) + 500
    assert "characters cut" in prompts(client)[-1]
    assert "decisions and calls are left out" in prompts(client)[-1]
    assert ["the earlier steps" in text for text in of_kind(outcome, "shortened")] == [True]


async def test_a_model_with_a_known_context_reads_it_whole_in_few_calls(tmp_path):
    client = served("gpt-4.1", default=reader)
    outcome = await read(notes(30_000, 5), tmp_path, client)
    assert (outcome.answer, len(client.requests), of_kind(outcome, "shortened")) == ("7351", 5, [])


@pytest.mark.slow
async def test_the_ranking_grows_only_in_step_with_the_file(tmp_path, monkeypatch):
    real, ranked = _room.text_scores, []

    def counting(query, texts):
        ranked[-1] += sum(map(len, texts))
        return real(query, texts)

    monkeypatch.setattr(_room, "text_scores", counting)
    for size in (15_000, 45_000):
        ranked.append(0)
        outcome = await read(notes(size, 1), tmp_path, ScriptedClient(default=reader), context_chars=2000)
        assert outcome.answer == "7351"
    assert ranked[1] < 5 * ranked[0]  # To rank every page at every step would take nine times as much.


async def test_a_new_objective_finds_what_the_old_one_had_no_use_for(tmp_path):
    (tmp_path / "notes.txt").write_text(notes(30_000, 3))
    pages = [action("ReadFile", "notes.txt")] * 40
    main = chain(*pages, action("Predict"), action("UpdateObjective", QUESTION), action("Speak"))
    interpreter, _ = interpreting(main, reader, reader, workspace=tmp_path, context_chars=2000)
    outcome = await interpreter.run("When is the rent due?")
    assert (of_kind(outcome, "thought"), outcome.answer) == (["Not found."], "7351")


async def test_a_prompt_that_the_server_finds_too_long_is_sent_again_with_less(tmp_path):
    client = ScriptedClient(default=refusing_over(5000))
    outcome = await read(notes(30_000, 4), tmp_path, client)
    assert (outcome.stop, outcome.answer) == ("done", "7351")
    assert sum(len(prompt) > 5000 for prompt in prompts(client)) == 1  # The run keeps to the smaller room.


async def test_so_is_one_that_the_agents_memory_finds_too_long(tmp_path):
    client, memory = ScriptedClient(default=reader), TokenBufferMemory(2000)
    assert (await read(notes(30_000, 4), tmp_path, client, memory, context_chars=16_000)).answer == "7351"


async def test_a_server_that_takes_no_prompt_ends_the_run_with_its_error(tmp_path):
    with pytest.raises(ContextOverflowError):
        await read(FACT, tmp_path, ScriptedClient(default=refusing_over(10)))


def long_notes() -> str:
    """Give the notes."""
    return notes(240_000, 6)


@pytest.mark.parametrize(
    ("last", "what"),
    [
        ([], "the result of long_notes"),
        ([action("ClearTrace"), action("Speak", inputs="text")], "the variable text"),
        ([action("ClearTrace"), action("Speak", prompt="Use this: {{text}}")], "the prompt of"),
    ],
)
async def test_the_middle_of_a_long_result_reaches_the_answer(last, what):
    main = chain(action("long_notes", output="text"), *last)
    interpreter, _ = interpreting(main, agent={"default": refusing_over(20_000)}, tools=[long_notes])
    outcome = await interpreter.run(QUESTION)
    assert outcome.answer == "7351"
    assert what in " ".join(of_kind(outcome, "shortened"))


async def test_reacts_last_call_quotes_what_bears_on_the_question():
    agent, client = scripted("Action: long_notes", "Final Answer: 7351")
    outcome = await ReAct(agent, [long_notes], max_steps=1).run(QUESTION)
    assert outcome.stop == "step_limit"
    assert FACT in prompts(client)[-1]
    assert len(prompts(client)[-1]) < 2300


async def test_a_workflow_ranks_only_what_the_model_was_shown_of_a_result(monkeypatch):
    monkeypatch.setattr(react, "in_workflow", lambda: True)
    agent, client = scripted("Action: long_notes", "Final Answer: 7351")
    await ReAct(agent, [long_notes], max_steps=1).run(QUESTION)
    assert "Room 00000" in prompts(client)[-1]
    assert FACT not in prompts(client)[-1]


async def test_steps_and_results_are_ranked_off_the_event_loop(tmp_path, monkeypatch):
    real, threads = _room.text_scores, set()

    def watching(query, texts):
        threads.add(threading.current_thread())
        return real(query, texts)

    monkeypatch.setattr(_room, "text_scores", watching)
    await read(notes(3000, 1), tmp_path, ScriptedClient(default=reader), context_chars=2000)
    await ReAct(scripted("Action: long_notes", "7351")[0], [long_notes], max_steps=1).run(QUESTION)
    assert threads
    assert threading.current_thread() not in threads


async def test_a_file_too_long_for_the_default_steps_is_not_reported_as_done(tmp_path):
    (tmp_path / "notes.txt").write_text(notes(30_000, 1))
    options = {"agent": {"default": reader}, "workspace": tmp_path, "context_chars": 1000}
    interpreter, client = interpreting(READ_TO_ANSWER, **options)
    assert (await interpreter.run(QUESTION)).stop == "step_limit"
    assert "say what is missing" in prompts(client)[-1]


@pytest.mark.parametrize("through_a_variable", [False, True])
@pytest.mark.parametrize(
    ("size", "pages", "is_replaced"),
    [(900, 1, False), (900, 2, True), (3000, 6, False)],
    ids=["read in part", "shown whole", "cut from the prompt"],
)
async def test_a_file_is_replaced_only_if_it_was_shown_whole(
    size, pages, is_replaced, through_a_variable, tmp_path
):
    (tmp_path / "notes.txt").write_text(text := "".join(f"{n:09}\n" for n in range(size // 10)))
    last, reply = [action("WriteFile")], filled(filename="notes.txt", content="Edited.")
    if through_a_variable:
        write = action("WriteFile", {"filename": "notes.txt", "content": "{{new}}"})
        last, reply = [action("Predict", output="new"), write], "Edited."
    reads = [action("ReadFile", "notes.txt")] * pages
    main = chain(*reads, *last, action("Speak", "x"))
    outcome = await interpreting(main, reply, workspace=tmp_path, context_chars=2000)[0].run("Edit it")
    assert (tmp_path / "notes.txt").read_text() == ("Edited." if is_replaced else text)
    assert ("shown only part" in outcome.trace) != is_replaced


async def test_a_cut_of_other_steps_does_not_stop_an_edit(tmp_path):
    (tmp_path / "a.txt").write_text('"One"\n[... 5 characters cut ...]\n')
    main = chain(action("Predict", notes(3000, 1)), action("ReadFile", "a.txt"), action("WriteFile"))
    reply = filled(filename="a.txt", content="Two [... 5 characters cut ...]")
    await interpreting(main, reply, "Done.", workspace=tmp_path, context_chars=2000)[0].run("Edit it")
    assert (tmp_path / "a.txt").read_text().startswith("Two")


@pytest.mark.parametrize("tool", ["WriteFile", "AppendFile"])
async def test_a_copy_of_a_cut_text_is_not_written(tool, tmp_path):
    def copier(request):
        return filled(filename="copy.txt", content=request.messages[-1].text)

    main = chain(action("Predict", notes(3000, 1)), action(tool), action("Speak", "x"))
    outcome = await interpreting(main, copier, workspace=tmp_path, context_chars=2000)[0].run("Copy it")
    assert ("Nothing was written" in outcome.trace, list(tmp_path.iterdir())) == (True, [])


@pytest.mark.parametrize("node", [{"tool": "WriteFile"}, {"tool": "Predict", "output": "new"}])
async def test_a_variable_is_not_cut_for_a_reply_that_is_kept(node):
    first = action("Predict", notes(6000, 1), output="text")
    main = chain(first, action("ClearTrace"), action(**node, prompt="Translate: {{text}}"))
    model = refusing_over(5000, lambda request: filled(filename="a.txt", content="Part of it."))
    with pytest.raises(ContextOverflowError):
        await interpreting(main, agent={"default": model})[0].run("Go")


async def test_a_short_input_takes_no_room_from_a_long_one():
    text = notes(1500, 1)
    inputs = [action("Predict", text, output="text"), action("Predict", "Dutch", output="to")]
    main = chain(*inputs, action("ClearTrace"), action("Speak", inputs=["text", "to"]))
    interpreter, client = interpreting(main, "Done.", context_chars=2000)
    await interpreter.run("Translate")
    assert text in prompts(client)[-1]


async def test_a_file_that_was_read_in_part_and_moved_leaves_its_name_free(tmp_path):
    (tmp_path / "a.txt").write_text(notes(3000, 1))
    read, write = action("ReadFile", "a.txt"), action("WriteFile", {"filename": "a.txt", "content": "New."})
    main = chain(read, action("InternalShell", "mv a.txt b.txt"), write, read, action("Speak", "x"))
    outcome = await interpreting(main, workspace=tmp_path, context_chars=2000)[0].run("Go")
    assert "New." in of_kind(outcome, "tool_end")[-1]
