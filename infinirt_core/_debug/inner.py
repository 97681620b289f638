"""Checks inside a kernel, on a backend that writes the kernel's code itself."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from typing import Any

from infinirt_core._engine.work import NO_PARAM, KernelWork
from infinirt_core._kernels.declarations import Access
from infinirt_core._transfer.route import Transfers


def with_inner_checks(transfers: Transfers, work: KernelWork) -> KernelWork:
    if not work.kernel._specializes:
        return work
    driver, op, ranges = transfers.context.driver, work.op(), list(_ranges(work))
    rows = [word for each in ranges for word in each or ()]
    words = array("q", [-1 if None in ranges else len(ranges), *rows]).tobytes()
    table = transfers.temporary(len(words), True)
    table._allocation.stay_put()
    table._bytes()[:] = words
    handle = driver.call("kernel_specialize", work.kernel._handle, op.block, op.cooperative, True)
    return work.checked(handle, table._access(0, NO_PARAM))


def _ranges(work: KernelWork) -> Iterator[tuple[int, int, int, int] | None]:
    """The rows of `kernel_specialize`'s table, and None for an address of unknown extent."""
    addresses = memoryview(work.op().arguments).cast("Q")
    reached = [access.owner for access in work.accesses if access.is_reach]
    views = {access.param: access for access in work.accesses}
    for index, parameter in enumerate(work.kernel._parameters):
        if not isinstance(parameter.declared, Access) or not addresses[index]:
            continue
        if (view := views.get(index)) is None:
            yield None
            continue
        low, high = view.low, view.high
        if not view.mode or (parameter.is_inferred and view.owner in reached):
            owner: Any = view.owner
            low, high = min(low, owner.address), max(high, owner.address + owner.nbytes)
        yield low, high, view.may_write(), index
