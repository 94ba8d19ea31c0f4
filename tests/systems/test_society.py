import asyncio
import json
import re
from contextlib import suppress
from dataclasses import replace

import pytest

from agency import Agent, Budget, Message, Reply, RequestError, Tool, ToolError, TransientError, Usage
from agency.systems import Society
from agency.testing import Fault, ScriptedClient
from agency.tools import Fetch, Files, Python, Sandbox

from support.helpers import forever, run_python, said, until
from support.site import site
from support.systems import filled, of_kind, prompts, roles, scripted
from support.terminal import terminal

YES = filled(opinion="Fine.", approved=True)
DOUBLER = "def run(text):\n    return int(text) * 2"


def no(opinion):
    return filled(opinion=opinion, approved=False)


def plan(*actions):
    """A plan, with the optimizer's approval if it needs that."""
    steps = filled(steps=[{"action": action, "goal": f"to {action}"} for action in actions])
    return [steps, YES] if {"build", "use"} & {*actions} else [steps]


def invite(name, *tools):
    return [filled(name=name, persona=f"You are good at {name}'s job.", tools=tools)]


def talk(to, message="Help."):
    return [filled(to=to, message=message)]


def build(name, code):
    return [filled(name=name, description="Doubles.", code=code), YES]


def use(tool, text):
    return [filled(tool=tool, input=text), YES]


def calls(*pairs):
    """One step's calls, with no review."""
    first, *more = [{"tool": tool, "input": text} for tool, text in pairs]
    return filled(**first, more_calls=more)


def society(*steps, agent=None, **options):
    flat = [reply for step in steps for reply in (step if isinstance(step, list) else [step])]
    made, client = scripted(*flat, name="Lee", **agent or {})
    return Society(made, **options), client


def offered(request):
    """The actions that a planner's schema allows."""
    return re.findall(r'"(invite|talk|build|use)"', json.dumps(request.output_schema))


@pytest.fixture
def mail():
    def send(text: str) -> str:
        """Send a letter."""
        if text == "lost":
            raise ToolError("No such address.")
        send.sent.append(text)
        return f"sent {text}"

    send.sent = []
    return send


async def test_a_rejected_plan_goes_back_with_the_opinion_and_never_runs():
    team, client = society(plan("invite", "use")[0], no("Nobody is needed."), plan(), "Hello.")
    outcome = await team.run("Say hello.")
    assert (outcome.answer, outcome.stop, len(team.people)) == ("Hello.", "done", 1)
    assert roles(outcome) == ["Lee/planner", "Lee/optimizer", "Lee/planner", "Lee/writer"]
    assert "2. use: to use\n3. reply to User\nThe opinion: Nobody is needed." in prompts(client)[2]


async def test_a_refused_action_never_runs(mail):
    steps = [
        plan("use"),
        use("send", "rude")[0],
        no("Too rude."),
        plan("use"),
        use("send", "kind"),
        YES,
        "Sent.",
    ]
    team, client = society(*steps, agent={"tools": [mail]})
    outcome = await team.run("Write to Mum.")
    assert mail.sent == ["kind"]
    round = ["Lee/planner", "Lee/optimizer", "Lee/executor", "Lee/reviewer"]
    assert roles(outcome) == [*round, *round, "Lee/checker", "Lee/writer"]
    assert '"input": "rude"' in prompts(client)[3]
    assert "Too rude." in prompts(client)[4]


async def test_a_tool_is_built_and_then_used_by_an_invited_person():
    team, client = society(
        plan("build", "invite", "talk"),
        build("double it", f"```python\n{DOUBLER}\n```"),
        invite("Ann", "double_it"),
        talk("Ann", "Double 21."),
        plan("use"),
        calls(("double_it", "21")),
        YES,
        "It is 42.",
        YES,
        "Ann says 42.",
    )
    outcome = await team.run("Double 21.")
    assert (outcome.answer, outcome.stop) == ("Ann says 42.", "done")
    assert [(e.agent, e.parent, e.text) for e in outcome.events if e.kind == "tool_end"] == [
        ("Ann", "Lee", "42")
    ]
    assert "You used double_it on '21', and got: 42" in prompts(client)[-3]
    assert "- Ann, who has double_it: " in prompts(client)[-1]
    assert "Ann answered: It is 42." in prompts(client)[-1]
    lee, ann = team.people
    assert (lee.friends, ann.friends, ann.code) == (("Ann",), ("Lee",), {"double_it": DOUBLER})
    # Ann was not handed the sandbox, so she cannot write code of her own.
    assert (offered(client.requests[0]), offered(client.requests[6])) == (
        ["invite", "talk", "build", "use"],
        ["invite", "talk", "use"],
    )


