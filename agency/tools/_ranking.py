"""Scoring tools or texts by the words that they share with a query (BM25). It needs no model and no I/O."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from agency._schemas.walking import subschemas
from agency._util.identity_cache import IdentityCache
from agency.client import ToolSpec

_NAME_WEIGHT = 3.0
_SCHEMA_WEIGHT = 0.3
_PARTIAL_WEIGHT = 0.5  # For a word that only begins like another, as "repo" and "repository" do.
_SHORTEST_PARTIAL = 3
_SATURATION = 1.2  # BM25's k1.
_LENGTH_EFFECT = 0.75  # BM25's b.
_MOST_QUERY_TERMS = 40
_MOST_TEXT_QUERY_TERMS = 400  # The query for texts may be a long objective, which often ends in its question.

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+")
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_PLURAL = re.compile(r"(?<=..[^su])s$")
_ENDING = re.compile(r"(?<=...)(ing|ed|ie|e|y)$")
_DOUBLED = re.compile(r"(?<=..)([a-z])\1$")
_FILLER = re.compile(
    "a|an|and|are|as|at|be|by|can|do|for|from|how|i|in|is|it|its|me|my|of|on|or|our|s|so|that|the|their|they"
    "|this|to|was|what|when|which|who|with|you|your"
)


class _Document(NamedTuple):
    """A text's index. `terms` maps the first letters of a term to each such term's weighted count."""

    terms: dict[str, dict[str, float]]
    length: float

    def frequency(self, term: str) -> float:
        alike = self.terms.get(term[:_SHORTEST_PARTIAL], {})
        partial = sum(n for each, n in alike.items() if each.startswith(term) or term.startswith(each))
        return alike.get(term, 0) * (1 - _PARTIAL_WEIGHT) + partial * _PARTIAL_WEIGHT


_documents = IdentityCache[_Document]()


def word_scores(query: str, tools: Sequence[ToolSpec]) -> list[float]:
    """Return a score for each tool, from 0 for one that shares no word with the query to 1 for the best."""
    documents = [_documents.get(tool) or _documents.set(tool, _document(tool)) for tool in tools]
    return _scores(query, documents, _MOST_QUERY_TERMS)


def text_scores(query: str, texts: Sequence[str]) -> list[float]:
    """Like `word_scores`, for plain texts."""
    return _scores(query, [_text_document(text) for text in texts], _MOST_TEXT_QUERY_TERMS) if texts else []


def _scores(query: str, documents: Sequence[_Document], most_terms: int) -> list[float]:
    mean_length = sum(document.length for document in documents) / len(documents) or 1
    scores = [0.0] * len(documents)
    terms = list(dict.fromkeys(map(stem, _words(query))))[:most_terms]
    holders: dict[str, list[int]] = {term[:_SHORTEST_PARTIAL]: [] for term in terms}
    for index, document in enumerate(documents):
        for first_letters in document.terms.keys() & holders.keys():
            holders[first_letters].append(index)
    for term in terms:
        alike = holders[term[:_SHORTEST_PARTIAL]]
        counts = {index: count for index in alike if (count := documents[index].frequency(term))}
        rarity = math.log(1 + (len(documents) - len(counts) + 0.5) / (len(counts) + 0.5))
        for index, count in counts.items():
            length = 1 - _LENGTH_EFFECT + _LENGTH_EFFECT * documents[index].length / mean_length
            scores[index] += rarity * count / (count + _SATURATION * length)
    best = max(scores) or 1
    return [score / best for score in scores]


def words_of_name(name: str) -> list[str]:
    return _words(_CAMEL_HUMP.sub(" ", name))


@lru_cache(4096)
def stem(word: str) -> str:
    """Return what the forms of an English word share: "creates", "created" and "creating" give "creat"."""
    return _DOUBLED.sub(r"\1", _ENDING.sub("", _PLURAL.sub("", word)))


def _words(text: str) -> list[str]:
    return [word for word in _WORD.findall(text.lower()) if not _FILLER.fullmatch(word)]


def _document(tool: ToolSpec) -> _Document:
    name, description = words_of_name(tool.name), _words(tool.description)
    parameters = [
        word
        for node in subschemas(dict(tool.schema))
        for word in _words(f"{node.get('description', '')} {node.get('enum', '')}")
        + words_of_name(" ".join(node.get("properties") or ()))
    ]
    # People write "pr" for the "pull_request" of a name.
    initials = [one[0] + other[0] for one, other in pairwise(name)]
    return _counted((name + initials, _NAME_WEIGHT), (description, 1), (parameters, _SCHEMA_WEIGHT))


@lru_cache(4096)  # A system ranks much the same passages at each step.
def _text_document(text: str) -> _Document:
    return _counted((_words(text), 1))


def _counted(*weighted: tuple[list[str], float]) -> _Document:
    terms: dict[str, dict[str, float]] = defaultdict(dict)
    for words, weight in weighted:
        for term, count in Counter(map(stem, words)).items():
            alike = terms[term[:_SHORTEST_PARTIAL]]
            alike[term] = alike.get(term, 0) + weight * count
    return _Document(dict(terms), sum(len(words) * weight for words, weight in weighted))
