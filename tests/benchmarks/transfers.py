"""An ordinary NumPy array to and from an NVIDIA GPU, complete, through each of our calls."""

from functools import partial

import cupy
import numpy as np
import torch
from cuda.bindings import driver

import infinirt_core as rt
from infinirt_core.runtime import MemcpyKind, memcpy
from tests.benchmarks.harness import Result, race

MIB = 1 << 20
SIZES = (8, 4096, 64 << 10, 300 << 10, MIB, 4 * MIB, 16 * MIB, 64 * MIB, 256 * MIB, 1024 * MIB)
LAYOUTS = {
    "Fortran order": lambda flat: flat.reshape(-1, 4096).T,
    "every other": lambda flat: np.repeat(flat, 2)[::2],
}


def named(nbytes):
    return (
        f"{nbytes // MIB} MiB"
        if nbytes >= MIB
        else f"{nbytes >> 10} KiB"
        if nbytes >= 1024
        else f"{nbytes} B"
    )


def target(nbytes, direction):
    return {"up": 3, "down": 2.3}[direction] if nbytes >= 256 * MIB else 1.5 if nbytes >= 16 * MIB else 1


def groups(device, array, out):
    """For each kind of transfer, our ways and the peers'. Each has finished when it returns."""
    stream, tensor, nbytes = device.default_stream, device.asarray(array), array.nbytes
    theirs, in_cupy = (
        torch.from_numpy(np.ascontiguousarray(array)).cuda(),
        cupy.asarray(np.ascontiguousarray(array)),
    )
    host, host_out, finish = torch.from_numpy(array), torch.from_numpy(out), cupy.cuda.Stream.null.synchronize
    up = {"copy": lambda: (stream.copy(tensor, array), stream.synchronize())}
    down = {"copy": lambda: (stream.copy(out, tensor), stream.synchronize())}
    their_up, their_down = {"torch": partial(theirs.copy_, host)}, {"torch": partial(host_out.copy_, theirs)}
    if array.flags.c_contiguous:
        up["memcpy"] = partial(memcpy, tensor, array, nbytes, MemcpyKind.HOST_TO_DEVICE)
        down["memcpy"] = partial(memcpy, out, tensor, nbytes, MemcpyKind.DEVICE_TO_HOST)
        pointer, null = driver.CUdeviceptr(in_cupy.data.ptr), driver.CUstream(0)
        their_up["CuPy"] = lambda: (in_cupy.set(array), finish())
        their_up["cuda-bindings"] = lambda: (
            driver.cuMemcpyHtoD(pointer, array, nbytes),
            driver.cuStreamSynchronize(null),
        )
        their_down["CuPy"] = partial(in_cupy.get, out=out)
        their_down["cuda-bindings"] = partial(driver.cuMemcpyDtoH, out, pointer, nbytes)
    assert np.array_equal(tensor.numpy(), array)
    for name, way in (down | their_down).items():
        out[...] = 0
        way()
        assert np.array_equal(out, array), name
    for name, way in (up | their_up).items():
        target = rt.from_dlpack(tensor if name in up else theirs if name == "torch" else in_cupy)
        stream.fill(target, 0)
        device.synchronize()
        way()
        assert np.array_equal(target.numpy(), array), name
    yield "up", up, their_up
    yield "down", down, their_down
    fresh = {"torch": host.cuda, "CuPy": lambda: (cupy.asarray(array), finish())}
    yield "up", {"asarray": partial(device.asarray, array)}, fresh
    if array.flags.c_contiguous:
        yield "down", {"numpy()": tensor.numpy}, {"torch": theirs.cpu, "CuPy": in_cupy.get}


def compare(device, array, out, label, goal):
    rounds = 101 if array.nbytes <= MIB else 21 if array.nbytes <= 16 * MIB else 3
    for direction, ours, peers in groups(device, array, out):
        times = race(ours | peers, rounds)
        for way in ours:
            rate = {"GB/s": array.nbytes / times[way] / 1e3}
            yield Result(
                f"{label} {direction}, {way}",
                times[way],
                {name: times[name] for name in peers},
                goal(direction),
                others=rate,
            )


def dense(sizes):
    for nbytes in sizes:
        array = np.arange(1, nbytes // 4 + 1, dtype="int32")
        yield from compare(
            rt.device("nvidia"), array, np.zeros_like(array), named(nbytes), partial(target, nbytes)
        )


def strided():
    for name, arrange in LAYOUTS.items():
        array, out = arrange(np.arange(16 * MIB, dtype="int32")), arrange(np.zeros(16 * MIB, "int32"))
        yield from compare(rt.device("nvidia"), array, out, f"64 MiB {name}", lambda direction: 1)


WORKLOADS = {"small": partial(dense, SIZES[:5]), "large": partial(dense, SIZES[5:]), "strided": strided}
