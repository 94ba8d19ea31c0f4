"""OpenAI's Responses format. The history is ours, so nothing is stored on the server."""

from agency.providers._wire.responses.reply import Reader
from agency.providers._wire.responses.request import encode, stops

__all__ = ["Reader", "encode", "stops"]
