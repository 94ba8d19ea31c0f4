"""Headless Chromium that reaches nothing but loopback."""

import shutil
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from playwright.async_api import async_playwright

from support.servers import find_server

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@asynccontextmanager
async def browser():
    """Yield a context to open pages in. It fails if a page asks for anything that is not on loopback."""
    program = shutil.which("google-chrome") or find_server("chromium")
    asked = []
    async with async_playwright() as playwright:
        chromium = await playwright.chromium.launch(executable_path=program, args=FLAGS)
        try:
            context = await chromium.new_context(viewport={"width": 1280, "height": 800})
            context.on("request", lambda request: asked.append(request.url))
            yield context
        finally:
            await chromium.close()
    assert [url for url in asked if urlsplit(url).hostname not in (None, "127.0.0.1")] == []
