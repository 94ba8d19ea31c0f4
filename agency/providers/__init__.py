"""The clients that reach models, and the embedders. A client makes one attempt; `Retrying` makes more."""

from agency.providers._connect import connect, connect_embedder
from agency.providers.anthropic import Anthropic
from agency.providers.azure import Azure
from agency.providers.embedders import AzureEmbedder, HuggingFaceEmbedder, OpenAIEmbedder
from agency.providers.gemini import Gemini
from agency.providers.huggingface import HuggingFace
from agency.providers.local import Local
from agency.providers.local_embedder import LocalEmbedder
from agency.providers.openai import OpenAI

__all__ = [
    "Anthropic",
    "Azure",
    "AzureEmbedder",
    "Gemini",
    "HuggingFace",
    "HuggingFaceEmbedder",
    "Local",
    "LocalEmbedder",
    "OpenAI",
    "OpenAIEmbedder",
    "connect",
    "connect_embedder",
]
