"""Skills: folders of instructions that a model loads when a task calls for them."""

import logging
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from agency.errors import ToolError
from agency.messages import Attachment, Message, ToolCall
from agency.tools._front_matter import split_front_matter, value_of
from agency.tools.files import images, no_links, text_files
from agency.tools.files.no_links import real_path
from agency.tools.files.pdf import UnreadablePdf, is_pdf, pdf_text
from agency.tools.files.protected import Guard
from agency.tools.tool import DEFAULT_MAX_CHARS, FunctionTool

logger = logging.getLogger(__name__)

_PROMPT = (
    "When a task fits one of these skills, load it with the skill tool before you begin, and follow it.\n"
)
_WORKSPACE_FOLDERS = (".agents/skills", ".claude/skills")
_NOT_LISTED = (".", "__pycache__/", "node_modules/")
_DEEPEST_SKILL = 3
_LARGEST_FILE = 10 * 2**20
_PDF_SECONDS = 30
_MOST_FILES = 200
_LONGEST_NAME = 64
_LONGEST_SKILL = 200_000  # Instructions are of little use without their middle.
# Every request holds the descriptions. They share this many characters, within the two bounds for each.
_ALL_DESCRIPTIONS = 40_000
_SHORTEST_CUT, _LONGEST_DESCRIPTION = 100, 2000


@dataclass(frozen=True)
class _Skill:
    """`folder` is a real path, and `file` is the name of its SKILL.md, in whatever case."""

    name: str
    description: str
    folder: Path
    file: str


