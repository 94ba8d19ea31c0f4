from dataclasses import replace
from html.parser import HTMLParser
from itertools import combinations

import pytest

from agency import Attachment, Message, ToolCall, Usage
from agency.evals import Case, Grade, Report, Trial
from agency.evals._chart import cost_axis
from agency.evals._page import render

from support.browser import browser

HOSTILE = (
    "\"'></title></style></svg></details><script>document.title='ran'</script>"
    "<img src=x.png onerror=alert(1)><meta http-equiv=refresh content='0;url=x.html'>{{ 7*7 }}&lt;"
)


def report_of(values, **fields):
    """`values` has each agent's score on each case. A field is a list with a value for each agent."""
    count = len(next(iter(values.values())))
    cases = [Case(id=str(n), key=n + 1, prompt=f"ask-{n}", cells={"n": n}) for n in range(count)]
    trials = [
        Trial(
            agent=name,
            case=case.id,
            repeat=0,
            answer="Yes.",
            scores={"right": Grade(scores[n], "The judge was down." if scores[n] is None else "")},
            **{field: given[place] for field, given in fields.items()},
        )
        for n, case in enumerate(cases)
        for place, (name, scores) in enumerate(values.items())
    ]
    return Report(agents=tuple(values), scores=("right",), cases=cases, trials=trials)


def hostile_report():
    def text(place):
        return f"{place}:{HOSTILE}\x1b\ud800\u202e{'W' * 300}"

    messages = (
        Message("system", text("system")),
        Message("user", text("user"), attachments=[Attachment(b"%PDF", "application/pdf")]),
        Message(
            "assistant",
            reasoning=text("reasoning"),
            tool_calls=[ToolCall(*map(text, ("id", "tool", "json")))],
        ),
        Message("tool", text("result"), tool_call_id=text("id")),
    )
    score, agents = text("score"), (text("first"), text("second"), text("third"))
    trial = Trial(agent=agents[0], case="c", repeat=0, messages=messages, turn=text("turn"))
    trials = [
        replace(trial, answer={"a": text("answer")}, scores={score: Grade(1, text("reason"))}),
        replace(trial, agent=agents[1], error=text("error"), scores={score: Grade(0)}),
        replace(trial, agent=agents[2], scores={score: Grade(None, text("outage"))}),
    ]
    case = Case(id="c", key=text("key"), prompt=text("prompt"), cells={text("column"): text("cell")})
    return Report(agents=agents, scores=(score,), cases=[case], trials=trials)


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.names, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.names |= {tag, *(name for name, _ in attributes)}

    def handle_data(self, data):
        self.text += data


def test_all_that_the_page_quotes_is_text():
    page = Parsed(render(hostile_report()).encode().decode())
    places = "system user reasoning id tool json result score first answer reason error outage"
    places += " key prompt cell turn"
    assert [place for place in places.split() if f"{place}:{HOSTILE}" not in page.text] == []
    assert not page.names & {"script", "img", "src", "href", "onerror"}
    assert "[not shown: application/pdf, 4 bytes]" in page.text


def test_a_large_report_has_every_answer_in_few_elements():
    one = hostile_report()
    cases = [replace(one.cases[0], id=str(n)) for n in range(700)]
    trials = [
        replace(trial, case=case.id, messages=trial.messages[3:]) for case in cases for trial in one.trials
    ]
    html = render(replace(one, cases=cases, trials=trials))
    assert [html.count(f"{place}:&#34;") for place in ("answer", "reason", "error", "result")] == [
        700,
        700,
        700,
        2100,
    ]
    assert "<script" not in html
    assert html.count("</") < 4 * len(trials)


def test_incompleteness_comes_first_and_then_the_cases_that_differ():
    text = Parsed(render(report_of({"a": [1, 0, None, 1], "b": [1, 0, 1, 0]})).partition("<body>")[2]).text
    assert text.strip().startswith("Incomplete: 1 of 8 trials lack a score")
    order = ["1 × The judge was down.", "differ (1)", "ask-3", "ask-2", "ask-1", "ask-0"]
    assert sorted(order, key=text.index) == order


