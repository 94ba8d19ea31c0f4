"""The examples of the guide do what its pages say."""

import ast
import asyncio
import csv
import json
import re
from datetime import date
from pathlib import Path

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from agency import Batched, Citation, RequestError, Usage
from agency.testing import Fault, fake_server

from support.helpers import KEY, PATIENCE, ask, calling, key_in, provider, said
from support.manual import blocks, commands
from support.replies import IMAGE


def shown(page):
    """Return all that a page says its examples print."""
    return "".join(blocks(page, "text"))


def said_last(body):
    """Return the last message or tool result of a Responses request."""
    last = body["input"][-1]
    return last.get("output") or last["content"]


def tool_names(body):
    return [tool["name"] for tool in body.get("tools", [])]


def by_question(answers):
    """Return steps for requests that may arrive in any order."""
    return [lambda received: answers[said_last(received.body)]] * len(answers)


def test_agents(manual):
    page = "docs/agents.md"
    run = manual.run_page(
        page,
        "Start with the Greek vases in room 4.",
        "The mummies.",
        ["It was ", "a palace.\n"],
        ["Robert ", "Smirke.\n"],
        "Yes, on the ground floor.",
        *by_question({"When do you close?": "At six.", "Where are the lifts?": "Behind the stairs."}),
        "It is full of pots.",
    )
    first, *rest = blocks(page, "text")
    assert run.out == "".join([first, "It was a palace.\nRobert Smirke.\n", *rest])

    plain, with_options, after, *_, templated = run.bodies
    assert plain["max_output_tokens"] == after["max_output_tokens"] == 2000
    assert "max_output_tokens" not in with_options
    assert (with_options["reasoning"]["effort"], with_options["top_p"]) == ("low", 0.9)
    assert "top_p" not in after
    assert [bool(body.get("stream")) for body in run.bodies[:5]] == [False, False, True, True, True]
    assert said_last(templated) == "Describe room 4 for children."
    assert "lifts" not in json.dumps(templated)
    assert run.names["later"].messages == run.names["agent"].messages[:-2]
    assert KEY not in Path("visit.json").read_text()


def test_providers(manual, server, monkeypatch):
    page = "docs/providers.md"
    Path("secrets").mkdir()
    Path("secrets/openai.key").write_text("sk-rotated\n")
    monkeypatch.setenv("ANTHROPIC_VERTEX_BASE_URL", server.url)
    monkeypatch.setitem(fake_server._ROUTES, ":rawPredict", "anthropic")
    server.add("Stockholm.")

    run = manual.run_page(page, "Oslo.", "Copenhagen.")

    assert run.out == shown(page)
    claude, rotated = run.requests
    assert (claude.body["model"], key_in(claude)) == ("claude-sonnet-5-5", KEY)
    assert key_in(rotated) == "sk-rotated"
    [vertex] = server.requests
    assert "/projects/my-project/locations/global/" in vertex.path
    assert run.names["agent"].messages[-1].text == "Stockholm."
    assert (run.names["gemini"].model, run.names["gateway"].model) == ("gemini-3.6-flash", "fast")
    assert [call.model for call in run.names["parrot"].last_turn.calls] == ["echo"]


def test_tools(manual):
    page = "docs/tools.md"
    Path("plans").mkdir()
    Path("plans/2.png").write_bytes(b"\x89PNG\r\n\x1a\n" + IMAGE.data)
    source = Citation(url="https://docs.python.org/3/whatsnew/", title="What's New in Python")

    run = manual.run_page(
        page,
        *(calling("weather", "c1", city="Oslo"), "Yes, it is -3 °C."),
        *(calling("cancel_order", "c2", order=7), "Cancelled."),
        *(calling("floor_plan", "c3", floor=2), "To the north."),
        *(calling("weather", "c4", city="Bergen"), "I cannot tell."),
        said("A good deal.", citations=[source]),
    )

    assert run.out == shown(page)
    asked, weather, bound, cancelled, _, plan, _, _, search = run.bodies
    [tool] = asked["tools"]
    assert tool["description"] == "Get the current weather."
    assert tool["parameters"]["properties"]["city"]["description"] == "The city's English name."
    assert json.loads(said_last(weather)) == {"celsius": -3}
    assert list(bound["tools"][0]["parameters"]["properties"]) == ["order"]
    assert said_last(cancelled) == "Cancelled order 7 of customer-12."
    assert [part["type"] for part in said_last(plan)] == ["input_text", "input_image"]
    assert tool_names(search) == ["web_search"]


