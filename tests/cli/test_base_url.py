"""`--base-url` takes the vendor's place for every model of a command, and not only for `--model`."""

from pathlib import Path

import pytest

from agency import AgencyError
from agency.cli._main import parse_arguments
from agency.cli._options import make_embedder
from agency.providers import LocalEmbedder
from agency.systems.programs import Optimization
from agency.testing import FakeServer

from support.commands import command
from support.site import api
from support.systems import action, chain, filled

OPTIMIZE = "program optimize main.cypher --objectives learn.txt --held-out test.txt --out out.json"
VECTOR = (200, {"data": [{"embedding": [1, 0]}]})


@pytest.fixture(autouse=True)
def vendor(tmp_path, monkeypatch):
    """Where an `openai:` model goes without `--base-url`."""
    monkeypatch.chdir(tmp_path)
    with FakeServer() as fake:
        monkeypatch.setenv("OPENAI_BASE_URL", fake.url)
        yield fake


@pytest.mark.parametrize("words", ["tasks", "micro", "web", "program run x", "program memory", OPTIMIZE])
@pytest.mark.parametrize("is_a_flag", [True, False])
async def test_the_embedder_goes_to_the_base_url(words, is_a_flag, vendor, monkeypatch):
    monkeypatch.setenv("AGENCY_EMBEDDER", "" if is_a_flag else "openai:e")
    with api(VECTOR) as (url, asked):
        flags = ["--base-url", url, *["--embedder", "openai:e"] * is_a_flag]
        async with make_embedder(parse_arguments([*words.split(), *flags])) as embedder:
            await embedder.embed(["Private."])
    assert ([body["input"] for _, body in asked], vendor.requests) == ([["Private."]], [])


async def test_a_server_that_cannot_embed_is_an_error_and_the_vendor_gets_nothing(vendor):
    Path("main.cypher").write_text(chain(action("DocumentSearch", "tea"), action("Speak", "Done.")))
    Path("workspace").mkdir()
    Path("workspace/notes.txt").write_text("Private.")
    with api((404, {"error": {"message": "No embeddings here."}})) as (url, asked):
        flags = ["--model", "openai:m", "--base-url", url, "--embedder", "openai:e"]
        with pytest.raises(AgencyError, match="No embeddings here"):
            await command("program", "run", "main.cypher", "Go.", *flags)
    assert ([path for path, _ in asked], vendor.requests) == (["/v1/embeddings"], [])


def test_a_local_embedder_goes_with_a_base_url(server):
    arguments = parse_arguments(["tasks", "--base-url", server.url, "--embedder", " Local:e"])
    assert isinstance(make_embedder(arguments), LocalEmbedder)


async def test_the_teacher_makes_the_examples_and_judges_at_the_base_url(server, vendor, capsys):
    Path("main.cypher").write_text(chain(action("Speak")))
    Path("learn.txt").write_text("Greet me")
    Path("test.txt").write_text("Greet us")
    for text, score in [("Ahoy!", 9), ("Hm.", 2), ("Ahoy, all!", 8)]:
        server.add(text, filled(criticism="x", score=score))
    await command(*OPTIMIZE.split(), "--teacher", "openai:big", server=server)
    assert [request.body["model"] for request in server.requests] == ["big", "big", "m", "big", "m", "big"]
    assert [step.reply for step in Optimization.load("out.json").steps] == ["Ahoy!"]
    assert capsys.readouterr().out == "Examples: 1. Score before: 0.20. Score after: 0.80.\n"
    assert vendor.requests == []

    with pytest.raises(ValueError, match="cannot be used with --teacher"):
        await command(*OPTIMIZE.split(), "--teacher", "openai:big", "--budget", 1, server=server)
