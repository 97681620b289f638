"""How coarsely a model rounds."""

from __future__ import annotations

from typing import Any

import torch


def autocast_dtype(device: Any) -> Any:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def is_rough(dtype: Any, device: Any) -> bool:
    """Whether matrix products of this type, on this device, have fewer digits than float32's."""
    backend = torch.backends.mkldnn if device.type == "cpu" else torch.backends.cuda
    is_reduced = backend.matmul.fp32_precision in ("tf32", "bf16")
    return bool(dtype.itemsize < 4 or is_reduced or autocast_dtype(device) is not None)


def agree(padded: Any, exact: Any, is_rough: bool) -> bool:
    """Whether two results differ only as they do when other kernels round them."""
    padded, exact = padded.float().nan_to_num(0, 0, 0), exact.float().nan_to_num(0, 0, 0)
    return bool((padded - exact).norm() <= (0.03 if is_rough else 1e-4) * exact.norm())
