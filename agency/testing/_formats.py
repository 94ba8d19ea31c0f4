"""A scripted reply, as a server of each wire format would write it."""

from collections.abc import Iterator
from dataclasses import dataclass
from json import loads
from typing import Any

from agency._util.fields import without_unset
from agency.client import Reply
from agency.messages import Citation, ToolCall, data_url
from agency.providers._wire.common import Json
from agency.testing.steps import Fault, ScriptedAnswer

# Each format's words for a reply's `finish`.
_CHAT_REASONS = {"unfinished": "length", "refusal": "content_filter"}
_INCOMPLETE_REASONS = {
    "length": "max_output_tokens",
    "unfinished": "max_output_tokens",
    "refusal": "content_filter",
}
_GEMINI_REASONS = {"length": "MAX_TOKENS", "unfinished": "MAX_TOKENS", "refusal": "SAFETY"}
_ANTHROPIC_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "unfinished": "pause_turn",
}


@dataclass(frozen=True)
class Rendering:
    """A reply in one format.

    Attributes:
        plain: The body of a plain reply.
        events: A stream, up to where a fault would strike.
        ending: The rest of the stream.
    """

    plain: Json
    events: list[Json]
    ending: list[Json | str]


def error_body(wire_format: str, fault: Fault) -> Json:
    if wire_format == "anthropic":
        return {"type": "error", "error": {"type": fault.code or "api_error", "message": fault.message}}
    if wire_format == "gemini":
        code, status = None if fault.http_status == 200 else fault.http_status, fault.code.upper()
        return {"error": without_unset(code=code, message=fault.message, status=status or "UNKNOWN")}
    if wire_format == "text":
        return {"error": fault.message, "error_type": fault.code}
    return {
        "error": {"message": fault.message, "type": fault.code or "server_error", "code": fault.code or None}
    }


