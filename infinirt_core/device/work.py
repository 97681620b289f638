"""One unit of work with what it touches and keeps alive, and the recorder that a capturing stream feeds."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn, Protocol

from infinirt_core.plugin.ops import Op

if TYPE_CHECKING:
    from infinirt_core.device.kernel import Kernel
    from infinirt_core.device.memory import Memory, Region
    from infinirt_core.device.queue import Queue
    from infinirt_core.device.resource import Owner, Resource
    from infinirt_core.device.stream import Stream

READ = 1
WRITE = 2
NO_PARAM = -1


class Touch(NamedTuple):
    """An access to the bytes from `low` up to `high`, through a kernel's parameter or `NO_PARAM`.

    A strided view touches only some of them: `layout` is its address, item size, shape and strides.
    """

    low: int
    high: int
    mode: int
    param: int = NO_PARAM
    layout: tuple[int, int, tuple[int, ...], tuple[int, ...]] | None = None


@dataclass(slots=True)
class EagerOp:
    """Work that no backend's graph holds: the launching thread does it, between the graph's segments."""

    kind: ClassVar[str] = "eager"


@dataclass(slots=True, eq=False)
class Work:
    """`opaque` says why its reach is unknown, and is empty when `touches` is all of it.

    Captured work that `op` does not describe in full has `again`, which makes its call anew on a stream,
    with values for the graph parameters in `params`. Those are by the argument's position.
    """

    op: Op | EagerOp
    label: str
    opaque: str = ""
    kernel: Kernel | None = None
    touches: list[Touch] = field(default_factory=list)
    owners: list[Owner] = field(default_factory=list)
    resources: list[Resource] = field(default_factory=list)
    again: Callable[[Stream, Mapping[str, Any]], None] | None = None
    params: Mapping[int, str] | None = None
    source: object = None

    def keep(self, owner: Owner) -> Work:
        self.resources.append(owner.use())
        self.owners.append(owner)
        return self

    def touch(self, region: Region, mode: int, param: int = NO_PARAM) -> Work:
        if region.nbytes:
            layout = None if region.is_contiguous else region._layout()
            self.touches.append(tuple.__new__(Touch, (region._low, region._high, mode, param, layout)))
        return self.keep(region._memory)


class Recorder(Protocol):
    """Takes a stream's work while it captures."""

    origin: Queue

    def add(self, queue: Queue, work: Work) -> None:
        """Record work."""

    def mark(self, queue: Queue, event: int) -> Mark:
        """Record an event."""

    def follow(self, queue: Queue, mark: Mark, event: int) -> None:
        """Make a stream wait for a recorded event, drawing it into the capture if it is outside."""

    def add_conditional(
        self, queue: Queue, flag: Region, body: Callable[[Stream], object], loops: bool
    ) -> None:
        """Record a body that runs if, or for as long as, the flag is set."""

    def allocated(self, memory: Memory) -> None:
        """Note memory that the capturing thread has allocated."""

    def take_turns(self, turnstiles: tuple[Any, ...]) -> None:
        """Make the graph's replays take turns with those of a graph that it includes."""

    def share_origin(self) -> None:
        """Make every stream of the capture, present and future, follow the origin's work so far."""

    def expose(self, queue: Queue) -> None:
        """Note that a stream's raw handle was taken."""

    def disown(self, owner: Owner) -> None:
        """Keep this memory as the graph's own temporary, whatever its owner does."""

    def uses(self, owner: Owner) -> bool:
        """Say whether recorded work uses it."""

    def is_active(self) -> bool:
        """Say whether the capture is still going on."""

    def is_on_this_thread(self) -> bool:
        """Say whether the calling thread began the capture."""

    def restricts_this_thread(self) -> bool:
        """Say whether the calling thread must keep to the capture's streams."""

    def forbid(self, action: str) -> NoReturn:
        """Spoil the capture, and raise."""


class Mark(Protocol):
    """The place in a capture where an event was recorded."""

    @property
    def recorder(self) -> Recorder: ...
