"""What the model is told about tools at one step. It follows from the options and the messages alone."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from agency._calls.found_tools import FOUND, names_found, runners_up_of, text_for_request
from agency._calls.scope import current_scope
from agency._turn.teams.inside import RunningCall
from agency.client import HostedTool
from agency.config import Config, RunnableTool
from agency.messages import Message, is_instruction
from agency.tools._long_results import READER_PROMPT, read_part
from agency.tools.search import ToolSearch
from agency.tools.tool import BuiltInTool, Tool

INSTRUCTIONS = "tools"  # The origin of the system message that holds the tools' instructions.

Tools = Sequence[RunnableTool | HostedTool]

_SEARCH_BY_WORDS = ToolSearch()


def offered_tools(config: Config, messages: Sequence[Message]) -> Tools:
    """Return the tools of a request with these messages, but for those found. Most often: `config.tools`."""
    tools = config.tools
    if tools and [t for t in tools if isinstance(t, Tool) and (t.deferred or isinstance(t, ToolSearch))]:
        tools = _with_search(config)
    if tools and _needs_reader(config, messages):
        return (*tools, _reader(_free_name("read_result", config.tools)))
    return tools


def callable_tools(config: Config, messages: Sequence[Message]) -> Tools:
    """Return the tools whose calls are run. A deferred tool need not have been found, or still be in view."""
    return [*offered_tools(config, messages), *_deferred(config).values()]


def with_found_tools(config: Config, tools: Tools, messages: list[Message]) -> tuple[Tools, list[Message]]:
    """Move the definitions that searches have found from the messages to the end of the tools."""
    if not (searches := [place for place, message in enumerate(messages) if message.origin == FOUND]):
        return tools, messages
    deferred, found, messages = _deferred(config), dict[str, Tool](), list(messages)
    for place in searches:
        # A tool may be gone since it was found, or belong to an agent that is no longer in charge.
        names = tuple(name for name in names_found(messages[place]) if name in deferred)
        runners_up = tuple(name for name in runners_up_of(messages[place]) if name in deferred)
        found |= {name: deferred[name] for name in names}
        messages[place] = _search_result(messages[place].tool_call_id, names, runners_up)
    return (*tools, *found.values()), messages


@lru_cache(1024)  # Each step gets the same message, whose tokens have been counted.
def _search_result(call_id: str | None, names: tuple[str, ...], runners_up: tuple[str, ...]) -> Message:
    return Message("tool", text_for_request(names, runners_up), tool_call_id=call_id, origin=FOUND)


def _deferred(config: Config) -> dict[str, Tool]:
    """Return the deferred tools by name.

    A server can force only a tool that it is sent. A memory keeps a person's answer only if it sees the tool.
    """
    marked = [tool for tool in config.tools if isinstance(tool, Tool) and tool.deferred]
    return {t.name: t for t in marked if t.name != config.tool_choice and not t._asks_a_person}  # noqa: SLF001


def _with_search(config: Config) -> Tools:
    """Return the tools with one search in place of those that are deferred."""
    deferred = _deferred(config)
    search = next((tool for tool in config.tools if isinstance(tool, ToolSearch)), _SEARCH_BY_WORDS)
    others = [tool for tool in config.tools if tool is not search]
    name = _free_name(search.name, others)
    plain = [tool for tool in others if tool.name not in deferred]
    return (*plain, search._over([*deferred.values()], name)) if deferred else tuple(plain)  # noqa: SLF001


def _free_name(name: str, tools: Tools) -> str:
    while any(tool.name == name for tool in tools):
        name += "_"
    return name


def with_instructions(config: Config, messages: list[Message]) -> list[Message]:
    """Return the messages with the tools' instructions, after the application's own system messages."""
    texts = [tool.instructions for tool in config.tools if isinstance(tool, Tool) and tool.instructions]
    if not texts:
        return messages
    place = next((index for index, m in enumerate(messages) if not is_instruction(m)), len(messages))
    return [*messages[:place], _system_message(*dict.fromkeys(texts)), *messages[place:]]


@lru_cache(64)  # Each step gets the same message, whose tokens have been counted.
def _system_message(*texts: str) -> Message:
    return Message("system", "\n\n".join(texts), origin=INSTRUCTIONS)


def _needs_reader(config: Config, messages: Sequence[Message]) -> bool:
    """Adding the reader loses the cached prefix, so an agent that expects long results starts with it."""
    expects_long = [tool for tool in config.tools if isinstance(tool, Tool) and tool._has_long_results]  # noqa: SLF001
    return bool(expects_long or [m for m in messages if m.agent_data and "whole" in m.agent_data])


@lru_cache(8)  # Each step gets the same tool, whose tokens have been counted.
def _reader(name: str) -> Tool:
    return replace(_READ_RESULT, name=name)


async def _read_result(id: str, offset: int = 0, find: str = "") -> str:
    call = current_scope().caller
    assert isinstance(call, RunningCall)
    return read_part(call.turn.state.messages, id, int(offset), find)


_READ_RESULT = BuiltInTool(
    name="read_result",
    description=READER_PROMPT,
    schema={
        "type": "object",
        "properties": {
            "id": {"type": "string"},
            "offset": {"type": "integer", "minimum": 0},
            "find": {"type": "string"},
        },
        "required": ["id"],
        "additionalProperties": False,
    },
    run=_read_result,
    timeout=None,
    max_chars=sys.maxsize,
)
