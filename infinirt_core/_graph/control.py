"""The kinds of node that are not one call of the backend."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from math import inf
from typing import Any

from infinirt_core._engine.driver import Driver
from infinirt_core._engine.lifetimes import Handle
from infinirt_core._engine.param import filled_in, params_in
from infinirt_core._engine.queue import Queue
from infinirt_core._engine.work import NO_PARAM, READ, ByteAccess, Work, keeping
from infinirt_core._graph.recording import Recording
from infinirt_core._memory.region import Region
from infinirt_core._transfer.route import Transfers
from infinirt_core.plugin.ops import EventOp, Op

_NATIVE_BODY_KINDS = {"kernel", "copy", "fill", "conditional"}


class EagerWork(Work):
    """Each replay calls `method(stream, *args)` on the launching thread, with values for the `Param`s."""

    kind = "eager"

    def __init__(self, label: str, method: Callable[..., object], args: tuple[Any, ...]) -> None:
        super().__init__(label, "it is an eager segment", _keeping_all(args), params_in(args))
        self.method = method
        self.args = args


class ConditionalWork(Work):
    """Runs `body` if the flag is set, and with `loops`, until it is not.

    `values` has a value or a `Param` for each parameter of the body. The node's `kind` is `"eager"` unless
    the device can do the test.
    """

    def __init__(self, flag: Region, body: Recording, loops: bool, values: Mapping[str, Any]) -> None:
        given = tuple(values.values())
        accesses = flag._access(READ, NO_PARAM), *map(keeping, body.owners), *_keeping_all(given)
        super().__init__("while" if loops else "if", "it is a conditional", accesses, params_in(given))
        self.flag, self.body, self.loops, self.values = flag, body, loops, values
        is_plain = not (values or body.unreadable_reason) and body.kinds <= _NATIVE_BODY_KINDS
        self.kind = "conditional" if is_plain and "conditionals" in body.context.native else "eager"

    def body_values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(self.values, filled_in(tuple(self.values.values()), values), strict=True))


class _AddedWork(Work):
    """A node that is made after its capture has ended."""

    # These hide the base's, which only a capture can set.
    file: str | None = None
    line: int = 0


class EventWork(_AddedWork):
    """Each replay records `handle`. `event` is the program's `Event`, unless the handle is our own."""

    kind = "event"

    def __init__(self, handle: Handle, event: Any = None, source: tuple[str, int] | None = None) -> None:
        super().__init__("event", "it is an event, which the program may wait for or time", ())
        self.handle, self.event = handle, event
        self.file, self.line = source or (None, 0)

    def op(self) -> Op:
        return EventOp(self.handle.value)

    def issue(self, driver: Driver, stream: int) -> int:
        return driver.record(self.handle.value, stream)

    def record_on(self, queue: Queue) -> None:
        """Record the event as a call of its own, which a capture may take."""
        if self.event is None:
            queue.mark(self.handle)
        else:
            self.event._record_if_open(queue)


class ForeignWork(_AddedWork):
    """Another library's node of a native graph. `early_reads` is as in `OperationSpan`."""

    kind = "foreign"
    early_reads: tuple[ByteAccess, ...] | None = None

    def __init__(
        self,
        op: Op,
        label: str,
        opaque: str = "it is another library's work",
        accesses: tuple[ByteAccess, ...] = (),
        source: tuple[str, int] | None = None,
    ) -> None:
        super().__init__(label, opaque, accesses)
        self._op = op
        self.file, self.line = source or (None, 0)

    def op(self) -> Op:
        return self._op


def events_in(recording: Recording) -> Iterator[Any]:
    """The program's events that a replay may record."""
    for work in recording.works:
        if isinstance(work, ConditionalWork):
            yield from events_in(work.body)
        elif isinstance(work, EventWork) and work.event is not None:
            yield work.event


def run_while_set(
    transfers: Transfers, queue: Queue, flag: Region, loops: bool, body: Callable[[], object]
) -> None:
    """A conditional that the launching thread tests."""
    seen = transfers.temporary(flag.nbytes, True)
    while True:
        transfers.copy(queue, seen, flag, False)
        queue.admit_wait("a wait")
        queue.wait(inf)
        if not any(seen._bytes()):
            return
        body()
        if not loops:
            return


def _keeping_all(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([keeping(each._allocation) for each in values if isinstance(each, Region)])
