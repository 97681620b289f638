"""The manual's rules for threads. The kit has those for captures' modes, and for launching one kernel."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import infinirt_core as rt

THREADS, ROUNDS = 4, 100


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def side_by_side(work):
    start = threading.Barrier(THREADS)
    with ThreadPoolExecutor(THREADS) as threads:
        return list(threads.map(lambda number: (start.wait(), work(number))[1], range(THREADS)))


def test_a_shared_stream_runs_every_call_in_each_threads_order(device, stream):
    seen = []

    def work(number):
        for step in range(ROUNDS):
            stream.call(seen.append, (number, step))

    side_by_side(work)
    stream.synchronize()
    for number in range(THREADS):
        assert [step for owner, step in seen if owner == number] == list(range(ROUNDS))


def test_threads_upload_and_read_back_on_one_stream(device, stream):
    def work(number):
        tensor = device.empty(1000, "int32")
        for step in range(ROUNDS):
            stream.copy(tensor, np.full(1000, number * ROUNDS + step, "int32"))
            assert (tensor.numpy(stream) == number * ROUNDS + step).all()

    side_by_side(work)


def test_each_launch_of_a_shared_graph_has_its_own_values(device, stream, axpy):
    ones, total = device.full(4, 1.0), device.zeros(4)
    with stream.capture() as graph:
        stream.launch(axpy, 1, 4, ones, total, rt.Param("a"), 4)

    def work(number):
        own = device.stream()
        for _ in range(ROUNDS):
            graph.launch(own, a=float(1000**number % 997))

    side_by_side(work)
    assert total.numpy()[0] == ROUNDS * sum(1000**number % 997 for number in range(THREADS))


def test_a_call_that_races_with_close_is_queued_whole_or_raises(device):
    for _ in range(20):
        source, targets = device.full(4096, 7, "uint8"), device.zeros((THREADS, 4096), "uint8")

        def work(number, source=source, targets=targets):
            own = device.stream()
            own.copy(targets[number], device.full(4096, 7, "uint8"))
            if number == 0:
                source.close()
                own.fill(device.alloc(4096), 9)  # It would get the block, were that free.
            with suppress(rt.ClosedError):
                while True:
                    own.copy(targets[number], source)

        side_by_side(work)
        assert (targets.numpy() == 7).all()


def test_threads_capture_side_by_side(device, axpy):
    ones = device.full(4, 1.0)

    def work(number):
        own, total = device.stream(), device.zeros(4)
        for _ in range(10):
            with own.capture() as graph:
                for _ in range(number + 1):
                    own.launch(axpy, 1, 4, ones, total, 1.0, 4)
            graph.launch(own)
        return total.numpy()[0]

    assert side_by_side(work) == [10 * (number + 1) for number in range(THREADS)]


def test_a_capture_records_another_threads_call_on_its_stream(device, stream):
    target = device.zeros(4, "uint8")
    with ThreadPoolExecutor(1) as thread, stream.capture() as graph:
        thread.submit(stream.fill, target, 5).result()
    assert not target.numpy().any()
    graph.launch(stream)
    assert (target.numpy() == 5).all()


def test_a_failure_is_raised_in_one_waiting_thread(device, stream):
    stream.call(lambda: 1 / 0)

    def work(number):
        try:
            stream.synchronize()
        except rt.HostFunctionError:
            return 1
        return 0

    assert sum(side_by_side(work)) == 1


def test_a_host_function_that_uses_the_device_fails(device, stream, other):
    stream.call(other.synchronize)
    with pytest.raises(rt.HostFunctionError) as caught:
        stream.synchronize()
    assert isinstance(caught.value.__cause__, rt.StateError)
