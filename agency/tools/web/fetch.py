"""Reading the web."""

import ssl
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any

from agency._runtime.threads import in_thread
from agency._util.checks import check_count, check_number
from agency.errors import ToolError
from agency.tools._concurrency import ConcurrencyLimit
from agency.tools.files.pdf import UnreadablePdf, is_pdf, pdf_text
from agency.tools.tool import FunctionTool
from agency.tools.web.addresses import AddressRule, resolve
from agency.tools.web.html import html_text

if TYPE_CHECKING:
    import httpx

_MAX_REDIRECTS = 5
_CONNECTIONS = ConcurrencyLimit(256)  # Shared by every `Fetch`.


class Fetch(FunctionTool):
    """Lets the model read a public web page, a PDF, or other text such as JSON, with a GET.

    Private, loopback and other non-public addresses are refused, after each redirect too. The request goes
    to the very address that was checked, and never through a proxy.

    Args:
        allow_hosts: Hosts that may be read whatever their address.
        allow_private: Lets every address be read.
        timeout: The seconds that a page may take, redirects included. A wait for a free connection does not
            count.
        max_bytes: The most that is read of a page.
    """

    def __init__(
        self,
        *,
        allow_hosts: Iterable[str] = (),
        allow_private: bool = False,
        timeout: float = 20.0,
        max_bytes: int = 2 * 2**20,
    ) -> None:
        check_number("timeout", timeout)
        check_count("max_bytes", max_bytes)
        self._rule = AddressRule(allow_hosts, allow_private)
        self._max_bytes = max_bytes
        self._seconds = timeout
        super().__init__(self._fetch, name="fetch", timeout=timeout)

    async def invoke(self, arguments: str) -> Any:
        async with _CONNECTIONS.slot():  # The timeout starts in `invoke`, so this wait does not count.
            return await super().invoke(arguments)

    async def _fetch(self, url: str) -> str:
        """Get the text of a web page or an API's answer, from its full URL."""
        import httpx

        try:
            target = httpx.URL(url.strip())
            for _ in range(_MAX_REDIRECTS + 1):
                response, body = await self._get(target)
                if not response.has_redirect_location:
                    return await self._as_text(response, body)
                target = target.join(response.headers["location"])
        except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError) as error:
            raise ToolError(f"Could not fetch {url}: {str(error) or type(error).__name__}") from None
        raise ToolError(f"{url} redirects more than {_MAX_REDIRECTS} times.")

    async def _get(self, url: "httpx.URL") -> tuple["httpx.Response", bytes]:
        import httpx

        if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
            raise ToolError(f"Only http and https URLs can be fetched, not {url}.")
        addresses = await resolve(url.raw_host.decode())
        if not self._rule.allows(url.host, addresses):
            raise ToolError(f"{url.host} is not a public address, so it may not be fetched.")
        headers = {"Host": url.netloc.decode(), "User-Agent": "agency-llm", "Accept-Encoding": "identity"}
        extensions = {"sni_hostname": url.raw_host.decode()}
        async with httpx.AsyncClient(verify=await in_thread(_tls), trust_env=False, timeout=None) as client:
            while True:
                pinned = url.copy_with(host=addresses.pop(0))
                request = client.build_request("GET", pinned, headers=headers, extensions=extensions)
                try:
                    response = await client.send(request, stream=True)
                except httpx.ConnectError:
                    if not addresses:
                        raise
                else:
                    return response, b"" if response.has_redirect_location else await self._read(response)

    async def _read(self, response: "httpx.Response") -> bytes:
        # One layer of gzip swells a thousandfold at most; others can swell without limit in one read.
        encoding = response.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise ToolError("The page is compressed in a way that was not asked for.")
        body = bytearray()
        async for data in response.aiter_bytes():
            body += data
            if len(body) > self._max_bytes:
                break
        return bytes(body[: self._max_bytes + 1])

    async def _as_text(self, response: "httpx.Response", body: bytes) -> str:
        from w3lib.encoding import html_to_unicode, http_content_type_encoding

        content_type = response.headers.get("content-type", "text/plain")
        kind = content_type.partition(";")[0].strip().lower()
        kept = body[: self._max_bytes]
        if is_pdf(body):  # Servers often give a PDF another type.
            text = await self._read_pdf(body)
        elif "html" in kind:
            text = await in_thread(lambda: html_text(html_to_unicode(content_type, kept)[1]))
        elif kind.endswith("xml"):
            _, text = await in_thread(lambda: html_to_unicode(content_type, kept))
        elif kind.startswith("text/") or kind.endswith(("json", "yaml", "javascript")):
            # Always given a charset, so that a <meta> tag that the text only quotes is not obeyed.
            _, text = html_to_unicode(f"charset={http_content_type_encoding(content_type) or 'utf-8'}", kept)
        else:
            raise ToolError(f"The page is {kind}, not text.")
        if response.is_error:
            raise ToolError(f"HTTP {response.status_code}: {text[:500]}")
        return text + (f"\n[Cut at {self._max_bytes} bytes.]" if len(body) > self._max_bytes else "")

    async def _read_pdf(self, body: bytes) -> str:
        if len(body) > self._max_bytes:
            raise ToolError(f"The page is a PDF of more than {self._max_bytes} bytes, which is the limit.")
        try:
            return await in_thread(lambda: pdf_text(body, seconds=self._seconds))
        except UnreadablePdf as cause:
            raise ToolError(f"The page {cause}.") from None


@cache
def _tls() -> ssl.SSLContext:
    import httpx

    return httpx.create_ssl_context()
