"""One attempt at a provider, or one cache hit, from the wait for its limits to its price."""

import time
import weakref
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, Self

from agency._calls.backend import Backend
from agency._calls.prices import as_if_images, price_call
from agency._calls.receipt import Receipt
from agency._calls.reply_limit import ReplyLimit
from agency._calls.usage import without_nonsense
from agency._runtime.workflows import monotonic
from agency.client import Delta, Reply, Request, Usage
from agency.errors import AgencyError, IncompleteReplyError
from agency.messages import Message
from agency.record import CallOutcome, CallRecord, Price, Purpose
from agency.tokens import estimate_input, estimate_tokens, estimate_written, total_tokens

_TOKENS_IN_TRANSIT = 256
_TOKENS_OF_UNSEEN_REPLY = 2048
_FAST_TOKENS_PER_SECOND = 250
_SHORTEST_CACHED_INPUT = 512
_NO_USAGE = Usage()
_NO_REQUEST = Request()
_NOTHING = Delta()


class Limit(Protocol):
    """A budget, a rate or a number of slots, which each attempt in its scope must pass.

    Attributes:
        order: Every attempt passes its limits in this order, so that two never wait for each other.
        is_slot: Whether it limits the attempts in flight. A call made inside an attempt takes no second slot.
    """

    order: tuple[Any, ...]
    is_slot: bool

    async def admit(self, attempt: "Attempt") -> None:
        """Wait until the attempt may be sent, or raise. What is reserved is noted in `attempt.held`."""

    def settle(self, attempt: "Attempt") -> None:
        """Replace what the attempt holds, if anything, with what it used. This never waits or raises."""


class Exchange(NamedTuple):
    """What an attempt sent and got, for a log.

    Attributes:
        request: What was asked.
        body: What the provider made of it. It is None for a cache hit and for a client of the user's own.
        result: The reply or the error.
        partial: The text that had been streamed before an error.
    """

    request: Request
    body: bytes | Mapping[str, Any] | None
    result: Reply | BaseException
    partial: str