def _halves(text: str) -> tuple[str, str]:
    return text[: len(text) // 2], text[len(text) // 2 :]


def _url_citation(citation: Citation) -> Json:
    return {"url": citation.url or "", "title": citation.title or "", "start_index": 0, "end_index": 0}


def _openai_usage(reply: Reply, read: str, written: str) -> Json:
    """Return the usage in one of OpenAI's formats, which differ only in their words for input and output."""
    usage = reply.usage
    return without_unset(cost=reply.reported_usd) | {
        f"{read}_tokens": usage.input_tokens,
        f"{written}_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        f"{read}_tokens_details": {
            "cached_tokens": usage.cache_read_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
        f"{written}_tokens_details": {"reasoning_tokens": usage.reasoning_tokens}
        | without_unset(image_tokens=usage.image_tokens or None),
    }


def chat(scripted: ScriptedAnswer, model: str) -> Rendering:
    reply, message = scripted.reply, scripted.reply.message
    envelope = {"id": "chatcmpl-fake", "created": 0, "model": model} | without_unset(service_tier=reply.tier)
    finish = _CHAT_REASONS.get(reply.finish, reply.finish)
    usage = _openai_usage(reply, "prompt", "completion")

    def chunk(delta: Json, reason: str | None = None) -> Json:
        choices = [{"index": 0, "delta": delta, "finish_reason": reason}]
        return envelope | {"object": "chat.completion.chunk", "choices": choices}

    def call_entry(call: ToolCall, arguments: str) -> Json:
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    events = [chunk({"role": "assistant", "content": None})]
    events += [
        chunk({"content": delta.text} | ({"reasoning_content": delta.reasoning} if delta.reasoning else {}))
        for delta in scripted.deltas
    ]
    for index, call in enumerate(message.tool_calls):
        first, second = _halves(call.arguments)
        events.append(chunk({"tool_calls": [{"index": index} | call_entry(call, first)]}))
        events.append(chunk({"tool_calls": [{"index": index, "function": {"arguments": second}}]}))

    said: Json = {"role": "assistant", "content": message.text or None}
    if message.reasoning:
        said["reasoning_content"] = message.reasoning
    extras = without_unset(
        annotations=[{"type": "url_citation", "url_citation": _url_citation(c)} for c in message.citations],
        images=[
            {"type": "image_url", "image_url": {"url": data_url(image)}} for image in message.attachments
        ],
    )
    if extras:
        said |= extras
        events.append(chunk(extras))
    if message.tool_calls:
        said["tool_calls"] = [call_entry(call, call.arguments) for call in message.tool_calls]
    choice = {"index": 0, "message": said, "finish_reason": finish}
    plain = envelope | {"object": "chat.completion", "choices": [choice], "usage": usage}
    return Rendering(
        plain, events, [chunk({}, finish), chunk({}) | {"choices": [], "usage": usage}, "[DONE]"]
    )


def responses(scripted: ScriptedAnswer, model: str) -> Rendering:
    reply, message = scripted.reply, scripted.reply.message
    output: list[Json] = []
    for number in range(reply.usage.web_searches):
        action = {"type": "search", "query": "fake"}
        output.append(
            {"type": "web_search_call", "id": f"ws_{number}", "status": "completed", "action": action}
        )
    if message.reasoning:
        summary = [{"type": "summary_text", "text": message.reasoning}]
        output.append(
            {"type": "reasoning", "id": "rs_fake", "summary": summary, "encrypted_content": "sealed"}
        )
    for number, image in enumerate(message.attachments):
        result = image.to_dict()["data"]
        output.append(
            {"type": "image_generation_call", "id": f"ig_{number}", "status": "completed", "result": result}
        )
    if message.text:
        annotations = [{"type": "url_citation"} | _url_citation(citation) for citation in message.citations]
        content = [{"type": "output_text", "text": message.text, "annotations": annotations}]
        fields: Json = {"role": "assistant", "status": "completed", "content": content}
        output.append({"type": "message", "id": "msg_fake"} | fields)
    for call in message.tool_calls:
        fields = {"call_id": call.id, "name": call.name, "arguments": call.arguments}
        output.append({"type": "function_call", "id": f"fc_{call.id}"} | fields)
    reason = _INCOMPLETE_REASONS.get(reply.finish)
    plain = {
        "id": "resp_fake",
        "object": "response",
        "created_at": 0,
        "model": model,
        "status": "incomplete" if reason else "completed",
        "incomplete_details": {"reason": reason} if reason else None,
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        **without_unset(service_tier=reply.tier),
        "usage": _openai_usage(reply, "input", "output"),
    }

    started: Json = plain | {"status": "in_progress", "output": [], "usage": None}
    events: list[Json] = [{"type": "response.created", "response": started}]
    for delta in scripted.deltas:
        if delta.reasoning:
            place = {"item_id": "rs_fake", "output_index": 0, "summary_index": 0}
            events.append({"type": "response.reasoning_summary_text.delta", "delta": delta.reasoning} | place)
        if delta.text:
            place = {"item_id": "msg_fake", "output_index": int(bool(message.reasoning)), "content_index": 0}
            events.append({"type": "response.output_text.delta", "delta": delta.text, "logprobs": []} | place)
    events += [
        {"type": "response.output_item.done", "output_index": n, "item": item}
        for n, item in enumerate(output)
    ]
    events.append({"type": f"response.{plain['status']}", "response": plain})
    events = [event | {"sequence_number": number} for number, event in enumerate(events)]
    return Rendering(plain, events[:-1], [events[-1]])


def anthropic(scripted: ScriptedAnswer, model: str) -> Rendering:
    reply = scripted.reply
    cached = reply.usage.cache_read_tokens + reply.usage.cache_write_tokens
    usage = {
        "input_tokens": reply.usage.input_tokens - cached,
        "output_tokens": reply.usage.output_tokens,
        "cache_read_input_tokens": reply.usage.cache_read_tokens,
        "cache_creation_input_tokens": reply.usage.cache_write_tokens,
        "cache_creation": {
            "ephemeral_5m_input_tokens": reply.usage.cache_write_tokens - reply.usage.cache_write_1h_tokens,
            "ephemeral_1h_input_tokens": reply.usage.cache_write_1h_tokens,
        },
        "output_tokens_details": {"thinking_tokens": reply.usage.reasoning_tokens},
        "server_tool_use": {"web_search_requests": reply.usage.web_searches, "web_fetch_requests": 0},
        **without_unset(speed=reply.tier),
    }
    started = {"id": "msg_fake", "type": "message", "role": "assistant", "model": model, "content": []}
    events: list[Json] = [
        {"type": "message_start", "message": started | {"usage": usage | {"output_tokens": 1}}}
    ]
    content = []
    for index, (block, blank, deltas) in enumerate(_anthropic_blocks(scripted)):
        content.append(block)
        events.append({"type": "content_block_start", "index": index, "content_block": block | blank})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    stop = {"stop_reason": _ANTHROPIC_REASONS.get(reply.finish, reply.finish)}
    ending: list[Json | str] = [
        {"type": "message_delta", "delta": stop, "usage": usage},
        {"type": "message_stop"},
    ]
    return Rendering(started | stop | {"content": content, "usage": usage}, events, ending)


def _anthropic_blocks(scripted: ScriptedAnswer) -> Iterator[tuple[Json, Json, list[Json]]]:
    """Yield each block, its fields as they are when a stream opens it, and its deltas."""
    message = scripted.reply.message
    deltas: list[Json]
    if message.reasoning:
        deltas = [{"type": "thinking_delta", "thinking": d.reasoning} for d in scripted.deltas if d.reasoning]
        deltas.append({"type": "signature_delta", "signature": "signed"})
        block = {"type": "thinking", "thinking": message.reasoning, "signature": "signed"}
        yield block, {"thinking": "", "signature": ""}, deltas
    if message.text:
        deltas = [{"type": "text_delta", "text": delta.text} for delta in scripted.deltas if delta.text]
        citations = [
            {
                "type": "web_search_result_location",
                "url": c.url or "",
                "title": c.title,
                "cited_text": c.text or "",
                "encrypted_index": "sealed",
            }
            for c in message.citations
        ]
        deltas += [{"type": "citations_delta", "citation": citation} for citation in citations]
        blank = {"text": "", "citations": []} if citations else {"text": ""}
        yield {"type": "text", "text": message.text} | without_unset(citations=citations), blank, deltas
    for call in message.tool_calls:
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in _halves(call.arguments)]
        use = {"type": "tool_use", "id": call.id, "name": call.name, "input": loads(call.arguments or "{}")}
        yield use, {"input": {}}, deltas


