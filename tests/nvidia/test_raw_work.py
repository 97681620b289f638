"""Work, graphs and memory of a library that calls the driver itself. It needs neither PyTorch nor CuPy."""

import ctypes
import struct
import time
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings.driver import CUgraph
from infinirt_nvidia.graph.read import EARLY_EDGE, edges_of, nodes_of

import infinirt_core as rt
from infinirt_core.conformance.fixtures import AXPY_SOURCE, need
from tests.graph.test_declarations import depths
from tests.nvidia.raw import capturing, handles, launch_axpy, load_axpy, new_stream


@pytest.fixture
def axpy_on(cuda):
    """Launch the other library's kernel on a stream's handle."""
    function = load_axpy(cuda)

    def launch(stream, x, y, factor):
        assert not launch_axpy(cuda, function, stream, x.ptr, y.ptr, factor, len(y))

    return launch


@pytest.fixture
def rows(gpu):
    ones = gpu.asarray(np.ones((4, 8), "float32"))
    gpu.synchronize()
    return ones


def firsts(rows):
    rows.device.synchronize()
    return rows.numpy()[:, 0].tolist()


def test_its_kernels_keep_their_place_among_ours(gpu, axpy_on, rows):
    stream, ours = gpu.stream(), gpu.compile(AXPY_SOURCE).kernel("axpy")
    handle = stream.handle
    with stream.capture() as graph:
        for row in (1, 2):
            stream.launch(ours, 1, 8, rows[0], rows[row], row, 8)
        axpy_on(handle, rows[2], rows[1], 10)
        stream.copy(rows[3], rows[1])
    assert [node.kind for node in graph.nodes] == ["kernel", "kernel", "foreign", "copy"]
    assert firsts(rows) == [1] * 4
    graph.launch(stream)
    assert firsts(rows) == [1, 32, 3, 32]


def test_its_declared_kernels_are_reordered_and_profiled_alone(gpu, axpy_on, rows):
    stream = gpu.stream()
    handle = stream.handle
    with stream.capture() as graph:
        for source, target in ((0, 1), (0, 2), (1, 2)):
            with stream.declare(reads=rows[source], writes=rows[target]):
                axpy_on(handle, rows[source], rows[target], 2)
    assert depths(graph) == [0, 0, 1]
    graph.launch(stream)
    assert firsts(rows) == [1, 3, 9, 1]
    assert len(graph.find_nan(stream).unseen) == 0
    assert firsts(rows) == [1, 5, 21, 1]


def test_its_graph_is_imported_and_its_copies_are_fused(gpu, cuda, axpy_on, rows):
    with capturing(cuda, theirs := new_stream(cuda)) as ended:
        axpy_on(theirs, rows[1], rows[0], 4)
        for row in (1, 2):
            cuda.call("cuMemcpyDtoDAsync_v2", rows[row].ptr, rows[0].ptr, 32, theirs)
        cuda.call("cuMemsetD8Async", rows[3].ptr, 0, 32, theirs)
        # A fill of words whose bytes differ stays the other library's.
        cuda.call("cuMemsetD32Async", rows[0].ptr, int(np.float32(7).view("uint32")), 8, theirs)
    graph = rt.optimize(CUgraph(ended.graph), keep=[rows])
    cuda.call("cuGraphDestroy", ended.graph)
    assert [node.kind for node in graph.nodes] == ["foreign", "copy", "copy", "fill", "foreign"]
    assert "3 copies and fills became 1 kernel(s)" in graph.explain()
    graph.launch(gpu.stream())
    assert firsts(rows) == [7, 5, 5, 0]


def test_its_programmatic_edges_are_kept(gpu, cuda, axpy_on, rows, monkeypatch):
    need(gpu, "early_launch")
    with capturing(cuda, theirs := new_stream(cuda)) as ended:
        for row in (1, 2):
            axpy_on(theirs, rows[0], rows[row], row)
        for place in range(4):  # With nothing to fuse, the graph would not be built again.
            cuda.call("cuMemsetD8Async", rows[3].ptr + 8 * place, 0, 4, theirs)
    ends = [handles(node) for node in nodes_of(cuda, ended.graph)[:2]]
    cuda.call("cuGraphRemoveDependencies", ended.graph, *ends, 1)
    cuda.call("cuGraphAddDependencies_v2", ended.graph, *ends, handles(EARLY_EDGE), 1)
    edges, build = [], gpu._driver.hooks["graph_build"]

    def build_and_read(*arguments):
        edges.extend(edges_of(cuda, built := build(*arguments)).values())
        return built

    monkeypatch.setitem(gpu._driver.hooks, "graph_build", build_and_read)
    rt.optimize(CUgraph(ended.graph), keep=[rows]).launch(gpu.stream())
    assert firsts(rows) == [1, 2, 3, 0]
    assert EARLY_EDGE in edges


