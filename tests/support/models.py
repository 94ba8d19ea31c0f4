"""The real models that the integration tests use. Run this file to fetch them."""

from pathlib import Path

from agency.providers._engine import find_model

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def chat_folder() -> Path:
    return find_model(CHAT_MODEL)


if __name__ == "__main__":
    chat_folder()