def gemini(scripted: ScriptedAnswer, model: str) -> Rendering:
    reply, message, usage = scripted.reply, scripted.reply.message, scripted.reply.usage
    counts = without_unset(
        promptTokenCount=usage.input_tokens,
        candidatesTokenCount=usage.output_tokens - usage.reasoning_tokens,
        candidatesTokensDetails=[{"modality": "IMAGE", "tokenCount": usage.image_tokens}]
        if usage.image_tokens
        else None,
        thoughtsTokenCount=usage.reasoning_tokens or None,
        cachedContentTokenCount=usage.cache_read_tokens or None,
        totalTokenCount=usage.input_tokens + usage.output_tokens,
        serviceTier=reply.tier,
    )

    def said(text: str, reasoning: str | None) -> list[Json]:
        thought: list[Json] = [{"text": reasoning, "thought": True}] if reasoning else []
        return [*thought, {"text": text}] if text else thought

    def response(parts: list[Json], **candidate: Any) -> Json:
        candidates = [{"content": {"role": "model", "parts": parts}, "index": 0} | candidate]
        envelope = {"responseId": "gemini-fake", "modelVersion": model, "usageMetadata": counts}
        return {"candidates": candidates} | envelope

    rest: list[Json] = [
        {"inlineData": {"mimeType": image.media_type, "data": image.to_dict()["data"]}}
        for image in message.attachments
    ]
    rest += [
        {"functionCall": {"id": call.id, "name": call.name, "args": loads(call.arguments or "{}")}}
        for call in message.tool_calls
    ]
    if message.reasoning:  # The signature goes with the first call, or else in a part of its own.
        rest = rest or [{"text": ""}]
        rest[0]["thoughtSignature"] = "c2lnbmVk"
    grounding = without_unset(
        webSearchQueries=[f"query {number}" for number in range(usage.web_searches)],
        groundingChunks=[{"web": without_unset(uri=c.url, title=c.title)} for c in message.citations],
    )
    reason = _GEMINI_REASONS.get(reply.finish, "STOP")
    end = without_unset(finishReason=reason, groundingMetadata=grounding)
    events = [response(said(delta.text, delta.reasoning)) for delta in scripted.deltas]
    return Rendering(
        response(said(message.text, message.reasoning) + rest, **end), events, [response(rest, **end)]
    )


def text(scripted: ScriptedAnswer, model: str) -> Rendering:
    reply = scripted.reply
    details = {
        "finish_reason": "length" if reply.finish == "length" else "eos_token",
        "generated_tokens": reply.usage.output_tokens,
    }

    def token(piece: str, *, special: bool = False) -> Json:
        return {"index": 0, "token": {"id": 0, "text": piece, "logprob": 0.0, "special": special}}

    plain = {"generated_text": reply.message.text, "details": details | {"prefill": [], "tokens": []}}
    details = details | {"input_length": reply.usage.input_tokens}  # Only a stream has this field.
    last = token("</s>", special=True) | plain | {"details": details}
    return Rendering(plain, [token(delta.text) for delta in scripted.deltas], [last])
