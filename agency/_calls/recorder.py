"""Collecting the attempts and tool calls that are made inside a block of code."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from agency._calls.attempt import Attempt
from agency._runtime.workflows import in_workflow, monotonic, unix_time
from agency._util.text import digest
from agency.config import Config
from agency.record import Purpose, ToolRecord, TurnRecord


class TurnLabel(NamedTuple):
    """Which turn a recorder is for. Only `id` and `started` are known of a call that is in no turn."""

    id: str
    started: float
    agent: str = ""
    conversation: str | None = None
    user: str = ""
    copied_from: Sequence[str] = ()


def new_label(config: Config | None = None, messages: int = 0) -> TurnLabel:
    """Label a turn that begins now, from a history of this many messages."""
    started = unix_time()
    if config is not None and in_workflow():
        # To draw a random number would change the numbers that the workflow's own code gets in a replay.
        unique = digest(config.branch, config.name, str(messages))
    else:
        unique = os.urandom(6).hex()
    turn_id = first_id_at(started) + unique[:11]
    if config is None:
        return TurnLabel(turn_id, started)
    return TurnLabel(turn_id, started, config.name, config.conversation, config._user, config._copied_from)  # noqa: SLF001


def first_id_at(seconds: float) -> str:
    """Return what sorts just before the ids of the turns that began at this Unix time or later."""
    return f"{int(min(max(seconds * 1e6, 0), 16**13 - 1)):013x}"


class AttemptLog(Protocol):
    """Writes the attempts of one call to a `Logged`."""

    def add(self, attempt: Attempt) -> None:
        """Take an attempt that has its `exchange`. This never waits or raises."""


class Recorder:
    """Collects what happens in a `recorded` block, and in the tasks and threads that start there.

    Args:
        agent: Names the attempts that no recorder inside this one has named.
        purpose: Marks every attempt.
        label: Makes the block a turn.
        isolated: Keeps the attempts from the recorders around this one, which otherwise get them too.

    Attributes:
        log: Gets each attempt once all recorders have, and so have named it.
        on_end: Each is called with the error that ended the block, or None.
    """

    log: AttemptLog | None = None
    on_end: tuple[Callable[[BaseException | None], None], ...] = ()

    def __init__(
        self,
        *,
        agent: str | None = None,
        purpose: Purpose | None = None,
        label: TurnLabel | None = None,
        isolated: bool = False,
    ) -> None:
        self.attempts: list[Attempt] = []
        self.tools: list[tuple[float, ToolRecord]] = []  # Each with the time at which it began.
        self.agent = agent
        self.purpose = purpose
        self.label = label
        self.isolated = isolated
        self.unclaimed_wait = 0.0  # These seconds are added to the next attempt's `waited`.
        self.outer: Recorder | None = None
        self.started = monotonic()
        self.ended: float | None = None
        self._record: TurnRecord | None = None

    def end(self, error: BaseException | None) -> None:
        self.ended = monotonic()
        self.report_end(error)
        # Skipping the recorders that have ended frees a chain of turns, each of which started the next.
        while self.outer is not None and self.outer.ended is not None and not self.outer.isolated:
            self.outer = self.outer.outer

    def report_end(self, error: BaseException | None) -> None:
        """Call `on_end`, once. A block that catches the error which ended its work calls this itself."""
        callbacks, self.on_end, self.log = self.on_end, (), None
        for callback in callbacks:
            callback(error)

    def add_attempt(self, attempt: Attempt) -> None:
        self.attempts.append(attempt)
        attempt.agent = attempt.agent or self.agent
        attempt.purpose = self.purpose or attempt.purpose
        attempt.waited += self.unclaimed_wait
        self.unclaimed_wait = 0.0

    @property
    def last_success(self) -> Attempt | None:
        """The latest attempt that gave a reply."""
        for attempt in reversed(self.attempts):
            if attempt.outcome != "failed":
                return attempt
        return None

    async def invalidate_replies(self) -> None:
        """Stop caches from serving the recorded replies again, since they led to a failure."""
        for attempt in self.attempts:
            await attempt.invalidate()

    def record(self) -> TurnRecord:
        """Return what has happened so far, priced."""
        if self._record is not None:
            return self._record
        record = TurnRecord(
            calls=tuple(attempt.record() for attempt in sorted(self.attempts, key=lambda a: a.started)),
            tools=tuple(tool for _, tool in sorted(self.tools, key=lambda entry: entry[0])),
            seconds=(self.ended or monotonic()) - self.started,
            id=None if self.label is None else self.label.id,
            started=None if self.label is None else self.label.started,
        )
        if self.ended is not None:
            self._record = record
        return record
