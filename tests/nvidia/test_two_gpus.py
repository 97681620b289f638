"""A second GPU. The kit has the copies between the two."""

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.conformance.fixtures import AXPY_PARAMS, AXPY_SOURCE
from tests.nvidia.raw import new_stream


def test_each_gpu_replays_its_own_graph_and_the_current_context_stays(gpu, second_gpu, cuda):
    context, replays = cuda.get("cuCtxGetCurrent"), []
    for factor, device in enumerate((gpu, second_gpu), 1):
        stream, axpy = device.stream(), device.compile(AXPY_SOURCE).kernel("axpy", *AXPY_PARAMS)
        x, rows, flag = device.asarray([1] * 8, "float32"), device.zeros((9, 8)), device.asarray(1)
        with stream.capture() as graph:
            for row in rows[:8]:
                stream.launch(axpy, 1, 8, x, row, factor, 8)
            stream.run_if(flag, lambda body, rows=rows: body.copy(rows[8], rows[0]))
        assert "8 launches became 1" in graph.explain()
        replays.append((graph, stream, rows))
    for graph, stream, _ in replays * 2:
        graph.launch(stream)
    assert [np.unique(rows.numpy()).tolist() for *_, rows in replays] == [[2], [4]]
    assert cuda.get("cuCtxGetCurrent") == context


def test_a_stream_of_the_other_gpu_is_not_wrapped(gpu, second_gpu, cuda):
    handle = new_stream(cuda)
    assert gpu.wrap_stream(handle).handle == handle
    with pytest.raises(rt.DeviceMismatchError):
        second_gpu.wrap_stream(handle)


def test_a_default_stream_is_that_of_the_gpu_that_wraps_it(second_gpu, cuda):
    stream, axpy = second_gpu.wrap_stream(1), second_gpu.compile(AXPY_SOURCE).kernel("axpy")
    x, y = second_gpu.asarray([3], "float32"), second_gpu.zeros(1)
    stream.launch(axpy, 1, 1, x, y, 2, 1)
    assert y.numpy() == 6
