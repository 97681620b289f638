import sys

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core._engine.queue import current_observers
from infinirt_core.conformance.fixtures import gated, host_bytes
from tests.support import run_python

POKE = 'extern "C" __global__ void poke(int* a, int* b, int at) { a[at] = 77; b[0] += 1; }'


def next_line():
    return f"{__file__}:{sys._getframe(1).f_lineno + 1}"


@pytest.fixture(autouse=True)
def checked(device):
    with rt.checking():
        yield


@pytest.fixture
def poke(device):
    return device.compile(POKE).kernel


def test_a_race_names_both_lines(device, stream, other):
    x, y = device.zeros(8), device.zeros(8)
    first = next_line()
    stream.fill(x, 1)
    with pytest.raises(rt.CheckError, match=r"reads what fill .* writes, and nothing orders them") as raised:
        second = next_line()
        other.copy(y, x)
    assert first in str(raised.value) and second in str(raised.value)


@pytest.mark.parametrize(
    "order",
    [
        lambda first, second: second.wait(first.record()),
        lambda first, second: first.synchronize(),
        lambda first, second: first.record().synchronize(),
        lambda first, second: first.device.synchronize(),
    ],
)
def test_ordered_accesses_are_no_race(device, stream, other, order):
    x = device.zeros(8, "uint8")
    stream.fill(x, 1)
    order(stream, other)
    other.fill(x, 2)
    assert (x.numpy() == 2).all()


def test_an_event_orders_only_what_came_before_it(device, stream, other):
    x = device.zeros(8)
    other.wait(stream.record())
    stream.fill(x, 1)
    with pytest.raises(rt.CheckError):
        other.fill(x, 2)


def test_shared_reads_and_interleaved_columns_are_no_race(device, stream, other):
    source, target = device.asarray([1, 2, 3, 4]), device.zeros((4, 2), "int64")
    stream.copy(target[:, 0], source)
    other.copy(target[:, 1], source)
    with pytest.raises(rt.CheckError):
        other.fill(target[2], 0)
    assert target.numpy().T.tolist() == [[1, 2, 3, 4]] * 2


def test_races_of_graphs_are_found(device, stream, other):
    x = device.zeros(8)
    with stream.capture() as racing:
        other.wait(stream.record())
        other.fill(x, 1)
        stream.fill(x, 2)
        stream.wait(other.record())
    with pytest.raises(rt.CheckError, match=r"captured node 1 .* writes what captured node 0"):
        racing.launch(stream)
    with stream.capture() as graph:
        line = next_line()
        stream.fill(x, 1)
    graph.launch(stream)
    graph.launch(other)
    with pytest.raises(rt.CheckError, match=line):
        stream.fill(x, 3)


def test_a_read_of_memory_that_was_never_written(device, stream, axpy):
    x, y = device.empty(8), device.zeros(4)
    stream.fill(x[:4], 0)
    stream.launch(axpy, 1, 4, x[:4], y, 1.0, 4)
    with pytest.raises(rt.CheckError, match=r"axpy .* reads through argument 0 .* never written"):
        stream.launch(axpy, 1, 4, x[4:], y, 1.0, 4)
    with pytest.raises(rt.CheckError, match="the host"):
        device.empty(4).numpy()


@pytest.mark.parametrize("is_gated", [True, False])
def test_pinned_memory_that_changes_under_a_copy(device, stream, is_gated):
    pinned, target = device.alloc_host(64), device.alloc(64)
    host_bytes(pinned)[:] = 1
    with gated(stream if is_gated else device.stream()):
        line = next_line()
        stream.copy(target, pinned)
        host_bytes(pinned)[5] = 2
    with pytest.raises(rt.CheckError, match=f"changed the pinned memory that copy .*{line}"):
        stream.synchronize()
    stream.copy(target, pinned)
    stream.synchronize()
    host_bytes(pinned)[5] = 3
    assert target.numpy()[5] == 2


@pytest.mark.parametrize(("at", "byte"), [(4, 16), (-1, -4), (900, 3600)])
def test_a_kernel_that_writes_outside_its_view(device, stream, poke, at, byte):
    whole = device.zeros(2000, "int32")
    stream.launch(poke("poke", rt.Out, rt.InOut, "int32"), 1, 1, whole[4:8], device.zeros(1, "int32"), at)
    with pytest.raises(rt.CheckError, match=f"poke .* writes outside argument 0, at byte {byte} "):
        stream.synchronize()


def test_a_kernel_that_writes_between_a_strided_views_elements(device, stream, poke):
    stream.launch(
        poke("poke", rt.Out, rt.InOut, "int32"),
        1,
        1,
        rt.strided(device.zeros(8, "int32")[::2]),
        device.zeros(1, "int32"),
        1,
    )
    with pytest.raises(rt.CheckError, match="outside argument 0, at byte 4"):
        stream.synchronize()


def test_a_kernel_that_writes_to_an_in(device, stream):
    source = "__global__ void either(int* a, int* b, int is_a) { *(is_a ? a : b) = 1; }"
    either = device.compile(source).kernel("either", rt.Out, rt.In, "int32")
    with stream.capture() as graph:
        stream.launch(either, 1, 1, device.zeros(1, "int32"), device.zeros(1, "int32"), 0)
    graph.launch(stream)
    with pytest.raises(rt.CheckError, match="writes to argument 1, which is declared In"):
        stream.synchronize()


def test_a_right_kernel_gives_its_result(device, stream, poke):
    x = device.asarray(np.arange(4, dtype="int32"))
    stream.launch(poke("poke", rt.InOut, rt.InOut, "int32"), 1, 1, x, x[1:], 1)
    assert x.numpy().tolist() == [0, 78, 2, 3]


def test_it_is_on_only_when_asked_for():
    assert current_observers() is not None
    script = "import infinirt_core as rt; print(rt.device('cpu').empty(1).numpy().shape)"
    assert run_python("-c", script, env={"INFINIRT_CHECK": "0"}).stdout == "(1,)\n"
    assert "never written" in run_python("-c", script, env={"INFINIRT_CHECK": "1"}).stderr
