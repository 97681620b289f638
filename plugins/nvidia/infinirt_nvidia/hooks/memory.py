"""Hooks for memory: the device's, pinned, and other devices' and processes'."""

from __future__ import annotations

import ctypes

from infinirt_core.plugin import hookimpl
from infinirt_nvidia import abi
from infinirt_nvidia.driver import Gpu

# The driver shares whole pages, and packs smaller allocations into one.
_PAGE_BYTES = 2 << 20


@hookimpl
def mem_alloc(device: Gpu, nbytes: int) -> int:
    return device.cuda.get("cuMemAlloc_v2", nbytes)


@hookimpl
def mem_free(device: Gpu, address: int) -> None:
    device.cuda.call("cuMemFree_v2", address)


@hookimpl
def host_alloc(device: Gpu, nbytes: int) -> int:
    return device.cuda.get("cuMemAllocHost_v2", nbytes)


@hookimpl
def host_free(device: Gpu, address: int) -> None:
    device.cuda.call("cuMemFreeHost", address)


@hookimpl
def copy_peer(device: Gpu, dst: int, src: int, nbytes: int, stream: int) -> None:
    # All devices share one address space, so the driver knows where each side is.
    device.cuda.call("cuMemcpyAsync", dst, src, nbytes, stream)


@hookimpl
def shared_alloc(device: Gpu, nbytes: int) -> tuple[int, bytes]:
    address = device.cuda.get("cuMemAlloc_v2", -(-nbytes // _PAGE_BYTES) * _PAGE_BYTES)
    token = ctypes.create_string_buffer(abi.CU_IPC_HANDLE_SIZE)
    try:
        device.cuda.call("cuIpcGetMemHandle", token, address)
    except BaseException:
        device.cuda.call("cuMemFree_v2", address)
        raise
    return address, token.raw


@hookimpl
def shared_open(device: Gpu, token: bytes) -> int:
    address, handle = ctypes.c_uint64(), abi.CUipcMemHandle.from_buffer_copy(token)
    open_handle = device.cuda.library.function(
        "cuIpcOpenMemHandle_v2", ctypes.c_void_p, abi.CUipcMemHandle, ctypes.c_uint
    )
    if status := open_handle(ctypes.byref(address), handle, abi.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS):
        raise device.cuda.error(status, "opening a shared buffer, which another live process must hold,")
    device.opened.append(address.value)
    return address.value


@hookimpl
def shared_close(device: Gpu, address: int) -> None:
    if address in device.opened:
        device.opened.remove(address)
        device.cuda.call("cuIpcCloseMemHandle", address)
    else:
        device.cuda.call("cuMemFree_v2", address)
