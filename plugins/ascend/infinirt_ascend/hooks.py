"""The plugin's hooks."""

from __future__ import annotations

import os
import tempfile
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property

from infinirt_ascend import task_queue
from infinirt_ascend.acl import Acl, load_acl
from infinirt_ascend.compiler import find_compiler, load_compiled
from infinirt_ascend.events import Events, SingleUseEvents
from infinirt_ascend.kernels import ARRAY_LAUNCH, PACKED_LAUNCH, Kernels
from infinirt_core.backends.rtc import VendorCompiler, source_of
from infinirt_core.plugin import (
    Activation,
    Capability,
    DeviceInfo,
    Dim3,
    KernelInfo,
    LoadedModule,
    MemcpyKind,
    NativeCalls,
    ParamInfo,
    hookimpl,
    unsupported,
)
from infinirt_core.plugin.errors import ArgumentError, Error, UnsupportedError

_HUGE_PAGES_FIRST = 0
_HBM = 1
_DLPACK_EXTENSION = 12  # torch_npu's
_RELAXED = 2
_STOP_ON_FAILURE = 1
_INVALID_PARAMETER = 107000
_COPY_ALIGNMENT = 64
_SYMBOLS = {
    "fill": ["aclrtMemsetAsync"],
    "timing": ["aclrtEventElapsedTime"],
    "host_functions": ["aclrtLaunchHostFunc"],
    "graph": [
        "aclmdlRICaptureBegin",
        "aclmdlRICaptureEnd",
        "aclmdlRIExecuteAsync",
        "aclmdlRIDestroy",
        "aclrtCreateEventExWithFlag",
    ],
    "kernels": [
        "aclrtBinaryLoadFromFile",
        "aclrtBinaryGetFunction",
        "aclrtBinaryUnLoad",
    ],
}


class Npu:
    def __init__(self, acl: Acl, index: int) -> None:
        self.acl = acl
        self.index = index
        self.events = Events(acl) if acl.has("aclrtCreateEventExWithFlag") else SingleUseEvents(acl)
        self.kernels = Kernels(acl)
        self.streams: set[int] = set()
        # The library is not said to copy an image that it loads from memory.
        self.images: dict[int, bytes] = {}
        # A capture gives one handle, which is both the graph and each of its executables.
        self._holders: Counter[int] = Counter()
        self._lock = threading.Lock()

    @cached_property
    def compiler(self) -> VendorCompiler:
        return find_compiler(self.acl, self.index)

    def ready(self, stream: int) -> int:
        """The stream, once a call on it comes after all that its owner has queued."""
        if stream not in self.streams:
            task_queue.flush(self.index, stream)
        return stream

    def hold(self, model: int) -> int:
        with self._lock:
            self._holders[model] += 1
        return model

    def release(self, model: int) -> None:
        with self._lock:
            self._holders[model] -= 1
            if not self._holders[model]:
                del self._holders[model]
                self.acl.call("aclmdlRIDestroy", model)


