"""The highest `max_tokens` that a model accepts, and the size of its context.

No price list gives the first. A few well-known ones are listed here, and the rest are learned from
the error with which a server refuses a limit that is too high.
"""

import re
from typing import NamedTuple

from agency.errors import AgencyError, ContextOverflowError, TransientError

LONGEST_REPLY = 128_000

_PUBLISHED = {
    "gpt-3.5-turbo": 4096,
    "gpt-4-turbo": 4096,
    "gpt-4o": 16_384,
    "gpt-4.1": 32_768,
    "o3": 100_000,
    "o4-mini": 100_000,
    "gemini-2.0": 8192,
    "gemini-2.5": 65_535,
    "gemini-3": 65_535,
}
_FAMILY = re.compile(rf"(?:^|/)({'|'.join(map(re.escape, _PUBLISHED))})(?:[-.]|$)")

_NAMES_THE_FIELD = re.compile(r"max.?(completion|output|new)?.?tokens")
_SAYS_TOO_HIGH = re.compile(r"(completion|output) tokens|less than or equal|out of range")
_NOT_ABOUT_ITS_SIZE = re.compile(r"unsupported parameter|greater than .?thinking|below minimum")
_NUMBER = re.compile(r"(?<![\w.-])\d+(?![\w-])")
_CONTEXT = re.compile(r"(?:context (?:length|window|size)(?: is| of)?|must be <=|\): limit|\d >)\W*(\d+)")
_SMALLEST_MAXIMUM = 1024  # A smaller number in an error is a status code or a count of input tokens.
_SMALLEST_ROOM = 256
_TEMPLATE_TOKENS = 256  # A chat template may add a system prompt, which the estimate of the input lacks.


class ModelLimit(NamedTuple):
    """What is known of one model.

    Attributes:
        output: The most tokens that it writes in one reply.
        context: The most that the input and the reply's limit may add up to, if its server checks that.
    """

    output: int = LONGEST_REPLY
    context: int | None = None

    def longest_reply(self, input_tokens: int) -> int:
        if self.context is None:
            return self.output
        # The estimate of the input is on the high side, so a request that seems to fill the context may not.
        return min(self.output, max(self.context - input_tokens - _TEMPLATE_TOKENS, self.context // 8))


def published_limit(model: str | None) -> ModelLimit:
    family = _FAMILY.search(model or "")
    return ModelLimit(_PUBLISHED[family[1]] if family else LONGEST_REPLY)


def published_context(endpoint: str | None, model: str | None) -> int | None:
    """Return the tokens in a model's context at a known vendor. Another server may give the model fewer."""
    if not model or not (endpoint or "").startswith("https://"):
        return None
    import genai_prices  # It takes half a second to load.

    try:
        found = genai_prices.calc_price(genai_prices.Usage(), model, provider_api_url=endpoint)
    except LookupError:
        return None
    return found.model.context_window


def after_refusal(
    known: ModelLimit, error: BaseException, sent: int, input_tokens: int
) -> tuple[ModelLimit, int] | None:
    """If the error refuses the limit that was sent, return what it teaches and a lower limit to try."""
    text = str(error).lower()
    numbers = [int(number) for number in _NUMBER.findall(text)]
    if not _refuses_limit(error, text, names_its_value=sent in numbers):
        return None

    if context := _CONTEXT.search(text) if _is_about_context(error, text) else None:
        known = known._replace(context=int(context[1]))
        room = known.longest_reply(input_tokens)
        lower = room if room < sent else sent // 4
        return (known, lower) if lower >= _SMALLEST_ROOM else None

    named = [number for number in numbers if _SMALLEST_MAXIMUM <= number < sent]
    if _is_about_context(error, text) and "less than or equal" not in text:
        # The room depends on this request's input, so nothing is learned for the next.
        return (known, sent // 4) if sent // 4 >= _SMALLEST_ROOM else None
    # With no maximum named, the next power of two is tried. That also suits Gemini's "65537 (exclusive)".
    lower = max(named, default=1 << ((sent - 1).bit_length() - 1) if sent > 1 else 0)
    return (known._replace(output=lower), lower) if lower >= _SMALLEST_MAXIMUM else None


def _refuses_limit(error: BaseException, text: str, *, names_its_value: bool) -> bool:
    if (isinstance(error, AgencyError) and error.billable) or _NOT_ABOUT_ITS_SIZE.search(text):
        return False
    if isinstance(error, TransientError):  # A gateway may pass a refusal on as a 500.
        return "(http 5" in text and bool(_NAMES_THE_FIELD.search(text))
    is_throttled = "rate limit" in text and "too large" not in text
    return not is_throttled and bool(
        names_its_value or _NAMES_THE_FIELD.search(text) or _SAYS_TOO_HIGH.search(text)
    )


def _is_about_context(error: BaseException, text: str) -> bool:
    return isinstance(error, ContextOverflowError) or "context" in text
