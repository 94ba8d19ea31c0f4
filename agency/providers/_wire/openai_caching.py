"""Steering the prompt cache in OpenAI's two formats: OpenAI's own, and Claude's behind a router."""

from agency._util.text import digest
from agency.client import Request
from agency.messages import is_instruction
from agency.providers._wire.common import Json, gpt_version, has_field
from agency.providers._wire.forecast import Block, Forecast, prefixes_of
from agency.providers._wire.target import Target

_FIRST_WITH_BREAKPOINTS = (5, 6)
_KEYS_PER_AGENT = 8
_BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}
_CLAUDE_MARK = {"cache_control": {"type": "ephemeral"}}


def openai_cache_fields(entries: list[Json], request: Request, text_type: str) -> Json:
    """Return the body's fields for OpenAI's own cache, and add breakpoints to the entries of the history."""
    has_history = any(message.role == "assistant" for message in request.messages)
    if gpt_version(request.model) < _FIRST_WITH_BREAKPOINTS:
        # A key serves about 15 requests a minute on these models, so conversations are spread over several.
        return {"prompt_cache_key": _cache_key(request, spread=has_history)}

    fields: Json = {"prompt_cache_key": _cache_key(request, spread=False)}
    if request.params.keys() & {"prompt_cache_options", "prompt_cache_retention"}:
        return fields
    # These models find a prefix only at a breakpoint, and put their own at the end of the request.
    first_turn = next((at for at, entry in enumerate(entries) if entry.get("role") != "system"), 0)
    shared_ends = {min(first_turn, 1), first_turn}  # A later system message may be a summary, which changes.
    if not (has_history or request.tools):  # Storing costs a quarter more, and a lone question is not reused.
        fields["prompt_cache_options"] = {"mode": "explicit"}
        shared_ends.add(len(entries) - 1)
    for end in shared_ends - {0}:
        _mark(entries[end - 1], _BREAKPOINT, text_type)
    return fields


def _cache_key(request: Request, *, spread: bool) -> str:
    parts = [next((message.text for message in request.messages if is_instruction(message)), "")]
    first_turn = next((message.text for message in request.messages if message.role != "system"), "")
    if not (parts[0] or request.tools):
        parts = [first_turn]
    elif spread:
        # A full memory changes the first message at each step. With few keys, each has the system prompt.
        parts.append(str(int(digest(first_turn), 16) % _KEYS_PER_AGENT))
    return digest(*parts, *(tool.name for tool in request.tools))


def claude_forecast(request: Request, target: Target) -> Forecast | None:
    """Return the forecast that chooses the marks, if this request is for Claude behind a router."""
    is_claude = target.forecast is not None and "anthropic/" in (request.model or "")
    return target.forecast if is_claude and not has_field(request.params, "cache_control") else None


def mark_for_claude(body: Json, request: Request, forecast: Forecast) -> None:
    """Add marks to a Chat Completions body, which has at most one system message."""
    turns = [entry for entry in body["messages"] if entry["role"] != "system"]
    system = body["messages"][0] if len(turns) < len(body["messages"]) else None
    blocks = [Block(turn["role"], repr(turn), isinstance(turn["content"], list)) for turn in turns]
    # Forks share what comes before the question. If nothing does, the steps of a turn share the question.
    question = max(at for at, turn in enumerate(turns) if turn["role"] == "user") or 1
    prefixes = prefixes_of(
        request, body.get("tools"), system["content"] if system else "", blocks, question, len(turns)
    )
    for end in forecast.marks(request, prefixes):
        if (entry := turns[end - 1] if end else system) is not None:
            _mark(entry, _CLAUDE_MARK, "text")
        elif body.get("tools"):
            body["tools"][-1] |= _CLAUDE_MARK


def _mark(entry: Json, mark: Json, text_type: str) -> None:
    """Put a mark on the last part of a message."""
    if isinstance(entry["content"], list):
        entry["content"][-1] |= mark
    elif entry["content"]:
        entry["content"] = [{"type": text_type, "text": entry["content"]} | mark]
