"""What a task's tools returned, for later tasks and the reviewer, and whether it is still true of a file."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from math import inf
from typing import NamedTuple

from agency import Message, ToolCall, ToolError
from agency._turn.tool_calls import CHANGED
from agency._util.text import shorten
from agency.systems._repeats import action_key
from agency.systems.tasks._quoting import Quote, size
from agency.tools import Files
from agency.tools._long_results import whole_of
from agency.tools.files.seen import seeing
from agency.tools.files.tool import READ_ONLY_ACTIONS

LEAST_CHARS_A_READING = 400  # A few passages of some readings are of more use than scraps of all.

_OTHER_ARGUMENTS = "\n\n" + CHANGED.format(arguments="")
_OF_NO_USE_LATER = ("read_result", "search_tools")
_CALL_CHARS = 150
_CHANGED = "[This has changed since, so it is left out.]"


class Reading(NamedTuple):
    """A call of a tool, with the whole text that it returned.

    Attributes:
        ran_as_written: False if the call failed, or if `approve` refused or changed it. Such a call is never
            made again as a check.
    """

    tool: str
    arguments: str
    text: str
    ran_as_written: bool

    @property
    def call(self) -> str:
        return f"{self.tool} {shorten(self.arguments, _CALL_CHARS)}"

    @property
    def key(self) -> str:
        return action_key(self.tool, self.arguments)


class Checked(NamedTuple):
    """A reading, compared with the files as they are now.

    Attributes:
        is_current: None if that cannot be known, as for any tool but `Files`.
        versions: For `with_versions`, so that a model cannot overwrite a change to a file that it was shown.
    """

    reading: Reading
    is_current: bool | None
    versions: Mapping[str, str] = {}

    def quoted(self) -> Quote:
        """Return a heading and a text for a prompt."""
        tool, arguments, text, _ = self.reading
        if self.is_current is None and len(arguments) > _CALL_CHARS:  # They may be a whole file, or code.
            return f"{tool} (at the time):", f"{arguments}\nIt returned: {text}"
        when = "still current" if self.is_current else "at the time"
        return f"{self.reading.call} ({when}):", _CHANGED if self.is_current is False else text


def start_of_task(messages: Sequence[Message]) -> int:
    """Return the index of the message that gave the executor its task."""
    return max((n for n, m in enumerate(messages) if m.role == "user" and m.origin is None), default=0)


def readings_in(messages: Sequence[Message]) -> Iterator[Reading]:
    """Yield each of the task's calls that has a result."""
    calls: dict[str, ToolCall] = {}
    for message in messages[start_of_task(messages) :]:
        calls |= {call.id: call for call in message.tool_calls if call.name not in _OF_NO_USE_LATER}
        if (call := calls.get(message.tool_call_id or "")) is not None:
            text = message.text
            _, was_changed, approved = text.rpartition(_OTHER_ARGUMENTS)
            if (whole := whole_of(message)) is not None:
                text = whole + was_changed + approved if was_changed else whole
            if message.attachments:
                text += "\n[The images or documents are left out.]"
            yield Reading(call.name, call.arguments, text, not (message.is_error or was_changed))


async def checked(readings: Iterable[Reading], tools: Sequence[object], room: float = inf) -> list[Checked]:
    """Return the readings, oldest first. Of equal readings, or equal reads of a file, only the last stays.

    Only the newest are checked, until they fill the room, since a prompt cannot quote the others.
    """
    files = {tool.name: tool for tool in tools if isinstance(tool, Files)}
    latest: dict[tuple[str, str], Reading] = {}
    for reading in readings:
        key = reading.key, "" if reading.tool in files and _only_reads(reading) else reading.text
        latest.pop(key, None)
        latest[key] = reading
    newest_first = []
    for reading in reversed(latest.values()):
        newest_first.append(await _check(reading, files.get(reading.tool) if room >= 0 else None))
        room -= size([newest_first[-1].quoted()], LEAST_CHARS_A_READING)
    return newest_first[::-1]


async def _check(reading: Reading, files: Files | None) -> Checked:
    """Read the file again, as it may have changed. Never quote the new text: `approve` has not run."""
    if files is None or not _only_reads(reading):
        return Checked(reading, None)
    with seeing((), may_have_forgotten=True) as seen:  # So a range of lines gives no version.
        try:
            now = await files.invoke(reading.arguments)
        except ToolError:
            return Checked(reading, False)
    return Checked(reading, now == reading.text, seen.new) if isinstance(now, str) else Checked(reading, None)


def _only_reads(reading: Reading) -> bool:
    with suppress(ValueError, RecursionError):
        match json.loads(reading.arguments):
            case {"action": action} if action in READ_ONLY_ACTIONS:
                return reading.ran_as_written
    return False
