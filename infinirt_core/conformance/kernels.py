"""Modules and launches."""

from __future__ import annotations

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.conformance.fixtures import AXPY_PARAMS, AXPY_SOURCE, gated, launch_axpy, need


@pytest.mark.parametrize("count", [1, 1000, 50_000])
def test_a_launch_covers_its_grid(device: rt.Device, stream: rt.Stream, axpy: rt.Kernel, count: int) -> None:
    values = np.arange(count + 1, dtype="float32")
    x, y = device.asarray(values), device.zeros(count + 1)
    launch_axpy(stream, axpy, x, y, 2.0, count)
    assert np.array_equal(y.numpy(), [*2 * values[:count], 0])


def test_a_launch_takes_its_arguments_at_once(device: rt.Device, stream: rt.Stream, axpy: rt.Kernel) -> None:
    x, y = device.asarray(np.ones(64, "float32")), device.zeros(64)
    with gated(stream):
        for factor in (1.0, 10.0, 100.0):
            launch_axpy(stream, axpy, x, y, factor, 64)
    assert (y.numpy() == 111).all()


def test_a_graph_replays_launches(device: rt.Device, stream: rt.Stream, axpy: rt.Kernel) -> None:
    """Four chains, which an optimiser may merge, run side by side and start early."""
    x, y = device.asarray(np.ones(256, "float32")), device.zeros((4, 256))
    with stream.capture() as graph:
        for _ in range(8):
            for factor, row in enumerate(y, 1):
                launch_axpy(stream, axpy, x, row, factor, 256)
    assert not y.numpy().any()
    for _ in range(3):
        graph.launch(stream)
    assert (y.numpy().T == [24, 48, 72, 96]).all()


def test_a_first_launch_does_not_wait_for_a_held_stream(device: rt.Device, stream: rt.Stream) -> None:
    """Loading code, as an optimiser may want to, can wait for the whole device."""
    need(device, "compile")
    fresh = device.compile(AXPY_SOURCE).kernel("axpy", *AXPY_PARAMS)
    x, y = device.asarray(np.ones(8, "float32")), device.zeros(8)
    with stream.capture() as graph:
        for _ in range(3):
            launch_axpy(stream, fresh, x, y, 1.0, 8)
    with gated(stream):
        graph.launch(stream)
    assert (y.numpy() == 3).all()


def test_a_compiled_image_loads_again(device: rt.Device, stream: rt.Stream) -> None:
    need(device, "compile")
    need(device, "kernels")
    kernel = device.load(device.compile(AXPY_SOURCE).image).kernel("axpy", *AXPY_PARAMS)
    x, y = device.asarray(np.ones(8, "float32")), device.zeros(8)
    launch_axpy(stream, kernel, x, y, 3.0, 8)
    del kernel
    assert (y.numpy() == 3).all()


def test_a_compile_error_shows_the_users_line(device: rt.Device) -> None:
    need(device, "compile")
    with pytest.raises(rt.CompileError, match=r"(?s)mine\.cu\D3\D.*x\[0\] = oops"):
        device.compile('\nextern "C" __global__ void f(int* x) {\n  x[0] = oops;\n}', filename="mine.cu")


def test_an_unknown_kernel_name_raises(device: rt.Device, kit_image: bytes | None, axpy: rt.Kernel) -> None:
    module = device.load(kit_image) if kit_image else device.compile(AXPY_SOURCE)
    with pytest.raises(rt.ArgumentError, match="absent"):
        module.kernel("absent")
