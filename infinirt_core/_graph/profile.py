"""The times of a graph's nodes, and the longest path through them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from infinirt_core._engine.checks import as_int
from infinirt_core._graph.drawing import Drawing
from infinirt_core._graph.nodes import Node, printable
from infinirt_core._graph.passes import dependencies, prune
from infinirt_core._graph.passes.plan import Plan
from infinirt_core._graph.recording import Recording
from infinirt_core.plugin.errors import ArgumentError

# For each way to group a table's rows, the rows that a node counts in.
_GROUPS: dict[str, Callable[[Node], list[str]]] = {
    "node": lambda node: [repr(node)],
    "name": lambda node: [node.label],
    "label": lambda node: (
        [" / ".join(node.labels[: depth + 1]) for depth in range(len(node.labels))] or ["(no label)"]
    ),
}


class Profile:
    """What `Graph.profile` found. It prints as a table, and keeps the graph's memory alive.

    `microseconds` has the time of each of `nodes`, as captured, less what a timing event itself takes.
    `critical_path` has the slowest chain of nodes that must wait for each other. `runs` is how many replays
    each time is the median of. `replay_microseconds` is the time of an ordinary launch, or None if the graph
    could be run only once.
    """

    def __init__(
        self,
        recording: Recording,
        microseconds: Sequence[float],
        runs: int,
        replay_microseconds: float | None,
        why_once: str,
    ) -> None:
        self.nodes = tuple(Node(recording, index) for index in range(len(recording.works)))
        self.microseconds = tuple(microseconds)
        self.runs = runs
        self.replay_microseconds = replay_microseconds
        self._why_once = why_once
        self._plan = Plan(recording)
        dependencies.run(self._plan)
        prune.run(self._plan)
        self.critical_path = tuple(self.nodes[index] for index in self._slowest_chain())

    def table(self, by: str = "node", rows: int | None = 20) -> str:
        """Return a summary and the `rows` slowest rows, or with None all of them.

        `by` gives a row to each `"node"`, to each `"name"` of a kernel or operation, or to each `"label"`.
        Any other raises `ArgumentError`.
        """
        if (rows_of := _GROUPS.get(str(by).strip().lower())) is None:
            raise ArgumentError(f"a profile cannot be grouped by {by!r}; use one of {', '.join(_GROUPS)}")
        groups: dict[str, list[int]] = {}
        for node in self.nodes:
            for name in rows_of(node):
                groups.setdefault(name, []).append(node.index)
        ranked = sorted(groups.items(), key=lambda group: -self._sum(group[1]))
        shown = ranked if rows is None else ranked[: as_int(rows, "rows", 0, 1 << 62)]
        total, critical = sum(self.microseconds) or 1, {node.index for node in self.critical_path}
        lines = [*self._summary(), f"{'µs':>10}  share  nodes  critical"]
        for name, indices in shown:
            time, on_path = self._sum(indices), len(critical.intersection(indices)) or ""
            lines.append(
                f"{time:10.1f}  {time / total:5.0%}  {len(indices):5}  {on_path:8}  {printable(name)}"
            )
        if len(shown) < len(ranked):
            lines.append(f"and {len(ranked) - len(shown)} more rows")
        return "\n".join(lines)

    def draw(self) -> Drawing:
        """Return a drawing of the nodes' true dependencies, with their times and the critical path in red."""
        return Drawing(self._plan, self.microseconds, [node.index for node in self.critical_path])

    def __repr__(self) -> str:
        return self.table()

    def _sum(self, indices: Sequence[int]) -> float:
        return sum(self.microseconds[index] for index in indices)

    def _summary(self) -> list[str]:
        plan, path = self._plan, [node.index for node in self.critical_path]
        how = f"timed once, since {self._why_once}" if self._why_once else f"median of {self.runs} runs"
        replay = self.replay_microseconds
        return [
            f"{plan.recording.name} on {plan.context.driver.name}, {printable(how)}",
            f"{len(self.nodes)} nodes take {sum(self.microseconds):.1f} µs one after another, and the "
            f"{len(path)} on the critical path {self._sum(path):.1f}"
            + ("" if replay is None else f"; an ordinary replay takes {replay:.1f}"),
        ]

    def _slowest_chain(self) -> list[int]:
        # For each node, the time and the length of the slowest chain that ends with it, and its node before.
        ends: list[tuple[float, int]] = []
        previous: list[int | None] = []
        for step, time in zip(self._plan.steps, self.microseconds, strict=True):
            before = max((earlier.first for earlier in step.after), key=ends.__getitem__, default=None)
            elapsed, length = (0.0, 0) if before is None else ends[before]
            ends.append((elapsed + time, length + 1))
            previous.append(before)
        chain, index = [], max(range(len(ends)), key=ends.__getitem__, default=None)
        while index is not None:
            chain.append(index)
            index = previous[index]
        return chain[::-1]
