"""The credentials in a repository's config: a token in a remote's URL, or the header that a CI job adds."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from agency.tools.files import no_links

_LARGEST_CONFIG = 2**22
_IN_A_URL = re.compile(rb"(https?://)[^/\s]+@", re.IGNORECASE)
# A setting, with the lines that a backslash joins to it.
_SETTING = re.compile(rb"^[ \t]*[\w-]+[ \t]*=(?:.*\\\r?\n)*.*", re.MULTILINE)
_SECRET = re.compile(rb"(extraheader|pass|password|secret|token)[ \t]*=", re.IGNORECASE)


def configs_in(repository: Path) -> Iterator[Path]:
    """Yield the config of a `.git` folder, and those of its submodules."""
    for folder, subfolders, files in os.walk(repository):
        if "config" in files:
            yield Path(folder, "config")
            subfolders[:] = {"modules"}.intersection(subfolders)


def without_credentials(config: Path) -> bytes | None:
    """Return a config's text with its credentials removed, or None if it has none."""
    try:
        text = no_links.read(config, _LARGEST_CONFIG)
    except OSError:
        return None
    cleaned = _SETTING.sub(lambda setting: b"" if _SECRET.search(setting[0]) else setting[0], text)
    cleaned = _IN_A_URL.sub(rb"\1", cleaned)
    return None if cleaned == text else cleaned
