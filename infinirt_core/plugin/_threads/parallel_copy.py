"""Copies host memory on several threads, at once and without the GIL."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from cython.cimports.infinirt_core.plugin._threads.bodies import (
    COPY,
    COPY_UNCACHED,
    STRIDED,
    describe,
    describe_bytes,
)
from cython.cimports.infinirt_core.plugin._threads.jobs import new_crew, run_alone, run_task, wake_crew
from cython.cimports.infinirt_core.plugin._threads.structs import Crew, Function, Task

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

# More threads than this do not move more bytes.
_MOST_THREADS = 12
# Waking a thread costs about as much as copying 100 KiB, so shorter copies have smaller crews.
_FEW_THREADS = 4
SHORT_BYTES = cython.declare(cython.size_t, 1 << 20)
ALONE_BYTES = cython.declare(cython.size_t, 256 << 10)

_crews: dict[int, int] = {}


def copy_bytes(
    dst: cython.size_t, src: cython.size_t, nbytes: cython.size_t, uncached: cython.bint
) -> cython.int:
    function: cython.pointer[Function] = cython.address(COPY_UNCACHED) if uncached else cython.address(COPY)
    task = cython.declare(Task)
    slots = cython.declare(cython.ulonglong[3])  # type: ignore[valid-type, misc]
    task.slots = slots
    describe_bytes(cython.address(task), function, dst, src, nbytes)
    if nbytes < ALONE_BYTES:
        status: cython.int = run_alone(cython.address(task), 1)
        return status
    return _run(cython.address(task), _crew_for(nbytes))


def expect_copy(nbytes: cython.size_t) -> cython.int:
    """Wake the threads that a copy of so many bytes will need, for a caller that has to wait first."""
    if nbytes >= ALONE_BYTES:
        wake_crew(_crew_for(nbytes))
    return 0


def copy_strided(arguments: bytes, blocks: cython.uint) -> None:
    """`arguments` are the `strided_kernel` hook's."""
    task = cython.declare(Task)
    task.slots = cython.cast(cython.p_ulonglong, cython.cast(cython.p_char, arguments))
    describe(cython.address(task), cython.address(STRIDED), blocks)
    task.geometry[0], task.grain = blocks, 1
    _run(cython.address(task), _crew_for(task.slots[3] * task.slots[4]))


@cython.cfunc
def _crew_for(nbytes: cython.size_t) -> cython.pointer[Crew]:
    threads = _FEW_THREADS if nbytes <= SHORT_BYTES else _MOST_THREADS
    if threads not in _crews:
        _crews[threads] = new_crew(min(len(os.sched_getaffinity(0)), threads))
    crew: cython.pointer[Crew] = cython.cast(
        cython.pointer[Crew], cython.cast(cython.size_t, _crews[threads])
    )
    return crew


@cython.cfunc
def _run(task: cython.pointer[Task], crew: cython.pointer[Crew]) -> cython.int:
    with cython.nogil:
        run_task(crew, task)
    return 0


os.register_at_fork(after_in_child=_crews.clear)
