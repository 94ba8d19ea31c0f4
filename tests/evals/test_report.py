import json
import os
from dataclasses import replace

import pytest

from agency import Agent, FormatError
from agency.evals import Report, evaluate
from agency.tables._inputs import read_rows
from agency.testing import ScriptedClient

from support.helpers import ROOT


def scoring(cases, prompt="{{ q }}", repeats=1, **agents):
    """Each agent is a function from a case's `q` to its score."""
    return evaluate(
        {name: lambda case, _, f=f: f(case["q"]) for name, f in agents.items()},
        [{"q": q} for q in cases],
        prompt=prompt,
        scores={"right": lambda _, value: value},
        repeats=repeats,
    )


def priced(report, **usd):
    return replace(report, trials=[replace(trial, usd=usd[trial.agent]) for trial in report.trials])


async def test_a_difference_is_better_worse_or_not_told():
    report = await scoring(range(20), old=lambda q: q > 5, new=bool, best=lambda q: True, bad=lambda q: False)
    assert [each.verdict for each in report.comparisons()] == ["cannot tell", "better", "worse"]
    assert report.difference("best", "old", "right").mean == pytest.approx(0.3)
    assert "new against old, right: cannot tell from 20 cases, +0.25" in str(report)
    assert "  lost case 7: 6\n" in str(report)
    assert report.only(lambda case: case["q"] < 4).score("new").mean == 0.75
    with pytest.raises(ValueError, match="no agent 'nwe'"):
        report.difference("nwe", "old")
    with pytest.raises(ValueError, match="no score 'rihgt'"):
        report.score("new", "rihgt")


async def test_neither_repeats_nor_copies_are_new_cases(caplog, tmp_path):
    once = await scoring(range(5), a=bool)
    repeated, copied = await scoring(range(5), repeats=9, a=bool), await scoring([*range(5)] * 9, a=bool)
    assert once.score("a") == repeated.score("a") == copied.score("a")
    copied.save(page := tmp_path / "page.html")
    for text in (str(copied), caplog.text, page.read_text(encoding="utf-8")):
        assert "as copies of other rows: 40." in text


async def test_the_cheapest_must_be_shown_to_be_good_enough_and_have_a_price():
    agents = {"big": bool, "small": bool, "tiny": lambda q: q > 20}
    many, few = await scoring(range(100), **agents), await scoring(range(20), **agents)
    assert priced(many, big=3, small=2, tiny=1).cheapest() == "small"
    assert priced(many, big=3, small=2, tiny=1).cheapest(margin=0.4) == "tiny"
    assert priced(few, big=3, small=2, tiny=1).cheapest() is None
    assert "no agent is shown to be within 0.05" in str(few)
    assert "is big, which made no call that could be counted" in str(many)
    unknown = priced(many, big=3, small=None, tiny=1)
    assert (unknown.cheapest(), unknown.usd("small")) == (None, None)
    assert "a price is not known" in str(unknown)


async def test_a_copy_of_the_top_scorer_is_not_as_good_while_a_third_agent_may_be_better():
    report = await scoring(range(100), top=lambda q: q >= 30, copy=lambda q: q >= 30, other=lambda q: q < 69)
    assert report.as_good() == []


async def test_a_new_column_makes_no_new_case_unless_it_alone_tells_two_apart():
    def run(cases):
        return evaluate({"a": lambda *_: 1}, cases, prompt="{{ q }}", scores={"s": lambda *_: 1})

    old = await run([{"q": q} for q in "abc"])
    new = await run([{"q": q, "note": n} for n, q in enumerate("abbd")])
    [found] = new.comparisons(old)
    assert (found.cases, found.added, found.removed) == (1, 3, 2)


async def test_a_baseline_is_paired_by_what_a_case_holds():
    old = await scoring(range(10), a=lambda q: q % 2)
    new = await scoring([11, *range(9, 1, -1)], prompt="Now: {{ q }}", renamed=lambda q: q % 2)
    [found] = new.comparisons(old)
    assert (found.cases, found.added, found.removed, found.wins, found.losses) == (8, 1, 2, (), ())
    assert "1 new or changed, 2 gone" in new.summary(baseline=old)
    with pytest.raises(ValueError, match="none of these cases"):
        (await scoring([99], a=bool)).comparisons(old)
    with pytest.raises(ValueError, match="shares no agent"):
        new.comparisons(await scoring([2], a=bool, b=bool))


async def test_a_case_keeps_its_identity_in_another_format_and_a_changed_document_does_not(tmp_path):
    async def identity(source, prompt):
        report = await evaluate({"a": lambda *_: 1}, source, prompt=prompt, scores={"s": lambda *_: 1})
        return report.cases[0].id

    (file := tmp_path / "cases.csv").write_text("note,n,q\n,7,Hi\n")
    assert await identity(file, "{{ q }}") == await identity([{"q": "Hi", "n": 7}], "{{ q }}")
    first = await identity(tmp_path, "Read.")
    assert await identity(tmp_path, "Skim.") == first
    file.write_text("Changed.")
    assert await identity(tmp_path, "Read.") != first


@pytest.fixture
async def hostile():
    agents = {"a\x1b[2J": Agent("a", client=ScriptedClient("=1+1")), "b": lambda *_: "\ud800"}
    cases = [{"agent": "\x1b]0;x\x07\nINCOMPLETE", "n": 1.5}]
    return await evaluate(agents, cases, prompt="{{ agent }}", scores={"s": lambda _, value: value == "=1+1"})


def test_a_terminal_obeys_no_text(hostile):
    assert not {"\x1b", "\x07"} & set(str(hostile))
    assert "\nINCOMPLETE" not in str(hostile)


def test_json_holds_the_whole_report(hostile, tmp_path):
    hostile.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json") == hostile


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "xlsx", "parquet"])
def test_a_table_has_a_row_for_each_trial_and_no_formula(hostile, suffix, tmp_path):
    hostile.save(path := tmp_path / f"report.{suffix}")
    first, second = (row.cells for row in read_rows(path, "{{ value }}"))
    assert first["value"] == ("'=1+1" if suffix == "csv" else "=1+1")
    assert (second["agency_agent"], float(second["n"]), float(second["s score"])) == ("b", 1.5, 0)


@pytest.mark.skipif(os.name != "posix", reason="File modes are POSIX's.")
@pytest.mark.parametrize("name", ["report.json", "report.html"])
def test_a_file_with_the_messages_is_private(hostile, name, tmp_path):
    hostile.save(tmp_path / name)
    assert (tmp_path / name).stat().st_mode & 0o777 == 0o600


def test_another_suffix_is_refused(hostile, tmp_path):
    with pytest.raises(ValueError, match="must end in"):
        hostile.save(tmp_path / "report.txt")


async def test_version_1_opens_and_pairs_with_todays_cases():
    report = Report.load(ROOT / "tests/stored/0.3/report.json")
    assert (report.score("a").mean, report.trials[0].messages[1].text) == (0.5, "Oslo")
    assert (await scoring(["Norway", "Peru"], a=bool)).comparisons(report)[0].cases == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data.update(version=2),
        lambda data: data.pop("cases"),
        lambda data: data["trials"].pop(),
        lambda data: data["trials"][0]["scores"]["right"].update(value=7),
    ],
)
def test_a_damaged_or_newer_file_is_refused(damage, tmp_path):
    damage(data := json.loads((ROOT / "tests/stored/0.3/report.json").read_text()))
    (tmp_path / "report.json").write_text(json.dumps(data))
    with pytest.raises(FormatError) as caught:
        Report.load(tmp_path / "report.json")
    assert "Error(" not in str(caught.value)
