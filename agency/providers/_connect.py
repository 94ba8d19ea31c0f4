"""Naming a provider and a model in one string."""

from typing import Any

from agency.providers._base import Provider
from agency.providers.anthropic import Anthropic
from agency.providers.azure import Azure
from agency.providers.huggingface import HuggingFace
from agency.providers.local import Local
from agency.providers.openai import OpenAI

_PROVIDERS: dict[str, type[Provider]] = {
    "openai": OpenAI,
    "azure": Azure,
    "anthropic": Anthropic,
    "huggingface": HuggingFace,
    "local": Local,
}


def connect(name: str, **arguments: Any) -> Provider:
    """Return a bare provider with a default model.

    Args:
        name: `"provider:model"`. The provider is `openai`, `azure`, `anthropic`, `huggingface` or
            `local`. The model may itself contain colons.
        **arguments: Passed to the provider.
    """
    provider, _, model = (part.strip() for part in name.partition(":"))
    if provider.lower() not in _PROVIDERS or not model:
        raise ValueError(
            f"Cannot read the model {name!r}. Write provider:model, where the provider is one of "
            f"{', '.join(_PROVIDERS)}."
        )
    if provider.lower() == "local" and "base_url" in arguments:
        raise ValueError("A local: model takes no base URL. For a server of your own, use openai:model.")
    return _PROVIDERS[provider.lower()](model=model, **arguments)
