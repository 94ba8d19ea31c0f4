"""Which version of each file a model knows, so that `Files` can refuse to overwrite a later one.

One `Files` serves many conversations, so it keeps nothing itself. The result of a call that has read or
changed a file holds that file's version, as `files_seen` in its `agent_data`. So the versions follow a
history when it is forked, handed off, saved or opened by another worker, and a memory drops them with it.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path

from agency._runtime.event_loops import restore
from agency.messages import Message

_READ = "read:"

_current: ContextVar["Seen | None"] = ContextVar("files_seen", default=None)


class Seen:
    """What the model behind one tool call knows. A version is a file's hash, under the hash of its path.

    Attributes:
        may_have_forgotten: Whether versions may be missing from the history, as when the agent has a memory.
        new: The versions that the model learns from this call.
    """

    def __init__(self, history: Sequence[Message] = (), *, may_have_forgotten: bool = False) -> None:
        self.may_have_forgotten = may_have_forgotten
        self.new: dict[str, str] = {}
        self._history = history

    def versions(self) -> dict[str, str]:
        """Return the latest version of each file, with the file that was seen last at the end."""
        found: list[tuple[str, str]] = []
        answered = 0  # The model wrote its latest reply before it saw the versions from this index on.
        for message in self._history:
            if message.agent_data:
                found += message.agent_data.get("files_seen", {}).items()
            if message.role == "assistant":
                answered = len(found)
        own_changes = [(key, version) for key, version in found[answered:] if not version.startswith(_READ)]
        versions: dict[str, str] = {}
        for key, version in (*found[:answered], *own_changes, *self.new.items()):
            versions.pop(key, None)
            versions[key] = version.removeprefix(_READ)
        return versions

    def has_changed(self, file: Path, data: bytes) -> bool:
        """Whether the model knows the file with other bytes than these."""
        known = self.versions().get(_hash(os.fsencode(file)))
        return known is not None and known != _hash(data)

    def may_have_changed(self, file: Path, data: bytes) -> bool:
        """Like `has_changed`, but also true if the version that the model read may have been dropped."""
        known = self.versions().get(_hash(os.fsencode(file)))
        return self.may_have_forgotten if known is None else known != _hash(data)

    def learn(self, file: Path, data: bytes) -> None:
        self.new[_hash(os.fsencode(file))] = _hash(data)

    def read(self, file: Path, data: bytes) -> None:
        """Like `learn`, but from the next reply on. The model wrote this reply's calls before it read."""
        self.new[_hash(os.fsencode(file))] = _READ + _hash(data)


def current_seen() -> Seen:
    """Return what the calling model knows. Outside a turn, no file is known."""
    return _current.get() or Seen()


@contextmanager
def seeing(history: Sequence[Message], *, may_have_forgotten: bool) -> Iterator[Seen]:
    """Run a tool for the model that has this history."""
    token = _current.set(seen := Seen(history, may_have_forgotten=may_have_forgotten))
    try:
        yield seen
    finally:
        restore(_current, token)


def with_versions(message: Message, versions: Mapping[str, str]) -> Message:
    if not versions:
        return message
    return replace(message, agent_data={**(message.agent_data or {}), "files_seen": dict(versions)})


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
