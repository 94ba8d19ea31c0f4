"""The batch APIs of `FakeServer`."""

import asyncio
import itertools
import json
import re
import time
from collections import deque
from collections.abc import Awaitable, Callable

from aiohttp import BodyPartReader, web

from agency.providers._wire.common import Json
from agency.testing._batch_formats import FakeBatch, anthropic_batch, openai_batch, result_lines
from agency.testing._formats import error_body
from agency.testing.steps import Fault

BATCH_PATH = re.compile(r"/(files|batches|messages/batches)(?:/([^/]+))?(?:/(content|cancel|results))?$")

# By the method, whether the path has an id, and its last part. Only OpenAI's API has files.
_FILE_CALLS = {
    ("POST", False, None): "upload",
    ("GET", True, "content"): "results",
    ("DELETE", True, None): "delete",
}
_BATCH_CALLS = {
    ("POST", False, None): "create",
    ("GET", False, None): "list",
    ("GET", True, None): "status",
    ("GET", True, "results"): "results",
    ("POST", True, "cancel"): "cancel",
}
CALLS = tuple(dict.fromkeys([*_FILE_CALLS.values(), *_BATCH_CALLS.values()]))
_LINE_ID = re.compile(r"[a-zA-Z0-9_-]{1,64}")


class _Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.fault = Fault.status(status, message, code="invalid_request_error")


