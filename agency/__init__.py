"""Async LLM agents that you can read, trust and run by the thousand."""

from agency.agent import Agent
from agency.client import Client, Delta, Reply, Request, ToolSpec, Usage
from agency.config import Config, Options
from agency.errors import (
    AgencyError,
    AuthError,
    BillingError,
    BudgetError,
    CacheMissError,
    ContextOverflowError,
    IncompleteReplyError,
    LimitError,
    MemoryLimitError,
    OutputError,
    Paused,
    RequestError,
    StepLimitError,
    ToolError,
    TransientError,
)
from agency.events import Event
from agency.memory import BufferMemory, SummarizerMemory, TokenBufferMemory, VectorMemory
from agency.messages import Attachment, Message, ToolCall
from agency.templated import Templated
from agency.tokens import NaiveTokenCounter, TiktokenCounter, estimate_tokens
from agency.tools import Tool
from agency.wrappers import (
    Budget,
    Cache,
    Cached,
    DiskCache,
    Fallback,
    MemoryCache,
    Quota,
    RateLimiting,
    RedisCache,
    Retrying,
    Spent,
    Traced,
)

__all__ = [
    "AgencyError",
    "Agent",
    "Attachment",
    "AuthError",
    "BillingError",
    "Budget",
    "BudgetError",
    "BufferMemory",
    "Cache",
    "CacheMissError",
    "Cached",
    "Client",
    "Config",
    "ContextOverflowError",
    "Delta",
    "DiskCache",
    "Event",
    "Fallback",
    "IncompleteReplyError",
    "LimitError",
    "MemoryCache",
    "MemoryLimitError",
    "Message",
    "NaiveTokenCounter",
    "Options",
    "OutputError",
    "Paused",
    "Quota",
    "RateLimiting",
    "RedisCache",
    "Reply",
    "Request",
    "RequestError",
    "Retrying",
    "Spent",
    "StepLimitError",
    "SummarizerMemory",
    "Templated",
    "TiktokenCounter",
    "TokenBufferMemory",
    "Tool",
    "ToolCall",
    "ToolError",
    "ToolSpec",
    "Traced",
    "TransientError",
    "Usage",
    "VectorMemory",
    "estimate_tokens",
]
