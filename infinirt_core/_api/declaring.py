"""What the user says that a host function or another library's work reads and writes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from infinirt_core._engine.queue import Queue
from infinirt_core._engine.work import NO_PARAM, READ, WRITE, ByteAccess
from infinirt_core._memory.region import Region
from infinirt_core._transfer.route import Transfers


def declared_accesses(
    transfers: Transfers, as_operand: Callable[[object, str], Any], reads: Any, writes: Any
) -> tuple[ByteAccess, ...]:
    """Each of `reads` and `writes` is None, one array, or a list or tuple of them."""
    accesses, context = [], transfers.context
    for given, name, mode in ((reads, "reads", READ), (writes, "writes", WRITE)):
        for each in given if isinstance(given, (list, tuple)) else () if given is None else (given,):
            region = as_operand(each, f"each of `{name}`")
            if not isinstance(region, Region):
                region = transfers.arrays().span_of(region, False)
            region._admit(context.driver, mode == WRITE)
            accesses.append(region._access(mode, NO_PARAM))
    return tuple(accesses)


@contextmanager
def declared_block(queue: Queue, accesses: tuple[ByteAccess, ...]) -> Iterator[None]:
    capture: Any = queue.recorder
    if capture is not None:
        span = capture.begin_span(queue, accesses)
        yield
        capture.end_span(queue, span)
        return
    resources = [access.owner.use() for access in accesses if access.owner is not None]
    try:
        yield
    finally:  # The library's work holds them, as ours would.
        queue.begin_call(None)
        for resource in resources:
            queue.hold(resource)
        queue.end_call()
