"""Every confined tool keeps to one rule on `.env`, `.agency`, `.git` and MCP configs."""

import asyncio
import os
import shlex
import shutil
import subprocess
import zipfile

import psutil
import pytest

from agency import ToolError
from agency.systems.programs._workspace import Workspace
from agency.tools import Bash, Files, Python, Sandbox
from agency.tools.files import protected
from agency.tools.files.protected import Level, level_of

from support.helpers import until, use
from support.servers import need_bubblewrap

SECRETS = [".env", ".env.local", "app/.ENV", "app/.env.d/key", ".agency/undo/a.txt", "keys/prod"]
GIT = [".git/config", "lib/vendor/.git/hooks/pre-commit", "tree/.git", "tree/store/config"]
READ_ONLY = [*GIT, ".mcp.json", ".cursor/mcp.json", "app/.vscode/MCP.json"]
ORDINARY = [".env.example", ".gitignore", "app/main.py", "tool/.env/pyvenv.cfg", "tool/.env/lib/a.py"]
LINKS = {".env.prod": "keys/prod", "alias": ".env", "state": ".agency", "repo": ".git"}
THROUGH_LINKS = [".env.prod", "alias", "state/undo/a.txt", "app/../.env"]


@pytest.fixture
def root(tmp_path):
    """The workspace is itself under a `.agency`, and has a space in its path."""
    root = tmp_path / ".agency/my work"
    for names, text in ((SECRETS, "hunter2"), (READ_ONLY, "gitdir: store"), (ORDINARY, "plain")):
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
    for name, target in LINKS.items():
        (root / name).symlink_to(target)
    return root


