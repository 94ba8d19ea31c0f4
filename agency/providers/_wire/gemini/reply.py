"""Reading a Gemini reply. Each event of a stream has the shape of a plain reply."""

from dataclasses import replace
from itertools import groupby
from typing import Any

from agency._calls.sinks import joined
from agency._calls.usage import read_count, tier_in
from agency.client import Delta, Finish, Request
from agency.errors import RequestError, TransientError
from agency.messages import Message
from agency.providers._wire import replay
from agency.providers._wire.common import Json, object_in, objects_in, text_in
from agency.providers._wire.failures import failure
from agency.providers._wire.gemini.request import function_name, is_before_gemini_3
from agency.providers._wire.history import is_blank
from agency.providers._wire.reader import BaseReader
from agency.providers._wire.target import Target

# Any other reason, such as SAFETY or RECITATION, is a refusal.
_FINISHES: dict[str, Finish] = {"STOP": "stop", "MAX_TOKENS": "length", "CONTINUATION": "length"}
_UNSPECIFIED = "FINISH_REASON_UNSPECIFIED"
_SLIPS = ("MALFORMED_FUNCTION_CALL", "MALFORMED_RESPONSE", "UNEXPECTED_TOOL_CALL", "TOO_MANY_TOOL_CALLS")


class Reader(BaseReader):
    def __init__(self, request: Request, target: Target) -> None:
        super().__init__(request, target)
        self._parts: list[Json] = []
        self._counts: Json = {}
        self._queries: set[str] = set()

    def read(self, body: Any) -> None:
        self.feed(body)
        if not self.complete:
            if not body.keys() & {"candidates", "usageMetadata"}:
                raise KeyError("candidates")
            self._end("STOP" if self._parts else "OTHER", None)

    def feed(self, event: Any) -> Delta | None:
        if event.get("error"):
            raise failure(event)
        self.model = event.get("modelVersion") or self.model
        self.id = self.id or event.get("responseId")
        if "usageMetadata" in event:  # Each event has the totals so far.
            self._counts = object_in(event, "usageMetadata")
            if self.complete:
                self._take_usage()
        if "promptFeedback" in event and (reason := object_in(event, "promptFeedback").get("blockReason")):
            self._end(reason, None)
        for candidate in event.get("candidates") or ():
            if not candidate.get("index"):  # Only the first of several is the reply.
                return self._take_candidate(candidate)
        return None

    def message(self) -> Message:
        parts = _merged(self._parts)
        names = {function_name(tool.name): tool.name for tool in self.request.tools}
        calls = [part["functionCall"] for part in parts if "functionCall" in part]
        message = self.assembled(
            [
                self.tool_call(n, call.get("id"), names.get(call["name"], call["name"]), call.get("args"))
                for n, call in enumerate(calls)
            ]
        )
        if is_blank(message) or all(map(_is_unsigned_text, parts)):
            return message
        fields = {"message": replay.fingerprint(message), "data": parts}
        return replace(message, provider_data=replay.tag(self.request, self.target, "gemini") | fields)

    def _take_candidate(self, candidate: Json) -> Delta | None:
        delta = None
        for part in (candidate.get("content") or {}).get("parts") or ():
            if (more := self._take_part(part)) is not None:
                delta = more if delta is None else joined([delta, more])
        if "groundingMetadata" in candidate:
            grounding = object_in(candidate, "groundingMetadata")
            self._queries.update(filter(None, grounding.get("webSearchQueries") or ()))
            for chunk in objects_in(grounding, "groundingChunks"):
                source = (
                    object_in(chunk, "web")
                    or object_in(chunk, "retrievedContext")
                    or object_in(chunk, "maps")
                )
                self.cite(source.get("uri"), source.get("title"), source.get("text"))
            self._take_usage()
        if (candidate.get("finishReason") or _UNSPECIFIED) != _UNSPECIFIED:
            self._end(candidate["finishReason"], candidate.get("finishMessage"))
        return delta

    def _take_part(self, part: Json) -> Delta | None:
        if "text" in part:
            self._parts.append(part)
            text = part["text"] or ""
            return self.content.add(reasoning=text) if part.get("thought") else self.content.add(text)
        if "inlineData" in part:
            if part.get("thought"):  # A draft of the image.
                return None
            file = object_in(part, "inlineData")
            place = self.attach(text_in(file, "data"), text_in(file, "mimeType"))
            if place is not None:
                part = {name: part[name] for name in part if name != "inlineData"} | {"attachment": place}
        self._parts.append(part)
        if part.keys() - {"thoughtSignature", "thought"}:
            self.content.break_text()
            self.content.break_reasoning()
        return None

    def _end(self, reason: str, detail: str | None) -> None:
        self.complete = True
        self._take_usage()
        if reason in _SLIPS:
            raise TransientError(
                f"The model wrote an unusable reply ({reason}). {detail or ''}"[:2000].strip()
            )
        if reason == "MISSING_THOUGHT_SIGNATURE":
            raise RequestError("The request was rejected. The server said that it lacks a thought signature.")
        self.finish = _FINISHES.get(reason, "refusal")

    def _take_usage(self) -> None:
        def count(name: str) -> int:
            return read_count(self._counts.get(f"{name}TokenCount")) or 0

        # The older models are billed for a prompt that searched, and the newer ones for each query.
        searches = min(len(self._queries), 1) if is_before_gemini_3(self.model) else len(self._queries)
        self.tier = tier_in({"service_tier": self._counts.get("serviceTier")}, self.tier)
        written = objects_in(self._counts, "candidatesTokensDetails")
        images = next((part for part in written if part.get("modality") == "IMAGE"), {})
        self.set_usage(
            count("prompt") + count("toolUsePrompt"),
            count("candidates") + count("thoughts"),
            cache_read_tokens=count("cachedContent"),
            reasoning_tokens=count("thoughts"),
            image_tokens=images.get("tokenCount"),
            web_searches=searches,
        )
        self.usage_is_final = self.complete and bool(self.usage.input_tokens)


def _is_unsigned_text(part: Json) -> bool:
    return "text" in part and "thoughtSignature" not in part


def _merged(parts: list[Json]) -> list[Json]:
    """Join a stream's runs of text. A part that has a signature must go back as it came."""
    merged: list[Json] = []
    for (is_text, is_thought), run in groupby(parts, lambda p: (_is_unsigned_text(p), p.get("thought"))):
        if not is_text:
            merged += run
        elif text := "".join([part["text"] or "" for part in run]):
            merged.append({"text": text, "thought": True} if is_thought else {"text": text})
    return merged
