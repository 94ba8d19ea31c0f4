"""Work towards an objective through a queue of tasks. Run it again to resume, or beside it to help."""

import argparse
from pathlib import Path

from agency._storage.files import overwrite
from agency._util.text import fix_surrogates
from agency.cli._options import (
    add_store_arguments,
    add_system_arguments,
    make_agent,
    make_embedder,
    setting,
)
from agency.cli._prompt import piped_text
from agency.cli._report import run_and_report
from agency.cli._script import model_name, note
from agency.cli._systems import limits, make_task_loop
from agency.cli._tools import add_tool_arguments, open_tools
from agency.cli._view import TerminalView
from agency.providers._compatible import HOSTS
from agency.providers._connect import _PROVIDERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="*", metavar="objective", help="what to achieve")
    parser.add_argument("--objective", metavar="TEXT", help="the same (default: $OBJECTIVE)")
    parser.add_argument("--initial-task", metavar="TEXT", help="where to start (default: $INITIAL_TASK)")
    parser.add_argument("--table-name", metavar="NAME", help="keeps runs apart (default: $TABLE_NAME)")
    parser.add_argument("--baby-name", metavar="NAME", help="this worker's name (default: $BABY_NAME)")
    parser.add_argument("--llm-model", metavar="NAME", help="a bare name means OpenAI (default: $LLM_MODEL)")
    parser.add_argument(
        "--llama-model-path", metavar="FILE", help="a GGUF model (default: $LLAMA_MODEL_PATH)"
    )
    parser.add_argument(
        "--export", type=Path, metavar="FILE", help="write the answer and every task's result as Markdown"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the answer alone")
    parser.add_argument("--afresh", action="store_true", help="begin again, even if the objective is met")
    add_store_arguments(parser, "tasks")
    add_tool_arguments(parser, "", with_workspace="files")
    add_system_arguments(parser, max_steps=10, steps="tasks in this run")


async def run(arguments: argparse.Namespace) -> int:
    objective = arguments.objective or " ".join(arguments.words) or setting("OBJECTIVE") or piped_text()
    if not objective.strip():
        raise ValueError('There is no objective. Write agency tasks "...", or set OBJECTIVE.')
    arguments.model = chosen_model(arguments)
    if arguments.temperature is None and (temperature := setting("OPENAI_TEMPERATURE")):
        try:
            arguments.temperature = float(temperature)
        except ValueError:
            raise ValueError(f"OPENAI_TEMPERATURE must be a number, not {temperature!r}.") from None
    view = TerminalView()
    worker = arguments.baby_name or setting("BABY_NAME", "INSTANCE_NAME") or "tasks"
    if model_name(arguments.model).lower().startswith("local:"):  # Few local models can call tools.
        arguments.workspace_tools = ""
    async with open_tools(arguments, view) as opened:
        agent = make_agent(worker, arguments, tools=opened.tools, approve=opened.approve)
        loop = await make_task_loop(
            opened.project.add_as_system_message(agent),
            objective,
            opened.folders,
            arguments.mcp,
            path=arguments.db,
            name=arguments.table_name or setting("TABLE_NAME", "RESULTS_STORE_NAME") or "tasks",
            embedder=make_embedder(arguments),
            on_event=view,
            **limits(arguments),
        )
        first_task = arguments.initial_task or setting("INITIAL_TASK", "FIRST_TASK")
        work = loop.run(objective, first_task=first_task, afresh=arguments.afresh)
        outcome, status = await run_and_report(work, view, explain=arguments.explain)
        if outcome.is_stored:
            note("That answer is stored from an earlier run. --afresh works on the objective again.")
        elif arguments.afresh and outcome.stop != "done":
            note("To go on from here, leave out --afresh.")
        async with opened.watcher.overwriting(arguments.output, arguments.export):
            if arguments.output and outcome.answer:
                overwrite(arguments.output, fix_surrogates(outcome.answer.rstrip("\n") + "\n").encode())
            if arguments.export:
                overwrite(arguments.export, (await loop.markdown(objective)).encode())
    return status


def chosen_model(arguments: argparse.Namespace) -> str | None:
    """Any flag wins over AGENCY_MODEL, which wins over the names that BabyAGI reads."""
    if arguments.model:
        return str(arguments.model)
    name: str | None = arguments.llm_model
    path = arguments.llama_model_path or setting("LLAMA_MODEL_PATH")
    if not name and not arguments.llama_model_path:
        if setting("AGENCY_MODEL"):
            return None
        name = setting("LLM_MODEL", "OPENAI_API_MODEL")
    if path and (not name or name.lower().startswith("llama")):
        return f"local:{path}"
    if name and name.lower() == "llama":
        raise ValueError("The model is llama, so set LLAMA_MODEL_PATH to a GGUF file.")
    return f"openai:{name}" if name and _is_bare(name, arguments) else name


def _is_bare(name: str, arguments: argparse.Namespace) -> bool:
    """Whether a model's name lacks a provider. A mistyped provider must be an error, and not go to OpenAI."""
    prefix, colon, _ = name.lower().partition(":")
    if not colon or prefix == "ft":  # OpenAI's fine-tuned models.
        return True
    # A model on the user's own server may have a name such as llama3:8b.
    has_own_server = arguments.base_url or setting("OPENAI_BASE_URL")
    return bool(has_own_server) and prefix.strip() not in (*_PROVIDERS, *HOSTS)
