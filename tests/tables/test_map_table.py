"""map_table: what it returns, what it writes, and what it keeps when something goes wrong."""

import asyncio
import csv
import errno
import io
import json
import re
import tempfile
import threading
from datetime import date
from pathlib import Path
from typing import Literal

import openpyxl
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pydantic
import pytest

from agency import Agent, Budget, BudgetError, Fallback, RequestError, Retrying, Tool, ToolCall
from agency.providers import OpenAI
from agency.tables import _batches, _typed_outputs, _workbooks, _writer, map_table
from agency.tables._parquet import read_parquet
from agency.tables._workbooks import read_workbook
from agency.testing import FakeServer, ScriptedClient

from support.helpers import PATIENCE, forever, until

ROWS = [{"text": text, "size": size} for size, text in enumerate("abc")]
ANSWERED = ["error", "usd", "model"]
in_each_format = pytest.mark.parametrize("out", ["out.jsonl", "out.csv", "out.xlsx", "out.parquet"])


class Rating(pydantic.BaseModel):
    mood: Literal["happy", "sad"]
    stars: int
    share: float
    is_late: bool = pydantic.Field(alias="isLate")
    day: date
    tags: list[str]
    note: str | None
    other: int | str | dict[str, int]


RATING = {"mood": "sad", "stars": -2, "share": 0.5, "isLate": True, "day": "2031-03-04", "tags": ["=x"]}
RATING |= {"note": None, "other": "7"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return tmp_path


def echo(request):
    return request.messages[-1].text


def echoing(*steps):
    return Agent("a", client=ScriptedClient(*steps, default=echo))


def asked(agent):
    return list(map(echo, agent.config.client.requests))


async def run(agent, table=ROWS, **options):
    return await map_table(agent, table, "{{ text }}", **{"concurrency": 1} | options)


def values(rows):
    return [row["value"] for row in rows]


def stored(out):
    path = Path(out)
    if path.suffix in (".xlsx", ".parquet"):
        return list(read_workbook(path) if path.suffix == ".xlsx" else read_parquet(path))
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


def save_csv(rows, *, encoding="utf-8-sig", delimiter=","):
    with open("out.csv", "w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


def edit_rows(out, change):
    """Change an output's rows as a person's own program would."""
    rows = change(stored(out))
    if out.endswith(".csv"):
        save_csv(rows)
    elif out.endswith(".jsonl"):
        Path(out).write_text("".join(f"{json.dumps(row, sort_keys=True)}\n" for row in rows))
    elif out.endswith(".xlsx"):
        pd.DataFrame(rows).to_excel(out, index=False, engine="openpyxl")
    else:
        pd.DataFrame(rows).to_parquet(out)


def backups():
    return sorted(path.name for path in Path().glob("*.old-*"))


async def test_the_result_has_every_row_in_order_whether_answered_failed_or_not_asked(folder):
    agent = echoing("A", RequestError("No."))
    assert await run(agent, limit=2) == [
        {
            "text": "a",
            "size": 0,
            "value": "A",
            "error": None,
            "usd": None,
            "model": "scriptedclient:scripted",
        },
        {"text": "b", "size": 1, "value": None, "error": "No.", "usd": 0, "model": "scriptedclient:scripted"},
        {"text": "c", "size": 2, "value": None, "error": None, "usd": None, "model": None},
    ]
    assert (agent.messages, [path.name for path in folder.rglob("*")]) == ((), ["temporary"])


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
async def test_a_frame_keeps_its_columns_and_the_types_of_the_answers_are_the_schemas(library):
    frame = library.DataFrame(ROWS)
    if library is pd:
        frame.index = [7, 7, 3]
    good = await run(Agent("a", client=ScriptedClient(default=json.dumps(RATING))), frame, output=Rating)
    bad = await run(Agent("a", client=ScriptedClient(default=RequestError("No."))), frame, output=Rating)
    assert list(good.columns) == [
        "text",
        "size",
        *(f"value.{name}" for name in Rating.model_fields),
        *ANSWERED,
    ]
    assert good[["text", "size"]].equals(frame)
    assert (list(good["value.stars"]), list(map(list, good["value.tags"]))) == ([-2] * 3, [["=x"]] * 3)
    assert list(good.dtypes) == list(bad.dtypes)
    assert list(frame.columns) == ["text", "size"]
    assert len(await run(echoing(), frame[:0])) == 0


async def test_parquet_has_the_types_of_the_input_and_of_the_schema_though_every_row_failed():
    pl.DataFrame(ROWS).cast({"size": pl.Int8}).write_parquet("in.parquet")
    await run(Agent("a", client=ScriptedClient(default="?")), "in.parquet", output=Rating, out="out.parquet")
    types = {field.name: str(field.type).removeprefix("large_") for field in pq.read_schema("out.parquet")}
    names = ["size", "value.stars", "value.share", "value.is_late", "value.day", "value.tags", "value.note"]
    expected = ["int8", "int64", "double", "bool", "date32[day]", "list<element: string>", "string"]
    assert [types[name] for name in names] == expected


@in_each_format
async def test_a_second_call_returns_the_same_values_and_an_unused_column_is_updated_for_free(out):
    others = [{"other": {"a": 1}, "note": "'=1"}, {"other": 7, "note": "007", "tags": []}]
    agent = echoing(*(json.dumps(RATING | other) for other in [{}, *others]))
    first = await run(agent, output=Rating, out=out)
    assert [row["value.other"] for row in first] == ["7", {"a": 1}, 7]
    assert (first[0]["value.day"], first[0]["value.is_late"]) == (date(2031, 3, 4), True)
    assert await run(agent, output=Rating, out=out) == first
    await run(agent, [row | {"size": 9} for row in ROWS], output=Rating, out=out)
    assert ([int(row["size"]) for row in stored(out)], len(asked(agent)), backups()) == ([9] * 3, 3, [])


@in_each_format
async def test_no_column_is_lost_whatever_its_name(out):
    names = ["key", "value", "agency_value", "Error", "agency_usd", "MODEL", "model", "hash", "agency_hash"]
    rows = [{"text": text} | dict.fromkeys(names, "f" * 32) for text in "ab"]
    rows[1]["error"] = "Its own."
    agent = echoing()
    for _ in range(2):
        result = await run(agent, rows, out=out)
        assert [row["agency_agency_value"] for row in result] == asked(agent) == ["a", "b"]
        for given, *written in zip(rows, result, stored(out), strict=True):
            assert all(given.items() <= row.items() and not row["agency_error"] for row in written)
    assert backups() == []


@in_each_format
async def test_an_output_can_be_the_input_of_the_next_job(out):
    await run(echoing(), out=out)
    agent = echoing()
    for _ in range(2):
        await map_table(agent, out, "{{ value }}!", out=f"next-{out}")
    assert [(row["value"], row["agency_value"]) for row in stored(f"next-{out}")] == [
        (text, f"{text}!") for text in "abc"
    ]
    assert len(asked(agent)) == 3


async def test_answers_are_found_again_after_the_input_gained_one_of_our_names():
    agent = echoing()
    await run(agent, out="out.csv")
    result = await run(agent, [row | {"value": "mine", "hash": "x"} for row in ROWS], out="out.csv")
    assert [row["agency_value"] for row in result] == asked(agent)


class Tree(pydantic.BaseModel):
    size: int
    parts: list["Tree"]


@pytest.mark.parametrize(
    ("output", "answer", "cells"),
    [
        (Tree, '{"size": 1, "parts": []}', {"value.size": 1, "value.parts": []}),
        (list[int], "[1, 2]", {"value": [1, 2]}),
        (int | None, "null", {"value": None}),
        (int | str, '"1.50"', {"value": "1.50"}),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"type": "object"}}}, '{"a": 1}', {"value": {"a": 1}}),
    ],
    ids=["recursive", "list", "null", "union", "reference"],
)
async def test_any_output_is_read_back_from_a_csv(output, answer, cells):
    agent = Agent("a", client=ScriptedClient(answer))
    for _ in range(2):
        [row] = await run(agent, ROWS[:1], output=output, out="out.csv")
        assert (cells | {"error": None}).items() <= row.items()


