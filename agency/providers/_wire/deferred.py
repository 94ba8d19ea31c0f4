"""Loading found tools at their place in the messages, which leaves the cached prefix as it was.

Where a server has no means for that, found tools are sent after the other tools, and need no code here.
"""

from dataclasses import replace

from agency._calls.found_tools import is_search, names_found
from agency.client import Request, ToolSpec
from agency.providers._wire.common import gpt_version
from agency.providers._wire.target import Target

_FIRST_GPT = (5, 4)


def loads_in_place(request: Request, target: Target) -> bool:
    """Whether to try the vendor's means. A model that refuses them is asked again without them."""
    return target.native and "deferred_tools" not in target.refused and any(map(is_search, request.tools))


def gpt_loads_in_place(request: Request, target: Target) -> bool:
    """OpenAI documents these means from GPT-5.4 on. An older model might ignore them without an error."""
    return loads_in_place(request, target) and gpt_version(request.model) >= _FIRST_GPT


def split_found(request: Request) -> tuple[Request, dict[str, ToolSpec]]:
    """Return the request without the tools that its messages load, and those tools by name."""
    names = {name for message in request.messages for name in names_found(message)}
    names.discard(request.tool_choice or "")  # Only a tool of the prefix can be forced.
    if not (found := {tool.name: tool for tool in request.tools if tool.name in names}):
        return request, found
    return replace(request, tools=[tool for tool in request.tools if tool.name not in found]), found
