"""What is behind a client. Each provider describes itself once, and wrappers pass the description on."""

import time
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from agency._calls.model_limits import ModelLimit, published_limit
from agency._calls.prices import PriceList, price_call
from agency._calls.tracing import Tracer
from agency._calls.usage import BATCH_TIER, asked_tier, read_count, thinking_budget
from agency.client import Request, Usage
from agency.config import Config
from agency.record import Price

LIMIT_PARAMS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens")

_MAX_DEPTH = 100  # Ends the walk through users' wrappers if an object holds itself.


@dataclass
class Experience:
    """What calls have shown of one client of the user's own.

    Attributes:
        model_limits: As for `Backend`.
        has_asked_a_model: Whether it has ever paid for a reply that none of our clients made.
    """

    model_limits: dict[str | None, ModelLimit] = field(default_factory=dict)
    has_asked_a_model: bool = False


_experiences: dict[int, Experience] = {}  # By `id`, since a user's client need not be hashable.


class Tenant(Protocol):
    """Whose a request is. Its id is equal for equal keys and headers, and is safe to store."""

    @property
    def id(self) -> str: ...

    def keeping_key(self) -> AbstractContextManager[None]:
        """Make the calls in a block as this tenant, whatever key a key function would give by then."""


class Backend(NamedTuple):
    """One provider.

    Attributes:
        provider: The provider itself, or None for a user's client that has no `endpoint`.
        name: The service's name, in lower case.
        endpoint: Where requests go.
        model: The model for requests that name none.
        params: Body fields for every request.
        prices: The provider's `prices=`.
        model_limits: By model, what the server has said of the longest reply.
        cache_scope: What decides a reply besides the request, and so is part of a cache's key.
        is_ours: False for a client of the user's own.
        limit_params: The fields of `params` that limit a reply. A dot leads into an object.
        choices_param: The field that asks for several replies at once.
        default_max_tokens: What the provider sends for a request with no limit, if the format needs one.
        is_limit_withheld: Whether it is a user's wrapper that is not sent a budget's limit.
        throttles_by_limit: Whether the vendor counts a reply's whole limit against the account's rate limit.
        caches_for_an_hour: Whether input may be written to the vendor's cache at the higher, hourly price.
        tenant: Tells whose a request is, so that a stored reply goes to nobody else.
        preview: Returns the URL and the body that a request would be sent as.
        claim_batch_line: Behind a `Batched`, sets aside a stored line for a request, or returns False.
    """

    provider: object | None
    name: str
    endpoint: str | None
    model: str | None
    params: Mapping[str, Any]
    prices: Mapping[str, Price]
    model_limits: dict[str | None, ModelLimit]
    cache_scope: dict[str, Any]
    is_ours: bool = False
    limit_params: Sequence[str] = LIMIT_PARAMS
    choices_param: str = "n"
    default_max_tokens: int | None = None
    is_limit_withheld: bool = False
    throttles_by_limit: bool = False
    caches_for_an_hour: bool = False
    tenant: Callable[[], Awaitable[Tenant]] | None = None
    preview: Callable[[Request], tuple[str | None, dict[str, Any]]] | None = None
    claim_batch_line: Callable[[Request], Awaitable[bool]] | None = None

    @property
    def is_batched(self) -> bool:
        return self.claim_batch_line is not None

    def tier(self, request: Request) -> str | None:
        """Return the tier to price this request at, until a server names one."""
        return BATCH_TIER if self.is_batched else asked_tier(self.params_for(request))

    def price(self, request: Request, usage: Usage, *prices: Mapping[str, Price]) -> float | None:
        """Price a call that is yet to be made, or return None. These prices come before the provider's."""
        return price_call(
            usage,
            asked=request.model or self.model,
            endpoint=self.endpoint,
            given=[*prices, self.prices],
            tier=self.tier(request),
            when=time.time(),
        )

    def params_for(self, request: Request) -> Mapping[str, Any]:
        return {**self.params, **request.params} if self.params else request.params

    def model_limit(self, model: str | None) -> ModelLimit:
        return self.model_limits.get(model) or published_limit(model)

    def asked_limit(self, request: Request) -> int | None:
        """Return the limit that the user has set on a reply, as `max_tokens` or in `params`."""
        params = self.params_for(request)
        in_params = [_at_path(params, path) for path in self.limit_params] if params else []
        return max(filter(None, map(read_count, [request.max_tokens, *in_params])), default=None)

    def choices(self, request: Request) -> int:
        return read_count(_at_path(self.params_for(request), self.choices_param)) or 1

    def with_limit(self, request: Request, tokens: int) -> Request:
        """Limit the reply. A field of `params` that says "no limit", such as None or -1, is left out."""
        params = request.params
        for path in self.limit_params if params else ():
            params = _without_path(params, path)
        return replace(request, max_tokens=tokens, params=params)

    def default_limit(self, request: Request) -> int | None:
        """Return the limit that the provider sets on a reply if the user sets none."""
        if self.default_max_tokens is None:
            return None
        return self.default_max_tokens + thinking_budget(self.params_for(request))


