"""Other libraries' arrays that a launch can take by address alone, for under half the cost of an import."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cython.cimports.infinirt_core._interop.dlpack_abi import DLTensor, kDLComplex
from cython.cimports.infinirt_core._memory.layout import RANKS

from infinirt_core._engine.context import Context
from infinirt_core._engine.lifetimes import Keep
from infinirt_core._engine.queue import Queue
from infinirt_core._interop.libraries import library_of

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._interop.plain import HELD_SLOTS, Held, _held

    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._interop.dlpack import _DECODED
    from infinirt_core._interop.exchange import exchange_of

# For each type that has been met, its `PlainType` or None.
_types = cython.declare(dict, {})


class PlainType:
    if not cython.compiled:
        exchange: Any
        holder_of: Any


def hold_plain_array(
    context: Context, queue: Queue, array: Any, dtype: object, may_be_strided: cython.bint
) -> cython.size_t:
    """Make the queue's call hold an array that needs no ordering and has `dtype`, and return its address.

    A `dtype` of None is any. Other arrays give zero, and an import takes them or says what is wrong.
    """
    tensor = cython.declare(DLTensor)
    plain: PlainType | None = _plain_type(type(array))
    if plain is None or not (context.is_cuda or context.has_host_access):
        return 0
    try:
        holder = plain.holder_of(array, context.index if context.is_cuda else None, queue.handle)
        if holder is None:
            return 0
        plain.exchange.dltensor_from_py_object_no_sync(
            cython.cast(cython.p_void, array), cython.address(tensor)
        )
    except (AttributeError, BufferError, RuntimeError, ValueError):  # As for a sparse one, or no GPU support.
        return 0
    if tensor.device.device_type != context.dlpack_type or max(tensor.device.device_id, 0) != context.index:
        return 0
    found = _DECODED.get(tensor.dtype.code << 8 | tensor.dtype.bits)
    if found is None or tensor.dtype.lanes != 1 or tensor.dtype.code == kDLComplex or tensor.ndim > RANKS:
        return 0
    address: cython.size_t = cython.cast(cython.size_t, tensor.data) + tensor.byte_offset
    if (dtype is not None and found is not dtype) or address & (tensor.dtype.bits >> 3) - 1:
        return 0
    if not (may_be_strided or _is_contiguous(cython.address(tensor))):
        return 0
    _hold_once(queue, holder)
    return address


@cython.cfunc
def _hold_once(queue: Queue, holder: object) -> cython.int:
    """A new hold at each launch would soon fill the batch, and closing one takes several driver calls."""
    identity: cython.size_t = cython.cast(cython.size_t, cython.cast(cython.p_void, holder))
    held: cython.pointer[Held] = cython.address(_held[(identity >> 4) % HELD_SLOTS])
    if held.identity != identity or held.epoch != queue.epoch:
        keep: Keep = Keep.__new__(Keep)
        keep.payload = holder
        queue.hold(keep)
        held.identity, held.epoch = identity, queue.epoch
    return 0


@cython.cfunc
def _plain_type(kind: Any) -> PlainType | None:
    if kind not in _types:
        library = library_of(kind)
        plain: PlainType = PlainType()
        if library is not None and (holder_of := library.plain_holder(kind)) is not None:
            plain.exchange, plain.holder_of = exchange_of(kind), holder_of
        _types[kind] = None if plain.exchange == cython.NULL else plain
    return cython.cast(PlainType, _types[kind])


@cython.cfunc
@cython.exceptval(check=False)
def _is_contiguous(tensor: cython.pointer[DLTensor]) -> cython.bint:
    count: cython.longlong = 1
    axis: cython.int
    for axis in range(-1 if tensor.strides == cython.NULL else tensor.ndim - 1, -1, -1):
        if tensor.shape[axis] != 1 and tensor.strides[axis] != count:
            return False
        count *= tensor.shape[axis]
    return True
