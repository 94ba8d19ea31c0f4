"""Reading a Responses reply."""

from typing import Any

from agency._calls.usage import tier_in
from agency._util.fields import without_unset
from agency.client import Delta, Request
from agency.errors import TransientError
from agency.messages import Message
from agency.providers._wire import replay
from agency.providers._wire.common import Json, object_in, objects_in, text_in
from agency.providers._wire.failures import failure
from agency.providers._wire.reader import BaseReader, reported_cost
from agency.providers._wire.responses.request import as_sent
from agency.providers._wire.target import Target


class Reader(BaseReader):
    def __init__(self, request: Request, target: Target) -> None:
        super().__init__(request, target)
        self._items: list[Json] = []
        self._is_stored = False
        self._in_commentary = False
        self._thought: tuple[object, object] = (None, None)  # The place of the latest piece of reasoning.

    def read(self, body: Any) -> None:
        self._take_usage(body)
        if body.get("error") or body.get("status") == "failed":
            raise failure({"error": body.get("error") or "the response failed"})
        if body.get("status") in ("cancelled", "queued", "in_progress"):
            raise TransientError(f"The server returned a response that is {body['status']}, not finished.")
        self._items = (body.get("output") or self._items) if self.ended else body["output"]
        self.model = body.get("model") or self.model
        self.id = body.get("id")
        self._is_stored = body.get("store") is True
        if body.get("status") == "incomplete":
            reason = (body.get("incomplete_details") or {}).get("reason")
            self.finish = "refusal" if reason == "content_filter" else "length"
        elif not self.target.native and self.usage.output_tokens == self.request.max_tokens:
            self.finish = "length"  # llama.cpp calls a cut reply completed.

    def feed(self, event: Any) -> Delta | None:
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                return None if self._in_commentary else self.content.add(event["delta"])
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                place = (event.get("summary_index"), event.get("content_index"))
                if place != self._thought:
                    self._thought = place
                    self.content.break_reasoning()
                return self.content.add(reasoning=event["delta"])
            case "response.output_item.added":
                self._in_commentary = self._is_commentary(event["item"])
            case "response.output_item.done":
                self._items.append(event["item"])
                self._end_item(event["item"])
            case "response.completed" | "response.incomplete" | "response.failed":
                self.ended = True
                self.read({"status": event["type"].removeprefix("response.")} | event["response"])
                self.complete = True
            case kind if kind == "error" or event.get("error"):
                raise failure(event)
        return None

    def is_opening(self, event: Any) -> bool:
        return event.get("type") in ("response.created", "response.queued", "response.in_progress")

    def message(self) -> Message:
        # The finished items are the reply. Only if they hold no text do the streamed pieces stand.
        streamed, self.content = self.content, self.new_content()
        items = [self._take_item(item) for item in self._items]
        if self.ended and not any(item["type"] == "message" and item.get("content") for item in items):
            self.content = streamed if streamed.has_text else self.content
        calls = [item for item in items if item["type"] == "function_call"]
        message = self.assembled(
            [self.tool_call(n, c.get("call_id"), c["name"], c.get("arguments")) for n, c in enumerate(calls)]
        )
        if not any(map(_is_opaque, items)) or items[-1]["type"] == "reasoning":
            return message  # The API refuses reasoning with no item after it.
        kept = [{name: value for name, value in item.items() if value is not None} for item in items]
        fields = without_unset(data=kept, stored=self._is_stored)
        sent, _ = as_sent(self.request, self.target)
        return replay.bind(message, fields, sent, replay.tag(sent, self.target, "responses"))

    def _take_item(self, item: Json) -> Json:
        """Read a finished item, and return it without the images that became attachments."""
        if item["type"] == "message" and not self._is_commentary(item):
            for part in item.get("content") or ():
                self._take_part(part)
        elif item["type"] == "reasoning":
            for part in item.get("summary") or item.get("content") or ():
                self.content.break_reasoning()
                self.content.add(reasoning=part["text"])
        elif item["type"] == "image_generation_call" and item.get("result"):
            place = self.attach(item["result"], f"image/{item.get('output_format') or 'png'}")
            item = item | {"result": None, "attachment": place}
        elif item["type"] == "code_interpreter_call" and item.get("outputs"):
            outputs = objects_in(item, "outputs")
            rest = [output for output in outputs if self.attach_url(text_in(output, "url")) is None]
            item = item | {"outputs": rest}
        self._end_item(item)
        return item

    def _take_part(self, part: Json) -> None:
        self.content.add(part.get("text") or part.get("refusal") or "")
        if part.get("refusal") and self.finish == "stop":
            self.finish = "refusal"
        for source in objects_in(part, "annotations"):
            self.cite(source.get("url"), source.get("title") or source.get("filename"))

    def _end_item(self, item: Json) -> None:
        if item["type"] == "message":
            self.content.break_text()
        elif item["type"] == "reasoning":
            self.content.break_reasoning()

    def _is_commentary(self, item: Json) -> bool:
        """Whether a message only comments on the way to a typed value, and so is left out of the text."""
        return self.request.output_schema is not None and item.get("phase") == "commentary"

    def _take_usage(self, body: Json) -> None:
        usage = object_in(body, "usage")
        inputs = object_in(usage, "input_tokens_details")
        items = body.get("output") or self._items
        actions = [object_in(item, "action") for item in items if item["type"] == "web_search_call"]
        self.reported_usd = reported_cost(usage)
        self.tier = tier_in(body, self.tier)
        self.set_usage(
            usage.get("input_tokens"),
            usage.get("output_tokens"),
            cache_read_tokens=inputs.get("cached_tokens"),
            cache_write_tokens=inputs.get("cache_write_tokens"),
            reasoning_tokens=object_in(usage, "output_tokens_details").get("reasoning_tokens"),
            # Opening a page, or finding a text in it, has no fee.
            web_searches=sum(action.get("type", "search") == "search" for action in actions),
        )


def _is_opaque(item: Json) -> bool:
    """Whether an item holds anything that a `Message` does not, and that the server wants back."""
    has_extras = bool(item.get("phase") or item.get("namespace"))
    return has_extras or item["type"] not in ("message", "function_call")
