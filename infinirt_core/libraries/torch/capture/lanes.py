"""Streams of our own for PyTorch's captured work, since PyTorch keeps cuBLAS's workspaces by stream.

The workspaces of the program's streams serve its plain calls too, and go whenever PyTorch is told to drop
them.
"""

from __future__ import annotations

import threading
from typing import Any
from weakref import WeakValueDictionary, finalize

import torch

from infinirt_core.libraries.torch.capture.allocator import Pool
from infinirt_core.libraries.torch.capture.cuda_graphs import on_stream
from infinirt_core.plugin.arrays import Backend

# For each device's index, the stream and the pool of each lane that no graph uses.
_spares: dict[int, list[tuple[Any, Pool]]] = {}
_lanes: WeakValueDictionary[tuple[object, ...], CaptureLane] = WeakValueDictionary()
_lock = threading.Lock()


class CaptureLane:
    """A stream with its own workspaces. Its graphs must never overlap, and keep it until the device is idle.

    The workspaces lie in a pool that is never released. When the lane is dropped, they pass to a later one.
    """

    def __init__(self, backend: Backend, place: Any, owner: object) -> None:
        spares = _spares.setdefault(place.index, [])
        own = spares.pop() if spares else (backend.device.stream(name="PyTorch's capture"), Pool(place.index))
        self.stream, self._workspaces = own
        finalize(self, spares.append, own).atexit = False
        self.theirs = torch.cuda.ExternalStream(self.stream.handle, place)
        self.lock = threading.RLock()
        self._backend, self._place, self._owner = backend, place, owner

    def make_workspaces(self, may_run: bool = False) -> None:
        """Make the workspaces. cuBLASLt's needs a first call, which is run, or captured and thrown away."""
        backend, handle = self._backend, self.stream.handle
        with on_stream(handle, self._place), self._workspaces.in_use():
            torch.cuda.current_blas_handle()
            matrix = torch.empty(16, 16, dtype=torch.float16, device=self._place)
            if may_run:
                torch.addmm(matrix[0], matrix, matrix)
                return
            backend.begin_capture(handle)
            try:
                torch.addmm(matrix[0], matrix, matrix)
            finally:
                backend.discard_capture(handle)


def lane_for(backend: Backend, place: Any, pool: object, stream: int | None = None) -> CaptureLane:
    """Return the lane of a pool's graphs, or the one that they use in the place of the program's `stream`."""
    backend.collect()
    with _lock:
        key = place.index, id(pool), stream
        return _lanes.get(key) or _lanes.setdefault(key, CaptureLane(backend, place, pool))
