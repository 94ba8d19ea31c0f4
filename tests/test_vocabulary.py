import dataclasses
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agency import (
    Attachment,
    Config,
    Delta,
    Event,
    IncompleteReplyError,
    Message,
    Options,
    Reply,
    Request,
    ToolCall,
    ToolSpec,
    Usage,
)

from support.helpers import Heard, ask, run_code

IMAGE = Attachment(b"\x89PNG", "image/png")
CALL = ToolCall("c1", "add", '{"a": 1}')
FULL = Message("assistant", "é", tool_calls=[CALL], reasoning="hm", origin="x", provider_data={"k": [1]})
VALUES = [
    IMAGE,
    CALL,
    FULL,
    Message("user", "", attachments=[IMAGE]),
    Message("tool", "no", tool_call_id="c1", is_error=True),
    Delta("a", reasoning="b"),
    Usage(1, 2, cache_read_tokens=3, cache_write_tokens=4, reasoning_tokens=5),
    Reply(FULL, finish="tool_calls", usage=Usage(1), model="m", cached=True, fallback=True),
    Event("text", agent="a", parent="p", text="t", data={"n": 0}),
    Request(),
    Request(
        model="m",
        messages=[FULL],
        tools=[ToolSpec(name="t", description="", schema={"type": "object"})],
        tool_choice="auto",
        output_schema={"type": "object"},
        max_tokens=1,
        temperature=0,
        stop="x",
        params={"seed": 0},
        sample=0,
    ),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_values_survive_json_and_are_frozen_and_hashable(value):
    copy = type(value).from_dict(json.loads(json.dumps(value.to_dict())))
    assert copy == value
    assert hash(copy) == hash(value)
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(value, dataclasses.fields(value)[0].name, None)


def test_a_subclass_with_a_field_of_its_own_is_read_as_that_subclass():
    @dataclasses.dataclass(frozen=True)
    class Tagged(Message):
        tags: "frozenset[str]" = frozenset()

    assert Tagged.from_dict(Message("user", "Hi").to_dict()) == Tagged("user", "Hi")


def test_unset_fields_are_left_out_but_zero_is_not():
    assert Message("user", "a").to_dict() == {"role": "user", "text": "a"}
    assert Request(temperature=0, sample=0).to_dict() == {"temperature": 0.0, "sample": 0}


def test_the_sink_is_no_part_of_a_request_s_value():
    assert ask(sink=Heard()) == ask()
    assert ask(sink=Heard()).to_dict() == ask().to_dict()


@given(st.text(st.characters()))
def test_any_text_becomes_valid_utf8_and_valid_text_is_unchanged(text):
    mended = Message("user", text).text
    assert mended.encode().decode() == mended
    if not any("\ud800" <= character <= "\udfff" for character in text):
        assert mended == text


def test_surrogates_are_joined_or_replaced():
    assert Message("user", "\ud83d\ude00 \ud83d").text == "😀 \ufffd"


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Message("robot", "x"), "role"),
        (lambda: Message("user", None), "must be a str"),
        (lambda: Message("tool", "x"), "tool_call_id"),
        (lambda: Message("system", "x", attachments=[IMAGE]), "Only a user"),
        (lambda: Message("user", "x", attachments=["a.png"]), "from_path"),
        (lambda: Attachment(b"x", "text/plain"), "text/plain"),
        (lambda: Attachment(b"", "image/png"), "empty"),
        (lambda: Attachment.from_path("notes.txt"), "notes.txt"),
        (lambda: Message.from_dict({"role": "user", "mood": 1}), "newer release"),
        (lambda: Message.from_dict({"role": "user", "text": 1}), "'text'"),
        (lambda: Message.from_dict({"text": "x"}), "'role'"),
        (lambda: Message.from_dict({"role": "assistant", "tool_calls": [{"id": "1"}]}), "tool call.*'name'"),
        (lambda: Reply.from_dict({"message": [{"role": "assistant"}]}), "'message'"),
        (lambda: Request.from_dict({"messages": {"role": "user"}}), "'messages'"),
        (lambda: Request.from_dict({"sink": "print"}), "'sink'"),
        (lambda: Request(stop=[""]), "non-empty"),
    ],
)
def test_nonsense_names_its_cause(make, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        make()


def test_an_attachment_is_read_from_a_path_up_to_a_limit(tmp_path):
    path = tmp_path / "Scan.PDF"
    path.write_bytes(b"%PDF")
    assert Attachment.from_path(path) == Attachment(b"%PDF", "application/pdf")
    with path.open("wb") as file:
        file.truncate(2**30)
    with pytest.raises(ValueError, match="50 MiB"):
        Attachment.from_path(path)


def test_usages_add():
    total = Usage(1, 2, reasoning_tokens=1) + Usage(10, 20, cache_read_tokens=3, cache_write_tokens=4)
    assert total == Usage(11, 22, cache_read_tokens=3, cache_write_tokens=4, reasoning_tokens=1)


def test_errors_cross_processes_with_their_fields():
    error = pickle.loads(pickle.dumps(IncompleteReplyError("cut", partial="He", retry_after=2)))
    assert (str(error), error.partial, error.retry_after) == ("cut", "He", 2)


def test_config_has_a_field_for_each_option():
    fields = {field.name for field in dataclasses.fields(Config)}
    assert fields == {
        "name",
        "client",
        "conversation",
        "branch",
        "ancestors",
        "overflowed",
        "_views",
        "_own_messages",
        "_user",
        "_copied_from",
        *Options.__annotations__,
    }


def test_importing_loads_nothing_heavy_and_opens_no_socket():
    result = run_code("""
        import socket, ssl, sys
        def refuse(*arguments, **options):
            raise AssertionError("the network was touched")
        socket.socket.__init__ = ssl.create_default_context = refuse
        import agency, agency.providers
        heavy = "openai anthropic huggingface_hub httpx2 aiohttp numpy tiktoken pydantic jinja2 diskcache"
        print([name for name in heavy.split() if name in sys.modules])
    """)
    assert (result.stdout, result.stderr) == ("[]\n", "")


def test_a_message_shows_only_what_is_set():
    assert repr(Message("user", "Hi", origin="recall")) == "Message('user', 'Hi', origin='recall')"