class BatchServer:
    """Keeps files and batches.

    Args:
        answer: Given a line's path and body, and the request that made its batch, returns a reply's body or a
            `Fault`.
    """

    def __init__(self, answer: Callable[[str, Json, web.BaseRequest], Awaitable[Json | Fault]]) -> None:
        self.batches: list[FakeBatch] = []
        self.uploads: list[dict[str | None, bytes]] = []  # Each upload's form fields, without the file.
        self.faults: dict[str, deque[Fault]] = {call: deque() for call in CALLS}
        self._answer = answer
        self._files: dict[str, bytes] = {}
        self._file_numbers = itertools.count(1)
        self._work: dict[str, asyncio.Task[None]] = {}

    async def handle(self, request: web.BaseRequest, path: re.Match[str]) -> web.StreamResponse:
        kind, name, action = path.groups()
        wire_format = "anthropic" if kind == "messages/batches" else "chat"
        call = (_FILE_CALLS if kind == "files" else _BATCH_CALLS).get((request.method, bool(name), action))
        fault = self.faults[call].popleft() if call and self.faults[call] else None
        try:
            if fault is None or fault.kind not in ("status", "raw"):
                answer = await (
                    self._file(call, name, request)
                    if kind == "files"
                    else self._batch(call, name, wire_format, request)
                )
        except _Refused as refused:
            fault = refused.fault
        if fault is not None and fault.kind == "status":
            await request.release()
            error = error_body(wire_format, fault)
            return web.json_response(error, status=fault.http_status, headers=fault.headers)
        if fault is not None and fault.kind == "raw":
            await request.release()
            return web.Response(body=b"".join(fault.body), status=fault.http_status, headers=fault.headers)
        if fault is not None:  # The call has taken effect, and its answer is lost.
            if fault.kind == "stall":
                await asyncio.Event().wait()
            assert request.transport is not None
            request.transport.abort()
        return web.Response(body=answer) if isinstance(answer, bytes) else web.json_response(answer)

    async def _file(self, call: str | None, name: str, request: web.BaseRequest) -> Json | bytes:
        if call == "upload":
            parts = {}
            async for part in await request.multipart():
                assert isinstance(part, BodyPartReader)
                chunks = []
                while chunk := await part.read_chunk(2**20):  # `read` has a limit on size.
                    chunks.append(chunk)
                parts[part.name] = b"".join(chunks)
            if parts.get("purpose") != b"batch":
                raise _Refused(400, "The purpose must be batch.")
            about = {"object": "file", "filename": "batch.jsonl", "purpose": "batch", "status": "processed"}
            content = parts.pop("file")
            self.uploads.append(parts)
            return about | {"id": self._keep(content), "bytes": len(content), "created_at": int(time.time())}
        if call is None or name not in self._files:
            raise _Refused(404, "No such file.")
        if call == "delete":
            del self._files[name]
            return {"id": name, "object": "file", "deleted": True}
        return self._files[name]

    async def _batch(
        self, call: str | None, name: str, wire_format: str, request: web.BaseRequest
    ) -> Json | bytes:
        describe = anthropic_batch if wire_format == "anthropic" else openai_batch
        own = [batch for batch in self.batches if batch.is_anthropic == (wire_format == "anthropic")]
        if call == "create":
            return describe(self._create(json.loads(await request.content.read()), wire_format, request))
        if call == "list":
            return _page([describe(batch) for batch in reversed(own)], request)
        batch = next((batch for batch in own if batch.id == name), None)
        if call is None or batch is None:
            raise _Refused(404, "No such batch.")
        if call == "results":
            if not batch.ended:
                raise _Refused(400, "The batch has not ended.")
            return b"".join(result_lines(batch))
        if call == "cancel":
            if batch.ended:
                raise _Refused(409 if wire_format == "chat" else 400, "The batch has ended.")
            self._work[batch.id].cancel()
            self._end(batch, "cancelled")
        return describe(batch)

    def _create(self, body: Json, wire_format: str, request: web.BaseRequest) -> FakeBatch:
        if wire_format == "anthropic":
            lines = [(line["custom_id"], "/v1/messages", line["params"]) for line in body["requests"]]
        elif body.get("input_file_id") in self._files:
            rows = map(json.loads, self._files[body["input_file_id"]].splitlines())
            lines = [(row["custom_id"], row["url"], row["body"]) for row in rows]
            kinds = {(url, each.get("model")) for _, url, each in lines}
            # Azure takes "/chat/completions" for lines of any route.
            if len(kinds) > 1 or body["endpoint"] not in (lines[0][1], "/chat/completions"):
                raise _Refused(400, "All of a batch's lines must have its endpoint, and one model.")
        else:
            raise _Refused(404, "No such file.")
        ids = [line for line, _, _ in lines]
        if len(set(ids)) < len(ids) or not all(map(_LINE_ID.fullmatch, ids)):
            raise _Refused(400, "Each custom_id must be unique, and of at most 64 plain characters.")
        if any(each.get("stream") for _, _, each in lines):
            raise _Refused(400, "A batch cannot stream.")
        if len(lines) > (100_000 if wire_format == "anthropic" else 50_000):
            raise _Refused(400, "The batch has too many requests.")
        batch = FakeBatch(f"batch_{len(self.batches) + 1}", ids, None if wire_format == "anthropic" else body)
        self.batches.append(batch)
        self._work[batch.id] = asyncio.create_task(self._run(batch, lines, request))
        return batch

    async def _run(
        self, batch: FakeBatch, lines: list[tuple[str, str, Json]], request: web.BaseRequest
    ) -> None:
        for line, path, body in lines:
            answer = await self._answer(path, body, request)
            if isinstance(answer, Fault) and answer.kind in ("stall", "pings"):
                return  # The batch now stays in progress until it is cancelled.
            batch.answers[line] = answer
            await asyncio.sleep(0)
        has_expired = "expired" in map(batch.outcome, batch.lines)
        self._end(batch, "expired" if has_expired else "completed")

    def _end(self, batch: FakeBatch, status: str) -> None:
        batch.status = status
        if not batch.is_anthropic:
            for field, failed in (("output_file_id", False), ("error_file_id", True)):
                if content := b"".join(result_lines(batch, failed=failed)):
                    batch.files[field] = self._keep(content)

    def _keep(self, content: bytes) -> str:
        name = f"file-{next(self._file_numbers)}"
        self._files[name] = content
        return name


def _page(batches: list[Json], request: web.BaseRequest) -> Json:
    ids = [batch["id"] for batch in batches]
    after = request.query.get("after") or request.query.get("after_id")
    start = ids.index(after) + 1 if after in ids else 0
    page = batches[start : start + int(request.query.get("limit", 20))]
    first, last = (page[0]["id"], page[-1]["id"]) if page else (None, None)
    has_more = start + len(page) < len(batches)
    return {"object": "list", "data": page, "first_id": first, "last_id": last, "has_more": has_more}
