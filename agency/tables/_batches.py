"""The batches of a job, which are kept beside its output until it is done."""

import copy
import json
import logging
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from agency import Agent, Batched, Budget, Cached, Client, Logged, RateLimiting, Retrying, Traced
from agency._calls.backend import describe
from agency._storage.files import read_document, write_document
from agency.tables._plan import PendingRow, Plan
from agency.tables._question import Question, refuse_if_changed
from agency.tables._work import preview_row, user_message
from agency.wrappers.batched.store import BatchStore

logger = logging.getLogger("agency.tables")

_FORMAT = "agency-map-batches"
_VERSION = 2  # The batches of version 1 hold the prompts that release 0.2 made.
_GATHER_SECONDS = 2.0


class JobBatches:
    """A job's `Batched` store, and a file of the settings with which the stored requests were made."""

    def __init__(self, out: Path) -> None:
        self.store = out.with_name(f".{out.name}.batches.db")
        self._settings = out.with_name(f".{out.name}.batches.json")

    async def refuse_if_any(self) -> None:
        if await self.has_any():
            raise ValueError(
                "An earlier run left batches. Add --batch (batch=True) to collect them, or delete "
                f"{self.store}."
            )

    async def open(self, agent: Agent, question: Question) -> tuple[Agent, Batched]:
        """Return a fork that sends batches. Raise if it would pay again for those of an earlier run."""
        settings = _settings(agent, question)
        if self._settings.exists() and await self.has_any():
            way_out = f"To give them up, run this with --cancel (cancel=True), and delete {self.store}."
            refuse_if_changed(self._earlier_settings(), settings, left="batches", way_out=way_out)
        else:
            write_document(self._settings, _FORMAT, _VERSION, {"flags": settings})
        client, batched = in_batches(agent.config.client, self.store)
        return agent.fork(client=client), batched

    async def pending_rows(
        self, batched: Batched, agent: Agent, plan: Plan, output: object
    ) -> AsyncIterator[PendingRow]:
        """Yield the rows to do. A row in a batch of release 0.2 keeps that prompt, to find its result."""
        is_old = self._earlier()["version"] == 1
        for pending in plan.pending_rows():
            old = plan.with_old_prompt(pending) if is_old else None
            if old is not None:
                preview = await preview_row(agent, user_message(old), output)
                if await batched._has_line_for(preview.request):  # noqa: SLF001
                    pending = old
            yield pending

    async def delete_if_collected(self) -> None:
        _, awaited = await self._count()
        if awaited:
            logger.warning(
                "The results of %d calls are still with the vendor, so %s is kept.", awaited, self.store
            )
            return
        self._settings.unlink(missing_ok=True)
        for ending in ("", "-wal", "-shm", ".lock"):
            Path(f"{self.store}{ending}").unlink(missing_ok=True)

    async def cancel(self, client: Client) -> None:
        _, awaited = await self._count()
        if not awaited:
            logger.warning("There are no batches under way for this output.")
            return
        endpoint = describe(client).backend.endpoint
        if (server := self._earlier_settings().get("server", endpoint)) != endpoint:
            raise ValueError(f"The batches are at {server}. Use the model that they were sent with.")
        async with in_batches(client, self.store)[1] as batched:
            for batch in await batched.batches():
                logger.info(f"Batch {batch.id or '?'}: {batch.status}, {batch.done} of {batch.total} done.")
            await batched.cancel()
        logger.warning(
            "Finished rows are paid for. A run with --batch (batch=True) collects them, and asks for the "
            "others again."
        )

    async def has_any(self) -> bool:
        stored, _ = await self._count()
        return stored > 0

    def _earlier_settings(self) -> dict[str, Any]:
        return dict(self._earlier().get("flags", {})) if self._settings.exists() else {}

    def _earlier(self) -> dict[str, Any]:
        return read_document(self._settings, _FORMAT, _VERSION, "a file of agency map")

    async def _count(self) -> tuple[int, int]:
        """Return the number of calls in the store, and the number whose results the vendor still has."""
        if not self.store.exists():
            return 0, 0
        store = BatchStore(self.store, "")
        try:
            return await store.count_lines()
        finally:
            await store.aclose()


def in_batches(client: Client, store: Path | None = None) -> tuple[Client, Batched]:
    """Return a copy of a stack with a `Batched` around its provider. The copy shares the stack's limits."""
    if isinstance(client, Budget | Cached | Logged | RateLimiting | Retrying | Traced):
        wrapper = copy.copy(client)
        wrapper.client, batched = in_batches(client.client, store)
        return wrapper, batched
    try:
        batched = Batched(client, store=store, gather=_GATHER_SECONDS)
    except TypeError:
        raise ValueError(
            "--batch (batch=True) needs a model of openai, azure, anthropic or groq, with no Batched, "
            f"Fallback or wrapper of your own around it. This agent has a {type(client).__name__}."
        ) from None
    return batched, batched


def _settings(agent: Agent, question: Question) -> dict[str, Any]:
    """Return what decides the requests, besides the rows. A batch is found again only by its requests."""
    config, backend = agent.config, describe(agent.config.client).backend
    settings = {"--model": config.model or backend.model, "server": backend.endpoint} | question.settings()
    settings |= {"--max-tokens": config.max_tokens, "--temperature": config.temperature}
    settings |= {
        "--effort": config.effort,
        "stop": config.stop,
        "params": {**backend.params, **config.params},
    }
    settings["tools"] = [getattr(tool, "name", type(tool).__name__) for tool in config.tools]
    return dict(json.loads(json.dumps(settings, default=str)))  # `params` may hold any object.