async def test_a_new_plan_after_a_failure_does_not_repeat_what_is_finished(mail):
    first = [plan("invite", "use", "use"), invite("Ann"), use("send", "one"), use("send", "lost")]
    again = [plan("invite", "use", "use"), invite("ANN")[0], use("send", " one ")[0], use("send", "two")]
    team, client = society(*first, *again, YES, "Done.", agent={"tools": [mail]})
    outcome = await team.run("Send both.")
    assert (mail.sent, outcome.stop, len(of_kind(outcome, "skipped"))) == (["one", "two"], "done", 2)
    assert "You used send on 'one', and got: sent one" in prompts(client)[7]
    assert "No such address." in prompts(client)[7]


async def test_a_friend_who_gave_up_and_is_asked_again_does_not_repeat_what_they_did(mail):
    fails = [plan("use", "use"), use("send", "pay"), use("send", "lost"), plan("use")[0], no("No.")]
    again = [plan("talk"), talk("Ann"), plan("use"), use("send", "pay")[0], YES, "Paid.", YES, "Done."]
    steps = [plan("invite", "talk"), invite("Ann", "send"), talk("Ann"), *fails, *again]
    team, _ = society(*steps, agent={"tools": [mail]}, max_plans=2)
    assert ((await team.run("Pay.")).stop, mail.sent) == ("done", ["pay"])
    assert sum("sent pay" in entry for entry in team.people[1].memory) == 1


async def test_an_earlier_build_can_be_brought_back():
    other = "def run(text): pass"
    first = [plan("build", "build", "talk"), build("f", DOUBLER), build("f", other)]
    team, _ = society(*first, plan("build"), build("f", DOUBLER), YES, "Done.")
    await team.run("Go.")
    assert team.people[0].code == {"f": DOUBLER}


async def test_the_agents_own_sandbox_is_used_and_a_helpers_tokens_count():
    helper, _ = scripted(Reply(Message("assistant", "7"), usage=Usage(100, 10**6)), name="price")
    tools = [Sandbox(functions=[helper.as_tool("Gives a price.")])]
    team, _ = society(plan("use"), use("sandbox", "print(price('tea'))"), YES, "7", agent={"tools": tools})
    outcome = await team.run("Go.")
    assert of_kind(outcome, "tool_end") == ["7"]
    assert outcome.usage.output_tokens >= 10**6  # The other replies have no usage, and small estimates.


async def test_one_plan_may_do_the_same_thing_twice(mail):
    team, _ = society(
        plan("use", "use"), use("send", "x"), use("send", "x"), YES, "Done.", agent={"tools": [mail]}
    )
    await team.run("Send it twice.")
    assert mail.sent == ["x", "x"]


async def test_a_broken_tool_can_be_built_anew():
    first = [
        plan("build", "use"),
        build("f", "def run(text):\n    print('so far')\n    1 / 0"),
        calls(("f", "2")),
    ]
    team, _ = society(*first, plan("build", "use"), build("f", DOUBLER), calls(("f", "2")), YES, "4")
    failed, worked = of_kind(await team.run("Double 2."), "tool_end")
    assert ("so far" in failed, "ZeroDivisionError" in failed, worked) == (True, True, "4")


@pytest.mark.parametrize(
    ("action", "replies", "cause"),
    [
        ("build", build("f", "def run(:"), "is not Python"),
        ("build", build("f", "def run(t): return '\0'"), "is not Python"),
        ("build", build("f", "x = 1"), "does not define run"),
        ("build", build("sandbox", DOUBLER), "already have a tool"),
        ("build", build("计算", DOUBLER), "needs letters"),
        ("invite", invite(" lee "), "is not free"),
        ("invite", invite("user"), "is not free"),
        ("invite", invite("/"), "is not free"),
        ("invite", invite("Ann", "bash")[:1] * 3, "executor gave no usable answer"),
        ("use", ["Sure, I will!"] * 3, "executor gave no usable answer"),
        ("talk", [], "nobody to talk to"),
    ],
)
async def test_an_action_that_cannot_work_leads_to_a_new_plan(action, replies, cause):
    team, _ = society(plan(action), replies, plan(), "Sorry.")
    outcome = await team.run("Go.")
    [setback] = of_kind(outcome, "setback")
    assert cause in setback
    assert (outcome.stop, len(team.people), list(team.people[0].tools)) == ("done", 1, ["sandbox"])


async def test_nobody_can_talk_to_one_who_is_waiting_for_them():
    ann = [
        plan("invite", "talk"),
        filled(name="Bo", persona="x"),
        talk("Lee") * 3,
        plan(),
        YES,
        "No.",
    ]
    team, client = society(plan("invite", "talk"), invite("Ann"), talk("Ann"), *ann, YES, "No.")
    outcome = await team.run("Go.")
    assert client.requests[5].output_schema["properties"]["to"]["const"] == "Bo"
    assert (of_kind(outcome, "heard"), outcome.stop) == (["Go.", "Help."], "done")


