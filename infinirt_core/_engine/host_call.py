"""Python functions that run in stream order."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from infinirt_core._engine.driver import Driver
from infinirt_core._engine.lifetimes import Keep
from infinirt_core._engine.queue import Queue
from infinirt_core._engine.work import ByteAccess, Work
from infinirt_core.plugin.errors import HostFunctionError
from infinirt_core.plugin.ops import HostOp

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

_is_shut_down = cython.declare(cython.bint, False)


class HostWork(Work):
    kind = "host"

    def __init__(
        self,
        driver: Driver,
        function: Callable[..., object],
        args: tuple[object, ...],
        accesses: tuple[ByteAccess, ...],
        is_declared: cython.bint = False,
    ) -> None:
        """With `is_declared`, the user has promised that `accesses` are all that the function touches."""
        Work.__init__(self, name_of(function), "" if is_declared else "it is a host function", accesses)
        self.driver = cython.cast(cython.p_void, driver)
        self.function = function
        self.args = args
        self.runs: deque[tuple[Queue, int]] = deque()
        self.unfinished = 0

    def __dealloc__(self) -> None:
        if self.unfinished:  # A failed kernel stopped its graph before it.
            cython.cast(Driver, self.driver).host_functions -= self.unfinished

    @property
    def is_users(self) -> bool:
        """Whether the program queued it. Ours, which move bytes, list their accesses and yet are opaque."""
        return not (self.accesses and self.opaque)

    def op(self) -> Any:
        return HostOp(cython.cast(cython.size_t, _trampoline), id(self), not self.opaque)

    def issue(self, driver: Driver, stream: cython.size_t) -> cython.int:
        return driver.host_call(cython.cast(cython.size_t, _trampoline), id(self), stream)

    def queue_on(self, queue: Any) -> cython.int:
        queue.hold(Keep(self))
        self.expect(queue)
        try:
            return self.issue(queue.driver, queue.handle)
        except BaseException:
            self.withdraw()
            raise

    def expect(self, queue: Queue) -> cython.int:
        """Note that the queue's next call runs this function, so that a failure goes to that queue."""
        queue.prepare_to_block()
        self.runs.append((queue, queue.submissions + 1))
        self.count(1)
        return 0

    def withdraw(self) -> cython.int:
        """Undo `expect`, for a call that failed."""
        if self.runs:
            self.runs.pop()
            self.count(-1)
        return 0

    def count(self, change: cython.Py_ssize_t) -> None:
        self.unfinished += change
        cython.cast(Driver, self.driver).host_functions += change

    def run(self) -> None:
        threads, thread = cython.cast(Driver, self.driver).host_threads, threading.get_ident()
        queue, point = self.runs.popleft() if self.runs else (None, 0)
        threads.add(thread)
        try:
            self.function(*self.args)
        except BaseException as cause:
            if queue is None:
                raise  # Python prints the error, since the call that queued the function has failed already.
            failure = HostFunctionError(f"the host function {self.label} on {queue.name} raised {cause!r}")
            failure.__cause__ = cause
            queue.fail(failure, point, False)
        finally:
            threads.discard(thread)
            self.count(0 if queue is None else -1)


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def skip_later_calls() -> None:
    """Run no more host functions: taking the GIL while Python exits would stop the backend's thread."""
    global _is_shut_down
    _is_shut_down = True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _trampoline(work: cython.p_void) -> cython.void:
    if not _is_shut_down:
        with cython.gil:
            cython.cast(HostWork, work).run()
