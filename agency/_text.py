"""Making text safe to encode and to show."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def mend(text: str) -> str:
    """Join surrogate pairs and replace lone surrogates, which UTF-8 cannot hold."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def printable(text: str) -> str:
    """Remove the control characters that a terminal would obey. Newlines and tabs stay."""
    return _CONTROL.sub("", mend(text))


def shorten(text: str, limit: int) -> str:
    """Keep the start and the end of a long text, with a note of how much was cut between them."""
    if len(text) <= limit:
        return text
    tail = limit // 4
    return f"{text[: limit - tail]}\n[... {len(text) - limit} characters cut ...]\n{text[len(text) - tail :]}"
