"""Runs what the manual shows, with a FakeServer in place of the vendors."""

import ast
import asyncio
import inspect
import io
import os
import re
import runpy
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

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


def titled_blocks(page):
    """Return each block that has a title, such as a file's name, by that title."""
    text = (ROOT / page).read_text(encoding="utf-8")
    return dict(re.findall(r'^```\w+ title="(.*?)"\n(.*?)^```', text, re.DOTALL | re.MULTILINE))


def commands(page):
    """Return the words after `agency` in each of a page's shell lines."""
    text = "".join(blocks(page, "sh")).replace("\\\n", "")
    lines = re.findall(r"(?:^|\| )agency (.*)", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


class VendorEndpoint(Endpoint):
    """Makes the fake count as the vendor's own host, so that it gets the requests that a reader sends."""

    def __init__(self, url, **arguments):
        super().__init__(url, **arguments)
        self.is_vendor = url is None


def use_vendor_endpoint_in_subprocesses(monkeypatch, folder):
    (folder / "sitecustomize.py").write_text(
        "from agency.providers import openai\n"
        "from support.manual import VendorEndpoint\n"
        "openai.Endpoint = VendorEndpoint\n"
    )
    monkeypatch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{ROOT / 'tests'}")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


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

    def paste(self, page):
        """Save the files that a page shows."""
        for title, text in titled_blocks(page).items():
            if title.endswith(".py"):
                Path(title).write_text(text, encoding="utf-8")
        self._monkeypatch.syspath_prepend(Path.cwd())

    def run_file(self, words, *script, stdin=""):
        """Run a pasted file, as `python` with these words would."""
        names = {}
        self._set_input(words, stdin)
        return self.run(lambda: names.update(runpy.run_path(words[0], run_name="__main__")), script, names)

    def run_command(self, words, *script, stdin=""):
        """Run `agency` with these words. It must exit with 0."""
        self._monkeypatch.setenv("AGENCY_MODEL", "openai:gpt-6-luna")
        self._set_input(["agency", *words], stdin)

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

    def _set_input(self, words, stdin):
        self._monkeypatch.setattr("sys.argv", words)
        self._monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
