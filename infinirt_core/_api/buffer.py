"""Untyped memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cython.cimports.cpython.buffer import PyBuffer_FillInfo
from cython.cimports.cpython.ref import Py_DECREF

from infinirt_core._api import values
from infinirt_core._api.lookup import device_of
from infinirt_core._api.tensor import ShapeLike, TensorView
from infinirt_core._engine.captures import capture_on_this_thread
from infinirt_core._engine.dtype import DTypeLike
from infinirt_core._memory.allocation import Allocation
from infinirt_core._memory.allocator import Allocator
from infinirt_core._memory.region import Region
from infinirt_core.plugin.errors import ArgumentTypeError, InvalidIndexError

if TYPE_CHECKING:
    import numpy.typing as npt
    from cython.cimports.cpython.buffer import Py_buffer

    from infinirt_core import cython_types as cython
    from infinirt_core._api.device import Device
    from infinirt_core._interop.ipc import SharedBuffer
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._api.tensor import read_slice
    from infinirt_core._engine.checks import as_size, wrong_type
    from infinirt_core._memory.allocation import allocate
    from infinirt_core._memory.region import address_of


@cython.no_gc
@cython.cclass
class Buffer(Region):
    """A run of bytes on a device, or pinned on the host. Slices, which have no step, are views.

    `nbytes` is its size, and `is_contiguous` always true. The memory lives as long as a view, queued work or
    a graph uses it, unless it is closed first. `copy.deepcopy` gives a copy, after all queued work.

    Pinned buffers have the buffer protocol: `memoryview(buffer)` is the memory itself.
    """

    @property
    def device(self) -> Device:
        """The device that owns the memory."""
        return device_of[self._allocation.context]

    def numpy(self) -> npt.NDArray[Any]:
        """Wait for the work queued on the device, and return a copy of the bytes.

        It raises a failure of that work, and `CaptureError` if a capture forbids the wait.
        """
        return values.read(self)  # type: ignore[no-any-return]

    def __deepcopy__(self, memo: object) -> Any:
        return self.device._duplicate(self)

    def view(self, dtype: DTypeLike, shape: ShapeLike = -1) -> TensorView:
        """Return a view of the same bytes as a tensor of `dtype` and `shape`. One length may be -1.

        `ArgumentError` means that the size differs, or that the buffer is not aligned for `dtype`.
        """
        tensor: TensorView = TensorView.__new__(TensorView)
        tensor._reinterpret(self, dtype, shape)
        return tensor

    def share(self) -> SharedBuffer:
        """Return a picklable handle by which another process opens this buffer, which must stay alive.

        A buffer that `alloc_shared` did not make raises `ArgumentError`.
        """
        from infinirt_core._interop.ipc import handle_of

        return handle_of(self)

    def __enter__(self) -> Buffer:
        return self

    def __len__(self) -> int:
        return self.nbytes

    @cython.annotation_typing(False)
    def __getitem__(self, key: slice) -> Buffer:
        if not isinstance(key, slice):
            wrong_type(key, "a buffer's index", "a slice")
        start = cython.declare(cython.Py_ssize_t)
        step = cython.declare(cython.Py_ssize_t)
        length = read_slice(key, self.nbytes, cython.address(start), cython.address(step))
        if step != 1:
            raise InvalidIndexError("a buffer's slice has no step; use `view` for a strided tensor")
        return buffer_on(self._allocation, self._offset + start, length)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return values.as_numpy(self, dtype, copy)

    def __getbuffer__(self, view: cython.pointer[Py_buffer], flags: cython.int) -> None:
        if not self._allocation.is_host:
            raise ArgumentTypeError("only pinned host memory can be viewed in place; use `numpy()`")
        if (capture := capture_on_this_thread(self._allocation.context.driver)) is not None:
            capture.has_host_views = True
        # The exporter is the block itself, so that the view stays valid after a close.
        keeper = self._allocation, self._allocation.escape()
        Py_DECREF(None)  # Cython has put None in `view.obj`, which the next line overwrites.
        PyBuffer_FillInfo(view, keeper, cython.cast(cython.p_void, address_of(self)), self.nbytes, 0, flags)

    def __releasebuffer__(self, view: cython.pointer[Py_buffer]) -> None:
        """NumPy keeps an export open only where this exists."""

    def __repr__(self) -> str:
        place = "pinned for " if self._allocation.is_host else ""
        return f"Buffer({self.nbytes} bytes, {place}{self._allocation.context.driver.name})"


def buffer_on(allocation: Allocation, offset: cython.size_t, nbytes: cython.size_t) -> Buffer:
    allocation.use()
    buffer: Buffer = Buffer.__new__(Buffer)
    buffer._cover(allocation, offset, nbytes)
    return buffer


def new_buffer(allocator: Allocator, nbytes: object) -> Buffer:
    allocation: Allocation = allocate(allocator, as_size(nbytes, "the size in bytes"))
    buffer: Buffer = Buffer.__new__(Buffer)
    buffer._cover(allocation, 0, allocation.nbytes)
    return buffer
