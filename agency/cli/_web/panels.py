"""What each panel beside the chat shows."""

from pathlib import Path

from agency._runtime.threads import in_thread
from agency.cli._web.conversation import Conversation
from agency.cli._web.graph import layout
from agency.cli._web.html import draw
from agency.cli._web.stored import stored_items
from agency.cli._web.systems import Systems
from agency.systems.programs._workspace import Workspace

_MOST_FILES = 300


async def panel(name: str, conversation: Conversation, systems: Systems, agent: str) -> str:
    """Return a panel's HTML. `agent` is the one that is open in the tree."""
    board = conversation.board
    match name:
        case "Agents":
            return draw("agents", board, board.cards.get(agent))
        case "Tasks":
            rows = [(task["id"], task["status"], task["text"]) for task in board.tasks]
            return draw("table", ["Id", "Status", "Task"], rows, "The task loop shows its tasks here.")
        case "Graph":
            program, node = board.current_node or (systems.programs.entry, None)
            if program not in systems.programs:
                return draw("empty", "The run is in a program that a model wrote.")
            return draw("graph", program, layout(systems.programs[program]), node)
        case "Files":
            names = await in_thread(lambda: _files(systems.workspace_of(conversation)))
            return draw("files", conversation.id, names[:_MOST_FILES], len(names) - _MOST_FILES)
    return draw("stored", await stored_items(conversation, systems))


def _files(folder: Path) -> list[str]:
    return list(Workspace(folder).files(".", uploads=True)) if folder.is_dir() else []
