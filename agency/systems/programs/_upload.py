"""Zipping some of a workspace's files for the user."""

import io
import posixpath
import zipfile

from agency import ToolError
from agency.systems.programs._workspace import UPLOADS, Workspace

_LARGEST = 100 * 2**20


def upload(workspace: Workspace, path: str) -> str:
    """Zip a file, or a folder without its hidden files. Return the path of the new archive."""
    data, room = io.BytesIO(), _LARGEST
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in workspace.files(path):
            content = workspace.read_bytes(name, room + 1)
            if (room := room - len(content)) < 0:
                raise ToolError(f"{path} holds more than 100 MiB.")
            archive.writestr(posixpath.relpath(name, posixpath.dirname(path) or "."), content)
    stem = "workspace" if path == "." else posixpath.basename(path)
    return workspace.create(f"{UPLOADS}/{stem}", ".zip", data.getvalue())
