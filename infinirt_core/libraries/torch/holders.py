# cython: annotation_typing=False, binding=True
"""Takes a tensor for a kernel's launch with the fewest calls of PyTorch's, since each costs 50 to 100 ns."""

from __future__ import annotations

import torch

from infinirt_core.libraries.torch.arrays import hides_from_autograd, watches
from infinirt_core.libraries.torch.compat import raw_stream
from infinirt_core.libraries.torch.storages import Tensor

_is_neg, _storage_of = torch.Tensor.is_neg, torch.Tensor.untyped_storage
_nbytes_of = torch.UntypedStorage.nbytes


def plain_holder(tensor: Tensor, index: int | None, stream: int) -> object:
    """The tensor's storage, or None if the tensor needs `lend` to order it, note it or refuse it."""
    if index is not None and raw_stream(index) != stream:
        return None
    if _is_neg(tensor) or watches.active or (tensor.requires_grad and hides_from_autograd(tensor)):
        return None
    storage = _storage_of(tensor)
    return storage if _nbytes_of(storage) else None
