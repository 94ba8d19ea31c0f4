"""Making the code that passed the judge fit to keep: complete, short, and without one request's data."""

import ast
import builtins
import re
from collections.abc import Collection, Sequence
from typing import Any

# A name, so that code in which it was not replaced fails and cannot give a wrong result.
_BLANK = "FILL_IN"
_LONGEST_CODE = 4000
_LONGEST_FORMAT = 40  # A literal up to this size that is copied from a result describes a format.
_WORD = re.compile(r"\w+")
# A key such as "level", a marker such as "ERROR" or an index is part of the method.
_COMMON_WORD = re.compile(r"[a-z_]+|[A-Z_]+|\d\d?|True|False|None")
_LITERAL_PARTS = (ast.Constant, ast.List, ast.Tuple, ast.Set, ast.Dict, ast.Load)
_SAMPLE = re.compile(r"(?:(?:For example|Example|Sample)[\w ]*:\s*)?```.*?```", re.DOTALL | re.IGNORECASE)


class NotReusable(Exception):
    """The code would not help a later request. The message says why."""


def reusable_code(
    snippets: Sequence[str], chosen: Collection[int], *, request: str, results: str, tool_description: str
) -> str:
    """Join the chosen snippets and the earlier ones that they need, with a blank for each piece of data.

    Args:
        snippets: The code that ran without an error, in order.
        chosen: The indexes of the snippets that the answer rests on.
        request: What the user and the agent's caller asked.
        results: What the agent has read.
        tool_description: The code tool's description, which lists the functions that code may call.
    """
    needed: set[str] = set()
    body: list[ast.stmt] = []
    try:
        for index in range(max(chosen), -1, -1):
            tree = ast.parse(snippets[index])
            if index in chosen or needed & _defined(tree):
                needed = (needed - _defined(tree)) | _undefined(tree)
                body = tree.body + body
        blanked = _Blanks(request, results).visit(ast.Module(body, []))
        code = ast.unparse(blanked)  # The comments go too, since they may quote data.
    except (SyntaxError, ValueError, RecursionError) as error:
        raise NotReusable("It cannot be read as Python.") from error
    if missing := sorted(name for name in needed if f"\n{name}(" not in tool_description):
        raise NotReusable(f"It needs what other code left behind: {', '.join(missing)}.")
    if len(code) > _LONGEST_CODE:
        raise NotReusable(f"It is longer than {_LONGEST_CODE:,} characters.")
    # Plain arithmetic teaches nothing.
    return code if set(re.findall(r"\b[^\W\d]\w*", code)) - {"print", _BLANK} else ""


def without_samples(prompt: str) -> str:
    return _SAMPLE.sub("", prompt).strip()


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


class _Blanks(ast.NodeTransformer):
    """Replaces each literal that has data from the request, or is a long copy from a result."""

    def __init__(self, request: str, results: str) -> None:
        asked = _WORD.findall(re.sub(r"(?<=\d),(?=\d{3}\b)", "", request))
        self._request = f" {' '.join(asked)} ".casefold()
        self._names_and_numbers = {word for word in asked if not _COMMON_WORD.fullmatch(word)}
        self._seen = {*asked, *_WORD.findall(results)}

    def visit(self, node: ast.AST) -> Any:
        if self._is_data(node):
            return ast.Name(_BLANK)
        if isinstance(node, ast.FormattedValue):  # Its format, such as ".2f", is not data.
            return ast.FormattedValue(self.visit(node.value), node.conversion, node.format_spec)
        self.generic_visit(node)
        if isinstance(node, ast.JoinedStr):  # In an f-string, a name needs braces.
            node.values = [ast.FormattedValue(v, -1) if isinstance(v, ast.Name) else v for v in node.values]
        return node

    def _is_data(self, node: ast.AST) -> bool:
        parts = list(ast.walk(node))
        if not isinstance(node, ast.expr) or not all(isinstance(part, _LITERAL_PARTS) for part in parts):
            return False
        text = " ".join(str(part.value) for part in parts if isinstance(part, ast.Constant)).strip()
        words = _WORD.findall(text)
        is_quoted = len(words) > 1 and f" {' '.join(words)} ".casefold() in self._request
        is_copied = len(text) > _LONGEST_FORMAT and 2 * sum(word in self._seen for word in words) > len(words)
        return is_quoted or is_copied or not self._names_and_numbers.isdisjoint(words)
