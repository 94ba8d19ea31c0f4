"""Files under one folder."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from agency.errors import ToolError
from agency.tools._concurrency import ConcurrencyLimit
from agency.tools.files import edits, images, no_links, pages, text_files
from agency.tools.files.pdf import UnreadablePdf, is_pdf
from agency.tools.files.pdf_cache import PdfCache
from agency.tools.files.protected import Guard, Use
from agency.tools.files.search import list_files, search_files
from agency.tools.files.seen import Seen, current_seen
from agency.tools.files.text_files import LARGEST
from agency.tools.files.walk import Walk
from agency.tools.tool import FunctionTool

READ_ONLY_ACTIONS = ("read", "list", "search")

_PDFS = PdfCache()
# Threads that read PDFs share one core. Hundreds would all time out together.
_THREADS = ConcurrencyLimit(8)


class Files(FunctionTool):
    """Lets the model read, search, list, edit and write the files under a folder.

    It handles Unicode text of up to 10 MiB, reads the text of a PDF, and shows images to the model. No path
    or symbolic link leads outside the folder. A change keeps the file's line endings and byte order mark, and
    one that fails leaves the file as it was. The model cannot overwrite a file that has changed since it read
    it. The methods are for your own code, and have no such check. They raise `ToolError`.

    Args:
        root: The folder. It is made if it is missing, unless `read_only` is set.
        read_only: The model is not offered the actions that change files, and their methods refuse.
        allow_protected: Lets the model reach what is protected in the folder, such as `.env` and `.git`.
    """

    def __init__(
        self, root: str | os.PathLike[str], *, read_only: bool = False, allow_protected: bool = False
    ) -> None:
        self._root = Path(root).expanduser().resolve(strict=True) if read_only else make_folder(root)
        self._read_only = read_only
        self._allow_protected = allow_protected
        self._locks: dict[int, threading.Lock] = {}  # By process: a fork may copy a lock while it is held.
        super().__init__(
            self._read_only_actions if read_only else self._all_actions,
            name="files",
            sequential=not read_only,
        )

    async def invoke(self, arguments: str) -> Any:
        async with _THREADS.slot():  # The timeout starts in `invoke`, so this wait does not count.
            return await super().invoke(arguments)

    def read(self, path: str, start_line: int = 1, end_line: int | None = None) -> str:
        """Return a file's text, or that of a PDF. Lines count from 1, and `end_line` is included."""
        return pages.lines(self._read(path, self._guard()), start_line, end_line)

    def write(self, path: str, content: str) -> str:
        """Replace a file's text, making the file and its folders if need be."""
        return self._write(path, content, Seen(), appending=False)

    def append(self, path: str, content: str) -> str:
        """Add text to the end of a file, making it if need be."""
        return self._write(path, content, Seen(), appending=True)

    def edit(self, path: str, old: str, new: str, *, all: bool = False) -> str:
        """Replace the one place where a file has the text `old`, or with `all` every such place."""
        return self._edit(path, old, new, Seen(), every=all)

    def list(self, path: str = ".", glob: str | None = None) -> str:
        """Return a folder's entries, one on each line. A folder's name ends in a slash.

        With `glob`, return the paths below the folder that fit it, and that no `.gitignore` names.
        """
        if glob:
            with self._walking(path, glob) as (walk, folder):
                return list_files(walk, folder)
        with self._using(path, "read") as folder:
            names = no_links.entries(folder)
        return "\n".join(sorted(names)) or "The folder is empty."

    def search(self, pattern: str, path: str = ".", glob: str | None = None) -> str:
        """Return the lines that match a regular expression, each as `path:number:text`.

        `path` is a file or a folder. In a folder, it skips the files that a `.gitignore` names or that do not
        fit `glob`.
        """
        with self._walking(path, glob) as (walk, top):
            return search_files(walk, top, pattern)

    def _read_only_actions(
        self,
        action: Literal["read", "list", "search"],
        path: str = ".",
        pattern: str | None = None,
        glob: str | None = None,
        start_line: int = 1,
        end_line: int | None = None,
        column: int = 1,
    ) -> Any:
        """Read, list or search the text files, PDFs and images in the workspace.

        Args:
            path: Relative to the workspace.
            pattern: For search: a regular expression.
            glob: For list and search: only files like this, such as *.py, at any depth.
            start_line: For read. Lines count from 1.
            column: For read: where to go on in a very long line.
        """
        if action != "read" and "*" in path and not glob and not os.path.lexists(self._root / path):
            path, glob = ".", path  # Models often give a glob as the path.
        if action == "list":
            return self.list(path, glob or pattern)  # Other tools that models know call a glob `pattern`.
        if action == "search":
            return self.search(_given(pattern, "search", "pattern"), path, glob)
        with self._using(path, "read") as file:
            data = no_links.read(file, LARGEST + 1)
            seen = current_seen()
            # A few lines of a file that has changed do not tell the model what else is new in it.
            if not seen.may_have_changed(file, data) or _is_whole(data, start_line, end_line, column):
                seen.read(file, data)
            if images.is_image(data) and len(data) > LARGEST:
                data = no_links.read(file, images.LARGEST + 1)
        if images.is_image(data):
            return images.shown(path, data)
        return pages.page(_text(path, data), start_line, end_line, column)

    def _all_actions(
        self,
        action: Literal["read", "list", "search", "edit", "write", "append"],
        path: str = ".",
        content: str | None = None,
        old: str | None = None,
        new: str | None = None,
        all: bool = False,
        pattern: str | None = None,
        glob: str | None = None,
        start_line: int = 1,
        end_line: int | None = None,
        column: int = 1,
    ) -> Any:
        """Work with the text files, PDFs and images in the workspace. To change part of a file, use edit.

        Args:
            path: Relative to the workspace.
            content: For write and append: the text.
            old: For edit: the exact text to replace. It must occur only once.
            new: For edit: the text to put in its place.
            all: For edit: replace every occurrence.
            pattern: For search: a regular expression.
            glob: For list and search: only files like this, such as *.py, at any depth.
            start_line: For read. Lines count from 1.
            column: For read: where to go on in a very long line.
        """
        if action == "edit":
            old, new = _given(old, action, "old text"), _given(new, action, "new text")
            return self._edit(path, old, new, current_seen(), every=all)
        if action == "write" or action == "append":
            return self._write(
                path, _given(content, action, "content"), current_seen(), appending=action == "append"
            )
        return self._read_only_actions(action, path, pattern, glob, start_line, end_line, column)

    def _read(self, path: str, guard: Guard) -> str:
        with self._using(path, "read", guard) as file:
            data = no_links.read(file, LARGEST + 1)
        return _text(path, data)

    def _edit(self, path: str, old: str, new: str, seen: Seen, *, every: bool) -> str:
        """An edit applies to the file as it is now, so it keeps what others have changed."""
        old, new = text_files.with_newlines(old), text_files.with_newlines(new)
        with self._using(path, "write") as file:
            before = no_links.read(file, LARGEST + 1)
            if is_pdf(before):
                raise ToolError(f"{path} is a PDF, which cannot be edited.")
            text = _text(path, before)
            starts = edits.find(text, old, new, every=every)
            _check_size(path, len(text) + len(starts) * (len(new) - len(old)))  # Before it takes the memory.
            after = text_files.editing(before, starts, len(old), new)
            _check_size(path, len(after))
            no_links.write(file, after, appending=False)
        count = "1 match" if len(starts) == 1 else f"{len(starts)} matches"
        done = f"Replaced {count} in {path}, at {edits.name_lines(text, starts)}."
        if seen.has_changed(file, before):
            return f"{done} The file has other changes that you have not read."
        if not seen.may_have_changed(file, before):
            seen.learn(file, after)
        return done

    def _write(self, path: str, content: str, seen: Seen, *, appending: bool) -> str:
        with self._using(path, "write") as file:
            old, is_unread = b"", False
            with suppress(FileNotFoundError, PermissionError):
                old = no_links.read(file, LARGEST + 1)
                is_unread = seen.may_have_changed(file, old)
            data = (text_files.appending if appending else text_files.replacing)(old, content)
            if is_unread and not appending and data != old:
                cause = "may have text that you have not read"
                if seen.has_changed(file, old):
                    cause = "has changed since you last read or wrote it"
                raise ToolError(
                    f"{path} {cause}, so it was not overwritten. Read it with no range of lines, or use edit."
                )
            _check_size(path, len(data) + (file.stat().st_size if appending and file.exists() else 0))
            no_links.write(file, data, appending=appending)
        if not (appending and is_unread):
            seen.learn(file, old + data if appending else data)
        return f"Wrote {len(content)} characters to {path}."

    @contextmanager
    def _walking(self, path: str, glob: str | None) -> Iterator[tuple[Walk, Path]]:
        """Like `_using`, but other calls do not wait for the block, which may take seconds."""
        guard = self._guard()
        with _explained(path):
            yield Walk(self._root, guard, glob), self._resolve(path, "read", guard)

    def _guard(self) -> Guard:
        return Guard(self._root, allow_protected=self._allow_protected)

    @contextmanager
    def _using(self, path: str, use: Use, guard: Guard | None = None) -> Iterator[Path]:
        """Resolve a path, and hold this tool's lock for the block."""
        with _explained(path), self._locks.setdefault(os.getpid(), threading.Lock()):
            yield self._resolve(path, use, guard or self._guard())

    def _resolve(self, path: str, use: Use, guard: Guard) -> Path:
        """Isolated code can change the path after these checks. `no_links` opens it safely."""
        if self._read_only and use != "read":
            raise ToolError("The workspace is read-only.")
        target = (self._root / path).resolve()
        if not target.is_relative_to(self._root):
            raise ToolError(f"{path} is outside the workspace.")
        # After a loop of links, resolve() leaves the rest of the path as it is.
        if any(part.is_symlink() for part in (target, *target.parents)):
            raise ToolError(f"{path} goes through a loop of links.")
        guard.check(self._root / path, use)
        guard.check(target, use)  # The path may have led elsewhere when it was resolved.
        if target.exists() and not (target.is_file() or target.is_dir()):
            raise ToolError(f"{path} is not a regular file.")
        return target