class Ascend:
    interface_version = (1, 4)

    @hookimpl
    def probe(self) -> Sequence[DeviceInfo]:
        acl = load_acl()
        assumptions = ("a kernel built before CANN 9.1 takes no hidden argument ahead of its own",)
        name = acl.text("aclrtGetSocName") or "Ascend NPU"
        info = DeviceInfo(name, False, _DLPACK_EXTENSION, acl.software(), assumptions)
        return [info] * acl.get("aclrtGetDeviceCount")

    @hookimpl
    def open_device(self, index: int) -> Npu:
        return Npu(load_acl(), index)

    @hookimpl
    def capabilities(self, device: Npu) -> Mapping[str, Capability]:
        launch = ARRAY_LAUNCH if device.acl.has(ARRAY_LAUNCH) else PACKED_LAUNCH
        lacking = device.acl.lacking({"kernels": [launch]}) | device.acl.lacking(_SYMBOLS)
        try:
            compiling = Capability(reason=f"through {device.compiler.path}")
        except UnsupportedError as error:
            compiling = unsupported(str(error))
        return {
            "compile_ascend_c": lacking.get("kernels", compiling),
            "kernels": Capability(
                reason="Ascend C binaries, on a row of blocks", limits={"threads_per_block": 1}
            ),
            "compile": unsupported("Ascend does not run CUDA C; compile with language='ascend_c'"),
            **lacking,
        }

    @hookimpl
    def native_calls(self, device: Npu) -> NativeCalls:
        address = device.acl.address
        return NativeCalls(
            activation=Activation(address("aclrtGetDevice"), address("aclrtSetDevice"), device.index),
            is_capturing=address("aclmdlRICaptureGetInfo"),  # Its third argument may be null.
            orders_replays=False,
            default_stream=None,
        )

    @hookimpl
    def describe_error(self, device: Npu, status: int, call: str) -> Error:
        return device.acl.error(status, call)

    @hookimpl
    def device_synchronize(self, device: Npu) -> None:
        task_queue.finish(device.index)
        device.acl.call("aclrtSynchronizeDevice")

    @hookimpl
    def mem_alloc(self, device: Npu, nbytes: int) -> int:
        return device.acl.get("aclrtMalloc", nbytes, _HUGE_PAGES_FIRST)

    @hookimpl
    def mem_free(self, device: Npu, address: int) -> None:
        device.acl.call("aclrtFree", address)

    @hookimpl
    def host_alloc(self, device: Npu, nbytes: int) -> int:
        return device.acl.get("aclrtMallocHost", nbytes)

    @hookimpl
    def host_free(self, device: Npu, address: int) -> None:
        device.acl.call("aclrtFreeHost", address)

    @hookimpl
    def mem_info(self, device: Npu) -> tuple[int, int]:
        return device.acl.get_pair("aclrtGetMemInfo", _HBM)

    @hookimpl
    def copy(self, device: Npu, dst: int, src: int, nbytes: int, kind: MemcpyKind, stream: int) -> None:
        acl = device.acl
        status = acl.status("aclrtMemcpyAsync", dst, nbytes, src, nbytes, kind, device.ready(stream))
        if status == _INVALID_PARAMETER and (dst | src) % _COPY_ALIGNMENT:
            # Before 9.1, only the blocking copy is documented to take any address.
            acl.call("aclrtSynchronizeStream", stream)
            acl.call("aclrtMemcpy", dst, nbytes, src, nbytes, kind)
        elif status:
            raise acl.error(status, "aclrtMemcpyAsync")

    @hookimpl
    def fill(self, device: Npu, dst: int, byte: int, nbytes: int, stream: int) -> None:
        device.acl.call("aclrtMemsetAsync", dst, nbytes, byte, nbytes, device.ready(stream))

    @hookimpl
    def host_call(self, device: Npu, function: int, argument: int, stream: int) -> None:
        device.acl.call("aclrtLaunchHostFunc", device.ready(stream), function, argument)

    @hookimpl
    def stream_create(self, device: Npu) -> int:
        acl = device.acl
        stream = acl.get("aclrtCreateStream")
        # By default a stream goes on after a fault, and its queries report success.
        if status := acl.status("aclrtSetStreamFailureMode", stream, _STOP_ON_FAILURE):
            cause = acl.error(status, "aclrtSetStreamFailureMode")
            acl.call("aclrtDestroyStream", stream)
            raise UnsupportedError(f"this device would hide a kernel's faults: {cause}", code=status)
        device.streams.add(stream)
        return stream

    @hookimpl
    def stream_destroy(self, device: Npu, stream: int) -> None:
        device.events.forget_stream(stream)
        device.streams.discard(stream)
        device.acl.call("aclrtDestroyStream", stream)

    @hookimpl
    def stream_query(self, device: Npu, stream: int) -> bool:
        return device.acl.is_idle(device.ready(stream))

    @hookimpl
    def stream_wait_event(self, device: Npu, stream: int, event: int) -> None:
        device.events.wait(device.ready(stream), event)

    @hookimpl
    def event_create(self, device: Npu, timing: bool) -> int:
        return device.events.create(timing)

    @hookimpl
    def event_destroy(self, device: Npu, event: int) -> None:
        device.events.destroy(event)

    @hookimpl
    def event_record(self, device: Npu, event: int, stream: int) -> None:
        device.events.record(event, device.ready(stream))

    @hookimpl
    def event_query(self, device: Npu, event: int) -> bool:
        return device.events.is_reached(event)

    @hookimpl
    def event_elapsed(self, device: Npu, start: int, end: int) -> float:
        return device.acl.get_float(
            "aclrtEventElapsedTime", device.events.native(start), device.events.native(end)
        )

    @hookimpl
    def module_compile(self, device: Npu, source: str, filename: str, options: Sequence[str]) -> LoadedModule:
        image = device.compiler.image(source_of(source, filename, options))
        module = load_compiled(device.acl, image)
        device.images[module] = image
        return LoadedModule(module, image)

    @hookimpl
    def module_load(self, device: Npu, image: bytes) -> LoadedModule:
        # Only the loader of files is documented to work without options.
        with tempfile.NamedTemporaryFile(suffix=".o") as file:
            file.write(image)
            file.flush()
            return LoadedModule(
                device.acl.get_last("aclrtBinaryLoadFromFile", os.fsencode(file.name), None), image
            )

    @hookimpl
    def module_unload(self, device: Npu, module: int) -> None:
        device.acl.call("aclrtBinaryUnLoad", module)
        device.kernels.forget(module)
        device.images.pop(module, None)

    @hookimpl
    def kernel_lookup(self, device: Npu, module: int, name: str, declared: Sequence[ParamInfo]) -> KernelInfo:
        return device.kernels.look_up(module, name, declared)

    @hookimpl
    def launch(self, device: Npu, kernel: int, grid: Dim3, params: int, stream: int) -> None:
        if grid[1:] != (1, 1):
            raise ArgumentError(f"an Ascend kernel takes one count of blocks, not the grid {grid}")
        device.kernels.launch(kernel, grid[0], params, device.ready(stream))

    @hookimpl
    def capture_begin(self, device: Npu, stream: int) -> None:
        device.acl.call("aclmdlRICaptureBegin", device.ready(stream), _RELAXED)

    @hookimpl
    def capture_end(self, device: Npu, stream: int) -> int:
        return device.hold(device.acl.get_last("aclmdlRICaptureEnd", device.ready(stream)))

    @hookimpl
    def graph_instantiate(self, device: Npu, graph: int) -> int:
        return device.hold(graph)

    @hookimpl
    def graph_launch(self, device: Npu, executable: int, stream: int) -> None:
        device.acl.call("aclmdlRIExecuteAsync", executable, device.ready(stream))

    @hookimpl
    def graph_destroy(self, device: Npu, graph: int) -> None:
        device.release(graph)

    @hookimpl
    def graph_exec_destroy(self, device: Npu, executable: int) -> None:
        device.release(executable)
