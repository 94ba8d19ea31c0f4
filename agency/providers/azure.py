"""Azure OpenAI and Microsoft Foundry."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import quote

from agency._calls.prices import Prices
from agency._runtime.threads import in_pool
from agency._util.checks import check_choice, import_extra
from agency.client import Request
from agency.errors import AuthError
from agency.providers._base import DEFAULT_TIMEOUT
from agency.providers._batch_apis.provider import Batchable
from agency.providers._compatible import AZURE_QUIRKS
from agency.providers._http.headers import bearer
from agency.providers._http.keys import ApiKey, Endpoint
from agency.providers._wire import chat, responses
from agency.providers._wire.target import Target

if TYPE_CHECKING:
    from agency.providers._batch_apis.api import BatchApi

_DOMAINS = (
    "openai.azure.com",
    "cognitiveservices.azure.com",
    "services.ai.azure.com",
    "api.cognitive.microsoft.com",
)


class Azure(Batchable):
    """Models deployed on Azure. A model's name is the name of its deployment.

    Args:
        api_key: The default is `AZURE_OPENAI_API_KEY`, else a token in `AZURE_OPENAI_AD_TOKEN`. Those are
            only sent to Azure or to `AZURE_OPENAI_ENDPOINT`. It may be a function, as for `OpenAI`.
        base_url: The resource's URL, with or without `/openai/v1`. The default is `AZURE_OPENAI_ENDPOINT`.
        model: The deployment for requests that name none.
        params: Body fields for every request.
        api: `"responses"` or `"chat"`. The default is Responses on Azure's own v1 API, else Chat
            Completions.
        api_version: Selects the older, dated API in place of v1.
        credential: Signs in through Entra ID in place of a key: any `azure-identity` credential, sync or
            async, or `"default"` for `DefaultAzureCredential`. It needs the `azure` extra.
        timeout: As for `OpenAI`.
        idle_timeout: As for `OpenAI`.
        prices: As for `OpenAI`.
        headers: As for `OpenAI`.
    """

    _KEY_VARIABLES = ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN")

    def __init__(
        self,
        *,
        api_key: ApiKey | None = None,
        base_url: str | None = None,
        model: str | None = None,
        params: Mapping[str, Any] | None = None,
        api: Literal["responses", "chat"] | None = None,
        api_version: str | None = None,
        credential: Any = None,
        timeout: float = DEFAULT_TIMEOUT,
        idle_timeout: float | None = None,
        prices: Prices | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        location = Endpoint(base_url, variable="AZURE_OPENAI_ENDPOINT", default=None, domains=_DOMAINS)
        if api_version or not location.url.endswith("/v1"):
            resource = location.url.removesuffix("/v1").removesuffix("/openai")
            location.url = resource + ("/openai" if api_version else "/openai/v1")
        self.api = api or ("responses" if location.is_vendor and not api_version else "chat")
        check_choice("api", self.api, ("responses", "chat"))
        self._throttles_by_limit = location.is_vendor
        if credential is not None and api_key:
            raise ValueError("Give Azure an api_key or a credential, not both.")
        if credential == "default" and not location.trusted:
            raise ValueError(
                'credential="default" is only used with Azure\'s hosts or AZURE_OPENAI_ENDPOINT.'
            )
        self._api_version = api_version
        self._signs_in_from_environment = credential == "default"
        if api_version and credential is None:
            self._key_headers = _dated_key_headers
        if credential is not None:
            api_key = _token_source(credential, dated=bool(api_version))
        target = Target(endpoint=location.url, native=True, quirks=AZURE_QUIRKS)
        super().__init__(location, target, api_key, model, params, timeout, idle_timeout, prices, headers)

    def _open_batches(self) -> "BatchApi":
        """Return the batch API, for the running event loop."""
        from agency.providers._batch_apis.openai import OpenAIBatches

        query = {"api-version": self._api_version} if self._api_version else None
        api = OpenAIBatches(self._sdk, self._batch_client("AsyncOpenAI", default_query=query), is_own=True)
        api.endpoint = "/chat/completions"  # Azure's guide passes this for Responses too: the lines decide.
        # A resource holds only 500 files that have no expiry. The guide sets one from this version on.
        api.expires_files = not self._api_version or self._api_version >= "2025-03"
        if self._location.is_vendor:
            api.least_poll = 60.0  # Azure asks for no more than one look a minute.
        return api

    def _route(self, request: Request) -> tuple[ModuleType, str]:
        if self.api == "responses":
            return responses, route_path("/responses", self._api_version)
        return chat, route_path("/chat/completions", self._api_version, request.model)


def route_path(route: str, api_version: str | None, deployment: str | None = None) -> str:
    """Return a route's path. The dated API adds its version and, for most routes, the deployment."""
    if not api_version:
        return route
    prefix = f"/deployments/{quote(deployment, safe='')}" if deployment else ""
    return f"{prefix}{route}?api-version={quote(api_version, safe='')}"


def _dated_key_headers(key: str) -> dict[str, str]:
    """The dated API wants a key in a header of its own. An Entra token, which is a JWT, is no key."""
    return bearer(key) if key.startswith("eyJ") else {"api-key": key}


def _token_source(credential: Any, *, dated: bool) -> Callable[[], Awaitable[str]]:
    """Return a source of Entra ID tokens. `azure-identity` keeps a token until it is about to expire."""
    scope = "https://cognitiveservices.azure.com/.default" if dated else "https://ai.azure.com/.default"
    get_token = getattr(credential, "get_token_info", None) or getattr(credential, "get_token", None)
    if get_token is None and credential != "default":
        raise TypeError('credential must be an azure-identity credential, or "default".')
    is_async = inspect.iscoroutinefunction(get_token)
    identity = import_extra(
        "azure.identity.aio" if is_async else "azure.identity", extra="azure", feature="Entra ID"
    )
    if credential == "default":
        credential = identity.DefaultAzureCredential()
    provider = identity.get_bearer_token_provider(credential, scope)

    async def token() -> str:
        try:
            return str(await (provider() if is_async else in_pool(provider)))
        except Exception as error:
            raise AuthError(f"Entra ID gave no token: {error}") from None

    return token
