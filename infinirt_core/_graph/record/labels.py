"""Gives a capture's nodes the labels that were open when they were queued."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from infinirt_core._graph.record.native import Place


def labels_of_nodes(
    changes: Sequence[tuple[Place, tuple[str, ...]]], count: int, indices_at: Callable[[Place], Sequence[int]]
) -> list[tuple[str, ...]]:
    """Each change has the capture's last nodes at the time, and the labels from then on."""
    labels: list[tuple[str, ...]] = []
    current: tuple[str, ...] = ()
    for place, following in changes:
        labels += [current] * (max(indices_at(place), default=-1) + 1 - len(labels))
        current = following
    return labels + [current] * (count - len(labels))
