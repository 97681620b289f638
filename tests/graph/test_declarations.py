"""`Stream.call` and `Stream.declare` with what the work reads and writes."""

import gc
import os
import threading
import weakref

import numpy as np
import pytest

import infinirt_core as rt


def depths(graph):
    return [step.depth for step in sorted(graph._prepared()._plan.steps, key=lambda step: step.first)]


def test_declared_host_functions_are_ordered_by_their_arrays(cpu):
    stream, tensors = cpu.stream(), cpu.asarray(np.random.default_rng(0).random((5, 16, 16)))
    a, b, c, d, e = np.from_dlpack(tensors)
    with stream.capture() as graph:
        stream.call(np.matmul, a, a, c, reads=tensors[0], writes=tensors[2])
        stream.call(np.matmul, b, b, d, reads=[b], writes=[d])
        stream.call(np.matmul, c, d, e, reads=(c, d), writes=e)
        stream.fill(tensors[0], 0)
        stream.call(int)
    expected = (a @ a) @ (b @ b)
    graph.launch(stream)
    stream.synchronize()
    assert np.array_equal(e, expected) and depths(graph) == [0, 0, 1, 1, 2]
    assert [bool(node.opaque) for node in graph.nodes] == [False] * 4 + [True]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")
def test_declared_host_functions_share_the_cores(cpu):
    stream, threads, arrays = cpu.stream(), set(), np.ones((4, 1 << 20))

    def work(array):
        threads.add(threading.get_ident())
        np.sqrt(array, array)

    with stream.capture() as graph:
        for array in arrays:
            stream.call(work, array, writes=array)
    for _ in range(20):
        graph.launch(stream)
    stream.synchronize()
    assert len(threads) > 1


def test_a_declaration_is_checked_and_holds_its_arrays(stream):
    array = np.zeros(4)
    array.flags.writeable = False
    with pytest.raises(rt.ArgumentError, match="read-only"):
        stream.call(int, writes=array)
    with pytest.raises(rt.ArgumentTypeError, match="`reads`"):
        stream.declare(reads=[3])
    with stream.capture() as graph, stream.declare(reads=array):
        pass
    alive = weakref.ref(array)
    del array
    gc.collect()
    assert alive() is not None and not graph.nodes


def test_another_librarys_declared_work_is_reordered(gpu):
    cupy = pytest.importorskip("cupy")
    stream, rows = gpu.stream(), gpu.asarray(np.ones((3, 256), "float32"))
    # One object for each row: given two that overlap, CuPy would use a temporary that is not declared.
    theirs = list(cupy.from_dlpack(rows))
    cupy.multiply(theirs[0], 1, out=theirs[0]), cupy.add(theirs[0], theirs[1], out=theirs[2])
    cupy.cuda.Device().synchronize()
    with stream.capture() as graph, cupy.cuda.Stream.from_external(stream):
        for row in (0, 1):
            with stream.declare(writes=rows[row]):
                cupy.multiply(theirs[row], 2, out=theirs[row])
                cupy.multiply(theirs[row], row + 2, out=theirs[row])
        with stream.declare(reads=rows[:2], writes=theirs[2]):
            cupy.add(theirs[0], theirs[1], out=theirs[2])
        cupy.multiply(theirs[2], 2, out=theirs[2])
    graph.launch(stream)
    assert rows.numpy()[:, 0].tolist() == [4, 6, 20] and depths(graph) == [0, 1, 0, 1, 2, 3]
    assert graph.nodes[-1].opaque and not graph.nodes[0].opaque
