"""What compiled kernels call: scratch memory, barriers, printing and the reporting of faults."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cython.cimports.infinirt_core.plugin._threads.posix import (
    IN_ORDER,
    atomic_add,
    pthread_getspecific,
    pthread_key_create,
    pthread_key_t,
    pthread_setspecific,
)
from cython.cimports.infinirt_core.plugin._threads.threads import now
from cython.cimports.libc.stdio import fflush, fwrite, printf, snprintf, stdout
from cython.cimports.libc.stdlib import calloc, free, malloc
from cython.cimports.libc.string import strchr, strcspn, strlen
from cython.cimports.posix.mman import (
    MAP_ANONYMOUS,
    MAP_FAILED,
    MAP_PRIVATE,
    PROT_READ,
    PROT_WRITE,
    mmap,
    munmap,
)
from cython.cimports.posix.stdio import flockfile, funlockfile

if TYPE_CHECKING:
    from cython.cimports.infinirt_core.backends.cpu.workers.services import (
        FAULT_COUNT,
        MESSAGE_BYTES,
        Barriers,
        Fault,
        Faults,
        Message,
        Scratch,
    )

    from infinirt_core import cython_types as cython
else:
    import cython

BARRIERS_BYTES = cython.sizeof(Barriers)
# A kernel's status is a ticket for one of the latest faults, counted from here.
FIRST_FAULT = cython.declare(cython.size_t, 1 << 16)
# A thread keeps this much scratch memory, at most, when a launch needs less.
KEPT_SCRATCH = cython.declare(cython.size_t, 32 << 20)
# An mbarrier's word holds the arrivals that it awaits, those that a phase takes, and the phase.
COUNT_BITS = cython.declare(cython.size_t, 24)

_faults = cython.declare(Faults)
_fault_count = cython.declare(cython.size_t, 0)
_scratch_key = cython.declare(pthread_key_t)
pthread_key_create(cython.address(_scratch_key), cython.NULL)


@cython.cdivision(True)
def fail(
    code: cython.int,
    what: cython.p_const_char,
    detail: cython.p_const_char,
    geometry: cython.p_uint,
    block: cython.size_t,
    thread: cython.size_t,
) -> cython.int:
    """Keep a fault's message, and return the status that stands for it."""
    status: cython.size_t = FIRST_FAULT + atomic_add(cython.address(_fault_count), 1, IN_ORDER) % (1 << 30)
    fault: cython.pointer[Fault] = cython.address(_faults[status % FAULT_COUNT])
    fault.status, fault.code = status, code
    snprintf(
        fault.message, MESSAGE_BYTES, "%.400s%.500s, in block (%zu, %zu, %zu), thread (%zu, %zu, %zu)",
        what, detail,
        block % geometry[0], block // geometry[0] % geometry[1], block // geometry[0] // geometry[1],
        thread % geometry[3], thread // geometry[3] % geometry[4], thread // geometry[3] // geometry[4],
    )  # fmt: skip
    return cython.cast(cython.int, status)


