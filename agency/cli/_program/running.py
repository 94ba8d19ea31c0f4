"""`agency program run` and `agency program optimize`."""

import argparse
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from agency import Agent, Message
from agency._storage.files import overwrite
from agency.cli._approval import asker
from agency.cli._options import (
    add_store_arguments,
    add_system_arguments,
    base_url_for,
    make_agent,
    make_embedder,
)
from agency.cli._prompt import piped_text, read_line
from agency.cli._report import note_cost, recording, run_and_report
from agency.cli._script import note, show
from agency.cli._systems import changes_files, limits, make_interpreter
from agency.cli._tools import DEFAULT_WORKSPACE, Tools, add_tool_arguments, add_web_argument, open_tools
from agency.cli._view import TerminalView
from agency.systems import Interpreter, Optimization, Programs, optimize

PATH = "a folder of .cypher files, or one file"

_USER_PROMPT = "You are playing a person who is talking to an assistant. Answer briefly. You have asked it:"


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help=PATH)
    parser.add_argument("objective", nargs="*", help="what to achieve (default: what is piped in)")
    parser.add_argument(
        "--simulate-user",
        action="store_true",
        help="let the model answer the program's questions in your place",
    )
    parser.add_argument("--optimization", metavar="FILE", help="examples that optimising saved")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="write the trace here")
    _add_interpreter_arguments(parser)


def add_optimize_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help=PATH)
    parser.add_argument(
        "--objectives", required=True, type=Path, metavar="FILE", help="to learn from, one a line"
    )
    parser.add_argument("--held-out", required=True, type=Path, metavar="FILE", help="others, to score on")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="where to save the examples")
    parser.add_argument("--export", type=Path, metavar="FILE", help="also write the steps as chat JSONL")
    parser.add_argument("--teacher", metavar="MODEL", help="a stronger model, to learn from and to judge")
    parser.add_argument(
        "--threshold", type=float, default=0.7, help="the least score to learn from (default: 0.7)"
    )
    parser.add_argument("--max-examples", type=int, default=4, metavar="N", help="for one node (default: 4)")
    _add_interpreter_arguments(parser)


def _add_interpreter_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--entry", metavar="NAME", help="the program to start with (default: main)")
    parser.add_argument("--language", default="English", help="what {language} stands for")
    add_store_arguments(parser, "programs")
    add_tool_arguments(parser, "")
    add_web_argument(parser)
    add_system_arguments(parser, max_steps=50, steps="nodes in a run")


def load_programs(path: str, *, entry: str | None = None, strict: bool = False) -> Programs:
    programs = Programs.load(path, entry=entry, strict=strict)
    for program in programs.values():
        for warning in program.warnings:
            note(f"warning: {warning}")
    return programs


async def run(arguments: argparse.Namespace) -> int:
    programs = load_programs(arguments.path, entry=arguments.entry)
    at_terminal = sys.stdin.isatty()
    objective = " ".join(arguments.objective) or (read_line("objective> ") if at_terminal else piped_text())
    if not objective:
        raise ValueError('There is no objective. Write agency program run PATH "...".')
    learned = Optimization.load(arguments.optimization) if arguments.optimization else None
    view = TerminalView()
    async with open_tools(arguments, view, has_files=True, changes_files=changes_files(programs)) as opened:
        agent = make_agent("program", arguments, approve=opened.approve)
        ask_user = _simulated_user(agent, objective) if arguments.simulate_user else asker(view)
        interpreter = await _interpreter(
            agent, programs, arguments, opened, view, ask_user=ask_user, optimization=learned
        )
        outcome, status = await run_and_report(interpreter.run(objective), view, explain=arguments.explain)
        if arguments.trace:
            async with opened.watcher.overwriting(arguments.trace):
                overwrite(arguments.trace, f"{outcome.trace}\n".encode())
    return status


async def run_optimizer(arguments: argparse.Namespace) -> int:
    programs = load_programs(arguments.path, entry=arguments.entry)
    objectives, held_out = _read_objectives(arguments.objectives), _read_objectives(arguments.held_out)
    for file in filter(None, [arguments.out, arguments.export]):  # Before the runs are paid for.
        if file.is_dir():
            raise ValueError(f"{file} is a folder. Name a file to write.")
        file.parent.mkdir(parents=True, exist_ok=True)
    if arguments.teacher and arguments.budget is not None:
        raise ValueError("--budget covers one model, so it cannot be used with --teacher.")
    view = TerminalView()
    # The built-in tools of a trial run change only a temporary copy of the workspace.
    async with open_tools(arguments, view, has_files=True) as opened:
        agent = make_agent("program", arguments, approve=opened.approve)
        interpreter = await _interpreter(agent, programs, arguments, opened, view, ask_user=asker(view))
        teacher = None
        if arguments.teacher:
            base_url = base_url_for(arguments.teacher, arguments)
            flags = vars(arguments) | {"model": arguments.teacher, "base_url": base_url}
            teacher = make_agent("teacher", argparse.Namespace(**flags))
        with recording(explain=arguments.explain) as recorder, view:
            found = await optimize(
                interpreter,
                objectives,
                held_out=held_out,
                threshold=arguments.threshold,
                max_examples=arguments.max_examples,
                teacher=teacher,
            )
        async with opened.watcher.overwriting(arguments.out, arguments.export):
            found.save(arguments.out)
            if arguments.export:
                found.export(arguments.export)
    show(f"Examples: {len(found.steps)}. Score before: {found.before:.2f}. Score after: {found.after:.2f}.\n")
    note_cost(found.usage, recorder.record().usd)
    return 0


def _simulated_user(agent: Agent, objective: str) -> Callable[[str], Awaitable[str]]:
    user = agent.fork("user", messages=[Message("system", f"{_USER_PROMPT}\n{objective}")])

    async def answer(question: str) -> str:
        user.listen(question)
        return await user.respond()

    return answer


async def _interpreter(
    agent: Agent,
    programs: Programs,
    arguments: argparse.Namespace,
    opened: Tools,
    view: TerminalView,
    **options: Any,
) -> Interpreter:
    return await make_interpreter(
        opened.project.add_as_system_message(agent),
        programs,
        arguments,
        opened.watcher,
        tools=opened.tools,
        workspace=arguments.workspace or DEFAULT_WORKSPACE,
        path=arguments.db,
        embedder=make_embedder(arguments),
        language=arguments.language,
        on_event=view,
        **limits(arguments),
        **options,
    )


def _read_objectives(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:  # UTF-16 may decode as UTF-8, with NULs.
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if not (objectives := [line.strip() for line in text.split("\n") if line.strip()]):
        raise ValueError(f"{path} has no objectives. Write one on each line.")
    return objectives
