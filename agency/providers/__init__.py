"""The clients that reach models. Each makes one attempt per call; `Retrying` makes more."""

from agency.providers._connect import connect
from agency.providers.anthropic import Anthropic
from agency.providers.azure import Azure
from agency.providers.huggingface import HuggingFace
from agency.providers.local import Local
from agency.providers.openai import OpenAI

__all__ = ["Anthropic", "Azure", "HuggingFace", "Local", "OpenAI", "connect"]