class Skills(FunctionTool):
    """Lets the model load skills: folders that have a `SKILL.md`, as in the Agent Skills specification.

    The model sees each skill's name and description, and asks for its text or for one of its files. No path
    or symbolic link leads out of a skill's folder. A malformed skill is skipped, with a logged warning.

    Args:
        *folders: Each holds skills, up to three levels down, or is one. Of two equal names, the first wins.
        workspace: A folder that a model can write in. `folders` are then relative to it, and default to
            `.agents/skills` and `.claude/skills`. Nothing is read that `Files(workspace)` would refuse.
    """

    def __init__(
        self, *folders: str | os.PathLike[str], workspace: str | os.PathLike[str] | None = None
    ) -> None:
        if not folders and workspace is None:
            raise TypeError("Skills needs at least one folder, or workspace=.")
        self._workspace = None if workspace is None else real_path(Path(workspace).expanduser())
        self._skills: dict[str, _Skill] = {}
        self._skipped: dict[str, str] = {}
        seen: set[Path] = set()
        for folder in folders or _WORKSPACE_FOLDERS:
            path = (self._workspace or Path()) / Path(folder).expanduser()
            if folders or os.path.lexists(path):
                self._search(path, _DEEPEST_SKILL, seen)
        super().__init__(
            self._skill,
            name="skill",
            instructions=self._catalogue(),
            keep_result=True,
            max_chars=_LONGEST_SKILL,
        )

    @property
    def names(self) -> list[str]:
        """The names of the skills that were found."""
        return [skill.name for skill in self._skills.values()]

    @property
    def skipped(self) -> dict[str, str]:
        """Why each of the others was skipped, by the path of its folder."""
        return dict(self._skipped)

    async def answer(self, call: ToolCall) -> Message:
        """Run one call. A skill's other files are ordinary results, which are cut and cleared as usual."""
        tool = self
        with suppress(ToolError):
            if _is_other_file(self._validate_loosely(call.arguments)[1].get("file")):
                tool = replace(self, keep_result=False, max_chars=min(self.max_chars, DEFAULT_MAX_CHARS))
        return await FunctionTool.answer(tool, call)

    def _search(self, path: Path, depth: int, seen: set[Path]) -> None:
        """Add the skill in this folder, or else those below it."""
        folder = real_path(path)
        if folder in seen:  # Installers link one skill into the folders of several programs.
            return
        seen.add(folder)
        try:
            if self._workspace is not None:
                self._checked(self._workspace, folder)
            names = _listed(folder)
            if file := next((name for name in names if name.lower() == "skill.md"), None):
                self._add(folder, file, Path(os.path.abspath(path)).name)
                return
        except (OSError, ValueError) as error:
            self._skipped[str(path)] = _cause(error)
            logger.warning("Skipped the skill folder %s. %s", path, _cause(error))
            return
        for name in names if depth else ():
            is_broken_link = not os.path.exists(path / name)
            if is_broken_link or os.path.isdir(path / name):
                self._search(path / name, depth - 1, seen)

    def _add(self, folder: Path, file: str, folder_name: str) -> None:
        fields, _ = split_front_matter(_decode(self._read(folder, file)))
        name = (value_of(fields.get("name", "")) or folder_name)[:_LONGEST_NAME]
        if not (description := value_of(fields.get("description", ""), is_prose=True)):
            raise ValueError("It has no description.")
        if value_of(fields.get("disable-model-invocation", "")).lower() in ("true", "yes"):
            return
        first = self._skills.setdefault(name.casefold(), _Skill(name, description, folder, file))
        if first.folder != folder and self._read(first.folder, first.file) != self._read(folder, file):
            raise ValueError(f"The skill in {first.folder} is also named {name}.")

    def _catalogue(self) -> str | None:
        if not self._skills:
            return None
        limit = max(_SHORTEST_CUT, min(_LONGEST_DESCRIPTION, _ALL_DESCRIPTIONS // len(self._skills)))
        return _PROMPT + "\n".join(f"- {s.name}: {s.description[:limit]}" for s in self._skills.values())

    def _skill(self, name: str, file: str | None = None) -> str | list[str | Attachment]:
        """Load a skill's instructions, or read one of its files.

        Args:
            name: The skill's name.
            file: A path in the skill's folder. Leave it out to load the skill.
        """
        if (skill := self._skills.get(name.strip().casefold())) is None:
            raise ToolError(f"There is no skill {name!r}. The skills are: {', '.join(self.names) or 'none'}.")
        try:
            return self._file(skill, file) if file and _is_other_file(file) else self._load(skill)
        except (OSError, ValueError) as error:
            raise ToolError(f"{file or skill.file} cannot be read. {_cause(error)}") from None

    def _load(self, skill: _Skill) -> str:
        _, body = split_front_matter(_decode(self._read(skill.folder, skill.file)))
        where = skill.folder.relative_to(self._workspace) if self._workspace else skill.folder
        text = f"{body}\n\nThis skill's folder is {where.as_posix()}."
        if files := _file_list(skill.folder, skill.folder / skill.file):
            text += f" To read one of its files, give it as `file`:\n{files}"
        return text.lstrip()

    def _file(self, skill: _Skill, file: str) -> str | list[str | Attachment]:
        path = self._checked(skill.folder, file)
        if path.is_dir():
            return _file_list(path) or "The folder is empty."
        data = self._read(skill.folder, file)
        if images.is_image(data):
            return images.shown(file, data)
        try:
            return pdf_text(data, seconds=_PDF_SECONDS) if is_pdf(data) else _decode(data)
        except UnreadablePdf as cause:
            raise ToolError(f"{file} {cause}.") from None

    def _read(self, folder: Path, file: str) -> bytes:
        data = no_links.read(self._checked(folder, file), _LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise ValueError("It is larger than 10 MiB.")
        return data

    def _checked(self, folder: Path, file: str | Path) -> Path:
        """Return a file's real path. Code can change that path afterwards, so open it with `no_links`."""
        path = real_path(folder / file)
        if not path.is_relative_to(folder):
            place = "the workspace" if folder == self._workspace else "the skill's folder"
            raise ValueError(f"It leads outside {place}.")
        guard = Guard(self._workspace or folder, allow_protected=False)
        guard.check(folder / file, "read")
        guard.check(path, "read")  # The file may have led elsewhere when it was resolved.
        return path


def _is_other_file(file: str | None) -> bool:
    return (file or "").lower() not in ("", "skill.md")


def _listed(folder: Path) -> list[str]:
    return sorted(name for name in no_links.entries(folder) if not name.startswith(_NOT_LISTED))


def _file_list(top: Path, without: Path | None = None) -> str:
    """Return the first files below a folder, one on each line, with those nearest the top first."""
    files = [path for path in islice(_files_below(top), _MOST_FILES + 1) if path != without]
    lines = [path.relative_to(top).as_posix() for path in files]
    if len(lines) >= _MOST_FILES:
        lines.append("[There may be more. Give a folder as `file` to list it.]")
    return "\n".join(lines)


def _files_below(top: Path) -> Iterator[Path]:
    folders = deque([top])
    while folders:
        folder = folders.popleft()
        for name in _listed(folder) if os.access(folder, os.R_OK | os.X_OK) else ():
            if name.endswith("/"):
                folders.append(folder / name)
            else:
                yield folder / name


def _decode(data: bytes) -> str:
    try:
        text = text_files.decode(data)
    except UnicodeError:
        raise ValueError("It is not UTF-8 text.") from None
    if "\0" in text:
        raise ValueError("It is not UTF-8 text.")
    return text


def _cause(error: OSError | ValueError) -> str:
    return f"{error.strerror}." if isinstance(error, OSError) else str(error)
