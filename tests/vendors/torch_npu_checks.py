"""PyTorch on the stand-ins of torch_npu and AscendCL. `test_pytorch.py` runs these in a process of their own."""

import gc
import sys
import time

import pytest
import torch
import torch_npu
from torch import nn

import infinirt_core as rt
from infinirt_core.conformance.fixtures import AXPY_PARAMS
from tests.pytorch.support import counts, for_any_place, reasons

NPU = "npu:0"
# A program that imports transfer_to_npu goes on naming CUDA.
NAME = "cuda" if "transfer_to_npu" in sys.modules else "npu"
ONES = [1.0] * 4
# The stand-in has no generator, cannot deep-copy a tensor, and lacks the kernels that transformers imports.
globals().update(for_any_place(without=("manual_seed", "deepcopy", "transformers")))


@pytest.fixture
def place():
    return NPU


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield
    torch.npu.synchronize()


@pytest.fixture
def device():
    return rt.device("ascend")


def on_npu(*shape):
    return torch.randn(shape).to(NPU)


def agree(graphed, plain, shape=(4, 8), times=4):
    inputs = [on_npu(*shape) for _ in range(times)]
    results = list(map(graphed, inputs))
    assert [each.cpu().tolist() for each in results] == [plain(each).cpu().tolist() for each in inputs]


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).to(NPU)


def test_our_work_follows_what_is_still_in_the_task_queue(device):
    theirs, ours, stream = torch.zeros(4, device=NPU), device.zeros(4), device.stream()
    theirs += 1
    stream.copy(ours, theirs)
    assert ours.numpy().tolist() == ONES
    assert rt.from_dlpack(theirs + 1).numpy().tolist() == [2.0] * 4


def test_their_later_work_follows_our_writes(device):
    theirs, stream = torch.zeros(4, device=NPU), device.stream()
    ones, axpy = device.asarray(ONES, "float32"), device.load(b"axpy").kernel("axpy", *AXPY_PARAMS)
    stream.call(time.sleep, 0.05)
    stream.launch(axpy, 4, 1, ones, theirs, 1.0, 4)
    assert theirs.cpu().tolist() == ONES


def test_a_wrapped_stream_keeps_the_order_of_the_calls(device):
    theirs, ours = torch.zeros(4, device=NPU), device.zeros(4)
    stream, view = device.wrap_stream(torch.npu.current_stream()), rt.from_dlpack(theirs)
    theirs += 1
    stream.copy(ours, view)
    assert ours.numpy().tolist() == ONES
    for wait in (stream.synchronize, device.synchronize, lambda: stream.record().synchronize()):
        theirs += 1
        wait()
        assert not torch_npu._tasks


def test_an_export_that_names_no_stream_waits(device):
    ours, stream = device.zeros(4), device.stream()
    stream.call(time.sleep, 0.05)
    stream.assign(ours, 1.0)
    assert torch.from_dlpack(ours.__dlpack__()).cpu().tolist() == ONES


def test_a_private_format_is_never_read_as_strides(device, monkeypatch):
    theirs, graphed = on_npu(4), rt.graphed(lambda x: x * 2)
    monkeypatch.setitem(torch_npu.formats, theirs.data_ptr(), 29)
    with pytest.raises(rt.ArgumentError, match="private format 29"):
        rt.from_dlpack(theirs)
    for _ in range(3):
        graphed(theirs)
    assert counts(graphed) == (0, 0, 3) and "private format 29" in reasons(graphed)


def test_a_result_in_a_private_format_is_not_copied(monkeypatch):
    x, graphed = on_npu(4), rt.graphed(lambda x: x * 2)
    monkeypatch.setattr(torch_npu, "get_npu_format", lambda tensor: 2 if tensor is x else 3)
    for _ in range(3):
        graphed(x)
    assert counts(graphed) == (0, 0, 3) and "a result cannot be copied" in reasons(graphed)


def test_prepare_does_not_touch_state_in_a_private_format(monkeypatch):
    cache = torch.zeros(4, device=NPU)
    monkeypatch.setitem(torch_npu.formats, cache.data_ptr(), 29)
    with pytest.raises(rt.Error, match="cannot be undone"):
        rt.graphed(lambda x: x * cache.add_(1), buckets=[2]).prepare(on_npu(2, 4))
    assert cache.cpu().tolist() == [0.0] * 4


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_module_is_replayed(mode):
    model = network()
    graphed = rt.graphed(model)
    with mode():
        agree(graphed, model)
    assert counts(graphed) == (1, 3, 1), reasons(graphed)
    assert "not verified" in graphed.explain() and graphed.stats().nbytes > 4 * 16 * 4


def test_the_compile_backend_replays(monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda module, inputs, **_: module.forward)
    replays, replay = [], torch.npu.NPUGraph.replay
    monkeypatch.setattr(torch.npu.NPUGraph, "replay", lambda graph: replays.append(replay(graph)))
    model = network()
    agree(torch.compile(model, backend="infinirt"), model)
    assert len(replays) == 3


def test_buckets_share_a_pool_that_outlives_its_first_graph():
    model = lambda x: (x * 2 + 1).relu()
    graphed = rt.graphed(model, buckets=[2, 4, 8], max_graphs=2)
    for rows in (8, 3, 2, 7, 1):
        agree(graphed, model, (rows, 8))
        rt.device("ascend").trim()
    graphed.clear()
    gc.collect()
    rt.device("ascend").trim()
    agree(graphed, model)
    assert graphed.stats().captures >= 4 and "raised" not in reasons(graphed)


