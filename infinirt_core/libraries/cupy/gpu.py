"""Captures a function of CuPy's, whose kernels declare no accesses and so keep their order."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any
from weakref import WeakValueDictionary

import cupy

from infinirt_core import Error, Stream
from infinirt_core.libraries.cupy.arrays import StreamHandle, memory_of, stream_with
from infinirt_core.libraries.cupy.breaks import breaking_at_libraries
from infinirt_core.libraries.cupy.fft_plans import taking_plans
from infinirt_core.libraries.cupy.memory import CupyLane, Loan, lane_for
from infinirt_core.libraries.cupy.segments import note_result, queue_call
from infinirt_core.plugin.arrays import Backend, Captured, EagerCall, LibraryWork, Run, WarmUp
from infinirt_core.plugin.errors import Uncapturable

_DLPACK_CUDA, _DLPACK_ROCM = 2, 10
_MOST_STREAMS, _PER_THREAD_STREAM = 64, 2
# The graph would not hold the memory that these give.
_OTHER_ALLOCATORS = {
    "_set_thread_local_allocator", "Memory", "ManagedMemory", "malloc_managed", "malloc_async",
    "malloc_system", "alloc_pinned_memory",
}  # fmt: skip
_OUTSIDERS = (
    cupy.cuda.Stream.__base__,
    cupy.cuda.Event,
    cupy.cuda.Graph,
    cupy.cuda.MemoryPool,
    cupy.cuda.MemoryAsyncPool,
)


class _Running(threading.local):
    # What makes this thread's eager calls, in a warm-up or a capture.
    call_eagerly: Callable[[EagerCall], Any]


_running = _Running()


class CupyDevice:
    """The `GraphDevice` for one of CuPy's devices."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self.device = backend, backend.device
        self._wrap = lru_cache(_MOST_STREAMS)(
            lambda identity, stream: backend.device.wrap_stream(StreamHandle(stream.ptr, stream))
        )
        self._relay = lru_cache(_MOST_STREAMS)(lambda thread, handle: cupy.cuda.Stream(non_blocking=True))

    def holds(self, array: Any) -> bool:
        return bool(array.data.device_id == self._backend.index)

    def synchronize(self) -> None:
        cupy.cuda.Device(self._backend.index).synchronize()

    def on_current_stream(self, queue_work: Callable[[Stream], Any]) -> Any:
        stream = cupy.cuda.get_current_stream()
        if type(stream) is cupy.cuda.Stream and stream.ptr != _PER_THREAD_STREAM:
            return queue_work(self._wrap(id(stream), stream))  # Streams with one handle are equal.
        # A later call waits for this one's stream, which must then be there, and be the same on any thread.
        relay = self._relay(threading.get_ident(), stream.ptr)
        relay.wait_event(stream.record())
        try:
            with relay:
                return self.on_current_stream(queue_work)
        finally:
            stream.wait_event(relay.record())

    def memory(self) -> tuple[int, int]:
        free, total = cupy.cuda.Device(self._backend.index).mem_info
        return free + cupy.get_default_memory_pool().free_bytes(), total

    def submodules(self, whole: Collection[object], reachable: Collection[object], graph: Any) -> Any:
        raise Uncapturable("CuPy has no modules")

    def call_eagerly(self, eager: EagerCall) -> Any:
        return _running.call_eagerly(eager)

    def warm_up(self, run: Run, is_dry: bool) -> tuple[Any, WarmUp]:
        """Make a warm-up. Nothing shows a kernel's writes, so a dry run is a capture that is dropped."""
        findings = WarmUp(notes=[])
        if is_dry:
            return self.capture(run, findings)[0], findings
        with ExitStack() as stack:
            stack.enter_context(self._watching(run, partial(note_result, findings)))
            if run.tracer is not None:
                handle = run.tracer.stand_in_for(cupy.cuda.get_current_stream().ptr)
                stack.enter_context(stream_with(handle))
            return run.call(), findings

    def capture(self, run: Run, warm_up: WarmUp) -> tuple[Any, Captured]:
        lane, loans = lane_for(self._backend, run.pool), WeakValueDictionary[int, Loan]()
        counts = _reference_counts(run.inputs)
        given: list[Any] = []
        with (
            lane.lock,
            taking_plans() as plans,
            run.capture(lane.stream, None) as graph,  # type: ignore[arg-type]
            stream_with(lane.stream.handle),
            cupy.cuda.using_allocator(partial(lane.lend, loans)),
            self._watching(run, partial(queue_call, lane, iter(warm_up.notes), given)),
        ):
            result = run.call()
        given.clear()
        for address in plans.work_areas():  # Other graphs may overwrite those.
            loans.pop(address, None)
        captured = _Captured(graph, lane, loans, run.inputs, counts)
        blocks = {each.ptr: each.size for each in lane.segments}
        captured.work = LibraryWork(blocks=blocks, kept=(lane, plans, captured.inputs), shared=[lane])
        return result, captured

    @contextmanager
    def _watching(self, run: Run, call_eagerly: Callable[[EagerCall], Any]) -> Iterator[None]:
        run.watch_natives(self._check_native)
        _running.call_eagerly = call_eagerly
        try:
            with breaking_at_libraries():
                yield
        finally:
            del _running.call_eagerly

    def _check_native(self, function: object, args: list[Any]) -> None:
        """Refuse work on another stream or device, which would run at once and be in no replay."""
        name = getattr(function, "__name__", "")
        if name in _OTHER_ALLOCATORS and str(function.__module__).startswith("cupy.cuda."):
            raise Uncapturable("it takes memory from another allocator than CuPy's current one")
        is_wait = name == "synchronize"
        for each in args:
            is_device = isinstance(each, cupy.cuda.Device)
            if isinstance(each, _OUTSIDERS) or (is_device and (is_wait or each.id != self._backend.index)):
                raise Uncapturable(f"it uses CuPy's {type(each).__name__}; do that outside the function")


