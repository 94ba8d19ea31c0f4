"""Runs what the manual shows, with a FakeServer in place of the vendors."""

import ast
import asyncio
import inspect
import io
import re
import shlex
import shutil
from dataclasses import dataclass

import pytest

from agency.cli import main
from agency.providers._http.keys import Endpoint
from agency.testing import FakeServer

from support.helpers import KEY, ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    """Return the text of each fenced block in a language. `page` is a path from the project's root."""
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}(?: [^\n]*)?\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands(page):
    """Return the words after `agency` in each of a page's shell lines."""
    lines = re.findall(r"(?:^|\| )agency (.*)", "".join(blocks(page, "sh")), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


class VendorEndpoint(Endpoint):
    """Makes the fake count as the vendor's own host, so that it gets the requests that a reader sends."""

    def __init__(self, url, **arguments):
        super().__init__(url, **arguments)
        self.is_vendor = url is None


@dataclass
class Run:
    """What a page or a command did. `names` are the page's variables after its last block."""

    out: str
    err: str
    requests: list
    names: dict

    @property
    def bodies(self):
        return [received.body for received in self.requests]


class Manual:
    """A script must be used up exactly: a request too many or too few fails the test."""

    def __init__(self, monkeypatch, capsys, folder):
        self._monkeypatch, self._capsys = monkeypatch, capsys
        shutil.copytree(ROOT / "examples", folder / "examples")
        monkeypatch.chdir(folder)
        for vendor in ("openai", "anthropic"):
            monkeypatch.setattr(f"agency.providers.{vendor}.Endpoint", VendorEndpoint)
            monkeypatch.setenv(f"{vendor.upper()}_API_KEY", KEY)

    def run_page(self, page, *script):
        """Run a page's Python blocks in order, as a notebook would."""
        names = {"__name__": "example"}

        async def run_blocks():
            for block in blocks(page, "python"):
                result = eval(compile(block, page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
                if inspect.iscoroutine(result):
                    await result

        return self.run(lambda: asyncio.run(run_blocks()), script, names)

    def run_command(self, words, *script, stdin=""):
        """Run `agency` with these words. It must exit with 0."""
        self._monkeypatch.setenv("AGENCY_MODEL", "openai:gpt-6-luna")
        self._monkeypatch.setattr("sys.argv", ["agency", *words])
        self._monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))

        def run_main():
            with pytest.raises(SystemExit) as ending:
                main()
            assert not ending.value.code, self._capsys.readouterr().err

        return self.run(run_main, script, {})

    def run(self, function, script, names):
        with FakeServer(*script) as server:
            for variable in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"):
                self._monkeypatch.setenv(variable, server.url)
            function()
        assert len(server.requests) == len(script)
        assert not any(received.path.endswith("/chat/completions") for received in server.requests)
        return Run(*self._capsys.readouterr(), server.requests, names)
