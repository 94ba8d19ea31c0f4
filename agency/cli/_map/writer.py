"""Adding rows to the output as they end, and showing how the job stands."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from agency._util.text import format_usd, one_line, shorten
from agency.cli._map.output import JsonLinesOutput
from agency.cli._map.plan import Job, Plan
from agency.cli._script import note

_FAILURES_SHOWN = 3
_LONGEST_FAILURE = 400


class RowWriter:
    """Writes and counts this run's rows. Its dollars are those of the rows whose price is known."""

    def __init__(
        self, plan: Plan, output: JsonLinesOutput, file: BinaryIO, advance: Callable[[str], None]
    ) -> None:
        self._plan, self._output, self._file, self._advance = plan, output, file, advance
        self.answered = self.failed = self._unpriced = 0
        self._usd = 0.0
        self._backup: Path | None = None

    def add(self, job: Job, value: Any, error: str | None, usd: float | None) -> None:
        record = self._output.record(job.row.key, value, error, usd, job.hash)
        self._file.write(self._output.encode(record))
        self._file.flush()
        self._plan.add(job.position, record)

        self.answered += error is None
        self.failed += error is not None
        self._unpriced += usd is None
        self._usd += usd or 0.0
        if error is not None and self.failed <= _FAILURES_SHOWN:
            note(f"Row {job.row.key} failed: {one_line(shorten(error, _LONGEST_FAILURE))}")
        self._advance(f"rows, {self.failed} failed, {self.spent()}")

    def set_aside(self, key: str | int, value: Any, usd: float | None, asked: str) -> None:
        """Keep an answer that has come for a row which is no longer in the input."""
        if self._backup is None:
            self._backup = self._output.back_up()
            note(f"The input has changed since it was sent. Answers to its old rows go to {self._backup}.")
        with self._backup.open("ab") as file:
            file.write(self._output.encode(self._output.record(key, value, None, usd, asked)))

    def spent(self) -> str:
        if self._unpriced:
            return f"at least {format_usd(self._usd)}" if self._usd else "cost unknown"
        return format_usd(self._usd)


@contextmanager
def writing(plan: Plan, output: JsonLinesOutput) -> Iterator[RowWriter]:
    """However the block ends, the output is then in the input's order."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    if plan.stale:
        note(
            f"The prompt, the schema or the input has changed, so {plan.stale} answers no longer apply. "
            f"The output as it was is kept in {output.back_up()}."
        )
    if plan.done:
        note(f"{plan.done} rows are already done, and {plan.to_do} are to do.")
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    console = Console(stderr=True)
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    bar = progress.add_task("rows", total=plan.to_do)

    output.rewrite(plan.records())
    file = output.path.open("ab")
    writer = RowWriter(plan, output, file, lambda text: progress.update(bar, advance=1, description=text))
    try:
        with file, progress:
            yield writer
    finally:
        output.rewrite(plan.records())
        note(f"{writer.answered} rows answered, {writer.failed} failed, {writer.spent()}.")


def error_text(error: Exception) -> str:
    return str(error) or type(error).__name__
