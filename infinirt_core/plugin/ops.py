"""Operations on raw handles, and the steps that a graph is built from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import ClassVar, TypeAlias

from infinirt_core.plugin.records import MemcpyKind

Dim3: TypeAlias = tuple[int, int, int]

# What every allocation is aligned to: the core's copy kernels move 16 bytes at a time.
ALIGNMENT = 16
SLOT_BYTES = 8
MAX_RANK = 16
GATHER_ROWS = 8


@dataclass(slots=True)
class KernelOp:
    """A kernel launch. `arguments` holds one little-endian slot of `SLOT_BYTES` for each parameter.

    `wide` holds the indices of the parameters that do not fit a slot. Their bytes follow the last parameter's
    slot, in order and in whole slots. Such a parameter's own slot holds the index of the first of those.
    """

    kind: ClassVar[str] = "kernel"
    kernel: int
    grid: Dim3
    block: Dim3
    shared: int
    arguments: bytes
    wide: bytes = b""
    cluster: Dim3 | None = None
    cooperative: bool = False

    def offsets(self) -> list[int]:
        """List where each parameter starts in `arguments`, with spare entries after the last."""
        offsets = list(range(0, len(self.arguments) + 1, SLOT_BYTES))
        for index in self.wide:
            offsets[index] = SLOT_BYTES * memoryview(self.arguments).cast("Q")[index]
        return offsets


@dataclass(slots=True)
class CopyOp:
    kind: ClassVar[str] = "copy"
    dst: int
    src: int
    nbytes: int
    direction: MemcpyKind


@dataclass(slots=True)
class FillOp:
    kind: ClassVar[str] = "fill"
    dst: int
    byte: int
    nbytes: int


@dataclass(slots=True)
class HostOp:
    """A call of the C function `void function(void* argument)`.

    With `is_declared`, the function waits only for the steps that it follows, so it may run beside others.
    """

    kind: ClassVar[str] = "host"
    function: int
    argument: int
    is_declared: bool = False


@dataclass(slots=True)
class EventOp:
    """A record of an event, as `event_record` at each launch. Only a plugin with `graph_events` gets one."""

    kind: ClassVar[str] = "event"
    event: int


@dataclass(slots=True)
class ForeignOp:
    """A node of a native graph that the core did not make and cannot describe."""

    kind: ClassVar[str] = "foreign"
    node: int
    label: str


@dataclass(slots=True)
class ConditionalOp:
    """Runs `body` if any of the `nbytes` at `flag` is not zero, and with `loops`, until none is."""

    kind: ClassVar[str] = "conditional"
    flag: int
    nbytes: int
    loops: bool
    body: list[Step]


Op: TypeAlias = KernelOp | CopyOp | FillOp | HostOp | EventOp | ForeignOp | ConditionalOp


@dataclass(slots=True, eq=False)
class Step:
    """An operation that runs once the steps in `after` are done. Lists of steps are in dependency order.

    `nodes` are the indices of the captured nodes that it stands for. An `early` step is a kernel that
    may start before the one kernel in `after` has finished, because it waits for that by itself.
    A `patchable` step is a kernel whose arguments will change between launches: see `graph_patches`.
    """

    op: Op
    after: list[Step] = field(default_factory=list)
    nodes: list[int] = field(default_factory=list)
    early: bool = False
    patchable: bool = False


@dataclass(frozen=True)
class GraphPass:
    """A plugin's rewrite. `run` returns the new steps, and a sentence for `Graph.explain`."""

    name: str
    run: Callable[[list[Step]], tuple[list[Step], str]]


@dataclass(frozen=True)
class NativeGraph:
    """Another library's graph, as the backend's own handle."""

    handle: int


class Wait(Enum):
    """Where a kernel variant waits for the kernel before it."""

    NEVER = "never"
    AT_ENTRY = "at entry"
    AS_PLACED = "as placed"
