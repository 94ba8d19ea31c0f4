"""Clients that hold a client. The usual order, outside in: Cached, Retrying, RateLimiting, provider."""

from agency.wrappers.cached import Cached
from agency.wrappers.caches import Cache, DiskCache, MemoryCache
from agency.wrappers.rate_limiting import RateLimiting
from agency.wrappers.retrying import Retrying

__all__ = ["Cache", "Cached", "DiskCache", "MemoryCache", "RateLimiting", "Retrying"]
