"""What matters in a module's state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

CALLED_METHOD = "forward"
PART_TABLES = frozenset({"_modules", "_parameters", "_buffers"})
INERT_ATTRIBUTES = frozenset({
    "_backward_hooks", "_backward_pre_hooks", "_forward_hooks_always_called", "_forward_hooks_with_kwargs",
    "_forward_pre_hooks_with_kwargs", "_load_state_dict_post_hooks", "_load_state_dict_pre_hooks",
    "_non_persistent_buffers_set", "_state_dict_hooks", "_state_dict_pre_hooks",
})  # fmt: skip
# Compilers' objects hold caches, which change without changing what a call does.
_HANDLE_MODULES = (
    "torch._dynamo",
    "torch._inductor",
    "torch._ops",
    "torch._library",
    "torch.cuda",
    "triton.",
)


def is_model(value: object) -> bool:
    return isinstance(value, torch.nn.Module)


def forward_of(model: Any) -> Callable[..., Any]:
    forward: Callable[..., Any] = getattr(model, "_orig_mod", model).forward
    return forward


def is_handle(value: object) -> bool:
    kind = type(value)
    return kind is torch.Generator or (
        str(kind.__module__).startswith(_HANDLE_MODULES) and not is_model(value)
    )


def is_compiled(value: object) -> bool:
    """Whether a module or function came from `torch.compile`."""
    attributes = getattr(value, "__dict__", {})
    return "_torchdynamo_orig_callable" in attributes or "dynamo_ctx" in attributes
