"""Events, labels, profiles and the search for NaNs, in graphs that hold other libraries' work."""

import json

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.conformance.fixtures import gated
from tests.nvidia.test_foreign_graphs import cupy, torch, torch_graph  # noqa: F401

# ruff: noqa: F811


def on(torch, stream):
    return torch.cuda.stream(torch.cuda.ExternalStream(stream.handle))


@pytest.mark.parametrize("shares_event", [False, True])
def test_events_and_labels_lie_among_another_librarys_nodes(gpu, cupy, shares_event):
    stream, side, other = gpu.stream(), gpu.stream(), gpu.stream()
    x, y, large = gpu.zeros((2, 8)), gpu.zeros(8), cupy.ones(1 << 26, "float32")
    theirs, start, end, point = (
        cupy.from_dlpack(x[0]),
        gpu.event(timing=True),
        gpu.event(timing=True),
        gpu.event(),
    )
    cupy.add(theirs, 0, out=theirs), cupy.add(large, 1, out=large), cupy.cuda.Device().synchronize()
    assert not shares_event or point.handle
    with stream.capture() as graph:
        with rt.label("ours"):
            stream.fill(x[1], 0)
        with cupy.cuda.Stream.from_external(stream), rt.label("theirs"):
            side.wait(stream.record())
            side.fill(x[1], 0)
            cupy.add(theirs, 1, out=theirs)
            stream.wait(side.record())
            stream.record(point)
            stream.record(start)
            cupy.add(large, 1, out=large)
        stream.record(end)
    assert [(node.kind, *node.labels) for node in graph.nodes] == [
        ("fill", "ours"),
        *[(kind, "theirs") for kind in ("fill", "foreign", "event", "event", "foreign")],
        ("event",),
    ]
    assert [node.after for node in graph.nodes[3:]] == [(1, 2), (3,), (4,), (5,)]
    executable = graph.instantiate()
    for count in range(1, 12):
        with gated(stream):
            executable.launch(stream)
            other.wait(point)
            other.copy(y, x[0])
        assert (y.numpy() == count).all() and start.elapsed_time(end) > 0.05


def test_an_imported_graph_is_profiled_and_traced(gpu, torch, tmp_path):
    small, large = torch.zeros(8, device="cuda"), torch.zeros(1 << 26, device="cuda")
    graph = rt.optimize(torch_graph(torch, lambda: (small.add_(1), large.add_(1))), keep=(small, large))
    profile = graph.profile()
    assert profile.runs == 1 and profile.microseconds[1] > 5 * profile.microseconds[0]
    with rt.trace(tmp_path / "trace.json"):
        graph.launch(gpu.stream())
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["args"]["node"] for event in events if "node" in event["args"]] == ["0", "1"]
    assert len(graph.find_nan().unseen) == 2
    assert small.tolist() == [3] * 8


@pytest.mark.parametrize("rows", [1, 4096])
def test_pytorchs_nodes_run_alone_as_they_do_together(gpu, torch, rows):
    """Large products are launched in clusters, and with more shared memory than a kernel gets unasked."""
    layer = torch.nn.TransformerEncoderLayer(1024, 8, dropout=0.0).to("cuda", torch.bfloat16).eval()
    x, stream = torch.randn(rows, 1, 1024, device="cuda", dtype=torch.bfloat16), gpu.stream()
    torch.cuda.synchronize()
    with torch.no_grad(), on(torch, stream):
        expected = layer(x)
        with stream.capture() as graph:
            result = layer(x)
        for run in (graph.find_nan, graph.profile):
            result.zero_()
            found = run(stream)
            assert torch.equal(result, expected), found
    assert found.runs == 5, found


def test_a_graphed_model_is_profiled_and_its_first_nan_found(gpu, torch):
    class Root(torch.nn.Module):
        def forward(self, x):
            return x.sqrt()

    model = torch.nn.Sequential(
        torch.nn.Linear(64, 64), torch.nn.ReLU(), Root(), torch.nn.Linear(64, 8)
    ).cuda()
    graphed, x = rt.graphed(model), torch.randn(4, 64, device="cuda")
    with torch.no_grad():
        graphed(x), graphed(x)
        assert "aten.sqrt in 2" in str(graphed.profile(x)) and not graphed.find_nan(x)
        model[1] = torch.nn.Tanh()
        graphed(x), graphed(x)
        assert graphed(x).isnan().any()
        report = graphed.find_nan(x)
    assert report.node.label == "aten.sqrt in 2" and "its input tensors were finite" in str(report)


def test_a_profile_draws_random_numbers_once(gpu, torch):
    stream = gpu.stream()
    with on(torch, stream):
        torch.manual_seed(1)
        expected = [torch.rand(8, device="cuda") for _ in range(3)]
        with stream.capture() as graph:
            result = torch.rand(8, device="cuda")
        torch.manual_seed(1)
        for run, numbers in zip((graph.profile, graph.find_nan, graph.launch), expected, strict=True):
            run(stream)
            assert np.array_equal(result.cpu(), numbers.cpu())
