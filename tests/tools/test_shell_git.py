"""Git shows a confined workspace's changes, and not its hidden files."""

import shutil
import subprocess

import pytest

from agency.tools import Bash, Python

from support.helpers import use
from support.servers import need_bubblewrap

HIDDEN = [".env.test", "my app/.env", ".agency/log"]


def git(folder, *words):
    settings = ["-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", "-C", folder, *settings, *words], check=True, capture_output=True)


@pytest.fixture
def repo(tmp_path):
    need_bubblewrap()
    if not shutil.which("git", path="/usr/bin:/bin"):
        pytest.skip("Git is not installed.")
    repo = tmp_path / "repo"
    for name in (*HIDDEN, "a.py"):
        (repo / name).parent.mkdir(parents=True, exist_ok=True)
        (repo / name).write_text("hunter2\n" if name in HIDDEN else "old\n")
    git(repo, "init")
    git(repo, "add", "-f", ".")
    git(repo, "commit", "-m", "Start")
    (repo / "a.py").write_text("new\n")
    return repo


async def run(workspace, command):
    return (await use(Bash(workspace=workspace), command=command)).text


@pytest.mark.parametrize(
    "command", ["git diff", "git --no-pager diff HEAD", "cd 'my app'; git diff", "cd /; git -C $OLDPWD diff"]
)
async def test_a_tracked_secret_counts_as_unchanged(repo, command):
    (repo / ".env.test").write_text("hunter2, staged\n")
    git(repo, "add", "-f", ".env.test")
    index = (repo / ".git/index").read_bytes()
    shown = await run(repo, command)
    assert shown.startswith("diff --git a/a.py b/a.py")
    assert "-old\n+new" in shown
    assert shown.count("diff --git") == 1
    assert (repo / ".git/index").read_bytes() == index


async def test_status_and_history_show_no_secret(repo):
    assert await run(repo, "git status --short; git diff --quiet") == "Error:  M a.py\n[Exit status 1.]"
    history = await run(repo, "git log -p; git show")
    assert history.count("+old") == 2
    assert "hunter2" not in history
    async with Python(workspace=repo) as python:
        assert await python.execute("import os; _ = os.system('git status --short')") == " M a.py"


CREDENTIALS = {
    "remote.origin.url": "https://me:s3cr3t@example.com/a.git",
    "url.https://s3cr3t@example.com/.insteadOf": "git@example.com:",
    "http.https://example.com/.extraheader": "AUTHORIZATION: basic s3cr3t",
    "credential.helper": "!f() { echo password=s3cr3t; }; f",
}


@pytest.mark.parametrize("setting", CREDENTIALS)
async def test_git_works_without_the_credentials_in_its_config(repo, tmp_path, setting):
    git(repo, "config", setting, CREDENTIALS[setting])
    git(repo, "worktree", "add", tree := tmp_path / "tree")
    (module := repo / ".git/modules/libs/one").mkdir(parents=True)
    shutil.copy(repo / ".git/config", module)
    for workspace in (repo, tree):
        command = f"git config --list; cat {repo}/.git/config {module}/config; git status --short; echo end"
        shown = await run(workspace, command)
        assert ("core.bare=false" in shown, shown.endswith("end"), "s3cr3t" in shown) == (True, True, False)
    assert "s3cr3t" in (repo / ".git/config").read_text()


async def test_a_running_interpreter_cannot_read_a_credential_that_is_added_later(repo):
    async with Python(workspace=repo) as python:
        assert "[core]" in await python.execute("print(open('.git/config').read())")
        for secret in ("s3cr3t", "s3cr3t-2"):
            git(repo, "config", "remote.origin.url", f"https://{secret}@example.com/a.git")
            assert "url = https://example.com/a.git" in await python.execute(
                "print(open('.git/config').read())"
            )


async def test_a_failure_says_when_the_repository_is_above_the_workspace(repo):
    assert "repository begins above the workspace" in await run(repo / "my app", "git status")
    assert "above the workspace" not in await run(repo, "cd /tmp; git status")


async def test_another_repository_is_left_alone(repo):
    command = "git clone -q . /tmp/copy; git -C /tmp/copy rm -q a.py; git -C /tmp/copy status --short"
    assert await run(repo, command) == "D  a.py"


async def test_a_linked_worktree_reaches_its_history_and_a_forged_one_does_not(repo, tmp_path):
    tree, forged = tmp_path / "tree", tmp_path / "forged"
    git(repo, "worktree", "add", tree)
    assert await run(tree, f"echo x > a.py; git status --short; ls -A {repo}") == " M a.py\n.git"
    assert "Read-only" in await run(tree, f"touch {repo}/.git/hooks/pre-commit")
    forged.mkdir()
    shutil.copy(tree / ".git", forged)
    assert "No such file" in await run(forged, f"ls {repo}")