def eager(request):
    """Always invites somebody new and talks to them, and approves of everything."""
    fields = (request.output_schema or {}).get("properties", {})
    if "steps" in fields:
        return plan(*[action for action in ("invite", "talk") if action in offered(request)])[0]
    if "persona" in fields:
        eager.count += 1
        return filled(name=f"Person with a long name é {eager.count}", persona="x", tools=[])
    if "to" in fields:
        return talk(fields["to"].get("const") or fields["to"]["enum"][-1])[0]
    return YES if fields else "Done."


eager.count = 0


@pytest.mark.parametrize(
    ("limits", "people", "stop"),
    [
        ({"max_depth": 2}, 3, "done"),
        ({"max_depth": 50, "max_people": 12}, 12, "done"),
        ({"max_depth": 50, "max_people": 50, "max_steps": 9}, 4, "step_limit"),
    ],
)
async def test_depth_population_and_steps_are_bounded(limits, people, stop):
    team, _ = society(agent={"default": eager}, **limits)
    assert ((await team.run("Go.")).stop, len(team.people)) == (stop, people)


async def test_one_plan_cannot_invite_past_the_limit():
    team, _ = society(plan("invite", "invite"), invite("Ann"), plan(), YES, "Done.", max_people=2)
    assert of_kind(await team.run("Go."), "setback") == ["There are 2 people, so no more can be invited."]


async def test_replanning_is_bounded_and_a_friend_who_gives_up_is_a_failed_action():
    ann = [plan("use")[0], no("No.")] * 2
    team, _ = society(
        plan("invite", "talk"),
        invite("Ann", "sandbox"),
        talk("Ann"),
        ann,
        plan("use")[0],
        no("Never."),
        "Ann came, but could not help.",
        max_plans=2,
    )
    outcome = await team.run("Go.")
    assert of_kind(outcome, "setback")[2].startswith("Ann gave up after 2 plans.")
    assert (outcome.stop, outcome.answer) == ("gave_up", "Ann came, but could not help.")
    assert outcome.events[-1].text.startswith("Lee gave up after 2 plans.")


async def test_a_reply_cut_short_is_a_setback_and_a_budget_stops_the_run():
    _, client = scripted(Reply(Message("assistant", '{"steps": ['), finish="length"), *plan())
    outcome = await Society(Agent("Lee", client=Budget(client, calls=2))).run("Go.")
    assert (outcome.stop, len(of_kind(outcome, "setback"))) == ("budget", 1)


async def test_people_remember_within_bounds():
    team, client = society(
        agent={"default": lambda r: plan()[0] if offered(r) else eager(r)}, context_chars=2000
    )
    await team.run("My name is Ada.")
    await team.run("Who am I?")
    assert "User said: My name is Ada.\nYou replied: Done." in prompts(client)[-1]
    for _ in range(110):
        await team.run("word " * 100)
    assert len(team.people[0].memory) == 200
    assert len(prompts(client)[-1]) < 2000


async def test_a_cancelled_run_keeps_what_was_done_and_frees_the_society(mail):
    steps = [plan("use"), use("send", "one"), forever, plan(), "Yes."]
    team, client = society(*steps, agent={"tools": [mail]})
    running = asyncio.create_task(team.run("Send it."))
    await until(lambda: len(client.requests) == 5)
    with pytest.raises(RuntimeError, match="in the middle of a run"):
        await team.run("Hello?")
    running.cancel()
    await asyncio.wait([running])
    assert (await team.run("Did you?")).answer == "Yes."
    assert "got: sent one" in prompts(client)[-1]


async def test_built_code_gets_its_input_as_text_and_has_no_files_or_web(tmp_path):
    hostile = f"'''\"); open({str(tmp_path / 'x')!r}, 'w') #\n$(id) \\"
    tools = [build("echo", "def run(t): return t"), build("save", "def run(t): open(t, 'w')")]
    steps = [
        plan("build", "build", "use", "use"),
        *tools,
        calls(("echo", hostile)),
        calls(("save", str(tmp_path / "x"))),
    ]
    team, _ = society(*steps, plan("use"), calls(("sandbox", "fetch('a')")), plan(), YES, "No.")
    echoed, saved, fetched = of_kind(await team.run("Go."), "tool_end")
    assert (echoed, "Error" in saved, "NameError" in fetched) == (hostile, True, True)
    assert list(tmp_path.iterdir()) == []


async def test_the_web_is_reached_through_fetch_when_it_is_given():
    with site({"/": (200, {}, b"news")}) as (port, _):
        steps = [build("get", "def run(url): return fetch(url)"), use("get", f"http://127.0.0.1:{port}/")]
        team, _ = society(plan("build", "use"), *steps, YES, "Done.", fetch=Fetch(allow_hosts=["127.0.0.1"]))
        assert of_kind(await team.run("Go."), "tool_end") == ["news"]