class Stack(NamedTuple):
    """A client, with all that it holds.

    Attributes:
        backend: The provider that a request goes to first.
        fallbacks: The providers that it may go to after that.
        has_ours: Whether any layer is a provider or a wrapper of this library's.
        tracer: That of the outermost `Traced`.
        retries: Whether there is a `Retrying`.
        cache_rejecters: For each `Cached`, the function that stops it from serving a key's reply.
        logs: The file of each `Logged`.
        prices: The `prices=` of each `Budget`.
    """

    backend: Backend
    fallbacks: tuple[Backend, ...] = ()
    has_ours: bool = False
    tracer: Tracer | None = None
    retries: bool = False
    cache_rejecters: tuple[Callable[[str], Awaitable[None]], ...] = ()
    logs: tuple[Path, ...] = ()
    prices: Mapping[str, Price] = {}

    @property
    def backends(self) -> tuple[Backend, ...]:
        return (self.backend, *self.fallbacks)

    @property
    def has_batches(self) -> bool:
        return any(backend.is_batched for backend in self.backends)


def describe(client: object) -> Stack:
    """Return a client's `_stack`. A user's class has none, so its `endpoint` or its `client` is read."""
    layer, own = client, None
    for _ in range(_MAX_DEPTH):
        if isinstance(stack := attribute(layer, "_stack"), Stack):
            if own is None:
                return stack
            # A wrapper may repeat the endpoint of the client that it holds.
            return stack._replace(backend=own) if stack.backend.endpoint == own.endpoint else Stack(own)
        if own is None and attribute(layer, "endpoint"):
            own = _users_backend(layer)
        if (layer := attribute(layer, "client")) is None:
            break
    return Stack(own or Backend(None, type(client).__name__.lower(), None, None, {}, {}, {}, {}))


def agent_span(tracer: Tracer | None, config: Config, backend: Backend) -> AbstractContextManager[object]:
    return nullcontext() if tracer is None else tracer.agent_span(config, backend.name, backend.model)


def attribute(client: object, name: str) -> Any:
    """Read an optional attribute. A user's property may raise, as one does until it is connected."""
    try:
        return getattr(client, name, None)
    except Exception:
        return None


def _users_backend(client: object) -> Backend:
    model, params, prices = (attribute(client, name) for name in ("model", "params", "prices"))
    return Backend(
        client,
        type(client).__name__.lower(),
        str(attribute(client, "endpoint")),
        model if isinstance(model, str) else None,
        params if isinstance(params, dict) else {},
        prices if isinstance(prices, PriceList) else {},
        {},
        {name: attribute(client, name) for name in ("endpoint", "model", "api", "params")},
        preview=attribute(client, "preview"),
    )


def experience_of(client: object) -> Experience:
    if (experience := _experiences.get(id(client))) is None:
        experience = Experience()
        with suppress(TypeError):  # A class with `__slots__` may allow no weak reference.
            weakref.finalize(client, _experiences.pop, id(client), None)
            _experiences[id(client)] = experience
    return experience


def _at_path(params: Any, path: str) -> object:
    for name in path.split("."):
        params = params.get(name) if isinstance(params, Mapping) else None
    return params


def _without_path(params: Mapping[str, Any], path: str) -> Mapping[str, Any]:
    name, _, rest = path.partition(".")
    if not rest:
        return {key: value for key, value in params.items() if key != name}
    return (
        {**params, name: _without_path(params[name], rest)} if isinstance(params.get(name), dict) else params
    )
