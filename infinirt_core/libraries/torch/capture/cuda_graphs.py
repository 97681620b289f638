"""PyTorch's own graphs: importing one, and having one begin our capture."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from infinirt_core.libraries.torch import compat
from infinirt_core.plugin import LEGACY_STREAM, NativeGraph
from infinirt_core.plugin.arrays import Backend
from infinirt_core.plugin.errors import ArgumentError, UnsupportedError

# Before PyTorch 2.13, a generator can be in one capture at a time.
capturing_generators = threading.Lock()
# For each device's index, the streams that no `HostingGraph` is capturing.
_spare_streams: dict[int, list[Any]] = {}


def native_graph(foreign: object, backend: Backend) -> NativeGraph | None:
    """Return the native graph of a `CUDAGraph`. Raise if PyTorch must prepare each of its replays."""
    if not isinstance(foreign, torch.cuda.CUDAGraph):
        return None
    graph: Any = foreign
    try:
        handle = int(graph.raw_cuda_graph())
    except RuntimeError as error:
        raise ArgumentError(f"capture it into torch.cuda.CUDAGraph(keep_graph=True): {error}") from error
    # `_draws` replays the graph, so every node is turned off first.
    graph.instantiate()
    try:
        backend.call("graph_mute", handle, graph.raw_cuda_graph_exec())
        if _draws(graph):
            raise UnsupportedError(
                "the graph draws random numbers, and only PyTorch's own replay advances its generator"
            )
    finally:
        graph.instantiate()  # An executable whose nodes were turned on again would be slower for good.
    return NativeGraph(handle)


def _draws(graph: Any) -> bool:
    """Whether a graph draws random numbers. Its replay then begins by writing the seed, and is stopped."""
    try:
        with _RefuseOperations():
            graph.replay()
    except UnsupportedError:
        return True
    return False


class _RefuseOperations(compat.QuietMode):
    def __torch_dispatch__(self, *arguments: object, **options: object) -> None:
        raise UnsupportedError("the replay runs an operation")


def stream_with(handle: int, device: Any) -> Any:
    return torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)


@contextmanager
def on_stream(handle: int, device: Any) -> Iterator[None]:
    """Queue operations of our own on a stream, unseen by any watch."""
    with compat.without_modes(), torch.cuda.stream(stream_with(handle, device)):
        yield


class HostingGraph:
    """PyTorch's own graph, which begins our capture so that its generators and allocators know of that.

    Random operations then draw what they would eagerly, and pinned temporaries stay reserved while it lives.
    Once we have taken what was captured, it is left with a graph of one fill. Replaying that gives the
    generators' states to the device, and advances them by all that our graph draws.

    The graph needs its own stream, since its destructor drops that stream's cuBLAS workspaces.
    """

    def __init__(self, backend: Backend, device: Any, generators: Iterable[Any]) -> None:
        self._backend, self._device = backend, device
        self._generators = list(generators)
        self._graph = torch.cuda.CUDAGraph()
        self._held = ExitStack()

    def begin_capture(self, callers: Any) -> int:
        """Begin the capture, and return its stream, or zero if another capture has the generators."""
        with ExitStack() as held:
            if not compat.TRACKS_CAPTURES:
                if not capturing_generators.acquire(blocking=False):
                    return 0
                held.callback(capturing_generators.release)
            spares = _spare_streams.setdefault(self._device.index, [])
            own = spares.pop() if spares else self._backend.device.stream(name="PyTorch's graph")
            held.callback(spares.append, own)
            self._stream, self._callers = torch.cuda.ExternalStream(own.handle, self._device), callers
            # The generators' tensors are written now and at each replay, in inference mode or not.
            with on_stream(own.handle, self._device), torch.inference_mode(False):
                self._stream.wait_stream(callers)
                self._filled = torch.empty(1, device=self._device)
                for generator in () if compat.REGISTERS_GENERATORS else self._generators:
                    self._graph.register_generator_state(generator)
                self._graph.capture_begin(capture_error_mode="relaxed")
            self._held = held.pop_all()
        return int(own.handle)

    def end_capture(self) -> None:
        """End PyTorch's capture and set `draws`, once ours is over, whether or not that succeeded."""
        handle = self._stream.cuda_stream
        with self._held, torch.cuda.stream(self._stream):
            self._backend.begin_capture(handle)
            with compat.without_modes():
                self._filled.zero_()
                self._graph.capture_end()
            self.draws = _draws(self._graph)
            self._callers.wait_stream(self._stream)

    def prepare_replay(self, stream: int) -> None:
        is_current = (compat.raw_stream(self._device.index) or LEGACY_STREAM) == (stream or LEGACY_STREAM)
        if is_current and not compat.mode_count():
            self._graph.replay()
            return
        with on_stream(stream, self._device):
            self._graph.replay()
