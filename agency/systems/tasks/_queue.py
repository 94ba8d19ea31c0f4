"""One objective's tasks, in a database that several processes may work on."""

import json
import os
import sqlite3
import stat
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from agency._storage.database import Database
from agency._storage.private import make_folder_beside
from agency._util.text import digest, fix_surrogates, normalised
from agency.errors import BusyError
from agency.messages import Message
from agency.systems.tasks._readings import Reading

_SCHEMA = """
CREATE TABLE IF NOT EXISTS objectives (
    key TEXT PRIMARY KEY, name TEXT NOT NULL, objective TEXT NOT NULL, answer TEXT
);
CREATE TABLE IF NOT EXISTS tasks (
    objective TEXT NOT NULL, id INTEGER NOT NULL, text TEXT NOT NULL, rank INTEGER NOT NULL,
    status TEXT NOT NULL, worker TEXT, result TEXT,
    PRIMARY KEY (objective, id)
);
CREATE TABLE IF NOT EXISTS task_messages (
    objective TEXT NOT NULL, id INTEGER NOT NULL, place INTEGER NOT NULL, message TEXT NOT NULL,
    PRIMARY KEY (objective, id, place)
);
CREATE TABLE IF NOT EXISTS task_readings (
    number INTEGER PRIMARY KEY, objective TEXT NOT NULL, reading TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS tasks_unordered (objective TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS task_workers (worker TEXT PRIMARY KEY, objective TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS earlier_answers (objective TEXT PRIMARY KEY, answer TEXT NOT NULL);
"""
_FORGET_MESSAGES = "DELETE FROM task_messages WHERE objective = ? AND id = ? AND place >= ?"
_ASK_FOR_ORDERING = "INSERT OR IGNORE INTO tasks_unordered VALUES (?)"
_FORGET_EARLIER_ANSWER = "DELETE FROM earlier_answers WHERE objective = ?"


@dataclass(frozen=True, kw_only=True)
class Task:
    """One task of a `TaskLoop`.

    Attributes:
        id: Its number within the objective, which never changes.
        text: What is to be done.
        status: `"waiting"`, `"running"` or `"done"`.
        result: What came of it, or None. A task is done once its result has been reviewed.
    """

    id: int
    text: str
    status: str
    result: str | None


def open_database(path: str | os.PathLike[str] | None) -> Database:
    return Database(path, "tasks", 1, _SCHEMA)


async def latest_objectives(path: str | os.PathLike[str], count: int) -> list[dict[str, Any]]:
    """Return the newest objectives, each as a dict of the columns below. `tasks` and `done` are counts."""
    query = """
    SELECT name, objectives.objective, answer, count(*) AS tasks, sum(status = 'done') AS done,
        (SELECT answer FROM earlier_answers WHERE objective = key) AS earlier_answer
    FROM objectives JOIN tasks ON tasks.objective = key GROUP BY key ORDER BY max(tasks.rowid) DESC LIMIT ?
    """
    return [dict(row) for row in await open_database(path).execute(query, count)]


