"""Choosing a command."""

import argparse
from importlib.metadata import version

from agency.cli import _chat, _map, _micro, _program, _react, _society, _tasks, _web, _worker
from agency.cli._script import run_script

_COMMANDS = {
    "chat": _chat,
    "map": _map,
    "worker": _worker,
    "react": _react,
    "tasks": _tasks,
    "program": _program,
    "society": _society,
    "micro": _micro,
    "web": _web,
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="agency", description="Talk to language models through agents.")
    parser.add_argument("--version", action="version", version=version("agency-llm"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    return parser


def main() -> None:
    """Run the `agency` command."""
    arguments = make_parser().parse_args()
    run_script(lambda: _COMMANDS[arguments.command].run(arguments))
