"""What an engine controls: its memory, typed fills, reads on one stream, and copies for others."""

import asyncio
import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.plugin.discovery import load_plugin
from tests.support import run_script

MIB = 1 << 20


@pytest.fixture
def limit(device):
    device.trim()
    held = device.memory_stats()
    device.set_memory_limit(nbytes := held.in_use + held.cached + 64 * MIB)
    yield nbytes
    device.set_memory_limit(None)


@contextmanager
def held_back(device):
    gate, stream = threading.Event(), device.stream(name="loader")
    stream.call(gate.wait, 30)
    try:
        yield stream
    finally:
        gate.set()
        stream.synchronize()


def taken(device):
    stats = device.memory_stats()
    return stats.in_use + stats.cached


def test_the_limit_counts_the_cache_and_waits_for_queued_work(device, stream, limit):
    for size in (40, 50, 30, 60, 10, 62):
        stream.fill(device.alloc(size * MIB), 1)
        assert taken(device) <= limit
    with pytest.raises(rt.OutOfMemoryError, match=f"limit of {limit:,}"):
        device.alloc(limit + 1)
    assert device.mem_info()[0] <= limit
    device.set_memory_limit(None)
    assert device.alloc(limit + 1).nbytes > limit


def test_threads_do_not_pass_the_limit(device, limit):
    def hoard(_):
        blocks = []
        with pytest.raises(rt.OutOfMemoryError):
            for _ in range(limit // MIB):
                blocks.append(device.alloc(3 * MIB))
        return blocks

    with ThreadPoolExecutor(8) as pool:
        hoards = list(pool.map(hoard, range(8)))
    assert taken(device) <= limit and sum(map(len, hoards)) >= 21


def test_a_lower_limit_gives_the_cache_back(device, limit):
    device.alloc(32 * MIB)
    device.set_memory_limit(lower := limit - 48 * MIB)
    assert taken(device) <= lower


@pytest.mark.parametrize("dtype", list(rt.DataType))
def test_every_dtype_is_filled(device, dtype):
    with rt.checking():
        assert np.array_equal(device.full((3, 5), 1, dtype).numpy(), np.ones((3, 5), dtype.dtype))
    assert device.full((), 1, dtype).numpy() == 1 and device.full((0, 2), 1, dtype).shape == (0, 2)


@pytest.fixture(
    scope="module", params=[(), ("element_fill_kernel",), ("element_fill_kernel", "strided_kernel")], ids=len
)
def with_fewer_hooks(request, device):
    twin = rt.Device(load_plugin(device.type), device.index)
    for hook in request.param:
        del twin._driver.hooks[hook]
    return twin


@pytest.mark.parametrize("key", [np.s_[:], np.s_[1:, ::-3], np.s_[2, 7]])
@pytest.mark.parametrize("value", [-1, 258])
def test_assign_sets_only_the_view(with_fewer_hooks, key, value):
    tensor, expected = with_fewer_hooks.zeros((5, 77), "int32"), np.zeros((5, 77), "int32")
    with_fewer_hooks.default_stream.assign(tensor[key], value)
    expected[key] = value
    assert np.array_equal(tensor.numpy(), expected)


@pytest.mark.parametrize("dtype", ["int16", "bfloat16", "float32", "int64", "complex64", "complex128"])
@pytest.mark.parametrize("length", [1, 3, 33, 131, 70_001, 600_000])
def test_assign_takes_any_start_and_length(device, stream, dtype, length):
    tensor = device.full(length + 5, 7, dtype)
    expected = np.full(length + 5, 7, tensor.dtype.dtype)
    for value, key in enumerate((np.s_[1 : 1 + length], np.s_[4 : 4 + length], np.s_[length:1:-2]), -3):
        stream.assign(tensor[key], value)
        expected[key] = value
        assert np.array_equal(tensor.numpy(stream), expected)


def test_assign_keeps_the_sign_of_zero(device):
    assert [bool(np.signbit(device.full(3, zero).numpy()).all()) for zero in (0.0, -0.0)] == [False, True]


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_the_checker_knows_that_a_full_tensor_is_ready(device, stream, dtype):
    with rt.checking():
        stream.assign(tensor := device.full(100_000, 1.5, dtype), 2)
        assert (tensor.numpy(stream) == 2).all()


def test_typed_fills_are_replayed(device, stream):
    x, y = device.zeros(9), device.zeros(9, "int16")
    with stream.capture() as graph:
        stream.copy(x, made := device.full(9, 2.5))
        stream.assign(made, -np.inf)
        stream.assign(y, rt.Param("value"))
    for value in (3, 300):
        graph.launch(stream, value=value)
        assert (x.numpy() == 2.5).all() and (made.numpy() == -np.inf).all() and (y.numpy() == value).all()


@pytest.mark.parametrize(
    ("dtype", "value", "error"),
    [
        ("uint8", np.int64(300), rt.ArgumentError),
        ("float16", 1e6, rt.ArgumentError),
        ("float32", 1e39, rt.ArgumentError),
        ("float64", 10**400, rt.ArgumentError),
        ("uint64", -1, rt.ArgumentError),
        ("int8", 128, rt.ArgumentError),
        ("int32", 1.5, rt.ArgumentTypeError),
        ("float32", "1", rt.ArgumentTypeError),
    ],
)
def test_a_value_that_does_not_fit_is_refused(cpu, dtype, value, error):
    with pytest.raises(error, match="the value"):
        cpu.full(2, value, dtype)
    with pytest.raises(rt.ArgumentTypeError, match="tensor"):
        cpu.stream().assign(cpu.alloc(4), value)


def test_assign_takes_a_torch_tensor(cpu):
    tensor, stream = pytest.importorskip("torch").zeros(2, 2), cpu.stream()
    stream.assign(tensor.T[1], 2.5)
    stream.synchronize()
    assert tensor.tolist() == [[0, 2.5]] * 2


def test_memset_takes_minus_one(device):
    slots = device.zeros(4, "int32")
    rt.runtime.memset(slots, -1, slots.nbytes)
    assert (slots.numpy() == -1).all()


def test_permute_matches_numpy(device):
    tensor = device.asarray(array := np.arange(24).reshape(2, 3, 4))
    assert np.array_equal(tensor[:, ::-1].permute(2, 0, -2).numpy(), array[:, ::-1].transpose(2, 0, 1))
    assert tensor.permute([1, 0, 2]).shape == (3, 2, 4)
    for axes in ((0, 1), (0, 1, 1), (0, 1, 3), (0, 1, 2, 2)):
        with pytest.raises(rt.ArgumentError, match="ax"):
            tensor.permute(*axes)


def test_a_read_waits_for_one_stream(device, stream):
    tensor = device.zeros((4, 6), "int32")

    async def read_then_overwrite():
        reading = tensor.T.read(stream)
        stream.assign(tensor, 8)
        return await reading

    stream.assign(tensor, 7)
    asyncio.run(read_then_overwrite())  # A driver gets pinned memory only while it is idle.
    with held_back(device) as loader:
        stream.assign(tensor, 7)
        assert np.array_equal(tensor[:, 1].numpy(stream), [7] * 4)
        assert np.array_equal(asyncio.run(read_then_overwrite()), np.full((6, 4), 7))
        assert not loader.query()
    for read in (tensor.numpy, tensor.read):
        with pytest.raises(rt.CaptureError, match="reading memory back"), stream.capture():
            read(stream)


def test_an_awaited_read_has_the_values_at_its_place_in_a_busy_stream(device):
    tensor = device.zeros((300, 400), "int32")

    async def gathered(reads):
        return await asyncio.gather(*reads)

    asyncio.run(
        gathered([each.read(device.default_stream) for each in (tensor, tensor.T)])
    )  # For the memory.
    with held_back(device) as loader:
        loader.assign(tensor[0], 7)
        reads = [tensor.read(loader), tensor.T.read(loader)]
        loader.assign(tensor, 8)
    dense, turned = asyncio.run(gathered(reads))
    assert dense.sum() == dense[0].sum() == 7 * 400 and np.array_equal(turned, dense.T)


def test_a_short_assign_waits_for_its_turn(device):
    tensor, seen = device.zeros(4, "int32"), device.zeros(4, "int32")
    with held_back(device) as loader:
        loader.copy(seen, tensor)
        loader.assign(tensor, 258)
    assert (seen.numpy() == 0).all() and (tensor.numpy() == 258).all()


def test_a_declared_block_is_open_once_at_a_time(device, stream):
    with (block := stream.declare(writes=device.zeros(1))), pytest.raises(rt.StateError, match="open"), block:
        pass


def test_a_timeout_names_the_stream(device):
    with held_back(device), pytest.raises(rt.WaitTimeoutError, match="loader"):
        device.synchronize(timeout=0.01)


def test_a_closed_tensor_names_its_node(device, stream):
    with stream.capture() as graph:
        stream.fill(device.zeros(1), 0)
        stream.fill(closed := device.empty(1), 0)
    closed.close()
    with pytest.raises(rt.ClosedError, match=r"node 2 \(fill, .*test_control.py"):
        graph.launch(stream)


def test_a_deep_copy_is_independent(device, stream):
    tensor, pinned = device.zeros((2, 3), "int32"), device.alloc_host(4)
    stream.assign(tensor[0], 5)
    stream.fill(pinned, 9)
    copies = copy.deepcopy({"view": tensor.T, "pinned": pinned, "device": device})
    stream.fill(tensor, 0)
    stream.fill(pinned, 0)
    assert copies["view"].numpy().tolist() == [[5, 0]] * 3 and copies["device"] is device
    assert bytes(copies["pinned"]) == b"\x09" * 4


def test_dlpack_gives_a_copy_when_asked(device, stream):
    tensor = device.asarray([4, 5], "int32")
    on_host = np.from_dlpack(tensor[::-1], device="cpu", copy=True)
    stream.fill(tensor, 0)
    stream.synchronize()
    assert on_host.tolist() == [5, 4]
    with pytest.raises(BufferError):
        tensor.__dlpack__(dl_device=(2, 7))
    if device.type != "cpu":
        with pytest.raises(BufferError):
            tensor.__dlpack__(dl_device=(1, 0), copy=False)


def test_a_big_endian_array_is_copied_by_value(device, stream):
    tensor = device.zeros(2)
    stream.copy(tensor, np.array([1, 2], ">f4"))
    assert tensor.numpy().tolist() == [1, 2]


def test_kernels_reach_another_process(device, tmp_path):
    (tmp_path / "value.h").write_text("__device__ int count = FIRST;")
    source = """#include "value.h"
    template <int STEP> __global__ void add(int* out) { *out = count += STEP; }
    __global__ void get(int* out) { *out = count; }"""
    module = device.compile(source, include_dirs=tmp_path, defines={"FIRST": 40})
    kernels = module.kernel("add<2>"), module.kernel("get", rt.Out), device.load(module.image).kernel("get")
    (tmp_path / "sent").write_bytes(pickle.dumps((device, kernels)))
    script = """import pickle, sys
device, kernels = pickle.load(open(sys.argv[1], "rb"))
out = device.zeros((3, 1), "int32")
for kernel, row in zip(kernels, out):
    device.default_stream.launch(kernel, 1, 1, row)
print(*out.numpy().flat)"""
    assert run_script(script, tmp_path / "sent").split() == ["42", "42", "40"]
    assert pickle.loads(pickle.dumps(device)) is device and copy.deepcopy(kernels) == kernels