def test_output(manual):
    page = "docs/output.md"
    run = manual.run_page(
        page,
        '{"title": "Emma", "year": 1815}',
        '{"value": "positive"}',
        '{"title": "Middlemarch", "year": 1871}',
        '{"title": "Persuasion", "year": 1817}',
        ['{"value": ["Sense and', ' Sensibility", "Pride and Prejudice"]}'],
    )
    assert run.out == shown(page)
    wanted = run.bodies[0]["text"]["format"]
    assert (wanted["strict"], wanted["schema"]["required"]) == (True, ["title", "year"])
    assert "Her novels came out from 1811 to 1818." in said_last(run.bodies[3])
    assert not any("Middlemarch" in message.text for message in run.names["agent"].messages)


def test_teams(manual):
    page = "docs/teams.md"
    run = manual.run_page(
        page,
        *(calling("billing", "c1"), calling("refund", "c2", order=7), "Order 7 is refunded."),
        calling("translator", "c3", message="Good morning"),
        *("Bonjour", 'In French, "Good morning" is "Bonjour".'),
    )
    assert run.out == shown(page)
    triage, billing, refunded, _, translator, editor = run.bodies
    assert (tool_names(triage), tool_names(billing)) == (["billing"], ["refund", "triage"])
    assert "You handle payments" in json.dumps(billing)
    assert "Hand each customer" not in json.dumps(billing)
    assert said_last(refunded) == "Refunded order 7."
    assert len(run.names["billing"].messages) == 1
    assert said_last(translator) == "Good morning"
    assert "Write a greeting" not in json.dumps(translator)
    assert said_last(editor) == "Bonjour"


def test_conversations(manual):
    page = "docs/conversations.md"
    run = manual.run_page(page, "At six.", "At four.")
    assert run.out == shown(page)
    assert [item["content"] for item in run.bodies[1]["input"][1:]] == [
        "When do you close?",
        "At six.",
        "And on Sundays?",
    ]


def test_people(manual):
    page = "docs/people.md"

    def before_the_steering(received):
        assert said_last(received.body) == "Write to me about it."
        return "Your refund is on its way."

    run = manual.run_page(
        page,
        *(calling("refund", "c2", dollars=30), "I have paid $30."),
        [calling("refund", "c0", dollars=900), calling("refund", "c1", dollars="120")],
        "I have paid $100.",
        *(before_the_steering, "Votre remboursement est en route."),
        "Yes?",
    )
    assert run.out == shown(page)
    declined, capped = (item["output"] for item in run.bodies[3]["input"][-2:])
    assert "A refund of over $500 needs a manager." in declined
    assert "100" in capped
    assert said_last(run.bodies[5]) == "In French, please."
    assert run.names["restarted"].messages == run.names["later"].messages


def test_wrappers(manual):
    page = "docs/wrappers.md"
    run = manual.run_page(page, "Petrel", "Skua", "Tern", "Puffin", "Gannet")
    assert run.out == shown(page)
    assert [body.get("seed") for body in run.bodies] == [None, None, None, None, 7]
    assert Path(".cache/cache.db").exists()


def test_costs(manual, monkeypatch):
    page = "docs/costs.md"
    exporter, tracer_provider = InMemorySpanExporter(), TracerProvider()
    tracer_provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr("opentelemetry.trace._TRACER_PROVIDER", tracer_provider)
    call = calling("weather", city="Oslo")

    run = manual.run_page(
        page,
        Fault.status(429),
        said(tool_calls=[call], finish="tool_calls", usage=Usage(62, 18)),
        said("Yes.", usage=Usage(95, 14)),
        said("There too.", usage=Usage(120, 16)),
        *(calling("weather", "c2", city="Tromsø"), "There as well."),
    )

    def without_times(text):
        return re.sub(r"\b\d\.\d\d\b", "0.00", text)

    *printed, tree = blocks(page, "text")
    assert without_times(run.out) == without_times("".join(printed))
    assert run.names["turn"].calls[1].waited > 0
    assert "Oslo" not in json.dumps(run.names["turn"].to_dict())
    spans = sorted(exporter.get_finished_spans(), key=lambda span: span.start_time)
    assert ["  " * bool(span.parent) + span.name for span in spans] == tree.splitlines()
    assert len({span.context.trace_id for span in spans}) == 1
    assert not any("Troms" in str(dict(span.attributes)) for span in spans)


def test_spending(manual):
    call = calling("read_report", number=1)
    run = manual.run_page(
        "docs/spending.md",
        said(tool_calls=[call], finish="tool_calls", usage=Usage(2000, 10, cache_write_tokens=2000)),
        said("March.", usage=Usage(3000, 10, cache_read_tokens=2000)),
    )
    assert run.out == "40% of the input came from the prompt cache\n"
    assert ["cache_control" in json.dumps(body) for body in run.bodies] == [False, True]
    assert "All ships came back." in json.dumps(run.bodies[1]["messages"][-1])


