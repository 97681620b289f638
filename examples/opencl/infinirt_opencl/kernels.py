"""Modules and launches."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import pyopencl as cl

from infinirt_core.plugin import SLOT_BYTES, Dim3, KernelInfo, LoadedModule, ParamInfo
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError, CompileError

from .card import Card, hook, span
from .translation import quote_lines, translate

_POINTER = ParamInfo(SLOT_BYTES, ("pointer",))
_SCALARS = {
    **{
        sign + name: ParamInfo(size, ("integer",), dtype=f"{sign}int{8 * size}")
        for name, size in {"char": 1, "short": 2, "int": 4, "long": 8}.items()
        for sign in ("", "u")
    },
    "float": ParamInfo(4, ("float",), dtype="float32"),
    "double": ParamInfo(8, ("float",), dtype="float64"),
}


class Kernel:
    """OpenCL keeps arguments in the kernel, and sets them one by one, pointers apart from values."""

    def __init__(self, program: cl.Program, kernel: cl.Kernel, params: Sequence[ParamInfo]) -> None:
        self.program, self.cl, self.params = program, kernel, params
        self.lock = threading.Lock()

    @contextmanager
    def bound(self, values: Iterable[bytes]) -> Iterator[cl.Kernel]:
        """Give the kernel its arguments, and keep other threads off it until the block has queued it."""
        with self.lock:
            for index, (param, value) in enumerate(zip(self.params, values, strict=True)):
                if param.kinds == _POINTER.kinds:
                    address = int.from_bytes(value, "little")
                    self.cl.set_arg(index, span(address, 1) if address else None)
                else:
                    self.cl.set_arg(index, value[: param.size])
            yield self.cl


def global_size(grid: Dim3, block: Dim3) -> tuple[int, ...]:
    return tuple(blocks * threads for blocks, threads in zip(grid, block, strict=True))


def read_params(kernel: cl.Kernel) -> tuple[ParamInfo, ...] | None:
    """Read a kernel's parameters. Return None if the driver has no signature, or a type's size is unknown."""
    try:
        types = [kernel.get_arg_info(index, cl.kernel_arg_info.TYPE_NAME) for index in range(kernel.num_args)]
        return tuple(_POINTER if name.endswith("*") else _SCALARS[name] for name in types)
    except (cl.Error, KeyError):
        return None


def build(*arguments: object) -> LoadedModule:
    try:
        program = cl.Program(*arguments).build("-cl-kernel-arg-info -w", cache_dir=False)
    except cl.Error as error:
        raise CompileError(str(error), code=error.code) from error
    return LoadedModule(program, bytes(program.binaries[0]))


@hook
def module_compile(device: Card, source: str, filename: str) -> LoadedModule:
    try:
        return build(device.context, translate(source, filename))
    except CompileError as error:
        raise CompileError(quote_lines(str(error), source, filename), code=error.code) from error


@hook
def module_load(device: Card, image: bytes) -> LoadedModule:
    return build(device.context, [device.cl], [image])


@hook
def module_unload(device: Card, module: cl.Program) -> None:
    for handle, kernel in list(device.kernels.items()):
        if kernel.program is module:
            del device.kernels[handle]


@hook
def kernel_lookup(device: Card, module: cl.Program, name: str, declared: Sequence[ParamInfo]) -> KernelInfo:
    try:
        kernel = cl.Kernel(module, name)
    except cl.Error as error:
        raise ArgumentError(f"the module has no kernel {name!r}", code=error.code) from error
    params = read_params(kernel)
    if params is None and len(declared) != kernel.num_args:
        raise ArgumentTypeError(f"{name} has {kernel.num_args} parameters, which must all be declared")
    return KernelInfo(
        device.kernels.add(Kernel(module, kernel, params or declared)),
        params,
        max_threads=kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device.cl),
        max_shared=0,
        max_block=tuple(device.cl.max_work_item_sizes[:3]),
        max_grid=(0x7FFFFFFF, 0x7FFFFFFF, 0x7FFFFFFF),
    )


@hook
def launch(device: Card, kernel: int, grid: Dim3, block: Dim3, params: int, stream: int) -> None:
    queue, found = device.queues[stream], device.kernels[kernel]
    addresses = (ctypes.c_size_t * len(found.params)).from_address(params)
    values = [ctypes.string_at(at, param.size) for at, param in zip(addresses, found.params, strict=True)]
    with found.bound(values) as ready:
        queue.submit(cl.enqueue_nd_range_kernel(queue.cl, ready, global_size(grid, block), block))
