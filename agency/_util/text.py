"""Making text safe to encode and to show, and cutting it to size."""

import json
import re
import unicodedata
from collections.abc import Sequence

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PASSAGE = re.compile(r".{1,800}\Z|.{400,799}\s|.{800}", re.DOTALL)
_WIDEST_CELL = 64


def fix_surrogates(text: str) -> str:
    """Join surrogate pairs and replace lone surrogates, which UTF-8 cannot hold."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def printable(text: str) -> str:
    """Remove the control characters that a terminal would obey. Newlines and tabs stay."""
    return _CONTROL.sub("", fix_surrogates(text))


def one_line(text: str) -> str:
    return " ".join(fix_surrogates(text).split())


def normalised(text: str) -> str:
    """Return what stays the same when a phrase is only spaced, capitalised or ended differently."""
    return one_line(unicodedata.normalize("NFKC", text).casefold()).strip(" .!。")


def shorten(text: str, limit: int) -> str:
    """Keep the start and the end of a long text, with a note of how much was cut between them."""
    if len(text) <= limit:
        return text
    tail = limit // 4
    return f"{text[: limit - tail]}\n[... {len(text) - limit} characters cut ...]\n{text[len(text) - tail :]}"


def passages(text: str) -> list[str]:
    """Split a text into pieces that an embedding model reads whole, at a space where there is one.

    Stored records have the digest of a piece as their id, so the cuts must never move.
    """
    return [piece.strip() for piece in _PASSAGE.findall(text) if not piece.isspace()]


def as_lines(value: object) -> str:
    """Write JSON values for a person: a line for each field or item, with texts as they are."""
    if isinstance(value, dict) and value:
        parts = [(f"{key}:", item) for key, item in value.items()]
    elif isinstance(value, list) and any(isinstance(item, dict | list | str) for item in value):
        parts = [("-", item) for item in value]
    else:
        return value if isinstance(value, str) else json.dumps(value)
    lines = []
    for label, item in parts:
        text = as_lines(item).strip("\n").replace("\n", "\n  ")
        is_block = label != "-" and ("\n" in text or (isinstance(item, dict | list) and text[0] not in "[{"))
        lines.append(f"{label}\n  {text}" if is_block else f"{label} {text}")
    return "\n".join(lines)


def digest(*texts: str) -> str:
    """Return an id that depends on nothing but these texts."""
    import hashlib

    return hashlib.sha256(fix_surrogates("\0".join(texts)).encode()).hexdigest()[:32]


def format_usd(usd: float | None) -> str:
    if usd is None:
        return "unknown"
    return f"${usd:.6f}" if usd == 0 or usd >= 1e-6 else "<$0.000001"


def format_table(rows: Sequence[Sequence[str]], *, text_columns: int) -> str:
    """Align cells in columns: the first `text_columns` to the left, and the rest to the right."""
    cells = [[one_line(printable(cell))[:_WIDEST_CELL] for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = [
            cell.ljust(widths[n]) if n < text_columns else cell.rjust(widths[n]) for n, cell in enumerate(row)
        ]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)
