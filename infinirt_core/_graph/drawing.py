"""Pictures of a graph, as DOT and as SVG."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from infinirt_core._graph.nodes import printable, source_of
from infinirt_core._graph.passes.plan import Plan, PlannedStep

_COLOURS = {
    "kernel": "#dbeafe",
    "copy": "#dcfce7",
    "fill": "#dcfce7",
    "host": "#fef3c7",
    "event": "#fce7f3",
    "foreign": "#e5e7eb",
    "conditional": "#ede9fe",
    "eager": "#fef3c7",
}
_PLAIN, _CRITICAL = "#555555", "#dc2626"
_NOTEBOOK_STEPS = 600
_LONGEST_LINE = 48
_CHARACTER, _LINE, _GAP = 7, 15, 24


class Drawing:
    """A box for each step, with its name, labels and source line. A dashed arrow leads to an early launch.

    A profile's drawing has each node's time too, and the critical path in red. A notebook shows a drawing.
    It keeps the graph's memory alive.
    """

    def __init__(self, plan: Plan, microseconds: Sequence[float] = (), critical: Sequence[int] = ()) -> None:
        self._plan = plan
        self._steps = plan.steps
        self._microseconds = microseconds
        self._critical_nodes, self._critical_edges = set(critical), set(pairwise(critical))

    def dot(self) -> str:
        """Return it as text in Graphviz's DOT language."""
        numbers = {step: number for number, step in enumerate(self._steps)}
        lines = ["digraph {", '  node [shape=box, style="filled,rounded", fontname=monospace];']
        red = f'color="{_CRITICAL}", penwidth=2'
        for step, number in numbers.items():
            label = "\\n".join(map(_quote_dot, self._caption(step)))
            outline = f", {red}" if step.first in self._critical_nodes else ""
            fill = _COLOURS[self._plan.kind_of(step)]
            lines.append(f'  n{number} [label="{label}", fillcolor="{fill}"{outline}];')
            for earlier in step.after:
                style = " [style=dashed]" if step.early else ""
                if (earlier.first, step.first) in self._critical_edges:
                    style = f" [{red}]"
                lines.append(f"  n{numbers[earlier]} -> n{number}{style};")
        return "\n".join([*lines, "}", ""])

    def svg(self) -> str:
        """Return it as an SVG image, in which steps of one depth share a row. It needs no Graphviz."""
        return self._svg(self._steps)

    def _repr_svg_(self) -> str:
        return self._svg(self._steps[:_NOTEBOOK_STEPS])

    def _caption(self, step: PlannedStep) -> list[str]:
        nodes = [self._plan.works[index] for index in step.node_indices()]
        labels = Counter(node.label for node in nodes)
        title = ", ".join(f"{count} x {label}" if count > 1 else label for label, count in labels.items())
        source = next(filter(None, map(source_of, nodes)), None)
        place = f"{os.path.basename(source.file)}:{source.line}" if source else ""
        number = f"{step.first}: " if len(nodes) == 1 else ""
        lines = [printable(number + (title or self._plan.kind_of(step)))[:_LONGEST_LINE]]
        if (by_node := self._plan.recording.labels) is not None:
            paths = dict.fromkeys(" / ".join(by_node[index]) for index in step.node_indices())
            lines.append(printable(", ".join(filter(None, paths)))[:_LONGEST_LINE])
        lines.append(printable(place)[-_LONGEST_LINE:])
        if self._microseconds:
            lines.append(f"{self._microseconds[step.first]:.1f} µs")
        return lines

    def _svg(self, steps: Sequence[PlannedStep]) -> str:
        from html import escape

        captions = {step: self._caption(step) for step in steps}
        if left_out := len(self._steps) - len(steps):
            captions[steps[-1]] = [f"and {left_out + 1} more steps", "svg() draws them all"]
        width = _CHARACTER * max((len(line) for lines in captions.values() for line in lines), default=0) + 16
        height = _LINE * max(map(len, captions.values()), default=0) + 10
        columns: Counter[int] = Counter()
        centres = {}
        for step in steps:
            row = step.depth
            centres[step] = (_GAP + width) * columns[row] + _GAP + width // 2, (_GAP + height) * row + _GAP
            columns[row] += 1
        arrows, boxes = [], []
        for step, (x, y) in centres.items():
            dash = ' stroke-dasharray="4 3"' if step.early else ""
            for earlier in step.after:
                from_x, from_y = centres[earlier]
                stroke = _stroke((earlier.first, step.first) in self._critical_edges)
                arrows.append(
                    f'<path d="M{from_x} {from_y + height}L{x} {y}" {stroke} marker-end="url(#head)"{dash}/>'
                )
            boxes.append(
                f'<rect x="{x - width // 2}" y="{y}" width="{width}" height="{height}" rx="5" '
                f'fill="{_COLOURS[self._plan.kind_of(step)]}" {_stroke(step.first in self._critical_nodes)}/>'
            )
            for number, line in enumerate(captions[step], 1):
                boxes.append(f'<text x="{x}" y="{y + number * _LINE + 1}">{escape(line)}</text>')
        total_width = (_GAP + width) * max(columns.values(), default=0) + _GAP
        total_height = (_GAP + height) * len(columns) + _GAP
        opening = (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{total_width}" height="{total_height}" '
            'font-family="monospace" font-size="11" text-anchor="middle">'
            '<marker id="head" markerWidth="8" markerHeight="6" refX="8" refY="3" orient="auto" '
            f'markerUnits="userSpaceOnUse"><path d="M0 0L8 3L0 6z" fill="{_PLAIN}"/></marker>'
            '<rect width="100%" height="100%" fill="white"/>'
        )
        return "\n".join([opening, *arrows, *boxes, "</svg>", ""])


def _stroke(is_critical: bool) -> str:
    return f'stroke="{_CRITICAL}" stroke-width="2"' if is_critical else f'stroke="{_PLAIN}"'


def _quote_dot(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
