"""What every system does when a model repeats itself, runs out of steps, or writes a tool's input badly."""

import pytest

from agency import Budget, Message, ToolCall, TransientError
from agency.systems import Microagents, ReAct, Society, TaskLoop
from agency.systems._repeats import NUDGE, with_nudges
from agency.tools import Files

from support.helpers import calling, texts
from support.systems import Words, action, chain, filled, interpreting, prompts, scripted

YES = filled(opinion="Fine.", approved=True)
CALCULATE = filled(action="delegate", purpose="Calculate with numbers", input="6 * 7")
RUN = filled(action="sandbox", input="6 * 7")


def look() -> int:
    """Look the number up."""
    return 42


def nudged(client):
    return [NUDGE in prompt for prompt in prompts(client)]


@pytest.mark.parametrize(
    ("structured", "step", "last"),
    [
        (False, "Action: look", "Final Answer: 42"),
        (False, "Action: look", "42"),
        (
            True,
            filled(thought="Hm.", action="look", input=""),
            filled(thought="Hm.", action="final_answer", input="42"),
        ),
    ],
)
async def test_react_is_nudged_and_then_asked_for_its_best_answer(structured, step, last):
    agent, client = scripted(step, step, step, last, last)
    react = ReAct(agent, [look], structured=structured, max_steps=3)
    outcome = await react.run("What is it?")
    assert (outcome.stop, outcome.answer) == ("step_limit", "42")
    assert nudged(client)[:3] == [False, False, True]
    assert "What is it?\nThe observations were:\n42\nGive" in prompts(client)[-1]
    if structured:
        assert client.requests[-1].output_schema["properties"]["action"]["const"] == "final_answer"
        assert (await react.run("Again?")).stop == "done"


async def test_an_action_in_the_last_call_is_not_run():
    asked = []
    agent, _ = scripted(default="Action: look", approve=lambda call: asked.append(call) or True)
    outcome = await ReAct(agent, [look], max_steps=2).run("Go.")
    assert (outcome.stop, outcome.answer, len(asked)) == ("step_limit", "", 2)


@pytest.mark.parametrize(
    ("last", "answer", "kept"),
    [
        ("Final Answer: 42", "42", ["Final Answer: 42"]),
        ("Thought: More.", "", []),
        ("Action: look", "", []),
        (TransientError(), "", []),
    ],
)
async def test_a_follow_up_sees_only_the_answer_of_the_last_call(last, answer, kept):
    agent, client = scripted("Action: look", last, "Final Answer: x")
    react = ReAct(agent, [look], max_steps=1)
    assert (await react.run("One.")).answer == answer
    await react.run("Two.")
    assert texts(client.requests[-1].messages)[3:] == ["Observation: 42", *kept, "Question: Two."]


async def test_the_call_for_arguments_sees_the_results_so_far(tmp_path):
    agent, client = scripted(filled(thought="Hm.", action="look", input="x"), *SCRIPTS["react"])
    await ReAct(agent, [look, Files(tmp_path)], structured=True).run("Go.")
    assert "The results so far:\n42\n" in prompts(client)[2]


async def test_an_object_without_a_required_field_is_asked_for_again(tmp_path):
    step = filled(thought="Hm.", action="files", input=filled(path="a.txt", content="hi"))
    agent, _ = scripted(step, *SCRIPTS["react"][1:])
    await ReAct(agent, [Files(tmp_path)], structured=True).run("Go.")
    assert (tmp_path / "a.txt").read_text() == "hi"


async def test_a_last_call_that_fails_does_not_hide_why_the_run_stopped(caplog):
    agent, client = scripted("Action: look", TransientError("Down."), "Action: look")
    assert (await ReAct(agent, [look], max_steps=1).run("Go.")).stop == "step_limit"
    assert "The last call for an answer failed: Down." in caplog.text
    poor = agent.fork(client=Budget(client, calls=1))
    assert (await ReAct(poor, [look], max_steps=1).run("Go.")).stop == "step_limit"


def exchange(name, arguments, result):
    call = ToolCall("c", name, arguments)
    return [Message("assistant", "", tool_calls=[call]), Message("tool", result, tool_call_id="c")]


