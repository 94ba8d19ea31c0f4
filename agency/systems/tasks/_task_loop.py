"""One run of the task loop: take a task, carry it out, review the result, and update the queue."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from agency import Agent, ContextOverflowError, Event, OutputError, StepLimitError
from agency._util.text import fix_surrogates, normalised, one_line
from agency.systems._forms import ShortText, output_model, up_to
from agency.systems._repeats import Nudging
from agency.systems._room import room_for
from agency.systems._run import GaveUp, Outcome, Run, System
from agency.systems.tasks._briefing import Briefing
from agency.systems.tasks._execution import NoResult, execute_task
from agency.systems.tasks._prompts import PROMPTS
from agency.systems.tasks._queue import Task, TaskQueue, open_database
from agency.systems.tasks._quoting import quote
from agency.systems.tasks._readings import readings_in
from agency.tools.tool import refuse_needing_approval
from agency.vectors import Embedder, SQLiteStore

_FIRST_TASK = "Do what the objective asks, or its first part if it is too large for one reply."
_MAX_NEW = 5
_MAX_WAITING = 30
_MAX_PARTS = 30
_POLL_SECONDS = 0.2

_Review = output_model(
    lacking=ShortText, met=bool, tasks=up_to(_MAX_NEW, ShortText), deliverable=(up_to(_MAX_PARTS, int), [])
)


@dataclass(frozen=True, kw_only=True)
class TaskOutcome(Outcome):
    """How a run of a `TaskLoop` ended.

    Attributes:
        is_stored: Whether the answer is that of an earlier run, so that this run did no work.
    """

    is_stored: bool


class TaskLoop(System):
    """Works towards an objective through a queue of tasks that it keeps adding to.

    It is `"done"` when a review finds the objective met, and `"gave_up"` if the queue runs out first. Besides
    an agent's events, it reports `stored`, `resumed`, `queue`, `task`, `finding`, `setback`, `review`,
    `dropped` and `shortened`.

    Args:
        agent: The agent to fork. Tasks may use its tools.
        path: A SQLite file. A run resumes what is stored there, and joins any process that is at work on it.
        name: Keeps runs of one objective apart within a file.
        embedder: Finds relevant results. The default is `LocalEmbedder()`.
        context_chars: About how much earlier work a prompt may quote. The final answer's prompt has it all.
        max_steps: The most tasks in one run.
        on_event: A sync or async callable that gets each `Event`.
        prompts: Jinja texts to replace any of `agency.systems.tasks.PROMPTS`.
    """

    def __init__(
        self,
        agent: Agent,
        *,
        path: str | os.PathLike[str] | None = None,
        name: str = "tasks",
        embedder: Embedder | None = None,
        context_chars: int | None = None,
        max_steps: int = 10,
        on_event: Callable[[Event], object] | None = None,
        prompts: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(agent, PROMPTS, max_steps=max_steps, on_event=on_event, prompts=prompts)
        context_chars = room_for(self.agent.config, context_chars)
        refuse_needing_approval(self.agent.config.tools, "TaskLoop")
        self._has_own_answer_prompt = "answer" in (prompts or {})
        # A user's prompts may want another order than the reviewer's, or may not ask the reviewer for one.
        self._always_orders = not {"prioritise", "review"}.isdisjoint(prompts or {})
        self._name = fix_surrogates(name)
        self._context_chars = context_chars
        self._database = open_database(path)
        self._store = SQLiteStore(path, embedder=embedder)

    async def run(
        self, objective: str, *, first_task: str | None = None, afresh: bool = False
    ) -> TaskOutcome:
        """Work on an objective. One that is already met returns its stored answer.

        Args:
            objective: What to achieve.
            first_task: Where to start, if no task is waiting.
            afresh: Discard the objective's tasks and begin again. Its answer is kept until the next one.

        Raises:
            BusyError: `afresh` is set, and another run is at work on the objective.
        """
        run = self._start(objective)
        queue = TaskQueue(self._database, self._name, run.goal)
        async with queue.joined((first_task or "").strip() or _FIRST_TASK, afresh=afresh) as is_met:
            if afresh:
                await self._delete_vectors(queue)
            outcome = await run.outcome(self._work(run, queue, is_met=is_met))
        return TaskOutcome(**vars(outcome), is_stored=is_met)

    async def answer(self, objective: str) -> str | None:
        """Return the answer of the latest run that met an objective, even if a fresh run has begun since."""
        queue = TaskQueue(self._database, self._name, objective)
        answer = await queue.answer()
        return await queue.earlier_answer() if answer is None else answer

    async def delete(self, objective: str) -> None:
        """Erase an objective, with its answer, tasks and vectors. One that is not stored is ignored.

        Raises:
            BusyError: A run is at work on the objective.
        """
        queue = TaskQueue(self._database, self._name, objective)
        await queue.delete()
        await self._delete_vectors(queue)
        await self._database.erase_deleted()

    async def tasks(self, objective: str) -> list[Task]:
        """Return an objective's tasks: those with a result, then the rest in the order of work."""
        return await TaskQueue(self._database, self._name, objective).tasks()

    async def markdown(self, objective: str) -> str:
        """Return an objective's answer, results and remaining tasks as a Markdown document."""
        queue = TaskQueue(self._database, self._name, objective)
        tasks, answer = await queue.tasks(), await queue.answer()
        parts = [f"# {one_line(objective)}", "The objective is not yet met." if answer is None else answer]
        if (earlier := await queue.earlier_answer()) is not None:
            parts += ["## The answer of an earlier run", earlier]
        parts += [f"## {t.id}. {one_line(t.text)}\n\n{t.result}" for t in tasks if t.result is not None]
        if left := [f"- {t.id}. {one_line(t.text)}" for t in tasks if t.result is None]:
            parts += ["## Not done", "\n".join(left)]
        return "\n\n".join(parts) + "\n"

    async def _delete_vectors(self, queue: TaskQueue) -> None:
        records = await self._store.records(queue.scope)
        await self._store.delete([record.id for record in records], scope=queue.scope)

    async def _work(self, run: Run, queue: TaskQueue, *, is_met: bool) -> str:
        if is_met:
            await run.emit("stored", run.name, "An earlier run met this objective. This is its answer.")
        elif results := [task.result for task in await queue.tasks() if task.result is not None]:
            run.answer = results[-1]
            await run.emit("resumed", run.name, f"Results from earlier work: {len(results)}.")
        try:
            while (answer := await queue.answer()) is None:
                if (task := await self._next(run, queue)) is None:
                    continue
                try:
                    run.answer = await self._execute(run, queue, task) if task.result is None else task.result
                except NoResult as failure:  # The reviewer may split the task into smaller ones.
                    queue.set_aside[task.id] = str(failure)
                    await run.emit("setback", run.name, str(failure), id=task.id)
                await self._review(run, queue, task, queue.set_aside.get(task.id, run.answer))
        except (StepLimitError, GaveUp):
            await run.conclude(self._write_answer(run, queue, met=False))
            await self._show_queue(run, queue)
            raise
        await self._show_queue(run, queue)
        return answer

    async def _next(self, run: Run, queue: TaskQueue) -> Task | None:
        """Claim a task, or wait a moment and return None while other processes hold them all."""
        left = {task.id for task in await queue.tasks() if task.status != "done"}
        if left <= queue.set_aside.keys() and await queue.answer() is None:
            if left:
                raise GaveUp("The tasks that are left got no usable reply. A higher max_tokens may help.")
            raise GaveUp("No task is left, and the objective is not met.")
        if run.steps_left and await queue.take_ordering():  # With no step left, a later run does it.
            try:
                await self._prioritise(run, queue)
            except BaseException:
                await queue.release_ordering()
                raise
        if (task := await queue.take()) is None:
            await asyncio.sleep(_POLL_SECONDS)
            return None
        try:
            run.step()
        except StepLimitError:
            await queue.release()
            raise
        await self._show_queue(run, queue)
        await run.emit("task", run.name, f"{task.id}. {task.text}", id=task.id)
        return task

    async def _execute(self, run: Run, queue: TaskQueue, task: Task) -> str:
        earlier = await queue.messages(task)
        executor = run.role(
            "executor",
            client=Nudging(run.client, self.prompts.render("repeat")),
            tools=self.agent.config.tools,
            tool_choice=self.agent.config.tool_choice,
            messages=earlier or None,
            conversation=queue.worker,  # A run's tasks share a tool's state, such as a browser's login.
        )
        if earlier:
            await run.emit("resumed", run.name, f"Task {task.id} goes on from the calls that it had made.")
            for note in await self._briefing(run, queue).notes_on_resuming(task, earlier):
                executor.steer(note)
        else:
            executor.append(await self._briefing(run, queue).executor_prompt(task))
        save = partial(queue.keep_messages, task)
        result, messages = await execute_task(executor, save, self.prompts.render("shorter"))
        await queue.keep_result(task, result, readings_in(messages))
        await run.emit("finding", run.name, result, id=task.id)
        return result

    def _briefing(self, run: Run, queue: TaskQueue) -> Briefing:
        return Briefing(run, queue, self._store, self.agent.config.tools, self._context_chars)

    async def _review(self, run: Run, queue: TaskQueue, task: Task, result: str) -> None:
        tasks = await queue.tasks()
        waiting = [other.text for other in tasks if other.result is None and other.id not in queue.set_aside]
        prompt = await self._briefing(run, queue).reviewer_prompt(task, result, waiting, _MAX_NEW)
        review = await run.ask("reviewer", prompt, _Review)
        met = review.met and any(other.result is not None for other in tasks)
        verdict = "The objective is met." if met else f"Not met. {review.lacking}"
        await run.emit("review", run.name, verdict, met=met)
        if met:
            await queue.finish(task, answer=await self._deliverable(run, queue, review.deliverable))
            return
        new = await self._worth_adding(run, queue, review.tasks, min(_MAX_NEW, _MAX_WAITING - len(waiting)))
        # The reviewer's own order will do, unless older tasks wait or the steps will not reach every new one.
        needs_order = bool(waiting) or 0 < run.steps_left < len(new) or self._always_orders
        await queue.finish(task, new=new, needs_order=bool(new) and needs_order)

    async def _worth_adding(
        self, run: Run, queue: TaskQueue, proposed: Sequence[str], most: int
    ) -> list[str]:
        known = {normalised(task.text): task.text for task in await queue.tasks()}
        new: list[str] = []
        for text in filter(None, map(one_line, proposed)):
            if len(new) >= most:
                await run.emit("dropped", run.name, f"{text} (there are enough tasks)")
            elif duplicate := known.get(normalised(text)):
                await run.emit("dropped", run.name, f"{text} (repeats: {duplicate})")
            else:
                new.append(text)
                known[normalised(text)] = text
        return new

    async def _prioritise(self, run: Run, queue: TaskQueue) -> None:
        tasks = [task for task in await queue.tasks() if task.id not in queue.set_aside]
        waiting = [(f"{t.id}.", t.text) for t in tasks if t.status == "waiting" and t.result is None]
        if len(waiting) > 1:
            prompt = self.prompts.render(
                "prioritise",
                objective=run.goal,
                waiting=await quote(run, "the waiting tasks", waiting, self._context_chars, separator=" "),
                count=len(waiting),
                steps_left=run.steps_left,
            )
            with suppress(GaveUp):  # Keep the current order.
                ranking = await run.ask("prioritiser", prompt, output_model(order=up_to(len(waiting), int)))
                await queue.reorder(ranking.order)

    async def _deliverable(self, run: Run, queue: TaskQueue, ids: Sequence[int]) -> str:
        """Join the results that the reviewer named. A model that copied the results could lose a part."""
        results = {task.id: task.result for task in await queue.tasks() if task.result}
        if ids and not self._has_own_answer_prompt and all(id in results for id in ids):
            return "\n\n".join(results[id] for id in dict.fromkeys(ids))
        return await self._write_answer(run, queue, met=True)

    async def _write_answer(self, run: Run, queue: TaskQueue, *, met: bool) -> str:
        done = [task for task in await queue.tasks() if task.result is not None]

        async def write(results: list[str]) -> str:
            writer = run.role("writer", accept_cut=False)
            writer.listen(self.prompts.render("answer", objective=run.goal, results=results, met=met))
            try:
                return await writer.respond()
            except OutputError:  # The results themselves are better than the first part of an answer.
                return "\n\n".join(str(task.result) for task in done)

        reports = list((await queue.reports()).values())
        try:
            return await write(["\n".join(report) for report in reports])
        except ContextOverflowError:
            return await write(await quote(run, "the results for the answer", reports, self._context_chars))

    async def _show_queue(self, run: Run, queue: TaskQueue) -> None:
        tasks = await queue.tasks()
        waiting = [f"{task.id}. {task.text}" for task in tasks if task.status == "waiting"]
        listed = [{"id": task.id, "text": task.text, "status": task.status} for task in tasks]
        await run.emit("queue", run.name, "\n".join(waiting), tasks=listed)
