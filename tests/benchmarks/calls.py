"""The host's cost of one call on an NVIDIA GPU, in batches of 200."""

import ctypes
import subprocess
import tempfile
import threading
from functools import partial
from pathlib import Path

import cupy
import numpy as np
import torch
from cuda import core
from cuda.bindings import driver

import infinirt_core as rt
from infinirt_core import runtime
from infinirt_core.conformance.fixtures import AXPY_SOURCE
from tests.benchmarks.harness import Borrowed, Result, handle_of, race, repeated

BATCH, ROUNDS, N, BYTES = 200, 151, 1024, 4096
CALLS = ("launch", "copy", "fill", "event record", "idle wait", "graph launch", "allocate and free")


def ours(device):
    kernel = device.compile(AXPY_SOURCE).kernel("axpy")
    x, y, z = device.asarray(np.ones(N, "float32")), device.zeros(N), device.zeros(N)
    stream, event = device.stream(), device.event()
    with stream.capture() as graph:
        stream.launch(kernel, 4, 256, x, y, 2.0, N)
    executable, kind = graph.instantiate(), runtime.MemcpyKind.DEVICE_TO_DEVICE
    names = {**locals(), **{name: getattr(runtime, name) for name in runtime.__all__}}
    objects = (
        f"stream.launch(kernel, 4, 256, x, y, 2.0, {N})",
        "stream.copy(z, x)",
        "stream.fill(z, 0)",
        "stream.record(event)",
        "stream.synchronize()",
        "graph.launch(stream)",
        f"device.alloc({BYTES})",
    )
    flat = (
        f"launch_kernel(kernel, 4, 256, (x, y, 2.0, {N}), 0, stream)",
        f"memcpy_async(z, x, {BYTES}, kind, stream)",
        f"memset_async(z, 0, {BYTES}, stream)",
        "event_record(event, stream)",
        "stream_synchronize(stream)",
        "graph_launch(executable, stream)",
        f"free_async(malloc_async({BYTES}, stream), stream)",
    )
    return (names, objects), (names, flat)


def cuda_core(image, handle, x, y, z):
    device = core.Device(0)
    device.set_current()
    kernel, launch = core.ObjectCode.from_cubin(image).get_kernel("axpy"), core.launch
    stream, event, config = (
        core.Stream.from_handle(handle),
        device.create_event(),
        core.LaunchConfig(grid=4, block=256),
    )
    source, target, a = core.Buffer.from_handle(x, BYTES), core.Buffer.from_handle(z, BYTES), np.float32(2)
    n, builder = np.int32(N), device.create_graph_builder().begin_building()
    launch(builder, config, kernel, x, y, a, n)
    graph = builder.end_building().complete()
    return locals(), (
        "launch(stream, config, kernel, x, y, a, n)",
        "target.copy_from(source, stream=stream)",
        "target.fill(0, stream=stream)",
        "stream.record(event)",
        "stream.sync()",
        "graph.launch(stream)",
        f"device.allocate({BYTES}, stream=stream).close()",
    )


def cupys(image, handle, x, y, z):
    kernel, alloc = cupy.RawModule(code=AXPY_SOURCE).get_function("axpy").kernel, cupy.cuda.alloc
    stream, event = cupy.cuda.Stream.from_external(Borrowed(handle)), cupy.cuda.Event(disable_timing=True)
    copy, fill = cupy.cuda.runtime.memcpyAsync, cupy.cuda.runtime.memsetAsync
    args = cupy.ones(N, "float32"), cupy.zeros(N, "float32"), np.float32(2), np.int32(N)
    stream.use()
    stream.begin_capture()
    kernel((4,), (256,), args)
    graph = stream.end_capture()
    return locals(), (
        "kernel((4,), (256,), args)",
        f"copy(z, x, {BYTES}, 3, handle)",
        f"fill(z, 0, {BYTES}, handle)",
        "event.record(stream)",
        "stream.synchronize()",
        "graph.launch(stream)",
        f"alloc({BYTES})",
    )


def bindings(image, handle, x, y, z):
    kernel = driver.cuModuleGetFunction(driver.cuModuleLoadData(image)[1], b"axpy")[1]
    stream, event = driver.CUstream(handle), driver.cuEventCreate(2)[1]
    values = [ctypes.c_uint64(x), ctypes.c_uint64(y), ctypes.c_float(2), ctypes.c_int(N)]
    pointers = (ctypes.c_uint64 * 4)(*map(ctypes.addressof, values))
    params, x, z = ctypes.addressof(pointers), driver.CUdeviceptr(x), driver.CUdeviceptr(z)
    driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    driver.cuLaunchKernel(kernel, 4, 1, 1, 256, 1, 1, 0, stream, params, 0)
    graph = driver.cuGraphInstantiate(driver.cuStreamEndCapture(stream)[1], 0)[1]
    statements = (
        "cuLaunchKernel(kernel, 4, 1, 1, 256, 1, 1, 0, stream, params, 0)",
        f"cuMemcpyDtoDAsync(z, x, {BYTES}, stream)",
        f"cuMemsetD8Async(z, 0, {BYTES}, stream)",
        "cuEventRecord(event, stream)",
        "cuStreamSynchronize(stream)",
        "cuGraphLaunch(graph, stream)",
        f"cuMemFreeAsync(cuMemAllocAsync({BYTES}, stream)[1], stream)",
    )
    called = [statement.partition("(")[0] for statement in statements] + ["cuMemAllocAsync"]
    return {**locals(), **{name: getattr(driver, name) for name in called}}, statements


