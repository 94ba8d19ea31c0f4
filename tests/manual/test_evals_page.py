import json
import re

from support.manual import blocks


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
