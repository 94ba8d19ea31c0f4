"""What a workspace tells a model about itself: its AGENTS.md and its skills."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from agency import Agent, Message, Tool, ToolError
from agency.cli._script import note
from agency.tools import Files, Skills

_FILE = "AGENTS.md"
_LONGEST = 32_000
_MOST_NAMED = 8
_PROMPT = f"""\
Below is the workspace's {_FILE}. Follow it, unless the user asks otherwise. Before you change a file in a \
subfolder, read any {_FILE} on the way to it: the nearest one wins.

"""
_CUT = f"\n\n[{_FILE} goes on. Read the rest there when you need it.]"


@dataclass(frozen=True)
class Project:
    """`tools` holds the tool for the skills, if there are any."""

    instructions: str | None = None
    tools: Sequence[Tool] = ()

    def add_as_system_message(self, agent: Agent) -> Agent:
        """Give the instructions to a system's agent, from which each of its roles is forked."""
        if self.instructions is None:
            return agent
        messages = [*agent.messages, Message("system", self.instructions)]
        return agent.fork(messages=messages, conversation=agent.config.conversation)

    def add_as_tool_instructions(self, tools: Sequence[Tool]) -> list[Tool]:
        """Give the instructions to one of the tools, for a conversation that is stored.

        A tool's instructions reach each request but never the history, so no outdated copy stays there.
        """
        carrier = next((tool for tool in reversed(tools) if not tool.deferred), None)
        if self.instructions is None or carrier is None:
            return list(tools)
        text = "\n\n".join(filter(None, (carrier.instructions, self.instructions)))
        return [replace(tool, instructions=text) if tool is carrier else tool for tool in tools]


def read_project(workspace: str | Path, *, with_skills: bool) -> Project:
    """Read a workspace as a model could, and say what was found."""
    found, instructions, tools = [], None, []
    if text := _read_agents_file(Path(workspace).expanduser()):
        is_cut = len(text) > _LONGEST
        found.append(f"the first {_LONGEST:,} characters of {_FILE}" if is_cut else _FILE)
        instructions = _PROMPT + text[:_LONGEST] + _CUT * is_cut
    if with_skills and (names := (skills := Skills(workspace=workspace)).names):
        shown = ", ".join(names[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED)
        found.append(f"{len(names)} skill{'s' * (len(names) > 1)} ({shown})")
        tools.append(skills)
    if found:
        note(f"Loaded {' and '.join(found)}.")
    return Project(instructions, tools)


def _read_agents_file(workspace: Path) -> str:
    if not os.path.lexists(workspace / _FILE):
        return ""
    try:
        return Files(workspace).read(_FILE).strip()  # The file may be a link that a model has made.
    except ToolError as error:
        note(f"warning: {_FILE} was not loaded. {error}")
        return ""
