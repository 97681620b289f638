"""Compiles generated kernels, and queues them on PyTorch's current stream."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from infinirt_core.backends.ptx import Program
from infinirt_core.backends.rtc import Source
from infinirt_core.plugin import ALIGNMENT
from infinirt_nvidia import abi
from infinirt_nvidia.driver import Gpu, load_driver
from infinirt_nvidia.inductor import private
from infinirt_nvidia.inductor.kernel import LAUNCHES, Kernel, Layout, library
from infinirt_nvidia.loading import compiler_for
from infinirt_nvidia.module import PtxModule


class _Loaded(NamedTuple):
    handle: int
    ptx: str


@cache
def gpu_at(index: int) -> Gpu:
    return Gpu(load_driver(), index)


@cache
def _program(index: int, text: str) -> Program:
    kernel = Kernel.parse(text)
    return Program.compile(compiler_for(gpu_at(index)), Source(kernel.source(), f"{kernel.name}.cu"))


def compile_all(index: int, kernels: Iterable[str]) -> None:
    """Compile side by side what would otherwise be compiled at each first launch."""
    with ThreadPoolExecutor(private.config.compile_threads) as threads:
        list(threads.map(partial(_program, index), set(kernels)))


@cache
def loaded(index: int, text: str) -> _Loaded:
    gpu, program = gpu_at(index), _program(index, text)
    handle = PtxModule(gpu, program).kernel(Kernel.parse(text).name, True).handle
    # A multiprocessor must be idle to divide its memory anew, so kernels that overlap ask for the same.
    gpu.cuda.call("cuFuncSetAttribute", handle, abi.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)
    return _Loaded(handle, program.units[0].ptx)


def queue(text: str, tensors: Sequence[Any], is_early: bool = False) -> None:
    """Launch a kernel on tensors that have its layouts. If it `is_early`, it overlaps the one before it."""
    kernel, device = Kernel.parse(text), tensors[0].device
    addresses = (ctypes.c_uint64 * len(tensors))(*[each.data_ptr() for each in tensors])
    start = ctypes.addressof(addresses)
    parameters = (ctypes.c_uint64 * len(tensors))(*range(start, start + ctypes.sizeof(addresses), 8))
    early = abi.CUlaunchAttribute(abi.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, value=(1,))
    geometry = kernel.blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes
    stream = torch.cuda.current_stream(device).cuda_stream
    config = abi.CUlaunchConfig(*geometry, stream, ctypes.addressof(early), is_early)
    handle = loaded(device.index, text).handle
    gpu_at(device.index).cuda.call("cuLaunchKernelEx", ctypes.byref(config), handle, parameters, None)


def launch(
    text: str, operands: list[Any], caches: Sequence[Any] = (), queue: Callable[..., None] = queue
) -> Any:
    kernel = Kernel.parse(text)
    given = list(map(_laid_out, [*operands, *caches], [*kernel.operands, *kernel.caches]))
    results = kernel.empty_results(operands[0].device)
    queue(text, [*given, *results])
    for cache_, written in zip(caches, given[len(operands) :], strict=True):
        if written is not cache_:
            cache_.copy_(written)
    return results[0] if caches else results


def _laid_out(tensor: Any, layout: Layout) -> Any:
    """Inductor keeps strides, but an argument or a weight may start at any address."""
    strides = zip(tensor.shape, tensor.stride(), layout.strides, strict=True)
    if any(size > 1 and found != wanted for size, found, wanted in strides):
        return layout.empty(tensor.device).copy_(tensor)
    if tensor.data_ptr() % ALIGNMENT:
        return tensor.as_strided([layout.span], [1]).clone().as_strided(layout.shape, layout.strides)
    return tensor


for _launch in LAUNCHES:
    library.impl(_launch, launch, "CUDA")
