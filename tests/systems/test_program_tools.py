import json
import re

import ddgs.exceptions
import pytest

from agency import RequestError
from agency.systems import Interpreter, Programs

from support.systems import Words, action, chain, filled, interpreting, prompts, scripted

HELLO = chain(action("Speak", "hello"), about="greet the user")


async def results(*nodes, steps=(), **options):
    """What each action of a program put in the trace."""
    interpreter, _ = interpreting(chain(*nodes), *steps, agent={"default": "end"}, **options)
    outcome = await interpreter.run("Go")
    assert outcome.stop == "done"
    return [json.loads(found) for found in re.findall(r"^Action: (\{.*?^\})", outcome.trace, re.M | re.S)]


def shell(*commands):
    return [action("InternalShell", command) for command in commands]


def writing(name, content, tool="WriteFile"):
    return action(tool, {"filename": name, "content": content})


def test_every_tool_of_the_original_is_known_by_each_of_its_names():
    names = """Predict Speak UpdateObjective AskUser DocumentSearch ProgramSearch PastActionSearch
    DuckDuckGoSearch ReadFile WriteFile AppendFile InternalShell CallProgram ReadProgram WriteProgram
    ClearTrace RevertTrace Shell VirtualShell WriteFiles AppendFiles ContentSearch InternetSearch
    CodeInterpreter ChainOfThought GraphProgramSearch CallGraphProgram ReadGraphProgram AddGraphProgram"""
    assert interpreting(chain(*map(action, names.split())))


@pytest.mark.parametrize(
    ("flags", "is_removed"),
    [("--force", False), ("-f --verbose", False), ("--recursive", True), ("-f -R", True)],
)
async def test_rm_removes_a_folder_only_when_told_to_recurse(tmp_path, flags, is_removed):
    await results(writing("notes/a.txt", "A"), *shell(f"rm {flags} notes"), workspace=tmp_path)
    assert (tmp_path / "notes/a.txt").exists() != is_removed


@pytest.mark.parametrize(("given", "total"), [("null", "3"), (json.dumps('{"a": 5}'), "7")])
async def test_a_literal_input_that_a_tool_reads_loosely_is_traced(given, total):
    def add(a: int = 1, b: int = 2) -> int:
        return a + b

    [found] = await results(action("add", given), tools=[add])
    assert found["observation"] == total


async def test_files_are_written_appended_to_and_read_in_pages(tmp_path):
    files = [{"filename": "b.txt", "content": "B"}, {"filename": "~/c.txt", "content": "C"}]
    found = await results(
        action("WriteFile"),
        writing("a.txt", "y" * 250, "AppendFile"),
        *[action("ReadFile", "/home/user/a.txt")] * 4,
        action("WriteFiles"),
        action("AppendFiles", {"files": files}),
        steps=[filled(filename="a.txt", content="x" * 200), filled(files=files)],
        workspace=tmp_path,
        context_chars=800,
    )
    pages = ["x" * 200 + "\n[...]", "y" * 200 + "\n[...]", "y" * 50, "x" * 200 + "\n[...]"]
    assert [page["content"] for page in found[2:6]] == pages
    assert [(tmp_path / name).read_text() for name in ("b.txt", "c.txt")] == ["BB", "CC"]


async def test_the_shell_works_in_the_workspace():
    found = await results(
        *shell("mkdir -p 'my notes/old'", "cd 'my notes'"),
        writing("a#1.txt", "A"),
        *shell("pwd", "ls -la", "mv a#1.txt old", "cd", "tree", "rm 'my notes'", "rm -rf 'my notes'", "ls"),
    )
    assert [entry.get("observation") or entry["error"] for entry in found[3:]] == [
        "/home/user/my notes",
        "a#1.txt\nold/",
        "Done.",
        "/home/user",
        "my notes/\nmy notes/old/\nmy notes/old/a#1.txt",
        "my notes is a folder. Use rm -r.",
        "Done.",
        "The folder is empty.",
    ]


