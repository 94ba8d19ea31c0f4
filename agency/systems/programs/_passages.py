"""Splitting a document for search."""

import regex

from agency._util.text import fix_surrogates

_CHARS = 500
# A line of six words or more that the next line continues, as in a PDF or a wrapped text. Such a line break
# is a worse place for a cut than the end of a sentence.
_WRAPPED = regex.compile(r"""^(?=[ \t]*+(?:\S++ ++){5}\S)(.*+)\n(?=[ \t]*+[\w("'“])""", regex.MULTILINE)
# Where a passage may end, best kind first. A passage runs to the last place of the best kind within reach.
_ENDS = (
    r"\Z",  # The end of the text.
    r"(?=\r?\n[ \t\r]*\n)",  # Of a paragraph.
    r"(?=\r?\n)",  # Of a line.
    # Of a sentence, after any closing quote. `STerm` is ?, ! and the full stops of other scripts.
    r"(?<=\.\p{SB=Close}{0,3})(?=\s++\P{Lowercase})|(?<=\p{SB=STerm}\p{SB=Close}{0,3})",
    r"(?=\s)",  # Of a word.
    r"(?!\p{Mark})",  # Of a letter with its accents.
    r"",  # Anywhere.
)
_PASSAGE = regex.compile("|".join(rf"\S.{{0,{_CHARS - 1}}}(?:{end})" for end in _ENDS), regex.DOTALL)


def split_at_sentences(text: str) -> list[str]:
    """Return passages of whole paragraphs or sentences. A sentence is cut only if it is too long to fit."""
    text = fix_surrogates(text)
    unwrapped = _WRAPPED.sub(r"\1 ", text)
    passages = [text[found.start() : found.end()] for found in _PASSAGE.finditer(unwrapped)]
    return [passage.rstrip() for passage in passages if not passage.isspace()]
