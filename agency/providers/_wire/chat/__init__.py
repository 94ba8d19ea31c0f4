"""OpenAI's Chat Completions format, which most other servers speak too."""

from agency.providers._wire.chat.reply import Reader
from agency.providers._wire.chat.request import encode, stops

__all__ = ["Reader", "encode", "stops"]
