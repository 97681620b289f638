"""Lends our tensors to other libraries, and orders our queued work before theirs."""

from __future__ import annotations

import sys
from math import inf
from typing import TYPE_CHECKING, Any

from cython.cimports.cpython.ref import Py_INCREF
from cython.cimports.infinirt_core._interop.dlpack_abi import (
    IS_COPIED,
    READ_ONLY,
    Legacy,
    Py_IsInitialized,
    Versioned,
    capsule_name,
    capsule_pointer,
    kDLCPU,
    new_capsule,
    release,
)
from cython.cimports.libc.stdlib import free, malloc

from infinirt_core._engine.context import Context
from infinirt_core._engine.queue import Queue
from infinirt_core._interop.libraries import loaded_libraries
from infinirt_core._memory.allocation import Allocation
from infinirt_core._memory.allocator import Block
from infinirt_core._memory.layout import TensorRegion
from infinirt_core.plugin.errors import UnsupportedError
from infinirt_core.plugin.records import LEGACY_STREAM

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._interop.dlpack_export import Exported, LegacyDeleter, VersionedDeleter

    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._engine.captures import _captures, admit_outside_captures, capture_on_this_thread
    from infinirt_core._engine.queue import _observers
    from infinirt_core._interop.dlpack import _DECODED, _NO_ORDERING
    from infinirt_core._memory.region import address_of

_ENCODED = cython.declare(dict, {dtype: encoded for encoded, dtype in _DECODED.items()})
_VERSIONED = cython.declare(cython.p_const_char, b"dltensor_versioned")
_LEGACY = cython.declare(cython.p_const_char, b"dltensor")
_last_dtype = cython.declare(object, None)
_last_encoded = cython.declare(cython.int, 0)


def place_of(view: TensorRegion) -> tuple[Any, ...]:
    context: Context = view._allocation.context
    if view._allocation.is_host:
        return kDLCPU, 0
    if context.dlpack_type is None:
        raise UnsupportedError(f"DLPack has no device type for {context.backend}")
    return context.dlpack_type, context.index


def export(view: TensorRegion, stream: object, max_version: Any, is_copy: cython.bint) -> object:
    allocation: Allocation = view._allocation
    context: Context = allocation.context
    if context.dlpack_type is None:
        place_of(view)  # This raises, unless the memory is pinned.
    kind: cython.int = kDLCPU if allocation.is_host else cython.cast(cython.int, context.dlpack_type)
    is_versioned: cython.bint = max_version is not None and cython.cast(cython.longlong, max_version[0]) >= 1
    if allocation.is_readonly and not is_versioned:
        raise BufferError("a read-only tensor needs a consumer of DLPack 1.0 or newer")
    if view._below:  # Some stride is negative.
        for library in loaded_libraries():
            library.check_reversed_export(sys._getframe().f_globals.get("__name__") or "?")
    resource = _lend(allocation)
    if not _is_quiet(context):
        order_before(context, kind == kDLCPU, stream)
    elif kind == kDLCPU and stream is not None and stream != _NO_ORDERING:
        order_before(context, True, stream)  # It checks that the stream is one of ours.
    rank: cython.size_t = view._at.rank
    block = cython.cast(cython.pointer[Exported], malloc(cython.sizeof(Exported) + 16 * rank))
    if block == cython.NULL:
        raise MemoryError
    new, old = cython.cast(Versioned, block), cython.cast(Legacy, block)
    tensor = cython.address(new.dl_tensor) if is_versioned else cython.address(old.dl_tensor)
    tensor.data, tensor.ndim, tensor.dtype.lanes = cython.cast(cython.p_void, address_of(view)), rank, 1
    tensor.device.device_type, tensor.device.device_id = kind, 0 if allocation.is_host else context.index
    encoded: cython.int = _encoded(view._dtype)
    tensor.dtype.code, tensor.dtype.bits, tensor.byte_offset = encoded >> 8, encoded & 255, 0
    axis: cython.size_t
    tensor.shape = cython.cast(cython.p_long, block + 1)
    tensor.strides = tensor.shape + rank
    for axis in range(rank):
        tensor.shape[axis], tensor.strides[axis] = view._at.shape[axis], view._at.strides[axis]
    block.allocation = cython.cast(cython.p_void, allocation)
    block.resource = cython.cast(cython.p_void, resource)
    Py_INCREF(allocation)
    Py_INCREF(resource)
    if is_versioned:
        new.version.major, new.version.minor = 1, 0
        new.flags = (READ_ONLY if allocation.is_readonly else 0) | (IS_COPIED if is_copy else 0)
        new.manager_ctx, new.deleter = block, cython.cast(VersionedDeleter, _delete)
        return new_capsule(block, _VERSIONED, cython.cast(cython.p_void, _drop_unconsumed))
    old.manager_ctx, old.deleter = block, cython.cast(LegacyDeleter, _delete)
    return new_capsule(block, _LEGACY, cython.cast(cython.p_void, _drop_unconsumed))


