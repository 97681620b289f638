# cython: annotation_typing=False
"""The part of a device that is on the per-call path."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infinirt_core._api.tensor import TensorView

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
    from infinirt_core._api.tensor import ShapeLike
    from infinirt_core._engine.dtype import DTypeLike
    from infinirt_core._memory.allocator import Allocator
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._api.buffer import Buffer, new_buffer


class Allocating:
    if not cython.compiled:
        _allocator: Allocator
        _pinned_allocator: Allocator

    def alloc(self, nbytes: int) -> Buffer:
        """Return `nbytes` of device memory with undefined contents, or raise `OutOfMemoryError`.

        It is ready on every stream, and lives as long as a view, queued work or a graph uses it.
        """
        return new_buffer(self._allocator, nbytes)

    def alloc_host(self, nbytes: int) -> Buffer:
        """As `alloc`, for pinned host memory, which queued copies read and write when they run."""
        return new_buffer(self._pinned_allocator, nbytes)

    def empty(self, shape: ShapeLike, dtype: DTypeLike = "float32") -> TensorView:
        """As `alloc`, for a contiguous tensor."""
        tensor = cython.declare(TensorView, TensorView.__new__(TensorView))
        tensor._allocate(self._allocator, shape, dtype)
        return tensor
