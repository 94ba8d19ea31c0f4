"""`agency log`, on what was sent in each wire format."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from datetime import date, timedelta
from itertools import pairwise

import pytest

from agency import (
    Agent,
    Attachment,
    Cached,
    Conversations,
    Log,
    Logged,
    MemoryCache,
    Message,
    Request,
    RequestError,
    Retrying,
    ToolSpec,
    TransientError,
    Usage,
)
from agency.cli._log.changes import first_change
from agency.cli._log.prompt import read_prompt
from agency.providers import connect
from agency.providers._local.engine import encode as encode_for_local
from agency.testing import Fault, ScriptedClient
from agency.tools.tool import FunctionTool

from support.commands import command
from support.helpers import KEY, Heard, ask, asking, calling, provider, said

WITH_TOOLS = ["openai-chat", "openai-responses", "anthropic", "gemini", "own client"]
FORMATS = [*WITH_TOOLS, "huggingface-text"]
RULES = "Follow the house rules. " * 400


def weather(city: str) -> str:
    """Give a city's weather."""
    return f"Sunny in {city}."


def clock() -> str:
    """Give the time."""
    return "Noon."


@pytest.fixture
def path(tmp_path):
    return tmp_path / "turns.db"


@pytest.fixture
def printed(path, capsys):
    async def run(*words):
        capsys.readouterr()
        assert await command("log", path, *words) == 0
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in words or "--body" in words else output

    return run


@pytest.fixture
async def client_for(server, path):
    opened = []

    def make(name, *steps, **arguments):
        server.add(*steps)
        inner = ScriptedClient(*steps) if name == "own client" else provider(name, server.url, **arguments)
        opened.append(Logged(inner, path))
        return opened[-1]

    yield make
    for client in opened:
        await client.aclose()


async def take_turn(agent, text, **options):
    agent.listen(text)
    await agent.respond(**options)


def under(agent, system):
    """The same conversation, with another system prompt."""
    messages = [Message("system", system), *agent.messages[1:]]
    return agent.fork(messages=messages, conversation=agent.config.conversation)


async def last_break(printed):
    [call] = (await printed("last", "--json"))["calls"]
    return call.get("prefix_break")


@pytest.mark.parametrize("name", WITH_TOOLS)
async def test_growing_turns_have_no_break_and_show_each_thing_once(client_for, printed, name):
    steps = [calling("weather", f"c{n}", city=city) for n, city in enumerate(["Oslo", "Rome"])]
    agent = Agent("a", client=client_for(name, "Hello.", *steps, "Both are sunny."), tools=[weather])
    agent.system("Be brief.")
    await take_turn(agent, "Hi")
    await take_turn(agent, "Weather?")
    text = await printed(agent.last_turn.id)
    once = ["system: Be brief.", "user: Weather?", "Give a city's", "Sunny in Oslo.", "Sunny in Rome."]
    assert [text.count(part) for part in once] == [1] * len(once)
    assert (text.count("Oslo"), text.count("(the reply to call"), text.count("options:") <= 1) == (2, 2, True)
    assert text.endswith("  reply: Both are sunny.\n")
    assert "prefix" not in text


@pytest.mark.parametrize("name", FORMATS)
async def test_a_changed_system_prompt_is_named_across_turns(client_for, printed, name):
    agent = Agent("a", client=client_for(name, "One.", "Two.", "Three."))
    agent.system(f"{RULES}It is 9:15.")
    await take_turn(agent, "First")
    await take_turn(agent, "Second")
    assert await last_break(printed) is None
    await take_turn(under(agent, f"{RULES}It is 9:16."), "Third")
    found = await last_break(printed)
    assert (found["part"], found["turn"]) == ("system", agent.last_turn.id)
    assert (found["before"][-11:], found["after"][-11:]) == ("It is 9:15.", "It is 9:16.")
    assert len(found["before"]) < 100


