"""Telling whether a file that a command relies on is within reach of a model's tools."""

import os
from pathlib import Path

from agency.tools.files.protected import Guard


def real_path(path: str | os.PathLike[str]) -> Path:
    """Unlike `Path.resolve`, this does not raise for a loop of links."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def tools_can_read(file: str | os.PathLike[str], workspace: str | os.PathLike[str]) -> bool:
    """Whether confined tools that work in this folder could read the file."""
    path, root = real_path(file), real_path(workspace)
    return path.is_relative_to(root) and Guard(root, allow_protected=False).may_read(path)