async def test_on_the_real_machine_approve_sees_all_of_the_code(tmp_path):
    asked = []

    def approve(call):
        asked.append((call.name, json.loads(call.arguments)["code"]))
        return len(asked) > 1

    code = "def run(name): open(name, 'w').close()"
    steps = [plan("build", "use"), build("touch", code), use("touch", "a"), plan("use"), use("touch", "b")]
    async with Python(workspace=tmp_path, isolated=False) as python:
        await society(*steps, YES, "Done.", agent={"approve": approve}, code_tool=python)[0].run("Go.")
    assert asked[0] == ("python", f"{code}\nprint(run('a'))")
    assert [file.name for file in tmp_path.iterdir()] == ["b"]


async def test_a_result_that_shows_a_failure_leads_to_a_fix_and_the_test_runs_again(tmp_path):
    test = "print('PASS' if open('x').read() == 'right' else 'FAIL: 2 of 5')"
    (tmp_path / "x").write_text("wrong")
    first = [plan("use"), use("sandbox", test), no("Two tests fail.")]
    second = [plan("use", "use"), use("sandbox", "open('x', 'w').write('right')"), use("sandbox", test), YES]
    team, client = society(*first, *second, "They pass.", code_tool=Sandbox(workspace=tmp_path))
    outcome = await team.run("Make the tests pass.")
    assert (outcome.stop, of_kind(outcome, "tool_end")) == ("done", ["FAIL: 2 of 5", "5", "PASS"])
    assert "got: FAIL: 2 of 5" in prompts(client)[4]
    assert "Two tests fail." in prompts(client)[5]
    assert "The checker objects: Two tests fail." in of_kind(outcome, "opinion")


async def test_after_a_poor_result_a_side_effect_is_repeated_only_if_the_reviewer_wants_it(mail):
    first = [plan("use"), use("send", "pay"), no("There is no receipt.")]
    again = [use("send", "pay")[0], use("send", "ask"), use("send", "pay")[0], no("It is paid.")]
    team, client = society(*first, plan("use", "use", "use"), *again, YES, "Done.", agent={"tools": [mail]})
    outcome = await team.run("Pay.")
    assert (outcome.stop, mail.sent, len(of_kind(outcome, "skipped"))) == ("done", ["pay", "ask"], 2)
    assert "You have taken this very action before." in prompts(client)[-1]


async def test_a_test_also_runs_again_after_a_fix_that_failed_at_first(mail):
    first = [plan("use", "use"), use("send", "test"), use("send", "lost")]
    second = [plan("use", "use"), use("send", "fix"), use("send", "test"), YES]
    await society(*first, *second, "Done.", agent={"tools": [mail]})[0].run("Go.")
    assert mail.sent == ["test", "fix", "test"]


async def test_a_failure_that_is_never_mended_is_not_done():
    steps = [plan("use"), calls(("sandbox", "print('FAIL')")), no("It fails."), plan(), no("It still fails.")]
    outcome = await society(*steps, "The test fails.", max_plans=2)[0].run("Go.")
    assert (outcome.stop, outcome.answer) == ("gave_up", "The test fails.")


async def test_the_leader_hears_what_a_friends_friend_did_before_both_gave_up(mail):
    team, client = society(
        *[plan("invite", "talk"), invite("Ann", "send"), talk("Ann")],
        *[plan("invite", "talk"), invite("Bob", "send"), talk("Bob")],
        *[plan("use", "use"), use("send", "one"), use("send", "lost"), plan("use")[0], no("Stop.")],
        *[plan("use")[0], no("Stop.")],
        *[plan(), YES, "One letter went."],
        agent={"tools": [mail]},
        max_plans=2,
    )
    assert (await team.run("Post it.")).answer == "One letter went."
    assert "You are Lee." in prompts(client)[-3]
    assert "got: sent one" in prompts(client)[-3]


async def test_after_an_outage_the_leader_remembers_what_a_friend_had_done(mail):
    team, client = society(
        *[plan("invite", "talk"), invite("Ann", "send"), talk("Ann")],
        *[plan("use"), use("send", "one"), TransientError("Down.")],
        *[plan(), "It has gone."],
        agent={"tools": [mail]},
    )
    with pytest.raises(TransientError):
        await team.run("Post it.")
    await team.run("Try again.")
    assert "got: sent one" in prompts(client)[-2]


@pytest.mark.parametrize("finish", ["length", "refusal"])
async def test_a_broken_reply_is_asked_for_again_and_never_given_or_remembered(finish):
    broken = said("The dose is 1", finish=finish)
    team, _ = society(plan(), broken, "10 mg.", plan(), broken, broken)
    first, second = await team.run("How much?"), await team.run("And for a child?")
    assert [(each.stop, each.answer) for each in (first, second)] == [("done", "10 mg."), ("gave_up", "")]
    assert "The dose" not in "".join(team.people[0].memory)


def test_a_tool_that_needs_a_decision_is_refused(mail):
    with pytest.raises(TypeError, match=r"Society cannot wait.*'send'"):
        society(agent={"tools": [Tool.from_function(mail, needs_approval=True)]})


