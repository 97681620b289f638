"""Chooses between our kernels and the library's by timing both, and keeps the choice on disk."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from infinirt_core.plugin.cache import cached_outputs
from infinirt_nvidia.inductor import launching
from infinirt_nvidia.inductor.kernel import Kernel, Layout
from infinirt_nvidia.inductor.private import real_tensors

Peer = Callable[[Sequence[Any]], object]
"""The library's way to do a kernel's work, on its operands."""

_LAUNCHES, _ROUNDS = 12, 5
# Each launch takes its tensors from another part of this, since a model's weights do not stay in L2.
_SCRATCH_BYTES = 128 << 20
# The GPU is held up for so many cycles, while the host queues a round.
_HEAD_START = 3_000_000


def fastest(device: Any, kernels: Sequence[Kernel], peer: Peer) -> Kernel | None:
    """The fastest of some kernels with the same tensors, or None if the peer is, or there is no room to tell."""
    texts = list(map(str, kernels))
    key = ["fastest", torch.cuda.get_device_name(device), torch.__version__, *(each.source() for each in kernels)]

    def race() -> list[bytes]:
        launching.compile_all(device.index, texts)
        with real_tensors(), torch.cuda.device(device), torch.no_grad():
            times = _times(device, kernels[0], [*(_launcher(device, each) for each in texts), peer])
        return [b"%d" % times.index(min(times))]

    with suppress(torch.OutOfMemoryError):
        return [*kernels, None][int(cached_outputs(key, race)[0])]
    return None


def _launcher(device: Any, text: str) -> Peer:
    is_early = launching.gpu_at(device.index).architecture >= 90
    return lambda tensors: launching.queue(text, tensors, is_early)


def _times(device: Any, kernel: Kernel, contenders: Sequence[Peer]) -> list[float]:
    layouts = [*kernel.operands, *kernel.results]
    count = max(1, min(_LAUNCHES, _SCRATCH_BYTES // sum(each.span * each.dtype.itemsize for each in layouts)))
    sets = [[_sample(each, device) for each in layouts] for _ in range(count)]
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(_ROUNDS):
        for run, found in zip(contenders, times, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(_HEAD_START)
            start.record()
            for number in range(_LAUNCHES):
                run(sets[number % count])
            end.record()
            end.synchronize()
            found.append(start.elapsed_time(end))
    # Other processes' work can only add to a time.
    return list(map(min, times))


def _sample(layout: Layout, device: Any) -> Any:
    """Its values draw on no generator of the program's, and as a mask it hides nothing."""
    flat = torch.ones(layout.span, dtype=layout.dtype, device=device)
    if flat.is_floating_point():
        flat.normal_(generator=torch.Generator(device))
    return flat.as_strided(layout.shape, layout.strides)
