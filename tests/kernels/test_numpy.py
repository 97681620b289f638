"""NumPy's arrays as kernels' arguments."""

import numpy as np
import pytest

import infinirt_core as rt

FIELDS = [("tag", "i1"), ("values", "f8", (3,))]
SOURCE = """
struct Record { char tag; double values[3]; };
__global__ void mark(Record* records) { records[threadIdx.x].values[1] = records[threadIdx.x].tag + 5; }
__global__ void add(const float* x, float* y) { y[threadIdx.x] += x[threadIdx.x]; }"""


def test_the_cpu_uses_an_array_in_place_and_checks_it_as_a_tensor(cpu):
    add, stream = cpu.compile(SOURCE).kernel("add"), cpu.stream()
    y, constant = np.zeros(4, "float32"), np.frombuffer(np.ones(4, "float32").tobytes(), "float32")
    stream.launch(add, 1, 4, constant, y)
    stream.launch(add, 1, 4, np.arange(4, dtype="float32"), y)
    for wrong, cause in [(constant, "read-only"), (np.zeros(4), "holds float64"), (y[::2], "not contiguous")]:
        with pytest.raises(rt.Error, match=cause):
            stream.launch(add, 1, 2, y, wrong)
    stream.synchronize()
    assert y.tolist() == [1, 2, 3, 4]


def test_a_gpu_refuses_an_array(gpu):
    with pytest.raises(rt.ArgumentTypeError, match="asarray"):
        gpu.stream().launch(gpu.compile(SOURCE).kernel("add"), 1, 1, *np.ones((2, 1), "float32"))


def test_a_graphed_call_gets_a_new_array_each_time(cpu):
    add = cpu.compile(SOURCE).kernel("add")

    @rt.graphed
    def step(stream, x, y):
        stream.launch(add, 1, 4, x, total := np.zeros(4, "float32"))
        stream.launch(add, 1, 4, total, y)

    stream, x, y = cpu.stream(), cpu.full(4, 1.0), cpu.zeros(4)
    for _ in range(4):
        step(stream, x, y)
    assert y.numpy().tolist() == [4] * 4


def test_records_go_to_a_kernel_that_takes_such_structs(device, stream):
    records = np.zeros(4, np.dtype(FIELDS, align=True))
    records["tag"] = range(4)
    mark, tensor = device.compile(SOURCE).kernel("mark"), device.asarray(records)
    stream.launch(mark, 1, 3, tensor[1:])
    assert tensor.numpy().view(records.dtype)["values"][:, 0, 1].tolist() == [0, 6, 7, 8]
    stream.copy(tensor, records[::-1])
    stream.launch(mark, 1, 4, tensor)
    stream.copy(records, tensor)
    stream.synchronize()
    assert records["values"][:, 1].tolist() == [8, 7, 6, 5]


def test_the_cpu_takes_records_in_place(cpu):
    records, stream = np.zeros(2, np.dtype(FIELDS, align=True)), cpu.stream()
    stream.launch(cpu.compile(SOURCE).kernel("mark"), 1, 2, records)
    stream.synchronize()
    assert records["values"].tolist() == [[0, 5, 0]] * 2


@pytest.mark.parametrize("fields", [FIELDS, FIELDS[::-1], [("inner", FIELDS, (8,))]])
def test_records_that_lack_a_structs_padding_are_refused(cpu, fields):
    with pytest.raises(rt.ArgumentTypeError, match="align=True"):
        cpu.asarray(np.zeros(4, fields))