@pytest.mark.parametrize("name", WITH_TOOLS)
async def test_a_changed_tool_list_is_named_before_the_system_prompt(client_for, printed, name):
    agent = Agent("a", client=client_for(name, *"12345"))
    agent.system("Be brief.")
    await take_turn(agent, "Hi", tools=[weather])
    reworded = FunctionTool(clock, description="Tell the time.")
    for tools, what in [
        ([weather, clock], "the tool clock was added"),
        ([clock, weather], "the order of the tools changed"),
        ([reworded, weather], "the tool clock changed"),
        ([weather], "the tool clock was removed"),
    ]:
        agent = under(agent, what)
        await take_turn(agent, "Again", tools=tools)
        assert (await last_break(printed))["what"] == what


@pytest.mark.parametrize("name", FORMATS)
async def test_messages_that_a_memory_drops_are_named(client_for, printed, name):
    async def latest_three(messages, config):
        return [messages[0], *messages[1:][-3:]]

    agent = Agent("a", client=client_for(name, "One.", "Two.", "Three."), memory=latest_three)
    agent.system("Be brief.")
    for text in ("First", "Second", "Third"):
        await take_turn(agent, text)
    found = await last_break(printed)
    assert (found["what"], found["before"], found["after"]) == (
        "messages 1 to 2 were dropped",
        "user: First",
        "user: Second",
    )


def test_local_s_bodies_are_compared_like_the_others():
    def body(*texts, system="Be brief.", tools=("weather",)):
        messages = [Message(("user", "assistant")[n % 2], text) for n, text in enumerate(texts)]
        specs = [ToolSpec(name=name, description="", schema={"type": "object"}) for name in tools]
        return read_prompt(
            encode_for_local(Request(messages=[Message("system", system), *messages], tools=specs))
        )

    def change(after):
        found = first_change(body("1", "2", "3"), after, ("m", "m"))
        return found and found.what

    assert change(body("1", "2", "3", "4", "5")) is None
    assert change(body("1", "2", "3", system="Be long.")) == "the system prompt changed"
    assert change(body("1", "2", "3", tools=("weather", "clock"))) == "the tool clock was added"
    assert change(body("3", "4", "5")) == "messages 1 to 2 were dropped"
    assert change(body("1", "two", "3")) == "message 2 was changed"


@pytest.mark.parametrize("name", FORMATS)
async def test_a_question_that_is_joined_to_an_unanswered_one_is_no_break(client_for, printed, name):
    client = client_for(name, "One.", "Two.")
    for texts in (["First"], ["First", "Second"]):
        await Agent(
            "a", client=client, conversation="c", messages=[Message("user", t) for t in texts]
        ).respond()
    assert await last_break(printed) is None


@pytest.mark.parametrize(("prefix", "model"), [("anthropic", "m"), ("openrouter", "anthropic/claude-x")])
async def test_a_cache_marker_that_moves_on_is_no_change(server, path, printed, prefix, model):
    server.add(*[calling("weather", f"c{n}", city="Oslo " * 999) for n in range(3)], "Sunny.")
    arguments = {"prompt_cache": True} if prefix == "anthropic" else {}
    async with Logged(
        connect(f"{prefix}:{model}", base_url=server.url, api_key=KEY, **arguments), path
    ) as client:
        await asking(client, RULES, tools=[weather]).respond()
    sent = [received.body["messages"] for received in server.requests]
    assert any(after[: len(before)] != before for before, after in pairwise(sent))
    assert "prefix" not in await printed("last")


def test_a_text_with_one_of_openai_s_breakpoints_is_the_same_text():
    marked = [{"type": "input_text", "text": "Hi", "prompt_cache_breakpoint": {"mode": "explicit"}}]
    prompts = [read_prompt({"input": [{"role": "user", "content": content}]}) for content in ("Hi", marked)]
    assert prompts[0] == prompts[1]


async def test_another_user_s_conversation_of_the_same_id_is_no_earlier_request(
    client_for, printed, tmp_path
):
    async with Conversations(tmp_path / "chats.db") as chats:
        for user in ("first", "second"):
            async with chats.open(Agent("a", client=client_for("own client", "Hi")), "c", user=user) as agent:
                agent.listen(f"{RULES} I am the {user} user.")
                await agent.respond()
    assert await last_break(printed) is None


