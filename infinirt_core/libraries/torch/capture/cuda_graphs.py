"""PyTorch's own graphs: importing one, and using one to draw random numbers in ours."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from infinirt_core.plugin import NativeGraph
from infinirt_core.plugin.arrays import Backend
from infinirt_core.plugin.errors import ArgumentError, UnsupportedError

# A generator can be in one capture at a time.
capturing_generators = threading.Lock()


def native_graph(foreign: object, backend: Backend) -> NativeGraph | None:
    """It raises if PyTorch does work of its own before each replay."""
    if not isinstance(foreign, torch.cuda.CUDAGraph):
        return None
    graph: Any = foreign
    try:
        handle = int(graph.raw_cuda_graph())
    except RuntimeError as error:
        raise ArgumentError(f"capture it into torch.cuda.CUDAGraph(keep_graph=True): {error}") from error
    # PyTorch does not say whether a graph draws random numbers. So an executable with every node turned off
    # is replayed, to see whether tensor operations hand the generator's state to the device first.
    graph.instantiate()
    try:
        backend.call("graph_mute", handle, graph.raw_cuda_graph_exec())
        with _RefuseOperations():
            graph.replay()
    finally:
        graph.instantiate()  # An executable whose nodes were turned on again would be slower for good.
    return NativeGraph(handle)


class _RefuseOperations(TorchDispatchMode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the class imports the compiler, which takes seconds.

    def __torch_dispatch__(self, *arguments: object, **options: object) -> None:
        raise UnsupportedError(
            "the graph draws random numbers, and only PyTorch's own replay advances its generator"
        )


@contextmanager
def on_stream(handle: int, device: Any) -> Iterator[None]:
    """Queue operations of our own on a stream, unseen by any watch."""
    stream = torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
    with torch._C._DisableTorchDispatch(), torch.cuda.stream(stream):
        yield


class RandomState:
    """Makes the random operations of our capture draw what they would eagerly, at every replay.

    Only PyTorch's own graph can ready a generator for a capture and for a replay. So it begins the capture,
    and once we have taken what was captured, it is left with a graph of one fill. Replaying that gives the
    generator's state to the device, and advances it by all that our graph draws.
    """

    def __init__(self, backend: Backend, stream: int, device: Any, generators: Iterable[Any]) -> None:
        self._backend, self._stream, self._device = backend, stream, device
        self._generators = [torch.cuda.default_generators[device.index], *generators]
        self._graph = torch.cuda.CUDAGraph()

    def begin_capture(self) -> bool:
        """False if another capture has the generators."""
        if not capturing_generators.acquire(blocking=False):
            return False
        try:
            # The generator's tensors are written at each replay, in inference mode or not.
            with on_stream(self._stream, self._device), torch.inference_mode(False):
                self._filled = torch.empty(1, device=self._device)
                for generator in self._generators[1:]:
                    self._graph.register_generator_state(generator)
                self._graph.capture_begin(capture_error_mode="relaxed")
        except BaseException:
            capturing_generators.release()
            raise
        return True

    def end_capture(self) -> None:
        """Call it once our capture is over, whether or not that went well."""
        try:
            with on_stream(self._stream, self._device):
                self._backend.begin_capture(self._stream)
                self._filled.zero_()
                self._graph.capture_end()
        finally:
            capturing_generators.release()

    def was_drawn_from(self) -> bool:
        offsets = [generator.get_offset() for generator in self._generators]
        self.prepare_replay(self._stream)
        moved = [
            pair for pair in zip(self._generators, offsets, strict=True) if pair[0].get_offset() != pair[1]
        ]
        for generator, offset in moved:
            generator.set_offset(offset)
        return bool(moved)

    def prepare_replay(self, stream: int) -> None:
        with on_stream(stream, self._device):
            self._graph.replay()
