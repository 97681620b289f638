"""Decides which steps of optimisers, schedulers and gradient scalers run at each replay, outside the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from infinirt_core.plugin.arrays import Observer

STATEFUL = Optimizer, LRScheduler, torch.amp.GradScaler
# Each optimiser's numbers at its last watched step, or None once they have been seen to change.
_numbers: WeakKeyDictionary[Any, object] = WeakKeyDictionary()


def entry_points() -> Iterator[tuple[Any, str]]:
    """The owner and the name of each function that makes such a step.

    A scheduler binds its optimiser's `step` for good, so that one is reached in the closure of PyTorch's wrapper.
    """
    for cls in _with_subclasses(Optimizer):
        wrapper = vars(cls).get("step")
        if getattr(wrapper, "hooked", False) and "func" in wrapper.__code__.co_freevars:  # type: ignore[union-attr]
            yield wrapper.__closure__[wrapper.__code__.co_freevars.index("func")], "cell_contents"  # type: ignore[union-attr]
    for base, names in ((LRScheduler, ["step"]), (torch.amp.GradScaler, ["unscale_", "step", "update"])):
        yield from [(cls, name) for cls in _with_subclasses(base) for name in names if name in vars(cls)]


def _with_subclasses(cls: type) -> dict[type, None]:
    return {cls: None} | {each: None for child in cls.__subclasses__() for each in _with_subclasses(child)}


def is_new(owner: object) -> bool:
    """An optimiser makes its state at its first step."""
    return isinstance(owner, Optimizer) and owner not in _numbers


def steps_on_host(owner: Any, device: Any) -> bool:
    """Whether a step changes or depends on numbers that the host changes."""
    if not isinstance(owner, Optimizer):
        return isinstance(owner, LRScheduler) or bool(owner.is_enabled())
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
    keys_read: Callable[[Any], set[object]] = lambda table: set(observer.keys_read(table)) & table.keys()  # noqa: E731
    if isinstance(owner, Optimizer):
        found = {"state"} & keys_read(vars(owner))
    elif isinstance(owner, LRScheduler):
        found = keys_read(vars(owner)) - {"optimizer"}
        groups = [each for each in owner.optimizer.param_groups if not _is_on(device, each["lr"])]
        found |= {"lr"} & {key for each in groups for key in keys_read(each)}
    else:
        found = {"_per_optimizer_states"} & keys_read(vars(owner))
    return next((f"`{each}`, which {type(owner).__name__}.step changes" for each in found), "")