async def test_one_who_gives_up_says_what_was_done_even_without_the_model(mail):
    ann = [plan("use", "use"), use("send", "one"), use("send", "lost")]
    steps = [plan("invite", "talk"), invite("Ann", "send"), talk("Ann"), *ann, TransientError("Down.")]
    team, client = society(*steps, agent={"tools": [mail]}, max_plans=1)
    outcome = await team.run("Go.")
    assert "Ann's notes of what was done:\nYou used send on 'one'" in prompts(client)[-1]
    assert outcome.stop == "gave_up"
    assert outcome.answer.splitlines() == [
        "Lee's notes of what was done:",
        "You invited Ann.",
        "You told Ann: Help.",
        "Ann gave no answer. Ann's notes of what was done:",
        "You used send on 'one', and got: sent one",
        "Using send on 'lost' failed: No such address.",
    ]


async def test_people_memories_and_built_tools_outlast_the_object(mail, tmp_path):
    path = tmp_path / "people.db"
    steps = [
        plan("build", "invite"),
        build("double", DOUBLER),
        invite("Añn", "double", "send"),
        YES,
        "Ready.",
    ]
    first, _ = society(*steps, agent={"tools": [mail]}, path=path)
    await first.run("Get ready.")
    ann = [plan("use"), calls(("double", "4")), YES, "8"]
    second, client = society(plan("talk"), talk("Añn"), *ann, YES, "8", agent={"tools": [mail]}, path=path)
    assert second.people == first.people
    assert of_kind(await second.run("Double 4."), "tool_end") == ["8"]
    assert "User said: Get ready." in prompts(client)[0]

    # Another leader, who lacks a tool that was handed on.
    leader, guest = Society(scripted(name="Max")[0], path=path).people
    assert (leader.memory, guest.friends, guest.tools) == (second.people[0].memory, ("Max",), ("double",))
    with pytest.raises(ValueError, match="has a person named Añn"):
        Society(scripted(name="Añn")[0], path=path)


async def test_two_societies_on_one_file_lose_nothing_of_each_other(tmp_path):
    teams = [society(plan("invite"), invite(name), YES, name, path=tmp_path / "p.db")[0] for name in "AB"]
    await asyncio.gather(*(team.run("Go.") for team in teams))
    leader, *guests = society(path=tmp_path / "p.db")[0].people
    assert sorted(guest.name for guest in guests) == ["A", "B"]
    assert {"You replied: A", "You replied: B"} < set(leader.memory)


def command(server, *more):
    return ["society", "--model", "openai:m", "--base-url", server.url, *more]


@pytest.mark.slow
def test_the_command_keeps_the_conversation_going_after_an_interrupt(server, tmp_path):

    server.add(*plan("invite"), *invite("Ann"), YES, "Ann is here.", Fault.stall(), *plan(), "Still here.")
    with terminal(*command(server), cwd=tmp_path) as session:
        session.expect("you> ")
        session.type("Invite Ann.\n")
        session.expect("you> ")
        session.type("Wait.\n")
        session.expect("Wait.")
        while len(server.requests) < 5:
            session.expect("working")
        session.type("\x03")
        session.expect("(stopped)")
        session.expect("you> ")
        session.type("Who is here?\n")
        session.expect("tokens in")
    assert "- Ann, who has no tools" in str(server.requests[-1].body)


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "made"), [([], False), (["--yes"], True)])
def test_the_command_asks_before_it_uses_the_real_machine(server, tmp_path, flags, made):
    server.add(*plan("use"), *use("python", "open('x', 'w').close()"), *([YES] if made else plan()), "Done.")
    result = run_python("-m", "agency", *command(server, "--real-machine", *flags, "Go."), cwd=tmp_path)
    assert (result.stdout, (tmp_path / "x").exists()) == ("Done.\n", made)


@pytest.mark.slow
def test_ctrl_c_at_the_question_stops_the_run(server, tmp_path):
    server.add(*plan("use"), *use("python", "1"))
    with terminal(*command(server, "--real-machine", "Go."), cwd=tmp_path) as session:
        session.expect("Run it?")
        session.wait_until_idle()  # Python misses a signal that comes just before `input` starts to wait.
        session.type("\x03")
        session.expect("(stopped)")
        session.expect("you> ")
    assert len(server.requests) == 4


async def test_a_refused_message_is_not_in_later_prompts():
    script = ScriptedClient(RequestError("The prompt was flagged."), default="No plan.")
    society = Society(Agent("a", client=script), max_plans=1)
    with pytest.raises(RequestError):
        await society.run("Something rude.")
    await society.run("hello")
    assert "Something rude." not in str(script.requests[1:])


async def test_instructions_that_tools_share_are_given_once():
    tools = [Tool.from_function(lambda: "", name=name, instructions="Knock first.") for name in ("a", "b")]
    made, client = society(plan(), "Hello.", agent={"tools": tools}, max_steps=1)
    await made.run("Hi")
    assert prompts(client)[0].count("Knock first.") == 1


def files(action, **arguments):
    return "files", filled(action=action, **arguments)


