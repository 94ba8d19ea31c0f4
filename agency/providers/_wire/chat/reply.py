"""Reading a Chat Completions reply."""

import json
from dataclasses import dataclass, field
from typing import Any

from agency._calls.usage import read_count, tier_in
from agency._util.fields import without_unset
from agency.client import Delta, Finish, HostedTool, Request
from agency.errors import TransientError
from agency.messages import Message
from agency.providers._wire import replay
from agency.providers._wire.common import Json, object_in, objects_in, text_in
from agency.providers._wire.failures import failure
from agency.providers._wire.openai_caching import claude_forecast
from agency.providers._wire.reader import BaseReader, reported_cost
from agency.providers._wire.schemas import may_call_tools
from agency.providers._wire.target import Target

_FINISHES: dict[str, Finish] = {"length": "length", "model_length": "length", "content_filter": "refusal"}
_BROKEN_FINISHES = ("error", "abort", "insufficient_system_resource")
_CACHED = ("num_cached_tokens", "prompt_cache_hit_tokens", "cached_tokens")  # Mistral, DeepSeek, Together.
_FRAGMENTED_FIELDS = ("text", "summary", "signature")


@dataclass
class _Call:
    """A tool call that is still arriving."""

    index: int | None
    id: str | None = None
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    opaque: Json = field(default_factory=dict)


