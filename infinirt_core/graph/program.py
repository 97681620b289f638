"""What a launch queues: the backend's executable graph, or the recorded calls once more."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from cython.cimports.cpython.mem import PyMem_Calloc, PyMem_Free
from cython.cimports.infinirt_core.device.abi import Launch
from cython.cimports.infinirt_core.device.driver import unpack

from infinirt_core.device.event import Event
from infinirt_core.device.queue import Queue
from infinirt_core.device.resource import Handle, Resource
from infinirt_core.plugin.ops import KernelOp

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
    from infinirt_core.device.driver import Driver
else:
    import cython


class Turnstile:
    """Runs what is queued between `enter` and `leave` after the last such work, on whichever stream."""

    def __init__(self, driver: Driver) -> None:
        self.event = Event(driver, False)
        self.last: Queue | None = None
        self.lock = threading.RLock()
        self.depth = 0

    def enter(self, queue: Queue) -> cython.int:
        self.lock.acquire()
        try:
            if self.depth == 0 and self.last is not queue:
                self.event._hold_back(queue)
        except BaseException:
            self.lock.release()
            raise
        self.depth += 1
        return 0

    def leave(self, queue: Queue) -> cython.int:
        self.depth -= 1
        try:
            if self.depth == 0:
                self.event._record_on(queue)
                self.last = queue
        finally:
            self.lock.release()
        return 0


class Program(Resource):
    """A native executable. `keep` is all that its nodes use."""

    def __init__(self, native: Handle, keep: object) -> None:
        self.native = native
        self.keep = keep

    def run(self, queue: Queue) -> cython.int:
        queue.submitting(self)
        try:
            return queue.driver.graph_launch(self.native.value, queue.handle)
        finally:
            queue.submitted()


class EmulatedProgram(Program):
    """Issues the operations in order on the launching stream."""

    def __init__(self, driver: Driver, ops: list[Any], keep: object) -> None:
        self.keep = keep
        self.ops = ops
        self.turnstile = Turnstile(driver)
        self.launches = cython.cast(cython.pointer[Launch], PyMem_Calloc(len(ops) + 1, cython.sizeof(Launch)))
        if self.launches == cython.NULL:
            raise MemoryError
        index: cython.Py_ssize_t
        for index, op in enumerate(ops):
            if isinstance(op, KernelOp):
                unpack(op, self.launches + index)

    def __dealloc__(self) -> None:
        PyMem_Free(self.launches)

    def run(self, queue: Queue) -> cython.int:
        index: cython.Py_ssize_t
        self.turnstile.enter(queue)
        queue.submitting(self)
        try:
            for index in range(len(self.ops)):
                if self.launches[index].kernel:
                    queue.driver.launch(self.launches + index, queue.handle)
                else:
                    queue.driver.issue(self.ops[index], queue.handle)
        finally:
            try:
                queue.submitted()
            finally:
                self.turnstile.leave(queue)
        return 0
