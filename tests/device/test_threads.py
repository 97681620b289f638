"""Threads that share streams, and streams that share the CPU's workers."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.plugin.discovery import load_plugin


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def test_threads_queue_wait_and_read_on_one_stream(device, stream, frequent_switches):
    def work(number):
        for turn in range(60):
            tensor = device.full(100_000 if turn % 4 == 0 else 9, -1, "int32")
            stream.assign(tensor, value := 1000 * number + turn + 1)
            stream.record().query()
            with device.stream() as own:
                own.wait(stream.record())
                assert (tensor.numpy(own) == value).all()
            assert (tensor.numpy(stream) == value).all()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


@pytest.mark.parametrize(("cores", "pause"), [(1, 0), (7, 0), (7, 0.002)])
def test_long_moves_on_several_streams_move_every_byte(monkeypatch, cores, pause):
    """With a pause, the workers have gone to sleep before each turn."""
    monkeypatch.setattr("infinirt_core.backends.cpu.hooks._core_count", lambda: cores)
    device, random = rt.Device(load_plugin("cpu"), 0), np.random.default_rng(0)
    streams = [device.stream() for _ in range(3)]
    for length in random.integers(1 << 16, 1 << 20, 8):
        source = device.asarray(values := random.integers(1, 99, (length, 3), "int16"))
        copied, turned = device.zeros((length, 3), "int16"), device.zeros((3, length), "int16")
        filled = device.zeros(3 * length + 2, "int16")
        time.sleep(pause)
        streams[0].copy(copied, source)
        streams[1].copy(turned, source[::-1].T)
        streams[2].assign(filled[1:-1], 258)
        assert np.array_equal(copied.numpy(streams[0]), values)
        assert np.array_equal(turned.numpy(streams[1]), values[::-1].T)
        assert np.array_equal(filled.numpy(streams[2]), np.pad(np.full(3 * length, 258), 1))


def test_dropped_handles_are_destroyed_in_order_and_by_one_thread_at_a_time(cpu, monkeypatch):
    """An executable and its graph are dropped together, and a driver's graphs are not safe for threads."""
    context, log, is_inside, may_go_on = cpu._context, [], threading.Event(), threading.Event()

    def destroy(handle):
        is_inside.set()
        assert handle != 1 or may_go_on.wait(30)
        log.append(handle)

    monkeypatch.setitem(context.driver.hooks, "probe_destroy", destroy)
    for handle in (1, 2, 3):
        context.handles.own("probe_destroy", handle)
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(context.destroy_unused)
        assert is_inside.wait(30)
        for handle in (4, 5):
            context.handles.own("probe_destroy", handle)
        context.destroy_unused()
        may_go_on.set()
        first.result()
    assert log == [1, 2, 3, 4, 5]
