"""Reading a Messages reply."""

import json
from collections import defaultdict
from typing import Any

from agency._calls.usage import read_count, tier_in
from agency._util.fields import without_unset
from agency.client import Delta, Finish, Request
from agency.errors import TransientError
from agency.messages import Message
from agency.providers._wire import replay
from agency.providers._wire.anthropic.request import as_sent
from agency.providers._wire.common import Json, arguments_object, object_in, objects_in, text_in
from agency.providers._wire.failures import failure
from agency.providers._wire.history import is_blank
from agency.providers._wire.reader import BaseReader
from agency.providers._wire.schemas import anthropic_schema
from agency.providers._wire.target import Target

_FINISHES: dict[str, Finish] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "server_timeout": "length",
    "pause_turn": "unfinished",
    "compaction": "unfinished",
    "refusal": "refusal",
}
_THOUGHT_OR_TEXT = ("thinking", "redacted_thinking", "text")
_STREAMED_FIELDS = ("text", "thinking", "signature", "content", "encrypted_content")


class Reader(BaseReader):
    def __init__(self, request: Request, target: Target) -> None:
        super().__init__(request, target)
        self._blocks: dict[int, Json] = {}
        self._pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        self._counts: Json = {}
        self._container: str | None = None
        self._cache_plan = None if target.forecast is None else target.forecast.note_sending(request)

    def read(self, body: Any) -> None:
        if body.get("error"):
            raise failure(body)
        for index, block in enumerate(body["content"]):
            self._start(index, block)
        self._take(body, object_in(body, "usage"))

    def feed(self, event: Any) -> Delta | None:
        match event.get("type"):
            case "content_block_delta":
                return self._extend(event["index"], event["delta"])
            case "content_block_start":
                return self._start(event["index"], event["content_block"])
            case "message_start":
                self._take(event["message"], object_in(event["message"], "usage"))
            case "message_delta":
                self._take(event["delta"], object_in(event, "usage"))
            case "message_stop":
                self.complete = self.ended = True
            case _ if event.get("error"):
                raise failure(event)
        return None

    def is_opening(self, event: Any) -> bool:
        return bool(event.get("type") == "message_start")

    def message(self) -> Message:
        blocks = [self._finished(index) for index in self._blocks]
        uses = [block for block in blocks if block["type"] == "tool_use"]
        for block in blocks:
            for source in objects_in(block, "citations"):
                title = source.get("title") or source.get("document_title")
                self.cite(source.get("url") or source.get("source"), title, source.get("cited_text"))
        message = self.assembled(
            [self.tool_call(n, use.get("id"), use["name"], use["input"]) for n, use in enumerate(uses)]
        )
        fields = without_unset(unfinished=self.finish == "unfinished")
        if self._container is not None:
            fields["container"] = self._container
        is_plain = all(block["type"] in ("text", "tool_use") for block in blocks) and not self.citations
        only_thought = is_blank(message) and all(block["type"] in _THOUGHT_OR_TEXT for block in blocks)
        if (only_thought and self.finish != "unfinished") or (is_plain and not fields):
            return message
        for block, call in zip(uses, message.tool_calls, strict=True):
            block.update(id=call.id, input=arguments_object(call.arguments))
        fields["data"] = [
            block for block in blocks if block["type"] != "text" or text_in(block, "text").strip()
        ]
        sent, _ = as_sent(self.request, self.target, anthropic_schema(self.request, self.target))
        return replay.bind(message, fields, sent, replay.tag(sent, self.target, "anthropic"))

    def _start(self, index: int, block: Json) -> Delta | None:
        self._blocks[index] = block
        if block["type"] == "text":  # Citations split one passage into blocks, so these get no break.
            return self.content.add(block.get("text") or "")
        self.content.break_text()
        self.content.break_reasoning()
        return self.content.add(reasoning=block.get("thinking") or "")

    def _extend(self, index: int, delta: Json) -> Delta | None:
        if delta["type"] == "text_delta":
            self._pieces[index, "text"].append(delta["text"])
            return self.content.add(delta["text"])
        if delta["type"] == "citations_delta":
            block = self._blocks[index]
            block["citations"] = block.get("citations") or []
            block["citations"].append(delta["citation"])
        for name in (*_STREAMED_FIELDS, "partial_json"):
            if isinstance(delta.get(name), str):
                self._pieces[index, name].append(delta[name])
        return self.content.add(reasoning=delta.get("thinking") or "")

    def _finished(self, index: int) -> Json:
        block = {name: value for name, value in self._blocks[index].items() if value is not None}
        for name in _STREAMED_FIELDS:
            if (index, name) in self._pieces:
                block[name] = block.get(name, "") + "".join(self._pieces[index, name])
        if arguments := "".join(self._pieces.get((index, "partial_json"), ())):
            try:
                block["input"] = json.loads(arguments)
            except (ValueError, RecursionError):
                block["input"] = arguments
        if block["type"] == "tool_use":
            block.setdefault("input", {})
        return block

    def _take(self, fields: Json, usage: Json) -> None:
        if self._cache_plan is not None:
            self._cache_plan.note_reply()
        self.model = fields.get("model") or self.model
        self.id = self.id or fields.get("id")
        self._container = object_in(fields, "container").get("id") or self._container
        # A stream's counts are running totals, so later ones replace earlier ones.
        self._counts |= {name: count for name, count in usage.items() if count is not None}
        self._take_usage(self._counts)
        reason = fields.get("stop_reason")
        self.usage_is_final &= bool(reason)
        if reason == "schema_enforcement_failed":
            self.ended = True
            raise TransientError("The server could not hold its reply to the schema.")
        if reason:
            self.complete = True
            self.finish = _FINISHES.get(reason, "stop")

    def _take_usage(self, usage: Json) -> None:
        # Compaction and advisors are billed too, and only `iterations` counts them.
        steps = objects_in(usage, "iterations")

        def total(name: str, *, inside: str | None = None) -> int | None:
            top = _count(usage, name, inside)
            return max(top or 0, sum(_count(step, name, inside) or 0 for step in steps)) if steps else top

        read, written = total("cache_read_input_tokens") or 0, total("cache_creation_input_tokens") or 0
        self.tier = tier_in({"speed": usage.get("speed")}, self.tier)
        self.set_usage(
            (total("input_tokens") or 0) + read + written,
            total("output_tokens"),
            cache_read_tokens=read,
            cache_write_tokens=written,
            cache_write_1h_tokens=total("ephemeral_1h_input_tokens", inside="cache_creation"),
            reasoning_tokens=total("thinking_tokens", inside="output_tokens_details"),
            web_searches=total("web_search_requests", inside="server_tool_use"),
        )


def _count(usage: Json, name: str, inside: str | None) -> int | None:
    return read_count((object_in(usage, inside) if inside else usage).get(name))