def test_a_muted_graph_does_nothing_and_one_with_a_host_node_is_refused(gpu, cuda, axpy_on, rows):
    theirs = new_stream(cuda)

    def muted(queue_work):
        with capturing(cuda, theirs) as ended:
            queue_work()
        executable = cuda.get("cuGraphInstantiateWithFlags", ended.graph, 0)
        gpu._driver.call("graph_mute", ended.graph, executable)
        return executable

    cuda.call("cuGraphLaunch", muted(lambda: axpy_on(theirs, rows[0], rows[1], 1)), theirs)
    cuda.call("cuStreamSynchronize", theirs)
    assert firsts(rows) == [1] * 4
    with pytest.raises(rt.UnsupportedError, match="host"):
        muted(lambda: cuda.call("cuLaunchHostFunc", theirs, ctypes.CDLL(None).free, None))


def test_a_kernel_nodes_arguments_are_read(gpu, cuda, axpy_on, rows):
    with capturing(cuda, theirs := new_stream(cuda)) as ended:
        axpy_on(theirs, rows[0], rows[1], 0.5)
    expected = struct.pack("<QQf4xi4x", rows[0].ptr, rows[1].ptr, 0.5, 8) if cuda.version >= 12040 else None
    assert gpu._driver.call("node_arguments", *nodes_of(cuda, ended.graph)) == expected


def test_its_capture_holds_our_memory_until_the_last_executable_is_gone(gpu, cuda, rows):
    wrapped = gpu.wrap_stream(theirs := new_stream(cuda))
    with capturing(cuda, theirs) as ended:
        is_over = gpu._driver.call("capture_loan", theirs)
        wrapped.fill(temporary := gpu.empty(8), 0)
        wrapped.copy(rows[1], temporary)
    executable, address = cuda.get("cuGraphInstantiateWithFlags", ended.graph, 0), temporary.ptr
    cuda.call("cuGraphDestroy", ended.graph)
    del temporary
    gpu.synchronize()
    assert address not in [each.ptr for each in [gpu.empty(8) for _ in range(64)]]
    cuda.call("cuGraphLaunch", executable, theirs)
    cuda.call("cuStreamSynchronize", theirs)
    assert firsts(rows) == [1, 0, 1, 1] and not is_over()
    cuda.call("cuGraphExecDestroy", executable)
    deadline = time.monotonic() + 10
    while not is_over():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.parametrize(
    ("place", "cause"),
    [("current", ""), ("default", "on the default stream"), ("other", "on another stream")],
)
@pytest.mark.parametrize("work", ["launch", "copy", "fill"])
def test_a_graphed_call_is_replayed_only_if_its_work_is_on_the_calls_stream(
    gpu, cuda, rows, work, place, cause
):
    stream, other, function = gpu.stream(), new_stream(cuda), load_axpy(cuda)
    values = *map(ctypes.c_uint64, (rows[0].ptr, rows[1].ptr)), ctypes.c_float(1), ctypes.c_int(8)
    params = handles(*map(ctypes.addressof, values))
    symbol, before, after, expected = {
        "launch": ("cuLaunchKernel", (function, 1, 1, 1, 8, 1, 1, 0), (ctypes.addressof(params), 0), 4),
        "copy": ("cuMemcpyDtoDAsync_v2", (rows[1].ptr, rows[0].ptr, 32), (), 1),
        "fill": ("cuMemsetD8Async", (rows[1].ptr, 0, 32), (), 0),
    }[work]
    call = cuda.library.function(symbol, *[ctypes.c_size_t] * (len(before) + 1 + len(after)))
    elsewhere = {"default": 0, "other": other}.get(place)

    @rt.graphed
    def step(stream):
        call(*before, stream.handle if elsewhere is None else elsewhere, *after)

    for _ in range(4):
        stream.copy(rows[1], np.full(8, 3, "float32"))
        stream.synchronize()
        step(stream)
        assert firsts(rows)[1] == expected
    stats = step.stats()
    assert bool(stats.replays) != bool(cause) and cause in " ".join(stats.reasons), stats


def array_at(address):
    interface = {"version": 3, "shape": (8,), "typestr": "<f4", "data": (address, False)}
    return SimpleNamespace(__cuda_array_interface__=interface)


def test_its_array_is_taken_only_if_the_gpu_can_reach_it(gpu, rows):
    stream, pageable = gpu.stream(), np.zeros(8, "float32")
    stream.fill(array_at(rows[2].ptr), 0)
    assert firsts(rows) == [1, 1, 0, 1]
    with pytest.raises(rt.DeviceMismatchError):
        stream.fill(array_at(pageable.ctypes.data), 0)
