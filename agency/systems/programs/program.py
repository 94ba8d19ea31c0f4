"""One program: what its nodes mean in each dialect, and the rules that its graph must keep."""

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from agency._util.text import fix_surrogates, one_line, printable
from agency.systems.programs._cypher import Declaration, Edge, ProgramError, read_graph

MAX_CHARS = 256_000
MAX_NODES = 1000

_COMMON = {"id", "name", "purpose"}
_INPUTS = {"inputs", "var_in"}
_PROPERTIES = {
    "control": _COMMON,
    "action": _COMMON
    | _INPUTS
    | {"tool", "prompt", "params", "disable_inference", "ranked_inferences", "output", "var_out"},
    "decision": _COMMON | _INPUTS | {"question"},
    "program": _COMMON | {"program"},
}
_SHAPES = {"action": '["{}"]', "decision": '{{"{}"}}', "program": '[["{}"]]'}


@dataclass(frozen=True, kw_only=True)
class Node:
    """A step of a program, whichever dialect it was written in.

    Attributes:
        id: Its variable in the file.
        kind: `"start"`, `"end"`, `"action"`, `"decision"` or `"program"`.
        purpose: What the step is for.
        line: Where it is declared.
        tool: An action's tool.
        prompt: An action's prompt, or a decision's question.
        program: The program that it calls.
        literal: Whether the prompt itself is the tool's input, with no model call.
        inputs: The variables that it reads.
        output: The variable that keeps an action's result.
    """

    id: str
    kind: str
    purpose: str
    line: int
    tool: str = ""
    prompt: str = ""
    program: str = ""
    literal: bool = False
    inputs: tuple[str, ...] = ()
    output: str = ""


@dataclass(frozen=True, kw_only=True)
class Program:
    """A graph of steps. Make one with `parse` or `load`, which raise `ProgramError`.

    Attributes:
        name: What other programs call it by.
        source: Its Cypher text.
        description: Its `// @desc:` comment, or "".
        nodes: Its nodes, as they were declared.
        edges: Its edges, as they were written.
        warnings: What is odd but harmless, such as a node that cannot be reached.
        path: The file that it was loaded from.
    """

    name: str
    source: str
    description: str
    nodes: tuple[Node, ...]
    edges: tuple[Edge, ...]
    warnings: tuple[str, ...] = ()
    path: Path | None = None

    @classmethod
    def parse(cls, text: str, name: str = "main") -> Self:
        """Read a program from a text of up to 256,000 characters and 1,000 nodes."""
        return cls._read(text, name, None)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a UTF-8 file. The program is named after it."""
        path = Path(path)
        try:
            with path.open(encoding="utf-8-sig", newline="") as file:
                text = file.read(MAX_CHARS + 1)
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise ProgramError("The file is not UTF-8 text. Save it as UTF-8.", str(path), line) from None
        return cls._read(text, path.stem, path)

    def mermaid(self, *, marked: str | None = None) -> str:
        """Return the graph as a Mermaid flowchart, in which the node with the id `marked` stands out."""
        ids = {node.id: f"n{number}" for number, node in enumerate(self.nodes)}
        decisions = {node.id for node in self.nodes if node.kind == "decision"}
        lines = ["flowchart TD"]
        for node in self.nodes:
            shape = _SHAPES.get(node.kind, '(["{}"])')
            lines.append(f"    {ids[node.id]}{shape.format(_escaped(label_of(node)))}")
        for edge in self.edges:
            is_answer = edge.source in decisions
            arrow = f'-->|"{_escaped(edge.label)}"|' if is_answer else "-->"
            lines.append(f"    {ids[edge.source]} {arrow} {ids[edge.target]}")
        if marked in ids:
            lines.append(f"    style {ids[marked]} stroke-width:4px")
        return "\n".join(lines) + "\n"

    @classmethod
    def _read(cls, text: str, name: str, path: Path | None) -> Self:
        where = str(path or name)
        try:
            if len(text) > MAX_CHARS:
                raise ProgramError(f"A program may have up to {MAX_CHARS:,} characters.")
            source = re.sub(r"\r+\n?", "\n", fix_surrogates(text)).removeprefix("\ufeff")
            graph = read_graph(source)
            declared = list(graph.declarations.values())
            if len(declared) > MAX_NODES:
                raise ProgramError(f"A program may have up to {MAX_NODES:,} nodes.", line=declared[-1].line)
            program = cls(
                name=unicodedata.normalize("NFC", name),
                source=source,
                description=graph.description,
                nodes=tuple(map(_node, declared)),
                edges=tuple(graph.edges),
                path=path,
            )
            _check_graph(program)
        except ProgramError as error:
            raise ProgramError(error.cause, where, error.line) from None
        notes = [(d.line, note) for d in declared for note in _ignored(d)]
        reached = {node.id for node in Graph(program).reachable()}
        notes += [(n.line, f"({n.id}) cannot be reached.") for n in program.nodes if n.id not in reached]
        return replace(program, warnings=tuple(f"{where}, line {n}: {note}" for n, note in sorted(notes)))


class Graph:
    """A program's nodes and edges, indexed.

    Attributes:
        nodes: Each node, by its id.
        exits: The edges that leave each node, by its id.
    """

    def __init__(self, program: Program) -> None:
        self.nodes = {node.id: node for node in program.nodes}
        self.exits: dict[str, list[Edge]] = {node.id: [] for node in program.nodes}
        for edge in program.edges:
            self.exits[edge.source].append(edge)

    def after(self, node: Node, label: str | None = None) -> Node:
        """Follow a decision's answer, or another node's only edge."""
        return next(self.nodes[edge.target] for edge in self.exits[node.id] if label in (None, edge.label))

    def reachable(self) -> list[Node]:
        """Return Start, then each node that a run can come to."""
        found = [node for node in self.nodes.values() if node.kind == "start"]
        seen = {node.id for node in found}
        for node in found:
            for edge in self.exits[node.id]:
                if edge.target not in seen:
                    seen.add(edge.target)
                    found.append(self.nodes[edge.target])
        return found


def label_of(node: Node) -> str:
    """Return a node's text in a drawing."""
    text = node.prompt if node.kind == "decision" else node.purpose
    called = node.tool or node.program
    return f"{called}: {text}" if called and called != text else text


