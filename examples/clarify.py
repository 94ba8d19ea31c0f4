"""A graph program that asks questions until a request is clear, and then answers it."""

import argparse
import sys
from pathlib import Path

from agency import Agent, Retrying
from agency.cli import TerminalView, open_model, run_script, show
from agency.systems import Interpreter, Programs


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objective", nargs="?", default="What should I cook tonight?")
    parser.add_argument("--model", help="provider:model")
    arguments = parser.parse_args()

    interpreter = Interpreter(
        Agent("helper", client=Retrying(open_model(arguments.model)), max_tokens=200),
        Programs.load(Path(__file__).with_name("programs")),
        # Outside a terminal, the model plays the user.
        ask_user=(lambda question: input("> ")) if sys.stdin.isatty() else None,
        context_chars=1200,
        max_steps=14,
        on_event=TerminalView(),
    )
    outcome = await interpreter.run(arguments.objective)
    show(f"{outcome.trace}\n")


if __name__ == "__main__":
    run_script(main)