async def test_no_text_becomes_a_formula():
    rows = [{"text": "=1+1", "=head": "@x", "number": -5}]
    await run(echoing(), rows, out="out.csv")
    assert list(stored("out.csv")[0].items())[:3] == [("text", "'=1+1"), ("'=head", "'@x"), ("number", "-5")]
    await run(echoing(), rows, out="out.xlsx")
    cells = [cell for row in openpyxl.load_workbook("out.xlsx").active for cell in row]
    assert [cell.data_type for cell in cells if str(cell.value).startswith("=")] == ["s"] * 3
    await run(echoing(), rows, out="out.csv")
    assert backups() == []


@in_each_format
async def test_in_an_output_that_a_person_saved_an_edit_stays_and_a_deleted_row_is_asked_again(out):
    agent = echoing()
    await run(agent, out=out)
    edit_rows(out, lambda rows: [rows[2] | {"value": "Mended."}, rows[0]])
    assert values(await run(agent, out=out)) == ["a", "b", "Mended."]
    assert (asked(agent), backups()) == (["a", "b", "c", "b"], [out.replace(".", ".old-1.")])


@in_each_format
@pytest.mark.parametrize("column", ["checked", "text"])
async def test_a_column_that_a_person_added_or_changed_is_backed_up_once(out, column, caplog):
    agent = echoing()
    await run(agent, out=out)
    edit_rows(out, lambda rows: [row | {column: "y"} for row in rows])
    for _ in range(2):
        await run(agent, out=out)
    [backup] = backups()
    assert ([row[column] for row in stored(backup)], len(asked(agent))) == (["y"] * 3, 3)
    assert backup in caplog.text


