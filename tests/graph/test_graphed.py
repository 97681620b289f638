from collections import namedtuple

import numpy as np
import pytest

import infinirt_core as rt

Pair = namedtuple("Pair", "sum parts")


@pytest.fixture
def add_to(axpy):
    def add_to(stream, y, x, factor=1.0):
        stream.launch(axpy, 1, 64, x, y, factor, x.size)

    return add_to


def floats(device, *values):
    return device.asarray(values, "float32")


def test_an_argument_that_is_written_is_copied_back(device, stream, add_to):
    step, whole = rt.graphed(add_to, buckets=[4]), device.zeros(8)
    for _ in range(2):
        step(stream, whole[:6:2], floats(device, 1, 2, 3))
    assert whole.numpy().tolist() == [2, 0, 4, 0, 6, 0, 0, 0]


def test_aliasing_arguments_run_eagerly(device, stream, add_to):
    def twice(stream, y, x):
        add_to(stream, y, x)
        add_to(stream, y, x)

    step, y = rt.graphed(twice), floats(device, 1)
    step(stream, y, floats(device, 1))
    step(stream, y, y[:])
    assert (y.numpy(), step.stats().eager) == (12, 1)
    step(stream, y, y)  # One tensor is one input.
    assert (y.numpy(), step.stats().eager) == (48, 1)


def test_scalars_that_compare_equal_are_told_apart(cpu):
    step = rt.graphed(lambda value: repr(value))
    values = [
        1,
        True,
        1.0,
        0.0,
        -0.0,
        np.float32(0),
        np.float32(-0.0),
        (1,),
        [1],
        [2],
        {"a": 1},
        {"a": 2},
        None,
        "1",
    ]
    assert [step(value) for value in values * 2] == list(map(repr, values * 2))
    assert step.stats().captures == len(values)
    assert (step(np.arange(2)), step({3}), step.stats().eager) == ("array([0, 1])", "{3}", 1)


def test_keywords_defaults_and_methods(device, stream, add_to):
    class Engine:
        @rt.graphed(params=["factor"], static=["y"])
        def step(self, stream, y, *, x, factor=1.0):
            add_to(stream, y, x, factor)

    engine, y, z = Engine(), floats(device, 0), floats(device, 0)
    engine.step(stream, y, x=floats(device, 1))
    engine.step(stream, factor=10, x=floats(device, 2), y=y)
    engine.step(stream, z, x=floats(device, 3))
    assert (y.numpy(), z.numpy(), Engine.step.stats().captures, Engine.step.__name__) == (21, 3, 2, "step")


def test_results_keep_their_structure(device, stream, add_to):
    def step(stream, x):
        add_to(stream, total := device.zeros(1), x[:1])
        return Pair(total, {"x": [x], "n": 3})

    with pytest.raises(rt.ArgumentError, match=r"output 0 .* pass whole=\[0\]"):
        rt.graphed(step, buckets=[4]).prepare(stream, floats(device, 5, 6))
    result = rt.graphed(step, buckets=[4], whole=[0])(stream, floats(device, 5, 6))
    assert (result.sum.numpy(), result.parts["x"][0].numpy().tolist(), result.parts["n"]) == (5, [5, 6], 3)


def test_results_are_reused_only_when_asked(device, stream):
    step = rt.graphed(lambda stream, x: (stream.copy(y := device.empty(1), x), y)[1], reuse_outputs=True)
    first, second = step(stream, floats(device, 1)), step(stream, floats(device, 2))
    assert first.numpy() == second.numpy() == 2


def test_only_the_named_arguments_are_padded(device, stream):
    def step(stream, x, table):
        return x

    x, table = device.zeros(3), device.zeros(5)
    with pytest.raises(rt.ArgumentError, match="name the arguments to pad"):
        rt.graphed(step, buckets=[4, 8])(stream, x, table)
    assert rt.graphed(step, buckets=[4, 8], pad={"x": 0})(stream, x, table).shape == (3,)
    with pytest.raises(rt.ArgumentError, match="no arguments"):
        rt.graphed(step, pad={"y": 0})


def test_the_budget_in_bytes_evicts_and_frees(device, stream):
    step = rt.graphed(lambda stream, x, tag: x, max_bytes=3 << 20)
    x = device.zeros(1 << 20, "uint8")
    device.synchronize()
    baseline = device.memory_stats().in_use
    for tag in range(10):
        step(stream, x, tag)
    device.synchronize()
    assert (step.stats().graphs, step.stats().evictions, step.stats().nbytes) == (3, 7, 3 << 20)
    assert device.memory_stats().in_use - baseline <= 3 << 20


def test_many_inputs_and_two_streams(device, stream, other):
    step = rt.graphed(lambda stream, *tensors: tensors)
    results = [
        step(on, *(floats(device, base + n) for n in range(11)))
        for base in range(8)
        for on in (stream, other)
    ]
    assert [[each.numpy()[0] for each in result] for result in results[::2]] == [
        [*range(base, base + 11)] for base in range(8)
    ]


def test_inside_a_capture_it_is_a_plain_call(device, stream, add_to):
    step, x, y = rt.graphed(add_to), floats(device, 2), floats(device, 0)
    with stream.capture() as graph:
        step(stream, y, x)
    graph.launch(stream)
    assert (y.numpy(), step.stats().captures) == (2, 0)


def test_a_strided_mark_is_followed_in_arguments_and_state(device, stream):
    source = 'extern "C" __global__ void second(const int* x, int step, int* out) { *out = x[step]; }'
    second = device.compile(source).kernel("second", rt.In, "int32", rt.Out)
    state = {}

    @rt.graphed
    def step(stream, column):
        out = device.empty(2, "int32")
        stream.launch(second, 1, 1, column, 3, out[:1])
        stream.launch(second, 1, 1, state["column"], 3, out[1:])
        return out

    for start in (0, 0, 10):
        table = device.asarray(np.arange(start, start + 6, dtype="int32").reshape(2, 3))
        state["column"] = rt.strided(table[:, 2])
        assert step(stream, rt.strided(table[:, 1])).numpy().tolist() == [start + 4, start + 5]
    assert step.stats().eager == 0


def test_graphs_give_way_to_an_allocation_that_needs_their_memory(device, stream):
    step, frozen = (rt.graphed(lambda stream, x: stream.fill(x, 1)) for _ in range(2))
    x = device.zeros(8 << 20, "uint8")
    step(stream, x), frozen(stream, x)
    frozen.freeze()
    device.synchronize()
    device.trim()
    device.set_memory_limit(device.memory_stats().in_use + (4 << 20))
    try:
        held = []  # Other tests' leftovers may serve the first ones.
        while step.stats().graphs:
            held.append(device.empty(8 << 20, "uint8"))
    finally:
        device.set_memory_limit(None)
    assert (step.stats().graphs, step.stats().evictions, frozen.stats().graphs) == (0, 1, 1)


def test_a_graph_that_the_budget_cannot_hold_is_not_captured_at_every_call(device, stream):
    step, x = (
        rt.graphed(lambda stream, x: stream.fill(x, 1), max_bytes=1 << 10),
        device.zeros(1 << 20, "uint8"),
    )
    for _ in range(100):
        step(stream, x)
    assert step.stats().captures < 20 and "max_bytes" in " ".join(step.stats().reasons)
