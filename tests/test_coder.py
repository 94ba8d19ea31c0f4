"""`examples/coder.py` and `agency chat --workspace` mend a bug in a copy of the package jsonschema."""

import re
import runpy
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import jsonschema
import pytest

from support.commands import run_agency
from support.helpers import ROOT, calling
from support.servers import need_bubblewrap

pytestmark = pytest.mark.slow

SOURCE = "jsonschema/_utils.py"
RIGHT, WRONG = "return all(equal(i, j) for", "return any(equal(i, j) for"
TASK = "Some tests fail. Mend the code."


@pytest.fixture
def project(tmp_path, monkeypatch):
    need_bubblewrap()
    monkeypatch.chdir(tmp_path)
    project = tmp_path / "project"
    ignored = shutil.ignore_patterns("__pycache__", "benchmarks")
    shutil.copytree(Path(jsonschema.__file__).parent, project / "jsonschema", ignore=ignored)
    source = (project / SOURCE).read_text()
    assert source.count(RIGHT) == 1
    (project / SOURCE).write_text(source.replace(RIGHT, WRONG))
    (project / "AGENTS.md").write_text("Test with `check jsonschema.tests.test_utils`.")
    skill = project / ".agents/skills/debugging"
    skill.mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\ndescription: Use when: tests fail.\n---\nSearch only `*.py`.")

    # The command `check` exists only in the project's own environment.
    venv.create(project / ".venv", symlinks=True)
    [packages] = project.glob(".venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    (project / ".venv/bin/check").write_text('#!/bin/sh\nexec python -B -m unittest "$@"\n')
    (project / ".venv/bin/check").chmod(0o755)
    return project


def programmer():
    """Return a script in which each reply is worked out from what the model has been sent."""

    def found(pattern, text):
        match = re.search(pattern, text, re.MULTILINE)
        assert match, f"{pattern} is not in: {text}"
        return match

    def system(request):
        return "\n".join(m["content"] for m in request.body["messages"] if m["role"] == "system")

    def results(request):
        return [m["content"] for m in request.body["messages"] if m["role"] == "tool"]

    def run_tests(request):
        command = found(r"Test with `(.*)`", system(request))[1]
        return calling("bash", f"tests{len(results(request))}", command=command)

    def load_skill(request):
        found(r"^FAILED \(failures=\d+\)", results(request)[-1])
        return calling("skill", "skill", name=found(r"^- (.*): Use when: tests fail", system(request))[1])

    def search(request):
        failure, skill = results(request)
        function = found(r"self\.assert\w+\((\w+)\(", failure)[1]
        glob = found(r"Search only `(.*)`", skill)[1]
        return calling("files", "search", action="search", pattern=rf"def _seq\w+_{function}\(", glob=glob)

    def read(request):
        path, line = found(r"^(\S+):(\d+):", results(request)[-1]).groups()
        return calling(
            "files", "read", action="read", path=path, start_line=int(line), end_line=int(line) + 8
        )

    def edit(request):
        *_, matches, code = results(request)
        path, old = matches.partition(":")[0], found(r"^ +return any\(.*", code)[0]
        return calling("files", "edit", action="edit", path=path, old=old, new=old.replace("any", "all"))

    def answer(request):
        count = found(r"^Ran (\d+) tests.*\n\nOK$", results(request)[-1])[1]
        return f"All {count} tests pass."

    return run_tests, load_skill, search, read, edit, run_tests, answer


def is_mended(project):
    return (project / SOURCE).read_bytes() == (Path(jsonschema.__file__).parent / "_utils.py").read_bytes()


def test_the_example_finds_and_mends_the_bug(project, server, monkeypatch, capsys):
    server.add(*programmer())
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setattr(sys, "argv", ["coder.py", "project", TASK, "--model", "openai:m"])
    with pytest.raises(SystemExit) as ending:
        runpy.run_path(str(ROOT / "examples/coder.py"), run_name="__main__")
    output, errors = capsys.readouterr()
    assert not ending.value.code, errors
    assert re.fullmatch(r"All \d\d+ tests pass\.\n", output)
    assert is_mended(project)


def test_chat_does_the_same_and_shows_the_diff_and_undo_takes_it_back(project, server):
    broken = (project / SOURCE).read_bytes()
    server.add(*programmer())
    ran = run_agency("chat", "--workspace", "project", TASK, "--model", "openai:m", "--base-url", server.url)
    assert re.fullmatch(r"All \d\d+ tests pass\.\n", ran.stdout), ran.stderr
    assert is_mended(project)
    assert ran.stderr.startswith("Loaded AGENTS.md and 1 skill (debugging).\n")
    assert re.search(
        rf"^    -    {re.escape(WRONG)}.*\n    \+    {re.escape(RIGHT)}", ran.stderr, re.MULTILINE
    )
    assert f"Changed: project/{SOURCE}\n" in ran.stderr

    assert run_agency("undo").returncode == 0
    assert (project / SOURCE).read_bytes() == broken


def test_without_bubblewrap_the_example_names_the_command_that_asks_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sys, "argv", ["coder.py", "project", TASK])
    with pytest.raises(SystemExit, match="agency chat --workspace FOLDER --real-machine"):
        runpy.run_path(str(ROOT / "examples/coder.py"), run_name="__main__")