@pytest.mark.parametrize(
    ("between", "result", "is_nudged"),
    [
        ([], "FAIL", True),
        ([], "FAIL at 12:01", True),
        (exchange("edit", "{}", "Done."), "FAIL", True),
        (exchange("edit", "{}", "Done."), "PASS", False),
        ([Message("user", "Once more, please.")], "FAIL", False),
    ],
)
def test_what_counts_as_a_repeat(between, result, is_nudged):
    history = [
        *exchange("test", '{"a": 1, "b": 2}', "FAIL"),
        *between,
        *exchange("test", '{"b":2,"a":1}', result),
    ]
    *earlier, last = with_nudges(history, "Stop.")
    assert (earlier, last.text) == (history[:-1], result + "\nStop." * is_nudged)


async def test_a_task_that_repeats_a_call_is_nudged():
    met = filled(lacking="", met=True, tasks=[], deliverable=[1])
    agent, client = scripted(calling("look"), calling("look", "c2"), "42", met, tools=[look])
    assert (await TaskLoop(agent, embedder=Words()).run("Go.")).answer == "42"
    assert nudged(client) == [False, False, True, False]


async def test_a_microagent_is_nudged_and_the_prime_answers_from_its_unfinished_work():
    agent, client = scripted(CALCULATE, RUN, RUN, RUN, filled(action="answer", input="42"))
    outcome = await Microagents(agent, max_steps=4).run("Six sevens?")
    assert (outcome.stop, outcome.answer) == ("step_limit", "42")
    assert nudged(client)[:4] == [False, False, False, True]
    assert "Ran sandbox: 6 * 7\nResult: 42" in prompts(client)[-1]


async def test_a_leader_answers_from_a_friends_unfinished_work():
    def plan(*actions):
        return [filled(steps=[{"action": action, "goal": "x"} for action in actions])]

    invite = [filled(name="Ann", persona="x", tools=["sandbox"]), filled(to="Ann", message="Go.")]
    ann = [*plan("use", "use"), YES, filled(tool="sandbox", input="6 * 7")]
    agent, client = scripted(*plan("invite", "talk"), *invite, *ann, "42")
    outcome = await Society(agent, max_steps=5).run("Six sevens?")
    assert (outcome.stop, outcome.answer) == ("step_limit", "42")
    assert "Ann ran out of steps" in prompts(client)[-1]
    assert "and got: 42" in prompts(client)[-1]


async def test_a_program_answers_from_its_steps_and_not_with_what_it_said_on_the_way():
    main = chain(action("Speak", "One moment."), action("look"), action("Speak"))
    interpreter, client = interpreting(main, "42", tools=[look], max_steps=2)
    outcome = await interpreter.run("What is it?")
    assert (outcome.stop, outcome.answer) == ("step_limit", "42")
    assert '"observation": "42"' in prompts(client)[0]


LOOSE = "write hi into a.txt"
ARGUMENTS = filled(action="write", path="a.txt", content="hi")
SCRIPTS = {
    "react": [
        filled(thought="Hm.", action="files", input=LOOSE),
        ARGUMENTS,
        filled(thought="Hm.", action="final_answer", input="Done."),
    ],
    "society": [
        *[filled(steps=[{"action": "use", "goal": "x"}]), YES],
        *[filled(tool="files", input=LOOSE), ARGUMENTS, YES, YES, "Done."],
    ],
    "micro": [
        *[CALCULATE, filled(action="files", input=LOOSE), ARGUMENTS],
        *[
            filled(action="answer", input="x"),
            filled(criticism="x", score=5),
            filled(action="answer", input="Done."),
        ],
    ],
}


@pytest.mark.parametrize("is_loose", [True, False])
@pytest.mark.parametrize("name", SCRIPTS)
async def test_an_input_that_is_no_object_is_asked_for_again_with_the_tools_schema(name, is_loose, tmp_path):
    script = SCRIPTS[name]
    if not is_loose:
        script = [step.replace(LOOSE, ARGUMENTS.replace('"', '\\"')) for step in script if step != ARGUMENTS]
    agent, client = scripted(*script, tools=[Files(tmp_path)])
    system = {"react": lambda a: ReAct(a, structured=True), "society": Society, "micro": Microagents}[name](
        agent
    )
    assert ((await system.run("Go.")).answer, (tmp_path / "a.txt").read_text()) == ("Done.", "hi")
    assert (
        sum("start_line" in (r.output_schema or {}).get("properties", ()) for r in client.requests)
        == is_loose
    )