async def test_an_edited_output_that_cannot_be_written_is_backed_up_once(monkeypatch):
    def refuse(*_):
        raise PermissionError("It is open in another program.")

    await run(echoing(), out="out.xlsx")
    edit_rows("out.xlsx", lambda rows: rows[:1])
    monkeypatch.setattr(_typed_outputs, "write_workbook", refuse)
    for _ in range(2):
        with pytest.raises(PermissionError):
            await run(echoing(), out="out.xlsx")
    assert backups() == ["out.old-1.xlsx"]


@in_each_format
async def test_a_failed_row_keeps_its_error_until_it_is_asked_again_or_filled_in(out):
    agent = echoing("A", RequestError("No."), RequestError("Never."))
    first = await run(agent, out=out)
    assert await run(agent, out=out, limit=0) == first
    assert [row.get("error") or None for row in stored(out)] == [None, "No.", "Never."]
    edit_rows(out, lambda rows: [rows[0], rows[1] | {"value": "Mine."}, rows[2]])
    result = await run(agent, out=out)
    assert (values(result), [row["error"] for row in result]) == (["A", "Mine.", "c"], [None] * 3)


@in_each_format
async def test_a_look_with_another_prompt_or_table_leaves_the_answers_in_the_output(out):
    agent = echoing()
    await run(agent, out=out)
    for table, prompt in ((ROWS, "{{ text }}?"), ([{"text": "other"}], "{{ text }}")):
        with pytest.raises(ValueError, match="limit=0"):
            await map_table(agent, table, prompt, out=out, limit=0)
    assert values(await run(agent, out=out)) == asked(agent)
    assert backups() == []


@in_each_format
async def test_the_answers_that_another_table_displaced_come_back_as_the_warning_says(out, caplog):
    agent = echoing()
    await run(agent, out=out)
    await run(agent, [{"text": "other"}], out=out)
    backup, place = re.search(r"copy (\S+) over (\S+)\.", caplog.text).groups()
    Path(place).write_bytes(Path(backup).read_bytes())
    assert values(await run(agent, out=out)) == ["a", "b", "c"]
    assert asked(agent) == ["a", "b", "c", "other"]


