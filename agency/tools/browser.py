"""A web browser that a model drives."""

import asyncio
import atexit
import concurrent.futures
import logging
import os
import re
import shutil
import tempfile
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Literal, Self
from urllib.parse import urlsplit

from agency._util.checks import check_number, import_extra
from agency._util.forks import after_fork
from agency._util.semaphore import FairSemaphore
from agency._util.threads import start_thread
from agency.errors import ToolError
from agency.messages import Attachment
from agency.tools._addresses import AddressRule
from agency.tools._proxy import REFUSED, Proxy
from agency.tools.tool import FunctionTool

if TYPE_CHECKING:
    from playwright.async_api import BrowserContext, Dialog, Locator, Page, Request

logger = logging.getLogger(__name__)

_PROMPT = (
    "Use a web browser. open: go to url. read: see the page again, or another part of a long one. "
    "click: the element with a ref, such as e5. type: put text in the field or drop-down with a ref; "
    "submit presses Enter. screenshot: see the window, scrolled to ref if given."
)
_PROGRAMS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome")
_INHERITED = ("LANG", "LC_ALL", "LC_CTYPE", "TZ", "TMPDIR", "SYSTEMROOT", "TEMP")
_FLAGS = (
    "--disable-background-networking",
    # Chromium still calls Google. Its own requests get a proxy that does not exist, and pages the real one.
    "--proxy-server=socks5://nowhere.invalid:1",
    "--proxy-bypass-list=<-loopback>",
    # It would describe each form to Google, through the pages' proxy. It never connects to port 1.
    "--autofill-server-url=https://nowhere.invalid:1/",
    # These three would each send traffic around the proxy.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-quic",
    "--webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",  # The headless shell's name for it.
)
_PART_CHARS = 10_000
_MAX_NOTES = 5
_QUIET_SECONDS = 0.3
_SETTLE_SECONDS = 3.0
_FRAME_SECONDS = 2.0
_ELEMENT_SECONDS = 5.0
_START_SECONDS = 60.0
_CLOSE_SECONDS = 10.0
_RETRY_CLOSE_SECONDS = 1.0

_Result = str | list[str | Attachment]


class Browser(FunctionTool):
    """Lets the model open web pages in headless Chromium, read them, click, type and take screenshots.

    It needs the `browser` extra. Every connection that a page makes obeys `Fetch`'s rule on addresses.
    Chromium starts at the first call, with a fresh profile. Every agent that has this object shares its page
    and its cookies, and calls run one at a time.

    Args:
        allow_hosts: Hosts that may be reached whatever their address.
        allow_private: Lets every address be reached.
        timeout: The seconds that an action may take. After that its page is closed.
        executable: The Chromium or Chrome to run. By default, one on `PATH`, or else Playwright's own.
    """

    def __init__(
        self,
        *,
        allow_hosts: Iterable[str] = (),
        allow_private: bool = False,
        timeout: float = 30.0,
        executable: str | os.PathLike[str] | None = None,
    ) -> None:
        check_number("timeout", timeout)
        import_extra("playwright.async_api", extra="browser", feature="Browser")
        self._launcher = _Launcher(AddressRule(allow_hosts, allow_private), timeout, executable)
        self._one_at_a_time = FairSemaphore(1)
        super().__init__(self._browse, name="browser", description=_PROMPT, timeout=None)

    async def _browse(
        self,
        action: Literal["open", "read", "click", "type", "screenshot"],
        url: str | None = None,
        ref: str | None = None,
        text: str | None = None,
        submit: bool = False,
        part: int = 1,
    ) -> _Result:
        match action:
            case "open":
                checked_url = _checked_url(url)
                return await self._run(lambda window: window.open(checked_url))
            case "read":
                return await self._run(lambda window: window.read(part))
            case "click":
                element = _checked_ref(ref)
                return await self._run(lambda window: window.click(element))
            case "type":
                element = _checked_ref(ref)
                if text is None:
                    raise ToolError("Give the text to type.")
                return await self._run(lambda window: window.type(element, text, submit))
            case "screenshot":
                scroll_to = _checked_ref(ref) if ref else None
                return await self._run(lambda window: window.screenshot(scroll_to))

    async def _run(self, action: Callable[["_Window"], Awaitable[_Result]]) -> _Result:
        async with self._one_at_a_time:
            chromium = await self._launcher.running()
            return await chromium.run(action)

    async def aclose(self) -> None:
        """Stop Chromium, as also happens when the program exits. A later call starts a new one."""
        async with self._one_at_a_time:
            await self._launcher.stop()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


