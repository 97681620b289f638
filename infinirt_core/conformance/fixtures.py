"""What the kit's tests share."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import numpy.typing as npt
import pytest

import infinirt_core as rt

IMAGE_VARIABLE = "INFINIRT_KIT_IMAGE"
QUICK_VARIABLE = "INFINIRT_KIT_QUICK"
PROBES_SOURCE = Path(__file__).with_name("probes.cu").read_text()
AXPY_SOURCE = Path(__file__).with_name("axpy.cu").read_text()
AXPY_PARAMS = (rt.In, rt.InOut, "float32", "int32")

# Long enough for work that nothing holds back to overtake a gate.
SETTLING_SECONDS = 0.05
_GATE_SECONDS = 10
# A copy of this size outlasts the calls that follow it.
LONG_BYTES = 32 << 20


def need(device: rt.Device, capability: str) -> None:
    if not device.capabilities[capability]:
        pytest.skip(f"{capability} is unsupported: {device.capabilities[capability].reason}")


def noise(count: int, seed: int = 0) -> npt.NDArray[np.uint8]:
    return np.random.default_rng(seed).integers(1, 256, count, np.uint8)


def host_bytes(pinned: rt.Buffer) -> npt.NDArray[np.uint8]:
    """Pinned memory in place, without waiting for anything."""
    return np.frombuffer(pinned, np.uint8)  # type: ignore[call-overload, no-any-return]


def launch_axpy(
    stream: rt.Stream, axpy: rt.Kernel, x: rt.TensorView, y: rt.TensorView, a: float, n: int
) -> None:
    threads = min(stream.device.capabilities["kernels"].limits.get("threads_per_block", 128), 128)
    stream.launch(axpy, -(-n // threads), threads, x, y, a, n)


def queue_long_work(stream: rt.Stream) -> None:
    """Keep a stream busy with no host function, whose emulation could hide the backend's own ordering."""
    large, pinned = stream.device.alloc(LONG_BYTES), stream.device.alloc_host(LONG_BYTES)
    for _ in range(4):
        stream.copy(large, pinned)


def always_loses_memory(watched: rt.Device, use: Callable[[int], object]) -> bool:
    """Whether a device's free memory falls by the size given to `use`, while its result is held.

    It must do so several times running, since other processes move the figure too.
    """
    watched.trim()
    size, held = min(watched.mem_info()[0] // 16, 256 << 20), []
    for _ in range(4):
        before = watched.mem_info()[0]
        held.append(use(size))
        if before - watched.mem_info()[0] < size // 2:
            return False
    return True


@contextmanager
def gated(stream: rt.Stream) -> Iterator[None]:
    """Hold the stream's later work back until the block ends, which makes a race repeatable."""
    gate, outcomes = threading.Event(), []
    stream.call(lambda: outcomes.append(gate.wait(_GATE_SECONDS)))
    try:
        yield
    finally:
        gate.set()
    assert False not in outcomes, "a call waited for a stream, and it should have returned at once"


@pytest.fixture
def stream(device: rt.Device) -> Iterator[rt.Stream]:
    yield device.stream()
    device.synchronize()


@pytest.fixture
def other(device: rt.Device) -> rt.Stream:
    """A second stream."""
    return device.stream()


@pytest.fixture
def kit_image() -> bytes | None:
    """axpy.cu and probes.cu, compiled. Override it for a backend that cannot compile them."""
    path = os.environ.get(IMAGE_VARIABLE)
    return Path(path).read_bytes() if path else None


@pytest.fixture
def axpy(device: rt.Device, kit_image: bytes | None) -> rt.Kernel:
    return kit_module(device, kit_image, AXPY_SOURCE).kernel("axpy", *AXPY_PARAMS)


def kit_module(device: rt.Device, image: bytes | None, source: str) -> rt.Module:
    """The image if one was given, or else the compiled source."""
    need(device, "kernels")
    if image is None and not device.capabilities["compile"]:
        pytest.skip("kernels are untested: the backend cannot compile, and no image was given (--kernels)")
    return _module(device, source if image is None else image)


@cache
def _module(device: rt.Device, code: str | bytes) -> rt.Module:
    return device.compile(code) if isinstance(code, str) else device.load(code)