def test_memory(manual):
    page = "docs/memory.md"
    essay, summary = "A half is one of two parts. " * 150, "They covered sums and fractions."
    run = manual.run_page(page, "4", "6", "8", essay, summary, "Add two halves.", "A school day.")
    assert run.out == shown(page)
    _, _, trimmed, _, summarising, summarised, dated = map(json.dumps, run.bodies)
    assert "2 + 2?" not in trimmed
    assert run.bodies[4]["model"] == "claude-haiku-5-5"
    assert "A half is" in summarising
    assert summary in summarised
    assert "A half is" not in summarised
    assert f"Today is {date.today()}." in dated
    assert not any(message.origin == "date" for message in run.names["agent"].messages)


@pytest.mark.integration
def test_vectors(manual, real_embedder):
    page = "docs/vectors.md"
    run = manual.run_page(page)
    assert run.out == shown(page)
    assert len(asyncio.run(run.names["store"].search("door"))) == 2
    assert Path("notes.db").exists()


def test_testing(manual):
    run = manual.run_page("docs/testing.md", "Hello there.")
    assert said_last(run.bodies[0]) == "Say hello."
    [recording] = Path("tests/recordings").iterdir()
    assert "Hello there." in recording.read_text()
    assert run.names["server"].batches == [1, 1]


def test_bulk(manual):
    page = "docs/bulk.md"
    run = manual.run_page(
        page, *by_question({"It leaks.": '{"value": "bad"}', "I love it.": '{"value": "good"}'})
    )
    assert sorted(run.out.splitlines()) == shown(page).splitlines()
    assert all("Say whether a review is good or bad." in json.dumps(body) for body in run.bodies)


def map_command(flag):
    lines = commands("docs/bulk.md")
    assert len(lines) == 3
    [words] = [words for words in lines if flag in words]
    return words


def test_a_dry_run_of_map_shows_a_request_and_an_estimate(manual):
    run = manual.run_command(map_command("--dry-run"))
    assert "Rate this review: The kettle boils fast" in run.out
    assert re.search(r"\$\d", run.out)
    assert not Path("ratings.csv").exists()


def test_map_rates_each_row_in_a_batch_and_only_once(manual):
    words = map_command("--batch")
    run = manual.run_command(words, *['{"mood": "happy", "stars": 5}'] * 3)
    assert "Rate this review: One leg of the chair was missing." in map(said_last, run.bodies)
    with open("ratings.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["key"], row["value.mood"], row["value.stars"]) for row in rows] == [
        (key, "happy", "5") for key in "123"
    ]
    manual.run_command(words)

    at_once = [word.replace("ratings.csv", "plain.jsonl") for word in words if word != "--batch"]
    manual.run_command([*at_once, "--limit", "1"], '{"mood": "happy", "stars": 5}')
    plain = json.loads(Path("plain.jsonl").read_text())
    assert float(rows[0]["usd"]) == pytest.approx(plain["usd"] / 2)


def test_map_summarises_the_first_documents_of_a_folder(manual):
    run = manual.run_command(map_command("--limit"), "Short.", "Short.")
    chairs = Path("examples/documents/chairs.txt").read_text().strip()
    assert any(text.startswith("Summarise this.") and chairs in text for text in map(said_last, run.bodies))
    rows = [json.loads(line) for line in Path("summaries.jsonl").read_text().splitlines()]
    assert [(row["key"], row["value"]) for row in rows] == [
        ("chairs.txt", "Short."),
        ("delivery.txt", "Short."),
    ]
    assert list(rows[0]) == list(json.loads(blocks("docs/bulk.md", "json")[0]))


def test_batches(manual):
    page = "docs/batches.md"
    run = manual.run_page(page, *by_question({"Good day.": "Bonjour.", "Thank you.": "Merci."}))
    assert sorted(run.out.splitlines()) == shown(page).splitlines()
    assert ["Translate each message into French." in json.dumps(body) for body in run.bodies] == [True, True]
    assert b"Bonjour." in b"".join(file.read_bytes() for file in Path("state").glob("batches.db*"))


async def test_a_running_batch_is_listed_and_cancelled(server, capsys):
    block = compile(blocks("docs/batches.md", "python")[1], "page", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    server.add(Fault.stall())
    async with Batched(provider("anthropic", server.url), gather=0, poll=0.01) as batched:
        call = asyncio.create_task(batched.complete(ask()))
        async with asyncio.timeout(PATIENCE):
            while not any(batch.id for batch in await batched.batches()):
                await asyncio.sleep(0.01)
            await eval(block, {"batched": batched})
            with pytest.raises(RequestError, match="cancel"):
                await call
    assert re.fullmatch(r"\S+ in_progress 0 1\n", capsys.readouterr().out)
