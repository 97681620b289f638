"""`cl_khr_command_buffer`, through ctypes, since pyopencl does not bind it."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from ctypes import c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

import pyopencl as cl

from infinirt_core.plugin import CopyOp, FillOp, KernelOp, Op
from infinirt_core.plugin.errors import DeviceError, UnsupportedError

from .card import Card, Queue
from .kernels import global_size

_EXTENSION = "cl_khr_command_buffer"
# The extension is provisional, and its functions' arguments change between revisions.
_REVISION = (0, 9, 6)
_FLAGS_PROPERTY, _SIMULTANEOUS_USE = 0x1293, 1
# A command takes its buffer, a queue and properties, then its own arguments, then how it is ordered.
_FIRST, _LAST = (c_void_p,) * 3, (c_uint, c_void_p, c_void_p, c_void_p)
_SIGNATURES = {
    "clCreateCommandBufferKHR": (c_void_p, c_uint, c_void_p, c_void_p, c_void_p),
    "clFinalizeCommandBufferKHR": (c_int, c_void_p),
    "clReleaseCommandBufferKHR": (c_int, c_void_p),
    "clEnqueueCommandBufferKHR": (c_int, c_uint, c_void_p, c_void_p, c_uint, c_void_p, c_void_p),
    "clCommandSVMMemcpyKHR": (c_int, *_FIRST, c_void_p, c_void_p, c_size_t, *_LAST),
    "clCommandSVMMemFillKHR": (c_int, *_FIRST, c_void_p, c_void_p, c_size_t, c_size_t, *_LAST),
    "clCommandNDRangeKernelKHR": (c_int, *_FIRST, c_void_p, c_uint, c_void_p, c_void_p, c_void_p, *_LAST),
}


def why_unusable(device: Card) -> str:
    if _EXTENSION not in device.cl.extensions.split():
        return f"the device has no {_EXTENSION}"
    packed = next(each.version for each in device.cl.extensions_with_version if each.name == _EXTENSION)
    revision = packed >> 22, packed >> 12 & 0x3FF, packed & 0xFFF
    return "" if revision == _REVISION else f"its {_EXTENSION} has revision {revision}, not {_REVISION}"


@cache
def _function(platform: int, name: str) -> Any:
    find = ctypes.CDLL(cl._cl.__file__).clGetExtensionFunctionAddressForPlatform
    find.restype, find.argtypes = c_void_p, (c_void_p, ctypes.c_char_p)
    return ctypes.CFUNCTYPE(*_SIGNATURES[name])(find(platform, name.encode()))


class CommandBuffer:
    """Copies, fills and launches, recorded once. They run in order, so they need no sync points."""

    def __init__(self, device: Card, ops: Iterable[Op]) -> None:
        self._device, self._recording_queue = device, Queue(device.context)
        queues = (c_void_p * 1)(self._recording_queue.cl.int_ptr)
        properties, status = (c_uint64 * 3)(_FLAGS_PROPERTY, _SIMULTANEOUS_USE, 0), c_int()
        create = _function(device.cl.platform.int_ptr, "clCreateCommandBufferKHR")
        self._handle = create(1, queues, properties, ctypes.byref(status))
        if status.value:
            raise DeviceError("clCreateCommandBufferKHR failed", code=status.value)
        try:
            for op in ops:
                self._add(op)
            self._call("clFinalizeCommandBufferKHR", self._handle)
        except BaseException:
            self.release()
            raise

    def enqueue(self, queue: Queue) -> None:
        queues, event = (c_void_p * 1)(queue.cl.int_ptr), c_void_p()
        self._call("clEnqueueCommandBufferKHR", 1, queues, self._handle, 0, None, ctypes.byref(event))
        queue.submit(cl.Event.from_int_ptr(event.value, retain=False))

    def release(self) -> None:
        self._call("clReleaseCommandBufferKHR", self._handle)

    def _add(self, op: Op) -> None:
        if isinstance(op, CopyOp):
            self._command("clCommandSVMMemcpyKHR", op.dst, op.src, op.nbytes)
        elif isinstance(op, FillOp):
            self._command("clCommandSVMMemFillKHR", op.dst, bytes([op.byte]), 1, op.nbytes)
        elif isinstance(op, KernelOp):
            kernel = self._device.kernels[op.kernel]
            starts = zip(op.offsets(), kernel.params, strict=False)
            sizes = (c_size_t * 3)(*global_size(op.grid, op.block)), (c_size_t * 3)(*op.block)
            with kernel.bound([op.arguments[at : at + param.size] for at, param in starts]) as ready:
                self._command("clCommandNDRangeKernelKHR", ready.int_ptr, 3, None, *sizes)
        else:
            raise UnsupportedError(f"a command buffer cannot hold a {op.kind} node")

    def _command(self, name: str, *arguments: object) -> None:
        self._call(name, self._handle, None, None, *arguments, 0, None, None, None)

    def _call(self, name: str, *arguments: object) -> None:
        if status := _function(self._device.cl.platform.int_ptr, name)(*arguments):
            raise DeviceError(f"{name} failed", code=status)
