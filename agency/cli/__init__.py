"""The `agency` command, and helpers that make a script behave like it."""

from agency.cli._main import main
from agency.cli._script import open_model, run_script, show
from agency.cli._view import TerminalView

__all__ = ["TerminalView", "main", "open_model", "run_script", "show"]
