"""Where one run stands: its objective, trace, conversation and variables."""

import re
from dataclasses import dataclass, field
from typing import Any

from agency.systems._room import keep_relevant
from agency.systems._run import Run
from agency.systems.programs.program import Node, Program
from agency.tools._results import as_text

_PLACEHOLDER = re.compile(r"\{\{\s*([^\s{}.]+)(?:\.(\w+))?\s*\}\}|\{([^\s{}]+)\}")
_DECISIONS_LEFT_OUT = "[Earlier decisions and calls are left out.]"
_MOST_ROOMS_RANKED = 4


@dataclass
class State:
    """`trace` has every step. `recent` has the steps that prompts may quote, and a program can clear it.

    `room` is how many characters of them a prompt may quote. It shrinks if the model finds a prompt too long.
    """

    run: Run
    objective: str
    programs: dict[str, Program]
    variables: dict[str, Any]
    room: int
    trace: list[str] = field(default_factory=list)
    recent: list[str] = field(default_factory=list)
    chat: list[dict[str, str]] = field(default_factory=list)
    directory: str = "."
    read_up_to: dict[str, int] = field(default_factory=dict)
    pages_read: dict[str, list[str]] = field(default_factory=dict)  # By path, since its last write.
    action_prompt: str = ""  # The latest prompt that an action put to the model.
    to_call: Program | None = None
    _sources: list[str] = field(default_factory=list)  # The objective and actions that `_extracts` came from.
    _extracts: list[str] = field(default_factory=list)

    def record(self, *lines: str) -> None:
        entry = "\n".join([f"--- Step {len(self.trace)} ---", *lines])
        self.trace.append(entry)
        self.recent.append(entry)

    def quoted(self, about: str = "") -> list[str]:
        """Return the recent steps for a prompt, within the room.

        If the steps do not fit, older decisions and calls go first, since the actions hold what was found.
        Older actions then keep what bears on the objective and on `about`. The latest action is cut last.
        """
        steps, about = list(self.recent), f"{self.objective} {about}"
        if _size(steps) <= self.room:
            return steps
        steps = [step for step in steps[:-1] if _is_action(step)] + steps[-1:]
        note = [_DECISIONS_LEFT_OUT] if len(steps) < len(self.recent) else []
        at = max((place for place, step in enumerate(steps) if _is_action(step)), default=0)
        newer = keep_relevant(steps[at + 1 :], self.room // 4, about)
        actions = [*self._condensed(steps[:at]), steps[at]]
        return [
            *note,
            *keep_relevant(actions, self.room - _size(note + newer), about, favour_last=True),
            *newer,
        ]

    def _condensed(self, actions: list[str]) -> list[str]:
        """Cut the actions to a few times `room`, and cache that, or each step would rank a whole long run."""
        sources = [self.objective, *actions]
        if sources[: len(self._sources)] != self._sources:  # A new objective, or steps were forgotten.
            self._sources, self._extracts = [], []
        texts = self._extracts + sources[len(self._sources) or 1 :]
        if _size(texts) <= _MOST_ROOMS_RANKED * self.room:
            return texts
        self._sources, self._extracts = sources, keep_relevant(texts, 2 * self.room, self.objective)
        return self._extracts

    def say(self, role: str, message: str) -> None:
        self.chat.append({"role": role, "message": message})

    def fill(self, node: Node) -> tuple[str, dict[str, str]]:
        """Return a node's prompt with its variables put in, and the inputs that the prompt does not mention.

        Other braces stay, since prompts hold code and JSON. A value is never searched for placeholders.
        """
        unmentioned = {name: as_text(self.variables.get(name, "")) for name in node.inputs}

        def value(found: re.Match[str]) -> str:
            name, key = found[1] or found[3], found[2]
            if not (name in node.inputs or name == "language" or (found[1] and name in self.variables)):
                return found[0]
            unmentioned.pop(name, None)
            held = self.variables.get(name, "")
            return as_text(held.get(key, "") if key and isinstance(held, dict) else held)

        return _PLACEHOLDER.sub(value, node.prompt), unmentioned


def _is_action(step: str) -> bool:
    return step.partition("\n")[2].startswith("Action Purpose: ")


def _size(texts: list[str]) -> int:
    return sum(map(len, texts))
