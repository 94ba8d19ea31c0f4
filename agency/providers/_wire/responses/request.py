"""Writing a Responses request."""

from agency._calls.found_tools import is_search, names_found
from agency._util.fields import without_unset
from agency.client import Request, ToolSpec
from agency.errors import RequestError
from agency.messages import Attachment, Message, data_url
from agency.providers._wire import replay
from agency.providers._wire.common import (
    EMPTY_RESULT,
    Json,
    arguments_text,
    effort_for,
    function_tools,
    hosted_tools,
    text_with_image_note,
    with_params,
)
from agency.providers._wire.deferred import gpt_loads_in_place, split_found
from agency.providers._wire.history import short_id
from agency.providers._wire.openai_caching import openai_cache_fields
from agency.providers._wire.schemas import openai_format, openai_messages
from agency.providers._wire.target import Target

_LONGEST_CALL_ID = 64
_CODE_INTERPRETER: Json = {"type": "code_interpreter", "container": {"type": "auto"}}
_HOSTED: dict[str, Json] = {"web_search": {"type": "web_search"}, "code_execution": _CODE_INTERPRETER}


def encode(request: Request, target: Target) -> Json:
    if request.params.get("background"):
        raise RequestError("params cannot have background: a call waits for its reply, and never polls.")
    request, found = as_sent(request, target)
    body = without_unset(
        model=request.model,
        input=_input(request, target, found),
        max_output_tokens=request.max_tokens,
        temperature=request.temperature,
        stream=request.sink is not None,
    )
    body["store"] = False
    if request.tools:
        body |= _tool_fields(request, target)
    if effort := effort_for(request, target):
        body["reasoning"] = {"effort": effort}
    if output_format := openai_format(request, target):
        body["text"] = {"format": {"type": "json_schema"} | output_format}
    if target.quirks.prompt_cache_key:
        body |= openai_cache_fields(body.get("input", []), request, "input_text")
    included = ["code_interpreter_call.outputs"] if _CODE_INTERPRETER in body.get("tools", ()) else []
    if target.quirks.include_reasoning and "include" not in target.refused:
        included.append("reasoning.encrypted_content")
    with_params(body, request.params)
    if included:
        body["include"] = list(dict.fromkeys([*included, *(body.get("include") or ())]))
    return body


def stops(request: Request, target: Target) -> list[str]:
    return []  # The format has none.


def as_sent(request: Request, target: Target) -> tuple[Request, dict[str, ToolSpec]]:
    """Return the request without the tools that its messages load, and those tools."""
    return split_found(request) if gpt_loads_in_place(request, target) else (request, {})


def _function(tool: ToolSpec) -> Json:
    return {
        "type": "function",
        "name": tool.name,
        "description": tool.description,
        "parameters": dict(tool.schema),
        "strict": False,
    }


def _tool_fields(request: Request, target: Target) -> Json:
    functions = [_function(tool) for tool in function_tools(request)]
    fields: Json = {"tools": functions + hosted_tools(request, target, _HOSTED)}
    if request.tool_choice in ("auto", "none", "required"):
        fields["tool_choice"] = request.tool_choice
    elif request.tool_choice:
        fields["tool_choice"] = {"type": "function", "name": request.tool_choice}
    return fields


