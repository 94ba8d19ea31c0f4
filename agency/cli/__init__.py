"""The `agency` command, and helpers that make a script behave like it."""

from agency.cli._main import main
from agency.cli._script import open_model, run_script, show

__all__ = ["main", "open_model", "run_script", "show"]