async def test_parquet_tells_an_empty_text_from_a_null():
    agent = echoing(json.dumps(RATING | {"note": ""}), json.dumps(RATING))
    for _ in range(2):
        result = await run(agent, ROWS[:2], output=Rating, out="out.parquet")
        assert [row["value.note"] for row in result] == ["", None]


async def test_with_no_out_a_column_gives_up_its_type_only_for_a_value_that_it_cannot_hold(caplog):
    await run(echoing(json.dumps(RATING)), ROWS[:1], output=Rating)
    assert caplog.text == ""
    await run(echoing(str(10**30)), ROWS[:1], output=int)
    assert "no one type" in caplog.text


@pytest.mark.parametrize("where", ["a sheet", "a column with no name", "a last row"])
async def test_what_else_a_person_added_to_a_workbook_is_backed_up(where):
    agent = echoing()
    await run(agent, out="out.xlsx")
    book = openpyxl.load_workbook("out.xlsx")
    sheet = book.create_sheet("Pivot") if where == "a sheet" else book.active
    sheet["B6" if where == "a last row" else "Z2"] = "=1+1"
    book.save("out.xlsx")
    before = Path("out.xlsx").read_bytes()
    assert values(await run(agent, out="out.xlsx")) == asked(agent)
    assert Path("out.old-1.xlsx").read_bytes() == before


async def test_a_csv_that_a_spreadsheet_saved_in_its_locale_is_resumed_or_refused_without_loss():
    agent = echoing(json.dumps(RATING | {"note": "Très"}))
    first = await run(agent, ROWS[:1], output=Rating, out="out.csv")
    [row] = stored("out.csv")
    save_csv([row | {"value.is_late": "TRUE", "usd": "1,2E-05"}], delimiter=";")
    assert await run(agent, ROWS[:1], output=Rating, out="out.csv") == [first[0] | {"usd": 0.000012}]

    without_a_field = {name: cell for name, cell in row.items() if name != "value.stars"}
    for rows, encoding, problem in (
        ([row], "cp1252", "Save it as CSV UTF-8"),
        ([row | {"hash": "1.2E+31"}, row], "utf-8", "its row 1"),
        ([without_a_field], "utf-8", "lacks a column"),
    ):
        save_csv(rows, encoding=encoding)
        before = Path("out.csv").read_bytes()
        with pytest.raises(ValueError, match=problem):
            await run(agent, ROWS[:1], output=Rating, out="out.csv")
        assert (Path("out.csv").read_bytes(), len(asked(agent))) == (before, 1)


@in_each_format
async def test_a_value_that_its_column_cannot_hold_is_kept(out, caplog):
    agent = echoing("1", str(10**30), "3")
    for _ in range(2):
        assert values(await run(agent, output=int, out=out)) == [1, 10**30, 3]
    assert ("no one type" in caplog.text, len(asked(agent))) == (True, 3)


async def test_a_text_too_long_for_a_cell_is_whole_in_a_resumed_run(caplog):
    long = "=word " * 10_000 + "end"
    agent = echoing(long)
    for limit in (1, 2, 3):
        assert values(await run(agent, out="out.xlsx", limit=limit))[0] == long
    assert (len(asked(agent)), backups(), "cell" in caplog.text) == (3, [], True)


async def test_more_rows_than_a_sheet_takes_are_refused_before_any_call(monkeypatch):
    monkeypatch.setattr(_workbooks, "_MOST_ROWS", 2)
    agent = echoing()
    with pytest.raises(ValueError, match="A workbook holds at most"):
        await run(agent, out="out.xlsx")
    assert asked(agent) == []


async def test_the_agents_messages_are_part_of_the_job():
    agent = echoing()
    for number, change in enumerate((agent.system, agent.listen, agent.inject), start=1):
        change("More.")
        for _ in range(2):
            await run(agent.fork(temperature=number / 10), ROWS[:1], out="out.jsonl")
        assert (len(asked(agent)), len(backups())) == (number, number - 1)


