"""The tool with which a model finds deferred tools."""

import logging
import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Protocol

from agency._calls.found_tools import FOUND, FOUND_HEADING, SEARCH_PROMPT, text_for_history
from agency._runtime.semaphore import FairSemaphore
from agency._runtime.workflows import in_workflow
from agency._util.identity_cache import IdentityCache
from agency.errors import AgencyError, ToolError, ends_turn
from agency.messages import Message
from agency.tools._ranking import stem, word_scores, words_of_name
from agency.tools.tool import BuiltInTool, Tool

logger = logging.getLogger(__name__)

_HOW_TO_LIST = "The query * lists all names."
NOTHING_FOUND = f"No tool matches. Search again with other words. {_HOW_TO_LIST}"

_MOST_FOUND = 5
_MOST_LOADED = 2  # The others are only named, since a loaded tool costs tokens at every later step.
_NAMES_ON_A_PAGE = 200
_WEIGHT_OF_WORDS = 0.3  # The score for meaning has the weight 1.
_OVERVIEW_CHARS = 400
_EMBEDDED_CHARS = 2000
_SCHEMA = {
    "type": "object",
    "properties": {"query": {"type": "string", "description": "One action in a few words, or tools' names."}},
    "required": ["query"],
}


class _Embedder(Protocol):
    async def embed(self, texts: Sequence[str]) -> Sequence[Sequence[float]]: ...


class ToolSearch(BuiltInTool):
    """`search_tools`, with which a model finds an agent's deferred tools.

    An agent that has deferred tools gets one that compares words. Add your own to compare meanings too.

    Args:
        embedder: An `Embedder`. Each tool is embedded once. In a workflow, or while the embedder is down,
            only words are compared.
    """

    def __init__(self, embedder: _Embedder | None = None) -> None:
        if embedder is not None and not hasattr(embedder, "embed"):
            raise TypeError(f"ToolSearch takes an Embedder, not {type(embedder).__name__}.")
        self._embedder = embedder
        self._vectors = IdentityCache[Any]()
        self._one_at_a_time = FairSemaphore(1)
        about: dict[str, Any] = {"name": "search_tools", "description": SEARCH_PROMPT, "schema": _SCHEMA}
        # Results are never cut. That would lose tools, and the model is not sent their definitions as text.
        super().__init__(**about, run=partial(self._search, ()), max_chars=sys.maxsize)

    def _over(self, tools: Sequence[Tool], name: str) -> Tool:
        """Return a copy that searches these tools."""
        description = _description(tuple(tool.name for tool in tools))
        return replace(self, name=name, description=description, run=partial(self._search, tools))

    def _finished(self, result: Message) -> Message:
        has_loaded = result.text.startswith(FOUND_HEADING)
        return super()._finished(replace(result, origin=FOUND) if has_loaded else result)

    async def _search(self, tools: Sequence[Tool], /, query: str, **_others: object) -> str:
        if not tools:
            raise ToolError("There are no more tools than those that you have.")
        if listing := re.fullmatch(r"\*(\d{0,6})", query.strip() or "*"):
            return _page_of_names(tools, int(listing[1] or 0))
        by_name, asked = {tool.name: tool for tool in tools}, re.findall(r"[\w-]+", query)
        if asked and all(name in by_name for name in asked):
            return text_for_history(by_name[name] for name in dict.fromkeys(asked))
        scores = word_scores(query, tools)
        if meanings := await self._meaning_scores(query, tools):
            scores = [one + other * _WEIGHT_OF_WORDS for one, other in zip(meanings, scores, strict=True)]
        ranked = sorted(zip(scores, tools, strict=True), key=lambda pair: -pair[0])[:_MOST_FOUND]
        if not (found := [tool for score, tool in ranked if score > 0]):
            raise ToolError(NOTHING_FOUND)
        return text_for_history(found[:_MOST_LOADED], [tool.name for tool in found[_MOST_LOADED:]])

    async def _meaning_scores(self, query: str, tools: Sequence[Tool]) -> list[float]:
        """Return 0 for a tool of average likeness, and 1 for the most alike. Empty without an embedder."""
        if self._embedder is None or in_workflow():
            return []
        import numpy as np

        try:
            async with self._one_at_a_time:  # Searches that begin together embed the tools only once.
                if new := [tool for tool in tools if self._vectors.get(tool) is None]:
                    texts = [f"{' '.join(words_of_name(t.name))}: {t.description}" for t in new]
                    vectors = await self._embedder.embed([text[:_EMBEDDED_CHARS] for text in texts])
                    for tool, vector in zip(new, np.array(vectors, dtype=np.float32), strict=True):
                        self._vectors.set(tool, vector / (np.linalg.norm(vector) or 1))
            [wanted] = await self._embedder.embed([query[:_EMBEDDED_CHARS]])
        except AgencyError as error:
            if ends_turn(error):
                raise
            logger.warning("Searching tools by their words alone, since the embedder failed: %s", error)
            return []
        likeness = np.array(self._vectors.get_each(tools)) @ np.array(wanted)
        likeness -= likeness.mean()
        return list(likeness / likeness.max()) if likeness.max() > 0 else []


def _page_of_names(tools: Sequence[Tool], start: int) -> str:
    end = start + _NAMES_ON_A_PAGE
    if not (names := ", ".join(tool.name for tool in tools[start:end])):
        raise ToolError(f"There are only {len(tools)} tools to find.")
    more = f"\n[{len(tools) - end} more remain: search for *{end}]" if end < len(tools) else ""
    return f"To load a tool, search for its name: {names}{more}"


@lru_cache(64)
def _description(names: tuple[str, ...]) -> str:
    """Say what there is to find: the names if they are few, else the commonest words in them."""
    if len(listed := ", ".join(names)) <= _OVERVIEW_CHARS:
        return f"{SEARCH_PROMPT} The tools: {listed}."
    words = [word for name in names for word in words_of_name(name)]
    spellings = {stem(word): word for word in reversed(words)}
    common = " ".join(spellings[term] for term, _ in Counter(map(stem, words)).most_common())
    overview = f"{common} "[:_OVERVIEW_CHARS].rpartition(" ")[0]
    return f"{SEARCH_PROMPT} There are {len(names)}. {_HOW_TO_LIST} Common words in their names: {overview}."
