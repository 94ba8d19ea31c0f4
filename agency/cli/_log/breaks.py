"""Finding the calls of a turn that could not use the prompt cache, and estimating what that cost."""

import math
from dataclasses import dataclass, replace

from agency import Log, LoggedCall, LoggedTurn, Usage
from agency._calls.prices import price_call
from agency.cli._log.changes import Change, first_change, repeated_share
from agency.cli._log.prompt import Prompt, read_prompt

_SHORTEST_CACHED_INPUT = 512  # No vendor caches fewer tokens.
_TURNS_TO_LOOK_BACK = 10

PrefixKey = tuple[str | None, str, str | None]


@dataclass(frozen=True)
class Break:
    """Where a request stopped sharing its prefix with the one before.

    Attributes:
        turn: The turn of the earlier request.
        seconds_before: How long before this request the earlier one began.
        tokens: An estimate of the tokens that could have been read from the prompt cache, and were not.
        usd: What those would have saved, or None if no discount for them is known.
    """

    change: Change
    turn: str
    seconds_before: float
    tokens: int
    usd: float | None


def prefix_key(call: LoggedCall) -> PrefixKey:
    """Return a key that is equal for calls that are expected to share a prefix."""
    return call.conversation, call.record.purpose, call.endpoint


class Breaks:
    """Finds the breaks in a turn's calls, given in order. A server caches only the requests it answers."""

    def __init__(self) -> None:
        self._latest: dict[PrefixKey, tuple[LoggedCall, Prompt]] = {}

    async def look_back(self, log: Log, turn: LoggedTurn) -> None:
        """Begin with the last requests of the conversation's latest earlier turn that had an answer."""
        if turn.conversation is None:
            return
        turns = await log.turns(
            user=turn.user, conversation=turn.conversation, until=turn.started, limit=_TURNS_TO_LOOK_BACK
        )
        for earlier in (each for each in turns if each.id < turn.id):
            last = {prefix_key(call): call for call in await log.calls(earlier.id) if _was_answered(call)}
            if last:
                self._latest = {key: (call, read_prompt(call.body)) for key, call in last.items()}
                return

    def check(self, call: LoggedCall, prompt: Prompt) -> Break | None:
        if not _was_answered(call):
            return None
        earlier, before = self._latest.get(prefix_key(call), (call, prompt))
        self._latest[prefix_key(call)] = call, prompt
        change = first_change(before, prompt, (earlier.record.model or "", call.record.model or ""))
        if change is None:
            return None
        usage = call.record.usage
        repeated = round(usage.input_tokens * repeated_share(before, prompt))
        repeated = min(repeated, earlier.record.usage.input_tokens)
        tokens = max(0, repeated - usage.cache_read_tokens) if repeated >= _SHORTEST_CACHED_INPUT else 0
        return Break(
            change, earlier.turn, call.started - earlier.started, tokens, _saving(call, prompt, tokens)
        )


def _was_answered(call: LoggedCall) -> bool:
    return call.record.outcome in ("ok", "rejected")


def _saving(call: LoggedCall, prompt: Prompt, tokens: int) -> float | None:
    """Return the dollars that a call would have saved by reading this many more tokens from the cache."""
    record, reply, usage = call.record, call.reply, call.record.usage
    if not (tokens and record.usd and reply):
        return None

    def published(usage: Usage) -> float | None:
        asked = prompt.options.get("model")
        return price_call(
            usage,
            asked=asked if isinstance(asked, str) else None,
            served=record.model,
            endpoint=call.endpoint,
            given=[],
            tier=reply.tier,
            when=call.started,
        )

    with_hit = replace(
        usage,
        cache_read_tokens=usage.cache_read_tokens + tokens,
        cache_write_tokens=max(0, usage.cache_write_tokens - tokens),
    )
    paid, cheaper = published(usage), published(with_hit)
    if paid is None or cheaper is None or cheaper >= paid or math.isclose(cheaper, paid):
        return None
    # A log does not hold the user's own `prices=`, so their discount is not known.
    if reply.reported_usd is None and not math.isclose(paid, record.usd, rel_tol=0.01):
        return None
    return record.usd * (1 - cheaper / paid)
