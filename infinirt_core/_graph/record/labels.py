"""Gives a capture's nodes the labels that were open when they were queued."""

from __future__ import annotations

from collections.abc import Sequence

from infinirt_core._graph.record.native import NativeCapture, Place, indices_at


def labels_of_nodes(
    changes: Sequence[tuple[Place, tuple[str, ...]]], count: int, native: NativeCapture | None
) -> list[tuple[str, ...]]:
    """Each node's labels. A change has the capture's last nodes at the time, and the labels from then on."""
    labels: list[tuple[str, ...]] = []
    current: tuple[str, ...] = ()
    for place, following in changes:
        labels += [current] * (max(indices_at(place, native), default=-1) + 1 - len(labels))
        current = following
    return labels + [current] * (count - len(labels))
