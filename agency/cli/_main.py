"""Choosing a command."""

import argparse
import re
from collections.abc import Sequence
from importlib.metadata import version

from agency.cli import (
    _chat,
    _eval,
    _log,
    _map,
    _micro,
    _program,
    _react,
    _society,
    _tasks,
    _undo,
    _web,
    _worker,
)
from agency.cli._log_flag import refuse_in_reach, refuse_other_uses
from agency.cli._script import run_script
from agency.cli._tools import DEFAULT_WORKSPACE

_COMMANDS = {
    "chat": _chat,
    "map": _map,
    "eval": _eval,
    "worker": _worker,
    "react": _react,
    "tasks": _tasks,
    "program": _program,
    "society": _society,
    "micro": _micro,
    "web": _web,
    "undo": _undo,
    "log": _log,
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="agency", description="Talk to language models through agents.")
    parser.add_argument("--version", action="version", version=version("agency-llm"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    return parser


def parse_arguments(words: Sequence[str] | None = None) -> argparse.Namespace:
    """Parse the command line, including a turn or an objective after a flag, which argparse leaves over."""
    parser = make_parser()
    arguments, rest = parser.parse_known_args(words)
    if arguments.command == "log" and arguments.turn is None and rest and not rest[0].startswith("-"):
        arguments.turn = rest.pop(0)
    if rest:
        end = rest.index("--") if "--" in rest else len(rest)
        has_unknown_flag = any(re.fullmatch(r"--?[a-zA-Z][\w-]*(=.*)?", word) for word in rest[:end])
        if has_unknown_flag or not isinstance(getattr(arguments, "objective", None), list):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        arguments.objective += rest[:end] + rest[end + 1 :]
    return arguments


async def run_command(arguments: argparse.Namespace) -> int:
    if getattr(arguments, "log", None) is not None:  # Before the log's file is made.
        refuse_other_uses(arguments)
        if hasattr(arguments, "workspace"):
            refuse_in_reach(arguments.log, [arguments.workspace or DEFAULT_WORKSPACE])
    status: int = await _COMMANDS[arguments.command].run(arguments)
    return status


def main() -> None:
    """Run the `agency` command."""
    arguments = parse_arguments()
    run_script(lambda: run_command(arguments))
