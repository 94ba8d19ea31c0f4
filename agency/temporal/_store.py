"""Keeping large payloads out of a workflow's history, as a driver for the SDK's external storage.

A payload is cut into pieces between its messages, and each piece is kept once for a workflow, under its hash.
The list of a payload's hashes is its index, which is stored as a piece too. The history holds only the hash
of the index.
"""

import hashlib
import logging
import os
import sqlite3
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    StorageDriver,
    StorageDriverClaim,
    StorageDriverRetrieveContext,
    StorageDriverStoreContext,
)

from agency._runtime.backoff import RetryPolicy
from agency._storage.database import Database
from agency._storage.redis import REDIS_SCHEMES, AsyncRedis
from agency.errors import FormatError, TransientError, newer_format
from agency.temporal._payloads import SEPARATOR

logger = logging.getLogger(__name__)

T = TypeVar("T")

# A result that cannot be stored is lost, so the store is retried. No heartbeat is sent during the retries, so
# they must end before the heartbeat timeout.
_RETRY = RetryPolicy(attempts=None, base_wait=0.1, max_wait=0.5, deadline=7)
_VERSION = "1"
_HASH_BYTES = 32
_SCHEMA = """
CREATE TABLE IF NOT EXISTS payloads (
    workflow TEXT, hash BLOB, data BLOB NOT NULL, PRIMARY KEY (workflow, hash)
)
"""


class PayloadStore(StorageDriver):
    def __init__(self, where: str | os.PathLike[str]) -> None:
        name = os.fspath(where)
        if not name.startswith(REDIS_SCHEMES) and ("://" in name or name in ("", ":memory:")):
            raise ValueError("store must be a file's path or a redis:// URL.")
        self._pieces = _RedisPieces(name) if name.startswith(REDIS_SCHEMES) else _FilePieces(name)

    def name(self) -> str:
        return "agency"

    def type(self) -> str:
        return "agency"

    async def store(
        self, context: StorageDriverStoreContext, payloads: Sequence[Payload]
    ) -> list[StorageDriverClaim]:
        target, claims = context.target, []
        workflow = f"{target.namespace}/{target.id}" if target else f"{context.namespace}/"
        for payload in payloads:
            # Only the metadata is serialised. A whole serialised payload has its length before its data, so
            # its first piece would differ in every request.
            head = Payload(metadata=payload.metadata).SerializeToString(deterministic=True)
            pieces = [head, *payload.data.split(SEPARATOR)]
            hashes = [_hash(piece) for piece in pieces]
            index = b"".join(hashes)
            index_hash = _hash(index)
            by_hash = dict(zip(hashes, pieces, strict=True)) | {index_hash: index}
            await _retried(partial(self._pieces.add, workflow, by_hash))
            claims.append(
                StorageDriverClaim({"version": _VERSION, "workflow": workflow, "index": index_hash.hex()})
            )
        return claims

    async def retrieve(
        self, context: StorageDriverRetrieveContext, claims: Sequence[StorageDriverClaim]
    ) -> list[Payload]:
        payloads = []
        for claim in (each.claim_data for each in claims):
            if claim["version"] != _VERSION:
                raise newer_format("A stored payload", claim["version"], int(_VERSION))
            [index] = await self._read(claim["workflow"], [bytes.fromhex(claim["index"])])
            hashes = [index[start : start + _HASH_BYTES] for start in range(0, len(index), _HASH_BYTES)]
            head, *pieces = await self._read(claim["workflow"], hashes)
            payloads.append(Payload(metadata=Payload.FromString(head).metadata, data=SEPARATOR.join(pieces)))
        return payloads

    async def delete(self, namespace: str, workflow_id: str) -> None:
        await self._pieces.delete(f"{namespace}/{workflow_id}")

    async def aclose(self) -> None:
        await self._pieces.aclose()

    async def _read(self, workflow: str, hashes: Sequence[bytes]) -> list[bytes]:
        found = await _retried(partial(self._pieces.read, workflow, hashes))
        pieces = [piece for piece in found if piece is not None]
        if len(pieces) < len(hashes):
            raise FormatError(f"The store lacks a payload of {workflow}. All workers need the same store.")
        return pieces


async def _retried(call: Callable[[], Awaitable[T]]) -> T:
    def report(attempt: int, _wait: float, error: TransientError) -> None:
        if attempt == 1:
            logger.warning("Trying again. %s", error)

    return await _RETRY.run(call, on_retry=report)


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


class _FilePieces:
    def __init__(self, path: str) -> None:
        self._database = Database(path, "payloads", int(_VERSION), _SCHEMA)

    async def add(self, workflow: str, pieces: Mapping[bytes, bytes]) -> None:
        rows = [(workflow, key, data) for key, data in pieces.items()]
        await self._database.execute_many("INSERT OR IGNORE INTO payloads VALUES (?, ?, ?)", rows)

    async def read(self, workflow: str, hashes: Sequence[bytes]) -> list[bytes | None]:
        def select(database: sqlite3.Connection) -> list[bytes | None]:
            statement = "SELECT data FROM payloads WHERE workflow = ? AND hash = ?"
            return [(database.execute(statement, (workflow, key)).fetchone() or [None])[0] for key in hashes]

        return await self._database.read(select)

    async def delete(self, workflow: str) -> None:
        await self._database.execute("DELETE FROM payloads WHERE workflow = ?", workflow)

    async def aclose(self) -> None:
        await self._database.aclose()


class _RedisPieces:
    def __init__(self, url: str) -> None:
        self._redis = AsyncRedis(
            url, feature="A redis:// store", consequence="so large messages are out of reach"
        )

    async def add(self, workflow: str, pieces: Mapping[bytes, bytes]) -> None:
        async with self._redis.connected() as client:
            asking = client.pipeline(transaction=False)
            for key in pieces:
                asking.hexists(_redis_key(workflow), key)
            exists = await asking.execute()
            if new := {key: pieces[key] for key, found in zip(pieces, exists, strict=True) if not found}:
                await client.hset(_redis_key(workflow), mapping=new)

    async def read(self, workflow: str, hashes: Sequence[bytes]) -> list[bytes | None]:
        async with self._redis.connected() as client:
            return list(await client.hmget(_redis_key(workflow), hashes))

    async def delete(self, workflow: str) -> None:
        async with self._redis.connected() as client:
            await client.delete(_redis_key(workflow))

    async def aclose(self) -> None:
        await self._redis.aclose()


def _redis_key(workflow: str) -> str:
    return f"agency:payloads:{workflow}"
