"""What a call costs, in US dollars."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache

from agency._calls.usage import BATCH_TIER
from agency.client import Usage
from agency.record import Price
from agency.tokens import total_tokens

Prices = Mapping[str, Price | tuple[float, float]]

_WEB_SEARCH_USD = 0.01  # The fee at OpenAI and at Anthropic.
_SHORT_CALL_TOKENS = 30_000
_BATCH_SHARE = 0.5  # Of the price of tokens, at OpenAI, Azure and Anthropic.
_ROUTED_IMAGE_MODEL = re.compile(r"google/.*-(image|banana)")


class PriceList(dict[str, Price]):
    """A user's `prices=`, checked."""


def as_price_list(prices: Prices | None) -> PriceList:
    if not isinstance(prices, Mapping | None):
        raise TypeError(f"prices must be a dict from a model's name to its Price, not {prices!r}.")
    checked = PriceList()
    for model, price in (prices or {}).items():
        if isinstance(price, tuple | list) and len(price) == 2:
            try:
                price = Price(input=price[0], output=price[1])
            except ValueError as error:
                raise ValueError(f"In the price of {model!r}: {error}") from None
        if not isinstance(price, Price):
            raise ValueError(
                f"The price of {model!r} must be a Price or (input, output), in dollars per million tokens."
            )
        checked[model] = price
    return checked


def price_call(
    usage: Usage,
    *,
    asked: str | None,
    served: str | None = None,
    endpoint: str | None,
    given: Sequence[Mapping[str, Price]],
    reported: float | None = None,
    tier: str | None = None,
    when: float,
) -> float | None:
    """Price a call, for the record and for `Budget` alike. Return None if its price or usage is unknown.

    Args:
        usage: Its tokens.
        asked: The model that was asked for.
        served: The model that the server named, which may be a dated version or a deployment's model.
        endpoint: Where it went.
        given: The user's price lists: the budget's, then the provider's. They come first.
        reported: What the server said that it cost. That comes next, and `genai-prices` last.
        tier: Its service tier or speed. Only `genai-prices` knows what that changes, but for a batch.
        when: Its Unix time, since some prices change with the date or the hour.
    """
    has_usage = bool(total_tokens(usage))
    for prices in given:
        if price := prices.get(asked or "") or prices.get(served or ""):
            is_free = not (price.input or price.output or price.image_output)
            return _at_price(usage, price, tier) if has_usage or is_free else None
    if reported is not None and 0 <= reported < math.inf:
        return reported
    if not has_usage:
        return None
    for model in filter(None, dict.fromkeys([served, asked])):
        if (usd := _published(usage, model, endpoint, tier, when)) is None:
            continue
        # The library lists no batch prices for Azure, nor for some older models.
        if tier == BATCH_TIER and usd == _published(usage, model, endpoint, None, when):
            fees = min(usd, usage.web_searches * _WEB_SEARCH_USD)
            return (usd - fees) * _BATCH_SHARE + fees
        return usd
    return None


def as_if_images(usage: Usage) -> Usage:
    """Return the usage to price when its output is unknown. A text model's price is unchanged."""
    return replace(usage, image_tokens=usage.output_tokens)


def _at_price(usage: Usage, price: Price, tier: str | None) -> float:
    plain = max(0, usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens)
    reads = usage.cache_read_tokens * (price.input if price.cache_read is None else price.cache_read)
    if price.cache_write is None:
        for_an_hour = min(usage.cache_write_1h_tokens, usage.cache_write_tokens)
        writes = ((usage.cache_write_tokens - for_an_hour) * 1.25 + for_an_hour * 2) * price.input
    else:
        writes = usage.cache_write_tokens * price.cache_write
    images = 0 if price.image_output is None else min(usage.image_tokens, usage.output_tokens)
    output = (usage.output_tokens - images) * price.output + images * (price.image_output or 0)
    tokens = plain * price.input + reads + writes + output
    return tokens / 1e6 * (_BATCH_SHARE if tier == BATCH_TIER else 1) + usage.web_searches * _WEB_SEARCH_USD


def _published(usage: Usage, model: str, endpoint: str | None, tier: str | None, when: float) -> float | None:
    """Return the price that `genai-prices` lists, or None."""
    has_extras = usage.cache_write_tokens or usage.image_tokens or usage.web_searches
    if total_tokens(usage) <= _SHORT_CALL_TOKENS and not has_extras:
        price = _short_call_price(model, endpoint, tier, when - when % 60)
        if price is not None:
            return round(_at_price(usage, price, None), 14)
    return _look_up(usage, model, endpoint, tier, when)


@lru_cache(maxsize=256)
def _short_call_price(model: str, endpoint: str | None, tier: str | None, minute: float) -> Price | None:
    """Work out the price per token, since one look-up takes nearly as long as all the rest of a short call.

    Return None unless it gives the listed price of the longest short call, which a fee for each request or a
    higher price for long input would not.
    """
    many = _SHORT_CALL_TOKENS
    probes = [Usage(1, 0), Usage(0, 1), Usage(1, 0, cache_read_tokens=1)]
    inputs, outputs, reads = ((_look_up(each, model, endpoint, tier, minute) or 0) * 1e6 for each in probes)
    price = Price(input=inputs, output=outputs, cache_read=reads)
    longest = Usage(many, many, cache_read_tokens=many // 3)
    listed = _look_up(longest, model, endpoint, tier, minute)
    return price if listed and math.isclose(listed, _at_price(longest, price, None)) else None


def _look_up(usage: Usage, model: str, endpoint: str | None, tier: str | None, when: float) -> float | None:
    import genai_prices  # It takes half a second, so only a program that asks for a price loads it.

    counts = genai_prices.Usage(
        input_tokens=max(usage.input_tokens, usage.cache_read_tokens + usage.cache_write_tokens),
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        cache_write_1h_tokens=min(usage.cache_write_1h_tokens, usage.cache_write_tokens),
        output_image_tokens=min(usage.image_tokens, usage.output_tokens),
        web_searches=usage.web_searches,
    )
    if _ROUTED_IMAGE_MODEL.match(model):  # OpenRouter's entries lack the price of images.
        model, endpoint = model.removeprefix("google/"), None
    context = None if tier is None else {"service_tier": tier, "speed": tier}
    if tier == BATCH_TIER:
        context = {"processing": "batch"}
    moment = datetime.fromtimestamp(when, UTC)
    # The price at this endpoint if the library knows it; else that of the model's own vendor.
    for url in (endpoint, None):
        with suppress(LookupError):
            found = genai_prices.calc_price(
                counts, model, provider_api_url=url, genai_request_timestamp=moment, price_context=context
            )
            if found.total_price:  # The library also lists models for which it has no price.
                unpriced_searches = 0 if found.model_price.web_searches_kcount else usage.web_searches
                return float(found.total_price) + unpriced_searches * _WEB_SEARCH_USD
    return None