async def test_a_friend_mends_a_file_in_twelve_calls(tmp_path):
    (tmp_path / "slug.py").write_text("def slug(title):\n    return title.replace(' ', '-')\n")
    (tmp_path / "check.py").write_text("print('PASS' if slug('A b') == 'a-b' else 'FAIL')\n")
    edit = files("edit", path="slug.py", old="title.replace", new="title.lower().replace")
    check = "import runpy\n_ = runpy.run_path('check.py', runpy.run_path('slug.py'))"
    asked = []
    async with Python(workspace=tmp_path, isolated=False) as python:
        team, client = society(
            *[plan("invite", "talk"), invite("Ann", "files", "python"), talk("Ann", "Mend slug.py.")],
            *[plan("use", "use"), calls(files("read", path="slug.py"), files("read", path="check.py"))],
            *[calls(edit, ("python", check)), YES],
            *[YES, "It passes.", YES, "Ann has mended it."],
            agent={"tools": [Files(tmp_path)], "approve": lambda call: asked.append(call.name) or True},
            code_tool=python,
        )
        outcome = await team.run("Fix slug.py. Do not change check.py.")
    assert (outcome.stop, of_kind(outcome, "tool_end")[-1].strip()) == ("done", "PASS")
    assert "title.lower().replace" in (tmp_path / "slug.py").read_text()
    assert len(client.requests) <= 12
    assert asked == ["files", "files", "files", "python"]
    assert not any(request.tools for request in client.requests)
    asked_of = dict(zip(roles(outcome), prompts(client), strict=True))
    assert "slug('A b')" in asked_of["Ann/executor"]
    assert all(text in asked_of["Ann/reviewer"] for text in ("lower()", "runpy", "Do not change check.py."))


class LoggedFiles(Files):
    pass


@pytest.mark.parametrize(
    ("make", "given", "is_reviewed"),
    [
        (Files, filled(action="read", path="a"), False),
        (Files, "{'action': 'search', 'pattern': 'a'}", False),
        (Files, "list", False),
        (Files, filled(action="append", path="a", content="read"), True),
        (Files, '{"action": "read", "action": "write", "path": "a", "content": ""}', True),
        (LoggedFiles, filled(action="read", path="a"), True),
        (lambda _: Tool.from_function(lambda action: "", name="files"), filled(action="read"), True),
        (lambda _: Sandbox(), "1", False),
        (lambda folder: Sandbox(workspace=folder), "1", True),
        (lambda _: Sandbox(functions=[Fetch()]), "1", True),
        (lambda _: Fetch(), "a", True),
        (lambda _: replace(Sandbox(), name="calculator"), "1", False),
        (lambda _: replace(Sandbox(), run=lambda code: "Ran elsewhere."), "1", True),
        (lambda folder: replace(Files(folder), run=lambda **_: "Synced."), "list", True),
    ],
)
async def test_a_call_is_reviewed_unless_it_is_known_only_to_read(make, given, is_reviewed, tmp_path):
    (tmp_path / "a").write_text("a")
    tool = make(tmp_path)
    steps = [plan("use"), calls((tool.name, given)), no("No."), "Stopped."]
    outcome = await society(*steps, agent={"tools": [tool]}, max_plans=1)[0].run("Go.")
    assert ("Lee/reviewer" in roles(outcome), not of_kind(outcome, "tool_end")) == (is_reviewed, is_reviewed)


async def test_one_call_with_effects_puts_its_whole_step_before_the_reviewer(mail):
    steps = [plan("use"), calls(("sandbox", "1"), ("send", "rude")), no("Too rude."), plan(), "No."]
    team, client = society(*steps, agent={"tools": [mail]})
    assert of_kind(await team.run("Go."), "tool_end") == []
    assert '"input": "rude"' in prompts(client)[3]


@pytest.mark.parametrize("second", ["lost", "declined"])
async def test_a_failed_call_stops_the_rest_and_a_new_plan_skips_what_ran(mail, second):
    first = [plan("use", "use"), calls(("send", "one"), ("send", second), ("send", "three")), YES]
    again = [plan("use"), calls(("send", "one"), ("send", "two")), YES, YES, "Done."]
    agent = {"tools": [mail], "approve": lambda call: "declined" not in call.arguments}
    team, client = society(*first, *again, agent=agent)
    assert ((await team.run("Go.")).stop, mail.sent) == ("done", ["one", "two"])
    assert "later calls did not run" in prompts(client)[4]


async def test_each_call_counts_towards_max_steps(mail):
    steps = [plan("use"), calls(*[("send", text) for text in "abcd"]), YES, "Two went."]
    outcome = await society(*steps, agent={"tools": [mail]}, max_steps=3)[0].run("Go.")
    assert (outcome.stop, mail.sent) == ("step_limit", ["a", "b"])


