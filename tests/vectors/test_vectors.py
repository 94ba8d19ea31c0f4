import asyncio
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from agency import AgencyError, Agent, AuthError, Message, RequestError, TransientError, VectorMemory
from agency.providers import AzureEmbedder, HuggingFaceEmbedder, OpenAIEmbedder, connect_embedder
from agency.testing import ScriptedClient
from agency.vectors import ChromaStore, Record, SQLiteStore

from support.helpers import KEY, texts
from support.site import api
from support.systems import Words


@pytest.fixture(params=[SQLiteStore, ChromaStore])
def opened(request, tmp_path):
    """Opens one and the same store."""
    return lambda embedder=None: request.param(tmp_path / "vectors", embedder=embedder or Words())


def ids(records):
    return [record.id for record in records]


async def test_a_store_ranks_by_cosine_within_a_scope_and_keeps_what_it_is_given(opened):
    await opened().add(
        [
            Record("a", "red apple pie", data={"n": [1, None]}),
            Record("b", "red car"),
            Record("c", "blue sky"),
            Record("a", "red apple", scope='it\'s "other"'),
        ]
    )
    found = await opened().search("red apple", k=2)
    assert ids(found) == ["a", "b"]
    assert [record.score for record in found] == pytest.approx([2 / 6**0.5, 0.5], abs=1e-4)
    assert found[0].data == {"n": [1, None]}
    assert texts(await opened().search("sky", scope='it\'s "other"')) == ["red apple"]
    assert await opened().search("sky", scope="nowhere") == []
    assert len(await opened().records()) == 4


async def test_adding_twice_embeds_once_and_a_change_replaces(opened):
    embedder = Words()
    store = opened(embedder)
    for text in ["one", "one", "two"]:
        await store.add([Record("a", text)] * 2)
    assert embedder.seen == ["one", "two"]
    assert texts(await store.search("one")) == ["two"]
    await store.delete(["a", "missing"])
    assert await store.search("one") == await store.records("") == []


@pytest.mark.parametrize("other", [Words("other"), Words(size=8)], ids=["name", "size"])
async def test_vectors_from_another_model_are_refused(opened, other):
    await opened().add([Record("a", "one")])
    with pytest.raises(RequestError, match=r"holds vectors from 'words' \(512 dimensions\)"):
        await opened(other).add([Record("b", "two")])
    with pytest.raises(RequestError, match="cannot be compared"):
        await opened(other).search("one")
    assert ids(await opened().records()) == ["a"]


async def test_one_id_in_place_of_a_list_deletes_nothing(opened):
    store = opened()
    await store.add([Record(id, "one") for id in ("1", "2", "12")])
    with pytest.raises(TypeError, match="list"):
        await store.delete("12")
    assert sorted(ids(await store.records())) == ["1", "12", "2"]


async def test_a_deleted_text_is_in_none_of_sqlites_files(tmp_path):
    store = SQLiteStore(tmp_path / "vectors", embedder=Words())
    await store.add([Record("a", "one"), Record("b", "the safe's number")])
    await store.delete(["b"])
    assert [file.name for file in tmp_path.iterdir() if b"safe's" in file.read_bytes()] == []


async def test_a_store_sees_what_another_adds_and_removes(opened):
    reader, writer = opened(), opened()
    assert await reader.search("one") == []
    await writer.add([Record("a", "one")])
    assert ids(await reader.search("one")) == ["a"]
    await writer.add([Record("b", "one two")])
    await writer.delete(["a"])
    assert ids(await reader.search("one")) == ["b"]


async def test_the_search_equals_a_plain_one_over_random_vectors():
    vectors = np.random.default_rng(1).normal(size=(1500, 16))

    class Table:
        model = "table"

        async def embed(self, texts):
            return vectors[[int(text) for text in texts]]

    store = SQLiteStore(embedder=Table())
    await store.add(Record(str(n), str(n)) for n in range(len(vectors)))
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    for query in range(20):
        assert ids(await store.search(str(query), k=7)) == [
            str(n) for n in np.argsort(-unit @ unit[query])[:7]
        ]


@pytest.mark.parametrize("given", [[], [[float("nan")]], [["a"]], [[]], None])
async def test_a_broken_embedder_is_named(given):
    class Broken:
        model = "broken"

        async def embed(self, texts):
            return given

    with pytest.raises(RequestError, match="'broken' did not return one vector"):
        await SQLiteStore(embedder=Broken()).add([Record("a", "one")])


