import asyncio
import json
import re
import sqlite3
from contextlib import closing
from datetime import date

import pytest

from agency import Agent, AuthError, Budget, Tool
from agency.cli._micro import original_provider
from agency.cli._web.board import Board
from agency.providers import Local
from agency.systems import Microagents
from agency.testing import FakeServer, ScriptedClient
from agency.tools import Fetch, Python

from support.commands import run_agency
from support.helpers import forever, said, until
from support.site import api, site
from support.systems import Words, filled, of_kind, prompts, roles, scripted


def delegate(purpose, text="q"):
    return filled(action="delegate", purpose=purpose, input=text)


def code(text):
    return filled(action="sandbox", input=text)


def answer(text):
    return filled(action="answer", input=text)


def choose(purpose):
    return filled(agent=purpose)


def score(number, criticism="Noted."):
    return filled(criticism=criticism, score=number)


class Cast:
    """A model with a script for each agent, found by the first line of its instructions.

    Candidates for a purpose get the instructions "<purpose> 0" to "<purpose> 2", and each rewrite adds a "+".
    An agent with no script never replies. The judge gives the score that is the answer's last character.
    """

    def __init__(self, prime, **scripts):
        self.scripts = {"prime": list(prime)} | {key.replace("_", " "): list(s) for key, s in scripts.items()}

    async def __call__(self, request):
        text = request.messages[-1].text
        if text.startswith("Write the instructions"):
            return f"{text.splitlines()[0].partition(': ')[2]} {request.sample}"
        if "Write better instructions" in text:
            return text.splitlines()[2] + "+"
        if "Criticise its work" in text:
            return score(int(re.search(r"Answered: .*(\d)", text)[1]), "I give it 1/5, not 4 or 5.")
        if text.startswith("An agent is wanted"):
            return filled(agent=self.scripts["chooser"].pop(0))
        name = "prime" if text.startswith("You answer the user") else text.splitlines()[0].rstrip("+")
        if not self.scripts.get(name):
            await forever(request)
        step = self.scripts[name].pop(0)
        if isinstance(step, Exception):
            raise step
        return await step() if callable(step) else step


def micro(prime, options=None, **scripts):
    agent, client = scripted(default=Cast(prime, **scripts))
    return Microagents(agent, **{"embedder": Words(), "starters": False} | (options or {})), client


def asked(client, words):
    return [prompt for prompt in prompts(client) if words in prompt]


async def test_a_caller_is_told_what_failed_agents_found_but_not_their_answers():
    scripts = {f"add_{n}": [code(f"print(40 + {n})"), answer("guess 1")] for n in range(3)}
    team, client = micro([delegate("add"), answer("Unsure.")], {"max_evolutions": 0}, **scripts)
    assert (await team.run("Add.")).stop == "gave_up"
    assert all(f"print(40 + {n})\nResult: 4{n}" in prompts(client)[-1] for n in range(3))
    assert "guess" not in prompts(client)[-1]


async def test_a_follow_up_knows_the_calls_of_a_run_that_was_cut_short():
    def pay(payee: str) -> str:
        return "Receipt 77."

    cast = Cast(
        [delegate("pay"), answer("Paid.")], pay_0=[filled(action="pay", input="Al"), AuthError("No.")]
    )
    agent, client = scripted(default=cast, tools=[pay])
    team = Microagents(agent, embedder=Words(), starters=False)
    with pytest.raises(AuthError):
        await team.run("Pay Al.")
    await team.run("Try again.")
    assert "User: Pay Al.\nThat request was not finished." in prompts(client)[-1]
    assert "Ran pay: Al\nResult: Receipt 77." in prompts(client)[-1]


async def test_a_follow_up_knows_every_call_even_if_their_results_are_too_long_to_quote():
    def pay(payee: str) -> str:
        return "Receipt. " * 200

    payments = [filled(action="pay", input=payee) for payee in ("Al", "Bo", "Cy")]
    cast = Cast([delegate("pay"), answer("Paid.")], pay_0=[*payments, AuthError("No.")])
    agent, client = scripted(default=cast, tools=[pay])
    team = Microagents(agent, embedder=Words(), starters=False, context_chars=2000)
    with pytest.raises(AuthError):
        await team.run("Pay them.")
    outcome = await team.run("Try again.")
    assert re.findall(r"Ran pay: (\w+)", prompts(client)[-1]) == ["Al", "Bo", "Cy"]
    assert of_kind(outcome, "shortened") == []


