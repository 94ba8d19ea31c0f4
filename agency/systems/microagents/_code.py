"""Gathering the code that passed the judge into one program, which a later request can adapt."""

import ast
import builtins
import re
from collections.abc import Collection, Sequence

_LONGEST_CODE = 4000


class NotReusable(Exception):
    """The code would not help a later request. The message says why."""


def reusable_code(snippets: Sequence[str], chosen: Collection[int], *, tool_description: str) -> str:
    """Join the chosen snippets and the earlier ones that they need, each exactly as it ran.

    Args:
        snippets: The code that ran without an error, in order.
        chosen: The indexes of the snippets that the answer rests on.
        tool_description: The code tool's description, which lists the functions that code may call.
    """
    needed: set[str] = set()
    kept: list[str] = []
    try:
        for index in range(max(chosen), -1, -1):
            tree = ast.parse(snippets[index])
            if index in chosen or needed & _defined(tree):
                needed = (needed - _defined(tree)) | _undefined(tree)
                kept.insert(0, snippets[index].strip())
    except (SyntaxError, ValueError, RecursionError) as error:
        raise NotReusable("It cannot be read as Python.") from error
    if missing := sorted(name for name in needed if f"\n{name}(" not in tool_description):
        raise NotReusable(f"It needs what other code left behind: {', '.join(missing)}.")
    code = "\n".join(kept)
    if len(code) > _LONGEST_CODE:
        raise NotReusable(f"It is longer than {_LONGEST_CODE:,} characters.")
    # Plain arithmetic teaches nothing.
    return code if set(re.findall(r"\b[^\W\d]\w*", code)) - {"print"} else ""


def _defined(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name):
                names.add(name)
            case ast.alias(name, other_name):
                names.add(other_name or name.partition(".")[0])
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.ExceptHandler():
                names.add(node.name or "")
    return names


def _mentioned(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _undefined(tree: ast.Module) -> set[str]:
    """Return the names that a snippet expects to exist, such as `rows` in `rows = rows[1:]`."""
    names: set[str] = set()
    so_far: set[str] = set()
    anywhere = _defined(tree)
    for statement in tree.body:
        names |= _mentioned(statement) - anywhere
        if isinstance(statement, ast.Assign | ast.AugAssign):
            read = statement.value if isinstance(statement, ast.Assign) else statement
            names |= _mentioned(read) - so_far - _defined(statement.value)
        so_far |= _defined(statement)
    return names - vars(builtins).keys()
