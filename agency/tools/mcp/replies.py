"""Repairing an MCP server's replies, since the SDK refuses a whole reply for one flaw."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from mcp.types.methods import validate_server_result

from agency.tools._results import as_text

logger = logging.getLogger(__name__)

_STRICTEST_PROTOCOL = "2025-11-25"  # Later versions ask less of an input schema.
_FIELDS_OF_A_RESULT = {"resultType", "content", "structuredContent", "isError", "_meta"}


async def repair_reply(message: Any, send: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
    """Send a message, and repair the reply before the SDK reads it. This is middleware for the SDK."""
    reply = await send(message)
    if message.method == "tools/call":
        return _repair_result(reply)
    if message.method != "tools/list":
        return reply
    entries, usable = reply.get("tools") or [], []
    if not isinstance(entries, list):
        raise ValueError(f"Its tools are not a list: {as_text(entries):.200}")
    for entry in entries:
        try:
            schema = entry.get("inputSchema") or {}
            hints = entry.get("annotations")
            is_read_only = isinstance(hints, dict) and hints.get("readOnlyHint") is True
            meta = entry.get("_meta")
            always_load = isinstance(meta, dict) and meta.get("anthropic/alwaysLoad") is True
            tool = {  # The other fields are not used, so a flaw in them does no harm.
                "name": entry.get("name"),
                "description": entry.get("description"),
                "inputSchema": schema | {"type": schema.get("type", "object")},
                "annotations": {"readOnlyHint": is_read_only},
                "_meta": {"alwaysLoad": always_load},
            }
            validate_server_result("tools/list", _STRICTEST_PROTOCOL, {"tools": [tool]})
        except (AttributeError, TypeError, ValueError) as error:
            logger.warning("An MCP tool is left out, as it is malformed: %.200r\n%s", entry, error)
        else:
            usable.append(tool)
    return reply | {"tools": usable}


def _repair_result(reply: dict[str, Any]) -> dict[str, Any]:
    """Turn each part that the protocol does not allow into its JSON text. Raise if this is no result."""

    def valid(part: Any) -> Any:
        try:
            validate_server_result("tools/call", _STRICTEST_PROTOCOL, {"content": [part]})
        except ValueError:
            return {"type": "text", "text": as_text(part)}
        return part

    if reply.get("resultType") == "input_required":
        # The SDK goes on with the call. Any `content` would make the reply pass for a finished result.
        return {key: value for key, value in reply.items() if key != "content"}
    content, data = reply.get("content"), reply.get("structuredContent")
    is_something_else = content is None and data is None and reply.keys() - _FIELDS_OF_A_RESULT
    if is_something_else or reply.get("resultType") not in (None, "complete"):
        raise ValueError(f"Its reply is not a finished result: {as_text(reply)}")
    content = content or []
    return reply | {
        "resultType": "complete",
        "isError": reply.get("isError") or False,
        "content": [valid(part) for part in (content if isinstance(content, list) else [content])],
        "structuredContent": data if data is None or isinstance(data, dict) else {"result": data},
    }
