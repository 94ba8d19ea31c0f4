"""Telling whether a file that a command relies on is within reach of a model's tools."""

import os
from pathlib import Path

from agency.tools.files.no_links import real_path
from agency.tools.files.protected import Guard


def resolve_user_path(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~`, and follow every link."""
    return real_path(Path(os.path.expanduser(path)))


def tools_can_read(file: str | os.PathLike[str], workspace: str | os.PathLike[str]) -> bool:
    """Whether confined tools that work in this folder could read the file."""
    path, root = resolve_user_path(file), resolve_user_path(workspace)
    return path.is_relative_to(root) and Guard(root, allow_protected=False).may_read(path)