class TaskQueue:
    """One run's view of the queue.

    Attributes:
        scope: Where the vector store has the objective's results.
        worker: The run's id.
        set_aside: By id, the report on each task that got no result in this run. A later run retries them.
    """

    def __init__(self, database: Database, name: str, objective: str) -> None:
        self.key = digest(name, objective.strip())
        self.scope = f"results/{self.key}"
        self.worker = os.urandom(16).hex()
        self.set_aside: dict[int, str] = {}
        self._database = database
        self._name = name
        self._objective = objective.strip()
        self._stored: Sequence[Message] = ()  # The messages of the task in hand, as the database has them.

    @asynccontextmanager
    async def joined(self, first_task: str, *, afresh: bool) -> AsyncIterator[bool]:
        """Work on the queue, and yield whether the objective is already met.

        The first task is added only if there is nothing else to do.
        """

        def start(database: sqlite3.Connection) -> bool:
            if afresh:
                if (answer := self._answer(database)) is not None:
                    database.execute("REPLACE INTO earlier_answers VALUES (?, ?)", (self.key, answer))
                self._clear(database)
            values = (self.key, self._name, self._objective)
            database.execute("INSERT OR IGNORE INTO objectives VALUES (?, ?, ?, NULL)", values)
            database.execute("INSERT INTO task_workers VALUES (?, ?)", (self.worker, self.key))
            is_met = self._answer(database) is not None
            if not is_met and all(task.status == "done" for task in self._read(database)):
                self._add(database, [first_task])
            return is_met

        def leave(database: sqlite3.Connection) -> None:
            self._release(database, self.worker)
            database.execute("DELETE FROM task_workers WHERE worker = ?", (self.worker,))

        # The operating system releases a dead process's lock, which tells other workers to take its task.
        lock = self._lock(self.worker)
        try:
            with lock or nullcontext():
                try:
                    yield await self._database.write(start)
                finally:
                    await self._database.write(leave)
        finally:
            if lock is not None:
                Path(lock.lock_file).unlink(missing_ok=True)

    async def tasks(self) -> list[Task]:
        """Return the tasks that have a result, and then the others, each in the order of work."""
        return await self._database.read(self._read)

    async def reports(self) -> dict[int, tuple[str, str]]:
        """Return, by id, each task's text with its result, or with what it had done when it was set aside."""
        reports = {}
        for task in await self.tasks():
            outcome = self.set_aside.get(task.id) if task.result is None else task.result
            if outcome is not None:
                reports[task.id] = task.text, outcome
        return reports

    async def answer(self) -> str | None:
        return await self._database.read(self._answer)

    async def earlier_answer(self) -> str | None:
        """Return the answer from before a fresh start. It is kept until the objective is met again."""
        rows = await self._database.execute(
            "SELECT answer FROM earlier_answers WHERE objective = ?", self.key
        )
        return rows[0]["answer"] if rows else None

    async def delete(self) -> None:
        def delete(database: sqlite3.Connection) -> None:
            self._clear(database)
            database.execute(_FORGET_EARLIER_ANSWER, (self.key,))

        await self._database.write(delete)

    async def take(self) -> Task | None:
        """Claim the first waiting task."""

        def take(database: sqlite3.Connection) -> Task | None:
            others = "SELECT worker FROM tasks WHERE objective = ? AND status = 'running'"
            for [worker] in database.execute(others, (self.key,)).fetchall():
                if self._is_dead(worker):
                    self._release(database, worker)
            waiting = [task for task in self._read(database) if task.status == "waiting"]
            task = next((task for task in waiting if task.id not in self.set_aside), None)
            if task is not None:
                database.execute(
                    "UPDATE tasks SET status = 'running', worker = ? WHERE objective = ? AND id = ?",
                    (self.worker, self.key, task.id),
                )
            return task

        return await self._database.write(take)

    async def release(self) -> None:
        """Give back the task in hand."""
        await self._database.write(lambda database: self._release(database, self.worker))

    async def messages(self, task: Task) -> Sequence[Message]:
        """Return what `keep_messages` has stored of the task that was just taken, in any run."""
        query = "SELECT message FROM task_messages WHERE objective = ? AND id = ? ORDER BY place"
        rows = await self._database.execute(query, self.key, task.id)
        self._stored = [Message.from_dict(json.loads(row["message"])) for row in rows]
        return self._stored

    async def keep_messages(self, task: Task, messages: Sequence[Message]) -> None:
        """Store the messages of the task in hand. Messages before the first change are not written again."""
        pairs = zip(messages, self._stored, strict=False)
        unchanged = len(list(takewhile(lambda pair: pair[0] is pair[1], pairs)))

        def keep(database: sqlite3.Connection) -> None:
            database.execute(_FORGET_MESSAGES, (self.key, task.id, unchanged))
            for place in range(unchanged, len(messages)):
                values = (self.key, task.id, place, json.dumps(messages[place].to_dict()))
                database.execute("INSERT INTO task_messages VALUES (?, ?, ?, ?)", values)

        self._stored = messages[:unchanged]  # After a cancellation, only these are sure to be stored.
        await self._database.write(keep)
        self._stored = messages

    async def readings(self) -> list[Reading]:
        """Return what the tools of the tasks with a result returned, oldest first."""
        query = "SELECT reading FROM task_readings WHERE objective = ? ORDER BY number"
        return [
            Reading(**json.loads(row["reading"])) for row in await self._database.execute(query, self.key)
        ]

    async def keep_result(self, task: Task, result: str, readings: Iterable[Reading]) -> None:
        def keep(database: sqlite3.Connection) -> None:
            for reading in readings:
                values = (self.key, json.dumps(reading._asdict()))
                database.execute("INSERT INTO task_readings VALUES (NULL, ?, ?)", values)
            database.execute(
                "UPDATE tasks SET result = ? WHERE objective = ? AND id = ?", (result, self.key, task.id)
            )
            database.execute(_FORGET_MESSAGES, (self.key, task.id, 0))

        await self._database.write(keep)

    async def finish(
        self, task: Task, *, new: Sequence[str] = (), needs_order: bool = False, answer: str | None = None
    ) -> None:
        """Store what a review led to. The task is done, unless it was set aside. The first answer stays."""
        status = "waiting" if task.id in self.set_aside else "done"

        def finish(database: sqlite3.Connection) -> None:
            database.execute(
                "UPDATE tasks SET status = ? WHERE objective = ? AND id = ?", (status, self.key, task.id)
            )
            database.execute(
                "UPDATE objectives SET answer = coalesce(answer, ?) WHERE key = ?", (answer, self.key)
            )
            if self._answer(database) is not None:  # Another run may have met the objective meanwhile.
                database.execute(_FORGET_EARLIER_ANSWER, (self.key,))
                database.execute("DELETE FROM task_readings WHERE objective = ?", (self.key,))
            if needs_order:
                database.execute(_ASK_FOR_ORDERING, (self.key,))
            self._add(database, new)

        await self._database.write(finish)

    async def take_ordering(self) -> bool:
        """Return whether the queue needs ordering. Only one worker is told so."""
        statement = "DELETE FROM tasks_unordered WHERE objective = ?"
        return await self._database.write(
            lambda database: database.execute(statement, (self.key,)).rowcount > 0
        )

    async def release_ordering(self) -> None:
        """Leave the ordering to another worker, or to a later run."""
        await self._database.execute(_ASK_FOR_ORDERING, self.key)

    async def reorder(self, first: Sequence[int]) -> None:
        """Put these waiting tasks first. The others follow as they were, and unknown ids are ignored."""

        def reorder(database: sqlite3.Connection) -> None:
            waiting = [t.id for t in self._read(database) if t.status == "waiting" and t.result is None]
            order = dict.fromkeys(id for id in [*first, *waiting] if id in waiting)
            ranks = dict(database.execute("SELECT id, rank FROM tasks WHERE objective = ?", (self.key,)))
            for id, rank in zip(order, sorted(ranks[id] for id in waiting), strict=True):
                database.execute(
                    "UPDATE tasks SET rank = ? WHERE objective = ? AND id = ?", (rank, self.key, id)
                )

        await self._database.write(reorder)

    def _answer(self, database: sqlite3.Connection) -> str | None:
        row = database.execute("SELECT answer FROM objectives WHERE key = ?", (self.key,)).fetchone()
        return row["answer"] if row else None

    def _clear(self, database: sqlite3.Connection) -> None:
        """Remove the objective and its tasks. Refuse while a run could still store a result among them."""
        workers = database.execute("SELECT worker FROM task_workers WHERE objective = ?", (self.key,))
        if not all(self._is_dead(worker) for [worker] in workers.fetchall()):
            raise BusyError("Another run is at work on this objective. Stop it, or wait for it to end.")
        for table in ("tasks", "task_messages", "task_readings", "tasks_unordered", "task_workers"):
            database.execute(f"DELETE FROM {table} WHERE objective = ?", (self.key,))
        database.execute("DELETE FROM objectives WHERE key = ?", (self.key,))

    def _read(self, database: sqlite3.Connection) -> list[Task]:
        rows = database.execute(
            "SELECT id, text, status, result FROM tasks WHERE objective = ? ORDER BY result IS NULL, rank",
            (self.key,),
        )
        return [Task(**row) for row in rows]

    def _add(self, database: sqlite3.Connection, texts: Sequence[str]) -> None:
        known = [normalised(task.text) for task in self._read(database)]
        for text in map(fix_surrogates, texts):
            if normalised(text) not in known:  # Another process may have just added it.
                known.append(normalised(text))
                values = (self.key, len(known), text, len(known))
                database.execute("INSERT INTO tasks VALUES (?, ?, ?, ?, 'waiting', NULL, NULL)", values)

    def _release(self, database: sqlite3.Connection, worker: str) -> None:
        database.execute(
            "UPDATE tasks SET status = 'waiting', worker = NULL WHERE worker = ? AND status = 'running'",
            (worker,),
        )

    def _lock(self, worker: str) -> BaseFileLock | None:
        if (path := self._database.path) is None:
            return None
        file = make_folder_beside(path, ".workers") / digest(worker)
        return FileLock(file, mode=stat.S_IMODE(path.stat().st_mode), thread_local=False)

    def _is_dead(self, worker: str) -> bool:
        lock = self._lock(worker)
        if lock is None:
            return False
        try:
            with lock.acquire(blocking=False):
                pass
        except Timeout:
            return False
        Path(lock.lock_file).unlink(missing_ok=True)
        return True
