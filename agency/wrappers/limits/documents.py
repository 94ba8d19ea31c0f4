"""The JSON document in which a store keeps one ledger's state."""

from dataclasses import dataclass

import pydantic_core

from agency.errors import FormatError, newer_format
from agency.wrappers.limits.ledger import State

_VERSION = 2


@dataclass
class Document:
    """A ledger as it is stored.

    Attributes:
        state: What the ledger's changes edit.
        writes: How often the document has been written. Only a store that may lose writes counts them.
    """

    state: State
    writes: int = 0

    @classmethod
    def parse(cls, text: str | bytes | None, *, key: str, where: str) -> "Document":
        """Read a document of any version. `key` and `where` name the document in an error."""
        if not text:
            return cls({})
        try:
            fields = pydantic_core.from_json(text)
            if fields["version"] not in (1, _VERSION):
                raise newer_format(f"The entry {key!r} in {where}", fields["version"], _VERSION)
            document = cls(dict(fields["state"]), int(fields.get("writes", 0)))
        except FormatError:
            raise
        except (ValueError, TypeError, KeyError):
            raise FormatError(f"The entry {key!r} in {where} is damaged.") from None
        if "in_flight" in fields:  # Version 1 kept a budget's reservations beside its state.
            document.state["in_flight"] = fields["in_flight"]
        return document

    def to_json(self) -> str:
        fields = {"version": _VERSION, "state": self.state}
        return pydantic_core.to_json(fields | {"writes": self.writes} if self.writes else fields).decode()


def restored(known: Document, found: Document) -> Document:
    """Merge the document that this process last saw with the one found in a store that has lost writes.

    Other processes may have written since the loss, so the higher of two totals is kept. Totals start again
    in each period, so of two different periods the later one's state is kept whole.
    """
    known_period, found_period = known.state.get("period") or "", found.state.get("period") or ""
    if known_period != found_period:
        return Document(known.state if known_period > found_period else found.state, known.writes)
    totals = {
        name: max(value, known.state.get(name, value))
        for name, value in found.state.items()
        if isinstance(value, int | float)
    }
    return Document(known.state | totals, known.writes)
