"""Saving each row as it ends, and writing the whole output before and after a run."""

import logging
import os
import sqlite3
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from dataclasses import replace

from agency._storage.files import append
from agency._util.text import format_usd, one_line, shorten
from agency.tables._answers import Answer, Record
from agency.tables._checksum import OutputChecksum
from agency.tables._output import Cells, Output, back_up, new_backup
from agency.tables._plan import PendingRow, Plan
from agency.tables._progress import showing_progress
from agency.tables._text_outputs import Journal, TextOutput

logger = logging.getLogger("agency.tables")

_FAILURES_SHOWN = 3
_NAMES_SHOWN = 10
_LONGEST_FAILURE = 400
_SPARE_BYTES = 2**20


def journal_of(output: Output) -> TextOutput:
    """Return the file that finished rows are added to. A CSV or JSON Lines output is its own journal."""
    if isinstance(output, TextOutput):
        return output
    return Journal(output.path.with_name(f".{output.path.name}.journal.jsonl"))


def unused_of(output: Output) -> Journal:
    """Return the file of answers to rows that have left the input, and may come back."""
    return Journal(output.path.with_name(f".{output.path.name}.unused.jsonl"))


class RowWriter:
    """Saves and counts this run's rows, and adds up the costs that are known."""

    def __init__(self, plan: Plan, output: Output) -> None:
        self._plan, self._output, self._journal = plan, output, journal_of(output)
        self._spare = output.path.with_name(f".{output.path.name}.spare")
        self._checksum = OutputChecksum(output.path)
        self.answered = self.failed = self._unpriced = 0
        self._usd = 0.0
        self._opened = ExitStack()
        self._aside: Journal | None = None

    def add(self, pending: PendingRow, answer: Answer) -> None:
        """Save a row. If the disk is full, free the spare file to save it, and then raise the error."""
        if pending.is_old:  # A later run tries the prompts of release 0.2 only on answers that name no model.
            answer = replace(answer, model=None)
        record, error = answer.record(pending.row.key, pending.hash), answer.error
        self.answered += error is None
        self.failed += error is not None
        try:
            self._append(pending.row.cells, record)
        except OSError:
            self._spare.unlink(missing_ok=True)
            self._append(pending.row.cells, record)
            raise
        finally:
            self._plan.add(pending.position, record)
        if self._plan.is_intact and not self._is_journal_in_place():
            self._start_journal()
        if error is not None and self.failed <= _FAILURES_SHOWN:
            logger.warning("Row %s failed: %s", pending.row.key, one_line(shorten(error, _LONGEST_FAILURE)))

    def add_cost(self, usd: float | None) -> None:
        self._unpriced += usd is None
        self._usd += usd or 0.0

    def set_aside(self, key: str | int, answer: Answer, request_hash: str) -> None:
        """Keep an answer that has come for a row which is no longer in the input."""
        if self._aside is None:
            self._aside = Journal(new_backup(self._output.path, ".jsonl"))
            logger.warning(
                "The input has changed since it was sent. Answers to its old rows go to %s.", self._aside.path
            )
        append(self._aside.path, self._aside.line({}, answer.record(key, request_hash)))

    def spent(self) -> str:
        if self._unpriced:
            return f"at least {format_usd(self._usd)}" if self._usd else "cost unknown"
        return format_usd(self._usd)

    def state(self) -> tuple[int, str]:
        return self.answered + self.failed, f"rows, {self.failed} failed, {self.spent()}"

    def open(self) -> None:
        """Bring the output up to date, which shows before any call whether it can be written."""
        self._back_up_stale_answers()
        self._start_journal()
        self._save_unused_answers()
        if self._plan.to_do:
            with suppress(OSError):  # Room for the answers that are under way when the disk fills.
                self._spare.write_bytes(os.urandom(_SPARE_BYTES))

    def close(self) -> None:
        self._opened.close()
        self._spare.unlink(missing_ok=True)

    def finish(self) -> None:
        """Write the output again, with this run's rows in their places."""
        if self.answered or self.failed:
            self._rewrite()
        self._delete_journal()
        if keys := self._plan.keys_with_old_answers():
            logger.warning(
                f"{len(keys)} answers (keys {_listed(keys)}) are to prompts of release 0.2, which changed or "
                "left out part of those rows. To ask again, delete their rows from the output."
            )

    def _start_journal(self) -> None:
        self._rewrite()
        if self._journal is not self._output:
            self._journal.path.touch(mode=0o600)
        self._file = self._opened.enter_context(self._journal.path.open("ab", buffering=0))

    def _is_journal_in_place(self) -> bool:
        """An editor's save replaces a file, and rows added to the old file would not survive a kill."""
        path = self._journal.path
        return path.exists() and os.path.samestat(path.stat(), os.fstat(self._file.fileno()))

    def _append(self, cells: Cells, record: Record) -> None:
        """Add a whole line to the journal, or none of it."""
        rest = line = self._journal.line(cells, record)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError:
            self._file.truncate(os.fstat(self._file.fileno()).st_size - len(line) + len(rest))
            raise
        if self._journal is self._output:
            self._checksum.extend(line)

    def _back_up_stale_answers(self) -> None:
        path, stale = self._output.path, self._plan.stale
        if stale:
            files = [file for file in dict.fromkeys([path, self._journal.path]) if file.exists()]
            backups = [back_up(file, path) for file in files]
            way_back = " and ".join(
                f"{backup} over {file}" for backup, file in zip(backups, files, strict=True)
            )
            logger.warning(
                f"The prompt, the schema or the input has changed, so {stale} answers no longer apply. "
                f"The output as it was is kept in {' and '.join(map(str, backups))}. To go back without "
                f"paying again, copy {way_back}."
            )

    def _save_unused_answers(self) -> None:
        unused = unused_of(self._output)
        if any(self._plan.unused_records()):
            unused.path.touch(mode=0o600)
            unused.rewrite(({}, record) for record in self._plan.unused_records())
        else:
            unused.path.unlink(missing_ok=True)

    def _rewrite(self) -> None:
        if self._checksum.was_edited():
            path = self._output.path
            logger.warning(
                f"{path} may have been edited. It is written anew from the input and the answers, "
                f"and the file as it was is kept in {back_up(path, path)}."
            )
        self._output.columns.fields.widen_to_fit(record.get("value") for record in self._plan.records())
        try:
            self._output.rewrite((cells, record) for cells, record in self._plan.rows() if record)
        except Exception:
            if self._plan.done or self.answered:
                logger.warning(
                    f"{self._output.path} could not be written, but no answer is lost. Close any program "
                    "that has it open, or mend the cause below, and run this again."
                )
            raise
        self._checksum.recompute()
        self._delete_journal()

    def _delete_journal(self) -> None:
        if self._journal is not self._output:
            self._journal.path.unlink(missing_ok=True)