def pytorch(image, handle, x, y, z):
    x, y, z = (torch.ones(N, device="cuda") for _ in range(3))
    stream, event, graph, empty_like = (
        torch.cuda.ExternalStream(handle),
        torch.cuda.Event(),
        torch.cuda.CUDAGraph(),
        torch.empty_like,
    )
    with torch.cuda.graph(graph):
        y.add_(x, alpha=2.0)
    torch.cuda.set_stream(stream)
    return locals(), (
        "y.add_(x, alpha=2.0)",
        "z.copy_(x)",
        "z.zero_()",
        "event.record(stream)",
        "stream.synchronize()",
        "graph.replay()",
        "empty_like(x)",
    )


def c_loops(names):
    """The calls of `bindings`, on handles of their own."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("floor.c")
        subprocess.run(
            ["cc", "-std=c11", "-O2", "-shared", "-fPIC", source, "-o", f"{folder}/floor.so"], check=True
        )
        repeat = ctypes.CDLL(f"{folder}/floor.so").repeat
    cuda = ctypes.CDLL("libcuda.so.1")
    kernel, stream, event, graph, x, z = (
        int(names[name]) for name in ("kernel", "stream", "event", "graph", "x", "z")
    )

    def loop(function, *arguments):
        packed = (ctypes.c_uint64 * 11)(*arguments)
        return lambda: repeat(BATCH, function, packed)

    return (
        loop(cuda.cuLaunchKernel, kernel, 4, 1, 1, 256, 1, 1, 0, stream, names["params"], 0),
        loop(cuda.cuMemcpyDtoDAsync_v2, z, x, BYTES, stream),
        loop(cuda.cuMemsetD8Async, z, 0, BYTES, stream),
        loop(cuda.cuEventRecord, event, stream),
        loop(cuda.cuStreamSynchronize, stream),
        loop(cuda.cuGraphLaunch, graph, stream),
        None,
    )


def compare(situation):
    """The peers share our stream. Only "after stream.handle" is ours told so, as it would be in a real program."""
    device = rt.device("nvidia")
    objects, flat = ours(device)
    mine = objects[0]
    shared = (
        device.compile(AXPY_SOURCE).image,
        handle_of(mine["stream"]),
        mine["x"].ptr,
        mine["y"].ptr,
        mine["z"].ptr,
    )
    if situation == "with a second thread":
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    elif situation == "after stream.handle":
        assert mine["stream"].handle
    makers = {"cuda.core": cuda_core, "CuPy": cupys, "cuda-bindings": bindings, "torch": pytorch}
    libraries = {"objects": objects, "flat": flat} | {name: make(*shared) for name, make in makers.items()}
    floors, driver_loop = c_loops(bindings_names := bindings(*shared)[0]), "C loop"
    for number, call in enumerate(CALLS):
        contenders = {
            name: repeated(lines[number], names, BATCH) for name, (names, lines) in libraries.items()
        }
        if floors[number]:
            contenders[driver_loop] = floors[number]
        check(device, call, contenders, libraries)
        times = race(contenders, ROUNDS, BATCH, device.synchronize)
        floor, peers = times.get(driver_loop), {name: times[name] for name in makers}
        for way in ("objects", "flat"):
            target = 3 if call == "allocate and free" else 1
            yield Result(f"{call}, {way}{situation and ', '}{situation}", times[way], peers, target, floor)
    del bindings_names


def check(device, call, contenders, libraries):
    """Each contender that writes memory must write the right values. Those with arrays of their own use them."""
    mine = libraries["objects"][0]
    for name, contender in contenders.items():
        y, z = (libraries["torch"][0][each] if name == "torch" else mine[each] for each in "yz")
        y, z = (
            rt.from_dlpack(each) for each in (libraries["CuPy"][0]["args"][1] if name == "CuPy" else y, z)
        )
        device.synchronize()
        before = y.numpy()
        mine["stream"].fill(z, 7)
        device.synchronize()
        contender()
        device.synchronize()
        assert (y.numpy() == before + 2 * BATCH * ("launch" in call)).all(), (call, name)
        assert call not in ("copy", "fill") or (z.numpy() == (call == "copy")).all(), (call, name)


WORKLOADS = {
    each or "alone": partial(compare, each) for each in ("", "with a second thread", "after stream.handle")
}
