"""The parameters of a user's function, on every version of Python."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format


def read_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Like `inspect.signature`, but an annotation may name a type that only type checkers import."""
    if sys.version_info >= (3, 14):  # From this version, `inspect.signature` evaluates the annotations.
        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)
