"""Splitting a document for search."""

import re

from agency._util.text import fix_surrogates

_CHARS = 500
# A line end inside a sentence, as in a PDF or a wrapped text. The splitter would prefer to cut there.
_WRAP = re.compile(r"(?<=[^\n])\n(?=[ \t]*([^\W\d_]))")


def split_at_sentences(text: str) -> list[str]:
    """Return passages of whole paragraphs or sentences. Only a sentence that is too long for one is cut."""
    from semantic_text_splitter import TextSplitter

    text = fix_surrogates(text)
    unwrapped = _WRAP.sub(lambda found: " " if found[1].islower() else "\n", text)
    return [text[at : at + len(piece)] for at, piece in TextSplitter(_CHARS).chunk_indices(unwrapped)]
