"""What a release promises. After adding to it, run this file to rewrite public_api.txt, and read the diff.

A line may gain an optional argument. Nothing that was released may go or change its meaning.
"""

import argparse
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

from agency import Options
from agency.cli._main import make_parser

ROOT = Path(__file__).parents[1]
PINNED = ROOT / "tests/public_api.txt"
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


def test_the_public_names_signatures_and_flags_are_as_pinned():
    assert list(public_api()) == PINNED.read_text().splitlines()


def test_every_public_name_is_in_the_api_reference():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/api/*.md"))
    listed = {name.rpartition(".")[2] for name in re.findall(r"^::: (\S+)", pages, re.MULTILINE)}
    missing = [n for n, v in exported() if v.__module__ != "agency.errors" and v.__name__ not in listed]
    assert missing == ["agency.cli.main"]


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public_api()))
