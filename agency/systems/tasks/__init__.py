"""The task loop, after BabyAGI: do a task, review what came of it, add tasks, reorder them."""

from agency.systems.tasks._prompts import PROMPTS
from agency.systems.tasks._queue import Task
from agency.systems.tasks._task_loop import TaskLoop, TaskOutcome

__all__ = ["PROMPTS", "Task", "TaskLoop", "TaskOutcome"]
