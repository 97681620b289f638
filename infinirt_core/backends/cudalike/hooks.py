"""The hooks of a CUDA-like plugin. What they offer depends on what the installed library exports."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from time import monotonic

from infinirt_core.backends.cudalike.device import RuntimeDevice, name_of
from infinirt_core.backends.cudalike.library import OpenRuntime
from infinirt_core.backends.cudalike.module import RuntimeModule
from infinirt_core.plugin import (
    Capability,
    DeviceInfo,
    KernelInfo,
    LoadedModule,
    NativeCalls,
    hookimpl,
    unsupported,
)
from infinirt_core.plugin.errors import Error, UnsupportedError

_NON_BLOCKING = 1
_DISABLE_TIMING = 2
_RELAXED = 2
_EVENT_LATENCY_SECONDS = 200e-6
_SYMBOLS = {
    "fill": ["MemsetAsync"],
    "timing": ["EventElapsedTime"],
    "host_functions": ["LaunchHostFunc"],
    "graph": [
        "StreamBeginCapture",
        "StreamEndCapture",
        "GraphInstantiate",
        "GraphLaunch",
        "GraphDestroy",
        "GraphExecDestroy",
    ],
}
_MODULE_SYMBOLS = ["ModuleLoadData", "ModuleGetFunction", "ModuleUnload", "ModuleLaunchKernel"]


class RuntimeHooks:
    interface_version = (1, 1)

    def __init__(self, backend: str, api: OpenRuntime) -> None:
        self.backend = backend
        self._api = api
        self._modules = api.modules or api

    @hookimpl
    def probe(self) -> Sequence[DeviceInfo]:
        api = self._api
        versions = [api.get(name) for name in ("RuntimeGetVersion", "DriverGetVersion") if api.has(name)]
        software = " ".join(
            [*(each.library.identity() for each in (api, api.driver) if each), *map(str, versions)]
        )
        assumptions = list(api.described.assumptions)
        if api.not_ready is None:
            assumptions.append("its statuses have CUDA's numbers, since it gives no names for them")
        names = [
            name_of(api, index) or f"{self.backend} device" for index in range(api.get("GetDeviceCount"))
        ]
        return [
            DeviceInfo(name, False, api.described.dlpack_type, software, tuple(assumptions)) for name in names
        ]

    @hookimpl
    def open_device(self, index: int) -> RuntimeDevice:
        return RuntimeDevice(self._api, index)

    @hookimpl
    def capabilities(self, device: RuntimeDevice) -> Mapping[str, Capability]:
        api = self._api
        claims = api.lacking(_SYMBOLS)
        if api.modules is not None:
            claims |= api.modules.lacking({"kernels": _MODULE_SYMBOLS})
        elif api.described.driver is not None:
            claims["kernels"] = unsupported(
                f"no usable {api.described.driver.names[0]} was found to load them"
            )
        if "kernels" in claims:
            return claims | {"compile": claims["kernels"]}
        try:
            claims["compile"] = Capability(reason=f"CUDA C, through {device.compiler.path}")
        except UnsupportedError as error:
            return claims | {"compile": unsupported(f"{error}; load a compiled image")}
        return claims | {"compile_options": Capability(), "struct_arguments": Capability()}

    @hookimpl
    def native_calls(self, device: RuntimeDevice) -> NativeCalls:
        address, described = self._api.address, self._api.described
        return NativeCalls(
            not_ready=self._api.not_ready_status,
            activation=device.activation,
            launch=self._modules.address("ModuleLaunchKernel"),
            copy=(address("MemcpyAsync"),) * 4,
            copy_takes_kind=True,
            fill=address("MemsetAsync"),
            event_record=address("EventRecord"),
            event_query=address("EventQuery"),
            stream_wait_event=address("StreamWaitEvent"),
            stream_query=address("StreamQuery"),
            graph_launch=address("GraphLaunch"),
            host_call=address("LaunchHostFunc"),
            is_capturing=address("StreamIsCapturing"),
            orders_replays=described.orders_replays,
            queries_in_capture=described.queries_in_capture,
            default_stream=described.default_stream,
        )

    @hookimpl
    def describe_error(self, status: int, call: str) -> Error:
        return (self._modules if call == "launch" else self._api).error(status, call)

    @hookimpl
    def device_synchronize(self) -> None:
        self._api.call("DeviceSynchronize")

    @hookimpl
    def mem_alloc(self, nbytes: int) -> int:
        return self._api.get("Malloc", nbytes)

    @hookimpl
    def mem_free(self, address: int) -> None:
        self._api.call("Free", address)

    @hookimpl
    def host_alloc(self, nbytes: int) -> int:
        # Some take flags too, and the others ignore an argument more.
        return self._api.get("MallocHost", nbytes, 0)

    @hookimpl
    def host_free(self, address: int) -> None:
        self._api.call("FreeHost", address)

    @hookimpl
    def mem_info(self) -> tuple[int, int]:
        free, total = self._api.get_pair("MemGetInfo")
        return min(free, total), total  # Some drivers report more free than there is.

    @hookimpl
    def stream_create(self) -> int:
        if self._api.has("StreamCreateWithFlags"):
            return self._api.get("StreamCreateWithFlags", _NON_BLOCKING)
        return self._api.get("StreamCreate")

    @hookimpl
    def stream_destroy(self, stream: int) -> None:
        self._api.call("StreamDestroy", stream)

    @hookimpl
    def stream_query(self, stream: int) -> bool:
        """Emulate `StreamQuery` for a library that lacks it. An idle stream reaches a new event at once."""
        api, event = self._api, self.event_create(False)
        try:
            api.call("EventRecord", event, stream)
            deadline = monotonic() + _EVENT_LATENCY_SECONDS
            while (status := api.status("EventQuery", event)) == api.not_ready_status:
                if monotonic() > deadline:
                    return False
            if status:
                raise api.error(status, "queued work")
            return True
        finally:
            self.event_destroy(event)

    @hookimpl
    def event_create(self, timing: bool) -> int:
        if timing or not self._api.has("EventCreateWithFlags"):
            return self._api.get("EventCreate")
        return self._api.get("EventCreateWithFlags", _DISABLE_TIMING)

    @hookimpl
    def event_destroy(self, event: int) -> None:
        self._api.call("EventDestroy", event)

    @hookimpl
    def event_elapsed(self, start: int, end: int) -> float:
        return self._api.get_float("EventElapsedTime", start, end)

    @hookimpl
    def module_compile(
        self, device: RuntimeDevice, source: str, filename: str, options: Sequence[str]
    ) -> LoadedModule:
        from infinirt_core.backends.rtc.portable import source_of

        program = source_of(source, filename, options)
        image = device.compiler.image(program)
        return LoadedModule(RuntimeModule(device, image, program), image)

    @hookimpl
    def module_load(self, device: RuntimeDevice, image: bytes) -> LoadedModule:
        return LoadedModule(RuntimeModule(device, image), image)

    @hookimpl
    def module_unload(self, module: RuntimeModule) -> None:
        module.unload()

    @hookimpl
    def kernel_lookup(self, module: RuntimeModule, name: str) -> KernelInfo:
        return module.kernel(name)

    @hookimpl
    def capture_begin(self, stream: int) -> None:
        self._api.call("StreamBeginCapture", stream, _RELAXED)

    @hookimpl
    def capture_end(self, stream: int) -> int:
        return self._api.get_last("StreamEndCapture", stream)

    @hookimpl
    def graph_instantiate(self, graph: int) -> int:
        # One call suits both forms: (node*, log, size) are all null, or else flags is 0 and the rest unread.
        return self._api.get("GraphInstantiate", graph, None, None, 0)

    @hookimpl
    def graph_destroy(self, graph: int) -> None:
        self._api.call("GraphDestroy", graph)

    @hookimpl
    def graph_exec_destroy(self, executable: int) -> None:
        self._api.call("GraphExecDestroy", executable)
