"""Whole agent systems. Each takes an `Agent`, forks it for its roles, and has `async run(...)`."""

from agency.systems._run import Outcome
from agency.systems.microagents import Microagent, Microagents
from agency.systems.programs import (
    Edge,
    Interpreter,
    Node,
    Optimization,
    Program,
    ProgramError,
    ProgramOutcome,
    Programs,
    optimize,
)
from agency.systems.react import ReAct
from agency.systems.society import Person, Society
from agency.systems.tasks import Task, TaskLoop, TaskOutcome

__all__ = [
    "Edge",
    "Interpreter",
    "Microagent",
    "Microagents",
    "Node",
    "Optimization",
    "Outcome",
    "Person",
    "Program",
    "ProgramError",
    "ProgramOutcome",
    "Programs",
    "ReAct",
    "Society",
    "Task",
    "TaskLoop",
    "TaskOutcome",
    "optimize",
]