async def test_a_row_that_pauses_fails_with_advice_that_works():
    def refund() -> str:
        """Pay the customer back."""
        return "Paid."

    call = ToolCall(id="1", name="refund", arguments="{}")
    agent = echoing(call, call).fork(tools=[Tool.from_function(refund, needs_approval=True)])
    [row] = await run(agent, ROWS[:1])
    assert "Use tools that need none" in row["error"]
    assert values(await run(agent.fork(tools=[refund]), ROWS[:1])) == ["Paid."]


def kept_file(text):
    return re.search(r"pass out='(.*)'", text)[1]


async def test_with_no_out_a_spent_budget_names_a_file_to_go_on_from():
    agent = echoing()
    with pytest.raises(BudgetError) as caught:
        await run(agent.fork(client=Budget(agent.config.client, calls=2)))
    out = kept_file(caught.value.__notes__[-1])
    assert Path(out).parent.stat().st_mode & 0o777 == 0o700
    assert values(await run(agent, out=out, limit=0)) == ["a", "b", None]
    assert values(await run(agent, out=out)) == asked(agent) == ["a", "b", "c"]


@pytest.mark.parametrize("out", [None, "out.xlsx"])
async def test_a_cancelled_call_keeps_its_answers(out, caplog):
    agent = echoing("A", forever)
    task = asyncio.create_task(run(agent, out=out))
    await until(lambda: len(asked(agent)) == 2)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert values(stored(out or kept_file(caplog.text))) == ["A"]


async def test_reading_leaves_the_event_loop_free_and_stops_at_a_cancellation(folder):
    def endless():
        while True:
            is_reading.set()
            yield ROWS[0]

    is_reading = threading.Event()
    task = asyncio.create_task(run(echoing(), endless()))
    await until(is_reading.is_set)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert list((folder / "temporary").iterdir()) == []


@pytest.mark.parametrize("is_changed", [False, True])
async def test_an_output_that_is_locked_at_the_end_loses_no_answer(is_changed, monkeypatch):
    def refuse(*_):
        assert threading.current_thread() is not threading.main_thread()
        raise PermissionError("It is open in another program.")

    def lock(request):
        patch.setattr(_typed_outputs, "write_workbook", refuse)
        return echo(request)

    agent = echoing(lock)
    with monkeypatch.context() as patch:
        for _ in range(2):
            with pytest.raises(PermissionError):
                await run(agent, out="out.xlsx")
    if is_changed:
        agent.system("Be brief.")
    assert values(await run(agent, out="out.xlsx")) == ["a", "b", "c"]
    assert len(asked(agent)) == (6 if is_changed else 3)
    assert values(stored("out.old-1.jsonl" if is_changed else "out.xlsx")) == ["a", "b", "c"]


async def test_a_journal_that_outlived_the_last_write_adds_nothing():
    agent = echoing()
    await run(agent, out="out.parquet")
    await run(echoing(), out="same.jsonl")
    Path("same.jsonl").rename(".out.parquet.journal.jsonl")
    await run(agent, out="out.parquet")
    assert (len(asked(agent)), backups(), len(stored("out.parquet"))) == (3, [], 3)


@pytest.mark.parametrize("out", ["out.csv", "out.xlsx"])
async def test_what_a_person_saves_during_a_run_is_backed_up(out):
    def save(request):
        Path(out).write_text("Mine.")
        return echo(request)

    await run(echoing(echo, echo, save), out=out)
    assert (values(stored(out)), Path(backups()[0]).read_text()[:5]) == (["a", "b", "c"], "Mine.")


async def test_answers_still_reach_the_disk_after_an_editor_has_replaced_the_output():
    def save(request):
        Path("draft").write_text("Mine.")
        Path("draft").replace("out.csv")
        return echo(request)

    def look(request):
        return Path("out.csv").read_text()

    *_, seen = values(await run(echoing("First.", save, "Third.", look), [*ROWS, ROWS[0]], out="out.csv"))
    assert values(csv.DictReader(seen.splitlines())) == ["First.", "b", "Third."]
    assert [Path(name).read_text() for name in backups()] == ["Mine."]