class Attempt:
    """What becomes a `CallRecord`. It is priced only if someone asks.

    Attributes:
        backend: The provider that it goes to.
        request: What it asks. This is dropped when it ends, since a record outlives the messages.
        body: What the provider sent. This is dropped likewise.
        exchange: Set when it ends, and dropped once it has been recorded.
        on_change: Each is called if its record changes after that.
        is_sent: Whether it got past its limits. If not, it is neither recorded nor charged.
        started: When it was sent, by `monotonic`.
        sent_at: The same, in Unix seconds.
        held: What each limit has reserved or charged for it.
        receipt: For a line of a batch, what budgets have charged. See `Receipt`.
        batch_line: The id of that line, once it has one.
        prices: The `prices=` of its budgets, which come before the provider's.
        may_wait_for_a_lock: Whether it stands in for a user's wrapper. See `user_clients.py`.
        received: What had been streamed when it failed, for an estimate if no usage arrives.
        estimated: Whether `usage` is an estimate.
        replayed_usage: For a cache hit, which has no `usage`, that of the call that made its reply.
        retry_after: The pause that its server asked for.
        invalidators: Each stops one cache from serving its reply again.
        cache_keys: The keys under which those caches hold its reply.
    """

    outcome: CallOutcome = "failed"
    error: str | None = None
    usage = replayed_usage = _NO_USAGE
    estimated = False
    agent: str | None = None
    batch_line: str | None = None
    purpose: Purpose = "reply"
    is_sent = False
    waited = seconds = retry_after = 0.0
    may_wait_for_a_lock = False
    received = _NOTHING
    body: bytes | Mapping[str, Any] | None = None
    exchange: Exchange | None = None
    on_change: tuple[Callable[["Attempt"], None], ...] = ()
    invalidators: tuple[Callable[[], Awaitable[None]], ...] = ()
    cache_keys: tuple[str, ...] = ()
    _served_model: str | None = None
    _reported_usd: float | None = None
    _tier: str | None = None
    _message: "weakref.ref[Message] | None" = None
    _reply_limit: ReplyLimit | None = None
    _input_tokens: int | None = None

    def __init__(self, backend: Backend, request: Request, receipt: Receipt | None = None) -> None:
        self.backend = backend
        self.request = request
        self.asked_model = request.model or backend.model
        self.started = monotonic()
        self.held: dict[Limit, Any] = {}
        self.prices: Mapping[str, Price] = {}
        self.receipt = receipt
        self.sent_at = time.time()
        if receipt is not None and receipt.is_stored:
            self.is_sent = True
            if receipt.limit is not None:
                self.reply_limit.reserve(receipt.limit, receipt.cut_by)

    @classmethod
    def made(cls, backend: Backend, request: Request, started: float, result: Reply | BaseException) -> Self:
        """Return an attempt that has ended without passing any limits, as a cache hit does."""
        attempt = cls(backend, request)
        attempt.is_sent, attempt.started = True, started
        attempt.end(result)
        return attempt

    @property
    def input_tokens(self) -> int:
        """A cautious estimate of the request's input."""
        if self._input_tokens is None:
            self._input_tokens = estimate_input(self.request)
        return self._input_tokens

    @property
    def reply_limit(self) -> ReplyLimit:
        if self._reply_limit is None:
            self._reply_limit = ReplyLimit(self.backend, self.request)
        return self._reply_limit

    @property
    def is_paid_for(self) -> bool:
        """Whether it only collects a line of a batch that was sent earlier, so that no limit may stop it."""
        return self.receipt is not None and self.receipt.is_stored

    @property
    def has_received(self) -> bool:
        return self.received != _NOTHING

    def start(self) -> None:
        """Note that the waits are over and the request goes out."""
        now = monotonic()
        self.is_sent, self.waited, self.started = True, now - self.started, now
        self.sent_at = time.time()

    def end(self, result: Reply | BaseException) -> None:
        self.seconds = monotonic() - self.started
        partial = self.received.text or (result.partial if isinstance(result, IncompleteReplyError) else "")
        self.exchange = Exchange(self.request, self.body, result, partial)
        if isinstance(result, BaseException):
            self._note_failure(result, self.received.reasoning + partial)
        elif result.cached:
            self.outcome, self.replayed_usage = "cached", self._read_bill(result)[0]
        else:
            self.outcome, self._message = "ok", weakref.ref(result.message)
            self.usage, self.estimated = self._read_bill(result)
        self.request, self.body, self.received = _NO_REQUEST, None, _NOTHING

    def dearest_usage(self, output_tokens: int) -> Usage:
        """Return the usage that costs the most: vendors charge extra for input that they write to a cache."""
        written = self.input_tokens if self.input_tokens >= _SHORTEST_CACHED_INPUT else 0
        return Usage(
            self.input_tokens,
            output_tokens,
            cache_write_tokens=written,
            cache_write_1h_tokens=written if self.backend.caches_for_an_hour else 0,
        )

    def produced(self, reply: Reply) -> bool:
        return self._message is not None and self._message() is reply.message

    def reject(self) -> None:
        """Note that its reply did not fit `output=`. A cache hit stays one."""
        self.error = "OutputError"
        if self.outcome == "ok":
            self.outcome = "rejected"
        self._changed()

    def correct_usage(self, usage: Usage) -> None:
        self.usage, self.estimated = usage, False
        self._changed()

    async def invalidate(self) -> None:
        """Stop caches from serving its reply again."""
        for invalidate in self.invalidators:
            await invalidate()

    def usd(self, *prices: Mapping[str, Price]) -> float | None:
        """Return its price, or None if that is not known. These prices come before all others."""
        if self.outcome in ("failed", "cached") and not total_tokens(self.usage):
            return 0.0
        return self._price(as_if_images(self.usage) if self.estimated else self.usage, *prices)

    def original_usd(self) -> float | None:
        """Like `usd`, but price a cache hit as the call that made its reply."""
        return self._price(self.replayed_usage) if self.outcome == "cached" else self.usd()

    def _price(self, usage: Usage, *prices: Mapping[str, Price]) -> float | None:
        return price_call(
            usage,
            asked=self.asked_model,
            served=self._served_model,
            endpoint=self.backend.endpoint,
            given=[*prices, self.prices, self.backend.prices],
            reported=self._reported_usd,
            tier=self._tier,
            when=self.sent_at,
        )

    def record(self) -> CallRecord:
        return CallRecord(
            agent=self.agent or "",
            purpose=self.purpose,
            outcome=self.outcome,
            model=self._served_model or self.asked_model,
            error=self.error,
            usage=self.usage,
            usd=self.usd(),
            estimated=self.estimated,
            waited=round(self.waited, 3),
            seconds=self.seconds,
        )

    def _changed(self) -> None:
        for notify in self.on_change:
            notify(self)

    def _read_bill(self, reply: Reply) -> tuple[Usage, bool]:
        """Note what decides a reply's price. Return its usage, and whether that is an estimate."""
        self._served_model, self._reported_usd, self._tier = reply.model, reply.reported_usd, reply.tier
        usage = reply.usage if self.backend.is_ours else without_nonsense(reply.usage)
        if usage.input_tokens:
            return usage, False
        written = usage.output_tokens or min(estimate_written(reply.message), self.reply_limit.total)
        return replace(usage, input_tokens=self.input_tokens, output_tokens=written), True

    def _note_failure(self, error: BaseException, received: str) -> None:
        # Only the class: an error's text may quote the request, and its traceback holds all of it.
        self.error = type(error).__name__
        self._tier = self.backend.tier(self.request)
        if isinstance(error, AgencyError):
            self.retry_after = getattr(error, "retry_after", None) or 0.0
            if error.usage is not None and total_tokens(usage := without_nonsense(error.usage)):
                self.usage = usage
                return
            if not (error.billable or self.has_received):
                return
        # The request went out and was not refused, so the vendor may bill it. A cancellation is such a case.
        self.usage, self.estimated = self._estimate_cut_usage(received), True

    def _estimate_cut_usage(self, received: str) -> Usage:
        limit = self.reply_limit
        if self.backend.is_batched:  # The vendor goes on with the batch, and the wait says nothing of length.
            return self.dearest_usage(limit.expected * limit.choices)
        # A vendor stops a stream soon after its reader has gone, but finishes any other reply.
        unseen = _TOKENS_OF_UNSEEN_REPLY if self.request.sink is None else _TOKENS_IN_TRANSIT
        written = max(estimate_tokens(received), int(self.seconds * _FAST_TOKENS_PER_SECOND)) + unseen
        return Usage(self.input_tokens, min(written * limit.choices, limit.total))
