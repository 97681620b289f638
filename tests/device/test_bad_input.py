from types import SimpleNamespace

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.conformance.fixtures import AXPY_PARAMS, AXPY_SOURCE


def closed(thing):
    thing.close()
    return thing


def launch_from_closed_module(t):
    module = t.device.compile(AXPY_SOURCE)
    kernel = module.kernel("axpy", *AXPY_PARAMS)
    module.close()
    t.stream.launch(kernel, 1, 4, t.x, t.y, 1.0, 4)


def verify_with_no_function(t):
    with t.stream.capture() as graph:
        t.stream.fill(t.x, 0)
    graph.verify(3)


MISUSES = [
    (verify_with_no_function, rt.ArgumentTypeError, "step must be callable"),
    (lambda t: rt.devices(require=None), rt.ArgumentTypeError, "capability's name"),
    (lambda t: rt.trace(3).__enter__(), rt.ArgumentTypeError, "path must be"),
    (lambda t: t.stream.capture(None), rt.ArgumentError, "unknown capture mode"),
    (lambda t: t.device.alloc(-1), rt.ArgumentError, "negative"),
    (lambda t: t.device.alloc(1 << 64), rt.ArgumentError, "out of range"),
    (lambda t: t.device.alloc((1 << 63) - 1), rt.OutOfMemoryError, "out of memory"),
    (lambda t: t.device.alloc_host(1 << 50), rt.OutOfMemoryError, "pinned"),
    (lambda t: t.device.alloc(1.5), rt.ArgumentTypeError, "integer"),
    (lambda t: t.device.empty((2, -3)), rt.ArgumentError, "negative"),
    (lambda t: t.device.empty((1 << 40, 1 << 40)), rt.ArgumentError, "out of range"),
    (lambda t: t.device.empty((1,) * 17), rt.ArgumentError, "at most 16"),
    (lambda t: t.device.empty(4, "datetime64"), rt.ArgumentTypeError, "datetime64"),
    (lambda t: t.device.asarray(["a"]), rt.ArgumentTypeError, "dtype"),
    (lambda t: t.device.asarray([300], "uint8"), rt.ArgumentError, "fit"),
    (lambda t: t.stream.copy(t.x, t.y[:3]), rt.ArgumentError, "16 bytes and src 12"),
    (lambda t: t.stream.copy(t.x, np.zeros(4, "int32")), rt.ArgumentTypeError, "does not convert"),
    (lambda t: t.stream.copy(t.x, [1, 2, 3, 4]), rt.ArgumentTypeError, "not list"),
    (lambda t: t.stream.copy(bytes(16), t.x), rt.ArgumentError, "read-only"),
    (lambda t: t.stream.fill(t.x, 256), rt.ArgumentError, "fill byte"),
    (lambda t: t.stream.launch(t.axpy, 1, 4, t.x, t.y, 1.0), rt.ArgumentTypeError, "4 arguments, got 3"),
    (lambda t: t.stream.launch(t.axpy, 1, 4, np.ones(4), t.y, 1.0, 4), rt.ArgumentTypeError, "argument 0"),
    (lambda t: t.stream.launch(t.axpy, 1, 4, t.x, 4, 1.0, 4), rt.ArgumentTypeError, "argument 1"),
    (lambda t: t.stream.launch(t.axpy, 1, 4, t.x, t.y, "1", 4), rt.ArgumentTypeError, "argument 2"),
    (lambda t: t.stream.launch(t.axpy, 1, 4, t.x, t.y, 1e39, 4), rt.ArgumentError, "out of range"),
    (lambda t: t.stream.launch(t.axpy, 1, 4, t.x, t.y, 1.0, 4.0), rt.ArgumentTypeError, "argument 3"),
    (lambda t: t.stream.launch(t.axpy, 1, 4, t.x, t.y, 1.0, 1 << 31), rt.ArgumentError, "out of range"),
    (lambda t: t.stream.launch(t.axpy, -1, 4, t.x, t.y, 1.0, 4), rt.ArgumentError, "grid"),
    (lambda t: t.stream.launch(t.axpy, 1, (64, 32), t.x, t.y, 1.0, 4), rt.ArgumentError, "2048 threads"),
    (lambda t: t.stream.launch(t.axpy, 1, 4, t.x, t.y, 1.0, 4, shared=1 << 20), rt.ArgumentError, "shared"),
    (lambda t: t.stream.launch("axpy", 1, 4), rt.ArgumentTypeError, "a Kernel"),
    (lambda t: t.stream.launch(t.axpy, 1, 4, closed(t.x), t.y, 1.0, 4), rt.ClosedError, "buffer"),
    (launch_from_closed_module, rt.ClosedError, "module"),
    (lambda t: closed(t.x).numpy(), rt.ClosedError, "buffer"),
    (lambda t: closed(t.x)[1:], rt.ClosedError, "buffer"),
    (lambda t: closed(t.device.stream()).fill(t.x, 0), rt.ClosedError, "stream"),
    (lambda t: t.stream.wait(closed(t.device.event())), rt.ClosedError, "event"),
    (lambda t: t.stream.wait(None), rt.ArgumentTypeError, "an Event"),
    (lambda t: t.stream.call(3), rt.ArgumentTypeError, "callable"),
    (lambda t: t.stream.synchronize(timeout=-1), rt.ArgumentError, "timeout"),
    (lambda t: t.stream.capture("loose"), rt.ArgumentError, "loose"),
    (lambda t: t.x[4], rt.InvalidIndexError, "outside axis 0"),
    (lambda t: t.x.reshape(3), rt.ArgumentError, "cannot be viewed"),
    (lambda t: t.device.load(b"nonsense"), rt.CompileError, "image"),
    (
        lambda t: t.device.load(t.device.compile(AXPY_SOURCE).image[:900]),
        rt.CompileError,
        "whole|does not end",
    ),
    (lambda t: t.device.compile(b"bytes"), rt.ArgumentTypeError, "a str"),
    (lambda t: rt.device("tpu"), rt.DeviceNotFoundError, "unknown device type 'tpu'"),
    (lambda t: rt.device(f"{t.device.type}:99"), rt.DeviceNotFoundError, "there is no"),
    (lambda t: rt.device("cpu:first"), rt.DeviceNotFoundError, "not a device name"),
    (lambda t: rt.device(require="telepathy"), rt.ArgumentError, "telepathy"),
]


