"""The file that names the Temporal workflows of a job. It stays beside the output until all are collected."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agency._storage.files import read_document, write_document
from agency.errors import FormatError
from agency.tables._question import refuse_if_changed

_FORMAT = "agency-map-workflows"
_VERSION = 2
_RESERVED_AT_ONCE = 50


class SentRows:
    """The workflows are numbered. Numbers in `range(first, end)` may exist, and are not yet collected.

    Attributes:
        job: The start of each workflow's id.
        flags: The command's flags when the rows were sent.
        is_old: Whether release 0.2 sent them, with its own keys and prompts.
    """

    def __init__(self, out: Path) -> None:
        self.path = out.with_name(f".{out.name}.workflows.json")
        self.job = ""
        self.flags: dict[str, Any] = {}
        self.is_old = False
        self._first = self._end = self._next = 0
        if self.path.exists():
            document = read_document(self.path, _FORMAT, _VERSION, "a file of agency map")
            self.is_old = document["version"] == 1 or document.get("is_old") is True
            try:
                self.job, self.flags = str(document["job"]), dict(document["flags"])
                self._first, self._end = int(document["first"]), int(document["end"])
            except (KeyError, TypeError, ValueError):
                raise FormatError(f"{self.path} is damaged: a field is missing or wrong.") from None

    def refuse_if_any(self) -> None:
        if self.ids():
            raise ValueError(
                "An earlier run left rows with Temporal. Add --temporal to agency map to collect or cancel "
                f"them, or delete {self.path}."
            )

    def refuse_if_changed(self, flags: Mapping[str, Any]) -> None:
        if self.ids():
            way_out = (
                f"Add --cancel if the rest are not wanted. If they are out of reach, delete {self.path}."
            )
            refuse_if_changed(self.flags, flags, left="rows with Temporal", way_out=way_out)

    def start_job(self, flags: Mapping[str, Any]) -> None:
        self.job, self.flags = f"agency-map-{os.urandom(8).hex()}", dict(flags)
        self.is_old = False
        self._first = self._end = self._next = 0

    def new_id(self) -> str:
        """Return the id for one more workflow. Its number is saved first, so that a later run finds it."""
        if self._next == self._end:
            self._end += _RESERVED_AT_ONCE
            self._save()
        self._next += 1
        return f"{self.job}-{self._next - 1}"

    def end_sending(self) -> None:
        self._end = self._next
        self._save()

    def ids(self) -> list[str]:
        return [f"{self.job}-{number}" for number in range(self._first, self._end)]

    def collected_first(self) -> None:
        self._first += 1
        self._save()

    def _save(self) -> None:
        if self._first < self._end:
            fields = {"job": self.job, "flags": self.flags, "first": self._first, "end": self._end}
            write_document(self.path, _FORMAT, _VERSION, fields | {"is_old": self.is_old})
        else:
            self.path.unlink(missing_ok=True)
