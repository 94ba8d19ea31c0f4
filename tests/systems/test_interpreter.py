import asyncio
import json
import random

import pytest

from agency import Agent, Budget, BudgetError, Message, Reply, Usage
from agency._calls.scope import current_scope
from agency.errors import FormatError
from agency.systems import Interpreter, Optimization, Program, ProgramError, Programs, optimize
from agency.testing import FakeServer

from support.helpers import ROOT, run_python
from support.systems import ENDS, Words, action, chain, filled, interpreting, prompts, roles, scripted

EXAMPLE = ROOT / "examples" / "programs"
YES, NO = filled(reason="r", answer="YES"), filled(reason="r", answer="NO")
CHOICE = f"""CREATE {ENDS}, (d:Decision {{name:"same", question:"Is {{x}} good?", var_in:["x"]}}),
(start)-[:NEXT]->(:{action("Predict", "tea", name="same", var_out="x")})-[:NEXT]->(d),
(d)-[:YES]->(y:{action("Speak", "yes", name="same")})-[:NEXT]->(end), (d)-[:MAYBE]->(y),
(d)-[:NO]->(:{action("Speak", "no", name="same")})-[:NEXT]->(end)"""
TRACE = """\
--- Step 0 ---
Call Program: main
Program Purpose: Cook
--- Step 1 ---
Call Program: clarify
Program Purpose: Make the request clear
--- Step 2 ---
Decision Purpose: See whether anything is missing
Decision Question: Is the objective clear enough to answer?
Decision: NO
--- Step 3 ---
Action Purpose: Ask for what is missing
Action: {
  "question": "For how many?",
  "answer": "Zwölf"
}
--- Step 4 ---
Action Purpose: Restate the objective
Action: {
  "new_objective": "Cook for twelve",
  "observation": "The objective is updated."
}
--- Step 5 ---
Decision Purpose: See whether anything is missing
Decision Question: Is the objective clear enough to answer?
Decision: YES
--- Step 6 ---
End Program: clarify
--- Step 7 ---
Action Purpose: Answer the user
Action: {
  "message": "Stew."
}
--- Step 8 ---
End Program: main"""


async def test_a_loop_in_a_sub_program_gives_the_originals_trace_and_chat():
    agent, client = scripted(NO, "For how many?", "Cook for twelve", YES, "Stew.")
    options = {"language": "Welsh", "ask_user": {"For how many?": "Zwölf"}.get}
    outcome = await Interpreter(agent, Programs.load(EXAMPLE), **options).run("Cook")
    assert (outcome.stop, outcome.answer, outcome.trace) == ("done", "Stew.", TRACE)
    assert roles(outcome) == [f"a/{role}" for role in ["decider", "actor", "actor", "decider", "actor"]]
    said = [("User", "Cook"), ("AI", "For how many?"), ("User", "Zwölf"), ("AI", "Stew.")]
    assert list(outcome.chat_history) == [{"role": role, "message": text} for role, text in said]
    last = prompts(client)[-1]
    assert last.startswith("Objective: Cook for twelve")
    assert all(text in last for text in ("in Welsh", "Step 0", "Step 5"))


@pytest.mark.parametrize(("label", "answer"), [("YES", "yes"), ("MAYBE", "yes"), ("NO", "no")])
async def test_a_decision_follows_its_edge_though_nodes_share_a_name(label, answer):
    interpreter, client = interpreting(CHOICE, filled(reason="r", answer=label))
    before = random.getstate()
    assert (await interpreter.run("Go")).answer == answer
    assert client.requests[0].output_schema["properties"]["answer"]["enum"] == ["YES", "MAYBE", "NO"]
    assert "Is tea good?" in prompts(client)[0]
    assert random.getstate() == before


async def test_an_answer_that_is_no_edge_is_never_followed():
    interpreter, client = interpreting(CHOICE, *[filled(reason="r", answer="YES]->(x) DELETE x //")] * 3)
    outcome = await interpreter.run("Go")
    assert (outcome.stop, outcome.answer, client.remaining) == ("gave_up", "", 0)


