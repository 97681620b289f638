"""Captures a function of PyTorch's on a GPU, and finds the stream to replay it on."""

from __future__ import annotations

import threading
from collections.abc import Callable, Container
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from math import inf
from typing import Any
from weakref import WeakKeyDictionary, finalize

import torch

from infinirt_core._api.device import Device
from infinirt_core._api.graph import Graph
from infinirt_core._api.importing import device_at
from infinirt_core._api.stream import Stream
from infinirt_core._graph.record.pool import GraphPool
from infinirt_core._graph.recording import Recording
from infinirt_core._graphed.entry import copy_spans
from infinirt_core._graphed.following import State
from infinirt_core.libraries.torch.accelerator import accelerator
from infinirt_core.libraries.torch.cuda_graphs import capturing_generators, generator_lock, on_stream
from infinirt_core.libraries.torch.graphed.arguments import Uncapturable
from infinirt_core.libraries.torch.graphed.own_graphs import Keeper, OwnGraph
from infinirt_core.libraries.torch.tensors import Storage, Tensor, tensors_in, watches
from infinirt_core.libraries.torch.watch.allocator import Pool
from infinirt_core.libraries.torch.watch.base import Operation, Watch
from infinirt_core.libraries.torch.watch.kernels import launchers, replacing
from infinirt_core.libraries.torch.watch.questions import Questions
from infinirt_core.libraries.torch.watch.recorder import Recorder
from infinirt_core.libraries.torch.watch.rehearsal import AUTOGRAD, Script
from infinirt_core.plugin.errors import Error


@dataclass
class Captured:
    """`external` has each storage from before the capture, with its mode. A replay needs `kept` alive.

    With `is_blind`, it has work that may touch anything that the function can reach.
    """

    graph: Graph
    result: Any
    external: list[tuple[Storage, int]]
    is_blind: bool
    is_temporary: Callable[[Tensor], bool]
    questions: Questions
    kept: object


class _Lane:
    """A stream to capture on, with cuBLAS's workspaces for it. Graphs that use one must never overlap.

    PyTorch keeps a stream's workspaces for good, so lanes are reused. Theirs lie in a pool that is never
    released, which keeps graphs safe from whoever tells PyTorch to drop all workspaces.
    """

    def __init__(self, device: Device, place: Any) -> None:
        self.stream = device.stream(name="PyTorch's capture")
        self.lock = threading.RLock()
        self._driver, self._place, self._workspaces = device._driver, place, Pool(place.index)

    def make_workspaces(self, may_run: bool = False) -> None:
        """cuBLASLt's is made by its first call, so one is run, or else captured and thrown away."""
        driver, handle = self._driver, self.stream.handle
        with on_stream(handle, self._place), self._workspaces.in_use():
            torch.cuda.current_blas_handle()
            matrix = torch.empty(16, 16, dtype=torch.float16, device=self._place)
            if may_run:
                torch.addmm(matrix[0], matrix, matrix)
                return
            driver.begin_capture(handle)
            try:
                torch.addmm(matrix[0], matrix, matrix)
            finally:
                driver.destroy("graph_destroy", driver.end_capture(handle))