async def test_a_change_of_model_comes_first_and_a_failed_attempt_is_passed_over(client_for, printed):
    agent = Agent("a", client=client_for("gemini", "One.", Fault.status(401), "Two."))
    agent.system("Be brief.")
    await take_turn(agent, "First")
    with pytest.raises(Exception, match="401"):
        await take_turn(agent, "Second", model="lost")
    await under(agent, "Be long.").respond(model="other")
    found = await last_break(printed)
    assert (found["part"], found["before"], found["after"]) == ("model", "m", "other")


@pytest.mark.parametrize(
    ("model", "prices", "cached", "usd"),
    [
        ("gpt-4o", None, 0, 10_000 * 1.25e-6),  # $2.50 for a million tokens, or $1.25 from the cache.
        ("gpt-4o", None, 4000, 6000 * 1.25e-6),
        ("gpt-4", None, 0, None),  # It has no discount.
        ("gpt-4o", {"gpt-4o": (9, 9)}, 0, None),
        ("unpriced", None, 0, None),
    ],
)
async def test_a_break_s_cost_is_the_discount_that_was_missed(
    client_for, printed, model, prices, cached, usd
):
    replies = [
        said("One.", usage=Usage(10_000, 5)),
        said("Two.", usage=Usage(10_100, 5, cache_read_tokens=cached)),
    ]
    agent = Agent("a", client=client_for("openai-chat", *replies, model=model, prices=prices))
    agent.system(f"{RULES}A")
    await take_turn(agent, "First")
    await take_turn(under(agent, f"{RULES}B"), "Second")
    found, text = await last_break(printed), await printed("last")
    assert (found["tokens"], found["usd"]) == (10_000 - cached, usd and pytest.approx(usd))
    dollars = f", which cost about ${usd:.6f} more" if usd else ""
    assert (
        f"About {10_000 - cached} tokens could have come from the prompt cache and did not{dollars}.\n"
        in text
    )


async def test_new_messages_are_not_counted_as_missed(client_for, printed):
    client = client_for("openai-chat", *[said("Noted.", usage=Usage(10_000, 5))] * 2, model="gpt-4o")
    for text in ("One thing. " * 999, "Another. " * 999):
        await asking(client, text, conversation="c").respond()
    assert "A prompt cache would have saved nothing more." in await printed("last")


async def test_a_retry_a_cut_stream_and_a_cache_hit_are_shown(server, path, printed):
    server.add(Fault.status(500, "Try later."), ["Half a", Fault.cut()], "Whole.")
    async with Logged(
        Cached(Retrying(provider("anthropic", server.url), base_wait=0), MemoryCache()), path
    ) as client:
        with pytest.raises(TransientError):
            await client.complete(ask(sink=Heard()))
        text = await printed("last")
        for _ in range(2):
            await asking(client).respond()
    assert [text.count(part) for part in ("user: Hi", "Try later.", "  cut reply: Half a\n")] == [1, 1, 1]
    assert "(1 message as in call 1)" in text
    assert ", cached\n" in await printed("last")


@pytest.mark.parametrize("name", WITH_TOOLS)
async def test_base64_is_abbreviated_but_for_the_exact_body(client_for, server, printed, name):
    image = Attachment(b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 200, "image/png")
    agent = Agent("a", client=client_for(name, "A picture."))
    agent.listen("Look.", image)
    await agent.respond()
    for shown in (await printed("last"), json.dumps(await printed("--json", "last"))):
        assert "[... 68280 characters]" in shown
        assert len(shown) < 2000
    body = await printed("last", "--body", "1")
    assert image.to_dict()["data"] in json.dumps(body)
    assert name == "own client" or body == server.requests[0].body


async def test_what_a_model_or_a_user_wrote_stays_text(client_for, printed):
    odd = "\x1b[2J\x9b1m\rover\nCall 9: forged\u2028Call 8: forged"
    await Agent(odd, client=client_for("own client", odd), messages=[Message("user", odd)]).respond()
    for text in (await printed(), await printed("--totals"), await printed("last")):
        assert not {"\x1b", "\x9b", "\r"} & set(text)
        assert not [line for line in text.splitlines() if line.startswith(("Call 9", "Call 8"))]
    assert (await printed("last", "--json"))["calls"][0]["reply"]["message"]["text"] == odd


