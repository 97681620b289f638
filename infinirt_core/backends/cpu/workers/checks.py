"""Checking mode inside a kernel. Each check returns 0, or the status of a fault."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cython.cimports.libc.errno import EFAULT, errno
from cython.cimports.libc.stdio import snprintf
from cython.cimports.libc.string import memset

if TYPE_CHECKING:
    from cython.cimports.infinirt_core.backends.cpu.workers.checks import (
        FUTEX_CMP_REQUEUE_PRIVATE,
        FUTEX_OP_ADD,
        FUTEX_WAKE_OP_PRIVATE,
        KNOWN_PAGES,
        PAGE_BYTES,
        Checker,
        Range,
        Shadow,
        Visit,
    )
    from cython.cimports.infinirt_core.backends.cpu.workers.services import (
        MESSAGE_BYTES,
        Barriers,
        Message,
        fail,
    )
    from cython.cimports.infinirt_core.plugin._threads.posix import SYS_futex, syscall

    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    WRITES, ATOMIC, VOLATILE, IN_SHARED, CHECK_FAILED = 1, 2, 4, 8, -1


def checker_bytes(shared_bytes: int) -> int:
    return cython.sizeof(Checker) + shared_bytes * cython.sizeof(Shadow)


PARTIAL_BARRIER = cython.declare(cython.p_const_char, b" has a barrier that only part of the block reaches")


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _begin(
    checker: cython.pointer[Checker],
    geometry: cython.p_uint,
    block: cython.size_t,
    barriers: cython.pointer[Barriers],
    shared: cython.size_t,
    shared_bytes: cython.size_t,
    frames: cython.size_t,
    frame_bytes: cython.size_t,
    slots: cython.size_t,
    slot_bytes: cython.size_t,
    variables: cython.pointer[cython.size_t],
    variable_count: cython.size_t,
    ranges: cython.p_longlong,
) -> cython.void:
    memset(checker, 0, cython.sizeof(Checker) + shared_bytes * cython.sizeof(Shadow))
    checker.geometry, checker.block, checker.barriers = geometry, block, barriers
    checker.shared, checker.shared_bytes = shared, shared_bytes
    checker.frames, checker.frame_bytes, checker.slots, checker.slot_bytes = (
        frames,
        frame_bytes,
        slots,
        slot_bytes,
    )
    checker.variables, checker.variable_count, checker.ranges = variables, variable_count, ranges


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _report(
    checker: cython.pointer[Checker],
    site: cython.p_const_char,
    message: cython.p_const_char,
    thread: cython.size_t,
) -> cython.int:
    status: cython.int = fail(CHECK_FAILED, site, message, checker.geometry, checker.block, thread)
    return status


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _is_within(
    address: cython.size_t, size: cython.size_t, low: cython.size_t, length: cython.size_t
) -> cython.bint:
    return size <= length and address - low <= length - size


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
@cython.cdivision(True)
def _access(
    checker: cython.pointer[Checker],
    site: cython.p_const_char,
    warp: cython.size_t,
    lanes: cython.uint,
    addresses: cython.pointer[cython.size_t],
    values: cython.p_char,
    size: cython.size_t,
    kind: cython.size_t,
) -> cython.int:
    message = cython.declare(Message)
    lane: cython.size_t
    for lane in range(32):
        if not lanes >> lane & 1:
            continue
        address: cython.size_t = addresses[lane]
        is_fault: cython.bint = True
        if address % size:
            snprintf(message, MESSAGE_BYTES, " uses an address that is not aligned to its %zu bytes", size)
        elif _is_within(address, size, checker.shared, checker.shared_bytes):
            data: cython.p_char = values + lane * size if values != cython.NULL else values
            is_fault = _races(checker, site, 32 * warp + lane, address, data, size, kind, message)
        elif kind & IN_SHARED:
            snprintf(
                message, MESSAGE_BYTES, " %s outside shared memory, at byte %lld of %zu", _verb(kind),
                cython.cast(cython.longlong, address - checker.shared), checker.shared_bytes,
            )  # fmt: skip
        else:
            is_fault = not _is_own(checker, address, size) and _strays(checker, address, size, kind, message)
        if is_fault:
            return _report(checker, site, message, 32 * warp + lane)
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _verb(kind: cython.size_t) -> cython.p_const_char:
    if kind & WRITES:
        return "writes"
    return "reads"


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _is_own(checker: cython.pointer[Checker], address: cython.size_t, size: cython.size_t) -> cython.bint:
    index: cython.size_t
    for index in range(checker.variable_count):
        if _is_within(address, size, checker.variables[2 * index], checker.variables[2 * index + 1]):
            return True
    return _is_within(address, size, checker.frames, checker.frame_bytes) or _is_within(
        address, size, checker.slots, checker.slot_bytes
    )


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _is_mapped(
    checker: cython.pointer[Checker], address: cython.size_t, writes: cython.size_t
) -> cython.bint:
    """Whether the process may make the access. A futex call can try it, and fails where it would crash.

    One compares a word, and the other adds zero to it atomically. A thread that waits there looks again.
    """
    page: cython.size_t = address // PAGE_BYTES
    known: cython.pointer[cython.size_t] = checker.known_pages[writes] + page % KNOWN_PAGES
    if known[0] == page:
        return True
    own: cython.int = 0
    word: cython.size_t = address - address % 4
    outcome: cython.longlong = (
        syscall(
            SYS_futex, cython.address(own), FUTEX_WAKE_OP_PRIVATE, 0, cython.NULL, word, FUTEX_OP_ADD << 28
        )
        if writes
        else syscall(SYS_futex, word, FUTEX_CMP_REQUEUE_PRIVATE, 0, cython.NULL, cython.address(own), 0)
    )
    if outcome < 0 and errno == EFAULT:
        return False
    known[0] = page
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _strays(
    checker: cython.pointer[Checker],
    address: cython.size_t,
    size: cython.size_t,
    kind: cython.size_t,
    message: cython.p_char,
) -> cython.bint:
    if address < PAGE_BYTES:
        snprintf(message, MESSAGE_BYTES, " %s through a null pointer", _verb(kind))
        return True
    if checker.ranges == cython.NULL or checker.ranges[0] < 0:
        if _is_mapped(checker, address, kind & WRITES):
            return False
        snprintf(message, MESSAGE_BYTES, " %s through a wild pointer, %#zx", _verb(kind), address)
        return True
    nearest: cython.pointer[Range] = cython.NULL
    least: cython.size_t = 0
    index: cython.longlong
    for index in range(checker.ranges[0]):
        each: cython.pointer[Range] = cython.cast(cython.pointer[Range], checker.ranges + 1) + index
        distance: cython.size_t = (
            each.low - address if address < each.low else max(address + size, each.high) - each.high
        )
        if not distance and (each.may_write or not kind & WRITES):
            return False
        if nearest == cython.NULL or distance < least:
            nearest, least = each, distance
    if nearest == cython.NULL:
        snprintf(message, MESSAGE_BYTES, " %s memory that it was not given", _verb(kind))
    elif not least:
        snprintf(message, MESSAGE_BYTES, " writes to argument %zu, which is declared In", nearest.param)
    else:
        snprintf(
            message, MESSAGE_BYTES, " %s outside argument %zu, at byte %lld of the %zu that it may use",
            _verb(kind), nearest.param,
            cython.cast(cython.longlong, address - nearest.low), nearest.high - nearest.low,
        )  # fmt: skip
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _is_unordered(earlier: cython.pointer[Visit], later: cython.pointer[Visit]) -> cython.bint:
    if earlier.epoch != later.epoch or earlier.thread == later.thread:
        return False
    if earlier.kind & (ATOMIC | VOLATILE) and later.kind & (ATOMIC | VOLATILE):
        return False
    return bool(earlier.thread >> 5 != later.thread >> 5 or earlier.warp_epoch == later.warp_epoch)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _races(
    checker: cython.pointer[Checker],
    site: cython.p_const_char,
    thread: cython.size_t,
    address: cython.size_t,
    data: cython.p_char,
    size: cython.size_t,
    kind: cython.size_t,
    message: cython.p_char,
) -> cython.bint:
    """Threads that store the same value in one place do not race."""
    visit = cython.declare(Visit)
    visit.site, visit.thread, visit.kind = site, thread, kind
    visit.epoch, visit.warp_epoch = (
        1 + checker.barriers.releases + checker.fences,
        checker.warp_epochs[thread >> 5],
    )
    index: cython.size_t
    for index in range(size):
        shadow: cython.pointer[Shadow] = cython.cast(cython.pointer[Shadow], checker + 1) + (
            address - checker.shared + index
        )
        visit.value = data[index] if data != cython.NULL else 0
        is_repeated: cython.bint = (
            data != cython.NULL and not shadow.write.kind & ATOMIC and shadow.write.value == visit.value
        )
        rival: cython.pointer[Visit] = cython.NULL
        if not is_repeated and _is_unordered(cython.address(shadow.write), cython.address(visit)):
            rival = cython.address(shadow.write)
        elif kind & WRITES and _is_unordered(cython.address(shadow.read), cython.address(visit)):
            rival = cython.address(shadow.read)
        elif kind & WRITES and _is_unordered(cython.address(shadow.other_read), cython.address(visit)):
            rival = cython.address(shadow.other_read)
        if rival != cython.NULL:
            snprintf(
                message, MESSAGE_BYTES,
                " has a race: it %s byte %zu of shared memory, which thread %d %s (%.300s) with no barrier",
                _verb(kind), address - checker.shared + index, rival.thread, _verb(rival.kind), rival.site,
            )  # fmt: skip
            return True
        if kind & WRITES:
            shadow.write = visit
            continue
        has_other_warp: cython.bint = (
            shadow.other_read.epoch == visit.epoch and shadow.other_read.thread >> 5 != thread >> 5
        )
        if shadow.read.thread != thread and not has_other_warp:
            shadow.other_read = shadow.read
        shadow.read = visit
    return False


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _synchronize(
    checker: cython.pointer[Checker],
    site: cython.p_const_char,
    warp: cython.size_t,
    lanes: cython.uint,
    is_of_warp: cython.size_t,
) -> cython.int:
    """A fence or a lock may order any two threads, so it counts as ordering all."""
    if is_of_warp:
        checker.warp_epochs[warp] += 1
    else:
        checker.fences += 1
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _barrier(
    checker: cython.pointer[Checker], site: cython.p_const_char, warp: cython.size_t, lanes: cython.uint
) -> cython.int:
    thread: cython.size_t
    for thread in range(32 * warp, 32 * warp + 32):
        if lanes >> (thread & 31) & 1:
            checker.counts[thread] += 1
            if checker.counts[thread] > checker.foremost:
                checker.foremost, checker.foremost_site = checker.counts[thread], site
            if checker.finished and checker.counts[thread] >= checker.finished:
                return _report(checker, site, PARTIAL_BARRIER, thread)
            if checker.counts[thread] != checker.foremost or site != checker.foremost_site:
                return _report(checker, checker.foremost_site, PARTIAL_BARRIER, thread)
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _join(
    checker: cython.pointer[Checker], site: cython.p_const_char, warp: cython.size_t, lanes: cython.uint
) -> cython.int:
    """Check that lanes which go on to the work after the last barrier have passed every barrier."""
    thread: cython.size_t
    for thread in range(32 * warp, 32 * warp + 32):
        if lanes >> (thread & 31) & 1:
            if checker.counts[thread] != checker.foremost:
                return _report(checker, checker.foremost_site, PARTIAL_BARRIER, thread)
            checker.finished = checker.foremost + 1
    return 0


SYMBOLS = {
    "check_begin": cython.cast(cython.size_t, _begin),
    "check_access": cython.cast(cython.size_t, _access),
    "check_synchronize": cython.cast(cython.size_t, _synchronize),
    "check_barrier": cython.cast(cython.size_t, _barrier),
    "check_join": cython.cast(cython.size_t, _join),
}
