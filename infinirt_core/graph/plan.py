"""A graph on its way through the passes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING, Any

from infinirt_core.device.host_call import has_host_functions
from infinirt_core.device.upkeep import await_all
from infinirt_core.plugin.errors import UnsupportedError, WaitTimeoutError
from infinirt_core.plugin.ops import Step, Wait
from infinirt_core.plugin.records import KernelVariant

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
    from infinirt_core.device.buffer import Buffer
    from infinirt_core.device.work import Work
    from infinirt_core.graph.nodes import Node, Recording
else:
    import cython

_TABLE_BLOCK = 64 << 10
_BLOCKERS_SHOWN = 5
_PATIENCE_SECONDS = 1


def as_captured(nodes: Sequence[Node]) -> list[Step]:
    return link(nodes, [node.after for node in nodes])


def link(nodes: Sequence[Node], edges: Iterable[Iterable[int]]) -> list[Step]:
    """One step a node, each after the nodes that `edges` gives for it."""
    steps: list[Step] = []
    for node, after in zip(nodes, edges, strict=True):
        work: Any = node.work
        steps.append(Step(work.op, [steps[index] for index in after], [node.index], False, bool(work.params)))
    return steps


def depths(steps: Sequence[Step]) -> dict[Step, int]:
    """The longest path to each step. Steps of one depth are independent of each other."""
    found: dict[Step, int] = {}
    for step in steps:
        depth: cython.Py_ssize_t = 0
        for earlier in step.after:
            depth = max(depth, cython.cast(cython.Py_ssize_t, found[earlier]) + 1)
        found[step] = depth
    return found


class Plan:
    """The steps so far, the device tables that they use, and what each pass has to say."""

    def __init__(self, recording: Recording) -> None:
        self.driver = recording.driver
        self.nodes = recording.nodes
        self.steps: list[Step] = []
        self._depths: dict[Step, int] | None = None
        self.notes: dict[str, list[str]] = {}
        self.tables: list[tuple[Buffer, bytearray]] = []
        # The kernel that a step's own was built from, and whether by merging.
        self.kernels: dict[Step, tuple[int, bool]] = {}
        self._variants: dict[tuple[int, bool, int], KernelVariant | str] = {}

    def depths(self) -> dict[Step, int]:
        """Call `reordered` after a change to the steps or their edges."""
        if self._depths is None:
            self._depths = depths(self.steps)
        return self._depths

    def reordered(self) -> None:
        self._depths = None

    def is_one_chain(self) -> bool:
        return not self.steps or self.depths()[self.steps[-1]] == len(self.steps) - 1

    def work(self, step: Step) -> Work:
        return self.nodes[step.nodes[0]].work

    def note(self, name: str, text: str, blockers: Sequence[tuple[int, str]] = ()) -> None:
        """Say what a pass did, and for some nodes by index, why it did no more."""
        lines = self.notes.setdefault(name, [])
        lines.append(text)
        lines += [f"{self.nodes[index]} {reason}" for index, reason in blockers[:_BLOCKERS_SHOWN]]
        if len(blockers) > _BLOCKERS_SHOWN:
            lines.append(f"and {len(blockers) - _BLOCKERS_SHOWN} more nodes")

    @cached_property
    def can_load_code(self) -> bool:
        """Drivers load code only on an idle device, and a host function may be waiting for this thread."""
        if has_host_functions(self.driver):
            try:
                await_all(self.driver, monotonic() + _PATIENCE_SECONDS)
            except WaitTimeoutError:
                return False
        return True

    def variant(self, kernel: int, merged: bool, wait: Wait) -> KernelVariant | str:
        """The backend's variant of a kernel, or the reason that there is none."""
        key = kernel, merged, id(wait)
        if key not in self._variants:
            try:
                if not self.can_load_code:
                    raise UnsupportedError(
                        "loading its variant would have waited for a pending host function"
                    )
                self._variants[key] = self.driver.call("kernel_variant", kernel, merged, wait)
            except UnsupportedError as error:
                self._variants[key] = str(error)
        return self._variants[key]

    def add_table(self, rows: bytes) -> bytes:
        """Reserve device memory for `rows`, and return its address as a kernel's argument slot."""
        if not self.tables or len(self.tables[-1][1]) + len(rows) > self.tables[-1][0].nbytes:
            self.tables.append((self.driver.device.alloc(max(len(rows), _TABLE_BLOCK)), bytearray()))
        buffer, contents = self.tables[-1]
        address = buffer._address + len(contents)
        contents += rows + bytes(-len(rows) % 32)
        return address.to_bytes(8, "little")

    def upload_tables(self) -> None:
        for buffer, contents in self.tables:
            from infinirt_core.device.host_arrays import host_array

            self.driver.device._transfers.write_now(
                buffer[: len(contents)], host_array(contents, "table", False)
            )