def test_a_file_that_is_newer_or_no_database_is_refused_and_left_alone(tmp_path):
    SQLiteStore(tmp_path / "new.db")
    with closing(sqlite3.connect(tmp_path / "new.db")) as database, database:
        database.execute("UPDATE formats SET version = 2")
    with pytest.raises(AgencyError, match="newer release"):
        SQLiteStore(tmp_path / "new.db")
    (tmp_path / "notes.txt").write_text("My notes. " * 200)
    with pytest.raises(AgencyError, match="not a database"):
        SQLiteStore(tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "My notes. " * 200


@pytest.mark.parametrize("kind", [OpenAIEmbedder, AzureEmbedder, HuggingFaceEmbedder])
async def test_a_hosted_embedder_batches_keeps_order_and_retries(kind):
    def body(*vectors):
        listed = [{"index": n, "embedding": vector} for n, vector in enumerate(vectors)]
        return list(vectors) if kind is HuggingFaceEmbedder else {"data": listed[::-1]}

    with api((200, body([1, 0], [2, 0])), (503, {}), (200, body([3, 0]))) as (url, log):
        async with kind("e", base_url=url, api_key=KEY, batch_size=2) as embedder:
            assert await embedder.embed(["a", "", "é" * 5000]) == [[1, 0], [2, 0], [3, 0]]
    sent = [body.get("input") or body["inputs"] for _, body in log]
    assert sent == [["a", " "], ["é" * 4000], ["é" * 4000]]
    assert log[0][0].endswith("/embeddings") == (kind is not HuggingFaceEmbedder)


@pytest.mark.parametrize(
    ("answer", "error", "attempts"),
    [((401, {}), AuthError, 1), ((500, {}), TransientError, 2), ((200, {"data": []}), RequestError, 1)],
)
async def test_a_hosted_embedder_fails_with_a_typed_error(answer, error, attempts):
    with api(answer, answer) as (url, log), pytest.raises(error):
        await connect_embedder("openai:e", base_url=url, api_key=KEY, attempts=2).embed(["a"])
    assert len(log) == attempts


async def chat(agent, *lines):
    for line in lines:
        agent.listen(line)
        await agent.respond()
    return "\n".join(texts(agent.config.client.requests[-1].messages))


def remembering(store, max_tokens=300, **options):
    return Agent(
        "a", client=ScriptedClient(default="Noted."), memory=VectorMemory(store, max_tokens), **options
    )


FILLER = [f"Filler line number {n} about nothing much" for n in range(30)]


async def test_a_conversation_recalls_its_own_past_and_a_fork_its_parents_up_to_the_fork(opened, tmp_path):
    store = opened()
    parent, stranger = remembering(store), remembering(store)
    await chat(parent, "my locker code is 4711", *FILLER)
    child = parent.fork()
    await chat(parent, "my bicycle code is 9090", *FILLER)
    await chat(child, "my garage code is 5555", *FILLER)
    child.save(tmp_path / "child.json")
    loaded = remembering(opened())
    loaded.load(tmp_path / "child.json")
    recalled = {}
    for name, agent in [("parent", parent), ("child", child), ("loaded", loaded), ("stranger", stranger)]:
        sent = await chat(agent, "what is my code")
        recalled[name] = {code for code in ("4711", "9090", "5555") if code in sent}
    both = {"4711", "5555"}
    assert recalled == {"parent": {"4711", "9090"}, "child": both, "loaded": both, "stranger": set()}
    assert "4711" not in await chat(parent.fork(messages=()), "what is my code")


async def test_recall_stays_within_the_limit_replaces_itself_and_stores_nothing_twice():
    store = SQLiteStore(embedder=Words())
    agent = Agent("a", client=ScriptedClient(default="Noted."), memory=VectorMemory(store, 900, counter=len))
    agent.system("Be kind.")
    await chat(agent, *FILLER, *FILLER)
    for request in agent.config.client.requests:
        assert request.messages[0] == Message("system", "Be kind.")
        assert sum(len(message.text) for message in request.messages) <= 900
        assert sum(message.origin == "recall" for message in request.messages) <= 1
    assert any(message.origin == "recall" for message in agent.messages)
    assert sorted(texts(await store.records())) == sorted(
        ["assistant: Noted.", *(f"user: {f}" for f in FILLER)]
    )


async def test_a_failing_store_loses_no_message():
    class Down(Words):
        async def embed(self, texts):
            raise TransientError("down")

    agent = remembering(SQLiteStore(embedder=Down()), messages=[Message("user", line) for line in FILLER])
    with pytest.raises(TransientError):
        await agent.respond()
    assert texts(agent.messages) == FILLER


async def test_many_conversations_share_one_store_at_once():
    store = SQLiteStore(embedder=Words())

    async def one(number):
        return await chat(remembering(store), f"my code is x{number}x", *FILLER, "what is my code")

    for number, sent in enumerate(await asyncio.gather(*map(one, range(20)))):
        assert [n for n in range(20) if f"x{n}x" in sent] == [number]


@pytest.mark.integration
async def test_the_real_embedder_recalls_a_fact_from_200_turns_ago(opened, real_embedder):
    topics = ["the weather", "my commute", "a football match", "tax forms", "a cat video", "bread recipes"]
    agent = remembering(opened(real_embedder), 600)
    chatter = [f"On day {n} I was thinking about {topics[n % 6]}." for n in range(200)]
    assert "peanuts" not in await chat(agent, "My daughter is allergic to peanuts.", *chatter)
    assert "allergic to peanuts" in await chat(agent, "Which food must my child avoid?")
