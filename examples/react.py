"""ReAct answers a question with a tool, on any model: this one needs no tool calling."""

import argparse

from agency import Agent, TokenBufferMemory
from agency.cli import TerminalView, open_model, run_script, show
from agency.providers import Local
from agency.systems import ReAct

SHELVES = {"apples": 42, "pears": 7, "plums": 0}


def stock() -> str:
    """Look up how many of each fruit the shop has."""
    return "The shop has " + ", ".join(f"{count} {fruit}" for fruit, count in SHELVES.items()) + "."


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="How many apples does the shop have?")
    parser.add_argument("--model", help="provider:model")
    arguments = parser.parse_args()

    provider = open_model(arguments.model)
    agent = Agent(
        "clerk",
        client=provider,
        max_tokens=500 if isinstance(provider, Local) else None,  # A tiny model may never stop by itself.
        temperature=0 if isinstance(provider, Local) else None,
        memory=TokenBufferMemory(800),
        tool_choice="required",  # Look before answering.
    )
    with TerminalView() as view:
        outcome = await ReAct(agent, [stock], structured=True, max_steps=4, on_event=view).run(
            arguments.question
        )
    show(f"{outcome.answer or 'No answer.'} ({outcome.stop})\n")


if __name__ == "__main__":
    run_script(main)
