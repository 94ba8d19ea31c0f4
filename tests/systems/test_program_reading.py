"""What a program remembers of the files that it reads, finds in them, and hands to the user."""

import json
import textwrap
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agency.systems import Interpreter, ProgramError, Programs
from agency.systems.programs._passages import split_at_sentences
from agency.systems.programs._state import State

from support.pdfs import pdf
from support.systems import action, chain, filled, interpreting, of_kind, prompts, scripted

READ_TO_THE_END = """CREATE (start:Control {name:"Start"}), (end:Control {name:"End"}),
(read:Action {name:"Read", tool:"ReadFile", prompt:"notes.txt", disable_inference:"true"}),
(more:Decision {name:"Check", question:"Is there more?"}), (answer:Action {name:"Answer", tool:"Speak"}),
(start)-[:NEXT]->(read)-[:NEXT]->(more)-[:YES]->(read), (more)-[:NO]->(answer)-[:NEXT]->(end)"""
FACT = "The door code is 7351."
SENTENCES = [
    f"Room {number} has a view of the harbour and costs {number * 3} euros." for number in range(500)
]


@pytest.mark.parametrize("pages", [1, 3, 6])
async def test_the_start_of_a_file_is_still_in_the_prompt_when_the_end_has_been_read(pages, tmp_path):
    text = " ".join(["Welcome.", FACT, *SENTENCES])[: pages * 3900]
    (tmp_path / "notes.txt").write_text(text)
    decisions = [filled(reason="x", answer="YES" if page < pages else "NO") for page in range(1, pages + 1)]
    interpreter, client = interpreting(READ_TO_THE_END, *decisions, "7351", workspace=tmp_path)
    await interpreter.run("What is the door code?")
    last = prompts(client)[-1]
    assert (FACT in last, text[-2000:] in last) == (True, True)
    assert min(len(text), 15_000) < len(last) < 17_000


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 3000)), max_size=40), st.integers(1000, 8000))
def test_quoted_steps_keep_their_order_the_latest_action_and_their_room(sizes, room):
    state = State(None, "", {}, {}, room)
    state.record("Call Program: main")
    for is_action, size in sizes:
        state.record(f"{'Action' if is_action else 'Decision'} Purpose: {'x' * size}")
    quoted = state.quoted()
    numbers = [int(step.split()[2]) for step in quoted if step.startswith("--- Step")]
    assert numbers == sorted(set(numbers))
    assert {
        len(sizes),
        max((n for n, (is_action, _) in enumerate(sizes, 1) if is_action), default=len(sizes)),
    } <= {*numbers}
    assert sum(map(len, quoted)) <= room


@pytest.mark.parametrize("width", [72, 10**6], ids=["wrapped", "one line"])
def test_a_document_is_split_between_sentences(width):
    passages = split_at_sentences(textwrap.fill(" ".join(SENTENCES), width))
    assert " ".join(" ".join(passages).split()) == " ".join(SENTENCES)
    assert all(300 < len(passage) <= 500 for passage in passages[:-1])
    assert sum(passage.endswith("euros.") for passage in passages) == len(passages)


@given(st.text(st.sampled_from("aZ9é語。. \n\r\t😀"), max_size=1500))
def test_splitting_loses_nothing_but_spaces(text):
    assert "".join("".join(split_at_sentences(text)).split()) == "".join(text.split())


