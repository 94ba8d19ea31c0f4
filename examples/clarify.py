"""A graph program that asks questions until a request is clear, and then answers it."""

import argparse
import sys
from pathlib import Path

from agency import Agent
from agency.cli import TerminalView, open_model, run_script, show
from agency.systems import Interpreter, Programs


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objective", nargs="?", default="What should I cook tonight?")
    parser.add_argument("--model", help="provider:model")
    arguments = parser.parse_args()

    client = open_model(arguments.model)
    customer = Agent("customer", client=client, max_tokens=60, accept_cut=True)

    async def ask_user(question: str) -> str:
        if sys.stdin.isatty():
            return input("> ")
        # This program only talks, so outside a terminal a model may safely stand in for the person.
        customer.listen(f"You asked: {arguments.objective}\nAnswer briefly, inventing any detail: {question}")
        return await customer.respond()

    interpreter = Interpreter(
        Agent("helper", client=client, max_tokens=200, accept_cut=True),  # The tiny default model rambles.
        Programs.load(Path(__file__).with_name("programs")),
        ask_user=ask_user,
        context_chars=1200,
        max_steps=14,
        on_event=TerminalView(),
    )
    outcome = await interpreter.run(arguments.objective)
    show(f"{outcome.trace}\n")


if __name__ == "__main__":
    run_script(main)
