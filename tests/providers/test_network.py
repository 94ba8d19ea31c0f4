"""Proxies, private certificate authorities and compression, on each SDK's transport."""

import ssl

import pytest
import trustme
from aiohttp import web

from agency import RequestError
from agency.testing import _formats
from agency.testing.steps import ScriptedAnswer

from support.helpers import ask, free_port, provider, said, wire_of
from support.servers import serving

pytestmark = pytest.mark.parametrize("name", ["openai-chat", "anthropic", "gemini"])


def answering(name, text, seen):
    async def answer(request):
        seen.append(request)
        response = web.json_response(
            getattr(_formats, wire_of(name))(ScriptedAnswer([], said(text), None), "m").plain
        )
        response.enable_compression()
        return response

    return answer


async def test_the_environment_s_proxy_is_used_unless_it_exempts_the_host(server, name, monkeypatch):
    seen, nowhere = [], f"127.0.0.1:{free_port()}"
    async with serving(answering(name, "proxied", seen)) as port:
        monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{port}")
        async with provider(name, f"http://{nowhere}") as client:
            assert (await client.complete(ask())).message.text == "proxied"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        server.add("direct")
        assert (await provider(name, server.url).complete(ask())).message.text == "direct"
    [request] = seen
    assert request.headers["host"] == nowhere
    assert "gzip" in request.headers["accept-encoding"]
    assert "content-length" in request.headers


async def test_a_private_authority_is_trusted_once_the_environment_names_it(name, monkeypatch, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    async with serving(answering(name, "secure", []), ssl_context=context) as port:
        async with provider(name, f"https://127.0.0.1:{port}") as client:
            with pytest.raises(RequestError, match="secure connection"):
                await client.complete(ask())
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        async with provider(name, f"https://127.0.0.1:{port}") as client:
            assert (await client.complete(ask())).message.text == "secure"
