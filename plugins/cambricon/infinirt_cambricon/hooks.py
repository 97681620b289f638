"""The plugin's hooks."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from infinirt_cambricon.cnrt import Cnrt, load_cnrt
from infinirt_core.backends.rtc import VendorCompiler, compiler_beside, source_of
from infinirt_core.plugin import (
    Activation,
    Capability,
    DeviceInfo,
    Dim3,
    KernelInfo,
    KernelOp,
    LoadedModule,
    MemcpyKind,
    NativeCalls,
    hookimpl,
    unsupported,
)
from infinirt_core.plugin.errors import ArgumentError, Error, LibraryNotFoundError, UnsupportedError
from infinirt_core.plugin.library import Api

_DIRECTIONS = {MemcpyKind.HOST_TO_DEVICE: 0, MemcpyKind.DEVICE_TO_DEVICE: 1, MemcpyKind.DEVICE_TO_HOST: 2}
_NO_TIMING = 4
_RELAXED = 2
# A task's class is the number of cores that run it together: a block task, then the union tasks.
_BLOCK_TASKS = 1
_TASK_CLASSES = (_BLOCK_TASKS, 4, 8, 16)
_ISA_VERSION = 0x20A
_COMPILER_CALLS = {
    "CreateProgram": "CreateCode",
    "CompileProgram": "CompileCode",
    "DestroyProgram": "DestroyCode",
    "GetProgramLog": "GetCompilationLog",
    "GetProgramLogSize": "GetCompilationLogSize",
}
_SYMBOLS = {
    "fill": ["cnrtMemsetAsync"],
    "timing": ["cnrtNotifierElapsedTime"],
    "host_functions": ["cnrtInvokeHostFunc"],
    "graph": [
        *("cnrtQueueBeginCapture", "cnrtQueueEndCapture", "cnrtTaskTopoInstantiate", "cnrtTaskTopoDestroy"),
        *("cnrtTaskTopoEntityInvoke", "cnrtTaskTopoEntityDestroy"),
    ],
}


class Mlu:
    def __init__(self, cnrt: Cnrt, index: int) -> None:
        self.cnrt = cnrt
        self.index = index
        # The queue of each notifier's latest record, until that is seen to be reached.
        self.queue_of: dict[int, int] = {}
        self.queues: set[int] = set()

    def driver(self) -> Api:
        """CNDrv, with a context. Setting the device is what gives a thread one."""
        self.cnrt.call("cnrtSetDevice", self.index)
        return self.cnrt.driver

    @cached_property
    def compiler(self) -> VendorCompiler:
        driver, flags = self.driver(), ["--bang-fatbin-only"]
        with suppress(Error):
            isa = driver.get("cnDeviceGetAttribute", _ISA_VERSION, driver.get("cnDeviceGet", self.index))
            flags.append(f"--bang-mlu-arch=mtp_{isa}")
        return compiler_beside(self.cnrt.library, "libcnrtc.so", "cnrtc", "FatBinary", flags, _COMPILER_CALLS)


class Cambricon:
    interface_version = (1, 4)

    @hookimpl
    def probe(self) -> Sequence[DeviceInfo]:
        cnrt = load_cnrt()
        assumptions = (
            "kernels run in the context that cnrtSetDevice binds",
            "a fault that no query reports is raised by the first wait that finds its queue idle",
        )
        return [
            DeviceInfo(cnrt.device_name(index), software=cnrt.software(), assumptions=assumptions)
            for index in range(cnrt.get("cnrtGetDeviceCount"))
        ]

    @hookimpl
    def open_device(self, index: int) -> Mlu:
        return Mlu(load_cnrt(), index)

    @hookimpl
    def capabilities(self, device: Mlu) -> Mapping[str, Capability]:
        try:
            reason = f"BANG C fat binaries, through {device.cnrt.driver.library.path}"
            kernels = Capability(reason=reason, limits={"threads_per_block": 1})
        except LibraryNotFoundError as error:
            kernels = unsupported(f"they need CNDrv: {error}")
        try:
            compiling = Capability(reason=f"through {device.compiler.path}") if kernels else kernels
        except UnsupportedError as error:
            compiling = unsupported(str(error))
        return {
            "kernels": kernels,
            "clusters": Capability(reason="union tasks of 4, 8 or 16 cores along x") if kernels else kernels,
            "cooperative_launch": unsupported("only the cores of a union task can wait for each other"),
            "compile": unsupported("Cambricon does not run CUDA C; compile with language='bang_c'"),
            "compile_bang_c": compiling,
            **device.cnrt.lacking(_SYMBOLS),
        }

    @hookimpl
    def native_calls(self, device: Mlu) -> NativeCalls:
        address = device.cnrt.address
        return NativeCalls(
            activation=Activation(address("cnrtGetDevice"), address("cnrtSetDevice"), device.index),
            fill=address("cnrtMemsetAsync"),
            graph_launch=address("cnrtTaskTopoEntityInvoke"),
            host_call=address("cnrtInvokeHostFunc"),
            is_capturing=address("cnrtQueueIsCapturing"),
        )

    @hookimpl
    def describe_error(self, device: Mlu, status: int, call: str) -> Error:
        return device.cnrt.error(status, call)

    @hookimpl
    def device_synchronize(self, device: Mlu) -> None:
        device.cnrt.call("cnrtSyncDevice")

    @hookimpl
    def mem_alloc(self, device: Mlu, nbytes: int) -> int:
        return device.cnrt.get("cnrtMalloc", nbytes)

    @hookimpl
    def mem_free(self, device: Mlu, address: int) -> None:
        device.cnrt.call("cnrtFree", address)

    @hookimpl
    def host_alloc(self, device: Mlu, nbytes: int) -> int:
        return device.cnrt.get("cnrtHostMalloc", nbytes)

    @hookimpl
    def host_free(self, device: Mlu, address: int) -> None:
        device.cnrt.call("cnrtFreeHost", address)

    @hookimpl
    def mem_info(self, device: Mlu) -> tuple[int, int]:
        return device.cnrt.get_pair("cnrtMemGetInfo")

    @hookimpl
    def copy(self, device: Mlu, dst: int, src: int, nbytes: int, kind: MemcpyKind, stream: int) -> None:
        device.cnrt.call(device.cnrt.copy_call, dst, src, nbytes, stream, _DIRECTIONS[kind])

    @hookimpl
    def stream_create(self, device: Mlu) -> int:
        device.queues.add(queue := device.cnrt.get("cnrtQueueCreate"))
        return queue

    @hookimpl
    def stream_destroy(self, device: Mlu, stream: int) -> None:
        device.queues.discard(stream)
        device.cnrt.call("cnrtQueueDestroy", stream)

    @hookimpl
    def stream_query(self, device: Mlu, stream: int) -> bool:
        return device.cnrt.is_idle(stream)

    @hookimpl
    def stream_wait_event(self, device: Mlu, stream: int, event: int) -> None:
        device.cnrt.call("cnrtQueueWaitNotifier", event, stream, 0)

    @hookimpl
    def event_create(self, device: Mlu, timing: bool) -> int:
        if timing or not device.cnrt.has("cnrtNotifierCreateWithFlags"):
            return device.cnrt.get("cnrtNotifierCreate")
        return device.cnrt.get("cnrtNotifierCreateWithFlags", _NO_TIMING)

    @hookimpl
    def event_destroy(self, device: Mlu, event: int) -> None:
        device.queue_of.pop(event, None)
        device.cnrt.call("cnrtNotifierDestroy", event)

    @hookimpl
    def event_record(self, device: Mlu, event: int, stream: int) -> None:
        device.cnrt.call("cnrtPlaceNotifier", event, stream)
        device.queue_of[event] = stream

    @hookimpl
    def event_query(self, device: Mlu, event: int) -> bool:
        if not device.cnrt.is_ready("cnrtQueryNotifier", event):
            return False
        queue = device.queue_of.pop(event, 0)
        if queue in device.queues and not device.cnrt.is_capturing(queue):
            device.cnrt.is_idle(queue)
        return True

    @hookimpl
    def event_elapsed(self, device: Mlu, start: int, end: int) -> float:
        milliseconds = ctypes.c_float()
        device.cnrt.call("cnrtNotifierElapsedTime", start, end, ctypes.byref(milliseconds))
        return milliseconds.value

    @hookimpl
    def module_compile(self, device: Mlu, source: str, filename: str, options: Sequence[str]) -> LoadedModule:
        return self.module_load(device, device.compiler.image(source_of(source, filename, options)))

    @hookimpl
    def module_load(self, device: Mlu, image: bytes) -> LoadedModule:
        return LoadedModule(device.driver().get_last("cnModuleLoadFatBinary", image), image)

    @hookimpl
    def module_unload(self, device: Mlu, module: int) -> None:
        device.driver().call("cnModuleUnload", module)

    @hookimpl
    def kernel_lookup(self, device: Mlu, module: int, name: str) -> KernelInfo:
        kernel = device.driver().get_last("cnModuleGetKernel", module, name.encode())
        return KernelInfo(kernel, max_threads=1, max_shared=0)

    @hookimpl
    def launch(self, device: Mlu, kernel: int, grid: Dim3, params: int, stream: int) -> None:
        device.driver().call("cnInvokeKernel", kernel, *grid, _BLOCK_TASKS, 0, stream, params, None)

    @hookimpl
    def launch_ex(self, device: Mlu, op: KernelOp, params: int, stream: int) -> None:
        cores, *others = op.cluster or (_BLOCK_TASKS, 1, 1)
        if cores not in _TASK_CLASSES or others != [1, 1]:
            raise ArgumentError(f"a union task has 4, 8 or 16 cores along x, not the cluster {op.cluster}")
        device.driver().call("cnInvokeKernel", op.kernel, *op.grid, cores, 0, stream, params, None)

    @hookimpl
    def capture_begin(self, device: Mlu, stream: int) -> None:
        device.cnrt.call("cnrtQueueBeginCapture", stream, _RELAXED)

    @hookimpl
    def capture_end(self, device: Mlu, stream: int) -> int:
        return device.cnrt.get_last("cnrtQueueEndCapture", stream)

    @hookimpl
    def graph_instantiate(self, device: Mlu, graph: int) -> int:
        return device.cnrt.get("cnrtTaskTopoInstantiate", graph, None, None, 0)

    @hookimpl
    def graph_destroy(self, device: Mlu, graph: int) -> None:
        device.cnrt.call("cnrtTaskTopoDestroy", graph)

    @hookimpl
    def graph_exec_destroy(self, device: Mlu, executable: int) -> None:
        device.cnrt.call("cnrtTaskTopoEntityDestroy", executable)
