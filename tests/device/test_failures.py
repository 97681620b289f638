"""No failure or work is lost."""

import asyncio
import gc
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import infinirt_core as rt
from infinirt_core.conformance.fixtures import gated
from tests.support import run_python, run_script


def fail():
    raise KeyError("lost?")


@pytest.fixture(params=["host function", "kernel"])
def queue_failure(request, device):
    if request.param == "host function":
        return lambda stream: stream.call(fail)
    if device.type != "cpu":
        pytest.skip("a failed kernel ends a GPU's context")
    trap = device.compile('extern "C" __global__ void f() { __trap(); }').kernel("f")
    return lambda stream: stream.launch(trap, 1, 1)


def test_a_failure_is_raised_on_its_own_stream_only(device, stream, other, queue_failure):
    queue_failure(stream)
    time.sleep(0.02)
    other.fill(device.alloc(1 << 20), 0)
    other.synchronize()
    with pytest.raises(rt.Error):
        stream.synchronize()
    stream.synchronize()


@pytest.mark.parametrize("first", ["device", "event", "follower"])
def test_a_failure_is_raised_on_its_stream_whoever_waited_first(device, stream, other, queue_failure, first):
    queue_failure(stream)
    other.wait(event := stream.record())
    with pytest.raises(rt.Error) as earlier:
        {"device": device, "event": event, "follower": other}[first].synchronize()
    with pytest.raises(rt.Error) as own:
        stream.synchronize()
    assert repr(own.value) == repr(earlier.value)
    stream.synchronize()


def test_a_wait_that_raises_has_waited_for_the_later_work(stream, queue_failure):
    done = []
    queue_failure(stream)
    stream.call(lambda: done.append(time.sleep(0.05)))
    time.sleep(0.01)
    with pytest.raises(rt.Error):
        stream.synchronize()
    assert done


def test_the_failure_of_a_dropped_stream_is_raised_by_the_device(device, queue_failure):
    queue_failure(device.stream())
    time.sleep(0.02)
    device.stream()
    with pytest.raises(rt.Error):
        device.synchronize()
    device.synchronize()


def test_a_failure_that_its_stream_never_raised_keeps_nothing_alive(device, queue_failure):
    def program():
        stream, memory = device.stream(), device.alloc(1 << 20)
        queue_failure(stream)
        with pytest.raises(rt.Error):
            device.synchronize()
        return memory.nbytes

    gc.collect()
    device.synchronize()
    before = device.memory_stats().in_use
    program()
    gc.collect()
    assert device.memory_stats().in_use == before


def test_at_exit_work_finishes_waits_are_real_and_an_unseen_failure_is_printed(device):
    script = f"""
import atexit, time
done = []
atexit.register(lambda: (stream.call(done.append, 2), stream.synchronize(), print(done), stream.call(print, "last")))
import infinirt_core as rt
device = rt.device({device.type!r})
stream, failing = device.stream(), device.stream()
stream.call(time.sleep, 0.1)
stream.call(done.append, 1)
failing.call(int, "no number")
"""
    done = run_python("-c", script)
    assert done.stdout == "[1, 2]\nlast\n"
    assert "never waited for it" in done.stderr
    assert "no number" in done.stderr


@pytest.mark.parametrize("is_shared", [False, True])
def test_ctrl_c_at_any_instruction_of_a_capture_leaves_the_thread_usable(device, is_shared):
    stream, side, x = device.stream(), device.stream(), device.zeros(8, "uint8")
    assert not is_shared or stream.handle

    def capture():
        with stream.capture(pool=rt.GraphPool()):
            stream.fill(device.alloc(8), 1)
            side.wait(stream.record())
            side.fill(x, 2)
            stream.wait(side.record())

    def interrupt_at(countdown):
        def trace(frame, event, argument):
            nonlocal countdown
            # The interpreter takes no signal between the end of a `with` block and its exit.
            if frame.f_code is capture.__code__:
                return None
            frame.f_trace_opcodes = True
            countdown -= 1
            if countdown == 0:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            capture()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return countdown <= 0

    capture()  # An interrupt within a first import can leave Python's own locks held.
    gc.collect()
    device.synchronize()
    number, held = 1, device.memory_stats().graphs
    while interrupt_at(number):
        assert not (stream.is_capturing or side.is_capturing), number
        stream.fill(x, number % 256)
        assert x.numpy()[0] == number % 256
        number += 1 + number // 500
    assert number > 50
    gc.collect()
    device.synchronize()
    assert device.memory_stats().graphs <= held


def test_allocating_while_pytorch_captures_in_another_thread_spoils_neither(gpu):
    script = """
    import torch
    from concurrent.futures import ThreadPoolExecutor
    gpu, x = rt.device("nvidia"), torch.ones(4, device="cuda")
    stream = gpu.stream()
    def allocate():
        for size in range(1, 9):
            stream.fill(buffer := gpu.alloc(size << 22), size)
            gpu.alloc_host(size << 20)
            stream.synchronize()
        return buffer
    with ThreadPoolExecutor() as threads, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x += 1
        buffer = threads.submit(allocate).result()
        x += 1
    graph.replay()
    print(x.tolist(), buffer.numpy()[0])
    """
    assert run_script(script) == "[3.0, 3.0, 3.0, 3.0] 8"


def test_compiling_does_not_deadlock_with_a_host_function(device, stream, other):
    source = f'extern "C" __global__ void put(int* p) {{ *p = 7; }} // {uuid.uuid4()}'
    out = device.zeros(1, "int32")
    with gated(stream):
        other.launch(device.compile(source).kernel("put", rt.Out), 1, 1, out)
    assert out.numpy() == 7


def test_the_default_stream_survives_with(device):
    with device.default_stream as stream:
        stream.fill(x := device.zeros(1, "uint8"), 1)
    device.default_stream.fill(x, 2)
    assert x.numpy() == 2


def test_awaits_share_one_thread_and_hold_up_no_stream(device, stream, other):
    async def main():
        with gated(stream):
            threads = threading.active_count()
            waits = [asyncio.ensure_future(stream) for _ in range(100)]
            await asyncio.sleep(0.01)
            assert threading.active_count() <= threads + 1
            other.fill(x, 1)
            await asyncio.wait_for(other, 5)
            for wait in waits[::2]:
                wait.cancel()
        await asyncio.gather(*waits[1::2])

    x = device.alloc(1 << 20)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, main()).result()