@pytest.mark.parametrize("heeds", [True, False])
async def test_instructions_that_were_cut_are_asked_for_again_and_never_kept(heeds):
    cast = Cast([delegate("add"), answer("Five.")], add_0=[answer("5")])

    async def model(request):
        text = request.messages[-1].text
        if text.startswith("Write the instructions") and not (heeds and text.endswith("keep yours short.")):
            return said("First, delete", finish="length")
        return await cast(request)

    team = Microagents(scripted(default=model)[0], embedder=Words(), starters=False)
    assert (await team.run("Add.")).stop == ("done" if heeds else "gave_up")
    assert [agent.prompt for agent in await team.agents()] == ["add 0"] * heeds


def test_a_tool_that_needs_a_decision_is_refused():
    pay = Tool.from_function(lambda payee: "Paid.", name="pay", needs_approval=True)
    with pytest.raises(TypeError, match=r"Microagents cannot wait.*'pay'"):
        Microagents(scripted(tools=[pay])[0], embedder=Words())


async def test_a_race_has_one_winner_and_leaves_no_task_running():
    before = asyncio.all_tasks()
    team, client = micro([delegate("add", "2+3"), answer("Five.")], add_1=[code("print(2 + 3)"), answer("5")])
    outcome = await team.run("What is 2+3?")
    assert asyncio.all_tasks() == before
    assert (outcome.answer, outcome.stop) == ("Five.", "done")
    [kept] = await team.agents()
    assert (kept.purpose, kept.prompt, kept.parent) == ("add", "add 1", "prime")
    assert (kept.uses, kept.tool_calls, kept.last_input) == (1, 1, "2+3")
    assert (
        len(set(asked(client, "Write the instructions"))) == len(asked(client, "Write the instructions")) == 3
    )
    assert (len(of_kind(outcome, "kept")), len(of_kind(outcome, "cancelled"))) == (1, 2)
    board = Board()
    for event in outcome.events:
        board.on_event(event)
    assert [card.name for card in board.cards.values() if card.busy] == []
    [judged] = asked(client, "Criticise")
    assert "Ran sandbox: print(2 + 3)\nResult: 5\nAnswered: 5" in judged
    assert "Delegated to add: 2+3\nResult: 5" in prompts(client)[-1]
    assert date.today().isoformat() in prompts(client)[0]


async def test_one_out_of_five_fails_and_the_prompt_is_rewritten_from_the_failure():
    script = [code("print('half way')\n1 / 0"), answer("Query Solved: 1"), answer("now 4")]
    team, client = micro([delegate("add"), answer("Done.")], add_0=script)
    outcome = await team.run("Go.")
    assert [event.data["score"] for event in outcome.events if event.kind == "verdict"] == [1, 4]
    [rewrite] = asked(client, "Write better")
    assert all(part in rewrite for part in ("half way", "ZeroDivisionError", "I give it 1/5"))
    assert [(agent.prompt, agent.evolutions) for agent in await team.agents()] == [("add 0+", 1)]


async def test_when_no_candidate_passes_nothing_is_kept_and_the_caller_is_told():
    bad = [answer("3")] * 3
    team, client = micro([delegate("add"), answer("I could not.")], add_0=bad, add_1=bad, add_2=bad)
    outcome = await team.run("Go.")
    assert (outcome.stop, outcome.answer, await team.agents()) == ("gave_up", "I could not.", [])
    assert (len(asked(client, "Write better")), len(asked(client, "Criticise"))) == (6, 9)
    assert "Error: No new agent passed the judge." in prompts(client)[-1]


async def test_an_error_in_a_candidate_is_raised_and_stops_the_others():
    before = asyncio.all_tasks()
    team, _ = micro([delegate("add")], add_2=[AuthError("No key.")])
    with pytest.raises(AuthError):
        await team.run("Go.")
    assert asyncio.all_tasks() == before


async def test_cancelling_stops_every_level():
    before = asyncio.all_tasks()
    team, client = micro([delegate("add")], add_0=[delegate("carry")])
    running = asyncio.create_task(team.run("Go."))
    await until(lambda: len(asked(client, "Choose your next action")) == 7)
    await asyncio.wait([running] * running.cancel())
    assert (asyncio.all_tasks(), await team.agents()) == (before, [])