class Gpu:
    """One device, as PyTorch and as we know it."""

    def __init__(self, place: Any) -> None:
        self._theirs = accelerator()
        self._module = self._theirs.module
        self.place, self._device = place, device_at(self._theirs.dlpack_type, place.index)
        self._lanes: WeakKeyDictionary[GraphPool, _Lane] = WeakKeyDictionary()
        self._spare_lanes: list[_Lane] = []
        self._lock = threading.Lock()
        # Ours for PyTorch's own streams, which live for ever, by their handles.
        self._streams: dict[int, Stream] = {}
        self._relay: Any = None

    def capture(
        self, call: Callable[[], Any], pool: GraphPool, script: Script, state: State, stand_ins: list[Tensor]
    ) -> Captured:
        lane = self._lane_for(pool)
        with lane.lock:
            lane.make_workspaces()
            block = lane.stream.capture(pool=pool)
            recorder = _ModelRecorder(block, script, state, stand_ins)
            block.is_graphed, block.watchers = True, [recorder]
            stream = torch.cuda.ExternalStream(lane.stream.handle, self.place)
            with (
                replacing(torch.cuda, "is_current_stream_capturing", _hiding_capture),
                block as graph,
                torch.cuda.stream(stream),
            ):
                result = call()

        def is_temporary(tensor: Tensor) -> bool:
            return (
                not tensor.numel()
                or recorder.is_in_pool(tensor.data_ptr())
                or recorder.are_constants([tensor])
            )

        external = [
            (storage, mode)
            for address, (storage, mode) in recorder.external.items()
            if storage.device == self.place and not recorder.is_in_pool(address)
        ]
        is_blind = recorder.surroundings.described_nodes < len(graph._use().works) or bool(
            graph._use().unreadable_reason
        )
        return Captured(graph, result, external, is_blind, is_temporary, recorder.asked, recorder.kept)

    def current_stream(self) -> Stream | None:
        """None for another library's, which may be destroyed at any time."""
        handle = self._theirs.current_handle(self.place.index)
        if handle not in self._streams:
            if self._theirs.is_external(self._module.current_stream(self.place)):
                return None
            self._streams.setdefault(handle, self._device.wrap_stream(handle))
        return self._streams[handle]

    def copy(self, spans: list[tuple[int, int, int]]) -> None:
        """Queue copies on the current stream: each is dst, src and a size. One kernel does them all."""
        if (stream := self.current_stream()) is None:
            self.relay(lambda: self.copy(spans))
        else:
            copy_spans(stream, spans)

    def note_use(self, tensors: list[Tensor]) -> None:
        """Keep their memory from reuse, once they are dropped, until the current stream has done with it."""
        for tensor in tensors:
            tensor.record_stream(self._module.current_stream(self.place))

    def relay(self, run: Callable[[], Any]) -> Any:
        """Run something on one of PyTorch's own streams, in the current one's order."""
        current = self._module.current_stream(self.place)
        self._relay = self._relay or self._module.Stream(self.place)
        self._relay.wait_stream(current)
        try:
            with self._module.stream(self._relay):
                return run()
        finally:
            current.wait_stream(self._relay)

    def _lane_for(self, pool: GraphPool) -> _Lane:
        with self._lock:
            if pool not in self._lanes:
                if self._spare_lanes:
                    self._device._context.await_all(inf)  # Its last graphs may still be running.
                lane = self._spare_lanes.pop() if self._spare_lanes else _Lane(self._device, self.place)
                self._lanes[pool] = lane
                finalize(pool, self._spare_lanes.append, lane)
            return self._lanes[pool]


class OwnGraphsGpu(Gpu):
    """One whose work PyTorch's own graph captures and replays."""

    def __init__(self, place: Any) -> None:
        super().__init__(place)
        self._wrapping = self._device.stream(name="PyTorch's capture")

    def capture(
        self, call: Callable[[], Any], pool: GraphPool, script: Script, state: State, stand_ins: list[Tensor]
    ) -> Captured:
        theirs = self._theirs
        with capturing_generators:
            # A capture begins by writing the generator's state, which a running replay may be reading.
            self._device._context.await_all(inf)
            own, stream = OwnGraph(self.place, pool), self._capture_stream(pool)
            keeper = _ModelKeeper(self.place, own, state, stand_ins)
            begin_again = partial(self._device._driver.begin_capture, theirs.handle_of(stream))
            # Our own capture holds the replay, and refuses work of ours that PyTorch's graph would miss.
            block = self._wrapping.capture(pool=pool)
            block.is_graphed, block.watchers = True, []
            with block as graph:
                with self._module.stream(stream), own.capturing(script.generators, begin_again):
                    result = keeper.watch(call)
                own.queue_on(self._wrapping, (keeper.uploads, keeper.kernels))
        recording = graph._use()
        recording.foreign_blocks = own.segments
        if keeper.may_draw:
            recording.locks = tuple(sorted((*recording.locks, generator_lock(self.place.index)), key=id))

        def is_temporary(tensor: Tensor) -> bool:
            if obstacle := theirs.layout_obstacle(tensor) if own.holds(tensor.data_ptr()) else "":
                raise Uncapturable(f"a result cannot be copied: {obstacle}")
            return not tensor.numel() or own.holds(tensor.data_ptr()) or keeper.are_constants([tensor])

        external = [use for use in keeper.external.values() if use[0] not in keeper.uploads]
        # Nothing tells whether an extension has added work that no watch saw.
        return Captured(graph, result, external, True, is_temporary, keeper.asked, None)

    def _capture_stream(self, pool: GraphPool) -> Any:
        if not self._theirs.joins_captures:
            # Streams come from a pool for each priority, and programs seldom use this one.
            return self._module.Stream(self.place, priority=-1)
        lane = self._lane_for(pool)
        lane.make_workspaces(may_run=True)  # hipBLASLt cannot make its handle in a capture.
        lane.stream.synchronize()
        return torch.cuda.ExternalStream(lane.stream.handle, self.place)


