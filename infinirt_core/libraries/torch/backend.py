"""`torch.compile(model, backend="infinirt")`: Inductor's kernels, replayed from the graph cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from operator import itemgetter
from typing import Any
from weakref import WeakSet

import torch

from infinirt_core import Error, Graphed, GraphedStats, GraphPool, from_dlpack
from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.capture.schemas import extensions

# Results are copied out at once, so every compiled graph of a device can share its temporaries' memory.
_pools: dict[object, GraphPool] = {}
_graphs: WeakSet[Graphed] = WeakSet()


def compile_graph(
    module: Any, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs. `mode` and `options` are Inductor's, whose own CUDA graphs stay off.

    The option `"strict"` is that of `rt.graphed`.
    """
    settings = {**(options or {}), "triton.cudagraphs": False, "allow_buffer_reuse": False}
    is_strict = settings.pop("strict", False)
    # This is `backend="inductor"` itself, which torch_npu patches to load its own code generator.
    inductor = compat.InductorBackend(mode, settings, None)
    device = next((each.device for each in inputs if torch.is_tensor(each) and not each.is_cpu), None)
    with compat.without_donated_buffers(), _extended(device, module, inductor.config) as added:
        inductor.config.update(added)
        compiled = inductor(module, list(inputs))
    # Dynamo passes weights, buffers and caches as inputs, and marks them as keeping their addresses.
    is_static = [isinstance(each, torch.nn.Parameter) or compat.keeps_address(each) for each in inputs]
    order = sorted(range(len(inputs)), key=is_static.__getitem__)
    count = is_static.count(False)
    arrange, restore = _picker(order), _picker(sorted(range(len(order)), key=order.__getitem__))

    def step(given: tuple[Any, ...], state: tuple[Any, ...]) -> Any:
        return compiled(*restore(given + state))

    pool = _pools.setdefault(device, GraphPool())
    step.__name__ = "a compiled graph"
    _graphs.add(graphed := Graphed(step, static=["state"], frozen=["compiled"], pool=pool, strict=is_strict))

    def call(*args: Any) -> Any:
        args = arrange(args)
        return graphed(args[:count], args[count:])

    return call


def _extended(device: Any, module: Any, options: dict[str, Any]) -> AbstractContextManager[Mapping[str, Any]]:
    """Return the block in which the device's plugin adds kernels of its own, if it has any."""
    if device is not None and device not in extensions and not compat.OBSTACLE:
        with suppress(Error):
            if found := from_dlpack(torch.empty(1, device=device)).device.extension("inductor"):
                extensions[device] = found
    return extensions[device].compiling(module, options) if device in extensions else nullcontext({})


def stats() -> GraphedStats:
    """Return the counts of all the graphs that the backend has compiled and Dynamo still has, together."""
    return sum([each.stats() for each in list(_graphs)], GraphedStats(0, 0, 0, 0, 0, 0, 0))


def _picker(places: list[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    return itemgetter(*places) if len(places) > 1 else tuple
