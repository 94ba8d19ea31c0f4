"""The size of a system's prompts, and what is kept of texts that are larger."""

import random
import re

import pytest

from agency import Agent
from agency.memory import TokenBufferMemory
from agency.systems._room import keep_relevant, room_for
from agency.testing import ScriptedClient
from agency.wrappers import Fallback

from support.systems import served

FACT = "The harbour gate opens with the code 7291."
FILLER = [f"Entry {n}: the weather was mild, and the crew mended nets until dusk.\n" for n in range(400)]


@pytest.mark.parametrize(
    ("client", "options", "room"),
    [
        (ScriptedClient(), {}, 16_000),
        (served("gpt-4"), {}, 12_288),
        (served("gpt-4.1"), {}, 64_000),
        (served("gpt-4.1"), {"model": "gpt-4"}, 12_288),
        (served("gpt-4.1"), {"memory": TokenBufferMemory(2000)}, 3000),
        (served("gpt-4.1", "https://127.0.0.1/v1"), {}, 16_000),
        (served("unheard-of"), {}, 16_000),
        (Fallback(served("gpt-4.1"), served("gpt-4")), {}, 12_288),
        (Fallback(served("gpt-4.1"), ScriptedClient()), {}, 16_000),
    ],
)
def test_the_room_suits_the_smallest_context(client, options, room):
    config = Agent("a", client=client, **options).config
    assert room_for(config, None) == room
    assert room_for(config, 100_000) == 100_000


@pytest.mark.parametrize("place", [0, 1, 133, 399, 400])
@pytest.mark.parametrize("line_break", ["\n", "\\n", " "])
def test_a_cut_keeps_what_bears_on_the_objective(place, line_break):
    text = "".join([*FILLER[:place], FACT + "\n", *FILLER[place:]]).replace("\n", line_break)
    [kept] = keep_relevant([text], 1000, "Which code opens the gate?")
    assert FACT in kept
    assert "Entry 0:" in kept
    assert 700 < len(kept) <= 1000


def test_the_notes_count_all_that_was_cut_and_fit_the_limit():
    chance = random.Random(0)
    for _ in range(200):
        texts = ["x" * chance.choice([1, 30, 200, 3000]) for _ in range(chance.randint(1, 30))]
        limit = chance.randint(100, 5000)
        kept = "".join(keep_relevant(texts, limit, "y", favour_last=chance.random() < 0.5))
        assert len(kept) <= limit
        assert kept.count("x") + sum(map(int, re.findall(r"\d+", kept))) == sum(map(len, texts))


def test_the_last_text_can_be_favoured():
    texts = [FACT * 100, "".join(FILLER[:6])]
    assert keep_relevant(texts, 1000, FACT, favour_last=True)[-1] == texts[-1]
    assert keep_relevant(texts, 1000, FACT)[-1] != texts[-1]


def test_a_second_cut_counts_what_the_first_took():
    once = keep_relevant(["x" * 50_000], 5000, "y")
    [twice] = keep_relevant(once, 500, "y")
    assert twice.count("x") + sum(map(int, re.findall(r"\d+", twice))) == pytest.approx(50_000, abs=50)


@pytest.mark.parametrize(
    ("filler", "fact", "objective"),
    [
        (FILLER[0], FACT, " ".join(f"w{n}x" for n in range(60)) + " Which code opens the gate?"),
        (
            "每个房间都有一扇通往花园的门。",
            "地窖密码7351。",
            "请你仔细阅读工作目录里面那个文件然后根据其中所记载内容"
            "用简洁明了并且准确无误语言回答下面这个问题 地窖密码",
        ),
    ],
    ids=["English", "Chinese"],
)
def test_the_end_of_a_long_objective_counts(filler, fact, objective):
    assert fact in keep_relevant([filler * 300 + fact + filler * 300], 1000, objective)[0]
