"""The limit that a `Budget` puts on each attempt: reserving the most that it can cost, and settling."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from typing import Any

from agency._calls.attempt import Attempt
from agency._calls.scope import current_scope
from agency._runtime.forks import after_fork
from agency._runtime.semaphore import FairSemaphore
from agency.errors import AgencyError, BudgetError, RequestError
from agency.record import Price
from agency.tokens import total_tokens
from agency.wrappers.limits import count, shares
from agency.wrappers.limits.cost import NOTHING, UNITS, Amounts, Cost, cost_of
from agency.wrappers.limits.ledger import Change, Ledger, State, T
from agency.wrappers.limits.reservations import InFlight, Reservation

logger = logging.getLogger(__name__)

_POLL = 0.02
_TOKENS_PER_USD = 100_000  # Roughly. It only serves to tell the smaller of two budgets.
# A call may hold the lock of a user's wrapper, for which the calls with reservations are waiting. After these
# seconds the call takes what is free, or is refused if nothing is.
_STALL_BEFORE_TAKING_LESS = 1.0
_STALL_BEFORE_REFUSING = 10.0


class Account:
    """One `Budget` object's access to the totals, which others may share.

    Args:
        ledger: Where the totals are.
        limits: By unit, the most that may be spent.
        name: What errors call the budget.
        period: How often the count starts again.
        prices: The user's prices, or None if it counts no dollars.
    """

    is_slot = False

    def __init__(
        self,
        ledger: Ledger,
        limits: Amounts,
        *,
        name: str,
        period: count.Period | None,
        prices: Mapping[str, Price] | None,
    ) -> None:
        self._ledger = ledger
        self._limits = limits
        self._name = name
        self._period = period
        self.prices = prices
        self._queue = FairSemaphore(1)
        self._has_warned = False
        # The smallest budget comes first, so that a larger one reserves no more than that one allows.
        size = min(limits.get("tokens", math.inf), limits.get("usd", math.inf) * _TOKENS_PER_USD)
        self.order = (1, size, name)
        self._reset()
        after_fork(self, Account._reset)

    def _reset(self) -> None:
        self._id = os.urandom(8).hex()
        self._waiting: set[Attempt] = set()
        self._in_flight = InFlight()  # Only the ledger's changes touch it, so it matches their totals.

    def spent(self) -> count.Spent:
        return self._ledger.update_blocking(lambda state, now: count.spent_in(state, self._unix_time(now)))

    async def admit(self, attempt: Attempt) -> None:
        """Wait until the attempt fits, first come first served. Raise `BudgetError` if it never will."""
        self._lend_prices(attempt)
        cost = cost_of(attempt, self.prices)
        if attempt.is_paid_for:
            reservation = await self._apply(attempt, partial(self._reserve_for_stored_line, attempt, cost))
        else:
            reservation = await self._wait_and_reserve(attempt, cost)
            if self._depends_on_length(cost):
                attempt.reply_limit.reserve(reservation.tokens, self._name)
        attempt.held[self] = reservation
        if attempt.receipt is not None and reservation.count_id is not None:
            budget_id, period = reservation.count_id
            if attempt.receipt.reserved.setdefault(budget_id, (period, cost))[0] != period:
                attempt.receipt.settled.append(budget_id)  # The period that paid for the line is over.

    def settle(self, attempt: Attempt) -> None:
        self._lend_prices(attempt)
        reservation: Reservation = attempt.held.pop(self, None) or Reservation()
        held, used = reservation.amounts, self._used_by(attempt)
        if attempt.receipt and reservation.count_id and reservation.count_id[0] in attempt.receipt.settled:
            used = held
        if attempt.is_sent:  # A user's wrapper may yet correct the usage, and have it settled again.
            attempt.held[self] = reservation._replace(amounts=used)
        # A write may fail without saying whether it took effect. A charge is then made again, which errs on
        # the safe side. A refund is not.
        if charge := {unit: used[unit] - held[unit] for unit in UNITS if used[unit] > held[unit]}:
            self._ledger.update_in_background(partial(self._charge, charge), repeatable=True)
        refund = {unit: held[unit] - used[unit] for unit in UNITS if used[unit] < held[unit]}
        self._ledger.update_in_background(partial(self._refund, attempt, reservation.count_id, refund))

    async def _wait_and_reserve(self, attempt: Attempt, cost: Cost) -> Reservation:
        replaces_stand_in = self in (current_scope().passed or ())
        reserve = partial(self._reserve, attempt, cost, replaces_stand_in)
        self._waiting.add(attempt)
        try:
            if not (attempt.reply_limit.is_asked or replaces_stand_in):
                await asyncio.sleep(0)  # Calls that start together are all counted before any takes a share.
            async with nullcontext() if replaces_stand_in else self._queue:
                if (reservation := await self._apply(attempt, reserve)) is None:
                    logger.info("A call is waiting for others of the budget %r to end.", self._name)
                while reservation is None:
                    await asyncio.sleep(_POLL)
                    reservation = await self._apply(attempt, reserve)
                return reservation
        finally:
            self._waiting.discard(attempt)

    async def _apply(self, attempt: Attempt, reserve: Change[T | AgencyError]) -> T:
        """Apply a change that may reserve. If the caller leaves first, the reservation is taken back."""
        update = self._ledger.submit(reserve)
        try:
            result = update.result() if update.done() else await asyncio.wrap_future(update)
        except BaseException:
            update.add_done_callback(partial(self._take_back, attempt))
            raise
        if isinstance(result, AgencyError):
            raise result
        return result

    def _take_back(self, attempt: Attempt, update: Future[Any]) -> None:
        made = None if update.exception() else update.result()
        if not isinstance(made, Reservation) or made.is_earlier:
            made = Reservation()
        self._ledger.update_in_background(partial(self._refund, attempt, made.count_id, made.amounts))

    def _lend_prices(self, attempt: Attempt) -> None:
        """Have the turn's record priced as this budget prices it."""
        if self.prices:
            attempt.prices = {**self.prices, **attempt.prices}

    def _depends_on_length(self, cost: Cost) -> bool:
        return any(cost.per_token[unit] for unit in self._limits)

    def _used_by(self, attempt: Attempt) -> Amounts:
        if not attempt.is_sent or attempt.outcome == "cached":
            return NOTHING
        usd = None if self.prices is None else attempt.usd(self.prices)
        return {"calls": 1, "tokens": total_tokens(attempt.usage), "usd": usd or 0.0}

    # The methods below are changes to the ledger. A store runs them on its own thread, perhaps twice.

    def _reserve(
        self, attempt: Attempt, cost: Cost, replaces_stand_in: bool, state: State, now: float
    ) -> Reservation | AgencyError | None:
        """Return the attempt's reservation, or an error, or None if it should wait."""
        if (error := self._open(state, now)) is not None:
            return error
        self._in_flight.discard(attempt)
        others = count.reserved_by_others(state, now, self._id).values()
        reserved = {
            unit: self._in_flight.total[unit] + sum(each.get(unit, 0) for each in others) for unit in UNITS
        }
        free = {unit: limit - state.get(unit, 0) for unit, limit in self._limits.items()}
        limit, affordable = attempt.reply_limit, cost.tokens_within(free)

        if affordable < shares.enough(limit):
            # Calls in flight give back the tokens and dollars that they do not use.
            at_best = {unit: left + (unit != "calls") * reserved[unit] for unit, left in free.items()}
            least = shares.least(limit)
            if cost.tokens_within(at_best) < least:
                return self._cannot_pay(at_best, cost.at(least))
            patience = _STALL_BEFORE_REFUSING if affordable < least else _STALL_BEFORE_TAKING_LESS
            if others or self._in_flight.seconds_stalled(by_stand_ins=replaces_stand_in) < patience:
                return None
            if affordable < least:
                return self._cannot_pay(free, cost.at(least))

        tokens = limit.expected
        if self._depends_on_length(cost):
            tokens = shares.share(limit, affordable, len(self._waiting) + reserved["calls"])
        count.add(state, cost.at(tokens))
        return self._hold(attempt, Reservation(cost.at(tokens), count.count_id(state), tokens), state, now)

    def _reserve_for_stored_line(
        self, attempt: Attempt, cost: Cost, state: State, now: float
    ) -> Reservation | AgencyError:
        """Reserve for a line of a batch that is already paid for, unless an earlier run has."""
        if (error := self._open(state, now)) is not None:
            return error
        assert attempt.receipt is not None
        count_id, tokens = count.count_id(state), attempt.reply_limit.expected
        if state["id"] not in attempt.receipt.reserved:
            count.add(state, cost.at(tokens))
            return self._hold(attempt, Reservation(cost.at(tokens), count_id), state, now)
        period, earlier_cost = attempt.receipt.reserved[state["id"]]
        if state["id"] in attempt.receipt.settled or period != count_id[1]:
            return Reservation(count_id=count_id)
        reservation = Reservation(Cost(*earlier_cost).at(tokens), count_id, is_earlier=True)
        return self._hold(attempt, reservation, state, now)

    def _hold(self, attempt: Attempt, reservation: Reservation, state: State, now: float) -> Reservation:
        self._in_flight.add(attempt, reservation.amounts)
        self._publish(state, now)
        return reservation

    def _charge(self, amounts: Amounts, state: State, now: float) -> None:
        self._open(state, now)
        count.add(state, amounts)
        for unit, limit in self._limits.items():
            if state.get(unit, 0) > limit and not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "A call cost more than the budget %r had reserved for it. Of %s %s, %s are now spent or "
                    "reserved.",
                    self._name,
                    _format_amount(limit),
                    unit,
                    _format_amount(state[unit]),
                )

    def _refund(
        self, attempt: Attempt, count_id: count.CountId | None, amounts: Amounts, state: State, now: float
    ) -> None:
        self._open(state, now)
        if count.count_id(state) == count_id:
            count.add(state, {unit: -amount for unit, amount in amounts.items()})
        self._in_flight.discard(attempt)
        self._publish(state, now)

    def _open(self, state: State, now: float) -> RequestError | None:
        """Bring the count up to date. Return an error if it is counted by another period than this budget."""
        count.open_count(state, self._period, self._unix_time(now))
        if self._in_flight.count_id != count.count_id(state):
            self._in_flight = InFlight(count.count_id(state))
        if (period := count.period_of(state)) != self._period:
            return RequestError(
                f"The stored budget {self._name!r} has period={period!r}. Give this one the same period, or "
                "another name."
            )
        return None

    def _publish(self, state: State, now: float) -> None:
        if self._ledger.is_shared:
            count.publish_reserved(state, now, self._id, self._in_flight.total)

    def _unix_time(self, now: float) -> float:
        """A store gives changes its own Unix time, and a ledger in memory a monotonic one."""
        return now if self._ledger.is_shared else time.time()

    def _cannot_pay(self, left: Amounts, needed: Amounts) -> BudgetError:
        unit = max(left, key=lambda unit: needed[unit] > left[unit])
        limit = self._limits[unit]
        return BudgetError(
            f"The budget {self._name!r} of {_format_amount(limit)} {unit} cannot pay for this call: "
            f"{_format_amount(limit - left[unit])} are spent or reserved, and it needs about "
            f"{_format_amount(needed[unit])}. Raise it to go on.",
            name=self._name,
        )


def _format_amount(amount: float) -> str:
    return f"{abs(amount):.8f}".rstrip("0").rstrip(".")
