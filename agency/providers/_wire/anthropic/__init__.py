"""Anthropic's Messages format."""

from agency.providers._wire.anthropic.reply import Reader
from agency.providers._wire.anthropic.request import encode, stops

__all__ = ["Reader", "encode", "stops"]
