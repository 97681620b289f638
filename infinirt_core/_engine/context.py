"""All that the core knows of one open device, apart from its memory."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any

from cython.cimports.cpython.ref import Py_INCREF

from infinirt_core._engine.downloads import PendingDownloads
from infinirt_core._engine.driver import Driver
from infinirt_core._engine.handles import Handles
from infinirt_core._engine.queue import Queue
from infinirt_core.plugin.capabilities import Capability
from infinirt_core.plugin.errors import Error, UnsupportedError, WaitTimeoutError

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.captures import _captures
    from infinirt_core._engine.driver import is_only_thread
    from infinirt_core._engine.queue import _loans, current_observers, end_loans

_DLPACK_CUDA = 2

contexts: dict[Driver, Context] = {}


class Context:
    """A device's driver, capabilities and queues, and the housekeeping that takes them all."""

    def __init__(
        self,
        driver: Driver,
        backend: str,
        index: int,
        dlpack_type: int | None,
        capabilities: Mapping[str, Capability],
    ) -> None:
        self.driver = driver
        self.backend = backend
        self.index = index
        self.dlpack_type = dlpack_type
        self.capabilities = capabilities
        self.native = frozenset([name for name, capability in capabilities.items() if capability.is_native])
        self.has_host_access = bool(capabilities["host_access"])
        self.is_cuda = dlpack_type == _DLPACK_CUDA
        self.handles = Handles(driver)
        self.transfer_queue = Queue(self.handles, f"the transfer stream of {driver.name}", False)
        self.queues = [self.transfer_queue]
        self.closed_queues: list[Queue] = []
        self.unclaimed: Queue | None = None
        self.downloads = PendingDownloads()
        self.download_fences = self.downloads.fences
        self.private_captures = 0
        self.builtin_kernels: dict[str, int] = {}
        self.backlog: Any = None
        self.is_preloaded = "preload" not in driver.hooks
        contexts[driver] = self
        # Immortal, so that nothing which queued work uses is freed under it at interpreter exit.
        Py_INCREF(self)

    def need(self, capability: str) -> None:
        if not self.capabilities[capability]:
            reason = self.capabilities[capability].reason
            raise UnsupportedError(f"{self.driver.name} lacks {capability!r}: {reason}")

    def need_cuda(self) -> None:
        if not self.is_cuda:
            raise UnsupportedError(f"{self.driver.name} is not a CUDA device")

    def new_queue(self, name: str, high_priority: cython.bint, borrowed: Any) -> Queue:
        self.driver.usable()
        queue: Queue | None = self.unclaimed
        if queue is not None and borrowed is None and not high_priority:
            self.unclaimed, queue.name = None, name
            return queue
        self.destroy_unused()
        queue = Queue(self.handles, name, high_priority, borrowed)
        self.queues.append(queue)
        return queue

    def helper_queue(self) -> Queue:
        """An idle queue for a kernel or fill of our own, which the caller waits for at once.

        NVIDIA's driver slows every graph of a process for good once a third stream has run kernels. So this
        is one of the program's own streams, wherever no other thread could use that meanwhile.
        """
        queue: Queue
        best: Queue | None = None
        if self.has_host_access or _captures:
            return self.transfer_queue
        if (captured := self.in_foreign_capture()) is not None:
            captured.refuse_in_foreign_capture("the clearing of a new tensor (use `empty` and `fill`)")
        if current_observers() is not None or not is_only_thread():
            return self.transfer_queue
        if len(self.queues) == 1:
            self.unclaimed = self.new_queue(self.transfer_queue.name, False, None)
        for queue in self.queues[1:]:
            is_busier: cython.bint = best is None or queue.submissions > best.submissions
            if is_busier and not queue.is_shared and queue.submissions == queue.settled:
                best = queue
        return self.transfer_queue if best is None else best

    def builtin_kernel(self, hook: str) -> cython.size_t:
        """The copy kernel that one of the backend's hooks gives, or zero if it has no such hook."""
        if (kernel := self.builtin_kernels.get(hook)) is None:
            kernel = self.builtin_kernels[hook] = self.driver.call(hook) if hook in self.driver.hooks else 0
        return kernel

    def preload(self) -> None:
        """Load the backend's own kernels, before a host function can hold that up."""
        if not self.is_preloaded:
            self.driver.call("preload")
            self.is_preloaded = True

    def can_load_code(self, patience: float) -> bool:
        """Whether no host function is pending, after waiting `patience` seconds.

        Drivers load code only on an idle device, and a host function may be waiting for this thread.
        """
        if self.driver.host_functions and patience:
            with suppress(WaitTimeoutError):
                self.await_all(monotonic() + patience)
        return not self.driver.host_functions

    def get_backlog(self) -> Any:
        if self.backlog is None:
            from infinirt_core._engine.backlog import Backlog

            direct = Driver(self.driver.name, self.driver.hooks, self.driver.calls)
            self.backlog = Backlog(self.driver, direct, partial(_fail, self.queues))
        return self.backlog

    def is_known_idle(self) -> cython.bint:
        """Whether the counters alone show that no stream has work left."""
        queue: Queue
        for queue in self.queues:  # noqa: SIM110
            if queue.submissions != queue.settled or queue.is_shared:
                return False
        return True

    def await_all(self, deadline: cython.double) -> cython.int:
        queue: Queue
        if self.is_known_idle():
            return 0
        fences: list[Any] = []
        for queue in tuple(self.queues):
            if not queue.settle(not fences):
                fences.append((queue, queue.fence()))
        for queue, fence in fences:
            queue.await_fence(fence, deadline)
        return 0

    def drain_all(self, deadline: cython.double) -> cython.int:
        """Wait for the work queued so far on every stream, and raise a failure that no wait has yet."""
        queue: Queue
        self.driver.usable()
        self.await_all(deadline)
        if self.download_fences:
            self.downloads.forget_finished()
        if (observers := current_observers()) is not None:
            observers.host_waited(driver=self.driver, point=None)
        for queue in self.queues:
            if queue.failure is not None and not queue.failure.is_reported:
                queue.failure.is_reported = True
                raise queue.failure.error()
        if self.closed_queues or self.handles.to_destroy or self.handles.to_destroy_when_idle or _loans:
            self.collect()
        return 0

    def await_any(self) -> bool:
        """Wait for each stream's oldest work, and say whether there was any."""
        return any([queue.await_oldest() for queue in tuple(self.queues)])  # A list, so that all wait.

    def is_capturing(self) -> cython.bint:
        return bool(_captures) or self.private_captures != 0 or self.in_foreign_capture() is not None

    def in_foreign_capture(self) -> Queue | None:
        """A queue that is being captured, of those that other libraries have."""
        queue: Queue
        if self.is_known_idle():
            return None
        for queue in tuple(self.queues):
            if queue.is_shared and self.driver.is_capturing(queue.handle):
                return queue
        return None

    def collect(self) -> cython.bint:
        """Let go of what finished work held, without waiting. Say whether the device is idle.

        Only then may memory be freed or a module unloaded: drivers wait for the whole device to do either.
        """
        queue: Queue
        is_idle: cython.bint = True
        for queue in tuple(self.queues):
            is_idle = queue.poll() and is_idle
        self.destroy_unused()
        if _loans:
            end_loans()
        is_idle = is_idle and not self.is_capturing()
        if is_idle and self.handles.to_destroy_when_idle:
            self.handles.to_destroy_when_idle.reverse()  # The oldest goes first.
            self.handles.destroy(self.handles.to_destroy_when_idle)
        return is_idle

    def destroy_unused(self) -> cython.int:
        """Destroy the streams, events and graphs that were dropped and whose work is done."""
        if self.closed_queues:
            self.remove_closed_queues()
        elif not self.handles.to_destroy:
            return 0
        return self.handles.destroy_dropped()

    def remove_closed_queues(self) -> cython.int:
        queue: Queue
        # Other threads and destructors may be using the list too.
        for _ in range(len(self.closed_queues)):
            if not self.closed_queues:
                break
            queue = self.closed_queues.pop(0)
            try:
                if queue.recorder is None and queue.poll():
                    del self.queues[_place_of(queue, self.queues)]
                    if queue.failure is not None and not queue.failure.is_reported:
                        self.transfer_queue.fail(queue.failure.error(), 0, False)
                else:
                    self.closed_queues.append(queue)
            except BaseException:
                self.closed_queues.append(queue)
                raise
        return 0

    def load_then_issue(self, queue: Queue, work: Any) -> None:
        """Queue a kernel whose code can be loaded only after the host functions that are pending now."""
        backlog = self.get_backlog()
        fences = [(each, each.fence()) for each in tuple(self.queues)]
        backlog.hold_back(queue.handle, partial(_issue_after, fences, work, backlog.direct, queue.handle))


@cython.cfunc
def _place_of(queue: Queue, queues: list[Any]) -> cython.Py_ssize_t:
    """A queue's index, sought from the end, since the newest streams are the likeliest to close."""
    place: cython.Py_ssize_t = len(queues) - 1
    while queues[place] is not queue:
        place -= 1
    return place


def _issue_after(fences: list[Any], work: Any, direct: Driver, stream: int) -> None:
    for queue, fence in fences:
        if fence is not None:
            queue.driver.await_event(fence.value, inf)
    work.issue(direct, stream)


def _fail(queues: list[Any], stream: int, error: Error) -> None:
    failed = [queue for queue in tuple(queues) if queue.handle == stream] or queues
    failed[0].fail(error, 0, False)