def contents(root):
    return {
        str(path.relative_to(root)): str(path.readlink()) if path.is_symlink() else path.read_text()
        for path in root.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def arguments_for(kind, action, path):
    """One action as the model would ask each tool for it."""
    if kind is Files:
        return {"action": action, "path": path, "content": "changed"}
    if kind is Bash:
        commands = {
            "read": "cat {}",
            "write": "printf changed > {}",
            "append": "printf changed >> {}",
            "remove": "unlink {}",
            "move": "python -S -c 'import os, sys; os.rename(sys.argv[1], \"moved\")' {}",
        }
        return {"command": commands[action].format(shlex.quote(path))}
    code = {
        "read": "print(open({!r}).read())",
        "write": "with open({!r}, 'w') as f: f.write('changed')",
        "append": "with open({!r}, 'a') as f: f.write('changed')",
        "remove": "import os; os.unlink({!r})",
        "move": "import os; os.rename({!r}, 'moved')",
    }
    return {"code": code[action].format(path)}


@pytest.fixture(params=[Files, Sandbox, Python, pytest.param(Bash, marks=pytest.mark.slow)])
async def make(request, root):
    """Makes a tool, and gives a function that has it act on a path."""
    kind, tools = request.param, []
    if kind in (Python, Bash):
        need_bubblewrap()

    def make(**options):
        tools.append(tool := kind(root, **options) if kind is Files else kind(workspace=root, **options))
        return lambda action, path: use(tool, **arguments_for(kind, action, path))

    make.kind = kind
    yield make
    for tool in tools:
        if kind is Python:
            await tool.aclose()


async def test_secrets_cannot_be_read_but_git_and_ordinary_files_can(make):
    do = make()
    for path in SECRETS + THROUGH_LINKS:
        result = await do("read", path)
        assert result.is_error, path
        assert "hunter2" not in result.text
    assert [(await do("read", path)).text for path in READ_ONLY] == ["gitdir: store"] * len(READ_ONLY)
    assert [(await do("read", path)).text for path in ORDINARY] == ["plain"] * len(ORDINARY)


async def test_a_token_in_a_remote_s_url_cannot_be_read(make, root):
    (root / ".git/HEAD").write_text("ref: refs/heads/main")
    (root / ".git/config").write_text("[remote]\nurl = https://me:hunter2@example.com/a.git")
    do = make()
    for path in (".git/config", "repo/config"):
        assert "hunter2" not in (await do("read", path)).text
    for path in (".", ".git"):
        assert "hunter2" not in Files(root).search("example", path)


async def test_only_ordinary_files_can_be_changed(make, root):
    do, before = make(), contents(root)
    for path in [*SECRETS, *READ_ONLY, *THROUGH_LINKS, "repo/config", ".git/new", ".agency/new"]:
        for action in ("write", "append"):
            assert (await do(action, path)).is_error, path
    if make.kind is not Files:
        for path in SECRETS + READ_ONLY:
            assert (await do("remove", path)).is_error, path
        for path in (".env", ".git", ".agency", ".cursor", "app", "lib", "lib/vendor", "keys", "tree/store"):
            assert (await do("move", path)).is_error, path
    assert contents(root) == before
    for path in ORDINARY:
        await do("write", path)
    assert contents(root) == before | dict.fromkeys(ORDINARY, "changed")


@pytest.mark.parametrize("path", ["tool/.git", "tool/.Env.new", "tool/.agency", "tool/mcp.json"])
async def test_nothing_protected_can_be_made(make, root, path):
    result = await make()("write", path)
    assert "protected" in result.text
    assert not (root / path).exists()


async def test_allow_protected_lifts_the_rule(make, root):
    do = make(allow_protected=True)
    assert (await do("read", ".env")).text == "hunter2"
    for path in (".git/config", ".agency/new", "tool/.env.new"):
        await do("write", path)
        assert (root / path).read_text() == "changed"


@pytest.mark.parametrize(
    ("level", "names"),
    [
        (Level.HIDDEN, [".env.", ".env ", ".env::$DATA", ".e\u200cnv", ".env.example.bak", ".AGENCY"]),
        (Level.READ_ONLY, [".GIT", ".git.", ".g\u200cit"]),
        (Level.OPEN, [".env.local.sample", ".env.template", ".envoy", "env", ".github", "a.git"]),
    ],
)
def test_names_that_some_file_system_takes_for_a_protected_one(tmp_path, level, names):
    assert {name: level_of(tmp_path / name) for name in names} == dict.fromkeys(names, level)


def test_a_folder_that_cannot_be_searched_is_hidden(root, monkeypatch):
    scandir = os.scandir

    def locked(folder):
        if folder == str(root / "app"):
            raise PermissionError
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", locked)
    assert protected.find(root)[root / "app"] is Level.HIDDEN


async def test_a_sandbox_lists_a_tree_as_usual_but_for_what_is_hidden(root):
    (root / "app/up").symlink_to("..")
    (root / "out").symlink_to(root.parent)
    (root.parent / "outside.py").touch()
    glob = "from pathlib import Path\nsorted(str(p) for p in Path({!r}).glob({!r}))"
    walk = "import os\nsorted((top, sorted(a), sorted(b)) for top, a, b in os.walk('lib'))"
    guarded, unguarded = Sandbox(workspace=root), Sandbox(workspace=root, allow_protected=True)
    for code in (glob.format(".", "**/*.py"), glob.format(".", "*/*.py"), glob.format("lib", "**/*"), walk):
        assert await guarded.execute(code) == await unguarded.execute(code) != "[]"
    for pattern in ("**/*.txt", "*/undo/*", ".agency/*"):
        assert await unguarded.execute(glob.format(".", pattern)) != "[]"
        assert "undo" not in (await use(guarded, code=glob.format(".", pattern))).text
    assert (await use(guarded, code="import os; os.listdir('state')")).is_error
    assert await guarded.execute("import os; os.rename('tool', 'moved')") == "(no output)"
    assert (await use(guarded, code="import os; os.rename('moved', '.env.new')")).is_error


def test_a_programs_workspace_keeps_to_the_rule(root):
    workspace, before = Workspace(root), contents(root)
    for command in (
        *(f"rm -r {path}" for path in (".env", ".env.prod", ".git", ".git/config", "app", "lib", "keys")),
        *(f"mv {paths}" for paths in (".env x", "app x", "app/main.py .git", "app/main.py tool/.env.new")),
        *("mkdir tool/.git", "ls .agency", "cd state", "tree .agency"),
    ):
        with pytest.raises(ToolError, match="protected"):
            workspace.shell(command, ".")
    with pytest.raises(ToolError, match="protected"):
        workspace.upload(".env")
    assert contents(root) == before
    assert workspace.documents() == {"app/main.py": "plain", "tree/store/config": "gitdir: store"}
    copy = workspace.temporary_copy()
    assert "hunter2" not in contents(copy.root).values()
    assert Workspace(root, allow_protected=True).temporary_copy().read(".env") == "hunter2"
    with zipfile.ZipFile(root / workspace.upload(".")) as archive:
        assert archive.namelist() == ["app/main.py", "tree/store/config"]
    workspace.shell("rm -r tool", ".")
    assert not (root / "tool").exists()


@pytest.fixture
async def python(root):
    need_bubblewrap()
    async with Python(workspace=root) as python:
        yield python


@pytest.mark.parametrize("name", [".env", "tool/.env.new"], ids=["replaced", "new"])
async def test_a_secret_that_appears_between_calls_is_hidden_and_left_alone(python, root, name):
    await python.execute("x = 1")
    (root / name).unlink(missing_ok=True)
    (root / name).write_text("newer")
    with pytest.raises(
        ToolError, match=r"(?s)new protected files\.\] The variables are gone.*PermissionError"
    ):
        await python.execute(f"open({name!r}).read()")
    assert (root / name).read_text() == "newer"


async def test_variables_outlast_changes_that_the_mounts_cover(python, root):
    await python.execute("x = 1")
    (root / ".env").write_text("edited in place")
    (root / ".git/index").touch()
    (root / ".agency/more").touch()
    (root / ".env.local").unlink()
    assert await python.execute("x") == "1"


async def test_nothing_runs_between_calls_and_all_goes_on_in_the_next(python):
    await python.execute("import subprocess; cat = subprocess.Popen('cat', stdin=-1, stdout=-1)")
    processes = python._runner._live[None]._process.descendants()
    assert "cat" in [process.name() for process in processes]
    await until(lambda: {process.status() for process in processes} == {psutil.STATUS_STOPPED})
    assert await python.execute("cat.communicate(b'hi')[0]") == "b'hi'"


@pytest.mark.parametrize("ending", ["", "1 / 0", "os._exit(1)", "cancel"])
async def test_a_new_repository_is_set_aside_however_the_call_ends(python, root, ending):
    (root / "tool/.git.blocked").touch()
    code = "import os; os.makedirs('tool/.git/hooks')\n"
    call = asyncio.create_task(use(python, code=code + ending.replace("cancel", "os.system('sleep 99')")))
    if ending == "cancel":
        await until((root / "tool/.git/hooks").exists)
        call.cancel()
        await asyncio.wait([call])
    else:
        assert (await call).text.endswith(
            "[tool/.git is protected: the new one was renamed to '.git.blocked1'.]"
        )
    assert not (root / "tool/.git").exists()
    assert (root / "tool/.git.blocked1/hooks").is_dir()


@pytest.mark.parametrize("mode", [0o111, 0o444, 0o555])
async def test_a_new_repository_is_set_aside_in_folders_that_the_code_has_locked(python, root, mode):
    await python.execute(
        f"import os; os.makedirs('a/b/.git')\nfor folder in ('a/b', 'a', '.'): os.chmod(folder, {mode})"
    )
    assert os.listdir(root / "a/b") == [".git.blocked"]


async def test_a_protected_link_is_put_back_and_its_missing_target_cannot_be_made(python, root):
    (root / ".env.later").symlink_to("later")
    before = contents(root)
    await python.execute("import os; os.unlink('.env.prod'); open('.env.prod', 'w').close()")
    await python.execute("import os; os.unlink('.env.later'); open('later', 'w').close()")
    assert contents(root) == before | {".env.prod.blocked": "", "later.blocked": ""}


async def test_code_cannot_link_to_a_secret(python):
    for link in ("link", "symlink"):
        with pytest.raises(ToolError, match=r"OSError|PermissionError"):
            await python.execute(f"import os; os.{link}('.env', {link!r}); open({link!r}).read()")


async def test_git_can_show_changes_but_not_commit_them(tmp_path):
    need_bubblewrap()
    if not shutil.which("git", path="/usr/bin:/bin"):
        pytest.skip("Git is not installed.")
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    bash = Bash(workspace=tmp_path)
    assert (await use(bash, command="touch a; git status --short")).text == "?? a"
    assert "Read-only file system" in (await use(bash, command="git add a")).text