def _checked_url(url: str | None) -> str:
    url = (url or "").strip()
    if not re.match(r"https?://", url, re.IGNORECASE):
        raise ToolError(f"Give a url that starts with http:// or https://, not {url!r}.")
    return url


def _checked_ref(ref: str | None) -> str:
    # Anything more would be read as a Playwright selector.
    found = re.fullmatch(r"\[?(?:ref=)?((?:f[0-9]+)?e[0-9]+)\]?", (ref or "").strip())
    if found is None:
        raise ToolError("Give the ref of an element as the page shows it, such as e5.")
    return found[1]


class _Launcher:
    """The Chromium of a `Browser` and of its copies. It is stopped when they are all collected."""

    def __init__(self, rule: AddressRule, timeout: float, executable: str | os.PathLike[str] | None) -> None:
        self._rule = rule
        self._timeout = timeout
        self._executable = executable
        self._forget()
        after_fork(self, _Launcher._forget)

    def _forget(self) -> None:
        self._chromium: _Chromium | None = None

    async def running(self) -> "_Chromium":
        if self._chromium is None or self._chromium.is_broken():
            await self.stop()
            self._chromium = _Chromium(self._rule, self._timeout, self._executable)
            self._finalizer: weakref.finalize[[], _Launcher] = weakref.finalize(self, self._chromium.stop)
        return self._chromium

    async def stop(self) -> None:
        if (chromium := self._chromium) is not None:
            self._forget()
            self._finalizer()
            await asyncio.wrap_future(chromium.ended)


class _Chromium:
    """One run of Chromium and its proxy, on an event loop in a thread of their own.

    Playwright's objects work only on the loop that made them, and the caller's loop may end between calls.
    """

    def __init__(self, rule: AddressRule, timeout: float, executable: str | os.PathLike[str] | None) -> None:
        self._owner = os.getpid()
        self._window: concurrent.futures.Future[_Window] = concurrent.futures.Future()
        self._window.set_running_or_notify_cancel()  # So that a cancelled call does not cancel the start.
        self._stopping: concurrent.futures.Future[None] = concurrent.futures.Future()
        atexit.register(self._stop_and_wait)
        # In debug mode, asyncio would log Playwright's slow callbacks.
        self.ended = start_thread(lambda: asyncio.run(self._main(rule, timeout, executable), debug=False))

    async def _main(
        self, rule: AddressRule, timeout: float, executable: str | os.PathLike[str] | None
    ) -> None:
        self._loop = asyncio.get_running_loop()
        proxy = Proxy(rule)
        try:
            async with proxy.serving() as proxy_url, _launched(executable, proxy_url) as context:
                self._window.set_result(_Window(context, proxy, timeout))
                await asyncio.wrap_future(self._stopping)
        except Exception as error:
            if self._window.done():
                logger.warning("The browser did not stop cleanly: %r", error)
            else:
                logger.warning("The browser could not start: %s", error)
                self._window.set_exception(ToolError(f"The browser could not start. {_start_problem(error)}"))
        finally:
            atexit.unregister(self._stop_and_wait)

    async def run(self, action: Callable[["_Window"], Awaitable[_Result]]) -> _Result:
        window = await asyncio.wrap_future(self._window)
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(window.run(action), self._loop))

    def is_broken(self) -> bool:
        if not self._window.done():
            return False
        return self._window.exception() is not None or self._window.result().is_broken

    def stop(self) -> None:
        if os.getpid() == self._owner:
            with suppress(concurrent.futures.InvalidStateError):
                self._stopping.set_result(None)

    def _stop_and_wait(self) -> None:
        if os.getpid() == self._owner:
            self.stop()
            concurrent.futures.wait([self.ended], _CLOSE_SECONDS)


