"""Captures a function of PyTorch's on a GPU, and finds the stream to replay it on."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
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
from infinirt_core.libraries.torch.cuda_graphs import on_stream
from infinirt_core.libraries.torch.graphed.arguments import Uncapturable
from infinirt_core.libraries.torch.tensors import Storage, Tensor, watches
from infinirt_core.libraries.torch.watch.allocator import Pool
from infinirt_core.libraries.torch.watch.base import Operation
from infinirt_core.libraries.torch.watch.kernels import replacing
from infinirt_core.libraries.torch.watch.questions import Questions
from infinirt_core.libraries.torch.watch.recorder import Recorder
from infinirt_core.libraries.torch.watch.rehearsal import AUTOGRAD, Script
from infinirt_core.plugin.errors import Error

_DLPACK_CUDA = 2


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

    def make_workspaces(self) -> None:
        """cuBLASLt's is made by its first call, so one is captured and thrown away."""
        driver, handle = self._driver, self.stream.handle
        with on_stream(handle, self._place), self._workspaces.in_use():
            torch.cuda.current_blas_handle()
            matrix = torch.empty(16, 16, dtype=torch.float16, device=self._place)
            driver.begin_capture(handle)
            try:
                torch.addmm(matrix[0], matrix, matrix)
            finally:
                driver.destroy("graph_destroy", driver.end_capture(handle))


class Gpu:
    """One device, as PyTorch and as we know it."""

    def __init__(self, place: Any) -> None:
        self.place, self._device = place, device_at(_DLPACK_CUDA, place.index)
        self._device._context.need("foreign_capture")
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
        handle = torch._C._cuda_getCurrentRawStream(self.place.index)
        if handle not in self._streams:
            theirs = torch.cuda.current_stream(self.place)
            if theirs.stream_id and not theirs.stream_id & 1:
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
            tensor.record_stream(torch.cuda.current_stream(self.place))

    def relay(self, run: Callable[[], Any]) -> Any:
        """Run something on one of PyTorch's own streams, in the current one's order."""
        current = torch.cuda.current_stream(self.place)
        self._relay = self._relay or torch.cuda.Stream(self.place)
        self._relay.wait_stream(current)
        try:
            with torch.cuda.stream(self._relay):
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


def gpu_for(tensors: list[Tensor]) -> Gpu:
    """The device of the first of them that is on a GPU, or with no tensors at all, the current one."""
    place = next((each.device for each in tensors if each.is_cuda), None)
    if place is None and not tensors and torch.cuda.is_initialized():
        place = torch.device("cuda", torch.cuda.current_device())
    if place is None or torch.version.cuda is None:
        raise Uncapturable("it runs on the CPU, or on a device that is not NVIDIA's")
    if torch.cuda.get_allocator_backend() != "native":
        raise Uncapturable("PyTorch does not use its own caching allocator")
    try:
        return _gpu_at(place)
    except Error as error:
        raise Uncapturable(str(error)) from None


@cache
def _gpu_at(place: Any) -> Gpu:
    return Gpu(place)


class _ModelRecorder(Recorder):
    def __init__(self, capture: Any, script: Script, state: State, stand_ins: list[Tensor]) -> None:
        super().__init__(capture, script, state.paths)
        self.questions = self.asked = Questions(stand_ins)
        self.existing = state.addresses | {each.untyped_storage().data_ptr() for each in stand_ins}
        self._callers_stream = torch.cuda.current_stream(self.device)

    def hand_over(self, recording: Recording) -> None:
        """Its entry holds them, so that they go at once when that does, as a plain call's tensors would."""

    def outside(self, run: Callable[[], Any]) -> Any:
        with torch.cuda.stream(self._callers_stream):
            return run()

    def answer(self, questions: Questions, question: Any, run: Callable[[], Any]) -> Any:
        return self.outside(lambda: questions.ask(question))

    def transfer(self, operation: Operation, what: str) -> Any:
        return self.decline(what, operation.run)

    def perform(self, operation: Operation) -> Any:
        if operation.is_differentiated():
            return self.decline(AUTOGRAD, operation.run)
        return super().perform(operation)


def _hiding_capture(is_capturing: Callable[[], bool]) -> Callable[[], bool]:
    """Libraries ask, and then choose other kernels. A graphed call must take the plain call's path."""
    return lambda: is_capturing() and not any(isinstance(each, _ModelRecorder) for each in watches.active)