@cython.cfunc
def _encoded(dtype: object) -> cython.int:
    global _last_dtype, _last_encoded
    if dtype is not _last_dtype:
        _last_dtype, _last_encoded = dtype, _ENCODED[dtype]
    return _last_encoded


def lend_address(view: TensorRegion) -> int:
    """The address for a kernel that another library is about to launch on its current stream."""
    context: Context = view._allocation.context
    _lend(view._allocation)
    if context.has_host_access:
        order_before(context, True, None)
    for library in loaded_libraries():
        if stream := library.current_stream(context.dlpack_type, context.index):
            order_before(context, False, stream)
    return address_of(view)


@cython.cfunc
def _lend(allocation: Allocation) -> object:
    """Return what a borrower must keep alive beside the allocation. In a capture, the graph keeps both."""
    if _captures and (capture := capture_on_this_thread(allocation.context.driver)) is not None:
        capture.keep(allocation)
    resource = allocation.resource
    is_known: cython.bint = type(resource) is Block and allocation.has_escaped
    if is_known and (allocation.context.has_host_access or cython.cast(Block, resource).is_exported):
        return resource
    return allocation.export()[1]


@cython.cfunc
def _is_quiet(context: Context) -> cython.bint:
    """Whether the counters show that there is no work to order, no failure to raise and no observer."""
    queue: Queue
    if _captures or _observers is not None or context.download_fences or context.driver.lost is not None:
        return False
    for queue in context.queues:
        if queue.submissions != queue.settled or queue.is_shared or queue.failure is not None:
            return False
    return True


def order_before(context: Context, on_host: cython.bint, stream: Any) -> None:
    """Put our queued work before a consumer's stream, as DLPack names it."""
    if stream == _NO_ORDERING:
        return
    queue: Queue
    if on_host and stream is None:
        admit_outside_captures("exporting a tensor to the host")
        context.drain_all(inf)
        return
    consumer = context.driver.calls.default_stream if stream is None or stream == LEGACY_STREAM else stream
    ours: Queue | None = None
    for queue in tuple(context.queues):
        if queue.handle == consumer:
            ours = queue
    if ours is None and on_host:
        raise BufferError("host memory is exported with stream=None")
    if capture_on_this_thread(context.driver) is not None or (ours is not None and ours.recorder is not None):
        return
    if consumer is None:
        context.drain_all(inf)
        return
    for queue in tuple(context.queues):
        if queue.handle != consumer and not queue.is_idle() and (fence := queue.fence()) is not None:
            if ours is None:
                context.driver.wait_event(consumer, fence.value)
            else:
                ours.follow(fence)
    if ours is None:
        context.driver.catch_up(consumer)
    elif _observers is not None:
        _observers.event_followed(queue=ours, event=None)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _delete(managed: cython.p_void) -> cython.void:
    """The deleter of both forms, which a consumer may call on any thread."""
    if Py_IsInitialized():
        with cython.gil:
            _release(cython.cast(cython.pointer[Exported], managed))
    free(managed)


@cython.cfunc
@cython.exceptval(check=False)
def _release(block: cython.pointer[Exported]) -> cython.void:
    release(block.allocation)
    release(block.resource)


@cython.cfunc
@cython.exceptval(check=False)
def _drop_unconsumed(capsule: cython.p_void) -> cython.void:
    """A capsule's destructor, which runs with the GIL. A consumer renames a capsule that it takes."""
    name: cython.p_const_char = capsule_name(capsule)
    if name == _VERSIONED or name == _LEGACY:  # noqa: SIM109
        managed: cython.p_void = capsule_pointer(capsule, name)
        _release(cython.cast(cython.pointer[Exported], managed))
        free(managed)