def gpu_for(tensors: list[Tensor]) -> Gpu:
    """The device of the first of them that is on a GPU, or with no tensors at all, the current one."""
    theirs = accelerator()
    place = next((each.device for each in tensors if each.device.type == theirs.type), None)
    if place is None and not tensors and theirs.module.is_initialized():
        place = torch.device(theirs.type, theirs.module.current_device())
    if place is None:
        raise Uncapturable("it runs on the CPU, or on a device that is not NVIDIA's, AMD's or Ascend's")
    if theirs.module.get_allocator_backend() != "native":
        raise Uncapturable("PyTorch does not use its own caching allocator")
    try:
        return _gpu_at(place, theirs.has_readable_graphs)
    except Error as error:
        raise Uncapturable(str(error)) from None


@cache
def _gpu_at(place: Any, has_readable_graphs: bool) -> Gpu:
    if not has_readable_graphs:
        return OwnGraphsGpu(place)
    gpu = Gpu(place)
    gpu._device._context.need("foreign_capture")
    return gpu


class _ModelWatch(Watch):
    """What a graphed function's capture adds to a watch. `existing` has addresses from before the capture."""

    def prepare(self, state: State, stand_ins: list[Tensor]) -> None:
        self.questions = self.asked = Questions(stand_ins)
        self.existing: Container[int] = state.addresses | {
            each.untyped_storage().data_ptr() for each in stand_ins
        }
        self._callers_stream = accelerator().module.current_stream(self.device)

    def outside(self, run: Callable[[], Any]) -> Any:
        with accelerator().module.stream(self._callers_stream):
            return run()

    def answer(self, questions: Questions, question: Any, run: Callable[[], Any]) -> Any:
        return self.outside(lambda: questions.ask(question))

    def transfer(self, operation: Operation, what: str) -> Any:
        return self.decline(what, operation.run)

    def perform(self, operation: Operation) -> Any:
        if operation.is_differentiated():
            return self.decline(AUTOGRAD, operation.run)
        return super().perform(operation)


class _ModelRecorder(_ModelWatch, Recorder):
    def __init__(self, capture: Any, script: Script, state: State, stand_ins: list[Tensor]) -> None:
        Recorder.__init__(self, capture, script, state.paths)
        self.prepare(state, stand_ins)

    def hand_over(self, recording: Recording) -> None:
        """Its entry holds them, so that they go at once when that does, as a plain call's tensors would."""


class _ModelKeeper(_ModelWatch, Keeper):
    def __init__(self, place: Any, graph: OwnGraph, state: State, stand_ins: list[Tensor]) -> None:
        Keeper.__init__(self, place, graph)
        self.prepare(state, stand_ins)

    def watch(self, call: Callable[[], Any]) -> Any:
        with ExitStack() as stack:
            hiding = accelerator().module, "is_current_stream_capturing", _hiding_capture
            for replacement in (*launchers(), hiding):
                stack.enter_context(replacing(*replacement))
            # A weight's cast from before would go stale, and one from the capture holds no values yet.
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            stack.callback(self.end)
            self.begin()
            return call()

    def outside(self, run: Callable[[], Any]) -> Any:
        result = super().outside(run)
        self.uploads.update(each.untyped_storage() for each in tensors_in([result]))
        return result


def _hiding_capture(is_capturing: Callable[[], bool]) -> Callable[[], bool]:
    """Libraries ask, and then choose other kernels. A graphed call must take the plain call's path."""
    return lambda: is_capturing() and not any(isinstance(each, _ModelWatch) for each in watches.active)
