# cython: annotation_typing=False, binding=True
"""PyTorch's settings that choose which kernels a call runs, and the contexts that no graph can serve."""

from __future__ import annotations

from functools import partial
from operator import index
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from infinirt_core.libraries.torch.accelerator import accelerator
from infinirt_core.plugin.errors import Uncapturable

_C = torch._C
_GETTERS = (
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    partial(torch.is_autocast_enabled, "cuda"),
    partial(torch.get_autocast_dtype, "cuda"),
    torch.get_default_dtype,
    _C._get_default_device,
    _C._get_deterministic_algorithms,
    partial(_C._get_fp32_precision_getter, "cuda", "matmul"),
    partial(_C._get_fp32_precision_getter, "cuda", "conv"),
    partial(_C._get_fp32_precision_getter, "cuda", "rnn"),
    _C._get_cublas_allow_bf16_reduced_precision_reduction,
    _C._get_cublas_allow_fp16_reduced_precision_reduction,
    _C._get_cublas_allow_fp16_accumulation,
    lambda: index(_C._get_blas_preferred_backend()),
    _C._get_cudnn_enabled,
    _C._get_cudnn_benchmark,
    _C._get_cudnn_deterministic,
    _C._get_cudnn_sdp_enabled,
    _C._get_flash_sdp_enabled,
    _C._get_math_sdp_enabled,
    _C._get_mem_efficient_sdp_enabled,
    _C._get_overrideable_sdp_enabled,
    lambda: tuple(_C._get_sdp_priority_order()),
    _C._get_math_sdp_allow_fp16_bf16_reduction,
    torch.backends.mha.get_fastpath_enabled,
)


class _Settings:
    """Stands for their values, which take a microsecond to hash and compare."""


# The values of the last call, and what stands for each set of values so far.
_last: tuple[list[Any], _Settings | None] = [], None
_known: dict[tuple[Any, ...], _Settings] = {}


def settings() -> _Settings | None:
    global _last
    theirs = accelerator()
    if _C._len_torch_dispatch_stack() or _C._is_tracing() or theirs.is_capturing():
        return None
    if _C._functorch.peek_interpreter_stack() is not None or forward_ad._current_level >= 0:
        raise Uncapturable("it is called under a function transform")
    if obstacle := theirs.stream_obstacle():
        raise Uncapturable(obstacle)
    found = [get() for get in _GETTERS]
    for mode in torch.overrides._get_current_function_mode_stack() if _C._len_torch_function_stack() else ():
        if type(mode) is not DeviceContext:
            raise Uncapturable("it is called under a function mode")
        found.append(mode.device)
    found += (theirs.current_index(), *theirs.settings())
    values, known = _last
    if found != values:
        _last = _, known = found, _known.setdefault(tuple(found), _Settings())
    return known
