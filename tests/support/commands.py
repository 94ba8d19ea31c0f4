"""Running the `agency` command in the test's own process."""

import logging
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, chdir
from unittest.mock import patch

import pytest

from agency.cli._main import main, parse_arguments, run_command


async def command(*words, server=None):
    """Return the exit status. An error that the command would print is raised."""
    model = [] if server is None else ["--model", "openai:m", "--base-url", server.url]
    arguments = parse_arguments([*map(str, words), *model])
    return await run_command(arguments)


def run_agency(*words, stdin="", cwd=".", env=None):
    """Return the exit status and the output, as `subprocess.run` would, without the seconds of imports.

    A test of signals, of pipes or of what happens at the exit needs a real process: see `run_python`.
    """
    with ExitStack() as stack:
        streams = {}
        for name in ("stdin", "stdout", "stderr"):  # Real files, which a child process can inherit.
            streams[name] = stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8"))
        streams["stdin"].write(stdin)
        streams["stdin"].seek(0)
        with (
            chdir(cwd),
            patch.multiple(sys, argv=["agency", *map(str, words)], **streams),
            patch.dict(os.environ, env or {}),
            patch.object(logging.root, "handlers", []),  # The command adds its handler only to an empty list.
            patch("agency.cli._script._mid_line", False),
            pytest.raises(SystemExit) as exited,
        ):
            main()
        for stream in streams.values():
            stream.seek(0)
        output, errors = streams["stdout"].read(), streams["stderr"].read()
    return subprocess.CompletedProcess(words, exited.value.code or 0, output, errors)