@contextmanager
def _explained(path: str) -> Iterator[None]:
    """Report a failure without revealing where the root is."""
    try:
        yield
    except UnicodeError:
        raise ToolError(f"{path} is not UTF-8 text.") from None
    except OSError as error:
        raise ToolError(f"{path}: {error.strerror}.") from None
    except (ValueError, RuntimeError):  # A NUL, or links that form a loop.
        raise ToolError(f"{path!r} is not a valid path.") from None


def _text(path: str, data: bytes) -> str:
    if len(data) > LARGEST:
        raise ToolError(f"{path} is larger than 10 MiB.")
    try:
        with _explained(path):
            if not is_pdf(data):
                return text_files.decode(data)
        return _PDFS.text(data)
    except UnreadablePdf as cause:
        raise ToolError(f"{path} {cause}.") from None


def _is_whole(data: bytes, start_line: int, end_line: int | None, column: int) -> bool:
    """Whether a read asks for all of a file. Some models always give a range."""
    if (start_line, column) != (1, 1):
        return False
    return end_line is None or end_line >= pages.line_count(text_files.decode(data, errors="replace"))


def _given(value: str | None, action: str, what: str) -> str:
    if value is None:
        raise ToolError(f"To {action}, give the {what}.")
    return value


def _check_size(path: str, size: int) -> None:
    if size > LARGEST:
        raise ToolError(f"{path} would be larger than 10 MiB.")


def make_folder(path: str | os.PathLike[str]) -> Path:
    """Make a workspace if it is missing, and return its real path."""
    folder = Path(path).expanduser().resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return folder
