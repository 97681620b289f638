"""What a launch queues: the backend's executable graph, or the recorded calls once more."""

from __future__ import annotations

from typing import TYPE_CHECKING

import cython
from cython.cimports.cpython.mem import PyMem_Calloc, PyMem_Free
from cython.cimports.infinirt_core.device.abi import Launch
from cython.cimports.infinirt_core.device.driver import unpack

from infinirt_core.device.queue import Queue
from infinirt_core.device.resource import Handle, Resource
from infinirt_core.plugin.ops import KernelOp, Op

if TYPE_CHECKING:
    from infinirt_core.device.driver import Driver


class Program(Resource):
    """A native executable. `keep` is all that its nodes use."""

    def __init__(self, native: Handle, keep: object) -> None:
        self.native = native
        self.keep = keep

    def run(self, queue: Queue) -> cython.int:
        queue.driver.graph_launch(self.native.value, queue.handle)
        queue.hold(self)
        return queue.submitted()


class EmulatedProgram(Program):
    """Issues the operations in order on the launching stream. `native` is an event, for their end."""

    def __init__(self, driver: Driver, ops: list[Op], keep: object) -> None:
        super().__init__(driver.own("event_destroy", driver.call("event_create", False)), keep)
        self.ops = ops
        self.last_queue: Queue | None = None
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
        if self.last_queue is not None and self.last_queue is not queue:
            queue.driver.wait_event(queue.handle, self.native.value)
        try:
            for index in range(len(self.ops)):
                if self.launches[index].kernel:
                    queue.driver.launch(self.launches + index, queue.handle)
                else:
                    queue.driver.issue(self.ops[index], queue.handle)
            queue.driver.record(self.native.value, queue.handle)
            self.last_queue = queue
        finally:
            queue.hold(self)
            queue.submitted()
        return 0
