"""The HTTP routes of the web page.

The page polls, and gets only what has changed. A request that stayed open would use up one of the six
connections that a browser allows for all its tabs, and would have to be resumed after a drop.
"""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Annotated, Any
from urllib.parse import quote

import fastapi
import pydantic
from fastapi.responses import HTMLResponse, PlainTextResponse, Response
from fastapi.staticfiles import StaticFiles

from agency import AgencyError, Decline, ToolError
from agency._runtime.threads import in_thread
from agency._util.text import digest, fix_surrogates
from agency.cli._web.attachments import Upload
from agency.cli._web.chats import Chats, NotFound
from agency.cli._web.conversation import Entry
from agency.cli._web.guard import Guard
from agency.cli._web.html import draw
from agency.cli._web.panels import panel
from agency.cli._web.run import WarningsToChat
from agency.cli._web.stored import delete_item
from agency.cli._web.systems import ROOT_NAMES
from agency.systems.programs._workspace import Workspace

_LARGEST_DOWNLOAD = 100 * 2**20
_LISTED = 30

# A conversation's id is also the name of its folder, so it must be checked.
_Id = Annotated[str, fastapi.Path(pattern="^[0-9a-f]{16}$")]
_Count = Annotated[int, fastapi.Query(ge=1, le=10**6)]


class _File(pydantic.BaseModel):
    name: str
    data: pydantic.Base64Bytes


class _Message(pydantic.BaseModel):
    key: str = pydantic.Field(pattern="^[0-9A-Za-z]{1,64}$")
    text: str
    files: list[_File] = []
    system: str | None = None


class _Decision(pydantic.BaseModel):
    approved: bool
    reason: str = ""


def make_app(chats: Chats, guard: Guard) -> fastapi.FastAPI:
    systems = chats.systems

    @asynccontextmanager
    async def lifespan(_: fastapi.FastAPI) -> AsyncIterator[None]:
        logging.getLogger("agency").addHandler(handler := WarningsToChat(logging.WARNING))
        yield
        await chats.aclose()
        logging.getLogger("agency").removeHandler(handler)

    app = fastapi.FastAPI(openapi_url=None, lifespan=lifespan)
    app.middleware("http")(guard)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    for kind in (NotFound, ValueError, AgencyError, OSError):
        app.add_exception_handler(kind, _as_response)
    boot = os.urandom(8).hex()  # A page fetches all again if this changes: a crash may lose entries.

    @app.get("/")
    @app.get("/c/{id}")
    async def page() -> HTMLResponse:
        return HTMLResponse(draw("page", systems.labels, systems.model))

    @app.get("/api/state")
    async def state(id: str = "", since: int = 0, listed: _Count = _LISTED, seen: str = "") -> dict[str, Any]:
        """`seen` is the `digest` of the sidebar that the page has, and `listed` is its number of items."""
        latest, runs = await chats.latest(listed + 1), chats.runs
        shown = latest[: max(listed, len(runs) + 1)]
        sidebar = draw("sidebar", shown, systems.labels, runs, id, len(shown) < len(latest))
        shared: dict[str, Any] = {"boot": boot, "digest": digest(sidebar)[:16], "running": len(runs)}
        if shared["digest"] != seen:
            shared["sidebar"] = sidebar
        if (conversation := await chats.find(id)) is None:
            return shared
        run = chats.runs.get(id)
        shared["conversation"] = {
            "title": conversation.title,
            "system": systems.labels[conversation.system],
            "version": conversation.version,
            "spent": str(conversation.spent),
            "status": run.status if run else "",
            "takesText": run is None or run.takes_text,
        }
        # A long reply is slow to draw, so a thread draws it. The thread gets copies, as the run goes on.
        changed = [(number, replace(entry)) for number, entry in conversation.changed_since(since)]
        shared["conversation"]["entries"] = await in_thread(lambda: _drawn(id, changed)) if changed else []
        return shared

    @app.get("/api/panels/{name}")
    async def show_panel(name: str, id: str = "", agent: str = "") -> PlainTextResponse:
        conversation = await chats.find_or_blank(id)
        return PlainTextResponse(await panel(name, conversation, systems, agent))

    @app.post("/api/conversations/{id}/messages", status_code=204)
    async def send(id: _Id, message: _Message) -> None:
        if message.system not in (None, *ROOT_NAMES):
            raise ValueError(f"There is no system {message.system!r}.")
        files = [Upload(fix_surrogates(file.name), file.data) for file in message.files]
        await chats.send(id, message.key, fix_surrogates(message.text), files, message.system)

    @app.post("/api/conversations/{id}/cancel", status_code=204)
    async def cancel(id: _Id) -> None:
        if run := chats.runs.get(id):
            await run.stop("cancelled")

    @app.post("/api/conversations/{id}/approvals/{number}", status_code=204)
    async def decide(id: _Id, number: int, decision: _Decision) -> None:
        await chats.decide(id, number, decision.approved or Decline(fix_surrogates(decision.reason.strip())))

    @app.post("/api/conversations/{id}/offers/{number}", status_code=204)
    async def go_on(id: _Id, number: int) -> None:
        await chats.go_on(id, number)

    @app.get("/api/conversations/{id}/images/{key}/{number}")
    async def image(id: _Id, key: str, number: int) -> Response:
        images = await systems.histories.images(id, key)
        if not 0 <= number < len(images):
            raise NotFound("There is no such image.")
        return Response(images[number].data, media_type=images[number].media_type)

    @app.delete("/api/conversations/{id}", status_code=204)
    async def delete(id: _Id) -> None:
        await chats.delete(id)

    @app.delete("/api/stored/{kind}/{key}", status_code=204)
    async def delete_stored(kind: str, key: str, id: str = "") -> None:
        await delete_item(kind, key, await chats.find_or_blank(id), systems)

    @app.get("/api/files")
    async def download(id: str, name: str) -> Response:
        conversation = await chats.find_or_blank(id)
        data = await in_thread(lambda: _read(systems.workspace_of(conversation), name))
        # The file is only ever downloaded. A page that a model wrote would run with this site's rights.
        saved_as = f"attachment; filename*=UTF-8''{quote(PurePosixPath(name).name, safe='')}"
        return Response(
            data, media_type="application/octet-stream", headers={"Content-Disposition": saved_as}
        )

    return app


def _drawn(id: str, entries: list[tuple[int, Entry]]) -> list[tuple[int, str]]:
    return [(number, draw("entry", entry, id)) for number, entry in entries]


def _read(folder: Path, name: str) -> bytes:
    """Return one of the files that the panel lists, which leaves out hidden ones such as `.env`."""
    if not folder.is_dir() or "\0" in name:
        raise NotFound(f"There is no file {name}.")
    target = os.path.realpath(folder / name)  # A link may lead to a hidden file.
    name = os.path.relpath(target, folder.resolve())
    if any(part.startswith(".") for part in Path(name).parts):
        raise NotFound("That file is hidden, or outside the workspace.")
    try:
        data = Workspace(folder).read_bytes(name, _LARGEST_DOWNLOAD + 1)
    except ToolError as error:
        raise NotFound(str(error)) from None
    if len(data) > _LARGEST_DOWNLOAD:
        raise ValueError(f"{name} is larger than 100 MiB. It is in {folder}.")
    return data


def _as_response(_: fastapi.Request, error: Exception) -> Response:
    status = 404 if isinstance(error, NotFound) else 400 if isinstance(error, ValueError) else 500
    return PlainTextResponse(fix_surrogates(str(error)), status)
