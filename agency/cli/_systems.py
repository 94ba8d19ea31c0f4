"""Making each system as both its command and the web page set it up.

Further keywords go to the system's constructor.
"""

import argparse
import os
from typing import Any

from agency import Agent
from agency._util.fields import without_unset
from agency.cli._options import check_counts, default_database, is_local, microagents_database
from agency.cli._tools import can_isolate
from agency.systems import Interpreter, Microagents, Programs, ReAct, Society, TaskLoop
from agency.systems.programs._tools import BUILT_IN, simplified

_Path = str | os.PathLike[str] | None

_LOCAL_CONTEXT_CHARS = 1200


def limits(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the options that `--max-steps` and `--context-chars` give."""
    check_counts(arguments, "context_chars")
    return without_unset(max_steps=arguments.max_steps, context_chars=arguments.context_chars)


def make_react(agent: Agent, *, structured: bool | None = None, **options: Any) -> ReAct:
    """Steps are structured by default only for a local model, which cannot keep to tagged text."""
    return ReAct(agent, structured=is_local(agent) if structured is None else structured, **options)


def make_task_loop(agent: Agent, *, path: _Path = None, **options: Any) -> TaskLoop:
    return TaskLoop(agent, path=path or default_database("tasks"), **_sized_for(agent) | options)


def make_interpreter(agent: Agent, programs: Programs, *, path: _Path = None, **options: Any) -> Interpreter:
    path = path or default_database("programs")
    isolated = _runs_code(programs) and can_isolate()
    return Interpreter(agent, programs, path=path, isolated=isolated, **_sized_for(agent) | options)


def _runs_code(programs: Programs) -> bool:
    """Whether a run could come to a `CodeInterpreter`, perhaps in a program that a model wrote."""
    tools = [simplified(node.tool) for program in programs.values() for node in program.nodes]
    return any(BUILT_IN.get(tool) in ("run_code", "call_program") for tool in tools)


def make_society(agent: Agent, **options: Any) -> Society:
    return Society(agent, **_sized_for(agent) | options)


def make_microagents(agent: Agent, *, path: _Path = None, **options: Any) -> Microagents:
    return Microagents(agent, path=path or microagents_database(), **_sized_for(agent) | options)


def _sized_for(agent: Agent) -> dict[str, Any]:
    """Return the options that keep a system's prompts short enough for a local model."""
    return {"context_chars": _LOCAL_CONTEXT_CHARS} if is_local(agent) else {}
