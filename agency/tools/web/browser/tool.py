"""A web browser that a model drives."""

import os
import re
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Literal, Self

from agency._calls.scope import current_conversation
from agency._runtime.semaphore import FairSemaphore
from agency._runtime.workflows import refuse_io
from agency._util.checks import check_count, check_number, import_extra
from agency.errors import ToolError
from agency.tools.tool import FunctionTool
from agency.tools.web.addresses import AddressRule
from agency.tools.web.browser import Crashed, Result

if TYPE_CHECKING:
    from agency.tools.web.browser.window import Window

_PROMPT = (
    "Use a web browser. open: go to url. read: see the page again, or another part of a long one. "
    "click: the element with a ref, such as e5. type: put text in the field or drop-down with a ref; "
    "submit presses Enter. screenshot: see the window, scrolled to ref if given. "
    "accept, dismiss: answer a dialog that the page has opened."
)


class Browser(FunctionTool):
    """Lets the model open web pages in headless Chromium, read them, click, type and take screenshots.

    It needs the `browser` extra. Every connection that a page makes obeys `Fetch`'s rule on addresses.
    Chromium starts at the first call. Each conversation has pages and cookies of its own, and calls run one
    at a time. A dialog that asks something stays open until a further call accepts or dismisses it.

    Args:
        allow_hosts: Hosts that may be reached whatever their address.
        allow_private: Lets every address be reached.
        timeout: The seconds that an action may take. After that its page is closed.
        executable: The Chromium or Chrome to run. By default, one on `PATH`, or else Playwright's own.
        max_conversations: How many keep their pages and cookies. The one unused for longest loses them first.
    """

    def __init__(
        self,
        *,
        allow_hosts: Iterable[str] = (),
        allow_private: bool = False,
        timeout: float = 30.0,
        executable: str | os.PathLike[str] | None = None,
        max_conversations: int = 16,
    ) -> None:
        check_number("timeout", timeout)
        check_count("max_conversations", max_conversations)
        import_extra("playwright.async_api", extra="browser", feature="Browser")
        from agency.tools.web.browser.chromium import Launcher
        from agency.tools.web.browser.windows import Settings

        rule = AddressRule(allow_hosts, allow_private)
        program = None if executable is None else os.fspath(executable)
        self._launcher = Launcher(Settings(rule, timeout, program, max_conversations))
        self._one_at_a_time = FairSemaphore(1)
        super().__init__(self._browse, name="browser", description=_PROMPT, timeout=None, sequential=True)

    async def _browse(
        self,
        action: Literal["open", "read", "click", "type", "screenshot", "accept", "dismiss"],
        url: str | None = None,
        ref: str | None = None,
        text: str | None = None,
        submit: bool = False,
        part: int = 1,
        dialog: str = "",
    ) -> Result:
        match action:
            case "open":
                checked_url = _checked_url(url)
                # Tried twice, since the new tab may be given a process that died before this call.
                with suppress(Crashed):
                    return await self._run(lambda window: window.open(checked_url))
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
            case "accept":
                return await self._run(lambda window: window.accept(dialog, text))
            case "dismiss":
                return await self._run(lambda window: window.dismiss())

    async def _run(self, action: Callable[["Window"], Awaitable[Result]]) -> Result:
        refuse_io()
        async with self._one_at_a_time:
            chromium = await self._launcher.running()
            return await chromium.run(current_conversation(), action)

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
