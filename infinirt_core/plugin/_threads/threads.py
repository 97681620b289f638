"""A counter that threads can wait on: the one way in which the CPU's workers sleep."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cython.cimports.infinirt_core.plugin._threads.posix import (
    CPU_CLR,
    FOREVER,
    FUTEX_WAIT_PRIVATE,
    FUTEX_WAKE_PRIVATE,
    IN_ORDER,
    SYS_futex,
    ThreadBody,
    atomic_add,
    atomic_load,
    atomic_replace,
    atomic_swap,
    cpu_set_t,
    pthread_create,
    pthread_detach,
    pthread_t,
    sched_getaffinity,
    sched_getcpu,
    sched_setaffinity,
    sched_yield,
    syscall,
)
from cython.cimports.infinirt_core.plugin._threads.structs import Counter
from cython.cimports.libc.limits import INT_MAX
from cython.cimports.posix.time import CLOCK_MONOTONIC, clock_gettime, timespec

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

# Waking a sleeper costs tens of microseconds, so a waiter first spins for about as long.
SPIN_NANOSECONDS = cython.declare(cython.size_t, 100_000)
SECOND = cython.declare(cython.size_t, 1_000_000_000)


def now() -> cython.size_t:
    time = cython.declare(timespec)
    clock_gettime(CLOCK_MONOTONIC, cython.address(time))
    nanoseconds: cython.size_t = time.tv_sec * SECOND + time.tv_nsec
    return nanoseconds


def start_thread(body: ThreadBody, argument: cython.p_void) -> cython.bint:
    thread = cython.declare(pthread_t)
    if pthread_create(cython.address(thread), cython.NULL, body, argument) != 0:
        return False
    pthread_detach(thread)
    return True


def leave_core(core: cython.size_t) -> None:
    """Move this thread to another core, if it is on that one and may. The system takes milliseconds to."""
    allowed = cython.declare(cpu_set_t)
    size: cython.size_t = cython.sizeof(cpu_set_t)
    if cython.cast(cython.size_t, sched_getcpu()) != core or sched_getaffinity(
        0, size, cython.address(allowed)
    ):
        return
    others: cpu_set_t = allowed
    CPU_CLR(core, cython.address(others))
    if sched_setaffinity(0, size, cython.address(others)) == 0:
        sched_setaffinity(0, size, cython.address(allowed))


def counter_init(counter: cython.pointer[Counter]) -> None:
    counter.value, counter.wake_at, counter.wakings = 0, FOREVER, 0


def counter_value(counter: cython.pointer[Counter]) -> cython.size_t:
    value: cython.size_t = atomic_load(cython.address(counter.value), IN_ORDER)
    return value


def counter_advance(counter: cython.pointer[Counter]) -> cython.size_t:
    value: cython.size_t = atomic_add(cython.address(counter.value), 1, IN_ORDER)
    if value >= atomic_load(cython.address(counter.wake_at), IN_ORDER):
        atomic_swap(cython.address(counter.wake_at), FOREVER, IN_ORDER)
        atomic_add(cython.address(counter.wakings), 1, IN_ORDER)
        syscall(SYS_futex, cython.address(counter.wakings), FUTEX_WAKE_PRIVATE, INT_MAX)
    return value


@cython.cdivision(True)
def counter_await(
    counter: cython.pointer[Counter], target: cython.size_t, nanoseconds: cython.size_t
) -> cython.bint:
    """Wait until the counter reaches `target`, and say whether it did in time."""
    if counter_value(counter) >= target:
        return True
    if nanoseconds == 0:
        return False
    start: cython.size_t = now()
    while now() - start < min(nanoseconds, SPIN_NANOSECONDS):
        sched_yield()
        if counter_value(counter) >= target:
            return True
    # A condition variable would have the sleepers queue for its mutex as they wake.
    left = cython.declare(timespec)
    while True:
        wakings: cython.size_t = atomic_load(cython.address(counter.wakings), IN_ORDER)
        wake_at: cython.size_t = atomic_load(cython.address(counter.wake_at), IN_ORDER)
        if target < wake_at and not atomic_replace(cython.address(counter.wake_at), wake_at, target):
            continue
        waited: cython.size_t = now() - start
        if counter_value(counter) >= target or waited >= nanoseconds:
            return counter_value(counter) >= target
        left.tv_sec, left.tv_nsec = (nanoseconds - waited) // SECOND, (nanoseconds - waited) % SECOND
        syscall(SYS_futex, cython.address(counter.wakings), FUTEX_WAIT_PRIVATE, wakings, cython.address(left))