def test_the_table_says_that_a_score_is_for_fewer_cases():
    assert ") on 1</td>" in render(report_of({"a": [1, None], "b": [1, 0]}))


def test_a_report_with_no_score_has_a_page_but_no_chart():
    page = Parsed(render(report_of({"a": [None], "b": [None]})))
    assert ("unscored" in page.text, "svg" in page.names) == (True, False)


def test_a_system_prompt_is_shown_once_and_every_case_is_there():
    history = (Message("system", "Be brief."), Message("user", "Well?"))
    text = Parsed(render(report_of({"a": [1] * 250}, messages=[history]))).text
    assert (text.count("Be brief."), text.count("Well?")) == (1, 250)


@pytest.mark.parametrize(
    ("usd", "seconds", "title", "why", "places"),
    [
        ([0, 0.003], [1, 2], "Dollars for 1,000 answers", "", [0, 75]),
        ([0.00001, 0.01], [1, 2], "Dollars for 1,000 answers, on a log scale", "", [0, 100]),
        ([0, 0], [1, 3], "Median seconds for an answer", "These agents cost no money", [25, 75]),
        ([None, 1], [1, 3], "Median seconds for an answer", "A price is not known", [25, 75]),
        ([0, 0], [None, 3], "Tokens for an answer", "These agents cost no money", [25, 75]),
    ],
)
def test_the_chart_shows_the_first_cost_that_every_agent_has(usd, seconds, title, why, places):
    report = report_of({"a": [1], "b": [0]}, usd=usd, seconds=seconds, usage=[Usage(5, 5), Usage(20, 10)])
    axis = cost_axis(report, report.agents)
    assert (axis.title, axis.why.partition(",")[0]) == (title, why)
    assert list(axis.places.values()) == pytest.approx(places)
    assert axis.why in render(report)


def test_trials_that_were_never_asked_do_not_make_an_agent_look_cheaper():
    report = report_of({"a": [1, 1], "b": [1, None]}, usd=[0.003, 0.003])
    report = replace(
        report, trials=[*report.trials[:3], replace(report.trials[3], usd=0.0, error="Not asked")]
    )
    assert cost_axis(report, report.agents).places == {"a": 75, "b": 75}


@pytest.mark.integration
async def test_in_a_browser_hostile_text_does_nothing_and_no_label_is_covered_or_cut(tmp_path):
    names = [f"a-provider:a-model-with-a-long-name-{n}, system {n}" for n in range(8)]
    report_of({name: [1, 0] for name in names}, usd=[0.0123] * 8).save(tmp_path / "alike.html")
    hostile_report().save(tmp_path / "hostile.html")
    async with browser() as context:
        page, asked = await context.new_page(), []
        page.on("request", lambda request: asked.append(request.url.rpartition("/")[2]))
        await page.set_viewport_size({"width": 360, "height": 700})
        for name in ("hostile.html", "alike.html"):
            await page.goto((tmp_path / name).as_uri())
            await page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
            assert await page.locator("script, img, body meta").count() == 0
            assert await page.evaluate("document.documentElement.scrollWidth") == 360

        await page.set_viewport_size({"width": 600, "height": 700})  # The narrowest that shows the names.
        boxes = [
            await label.bounding_box()
            for label in await page.locator("figure :is(text, .agent, .axis)").all()
        ]
        assert len(boxes) > 8
        assert all(0 <= box["x"] <= 600 - box["width"] for box in boxes)
        for a, b in combinations(boxes, 2):
            sides = (("x", "width"), ("y", "height"))
            assert any(min(a[at] + a[size], b[at] + b[size]) - max(a[at], b[at]) < 1 for at, size in sides)

        # The policy would stop a script even if one got into the page.
        with pytest.raises(Exception, match="Content Security Policy"):
            await page.add_script_tag(content="document.title = 'ran'")
    assert asked == ["hostile.html", "alike.html"]
