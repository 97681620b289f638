"""PyTorch's settings that choose which kernels a call runs, and the contexts that no graph can serve."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.modules import module
from torch.utils._device import DeviceContext

from infinirt_core.libraries.torch.accelerator import accelerator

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
    _C._get_blas_preferred_backend,
    _C._get_cudnn_enabled,
    _C._get_cudnn_benchmark,
    _C._get_cudnn_deterministic,
    _C._get_cudnn_sdp_enabled,
    _C._get_flash_sdp_enabled,
    _C._get_math_sdp_enabled,
    _C._get_mem_efficient_sdp_enabled,
    _C._get_math_sdp_allow_fp16_bf16_reduction,
    torch.backends.mha.get_fastpath_enabled,
)


def settings() -> list[Any]:
    found = [get() for get in _GETTERS]
    found += accelerator().settings()
    if _C._len_torch_function_stack():
        found += [mode.device for mode in torch.overrides._get_current_function_mode_stack()]
    return found


def is_being_traced() -> bool:
    """Whether a capture or another tool must see the call's operations."""
    if _C._len_torch_dispatch_stack() or _C._is_tracing():
        return True
    return accelerator().is_capturing()


def context_obstacle() -> str:
    if _C._functorch.peek_interpreter_stack() is not None or forward_ad._current_level >= 0:
        return "it is called under a function transform"
    if module._global_forward_hooks or module._global_forward_pre_hooks:
        return "every module has a global hook"
    modes = torch.overrides._get_current_function_mode_stack() if _C._len_torch_function_stack() else ()
    if modes and not all(type(mode) is DeviceContext for mode in modes):
        return "it is called under a function mode"
    return accelerator().stream_obstacle()
