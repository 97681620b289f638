"""Kernels with barriers and warp operations on the CPU, against PoCL, and what compiling one costs.

PoCL is found as pyopencl finds it: set OCL_ICD_VENDORS to its `etc/OpenCL/vendors`.
"""

import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from time import perf_counter
from typing import NamedTuple

import numpy as np

import infinirt_core as rt
from infinirt_core.conformance.fixtures import AXPY_SOURCE
from tests.benchmarks.harness import OURS, Result, race
from tests.support import run_python

KERNELS = "\n".join(path.read_text() for path in sorted(Path(__file__).with_name("portable").glob("*.cu")))
AS_CUDA = """#define KERNEL extern "C" __global__ void
#define G
#define WARP_SCRATCH
#define WARP_SUM(v) for (int d = 16; d; d /= 2) v += __shfl_xor_sync(~0u, v, d)
"""
AS_OPENCL = """#define KERNEL kernel void
#define G global
#define __shared__ local
#define __syncthreads() barrier(CLK_LOCAL_MEM_FENCE)
#define atomicAdd atomic_add
#define fmaxf fmax
#define expf exp
#define rsqrtf rsqrt
"""
WARP_SUMS = {
    "local memory": """#define WARP_SCRATCH local float box[128]; const int me = get_local_id(0);
#define WARP_SUM(v) for (int d = 16; d; d /= 2) { box[me] = v; __syncthreads(); v += box[me ^ d]; __syncthreads(); }
""",
    "subgroups": "#define WARP_SCRATCH\n#define WARP_SUM(v) v = sub_group_reduce_add(v)\n",
}
# PoCL reads these once, so each has a process of its own. Its best for each kernel counts.
WORK_GROUP_METHODS = ("loopvec", "loops", "cbs")
ROUNDS = 15


class Case(NamedTuple):
    """The kernel's last array is its output, and should become `expected`."""

    grid: tuple
    block: tuple
    arrays: list
    scalars: list
    expected: np.ndarray


def cases():
    rng = np.random.default_rng(0)
    x, gain, a = (rng.standard_normal(shape, "float32") for shape in ((1024, 1024), 1024, (256, 256)))
    counts, pixels = rng.integers(0, 100, (4096, 256), "int32"), rng.integers(0, 256, 1 << 20, "uint8")
    weights, padded = np.exp(x - x.max(1, keepdims=True)), np.pad(x, 1)
    normal = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    around = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
    bodies, signal, taps = x.ravel()[: 3 * 2048].reshape(-1, 3), np.append(x, gain[:16]), gain[:17]
    apart = bodies - bodies[:, None]
    pulls = (apart * ((apart**2).sum(2, keepdims=True) + 0.1) ** -1.5).sum(1)
    starts = np.append(0, rng.integers(1, 128, 8192).cumsum()).astype("int32")
    columns, values = rng.integers(0, 1024, starts[-1], "int32"), x.ravel()[: starts[-1]]
    return {
        "reduction": Case((4096,), (256,), [x], [], x.reshape(-1, 256).sum(1)),
        "softmax": Case((1024,), (256,), [x], [1024], weights / weights.sum(1, keepdims=True)),
        "sgemm": Case((8, 8), (32, 32), [a, a], [256], a @ a),
        "layernorm": Case((256,), (128,), [x, gain], [1024], normal * gain),
        "scan": Case((4096,), (256,), [counts], [], counts.cumsum(1, "int32")),
        "transpose": Case((32, 32), (32, 8), [x], [1024], x.T),
        "stencil": Case((64, 64), (16, 16), [x], [1024], 0.2 * (x + around)),
        "histogram": Case((256,), (256,), [pixels], [pixels.size], np.bincount(pixels).astype("uint32")),
        "bitonic": Case((512,), (256,), [counts], [], np.sort(counts[:512])),
        "nbody": Case((16,), (128,), [bodies], [2048], pulls),
        "convolution": Case((4096,), (256,), [signal, taps], [], np.correlate(signal, taps)),
        "sparse": Case(
            (1024,),
            (128,),
            [starts, columns, values, gain],
            [],
            np.add.reduceat(values * gain[columns], starts[:-1]),
        ),
    }


def is_right(found, expected):
    return np.allclose(found.ravel(), expected.ravel(), 1e-3, 1e-4 * abs(expected).max())