def fault_of(status: cython.size_t) -> tuple[int, str] | None:
    """The code and the message that a status stands for, unless later faults have taken their place."""
    fault: cython.pointer[Fault] = cython.address(_faults[status % FAULT_COUNT])
    if fault.status != status:
        return None
    return fault.code, fault.message[: strlen(fault.message)].decode("utf-8", "replace")


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _scratch(size: cython.size_t) -> cython.p_void:
    """Return memory that is this thread's until its next call. Workers never end, so it is never freed."""
    own: cython.pointer[Scratch] = cython.cast(cython.pointer[Scratch], pthread_getspecific(_scratch_key))
    if own == cython.NULL:
        own = cython.cast(cython.pointer[Scratch], calloc(1, cython.sizeof(Scratch)))
        if own == cython.NULL or pthread_setspecific(_scratch_key, own):
            return cython.NULL
    if size > own.size or own.size > max(2 * size, KEPT_SCRATCH):
        if own.size:
            munmap(own.memory, own.size)
        own.memory = mmap(cython.NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
        own.size = 0 if own.memory == MAP_FAILED else size
    return own.memory if own.size else cython.NULL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _progress(barriers: cython.pointer[Barriers]) -> cython.void:
    barriers.stalls = 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _open_if_full(barriers: cython.pointer[Barriers], number: cython.uint) -> cython.void:
    if barriers.arrived[number] and barriers.arrived[number] >= (barriers.expected[number] or barriers.live):
        barriers.arrived[number] = barriers.stalls = 0
        barriers.generation[number] += 1
        barriers.releases += 1


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _arrive(barriers: cython.pointer[Barriers], number: cython.uint, threads: cython.uint) -> cython.uint:
    """Count a warp in, and return its ticket. With no `threads`, the barrier awaits all live warps."""
    ticket: cython.uint = barriers.generation[number]
    barriers.arrived[number] += 1
    barriers.expected[number], barriers.stalls = threads + 31 >> 5, 0
    _open_if_full(barriers, number)
    return ticket


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _passed(barriers: cython.pointer[Barriers], number: cython.uint, ticket: cython.uint) -> cython.int:
    """Return 1 if the barrier has opened, 0 if it has not, and -1 if no warp is left that could open it."""
    _open_if_full(barriers, number)
    if barriers.generation[number] != ticket:
        return 1
    barriers.stalls += 1
    return -1 if barriers.stalls > 2 * barriers.live else 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _mbarrier_init(word: cython.p_ulonglong, count: cython.size_t) -> cython.size_t:
    word[0] = count << COUNT_BITS | count
    return 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _mbarrier_arrive(word: cython.p_ulonglong, count: cython.size_t) -> cython.size_t:
    state: cython.size_t = word[0]
    field: cython.size_t = (1 << COUNT_BITS) - 1
    word[0] -= count
    if not word[0] & field:
        word[0] = (word[0] | word[0] >> COUNT_BITS & field) ^ cython.cast(cython.size_t, 1) << 63
    return state


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _mbarrier_arrive_drop(word: cython.p_ulonglong, count: cython.size_t) -> cython.size_t:
    word[0] -= count << COUNT_BITS
    return _mbarrier_arrive(word, count)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _mbarrier_passed(word: cython.p_ulonglong, parity: cython.size_t) -> cython.size_t:
    has_passed: cython.size_t = word[0] >> 63 != parity & 1
    return has_passed


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _print(text: cython.p_char, values: cython.p_char) -> cython.size_t:
    """CUDA's `vprintf`, whose values lie in a buffer, each aligned to its size. Return their count."""
    count: cython.size_t = 0
    place: cython.size_t = 0
    flockfile(stdout)
    while text[0]:
        length: cython.size_t = strcspn(text, "%")
        if length:
            fwrite(text, 1, length, stdout)
        else:
            length = strcspn(text + 1, "%diouxXeEfFgGaAcspn") + 1
            length += text[length] != 0
            count += _print_one(text, length, values, cython.address(place))
        text += length
    fflush(stdout)
    funlockfile(stdout)
    return count


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _print_one(
    text: cython.p_char, length: cython.size_t, values: cython.p_char, place: cython.pointer[cython.size_t]
) -> cython.size_t:
    """Print one conversion, and move `place` past its values. Return 1 if it had any."""
    spec = cython.declare(Message)
    letter: cython.char = text[length - 1]
    if letter == ord("%") or letter == ord("n") or values == cython.NULL or length > 64:
        fwrite(text, 1, 1 if letter == ord("%") else length, stdout)
        return 0
    used: cython.size_t = 0
    index: cython.size_t
    for index in range(length):
        if text[index] == b"*":
            used += snprintf(spec + used, 16, "%d", cython.cast(cython.p_int, values + place[0])[0])
            place[0] += 4
        elif text[index] != b"L":
            spec[used] = text[index]
            used += 1
    spec[used] = 0
    is_float: cython.bint = strchr("eEfFgGaA", letter) != cython.NULL
    if not is_float and strcspn(spec, "lzjtsp") == used:
        printf(spec, cython.cast(cython.p_int, values + place[0])[0])
        place[0] += 4
        return 1
    place[0] = (place[0] + 7 & -8) + 8
    if is_float:
        printf(spec, cython.cast(cython.p_double, values + place[0] - 8)[0])
    else:
        printf(spec, cython.cast(cython.p_ulonglong, values + place[0] - 8)[0])
    return 1


SYMBOLS = {
    "fail": cython.cast(cython.size_t, fail),
    "scratch": cython.cast(cython.size_t, _scratch),
    "now": cython.cast(cython.size_t, now),
    "barriers_progress": cython.cast(cython.size_t, _progress),
    "barrier_arrive": cython.cast(cython.size_t, _arrive),
    "barrier_passed": cython.cast(cython.size_t, _passed),
    "mbarrier_init": cython.cast(cython.size_t, _mbarrier_init),
    "mbarrier_arrive": cython.cast(cython.size_t, _mbarrier_arrive),
    "mbarrier_arrive_drop": cython.cast(cython.size_t, _mbarrier_arrive_drop),
    "mbarrier_passed": cython.cast(cython.size_t, _mbarrier_passed),
    "vprintf": cython.cast(cython.size_t, _print),
    "malloc": cython.cast(cython.size_t, malloc),
    "free": cython.cast(cython.size_t, free),
}
