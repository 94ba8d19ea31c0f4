"""Google's Gemini format."""

from agency.providers._wire.gemini.reply import Reader
from agency.providers._wire.gemini.request import encode, stops

__all__ = ["Reader", "encode", "stops"]