@pytest.mark.parametrize(("misuse", "error", "cause"), MISUSES, ids=[cause for *_, cause in MISUSES])
def test_misuse_raises_and_the_device_goes_on(device, stream, axpy, misuse, error, cause):
    y = device.zeros(4)
    with pytest.raises(error, match=cause):
        misuse(SimpleNamespace(device=device, stream=stream, axpy=axpy, x=device.zeros(4), y=y))
    stream.launch(axpy, 1, 4, device.asarray([1, 2, 3, 4], "float32"), y, 2, 4)
    assert y.numpy().tolist() == [2, 4, 6, 8]


def test_two_devices_objects_do_not_mix(cpu, gpu):
    stream, mine, theirs = gpu.stream(), gpu.zeros(4), cpu.zeros(4)
    kernel = gpu.compile(AXPY_SOURCE).kernel("axpy", *AXPY_PARAMS)
    with stream.capture() as graph:
        stream.fill(mine, 0)
    for misuse in (
        lambda: stream.launch(kernel, 1, 4, theirs, mine, 1.0, 4),
        lambda: cpu.stream().launch(kernel, 1, 4, theirs, theirs, 1.0, 4),
        lambda: stream.fill(theirs, 0),
        lambda: stream.wait(cpu.stream().record()),
        lambda: graph.launch(cpu.stream()),
    ):
        with pytest.raises(rt.DeviceMismatchError, match="cpu:0"):
            misuse()