@pytest.mark.parametrize("out", ["out.csv", "out.parquet"])
async def test_on_a_full_disk_the_rows_under_way_are_saved_and_no_more_begin(out, monkeypatch):
    class FullDisk(io.FileIO):
        def write(self, data):
            if not Path(f".{out}.spare").exists():
                return super().write(data)
            if len(data) > 9 and not self.is_full:
                self.is_full = True
                return super().write(data[:9])
            raise OSError(errno.ENOSPC, "No space left on device")

        is_full = False

    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def open_on_a_full_disk(writer):
        open_writer(writer)
        writer._file = writer._opened.enter_context(FullDisk(writer._file.name, "ab"))
        writer._output.rewrite = fail

    agent, rows, open_writer = echoing(), [{"text": str(n)} for n in range(20)], _writer.RowWriter.open
    with monkeypatch.context() as patch:
        patch.setattr(_writer.RowWriter, "open", open_on_a_full_disk)
        with pytest.raises(OSError, match="No space"):
            await run(agent, rows, out=out, concurrency=4)
    assert len(asked(agent)) == 4
    assert values(await run(agent, rows, out=out)) == asked(agent)


@pytest.fixture
def server():
    with FakeServer(default="Fine.") as fake:
        yield fake


async def test_a_dry_run_sends_and_writes_nothing(server, folder):
    agent = Agent("a", client=OpenAI(model="gpt-6-luna", base_url=server.url), max_tokens=50)
    plain, batched = [await run(agent, output=Rating, dry_run=True, batch=batch) for batch in (False, True)]
    assert (plain.rows, plain.reply_tokens, batched.usd) == (3, 50, pytest.approx(plain.usd / 2))
    assert '"isLate"' in str(plain)
    assert (server.requests, [path.name for path in folder.rglob("*")]) == ([], ["temporary"])


@pytest.mark.slow
async def test_batches_go_under_the_agents_wrappers_and_keep_its_budget(server, monkeypatch):
    monkeypatch.setattr(_batches, "_GATHER_SECONDS", 0)
    provider = OpenAI(model="gpt-6-luna", base_url=server.url)
    agent = Agent("a", client=Retrying(Budget(provider, calls=3)))
    assert values(await run(agent, out="out.xlsx", batch=True, concurrency=None)) == ["Fine."] * 3
    assert (sum(server.batches), agent.config.client.client.client) == (3, provider)
    with pytest.raises(BudgetError):
        await run(agent)
    with pytest.raises(ValueError, match="This agent has a Fallback"):
        await run(agent.fork(client=Fallback(provider, provider)), out="out.xlsx", batch=True)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"batch": True}, "need out="),
        ({"limit": -1}, "limit must be"),
        ({"out": "out.txt"}, "must be a .csv"),
        (
            {
                "out": "out.csv",
                "output": {"type": "object", "properties": {"a": {}}, "additionalProperties": True},
            },
            "no column",
        ),
        (
            {
                "out": "out.csv",
                "output": {"type": "object", "properties": {"a": {}}, "patternProperties": {"^x": {}}},
            },
            "no column",
        ),
    ],
)
async def test_a_mistake_is_found_before_any_call(options, problem):
    with pytest.raises(ValueError, match=problem):
        await run(Agent("a", client=ScriptedClient()), **options)


