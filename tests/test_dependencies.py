"""pyproject.toml declares what the package imports, and nothing else."""

import ast
import re
import sys
import tomllib

import pytest

from support.helpers import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = {
    extra: requirements
    for extra, requirements in PROJECT["optional-dependencies"].items()
    if extra not in ("all", "bench", "dev")
}
MODULE_NAMES = {
    "azure-identity": "azure",
    "json-with-comments": "jsonc",
    "markdown-it-py": "markdown_it",
    "opentelemetry-api": "opentelemetry",
    "pillow": "PIL",
    "python-dotenv": "dotenv",
    "pyyaml": "yaml",
}
NEEDED_BUT_NOT_IMPORTED = {
    "defusedxml",  # With it installed, openpyxl refuses XML bombs.
    "semantic_text_splitter",  # docs/recipes.md imports it.
}
# These are imported only for a frame that the user has made with them.
THE_USERS_OWN = {"pandas", "polars"}
STANDARD_LIBRARY = sys.stdlib_module_names | {"annotationlib"}  # Python 3.14 added that module.


def modules_of(requirements):
    names = [re.match(r"[\w-]+", requirement)[0] for requirement in requirements]
    return {MODULE_NAMES.get(name, name.replace("-", "_")) for name in names}


def imports():
    """Yield each module that the package imports, and the extra that `import_extra` names for it, or None."""
    for path in ROOT.glob("agency/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Import(names):
                    yield from ((alias.name, None) for alias in names)
                case ast.ImportFrom(module):
                    yield module, None
                case ast.Call(
                    ast.Name("import_extra"), [ast.Constant(name) | ast.IfExp(body=ast.Constant(name))]
                ):
                    yield name, next(each.value.value for each in node.keywords if each.arg == "extra")


@pytest.mark.slow
def test_what_is_imported_is_what_is_declared():
    found = {(module.partition(".")[0], extra) for module, extra in imports()}
    imported = {module for module, _ in found} - STANDARD_LIBRARY - {"agency"}
    declared = modules_of(PROJECT["dependencies"]).union(*map(modules_of, EXTRAS.values()))
    assert imported - THE_USERS_OWN == declared - NEEDED_BUT_NOT_IMPORTED
    assert [
        (module, extra) for module, extra in found if extra and module not in modules_of(EXTRAS[extra])
    ] == []


def test_every_extra_is_in_all_and_in_the_manual():
    assert PROJECT["optional-dependencies"]["all"] == [f"agency-llm[{','.join(EXTRAS)}]"]
    manual = (ROOT / "docs/index.md").read_text()
    assert [extra for extra in EXTRAS if f"`{extra}`" not in manual] == []