async def test_nothing_leaves_the_workspace_or_is_overwritten_by_a_move(tmp_path):
    (inside := tmp_path / "in").mkdir()
    (outside := tmp_path / "out").mkdir()
    (outside / "secret").write_text("s3cret")
    (inside / "link").symlink_to(outside)
    for name in "ab":
        (inside / name).write_text(name)
    refused = [
        *shell("ls ..", "cd /", "ls link", "tree link", "rm link/secret", "mv a link", "mv link/secret c"),
        *shell("rm -r .", "mv a b", "ls; rm a", "ls > a", "ls\nrm a", "cat a", "ls 'a", "", "rm \0", "cd a"),
        *[action("ReadFile", path) for path in ["../out/secret", str(outside / "secret"), "link/secret"]],
        writing("link/new", "x"),
        writing("/home/user2/x", "x"),
    ]
    *errors, searched, removed = await results(
        *refused, action("DocumentSearch", "s3cret"), *shell("rm -r link"), workspace=inside
    )
    assert [list(entry) for entry in errors] == [["error"]] * len(refused)
    assert (searched["passages"], removed["observation"]) == ([], "Done.")
    assert sorted(file.read_text() for file in tmp_path.glob("*/*")) == ["a", "b", "s3cret"]


def test_programs_and_their_database_may_not_lie_in_the_workspace(tmp_path):
    (tmp_path / "main.cypher").write_text(HELLO)
    with pytest.raises(ValueError, match=r"could change .*main.cypher"):
        Interpreter(scripted()[0], Programs.load(tmp_path), workspace=tmp_path)
    with pytest.raises(ValueError, match=r"could change .*a.db"):
        interpreting(HELLO, workspace=tmp_path, path=tmp_path / "a.db")


async def test_documents_are_found_by_content_as_they_are_now(tmp_path, caplog):
    (tmp_path / "tea.txt").write_text("Steep green tea briefly.\r\n", encoding="utf-8-sig", newline="")
    (tmp_path / "bikes.txt").write_text("Oil the chain. " * 100)
    (tmp_path / "photo.jpg").write_bytes(b"\xff\xd8")
    search = action("DocumentSearch", "green tea")
    first, _, second = await results(search, *shell("rm tea.txt"), search, workspace=tmp_path)
    assert first["passages"] == [{"filename": "tea.txt", "text": "Steep green tea briefly."}]
    assert (second["passages"], second["files_that_could_not_be_searched"]) == ([], "photo.jpg")
    assert "photo.jpg is not UTF-8" in caplog.text


async def test_programs_documents_and_actions_persist_and_are_embedded_only_for_a_search(tmp_path):
    options = {"path": tmp_path / "a.db", "embedder": Words()}
    await results(
        action("Predict", "otters hold hands"),
        writing("n.txt", "bees dance"),
        writing("greeter.cypher", f"```cypher\n{HELLO}\n```", "WriteProgram"),
        **options,
    )
    assert options["embedder"].seen == []
    actions, documents, programs, _, spoken = await results(
        action("PastActionSearch", "otters"),
        action("DocumentSearch", "bees"),
        action("ProgramSearch", "greet"),
        action("CallProgram", "greeter"),
        **options,
    )
    assert actions["past_actions"] == ["n0\notters hold hands"]
    assert documents["passages"] == [{"filename": "n.txt", "text": "bees dance"}]
    assert programs["routines"] == [{"name": "greeter", "description": "greet the user"}]
    assert spoken == {"message": "hello"}
    with pytest.raises(RequestError, match="holds vectors from 'words'"):
        await results(action("DocumentSearch", "bees"), **options | {"embedder": Words("other")})


