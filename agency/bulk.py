"""Having forks of one agent answer many items."""

import asyncio
import itertools
import json
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, Unpack

from agency._calls.backend import describe
from agency._runtime.event_loops import call_and_await, cancel_and_wait, stray_cancellation_as_error
from agency._turn.output.answer import wanted_answer
from agency._turn.question import WHOLE_HISTORY
from agency._util.checks import check_callable, check_count
from agency._util.frames import frame_rows, is_empty_cell, is_frame, is_of
from agency.agent import Agent
from agency.config import TurnOptions
from agency.errors import ends_job
from agency.messages import Attachment, Message
from agency.record import TurnRecord

T = TypeVar("T")
Prompt = str | Attachment | Sequence[str | Attachment]

CONCURRENCY = 64
BATCH_CONCURRENCY = 10_000


@dataclass(frozen=True, kw_only=True)
class Result(Generic[T]):
    """What became of one item.

    Attributes:
        index: The item's place among the items, from 0.
        item: The item.
        value: The answer, or None if it failed.
        error: What its turn or its `prompt` raised, or None.
        turn: What its turn did and cost. It has no calls if the turn never began.
        messages: The fork's history as the turn left it, also if the turn failed.
    """

    index: int
    item: T
    value: Any
    error: Exception | None
    turn: TurnRecord
    messages: Sequence[Message] = field(default=(), repr=False)


def _default_prompt(item: object) -> Prompt:
    if is_empty_cell(item):
        raise ValueError(f"The item is empty: it is {item}.")
    parts: Sequence[Any] = item if isinstance(item, list | tuple) else [item]
    if any(is_frame(part) or is_of(part, "Series", "pandas", "polars") for part in parts):
        raise TypeError("str would shorten this item, which is part of a frame. Pass the frame, or a prompt.")
    if any(is_of(part, "ndarray", "numpy") for part in parts):
        raise TypeError("str would shorten this item, which is an array. Pass its tolist(), or a prompt.")
    return parts if any(isinstance(part, Attachment) for part in parts) else str(item)


def _row_prompt(row: Any) -> Prompt:
    return json.dumps({str(name): value for name, value in row.items()}, ensure_ascii=False, default=str)


def each(
    agent: Agent,
    items: Iterable[T] | AsyncIterable[T],
    *,
    prompt: Callable[[T], Prompt | Awaitable[Prompt]] = _default_prompt,
    concurrency: int | None = None,
    output: object = None,
    **overrides: Unpack[TurnOptions],
) -> AbstractAsyncContextManager[AsyncIterator[Result[T]]]:
    """Answer each item on a fork: `async with each(agent, items) as results: async for result in results`.

    Results come as they finish, and one item's failure stops no other. After a `BudgetError`, `AuthError` or
    `BillingError`, or an error of the iterable, no more items start: the items under way give their results,
    and then the error is raised. Leaving the block early cancels the items under way.

    Args:
        agent: The agent to fork. It is left as it is.
        items: A sync or async iterable. It is read only as fast as the results are. A pandas or Polars frame
            gives its rows, as dicts.
        prompt: A sync or async function from an item to its user message: a text, an `Attachment`, or a
            list of those. By default, an `Attachment` is attached, a frame's row is written as JSON, and any
            other item with `str`.
        concurrency: The most items under way. The default is 64, or 10,000 with `Batched` in the stack.
        output: As for `respond`.
        **overrides: As for `respond`.
    """
    if not isinstance(agent, Agent):
        raise TypeError(f"each takes an Agent first, not {type(agent).__name__}.")
    if is_frame(items):
        items, prompt = frame_rows(items), _row_prompt if prompt is _default_prompt else prompt
    _check_items(items)
    if not isinstance(prompt, type):
        check_callable("prompt", prompt)
    # A mistake in the arguments is raised here, and not once for every item.
    options: dict[str, Any] = {**overrides}
    wanted_answer(output, options.pop("check", None), options.pop("on_partial", None))
    options.pop("sample", None)
    client = agent.fork(**options).config.client
    if concurrency is None:
        is_batched = describe(client).has_batches
        concurrency = BATCH_CONCURRENCY if is_batched else CONCURRENCY
    check_count("concurrency", concurrency)

    async def answer(index: int, item: T) -> Result[T]:
        fork, value, error = agent.fork(), None, None
        try:
            with stray_cancellation_as_error():
                _listen(fork, await call_and_await(prompt, item))
                fork._state.question = WHOLE_HISTORY  # noqa: SLF001
                value = await fork.respond(output=output, **overrides)
        except Exception as caught:
            if ends_job(caught):
                raise
            error = caught
        turn = fork.last_turn or TurnRecord(calls=(), tools=(), seconds=0.0)
        return Result(index=index, item=item, value=value, error=error, turn=turn, messages=fork.messages)

    return _Pool(answer, concurrency).run(items)


