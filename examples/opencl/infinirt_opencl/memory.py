"""Allocation, copies and fills."""

from __future__ import annotations

import pyopencl as cl

from infinirt_core.plugin import ALIGNMENT
from infinirt_core.plugin.errors import OutOfMemoryError

from .card import Card, hook, span


def allocate(device: Card, table: dict[int, cl.SVMAllocation], nbytes: int, flags: int) -> int:
    try:
        block = cl.SVMAllocation(device.context, nbytes, ALIGNMENT, cl.svm_mem_flags.READ_WRITE | flags)
    except cl.Error as error:
        raise OutOfMemoryError(f"clSVMAlloc could not give {nbytes} bytes", code=error.code) from error
    table[block.svm_ptr] = block
    return int(block.svm_ptr)


@hook
def mem_info(device: Card) -> tuple[int, int]:
    total = device.cl.global_mem_size  # OpenCL does not tell how much is free.
    return max(0, total - sum(block.size for block in list(device.blocks.values()))), total


@hook
def mem_alloc(device: Card, nbytes: int) -> int:
    return allocate(device, device.blocks, nbytes, 0)


@hook
def mem_free(device: Card, address: int) -> None:
    device.blocks.pop(address).release()


@hook
def host_alloc(device: Card, nbytes: int) -> int:
    return allocate(device, device.pinned, nbytes, cl.svm_mem_flags.SVM_FINE_GRAIN_BUFFER)


@hook
def host_free(device: Card, address: int) -> None:
    device.pinned.pop(address).release()


@hook
def copy(device: Card, dst: int, src: int, nbytes: int, stream: int) -> None:
    queue = device.queues[stream]
    queue.submit(cl.enqueue_copy(queue.cl, span(dst, nbytes), span(src, nbytes), is_blocking=False))


@hook
def fill(device: Card, dst: int, byte: int, nbytes: int, stream: int) -> None:
    queue = device.queues[stream]
    queue.submit(cl.enqueue_svm_memfill(queue.cl, span(dst, nbytes), bytes([byte])))