def error_at(program: Program, node: Node, cause: str) -> ProgramError:
    return ProgramError(cause, str(program.path or program.name), node.line)


def _check_graph(program: Program) -> None:
    graph = Graph(program)
    for kind in ("start", "end"):
        found = [node for node in program.nodes if node.kind == kind]
        if len(found) != 1:
            cause = f'A program needs one ({kind}:Control {{name:"{kind.title()}"}}), not {len(found)}.'
            raise ProgramError(cause, line=found[1].line if found else 1)
    for edge in program.edges:
        if graph.nodes[edge.target].kind == "start":
            raise ProgramError("No arrow may lead into Start.", line=edge.line)
        if graph.nodes[edge.source].kind == "end":
            raise ProgramError("No arrow may leave End.", line=edge.line)
    for node in graph.reachable():
        if node.kind != "end":
            _check_exits(node, graph.exits[node.id])


def _check_exits(node: Node, exits: Sequence[Edge]) -> None:
    if not exits:
        raise ProgramError(f"No arrow leaves ({node.id}).", line=node.line)
    labels: set[str] = set()
    for edge in exits:
        if node.kind != "decision" and (labels or edge.label.upper() != "NEXT"):
            cause = f"({node.id}) is not a Decision, so exactly one arrow leaves it, labelled NEXT."
            raise ProgramError(cause, line=edge.line)
        if edge.label in labels:
            raise ProgramError(f"Two arrows labelled {edge.label} leave ({node.id}).", line=edge.line)
        labels.add(edge.label)


def _node(declared: Declaration) -> Node:
    kind, id, line = declared.label.lower(), declared.variable, declared.line

    def text(*keys: str, needed: bool = False) -> str:
        """Return the first of these properties that is set: the dialects name them differently."""
        for key in keys:
            if isinstance(value := declared.properties.get(key), list):
                raise ProgramError(f"The {key} of ({id}) must be a text, not a list.", line=line)
            if value and value.strip():
                return str(value)
        if needed:
            raise ProgramError(f"({id}) needs a {keys[0]}.", line=line)
        return ""

    if kind not in _PROPERTIES:
        raise ProgramError(f"{declared.label} is not Control, Action, Decision or Program.", line=line)
    if kind == "control":
        kind = (text("name", "id") or id).strip().lower()
        if kind not in ("start", "end"):
            raise ProgramError(f"The Control node ({id}) must be named Start or End.", line=line)
        return Node(id=id, kind=kind, purpose=kind.title(), line=line)
    node = Node(id=id, kind=kind, purpose=text("purpose", "name", "id") or id, line=line)
    if kind == "program":
        callee = text("program", "name", needed=True).strip().removeprefix("program:").removesuffix(".cypher")
        return replace(node, program=unicodedata.normalize("NFC", callee.strip()))
    inputs = declared.properties.get("inputs") or declared.properties.get("var_in") or []
    node = replace(node, inputs=tuple(filter(None, inputs if isinstance(inputs, list) else [inputs])))
    if kind == "decision":
        return replace(node, prompt=text("question", "name", needed=True))
    disabled = text("disable_inference").strip().lower()
    if disabled not in ("", "true", "false"):
        raise ProgramError(f"The disable_inference of ({id}) must be true or false.", line=line)
    return replace(
        node,
        tool=text("tool", needed=True).strip(),
        prompt=text("prompt", "params"),
        literal=disabled == "true" or text("ranked_inferences") == "0",
        output=text("output", "var_out").strip(),
    )


def _ignored(declared: Declaration) -> list[str]:
    unknown = [key for key in declared.properties if key not in _PROPERTIES[declared.label.lower()]]
    if declared.properties.get("ranked_inferences") not in (None, "0", "1"):
        unknown.append("ranked_inferences")
    return [f"The {key} of ({declared.variable}) is ignored." for key in dict.fromkeys(unknown)]


def _escaped(text: str) -> str:
    """Write a label so that Mermaid reads no syntax, Markdown or HTML in it."""
    plain = one_line(printable(text))
    return re.sub(r"[^A-Za-z0-9 ,.?!'\x80-\U0010ffff]", lambda found: f"#{ord(found[0])};", plain)
