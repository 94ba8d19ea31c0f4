"""Finding texts by their meaning. The embedders are in `agency.providers`."""

from agency.vectors.chroma import ChromaStore
from agency.vectors.protocols import Embedder, Record, VectorStore
from agency.vectors.sqlite import SQLiteStore

__all__ = ["ChromaStore", "Embedder", "Record", "SQLiteStore", "VectorStore"]
