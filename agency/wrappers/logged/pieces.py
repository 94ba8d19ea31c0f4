"""Storing JSON texts so that what repeats in them is stored once.

A text is folded: its long parts, and runs of its short ones, become pieces, and each piece's place is taken
by a reference to its hash. Runs of references become pieces in turn, so a request that adds a message to a
long history adds only a few pieces. Where a run ends depends on its content, not on its position, so the runs
stay the same when a memory drops messages from the front.

A piece counts the references to it, and is deleted with the last one.
"""

import hashlib
import re
import sqlite3
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from agency._storage.sqlite import insert_rows, slices

# JSON has no raw control characters, so these two can mark a cut and a reference.
_CUT, _MARK = b"\0", b"\1"
_REFERENCE = re.compile(rb"\x01([0-9a-f]{32})")

_SHORTEST_PIECE = 256  # A piece's row and index entry take about 100 bytes.
_MOST_PARTS = 8
_USUAL_RUN, _LONGEST_RUN = 4, 32

_ADD = "INSERT INTO log_pieces VALUES {} ON CONFLICT (hash) DO UPDATE SET uses = uses + excluded.uses"
_STORED = "SELECT group_concat(hash) FROM log_pieces WHERE hash IN ({})"
_READ = "SELECT data FROM log_pieces WHERE hash = ?"
_RELEASE = "UPDATE log_pieces SET uses = uses - ? WHERE hash = ?"
_DELETE_UNUSED = "DELETE FROM log_pieces WHERE hash = ? AND uses = 0"


class NewPieces:
    """The pieces of some texts that are about to be stored."""

    def __init__(self) -> None:
        self._pieces: dict[str, bytes] = {}
        self._messages: dict[str, bytes] = {}

    def fold(self, text: bytes) -> bytes:
        """Return a short text that stands for this one. It is cut around each object in a list."""
        if len(text) < _SHORTEST_PIECE:
            return text
        text = text.replace(b'[{"', b'[\0{"').replace(b'},{"', b'}\0,{"').replace(b"}]", b"}\0]")
        return self._join(text.split(_CUT), self._add_message)

    def absorb(self, other: "NewPieces") -> int:
        """Take in the other's pieces, and return the bytes of those that were not here."""
        added = 0
        for own, others in ((self._pieces, other._pieces), (self._messages, other._messages)):  # noqa: SLF001
            for name in others:
                if name not in own:
                    own[name] = others[name]
                    added += len(others[name])
        return added

    def store(self, database: sqlite3.Connection, folded: Iterable[bytes]) -> None:
        """Count the references in these texts, and add the pieces that the database lacks."""
        while uses := _references(folded):
            stored = _stored(database, list(uses))
            new = {name: self._to_store(name) for name in uses if name not in stored}
            insert_rows(database, _ADD, [(name, count, new.get(name, b"")) for name, count in uses.items()])
            folded = new.values()

    def _to_store(self, name: str) -> bytes:
        """Cut a message at its blank lines too, since prompts from one template share paragraphs."""
        if (message := self._messages.get(name)) is None:
            return self._pieces[name]
        paragraphs = message.replace(b"\\n\\n", b"\0\\n\\n").split(_CUT)
        return message if len(paragraphs) == 1 else self._join(paragraphs, self._add_piece)

    def _join(self, parts: Sequence[bytes], add: Callable[[bytes], bytes]) -> bytes:
        parts = [add(part) if len(part) >= _SHORTEST_PIECE else part for part in parts]
        while len(parts) > _MOST_PARTS:
            parts = [run[0] if len(run) == 1 else self._add_piece(b"".join(run)) for run in _runs(parts)]
        return b"".join(parts)

    def _add_piece(self, piece: bytes) -> bytes:
        name = hashlib.sha256(piece).hexdigest()[:32]
        self._pieces[name] = piece
        return _MARK + name.encode()

    def _add_message(self, message: bytes) -> bytes:
        if message.startswith(b","):  # It loses its comma when a memory makes it the first in its list.
            return b"," + self._add_message(message[1:])
        # The other half of the hash, since a message may refer to a run of all its own paragraphs.
        name = hashlib.sha256(message).hexdigest()[32:]
        self._messages[name] = message
        return _MARK + name.encode()


def read_pieces(database: sqlite3.Connection, folded: Iterable[bytes]) -> dict[str, bytes]:
    """Return all the pieces that `unfold` needs for these texts."""
    pieces: dict[str, bytes] = {}
    while names := [name for name in _references(folded) if name not in pieces]:
        found = {name: data for name in names for (data,) in database.execute(_READ, (name,))}
        if len(found) < len(names):
            raise sqlite3.DatabaseError("a part of a logged call is missing")
        pieces |= found
        folded = found.values()
    return pieces


def unfold(folded: bytes, pieces: Mapping[str, bytes]) -> bytes:
    return _REFERENCE.sub(lambda reference: unfold(pieces[reference[1].decode()], pieces), folded)


def release_pieces(database: sqlite3.Connection, folded: Iterable[bytes]) -> None:
    """Take back the references in texts that are being deleted, and delete the pieces that nothing uses."""
    while uses := _references(folded):
        database.executemany(_RELEASE, [(count, name) for name, count in uses.items()]).close()
        folded = [data for name in uses for (data,) in database.execute(f"{_READ} AND uses = 0", (name,))]
        database.executemany(_DELETE_UNUSED, [(name,) for name in uses]).close()


def _runs(parts: Sequence[bytes]) -> Iterator[list[bytes]]:
    """Group the parts. Each run but the last has two or more."""
    run: list[bytes] = []
    for part in parts:
        run.append(part)
        if len(run) == _LONGEST_RUN or (len(run) > 1 and zlib.crc32(part) % _USUAL_RUN == 0):
            yield run
            run = []
    if run:
        yield run


def _references(texts: Iterable[bytes]) -> Counter[str]:
    return Counter(name.decode() for text in texts if _MARK in text for name in _REFERENCE.findall(text))


def _stored(database: sqlite3.Connection, names: Sequence[str]) -> set[str]:
    stored: set[str] = set()
    for some in slices(names):
        [(found,)] = database.execute(_STORED.format(",".join("?" * len(some))), some)
        stored.update((found or "").split(","))
    return stored
