"""Lifetimes. Users hold an `Owner`; queued work and graphs hold its `Resource`, which outlives a close."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cython.cimports.cpython.ref import Py_DECREF, Py_INCREF

from infinirt_core.plugin.errors import ClosedError

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

# Counts closes of things that graphs use, so that a launch looks at its owners only after one.
closings = 0


class Resource:
    """Something that work keeps alive."""

    if not cython.compiled:
        epoch: int
        holder: int


class Keep(Resource):
    """Keeps Python objects alive."""

    def __init__(self, payload: object) -> None:
        self.payload = payload


class Handle(Resource):
    """A native handle. Its death only puts `entry` in `sink`, to be dealt with at a safe moment.

    A driver call from a destructor could block, or break a capture. `sink` must live for ever. Both are
    C pointers, because the garbage collector clears references before the destructor runs.
    """

    if not cython.compiled:
        value: int
        sink: cython.p_void
        entry: cython.p_void

    def __dealloc__(self) -> None:
        if self.sink != cython.NULL:
            cython.cast(list, self.sink).append(cython.cast(object, self.entry))
            Py_DECREF(cython.cast(object, self.entry))


def new_handle(value: cython.size_t, sink: list[Any], entry: object) -> Handle:
    handle: Handle = Handle.__new__(Handle)
    handle.value = value
    handle.sink = cython.cast(cython.p_void, sink)
    handle.entry = cython.cast(cython.p_void, entry)
    Py_INCREF(entry)
    return handle


@cython.no_gc
@cython.cclass
class Owner:
    """The user's claim on a resource, shared by all views of it."""

    def __init__(self, resource: Resource | None, label: str) -> None:
        self.resource = resource
        self.label = label
        self.address = self.captures = 0
        self.needs_care = False

    def __str__(self) -> str:
        return self.label

    def use(self) -> Resource:
        if self.resource is None:
            raise ClosedError(f"{self} was closed")
        return self.resource

    def close(self) -> None:
        global closings
        closings += self.captures
        self.resource = None

    def before_use(self, overwriting_queue: cython.longlong) -> cython.int:
        """Get ready for work. `overwriting_queue` is its queue's number if it writes every byte, else 0."""
        return 0

    def after_write(self, queue: Any) -> cython.int:
        """Learn that a write to this memory is now on the queue."""
        return 0
