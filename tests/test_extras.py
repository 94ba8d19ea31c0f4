"""What a user is told when an extra is missing."""

import re
import shlex
import sys

import pytest

from agency import MissingExtraError
from agency.providers import Local

from support.commands import run_agency


@pytest.fixture
def no_local_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mistralrs", None)
    monkeypatch.delenv("AGENCY_MODEL", raising=False)


@pytest.mark.parametrize(
    ("pip", "words"),
    [
        ("a spec", ["/my shop/python", "-m", "pip", "install"]),
        (None, ["uv", "pip", "install", "--python", "/my shop/python"]),
    ],
)
def test_the_command_installs_into_the_running_environment(no_local_extra, monkeypatch, pip, words):
    monkeypatch.setattr(sys, "executable", "/my shop/python")
    monkeypatch.setattr("importlib.util.find_spec", {"pip": pip}.get)
    with pytest.raises(MissingExtraError) as caught:
        Local("org/model")
    assert shlex.split(str(caught.value).partition("Run: ")[2]) == [*words, "agency-llm[local]"]


def test_a_command_with_no_model_offers_both_a_model_and_the_extra(no_local_extra, tmp_path):
    result = run_agency("chat", "Hello", cwd=tmp_path)
    assert result.returncode == 1
    assert re.fullmatch(r"error: .*--model.*'agency-llm\[local\]'\n", result.stderr)
