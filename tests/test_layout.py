"""The directions of imports, as docs/architecture.md gives them."""

import ast
import re
from graphlib import TopologicalSorter

import pytest

from support.helpers import ROOT

# From the top down. A part imports from its own row or below, and any part may import `errors`.
ROWS = [
    ["__main__", "cli", "serving", "systems", "evals", "tables", "testing", "temporal"],
    ["__init__"],
    ["agent", "templated", "bulk", "conversations", "_conversations"],
    ["_turn"],
    ["tools", "memory", "vectors"],
    ["wrappers"],
    ["providers"],
    ["_calls"],
    ["messages", "client", "config", "events", "errors", "tokens", "record"],
    ["_schemas", "_storage", "_runtime", "_util"],
]
DEPTH = {part: depth for depth, row in enumerate(ROWS) for part in row}
VENDORS = {"openai", "anthropic", "huggingface_hub", "mistralrs", "fastembed", "azure"}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(ROOT.glob("agency/**/*.py"))
}


def imports(module):
    """What a module imports, inside functions and for types too."""
    for node in ast.walk(ast.parse(MODULES[module].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULES else node.module


def part_of(module):
    return [*module.split("."), "__init__"][1]


@pytest.mark.parametrize("part", sorted(set(map(part_of, MODULES))))
def test_imports_only_go_downwards(part):
    for module in (module for module in MODULES if part_of(module) == part):
        for name in imports(module):
            package, inner = name.partition(".")[0], part_of(name)
            assert package not in VENDORS or part == "providers", f"{module} imports {name}"
            assert package != "temporalio" or part in ("temporal", "cli"), f"{module} imports {name}"
            # An MCP config may name an `envFile`, whose variables go only to that server.
            may_read_dotenv = part == "cli" or module == "agency.tools.mcp.config"
            assert package != "dotenv" or may_read_dotenv, f"{module} imports {name}"
            if package == "agency" and inner != "errors":
                assert DEPTH[inner] >= DEPTH[part], f"{module} imports {name}"
                if part in ("agent", "templated", "bulk", "_turn", "tools"):
                    assert inner not in ("memory", "vectors", "wrappers", "providers"), (
                        f"{module} imports {name}"
                    )


def test_imports_form_no_cycle():
    graph = {module: set(imports(module)) & MODULES.keys() for module in MODULES}
    assert set(TopologicalSorter(graph).static_order()) == set(MODULES)


def reading_order():
    """Yield each row's files. A name with no folder is beside the one before it, or at the top."""
    text = (ROOT / "docs/architecture.md").read_text().partition("## Reading order")[2].partition("\n## ")[0]
    for row in re.findall(r"^\| (`.*?) \|", text, re.MULTILINE):
        paths = []
        for name in re.findall(r"`(.+?)`", row):
            folders = [*(paths[-1].parents if paths else ()), ROOT / "agency"]
            paths.append(next((each / name for each in folders if (each / name).exists()), None))
            assert paths[-1] is not None, f"docs/architecture.md names {name}, which does not exist"
        yield paths


def test_the_reading_order_names_real_files_and_its_core_is_about_2000_lines():
    core = [path for row in list(reading_order())[:4] for path in row]
    assert 1800 <= sum(len(path.read_text().splitlines()) for path in core) <= 2200
