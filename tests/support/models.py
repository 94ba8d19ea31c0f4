"""The real models that the integration tests use. Run this file to fetch them."""

from pathlib import Path

from agency.providers import LocalEmbedder
from agency.providers._local.engine import find_model
from agency.providers._local.hub import import_hub
from agency.providers.local_embedder import find_embedding_model

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_FILES = [
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "model.safetensors",
]


def embedding_folder() -> Path:
    return find_embedding_model(LocalEmbedder().model)


def chat_folder() -> Path:
    return find_model(CHAT_MODEL)


if __name__ == "__main__":
    # By name, because a mirror of the Hub may serve a model's files but not its listing.
    for name in CHAT_FILES:
        import_hub().hf_hub_download(CHAT_MODEL, name)
    chat_folder()
    embedding_folder()
