"""Making each system as both its command and the web page set it up.

Further keywords go to the system's constructor.
"""

import argparse
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from agency import Agent, Event
from agency._turn.reporting import combine_handlers
from agency._util.fields import without_unset
from agency.cli._options import check_counts, default_database, is_local, microagents_database
from agency.cli._places import programs_database, task_table
from agency.cli._undo.watcher import Watcher
from agency.systems import Interpreter, Microagents, Programs, ReAct, Society, TaskLoop
from agency.systems.programs._tools import BUILT_IN, simplified

_Path = str | os.PathLike[str] | None

_LOCAL_CONTEXT_CHARS = 1200
_CHANGE_FILES = ("write_file", "append_file", "write_files", "append_files", "shell", "upload", "run_code")


def limits(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the options that `--max-steps` and `--context-chars` give."""
    check_counts(arguments, "context_chars")
    return without_unset(max_steps=arguments.max_steps, context_chars=arguments.context_chars)


def make_react(agent: Agent, *, structured: bool | None = None, **options: Any) -> ReAct:
    """Steps are structured by default only for a local model, which cannot keep to tagged text."""
    return ReAct(agent, structured=is_local(agent) if structured is None else structured, **options)


async def make_task_loop(
    agent: Agent,
    objective: str,
    folders: Sequence[str | Path],
    servers: Sequence[str],
    *,
    path: str | None = None,
    name: str = "tasks",
    **options: Any,
) -> TaskLoop:
    """An objective is stored separately for each set of `folders` and MCP `servers` that the tools see."""
    path = path or default_database("tasks")
    name = await task_table(path, name, objective, folders, servers)
    return TaskLoop(agent, path=path, name=name, **_sized_for(agent) | options)


async def make_interpreter(
    agent: Agent,
    programs: Programs,
    arguments: argparse.Namespace,
    watcher: Watcher,
    *,
    workspace: str | Path,
    path: _Path = None,
    on_event: Callable[[Event], object] | None = None,
    **options: Any,
) -> Interpreter:
    async def watch(event: Event) -> None:
        """The built-in tools are the interpreter's own, so only its events tell when they run."""
        if event.kind in ("tool_start", "tool_end") and _method(event.data["name"]) in _CHANGE_FILES:
            await (watcher.begin() if event.kind == "tool_start" else watcher.end())

    return Interpreter(
        agent,
        programs,
        workspace=workspace,
        allow_protected=arguments.allow_protected,
        allow_web=arguments.allow_web,
        on_event=combine_handlers(on_event, watch),
        path=path or await programs_database(workspace, is_a_run=True),
        **_sized_for(agent) | options,
    )


def changes_files(programs: Programs) -> bool:
    """Whether a run could change its workspace, perhaps in a program that a model wrote."""
    methods = {_method(node.tool) for program in programs.values() for node in program.nodes}
    return not methods.isdisjoint({*_CHANGE_FILES, "call_program", "write_program"})


def _method(tool: str) -> str | None:
    return BUILT_IN.get(simplified(tool))


def make_society(agent: Agent, **options: Any) -> Society:
    return Society(agent, **_sized_for(agent) | options)


def make_microagents(agent: Agent, *, path: _Path = None, **options: Any) -> Microagents:
    return Microagents(agent, path=path or microagents_database(), **_sized_for(agent) | options)


def _sized_for(agent: Agent) -> dict[str, Any]:
    """Return the options that keep a system's prompts short enough for a local model."""
    return {"context_chars": _LOCAL_CONTEXT_CHARS} if is_local(agent) else {}
