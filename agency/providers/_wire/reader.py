"""What the formats' readers share."""

import base64
import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from agency._calls.usage import asked_tier, read_count
from agency.client import Delta, Finish, Reply, Request, Usage, without_cut_calls
from agency.messages import Attachment, Citation, Message, ToolCall, new_call_id
from agency.providers._wire.common import Json, object_in
from agency.providers._wire.content import Content
from agency.providers._wire.target import Target
from agency.tokens import estimate_written

logger = logging.getLogger(__name__)

_NO_USAGE = Usage()
_TICKS_PER_USD = 10**10
_LARGEST_AMOUNT = 10**18


class BaseReader(ABC):
    """Assembles a reply from a plain body or from a stream's events.

    Attributes:
        content: The text and the reasoning so far.
        has_output: A stream has got past its opening events.
        complete: The server has said that the reply is complete.
        ended: The stream's last event has been read.
        usage_is_final: The server has reported the tokens of the whole reply.
        id: The response's id as the server sent it, which may be any JSON value.
    """

    def __init__(self, request: Request, target: Target) -> None:
        self.request = request
        self.target = target
        # A sink with `restart` only shows progress, so the final text need not equal the streamed text.
        self._must_match_the_stream = request.sink is not None and request.restart is None
        self.content = self.new_content()
        self.citations: list[Citation] = []
        self.images: list[Attachment] = []
        self.has_output = False
        self.complete = False
        self.ended = False
        self.finish: Finish = "stop"
        self.usage = _NO_USAGE
        self.usage_is_final = False
        self.reported_usd: float | None = None
        self.tier = asked_tier(request.params)
        self._lacks_output_count = False
        self.model = request.model
        self.id: object = None

    @abstractmethod
    def read(self, body: Any) -> None:
        """Take a plain reply."""

    @abstractmethod
    def feed(self, event: Any) -> Delta | None:
        """Take one event of a stream, and return what it adds for the caller."""

    @abstractmethod
    def message(self) -> Message:
        """Return the message that has been assembled."""

    def is_opening(self, event: Any) -> bool:
        """Whether an event that was fed is one that a server sends before the model writes anything."""
        return False

    def reply(self) -> Reply:
        message, finish = self.message(), self.finish
        if finish == "stop" and message.tool_calls:
            finish = "tool_calls"
        usage = self.usage
        if self._lacks_output_count:
            usage = replace(usage, output_tokens=estimate_written(message))
        reply = Reply(
            message,
            finish=finish,
            usage=usage,
            model=self.model,
            reported_usd=self.reported_usd,
            tier=self.tier,
            id=self.id if self.id and isinstance(self.id, str) else None,
        )
        return without_cut_calls(reply)

    def new_content(self) -> Content:
        wants_value = self.request.output_schema is not None and not self._must_match_the_stream
        return Content(think_tags=self.target.quirks.think_tags, last_part_only=wants_value)

    def assembled(self, calls: Sequence[ToolCall] = (), provider_data: Json | None = None) -> Message:
        """Return the message of the content, the citations, the images and these calls."""
        is_whole = self.finish == "stop" and not calls
        text, reasoning = self.content.result(is_whole=is_whole, is_streamed=self._must_match_the_stream)
        return Message(
            "assistant",
            text,
            attachments=tuple(self.images),
            tool_calls=tuple(calls),
            reasoning=reasoning or None,
            citations=tuple(dict.fromkeys(self.citations)),
            provider_data=provider_data,
        )

    def cite(self, url: object, title: object = None, text: object = None) -> None:
        fields = [field if isinstance(field, str) else None for field in (url, title, text)]
        if any(fields):
            self.citations.append(Citation(*fields))

    def attach(self, encoded: str, media_type: str) -> int | None:
        """Keep a generated image, given in base64, and return its place among the attachments."""
        try:
            self.images.append(Attachment(base64.b64decode(encoded), media_type))
        except ValueError as error:  # The rest of the reply has been paid for too.
            logger.warning("A file that the model made is not among the reply's attachments. %s", error)
            return None
        return len(self.images) - 1

    def attach_url(self, url: str) -> int | None:
        """Like `attach`, for a data URL. Any other URL is never fetched."""
        kind, mark, encoded = url.removeprefix("data:").partition(";base64,")
        return self.attach(encoded, kind) if mark else None

    def set_usage(self, read: object, written: object, **details: object) -> None:
        """Take the counts as the server sent them. A count that makes no sense is taken as missing."""
        input_tokens, output_tokens = read_count(read), read_count(written)
        counts = {name: read_count(value) or 0 for name, value in details.items() if value}
        self.usage = Usage(input_tokens or 0, output_tokens or 0, **counts)
        self.usage_is_final = bool(output_tokens)
        self._lacks_output_count = bool(input_tokens) and output_tokens is None

    def tool_call(self, position: int, call_id: str | None, name: str | None, arguments: Any) -> ToolCall:
        """Make a call from what a server sent, which may lack an id or hold its arguments as an object."""
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments or {}, ensure_ascii=False)
        history = self.request.messages
        call_id = call_id or new_call_id(f"call_{len(history)}_{position}", history)
        return ToolCall(call_id, name or "", arguments if arguments.strip() else "{}")


def reported_cost(usage: Json) -> float | None:
    """Read the dollars that a host adds to the usage, in either of OpenAI's formats."""
    if (ticks := _amount(usage.get("cost_in_usd_ticks"))) is not None:  # xAI
        return ticks / _TICKS_PER_USD
    if isinstance(cost := usage.get("cost"), dict):  # Perplexity
        return _amount(cost.get("total_cost"))
    if (usd := _amount(cost)) is None or not usage.get("is_byok"):  # OpenRouter
        return usd
    # On the user's own key, the cost is only the router's fee.
    upstream = _amount(object_in(usage, "cost_details").get("upstream_inference_cost"))
    return None if upstream is None else usd + upstream


def _amount(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and 0 <= value < _LARGEST_AMOUNT else None
