import numpy as np
import pytest

import infinirt_core as rt
from tests.graph.programs import KERNELS


@pytest.fixture
def graph(device, stream, axpy):
    with stream.capture() as graph:
        stream.launch(axpy, 1, 4, rt.Param("x"), rt.Param("y"), rt.Param("a"), 4)
    return graph


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"a": ...}, rt.ArgumentTypeError, r"takes values for \['a', 'x', 'y'\]"),
        ({"b": 1}, rt.ArgumentTypeError, "got them for"),
        ({"a": "two"}, rt.ArgumentTypeError, "argument 2"),
        ({"a": 1e39}, rt.ArgumentError, "out of range"),
        ({"x": np.ones(4)}, rt.ArgumentTypeError, "argument 0"),
        ({"x": rt.Param("x")}, rt.CaptureError, "not capturing"),
    ],
)
def test_a_bad_value_raises_and_runs_nothing(device, stream, graph, change, error, cause):
    values = {"x": device.asarray([1, 2, 3, 4], "float32"), "y": device.zeros(4), "a": 2}
    with pytest.raises(error, match=cause):
        graph.launch(stream, **{name: value for name, value in (values | change).items() if value is not ...})
    graph.launch(stream, **values)
    assert values["y"].numpy().tolist() == [2, 4, 6, 8]


def test_a_param_is_refused_outside_a_capture(device, stream, axpy):
    x = device.zeros(4)
    for misuse in (
        lambda: stream.launch(axpy, 1, 4, x, x, rt.Param("a"), 4),
        lambda: stream.copy(x, rt.Param("a")),
    ):
        with pytest.raises(rt.CaptureError, match="not capturing"):
            misuse()


def test_a_nested_graphs_params_take_values_or_new_params(device, stream, graph):
    x, y = device.asarray(np.ones(4, "float32")), device.zeros(4)
    with stream.capture() as outer:
        graph.launch(stream, x=x, y=y, a=1)
        graph.launch(stream, x=x, y=y, a=rt.Param("stream"))
    outer.launch(stream, stream=10)
    assert (y.numpy() == 11).all()


def test_params_reach_a_conditionals_body(device, stream, axpy):
    x, y = device.asarray(np.ones(4, "float32")), device.zeros(4)
    with stream.capture() as graph:
        stream.run_if(device.asarray(True), lambda on: on.launch(axpy, 1, 4, x, y, rt.Param("a"), 4))
    for a in (1, 2):
        graph.launch(stream, a=a)
    assert (y.numpy() == 3).all()


def test_replays_with_aliasing_params_equal_eager(device, stream):
    mix = device.compile(KERNELS).kernel("mix", rt.In, rt.InOut, "int32", "int32")
    rng = np.random.default_rng(0)
    start = rng.integers(0, 256, (6, 256), np.uint8)
    rows = device.asarray(start)
    # Each launch reads and writes rows of different halves, so that no launch overlaps itself.
    halves = [[*rows[:3], rt.Param("p")], [*rows[3:], rt.Param("q")]]
    calls = [[half[rng.integers(4)] for half in halves][:: rng.choice([1, -1])] for _ in range(16)]

    def step(**values):
        for salt, call in enumerate(calls):
            stream.launch(
                mix, 2, 128, *(values.get(getattr(each, "name", ""), each) for each in call), 256, salt
            )

    with stream.capture() as graph:
        step()
    spare = device.zeros((2, 256), "uint8")
    for _ in range(30):
        values = {"p": [*rows[:3], spare[0]][rng.integers(4)], "q": [*rows[3:], spare[1]][rng.integers(4)]}
        outcomes = []
        for run in (step, lambda **values: graph.launch(stream, **values)):
            stream.copy(rows, start)
            stream.fill(spare, 1)
            run(**values)
            outcomes.append(rows.numpy().tobytes() + spare.numpy().tobytes())
        assert outcomes[0] == outcomes[1]
    assert "a tensor parameter had an alias" in graph.explain()


def test_a_body_must_use_the_stream_that_it_is_given(device, stream):
    flag = device.zeros(1, "int32")
    with pytest.raises(rt.CaptureError, match="conditional's body"), stream.capture():
        stream.run_if(flag, lambda on: stream.fill(flag, 0))
    with pytest.raises(rt.ArgumentError, match="one integer or bool"):
        stream.run_if(device.zeros(2, "int32"), print)


def test_a_loop_of_kernels_is_optimised_like_any_graph(device, stream, axpy):
    tick = device.compile('extern "C" __global__ void tick(int* n) { --*n; }').kernel("tick", rt.InOut)
    left, x, y = device.asarray(5, "int32"), device.asarray(np.ones(4, "float32")), device.zeros((3, 4))

    def body(on):
        for row in (*y, *y, y[0], y[0]):
            on.launch(axpy, 1, 4, x, row, 1.0, 4)
        on.launch(tick, 1, 1, left)

    with stream.capture() as graph:
        stream.run_while(left, body)
    graph.launch(stream)
    assert y.numpy()[:, 0].tolist() == [20, 10, 10]
    assert graph.nodes[0].kind == (
        "conditional" if device.capabilities["conditionals"].is_native else "eager"
    )