def ours(name, case):
    cpu = rt.device("cpu")
    kernel, stream = cpu.compile(AS_CUDA + KERNELS).kernel(name), cpu.stream()
    args = [*map(cpu.asarray, case.arrays), cpu.zeros(case.expected.shape, case.expected.dtype)]

    def run():
        stream.launch(kernel, case.grid, case.block, *args, *case.scalars)
        stream.synchronize()

    run()
    assert is_right(args[-1].numpy(), case.expected), name
    return run


def pocls(name, case):
    """Each way to build the kernel that gives the right result."""
    import pyopencl as cl

    (platform,) = (each for each in cl.get_platforms() if "PoCL" in each.version)
    context, source = cl.Context(platform.get_devices()[:1]), KERNELS
    queue = cl.CommandQueue(context)
    for theirs, call in {
        "threadIdx": "get_local_id",
        "blockIdx": "get_group_id",
        "blockDim": "get_local_size",
    }.items():
        for axis, letter in enumerate("xy"):
            source = source.replace(f"{theirs}.{letter}", f"(int){call}({axis})")
    for way in WARP_SUMS if name == "layernorm" else ["local memory"]:
        fixed = "__attribute__((intel_reqd_sub_group_size(32))) " * (way == "subgroups")
        text = AS_OPENCL + WARP_SUMS[way] + source.replace("KERNEL layernorm", f"{fixed}KERNEL layernorm")
        kernel, out = (
            cl.Kernel(cl.Program(context, text).build("-cl-std=CL3.0"), name),
            np.zeros_like(case.expected, order="C"),
        )
        buffers = [
            cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=each) for each in (*case.arrays, out)
        ]
        kernel.set_args(*buffers, *map(np.int32, case.scalars))

        def run(kernel=kernel, buffers=buffers):
            cl.enqueue_nd_range_kernel(
                queue, kernel, tuple(np.multiply(case.grid, case.block)), case.block
            ).wait()

        run()
        cl.enqueue_copy(queue, out, buffers[-1])
        if is_right(out, case.expected):
            yield way, run


def measure(cores):
    """In a process of its own: each kernel's time with ours, and with PoCL."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    os.environ["POCL_CPU_MAX_CU_COUNT"] = str(cores)
    found = {}
    for name, case in cases().items():
        contenders = {OURS: ours(name, case), **dict(pocls(name, case))}
        # Each runs alone for a while, so that neither meets the other's spinning threads.
        times = {way: [] for way in contenders}
        for _ in range(3):
            for way, run in contenders.items():
                times[way].append(race({way: run}, ROUNDS)[way])
        found[name] = {way: median(each) for way, each in times.items()}
    print(json.dumps(found))


def against_pocl(cores, label):
    runs = []
    for method in WORK_GROUP_METHODS:
        done = run_python("-m", __name__, cores, env={"POCL_WORK_GROUP_METHOD": method}, timeout=900)
        assert done.returncode == 0, done.stderr
        runs.append(json.loads(done.stdout))
    results = []
    for name in runs[0]:
        _, best, run = min(
            (time, way, at) for at, each in enumerate(runs) for way, time in each[name].items() if way != OURS
        )
        results.append(Result(f"{name}, {label}", runs[run][name][OURS], {"PoCL": runs[run][name][best]}))
    yield from results
    means = [
        geometric_mean(each)
        for each in zip(*((each.ours, each.peers["PoCL"]) for each in results), strict=True)
    ]
    yield Result(f"geometric mean, {label}", means[0], {"PoCL": means[1]}, 3)


def compiling():
    """From source to the end of a first launch, in a process that has compiled another kernel."""
    cpu = rt.device("cpu")
    stream, x, y, kept = cpu.stream(), cpu.zeros(256), cpu.zeros(256), []

    def first_launch(number):
        start = perf_counter()
        kept.append(cpu.compile(f"{AXPY_SOURCE}\n__device__ int salt = {number};").kernel("axpy"))
        stream.launch(kept[-1], 1, 256, x, y, 2.0, 256)
        stream.synchronize()
        return 1e3 * (perf_counter() - start)

    with tempfile.TemporaryDirectory() as folder:
        os.environ["INFINIRT_CACHE_DIR"] = folder
        for name, limit in (("a small kernel, compiled", 300), ("a small kernel, from the disk cache", 2)):
            yield Result(name, median(map(first_launch, range(15))), {}, limit=limit, unit="ms")


WORKLOADS = {
    "one core": partial(against_pocl, 1, "one core"),
    "all cores": partial(against_pocl, len(os.sched_getaffinity(0)), "all cores"),
    "compiling": compiling,
}

if __name__ == "__main__":
    measure(int(sys.argv[1]))
