"""Copies host memory on several threads, at once and without the GIL."""

from __future__ import annotations

import os

import cython
from cython.cimports.infinirt_core.backends.cpu.bodies import COPY, STRIDED, describe, describe_bytes
from cython.cimports.infinirt_core.backends.cpu.jobs import new_crew, run_widely
from cython.cimports.infinirt_core.backends.cpu.structs import Crew, Task

# More threads than this do not move more bytes.
_MOST_THREADS = 12

_crew = cython.declare(cython.pointer[Crew], cython.NULL)


def copy_bytes(dst: cython.size_t, src: cython.size_t, nbytes: cython.size_t) -> None:
    task = cython.declare(Task)
    slots = cython.declare(cython.ulonglong[3])  # type: ignore[valid-type, misc]
    task.slots = slots
    describe_bytes(cython.address(task), cython.address(COPY), dst, src, nbytes)
    _run(cython.address(task))


def copy_strided(arguments: bytes, blocks: cython.uint) -> None:
    """`arguments` are the `strided_kernel` hook's."""
    task = cython.declare(Task)
    task.slots = cython.cast(cython.p_ulonglong, cython.cast(cython.p_char, arguments))
    describe(cython.address(task), cython.address(STRIDED), blocks)
    task.geometry[0] = blocks
    _run(cython.address(task))


@cython.cfunc
def _run(task: cython.pointer[Task]) -> cython.int:
    global _crew
    if _crew == cython.NULL:
        _crew = new_crew(min(len(os.sched_getaffinity(0)), _MOST_THREADS))
        if _crew == cython.NULL:
            raise MemoryError
    crew: cython.pointer[Crew] = _crew
    with cython.nogil:
        run_widely(crew, task)
    return 0


def _forget_parents_threads() -> None:
    global _crew
    _crew = cython.NULL


os.register_at_fork(after_in_child=_forget_parents_threads)
