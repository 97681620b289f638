"""Chooses between our kernels and the library's by timing both, and keeps the choice on disk."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from infinirt_core.plugin.cache import cached_outputs
from infinirt_nvidia.inductor import launching
from infinirt_nvidia.inductor.kernel import Kernel, Layout
from infinirt_nvidia.inductor.private import hold_stream, real_tensors

_MOST_LAUNCHES, _LEAST_LAUNCHES, _ROUNDS = 12, 3, 7
# Launches take turns with tensors of this size in all, since a model's weights do not stay in L2.
_SCRATCH_BYTES = 128 << 20
_SMALL_KERNEL_MICROSECONDS = 1.4
_FIRST_HOLD, _LONGEST_HOLD = 1 << 20, 1 << 27  # In cycles.


class Way(NamedTuple):
    """One way to do some work: `kernel`, or if given, the `library`'s call on its tensors.

    It leaves some `small_kernels` to Inductor, such as a norm or an activation.
    """

    kernel: Kernel
    small_kernels: int = 0
    library: Callable[[Sequence[Any]], object] | None = None


Choose = Callable[[Any, Sequence[Way]], int]


def fastest(device: Any, ways: Sequence[Way]) -> int:
    """The number of the fastest way. If the device has no room to time them, it is the last."""

    def race() -> list[bytes]:
        launching.compile_all(device.index, [str(each.kernel) for each in ways])
        with real_tensors(), torch.cuda.device(device), torch.no_grad():
            times = [_microseconds(device, each) for each in ways]
        return [b"%d" % times.index(min(times))]

    described = [f"{each.small_kernels} {each.kernel.source()}" for each in ways]
    try:
        return int(
            cached_outputs([torch.cuda.get_device_name(device), torch.__version__, *described], race)[0]
        )
    except torch.OutOfMemoryError:
        return len(ways) - 1


def _microseconds(device: Any, way: Way) -> float:
    """The stream is held while the host queues a round, so that only the GPU's time counts."""
    layouts = [*way.kernel.operands, *way.kernel.results]
    count = min(
        _MOST_LAUNCHES, -(-_SCRATCH_BYTES // sum(each.span * each.dtype.itemsize for each in layouts))
    )
    sets = [[_sample(each, device) for each in layouts] for _ in range(count)]
    sets *= -(-_LEAST_LAUNCHES // count)
    is_early = launching.gpu_at(device.index).architecture >= 90
    run = way.library or partial(launching.queue, str(way.kernel), is_early=is_early)
    run(sets[0])
    hold, times = _FIRST_HOLD, list[float]()
    while len(times) < _ROUNDS:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        hold_stream(hold)
        start.record()
        for tensors in sets:
            run(tensors)
        end.record()
        was_late = start.query()
        end.synchronize()
        if was_late and hold < _LONGEST_HOLD:
            hold *= 4
        else:
            times.append(start.elapsed_time(end) * 1e3 / len(sets))
    # Other processes' work can only add to a time.
    return min(times) + way.small_kernels * _SMALL_KERNEL_MICROSECONDS


def _sample(layout: Layout, device: Any) -> Any:
    """Make a tensor to time kernels on. It uses none of the program's generators, and masks nothing."""
    flat = torch.ones(layout.span, dtype=layout.dtype, device=device)
    if flat.is_floating_point():
        flat.normal_(generator=torch.Generator(device))
    return flat.as_strided(layout.shape, layout.strides)
