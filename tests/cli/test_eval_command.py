import asyncio
import csv
import json
import os
import signal
import sys
from pathlib import Path

import pytest

from agency import Log, Usage
from agency.cli._eval.agents import short_names
from agency.evals import Report
from agency.testing import FakeServer, Fault

from support.commands import run_agency
from support.helpers import forever, said
from support.own_agent import write_shop

GOOD, BAD = "gpt-6-luna", "gpt-4o-mini"
BOTH = ["--model", f"openai:{GOOD}", "--model", f"openai:{BAD}"]
JUDGE = ["--judge", "It is {{ answer }}.", "--judge-model", "openai:gpt-4o"]


def reply(received):
    """The good model echoes, which is right unless its system prompt says to err. The judge passes all."""
    body = received.body
    if body["model"] == "gpt-4o":
        return json.dumps({"reason": "It is fine.", "verdict": "pass"})
    is_right = body["model"] == GOOD and body["messages"][0]["content"] != "Err."
    return body["messages"][-1]["content"] if is_right else "No."


@pytest.fixture
def server():
    with FakeServer(default=reply) as fake:
        yield fake


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("agency.tables._batches._GATHER_SECONDS", 0)
    Path("cases.csv").write_text("question,answer\n" + "".join(f"q{n},Q{n}\n" for n in range(8)))
    return tmp_path


def run_eval(server, *flags, cases="cases.csv", scores=("--expect", "answer")):
    named = "--model" in flags or "--agent" in flags
    words = [*flags, *scores, *([] if named else BOTH[:2])]
    url = ["--base-url", server.url] if "--model" in words else []
    return run_agency("eval", cases, "--prompt", "{{ question }}", *url, *words)


def test_models_are_compared_and_the_report_is_written_in_each_form(server):
    done = run_eval(server, *BOTH, "--out", "r.json", "--out", "new/r.html", "--out", "r.csv")
    verdict = f"{BAD} against {GOOD}, match: worse, from 8 cases"
    assert (done.returncode, done.stderr) == (0, "")
    assert verdict in done.stdout
    assert verdict in Path("new/r.html").read_text(encoding="utf-8")
    assert [Report.load("r.json").score(name).mean for name in (GOOD, BAD)] == [1, 0]
    assert len(list(csv.DictReader(Path("r.csv").read_text().splitlines()))) == 16


def test_each_model_gets_each_system_prompt(server):
    done = run_eval(server, *BOTH, "--system", "", "--system", "Err.", "--limit", "1", "--out", "r.json")
    report = Report.load("r.json")
    assert {name: report.score(name).mean for name in report.agents} == {
        f"{GOOD}, system 1": 1,
        f"{GOOD}, system 2": 0,
        f"{BAD}, system 1": 0,
        f"{BAD}, system 2": 0,
    }
    assert done.stderr == "system 1: (none)\nsystem 2: Err.\n"


def test_a_name_is_shortened_only_while_it_stays_distinct():
    given = ["local:Org/Tiny", "openai:m", "azure:m", "ollama:qwen:7b", "bots/shop.py:clerk"]
    assert short_names(given) == ["Tiny", "openai:m", "azure:m", "qwen:7b", "clerk"]


