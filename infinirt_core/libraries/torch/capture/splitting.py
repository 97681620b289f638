# cython: annotation_typing=False, binding=True
"""Cuts an operation into parts that run the same kernels, so that each waits only for its own tensors.

An optimiser's work on lists can then begin with the first gradients, and a layer's backward pass can hand on
its input's gradient before it has those of its weights.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from infinirt_core.libraries.torch.capture.schemas import Schema

# One launch takes a few dozen tensors, and this many elements keep about half of a large GPU busy.
_MOST_TENSORS, _MOST_ELEMENTS = 24, 4 << 20


def in_parts(schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[Any], Any]) -> Any:
    """Run an operation as `run(args)` for each part, or return `NotImplemented` if it must stay whole."""
    if schema.is_listwise:
        results = list(map(run, _list_parts(args, kwargs, schema.is_fused_step)))
        if not results:
            return NotImplemented
        return None if results[0] is None else [each for result in results for each in result]
    *given, (for_input, *for_weights) = args
    if not (for_input and any(for_weights) and _need_no_copies(given)):
        return NotImplemented
    of_input = run((*given, [True, *[False] * len(for_weights)]))[0]
    return of_input, *run((*given, [False, *for_weights]))[1:]


def _need_no_copies(args: list[Any]) -> bool:
    """Whether the large arguments share a dense format. If not, each part would make its own copies."""
    large = [each for each in args if torch.is_tensor(each) and each.ndim == args[0].ndim]
    formats = torch.contiguous_format, torch.channels_last
    return any([all([each.is_contiguous(memory_format=layout) for each in large]) for layout in formats])


def _list_parts(args: tuple[Any, ...], kwargs: dict[str, Any], is_fused: bool) -> list[tuple[Any, ...]]:
    first, starts, elements = args[0], [0], 0
    if type(first) is not list:
        return []
    for place, tensor in enumerate(first):
        if place - starts[-1] == _MOST_TENSORS or elements >= _MOST_ELEMENTS:
            starts, elements = [*starts, place], 0
        elements += tensor.numel()
    lists = [each for each in args if type(each) is list and each]
    has_other_lists = any([type(each) is list for each in kwargs.values()])
    has_packed_scalars = any([torch.is_tensor(each) and each.ndim for each in args])
    if len(starts) == 1 or has_other_lists or has_packed_scalars or {*map(len, lists)} != {len(first)}:
        return []
    if not (is_fused or _is_uniform(lists)):
        return []
    return [
        tuple([each[start:end] if type(each) is list else each for each in args])
        for start, end in zip(starts, [*starts[1:], len(first)], strict=True)
    ]


def _is_uniform(lists: list[list[Any]]) -> bool:
    """Whether all tensors suit PyTorch's one kernel for a list, so that each part chooses as the whole."""
    dtype = lists[0][0].dtype
    for first, *others in zip(*lists, strict=True):
        is_dense = first.is_contiguous() or first.is_contiguous(memory_format=torch.channels_last)
        if not (is_dense and first.dtype is dtype and first.numel()):
            return False
        for other in others:
            if torch.is_tensor(other):
                if (other.dtype, other.shape, other.stride()) != (dtype, first.shape, first.stride()):
                    return False
            elif type(other) not in (int, float):
                return False
    return bool(dtype.is_floating_point)
