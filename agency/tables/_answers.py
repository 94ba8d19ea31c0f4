"""What became of a row, and the record in which that is stored."""

from dataclasses import dataclass
from typing import Any

from agency import OutputError, Paused

# JSON values under the names `key`, `value` or `error`, `usd`, `model` and `hash`.
Record = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Answer:
    """A value or an error, its cost if that is known, and the model that was asked."""

    value: Any = None
    error: str | None = None
    usd: float | None = None
    model: str | None = None

    def record(self, key: str | int, request_hash: str) -> Record:
        outcome = {"value": self.value} if self.error is None else {"error": self.error}
        usd = None if self.usd is None else round(self.usd, 10)
        return {"key": key, **outcome, "usd": usd, "model": self.model, "hash": request_hash}


def error_text(error: Exception) -> str:
    if isinstance(error, Paused):  # The error's own text says to resume the agent, but a row's fork is gone.
        return "A tool call needs a person's approval, which a row cannot wait for. Use tools that need none."
    if isinstance(error, OutputError) and error.text and error.text not in str(error):
        return f"{error} It was: {error.text}"
    return str(error) or type(error).__name__


def empty_answer_error(value: object, schema: object) -> str | None:
    """Return an error for an empty answer, so that its row is asked again. A schema may allow empty texts."""
    return "The model gave no answer." if schema is None and not str(value).strip() else None
