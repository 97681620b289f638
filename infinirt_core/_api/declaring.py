"""What the user says that a host function or another library's work reads and writes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from infinirt_core._engine.queue import Queue
from infinirt_core._engine.work import ByteAccess
from infinirt_core._memory.region import Region
from infinirt_core._transfer.route import Transfers
from infinirt_core.plugin.errors import StateError

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.work import NO_PARAM, READ, WRITE


def declared_accesses(
    transfers: Transfers, as_operand: Callable[[object, str], Any], reads: Any, writes: Any
) -> tuple[Any, ...]:
    """Each of `reads` and `writes` is None, one array, or a list or tuple of them."""
    accesses = []
    mode: cython.int
    for mode in range(READ, WRITE + 1):
        given = reads if mode == READ else writes
        if given is None:
            continue
        for each in given if isinstance(given, (list, tuple)) else (given,):
            if not isinstance(each, Region):
                each = as_operand(each, "each of `reads`" if mode == READ else "each of `writes`")
            region: Region = each if isinstance(each, Region) else transfers.arrays().span_of(each, False)
            region._admit(transfers.context.driver, mode == WRITE)
            accesses.append(region._access(mode, NO_PARAM))
    return tuple(accesses)


class DeclaredBlock:
    """What `Stream.declare` returns."""

    def __init__(self, queue: Queue, accesses: tuple[Any, ...]) -> None:
        self.queue = queue
        self.accesses = accesses
        self.capture: Any = None
        self.span: Any = None
        self.resources: list[Any] | None = None

    def __enter__(self) -> None:
        access: ByteAccess
        if self.capture is not None or self.resources is not None:
            raise StateError("this declared block is open already; call `declare` for each block")
        if (capture := self.queue.recorder) is None:
            self.resources = [access.owner.use() for access in self.accesses if access.owner is not None]
        else:
            self.span = capture.begin_span(self.queue, self.accesses)  # type: ignore[attr-defined]
            self.capture = capture

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        capture, resources = self.capture, self.resources
        self.capture = self.resources = None
        if resources is not None:  # The library's work holds them, as ours would.
            self.queue.begin_call(None)
            for resource in resources:
                self.queue.hold(resource)
            self.queue.end_call()
        elif kind is None:
            capture.end_span(self.queue, self.span)