async def test_a_step_of_too_many_calls_runs_none(mail):
    steps = [plan("use"), calls(*[("send", text) for text in "abcde"]), plan(), "No."]
    team, client = society(*steps, agent={"tools": [mail]})
    assert "up to 4 calls" in of_kind(await team.run("Go."), "setback")[0]
    assert (mail.sent, client.requests[2].output_schema["properties"]["more_calls"]["maxItems"]) == ([], 3)


async def test_a_file_is_read_again_after_a_change_with_no_review(tmp_path):
    (tmp_path / "a").write_text("old")
    read, write = files("read", path="a"), files("write", path="a", content="new")
    steps = [plan("use"), calls(read), no("It is old."), plan("use"), calls(write, read), YES, YES, "Done."]
    outcome = await society(*steps, agent={"tools": [Files(tmp_path)]})[0].run("Go.")
    assert (of_kind(outcome, "tool_end")[-1], roles(outcome).count("Lee/reviewer")) == ("new", 1)


@pytest.mark.parametrize("is_one_step", [True, False])
async def test_a_changed_file_is_overwritten_only_by_one_who_has_seen_its_text(tmp_path, is_one_step):
    def change_and_approve(request):
        (tmp_path / "a").write_text("theirs")
        return YES

    (tmp_path / "a").write_text("old")
    read, write = files("read", path="a"), files("write", path="a", content="mine")
    first = [
        plan(*["use"] * (3 if is_one_step else 4)),
        calls(read),
        calls(files("write", path="b", content="")),
        change_and_approve,
    ]
    ending = [calls(read, write), YES] if is_one_step else [calls(read), calls(write), YES]
    team, _ = society(*first, *ending, YES, "Done.", agent={"tools": [Files(tmp_path)]}, max_plans=1)
    await team.run("Go.")
    assert (tmp_path / "a").read_text() == ("theirs" if is_one_step else "mine")


async def test_a_call_is_not_approved_on_the_strength_of_one_that_is_then_skipped(mail):
    first = [plan("use"), calls(("send", "select copy"), ("send", "select all"), ("send", "lost")), YES]
    again = [plan("use"), calls(("send", "select copy"), ("send", "delete")), no("All is selected.")]
    team, client = society(*first, *again, "Stopped.", agent={"tools": [mail]}, max_plans=2)
    await team.run("Delete the copy.")
    situation, proposal = prompts(client)[7].split("This action is proposed")
    assert ("You tried to repeat" in situation, "select copy" in proposal) == (True, False)
    assert mail.sent == ["select copy", "select all"]


async def test_every_call_that_a_fix_has_outdated_may_run_again(mail):
    checks = [("send", "compile"), ("send", "test")]
    first = [plan("use"), calls(*checks, ("send", "lost")), YES]
    again = [plan("use"), calls(("send", "fix"), *checks), YES, YES, YES]
    await society(*first, *again, YES, "Done.", agent={"tools": [mail]})[0].run("Go.")
    assert mail.sent == ["compile", "test", "fix", "compile", "test"]


async def test_a_file_that_a_failed_step_changed_is_read_again(mail, tmp_path):
    (tmp_path / "a").write_text("old")
    read, write = files("read", path="a"), files("write", path="a", content="new")
    steps = [plan("use"), calls(read, write, ("send", "lost")), YES, plan("use"), calls(read), YES, "Done."]
    outcome = await society(*steps, agent={"tools": [Files(tmp_path), mail]})[0].run("Go.")
    assert of_kind(outcome, "tool_end")[-1] == "new"


async def test_a_call_in_another_layout_is_not_repeated(mail):
    first = [plan("use"), calls(("send", "pay"), ("send", "lost")), YES]
    again = [plan("use"), calls(("send", '{ "text": "pay" }')), YES, YES, "Done."]
    await society(*first, *again, agent={"tools": [mail]})[0].run("Go.")
    assert mail.sent == ["pay"]


async def test_a_failure_gets_the_room_that_results_leave():
    def check():
        raise ToolError("x" * 1500)

    steps = [plan("use"), use("check", ""), plan(), "It fails."]
    team, client = society(*steps, agent={"tools": [check]}, context_chars=2000)
    await team.run("Go.")
    assert "x" * 1500 in prompts(client)[4]


async def test_a_replaced_prompt_has_the_variables_of_release_0_2(mail):
    situation = "{{ [name, persona, friends, tools, memory, sender, message, finished, setbacks] | length }} "
    own = {"plan": "{{ most }} {{ actions }}", "optimize": "{{ plan }}", "execute": "{{ action }} {{ goal }}"}
    own["review"] = "{{ action }} {{ goal }} {{ details }}"
    replaced = {name: situation + text for name, text in own.items()}
    team, client = society(
        plan("use"), use("send", "x"), YES, "Done.", agent={"tools": [mail]}, prompts=replaced
    )
    await team.run("Go.")
    assert (mail.sent, prompts(client)[3]) == (["x"], '9 use to use {"tool": "send", "input": "x"}')


