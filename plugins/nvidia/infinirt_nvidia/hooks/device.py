"""Hooks for devices, streams and events."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from importlib.util import find_spec

from infinirt_core.plugin import Activation, Capability, DeviceInfo, NativeCalls, hookimpl, unsupported
from infinirt_core.plugin.errors import Error, UnsupportedError
from infinirt_nvidia import abi
from infinirt_nvidia.driver import CONDITIONALS_SINCE, Gpu, load_driver
from infinirt_nvidia.loading import compiler_for

_DLPACK_CUDA = 2
# The driver brings a priority into the device's range. Lower numbers go first.
_HIGHEST_PRIORITY = -100
_HOPPER = 90


@hookimpl
def probe() -> Sequence[DeviceInfo]:
    cuda = load_driver()
    found = []
    for index in range(cuda.get("cuDeviceGetCount")):
        name = ctypes.create_string_buffer(256)
        cuda.call("cuDeviceGetName", name, len(name), cuda.get("cuDeviceGet", index))
        found.append(DeviceInfo(name.value.decode(), verified=True, dlpack_type=_DLPACK_CUDA))
    return found


@hookimpl
def open_device(index: int) -> Gpu:
    return Gpu(load_driver(), index)


@hookimpl
def capabilities(device: Gpu) -> Mapping[str, Capability]:
    limits = {"threads_per_block": 1024, "shared_bytes": device.max_shared}
    claims = {
        "kernels": Capability(limits={**limits, "multiprocessors": device.multiprocessors}),
        "host_access": unsupported("a GPU's memory is its own"),
        "compile_options": Capability(),
        "struct_arguments": Capability(),
        "graph_events": Capability(),
    }
    try:
        claims["compile"] = Capability(
            reason=f"CUDA C for sm_{device.architecture}, through {compiler_for(device).path}"
        )
    except UnsupportedError as error:
        claims["compile"] = unsupported(str(error))
    if device.architecture < _HOPPER or not device.cuda.has("cuGraphAddDependencies_v2"):
        claims["early_launch"] = unsupported("it needs Hopper or newer, and CUDA 12.3")
    if not device.has_clusters:
        claims["clusters"] = unsupported("they need Hopper or newer")
    if device.cuda.has("cuGraphNodeSetEnabled"):
        claims["graph_grids"] = Capability()
    if device.cuda.version >= CONDITIONALS_SINCE:
        claims["conditionals"] = Capability()
    if find_spec("nvtx") is None:
        claims["ranges"] = unsupported("NVTX ranges need this plugin's nvtx extra")
    return claims


@hookimpl
def native_calls(device: Gpu) -> NativeCalls:
    address = device.cuda.address
    return NativeCalls(
        not_ready=abi.CUDA_ERROR_NOT_READY,
        # To the CUDA runtime, a thread with no context is on device 0, so that one may stay current.
        activation=Activation(
            address("cuCtxGetCurrent"),
            address("cuCtxSetCurrent"),
            device.context,
            stays=device.index == 0,
            on_failure=True,
            exchange_capture_mode=address("cuThreadExchangeStreamCaptureMode"),
        ),
        launch=address("cuLaunchKernel"),
        launch_ex=address("cuLaunchKernelEx"),
        copy=(
            address("cuMemcpyAsync"),
            address("cuMemcpyHtoDAsync_v2"),
            address("cuMemcpyDtoHAsync_v2"),
            address("cuMemcpyDtoDAsync_v2"),
        ),
        fill=address("cuMemsetD8Async"),
        event_record=address("cuEventRecord"),
        event_query=address("cuEventQuery"),
        stream_wait_event=address("cuStreamWaitEvent"),
        stream_query=address("cuStreamQuery"),
        graph_launch=address("cuGraphLaunch"),
        host_call=address("cuLaunchHostFunc"),
        is_capturing=address("cuStreamIsCapturing"),
        capture_begin=address("cuStreamBeginCapture_v2"),
        capture_end=address("cuStreamEndCapture"),
        graph_instantiate=address("cuGraphInstantiateWithFlags") or address("cuGraphInstantiate_v2"),
        graph_destroy=address("cuGraphDestroy"),
        graph_exec_destroy=address("cuGraphExecDestroy"),
        device_synchronize=address("cuCtxSynchronize"),
        mem_info=address("cuMemGetInfo_v2"),
        event_elapsed=address("cuEventElapsedTime"),
        free_waits=True,
    )


@hookimpl
def describe_error(device: Gpu, status: int, call: str) -> Error:
    return device.cuda.error(status, call)


@hookimpl
def stream_create(device: Gpu, high_priority: bool) -> int:
    return device.cuda.get(
        "cuStreamCreateWithPriority", abi.CU_STREAM_NON_BLOCKING, _HIGHEST_PRIORITY if high_priority else 0
    )


@hookimpl
def stream_destroy(device: Gpu, stream: int) -> None:
    device.cuda.call("cuStreamDestroy_v2", stream)


@hookimpl
def event_create(device: Gpu, timing: bool) -> int:
    return device.cuda.get("cuEventCreate", 0 if timing else abi.CU_EVENT_DISABLE_TIMING)


@hookimpl
def event_destroy(device: Gpu, event: int) -> None:
    device.cuda.call("cuEventDestroy_v2", event)
