"""The manual's pages on the five systems."""

import json
from pathlib import Path

from agency.systems import Optimization

from support.manual import blocks
from support.systems import Words, filled, of_kind, roles

APPROVED = filled(opinion="Good.", approved=True)


def shown(page):
    return "".join(blocks(page, "text"))


def test_a_system_shows_its_steps_and_says_how_it_ended(manual):
    step = "Thought: I should calculate it.\nAction: sandbox\n17 * 23"
    run = manual.run_page("docs/systems.md", step, "Final Answer: 391")
    assert run.err + run.out == shown("docs/systems.md")
    assert "Today is" in str(run.bodies[0])


def test_react_follows_the_protocol_and_then_takes_structured_steps(manual):
    answers, protocol, structured_answer = blocks("docs/react.md", "text")
    step, rest = protocol.split("\nObservation: ")
    observation, final = rest.splitlines()
    run = manual.run_page(
        "docs/react.md",
        *[f"{step}\nObservation: invented", final, "Final Answer: 20"],
        filled(thought="Multiply.", action="sandbox", input="17 * 23"),
        filled(thought="Done.", action="final_answer", input="391"),
    )
    assert run.out == answers + structured_answer
    assert not any("tools" in body for body in run.bodies)
    assert f"Observation: {observation}" in str(run.bodies[1])
    assert "invented" not in str(run.bodies[1])
    assert "2 to the power of 64" in str(run.bodies[2])
    may_answer = ["final_answer" in str(body["text"]["format"]) for body in run.bodies[3:]]
    assert may_answer == [False, True]


def test_the_task_loop_adds_a_task_and_keeps_its_answer(manual, monkeypatch):
    monkeypatch.setattr("agency.vectors._base.LocalEmbedder", Words)
    answer = "Bring bread, cheese and apples to the park at noon."
    run = manual.run_page(
        "docs/tasks.md",
        "Bread, cheese and apples.",
        filled(lacking="A place.", met=False, tasks=["Choose a place and a time."]),
        "The park, at noon.",
        filled(lacking="Nothing.", met=True, tasks=[]),
        answer,
    )
    assert run.out == f"{shown('docs/tasks.md')}\n{answer}\n"
    assert "Bread, cheese and apples." in str(run.bodies[2])
    assert (run.names["outcome"].stop, run.names["again"].stop) == ("done", "done")


def test_a_program_asks_before_it_answers_and_learns_examples(manual):
    unclear, clear = (filled(reason="So it seems.", answer=answer) for answer in ("NO", "YES"))
    run = manual.run_page(
        "docs/programs.md",
        *[unclear, "What do you have at home?", clear, "Make an omelette."],
        *[clear, "Seven minutes."],
        *[clear, "It depends. " * 20],
        *[clear, "Twelve minutes."],
    )
    assert run.out == shown("docs/programs.md") + "0.0 1.0\n"
    assert run.names["outcome"].answer == "Make an omelette."
    assert "Answer in English." in str(run.bodies[3])
    assert ["Seven minutes." in str(run.bodies[number]) for number in (7, 9)] == [False, True]
    assert tuple(Optimization.load("examples.json").steps) == run.names["found"].steps
    exported = [json.loads(line) for line in Path("steps.jsonl").read_text().splitlines()]
    assert exported[-1]["messages"][-1] == {"role": "assistant", "content": "Seven minutes."}


def test_a_leader_consults_a_critic_who_is_kept(manual):
    plan = [{"goal": "Find a critic.", "action": "invite"}, {"goal": "Have it checked.", "action": "talk"}]
    run = manual.run_page(
        "docs/society.md",
        filled(steps=plan),
        filled(name="Critic", persona="You judge names.", tools=[]),
        filled(to="Critic", message="Is Morning Crumb good?"),
        *[filled(steps=[]), "Yes."],
        *[APPROVED, "Call it Morning Crumb. The critic approves."],
    )
    assert run.out == shown("docs/society.md") + "['Leader', 'Critic']\n"
    assert "Critic answered: Yes." in str(run.bodies[-1])
    leader = [role.removeprefix("Leader/") for role in roles(run.names["outcome"]) if "Leader" in role]
    assert leader == ["planner", "executor", "executor", "checker", "writer"]


def test_the_prime_agent_reuses_a_starter(manual):
    answer = filled(action="answer", input="391")
    run = manual.run_page(
        "docs/microagents.md",
        filled(action="delegate", purpose="Calculate with numbers", input="17 times 23"),
        *[filled(action="sandbox", input="17 * 23"), answer],
        *[filled(criticism="Right.", score=4), answer],
    )
    assert run.out == shown("docs/microagents.md")
    assert of_kind(run.names["outcome"], "tool_end") == ["391"]
    assert Path("agents.db").exists()
