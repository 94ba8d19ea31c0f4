"""Replies in the shapes that real services send, as steps for a FakeServer."""

import base64

from agency import Attachment
from agency.testing import Fault
from agency.testing.fake_server import frame

from support.helpers import json_body

IMAGE = Attachment(b"\x89PNG" + b"pixels" * 2000, "image/png")
IMAGE_BASE64 = base64.b64encode(IMAGE.data).decode()


def events(*items):
    return Fault.raw(*map(frame, items))


def completion(usage=None, **message):
    return json_body({"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage})


def output_text(text, **fields):
    return {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": text}],
    } | fields


def response(*items, streamed=False, **fields):
    """A Responses reply, from its items."""
    body = {"status": "completed", "output": list(items)} | fields
    if not streamed:
        return json_body(body)
    stream = []
    for item in items:
        stream.append({"type": "response.output_item.added", "item": item})
        for index, part in enumerate(item.get("summary", ())):
            kind = "response.reasoning_summary_text.delta"
            stream.append({"type": kind, "summary_index": index, "delta": part["text"]})
        if item["type"] == "message":
            stream += [{"type": "response.output_text.delta", "delta": p["text"]} for p in item["content"]]
        stream.append({"type": "response.output_item.done", "item": item})
    return events(*stream, {"type": "response.completed", "response": body})


def text_block(text):
    return {"type": "text", "text": text}


def claude(*blocks, streamed=False, stop_reason="end_turn", **fields):
    """A Messages reply, from its blocks."""
    end, usage = {"stop_reason": stop_reason} | fields, {"input_tokens": 10, "output_tokens": 5}
    if not streamed:
        return json_body({"content": list(blocks), "usage": usage} | end)
    stream = [{"type": "message_start", "message": {"usage": usage}}]
    for index, block in enumerate(blocks):
        name = {"text": "text", "thinking": "thinking", "compaction": "content"}.get(block["type"])
        opening = block | {name: None if name == "content" else ""} if name else block
        stream.append({"type": "content_block_start", "index": index, "content_block": opening})
        if name:
            delta = {"type": f"{block['type']}_delta", name: block[name]}
            stream.append({"type": "content_block_delta", "index": index, "delta": delta})
    return events(*stream, {"type": "message_delta", "delta": end, "usage": usage}, {"type": "message_stop"})


def gemini(*parts, streamed=False, finish="STOP", usage=None, **fields):
    """A Gemini reply, from its parts. A stream has an event for each."""

    def document(parts, **candidate):
        return {"candidates": [{"content": {"role": "model", "parts": list(parts)}} | candidate]}

    end = {"usageMetadata": usage or {"promptTokenCount": 10, "candidatesTokenCount": 5}}
    if not streamed:
        return json_body(document(parts, finishReason=finish, **fields) | end)
    return events(*(document([part]) for part in parts), document([], finishReason=finish, **fields) | end)
