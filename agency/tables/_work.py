"""Answering the rows that are to do, or saying what that would cost."""

import asyncio
import json
import re
import sqlite3
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass, field

from agency import Agent, Attachment, Message, Result, Usage, each
from agency._calls.attempt import Attempt
from agency._calls.backend import describe
from agency._calls.recorder import Recorder
from agency._calls.scope import recorded
from agency._util.text import format_usd
from agency.record import Preview
from agency.tables._answers import Answer, empty_answer_error, error_text
from agency.tables._plan import PendingRow, Plan
from agency.tables._question import Question
from agency.tables._writer import RowWriter
from agency.tokens import MessageCounter

_TYPICAL_OUTPUT_TOKENS = 200
_BASE64 = re.compile(r"[A-Za-z0-9+/=]{200,}")


@dataclass(frozen=True, kw_only=True)
class DryRun:
    """What a job would send, and what that would cost. `print` shows it with the first request.

    Attributes:
        rows: The number of rows to ask. Those that the output already answers are left out.
        input_tokens: A cautious estimate of their input, in all.
        reply_tokens: What each reply is taken to use: the agent's `max_tokens`, or else 200.
        usd: The estimated bill for one request a row, or None if no price is known.
        first: The first request, or None if there is nothing to send.
    """

    rows: int
    input_tokens: int
    reply_tokens: int
    usd: float | None
    first: Preview | None = field(repr=False)

    def __str__(self) -> str:
        if self.first is None:
            return "There is nothing to send."
        body = json.dumps(self.first.body, indent=2, ensure_ascii=False)
        body = _BASE64.sub(lambda data: f"{data[0][:40]}... ({len(data[0])} characters)", body)
        bill = "No price is known for this model."
        if self.usd is not None:
            replies = f"if each reply is {self.reply_tokens} tokens, thinking included"
            bill = f"About {format_usd(self.usd)}, {replies}."
        return (
            f"The first request{f', to {self.first.url}' if self.first.url else ''}:\n{body}\n\n"
            f"{self.rows} rows to send, with about {self.input_tokens} input tokens in all.\n{bill}"
        )


async def answer_rows(
    agent: Agent,
    pending_rows: AsyncIterable[PendingRow],
    writer: RowWriter,
    question: Question,
    *,
    model: str,
    concurrency: int | None,
) -> None:
    """If a disk fills, start no more rows, save those that are under way, and then raise its error."""
    problems: list[Exception] = []

    async def until_a_problem() -> AsyncIterator[PendingRow]:
        async for pending in pending_rows:
            if problems:
                return
            yield pending

    rows = each(agent, until_a_problem(), prompt=_prompt, concurrency=concurrency, output=question.output)
    with recorded(_CostRecorder(writer)):
        async with rows as results:
            async for result in results:
                try:
                    writer.add(result.item, _answer(result, question, model))
                except (OSError, sqlite3.DatabaseError) as error:
                    if describe(agent.config.client).backend.is_batched:
                        raise  # A batch may take a day, and its answers wait with the vendor.
                    problems.append(error)
    if problems:
        raise problems[0]


def _answer(result: Result[PendingRow], question: Question, model: str) -> Answer:
    if result.error is not None:
        return Answer(error=error_text(result.error), usd=result.turn.usd, model=model)
    error = empty_answer_error(result.value, question.schema)
    return Answer(value=question.to_json(result.value), error=error, usd=result.turn.usd, model=model)


class _CostRecorder(Recorder):
    """Passes each attempt's cost to the writer, even if its row never finishes. No attempt is stored."""

    def __init__(self, writer: RowWriter) -> None:
        super().__init__()
        self._writer = writer

    def add_attempt(self, attempt: Attempt) -> None:
        self._writer.add_cost(attempt.usd())


def user_message(pending: PendingRow) -> Message:
    """Return what a row asks, or raise the reason why it cannot be asked."""
    if pending.row.error is not None:
        raise ValueError(pending.row.error)
    attachments = [] if pending.row.file is None else [Attachment.from_path(pending.row.file)]
    return Message("user", pending.row.prompt, attachments=attachments)


async def preview_row(agent: Agent, message: Message, output: object) -> Preview:
    return await agent.fork(messages=[*agent.messages, message]).preview(output=output)


async def estimate(agent: Agent, plan: Plan, output: object) -> DryRun:
    """Price the rows that are to do from their estimated tokens."""
    counter, first = MessageCounter(), None
    rows = tokens = shared = 0
    for pending in (pending for pending in plan.pending_rows() if pending.row.error is None):
        message = user_message(pending)
        [own] = await counter.count([message])
        if first is None:
            first = await preview_row(agent, message, output)
            shared = first.tokens - own
        rows, tokens = rows + 1, tokens + shared + own
        await asyncio.sleep(0)  # Counting never waits, and would keep the event loop to itself.
    written = agent.config.max_tokens or _TYPICAL_OUTPUT_TOKENS
    usd: float | None = 0.0
    if first is not None:  # A mean row is priced, since a very long request may have a higher price.
        mean = describe(agent.config.client).backend.price(
            first.request, Usage(round(tokens / rows), written)
        )
        usd = None if mean is None else mean * rows
    return DryRun(rows=rows, input_tokens=tokens, reply_tokens=written, usd=usd, first=first)


def _prompt(pending: PendingRow) -> list[str | Attachment]:
    message = user_message(pending)
    return [message.text, *message.attachments]
