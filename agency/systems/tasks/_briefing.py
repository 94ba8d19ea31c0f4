"""Telling the executor and the reviewer of the work so far, within the room that a prompt has."""

from collections.abc import Sequence
from dataclasses import dataclass

from agency import Message
from agency.systems._run import Run
from agency.systems.tasks._queue import Task, TaskQueue
from agency.systems.tasks._quoting import Quote, quote, size
from agency.systems.tasks._readings import LEAST_CHARS_A_READING, Checked, checked, readings_in
from agency.tools.files.seen import with_versions
from agency.vectors import Record, SQLiteStore

_RESULTS = "the tasks' results"
_RESULTS_RECALLED = 5  # How many earlier results a prompt quotes if there is no room for all.


@dataclass(frozen=True)
class Briefing:
    """Writes the prompts of one run. `room` is how many characters of earlier work a prompt may quote."""

    run: Run
    queue: TaskQueue
    store: SQLiteStore
    tools: Sequence[object]
    room: int

    async def executor_prompt(self, task: Task) -> Message:
        """Return the executor's prompt. What tools returned gets half of the room, or all that is spare."""
        reports = await self._ranked(task)
        known = await self._readings_for("execute")
        share = max(self.room // 2, self.room - size(reports))
        readings = await self._quote_readings(known, share, task.text)
        room = self.room - sum(map(len, readings))
        results = await quote(self.run, _RESULTS, reports, room, task.text, most=_RESULTS_RECALLED)
        text = self.run.prompts.render(
            "execute", objective=self.run.goal, task=task.text, results=results, readings=readings
        )
        shown_whole = [each for each in known if each.is_current and each.reading.text.strip() in text]
        versions = {file: version for each in shown_whole for file, version in each.versions.items()}
        return with_versions(Message("user", text), versions)

    async def notes_on_resuming(self, task: Task, messages: Sequence[Message]) -> list[str]:
        """Return what to tell a task that was stopped: the results since, and the files that have changed."""
        told, notes = "".join(message.text for message in messages), []
        if unheard := [report for report in await self._ranked(task) if "\n".join(report) not in told]:
            results = await quote(self.run, _RESULTS, unheard, self.room, task.text, most=_RESULTS_RECALLED)
            notes.append(self.run.prompts.render("meanwhile", results=results))
        own = list(readings_in(messages))
        known = await checked(own, self.tools)
        # Each reading is checked alone, since a later read of its file did not update this task's prompt.
        for reading in await self.queue.readings():
            if reading.call in told and all(reading.key != each.key for each in own):
                known += await checked([reading], self.tools)
        if calls := [each.reading.call for each in known if each.is_current is False]:
            notes.append(self.run.prompts.render("changed", calls=list(dict.fromkeys(calls))))
        return notes

    async def reviewer_prompt(self, task: Task, result: str, waiting: Sequence[str], most_new: int) -> str:
        """Return the reviewer's prompt. What tools returned gets a third of the room, or what is spare."""
        run, tried = self.run, await self.queue.reports()
        shown_waiting = await run.fit("the waiting tasks", [f"- {text}" for text in waiting], self.room // 4)
        room = self.room - sum(map(len, shown_waiting))
        reports = [(f"{id}. {text}", outcome) for id, (text, outcome) in tried.items() if id != task.id]
        known = await self._readings_for("review")
        share = max(room // 3, room - len(result) - size(reports))
        readings = await self._quote_readings(known, share, f"{task.text} {run.goal} {result}")
        room -= sum(map(len, readings))
        share = max(room // 2, room - size(reports))
        shown_result = await run.fit_text(_RESULTS, result, share, about=task.text)
        return run.prompts.render(
            "review",
            objective=run.goal,
            id=task.id,
            task=task.text,
            result=shown_result,
            finished=await quote(run, _RESULTS, reports, room - len(shown_result)),
            readings=readings,
            waiting=shown_waiting,
            most=most_new,
            steps_left=run.steps_left,
        )

    async def _readings_for(self, prompt: str) -> list[Checked]:
        """A user's prompt may quote no readings, and then has all of the room for results."""
        if not self.run.prompts.uses(prompt, "readings"):
            return []
        return await checked(await self.queue.readings(), self.tools, self.room)

    async def _quote_readings(self, known: Sequence[Checked], limit: int, about: str) -> list[str]:
        quotes = [each.quoted() for each in known]
        return await quote(self.run, "what tools returned", quotes, limit, about, least=LEAST_CHARS_A_READING)

    async def _ranked(self, task: Task) -> list[Quote]:
        """Return the earlier results, with the one that bears most on a task last."""
        done = {str(id): report for id, report in (await self.queue.reports()).items()}
        if not done:
            return []
        # A crash may have left some results without a vector, or the vectors of discarded tasks behind.
        scope = self.queue.scope
        await self.store.add(Record(id, "\n".join(report), scope=scope) for id, report in done.items())
        found = await self.store.search(task.text, scope=scope, k=len(done))
        nearest = [done.pop(record.id) for record in found if record.id in done]
        return [*done.values(), *reversed(nearest)]
