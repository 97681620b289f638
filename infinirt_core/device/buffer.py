"""Untyped memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cython.cimports.cpython.buffer import PyBuffer_FillInfo
from cython.cimports.cpython.ref import Py_DECREF
from cython.cimports.infinirt_core.device.tensor import read_slice

from infinirt_core.device.allocator import Pool
from infinirt_core.device.dtype import DTypeLike
from infinirt_core.device.memory import Memory, Region
from infinirt_core.device.tensor import ShapeLike, TensorView
from infinirt_core.plugin.errors import ArgumentTypeError, InvalidIndexError

if TYPE_CHECKING:
    from cython.cimports.cpython.buffer import Py_buffer

    from infinirt_core import cython_types as cython
    from infinirt_core.device.checks import as_size, wrong_type
    from infinirt_core.device.memory import allocate
    from infinirt_core.device.sharing import SharedBuffer
    from infinirt_core.device.tensor import reinterpret
else:
    import cython


class Buffer(Region):
    """A run of bytes on a device, or pinned on the host. Slices are views.

    Pinned buffers have the buffer protocol: `memoryview(buffer)` is the memory itself.
    """

    def view(self, dtype: DTypeLike, shape: ShapeLike = -1) -> TensorView:
        """The same bytes as a tensor."""
        return reinterpret(self, dtype, shape)

    def share(self) -> SharedBuffer:
        """A picklable handle by which another process opens this buffer, which `alloc_shared` made."""
        from infinirt_core.device.sharing import handle_of

        return handle_of(self)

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
        return byte_view(self._memory, self._address + start, length)

    def __getbuffer__(self, view: cython.pointer[Py_buffer], flags: cython.int) -> None:
        if not self._memory.host:
            raise ArgumentTypeError("only pinned host memory can be viewed in place; use `numpy()`")
        # The exporter is the block itself, so that the view stays valid after a close.
        keeper = self._memory, self._memory.use()
        Py_DECREF(None)  # Cython has put None in `view.obj`, which the next line overwrites.
        PyBuffer_FillInfo(view, keeper, cython.cast(cython.p_void, self._address), self.nbytes, 0, flags)

    def __releasebuffer__(self, view: cython.pointer[Py_buffer]) -> None:
        """NumPy keeps an export open only where this exists."""

    def __repr__(self) -> str:
        place = "pinned for " if self._memory.host else ""
        return f"Buffer({self.nbytes} bytes, {place}{self._memory.driver.name})"


def byte_view(memory: Memory, address: cython.size_t, nbytes: cython.size_t) -> Buffer:
    memory.use()
    buffer: Buffer = Buffer.__new__(Buffer)
    buffer._cover(memory, address, nbytes)
    return buffer


def new_buffer(pool: Pool, nbytes: object) -> Buffer:
    memory: Memory = allocate(pool, as_size(nbytes, "the size in bytes"))
    buffer: Buffer = Buffer.__new__(Buffer)
    buffer._cover(memory, memory.address, memory.nbytes)
    return buffer