class _Captured(Captured):
    def __init__(
        self,
        graph: Any,
        lane: CupyLane,
        loans: WeakValueDictionary[int, Loan],
        inputs: Sequence[Any],
        counts: list[int],
    ) -> None:
        super().__init__(graph)
        self.memory, self.has_unseen_work, self.inputs = {}, True, list(inputs)
        self._lane, self._loans, self._counts = lane, loans, counts

    def is_stale(self) -> bool:
        return self._lane.is_spoilt

    def survivors(self) -> list[int]:
        # The first counts include the view of each input that the function was given.
        counts = zip(self.inputs, _reference_counts(self.inputs), self._counts, strict=True)
        return [
            *self._loans,
            *[memory_of(each)[0] for each, now, first in counts if each.size and now >= first],
        ]

    def evacuate(self) -> None:
        self._lane.kept.update(self._loans.values())


def _reference_counts(arrays: Sequence[Any]) -> list[int]:
    """Count the references to each array's block, to which every view of it refers."""
    return [sys.getrefcount(each.data.mem) for each in arrays]


_gpus: dict[int, CupyDevice] = {}


def gpu_for(arrays: Sequence[Any], open_backend: Callable[[int, int], Backend]) -> CupyDevice:
    """Return the current device, which is the one that CuPy's kernels run on."""
    try:
        if (index := cupy.cuda.runtime.getDevice()) not in _gpus:
            backend = open_backend(_DLPACK_ROCM if cupy.cuda.runtime.is_hip else _DLPACK_CUDA, index)
            if not (capability := backend.device.capabilities["foreign_capture"]):
                raise Uncapturable(capability.reason)
            _gpus.setdefault(index, CupyDevice(backend))
    except (Error, cupy.cuda.runtime.CUDARuntimeError) as error:
        raise Uncapturable(str(error)) from None
    if not all(map(_gpus[index].holds, arrays)):
        raise Uncapturable("an argument is on another device than CuPy's current one")
    return _gpus[index]
