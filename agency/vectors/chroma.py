"""A store in a Chroma collection."""

import ctypes
import json
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from agency._runtime.threads import in_pool
from agency._storage.database import file_or_none
from agency._storage.private import make_private
from agency._util.checks import import_extra
from agency.errors import AgencyError, FormatError
from agency.vectors._base import Store, Vectors, encode_data
from agency.vectors.protocols import Embedder, Record

_VERSION = 1
_PAGE = 1000
_DATABASE = "chroma.sqlite3"

# The process that first opened each path. Chroma keeps one engine for each path, and a forked child inherits
# that engine without its threads.
_opened_by: dict[str, int] = {}
_clients: dict[str, Any] = {}


class ChromaStore(Store):
    """A `VectorStore` in Chroma, whose search is approximate. It needs the `chroma` extra.

    In a forked child, a store or a path that the parent opened raises `AgencyError`.

    Args:
        path: A folder, for one process at a time. A new folder is private to its owner. Telemetry is off.
            `":memory:"` keeps nothing on disk.
        embedder: The default is `LocalEmbedder()`.
        collection: The collection's name. It must be one that this class made.
        client: A Chroma client of your own, such as an `HttpClient`, in place of `path`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        embedder: Embedder | None = None,
        collection: str = "agency",
        client: Any = None,
    ) -> None:
        super().__init__(embedder)
        chromadb = import_extra("chromadb", extra="chroma", feature="ChromaStore")
        if (path is None) == (client is None):
            raise ValueError("Give ChromaStore either a path or a client.")
        self._owner = os.getpid()
        if path is not None:
            folder = None if file_or_none(path) is None else os.path.expanduser(path)
            place = ":memory:" if folder is None else os.path.realpath(folder)
            self._owner = _opened_by.setdefault(place, os.getpid())
            self._refuse_fork()
            settings = chromadb.Settings(anonymized_telemetry=False)
            if folder is None:
                client = chromadb.EphemeralClient(settings=settings)
                collection += f"-{os.urandom(8).hex()}"  # All in-memory clients share their collections.
            else:
                make_private(Path(place, _DATABASE))
                client = chromadb.PersistentClient(folder, settings=settings)
            _clients[place] = client
        self._client = client
        self._collection = client.get_or_create_collection(
            collection,
            embedding_function=None,
            configuration={"hnsw": {"space": "cosine"}},
            metadata={"agency_version": _VERSION},
        )
        if (self._collection.metadata or {}).get("agency_version") != _VERSION:
            raise FormatError(
                f"The collection {collection!r} was made by another program or by a newer release. Name "
                "another, or upgrade agency-llm."
            )

    async def records(self, scope: str | None = None) -> list[Record]:
        """Return the records of one scope, or of all, oldest first."""
        where = None if scope is None else {"scope": scope}
        found: list[Record] = []
        while page := await self._fetch(where=where, offset=len(found), limit=_PAGE):
            found += page
        return sorted(found, key=lambda record: record.time)

    async def _delete(self, scope: str, ids: Sequence[str]) -> None:
        keys = [_key(scope, id) for id in ids]
        for start in range(0, len(keys), _PAGE):
            await self._call(self._collection.delete, ids=keys[start : start + _PAGE])

    async def _signature(self) -> tuple[str, int] | None:
        name = self._collection.name
        current = await self._call(self._client.get_collection, name, embedding_function=None)
        return (current.metadata["model"], current.metadata["size"]) if "model" in current.metadata else None

    async def _get(self, scope: str, ids: Sequence[str]) -> list[Record]:
        return await self._fetch(ids=[_key(scope, id) for id in ids])

    async def _put(self, records: Sequence[Record], vectors: Vectors) -> None:
        if self._checked_size is None:
            signature = {"agency_version": _VERSION, "model": self.embedder.model, "size": vectors.shape[1]}
            await self._call(self._collection.modify, metadata=signature)
        await self._call(
            self._collection.upsert,
            ids=[_key(record.scope, record.id) for record in records],
            embeddings=vectors,
            documents=[record.text for record in records],
            metadatas=[
                {"id": r.id, "scope": r.scope, "data": encode_data(r), "time": r.time} for r in records
            ],
        )

    async def _nearest(self, vector: Vectors, scope: str, k: int, until: float | None) -> list[Record]:
        where: dict[str, Any] = {"scope": scope}
        if until is not None:
            where = {"$and": [where, {"time": {"$lte": until}}]}
        found = await self._call(self._collection.query, query_embeddings=[vector], n_results=k, where=where)
        rows = zip(found["documents"][0], found["metadatas"][0], found["distances"][0], strict=True)
        return [_record(text, fields, 1 - distance) for text, fields, distance in rows]

    async def _fetch(self, **selection: Any) -> list[Record]:
        found = await self._call(self._collection.get, **selection)
        return [_record(*row) for row in zip(found["documents"], found["metadatas"], strict=True)]

    async def _call(self, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        self._refuse_fork()
        return await in_pool(partial(method, *arguments, **keywords))

    def _refuse_fork(self) -> None:
        if self._owner != os.getpid():
            raise AgencyError(
                "This ChromaStore was opened before the process forked, and Chroma cannot work across a "
                "fork. Use SQLiteStore, or a Chroma server with a client= made in each process."
            )


def _never_free_clients() -> None:
    """Leak the clients in a forked child. Freeing an engine waits for threads that the child lacks."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_clients))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_never_free_clients)


def _key(scope: str, id: str) -> str:
    return json.dumps([scope, id])


def _record(text: str, fields: Mapping[str, Any], score: float = 0.0) -> Record:
    data = json.loads(fields["data"])
    return Record(fields["id"], text, scope=fields["scope"], data=data, time=fields["time"], score=score)
