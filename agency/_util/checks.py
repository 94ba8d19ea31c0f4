"""Checks of arguments, so that nonsense fails where it was written."""

import importlib
import importlib.util
import math
import shlex
import sys
from types import ModuleType
from typing import Any

from agency._util.nesting import TOO_DEEP, is_too_deep
from agency.errors import MissingExtraError


def check_count(name: str, value: object, *, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_number(name: str, value: object, *, zero_allowed: bool = False) -> None:
    if isinstance(value, int | float) and not isinstance(value, bool):  # noqa: SIM102
        if math.isfinite(value) and (value > 0 or (zero_allowed and value == 0)):
            return
    bound = "zero or more" if zero_allowed else "above zero"
    raise ValueError(f"{name} must be a finite number, {bound}, not {value!r}.")


def check_share(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1:
        raise ValueError(f"{name} must be above 0 and at most 1, not {value!r}.")


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_nesting(name: str, value: object) -> None:
    if value and is_too_deep(value):
        raise ValueError(f"{name} cannot be {TOO_DEEP}.")


def check_callable(name: str, value: object) -> None:
    """Refuse anything but None, a function or a callable object."""
    if value is not None and (not callable(value) or isinstance(value, type)):
        raise TypeError(f"{name} must be a function or a callable object, not {value!r}.")


def as_bool(value: Any) -> bool | None:
    """Return a bool, Python's or numpy's, as Python's. Anything else gives None."""
    plain = value.item() if getattr(value, "shape", None) == () else value
    return plain if isinstance(plain, bool) else None


def check_client(holder: str, client: object) -> None:
    if hasattr(client, "respond"):
        raise TypeError(
            f"{holder} takes a client, not an Agent. Wrap the provider, then give the result to the "
            "agent: Agent(name, client=Retrying(provider))."
        )
    if isinstance(client, type) or not callable(getattr(client, "complete", None)):
        raise TypeError(
            f"{holder} needs a client, which is an object with `async complete(request)` such as OpenAI() "
            f'or connect("provider:model"). It got {type(client).__name__}.'
        )


def import_extra(module: str, *, extra: str, feature: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{feature} needs the {extra!r} extra ({error}). Run: {_installer()} 'agency-llm[{extra}]'"
        ) from error


def _installer() -> str:
    """Return the start of a command that installs into the running Python's environment.

    The library is not on PyPI, so only the environment that already has the library knows its extras. The
    `pip` on PATH may be another environment's, and an environment that uv made has no pip.
    """
    python = shlex.quote(sys.executable)
    if importlib.util.find_spec("pip") is None:
        return f"uv pip install --python {python}"
    return f"{python} -m pip install"
