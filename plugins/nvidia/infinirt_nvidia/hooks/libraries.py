"""Hooks for other libraries' memory, streams and profilers."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module

from infinirt_core.plugin import Tracing, hookimpl
from infinirt_core.plugin.errors import CaptureError
from infinirt_nvidia import abi
from infinirt_nvidia.driver import Gpu
from infinirt_nvidia.graph.loans import loan_for


@hookimpl
def can_reach(device: Gpu, address: int) -> bool:
    return (
        device.cuda.status(
            "cuPointerGetAttribute",
            ctypes.byref(ctypes.c_uint64()),
            abi.CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
            address,
        )
        == 0
    )


@hookimpl
def is_own_stream(device: Gpu, stream: int) -> bool:
    return device.cuda.get_last("cuStreamGetCtx", stream) == device.context


@hookimpl
def capture_guard(device: Gpu) -> AbstractContextManager[object]:
    return _private_pool()


@contextmanager
def _private_pool() -> Iterator[object]:
    """Give CuPy a pool of its own, so that what it frees is never given to other work."""
    if "cupy" in sys.modules:
        cuda = sys.modules["cupy"].cuda
        pool = cuda.MemoryPool()
        with cuda.using_allocator(pool.malloc):
            yield pool
        return
    yield None
    if "cupy" in sys.modules:
        raise CaptureError(
            "cupy first used the GPU inside the capture, so its memory could not be kept for the graph; "
            "use it once beforehand"
        )


@hookimpl
def capture_loan(device: Gpu, stream: int) -> Callable[[], bool]:
    return loan_for(device.cuda, stream)


@hookimpl
def trace_calls(device: Gpu, callback: int) -> AbstractContextManager[Tracing]:
    from infinirt_nvidia.tracing import trace  # Few programs need it.

    return trace(device, callback)


@hookimpl
def extension(device: Gpu, name: str) -> object:
    # The kernels need Ampere's tensor cores and asynchronous copies, and NVRTC a driver for CUDA 12.
    if name != "inductor" or device.architecture < 80 or device.cuda.version < 12000:
        return None
    return import_module("infinirt_nvidia.inductor.extension").Extension(device)


@hookimpl
def range_push(label: str) -> None:
    import_module("nvtx").push_range(label, domain="infinirt")


@hookimpl
def range_pop() -> None:
    import_module("nvtx").pop_range("infinirt")
