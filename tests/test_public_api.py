"""What a release promises. After a change to it, run this file to rewrite public_api.txt, and read the diff.

A name or an argument that goes, or a default that changes, needs its upgrade step in docs/changelog.md.
"""

import argparse
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

from agency import Options
from agency.cli._main import make_parser
from agency.cli._options import add_model_arguments
from agency.cli._tools import add_tool_arguments

ROOT = Path(__file__).parents[1]
PINNED = ROOT / "tests/public_api.txt"
MODULES = [
    "agency",
    *(
        f"agency.{name}"
        for name in [
            "providers",
            "tools",
            "vectors",
            "systems",
            "testing",
            "cli",
            "serving",
            "temporal",
            "tables",
            "evals",
        ]
    ),
]
SYSTEMS = ["react", "tasks", "programs", "society", "microagents"]
FLAG_GROUPS = {"[model]": add_model_arguments, "[tools]": lambda parser: add_tool_arguments(parser, "")}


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


def commands(name, parser):
    """Yield the name and the flags of each command, with those of its subcommands."""
    flags = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from commands(f"{name} {command}", inner)
        elif action.dest != "help":
            flags.append("|".join(action.option_strings) or action.dest.upper())
    if flags:
        yield name, " ".join(flags)


def command_lines():
    """Yield each shared group of flags once, and then each command with the groups' names in their place."""
    groups = {}
    for name, add_flags in FLAG_GROUPS.items():
        add_flags(parser := argparse.ArgumentParser())
        [(_, groups[name])] = commands(name, parser)
        yield f"{name} {groups[name]}"
    for command, flags in commands("$ agency", make_parser()):
        for name, shared in groups.items():
            flags = flags.replace(shared, name)
        yield f"{command} {flags}"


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
    yield from command_lines()


def test_the_public_names_signatures_and_flags_are_as_pinned():
    assert list(public_api()) == PINNED.read_text().splitlines()


def test_every_public_name_is_in_the_api_reference():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/api/*.md"))
    listed = {name.rpartition(".")[2] for name in re.findall(r"^::: (\S+)", pages, re.MULTILINE)}
    missing = [n for n, v in exported() if v.__module__ != "agency.errors" and v.__name__ not in listed]
    assert missing == ["agency.cli.main"]


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public_api()))
