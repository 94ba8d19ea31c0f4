"""A real MCP server, over stdio."""

import os

from mcp.server import MCPServer

server = MCPServer("test", log_level="CRITICAL")


@server.tool(name="math.add")
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def fail() -> str:
    raise ValueError("no")


@server.tool()
def about() -> str:
    return f"{os.getpid()} {os.environ.get('GIVEN')} {os.environ.get('OPENAI_API_KEY')}"


@server.tool()
def die() -> str:
    os._exit(1)


if __name__ == "__main__":
    server.run()