async def test_a_called_program_is_traced_and_the_next_node_is_not_skipped():
    main = chain(action("CallProgram", name="Pick"), action("Speak", "after"))
    interpreter, _ = interpreting(main, filled(selected_program='"Say Hi.cypher"'), others={"say_hi": HELLO})
    outcome = await interpreter.run("Go")
    assert [said["message"] for said in outcome.chat_history] == ["Go", "hello", "after"]
    assert "--- Step 2 ---\nCall Program: say_hi\nProgram Purpose: Pick\n" in outcome.trace


async def test_main_and_what_it_depends_on_cannot_be_altered():
    others = {"helper": chain('Program {program:"deep_one"}'), "deep_one": chain()}
    names = ["main", "MAIN.cypher", "helper", "Deep One", "../main"]
    bad = ["CREATE (", chain(action("Fly")), chain('Program {program:"nowhere"}')]
    *errors, read = await results(
        'Program {program:"helper"}',
        *[writing(name, HELLO, "WriteProgram") for name in names],
        *[writing("new", text, "WriteProgram") for text in bad],
        action("CallProgram", "main"),
        action("CallProgram", "new"),
        action("ReadProgram", "deep_one"),
        others=others,
    )
    causes = [*["protected"] * 4, "no dot", "line 1", "no tool", "to call", "cannot be called", "no program"]
    assert [cause in entry["error"] for cause, entry in zip(causes, errors, strict=True)] == [True] * 10
    assert read == {"filename": "deep_one.cypher", "content": others["deep_one"]}


async def test_a_stored_program_gives_way_to_an_edited_file_and_to_mains_needs(tmp_path):
    def saying(text):
        return {"others": {"sub": chain(action("Speak", text))}, "path": tmp_path / "a.db"}

    await results(writing("sub", HELLO, "WriteProgram"), **saying("old"))
    assert (await results(action("CallProgram", "sub"), **saying("old")))[-1] == {"message": "hello"}
    assert (await results(action("CallProgram", "sub"), **saying("new")))[-1] == {"message": "new"}
    assert (await results('Program {program:"sub"}', **saying("old")))[-1] == {"message": "old"}


async def test_a_search_offers_only_programs_that_can_be_called():
    others = {"fine": HELLO, "broken": chain(action("Fly"), about="greet the user"), "main": HELLO}
    others["start"] = chain(action("ProgramSearch", "greet the user"), about="greet the user")
    [found] = await results(others=others, entry="start")
    assert [routine["name"] for routine in found["routines"]] == ["fine"]


async def test_clearing_and_reverting_change_what_prompts_see_and_not_the_record():
    thoughts = [action("Predict", word) for word in ("alpha", "beta", "gamma")]
    main = chain(*thoughts, action("RevertTrace"), action("Speak"), action("ClearTrace"), action("Speak"))
    interpreter, client = interpreting(main, filled(steps=2), "one", "two")
    outcome = await interpreter.run("Go")
    seen = [re.findall("alpha|beta|gamma", text) for text in [*prompts(client)[1:], outcome.trace]]
    assert seen == [["alpha"], [], ["alpha", "beta", "gamma"]]
    assert "Action: None" in outcome.trace


async def test_web_search_goes_through_ddgs(monkeypatch):
    class Stub:
        def text(self, query, max_results):
            if query == "nothing":
                raise ddgs.exceptions.DDGSException("No results found.")
            return [{"title": query, "href": "h", "body": "b"}] * max_results

    monkeypatch.setattr(ddgs, "DDGS", Stub)
    found, failed = await results(action("DuckDuckGoSearch", "otters"), action("InternetSearch", "nothing"))
    assert found == {"query": "otters", "results": [{"title": "otters", "href": "h", "body": "b"}] * 3}
    assert failed == {"error": "The search failed: No results found."}


async def test_code_runs_and_its_failure_is_in_the_trace():
    ran, refused = await results(*[action("CodeInterpreter", code) for code in ("6 * 7", "open('x').read()")])
    assert (ran["observation"], list(refused)) == ("42", ["error"])
