"""What the stores share: embedding only what is new, and refusing another model's vectors."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from agency._util.checks import check_count
from agency._util.text import fix_surrogates
from agency.errors import RequestError
from agency.providers import LocalEmbedder
from agency.vectors.protocols import Embedder, Record

Vectors = NDArray[np.float32]

_BATCH = 512  # A failure costs at most this many texts' embeddings.


def checked_embedder(embedder: Embedder | None) -> Embedder:
    if embedder is None:
        return LocalEmbedder()
    if not (callable(getattr(embedder, "embed", None)) and getattr(embedder, "model", None)):
        raise TypeError(
            "An embedder has a `model` name and `async embed(texts)`, as LocalEmbedder() does. "
            f"This is {type(embedder).__name__}."
        )
    return embedder


async def embed(embedder: Embedder, texts: Sequence[str]) -> Vectors:
    """Return vectors of length one, so that a product is a cosine."""
    given = await embedder.embed(texts)
    try:
        vectors = np.asarray(given, dtype=np.float32)
    except (ValueError, TypeError):
        vectors = np.empty(0, dtype=np.float32)
    if vectors.ndim != 2 or len(vectors) != len(texts) or not (vectors.size and np.isfinite(vectors).all()):
        raise RequestError(
            f"The embedder {embedder.model!r} did not return one vector of numbers for each text."
        )
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / np.where(lengths > 0, lengths, 1), dtype=np.float32)


class Store(ABC):
    def __init__(self, embedder: Embedder | None) -> None:
        self.embedder = checked_embedder(embedder)
        self._last_query: tuple[str, Vectors] | None = None
        self._checked_size: int | None = None

    async def add(self, records: Iterable[Record]) -> None:
        """Store records. A record that is already stored is left alone, and a changed record is replaced."""
        scopes: dict[str, dict[str, Record]] = {}
        for record in records:
            scopes.setdefault(record.scope, {})[record.id] = record
        for scope, by_id in scopes.items():
            wanted = list(by_id.values())
            for start in range(0, len(wanted), _BATCH):
                await self._add_batch(scope, wanted[start : start + _BATCH])

    async def search(
        self, query: str, *, scope: str = "", k: int = 5, until: float | None = None
    ) -> list[Record]:
        """Return the `k` nearest records, best first. `until` leaves out records stored after that time."""
        check_count("k", k)
        last = self._last_query
        if last is None or last[0] != query:  # One query is often put to several scopes.
            last = self._last_query = (query, (await self._embed([fix_surrogates(query)]))[0])
        return await self._nearest(last[1], scope, k, until)

    async def delete(self, ids: Iterable[str], *, scope: str = "") -> None:
        """Remove records. An id that is not there is ignored."""
        if isinstance(ids, str):  # Each of its characters would be taken for an id.
            raise TypeError(f"delete takes a list of ids, even for one: delete([{ids!r}]).")
        if unwanted := list(ids):
            await self._delete(scope, unwanted)

    async def _add_batch(self, scope: str, records: list[Record]) -> None:
        stored = {record.id: _content(record) for record in await self._get(scope, [r.id for r in records])}
        new = [record for record in records if _content(record) != stored.get(record.id)]
        if new:
            vectors = await self._embed([record.text for record in new])
            now = time.time()
            await self._put([replace(record, time=now) for record in new], vectors)

    async def _embed(self, texts: list[str]) -> Vectors:
        vectors = await embed(self.embedder, texts)
        size = vectors.shape[1]
        if size != self._checked_size:
            held = await self._signature()
            if held is not None:
                self._refuse_other_model(held, size)
                self._checked_size = size
        return vectors

    def _refuse_other_model(self, held: tuple[str, int], size: int) -> None:
        if held != (self.embedder.model, size):
            raise RequestError(
                f"This store holds vectors from {held[0]!r} ({held[1]} dimensions), which cannot be compared "
                f"with those from {self.embedder.model!r} ({size}). Use that embedder, or another store."
            )

    @abstractmethod
    async def _signature(self) -> tuple[str, int] | None:
        """Return the model and size of the stored vectors, or None if there have never been any."""

    @abstractmethod
    async def _get(self, scope: str, ids: Sequence[str]) -> list[Record]:
        """Return the stored records that have these ids."""

    @abstractmethod
    async def _put(self, records: Sequence[Record], vectors: Vectors) -> None:
        """Add or replace records. The first call also stores the model's name and the vectors' size."""

    @abstractmethod
    async def _delete(self, scope: str, ids: Sequence[str]) -> None:
        """Remove the stored records that have these ids."""

    @abstractmethod
    async def _nearest(self, vector: Vectors, scope: str, k: int, until: float | None) -> list[Record]:
        """Return the result of `search`, given the query's vector."""


def encode_data(record: Record) -> str:
    return json.dumps(dict(record.data), sort_keys=True)


def _content(record: Record) -> tuple[str, str]:
    return record.text, encode_data(record)
