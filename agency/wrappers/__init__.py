"""Clients that hold a client. Limits act on each attempt, so they hold in any order of the wrappers."""

from agency.wrappers.batched.wrapper import Batched
from agency.wrappers.cached.stores import Cache, DiskCache, MemoryCache, Recordings, RedisCache
from agency.wrappers.cached.wrapper import Cached
from agency.wrappers.fallback import Fallback
from agency.wrappers.limits.budget import Budget, spending
from agency.wrappers.limits.count import Spent
from agency.wrappers.limits.quota import Quota
from agency.wrappers.limits.rate_limiting import RateLimiting
from agency.wrappers.logged.log import Log
from agency.wrappers.logged.records import LoggedCall, LoggedTurn, LogTotal
from agency.wrappers.logged.wrapper import Logged
from agency.wrappers.retrying import Retrying
from agency.wrappers.traced import Traced

__all__ = [
    "Batched",
    "Budget",
    "Cache",
    "Cached",
    "DiskCache",
    "Fallback",
    "Log",
    "LogTotal",
    "Logged",
    "LoggedCall",
    "LoggedTurn",
    "MemoryCache",
    "Quota",
    "RateLimiting",
    "Recordings",
    "RedisCache",
    "Retrying",
    "Spent",
    "Traced",
    "spending",
]
