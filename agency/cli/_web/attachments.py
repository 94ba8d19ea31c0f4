"""Getting the user's files to a system: through its workspace, or else in the message."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath

from agency import Attachment, Message, ToolError
from agency._util.text import one_line, printable
from agency.cli._web.conversation import Conversation
from agency.cli._web.systems import Systems
from agency.messages import MEDIA_TYPES
from agency.systems.programs._workspace import Workspace

_LARGEST_FILE = 10 * 2**20
_MOST_QUOTED_CHARS = 200_000


@dataclass(frozen=True)
class Upload:
    name: str
    data: bytes


def with_files(text: str, files: Sequence[Upload], conversation: Conversation, systems: Systems) -> Message:
    """Return the message for a run. A file that it cannot take is a `ValueError`."""
    for file in files:
        if len(file.data) > _LARGEST_FILE:
            raise ValueError(f"{file.name} is larger than 10 MiB.")
    parts, attachments = [text], []
    try:
        for file in files:
            media_type = MEDIA_TYPES.get(PureWindowsPath(file.name).suffix.lower())
            if conversation.system == "Agent" and media_type:
                attachments.append(Attachment(file.data, media_type))
            elif systems.reads_files(conversation):
                name = _put(Workspace(systems.workspace_of(conversation)), file)
                parts.append(f"(I attached a file. Its path is: {name})")
            else:
                parts.append(_quoted(file))
    except ToolError as error:
        raise ValueError(f"A file cannot be attached: {error}") from None
    return Message("user", "\n\n".join(filter(None, parts)), attachments=attachments)


def _put(workspace: Workspace, file: Upload) -> str:
    """Save a file at the top of the workspace, and return its name, which is new if another file had it.

    The name is part of an objective, so a file that is sent again must keep it for the objective to resume.
    """
    # A Windows path ends a folder at either kind of slash.
    path = PureWindowsPath(PureWindowsPath(one_line(printable(file.name))).name.lstrip(".") or "file")
    return workspace.create(path.stem, path.suffix, file.data, reuse=True)


def _quoted(file: Upload) -> str:
    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace(folder)
        name = _put(workspace, file)
        text = workspace.read(name)
    if len(text) > _MOST_QUOTED_CHARS:
        raise ValueError(
            f"{name} has more than 200,000 characters. Give it to a system that has a workspace."
        )
    return f"The file {name}:\n{text}"
