"""Reading the part of Cypher that programs are written in. It knows nothing of what the nodes mean."""

import re
import unicodedata
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedInput, UnexpectedToken

from agency import AgencyError
from agency._util.text import fix_surrogates, one_line

_GRAMMAR = r"""
start: (CREATE path ("," path)* ","? ";"?)+
path: node (link node)*
node: OPEN [NAME] [":" NAME] [properties] ")"
link: [LEFT] "-" "[" [NAME] ":" NAME [properties] "]" "-" [RIGHT]
properties: "{" (pair ("," pair)* ","?)? "}"
pair: (NAME | STRING) ":" (STRING | BARE | list)
list: "[" ((STRING | BARE) ("," (STRING | BARE))* ","?)? "]"

CREATE: "create"i
OPEN: "("
LEFT: "<"
RIGHT: ">"
// Any script: all but spaces and ASCII punctuation.
NAME: /[^\s\ufeff\x00-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\x7f]+|`[^`\n]+`/
BARE: /[^\s\ufeff,"'\/()\[\]{}]+/
STRING: /"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'/s
%ignore /[\s\ufeff]+/
%ignore /\/\/[^\n]*/
%ignore /\/\*.*?\*\//s
"""
_IN_WORDS = {"NAME": "a name", "STRING": "a quoted text", "BARE": "a value", "CREATE": "CREATE"}
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)", re.DOTALL)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", '"': '"', "'": "'", "\\": "\\", "/": "/"}
_DESCRIPTION = re.compile(r"//[ \t]*@desc[ \t]*:(.*)", re.IGNORECASE)


class ProgramError(AgencyError):
    """A program cannot be used. The message gives the file, the line and the cause.

    Attributes:
        cause: What is wrong.
        file: The file, or the program's name if it came from a text.
        line: The line, from 1.
    """

    def __init__(self, cause: str, file: str = "", line: int = 1) -> None:
        super().__init__(cause)
        self.cause = cause
        self.file = file
        self.line = line

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {self.cause}" if self.file else self.cause


@dataclass(frozen=True, kw_only=True)
class Edge:
    """An arrow of a program.

    Attributes:
        source: The id of the node that it leaves.
        label: `NEXT`, or one of a decision's answers.
        target: The id of the node that it leads to.
        line: Where it is written.
    """

    source: str
    label: str
    target: str
    line: int


@dataclass(frozen=True)
class Declaration:
    variable: str
    label: str
    properties: dict[str, Any]
    line: int


@dataclass
class ParsedGraph:
    description: str
    declarations: dict[str, Declaration] = field(default_factory=dict)
    edges: list[Edge] = field(default_factory=list)


def read_graph(text: str) -> ParsedGraph:
    try:
        statement: list[Any] = _parser().parse(text).children
    except UnexpectedInput as error:
        raise _explain(error) from None
    described = _DESCRIPTION.search(text[: statement[0].start_pos])
    graph = ParsedGraph(described[1].strip() if described else "")
    for path in statement:
        if isinstance(path, Tree):
            parts: list[Any] = path.children
            variables = [_declare(graph, node) for node in parts[::2]]
            graph.edges += map(_edge, variables, parts[1::2], variables[1:])
    for edge in graph.edges:
        for variable in (edge.source, edge.target):
            if variable not in graph.declarations:
                raise ProgramError(f"The node ({variable}) is not declared.", line=edge.line)
    return graph


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr")


def _declare(graph: ParsedGraph, node: Any) -> str:
    """Return a node's variable. If this is where the node is described, add it to the graph."""
    bracket, name, label, properties = node.children
    variable = _name(name) if name else f"node {len(graph.declarations) + 1}"
    if label is None:
        if name is None or properties is not None:
            raise ProgramError("The node needs a label, as in (ask:Action {...}).", line=bracket.line)
        return variable
    if earlier := graph.declarations.get(variable):
        raise ProgramError(f"({variable}) is already declared on line {earlier.line}.", line=bracket.line)
    values: dict[str, Any] = {}
    for key, value in (pair.children for pair in (properties.children if properties else ())):
        spelled = (_value(key) if key.type == "STRING" else _name(key)).lower()
        if spelled in values:
            raise ProgramError(f"({variable}) has {spelled} twice.", line=key.line)
        values[spelled] = _value(value)
    graph.declarations[variable] = Declaration(variable, _name(label), values, bracket.line)
    return variable


def _edge(before: str, link: Any, after: str) -> Edge:
    left, _, label, _, right = link.children
    if bool(left) == bool(right):
        raise ProgramError("An arrow needs exactly one head, as in (a)-[:NEXT]->(b).", line=label.line)
    source, target = (before, after) if right else (after, before)
    return Edge(source=source, label=_name(label), target=target, line=label.line)


def _name(token: Token) -> str:
    return unicodedata.normalize("NFC", token.strip("`"))


def _value(value: Any) -> Any:
    """Return a text, a list of them, or None for null. Numbers and booleans stay as they are written."""
    if isinstance(value, Tree):
        return [_value(item) for item in value.children]
    if value.type == "STRING":
        return fix_surrogates(_ESCAPE.sub(_unescape, value[1:-1]))
    if not re.fullmatch(r"true|false|null|-?\d+(\.\d+)?", value.lower()):
        raise ProgramError(f'The text {value[:40]} needs straight quotes, "like these".', line=value.line)
    return None if value.lower() == "null" else value.lower()


def _unescape(escape: re.Match[str]) -> str:
    return chr(int(escape[1][1:], 16)) if len(escape[1]) == 5 else _ESCAPES.get(escape[1], escape[0])


def _explain(error: UnexpectedInput) -> ProgramError:
    assert isinstance(error, UnexpectedToken | UnexpectedCharacters)
    found = error.char if isinstance(error, UnexpectedCharacters) else error.token
    line = max(error.line or 1, 1)
    if found in ('"', "'"):
        return ProgramError("This quote is never closed, or one before it is missing.", line=line)
    if found.startswith(("“", "”", "‘", "’")) or found.endswith(("“", "”")):
        return ProgramError('Curly quotes cannot enclose a text. Use straight ones, "like these".', line=line)
    parser: Any = error.interactive_parser
    expected = parser.accepts() - {"$END"}
    words = sorted(
        _IN_WORDS.get(name) or f"'{_parser().get_terminal(name).pattern.value}'" for name in expected
    )
    shown = repr(one_line(found[:40])) if found else "the end of the text"
    return ProgramError(f"Expected {' or '.join(words)}, but found {shown}.", line=line)
