import numpy as np
import pytest

import infinirt_core as rt

SOURCE = """
__global__ void shift(const float* x, float* y, float by) { y[threadIdx.x] = x[threadIdx.x] + by; }
__global__ void root(const float* x, float* y) { y[threadIdx.x] = sqrtf(x[threadIdx.x]); }
__global__ void twice(float* x) { x[threadIdx.x] *= 2; }
__global__ void cancel(const float* x, float* y) { y[threadIdx.x] = x[threadIdx.x] - x[0]; }
__global__ void first_free(float* slots) { if (*(int*)slots == -1) *(int*)slots = 7; }
__global__ void untyped(void* x) { *(int*)x = -1; }"""


@pytest.fixture(scope="session")
def launch(device):
    module = device.compile(SOURCE)
    return lambda stream, name, threads, *args: stream.launch(module.kernel(name), 1, threads, *args)


def test_the_first_writer_is_found_though_a_launch_left_nans_everywhere(device, stream, launch):
    x = device.asarray([3, 2, 1, 0], "float32")
    shifted, roots, last = (device.zeros(4) for _ in range(3))
    with stream.capture() as graph:
        launch(stream, "shift", 4, x, shifted, rt.Param("by"))
        with rt.label("norm"):
            launch(stream, "root", 4, shifted, roots)
        launch(stream, "shift", 4, roots, last, 1.0)
    graph.launch(stream, by=-1.5)
    stream.fill(last, 0)
    report = graph.find_nan(by=-1.5)
    assert report and report.node.index == 1 and not last.numpy().any()
    assert str(report).startswith(f"node 1 (norm: root, {__file__}:")
    assert str(report).endswith(
        "wrote NaN to 2 of the 4 elements of argument 1 (float32), first at 2; its input tensors were finite"
    )
    clean = graph.find_nan(by=1.0)
    assert not clean and clean.unseen == () and last.numpy()[0] == 3


def test_nans_that_a_node_leaves_alone_keep_their_bits(device, stream, launch):
    bits = np.array([0, 0x7FC0_0001, 0xFFFF_FFFF, 0x7F80_0001], "uint32")
    x, cache = device.zeros(1), device.asarray(bits.view("float32"))
    with stream.capture() as graph:
        launch(stream, "shift", 1, x, cache, 0.0)
        launch(stream, "twice", 1, cache)
        stream.fill(device.zeros(2, "int32"), 255)
    assert not graph.find_nan() and (cache.numpy().view("uint32") == bits).all()


def test_integers_among_the_floats_reach_the_kernel_as_they_are(device, stream, launch):
    slots = device.full(2, -1, "int32")
    with stream.capture() as graph:
        launch(stream, "first_free", 1, slots.view("float32"))
    assert not graph.find_nan() and slots.numpy().tolist() == [7, -1]


def test_a_nan_from_unwritten_memory_is_found_again_after_a_launch(device, stream, launch):
    garbage, y = device.full(2, -1, "int32").view("float32"), device.zeros(2)
    with stream.capture() as graph:
        launch(stream, "shift", 2, garbage, y, 1.0)
    graph.launch(stream)
    assert "already NaN in 2 of the 2 elements of argument 0" in str(graph.find_nan())


@pytest.mark.parametrize(
    ("value", "name", "cause"),
    [(np.nan, "twice", "NaN"), (np.nan, "root", "NaN"), (np.inf, "cancel", "infinity")],
)
def test_an_input_that_was_not_finite_is_named(device, stream, launch, value, name, cause):
    x = device.asarray([value, 1], "float32")
    with stream.capture() as graph:
        launch(stream, name, 2, *(x, device.empty(2))[: 1 + (name != "twice")])
    assert f"already {cause} in 1 of the 2 elements of argument 0" in str(graph.find_nan())


@pytest.mark.parametrize("dtype", [each for each in rt.DataType if "float" in each or "complex" in each])
def test_every_float_type_and_strided_views(device, stream, dtype):
    values = np.ones((2, 3), dtype.dtype)
    values[0, 1] = 448 if dtype == "float8_e4m3fn" else np.inf
    source, target = device.asarray(values), device.full((2, 6), float("nan"), dtype)
    with stream.capture() as graph:
        stream.copy(target[::-1, ::2], source)
    assert not graph.find_nan()
    values[1, 1] = np.nan
    stream.copy(source, values)
    report = str(graph.find_nan())
    assert "wrote NaN to 1 of the 6 elements of" in report and "first at 4;" in report


@pytest.mark.parametrize("place", ["loop", "eager", "nested"])
def test_it_steps_into_bodies_and_eager_segments(device, stream, launch, place):
    x, y, flag = device.asarray([2.5], "float32"), device.zeros(1), device.asarray([1], "int32")

    def body(on):
        launch(on, "shift", 1, x, x, -3.0)
        launch(on, "root", 1, x, y)
        on.fill(flag, 0)

    with stream.capture() as inner:
        body(stream)
    with stream.capture() as graph:
        stream.fill(y, 0)
        if place == "loop":
            stream.run_while(flag, body)
        else:
            stream.eager(body if place == "eager" else inner.launch)
    report = graph.find_nan()
    assert report.node.index == 1 and f", in root at {__file__}:" in str(report)


def test_writes_that_cannot_be_seen_are_owned_up_to(device, stream, launch):
    raw, y = device.alloc(4), device.zeros(1)
    with stream.capture() as graph:
        launch(stream, "untyped", 1, raw)
    report = graph.find_nan()
    assert not report and "not all writes could be seen of node 0 (untyped" in str(report)
    with stream.capture() as graph:
        launch(stream, "untyped", 1, raw)
        launch(stream, "root", 1, raw, y)
    report = graph.find_nan()
    assert (report.node.index, [node.index for node in report.unseen]) == (1, [0])


def test_pooled_temporaries_are_looked_at_under_checking_too(device, stream, launch):
    x, y = device.asarray([-1], "float32"), device.zeros(1)
    with stream.capture(pool=rt.GraphPool()) as graph:
        for name in ("cancel", "root"):
            launch(stream, name, 1, x, between := device.empty(1))
            stream.copy(y, between)
            del between
    with rt.checking():
        assert graph.find_nan().node.index == 2
