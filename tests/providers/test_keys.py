"""Where keys go. Vendors' URLs are only ever constructed here, never called with a key."""

import logging
import sys
import time

import pytest
from azure.core.credentials import AccessToken

from agency import AgencyError, Agent, AuthError, Cached, DiskCache, Retrying
from agency.providers import Anthropic, Azure, Gemini, HuggingFace, Local, OpenAI, connect
from agency.providers._http.keys import Endpoint

from support.helpers import KEY, PROVIDERS, ask, key_in, provider

SECRET = "hf_environment-secret"
ENDPOINT_VARIABLES = {
    OpenAI: "OPENAI_BASE_URL",
    Azure: "AZURE_OPENAI_ENDPOINT",
    Anthropic: "ANTHROPIC_BASE_URL",
    Gemini: "GOOGLE_GEMINI_BASE_URL",
    HuggingFace: "HF_INFERENCE_ENDPOINT",
}
KEY_VARIABLES = {
    OpenAI: "OPENAI_API_KEY",
    Azure: "AZURE_OPENAI_API_KEY",
    Anthropic: "ANTHROPIC_API_KEY",
    Gemini: "GOOGLE_API_KEY",
    HuggingFace: "HF_TOKEN",
}


@pytest.mark.parametrize("api_key", [None, KEY])
@pytest.mark.parametrize("name", PROVIDERS)
async def test_nothing_from_the_environment_goes_to_a_url_passed_in_code(server, name, api_key, monkeypatch):
    others = [
        "GEMINI_API_KEY",
        "OPENAI_ADMIN_KEY",
        "OPENAI_ORG_ID",
        "OPENAI_PROJECT_ID",
        "ANTHROPIC_AUTH_TOKEN",
        "AZURE_OPENAI_AD_TOKEN",
    ]
    for variable in [*KEY_VARIABLES.values(), *others]:
        monkeypatch.setenv(variable, SECRET)
    for variable in ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(variable, f"X-Gateway: {SECRET}\nauthorization: Bearer {SECRET}")
    monkeypatch.setenv(ENDPOINT_VARIABLES[PROVIDERS[name][0]], "http://127.0.0.1:9")
    server.add("ok")
    await provider(name, server.url, api_key=api_key).complete(ask())
    assert SECRET not in repr(server.requests)
    assert key_in(server.requests[0]) == (api_key or "none")


@pytest.mark.parametrize("name", PROVIDERS)
async def test_the_environment_s_key_goes_to_its_endpoint_and_is_read_when_called(server, name, monkeypatch):
    kind = PROVIDERS[name][0]
    monkeypatch.setenv(ENDPOINT_VARIABLES[kind], server.url)
    client = provider(name, None, api_key=None)
    monkeypatch.setenv(KEY_VARIABLES[kind], f"{SECRET}\r\n")
    server.add("ok")
    await client.complete(ask())
    assert key_in(server.requests[0]) == SECRET