async def test_each_limit_is_the_true_reason():
    spin = f'CREATE {ENDS}, (start)-[:NEXT]->(d:Decision {{name:"Again?"}})-[:YES]->(d), (d)-[:NO]->(end)'
    interpreter, client = interpreting(spin, YES, YES, YES, "So far.", max_steps=3)
    outcome = await interpreter.run("Go")
    assert (outcome.stop, outcome.answer, client.remaining) == ("step_limit", "So far.", 0)

    outcome = await interpreting(chain('Program {program:"main"}'))[0].run("Go")
    assert (outcome.stop, outcome.trace.count("Call Program")) == ("depth_limit", 32)

    agent = Agent("a", client=Budget(scripted(default=YES)[1], calls=2))
    assert (await Interpreter(agent, Program.parse(spin)).run("Go")).stop == "budget"


async def test_with_nothing_spoken_one_more_call_writes_the_answer():
    interpreter, client = interpreting(chain(action("Predict")), "Six sevens are 42.", "42")
    outcome = await interpreter.run("6 x 7?")
    assert (outcome.answer, outcome.chat_history[-1]) == ("42", {"role": "AI", "message": "42"})
    assert "Six sevens are 42." in prompts(client)[-1]


async def test_variables_carry_results_and_are_never_evaluated():
    main = chain(
        action("AskUser", "Name?", var_out="who"),
        action("Predict", "first", output="one"),
        action("Predict", "second", output="two"),
        action(
            "Speak", prompt='{{ who.answer }} {one} [{{late}}] {"k": {two}} {{7*7}}', inputs=["one", "two"]
        ),
        action("Speak", prompt="{one}", inputs=["two"], output="late"),
    )
    interpreter, client = interpreting(main, "a", "b", ask_user=lambda question: "{{one}}")
    await interpreter.run("Go")
    assert '\n{{one}} first [] {"k": second} {{7*7}}\n' in prompts(client)[0]
    assert "\ntwo: second\n" in prompts(client)[1]
    assert "\n{one}\n" in prompts(client)[1]


