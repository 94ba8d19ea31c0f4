"""A limit on all that is spent."""

import importlib
import logging
import os
import time

from agency._calls.backend import Stack
from agency._calls.prices import Prices, as_price_list
from agency._calls.scope import limited_by
from agency._calls.user_clients import complete_and_record, records_attempts
from agency._util.checks import check_choice, check_count, check_number
from agency.client import Client, Reply, Request, Usage
from agency.errors import RequestError
from agency.wrappers._base import Wrapper
from agency.wrappers.limits.account import Account
from agency.wrappers.limits.cost import price_or_raise
from agency.wrappers.limits.count import Period, Spent, spent_in
from agency.wrappers.limits.stores import open_ledger, read_states

logger = logging.getLogger(__name__)

_KEY_PREFIX = "budget:"


class Budget(Wrapper):
    """Raises `BudgetError` for a call that would pass a limit. It may be anywhere among the wrappers.

    Each attempt reserves its estimated input plus the longest reply that it allows, and settles to the figure
    in the turn's record. A call with no `max_tokens` is sent the limit that was reserved for it. If a call
    would fit once those in flight have settled, it waits for them. A cache hit is free.

    Args:
        client: The client to call.
        calls: The most attempts, retries included.
        tokens: The most input and output tokens.
        usd: The most US dollars. A model with no known price is then a `RequestError`, never free.
        prices: By model, a `Price` or `(input, output)` in dollars per million tokens. They come before the
            provider's, the cost that the server reports, and `genai-prices`.
        store: None for this object alone, a file's path, or a `postgresql://` or `redis://` URL. What is
            spent there lasts.
        name: Budgets in one store are the same budget if their name is the same.
        period: `"day"` or `"month"`, in UTC. The count starts again in each.
    """

    def __init__(
        self,
        client: Client,
        *,
        calls: int | None = None,
        tokens: int | None = None,
        usd: float | None = None,
        prices: Prices | None = None,
        store: str | os.PathLike[str] | None = None,
        name: str = "default",
        period: Period | None = None,
    ) -> None:
        super().__init__(client)
        given = {"calls": calls, "tokens": tokens, "usd": usd}
        limits = {unit: limit for unit, limit in given.items() if limit is not None}
        if not limits:
            raise ValueError("A Budget needs a limit: calls, tokens or usd.")
        for unit, limit in limits.items():
            if unit == "usd":
                check_number(unit, limit, zero_allowed=True)
            else:
                check_count(unit, limit, least=0)
        if period is not None:
            check_choice("period", period, ("day", "month"))
        price_list = None if usd is None and prices is None else as_price_list(prices)
        self._ledger = open_ledger(store, f"{_KEY_PREFIX}{name}")
        self._account = Account(self._ledger, limits, name=name, period=period, prices=price_list)
        if price_list is not None:
            importlib.import_module("genai_prices")  # Now, since it would stall the loop at the first call.
            for fallback in self._stack.fallbacks:
                try:
                    price_or_raise(fallback, Request(), Usage(1), price_list)
                except RequestError as error:  # It would otherwise first show during an outage.
                    logger.warning(
                        "The budget will refuse calls to the fallback %r. %s", fallback.provider, error
                    )

    @property
    def _stack(self) -> Stack:
        stack, prices = super()._stack, self._account.prices
        return stack._replace(prices={**stack.prices, **prices}) if prices else stack

    @property
    def spent(self) -> Spent:
        """The total so far, or in this period. With a store, reading it blocks for a moment."""
        return self._account.spent()

    @records_attempts
    async def complete(self, request: Request) -> Reply:
        """Call the client, with each of its attempts charged to this budget."""
        with limited_by(self._account):
            reply = await complete_and_record(self.client, request)
        await self._ledger.flush()  # So that every sharer's `spent` is right once the caller has the reply.
        return reply

    async def aclose(self) -> None:
        """Close the connection to the store, and the client."""
        await self._ledger.aclose()
        await super().aclose()


async def spending(store: str | os.PathLike[str]) -> dict[str, Spent]:
    """Return what each budget in a store has spent, by its name.

    Args:
        store: The file's path or the URL that the budgets were given.
    """
    states = await read_states(store, _KEY_PREFIX)
    return {name: spent_in(states[name], time.time()) for name in sorted(states)}