@pytest.mark.parametrize(
    ("url", "trusted"),
    [
        ("https://api.openai.com/v1", True),
        ("https://EU.api.openai.com/v1/", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example.test/v1", False),
        ("https://notapi.openai.com/v1", False),
        ("https://example.test/api.openai.com", False),
    ],
)
def test_only_the_vendor_s_own_https_hosts_are_trusted(url, trusted):
    assert Endpoint(url, variable="UNSET", default=None, domains=["api.openai.com"]).trusted is trusted


@pytest.mark.parametrize("kind", KEY_VARIABLES)
async def test_a_missing_key_is_an_error_at_the_call_before_any_client_exists(kind):
    client = kind(model="m", **({"base_url": "https://r.openai.azure.com"} if kind is Azure else {}))
    with pytest.raises(AuthError, match=f"Set {KEY_VARIABLES[kind]}"):
        await client.complete(ask())


async def test_a_mangled_key_is_explained_without_being_shown(server):
    with pytest.raises(AuthError, match="outside ASCII") as caught:
        await provider("openai-chat", server.url, api_key=f"“{KEY}”").complete(ask())
    assert KEY not in str(caught.value)


@pytest.mark.parametrize("name", PROVIDERS)
async def test_a_key_is_in_nothing_printed_logged_or_stored(server, name, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    server.add("ok")
    inner = provider(name, server.url)
    async with Cached(Retrying(inner), DiskCache(tmp_path)) as client:
        agent = Agent("a", client=client)
        agent.listen("Hi")
        await agent.respond()
    agent.save(tmp_path / "history.json")
    assert KEY not in repr([agent, agent.config, agent.last_reply, client, vars(inner), caplog.text])
    assert all(KEY.encode() not in path.read_bytes() for path in tmp_path.iterdir())


def test_connect_and_the_default_apis():
    client = connect("HuggingFace:org/model:together", timeout=5)
    assert (type(client), client.model) == (HuggingFace, "org/model:together")
    assert connect("openai:m").api == "responses"
    assert connect("openai:m", base_url="http://127.0.0.1:9/v1").api == "chat"
    azure = connect("azure:m", base_url="https://r.openai.azure.com/")
    assert (azure.endpoint, azure.api) == ("https://r.openai.azure.com/openai/v1", "responses")
    for name in ("gpt-6-luna", "openai:", "nobody:m"):
        with pytest.raises(ValueError, match="provider:model"):
            connect(name)
    with pytest.raises(ValueError, match="AZURE_OPENAI_ENDPOINT"):
        connect("azure:m")


async def test_azure_s_dated_api_names_the_deployment_and_uses_its_own_header(server):
    server.add("ok")
    await Azure(base_url=server.url, api_key=KEY, model="a/b", api_version="2024-10-21").complete(
        ask(max_tokens=5)
    )
    [received] = server.requests
    assert received.path == "/openai/deployments/a%2Fb/chat/completions?api-version=2024-10-21"
    assert (received.headers["api-key"], received.headers.get("authorization")) == (KEY, None)
    assert received.body["max_completion_tokens"] == 5


class StubCredential:
    def __init__(self):
        self.scopes = []

    def get_token(self, *scopes, **_options):
        self.scopes += scopes
        return AccessToken("entra-token", int(time.time()) + 3600)


class AsyncStubCredential(StubCredential):
    async def get_token(self, *scopes, **_options):
        return super().get_token(*scopes)


@pytest.mark.parametrize("kind", [StubCredential, AsyncStubCredential, "default"])
async def test_entra_id_gets_one_token_for_many_calls(server, kind, monkeypatch):
    stub = StubCredential() if kind == "default" else kind()
    monkeypatch.setattr("azure.identity.DefaultAzureCredential", lambda: stub)
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.url)
    server.add("a", "b")
    client = Azure(model="m", credential="default" if kind == "default" else stub)
    for _ in range(2):
        await client.complete(ask())
    assert [received.headers["authorization"] for received in server.requests] == ["Bearer entra-token"] * 2
    assert stub.scopes == ["https://ai.azure.com/.default"]


async def test_entra_id_failures_are_explained(server, monkeypatch):
    class Refusing:
        def get_token(self, *_scopes, **_options):
            raise RuntimeError("not signed in")

    monkeypatch.setattr("azure.identity.DefaultAzureCredential", Refusing)
    with pytest.raises(AuthError, match="not signed in"):
        await Azure(base_url=server.url, model="m", credential=Refusing()).complete(ask())
    with pytest.raises(ValueError, match="only used with"):
        Azure(base_url=server.url, credential="default")


def test_a_missing_extra_is_named(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "mistralrs", None)
    monkeypatch.setitem(sys.modules, "azure.identity", None)
    with pytest.raises(AgencyError, match=r"'agency-llm\[local\]'"):
        Local("org/model")
    with pytest.raises(ImportError, match=r"'agency-llm\[azure\]'"):
        Azure(base_url=server.url, credential=StubCredential())
