import csv
import io
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agency.tables._inputs import read_rows

CLEAN = 'id,review,stars\n1,"Good, and cheap",5\n2,"Two\nlines; ""quoted""",3\n3,Très bien,\n'
PROMPTS = ["Good, and cheap/5", 'Two\nlines; "quoted"/3', "Très bien/"]


def rows_of(path, prompt="{{ review }}/{{ stars }}", *, key=None, encoding="utf-8"):
    return list(read_rows(path, prompt, key=key, encoding=encoding, skipped=[]))


def saved(tmp_path, content, name="in.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name


def with_delimiter(delimiter, **options):
    csv.writer(text := io.StringIO(), delimiter=delimiter, **options).writerows(
        csv.reader(io.StringIO(CLEAN))
    )
    return text.getvalue()


FORMS = {
    "clean": CLEAN,
    "semicolons": with_delimiter(";"),
    "tabs": with_delimiter("\t"),
    "pipes": with_delimiter("|"),
    "all quoted": with_delimiter(";", quoting=csv.QUOTE_ALL),
    "BOM and CRLF": "\ufeff" + with_delimiter(","),
    "CR": with_delimiter(",").replace("\r\n", "\r"),
    "a space before quotes": CLEAN.replace(',"', ', "'),
    "no last line break": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("5\n", "5\n\n,,\n  \n") + ",,\n",
    "a title": "Reviews, December 2026\nExported by the shop\n\n" + CLEAN,
    "a padded title": "Reviews;;\n;;\n" + with_delimiter(";"),
    "a title that is a column's name": "review,,\n" + CLEAN,
    "a code fence": f"```csv\n{CLEAN}```\n",
    "sep": "sep=;\n" + with_delimiter(";"),
    "empty columns": CLEAN.replace("stars\n", "stars,,\n").replace("5\n", "5,,\n"),
    "spaces": CLEAN.replace("id,review,", "id, review , ").replace('1,"', '1, "'),
    "a repeated header": CLEAN.replace("3,Très", "id,review,stars\n3,Très"),
    "a short row": CLEAN.replace("bien,", "bien"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_csv_as_people_save_it_gives_the_rows_of_a_clean_one(form, tmp_path):
    path = saved(tmp_path, FORMS[form])
    assert [(row.key, row.prompt) for row in rows_of(path)] == list(enumerate(PROMPTS, start=1))
    assert [row.prompt for row in rows_of(path, "{{ review }}")] == [
        prompt.rpartition("/")[0] for prompt in PROMPTS
    ]
    assert rows_of(path, "{{ row }}")[0].prompt == '{"id": "1", "review": "Good, and cheap", "stars": "5"}'


@given(
    st.lists(
        st.lists(st.tuples(*[st.text('ab ,;\t|"\r\né')] * 2).map("x".join), min_size=3, max_size=3),
        min_size=1,
    ),
    st.sampled_from(",;\t"),
    st.integers(1, 3),
    st.booleans(),
)
def test_any_table_comes_back_as_it_was_written(tmp_path, table, delimiter, width, has_title):
    rows = [row[:width] for row in [["text", "First name", "c"], *table]]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([["A title"]] * has_title + rows)
    prompt = "{{ text }}" + "{{ row['First name'] }}" * (width > 1)
    assert [row.prompt for row in rows_of(saved(tmp_path, text.getvalue()), prompt)] == [
        "".join(row[:2]) for row in rows[1:]
    ]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_asked_for_and_then_read(encoding, tmp_path):
    path = saved(tmp_path, CLEAN.encode(encoding))
    with pytest.raises(ValueError, match=r"not utf-8 text. [Nn]ame its encoding"):
        rows_of(path)
    assert [row.prompt for row in rows_of(path, encoding=encoding)] == PROMPTS


@pytest.mark.parametrize(
    ("name", "content", "options", "problem"),
    [
        (
            "a.csv",
            CLEAN,
            {"prompt": "{{ text }}"},
            "'text' is undefined. The columns are: 'id', 'review', 'stars'.",
        ),
        ("a.csv", "Title\n" + with_delimiter(";"), {"prompt": "{{ text }}"}, "are: 'id', 'review', 'stars'."),
        ("a.csv", CLEAN, {"prompt": "{review}"}, "names no column"),
        ("a.csv", CLEAN, {"prompt": "{{ review"}, "Template 'prompt', line 1"),
        ("a.csv", CLEAN, {"prompt": "{{ stars + 1 }}"}, "line 2"),
        ("a.csv", CLEAN, {"key": "stars"}, "line 5 has no text or whole number as its key"),
        ("a.csv", CLEAN, {"encoding": "klingon"}, "no text encoding named"),
        ("a.csv", CLEAN + "4,Bad, really,1\n", {}, "line 6 has 4 cells"),
        ("a.csv", CLEAN + '4,"Open,1\n5,Fine,2\n', {}, "the row at line 6 cannot be read"),
        ("a.csv", "review,review,stars\na,b,c\n", {}, "two columns named 'review'"),
        (
            "a.csv",
            "id,kind,body\n1,review,Good\n2,question,Why\n",
            {"prompt": "{{ review }}"},
            "are: 'id', 'kind'",
        ),
        ("a.csv", "\n\n", {}, "is empty"),
        ("a.doc", "PK", {}, ".xlsx or .parquet file, or a folder"),
        ("a.json", '[\n{"review": "a"},]', {}, "at line 2). It must be one array"),
        (
            "a.jsonl",
            '{"review": "a", "stars": 1}\n\n{"review": "b"}\n',
            {},
            "line 3: Template 'prompt': 'stars'",
        ),
        ("a.jsonl", '{"review": "a", "review": "b"}', {}, "line 1: An object has two fields named 'review'"),
        ("a.jsonl", '{"order": {"items": 2}}', {"prompt": "{{ order.items }}"}, 'write row["items"]'),
        ("a.csv", "a,b,,\n1,Bad, really,2,,\n", {"prompt": "{{ b }}"}, "line 2 has 4 cells"),
        ("a.jsonl", '"text"\n', {}, "line 1 is not a JSON object"),
    ],
)
def test_a_wrong_input_is_an_error_that_names_the_cause(name, content, options, problem, tmp_path):
    with pytest.raises(ValueError, match=re.escape(problem)):
        rows_of(saved(tmp_path, content, name), **options)


@pytest.mark.parametrize(
    ("content", "prompt", "expected"),
    [
        (
            "item;price;note\napple;1,50;\npear;2,00;ripe\n",
            "{{ row.values() | join }}",
            ["apple1,50", "pear2,00ripe"],
        ),
        ("text\nExported today\nid,text\n1,a\n", "{{ text }}", ["a"]),
        ("Reviews, December\nid,text\n1,a\n", "{{ text }}", ["a"]),
        ("kind,Review\nreview,Good\nquestion,Why\n", "{{ review }}", ["Good", "Why"]),
        ("word\na\nword\nword, again\nb\n", "{{ word }}", ["a", "word", "word, again", "b"]),
    ],
)
def test_data_is_not_taken_for_a_header_nor_a_header_for_data(content, prompt, expected, tmp_path):
    assert [row.prompt for row in rows_of(saved(tmp_path, content), prompt)] == expected


@pytest.mark.parametrize(
    ("content", "row"),
    [
        (",a\nx,1\n", {"column 1": "x", "a": "1"}),
        ("a,,b\n1,x,2\n", {"a": "1", "column 2": "x", "b": "2"}),
        ("a,,b\n1,,2\n", {"a": "1", "b": "2"}),
        ("a,b,,\n1,2,,x\n", {"a": "1", "b": "2", "column 4": "x"}),
        ("a,b,b\n1,2,3\n", {"a": "1", "b": "2", "b (column 3)": "3"}),
        (",a,column 1\nx,1,y\n", {"column 1 (column 1)": "x", "a": "1", "column 1": "y"}),
    ],
)
def test_a_column_without_a_name_of_its_own_is_named_by_its_place(content, row, tmp_path):
    [read] = rows_of(saved(tmp_path, content), "{{ row }}", key="a")
    assert json.loads(read.prompt) == row


def test_a_column_with_no_name_can_be_the_key_or_be_named_in_the_prompt(tmp_path):
    path = saved(tmp_path, "A title\n,a,\nx,1,\ny,2,z\n")
    rows = rows_of(path, "{{ a }}{{ row['column 3'] }}", key="column 1")
    assert [(row.key, row.prompt) for row in rows] == [("x", "1"), ("y", "2z")]


@pytest.mark.parametrize("content", ['t\na\n""\nb\n\n', "t\r\na\r\n\r\nb\r\n", "t,,\na,,\n,,\nb,,\n"])
def test_the_empty_cell_of_a_single_column_keeps_its_number(content, tmp_path):
    assert [(r.key, r.prompt) for r in rows_of(saved(tmp_path, content), "{{ t }}")] == [(1, "a"), (3, "b")]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("{{ gap }}|{{ yes }}|{{ price }}|{{ big }}|{{ odd }}", "|true|1.50|1e400|NaN"),
        ("{{ more }}", '{"é": [null, false, 0.10, "it\'s\u200c"]}'),
        ("{{ gap ~ yes ~ price }}|{{ gap | upper }}|{{ yes | string }}", "true1.50||true"),
        ("{{ more['é'] | join('/') }}", "/false/0.10/it's\u200c"),
        ("{{ price * 2 }} {{ gap is none }} {{ yes is true }} {{ 'a' if gap }}", "3.0 true true "),
        ("{{ gap or 'no' }} {{ lacking | default('none') }} {{ price | tojson }}", "no none 1.5"),
    ],
)
def test_json_values_reach_the_prompt_as_the_file_has_them(prompt, expected, tmp_path):
    line = '{"gap": null, "yes": true, "price": 1.50, "big": 1e400, "odd": NaN, "more": %s}'
    path = saved(tmp_path, line % '{"é": [null, false, 0.10, "it\'s\u200c"]}', "in.jsonl")
    assert rows_of(path, prompt)[0].prompt == expected


def test_a_folder_keeps_indentation_and_says_which_links_it_does_not_follow(tmp_path, caplog):
    saved(tmp_path, "\n  one\n  two\n", "a.txt")
    (tmp_path / "broken.txt").symlink_to("nowhere")
    (tmp_path / "linked").symlink_to(tmp_path)
    rows = rows_of(tmp_path, "{{ text }}")
    assert [(row.prompt, bool(row.error)) for row in rows] == [("  one\n  two", False), ("", True)]
    assert "linked is a link to a folder" in caplog.text


def test_a_cell_is_never_read_as_a_template(tmp_path):
    path = saved(tmp_path, '\ufeff{"id": 7, "review": "{{ 2 * 3 }}\u2028", "stars": [1]}\r\n\r\n', "in.jsonl")
    assert [(row.key, row.prompt) for row in rows_of(path, key="id")] == [(7, "{{ 2 * 3 }}\u2028/[1]")]


def test_a_folder_gives_texts_attachments_and_an_error_for_each_file_that_is_neither(tmp_path):
    (tmp_path / "sub").mkdir()
    files = {
        "a.txt": b"\xef\xbb\xbfOne\r\nTwo\r\n",
        "b.PDF": b"%PDF-1",
        "c.txt": b"caf\xe9",
        "d.md": b" ",
        ".DS_Store": b"\0",
        "sub/e.png": b"\x89PNG",
    }
    for name, content in files.items():
        saved(tmp_path, content, name)
    rows = rows_of(tmp_path, "Read {{ name }}.")
    assert [(row.key, row.prompt, bool(row.file), bool(row.error)) for row in rows] == [
        ("a.txt", "Read a.txt.\n\nOne\nTwo", False, False),
        ("b.PDF", "Read b.PDF.", True, False),
        ("c.txt", "", False, True),
        ("d.md", "", False, True),
        ("sub/e.png", "Read sub/e.png.", True, False),
    ]
    assert rows_of(tmp_path, "<{{ text }}>")[0].prompt == "<One\nTwo>"
    with pytest.raises(ValueError, match="A document has: name, text"):
        rows_of(tmp_path, "{{ review }}")


@pytest.mark.parametrize(
    ("below", "is_told"),
    [
        ("\nname,city\nAda,Bath\n", True),
        (",,\nChecked in May.,,\n", True),
        ("\n4,Fine,2\n", False),
        ("x,Fine,\n", False),
    ],
)
def test_a_note_or_a_second_table_after_a_blank_row_is_told(tmp_path, caplog, below, is_told):
    rows = rows_of(saved(tmp_path, CLEAN + below))
    assert len(rows) > 3
    assert re.findall(r"line (\d+): A note or a second table", caplog.text) == ["7"] * is_told
