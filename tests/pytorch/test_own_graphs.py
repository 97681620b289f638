"""What ROCm gets, run on NVIDIA: `torch.cuda` is one source for both."""

import pytest
import torch

import infinirt_core as rt
from infinirt_core.libraries.torch.accelerator import TorchCuda
from tests.pytorch.support import counts, for_any_place, have_same_bits, reasons

globals().update(for_any_place())


@pytest.fixture
def place(cuda, monkeypatch):
    monkeypatch.setattr(TorchCuda, "has_readable_graphs", False)
    return cuda


def test_the_compiler_backend_replays_pytorchs_graph(place):
    function = lambda x: (x @ x).relu() + 1
    ours, theirs = torch.compile(function, backend="infinirt"), torch.compile(lambda x: function(x))
    inputs = torch.randn(4, 32, 32, device=place)
    assert have_same_bits([ours(x) for x in inputs], [theirs(x) for x in inputs])
    graphed = rt.graphed(theirs)
    assert have_same_bits([graphed(x) for x in inputs], [theirs(x) for x in inputs])
    assert counts(graphed) == (1, 3, 1) and "PyTorch's own graph" in graphed.explain(), reasons(graphed)


def test_a_spoilt_capture_leaves_pytorch_usable(place):
    def step(x):
        torch.cuda.current_stream().synchronize()
        return x * 2

    graphed, x = rt.graphed(step), torch.ones(4, device=place)
    assert [graphed(x).tolist() for _ in range(3)] == [[2] * 4] * 3 and counts(graphed) == (0, 0, 3)
    torch.cuda.empty_cache()
    assert torch.rand(4, device=place).lt(1).all()


def test_its_work_joins_our_capture_on_a_backend_that_lists_no_nodes(cuda, gpu, monkeypatch):
    monkeypatch.delitem(gpu._driver.hooks, "capture_tail")
    stream, ours, theirs = gpu.stream(), gpu.zeros(4), torch.ones(4, device=cuda)
    with stream.capture() as graph, torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):
        stream.copy(ours, theirs * 2)
    theirs += 1
    torch.cuda.synchronize()
    graph.launch(stream)
    assert ours.numpy().tolist() == [4] * 4