@asynccontextmanager
async def _launched(
    executable: str | os.PathLike[str] | None, proxy_url: str
) -> AsyncIterator["BrowserContext"]:
    from playwright.async_api import Error, ProxySettings, async_playwright

    if executable is None:
        program = next(filter(None, map(shutil.which, _PROGRAMS)), None)
    elif (program := shutil.which(os.fspath(executable))) is None:
        raise FileNotFoundError(f"There is no program {os.fspath(executable)}.")
    async with AsyncExitStack() as stack:
        home = tempfile.mkdtemp(prefix="agency-browser-")  # The user's own holds their client certificates.
        stack.callback(shutil.rmtree, home, ignore_errors=True)
        playwright = await async_playwright().start()
        stack.push_async_callback(lambda: asyncio.wait_for(playwright.stop(), _CLOSE_SECONDS))
        chromium = await playwright.chromium.launch(
            executable_path=program,
            args=_FLAGS,
            ignore_default_args=["--disable-popup-blocking"],
            env=_environment(home),
            chromium_sandbox=os.name != "posix" or os.geteuid() != 0,  # As root, it refuses to start with it.
            handle_sigint=False,
            timeout=_START_SECONDS * 1000,
        )
        # Without "<-loopback>", Chromium connects directly to loopback and link-local addresses.
        proxy = ProxySettings(server=proxy_url, bypass="<-loopback>")
        context = await chromium.new_context(accept_downloads=False, proxy=proxy)
        context.set_default_timeout(0)  # `_Window.run` limits each action as a whole.
        yield context
        # Stopping Playwright does this too, but not while a forked child holds its pipe open.
        with suppress(Error, TimeoutError):
            await asyncio.wait_for(chromium.close(), _CLOSE_SECONDS)


def _environment(home: str) -> dict[str, str | float | bool]:
    path = os.environ.get("PATH", os.defpath)
    # For a mailto: link Chromium starts the user's mail program without asking, even when it is headless.
    if os.name == "posix" and (do_nothing := shutil.which("true")):
        for name in ("xdg-email", "xdg-open"):
            os.symlink(do_nothing, os.path.join(home, name))
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    return {**inherited, "HOME": home, "PATH": home + os.pathsep + path}


def _start_problem(error: Exception) -> str:
    if "Executable doesn't exist" in str(error):
        return "No Chromium or Chrome is on PATH. Install one, or run: playwright install chromium"
    if re.search("sandboxing failed|No usable sandbox", str(error)):
        return "Chromium's sandbox does not work here. It needs user namespaces or its setuid helper."
    return _first_line(error)


