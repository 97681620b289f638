"""Tensors to and from other libraries, with no copy."""

from __future__ import annotations

from math import inf, prod
from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.cpython.pycapsule import PyCapsule_SetName
from cython.cimports.cpython.ref import Py_INCREF
from cython.cimports.libc.stdlib import calloc, free

from infinirt_core.device.checks import wrong_type
from infinirt_core.device.device import Device
from infinirt_core.device.dtype import DataType
from infinirt_core.device.memory import borrow
from infinirt_core.device.queue import admit_outside_captures
from infinirt_core.device.selection import open_device
from infinirt_core.device.tensor import TensorView, dense_strides, strided_view
from infinirt_core.device.upkeep import drain_all
from infinirt_core.plugin.discovery import load_plugin, plugin_names
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError, UnsupportedError

if TYPE_CHECKING:
    from cython.cimports.infinirt_core.device.dlpack import (
        Deleter,
        Legacy,
        Py_IsInitialized,
        Tensor,
        Versioned,
        capsule_is_named,
        capsule_pointer,
        new_capsule,
        release,
    )

HOST = 1
_READ_ONLY = 1
_NO_ORDERING = -1
_LEGACY_STREAM = 1
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}
_ENCODED = {dtype: (_CODES[dtype.rstrip("0123456789")], 8 * dtype.itemsize) for dtype in DataType}
_DECODED = {encoded: dtype for dtype, encoded in _ENCODED.items()}


@cython.cclass
class _Loan:
    """Another library's tensor, given back when nothing uses it."""

    managed: cython.p_void
    deleter: Deleter

    def __dealloc__(self) -> None:
        if self.deleter != cython.NULL:
            self.deleter(self.managed)


def from_dlpack(producer: Any) -> TensorView:
    """View another library's array in place. Its pending work is waited for, except in a capture."""
    if isinstance(producer, TensorView):
        return producer
    if not hasattr(producer, "__dlpack__"):
        wrong_type(producer, "the producer", "an array with a __dlpack__ method")
    device = _find_device(*producer.__dlpack_device__())
    stream = None
    if device._dlpack_device()[0] != HOST:
        stream = _NO_ORDERING if device._capture_on_this_thread() else device._lane.handle
    try:
        capsule = producer.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # The protocol's way to meet a producer older than 1.0.
        capsule = producer.__dlpack__(stream=stream)
    view = _consume(device, capsule)
    if stream == device._lane.handle:
        device._lane.submitted()
        device._lane.drain(inf)
    return view


def export(
    view: TensorView,
    stream: object = None,
    max_version: Any = None,
    dl_device: Any = None,
    copy: object = None,
) -> object:
    place = view.__dlpack_device__()
    versioned: cython.bint = max_version is not None and max_version[0] >= 1
    if copy or (dl_device is not None and tuple(dl_device) != place):
        raise BufferError("a tensor is exported only in place, on its own device")
    if view._memory.readonly and not versioned:
        raise BufferError("a read-only tensor needs a consumer of DLPack 1.0 or newer")
    keeper = view._memory, view._memory.use()
    _order_before(view.device, place[0] == HOST, stream)
    rank: cython.size_t = view.ndim
    block: cython.p_char = cython.cast(cython.p_char, calloc(1, cython.sizeof(Versioned) + 16 * rank))
    if block == cython.NULL:
        raise MemoryError
    new: cython.pointer[Versioned] = cython.cast(cython.pointer[Versioned], block)
    old: cython.pointer[Legacy] = cython.cast(cython.pointer[Legacy], block)
    tensor: cython.pointer[Tensor] = cython.address(new.tensor) if versioned else cython.address(old.tensor)
    tensor.data, tensor.ndim, tensor.lanes = view._address, rank, 1
    tensor.device_type, tensor.device_id = place
    tensor.code, tensor.bits = _ENCODED[view.dtype]
    tensor.shape = cython.cast(cython.p_longlong, block + cython.sizeof(Versioned))
    tensor.strides = tensor.shape + rank
    for axis in range(rank):
        tensor.shape[axis], tensor.strides[axis] = view.shape[axis], view.strides[axis]
    Py_INCREF(keeper)
    if versioned:
        new.major, new.flags = 1, _READ_ONLY if view._memory.readonly else 0
        new.context, new.deleter = cython.cast(cython.p_void, keeper), _delete_versioned
        return new_capsule(block, b"dltensor_versioned", cython.cast(cython.p_void, _drop_unconsumed))
    old.context, old.deleter = cython.cast(cython.p_void, keeper), _delete_legacy
    return new_capsule(block, b"dltensor", cython.cast(cython.p_void, _drop_unconsumed))


