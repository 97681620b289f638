"""What a launch queues: the backend's executable graph, or the recorded calls once more."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from infinirt_core._engine.lifetimes import Handle, Resource
from infinirt_core._engine.queue import Queue
from infinirt_core._engine.work import Work

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

_last_number = cython.declare(cython.ulonglong, 0)


class Program(Resource):
    """A native executable."""

    def __init__(self, native: Handle, keep: object) -> None:
        global _last_number
        _last_number += 1
        self.native = native
        self.keep = keep
        self.number = _last_number

    def run(self, queue: Queue) -> cython.int:
        queue.begin_call(self)
        try:
            return queue.driver.graph_launch(self.native.value, queue.handle)
        finally:
            queue.end_call()


class EmulatedProgram(Program):
    """Issues the work in order on the launching stream."""

    def __init__(self, works: list[Any], keep: object) -> None:
        self.works = works
        self.keep = keep

    def run(self, queue: Queue) -> cython.int:
        work: Work
        queue.begin_call(self)
        try:
            for work in self.works:
                work.issue(queue.driver, queue.handle)
        finally:
            queue.end_call()
        return 0
