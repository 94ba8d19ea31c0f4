import json
import re
import shutil
from pathlib import Path

import pytest

from agency.cli._main import make_parser
from agency.evals import Report

from support.manual import blocks, commands


def test_two_prompts_are_compared_judged_and_kept_as_a_baseline(manual):
    def model(received):
        text = json.dumps(received.body)
        if "rubric" in text:
            return '{"reason": "It does.", "verdict": "pass"}'
        number = int(re.search(r"What is (\d+)", text)[1])
        return str(number * 17) if "alone" in text or number % 3 else f"It is {number * 17}."

    def without_times(text):
        return re.sub(r" +\d+\.\d\d$", "", text, flags=re.MULTILINE)

    page = "docs/evals.md"
    run = manual.run_page(page, *[model] * 62)
    assert without_times(run.out) == without_times(blocks(page, "text")[0])
    assert [(each.other, each.cases) for each in run.names["comparisons"]] == [("new", 20)]


@pytest.mark.slow
def test_the_commands_compare_models_and_check_a_baseline(manual):
    compare, keep, check, local = commands("docs/evals.md")
    shutil.copy("examples/questions.csv", "cases.csv")
    run = manual.run_command([*compare, "--limit", "1"], "Paris.", "Paris.")
    assert "claude-sonnet-5-5 against gpt-6-luna, match" in run.out
    assert "capital of France" in Path("report.html").read_text(encoding="utf-8")

    for words in (keep, check):
        run = manual.run_command(
            [*words, "--limit", "1"], "Paris.", '{"reason": "It is.", "verdict": "pass"}'
        )
    assert "Against the baseline" in run.out

    assert [name.rpartition("/")[2] for name in make_parser().parse_args(local).model] == [
        line.split()[0] for line in blocks("docs/evals.md", "text")[1].splitlines()[1:3]
    ]
    hosted = [word.replace("local:", "openai:") for word in local]
    manual.run_command([*hosted, "--out", "r.json"], *['{"answer": "12"}'] * 120)
    report = Report.load("r.json")
    assert (len(report.cases), report.score(report.agents[0]).mean) == (60, 3 / 60)