@pytest.mark.parametrize("unit", ["x", "word ", "語", " " * 15_000 + "x", "\u0301"], ids=range(5))
def test_a_long_text_with_no_sentences_is_split_too(unit):
    text = unit * (60_000 // len(unit))
    passages = split_at_sentences(text)
    assert "".join("".join(passages).split()) == "".join(text.split())
    assert max(map(len, passages)) <= 500


@pytest.mark.parametrize(
    ("unit", "gap"),
    [
        ("A title\nOne sentence. Another sentence.", "\n\n"),
        ("A title\r\nOne sentence. Another sentence.", "\r\n\r\n"),
        ("A title\nOne sentence. Another sentence.", "\n  \n"),
        ("- An item. More of it", "\n"),
        ("A sentence of more than six words that\r\nthe next line continues.", " "),
        ('The rate, e.g. in May, was 3.5 and he said "too high."', " "),
        ("他说“这个房间可以看到港口，价格是3.5欧元。”", ""),
        ("कमरे से बंदरगाह दिखता है।", " "),
        ("harbour", " "),
        ("e\u0323\u0302", ""),
    ],
    ids=range(10),
)
def test_a_passage_holds_as_many_whole_units_as_fit(unit, gap):
    fitting = (500 + len(gap)) // len(unit + gap)
    assert split_at_sentences(gap.join([unit] * fitting * 3)) == [gap.join([unit] * fitting)] * 3


async def test_a_pdf_is_read_and_searched(tmp_path):
    (tmp_path / "office.pdf").write_bytes(pdf("Welcome.", FACT))
    main = chain(
        action("ReadFile", "office.pdf"), action("DocumentSearch", "door code"), action("Speak", "x")
    )
    read, found = of_kind(await interpreting(main, workspace=tmp_path)[0].run("Go"), "tool_end")
    assert json.loads(read)["content"] == f"Welcome.\n\n{FACT}"
    assert json.loads(found)["passages"] == [{"filename": "office.pdf", "text": f"Welcome.\n\n{FACT}"}]


async def test_upload_zips_a_folder_or_a_file_and_replaces_nothing(tmp_path):
    (tmp_path / "site/css").mkdir(parents=True)
    for name in ("site/index.html", "site/css/a.css", "site/.env"):
        (tmp_path / name).write_text(name)
    uploads = [action("Upload", path) for path in ("site", "~/site", "site/index.html", ".", "..", "missing")]
    outcome = await interpreting(chain(*uploads, action("Speak", "x")), workspace=tmp_path)[0].run("Go")
    held = {}
    for name in of_kind(outcome, "upload"):
        with zipfile.ZipFile(tmp_path / name) as archive:
            held[name] = {entry: archive.read(entry).decode() for entry in archive.namelist()}
    site = {name: name for name in ("site/css/a.css", "site/index.html")}
    assert held == {
        "uploads/site.zip": site,
        "uploads/site-2.zip": site,
        "uploads/index.html.zip": {"index.html": "site/index.html"},
        "uploads/workspace.zip": site,
    }
    assert ("outside the workspace" in outcome.trace, "No such file" in outcome.trace) == (True, True)


async def test_upload_follows_no_link_out_of_the_workspace(tmp_path):
    (tmp_path / "secret").write_text("key")
    (tmp_path / "work").mkdir()
    (tmp_path / "work/link").symlink_to(tmp_path / "secret")
    main = chain(action("Upload", "."), action("Speak", "x"))
    outcome = await interpreting(main, workspace=tmp_path / "work")[0].run("Go")
    assert ("link is outside the workspace" in outcome.trace, of_kind(outcome, "upload")) == (True, [])


async def test_code_opens_the_workspaces_files(tmp_path):
    (tmp_path / "n.txt").write_text("21")
    main = chain(action("CodeInterpreter", "int(open('n.txt').read()) * 2"), action("Speak", "x"))
    assert '"observation": "42"' in (await interpreting(main, workspace=tmp_path)[0].run("Go")).trace


@pytest.fixture
def folder(tmp_path):
    files = {
        "main": chain('Program {program:"helper"}'),
        "helper": chain(action("Speak", "Hello.")),
        "broken": "CREATE (",
        "caller": chain('Program {program:"broken"}'),
        "indirect": chain('Program {program:"caller"}'),
        "lost": chain('Program {program:"nowhere"}'),
    }
    for name, text in files.items():
        (tmp_path / f"{name}.cypher").write_text(text)
    return tmp_path


async def test_a_malformed_file_that_the_entry_does_not_need_is_a_warning(folder, caplog):
    programs = Programs.load(folder)
    assert sorted(programs) == ["helper", "main"]
    assert (await Interpreter(scripted()[0], programs).run("Go")).answer == "Hello."
    assert sorted(message.split()[-4] for message in caplog.messages) == [
        "broken",
        "caller",
        "indirect",
        "lost",
    ]
    assert "broken.cypher, line 1" in caplog.messages[0]


def test_so_are_two_files_of_one_name(folder, caplog):
    (folder / "old").mkdir()
    for file in ("spare.cypher", "old/spare.cypher"):
        (folder / file).write_text(chain())
    assert "spare" not in Programs.load(folder)
    assert "Another program is also named spare" in caplog.text
    with pytest.raises(ProgramError, match="no program 'mian'"):
        Interpreter(scripted()[0], Programs.load(folder, entry="mian"))


@pytest.mark.parametrize("options", [{"entry": "broken"}, {"entry": "indirect"}, {"strict": True}])
def test_one_that_it_needs_is_an_error_that_names_the_file(folder, options):
    with pytest.raises(ProgramError, match=r"broken\.cypher, line 1"):
        Programs.load(folder, **options)
