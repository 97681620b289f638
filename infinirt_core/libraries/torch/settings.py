# cython: annotation_typing=False, binding=True
"""PyTorch's settings that choose which kernels a call runs, and the contexts that no graph can serve."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from infinirt_core.libraries.torch.accelerator import accelerator
from infinirt_core.libraries.torch.compat import (
    KERNEL_SETTINGS,
    OBSTACLE,
    DeviceContext,
    function_mode_count,
    function_modes,
    is_jit_tracing,
    is_under_transform,
    mode_count,
)
from infinirt_core.plugin.errors import Uncapturable

_MODES: tuple[Any, ...] = (
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    partial(torch.is_autocast_enabled, "cuda"),
    partial(torch.get_autocast_dtype, "cuda"),
)
_OTHERS = torch.get_default_dtype, torch.backends.mha.get_fastpath_enabled, *KERNEL_SETTINGS
_GETTERS = _MODES + _OTHERS


def modes_and_others() -> tuple[list[Any], list[Any]]:
    """Return the current modes, as arguments for `in_modes`, and the values of all other settings."""
    return [get() for get in _MODES], [get() for get in (*_OTHERS, function_mode_count)]


@contextmanager
def in_modes(has_gradients: bool, is_inference: bool, is_autocast: bool, dtype: Any) -> Iterator[None]:
    with torch.inference_mode(is_inference), torch.set_grad_enabled(has_gradients):
        current = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        with nullcontext() if current == (is_autocast, dtype) else torch.autocast("cuda", dtype, is_autocast):
            yield


class _Settings:
    """A token for one combination of the settings, whose values take a microsecond to hash and compare."""


# The last call's values with their token, and the token of each combination so far.
_last: tuple[list[Any], _Settings | None] = [], None
_known: dict[tuple[Any, ...], _Settings] = {}


def settings() -> _Settings | None:
    global _last
    if OBSTACLE:
        raise Uncapturable(OBSTACLE)
    theirs = accelerator()
    if mode_count() or is_jit_tracing() or theirs.is_capturing():
        return None
    if is_under_transform():
        raise Uncapturable("it is called under a function transform")
    if obstacle := theirs.stream_obstacle():
        raise Uncapturable(obstacle)
    found = [get() for get in _GETTERS]
    for mode in function_modes() if function_mode_count() else ():
        if type(mode) is not DeviceContext:
            raise Uncapturable("it is called under a function mode")
        found.append(mode.device)
    found += (theirs.current_index(), *theirs.settings())
    values, known = _last
    if found != values:
        known = _known.setdefault(tuple(found), _Settings())
        _last = found, known
    return known
