"""`Tool`, and the ready-made tools."""

from agency.tools.browser import Browser
from agency.tools.fetch import Fetch
from agency.tools.files import Files
from agency.tools.host import Bash, Python
from agency.tools.hosted import CodeExecution, WebSearch
from agency.tools.human import Human
from agency.tools.mcp import mcp_tools
from agency.tools.sandbox import Sandbox
from agency.tools.tool import Tool

__all__ = [
    "Bash",
    "Browser",
    "CodeExecution",
    "Fetch",
    "Files",
    "Human",
    "Python",
    "Sandbox",
    "Tool",
    "WebSearch",
    "mcp_tools",
]
