"""PyTorch's tensors and work among ours."""

import threading

import numpy as np
import pytest
import torch

import infinirt_core as rt
from infinirt_core.libraries.torch import backend
from tests.support import run_script


@pytest.fixture
def where(device):
    if device.type != "cpu" and not torch.cuda.is_available():
        pytest.skip("PyTorch was built without CUDA")
    return "cpu" if device.type == "cpu" else "cuda"


def test_importing_infinirt_or_capturing_does_not_import_pytorch():
    script = """
    import sys
    stream = rt.device("cpu").stream()
    rt.graphed(lambda: stream.fill(stream.device.zeros(1), 0), frozen=["stream"])
    with stream.capture():
        pass
    print([name for name in sys.modules if "torch" in name])
    """
    assert run_script(script) == "[]"


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_parameters_and_pytorchs_dtypes_are_accepted(device, stream, where, mode):
    weight = torch.nn.Linear(2, 3, device=where, dtype=torch.bfloat16).weight
    with mode():
        stream.copy(ours := device.zeros((3, 2), torch.bfloat16), weight)
    assert ours.numpy().tolist() == weight.tolist()


def test_an_unaligned_host_tensor_is_copied_and_not_viewed(device, stream):
    raw = bytearray(b"\0" + np.arange(6, dtype="float32").tobytes())
    weight = torch.frombuffer(raw, dtype=torch.float32, offset=1).view(2, 3)
    stream.copy(out := device.empty((3, 2)), weight.t())
    assert (device.asarray(weight).numpy().tolist(), out.numpy().tolist()) == (
        weight.tolist(),
        weight.t().tolist(),
    )
    with pytest.raises(rt.ArgumentError, match="not aligned"):
        rt.from_dlpack(weight)


def test_a_reversed_view_is_refused_to_pytorch_alone(device, where):
    script = f"""
    import torch
    view = rt.device("{device}").zeros((3, 2))[::-1]
    for take in (torch.from_dlpack, torch.as_tensor):
        try:
            take(view)
        except Exception as error:
            print("negative" in str(error))
    print(type(view.__dlpack__()).__name__)
    """
    assert run_script(script).split() == ["True", "True", "PyCapsule"]


def test_pytorchs_work_outside_our_stream_raises_at_its_line(stream, where):
    x = torch.ones(4, device=where)
    with pytest.raises(rt.CaptureError, match=r"test_mixing\.py:\d+: aten\.mul_"), stream.capture():
        x[1:].view(3, 1).mul_(2)
    with stream.capture("relaxed"):
        x.mul_(3)
    assert x.tolist() == [3] * 4 and not torch._C._len_torch_dispatch_stack()


def test_a_capture_watches_only_its_own_thread_and_time(cpu):
    x, first, second = torch.ones(1), cpu.stream().capture(), cpu.stream().capture("relaxed")
    first.begin(), second.begin()
    for work in (lambda: x.add_(1), first.end):
        (thread := threading.Thread(target=work)).start()
        thread.join()
    second.end()
    assert x.add_(1).item() == 3 and not torch._C._len_torch_dispatch_stack()


def test_a_graphed_step_with_pytorchs_own_work_runs_eagerly_and_says_why(stream, where):
    x, y = torch.ones(4, device=where), torch.zeros(4, device=where)
    step = rt.graphed(lambda stream: y.copy_(x * 2))
    for value in (1, 5):
        x.fill_(value)
        step(stream)
    assert y.tolist() == [10] * 4 and "aten.mul" in repr(step.stats())


def test_the_compile_backend_is_registered_and_keeps_its_inputs_in_order(monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda module, inputs, **_: module.forward)
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).eval(), torch.randn(2, 4)
    compiled = torch.compile(model, backend="infinirt")
    before = backend.stats().eager
    assert all(torch.equal(compiled(x), model(x)) for _ in range(3))
    assert backend.stats().eager == before + 3 and "runs on the CPU" in " ".join(backend.stats().reasons)
    strict = torch.compile(lambda x: model(x), backend="infinirt", options={"strict": True})
    with pytest.raises(rt.StateError, match="runs on the CPU"):
        for _ in range(3):
            strict(x)


def test_an_eager_function_ends_a_compiled_graph_too(place):
    seen = []
    note = rt.eager(lambda x: seen.append(x.sum().item()))
    graphed = rt.graphed(torch.compile(lambda x: (note(x + 1), x * 2)[1], backend="eager"))
    assert [graphed(torch.full((1,), 1.0 * each, device=place)).item() for each in range(6)] == [
        0,
        2,
        4,
        6,
        8,
        10,
    ]
    assert seen == [1, 2, 3, 4, 5, 6] and graphed.stats().replays, graphed.stats()
