"""Prompts give today's date, and recordings outlast it."""

from datetime import datetime

import pytest

from agency import Agent, Cached, CacheMissError, MemoryCache, Recordings, Request
from agency.systems import Interpreter, Microagents, Program, ReAct, Society, TaskLoop, optimize
from agency.testing import ScriptedClient

from support.systems import Words, action, chain, filled, interpreting

SYSTEMS = {
    "react": (ReAct, ["Final Answer: x"]),
    "tasks": (
        lambda a: TaskLoop(a, embedder=Words()),
        ["Today is Monday, 2031-03-03.", filled(lacking="", met=True, tasks=[]), "x"],
    ),
    "program": (lambda a: Interpreter(a, Program.parse(chain(action("Predict")))), ["Hm.", "x"]),
    "society": (Society, [filled(steps=[]), "x"]),
    "micro": (
        Microagents,
        [
            filled(action="delegate", purpose="Calculate with numbers", input="q"),
            *[filled(action="answer", input="x"), filled(criticism="", score=5)],
            filled(action="answer", input="x"),
        ],
    ),
}


@pytest.fixture
def set_day(monkeypatch):
    def set_day(day):
        monkeypatch.setattr("agency.systems._run.unix_time", datetime(2031, 3, day, 12).timestamp)

    set_day(3)
    return set_day


def cached(cache, *steps, **options):
    client = ScriptedClient(*steps)
    return Agent("a", client=Cached(client, cache, namespace="n", **options)), client


@pytest.mark.parametrize("name", SYSTEMS)
async def test_every_role_has_the_date_and_a_recording_replays_the_next_day(name, set_day, tmp_path):
    make, script = SYSTEMS[name]
    agent, client = cached(Recordings(tmp_path), *script)
    await make(agent).run("Go.")
    told = [any("Today is Monday, 2031-03-03." in m.text for m in r.messages) for r in client.requests]
    assert told == [True] * len(script)
    set_day(4)
    for replay_only in (True, False):
        assert (await make(cached(Recordings(tmp_path), replay_only=replay_only)[0]).run("Go.")).answer == "x"
    with pytest.raises(CacheMissError):
        await make(cached(Recordings(tmp_path), replay_only=True)[0]).run("Stop.")


async def test_an_ordinary_cache_does_not_answer_with_yesterday(set_day):
    cache = MemoryCache()
    agent, _ = cached(cache, "Final Answer: Monday", "Final Answer: Tuesday")
    answers = []
    for day, asked in [
        (3, agent),
        (3, agent),
        (4, cached(cache, replay_only=True)[0]),
        (4, agent),
        (4, agent),
    ]:
        set_day(day)
        answers.append((await ReAct(asked).run("What day is it?")).answer)
    assert answers == ["Monday"] * 3 + ["Tuesday"] * 2


async def test_a_follow_up_after_midnight_has_the_new_date(set_day):
    client = ScriptedClient(default="Final Answer: x")
    react = ReAct(Agent("a", client=client))
    await react.run("One.")
    set_day(4)
    await react.run("Two.")
    request = client.requests[-1]
    assert (request.today, "03-03" in str(request.messages)) == ("Tuesday, 2031-03-04", False)
    assert Request.from_dict(request.to_dict()) == request


async def test_a_learned_example_holds_no_date(set_day):
    interpreter, _ = interpreting(chain(action("Speak")), agent={"default": "x"})
    [step] = (await optimize(interpreter, ["a"], held_out=["b"], metric=lambda *_: 1)).steps
    assert step.prompt.startswith("Objective: a\n")
    assert "2031" not in step.prompt


async def test_a_recording_of_the_optimisers_judge_replays_the_next_day(set_day, tmp_path):
    async def score(agent):
        interpreter = Interpreter(agent, Program.parse(chain(action("Speak", "x"))), embedder=Words())
        return (await optimize(interpreter, ["a"], held_out=["b"])).before

    assert await score(cached(Recordings(tmp_path), *[filled(criticism="", score=9)] * 2)[0]) == 0.9
    set_day(4)
    assert await score(cached(Recordings(tmp_path), replay_only=True)[0]) == 0.9
