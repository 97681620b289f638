"""What an engine pays the host for each step, and before its first, on an NVIDIA GPU."""

import gc
import tempfile
from functools import partial

import numpy as np
import torch
from cuda import core

import infinirt_core as rt
from infinirt_core.conformance.fixtures import AXPY_PARAMS, AXPY_SOURCE
from tests.benchmarks.harness import OURS, Result, race, repeated

BATCH, ROUNDS, N = 50, 101, 1024
BUCKETS, KIB = range(1, 65), 1024


def axpy_on_the_gpu():
    device = rt.device("nvidia")
    return device, device.compile(AXPY_SOURCE).kernel("axpy", *AXPY_PARAMS)


def cached_call():
    device, axpy = axpy_on_the_gpu()
    stream = device.stream()

    def step(stream, a, b, c):
        out = device.zeros(a.shape)
        for x in (a, b, c):
            stream.launch(axpy, 4, 256, x, out, 1.0, N)
        return out

    tensors = dict(
        zip("abc", (device.asarray(np.full(N, value, "float32")) for value in (1, 2, 4)), strict=True)
    )
    ways = {"": {}, ", padded": {"buckets": [2 * N]}, ", reusing outputs": {"reuse_outputs": True}}
    contenders = {}
    for way, options in ways.items():
        cached = rt.graphed(step, **options)
        assert (cached(stream, *tensors.values()).numpy() == 7).all()
        contenders[way] = repeated(
            "cached(stream, a, b, c)", {"cached": cached, "stream": stream, **tensors}, BATCH
        )
    theirs = {name: torch.ones(N, device="cuda") for name in "abcxyz"}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        total = theirs["x"] + theirs["y"] + theirs["z"]
    graph.replay()
    assert (total == 3).all()
    contenders["torch"] = repeated(
        "x.copy_(a); y.copy_(b); z.copy_(c); graph.replay()", {**theirs, "graph": graph}, BATCH
    )
    times = race(contenders, ROUNDS, BATCH, device.synchronize)
    return [
        Result(f"graphed call, three tensors{way}", times[way], {"torch": times["torch"]}, 2) for way in ways
    ]


def changed_scalar():
    device, axpy = axpy_on_the_gpu()
    stream, x, y = device.stream(), device.asarray(np.ones(N, "float32")), device.zeros((2, N))
    with stream.capture() as graph:
        for _ in range(20):
            stream.launch(axpy, 4, 256, x, y[0], 1.0, rt.Param("n"))
    core.Device(0).set_current()
    kernel = core.ObjectCode.from_cubin(device.compile(AXPY_SOURCE).image).get_kernel("axpy")
    config, one, definition = (
        core.LaunchConfig(grid=4, block=256),
        np.float32(1),
        core.graph.GraphDefinition(),
    )
    pointers, nodes = (x.ptr, y[1].ptr), []
    for _ in range(20):
        nodes.append((nodes[-1] if nodes else definition).launch(config, kernel, *pointers, one, np.int32(N)))
    theirs, their_stream = definition.instantiate(), core.Device(0).create_stream()
    updates = [theirs[node].update for node in nodes]

    def ours():
        for n in range(1, BATCH + 1):
            graph.launch(stream, n=n)

    def cuda_core():
        for n in range(1, BATCH + 1):
            args = (*pointers, one, np.int32(n))
            for update in updates:
                update(config=config, kernel=kernel, args=args)
            theirs.launch(their_stream)

    ours()
    cuda_core()
    their_stream.sync()
    assert y.numpy().any() and np.array_equal(*y.numpy())
    times = race({OURS: ours, "cuda.core": cuda_core}, 5, BATCH, device.synchronize)
    yield Result("launch with a scalar changed in 20 nodes", times.pop(OURS), times, 2)


def prepared_buckets():
    """The peer captures the same launches with `torch.cuda.graph`, in one pool and with no warm-up."""
    from tests.examples import reference  # It imports transformers, which the other workloads do without.

    device, spare = rt.device("nvidia"), BUCKETS[-1]
    with tempfile.TemporaryDirectory() as folder:
        reference.save_random_model(folder, "bfloat16", "cuda", **reference.QWEN3_06B)
        model = reference.load(folder, device, 32, spare + 1)
    stream, their_stream = device.stream(), torch.cuda.Stream()
    wrapped, slots = device.wrap_stream(their_stream), device.asarray(np.arange(spare), "int32")

    def ours(buckets=BUCKETS):
        step = rt.graphed(model.step, buckets=buckets, pad=spare)
        step.prepare(stream, slots[:1])
        return step

    def theirs():
        graphs, pool = {}, torch.cuda.graph_pool_handle()
        for size in reversed(BUCKETS):
            graphs[size] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graphs[size], pool, their_stream):
                model.step(wrapped, slots[:size])
        return graphs

    def logits(size, run):
        for slot in range(size):
            model.start(stream, slot, [slot + 1])
        device.synchronize()
        for _ in range(3):
            run()
        device.synchronize()
        return model.logits[:size].numpy()

    step, graphs = ours(), theirs()
    for size in (1, 7, 64):
        expected = logits(size, graphs[size].replay)
        assert expected.any() and np.array_equal(logits(size, partial(step, stream, slots[:size])), expected)
    assert (step.stats().captures, step.stats().eager) == (len(BUCKETS), 0), step.stats()
    made = [step, graphs]
    del step, graphs

    def settle():
        made.clear()
        gc.collect()
        device.synchronize()

    def held(buckets):
        """The allocator's bytes. The driver's own for each graph are not counted."""
        settle()
        before = device.memory_stats().in_use
        made.append(ours(buckets))
        device.synchronize()
        return device.memory_stats().in_use - before

    contenders = {OURS: lambda: made.append(ours()), "torch.cuda.graph": lambda: made.append(theirs())}
    times = race(contenders, 7, len(BUCKETS), settle)
    yield Result("preparing 64 buckets of decode, each", times.pop(OURS), times, 2)
    largest, every = held(BUCKETS[-1:]), held(BUCKETS)
    name, others = "memory of 64 buckets over the largest's", {"KiB": every / KIB}
    yield Result(name, every / largest, {}, others=others, limit=1.1, unit="x")


WORKLOADS = {"graphed": cached_call, "parameter": changed_scalar, "buckets": prepared_buckets}