def _input(request: Request, target: Target, found: dict[str, ToolSpec]) -> list[Json]:
    tag = replay.tag(request, target, "responses")
    outputs = {id(request.messages[at]): output for at, output in replay.bound_data(request, tag).items()}
    items: list[Json] = []
    unloaded, loading = dict(found), list[Json]()
    for message in openai_messages(request, target):
        if loading and not message.tool_call_id:  # Tools are loaded after all of a step's results.
            items.append(_additional(loading))
            loading = []
        if message.tool_call_id:
            loading += [_function(unloaded.pop(name)) for name in names_found(message) if name in unloaded]
            call_id = _call_id(message.tool_call_id, target)
            output = _parts(message) if message.attachments else message.text or EMPTY_RESULT
            items.append({"type": "function_call_output", "call_id": call_id, "output": output})
        elif message.role != "assistant":
            items.append(
                {"role": message.role, "content": _parts(message) if message.attachments else message.text}
            )
        elif not (message.provider_data or message.tool_calls or message.attachments):
            items.append({"type": "message", "role": "assistant", "content": message.text})
        else:
            original = _original_items(message, outputs.get(id(message), []), tag)
            turn = original or _rewritten_items(message, replay.data_for(message, tag) or [])
            items += [_acceptable(item, target) if "call_id" in item else item for item in turn]
    if loading:
        items.append(_additional(loading))
    return _with_namespaces(items, request, found) if any(map(is_search, request.tools)) else items


def _additional(functions: list[Json]) -> Json:
    return {"type": "additional_tools", "role": "developer", "tools": functions}


def _with_namespaces(items: list[Json], request: Request, found: dict[str, ToolSpec]) -> list[Json]:
    """OpenAI puts each loaded tool in a namespace of the tool's own name, and wants that on each call to it.

    Another model's call lacks the namespace, and a tool that was loaded may since have joined the prefix.
    """
    in_prefix = {tool.name for tool in request.tools}
    for place, item in enumerate(items):
        if item.get("type") == "function_call" and item["name"] in found:
            items[place] = item | {"namespace": item.get("namespace") or item["name"]}
        elif item.get("type") == "function_call" and item["name"] in in_prefix:
            items[place] = {name: value for name, value in item.items() if name != "namespace"}
    return items


def _original_items(message: Message, output: list[Json], tag: Json) -> list[Json]:
    """Return a turn as the server wrote it, or nothing if the server could not take it back."""
    if replay.data_for(message, tag, "stored"):  # The server has the items, and knows them by their ids.
        return [{name: item[name] for name in item if name != "attachment"} for item in output]
    items = []
    for item in output:
        if item["type"] == "reasoning" and not (item.get("encrypted_content") or item.get("content")):
            return []
        if item["type"] == "image_generation_call" and not item.keys() & {"attachment", "result"}:
            return []
        if "attachment" in item:
            item = item | {"result": message.attachments[item["attachment"]].to_dict()["data"]}
            del item["attachment"]
        items.append(item)
    return items


def _rewritten_items(message: Message, output: list[Json]) -> list[Json]:
    """Write a turn without item ids, which are only valid beside their reasoning item."""
    items: list[Json] = []
    if (text := text_with_image_note(message)).strip() or not message.tool_calls:
        items.append({"type": "message", "role": "assistant", "content": text})
        for item in output:
            items[0] |= without_unset(phase=item.get("phase"))
    namespaces = {item.get("call_id"): item.get("namespace") for item in output}
    for call in message.tool_calls:
        item = {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}
        items.append(item | without_unset(namespace=namespaces.get(call.id)))
    return items


def _acceptable(item: Json, target: Target) -> Json:
    """Return a call as a server will take it back."""
    item = item | {"call_id": _call_id(item["call_id"], target)}
    if item["type"] == "function_call" and isinstance(item.get("arguments"), str):
        item["arguments"] = arguments_text(item["arguments"])
    return item


def _call_id(call_id: str, target: Target) -> str:
    return short_id(call_id, _LONGEST_CALL_ID) if target.native else call_id


def _parts(message: Message) -> list[Json]:
    text = [{"type": "input_text", "text": message.text}] if message.text else []
    return text + [_attachment(attachment) for attachment in message.attachments]


def _attachment(attachment: Attachment) -> Json:
    if attachment.media_type == "application/pdf":
        return {"type": "input_file", "filename": "document.pdf", "file_data": data_url(attachment)}
    return {"type": "input_image", "image_url": data_url(attachment), "detail": "auto"}
