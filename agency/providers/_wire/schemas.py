"""Fitting an output schema to what a server can enforce."""

import json
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from agency.client import Request
from agency.messages import Message
from agency.providers._wire.common import Json, Target

SCHEMA_PROMPT = "Give your final answer as one JSON object, with nothing around it, that fits this schema:\n"

_NOT_STRICT = {
    "allOf",
    "not",
    "if",
    "oneOf",
    "prefixItems",
    "uniqueItems",
    "patternProperties",
    "propertyNames",
}
_STRICT_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}


def with_schema_prompt(request: Request) -> Request:
    """Say the schema in words too, for a server that ignores it or enforces it without showing the model."""
    if request.output_schema is None:
        return request
    text = SCHEMA_PROMPT + json.dumps(request.output_schema, ensure_ascii=False, separators=(",", ":"))
    at = next((i for i, m in enumerate(request.messages) if m.role != "system"), len(request.messages))
    prompt = Message("system", text, origin="provider")
    return replace(request, messages=(*request.messages[:at], prompt, *request.messages[at:]))


def may_call_tools(request: Request) -> bool:
    return bool(request.tools) and request.tool_choice != "none"


def openai_format(request: Request, target: Target) -> Json | None:
    """Return the name, schema and strictness to send in either of OpenAI's formats, if any."""
    if request.output_schema is None:
        return None
    if not target.native and may_call_tools(request):
        return None  # Such servers enforce a schema with a grammar, which leaves no way to call a tool.
    schema = deepcopy(dict(request.output_schema))
    for node in subschemas(schema):
        if is_open(node) or _NOT_STRICT & node.keys():
            return {"name": "output", "schema": dict(request.output_schema), "strict": False}
        node.pop("default", None)
        if node.get("format") not in _STRICT_FORMATS:
            node.pop("format", None)
        if "$ref" in node and len(node) > 1:  # Strict mode allows nothing beside a reference.
            node["anyOf"] = [{"$ref": node.pop("$ref")}]
        if "properties" in node:
            node["required"] = list(node["properties"])
            node["additionalProperties"] = False
    return {"name": "output", "schema": schema, "strict": True}


def is_open(node: Mapping[str, Any]) -> bool:
    """Whether a schema allows any value, or an object with keys that it does not list."""
    if node.get("type") == "object":
        return "properties" not in node or bool(node.get("additionalProperties"))
    return not node.keys() & {"type", "$ref", "anyOf", "oneOf", "allOf", "enum", "const"}


def subschemas(node: Any) -> Iterator[Json]:
    """Yield a schema and every schema inside it."""
    if not isinstance(node, dict):
        return
    yield node
    children = [node.get("items"), *node.get("properties", {}).values(), *node.get("$defs", {}).values()]
    for keyword in ("anyOf", "oneOf", "allOf", "prefixItems"):
        children += node.get(keyword, [])
    for child in children:
        yield from subschemas(child)


def is_recursive(schema: Mapping[str, Any]) -> bool:
    unresolved = {
        name: {node["$ref"].rpartition("/")[2] for node in subschemas(definition) if "$ref" in node}
        for name, definition in schema.get("$defs", {}).items()
    }
    while leaves := [name for name, uses in unresolved.items() if not uses & unresolved.keys()]:
        for name in leaves:
            del unresolved[name]
    return bool(unresolved)
