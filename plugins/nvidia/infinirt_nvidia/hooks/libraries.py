"""Hooks for other libraries' memory, streams and profilers."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module

from infinirt_core.plugin import hookimpl
from infinirt_core.plugin.errors import CaptureError
from infinirt_nvidia import abi
from infinirt_nvidia.driver import Gpu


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
    return _private_pools(device.index)


@contextmanager
def _private_pools(index: int) -> Iterator[list[object]]:
    """Give PyTorch and CuPy pools of their own, so that what they free is never given to other work."""
    pools: list[object] = []
    in_use = _libraries_in_use()
    with ExitStack() as stack:
        if "torch" in in_use:
            cuda = sys.modules["torch"].cuda
            with cuda.device(index):
                pools.append(cuda.MemPool())
            stack.enter_context(cuda.use_mem_pool(pools[-1], index))
        if "cupy" in in_use:
            cuda = sys.modules["cupy"].cuda
            pools.append(pool := cuda.MemoryPool())
            stack.enter_context(cuda.using_allocator(pool.malloc))
        yield pools
    if late := _libraries_in_use() - in_use:
        raise CaptureError(
            f"{late.pop()} first used the GPU inside the capture, so its memory could not be kept for the "
            "graph; use it once beforehand"
        )


def _libraries_in_use() -> set[str]:
    found = {"torch", "cupy"} & sys.modules.keys()
    return found - {"torch"} if "torch" in found and not sys.modules["torch"].cuda.is_initialized() else found


@hookimpl
def range_push(label: str) -> None:
    import_module("nvtx").push_range(label, domain="infinirt")


@hookimpl
def range_pop() -> None:
    import_module("nvtx").pop_range("infinirt")