@asynccontextmanager
async def writing(
    plan: Plan, output: Output, model: str | None, *, progress: bool = True
) -> AsyncIterator[RowWriter]:
    """Give a writer. However the block ends, write the output. `model` is this run's, if that is known."""
    writer = RowWriter(plan, output)
    try:
        await plan.in_thread(writer.open)
    except BaseException:
        writer.close()
        raise
    if plan.done:
        logger.info("%d rows are already done, and %d are to do.", plan.done, plan.to_do)
    for other, count in plan.models.items():
        if other and model and other != model:
            logger.warning(
                f"{count} answers are from {other}, as their rows say. To ask {model}, name another output."
            )
    try:
        async with AsyncExitStack() as stack:
            if progress and plan.to_do:
                await stack.enter_async_context(showing_progress(plan.to_do, writer.state))
            yield writer
    except sqlite3.DatabaseError:
        plan.is_intact = False
        raise
    finally:
        writer.close()
        logger.info("%d rows answered, %d failed, %s.", writer.answered, writer.failed, writer.spent())
        if plan.is_intact:  # If not, the journal has answers that a rewrite from the plan would lose.
            await plan.in_thread(writer.finish)


def _listed(items: list[str | int]) -> str:
    return ", ".join(map(str, items[:_NAMES_SHOWN])) + ", ..." * (len(items) > _NAMES_SHOWN)
