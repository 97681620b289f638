"""Hooks for other devices, processes and libraries."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module

from infinirt_core.plugin import hookimpl
from infinirt_core.plugin.errors import CaptureError
from infinirt_nvidia.driver import Gpu

_IPC_HANDLE_BYTES = 64
_LAZY_PEER_ACCESS = 1
# The driver shares whole pages, and packs smaller allocations into one.
_PAGE_BYTES = 2 << 20
_DEVICE_POINTER = 3


@hookimpl
def copy_peer(device: Gpu, dst: int, src: int, nbytes: int, stream: int) -> None:
    # All devices share one address space, so the driver knows where each side is.
    device.cuda.call("cuMemcpyAsync", dst, src, nbytes, stream)


@hookimpl
def shared_alloc(device: Gpu, nbytes: int) -> tuple[int, bytes]:
    address = device.cuda.get("cuMemAlloc_v2", -(-nbytes // _PAGE_BYTES) * _PAGE_BYTES)
    token = ctypes.create_string_buffer(_IPC_HANDLE_BYTES)
    try:
        device.cuda.call("cuIpcGetMemHandle", token, address)
    except BaseException:
        device.cuda.call("cuMemFree_v2", address)
        raise
    return address, token.raw


@hookimpl
def shared_open(device: Gpu, token: bytes) -> int:
    from cuda.bindings import driver

    handle = driver.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), token, _IPC_HANDLE_BYTES)
    status, address = driver.cuIpcOpenMemHandle(handle, _LAZY_PEER_ACCESS)
    if status:
        raise device.cuda.error(int(status), "opening a shared buffer, which another live process must hold,")
    device.opened.append(int(address))
    return int(address)


@hookimpl
def shared_close(device: Gpu, address: int) -> None:
    if address in device.opened:
        device.opened.remove(address)
        device.cuda.call("cuIpcCloseMemHandle", address)
    else:
        device.cuda.call("cuMemFree_v2", address)


@hookimpl
def can_reach(device: Gpu, address: int) -> bool:
    return (
        device.cuda.status("cuPointerGetAttribute", ctypes.byref(ctypes.c_uint64()), _DEVICE_POINTER, address)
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