async def test_children_are_kept_only_with_a_winner_and_seen_only_by_their_parent():
    lose = [delegate("lost"), answer("1"), answer("1"), answer("1")]
    team, client = micro(
        [delegate("trip"), delegate("maps"), answer("Done.")],
        trip_0=lose,
        lost_0=[answer("5")],
        trip_1=[delegate("maps"), delegate("maps"), code("1"), answer("5")],
        maps_0=[answer("a 5"), answer("b 5"), answer("c 5")],
    )
    outcome = await team.run("Go.")
    assert "lost" in [event.agent.split()[0] for event in outcome.events if event.kind == "kept"]
    trip, inner, outer = await team.agents()
    assert [(a.purpose, a.parent, a.uses) for a in (trip, inner, outer)] == [
        ("trip", "prime", 1),
        ("maps", trip.id, 2),
        ("maps", "prime", 1),
    ]
    assert "an agent already: trip\n" in asked(client, "You answer the user")[1]
    await team.delete("prime")
    await team.delete(trip.id)
    assert await team.agents() == [outer]


@pytest.mark.parametrize(
    ("purpose", "chosen", "reused"),
    [("CSV into JSON", ["CSV to JSON"], True), ("JSON to CSV", ["none"], False), ("a poem", [], False)],
)
async def test_the_embedding_shortlists_and_the_model_chooses(purpose, chosen, reused):
    scripts = {"CSV to JSON 0": [answer("5")] * 2, f"{purpose} 0": [answer("4")], "chooser": chosen}
    team, client = micro([delegate("CSV to JSON"), delegate(purpose, "[1]"), answer("Done.")], **scripts)
    assert len(of_kind(await team.run("Go."), "reused")) == reused
    assert len(await team.agents()) == 2 - reused
    shown = [
        f"purpose: {purpose}\nIts request will be: [1]" in text for text in asked(client, "- CSV to JSON")
    ]
    assert shown == [True] * len(chosen)


async def test_the_prime_may_answer_by_itself_and_sees_its_last_answer_whole():
    long = "word " * 1200 + "end"
    team, client = micro([answer(long), answer("Short.")])
    await team.run("Write.")
    outcome = await team.run("Thanks, make that shorter.")
    assert (outcome.stop, outcome.answer, roles(outcome)) == ("done", "Short.", ["a/actor"])
    assert long in prompts(client)[-1]


@pytest.mark.parametrize(
    "evasion",
    [
        filled(action="answer", input="Das kann ich nicht.", input_is="inability"),
        filled(action="answer", input="Counting comes next.", input_is="plan"),
        filled(needs="calculation", action="answer", input="About 400,000.", input_is="result"),
        answer("I'm sorry, but I don't have access to files."),
        answer("To answer that, I will delegate the sum."),
    ],
)
@pytest.mark.parametrize("persists", [False, True])
async def test_a_prime_that_leaves_work_undone_must_delegate_it_and_is_not_done_otherwise(evasion, persists):
    # An empty purpose is refused, so the prime that persists gets no agent.
    moves = [delegate(""), evasion] if persists else [delegate("add"), answer("Five.")]
    team, client = micro([evasion, *moves], add_0=[answer("5")])
    outcome = await team.run("Go.")
    assert client.requests[1].output_schema["properties"]["action"]["const"] == "delegate"
    expected = ("gave_up", json.loads(evasion)["input"]) if persists else ("done", "Five.")
    assert (outcome.stop, outcome.answer) == expected


@pytest.mark.parametrize("words", ["I cannot open the door.", "I will count the days."])
@pytest.mark.parametrize("answers_first", [False, True])
async def test_a_translation_that_passed_is_not_taken_for_the_primes_own_words(words, answers_first):
    moves = [answer(words)] * answers_first + [delegate("translate"), answer(words)]
    team, _ = micro(moves, translate_0=[answer(f"{words} 5")] * 2)
    outcome = await team.run("Translate this.")
    assert (outcome.stop, outcome.answer) == ("done", words)


async def test_a_prime_that_stops_half_way_goes_on():
    half = answer("Next, I will calculate the rest.")
    team, _ = micro([delegate("add"), half, delegate("add"), answer("Ten.")], add_0=[answer("5")] * 2)
    outcome = await team.run("Go.")
    assert (outcome.stop, outcome.answer) == ("done", "Ten.")


