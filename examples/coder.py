"""A coding agent: it searches, reads and edits a project's files, and runs its tests in a confined shell."""

import argparse
import sys
from contextlib import suppress

from agency import Agent, CompactingMemory, ToolError
from agency.cli import TerminalView, open_model, run_script, show
from agency.tools import Bash, Files, Skills

RULES = "You are a careful programmer. Find the cause first, make a small edit, and then run the tests."


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="the project, whose files it changes with no copy kept")
    parser.add_argument("task")
    parser.add_argument("--model", help="provider:model")
    arguments = parser.parse_args()

    files = Files(arguments.folder)
    try:
        shell = Bash(workspace=arguments.folder)
    except OSError:  # As on macOS.
        sys.exit(
            "A confined shell needs Linux and a working bubblewrap. For a coding agent that asks you before "
            "each command, run: agency chat --workspace FOLDER --real-machine"
        )
    agent = Agent(
        "coder",
        client=open_model(arguments.model),
        tools=[files, shell, Skills(workspace=arguments.folder)],
        memory=CompactingMemory(100_000),
        max_steps=100,
        on_event=TerminalView(),
    )
    agent.system(RULES)
    with suppress(ToolError):  # Not every project has one.
        agent.system(files.read("AGENTS.md"))
    agent.listen(arguments.task)
    show(f"{await agent.respond()}\n")


if __name__ == "__main__":
    run_script(main)
