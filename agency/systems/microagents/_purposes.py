"""Comparing purposes by their meaning."""

import os
from collections.abc import Sequence

import numpy as np

from agency._storage.database import Database
from agency.vectors import Embedder
from agency.vectors._base import checked_embedder, embed

_SCHEMA = """
CREATE TABLE IF NOT EXISTS purposes (
    model TEXT NOT NULL, text TEXT NOT NULL, vector BLOB NOT NULL, PRIMARY KEY (model, text)
);
"""


class Purposes:
    """Keeps each purpose's vector for each embedding model, so that the agents outlive a change of model."""

    def __init__(self, path: str | os.PathLike[str] | None, embedder: Embedder | None) -> None:
        self._database = Database(path, "purposes", 1, _SCHEMA)
        self._embedder = checked_embedder(embedder)

    async def nearest(self, wanted: str, purposes: Sequence[str]) -> list[tuple[str, float]]:
        """Return each purpose and its cosine with the wanted one, the nearest first."""
        [query] = await self._embed([wanted])
        model = f"{self._embedder.model}/{len(query)}"
        rows = await self._database.execute("SELECT text, vector FROM purposes WHERE model = ?", model)
        known = {text: np.frombuffer(vector, "<f4") for text, vector in rows}
        if new := [purpose for purpose in purposes if purpose not in known]:
            known |= zip(new, await self._embed(new), strict=True)
            added = [(model, purpose, known[purpose].tobytes()) for purpose in new]
            await self._database.execute_many("REPLACE INTO purposes VALUES (?, ?, ?)", added)
        scores = np.stack([known[purpose] for purpose in purposes]) @ query
        return sorted(zip(purposes, scores.tolist(), strict=True), key=lambda pair: -pair[1])

    async def _embed(self, texts: Sequence[str]) -> np.ndarray:
        return (await embed(self._embedder, texts)).astype("<f4")
