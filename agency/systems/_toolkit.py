"""The tools of a system whose agents write code."""

from agency import Agent, Tool
from agency.systems._tool_text import sole_parameter
from agency.tools import Sandbox
from agency.tools.tool import as_tools


def toolkit(agent: Agent, code_tool: Tool | None, fetch: Tool | None) -> tuple[Tool, dict[str, Tool]]:
    """Return the tool that runs code, and every tool by its name."""
    web = [] if fetch is None else [fetch]
    if code_tool is None:
        code_tool = Sandbox(functions=web)
    added = as_tools([code_tool, *web])
    if sole_parameter(added[0]) is None:
        raise TypeError("code_tool must take one argument, the code, as Sandbox() and Python() do.")
    return added[0], {tool.name: tool for tool in (*as_tools(agent.config.tools), *added)}
