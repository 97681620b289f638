"""A counter that threads can wait on: the one way in which the CPU's workers sleep."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cython.cimports.infinirt_core.plugin._threads.posix import (
    FOREVER,
    IN_ORDER,
    ThreadBody,
    atomic_add,
    atomic_load,
    atomic_swap,
    pthread_cond_broadcast,
    pthread_cond_init,
    pthread_cond_timedwait,
    pthread_condattr_init,
    pthread_condattr_setclock,
    pthread_condattr_t,
    pthread_create,
    pthread_detach,
    pthread_mutex_init,
    pthread_mutex_lock,
    pthread_mutex_t,
    pthread_mutex_unlock,
    pthread_t,
    sched_yield,
)
from cython.cimports.infinirt_core.plugin._threads.structs import Counter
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


def counter_init(counter: cython.pointer[Counter]) -> None:
    attributes = cython.declare(pthread_condattr_t)
    counter.value, counter.wake_at = 0, FOREVER
    pthread_mutex_init(cython.address(counter.mutex), cython.NULL)
    pthread_condattr_init(cython.address(attributes))
    pthread_condattr_setclock(cython.address(attributes), CLOCK_MONOTONIC)
    pthread_cond_init(cython.address(counter.changed), cython.address(attributes))


def counter_value(counter: cython.pointer[Counter]) -> cython.size_t:
    value: cython.size_t = atomic_load(cython.address(counter.value), IN_ORDER)
    return value


def counter_advance(counter: cython.pointer[Counter]) -> cython.size_t:
    value: cython.size_t = atomic_add(cython.address(counter.value), 1, IN_ORDER)
    # `wake_at` is the lowest value that a sleeper waits for.
    if value >= atomic_load(cython.address(counter.wake_at), IN_ORDER):
        pthread_mutex_lock(cython.address(counter.mutex))
        atomic_swap(cython.address(counter.wake_at), FOREVER, IN_ORDER)
        pthread_mutex_unlock(cython.address(counter.mutex))
        pthread_cond_broadcast(cython.address(counter.changed))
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
    deadline = cython.declare(timespec)
    deadline.tv_sec, deadline.tv_nsec = (start + nanoseconds) // SECOND, (start + nanoseconds) % SECOND
    mutex: cython.pointer[pthread_mutex_t] = cython.address(counter.mutex)
    timed_out: cython.bint = False
    pthread_mutex_lock(mutex)
    while not timed_out:
        if target < atomic_load(cython.address(counter.wake_at), IN_ORDER):
            atomic_swap(cython.address(counter.wake_at), target, IN_ORDER)
        if counter_value(counter) >= target:
            break
        timed_out = pthread_cond_timedwait(cython.address(counter.changed), mutex, cython.address(deadline))
    pthread_mutex_unlock(mutex)
    return counter_value(counter) >= target
