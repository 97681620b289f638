"""The host's cost of each remaining public operation, on every device, small and large, from one thread and four."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from time import sleep

import numpy as np

import infinirt_core as rt
from infinirt_core import runtime
from infinirt_core.conformance.fixtures import AXPY_PARAMS, AXPY_SOURCE
from tests.benchmarks.harness import Result, race, repeated
from tests.support import run_python

HITS = 15
MANY, FEW = 50, 8
SIZES = {"4 KiB": 1 << 10, "4 MiB": 1 << 20, "40 MiB": 10 << 20}
# Ours, then the same with an array library, then with the flat functions. `x` has `n` floats.
SIZED = {
    "empty": ("device.empty(n, 'float32')", "empty(n, dtype=float32, **place)", "free(malloc(4 * n))"),
    "zeros, ready": ("device.zeros(n, 'float32')", "zeros(n, dtype=float32, **place); wait()", None),
    "copy, done": (
        "stream.copy(y, x); stream.synchronize()",
        "assign(y, x); wait()",
        "memcpy(y, x, 4 * n, kind)",
    ),
    "fill, done": ("stream.fill(y, 0); stream.synchronize()", "clear(y); wait()", "memset(y, 0, 4 * n)"),
    "transposing copy, done": (
        "stream.copy(wide, tall.T); stream.synchronize()",
        "assign(wide, tall.T); wait()",
        None,
    ),
}
UNSIZED = {
    "slice": ("x[1:9]", "x[1:9]", None),
    "row": ("tall[3]", "tall[3]", None),
    "two-axis slice": ("tall[1:, ::2]", "tall[1:, ::2]", None),
    "transpose": ("tall.T", "tall.T", None),
    "reshape": ("x.reshape(2, -1)", "x.reshape(2, -1)", None),
    "DLPack export": ("x.__dlpack__(max_version=(1, 0))", "x.__dlpack__(max_version=(1, 0))", None),
    "DLPack import": ("from_dlpack(foreign)", "from_dlpack(foreign)", None),
}
GPU_ONLY = {
    "stream": ("device.stream()", "Stream()", "stream_destroy(stream_create())"),
    "event, recorded": (
        "stream.record()",
        "Event().record()",
        "event_record(event_create_with_flags(2), stream)",
    ),
    "event query": ("event.query()", "query()", "event_query(event)"),
    "stream waits for event": (
        "stream.wait(event)",
        "stream.wait_event(event)",
        "stream_wait_event(stream, event)",
    ),
    "pinned memory": ("device.alloc_host(4096)", "pinned(4096)", "free_host(malloc_host(4096))"),
    "memory info": ("device.mem_info()", "mem_info()", "mem_get_info()"),
    "device wait": ("device.synchronize()", "device_wait()", "device_synchronize()"),
}


def tensors(zeros, n):
    return {"n": n, "x": zeros(n), "y": zeros(n), "tall": zeros((n // 32, 32)), "wide": zeros((32, n // 32))}


def ours(device, n):
    stream, flat = device.stream(), {name: getattr(runtime, name) for name in runtime.__all__}
    names = {"device": device, "stream": stream, "event": stream.record(), "from_dlpack": rt.from_dlpack}
    return names | flat | tensors(device.zeros, n) | {"kind": rt.MemcpyKind.DEVICE_TO_DEVICE}


def peer(name, device, n):
    xp = import_module(name)
    place = {"device": "cuda"} if name == "torch" and device.type != "cpu" else {}
    names = {each: getattr(xp, each) for each in ("empty", "zeros", "float32", "from_dlpack")} | {
        "place": place,
        "wait": int,
    }
    names |= (
        {"assign": xp.Tensor.copy_, "clear": xp.Tensor.zero_}
        if name == "torch"
        else {"assign": xp.copyto, "clear": lambda y: y.fill(0)}
    )
    if device.type != "cpu":
        cuda = xp.cuda
        stream, event = cuda.Stream(), cuda.Event()
        event.record()
        names |= {"Stream": cuda.Stream, "Event": cuda.Event, "stream": stream, "event": event}
    if device.type != "cpu" and name == "torch":
        names |= {
            "wait": cuda.current_stream().synchronize,
            "query": event.query,
            "device_wait": cuda.synchronize,
        }
        names |= {"pinned": lambda size: xp.empty(size // 4, pin_memory=True), "mem_info": cuda.mem_get_info}
    elif device.type != "cpu":
        names |= {"wait": cuda.get_current_stream().synchronize, "query": lambda: event.done}
        names |= {"pinned": cuda.alloc_pinned_memory, "mem_info": cuda.runtime.memGetInfo}
        names["device_wait"] = cuda.runtime.deviceSynchronize
    return names | tensors(lambda shape: xp.zeros(shape, dtype=xp.float32, **place), n)


def peer_names(device):
    return [
        name
        for name in (["numpy", "torch"] if device.type == "cpu" else ["cupy", "torch"])
        if find_spec(name)
    ]


def check(device, label, function, names):
    """Run it once. A copy or fill must have written the right values."""
    target = {"copy": "y", "fill": "y", "transposing copy": "wide"}.get(label.partition(",")[0])
    if target:
        source, written = (
            rt.from_dlpack(names[each]) for each in ("tall" if target == "wide" else "x", target)
        )
        device.default_stream.fill(source, 1)
        device.default_stream.fill(written, 2)
        device.synchronize()
    function()
    assert not target or (written.numpy().view("uint8") == ("copy" in label)).all(), label


def compare(device, label, statements, spaces, count):
    objects, theirs, flat = statements
    mine = spaces["ours"]
    contenders = {name: repeated(theirs, names, count) for name, names in spaces.items() if names is not mine}
    ways = {way: repeated(line, mine, count) for way, line in {"": objects, ", flat": flat}.items() if line}

    def settle():
        device.synchronize()
        if count == FEW and device.type == "cpu":
            sleep(
                0.02
            )  # A library's threads spin for a while after its turn, on the cores that the next needs.

    for name, function in (ways | contenders).items():
        check(device, label, function, spaces.get(name, mine))
    times = race(ways | contenders, 15, count, settle)
    return [
        Result(f"{device.type} {label}{way}", times[way], {name: times[name] for name in contenders})
        for way in ways
    ]


def tensor_operations(device):
    for size, n in SIZES.items():
        spaces = {"ours": ours(device, n)} | {name: peer(name, device, n) for name in peer_names(device)}
        for label, statements in SIZED.items():
            yield from compare(device, f"{label}, {size}", statements, spaces, MANY if n < 1 << 20 else FEW)
    foreign = np.zeros(8) if device.type == "cpu" else spaces["cupy"]["x"]
    for names in spaces.values():
        names["foreign"] = foreign
    for label, statements in (UNSIZED | (GPU_ONLY if device.type != "cpu" else {})).items():
        yield from compare(device, label, statements, spaces, MANY)


def threads(device):
    axpy = device.compile(AXPY_SOURCE).kernel("axpy", *AXPY_PARAMS)

    def mine():
        stream, x, y = device.stream(), device.asarray(np.ones(256, "float32")), device.zeros(256)

        def launch():
            for _ in range(500):
                stream.launch(axpy, 1, 256, x, y, 1.0, 256)
            stream.synchronize()

        return launch, y.numpy

    def cupys():
        cupy = import_module("cupy")
        kernel, stream = cupy.RawKernel(AXPY_SOURCE, "axpy").kernel, cupy.cuda.Stream(non_blocking=True)
        args = cupy.ones(256, "float32"), cupy.zeros(256, "float32"), np.float32(1), np.int32(256)
        cupy.cuda.Device().synchronize()

        def launch():
            for _ in range(500):
                kernel((1,), (256,), args, stream=stream)
            stream.synchronize()

        return launch, args[1].get

    with ThreadPoolExecutor(4) as pool:
        gate = threading.Barrier(4)

        def in_threads(make):
            made = [make() for _ in range(4)]

            def run():
                list(pool.map(lambda each: (gate.wait(), each[0]()), made))

            run()
            assert all((read() == 500).all() for _, read in made)
            return run

        makers = {"ours": mine} | ({"cupy": cupys} if device.type != "cpu" else {})
        times = race({name: in_threads(make) for name, make in makers.items()}, 9, 2000)
    yield Result(f"{device.type} launch from four threads", times.pop("ours"), times)


def loaders(name, header):
    """For each contender, an iterator that compiles, loads and looks up another kernel at each step."""
    device = rt.device(name)
    sources = [f"{header}\n{AXPY_SOURCE}\nconst int SALT = {number};" for number in range(HITS + 1)]
    ours = {"ours": (device.compile(source).kernel("axpy") for source in sources)}
    if name == "cpu":
        return ours
    module = import_module("cupy").RawModule
    return ours | {"cupy": (module(code=source).get_function("axpy") for source in sources)}


def compiling(device):
    kept = []

    def keep_next(kernels):
        kept.append(next(kernels))

    for label, header in (("", ""), (", with cuda_fp16.h", "#include <cuda_fp16.h>")):
        filling = f"[*map(list, loaders({device.type!r}, {header!r}).values())]"
        assert run_python("-c", f"from tests.benchmarks.operations import loaders; {filling}").returncode == 0
        contenders = {way: partial(keep_next, each) for way, each in loaders(device.type, header).items()}
        times = race(contenders, HITS)
        assert any(getattr(each, "params", None) == AXPY_PARAMS for each in kept)
        yield Result(f"{device.type} compile, from the disk cache{label}", times.pop("ours"), times)


def on(name, part):
    rt.set_runtime_device_type(name)
    return part(rt.device(name))


WORKLOADS = {
    f"{name} {part.__name__}": partial(on, name, part)
    for name in ("cpu", "nvidia")
    for part in (tensor_operations, threads, compiling)
}
