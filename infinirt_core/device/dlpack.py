"""Tensors to and from other libraries, with no copy."""

from __future__ import annotations

from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, Any

from cython.cimports.cpython.pycapsule import PyCapsule_SetName
from cython.cimports.cpython.ref import Py_INCREF
from cython.cimports.infinirt_core.device.tensor import blank_view, make_dense
from cython.cimports.libc.stdlib import calloc, free

from infinirt_core.device.checks import wrong_type
from infinirt_core.device.device import Device
from infinirt_core.device.driver import Driver
from infinirt_core.device.dtype import DataType
from infinirt_core.device.queue import Queue
from infinirt_core.device.selection import open_device
from infinirt_core.device.stream import Stream
from infinirt_core.device.tensor import TensorView, provide_export
from infinirt_core.device.upkeep import drain_all
from infinirt_core.plugin.discovery import load_plugin, plugin_names
from infinirt_core.plugin.errors import (
    ArgumentError,
    ArgumentTypeError,
    DeviceMismatchError,
    UnsupportedError,
)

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

    from infinirt_core import cython_types as cython
    from infinirt_core.device.memory import borrow
    from infinirt_core.device.queue import _captures, admit_outside_captures, current_observers
else:
    import cython

HOST = 1
# Ordinary host memory, and that pinned by CUDA and by ROCm.
HOST_KINDS = (HOST, 3, 11)
_READ_ONLY = 1
_NO_ORDERING = -1
_LEGACY_STREAM = 1
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}
_ENCODED: dict[Any, Any] = {
    dtype: (_CODES[dtype.rstrip("0123456789")], 8 * dtype.itemsize) for dtype in DataType
}
_DECODED = {encoded: dtype for dtype, encoded in _ENCODED.items()}
_devices: dict[object, Device] = {}


@cython.cclass
class _Loan:
    """Another library's tensor, given back when nothing uses it."""

    managed: cython.p_void
    deleter: Deleter

    def __dealloc__(self) -> None:
        if self.deleter != cython.NULL:
            self.deleter(self.managed)


def from_dlpack(producer: Any, stream: Any = None) -> TensorView:
    """View another library's array in place.

    Its pending work is ordered before `stream`, or without one, waited for. Neither is done in a capture.
    """
    if not hasattr(producer, "__dlpack__"):
        wrong_type(producer, "the producer", "an array with a __dlpack__ method")
    if stream is not None and not isinstance(stream, Stream):
        wrong_type(stream, "stream", "a Stream")
    queue: Queue | None = None if stream is None else stream._use()
    if not isinstance(producer, TensorView):
        return import_tensor(producer, queue)
    if queue is not None:
        producer._admit(queue.driver, False)
        _order_before(queue.driver, False, queue.handle)
    return producer


def import_tensor(producer: Any, queue: Queue | None) -> TensorView:
    place = producer.__dlpack_device__()
    device = _devices.get(place)
    if device is None or device._driver.lost is not None:
        device = _devices[place] = _find_device(HOST if place[0] in HOST_KINDS else place[0], place[1])
    driver: Driver = device._driver
    if queue is not None and queue.driver is not driver:
        raise DeviceMismatchError(f"this {type(producer).__name__} is on {device}, and {queue.name} is not")
    if driver.has_host_access:
        return _consume(driver, _capsule(producer, None), producer)
    follower: Queue = device._lane if queue is None else queue
    if follower.recorder is not None or (_captures and device._capture_on_this_thread()):
        try:
            return _consume(driver, _capsule(producer, _NO_ORDERING), producer)
        except RuntimeError:  # JAX takes -1 for a stream's handle. Its work is never in the capture.
            follower, queue = device._lane, None
    follower.submitting(None)
    try:
        capsule = _capsule(producer, follower.handle or (_LEGACY_STREAM if device._is_cuda else 0))
    finally:
        follower.submitted()
    view = _consume(driver, capsule, producer)
    if queue is None:
        follower.drain(inf)
    return view


