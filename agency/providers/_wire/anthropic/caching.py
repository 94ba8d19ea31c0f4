"""Marking the places up to which Anthropic should cache a request. A request may have four marks."""

from typing import Any

from agency.client import Request
from agency.providers._wire.common import Json
from agency.providers._wire.history import END_OF_RECALL
from agency.providers._wire.target import Target

# Thinking takes no mark, and the results of the server's own tools must go back as they came.
_MARKABLE = ("text", "image", "document", "tool_use", "tool_result")


def mark_prefixes(body: Json, request: Request, target: Target) -> None:
    """Mark what forks of the agent share, what the previous request ended with, and the end."""
    if not _is_wanted(request, target) or _has_mark(request.params):
        return
    mark = {"cache_control": {"type": "ephemeral"} | ({"ttl": "1h"} if target.prompt_cache == "1h" else {})}
    if "system" in body:  # The tools come before it.
        body["system"] = [{"type": "text", "text": body["system"]} | mark]
    elif body.get("tools"):
        body["tools"][-1] = body["tools"][-1] | mark

    turns = body["messages"]
    places = [(turn, index) for turn in turns for index in range(len(turn["content"]))]
    # The server looks only 20 blocks back from a mark, and a step with many calls adds more than that.
    for end in {_start_of_question(places), _start_of_last_reply(places), len(places)}:
        for turn, index in reversed(places[:end]):
            if turn["content"][index]["type"] in _MARKABLE:
                turn["content"][index] = turn["content"][index] | mark
                break


def _is_wanted(request: Request, target: Target) -> bool:
    """Writing to the cache costs 25% more, so by default only a request that is likely to go on is marked."""
    if target.prompt_cache is not None:
        return bool(target.prompt_cache)
    return target.native and (bool(request.tools) or any(m.role == "assistant" for m in request.messages))


def _has_mark(value: Any) -> bool:
    """Whether the user has placed marks. Ours could then pass the limit, or mix lifetimes wrongly."""
    if isinstance(value, dict):
        return "cache_control" in value or any(map(_has_mark, value.values()))
    return isinstance(value, list) and any(map(_has_mark, value))


def _start_of_question(places: list[tuple[Json, int]]) -> int:
    """Recalled passages count as part of the question, since they change with it."""
    start = 0
    for place, (turn, index) in enumerate(places):
        if turn["role"] == "user" and (block := turn["content"][index])["type"] == "text":
            if block["text"].endswith(END_OF_RECALL):
                return place
            start = place
    return start


def _start_of_last_reply(places: list[tuple[Json, int]]) -> int:
    starts = (at for at, (turn, index) in enumerate(places) if turn["role"] == "assistant" and index == 0)
    return max(starts, default=0)
