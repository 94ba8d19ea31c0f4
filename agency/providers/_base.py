"""What every provider does around its one attempt."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial
from typing import Any, Self

from agency._calls.attempt import Attempt
from agency._calls.backend import LIMIT_PARAMS, Backend, Stack
from agency._calls.model_limits import ModelLimit
from agency._calls.prices import Prices, as_price_list
from agency._calls.sending import make_attempt
from agency._calls.user_clients import records_attempts
from agency._util.checks import check_nesting, check_number
from agency.client import Delta, Reply, Request
from agency.errors import (
    AgencyError,
    ContextOverflowError,
    IncompleteReplyError,
    OutputError,
    RequestError,
    TransientError,
)
from agency.providers._http.tenant import Tenant
from agency.providers._sink_writer import SinkWriter
from agency.providers._wire.history import repaired, with_recall_in_place
from agency.providers._wire.omissions import (
    IN_THE_HISTORY,
    forces_a_call,
    noting_omissions,
    with_earlier_omissions,
    without_refused,
)
from agency.providers._wire.refusals import is_lasting, named_features
from agency.providers._wire.target import Feature, Target

logger = logging.getLogger(__name__)

DEFAULT_TIMEOUT = 600.0


class Provider(ABC):
    """A client that reaches a model.

    Attributes:
        endpoint: Where requests go.
        model: The model for requests that name none.
        params: Body fields for every request. A request's own `params` win.
        prices: What its models cost, where the user has said.
    """

    api: Any = None
    _service = ""  # Set where one class serves many hosts.
    _throttles_by_limit = False
    _IS_HOSTED = True
    _LIMIT_PARAMS: Sequence[str] = LIMIT_PARAMS
    _CHOICES_PARAM = "n"
    _DEFAULT_MAX_TOKENS: int | None = None

    def __init__(
        self,
        target: Target,
        *,
        model: str | None,
        params: Mapping[str, Any] | None,
        timeout: float,
        prices: Prices | None,
    ) -> None:
        check_number("timeout", timeout)
        self.endpoint = target.endpoint
        self.model = model
        check_nesting("params", params)
        self.params = dict(params or {})
        self.prices = as_price_list(prices)
        self._timeout = timeout
        self._target = target
        self._learned: dict[str | None, Target] = {}  # For each model whose server has refused something.
        self._model_limits: dict[str | None, ModelLimit] = {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}(endpoint={self.endpoint!r}, model={self.model!r})"

    @property
    def _stack(self) -> Stack:
        return Stack(self._backend(), has_ours=True)

    def _backend(self) -> Backend:
        endpoint, model, params = self.endpoint, self.model, self.params
        return Backend(
            self,
            self._service or type(self).__name__.lower(),
            endpoint,
            model,
            params,
            self.prices,
            self._model_limits,
            cache_scope={"endpoint": endpoint, "model": model, "api": self.api, "params": params},
            is_ours=True,
            limit_params=self._LIMIT_PARAMS,
            choices_param=self._CHOICES_PARAM,
            default_max_tokens=self._DEFAULT_MAX_TOKENS,
            throttles_by_limit=self._throttles_by_limit,
            caches_for_an_hour=self._target.prompt_cache == "1h",
            tenant=self._tenant,
            preview=self.preview,
        )

    @records_attempts
    async def complete(self, request: Request) -> Reply:
        """Make one attempt. A reply arrives whole, or this raises an `AgencyError`."""
        request, writer = self._with_defaults(request), SinkWriter(request.sink)
        reply = await self._obtain(
            request,
            lambda sent, target: make_attempt(self._backend(), sent, partial(self._send, target, writer)),
        )
        await writer.finish(reply)
        return reply

    def preview(self, request: Request) -> tuple[str | None, dict[str, Any]]:
        """Return the URL and the JSON body that `complete` would send. It needs no key."""
        request = self._with_defaults(request)
        return self._encode_for(request, self._target_for(request))

    def _encode_for(self, request: Request, target: Target) -> tuple[str | None, dict[str, Any]]:
        return self._encode(without_refused(request, target.refused), target)

    def _with_defaults(self, request: Request) -> Request:
        if not request.messages:
            raise RequestError("The request has no messages.")
        if not request.model or self.params:
            request = _with_fields(
                request, model=request.model or self.model, params={**self.params, **request.params}
            )
        if not request.model:
            raise RequestError(f"No model is named. Pass model= to {type(self).__name__} or to the agent.")
        return with_earlier_omissions(repaired(with_recall_in_place(request)), self._target)

    def _target_for(self, request: Request) -> Target:
        return self._learned.get(request.model, self._target)

    async def _obtain(
        self, request: Request, attempt: Callable[[Request, Target], Awaitable[Reply]]
    ) -> Reply:
        """Ask, and ask again without each optional feature that the server refuses."""
        target = self._target_for(request)
        # The feature that was blamed for each error. If an error repeats, the later guess replaces the first.
        causes: dict[str, Feature | None] = {}
        while True:  # Each round leaves out one more of the few features.
            sent = without_refused(request, target.refused)
            try:
                reply = await attempt(sent, target)
                break
            except (RequestError, ContextOverflowError, TransientError) as error:
                if (feature := self._refused_feature(error, request, target)) is None:
                    raise
                level = logging.WARNING if feature in IN_THE_HISTORY else logging.INFO  # The model sees less.
                name = feature.replace("_", " ")
                logger.log(level, "Asking %r again without the %s. %s", request.model, name, error)
                causes[str(error)] = feature if is_lasting(feature, error) else None
                target = target.without(feature)
        for cause in filter(None, causes.values()):
            self._learned[request.model] = self._target_for(request).without(cause)
        if "forced_call" in target.refused and forces_a_call(request):
            _check_has_call(reply, request)
        return noting_omissions(reply, target.refused, request, target) if target.refused else reply

    def _refused_feature(self, error: AgencyError, request: Request, target: Target) -> Feature | None:
        """Return a feature that the error names and that the request had."""
        for feature in [] if error.billable else named_features(error):
            # A budget may have given the request a limit.
            probe = replace(request, max_tokens=1) if feature == "old_limit_name" else request
            if self._encode_for(probe, target.without(feature)) != self._encode_for(probe, target):
                return feature
        return None

    async def _send(self, target: Target, writer: SinkWriter, attempt: Attempt, request: Request) -> Reply:
        writer.sink = request.sink
        async with await self._prepare():
            attempt.start()
            try:
                return writer.with_stops_applied(
                    await self._attempt_in_time(attempt, request, target, writer)
                )
            except BaseException:
                attempt.received = Delta(writer.text, reasoning=writer.reasoning)
                raise

    async def _attempt_in_time(
        self, attempt: Attempt, request: Request, target: Target, writer: SinkWriter
    ) -> Reply:
        try:
            async with asyncio.timeout(self._timeout) as limit:
                return await self._attempt(attempt, request, target, writer)
        except TimeoutError:
            if not limit.expired():
                raise
            failure = TransientError(f"{self.endpoint} did not finish within timeout={self._timeout} s.")
            failure.billable = failure.timed_out = True
        except TransientError as error:
            failure = error
        if writer.text:
            cut = IncompleteReplyError(str(failure), partial=writer.text, retry_after=failure.retry_after)
            cut.usage, cut.timed_out = failure.usage, failure.timed_out
            raise cut
        failure.needs_retry = self._IS_HOSTED and not failure.timed_out
        raise failure

    async def _tenant(self) -> Tenant:
        """Return whose a request would be if it were made now."""
        return Tenant("")

    @abstractmethod
    def _encode(self, request: Request, target: Target) -> tuple[str | None, dict[str, Any]]:
        """Return the URL, if there is one, and the body."""

    @abstractmethod
    async def _prepare(self) -> AbstractAsyncContextManager[object]:
        """Get ready, and return the semaphore that a call waits on. The time limit starts after both."""

    @abstractmethod
    async def _attempt(self, attempt: Attempt, request: Request, target: Target, writer: SinkWriter) -> Reply:
        """Set the attempt's `body`, ask the model, and give the writer each piece that is streamed."""

    @abstractmethod
    async def aclose(self) -> None:
        """Free the connections that this event loop opened. The provider can still be used afterwards."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


def _check_has_call(reply: Reply, request: Request) -> None:
    """Raise if a model that could only be asked in words to call a tool has not called it."""
    names = [call.name for call in reply.message.tool_calls]
    has_call = bool(names) if request.tool_choice == "required" else request.tool_choice in names
    if not has_call and reply.finish in ("stop", "tool_calls"):
        error = OutputError(
            f"{request.model!r} does not take tool_choice={request.tool_choice!r}, and made no such call "
            "when it was asked to.",
            text=reply.message.text,
        )
        error.billable, error.usage = True, reply.usage
        raise error


def _with_fields(request: Request, **fields: object) -> Request:
    """Like `dataclasses.replace`, which would check and copy all the other fields again on every call."""
    changed = object.__new__(type(request))
    vars(changed).update(vars(request), **fields)
    return changed