@cython.cfunc
def _capsule(producer: Any, stream: object) -> object:
    try:
        try:
            return producer.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # The protocol's way to meet a producer older than 1.0.
            return producer.__dlpack__(stream=stream)
    except BufferError as error:
        raise ArgumentError(f"this {type(producer).__name__} cannot be used in place: {error}") from error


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
    keeper = view._memory.export()
    _order_before(view._memory.driver, place[0] == HOST, stream)
    rank: cython.size_t = view._at.rank
    block: cython.p_char = cython.cast(cython.p_char, calloc(1, cython.sizeof(Versioned) + 16 * rank))
    if block == cython.NULL:
        raise MemoryError
    new: cython.pointer[Versioned] = cython.cast(cython.pointer[Versioned], block)
    old: cython.pointer[Legacy] = cython.cast(cython.pointer[Legacy], block)
    tensor: cython.pointer[Tensor] = cython.address(new.tensor) if versioned else cython.address(old.tensor)
    tensor.data, tensor.ndim, tensor.lanes = view._address, rank, 1
    tensor.device_type, tensor.device_id = place
    tensor.code, tensor.bits = _ENCODED[view._dtype]
    tensor.shape = cython.cast(cython.p_longlong, block + cython.sizeof(Versioned))
    tensor.strides = tensor.shape + rank
    for axis in range(rank):
        tensor.shape[axis], tensor.strides[axis] = view._at.shape[axis], view._at.strides[axis]
    Py_INCREF(keeper)
    if versioned:
        new.major, new.flags = 1, _READ_ONLY if view._memory.readonly else 0
        new.context, new.deleter = cython.cast(cython.p_void, keeper), _delete_versioned
        return new_capsule(block, b"dltensor_versioned", cython.cast(cython.p_void, _drop_unconsumed))
    old.context, old.deleter = cython.cast(cython.p_void, keeper), _delete_legacy
    return new_capsule(block, b"dltensor", cython.cast(cython.p_void, _drop_unconsumed))


@cython.cfunc
def _order_before(driver: Driver, on_host: cython.bint, stream: Any) -> None:
    if stream == _NO_ORDERING:
        return
    queue: Queue
    if on_host and stream is None:
        admit_outside_captures("exporting a tensor to the host")
        drain_all(driver, inf)
        return
    consumer = _LEGACY_STREAM if stream is None else stream
    ours: Queue | None = None
    for queue in tuple(driver.queues):
        if queue.handle == consumer:
            ours = queue
    if ours is None and on_host:
        raise BufferError("host memory is exported with stream=None")
    if (_captures and driver.device._capture_on_this_thread()) or (
        ours is not None and ours.recorder is not None
    ):
        return
    for queue in tuple(driver.queues):
        if queue.handle != consumer and not queue.is_idle() and (fence := queue.fence()) is not None:
            if ours is None:
                driver.wait_event(consumer, fence.value)
            else:
                ours.follow(fence)
    if ours is None:
        driver.catch_up(consumer)
    elif observers := current_observers():
        observers.event_followed(queue=ours, event=None)


def _find_device(kind: object, index: Any) -> Device:
    for name in ["cpu"] if kind == HOST else plugin_names():
        plugin = load_plugin(name)
        if plugin.devices and plugin.devices[0].dlpack_type == kind:
            return open_device(plugin, max(index, 0))
    raise UnsupportedError(f"no working plugin has the DLPack device type {kind}")


@cython.cfunc
def _consume(driver: Driver, capsule: object, producer: object) -> TensorView:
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
        # This form cannot say that an array is immutable, as JAX's are.
        with suppress(Exception):
            readonly = producer.__cuda_array_interface__["data"][1]  # type: ignore[attr-defined]
    else:
        raise ArgumentError("__dlpack__ did not return an unused DLPack capsule")
    dtype = _DECODED.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise ArgumentTypeError(f"unsupported DLPack dtype: code {tensor.code}, {tensor.bits} bits")
    view: TensorView = blank_view(dtype)
    axis: cython.int
    for axis in range(tensor.ndim):
        view._add_axis(tensor.shape[axis], 0)
    nbytes: cython.size_t = make_dense(view)
    for axis in range(0 if tensor.strides == cython.NULL else tensor.ndim):
        view._at.strides[axis] = tensor.strides[axis]
    address: cython.size_t = tensor.data + tensor.byte_offset
    if address % view._at.itemsize:
        raise ArgumentError(f"the address {address:#x} is not aligned for {dtype}")
    return view._settle(borrow(driver, loan, address, nbytes, False, readonly), address)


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


provide_export(export)