@pytest.mark.parametrize(("is_terminal", "progress"), [(True, True), (True, False), (False, True)])
async def test_progress_is_shown_only_on_a_terminal(is_terminal, progress, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    await run(echoing(), progress=progress)
    out, err = capsys.readouterr()
    assert ("3/3" in err and "cost unknown" in err) if is_terminal and progress else not err
    assert not out


CELL = """
import pandas as pd
from agency import Agent
from agency.providers import OpenAI
from agency.tables import map_table

agent = Agent("a", client=OpenAI(model="gpt-6-luna", base_url={url!r}))
reviews = pd.DataFrame({{"id": ["007", "008"], "text": ["a", "b"]}}, index=[5, 9])
rated = await map_table(agent, reviews, "{{{{ text }}}}", output=int, concurrency=1, out={out!r})
assert rated[["id", "text"]].equals(reviews)
print(rated["value"].to_dict())
"""


@pytest.mark.slow
async def test_a_frame_makes_the_round_trip_in_a_jupyter_kernel_though_the_cell_is_interrupted(
    server, folder, monkeypatch
):
    from jupyter_client import AsyncKernelManager

    async def execute(out):
        shown = []
        cell = CELL.format(url=server.url, out=out)
        await client.execute_interactive(cell, timeout=PATIENCE, output_hook=shown.append)
        return "\n".join(
            content.get("text") or content.get("data", {}).get("text/plain") or content.get("ename", "")
            for content in (message["content"] for message in shown)
        )

    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "TMPDIR"):
        monkeypatch.setenv(name, str(folder / "temporary"))
    server.add("4", forever, "5")
    kernel = AsyncKernelManager(ip="127.0.0.1")
    await kernel.start_kernel()
    client = kernel.client()
    try:
        client.start_channels()
        await client.wait_for_ready(timeout=PATIENCE)
        first = asyncio.create_task(execute(None))
        await until(lambda: len(server.requests) == 2 or first.done())
        await kernel.interrupt_kernel()
        interrupted = await first
        assert re.search(r"1/2 rows, 0 failed, (at least )?\$0\.0", interrupted)
        resumed = await execute(kept_file(interrupted))
    finally:
        client.stop_channels()
        await kernel.shutdown_kernel(now=True)
    assert ("{5: 4, 9: 5}" in resumed, "1/1 rows, 0 failed, $0.0" in resumed) == (True, True), resumed
    assert len(server.requests) == 3


@pytest.mark.integration
async def test_the_real_local_model_fills_a_workbook(llama_url):
    class Feeling(pydantic.BaseModel):
        mood: Literal["happy", "sad"]
        would_return: bool

    reviews = ["I love this kettle!", "It broke on the first day.", "What a lovely chair."]
    pd.DataFrame({"Ticket ID": ["007", "008", "009"], "review": reviews}).to_excel("in.xlsx", index=False)
    agent = Agent("a", client=OpenAI(model="smol", base_url=llama_url), max_tokens=60)
    await map_table(
        agent, "in.xlsx", "How does this customer feel? {{ review }}", output=Feeling, out="out.xlsx"
    )
    rows = stored("out.xlsx")
    assert [(row["Ticket ID"], row["review"], row["error"]) for row in rows] == [
        (f"00{number}", review, None) for number, review in enumerate(reviews, start=7)
    ]
    assert all(
        row["value.mood"] in ("happy", "sad") and type(row["value.would_return"]) is bool for row in rows
    )


@in_each_format
async def test_rows_that_were_filtered_out_come_back_unpaid_unless_their_answers_were_deleted(out):
    agent = echoing()
    await run(agent, out=out)
    for table in (ROWS[:2], ROWS[:1]):
        await run(agent, table, out=out)
    assert Path(f".{out}.unused.jsonl").stat().st_mode & 0o777 == 0o600
    assert (values(await run(agent, out=out)), asked(agent)) == (["a", "b", "c"], ["a", "b", "c"])

    edit_rows(out, lambda rows: rows[:2])
    await run(agent, out=out)
    await run(agent, ROWS[:1], out=out)
    Path(out).unlink()
    await run(agent, out=out)
    assert asked(agent)[3:] == ["c", "a", "b", "c"]


async def test_the_rule_under_a_markdown_header_is_no_row():
    Path("in.txt").write_text("| id | text |\n|---|:---:|\n| 1 | a |\n| --- | --- |\n")
    assert [value.strip() for value in values(await run(echoing(), "in.txt"))] == ["a", "---"]