def test_own_agents_are_compared_with_a_model_and_cached(server, folder, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    write_shop(folder, server.url)
    (folder / "shop.py").rename("eval_shop.py")
    flags = [*BOTH[:2], "--agent", "eval_shop:clerk", "--agent", "eval_shop:billing", "--cache", "cache"]
    for _ in range(2):
        assert run_eval(server, *flags, "--limit", "1", "--out", "r.json").returncode == 0
    assert Report.load("r.json").agents == (GOOD, "clerk", "billing")
    firsts = sorted(request.body["messages"][0]["content"] for request in server.requests)
    assert firsts == ["You are a clerk.", "You do bills.", "q0"]
    assert Path("closed").exists()


@pytest.mark.parametrize("more", [[], pytest.param(["--batch"], marks=pytest.mark.slow)])
def test_a_log_has_each_call_of_models_own_agents_and_the_judge_once(server, folder, monkeypatch, more):
    monkeypatch.setattr("sys.path", list(sys.path))
    write_shop(folder, server.url)
    (folder / "shop.py").rename(f"logged_shop{len(more)}.py")
    flags = [*BOTH, "--agent", f"logged_shop{len(more)}:billing", *JUDGE, "--limit", "1", *more]
    assert run_eval(server, *flags, "--log", "turns.db", "--out", "r.json").returncode == 0

    async def calls_by_turn():
        async with Log("turns.db") as log:
            return {turn.id: len(await log.calls(turn.id)) for turn in await log.turns()}

    calls = asyncio.run(calls_by_turn())
    assert list(calls.values()) == [1] * 6
    assert {trial.turn for trial in Report.load("r.json").trials} < calls.keys()


def test_the_judge_has_its_own_model_and_none_of_the_agents_options(server):
    flags = ["--max-tokens", "7", "--temperature", "1", "--system", "Hi.", "--limit", "1", "--out", "r.json"]
    assert run_eval(server, *flags, *JUDGE).returncode == 0
    asked, judged = (request.body for request in server.requests)
    assert (asked["max_tokens"], asked["temperature"]) == (7, 1)
    assert not {"max_tokens", "temperature"} & judged.keys()
    assert "It is Q0." in judged["messages"][0]["content"]
    [trial] = Report.load("r.json").trials
    assert {name: grade.value for name, grade in trial.scores.items()} == {"match": 1, "judge": 1}


def test_repeats_are_asked_apart_and_a_cache_answers_the_next_run(server):
    for _ in range(2):
        assert run_eval(server, "--repeats", "3", "--limit", "2", "--cache", "cache").returncode == 0
    assert len(server.requests) == 6


def test_one_budget_covers_all_agents_and_the_judge():
    def dear(received):  # Every call costs about $0.25.
        tokens = 100_000 if received.body["model"] == "gpt-4o" else 1_666_000
        return said(reply(received), usage=Usage(tokens, 1))

    with FakeServer(default=dear) as server:
        flags = [*BOTH[2:], "--system", "a", "--system", "b", *JUDGE, "--concurrency", "1"]
        done = run_eval(server, *flags, "--budget", "0.9", "--out", "r.json")
    assert (done.returncode, len(server.requests)) == (3, 4)
    assert done.stdout.startswith("INCOMPLETE")
    assert not Report.load("r.json").complete


@pytest.mark.slow
def test_batches_are_kept_until_they_are_collected(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("agency.wrappers.batched.jobs._LONGEST_REFUSAL", -1)
        server.fail_batch_call("results", Fault.status(404))
        first = run_eval(server, "--batch", "--limit", "1")
    assert (first.returncode, "Run this again" in first.stderr) == (3, True)
    assert run_eval(server, "--batch", "--limit", "1", *JUDGE).returncode == 0
    assert server.batches == [1, 1]  # The answer, and then its judgement.
    assert list(Path(".agency/eval").glob("*.db*")) == []


@pytest.mark.slow
def test_all_models_systems_and_repeats_go_in_batches(server):
    flags = [*BOTH, "--system", "a", "--system", "Err.", "--repeats", "2", "--limit", "2", "--out", "r.json"]
    assert run_eval(server, "--batch", *flags).returncode == 0
    report = Report.load("r.json")
    assert (sum(server.batches), [report.score(name).mean for name in report.agents]) == (16, [1, 0, 0, 0])


def test_a_schemas_field_is_compared_with_the_column_of_its_name(server):
    Path("s.json").write_text('{"type": "object", "properties": {"why": {}, "Answer": {}}}')
    server.add('{"why": "So.", "Answer": "q0"}')
    run_eval(server, "--schema", "s.json", "--limit", "1", "--out", "r.json")
    assert Report.load("r.json").score(GOOD).mean == 1


def test_a_cut_reply_counts_against_its_agent_and_its_text_is_on_the_page(server):
    server.add(said("Well, to begin", finish="length"))
    assert run_eval(server, "--limit", "1", "--out", "r.html").returncode == 0
    assert "It was: Well, to begin" in Path("r.html").read_text(encoding="utf-8")


def test_the_cases_are_read_with_the_flags_of_map(server):
    Path("cases.csv").write_text("id;question;answer\nx1;café;CAFÉ\n", encoding="cp1252")
    run_eval(server, "--encoding", "cp1252", "--key", "id", "--out", "r.json")
    report = Report.load("r.json")
    assert (report.cases[0].key, report.score(GOOD).mean) == ("x1", 1)


@pytest.mark.parametrize(
    ("flags", "cases", "message"),
    [
        ([], "question,reply\na,b\n", "no column 'answer'"),
        ([], "question,answer\na,b\nc, \n", "Case 2 has nothing in its column 'answer'"),
        ([], "question,answer,answer\na,b,c\n", "two columns named 'answer'"),
        ([], "question,answer\n", "no cases"),
        (["--schema", "two.json"], None, "The schema has no field 'answer'"),
        (["--out", "r.pdf"], None, "must end in one of"),
        (["--out", "./cases.csv"], None, "would replace an input"),
        (["--out", "two.json", "--schema", "two.json"], None, "would replace an input"),
        (["--out", "cases.csv/r.json"], None, "Cannot write"),
        (["--out", "folder.html"], None, "not a plain file"),
        (["--baseline", "none.json"], None, "none.json"),
        (["--baseline", "two.json"], None, "is not a report"),
        (JUDGE[:2], None, "need each other"),
        (["--judge", "{{ nothing }}", *JUDGE[2:]], None, "nothing"),
        ([*BOTH[:2], *BOTH[:2]], None, "The same --model is given twice"),
        (["--model", "openai:unheard-of", "--budget", "1"], None, "No price is known for unheard-of"),
        (["--repeats", "0"], None, "--repeats"),
        (["--max-tokens", "0"], None, "--max-tokens"),
        (["--prompt", "Say {{ question }}"], None, "give --prompt once"),
    ],
)
def test_a_mistake_is_found_before_any_call(server, flags, cases, message):
    Path("two.json").write_text('{"type": "object", "properties": {"a": {}, "b": {}}}')
    Path("folder.html").mkdir()
    if cases:
        Path("cases.csv").write_text(cases)
    done = run_eval(server, *flags)
    assert (done.returncode in (1, 2), done.stdout, server.requests) == (True, "", [])
    assert message in done.stderr


def test_a_score_is_needed_and_no_report_goes_among_the_documents(server):
    assert "Say how to score" in run_eval(server, scores=()).stderr
    assert "in the folder of cases" in run_eval(server, "--out", "r.html", cases=".").stderr


def test_a_file_that_cannot_be_written_after_all_loses_neither_the_others_nor_the_summary(server):
    server.add(lambda received: Path("r.html").mkdir() or reply(received))
    done = run_eval(server, "--out", "r.html", "--out", "r.json")
    assert (done.returncode, "Cannot write r.html" in done.stderr, GOOD in done.stdout) == (1, True, True)
    assert Report.load("r.json").complete


def test_only_a_run_that_passes_replaces_its_baseline(server):
    assert run_eval(server, "--out", "base.json").returncode == 0
    before, flags = Path("base.json").read_bytes(), ["--baseline", "base.json", "--out", "./base.json"]

    worse = run_eval(server, *flags, "--system", "Err.", "--out", "r.html")
    assert (worse.returncode, "worse, from 8 cases" in worse.stdout) == (4, True)
    assert "worse, from 8 cases" in Path("r.html").read_text(encoding="utf-8")
    server.add(Fault.status(401))
    assert run_eval(server, *flags).returncode == 3
    assert Path("base.json").read_bytes() == before

    server.add("One slip.")
    unsure = run_eval(server, *flags)
    assert (unsure.returncode, "cannot tell from 8 cases" in unsure.stdout) == (0, True)
    assert Report.load("base.json").score(GOOD).mean == 7 / 8


def test_a_baseline_still_gates_cases_that_have_gained_a_column(server):
    run_eval(server, "--out", "base.json")
    Path("cases.csv").write_text("note,question,answer\n" + "".join(f"x,q{n},Q{n}\n" for n in range(8)))
    assert run_eval(server, "--baseline", "base.json").returncode == 0
    assert run_eval(server, "--baseline", "base.json", "--system", "Err.").returncode == 4


def test_the_tiny_model_is_explained_only_if_nobody_named_it(server, monkeypatch):
    monkeypatch.delenv("AGENCY_MODEL", raising=False)
    monkeypatch.setattr("agency.cli._script.DEFAULT_MODEL", BOTH[1])
    words = [
        "eval",
        "cases.csv",
        "--prompt",
        "{{ question }}",
        "--expect",
        "answer",
        "--base-url",
        server.url,
    ]
    assert "Using a tiny" in run_agency(*words).stderr
    assert run_agency(*words, *BOTH[:2]).stderr == ""


def test_a_key_that_the_server_quotes_is_in_no_report(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-made-up-for-this-test-0123456789")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    server.add(Fault.status(401, f"Incorrect API key: {key}"))
    words = ["eval", "cases.csv", "--prompt", "{{ question }}", "--expect", "answer", *BOTH[:2]]
    run_agency(*words, "--out", "r.json", "--out", "r.html")
    for text in (Path(name).read_text(encoding="utf-8") for name in ("r.json", "r.html")):
        assert ("Incorrect API key" in text, key in text) == (True, False)


def test_a_baseline_of_one_agent_stands_for_another_model(server):
    run_eval(server, "--out", "base.json")
    assert run_eval(server, *BOTH[2:], "--baseline", "base.json").returncode == 4


@pytest.mark.parametrize(
    ("then", "now", "message"),
    [
        (BOTH, [*BOTH[:2], "--model", "openai:new"], "no agent 'new'"),
        ([], JUDGE, "Its scores are ['match']"),
        (JUDGE, [], "Its scores are ['match', 'judge']"),
        (JUDGE, ["--judge", "It is polite.", *JUDGE[2:]], "this run's goes by the rubric 'It is polite.'"),
        (JUDGE, [*JUDGE[:3], f"openai:{GOOD}"], "as judged by 'gpt-4o', and this run's"),
        (["--limit", "1"], [], "It lacks 7 of this run's 8 cases, the first being case 2"),
        ([], ["--limit", "1"], "This run lacks 7 of its cases"),
        (["--budget", "0"], [], "It is incomplete"),
    ],
)
def test_a_baseline_that_does_not_match_is_refused_before_any_call(server, then, now, message):
    run_eval(server, *then, "--out", "base.json")
    calls = len(server.requests)
    done = run_eval(server, *now, "--baseline", "base.json")
    assert (done.returncode, len(server.requests)) == (1, calls)
    assert message in done.stderr


def test_a_baseline_that_expected_another_column_is_refused(server):
    run_eval(server, "--out", "base.json")
    done = run_eval(server, "--baseline", "base.json", scores=("--expect", "question"))
    assert (done.returncode, len(server.requests)) == (1, 8)
    assert "went by the column 'answer'" in done.stderr
    run_eval(server, "--out", "other.json", scores=("--expect", "question"))
    with pytest.raises(ValueError, match="goes by the column 'question'"):
        Report.load("other.json").comparisons(Report.load("base.json"))


def test_ctrl_c_writes_the_answers_so_far_even_if_they_await_the_judge(server):
    async def interrupt(_):
        os.kill(os.getpid(), signal.SIGINT)
        await forever()

    server.add(reply, reply, reply, interrupt)
    done = run_eval(server, *JUDGE, "--concurrency", "1", "--out", "r.json")
    assert (done.returncode, done.stdout.splitlines()[0]) == (130, "INCOMPLETE: 7 of 8 trials lack a score.")
    assert [(trial.answer, trial.unscored) for trial in Report.load("r.json").trials[:3]] == [
        ("q0", None),
        ("q1", "The run was stopped."),
        (None, "The run was stopped."),
    ]
