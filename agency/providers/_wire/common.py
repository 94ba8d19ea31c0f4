"""What the formats share in writing a request, and in reading the optional fields of a reply."""

import json
import re
from collections.abc import Mapping
from typing import Any

import pydantic_core

from agency._schemas.loose_json import parse_arguments
from agency._util.nesting import is_text_too_deep
from agency.client import Effort, HostedTool, Request, ToolSpec
from agency.errors import RequestError
from agency.messages import Message
from agency.providers._wire.target import Target

Json = dict[str, Any]

EMPTY_RESULT = "(no output)"
IMAGE_NOTE = "(An image was shown here.)"

_GPT_VERSION = re.compile(r"\bgpt-(\d)(?:\.(\d+))?\b")  # Azure's "gpt-35" is no version 35.


def function_tools(request: Request) -> list[ToolSpec]:
    return [tool for tool in request.tools if not isinstance(tool, HostedTool)]


def hosted_tools(request: Request, target: Target, forms: Mapping[str, Json | None]) -> list[Json]:
    """Return the format's form of each tool that the vendor is to run."""
    found = []
    for tool in request.tools:
        if isinstance(tool, HostedTool):
            if (form := forms.get(tool.name)) is None:
                raise RequestError(
                    f"{target.endpoint} has no {tool.name.replace('_', ' ')} of its own in this API. Use "
                    "another provider or api=, or a tool that runs here, such as Fetch() or Sandbox()."
                )
            found.append(form)
    return found


def effort_for(request: Request, target: Target) -> Effort | None:
    """Return the effort to send. A model that has refused "none" is asked for "low"."""
    return "low" if request.effort == "none" and "effort_none" in target.refused else request.effort


def has_field(value: Any, name: str) -> bool:
    """Whether a JSON value has a field of this name, at any depth."""
    if isinstance(value, dict):
        return name in value or any(has_field(inner, name) for inner in value.values())
    return isinstance(value, list) and any(has_field(inner, name) for inner in value)


def text_with_image_note(message: Message) -> str:
    """Return an assistant's text, for a format that takes no images from the assistant."""
    if message.attachments and message.role == "assistant":
        return f"{message.text}\n\n{IMAGE_NOTE}".lstrip()
    return message.text


def with_params(body: Json, params: Mapping[str, Any]) -> Json:
    """Add the user's fields. An object is merged into an existing object, and `tools` are appended."""
    for name, value in params.items():
        if isinstance(value, dict) and isinstance(body.get(name), dict):
            body[name] = body[name] | value
        elif name == "tools" and isinstance(value, list):
            body[name] = body.get(name, []) + value
        else:
            body[name] = value
    return body


def arguments_object(arguments: str) -> Json:
    """Return a call's arguments as the object that servers require, whatever the model wrote."""
    value = _parsed(arguments or "{}")
    if not isinstance(value, dict):  # Loose JSON, such as a Python dict, is sent as the tool read it.
        value = _parsed(json.dumps(parse_arguments(arguments)))
    return value if isinstance(value, dict) else {"invalid_arguments": arguments}


def arguments_text(arguments: str) -> str:
    """Like `arguments_object`, as JSON text. Valid arguments go back exactly as they were written."""
    if isinstance(_parsed(arguments), dict):
        return arguments
    return json.dumps(arguments_object(arguments), ensure_ascii=False)


def _parsed(text: str) -> Any:
    if is_text_too_deep(text):
        return None
    try:  # Unlike `json`, this refuses NaN and lone surrogates, as servers do.
        return pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError:
        return None


def gpt_version(model: str | None) -> tuple[int, int]:
    """Return the version in the name of a GPT model, such as (5, 4), or (0, 0) for any other name."""
    found = _GPT_VERSION.search(model or "")
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)


def object_in(fields: Json, name: str) -> Json:
    """Return an optional object. A reply that was paid for is not lost because its usage is odd."""
    value = fields.get(name)
    return value if isinstance(value, dict) else {}


def objects_in(fields: Json, name: str) -> list[Json]:
    """Like `object_in`, for an optional list of objects."""
    values = fields.get(name)
    return [value for value in values if isinstance(value, dict)] if isinstance(values, list) else []


def text_in(fields: Json, *names: str) -> str:
    """Return the first of these optional fields that holds a text."""
    return next((fields[name] for name in names if fields.get(name) and isinstance(fields[name], str)), "")


def to_json(body: Json | str) -> bytes:
    try:
        return pydantic_core.to_json(body)
    except pydantic_core.PydanticSerializationError as error:
        raise RequestError(f"The request's params must be JSON values: {error}.") from None
