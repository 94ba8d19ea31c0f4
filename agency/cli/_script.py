"""What every command and example does at its start and at its end."""

import asyncio
import io
import logging
import os
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, NoReturn

from agency._util.text import one_line, printable
from agency.cli._dotenv import load_dotenv
from agency.errors import AgencyError, MissingExtraError
from agency.providers import connect
from agency.providers._base import Provider

DEFAULT_MODEL = "local:HuggingFaceTB/SmolLM2-135M-Instruct"

_mid_line = False


def model_name(name: str | None) -> str:
    return name or os.environ.get("AGENCY_MODEL") or DEFAULT_MODEL


def open_model(name: str | None = None, **arguments: Any) -> Provider:
    """Connect to `name`, else to `AGENCY_MODEL`, else to a tiny local model, saying so on standard error."""
    if name or model_name(name) != DEFAULT_MODEL:
        return connect(model_name(name), **arguments)
    choice = "pass --model provider:model (such as openai:gpt-6-luna) or set AGENCY_MODEL."
    try:
        provider = connect(DEFAULT_MODEL, **arguments)
    except MissingExtraError as error:
        raise MissingExtraError(f"To choose a model, {choice} The default is a local one. {error}") from error
    note(f"Using a tiny local model that only shows the mechanics. For a better one, {choice}")
    return provider


def show(text: str) -> None:
    """Write text to standard output at once, without the control characters that a terminal would obey."""
    global _mid_line
    if text := printable(text):
        _mid_line = not text.endswith("\n")
        print(text, end="", flush=True)


def note(text: str) -> None:
    """Write a line of its own to standard error, which may end up in the same place as standard output."""
    global _mid_line
    start, _mid_line = "\n" if _mid_line else "", False
    print(start + printable(one_line(text)), file=sys.stderr, flush=True)


def run_script(main: Callable[[], Coroutine[Any, Any, int | None]]) -> NoReturn:
    """Read `.env`, run an async `main` and exit with the status that it returns.

    Only the variables that the commands document are read, and an endpoint from that file gets only that
    file's key. A failure that the user can fix is printed as one line, with status 1.
    """
    _open_closed_streams()
    logging.basicConfig(level=logging.WARNING, handlers=[_NoteHandler()])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        load_dotenv(Path(".env"))
        sys.exit(asyncio.run(main()))
    except BrokenPipeError:  # The reader left, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (AgencyError, ValueError, OSError) as error:
        note(f"error: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def _open_closed_streams() -> None:
    """Put the null device in place of each standard stream that the process was started without."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            # `open` takes the lowest free descriptor, which is the closed stream's. No other file can then
            # get that descriptor, and with it the output that was meant for the stream.
            stream = open(os.devnull, mode, encoding="utf-8")  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        cause = f" {record.exc_info[1]!r}" if record.exc_info else ""
        note(f"{record.levelname.lower()}: {record.getMessage()}{cause}")
