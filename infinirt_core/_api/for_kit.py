"""What the conformance kit needs of a device, and a program never does."""

from __future__ import annotations

from infinirt_core._api.device import Device
from infinirt_core.plugin.ops import Op


def issue_unseen(device: Device, op: Op, stream: int) -> None:
    """Queue an operation on a raw stream, as another library would."""
    device._driver.issue(op, stream)


def has_unverified_graphs(device: Device) -> bool:
    """Whether it has native graphs that are used only once a check has passed."""
    return device._has_unverified_graphs
