"""An agent calls Python functions and returns a typed value."""

import argparse
from dataclasses import dataclass
from datetime import date
from typing import Literal

from agency import Agent
from agency.cli import TerminalView, open_model, run_script, show
from agency.providers import Local
from agency.systems import ReAct

QUESTION = "On what day of the week was 1969-07-20?"


@dataclass
class Answer:
    weekday: Literal["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]


def weekday(day: date) -> str:
    """Tell the day of the week of a date.

    Args:
        day: The date, such as 2001-12-31.
    """
    return day.strftime("%A")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="provider:model")
    provider = open_model(parser.parse_args().model)

    agent = Agent("calendar", client=provider, tools=[weekday], on_event=TerminalView())
    agent.listen(QUESTION)
    if isinstance(provider, Local):
        # The tiny default model has no tool calling. ReAct gives it some, and it then fills in the value.
        blank = agent.fork(messages=(), max_tokens=300, temperature=0, tool_choice="required")
        outcome = await ReAct(blank, structured=True, max_steps=1).run(QUESTION)
        found = [event.text for event in outcome.events if event.kind == "tool_end"]
        agent.listen(f"The calendar says: {' '.join(found)}")
        agent = agent.fork(tools=None)
    show(f"{await agent.respond(output=Answer)}\n")


if __name__ == "__main__":
    run_script(main)
