"""Placing a program's nodes in a column, with its edges beside them, for an SVG."""

import textwrap
from dataclasses import dataclass

from agency.systems import Node, Program
from agency.systems.programs.program import Graph, label_of

_WIDTH, _HEIGHT, _ROW = 220, 46, 80
_LANE = 22  # How much further out an edge runs for each node that it passes.


@dataclass(frozen=True)
class Box:
    node: Node
    y: int
    lines: list[str]


@dataclass(frozen=True)
class Arrow:
    path: str
    label: str
    x: float
    y: float
    anchor: str


@dataclass(frozen=True)
class Layout:
    boxes: list[Box]
    arrows: list[Arrow]
    view_box: str
    width: int = _WIDTH
    height: int = _HEIGHT


def layout(program: Program) -> Layout:
    graph = Graph(program)
    nodes = sorted(graph.reachable(), key=lambda node: node.kind == "end")
    rows = {node.id: row for row, node in enumerate(nodes)}
    labels: dict[tuple[int, int], list[str]] = {}  # Several answers may lead to one node.
    for node in nodes:
        for edge in graph.exits[node.id]:
            label = edge.label if node.kind == "decision" else ""
            labels.setdefault((rows[node.id], rows[edge.target]), []).append(label)
    arrows = [_arrow(source, target, ", ".join(names)) for (source, target), names in labels.items()]
    margin = max(abs(arrow.x - _WIDTH / 2) + 8 * len(arrow.label) for arrow in arrows) - _WIDTH / 2
    margin = max(margin, 0) + 8
    view_box = f"{-margin} -4 {_WIDTH + 2 * margin} {len(nodes) * _ROW - _ROW + _HEIGHT + 8}"
    return Layout([Box(node, rows[node.id] * _ROW, _lines(node)) for node in nodes], arrows, view_box)


def _lines(node: Node) -> list[str]:
    return textwrap.wrap(label_of(node), 27, max_lines=2, placeholder="…")


def _arrow(source: int, target: int, label: str) -> Arrow:
    """An edge to the next row goes straight down. Others go down on the right, or up on the left."""
    if target == source + 1:
        x, top, bottom = _WIDTH / 2, source * _ROW + _HEIGHT, target * _ROW
        return Arrow(f"M{x} {top} V{bottom}", label, x + 6, (top + bottom) / 2, "start")
    reach = _LANE * min(abs(target - source) + 1, 6)
    side, out = (_WIDTH, _WIDTH + reach) if target > source else (0, -reach)
    start, end = source * _ROW + _HEIGHT / 2 + 8, target * _ROW + _HEIGHT / 2 - 8
    path = f"M{side} {start} C{out} {start} {out} {end} {side} {end}"
    x = side + (out - side) * 0.75  # The outermost point of the curve.
    return Arrow(path, label, x + 4 if side else x - 4, (start + end) / 2, "start" if side else "end")
