"""Writing a Chat Completions request."""

import re
from dataclasses import replace

from agency._util.fields import without_unset
from agency._util.text import digest
from agency.client import Request, ToolSpec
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
from agency.providers._wire.history import short_id
from agency.providers._wire.openai_caching import claude_forecast, mark_for_claude, openai_cache_fields
from agency.providers._wire.schemas import openai_format, openai_messages
from agency.providers._wire.target import Target
from agency.providers._wire.tool_files import with_files_after_results

_MOST_STOPS = 4
_LONGEST_CALL_ID = 40
_NINE_CHARACTERS = re.compile(r"[a-zA-Z0-9]{9}")


def encode(request: Request, target: Target) -> Json:
    body = without_unset(
        model=request.model,
        messages=_messages(request, target),
        temperature=request.temperature,
        stop=stops(request, target),
    )
    if request.tools:
        body |= _tool_fields(request, target)
    if request.max_tokens is not None:
        # OpenAI's newer models refuse the old name, and many other servers ignore the new one.
        is_new = target.native or "old_limit_name" in target.refused
        body["max_completion_tokens" if is_new else "max_tokens"] = request.max_tokens
    if effort := effort_for(request, target):
        body |= target.quirks.effort(effort)
    if output_format := openai_format(request, target):
        body["response_format"] = {"type": "json_schema", "json_schema": output_format}
    if target.quirks.prompt_cache_key:
        body |= openai_cache_fields(body["messages"], request, "text")
    elif (forecast := claude_forecast(request, target)) is not None:
        mark_for_claude(body, request, forecast)
    if request.sink is not None:
        body["stream"] = True
        if target.quirks.stream_options:
            body["stream_options"] = {"include_usage": True}
    return with_params(body, request.params)


def stops(request: Request, target: Target) -> list[str]:
    return [] if "stop" in target.refused else list(request.stop[:_MOST_STOPS])


def _messages(request: Request, target: Target) -> list[Json]:
    tag = replay.tag(request, target, "chat")
    request = with_files_after_results(request, lambda _: True)  # A result holds only text.
    needs_reasoning = target.quirks.needs_reasoning or "missing_reasoning" in target.refused
    needs_all_reasoning = needs_reasoning and bool(request.tools or request.params.get("tools"))
    if needs_all_reasoning and target.send_reasoning == "tool_calls":
        target = replace(target, send_reasoning="always")
    entries = [
        encode_message(message, target, tag)
        if message.attachments or message.tool_calls or message.tool_call_id or message.provider_data
        else {"role": message.role, "content": message.text}
        for message in openai_messages(request, target)
    ]
    if needs_reasoning:
        for entry in entries:
            if "tool_calls" in entry or (needs_all_reasoning and entry["role"] == "assistant"):
                entry.setdefault("reasoning_content", "")  # Another model's message has no reasoning to send.
    return entries


def _tool_fields(request: Request, target: Target) -> Json:
    fields = without_unset(tools=[encode_tool(tool) for tool in function_tools(request)])
    if fields and request.tool_choice in ("auto", "none", "required"):
        fields["tool_choice"] = request.tool_choice
    elif fields and request.tool_choice:
        fields["tool_choice"] = {"type": "function", "function": {"name": request.tool_choice}}
    for search in hosted_tools(request, target, {"web_search": target.quirks.search}):
        if request.tool_choice != "none":
            fields |= search
    return fields


def encode_tool(tool: ToolSpec) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": dict(tool.schema)}
    return {"type": "function", "function": function}


def encode_message(message: Message, target: Target, tag: Json) -> Json:
    entry: Json = {"role": message.role, "content": text_with_image_note(message)}
    if message.attachments and message.role == "user":
        text = [{"type": "text", "text": message.text}] if message.text else []
        entry["content"] = text + [_attachment(attachment) for attachment in message.attachments]
    if message.tool_call_id:
        entry["tool_call_id"] = _call_id(message.tool_call_id, target)
        entry["content"] = message.text or EMPTY_RESULT
    if not (message.tool_calls or message.provider_data):
        return entry

    opaque = replay.data_for(message, tag) or {}
    entry |= opaque.get("message", {})
    if message.tool_calls:
        entry["tool_calls"] = [
            {
                "id": _call_id(call.id, target),
                "type": "function",
                "function": {"name": call.name, "arguments": arguments_text(call.arguments)},
            }
            | opaque.get("calls", {}).get(call.id, {})
            for call in message.tool_calls
        ]
    wanted = target.send_reasoning == "always" or (
        target.send_reasoning == "tool_calls" and message.tool_calls
    )
    if wanted and "reasoning_field" in opaque:
        entry[opaque["reasoning_field"]] = message.reasoning or ""
    return entry


def _call_id(call_id: str, target: Target) -> str:
    if target.quirks.nine_character_ids and not _NINE_CHARACTERS.fullmatch(call_id):
        return digest(call_id)[:9]
    # Servers other than OpenAI's get the whole id, since some keep a signature in it.
    return short_id(call_id, _LONGEST_CALL_ID) if target.native else call_id


def _attachment(attachment: Attachment) -> Json:
    if attachment.media_type == "application/pdf":
        return {"type": "file", "file": {"filename": "document.pdf", "file_data": data_url(attachment)}}
    return {"type": "image_url", "image_url": {"url": data_url(attachment)}}