@pytest.mark.parametrize(
    ("fields", "stop"),
    [
        ({"needs": "nothing", "input": "Hello! I can't wait to help.", "input_is": "result"}, "done"),
        ({"needs": "nothing", "input": "I will be late. I cannot come.", "input_is": "result"}, "done"),
        ({"needs": "file", "input": "Which file?", "input_is": "question"}, "done"),
        ({"needs": "tool", "input": "That would do harm.", "input_is": "refusal"}, "gave_up"),
    ],
)
async def test_talk_takes_one_call_and_a_refusal_is_not_overruled(fields, stop):
    team, client = micro([filled(action="answer", **fields)])
    assert ((await team.run("Hi.")).stop, len(client.requests)) == (stop, 1)


async def test_the_middle_of_a_long_result_is_kept_if_it_bears_on_the_request():
    def read(name: str) -> str:
        return "Nothing here.\n" * 3000 + "The vault opens with 7741.\n" + "Nothing here.\n" * 3000

    cast = Cast(
        [delegate("find", "What opens the vault?"), answer("7741")],
        find_0=[filled(action="read", input="x"), answer("5")],
    )
    agent, client = scripted(default=cast, tools=[read])
    outcome = await Microagents(agent, embedder=Words(), starters=False, context_chars=3000).run("Go.")
    for prompt in asked(client, "Ran read"):
        assert "The vault opens with 7741." in prompt
        assert "characters cut" in prompt
    assert len(asked(client, "Ran read")) == 2
    assert "a result of read" in of_kind(outcome, "shortened")[0]


async def test_an_early_turn_of_a_long_conversation_is_recalled():
    team, client = micro([answer("Noted. " * 30)] * 16, {"context_chars": 1500})
    for request in ["My cat is called Miso.", *["More talk."] * 14, "What is my cat called?"]:
        outcome = await team.run(request)
    assert "Miso" in prompts(client)[-1]
    assert "the conversation" in of_kind(outcome, "shortened")[0]


def mailing(prime, options=None, **scripts):
    """A team with a tool that has a side effect, and what that has sent."""
    sent = []

    async def send(text: str) -> str:
        """Send a letter."""
        sent.append(text)
        await asyncio.sleep(0.01)
        return f"sent {text}"

    agent, client = scripted(default=Cast(prime, **scripts), tools=[send])
    return Microagents(agent, embedder=Words(), starters=False, **options or {}), client, sent


def send(text):
    return filled(action="send", input=text)


async def test_with_a_tool_that_has_side_effects_no_second_candidate_is_made_if_the_first_passes():
    scripts = {f"mail_{n}": [send(f"Hello, in manner {n}"), answer("5")] for n in range(3)}
    team, client, sent = mailing([delegate("mail"), answer("Done.")], **scripts)
    outcome = await team.run("Go.")
    assert (outcome.stop, sent, len(client.requests)) == ("done", ["Hello, in manner 0"], 6)
    assert (of_kind(outcome, "candidate"), of_kind(outcome, "cancelled")) == (["number 1"], [])


async def test_a_model_in_this_process_gets_the_next_candidate_only_after_one_has_failed(monkeypatch):
    monkeypatch.setattr("agency.providers.local.import_engine", lambda: None)
    cast = Cast([delegate("add"), answer("Five.")], add_0=[answer("1")], add_1=[answer("5")])

    class Wrapper:
        client = Local("never/loaded")
        complete = ScriptedClient(default=cast).complete

    team = Microagents(Agent("a", client=Wrapper()), embedder=Words(), starters=False, max_evolutions=0)
    kinds = [e.kind for e in (await team.run("Go.")).events if e.kind in ("candidate", "failed", "kept")]
    assert kinds == ["candidate", "failed", "candidate", "kept"]


async def test_what_a_failed_candidate_did_is_shown_to_the_next_and_not_done_again():
    scripts = {"mail_0": [send("hi"), answer("1")], "mail_1": [send("hi"), answer("5")]}
    team, client, sent = mailing([delegate("mail"), answer("Done.")], {"max_evolutions": 0}, **scripts)
    outcome = await team.run("Go.")
    assert (outcome.stop, sent, len(of_kind(outcome, "skipped"))) == ("done", ["hi"], 1)
    assert "An earlier attempt did this, so it stands. Ran send: hi" in asked(client, "Criticise")[-1]


