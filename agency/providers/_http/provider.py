"""What the providers that speak HTTP have in common."""

import importlib
import inspect
import json
import os
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing
from types import ModuleType
from typing import TYPE_CHECKING, Any

from agency._calls.attempt import Attempt
from agency._calls.backend import Backend
from agency._calls.prices import Prices
from agency._runtime.event_loops import PerLoop
from agency._runtime.open_files import most_at_once
from agency._util.checks import check_number
from agency.client import Reply, Request
from agency.errors import AuthError
from agency.providers._base import Provider
from agency.providers._http.headers import UserHeaders, bearer, sdk_headers
from agency.providers._http.keys import NO_KEY, ApiKey, Endpoint, Key, KeyFunction, given_key, key_from
from agency.providers._http.tenant import SdkCredentials, Tenant, TenantIds
from agency.providers._sink_writer import SinkWriter
from agency.providers._wire.common import to_json
from agency.providers._wire.reader import BaseReader
from agency.providers._wire.target import Target

if TYPE_CHECKING:
    from agency.providers._http.session import Session


class Hosted(Provider):
    """A provider with a key, and with connections for each event loop."""

    _SDK = "openai"
    _KEY_VARIABLES: tuple[str, ...]
    _signs_in_from_environment = False  # Whether the key function is ours, and finds the environment's login.
    # Static, because a session keeps this function, and a session that refers to its provider is never freed.
    _key_headers: Callable[[str], dict[str, str]] = staticmethod(bearer)

    def __init__(
        self,
        location: Endpoint,
        target: Target,
        api_key: ApiKey | None,
        model: str | None,
        params: Mapping[str, Any] | None,
        timeout: float,
        idle_timeout: float | None,
        prices: Prices | None,
        headers: Mapping[str, str] | None,
        sdk_client: Any = None,
    ) -> None:
        super().__init__(target, model=model, params=params, timeout=timeout, prices=prices)
        if idle_timeout is not None:
            check_number("idle_timeout", idle_timeout)
        self._location = location
        self._given_key = given_key(api_key)
        self._headers = UserHeaders(headers)
        self._idle_timeout = idle_timeout
        self._sdk_client = sdk_client
        self._cloud = _cloud_of(sdk_client)
        self._sdk_credentials = None if sdk_client is None else SdkCredentials(sdk_client)
        self._tenant_ids = TenantIds(self.endpoint)
        self._sessions: PerLoop[Session] = PerLoop(most_users=max_connections)
        # At the first call these imports would stall the loop, and rate-limited calls would go in a burst.
        self._sdk = importlib.import_module(self._SDK)
        importlib.import_module("agency.providers._http.session")

    def _backend(self) -> Backend:
        backend = super()._backend()
        return backend._replace(name=self._cloud) if self._cloud else backend

    async def aclose(self) -> None:
        """Free this event loop's connections, once no call is using them. The provider stays usable."""
        await self._sessions.aclose()

    async def _post(self, url: str, body: dict[str, Any]) -> Any:
        """Make one attempt at a request that is not for a reply, such as for embeddings."""
        async with self._sessions.use(self._open_session) as session:
            return await session.post(url, to_json(body), self._timeout)

    @abstractmethod
    def _route(self, request: Request) -> tuple[ModuleType, str]:
        """Return the wire format, and the path after the endpoint."""

    def _vendor_headers(self, http_client: Any) -> dict[str, str]:
        """Return the headers of every request but the key's, as the vendor's SDK would write them."""
        client = self._sdk.AsyncOpenAI(
            api_key=NO_KEY.reveal(), base_url=self.endpoint, http_client=http_client
        )
        # The SDK would send OpenAI's variables to any host. We send them only where OpenAI's key may go.
        trusted = self._location.trusted and "OPENAI_API_KEY" in self._KEY_VARIABLES
        private = ("openai-organization", "openai-project")
        return sdk_headers(client, "OPENAI_CUSTOM_HEADERS", trusted=trusted, private=private)

    async def _prepare(self) -> AbstractAsyncContextManager[object]:
        return self._sessions.use(self._open_session)

    def _encode(self, request: Request, target: Target) -> tuple[str, dict[str, Any]]:
        wire, path = self._route(request)
        return self.endpoint + path, json.loads(to_json(wire.encode(request, target)))

    async def _attempt(self, attempt: Attempt, request: Request, target: Target, writer: SinkWriter) -> Reply:
        path, content, reader = self._write(request, target, writer)
        return await self._sessions.current().exchange(attempt, self.endpoint + path, content, reader, writer)

    def _write(self, request: Request, target: Target, writer: SinkWriter) -> tuple[str, bytes, BaseReader]:
        """Return a request's path and body, and the reader for its reply."""
        wire, path = self._route(request)
        if request.stop:
            sent = wire.stops(request, target)
            writer.stops = [stop for stop in request.stop if stop not in sent]
        return path, to_json(wire.encode(request, target)), wire.Reader(request, target)

    def _open_session(self) -> "aclosing[Session]":
        from agency.providers._http.senders import ClientSender, DirectSender
        from agency.providers._http.session import Session

        given, idle_timeout = self._headers.values, self._idle_timeout
        if self._sdk_client is not None:
            through_client = ClientSender(self._sdk, self._sdk_client, self.endpoint, given, idle_timeout)
            return aclosing(Session(through_client, NO_KEY))
        key = self._key()
        sender = DirectSender(
            self._sdk,
            lambda http: self._vendor_headers(http) | given,
            self._key_headers_for(key),
            idle_timeout,
            max_connections(),
        )
        return aclosing(Session(sender, key))

    def _key_headers_for(self, key: Key | KeyFunction) -> Callable[[str], dict[str, str]]:
        """Send no placeholder key if one of the user's own headers carries the key."""
        return (lambda _: {}) if key is NO_KEY and self._headers.have_key else self._key_headers

    def _key(self) -> Key | KeyFunction:
        """Return the key that was passed, else the environment's if the endpoint may have it."""
        key = self._given_key or (self._ambient_key() if self._location.trusted else None)
        if key is None and self._location.is_vendor and not self._headers.have_key:
            raise AuthError(f"{self.endpoint} needs a key. Set {self._KEY_VARIABLES[0]}, or pass api_key=.")
        return key or NO_KEY

    async def _tenant(self) -> Tenant:
        """Return whose a request would be if it were made now."""
        headers, given = self._headers.values, self._given_key
        if self._sdk_credentials is not None:
            credentials, may_change = await self._sdk_credentials.read(self._ambient_key())
            return Tenant(await self._tenant_ids.of(headers, credentials), may_change)
        if given is None or self._signs_in_from_environment:
            return Tenant(await self._tenant_ids.of(headers, {}))
        key = await given.ask()
        credentials = {} if key == self._ambient_key() else {"api_key": key.reveal()}
        asked = (given, key) if isinstance(given, KeyFunction) else None
        return Tenant(await self._tenant_ids.of(headers, credentials), asked is not None, asked)

    def _ambient_key(self) -> Key | None:
        keys = (key_from(os.environ.get(variable)) for variable in self._KEY_VARIABLES)
        return next((key for key in keys if key is not None), None)


def max_connections() -> int:
    """A thousand, or half of the files that this process may open if that is fewer."""
    return most_at_once(1000, files_each=2)


def _cloud_of(sdk_client: object) -> str:
    """Return the cloud that a user's SDK client is for, or an empty text."""
    names = " ".join(kind.__name__.lower() for kind in type(sdk_client).__mro__)
    return next((cloud for cloud in ("bedrock", "vertex", "azure") if cloud in names), "")


def url_of(sdk_client: Any, sdk: str, **others: object) -> str:
    """Return the base URL of a user's SDK client, having checked it and the arguments that it replaces."""
    if given := [name for name, value in others.items() if value is not None]:
        raise ValueError(f"sdk_client has its own {given[0]}, so pass only one of the two.")
    is_of_the_sdk = any(kind.__module__.partition(".")[0] == sdk for kind in type(sdk_client).__mro__)
    if not (is_of_the_sdk and inspect.iscoroutinefunction(getattr(sdk_client, "post", None))):
        raise TypeError(
            f"sdk_client must be an async client of the {sdk} package, not {type(sdk_client).__name__}."
        )
    return str(sdk_client.base_url)