class _Window:
    """The tabs of a running Chromium, and the actions on them. The newest tab is the one that is shown."""

    def __init__(self, context: "BrowserContext", proxy: Proxy, timeout: float) -> None:
        self.is_broken = False
        self._context = context
        self._proxy = proxy
        self._timeout = timeout
        self._shown: Page | None = None  # The tab that the model's refs belong to.
        self._notes: list[str] = []
        self._loading: set[Request] = set()
        self._last_activity = 0.0
        self._failed_navigation = ("", "")
        context.on("close", self._on_close)
        context.on("dialog", self._on_dialog)
        context.on("page", self._on_page)
        context.on("request", self._on_request)
        context.on("requestfinished", self._on_request_end)
        context.on("requestfailed", self._on_request_end)

    async def run(self, action: Callable[["_Window"], Awaitable[_Result]]) -> _Result:
        from playwright.async_api import Error

        self._loading.clear()  # A request that an earlier action left open may never end.
        try:
            async with asyncio.timeout(self._timeout):
                return await action(self)
        except TimeoutError:
            problem = f"Timed out after {self._timeout} s; it may have taken effect."
        except Error as error:
            if not _is_fatal(error):
                raise ToolError(f"Failed: {_first_line(error)}") from None
            problem = "The page crashed or closed."
        try:
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self._close_tabs()
                await self._context.cookies()  # Fails if Chromium itself is gone.
        except (Error, TimeoutError):
            self.is_broken = True
        raise ToolError(f"{problem} No page is open now: open a URL.")

    async def open(self, url: str) -> str:
        from playwright.async_api import Error

        await self._close_tabs()  # A new tab works even if the last one has hung or crashed.
        page = await self._context.new_page()
        try:
            response = await page.goto(url, wait_until="domcontentloaded")
        except Error as error:
            if _is_fatal(error):
                raise
            await _close(page)
            if "Download is starting" in str(error):
                raise ToolError(f"{url} is a file to download, and downloads are off.") from None
            raise ToolError(f"Could not open {url}: {self._why_not_loaded() or _first_line(error)}") from None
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

    async def read(self, part: int) -> str:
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

    async def screenshot(self, ref: str | None) -> _Result:
        if ref is not None:
            async with self._element(ref) as element:
                await element.scroll_into_view_if_needed(timeout=self._element_milliseconds())
        page = await self._newest_tab()
        picture = Attachment(await page.screenshot(), "image/png")
        return [await self._heading(page), picture]

    async def _newest_tab(self) -> "Page":
        if not self._context.pages:
            raise ToolError("No page is open: open a URL.")
        page = self._context.pages[-1]
        if page.url.startswith("chrome-error:"):
            await _close(page)
            advice = "Read the page, or open a URL." if self._context.pages else "Open a URL."
            raise ToolError(f"The new page did not load: {self._why_not_loaded() or 'no answer.'} {advice}")
        return page

    @asynccontextmanager
    async def _element(self, ref: str) -> AsyncIterator["Locator"]:
        from playwright.async_api import Error
        from playwright.async_api import TimeoutError as NotReadyError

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
        self._last_activity = time.monotonic()
        deadline = self._last_activity + min(_SETTLE_SECONDS, self._timeout / 4)
        while self._loading or time.monotonic() < self._last_activity + _QUIET_SECONDS:
            if time.monotonic() > deadline and not any(map(_loads_a_tab, self._loading)):
                break
            await asyncio.sleep(0.05)

    async def _heading(self, page: "Page") -> str:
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

    def _on_close(self, _: "BrowserContext") -> None:
        self.is_broken = True

    async def _on_dialog(self, dialog: "Dialog") -> None:
        from playwright.async_api import Error

        self._note(f"A dialog was answered with OK: {dialog.message}")
        with suppress(Error):  # Its tab may have closed.
            await dialog.accept(dialog.default_value)

    def _on_page(self, page: "Page") -> None:
        self._last_activity = time.monotonic()
        page.on("download", lambda _: self._note("The page offered a file, but downloads are off."))

    def _on_request(self, request: "Request") -> None:
        self._loading.add(request)

    def _on_request_end(self, request: "Request") -> None:
        self._loading.discard(request)
        self._last_activity = time.monotonic()
        if request.failure and _loads_a_tab(request):
            self._failed_navigation = (urlsplit(request.url).hostname or "", request.failure)


async def _close(page: "Page") -> None:
    """Chromium drops a request to close a tab that is just then changing pages, so this repeats it."""
    from playwright.async_api import Error

    with suppress(TimeoutError):
        await asyncio.wait_for(page.close(), _RETRY_CLOSE_SECONDS)
    while not page.is_closed():
        with suppress(Error):
            await page.close(run_before_unload=True)  # Without this argument, Playwright asks only once.
        await asyncio.sleep(0.1)


async def _snapshot(page: "Page") -> str:
    """Return the page's accessibility tree, with a ref for each element.

    Playwright waits for every frame, even one that never loads. At its timeout it leaves those out, and
    fails only if the page itself was not read.
    """
    from playwright.async_api import TimeoutError as NotReadyError

    seconds = _FRAME_SECONDS
    while True:
        with suppress(NotReadyError):
            return await page.aria_snapshot(mode="ai", timeout=seconds * 1000)
        seconds *= 2


def _loads_a_tab(request: "Request") -> bool:
    from playwright.async_api import Error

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
    return bool(re.search("(Page|Target) crashed|has been closed|Connection closed", _first_line(error)))


def _first_line(error: Exception) -> str:
    """Playwright's messages start with the name of its method, and end with a log."""
    return re.sub(r"^\w+\.\w+: (Error: )?", "", str(error).partition("\n")[0])