def _check_items(items: object) -> None:
    """Refuse an iterable whose parts are not what the user meant, such as a text's characters."""
    name = type(items).__name__
    is_one_item = isinstance(items, str | bytes | bytearray) or is_of(items, "BaseModel", "pydantic")
    if is_one_item or not isinstance(items, Iterable | AsyncIterable):
        raise TypeError(f"each needs an iterable of items, such as a list, not {name}.")
    if isinstance(items, Mapping):
        raise TypeError(f"each would answer the keys of a {name}. Pass its .values(), .items() or .keys().")
    if hasattr(type(items), "columns") and not isinstance(items, Sequence | Iterator | AsyncIterable):
        raise TypeError(f"each would answer the columns of a {name}. Pass its rows, such as a list of dicts.")


def _listen(agent: Agent, prompt: object) -> None:
    parts = prompt if isinstance(prompt, list | tuple) else [prompt]
    if not parts or not all(isinstance(part, str | Attachment) for part in parts):
        raise TypeError(f"prompt must return a text, an Attachment or a list of those, not {prompt!r:.80}.")
    text = "\n\n".join(part for part in parts if isinstance(part, str))
    agent.listen(text, *(part for part in parts if isinstance(part, Attachment)))


class _Pool(Generic[T]):
    """Runs a task for each item. A task counts towards `concurrency` until its result has been taken."""

    def __init__(self, answer: Callable[[int, T], Any], concurrency: int) -> None:
        self._answer = answer
        self._slots = asyncio.Semaphore(concurrency)
        # A dict serves as an ordered set, so that a replayed workflow cancels the tasks in the same order.
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self._ended: asyncio.Queue[asyncio.Task[Any]] = asyncio.Queue()
        self._error: BaseException | None = None

    @asynccontextmanager
    async def run(self, items: Iterable[T] | AsyncIterable[T]) -> AsyncIterator[AsyncIterator[Result[T]]]:
        self._reader = self._start(self._read(items))
        try:
            yield self
        finally:
            tasks, self._tasks = self._tasks, {}
            await cancel_and_wait(*tasks)

    def __aiter__(self) -> AsyncIterator[Result[T]]:
        return self

    async def __anext__(self) -> Result[T]:
        while self._tasks:
            task = await self._ended.get()
            del self._tasks[task]
            if task is self._reader:
                continue
            self._slots.release()
            if task.cancelled() or task.exception() is None:
                result: Result[T] = task.result()
                return result
        if self._error is not None:
            raise self._error
        raise StopAsyncIteration

    async def _read(self, items: Iterable[T] | AsyncIterable[T]) -> None:
        numbers = itertools.count()
        await self._slots.acquire()
        with stray_cancellation_as_error():
            async for item in items if isinstance(items, AsyncIterable) else _as_async(items):
                self._start(self._answer(next(numbers), item))
                await self._slots.acquire()

    def _start(self, work: Any) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._on_end)
        return task

    def _on_end(self, task: asyncio.Task[Any]) -> None:
        if not task.cancelled() and task.exception() is not None:
            self._error = self._error or task.exception()
            self._reader.cancel()
        self._ended.put_nowait(task)


async def _as_async(items: Iterable[T]) -> AsyncIterator[T]:
    for item in items:
        yield item
