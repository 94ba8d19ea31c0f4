"""How much earlier work a prompt has room for, and what to keep when there is more."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from agency._calls.backend import describe
from agency._calls.model_limits import published_context
from agency._util.checks import check_count
from agency.config import Config
from agency.tools._ranking import text_scores

_USUAL_ROOM = 16_000  # In characters, for a model whose context is not known.
_MOST_ROOM = 64_000  # Every step pays for the room that it fills.
_CHARS_PER_TOKEN = 1.5  # English has about 4, so the rest of the prompt and the reply fit too.
_LEAST_PASSAGE_CHARS = 30
_MOST_PASSAGE_CHARS = 400
_NEIGHBOUR_WEIGHT = 0.8  # A fact may follow the heading that names it, or run on into the next passage.
_EARLIER_NOTE = re.compile(r"\[\.\.\. (\d{1,12}) characters cut \.\.\.\]")


def room_for(config: Config, context_chars: int | None) -> int:
    """Return `context_chars`, or for None a size that suits the agent's memory and each of its models.

    What a server has said of its context is not used, so that a replay has the prompts that were recorded.
    """
    if context_chars is not None:
        check_count("context_chars", context_chars)
        return context_chars
    first, *fallbacks = describe(config.client).backends
    contexts = [published_context(first.endpoint, config.model or first.model)]
    contexts += [published_context(backend.endpoint, backend.model) for backend in fallbacks]
    rooms = [int(tokens * _CHARS_PER_TOKEN) if tokens else _USUAL_ROOM for tokens in contexts]
    if isinstance(tokens := getattr(config.memory, "_max_tokens", None), int):  # Our memories have one.
        rooms.append(int(tokens * _CHARS_PER_TOKEN))
    return min(_MOST_ROOM, *rooms)


class _Passage(NamedTuple):
    text: str
    source: int  # The index of the text that it is from.
    depth: int  # How many passages lie between it and the nearer end of that text.


def keep_relevant(
    texts: Sequence[str], limit: int, objective: str, *, favour_last: bool = False
) -> list[str]:
    """Cut texts to `limit` characters in all, keeping the passages that share most words with the objective.

    Texts that fit come back as they are. Otherwise a note stands at each cut, and a text may go altogether.
    With `favour_last`, the last text may take half of the limit, whatever it is about.
    """
    if sum(map(len, texts)) <= limit:
        return list(texts)
    if favour_last and len(texts) > 1:
        share = max(limit // 2, limit - sum(map(len, texts[:-1])))
        last = keep_relevant(texts[-1:], share, objective)
        return keep_relevant(texts[:-1], limit - sum(map(len, last)), objective) + last

    passages = _split(texts, min(_MOST_PASSAGE_CHARS, max(limit // 4, _LEAST_PASSAGE_CHARS)))
    kept = _choose(passages, limit, objective)
    shown = [""] * len(texts)
    for is_kept, group in groupby(range(len(passages)), kept.__contains__):
        stretch = [passages[index] for index in group]
        if is_kept:
            for passage in stretch:
                shown[passage.source] += passage.text
        else:
            shown[stretch[0].source] += _note(stretch)
    return [text.strip("\n") for text in shown if text]


def notes_of_cuts(text: str) -> set[str]:
    """Return the notes that stand at a text's cuts."""
    return {found[0] for found in _EARLIER_NOTE.finditer(text)}


def _note(passages: Sequence[_Passage]) -> str:
    """Return the note that replaces these passages. Its count includes what earlier notes there replaced."""
    text = "".join(passage.text for passage in passages)
    return f"\n[... {len(text) + sum(map(int, _EARLIER_NOTE.findall(text)))} characters cut ...]\n"


def _split(texts: Sequence[str], size: int) -> list[_Passage]:
    """Split into lines and sentences, since scattered words could make a longer passage outrank a fact."""
    least = f"{_LEAST_PASSAGE_CHARS},{size}"
    end = r"\n|\\n|[.!?] |。"  # JSON writes the end of a line as a backslash and an n.
    piece = re.compile(rf".{{{least}}}?(?:{end})|.{{1,{size}}}\Z|.{{{least}}} |.{{{least}}}", re.DOTALL)
    passages = []
    for source, text in enumerate(texts):
        pieces = piece.findall(text)
        passages += [_Passage(each, source, min(n, len(pieces) - 1 - n)) for n, each in enumerate(pieces)]
    return passages


def _choose(passages: Sequence[_Passage], limit: int, objective: str) -> set[int]:
    """Return the indexes of the passages to keep."""
    own = [0, *text_scores(objective, [passage.text.replace("\\n", " ") for passage in passages]), 0]
    scores = [max(own[n + 1], _NEIGHBOUR_WEIGHT * max(own[n], own[n + 2])) for n in range(len(passages))]
    ends_first = sorted(range(len(passages)), key=lambda n: (passages[n].depth, -passages[n].source))
    best_first = sorted(ends_first, key=lambda n: -scores[n])
    # A text's first and last passages say what it is and how it came out, so they get a third of the room.
    ends = [n for n in ends_first if passages[n].depth == 0]

    note = len(_note(passages))
    kept, used = {-1, len(passages)}, note  # No note is needed beyond the first passage or the last.
    for candidates, room in (ends, note + (limit - note) // 3), (best_first, limit):
        for n in candidates:
            # Keeping a passage adds a note if it splits a cut in two, and saves a note if it closes a cut.
            cost = len(passages[n].text) + note * (1 - (n - 1 in kept) - (n + 1 in kept))
            if n not in kept and used + cost <= room:
                kept.add(n)
                used += cost
    return kept
