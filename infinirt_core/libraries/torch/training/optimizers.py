"""Decides which steps of optimisers, schedulers, scalers and averages run outside the graph."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from infinirt_core.plugin.arrays import Observer

# These keep counts on the host, whatever their options.
_HOST_STEPS: dict[type, list[str]] = {
    LRScheduler: ["step"],
    torch.amp.GradScaler: ["unscale_", "step", "update"],
    AveragedModel: ["update_parameters"],
}
STATEFUL = Optimizer, *_HOST_STEPS
# Each optimiser's numbers at its last watched step, or None once they have been seen to change.
_numbers: WeakKeyDictionary[Any, object] = WeakKeyDictionary()


def entry_points() -> Iterator[tuple[Any, str]]:
    """Yield the owner and the name of each function that makes such a step.

    A scheduler binds its optimiser's `step` for good, so the original is replaced inside PyTorch's wrapper.
    """
    for cls in _with_subclasses(Optimizer):
        wrapper = vars(cls).get("step")
        if getattr(wrapper, "hooked", False) and "func" in wrapper.__code__.co_freevars:  # type: ignore[union-attr]
            yield wrapper.__closure__[wrapper.__code__.co_freevars.index("func")], "cell_contents"  # type: ignore[union-attr]
    for base, names in _HOST_STEPS.items():
        yield from [(cls, name) for cls in _with_subclasses(base) for name in names if name in vars(cls)]


def _with_subclasses(cls: Any) -> dict[type, None]:
    return {cls: None} | {each: None for child in cls.__subclasses__() for each in _with_subclasses(child)}


def is_new(owner: object) -> bool:
    """Whether an optimiser has yet to make its first watched step, at which it makes its state."""
    return isinstance(owner, Optimizer) and owner not in _numbers


def steps_on_host(owner: Any, device: Any) -> bool:
    """Whether a step changes or depends on numbers that the host changes."""
    if not isinstance(owner, Optimizer):
        return not isinstance(owner, torch.amp.GradScaler) or bool(owner.is_enabled())
    was_new, groups = is_new(owner), owner.param_groups
    numbers = [
        (name, value)
        for table in (vars(owner), *groups)
        for name, value in table.items()
        if type(value) in (int, float) or (type(value) is tuple and {*map(type, value)} == {float})
    ]
    if _numbers.setdefault(owner, numbers) != numbers:
        _numbers[owner] = None
    is_scheduled = any("initial_lr" in each and not _is_on(device, each.get("lr")) for each in groups)
    is_capturable = all(each.get("capturable") or each.get("fused") for each in groups)
    counts = any(
        type(value) in (int, float) or (name == "step" and not is_capturable)
        for state in owner.state.values()
        if isinstance(state, dict)
        for name, value in state.items()
    )
    return was_new or _numbers[owner] is None or is_scheduled or counts


def _is_on(device: Any, value: Any) -> bool:
    return bool(torch.is_tensor(value) and value.device == device)


def state_read_of(owner: Any, observer: Observer, device: Any) -> str:
    """Name something that an eager step may change, and that the rest of the call has read."""

    def keys_read(table: dict[str, Any]) -> set[str]:
        return table.keys() & observer.keys_read(table)

    if isinstance(owner, Optimizer):
        found = {"state"} & keys_read(vars(owner))
    elif isinstance(owner, LRScheduler):
        found = keys_read(vars(owner)) - {"optimizer"}
        groups = [each for each in owner.optimizer.param_groups if not _is_on(device, each["lr"])]
        found |= {"lr"} & {key for each in groups for key in keys_read(each)}
    elif isinstance(owner, AveragedModel):
        found = {"n_averaged"} & keys_read(vars(owner)["_buffers"])
    else:
        found = {"_per_optimizer_states"} & keys_read(vars(owner))
    return next((f"`{each}`, which {type(owner).__name__} changes" for each in found), "")
