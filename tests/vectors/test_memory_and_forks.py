import pytest

from agency import Agent
from agency.systems import Interpreter, Microagents, Programs, TaskLoop
from agency.testing import ScriptedClient
from agency.vectors import ChromaStore, Record, SQLiteStore

from support.helpers import ROOT, run_code
from support.systems import Words

FORK = """
    import asyncio, os, signal, sys, threading, warnings
    from agency import AgencyError

    warnings.filterwarnings("ignore", ".*(fork|iscoroutinefunction)", DeprecationWarning)

    def in_child(*steps):
        if os.fork() == 0:
            signal.alarm(60)
            for step in steps:
                try:
                    print(step(), flush=True)
                except AgencyError as error:
                    print(str(error).partition(".")[0], flush=True)
            sys.exit()
        assert os.wait()[1] == 0
"""


@pytest.mark.parametrize("kind", [SQLiteStore, ChromaStore])
async def test_a_store_named_memory_is_its_own_and_leaves_no_file(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store, other = kind(":memory:", embedder=Words()), kind(":memory:", embedder=Words())
    await store.add([Record("1", "hello")])
    assert [record.text for record in await store.search("hello")] == ["hello"]
    assert await other.records() == []
    assert list(tmp_path.iterdir()) == []


def test_a_system_whose_path_is_memory_leaves_no_file(tmp_path, monkeypatch):
    programs = Programs.load(ROOT / "examples/programs")
    monkeypatch.chdir(tmp_path)
    agent = Agent("a", client=ScriptedClient())
    TaskLoop(agent, path=":memory:", embedder=Words())
    Microagents(agent, path=":memory:", embedder=Words())
    Interpreter(agent, programs, path=":memory:", embedder=Words())
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_chroma_refuses_in_a_forked_child_what_the_parent_opened(tmp_path):
    program = """
    from agency.vectors import ChromaStore, Record

    class Lengths:
        model = "lengths"

        async def embed(self, texts):
            return [[len(text), 1.0] for text in texts]

    def opened(path):
        return ChromaStore(path, embedder=Lengths())

    def add(store, id):
        asyncio.run(store.add([Record(id, "text")]))
        return [record.id for record in asyncio.run(store.records())]

    store = opened("a")
    add(store, "1")
    in_child(lambda: add(store, "2"), lambda: opened("./a"), lambda: add(opened("b"), "3"))
    print(add(store, "4"))
    """
    result = run_code(FORK + program, cwd=tmp_path)
    refusal = "This ChromaStore was opened before the process forked, and Chroma cannot work across a fork"
    assert result.stdout.splitlines() == [refusal, refusal, "['3']", "['1', '4']"], result.stderr


@pytest.mark.integration
def test_a_local_embedder_works_in_a_child_that_was_forked_while_it_was_idle(real_embedder):
    program = """
    from agency.providers import LocalEmbedder

    embedder = LocalEmbedder(sys.argv[1])
    vectors = asyncio.run(embedder.embed(["hello"]))
    in_child(lambda: asyncio.run(embedder.embed(["hello"])) == vectors)
    """
    result = run_code(FORK + program, real_embedder.model)
    assert (result.returncode, result.stdout) == (0, "True\n"), result.stderr


def test_a_local_embedder_refuses_in_a_child_that_was_forked_while_it_was_at_work():
    program = """
    from agency.providers import LocalEmbedder, local_embedder

    loading = threading.Event()
    local_embedder._load = lambda model: (loading.set(), threading.Event().wait())
    embedder = LocalEmbedder()
    threading.Thread(target=lambda: asyncio.run(embedder.embed(["a"])), daemon=True).start()
    loading.wait()
    in_child(lambda: asyncio.run(embedder.embed(["b"])))
    """
    result = run_code(FORK + program)
    refusal = "LocalEmbedder cannot run in a process that was forked while it was at work\n"
    assert (result.returncode, result.stdout) == (0, refusal), result.stderr
