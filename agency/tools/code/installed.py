"""The files that Python, this package and a workspace's project run from."""

import os
import site
import sys
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

from agency.tools.files.no_links import real_path

VENV_NAMES = (".venv", "venv")

_PACKAGE = Path(__file__).resolve().parents[2]
# Never a whole prefix: applications and their .env files are often in /usr/src or beside a venv's folders.
_IN_A_PREFIX = ("bin", "lib", "lib32", "lib64", "pyvenv.cfg", "share/zoneinfo", "share/git-core")
_OF_THE_SYSTEM = ("/usr/include", "/usr/libexec", "/etc/alternatives", "/etc/ld.so.cache", "/etc/localtime")
# The packages that a model most often wants, by the names under which it imports them. Tools for
# development, such as pytest, are left out: a reply recorded without them must replay with them.
_WELL_KNOWN = (
    "numpy pandas polars pyarrow duckdb scipy sympy statsmodels sklearn xgboost torch jax tensorflow "
    "matplotlib seaborn plotly PIL cv2 networkx geopandas openpyxl docx pptx pypdf pdfplumber pymupdf "
    "reportlab bs4 lxml yaml sqlalchemy"
)


def runtime_paths() -> list[Path]:
    """Return what Python, its packages and the system's programs need to run."""
    prefixes = {Path(prefix) for prefix in ("/", "/usr", sys.prefix, sys.base_prefix, sys.base_exec_prefix)}
    executable = Path(sys.executable)
    while executable.is_symlink():  # A venv may reach its Python through another name of the prefix.
        executable = Path(os.path.normpath(executable.parent / executable.readlink()))
        if executable.parent.name == "bin":
            prefixes.add(executable.parents[2])
    prefixes |= {prefix.resolve() for prefix in prefixes}
    paths = [prefix / name for prefix in sorted(prefixes) for name in _IN_A_PREFIX]
    return [path for path in (*paths, *map(Path, _OF_THE_SYSTEM)) if path.exists()]


def installed_in(workspace: Path) -> list[Path]:
    """Return the real paths in a workspace that this program runs from, and so runs unconfined."""
    paths = {path.resolve() for path in (*runtime_paths(), _PACKAGE)}
    return sorted(path for path in paths if workspace in path.parents)


def venvs_in(workspace: Path) -> list[Path]:
    """Return the real paths of the project's virtual environments, which confined tools may not change.

    The user runs them with no confinement, and uv and conda link their files to those of other projects.
    """
    folders = {real_path(workspace / name) for name in VENV_NAMES}
    return [folder for folder in sorted(folders) if workspace in folder.parents and is_environment(folder)]


def is_environment(folder: Path) -> bool:
    return any(os.path.exists(folder / sign) for sign in ("pyvenv.cfg", "conda-meta"))


@cache
def main_packages() -> tuple[str, ...]:
    """Return the well-known packages that confined code can import. None of them is imported here."""
    folders = site.getsitepackages()
    found = {name: PathFinder.find_spec(name, folders) for name in _WELL_KNOWN.split()}
    return tuple(name for name, spec in found.items() if spec and spec.origin)
