"""Splitting a document for search."""

import re

from agency._util.text import fix_surrogates

_CHARS = 500
_WINDOW = 10_000  # Where no line breaks, the splitter's time grows with the square of a text's length.
# A line of six words or more that the next line continues, as in a PDF or a wrapped text. The splitter would
# cut at such a line break in preference to the end of a sentence.
_WRAPPED = re.compile(r"""^(?=[ \t]*+(?:\S++ ++){5}\S)(.*+)\n(?=[ \t]*+[\w("'“])""", re.MULTILINE)


def split_at_sentences(text: str) -> list[str]:
    """Return passages of whole paragraphs or sentences. A sentence is cut only if it is too long to fit."""
    from semantic_text_splitter import TextSplitter

    text = fix_surrogates(text)
    unwrapped = _WRAPPED.sub(r"\1 ", text)
    splitter, passages, start = TextSplitter(_CHARS), [], 0
    while start < len(text):
        pieces, length = splitter.chunk_indices(unwrapped[start : start + _WINDOW]), _WINDOW
        if start + _WINDOW < len(text) and pieces and pieces[-1][0] > 0:
            # The window may have cut its last piece short, so the next window starts at that piece.
            length, _ = pieces.pop()
        passages += [text[start + at : start + at + len(piece)] for at, piece in pieces]
        start += length
    return passages
