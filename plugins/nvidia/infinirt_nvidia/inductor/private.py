"""The private names of PyTorch's compiler that this package uses."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._inductor import config, inductor_prims
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.utils._python_dispatch import _disable_current_modes

__all__ = ["CustomGraphPass", "TritonScheduling", "config", "real_tensors", "stable_topological_sort"]

add_to_each: Any = torch.ops.aten._foreach_add_.Scalar
hold_stream: Any = torch.cuda._sleep
materialise: Any = inductor_prims.force_stride_order


@contextmanager
def real_tensors() -> Iterator[None]:
    """The compiler's passes run in a mode that makes fake ones."""
    with _disable_current_modes():
        yield