def _order_before(device: Device, on_host: bool, stream: Any) -> None:
    if stream == _NO_ORDERING:
        return
    driver = device._driver
    if on_host:
        admit_outside_captures("exporting a tensor to the host")
        drain_all(driver)
        return
    consumer = _LEGACY_STREAM if stream is None else stream
    if any(queue.handle == consumer and queue.recorder is not None for queue in driver.queues):
        return
    for queue in tuple(driver.queues):
        if queue.handle != consumer and not queue.is_idle() and (fence := queue.fence()) is not None:
            driver.wait_event(consumer, fence.value)
    driver.catch_up(consumer)


def _find_device(kind: object, index: Any) -> Device:
    for name in ["cpu"] if kind == HOST else plugin_names():
        plugin = load_plugin(name)
        if plugin.devices and plugin.devices[0].dlpack_type == kind:
            return open_device(plugin, max(index, 0))
    raise UnsupportedError(f"no working plugin has the DLPack device type {kind}")


def _consume(device: Device, capsule: object) -> TensorView:
    tensor: cython.pointer[Tensor]
    loan: _Loan = _Loan()
    readonly = False
    raw: cython.p_void = cython.cast(cython.p_void, capsule)
    if capsule_is_named(raw, b"dltensor_versioned"):
        loan.managed = capsule_pointer(raw, b"dltensor_versioned")
        new: cython.pointer[Versioned] = cython.cast(cython.pointer[Versioned], loan.managed)
        if new.major != 1:
            raise UnsupportedError(f"the tensor is of DLPack {new.major}, and infinirt reads 1")
        PyCapsule_SetName(capsule, b"used_dltensor_versioned")
        loan.deleter, tensor, readonly = new.deleter, cython.address(new.tensor), bool(new.flags & _READ_ONLY)
    elif capsule_is_named(raw, b"dltensor"):
        loan.managed = capsule_pointer(raw, b"dltensor")
        old: cython.pointer[Legacy] = cython.cast(cython.pointer[Legacy], loan.managed)
        PyCapsule_SetName(capsule, b"used_dltensor")
        loan.deleter, tensor = old.deleter, cython.address(old.tensor)
    else:
        raise ArgumentError("__dlpack__ did not return an unused DLPack capsule")
    dtype = _DECODED.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise ArgumentTypeError(f"unsupported DLPack dtype: code {tensor.code}, {tensor.bits} bits")
    shape = tuple([tensor.shape[axis] for axis in range(tensor.ndim)])
    strides = dense_strides(shape)
    if tensor.strides != cython.NULL:
        strides = tuple([tensor.strides[axis] for axis in range(tensor.ndim)])
    address = tensor.data + tensor.byte_offset
    memory = borrow(device._driver, loan, address, prod(shape) * dtype.itemsize, False, readonly)
    return strided_view(memory, address, dtype, shape, strides)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _delete(managed: cython.p_void, keeper: cython.p_void) -> cython.void:
    if Py_IsInitialized():
        with cython.gil:
            release(keeper)
    free(managed)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _delete_versioned(managed: cython.p_void) -> cython.void:
    _delete(managed, cython.cast(cython.pointer[Versioned], managed).context)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _delete_legacy(managed: cython.p_void) -> cython.void:
    _delete(managed, cython.cast(cython.pointer[Legacy], managed).context)


@cython.cfunc
@cython.exceptval(check=False)
def _drop_unconsumed(capsule: cython.p_void) -> cython.void:
    if capsule_is_named(capsule, b"dltensor_versioned"):
        _delete_versioned(capsule_pointer(capsule, b"dltensor_versioned"))
    elif capsule_is_named(capsule, b"dltensor"):
        _delete_legacy(capsule_pointer(capsule, b"dltensor"))