@pytest.fixture
async def three_turns(path, tmp_path):
    """Return the ids of a turn of Ann's, a failed turn of Bo's, and a turn of no user's."""
    ids = []
    script = ScriptedClient(
        said("Hello, Ann.", usage=Usage(10, 5)), RequestError("No good."), said("Hello.", usage=Usage(10, 5))
    )
    async with Logged(script, path) as client, Conversations(tmp_path / "chats.db") as chats:
        for user in ("ann", "bo"):
            async with chats.open(Agent("clerk", client=client), f"of-{user}", user=user) as agent:
                with suppress(RequestError):
                    await take_turn(agent, "Hi")
            ids.append(agent.last_turn.id)
        agent = asking(client, conversation="c")
        await agent.respond()
    return [*ids, agent.last_turn.id]


async def test_turns_are_listed_with_the_newest_last_and_can_be_filtered(three_turns, printed):
    async def listed(*words):
        return [three_turns.index(turn["id"]) for turn in await printed("--json", *words)]

    heading, *rows = (await printed()).splitlines()
    assert heading.split() == [
        "turn",
        "started",
        "agent",
        "user",
        "outcome",
        "calls",
        "in",
        "out",
        "seconds",
        "cost",
    ]
    assert [row.split()[0] for row in rows] == three_turns
    assert "failed: RequestError" in rows[1]
    assert await listed("--limit", "2") == [1, 2]
    assert await listed("--failed") == [1]
    assert await listed("--user", "ann") == [0]
    assert await listed("--conversation", "c") == [2]
    assert "error: RequestError: No good." in await printed("last", "--failed")

    turns = await printed("--json")
    first, last = (date.fromtimestamp(turns[n]["started"]) for n in (0, 2))
    assert await listed("--since", "2h") == await listed("--since", first, "--until", last) == [0, 1, 2]
    assert await listed("--until", "2h") == await listed("--until", first - timedelta(days=1)) == []
    assert await listed("--since", time.strftime("%Y-%m-%dT%H:%M", time.localtime(time.time() + 7200))) == []


async def test_totals_are_by_day_agent_and_model(three_turns, printed):
    assert {row["agent"] for row in await printed("--totals", "--json")} == {"clerk", "a"}
    assert (await printed("--totals")).splitlines()[-1].split()[:6] == ["total", "3", "1", "20", "0", "10"]
    assert (await printed("--totals", "--user", "nobody")).splitlines()[-1].split()[:2] == ["total", "0"]


async def test_a_user_or_a_conversation_can_be_deleted(three_turns, printed, path):
    assert await printed("--delete", "--user", "ann") == "Turns deleted: 1\n"
    assert await printed("--delete", "--conversation", "c", "--json") == {"deleted": 1}
    assert [turn["id"] for turn in await printed("--json")] == [three_turns[1]]
    assert b"Hello, Ann." not in path.read_bytes()


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["--delete"], "needs a --user"),
        (["--delete", "--user", ""], "cannot be empty"),
        (["--delete", "--user", "ann", "--until", "7d"], "no --until"),
        (["last", "--delete", "--user", "ann"], "take no turn"),
        (["--since", "yesterday"], "takes an age"),
        (["--until", "9999-12-31"], "takes an age"),
        (["--limit", "0"], "--limit"),
        (["--body", "1"], "needs a turn"),
        (["last", "--body", "2"], "no call 2"),
        (["0123"], "no such turn"),
    ],
)
async def test_wrong_flags_are_refused_and_delete_nothing(three_turns, path, words, problem):
    with pytest.raises(ValueError, match=problem):
        await command("log", path, *words)
    async with Log(path) as log:
        assert len(await log.turns()) == 3


@pytest.mark.slow
async def test_a_long_turn_prints_in_proportion_to_its_steps_and_head_ends_it_quietly(path, printed):
    steps = [calling("weather", f"c{n}", city="Oslo " * 100) for n in range(200)]
    async with Logged(ScriptedClient(*steps, "Done."), path) as client:
        await asking(client, tools=[weather], max_steps=201).respond()
    assert 200_000 < len(await printed("last")) < 300_000
    words = [sys.executable, "-m", "agency", "log", path, "last"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"Turn ")
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