class Reader(BaseReader):
    def __init__(self, request: Request, target: Target) -> None:
        super().__init__(request, target)
        self._reasoning_field: str | None = None
        self._calls: list[_Call] = []
        self._opaque: Json = {}
        self._listed_urls: list[Any] = []
        forecast = claude_forecast(request, target)
        self._cache_plan = None if forecast is None else forecast.note_sending(request)

    def read(self, body: Any) -> None:
        self._take_envelope(body)
        choice = body["choices"][0]
        self._take_content(choice["message"], is_fragment=False)
        for fragment in choice["message"].get("tool_calls") or ():
            self._calls.append(_Call(None))
            _extend(self._calls[-1], fragment)
        self._take_finish(choice)

    def feed(self, event: Any) -> Delta | None:
        self._take_envelope(event)
        for choice in event.get("choices") or ():
            if choice.get("index"):
                continue  # Only the first of `n` choices is the reply.
            part = choice.get("delta") or {}
            for fragment in part.get("tool_calls") or ():
                _extend(self._call_for(fragment), fragment)
            delta = self._take_content(part, is_fragment=True)
            self._take_finish(choice)
            return delta
        return None

    def is_opening(self, event: Any) -> bool:
        deltas = [object_in(choice, "delta") for choice in event.get("choices") or ()]
        return not self.complete and not any(
            delta[name] for delta in deltas for name in delta if name != "role"
        )

    def message(self) -> Message:
        calls = [self.tool_call(n, c.id, c.name, "".join(c.arguments)) for n, c in enumerate(self._calls)]
        opaque = without_unset(
            message=self._opaque,
            calls={call.id: raw.opaque for call, raw in zip(calls, self._calls, strict=True) if raw.opaque},
            reasoning_field=self._reasoning_field,
        )
        for url in self._listed_urls:
            self.cite(url)
        tag = replay.tag(self.request, self.target, "chat")
        return self.assembled(calls, tag | {"data": opaque} if opaque else None)

    def _take_envelope(self, body: Any) -> None:
        if body.get("usage"):
            self._take_usage(object_in(body, "usage"))
        if body.get("error") or body.get("object") == "error":
            raise failure(body)
        if self._cache_plan is not None:
            self._cache_plan.note_reply()
        self.model = body.get("model") or self.model
        self.id = self.id or body.get("id")
        if "service_tier" in body:
            self.tier = tier_in(body, self.tier)
        if isinstance(body.get("citations"), list):  # From Perplexity, whose every event repeats the list.
            self._listed_urls = body["citations"]

    def _take_usage(self, usage: Json) -> None:
        read, written = read_count(usage.get("prompt_tokens")), read_count(usage.get("completion_tokens"))
        outputs = object_in(usage, "completion_tokens_details")
        reasoning = read_count(outputs.get("reasoning_tokens")) or 0
        # xAI and Gemini bill for thinking, but leave it out of `completion_tokens`.
        if read and (total := read_count(usage.get("total_tokens"))):
            if total - read > (written or 0):
                reasoning = reasoning or (0 if written is None else total - read - written)
                written = total - read
        elif reasoning > (written or 0):
            written = (written or 0) + reasoning
        request, inputs = self.request, object_in(usage, "prompt_tokens_details")
        self.reported_usd = reported_cost(usage)
        # On this format, a model that is given a search always uses it.
        has_search = may_call_tools(request) and any(isinstance(tool, HostedTool) for tool in request.tools)
        searches = int(has_search or "web_search_options" in request.params)
        cached = inputs.get("cached_tokens") or next(filter(None, map(usage.get, _CACHED)), None)
        self.set_usage(
            read,
            written,
            cache_read_tokens=cached,
            cache_write_tokens=inputs.get("cache_write_tokens"),
            reasoning_tokens=reasoning,
            image_tokens=outputs.get("image_tokens"),
            web_searches=object_in(usage, "server_tool_use_details").get("web_search_requests", searches),
        )

    def _take_content(self, part: Json, *, is_fragment: bool) -> Delta | None:
        text = part.get("content") or ""
        if isinstance(text, str) and text and len(part) == 1:  # Most events hold text alone.
            return self.content.add(text)
        reasoning = self._take_reasoning(part, is_fragment=is_fragment)
        if isinstance(text, list):
            # Mistral puts the reasoning here too.
            thoughts = [thought for block in text for thought in block.get("thinking") or ()]
            reasoning = reasoning or "".join(t if isinstance(t, str) else t.get("text", "") for t in thoughts)
            text = "".join(block.get("text", "") for block in text)
        elif isinstance(value := part.get("content"), dict) and (value or self.request.output_schema):
            text = json.dumps(value, ensure_ascii=False)  # Cloudflare's answer to a schema.
        if not isinstance(text, str):
            raise TypeError("the content is not text")
        if part.get("refusal"):
            text += part["refusal"]
            self.finish = "refusal"
        if part.get("extra_content"):
            self._opaque["extra_content"] = part["extra_content"]
        for annotation in objects_in(part, "annotations"):
            source = object_in(annotation, "url_citation")
            self.cite(source.get("url"), source.get("title"), source.get("content"))
        for image in objects_in(part, "images"):
            self.attach_url(text_in(object_in(image, "image_url"), "url"))
        return self.content.add(text, reasoning)

    def _take_reasoning(self, part: Json, *, is_fragment: bool) -> str:
        reasoning = ""
        for name in ("reasoning", "reasoning_content"):
            if isinstance(part.get(name), str) and part[name]:
                reasoning, self._reasoning_field = part[name], name
        if part.get("reasoning_content") == "":  # DeepSeek wants the field back, even empty.
            self._reasoning_field = self._reasoning_field or "reasoning_content"
        if not part.get("reasoning_details"):
            return reasoning

        # OpenRouter's details repeat the plain field, if there is one.
        details: list[Json] = self._opaque.setdefault("reasoning_details", [])
        is_repeated = self._reasoning_field == "reasoning" or bool(reasoning)
        for detail in objects_in(part, "reasoning_details"):
            is_continued = is_fragment and bool(details) and _continues(details[-1], detail)
            had_text = is_continued and bool(text_in(details[-1], "text", "summary"))
            if is_continued:
                _merge(details[-1], detail)
            else:
                details.append(dict(detail))
            if not is_repeated and (text := text_in(detail, "text", "summary")):
                is_another = not had_text and any(text_in(other, "text", "summary") for other in details[:-1])
                reasoning += f"\n\n{text}" if is_another else text
        return reasoning

    def _take_finish(self, choice: Json) -> None:
        reason = choice.get("finish_reason")
        if not reason:
            return
        if choice.get("error"):
            raise failure(choice)
        if reason in _BROKEN_FINISHES:
            raise TransientError(f"The server gave up on the reply, with the finish reason {reason!r}.")
        self.complete = True
        self.finish = _FINISHES.get(reason, self.finish)

    def _call_for(self, fragment: Json) -> _Call:
        """Find the call that a fragment continues, or start one. Servers omit and reuse indexes and ids."""
        index, call_id = fragment.get("index"), fragment.get("id")
        named = bool((fragment.get("function") or {}).get("name"))
        candidates = [call for call in self._calls if index is None or call.index in (index, None)]
        same_id = [call for call in (candidates if named else self._calls) if call_id and call.id == call_id]
        if same_id:
            return next((call for call in reversed(same_id) if call.index == index), same_id[-1])
        if candidates:
            latest = candidates[-1]
            starts_another = named and latest.name and (call_id or (index is None and latest.arguments))
            if not starts_another:
                return latest
        self._calls.append(_Call(index))
        return self._calls[-1]


def _extend(call: _Call, fragment: Json) -> None:
    function = fragment.get("function") or {}
    call.id = call.id or fragment.get("id")
    call.name = call.name or function.get("name") or ""
    arguments = function.get("arguments")
    if arguments and isinstance(arguments, str):
        call.arguments.append(arguments)
    elif arguments:
        call.arguments = [json.dumps(arguments, ensure_ascii=False)]
    if fragment.get("extra_content"):
        call.opaque["extra_content"] = fragment["extra_content"]


def _continues(detail: Json, fragment: Json) -> bool:
    """Whether a fragment of `reasoning_details` belongs to the detail before it. Encrypted data is whole."""
    if detail.get("data") or (detail.get("signature") and fragment.get("text")):
        return False
    return all(
        detail[name] == fragment[name]
        for name in ("type", "index", "id")
        if detail.get(name) is not None and fragment.get(name) is not None
    )


def _merge(detail: Json, fragment: Json) -> None:
    for name, value in fragment.items():
        if name in _FRAGMENTED_FIELDS and value and isinstance(value, str):
            is_repeated = name == "signature" and detail.get(name) == value
            detail[name] = value if is_repeated else text_in(detail, name) + value
        elif detail.get(name) is None:
            detail[name] = value
