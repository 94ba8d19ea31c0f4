"""Times a search of 100,000 stored vectors beside a bare numpy product and top-k, in turns."""

import asyncio
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from agency.vectors import Record, SQLiteStore

COUNT, SIZE, K, ROUNDS = 100_000, 384, 5, 200
VECTORS = np.random.default_rng(0).normal(size=(COUNT, SIZE)).astype(np.float32)
VECTORS /= np.linalg.norm(VECTORS, axis=1, keepdims=True)


class Table:
    """Looks vectors up, so that no model's time is counted."""

    model = "table"

    async def embed(self, texts):
        return VECTORS[[int(text) for text in texts]]


def bare(query):
    scores = VECTORS @ VECTORS[query]
    best = np.argpartition(scores, -K)[-K:]
    return best[np.argsort(-scores[best])]


async def main(folder):
    store = SQLiteStore(Path(folder) / "vectors.db", embedder=Table())
    await store.add(Record(str(number), str(number)) for number in range(COUNT))
    ratios = []
    for query in range(ROUNDS + 1):
        start = time.perf_counter()
        found = await store.search(str(query), k=K)
        middle = time.perf_counter()
        expected = bare(query)
        ratios.append((middle - start) / (time.perf_counter() - middle))
        assert [int(record.id) for record in found] == expected.tolist()
    print(f"A search takes {median(ratios[1:]):.2f}x bare numpy.")
    print(f"The first, which reads the file, takes {ratios[0]:.0f}x.")


with tempfile.TemporaryDirectory() as temporary:
    asyncio.run(main(temporary))
