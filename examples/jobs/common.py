"""What the jobs share: a model, a workspace with the job's files in it, and the report at the end."""

import argparse
import shutil
import tempfile
from pathlib import Path

from agency import Agent
from agency.cli import open_model, show
from agency.providers import Local
from agency.systems import Outcome


def prepare(job: str, description: str | None) -> tuple[Agent, Path]:
    """Return an agent, and a new folder that holds a copy of the job's files."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", help="provider:model")
    provider = open_model(parser.parse_args().model)
    Path("workspace").mkdir(exist_ok=True)
    workspace = Path(tempfile.mkdtemp(prefix=f"{job}-", dir="workspace"))
    shutil.copytree(Path(__file__).with_name("inputs") / job, workspace, dirs_exist_ok=True)
    max_tokens = 400 if isinstance(provider, Local) else None  # A tiny model may never stop by itself.
    return Agent(job, client=provider, max_tokens=max_tokens), workspace


def report(outcome: Outcome, file: Path) -> int:
    """Print the answer and the file that was asked for, and return an exit status."""
    show(f"{outcome.answer}\n\n")
    if not file.is_file():
        show(f"{file} was not written.\n")
        return 3
    show(f"{file}:\n{file.read_text(encoding='utf-8', errors='replace').rstrip()}\n")
    return 0 if outcome.stop == "done" else 3
