"""The CPU plugin's hooks."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from infinirt_core.backends.cpu.memory import Heap, SharedMemory
from infinirt_core.backends.cpu.workers import plans, streams
from infinirt_core.plugin import (
    SLOT_BYTES,
    Capability,
    DeviceInfo,
    Dim3,
    KernelInfo,
    LoadedModule,
    NativeCalls,
    NodePatch,
    Step,
    hookimpl,
    unsupported,
)
from infinirt_core.plugin._threads import bodies, jobs
from infinirt_core.plugin.errors import CheckError, DeviceError, Error, OutOfMemoryError

if TYPE_CHECKING:
    from infinirt_core.backends.cpu.module import CpuModule
    from infinirt_core.backends.cpu.shared_object import SharedObject

interface_version = (1, 1)

_DLPACK_CPU = 1
_NO_MEMORY = 2


def _core_count() -> int:
    return len(os.sched_getaffinity(0))


class Cpu:
    def __init__(self) -> None:
        self.heap = Heap()
        self.shared = SharedMemory()
        self.crew = jobs.new_crew(_core_count())
        self.idle_streams: list[int] = []
        self.graphs: dict[int, tuple[Sequence[Step], dict[Step, int]]] = {}
        self.graph_numbers = itertools.count(1)


@hookimpl
def probe() -> Sequence[DeviceInfo]:
    return [DeviceInfo(f"{os.uname().machine} CPU, {_core_count()} cores", True, _DLPACK_CPU)]


@hookimpl
def open_device() -> Cpu:
    return Cpu()


@hookimpl
def capabilities() -> Mapping[str, Capability]:
    needless = unsupported("a node costs the CPU only a function call")
    unshared = unsupported("no other library queues work on CPU streams")
    return {
        "host_access": Capability(),
        "kernels": Capability(limits={"threads_per_block": 1024, "cores": _core_count()}),
        "compile": Capability(reason="CUDA C through NVRTC and LLVM, without textures, wgmma or clusters"),
        "compile_options": Capability(),
        "struct_arguments": Capability(),
        "clusters": unsupported("a block runs on one core, by itself"),
        "ranges": unsupported("the CPU has no vendor's profiler"),
        **dict.fromkeys(("fused_copies", "merged_launches", "early_launch"), needless),
        **dict.fromkeys(("foreign_capture", "foreign_graphs"), unshared),
    }


@hookimpl
def native_calls() -> NativeCalls:
    return streams.CALLS


@hookimpl
def describe_error(status: int) -> Error:
    if status == _NO_MEMORY:
        return OutOfMemoryError(
            "the host has no memory left for a kernel's threads or its queue", code=status
        )
    from infinirt_core.backends.cpu.workers.checks import CHECK_FAILED
    from infinirt_core.backends.cpu.workers.services import fault_of

    code, message = fault_of(status) or (status, "a kernel on the CPU trapped or failed an assert")
    return CheckError(message) if code == CHECK_FAILED else DeviceError(message, code=code)


@hookimpl
def mem_alloc(device: Cpu, nbytes: int) -> int:
    return device.heap.allocate(nbytes)


@hookimpl
def mem_free(device: Cpu, address: int) -> None:
    device.heap.free(address)


@hookimpl
def host_alloc(device: Cpu, nbytes: int) -> int:
    return device.heap.allocate(nbytes)


@hookimpl
def host_free(device: Cpu, address: int) -> None:
    device.heap.free(address)


@hookimpl
def shared_alloc(device: Cpu, nbytes: int) -> tuple[int, bytes]:
    if nbytes > device.heap.available():
        raise OutOfMemoryError(f"the host has no room for {nbytes} bytes")
    return device.shared.allocate(nbytes)


@hookimpl
def shared_open(device: Cpu, token: bytes, nbytes: int) -> int:
    return device.shared.open(token, nbytes)


@hookimpl
def shared_close(device: Cpu, address: int) -> None:
    device.shared.close(address)


@hookimpl
def mem_info(device: Cpu) -> tuple[int, int]:
    return device.heap.available(), device.heap.total


@hookimpl
def stream_create(device: Cpu) -> int:
    try:
        return device.idle_streams.pop()
    except IndexError:
        return streams.create_stream(device.crew)


@hookimpl
def stream_destroy(device: Cpu, stream: int) -> None:
    device.idle_streams.append(stream)


@hookimpl
def event_create(timing: bool) -> int:
    return streams.create_event(timing)


@hookimpl
def event_destroy(event: int) -> None:
    streams.destroy_event(event)


@hookimpl
def event_elapsed(start: int, end: int) -> float:
    return (streams.event_nanoseconds(end) - streams.event_nanoseconds(start)) / 1e6


@hookimpl
def module_compile(source: str, filename: str, options: Sequence[str]) -> LoadedModule:
    from infinirt_core.backends.cpu.module import CpuModule, compiler
    from infinirt_core.backends.ptx.program import Program
    from infinirt_core.backends.rtc.compiler import Source

    program = Program.compile(compiler(), Source(source, filename, options))
    return program.loaded_as(CpuModule(program))


@hookimpl
def module_load(image: bytes) -> LoadedModule:
    from infinirt_core.backends.cpu.module import CpuModule
    from infinirt_core.backends.cpu.shared_object import SharedObject
    from infinirt_core.backends.ptx.program import Program
    from infinirt_core.backends.ptx.unit import read_ptx, unit_in

    unit = unit_in(image) or read_ptx(image)
    return LoadedModule(SharedObject(image) if unit is None else CpuModule(Program(unit)), image)


@hookimpl
def ptx_architecture() -> int:
    return 80  # For a later one, compilers use clusters, bulk copies and `wgmma`.


@hookimpl
def module_variable(module: CpuModule | SharedObject, name: str) -> tuple[int, int]:
    return module.variable(name)


@hookimpl
def kernel_specialize(kernel: int, block: Dim3, cooperative: bool, checked: bool) -> int:
    from infinirt_core.backends.cpu.compiler.layouts import layout_for
    from infinirt_core.backends.cpu.module import owners

    module, unit, symbol = owners[kernel]
    return module.specialize(unit, symbol, layout_for(block, cooperative, checked))


@hookimpl
def module_unload(module: CpuModule | SharedObject) -> None:
    module.unload()


@hookimpl
def kernel_lookup(module: CpuModule | SharedObject, name: str) -> KernelInfo:
    return module.kernel(name)


@hookimpl
def strided_kernel() -> int:
    return bodies.STRIDED_KERNEL


@hookimpl
def element_fill_kernel() -> int:
    return bodies.ELEMENT_FILL_KERNEL


@hookimpl
def graph_build(device: Cpu, steps: Sequence[Step]) -> int:
    number = next(device.graph_numbers)
    device.graphs[number] = steps, {}
    return number


@hookimpl
def graph_instantiate(device: Cpu, graph: int) -> int:
    return plans.new_plan(device.crew, *device.graphs[graph])


@hookimpl
def graph_patches(device: Cpu, graph: int, executable: int) -> Sequence[NodePatch]:
    (steps, offsets), staged = device.graphs[graph], plans.stage_slots(executable)
    return [NodePatch(staged + SLOT_BYTES * offsets[step]) for step in steps if step.patchable]


@hookimpl
def graph_destroy(device: Cpu, graph: int) -> None:
    del device.graphs[graph]


@hookimpl
def graph_exec_destroy(executable: int) -> None:
    plans.free_plan(executable)
