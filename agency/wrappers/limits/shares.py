"""How long a reply a budget allows, of the tokens that it can still pay for."""

from agency._calls.reply_limit import ReplyLimit

_SHORTEST_REPLY = 16  # OpenAI refuses a lower limit.
_SMALLEST_SHARE = 4096
_SMALL_MAXIMUM = 16_384


def least(limit: ReplyLimit) -> int:
    """Return the tokens without which the call is refused."""
    return limit.tokens if limit.is_asked else min(limit.tokens, limit.thinking + _SHORTEST_REPLY)


def enough(limit: ReplyLimit) -> int:
    """Return the tokens without which the call waits for those in flight."""
    if limit.is_asked:
        return limit.tokens
    # Nothing would stop such a reply at a small share, so room for a long reply is reserved.
    return min(limit.tokens, _SMALL_MAXIMUM if limit.is_withheld else limit.thinking + _SMALLEST_SHARE)


def share(limit: ReplyLimit, affordable: float, calls: float) -> int:
    """Return the tokens for one of these calls, which are waiting or in flight."""
    if limit.tokens <= _SMALL_MAXIMUM and limit.tokens * calls <= affordable:
        return limit.tokens
    part = affordable / (calls + 1)  # One part is kept for the calls that have yet to come.
    return limit.largest_up_to(int(min(max(part, enough(limit)), affordable, limit.tokens)))