async def test_a_call_that_must_run_again_does_when_it_is_chosen_twice():
    script = [send("check"), answer("1"), send("fix"), send("check"), send("check"), answer("5")]
    team, client, sent = mailing([delegate("mail"), answer("Done.")], mail_0=script)
    assert ((await team.run("Go.")).stop, sent) == ("done", ["check", "fix", "check"])
    assert asked(client, "Choose it again only if it must")


async def test_failed_helpers_and_a_second_delegation_do_not_repeat_a_side_effect():
    scripts = {f"mail_{n}": [answer("1")] * 9 for n in (1, 2)}
    scripts["mail_0"] = [delegate("post"), delegate("post"), answer("1")]
    prime = [delegate("mail"), delegate("post"), answer("No.")]

    async def model(request):
        text = request.messages[-1].text
        if text.startswith("post") and "Choose your next" in text:
            return answer("1") if "\nRan send" in text else send("hi")
        return await cast(request)

    cast = Cast(prime, **scripts)
    team, _, sent = mailing([], {"max_evolutions": 0})
    team.agent = team.agent.fork(client=(client := ScriptedClient(default=model)))
    assert ((await team.run("Go.")).stop, sent) == ("gave_up", ["hi"])
    assert "An earlier attempt did this, so it stands. Ran send: hi" in prompts(client)[-1]


async def test_helpers_of_different_candidates_do_not_each_have_the_side_effect():
    scripts = {f"mail_{n}": [delegate("post"), answer("5")] for n in range(3)}
    scripts |= {f"post_{n}": [send(f"{n}")] * 3 for n in range(3)}

    async def model(request):
        text = request.messages[-1].text
        return answer("5") if text.startswith("post") and "Result: sent" in text else await cast(request)

    cast = Cast([delegate("mail"), answer("Done.")], **scripts)
    team, client, sent = mailing([])
    team.agent = team.agent.fork(client=ScriptedClient(default=model))
    assert ((await team.run("Go.")).stop, len(sent), client.requests) == ("done", 1, [])


async def test_one_that_keeps_failing_is_demoted_and_replaced(tmp_path):
    marks = "5115111"
    team, _ = micro(
        [delegate("add"), answer("Done.")] * 8, {"path": tmp_path / "a.db"}, add_0=map(answer, marks + "4")
    )
    outcomes = [await team.run("Go.") for _ in range(8)]
    assert [outcome.stop == "done" for outcome in outcomes] == [mark > "3" for mark in marks + "4"]
    assert [len(of_kind(outcome, "demoted")) for outcome in outcomes] == [0, 0, 0, 0, 0, 0, 1, 0]
    assert [(a.uses, a.failures, a.demoted) for a in await team.agents()] == [(7, 5, True), (1, 0, False)]


async def test_depth_and_moves_are_bounded_and_nobody_calls_itself():
    options = {"max_depth": 2, "max_moves": 3}
    team, client = micro(
        [delegate("a"), answer("Done.")],
        options,
        a_0=[delegate("A."), delegate("b", "x] y]"), answer("5")],
        b_0=[answer("5")],
    )
    await team.run("Go.")
    choices = {}
    for request in client.requests:
        if action := (request.output_schema or {}).get("properties", {}).get("action"):
            choices.setdefault(request.messages[-1].text[:3], []).append(
                action.get("enum") or [action["const"]]
            )
    assert choices["You"] == [["delegate", "answer"]] * 2
    assert choices["a 0"] == [["sandbox", "delegate", "answer"]] * 2 + [["answer"]]
    assert choices["b 0"] == [["sandbox", "answer"]]
    assert asked(client, "Error: Name a purpose that differs")
    assert asked(client, "b 0\n")[0].count("Request: x] y]\n") == 1


async def test_endless_delegation_ends_at_the_step_limit_or_the_budget():
    def eager(request):
        if '"delegate"' not in json.dumps(request.output_schema):
            return answer("So far.")
        return delegate(f"job {len(client.requests)}")

    agent, client = scripted(default=eager)
    options = {"embedder": Words(), "starters": False, "max_depth": 50, "reuse_score": 0.9}
    assert (await Microagents(agent, max_steps=20, **options).run("Go.")).stop == "step_limit"
    assert len(asked(client, "Choose your next action")) == 20 + 1
    assert len(client.requests) <= 80
    limited = Agent("a", client=Budget(client, calls=10))
    assert (await Microagents(limited, **options).run("Go.")).stop == "budget"


