"""Modules and launches."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.conformance.fixtures import (
    AXPY_PARAMS,
    AXPY_SOURCE,
    PROBES_SOURCE,
    gated,
    kit_module,
    launch_axpy,
    need,
    queue_long_work,
)

_each_way = pytest.mark.parametrize("way", ["eager", "as captured", "optimised"])


@contextmanager
def _run(stream: rt.Stream, way: str) -> Iterator[None]:
    """Run the block's calls at once, or as a graph."""
    if way == "eager":
        yield
        return
    with stream.capture() as graph:
        yield
    graph.instantiate(optimize=way == "optimised").launch(stream)


@pytest.fixture
def probe_kernel(device: rt.Device, kit_image: bytes | None) -> Callable[..., rt.Kernel]:
    """Finds a kernel of probes.cu, which an image need not have."""
    module = kit_module(device, kit_image, PROBES_SOURCE)

    def find(name: str, *params: Any) -> rt.Kernel:
        try:
            return module.kernel(name, *params)
        except rt.ArgumentError:
            if kit_image is None:
                raise
            pytest.skip(f"the image has no {name}, which is in the kit's probes.cu")

    return find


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


@_each_way
def test_a_launch_has_three_dimensions(
    device: rt.Device, stream: rt.Stream, probe_kernel: Callable[..., rt.Kernel], way: str
) -> None:
    kernel = probe_kernel("number_threads", rt.Out)
    grid, block = (2, 3, 4), (4, 3, 2) if kernel.max_threads >= 24 else (1, 1, 1)
    count = math.prod(grid + block)
    rows = device.zeros((2, count), "int32")
    with _run(stream, way):
        for row in rows:
            stream.launch(kernel, grid, block, row)
    assert (rows.numpy() == np.arange(1, count + 1)).all()


@_each_way
def test_integers_arrive_whole(
    device: rt.Device, stream: rt.Stream, probe_kernel: Callable[..., rt.Kernel], way: str
) -> None:
    kernel = probe_kernel("store_scalars", rt.Out, "int16", "int64", "int32")
    values, stored = [-12_345, (1 << 62) + 3, -(1 << 30)], device.zeros(3, "int64")
    with _run(stream, way):
        stream.launch(kernel, 1, 1, stored, *values)
    assert stored.numpy().tolist() == values


@_each_way
def test_a_double_arrives_whole(
    device: rt.Device, stream: rt.Stream, probe_kernel: Callable[..., rt.Kernel], way: str
) -> None:
    kernel, stored = probe_kernel("store_double", rt.Out, "float64"), device.zeros(1, "float64")
    with _run(stream, way):
        stream.launch(kernel, 1, 1, stored, 0.1)
    assert stored.numpy()[0] == 0.1


def test_a_launch_keeps_its_place_behind_long_work(
    device: rt.Device, stream: rt.Stream, axpy: rt.Kernel
) -> None:
    ones, x, y = device.asarray(np.ones(8, "float32")), device.zeros(8), device.zeros(8)
    queue_long_work(stream)
    stream.copy(x, ones)
    launch_axpy(stream, axpy, x, y, 1.0, 8)
    assert (y.numpy() == 1).all()


def test_threads_launch_one_kernel_with_their_own_arguments(device: rt.Device, axpy: rt.Kernel) -> None:
    x, rows, launches = device.asarray(np.ones(8, "float32")), device.zeros((4, 8)), 300

    def work(number: int) -> None:
        stream, y = device.stream(), rows[number]
        for _ in range(launches):
            launch_axpy(stream, axpy, x, y, number + 1.0, 8)
        stream.synchronize()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)  # So that threads change places inside a Python hook.
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert (rows.numpy().T == launches * np.arange(1, 5)).all()


def test_two_modules_keep_their_kernels_of_one_name_apart(
    device: rt.Device, stream: rt.Stream, kit_image: bytes | None, axpy: rt.Kernel
) -> None:
    if kit_image is not None:
        pytest.skip("only one image was given")
    subtracting = device.compile(AXPY_SOURCE.replace("+=", "-=")).kernel("axpy", *AXPY_PARAMS)
    x, y = device.asarray(np.ones(8, "float32")), device.zeros(8)
    launch_axpy(stream, axpy, x, y, 10.0, 8)
    launch_axpy(stream, subtracting, x, y, 1.0, 8)
    assert (y.numpy() == 9).all()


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
