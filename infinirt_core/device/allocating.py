# cython: annotation_typing=False
"""The part of a device that is on the per-call path."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from infinirt_core.device.allocator import Pool
    from infinirt_core.device.buffer import Buffer, new_buffer
    from infinirt_core.device.dtype import DTypeLike
    from infinirt_core.device.tensor import ShapeLike, TensorView, new_tensor


class Allocating:
    def _use_pools(self, pool: Pool, host_pool: Pool) -> None:
        self._pool, self._host_pool = pool, host_pool

    def alloc(self, nbytes: int) -> Buffer:
        """Allocate device memory. Its contents are undefined."""
        return new_buffer(self._pool, nbytes)

    def alloc_host(self, nbytes: int) -> Buffer:
        """Allocate pinned host memory, which queued copies read and write when they run."""
        return new_buffer(self._host_pool, nbytes)

    def empty(self, shape: ShapeLike, dtype: DTypeLike = "float32") -> TensorView:
        """A tensor whose contents are undefined."""
        return new_tensor(self._pool, shape, dtype)
