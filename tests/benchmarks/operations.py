"""The host's cost of each remaining public operation, on every device, small and large, from one thread and four."""

import threading
from asyncio import to_thread
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from time import sleep

import numpy as np

import infinirt_core as rt
from infinirt_core import runtime
from infinirt_core.conformance.fixtures import AXPY_PARAMS, AXPY_SOURCE
from tests.benchmarks.harness import Result, event_loop, race, repeated
from tests.benchmarks.launches import launches
from tests.support import run_python

HITS = 15
MANY, FEW = 200, 8
SIZES = {"4 KiB": 1 << 10, "4 MiB": 1 << 20, "40 MiB": 10 << 20}
# A peer is timed only once if its turn is this long, and three times another's.
SLOW_TURN_MICROSECONDS = 30_000
# Ours, then the same with an array library, then with the flat functions. `x` has `n` floats.
SIZED = {
    "empty": ("device.empty(n, 'float32')", "empty(n, dtype=float32, **place)", "free(malloc(4 * n))"),
    "zeros, ready": (
        "made = device.zeros(n, 'float32')",
        "made = zeros(n, dtype=float32, **place); wait()",
        None,
    ),
    "zeros, then written": (
        "stream.assign(made := device.zeros(n, 'float32'), 1.5); stream.synchronize()",
        "fill(made := zeros(n, dtype=float32, **place), 1.5); wait()",
        None,
    ),
    "full, ready": (
        "made = device.full(n, 1.5, 'float32')",
        "made = full((n,), 1.5, dtype=float32, **place); wait()",
        None,
    ),
    "copy, done": (
        "stream.copy(y, x); stream.synchronize()",
        "assign(y, x); wait()",
        "memcpy(y, x, 4 * n, kind)",
    ),
    "fill, done": ("stream.fill(y, 0); stream.synchronize()", "clear(y); wait()", "memset(y, 0, 4 * n)"),
    "assign, done": ("stream.assign(y, 1.5); stream.synchronize()", "fill(y, 1.5); wait()", None),
    "transposing copy, done": (
        "stream.copy(wide, tall.T); stream.synchronize()",
        "assign(wide, tall.T); wait()",
        None,
    ),
    "deep copy, ready": ("made = deepcopy(x)", "made = deepcopy(x); wait()", None),
    "DLPack copy, ready": (
        "made = x.__dlpack__(max_version=(1, 0), copy=True)",
        "made = export_copy(x, max_version=(1, 0), copy=True); wait()",
        None,
    ),
    "read on a stream": ("made = x.numpy(stream)", "made = to_host(x)", None),
    "awaited read": ("made = await x.read(stream)", "made = await to_thread(to_host, x)", None),
}
# The tensor that each of those writes, and the value that it must leave there.
WRITTEN = {
    "zeros, ready": ("made", 0),
    "zeros, then written": ("made", 1.5),
    "full, ready": ("made", 1.5),
    "copy, done": ("y", 2),
    "fill, done": ("y", 0),
    "assign, done": ("y", 1.5),
    "transposing copy, done": ("wide", 2),
    **dict.fromkeys(
        ("deep copy, ready", "DLPack copy, ready", "read on a stream", "awaited read"), ("made", 2)
    ),
}
UNSIZED = {
    "slice": ("x[1:9]", "x[1:9]", None),
    "row": ("tall[3]", "tall[3]", None),
    "two-axis slice": ("tall[1:, ::2]", "tall[1:, ::2]", None),
    "transpose": ("tall.T", "tall.T", None),
    "permute": ("tall.permute(1, 0)", "permute(tall, 1, 0)", None),
    "reshape": ("x.reshape(2, -1)", "x.reshape(2, -1)", None),
    "DLPack export": ("x.__dlpack__(max_version=(1, 0))", "x.__dlpack__(max_version=(1, 0))", None),
    "DLPack import": ("from_dlpack(foreign)", "from_dlpack(foreign)", None),
    "declared block": ("with stream.declare(reads=x, writes=y): pass", None, None),
}
VARIABLE_SOURCE = "__device__ int counter = 7; __global__ void count() { ++counter; }"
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
    made = {"x": zeros(n), "y": zeros(n), "tall": zeros((n // 32, 32)), "wide": zeros((32, n // 32))}
    return made | {"n": n, "deepcopy": deepcopy, "to_thread": to_thread}


def ours(device, n):
    stream, flat = device.stream(), {name: getattr(runtime, name) for name in runtime.__all__}
    names = {"device": device, "stream": stream, "event": stream.record(), "from_dlpack": rt.from_dlpack}
    return names | flat | tensors(device.zeros, n) | {"kind": rt.MemcpyKind.DEVICE_TO_DEVICE}


def peer(name, device, n):
    xp = import_module(name)
    place = {"device": "cuda"} if name == "torch" and device.type != "cpu" else {}
    names = {each: getattr(xp, each) for each in ("empty", "zeros", "full", "float32", "from_dlpack")}
    kind = type(xp.zeros(1))
    names |= {"place": place, "wait": int, "export_copy": kind.__dlpack__}
    if name == "torch":
        names |= {"assign": kind.copy_, "clear": kind.zero_, "fill": kind.fill_, "permute": kind.permute}
        names["to_host"] = kind.clone if device.type == "cpu" else kind.cpu
    else:
        names |= {"assign": xp.copyto, "clear": lambda y: y.fill(0), "fill": kind.fill}
        names |= {"permute": kind.transpose, "to_host": kind.copy if name == "numpy" else kind.get}
    if name == "cupy":  # Its own `copy=True` is only for copies to the host.
        names["export_copy"] = lambda x, max_version, copy: x.copy().__dlpack__(max_version=max_version)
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


def values_of(array):
    if type(array).__name__ == "PyCapsule":
        array = import_module("torch").from_dlpack(array)
    return rt.from_dlpack(array).numpy()


def check(device, label, statement, names):
    """Run it once. Where it writes a tensor, that must hold the right values."""
    target, expected = WRITTEN.get(label.rpartition(", ")[0], (None, None))
    if target is None or (label.startswith("DLPack") and not find_spec("torch")):
        return repeated(statement, names, 1)()
    for name, value in {"x": 2, "tall": 2, "y": 3, "wide": 3}.items():
        device.default_stream.assign(rt.from_dlpack(names[name]), value)
    device.synchronize()
    found = values_of(repeated(f"{statement}; return {target}", names, 1)())
    assert found.size == names["n"] and (found == expected).all(), (label, statement)


def compare(device, label, statements, spaces, count):
    objects, theirs, flat = statements
    ways = {way: (line, spaces["ours"]) for way, line in {"": objects, ", flat": flat}.items() if line}
    peers = {name: (theirs, names) for name, names in spaces.items() if theirs and name != "ours"}

    def timed(contenders, rounds):
        # A result is dropped at once, as it is by a statement that makes none.
        lines = {name: (line.replace("made = ", ""), names) for name, (line, names) in contenders.items()}
        return race({name: repeated(*each, count) for name, each in lines.items()}, rounds, count, settle)

    def settle():
        device.synchronize()
        if count == FEW and device.type == "cpu":
            sleep(0.02)  # A library's threads spin for a while after its turn, on cores that the next needs.

    for line, names in (ways | peers).values():
        check(device, label, line, names)
    times = timed(peers, 1)
    cutoff = max(SLOW_TURN_MICROSECONDS / count, 3 * min(times.values(), default=0))
    close = {name: peers[name] for name in times if times[name] < cutoff}
    times |= timed(ways | close, 9 if count == FEW else 15)
    return [
        Result(f"{device.type} {label}{way}", times[way], {name: times[name] for name in peers})
        for way in ways
    ]


def under_a_limit(device, spaces):
    """Each library that can is held to half of the device."""
    device.set_memory_limit(half := device.mem_info()[1] // 2)
    if device.type != "cpu":
        import_module("cupy").get_default_memory_pool().set_limit(half)
        import_module("torch").cuda.set_per_process_memory_fraction(0.5)
    return compare(device, "empty, under a memory limit", SIZED["empty"], spaces, MANY)


def variable(device):
    spaces = {"ours": {"module": device.compile(VARIABLE_SOURCE)}}
    assert spaces["ours"]["module"].variable("counter").view("int32").numpy() == 7
    if device.type != "cpu":
        spaces["cupy"] = {"module": import_module("cupy").RawModule(code=VARIABLE_SOURCE)}
    statements = "module.variable('counter')", "module.get_global('counter')", None
    return compare(device, "module variable", statements, spaces, MANY)


def tensor_operations(device):
    by_size = {
        size: {"ours": ours(device, n)} | {name: peer(name, device, n) for name in peer_names(device)}
        for size, n in SIZES.items()
    }
    for label, statements in SIZED.items():
        for size, spaces in by_size.items():
            count = MANY if SIZES[size] < 1 << 20 or label == "empty" else FEW
            yield from compare(device, f"{label}, {size}", statements, spaces, count)
    # The peers' awaited reads leave a thread behind, and the rows below are for a program with one.
    event_loop().run_until_complete(event_loop().shutdown_default_executor())
    spaces = by_size["4 KiB"]
    foreign = np.zeros(8) if device.type == "cpu" else spaces["cupy"]["x"]
    for names in spaces.values():
        names["foreign"] = foreign
    for label, statements in (UNSIZED | (GPU_ONLY if device.type != "cpu" else {})).items():
        yield from compare(device, label, statements, spaces, MANY)
    yield from under_a_limit(device, spaces)
    yield from variable(device)
    yield from launches(device)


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