def log_with(fact, place):
    lines = [f"Line {number} is about nothing much." for number in range(1000)]
    return "\n".join([*lines[:place], fact, *lines[place:]])


@pytest.mark.parametrize("place", [300, 500, 700])
@pytest.mark.parametrize(("max_chars", "context_chars"), [(2000, 50_000), (50_000, 2000)])
async def test_a_long_result_keeps_what_bears_on_the_message(place, max_chars, context_chars):
    log = log_with("The vault code is 7391.", place)
    agent = {"tools": [Tool.from_function(lambda: log, name="log", max_chars=max_chars)]}
    steps = [plan("use"), use("log", ""), YES, "Found."]
    team, client = society(*steps, agent=agent, context_chars=context_chars)
    outcome = await team.run("Find the vault code.")
    last = prompts(client)[-1]
    assert ("7391" in last, "characters cut" in last, len(last) < 4000) == (True, True, True)
    assert len(of_kind(outcome, "shortened")) == 1


async def test_results_get_the_room_that_memories_and_setbacks_leave():
    agent = {"tools": [Tool.from_function(lambda: "x" * 1800, name="log")]}
    team, client = society(plan("use"), use("log", ""), YES, "Done.", agent=agent, context_chars=2000)
    assert of_kind(await team.run("Go."), "shortened") == []
    assert "x" * 1800 in prompts(client)[-1]


async def test_an_old_memory_that_bears_on_the_message_is_recalled():
    team, client = society(*[plan(), "Noted."] * 12, context_chars=2000)
    for message in ["My locker is number 7391.", *["Some small talk. " * 20] * 10]:
        await team.run(message)
    [event] = of_kind(await team.run("Which is my locker?"), "shortened")
    assert ("7391" in prompts(client)[-1], "Lee's memories" in event) == (True, True)


async def test_the_leader_gets_what_matters_from_a_friend_who_ran_out_of_steps():
    agent = {"tools": [Tool.from_function(lambda: log_with("The vault code is 7391.", 500), name="log")]}
    steps = [plan("invite", "talk"), invite("Ann", "log"), talk("Ann"), plan("use", "use"), use("log", "")]
    team, client = society(*steps, "Found.", agent=agent, context_chars=3000, max_steps=5)
    assert (await team.run("Find the vault code.")).stop == "step_limit"
    assert "7391" in prompts(client)[-1]


def filtering(client, refusal):
    """Have the vendor refuse each prompt with the word "curse". Return the list of those prompts."""
    complete, refused = client.complete, []

    async def complete_unless_filtered(request):
        if "curse" not in request.messages[-1].text:
            return await complete(request)
        refused.append(request)
        if isinstance(refusal, Exception):
            raise refusal
        return refusal

    client.complete = complete_unless_filtered
    return refused


FLAGGED = RequestError("The prompt was flagged.")
PAGE = Tool.from_function(lambda: "A curse.", name="page")


@pytest.mark.parametrize("refusal", [FLAGGED, said("", finish="refusal")])
@pytest.mark.parametrize("by_friend", [False, True])
async def test_a_result_that_was_filtered_is_not_remembered_but_the_call_is(refusal, by_friend, tmp_path):
    asking = [*plan("invite", "talk"), *invite("Ann", "page"), *talk("Ann")] if by_friend else []
    options = {"agent": {"tools": [PAGE]}, "path": tmp_path / "p.db"}
    team, client = society(asking, plan("use"), use("page", ""), **options)
    filtering(client, refusal)
    with suppress(RequestError):
        await team.run("Read the page.")
    for people in (team.people, society(**options)[0].people):
        assert "You used page" in str(people[-1].memory)
        assert "curse" not in str([person.memory for person in people])


@pytest.mark.parametrize("refusal", [FLAGGED, said("", finish="refusal")])
@pytest.mark.parametrize(("reply", "is_rest_kept"), [("Read.", True), ("It has a curse.", False)])
async def test_a_memory_that_a_filter_refuses_later_is_left_out_of_prompts(refusal, reply, is_rest_kept):
    team, client = society(
        plan("use"), use("page", ""), YES, reply, *[plan(), "Hi."] * 2, agent={"tools": [PAGE]}
    )
    await team.run("Read the page.")
    refused = filtering(client, refusal)
    outcome = await team.run("Hello.")
    assert (outcome.answer, len(of_kind(outcome, "left_out"))) == ("Hi.", 1)
    refused.clear()
    await team.run("Hello again.")
    last = prompts(client)[-1]
    assert (refused, "You replied: Hi." in last, "You used page" in last) == ([], True, is_rest_kept)
    assert "A curse." in str(team.people[0].memory)


async def test_a_refused_message_costs_no_memory():
    team, client = society(*[plan(), "Hi."] * 2)
    filtering(client, FLAGGED)
    await team.run("I am Ada.")
    with pytest.raises(RequestError):
        await team.run("A curse.")
    await team.run("Who am I?")
    assert "I am Ada." in prompts(client)[-1]