async def test_a_candidate_before_the_judge_can_win_with_the_last_step():
    team, _ = micro(
        [delegate("add"), answer("Five.")],
        {"max_steps": 4},
        add_0=[code("1")],
        add_1=[code("1")],
        add_2=[answer("5")],
    )
    outcome = await team.run("Go.")
    assert (outcome.stop, outcome.answer, len(await team.agents())) == ("step_limit", "Five.", 1)


async def test_racing_code_keeps_its_output_apart_and_cannot_see_the_host(monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    spy = "import os\nprint(os.environ['SECRET'])"
    scripts = {f"add_{n}": [code(f"for _ in range(50): print({n}, end='')"), code(spy)] for n in range(3)}
    events = []
    team, _ = micro([delegate("add")], {"on_event": events.append}, **scripts)
    running = asyncio.create_task(team.run("Go."))
    await until(lambda: sum(event.kind == "tool_end" for event in events) == 6)
    await asyncio.wait([running] * running.cancel())
    results = {event.text for event in events if event.kind == "tool_end"}
    assert {"0" * 50, "1" * 50, "2" * 50} < results
    assert "hunter2" not in str(results)


async def test_a_judge_that_gives_no_verdict_does_not_count_against_the_agent():
    agent, _ = scripted(delegate("Calculate with numbers"), answer("4"), *["Hm."] * 3, answer("No idea."))
    team = Microagents(agent)
    assert (await team.run("2+2?")).stop == "gave_up"
    assert {agent.failures for agent in await team.agents()} == {0}


@pytest.mark.parametrize("code_tool", [None, Python(isolated=False)], ids=["sandbox", "host"])
async def test_a_web_agent_is_told_when_its_code_cannot_fetch(code_tool):
    def fetch(url: str) -> str:
        """Read a page."""
        return "page"

    moves = [filled(action="fetch", input="u"), answer("4"), score(5), answer("4")]
    agent, client = scripted(delegate("Look up a topic on Wikipedia"), *moves)
    outcome = await Microagents(agent, code_tool=code_tool, fetch=fetch).run("Go.")
    assert of_kind(outcome, "tool_end") == ["page"]
    assert ("Code cannot call fetch" in prompts(client)[1]) == (code_tool is not None)


async def test_follow_ups_see_the_conversation():
    team, client = micro([delegate("add"), answer("Five.")] * 2, add_0=[answer("5")] * 2)
    await team.run("2+3?")
    await team.run("And again?")
    assert "User: 2+3?\nYou: Five." in prompts(client)[-1]


async def test_purposes_are_embedded_once_for_each_model(tmp_path):
    seen = []
    for embedder in (Words(), Words(), Words("other"), Words(size=64)):
        agent, _ = scripted(
            delegate("calculate with big numbers"),
            choose("Calculate with numbers"),
            answer("4"),
            score(5),
            answer("4"),
        )
        outcome = await Microagents(agent, path=tmp_path / "a.db", embedder=embedder).run("2+2?")
        seen.append(len(embedder.seen))
    assert roles(outcome)[2:4] == [
        f"Calculate with numbers [calculate]/{role}" for role in ("actor", "judge")
    ]
    assert seen == [12, 1, 12, 12]


async def test_an_agent_that_used_the_web_is_left_out_without_it(tmp_path):
    with site({"/": (200, {}, b"news")}) as (port, _):
        script = [code(f"fetch('http://127.0.0.1:{port}/')"), answer("5")]
        options = {"path": tmp_path / "a.db", "fetch": Fetch(allow_hosts=["127.0.0.1"])}
        team, client = micro([delegate("news"), answer("Done.")], options, news_0=script)
        assert of_kind(await team.run("Go."), "tool_end") == ["'news'"]
    assert "already: news" in prompts(client)[-1]
    team, client = micro(
        [delegate("news"), answer("Done.")], {"path": tmp_path / "a.db"}, news_0=[answer("5")]
    )
    assert not of_kind(await team.run("Go."), "reused")


@pytest.mark.integration
async def test_the_real_embedder_finds_a_reworded_purpose(real_embedder):
    agent, _ = scripted(
        delegate("Count the words and letters of a text"),
        choose("Count letters and words in a text"),
        answer("4"),
        score(5),
        answer("4"),
    )
    assert of_kind(await Microagents(agent, embedder=real_embedder).run("Go."), "reused") == [""]


def test_bad_arguments_are_refused():
    agent = Agent("a", client=ScriptedClient(), tools=[Tool.from_function(code, name="answer")])
    with pytest.raises(ValueError, match="action named 'answer'"):
        Microagents(agent)
    with pytest.raises(TypeError, match="code_tool must take one argument"):
        Microagents(scripted()[0], code_tool=Tool.from_function(lambda a, b: "", name="two"))


def command(*arguments, cwd):
    return run_agency("micro", *arguments, cwd=cwd)


@pytest.mark.slow
def test_a_second_process_reuses_an_agent_with_no_creation_call_and_the_command_manages_them(tmp_path):
    team, _ = micro(
        [delegate("rhyme"), answer("Done.")], {"path": tmp_path / "mine.db"}, rhyme_2=[answer("5")]
    )
    asyncio.run(team.run("Go."))
    [made] = asyncio.run(team.agents())
    with FakeServer(delegate("Rhyme", "cat"), answer("hat"), score(5), answer("Hat.")) as server:
        settings = (
            f"OPENAI_KEY=old\nOPENAI_API_BASE={server.url}\nOPENAI_MODEL=m\nMICROAGENTS_DB_FILENAME=mine.db"
        )
        (tmp_path / ".env").write_text(settings)
        assert command("What rhymes with cat?", cwd=tmp_path).stdout == "Hat.\n"
    assert [received.headers["authorization"] for received in server.requests] == ["Bearer old"] * 4
    assert server.requests[1].body["messages"][-1]["content"].startswith("rhyme 2\n")

    listed = command("--list", cwd=tmp_path).stdout
    assert f"{made.id}   rhyme (uses: 2, failures: 0)\n" in listed
    assert command("list", cwd=tmp_path).stdout == listed
    assert "Wikipedia (uses: 0, failures: 0, needs --allow-web)" in listed
    assert command("--show", made.id, cwd=tmp_path).stdout.endswith(
        "last_input: cat\ndemoted: False\n\nrhyme 2\n"
    )
    assert command("--delete", "wiki", cwd=tmp_path).stdout == "Agents deleted: 1\n"
    assert command("show", "wiki", cwd=tmp_path).stderr.startswith("error: There is no agent 'wiki'.")


@pytest.mark.slow
def test_the_command_honours_the_originals_azure_names(tmp_path):
    def said(text):
        return 200, {
            "choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}]
        }

    def vectors(*rows):
        return 200, {"data": [{"index": n, "embedding": row} for n, row in enumerate(rows)]}

    replies = [
        said(delegate("sums")),
        vectors([1, 0]),
        vectors([1, 0], *[[0, 1]] * 10),
        said(choose("Calculate with numbers")),
    ]
    with api(*replies, said(answer("4")), said(score(5)), said(answer("Four."))) as (url, log):
        (tmp_path / ".env").write_text(
            f"AZURE_OPENAI_ENDPOINT={url}\nAZURE_OPENAI_API_KEY=k\nAZURE_OPENAI_API_VERSION=2024-03-01-preview\n"
            "OPENAI_MODEL=chatty\nOPENAI_EMBEDDING=text-embedding-ada-002"
        )
        result = command("2+2?", cwd=tmp_path)
    assert result.stdout == "Four.\n", result.stderr
    assert [path for path, _ in log[:2]] == [
        "/openai/deployments/chatty/chat/completions?api-version=2024-03-01-preview",
        "/openai/deployments/text-embedding-ada-002/embeddings?api-version=2024-03-01-preview",
    ]
    with closing(sqlite3.connect(tmp_path / ".agency/microagents.db")) as database:
        assert database.execute("SELECT id FROM microagents WHERE uses").fetchall() == [("calculate",)]


@pytest.mark.parametrize(
    ("names", "entra"),
    [
        ({"AZURE_OPENAI_USE_AAD": "True"}, True),
        ({"AZURE_CLIENT_ID": "x"}, True),
        ({"AZURE_CLIENT_ID": "x", "AZURE_OPENAI_API_KEY": "k"}, False),
        ({"AZURE_OPENAI_USE_AAD": "true", "AZURE_OPENAI_AD_TOKEN": "t"}, False),
        ({"AZURE_OPENAI_USE_AAD": "false"}, False),
    ],
)
def test_which_names_ask_for_entra(names, entra, monkeypatch):
    for name, value in ({"AZURE_OPENAI_ENDPOINT": "http://127.0.0.1:9"} | names).items():
        monkeypatch.setenv(name, value)
    assert ("credential" in original_provider()[1]) == entra
