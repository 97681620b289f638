import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core import runtime
from infinirt_core.conformance.fixtures import gated, host_bytes, noise
from infinirt_core.runtime import EventFlags, MemcpyKind, StreamCaptureMode


@pytest.fixture(autouse=True)
def current(device):
    rt.set_runtime_device_type(device.type)


def test_there_are_32_of_cudas_functions_and_a_launch():
    functions = [name for name in runtime.__all__ if not inspect.isclass(getattr(runtime, name))]
    assert len(functions) == 33


def test_devices(device):
    runtime.set_device(0)
    assert (runtime.get_device(), rt.runtime_device_type()) == (0, device.type)
    free, total = runtime.mem_get_info()
    assert 0 < free <= total
    with pytest.raises(rt.DeviceNotFoundError, match="there is no"):
        runtime.set_device(runtime.get_device_count())


def test_each_thread_has_its_own_backend(device):
    def switch():
        first = rt.runtime_device_type()
        rt.set_runtime_device_type(" CPU ")
        return first, rt.runtime_device_type()

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(switch).result() == (rt.device().type, "cpu")
    assert rt.runtime_device_type() == device.type


def test_blocking_copies_of_each_kind():
    first, second, pinned = runtime.malloc(100), runtime.malloc(100), runtime.malloc_host(100)
    back = np.zeros(100, np.uint8)
    runtime.memcpy(first, noise(100), 100, MemcpyKind.HOST_TO_DEVICE)
    runtime.memset(second, 9, 100)
    runtime.memcpy(second, first, 60, MemcpyKind.DEVICE_TO_DEVICE)
    runtime.memcpy(pinned, second, 100, MemcpyKind.DEVICE_TO_HOST)
    runtime.memcpy(back, pinned, 80, MemcpyKind.HOST_TO_HOST)
    assert back.tolist() == [*noise(100)[:60], *[9] * 20, *[0] * 20]
    runtime.free(first)
    runtime.free(second)
    runtime.free_host(pinned)
    runtime.free(None)


def test_malloc_lives_until_it_is_freed(device):
    baseline = device.memory_stats().in_use
    address = runtime.malloc(4096).ptr
    assert device.memory_stats().in_use == baseline + 4096
    buffer = runtime.malloc(4096)
    assert buffer.ptr != address
    runtime.free(buffer)
    assert device.memory_stats().in_use == baseline + 4096


def test_asynchronous_calls_and_events(axpy):
    stream, second = runtime.stream_create(), runtime.stream_create()
    start, end = runtime.event_create(), runtime.event_create()
    ready = runtime.event_create_with_flags(EventFlags.DISABLE_TIMING)
    x, y, pinned = runtime.malloc_async(16, stream), runtime.malloc_async(16, stream), runtime.malloc_host(16)
    with gated(stream):
        runtime.event_record(start, stream)
        runtime.memcpy_async(x, np.ones(4, "float32"), 16, MemcpyKind.HOST_TO_DEVICE, stream)
        runtime.memset_async(y, 0, 16, stream)
        runtime.launch_kernel(axpy, 1, 4, (x, y, 3.0, 4), 0, stream)
        runtime.free_async(x, stream)
        runtime.event_record(ready, stream)
        runtime.stream_wait_event(second, ready)
        runtime.memcpy_async(pinned, y, 16, MemcpyKind.DEVICE_TO_HOST, second)
        runtime.event_record(end, second)
        assert not runtime.event_query(end)
    runtime.event_synchronize(end)
    assert host_bytes(pinned).view("float32").tolist() == [3] * 4
    assert runtime.event_elapsed_time(start, end) >= 0
    with pytest.raises(rt.StateError, match="timing"):
        runtime.event_elapsed_time(start, ready)
    runtime.stream_synchronize(second)
    runtime.device_synchronize()
    for destroy, handle in ((runtime.event_destroy, ready), (runtime.stream_destroy, second)):
        destroy(handle)
        with pytest.raises(rt.ClosedError):
            destroy(handle)


@pytest.mark.parametrize("mode", StreamCaptureMode)
def test_graphs(mode):
    stream, target = runtime.stream_create(), runtime.malloc(8)
    runtime.stream_begin_capture(stream, mode)
    temporary = runtime.malloc_async(8, stream)
    runtime.memset_async(temporary, 7, 8, stream)
    runtime.memcpy_async(target, temporary, 8, MemcpyKind.DEVICE_TO_DEVICE, stream)
    runtime.free_async(temporary, stream)
    graph = runtime.stream_end_capture(stream)
    executable = runtime.graph_instantiate(graph)
    runtime.graph_destroy(graph)
    runtime.graph_launch(executable, stream)
    runtime.graph_exec_destroy(executable)
    assert (target.numpy() == 7).all()
    with pytest.raises(rt.ClosedError):
        runtime.graph_launch(executable, stream)
    with pytest.raises(rt.CaptureError, match="not capturing"):
        runtime.stream_end_capture(stream)


@pytest.mark.parametrize(
    ("misuse", "error", "cause"),
    [
        (lambda b: runtime.malloc(-1), rt.ArgumentError, "negative"),
        (lambda b: runtime.memcpy(b, noise(8), 9, 1), rt.ArgumentError, "src has only 8"),
        (lambda b: runtime.memcpy(b, noise(8), 8, 2), rt.ArgumentError, "this copy is HOST_TO_DEVICE"),
        (lambda b: runtime.memset(b, 0, 17), rt.ArgumentError, "dst has only 16"),
        (lambda b: runtime.memset(b.ptr, 0, 1), rt.ArgumentTypeError, "not int"),
        (lambda b: runtime.free(b[1:]), rt.ArgumentError, "slice"),
        (lambda b: runtime.free_host(b), rt.ArgumentError, "freed by free"),
        (lambda b: [runtime.free(b), runtime.free(b)], rt.ClosedError, "was closed"),
        (lambda b: runtime.stream_synchronize(0), rt.ArgumentTypeError, "a Stream"),
        (lambda b: runtime.graph_launch(b), rt.ArgumentTypeError, "GraphExec"),
        (lambda b: runtime.event_create_with_flags(64), rt.ArgumentError, "flags"),
        (lambda b: rt.set_runtime_device_type("tpu"), rt.DeviceNotFoundError, "tpu"),
    ],
)
def test_misuse_raises(misuse, error, cause):
    with pytest.raises(error, match=cause):
        misuse(runtime.malloc(16))