def test_a_dropped_function_lets_its_graph_go_once_the_device_is_idle(device):
    gc.collect()
    device.trim()
    graphed, before = rt.graphed(lambda x: x * 2), torch_npu._pool_users.total()
    agree(graphed, lambda x: x * 2)
    assert torch_npu._pool_users.total() == before + 1
    del graphed
    gc.collect()
    device.synchronize()
    assert torch_npu._pool_users.total() == before


def test_writes_to_arguments_and_state_happen_once():
    total = torch.zeros(4, device=NPU)

    @rt.graphed
    def step(x):
        total.add_(x.add_(1))

    x = torch.zeros(4, device=NPU)
    for _ in range(4):
        step(x)
    assert (x.cpu().tolist(), total.cpu().tolist(), counts(step)) == ([4.0] * 4, [10.0] * 4, (1, 3, 1))


def test_an_uploaded_constant_lives_as_long_as_the_graph():
    plain = lambda x: x * torch.tensor([1.0, 2.0, 3.0, 4.0], device="npu")
    graphed = rt.graphed(plain)
    agree(graphed, plain, (4,), 6)
    assert counts(graphed) == (1, 5, 1), reasons(graphed)


def test_replays_on_two_streams_take_turns():
    model, streams = network(), [torch.npu.Stream(), torch.npu.Stream()]
    graphed, inputs, results = rt.graphed(model), [on_npu(4, 8) for _ in range(12)], []
    for number, x in enumerate(inputs):
        with torch.npu.stream(streams[number % 2]):
            results.append(graphed(x))
    torch.npu.synchronize()
    assert [each.cpu().tolist() for each in results] == [model(each).cpu().tolist() for each in inputs]
    assert counts(graphed) == (1, 11, 1)


def test_a_setting_that_chooses_kernels_is_part_of_the_key(monkeypatch):
    graphed, x = rt.graphed(lambda x: x @ x), on_npu(4, 4)
    graphed(x), graphed(x)
    monkeypatch.setattr(torch.npu.matmul, "allow_hf32", True)
    graphed(x)
    assert counts(graphed) == (1, 1, 2)


def test_what_no_graph_can_serve_runs_eagerly(device):
    reading, doubling = rt.graphed(lambda x: x * x.sum().item()), rt.graphed(lambda x: x * 2)
    agree(reading, lambda x: x * x.sum().item())
    assert counts(reading) == (0, 0, 4) and "reads a value back" in reasons(reading)
    ours = device.stream()
    with torch.npu.stream(torch.npu.ExternalStream(ours.handle)):
        agree(doubling, lambda x: x * 2)
    assert counts(doubling) == (0, 0, 4) and "external" in reasons(doubling)


def test_our_kernel_in_a_graphed_function_runs_at_every_call(device):
    axpy = device.load(b"axpy").kernel("axpy", *AXPY_PARAMS)

    def plain(x):
        y = x * 2
        device.wrap_stream(torch.npu.current_stream()).launch(axpy, 4, 1, x, y, 1.0, 4)
        return y

    graphed = rt.graphed(plain)
    agree(graphed, plain, (4,))
    assert counts(graphed) == (0, 0, 4), reasons(graphed)


def test_our_work_on_another_stream_runs_at_every_call(device):
    count, ones, stream = device.zeros(4), device.asarray(ONES, "float32"), device.stream()
    axpy = device.load(b"axpy").kernel("axpy", *AXPY_PARAMS)

    class Counting(nn.Module):
        def forward(self, x):
            stream.launch(axpy, 4, 1, ones, count, 1.0, 4)
            return x * 2

    agree(rt.graphed(Counting()), lambda x: x * 2)
    assert count.numpy().tolist() == [4.0] * 4


def test_its_work_is_refused_in_a_capture_of_ours(device):
    x = on_npu(4)
    with pytest.raises(rt.CaptureError, match=r"only by rt\.graphed"), device.stream().capture():
        x * 2


def test_a_function_that_names_its_device_is_replayed():
    def plain(x):
        assert getattr(x, f"is_{NAME}")
        return x.to(NAME) + torch.ones(8, device=NAME) + x.new_zeros(8) + torch.tensor(2.0, device=NAME)

    graphed = rt.graphed(plain)
    agree(graphed, plain)
    assert counts(graphed) == (1, 3, 1), reasons(graphed)


@pytest.mark.parametrize("layout", [2, 29])
def test_a_weight_that_gets_new_memory_is_followed(layout, monkeypatch):
    model = network()
    graphed, old = rt.graphed(model), model[0].weight.data
    monkeypatch.setitem(torch_npu.formats, old.data_ptr(), layout)
    agree(graphed, model)
    assert counts(graphed) == (1, 3, 1), reasons(graphed)
    model[0].weight.data = on_npu(16, 8)
    agree(graphed, model)


def test_a_function_cannot_tell_that_it_is_captured():
    plain = lambda x: x * (3 if getattr(torch, NAME).is_current_stream_capturing() else 2)
    agree(rt.graphed(plain), plain)


def test_a_read_of_a_host_generator_is_not_frozen():
    generator, x = torch.Generator(), torch.ones(4, device=NPU)
    graphed = rt.graphed(lambda x: x * generator.initial_seed())
    for seed in (1, 1, 1, 2):
        generator.manual_seed(seed)
        assert graphed(x).cpu().tolist() == [seed] * 4