async def test_any_tool_can_be_added_and_needs_approval():
    def add_up(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    def speak(text: str) -> str:
        raise AssertionError

    main = chain(action("AddUp", output="sum"), action("Speak", "x"), action("AskUser", "{{sum}}"))
    agent = {"approve": lambda call: call.name == "add_up", "tools": [speak]}
    interpreter, client = interpreting(
        main, filled(a=2, b=3), "end", tools=[add_up], agent=agent, ask_user=str
    )
    outcome = await interpreter.run("Go")
    assert 'Action: {\n  "a": 2,\n  "b": 3,\n  "observation": "5"\n}' in outcome.trace
    assert "declined" in outcome.trace
    assert outcome.chat_history[1] == {"role": "AI", "message": "5"}
    assert "Add two numbers." in prompts(client)[0]


def test_a_missing_tool_or_entry_is_refused_before_any_call():
    with pytest.raises(ProgramError, match="sub, line 3: There is no tool 'Fly'"):
        interpreting(chain('Program {program:"sub"}'), others={"sub": chain(action("Fly"))})
    with pytest.raises(ProgramError, match="no program 'other' to start with, only: main"):
        interpreting(chain(), entry="other")


async def test_runs_may_overlap():
    async def echo(request):
        await asyncio.sleep(0)
        return request.messages[-1].text.splitlines()[0]

    main = chain(action("Predict", output="x"), action("Speak", "{{x}}"))
    interpreter, _ = interpreting(main, agent={"default": echo})
    outcomes = await asyncio.gather(*(interpreter.run(f"goal {n}") for n in range(5)))
    assert [outcome.answer for outcome in outcomes] == [f"Objective: goal {n}" for n in range(5)]


def pupil(request):
    """Answers well only for a known topic, or after an example."""
    text = "good" if len(request.messages) > 1 or "cats" in request.messages[-1].text else "bad"
    return Reply(Message("assistant", text), usage=Usage(input_tokens=3, output_tokens=1))


def is_good(objective, outcome):
    return outcome.answer == "good"


async def test_optimising_keeps_the_best_steps_for_each_node_and_measures_them(tmp_path):
    main = chain(action("Predict", prompt="Think"), action("Speak", prompt="Tell"))
    interpreter, client = interpreting(main, agent={"default": pupil})
    objectives = ["cats 1", "dogs", "cats 2", "cats 3"]
    found = await optimize(
        interpreter, objectives, held_out=["owls", "cats 4"], metric=is_good, max_examples=2
    )
    assert (found.before, found.after, len(found.steps), len(client.requests)) == (0.5, 1.0, 6, 16)
    assert found.usage == Usage(input_tokens=48, output_tokens=16)
    *examples, _ = client.requests[-1].messages
    assert [(m.role, m.text.splitlines()[0]) for m in examples] == [
        ("user", "Objective: cats 1"),
        ("assistant", "good"),
        ("user", "Objective: cats 2"),
        ("assistant", "good"),
    ]
    assert "Tell" in examples[0].text
    assert (await interpreter.run("owls")).answer == "bad"

    found.save(tmp_path / "found.json")
    loaded = Optimization.load(tmp_path / "found.json")
    assert loaded.steps[0] == found.steps[0]
    for text, answer in [(main, "good"), (main.replace("Tell", "Sing"), "bad")]:
        taught, _ = interpreting(text, agent={"default": pupil}, optimization=loaded)
        assert (await taught.run("owls")).answer == answer

    found.export(tmp_path / "chat.jsonl")
    lines = [json.loads(line) for line in (tmp_path / "chat.jsonl").read_text().splitlines()]
    assert len(lines) == 6
    assert lines[1] == {
        "messages": [{"role": "user", "content": examples[0].text}, {"role": "assistant", "content": "good"}]
    }
    (tmp_path / "found.json").write_text(filled(format="agency-optimization", version=1))
    with pytest.raises(FormatError, match="damaged: before"):
        Optimization.load(tmp_path / "found.json")


async def test_a_teacher_and_a_judge_with_a_threshold():
    def scored(score):
        return filled(criticism="c", score=score)

    teacher, taught = scripted("fine", scored(7), "poor", scored(6), scored(2), scored(9))
    interpreter, client = interpreting(chain(action("Speak")), "before", "after")
    found = await optimize(interpreter, ["a", "b"], held_out=["c"], teacher=teacher)
    assert ([step.reply for step in found.steps], found.before, found.after) == (["fine"], 0.2, 0.9)
    assert "Its answer: fine" in prompts(taught)[1]
    assert "Call Program: main" in prompts(taught)[1]
    assert client.remaining == 0


async def test_trials_keep_the_options_simulate_the_user_and_leave_nothing_behind(tmp_path):
    other = chain(action("AskUser", "Why?"), action("WriteFile", {"filename": "a", "content": "b"}))
    options = {"entry": "other", "max_steps": 2, "workspace": tmp_path, "ask_user": pytest.fail}
    interpreter, client = interpreting(chain(), *["x", "Unfinished."] * 2, others={"other": other}, **options)
    found = await optimize(interpreter, ["a"], held_out=["b"], metric=lambda *_: 1)
    assert (found.before, found.after, found.steps, client.remaining) == (0, 0, (), 0)
    assert not list(tmp_path.iterdir())


async def test_optimising_refuses_what_would_give_false_figures():
    interpreter, client = interpreting(chain(action("Speak")), agent={"default": "x"})
    with pytest.raises(ValueError, match="cannot also be learned from"):
        await optimize(interpreter, ["a"], held_out=["a"])
    with pytest.raises(ValueError, match="from 0 to 1, not 7"):
        await optimize(interpreter, ["a"], held_out=["b"], metric=lambda *_: 7)
    poor = Agent("a", client=Budget(client, calls=1))
    with pytest.raises(BudgetError):
        await optimize(
            Interpreter(poor, Program.parse(chain(action("Speak"))), embedder=Words()),
            ["a"],
            held_out=["b"],
            metric=is_good,
        )


@pytest.mark.slow
def test_the_command_takes_answers_from_the_user_and_writes_the_trace(tmp_path):
    with FakeServer(NO, "For how many?", "Cook for twelve", YES, "Stew.") as server:
        flags = ["--model", "openai:m", "--base-url", server.url, "--trace", "t.txt"]
        done = run_python(
            "-m", "agency", "program", "run", str(EXAMPLE), "Cook", *flags, stdin="Zwölf\n", cwd=tmp_path
        )
    assert (done.returncode, done.stdout) == (0, "Stew.\n")
    assert done.stderr.count("For how many?") == 1
    assert (tmp_path / "t.txt").read_text(encoding="utf-8") == f"{TRACE}\n"


async def test_runs_share_nothing_that_a_tool_keeps_for_a_conversation():
    seen = []

    def note(text: str):
        seen.append(current_scope().caller.conversation)

    interpreter, _ = interpreting(
        chain(action("note", "a"), action("note", "b")), tools=[note], agent={"default": "ok"}
    )
    for _ in range(2):
        await interpreter.run("Note it.")
    assert seen[0] == seen[1] != seen[2] == seen[3]
