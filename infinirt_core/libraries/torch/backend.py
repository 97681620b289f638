"""`torch.compile(model, backend="infinirt")`: Inductor's kernels, replayed from the graph cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any
from weakref import WeakSet

import torch

from infinirt_core import Graphed, GraphedStats, GraphPool
from infinirt_core.libraries.torch import compat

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
    with compat.without_donated_buffers():
        compiled = compat.InductorBackend(mode, settings, None)(module, list(inputs))
    # Dynamo passes weights, buffers and caches as inputs, and marks them as keeping their addresses.
    is_static = [isinstance(each, torch.nn.Parameter) or compat.keeps_address(each) for each in inputs]
    order = sorted(range(len(inputs)), key=is_static.__getitem__)
    count = is_static.count(False)
    arrange, restore = _picker(order), _picker(sorted(range(len(order)), key=order.__getitem__))

    def step(given: tuple[Any, ...], state: tuple[Any, ...]) -> Any:
        return compiled(*restore(given + state))

    device = next((each.device for each in inputs if torch.is_tensor(each) and not each.is_cpu), None)
    pool = _pools.setdefault(device, GraphPool())
    step.__name__ = "a compiled graph"
    _graphs.add(graphed := Graphed(step, static=["state"], frozen=["compiled"], pool=pool, strict=is_strict))

    def call(*args: Any) -> Any:
        args = arrange(args)
        return graphed(args[:count], args[count:])

    return call


def stats() -> GraphedStats:
    """Return the counts of all the graphs that the backend has compiled and Dynamo still has, together."""
    return sum([each.stats() for each in list(_graphs)], GraphedStats(0, 0, 0, 0, 0, 0, 0))


def _picker(places: list[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    return itemgetter(*places) if len(places) > 1 else tuple
