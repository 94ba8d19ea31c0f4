"""What a release promises. After adding to it, run this file to rewrite public_api.txt, and read the diff.

A line may gain an optional argument. Nothing that was released may go or change its meaning, so the rewrite
refuses to drop anything. The list of release 0.1.0 is kept apart, and is never rewritten.
"""

import argparse
import ast
import dataclasses
import dis
import importlib
import inspect
import re
import sys
from pathlib import Path

import pytest

from agency import Options
from agency.cli._main import make_parser

ROOT = Path(__file__).parents[1]
PINNED = ROOT / "tests/public_api.txt"
RELEASED = ROOT / "tests/stored/0.2/public_api_0.1.0.txt"
# Each of these gave wrong results, which docs/changelog.md describes.
CORRECTED_DEFAULTS = [
    "agency.systems.Interpreter: history=5 has changed",
    "agency.systems.Microagents: reuse_score=0.8 has changed",
    "agency.systems.TaskLoop: duplicate_score=0.9 has changed",
]
MODULES = [
    "agency",
    *(
        f"agency.{name}"
        for name in ["providers", "tools", "vectors", "systems", "testing", "cli", "temporal"]
    ),
]
SYSTEMS = ["react", "tasks", "programs", "society", "microagents"]


def exported():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def signature(function):
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        plain = isinstance(default, int | float | str | tuple | None) and len(repr(default)) < 40
        if default is not parameter.empty and not plain:
            default = ...
        if parameter.name != "self" and not parameter.name.startswith("_"):
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...") + (
        " async" * inspect.iscoroutinefunction(function)
    )


def members(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("agency")]
    bases = [base.__name__ for base in ours[1:] if any(base is value for _, value in exported())]
    init = cls.__init__
    made = signature(init) if getattr(init, "__module__", "").startswith("agency") else ""
    yield f"{name}{made}" + "".join(f" < {base}" for base in bases)
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    own = {member for base in ours if base.__name__ not in bases for member in vars(base)}
    for member in sorted(own - fields):
        if not member.startswith("_"):
            value = getattr(cls, member)
            yield f"{name}.{member}" + (signature(value) if callable(value) else "")


def attributes():
    """Yield what the constructors set. Many are for our own use, so only a release's list pins any."""
    for name, value in exported():
        for base in value.__mro__ if inspect.isclass(value) else ():
            if inspect.isfunction(init := vars(base).get("__init__")):
                steps = dis.get_instructions(init)
                yield from (f"{name}.{step.argval}" for step in steps if step.opname == "STORE_ATTR")


def flags(name, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from flags(f"{name} {command}", inner)
        elif action.dest != "help":
            yield f"{name} {' '.join(action.option_strings) or action.dest.upper()}"


def public_api():
    for name, value in exported():
        if value is Options:
            yield from (f"{name}[{option!r}]" for option in Options.__annotations__)
        elif inspect.isclass(value):
            yield from members(name, value)
        else:
            yield name + signature(value)
    for system in SYSTEMS:
        prompts = importlib.import_module(f"agency.systems.{system}").PROMPTS
        yield from (f"agency.systems.{system}.PROMPTS[{key!r}]" for key in prompts)
    yield from flags("$ agency", make_parser())


def by_name(lines):
    """Return what follows each name. Each spelling of a flag is a name."""
    found = {}
    for line in lines:
        if line.startswith("$"):
            command, *spellings = re.split(r" (?=-)", line)
            found |= dict.fromkeys([f"{command} {spelling}" for spelling in spellings] or [command], "")
        else:
            name, rest = re.fullmatch(r"([^( ]+)(.*)", line).groups()
            found[name] = rest
    return found


def parameters(text):
    """Return each one's position, or None if it has none, and its default, or None if it has none."""
    spec = ast.parse(f"def f{text[: text.rfind(')') + 1] or '()'}: ...").body[0].args
    ordered = spec.posonlyargs + spec.args
    defaults = [None] * (len(ordered) - len(spec.defaults)) + spec.defaults + spec.kw_defaults
    found = {
        each.arg: (ordered.index(each) if each in ordered else None, default and ast.unparse(default))
        for each, default in zip(ordered + spec.kwonlyargs, defaults, strict=True)
    }
    return found | {stars: (None, "") for stars, each in [("*", spec.vararg), ("**", spec.kwarg)] if each}


def breaks(promised, offered):
    """Say how a program that was written against the first lines could fail against the second."""
    offered = by_name(offered)
    for name, before in by_name(promised).items():
        if (after := offered.get(name)) is None:
            yield f"{name} is gone"
            continue
        was, now = (set(text.rpartition(")")[2].split()) for text in (before, after))
        if was - now or "async" in now - was:
            yield f"{name}: its bases or its being async have changed"
        old, new = parameters(before), parameters(after)
        for key, (position, default) in old.items():
            if key not in new:
                yield f"{name}: {key} is gone"
            elif position not in (None, new[key][0]):
                yield f"{name}: {key} has moved"
            elif default not in (None, new[key][1]):
                yield f"{name}: {key}={default} has changed"
        yield from (f"{name}: {key} is required" for key in new if key not in old and new[key][1] is None)


def test_all_that_release_0_1_offered_is_still_there():
    offered = [*attributes(), *public_api()]
    assert list(breaks(RELEASED.read_text().splitlines(), offered)) == CORRECTED_DEFAULTS


@pytest.mark.parametrize(
    ("before", "after", "is_break"),
    [
        ("a.f(x)", "a.g(x)", True),
        ("a.f(x, *, y=1)", "a.f(x)", True),
        ("a.f(x, **more)", "a.f(x)", True),
        ("a.f(x, y)", "a.f(y, x)", True),
        ("a.f(x=1)", "a.f(*, x=1)", True),
        ("a.f(x=1)", "a.f(x=2)", True),
        ("a.f(x=1)", "a.f(x)", True),
        ("a.f(x)", "a.f(x, *, y)", True),
        ("a.f(x)", "a.f(x) async", True),
        ("a.E < Base", "a.E", True),
        ("$ agency map --rpm -r", "$ agency map --rpm", True),
        ("$ agency map INPUT", "$ agency map --input", True),
        ("a.f(x, *, y=1) async", "a.f(x=0, y=1, *, z=None, **more) async", False),
        ("$ agency map --rpm", "$ agency map --requests-per-minute --rpm", False),
    ],
)
def test_a_break_is_told_from_an_addition(before, after, is_break):
    assert any(breaks([before], [after])) == is_break


def test_the_public_names_signatures_and_flags_are_as_pinned():
    assert list(public_api()) == PINNED.read_text().splitlines()


def test_every_public_name_is_in_the_api_reference():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/api/*.md"))
    listed = {name.rpartition(".")[2] for name in re.findall(r"^::: (\S+)", pages, re.MULTILINE)}
    missing = [n for n, v in exported() if v.__module__ != "agency.errors" and v.__name__ not in listed]
    assert missing == ["agency.cli.main"]


if __name__ == "__main__":
    if lost := "\n".join(breaks(PINNED.read_text().splitlines(), public_api())):
        sys.exit(f"{lost}\nIf that was never released, change its line in {PINNED.name} by hand.")
    PINNED.write_text("".join(f"{line}\n" for line in public_api()))
