"""Tools for a model that writes their input as one text."""

import json
import re
import textwrap
from collections.abc import Iterable
from typing import Any

from agency import Tool, ToolSpec
from agency._schemas.checker import SchemaChecker
from agency._schemas.loose_json import parse_loosely

_PLAIN_TYPES = ("string", "integer", "number", "boolean", "null")
FENCED = re.compile(r"\s*```(?:[\w+-]*[ \t]*\n)?(.*?)\n?[ \t]*```(?:\s*|[ \t]*\n.*)", re.DOTALL)


def unfenced(given: str) -> str:
    if fenced := FENCED.fullmatch(given):
        given = fenced[1]
    return textwrap.dedent(given).strip("\n").rstrip()


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def sole_parameter(tool: ToolSpec) -> str | None:
    """The parameter that plain text stands for, if the tool needs no other."""
    names = tool.schema.get("required") or list(tool.schema.get("properties", ()))
    return str(names[0]) if len(names) == 1 else None


def describe_input(tool: ToolSpec) -> str:
    properties = tool.schema.get("properties", {})
    if not properties:
        return "nothing"
    # A command is much easier to write without JSON's quoting, so its optional timeout is not mentioned.
    name = sole_parameter(tool)
    if name and properties.keys() <= {name, "timeout"} and properties[name].get("type") == "string":
        return f"the {name}, as plain text"
    if all(map(_is_plain, properties.values())):  # A small model would copy from a schema's JSON.
        required = tool.schema.get("required", ())
        fields = [_describe_field(name, field, name in required) for name, field in properties.items()]
        return f"a JSON object with the fields {'; '.join(fields)}"
    return f"a JSON object that fits {json.dumps(tool.schema, ensure_ascii=False, separators=(',', ':'))}"


def _is_plain(field: object) -> bool:
    """Whether words can say all that a field's schema does: it is one value, perhaps null, with no bounds."""
    if not isinstance(field, dict) or not field.keys() <= {"type", "anyOf", "enum", "default", "description"}:
        return False
    options = field.get("anyOf", [{"type": field.get("type")}])
    return all(option in [{"type": name} for name in _PLAIN_TYPES] for option in options)


def _describe_field(name: str, field: dict[str, Any], is_required: bool) -> str:
    values = [json.dumps(value, ensure_ascii=False) for value in field.get("enum", ())]
    types = [option["type"] for option in field.get("anyOf", [field])]
    notes = [" or ".join(values or types)]
    if not is_required:
        default = field.get("default")
        notes.append("optional" if default is None else f"default {json.dumps(default, ensure_ascii=False)}")
    about = field.get("description", "").strip().removesuffix(".")
    return f"{name} ({', '.join(notes)})" + (f": {about}" if about else "")


def describe(tools: Iterable[ToolSpec]) -> list[str]:
    """Return a text for each tool. Instructions that several tools share follow the first of them."""
    texts, given = [], set()
    for tool in tools:
        text = f"{tool.name}: {tool.description} Its input is {describe_input(tool)}."
        if isinstance(tool, Tool) and tool.instructions and tool.instructions not in given:
            given.add(tool.instructions)
            text += "\n" + textwrap.indent(tool.instructions, "  ")
        texts.append(text)
    return texts


def needs_fields(tool: ToolSpec, given: str) -> bool:
    """Whether the input for a tool with several arguments lacks a required argument, or is not an object."""
    if len(tool.schema.get("properties", ())) < 2:
        return False
    value = parse_loosely(given)
    if isinstance(value, dict) and all(name in value for name in tool.schema.get("required", ())):
        return False
    arguments = _json_or_text(as_arguments(tool, given))
    return not isinstance(arguments, dict) or bool(SchemaChecker(tool.schema).problems(arguments))


def as_arguments(tool: ToolSpec, given: str) -> str:
    """Turn an action's input into the JSON of the tool's arguments."""
    properties = tool.schema.get("properties", {})
    name = sole_parameter(tool)
    value = _json_or_text(given)
    if isinstance(value, dict) and (name is None or name in value):
        return given
    literal = parse_loosely(given)
    if properties and isinstance(literal, dict) and (name is None or name in literal):
        return json.dumps(literal, ensure_ascii=False)
    if name is None:
        return given if properties and given else "{}"
    wants_text = properties.get(name, {}).get("type") == "string"
    return json.dumps(
        {name: given if wants_text and not isinstance(value, str) else value}, ensure_ascii=False
    )
