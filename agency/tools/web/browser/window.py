"""The actions on a running Chromium's tabs."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

from playwright.async_api import BrowserContext, CDPSession, Dialog, Error, Locator, Page, Request
from playwright.async_api import TimeoutError as NotReadyError

from agency._runtime.event_loops import cancel_and_wait
from agency.errors import ToolError
from agency.messages import Attachment
from agency.tools.web.browser import Crashed, Result
from agency.tools.web.browser.dialogs import Dialogs
from agency.tools.web.browser.proxy import REFUSED, Proxy

_PART_CHARS = 10_000
_MAX_NOTES = 5
_QUIET_SECONDS = 0.3
_SETTLE_SECONDS = 3.0
_FRAME_SECONDS = 2.0
_NO_PAGE = "net::ERR_ABORTED"  # How a navigation ends that leads to a download or to an empty answer.
_ELEMENT_SECONDS = 5.0
CLOSE_SECONDS = 10.0
_RETRY_CLOSE_SECONDS = 1.0


class Window:
    """The tabs of one conversation, and the actions on them. The newest tab is the one that is shown."""

    def __init__(self, context: BrowserContext, devtools: CDPSession, proxy: Proxy, timeout: float) -> None:
        self.is_broken = False
        self._context = context
        self._devtools = devtools
        self._context_id = ""  # Chromium's name for the context, which is known once a tab is open.
        self._proxy = proxy
        self._timeout = timeout
        self._shown: Page | None = None  # The tab that the model's refs belong to.
        self._dialogs = Dialogs()
        self._notes: list[str] = []
        self._loading: set[Request] = set()
        self._last_activity = 0.0
        self._failed_navigation = ("", "")
        self._navigation_failure = ""  # The error of the current action's last failed navigation.
        self._hidden_tabs_before = 0
        context.on("close", self._on_close)
        context.on("dialog", self._on_dialog)
        context.on("page", self._on_page)
        context.on("request", self._on_request)
        context.on("requestfinished", self._on_request_end)
        context.on("requestfailed", self._on_request_end)

    async def run(self, action: Callable[["Window"], Awaitable[Result]]) -> Result:
        self._loading.clear()  # A request that an earlier action left open may never end.
        self._navigation_failure = ""
        try:
            async with asyncio.timeout(self._timeout):
                self._hidden_tabs_before = await self._count_hidden_tabs()
                return await self._until_dialog(action)
        except TimeoutError:
            failure, problem = ToolError, f"Timed out after {self._timeout} s; it may have taken effect."
        except Error as error:
            if not _is_fatal(error):
                raise ToolError(f"Failed: {first_line(error)}") from None
            failure, problem = Crashed, "The page crashed or closed."
        try:
            async with asyncio.timeout(CLOSE_SECONDS):
                await self._close_tabs()
                await self._context.cookies()  # Fails if Chromium itself is gone.
        except (Error, TimeoutError):
            self.is_broken = True
        raise failure(f"{problem} No page is open now: open a URL.")

    async def _until_dialog(self, action: Callable[["Window"], Awaitable[Result]]) -> Result:
        """Return the action's result, or else the question of a dialog that has blocked its page."""
        self._dialogs.opened.clear()
        acting = asyncio.ensure_future(action(self))
        blocked = asyncio.ensure_future(self._dialogs.opened.wait())
        try:
            await asyncio.wait([acting, blocked], return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel_and_wait(acting, blocked)
        if acting.cancelled():
            return self._dialogs.question() or "A dialog came and went. Read the page."
        return acting.result()

    async def open(self, url: str) -> str:
        await self._close_tabs()  # A new tab works even if the last one has hung or crashed.
        page = await self._context.new_page()
        self._context_id = self._context_id or await _context_id(page)
        try:
            response = await page.goto(url, wait_until="domcontentloaded")
        except Error as error:
            if _is_fatal(error):
                raise
            await _close(page)
            if "Download is starting" in str(error):
                raise ToolError(f"{url} is a file to download, and downloads are off.") from None
            raise ToolError(f"Could not open {url}: {self._why_not_loaded() or first_line(error)}") from None
        if response is not None and response.status >= 400:
            self._note(f"HTTP {response.status}.")
        await self._settle()
        return await self.read(1)

    async def click(self, ref: str) -> str:
        async with self._element(ref) as element:
            await element.click(timeout=self._element_milliseconds(), no_wait_after=True)
        await self._settle()
        return await self.read(1)

    async def type(self, ref: str, text: str, submit: bool) -> str:
        limit = self._element_milliseconds()
        async with self._element(ref) as element:
            if await element.evaluate("element => element.localName", timeout=limit) == "select":
                await element.select_option(text, timeout=limit)
            else:
                await element.fill(text, timeout=limit)
            if submit:
                await element.page.keyboard.press("Enter")
        await self._settle()
        return await self.read(1)

    async def accept(self, dialog: str, text: str | None) -> str:
        await self._dialogs.accept(dialog, text)
        await self._settle()
        return await self.read(1)

    async def dismiss(self) -> str:
        await self._dialogs.dismiss()
        await self._settle()
        return await self.read(1)

    async def read(self, part: int) -> str:
        if question := self._dialogs.question():
            return question
        page = await self._newest_tab()
        parts = _split(await _snapshot(page))
        self._shown = page
        if not 1 <= part <= len(parts):
            raise ToolError(f"There is no part {part}. The page has {len(parts)}.")
        text = f"{await self._heading(page)}\n\n{parts[part - 1]}"
        if len(parts) > 1:
            more = f" For more, read with part={part + 1}." if part < len(parts) else ""
            text += f"\n[Part {part} of {len(parts)}.{more}]"
        return text

    async def screenshot(self, ref: str | None) -> Result:
        if ref is not None:
            async with self._element(ref) as element:
                await element.scroll_into_view_if_needed(timeout=self._element_milliseconds())
        page = await self._newest_tab()
        picture = Attachment(await page.screenshot(), "image/png")
        return [await self._heading(page), picture]

    def _check_no_dialog(self) -> None:
        if question := self._dialogs.question():
            raise ToolError(f"Nothing was done. {question}")

    async def _newest_tab(self) -> Page:
        self._check_no_dialog()
        if not self._context.pages:
            raise ToolError("No page is open: open a URL.")
        page = self._context.pages[-1]
        if _shows_an_error(page):
            await _close(page)
            advice = "Read the page, or open a URL." if self._context.pages else "Open a URL."
            raise ToolError(f"The new page did not load: {self._why_not_loaded() or 'no answer.'} {advice}")
        return page

    @asynccontextmanager
    async def _element(self, ref: str) -> AsyncIterator[Locator]:
        self._check_no_dialog()
        if self._shown is None or self._shown.is_closed():
            await self._newest_tab()
            raise ToolError("The page has changed. Read it again.")
        page = self._shown
        element = page.locator(f"aria-ref={ref}")
        missing = f"The page has no element {ref} now. Read it again."
        try:
            if not await element.count():
                raise ToolError(missing)
            yield element
        except NotReadyError as error:
            if str(error).rstrip().endswith("performing click action"):
                return  # The click was made, and the page's script is still running.
            await page.title()  # If the page has hung, this waits until the action times out.
            if "did not find some options" in str(error):
                raise ToolError(f"{ref} has no such option.") from None
            raise ToolError(f"{ref} is hidden, disabled, read-only or covered by another element.") from None
        except Error as error:
            if "Invalid frame" in str(error):
                raise ToolError(missing) from None
            if not (page.is_closed() and self._context.pages):  # A pop-up may close itself when clicked.
                raise

    def _element_milliseconds(self) -> float:
        return min(_ELEMENT_SECONDS, self._timeout / 2) * 1000

    async def _settle(self) -> None:
        """Wait for a pause in the page's requests. Some pages never pause, so only a navigation must end."""
        began = self._last_activity = time.monotonic()
        while True:
            is_page_due = await self._is_page_due()
            now = time.monotonic()
            is_busy = bool(self._loading) or now < self._last_activity + _QUIET_SECONDS
            if not (
                any(map(_loads_a_tab, self._loading))
                or (is_page_due and now < began + self._timeout / 2)
                or (is_busy and now < began + min(_SETTLE_SECONDS, self._timeout / 4))
            ):
                return
            await asyncio.sleep(0.05)

    async def _is_page_due(self) -> bool:
        """Return whether a new tab or an error page is on its way.

        Chromium may have to start a process for either, and the page makes no request meanwhile.
        """
        has_hidden_tab = await self._count_hidden_tabs() > self._hidden_tabs_before
        if self._navigation_failure == _NO_PAGE:
            return False
        if self._navigation_failure:
            return not any(map(_shows_an_error, self._context.pages))
        return has_hidden_tab

    async def _count_hidden_tabs(self) -> int:
        """Count the tabs that Playwright does not list. It lists a tab once the tab has its first page."""
        targets = (await self._devtools.send("Target.getTargets"))["targetInfos"]
        ours = [target for target in targets if target.get("browserContextId") == self._context_id]
        return max(0, sum(target["type"] == "page" for target in ours) - len(self._context.pages))

    async def _heading(self, page: Page) -> str:
        lines = [f"URL: {page.url[:1000]}", f"Title: {(await page.title())[:300]}"]
        refused = [host for host, reason in self._proxy.failures.items() if reason == REFUSED]
        if refused:
            lines.append(f"[Requests refused, as not to public addresses: {', '.join(refused[:_MAX_NOTES])}]")
        lines += [f"[{note}]" for note in self._notes]
        self._forget_events()
        return "\n".join(lines)

    def _why_not_loaded(self) -> str:
        host, failure = self._failed_navigation
        if "SOCKS" in failure and host in self._proxy.failures:
            failure = f"{host} {self._proxy.failures[host]}."
        self._forget_events()
        return failure

    async def _close_tabs(self) -> None:
        with self._dialogs.closing_tabs():
            for page in self._context.pages:
                await _close(page)
        self._loading.clear()
        self._forget_events()

    def _forget_events(self) -> None:
        self._proxy.failures.clear()
        self._notes.clear()
        self._failed_navigation = ("", "")

    def _note(self, text: str) -> None:
        if len(self._notes) < _MAX_NOTES:
            self._notes.append(text[:500])

    def _on_close(self, _: BrowserContext) -> None:
        self.is_broken = True

    async def _on_dialog(self, dialog: Dialog) -> None:
        if dialog.type != "alert":
            await self._dialogs.add(dialog)
            return
        self._note(f"The page showed an alert: {dialog.message}")  # An alert offers no choice.
        with suppress(Error):  # Its tab may have closed.
            await dialog.accept()

    def _on_page(self, page: Page) -> None:
        self._last_activity = time.monotonic()
        page.on("download", lambda _: self._note("The page offered a file, but downloads are off."))

    def _on_request(self, request: Request) -> None:
        self._loading.add(request)

    def _on_request_end(self, request: Request) -> None:
        self._loading.discard(request)
        self._last_activity = time.monotonic()
        if request.failure and _loads_a_tab(request):
            self._failed_navigation = (urlsplit(request.url).hostname or "", request.failure)
            self._navigation_failure = request.failure


async def _context_id(page: Page) -> str:
    session = await page.context.new_cdp_session(page)
    target = (await session.send("Target.getTargetInfo"))["targetInfo"]
    await session.detach()
    return str(target["browserContextId"])


def _shows_an_error(page: Page) -> bool:
    return page.url.startswith("chrome-error:")


async def _close(page: Page) -> None:
    """Chromium drops a request to close a tab that is just then changing pages, so this repeats it."""
    with suppress(TimeoutError):
        await asyncio.wait_for(page.close(), _RETRY_CLOSE_SECONDS)
    while not page.is_closed():
        with suppress(Error):
            await page.close(run_before_unload=True)  # Without this argument, Playwright asks only once.
        await asyncio.sleep(0.1)


async def _snapshot(page: Page) -> str:
    """Return the page's accessibility tree, with a ref for each element.

    Playwright waits for every frame, even one that never loads. At its timeout it leaves those out, and
    fails only if the page itself was not read.
    """
    seconds = _FRAME_SECONDS
    while True:
        with suppress(NotReadyError):
            return await page.aria_snapshot(mode="ai", timeout=seconds * 1000)
        seconds *= 2


def _loads_a_tab(request: Request) -> bool:
    if not request.is_navigation_request():
        return False
    try:
        return request.frame.parent_frame is None and not request.frame.page.is_closed()
    except Error:  # A new tab has no frame until its first answer.
        return True


def _split(text: str) -> list[str]:
    """Cut a text into parts, at the ends of lines where it can."""
    parts, start = [], 0
    while len(text) - start > _PART_CHARS:
        end = text.rfind("\n", start + _PART_CHARS // 2, start + _PART_CHARS) + 1 or start + _PART_CHARS
        parts.append(text[start:end].removesuffix("\n"))
        start = end
    return [*parts, text[start:] or "(The page is empty.)"]


def _is_fatal(error: Exception) -> bool:
    return bool(re.search("(Page|Target) crashed|has been closed|Connection closed", first_line(error)))


def first_line(error: Exception) -> str:
    """Playwright's messages start with the name of its method, and end with a log."""
    return re.sub(r"^\w+\.\w+: (Error: )?", "", str(error).partition("\n")[0])
