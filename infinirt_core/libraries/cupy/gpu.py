"""Captures a function of CuPy's. Its kernels declare nothing, so they keep their order."""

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
from infinirt_core.libraries.cupy.arrays import describe_array, memory_of, new_array, unowned
from infinirt_core.libraries.cupy.breaks import breaking_at_libraries, is_break
from infinirt_core.libraries.cupy.fft_plans import taking_plans
from infinirt_core.libraries.cupy.memory import Lane, Loan, lane_for
from infinirt_core.plugin.arrays import REFUSED, Backend, Captured, EagerCall, LibraryWork, Run, WarmUp
from infinirt_core.plugin.errors import StateError, Uncapturable

_DLPACK_CUDA, _DLPACK_ROCM = 2, 10
_MOST_STREAMS, _PER_THREAD_STREAM = 64, 2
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


class Gpu:
    """A `GraphDevice`."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self.device = backend, backend.device
        self._wrap = lru_cache(_MOST_STREAMS)(lambda identity, stream: self.device.wrap_stream(stream))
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
        """Nothing shows which arrays a kernel writes, so a dry run is a capture that is thrown away."""
        findings = WarmUp(notes=[])
        if is_dry:
            return self.capture(run, findings)[0], findings
        with ExitStack() as stack:
            stack.enter_context(self._watching(run, partial(_note_result, findings)))
            if run.tracer is not None:
                handle = run.tracer.stand_in_for(cupy.cuda.get_current_stream().ptr)
                stack.enter_context(stream_with(handle))
            return run.call(), findings

    def capture(self, run: Run, warm_up: WarmUp) -> tuple[Any, Captured]:
        lane, loans = lane_for(self._backend, run.pool), WeakValueDictionary[int, Loan]()
        counts = _reference_counts(run.inputs)
        with (
            lane.lock,
            taking_plans() as plans,
            run.capture(lane.stream, None) as graph,  # type: ignore[arg-type]
            stream_with(lane.stream.handle),
            cupy.cuda.using_allocator(partial(lane.lend, loans)),
            self._watching(run, partial(_queue_call, lane.stream, iter(warm_up.notes))),
        ):
            result = run.call()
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
        """Work on another stream or device would run at once, and be in no replay."""
        for each in args:
            is_wait = getattr(function, "__name__", "") == "synchronize"
            if (isinstance(each, cupy.cuda.Device) and (is_wait or each.id != self._backend.index)) or isinstance(each, _OUTSIDERS):
                raise Uncapturable(f"it uses CuPy's {type(each).__name__}; do that outside the function")


def _note_result(findings: WarmUp, eager: EagerCall) -> Any:
    """Its array, if any, is noted as the place of an argument, or as a description."""
    arrays, rest = result = eager.call(eager.arrays)
    obstacle = eager.obstacle
    if rest is not None and not (is_break(eager.function) and len(arrays) == 1):
        obstacle = obstacle or "returns a value; among CuPy's calls, it must write to an array that it is given"
    if obstacle:
        findings.obstacle = findings.obstacle or f"{eager.label} is marked as eager, and {obstacle}"
        return result
    given = list(map(id, eager.arrays))
    made = [given.index(id(each)) if id(each) in given else describe_array(each) for each in arrays]
    findings.notes.append((eager.label, _layouts(eager.arrays), made, rest))
    return result


def _queue_call(stream: Stream, notes: Iterator[Any], eager: EagerCall) -> Any:
    if eager.obstacle:
        raise Uncapturable(f"{eager.label} is marked as eager, and {eager.obstacle}")
    label, layouts, made, rest = next(notes, (None,) * 4)
    if label != eager.label or (made and layouts != _layouts(eager.arrays)):
        raise Uncapturable(f"{eager.label} {REFUSED}, and no plain call has shown its result")
    results = [
        eager.arrays[each] if isinstance(each, int) else new_array(each.kind, each.shape, each.strides)[0]
        for each in made
    ]
    targets = [None if isinstance(each, int) else unowned(array) for each, array in zip(made, results, strict=True)]
    givers = [give or partial(_identity, unowned(each)) for give, each in zip(eager.state, eager.arrays, strict=True)]
    call = eager.call

    def segment(_: Stream) -> None:
        arrays, found = call([give() for give in givers])
        if found != rest or any(target is not None and target.shape != array.shape for target, array in zip(targets, arrays, strict=True)):
            raise StateError(f"{label} is marked as eager, and has returned something else than before")
        for target, array in zip(targets, arrays, strict=True):
            if target is not None:
                target[...] = array

    segment.__name__ = label
    stream.eager(segment)
    return [results, rest]


class _Captured(Captured):
    def __init__(
        self, graph: Any, lane: Lane, loans: WeakValueDictionary[int, Loan], inputs: Sequence[Any], counts: list[int]
    ) -> None:
        super().__init__(graph)
        self.memory, self.has_unseen_work, self.inputs = {}, True, list(inputs)
        self._lane, self._loans, self._counts = lane, loans, counts

    def is_stale(self) -> bool:
        return self._lane.is_spoilt

    def survivors(self) -> list[int]:
        # The first counts include the view of each input that the function was given.
        counts = zip(self.inputs, _reference_counts(self.inputs), self._counts, strict=True)
        return [*self._loans, *[memory_of(each)[0] for each, now, first in counts if each.size and now >= first]]

    def evacuate(self) -> None:
        self._lane.is_spoilt |= bool(self._loans)


def _reference_counts(arrays: Sequence[Any]) -> list[int]:
    """Those of their blocks, to which each view refers."""
    return [sys.getrefcount(each.data.mem) for each in arrays]


def _layouts(arrays: Sequence[Any]) -> list[Any]:
    return [(each.shape, each.strides, each.dtype) for each in arrays]


def _identity(value: Any) -> Any:
    return value


class _Handle:
    def __init__(self, handle: int) -> None:
        self.__cuda_stream__ = lambda: (0, handle)


def stream_with(handle: int) -> Any:
    if hasattr(cupy.cuda.Stream, "from_external"):  # CuPy 14 deprecates the other.
        return cupy.cuda.Stream.from_external(_Handle(handle))
    return cupy.cuda.ExternalStream(handle)


_gpus: dict[int, Gpu] = {}


def gpu_for(arrays: Sequence[Any], open_backend: Callable[[int, int], Backend]) -> Gpu:
    """The current device, which is the one that CuPy's kernels run on."""
    try:
        if (index := cupy.cuda.runtime.getDevice()) not in _gpus:
            backend = open_backend(_DLPACK_ROCM if cupy.cuda.runtime.is_hip else _DLPACK_CUDA, index)
            if not (capability := backend.device.capabilities["foreign_capture"]):
                raise Uncapturable(capability.reason)
            _gpus.setdefault(index, Gpu(backend))
    except (Error, cupy.cuda.runtime.CUDARuntimeError) as error:
        raise Uncapturable(str(error)) from None
    if not all(map(_gpus[index].holds, arrays)):
        raise Uncapturable("an argument is on another device than CuPy's current one")
    return _gpus[index]
