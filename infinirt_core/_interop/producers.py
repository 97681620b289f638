"""What DLPack does not tell of an array: what really holds its memory, and its owner's current stream."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from infinirt_core.plugin.errors import ArgumentError

LEGACY_STREAM = 1
_packages: dict[type, str] = {}


def package_of(kind: type) -> str:
    """The library that a type of array belongs to."""
    if kind not in _packages:
        packages = [base.__module__.partition(".")[0] for base in kind.__mro__]
        _packages[kind] = next((known for known in ("torch", "cupy") if known in packages), packages[0])
    return _packages[kind]


def library_of(kind: type) -> Callable[[Any], tuple[object, int]] | None:
    """For a type of array, the function that gives what to keep alive, and the stream or zero."""
    return _LIBRARIES.get(package_of(kind))


def _pytorch(tensor: Any) -> tuple[object, int]:
    if tensor.is_neg() or tensor.is_conj():
        raise ArgumentError(
            "this tensor is negated or conjugated lazily, so its memory holds other values; "
            "call resolve_neg() or resolve_conj() first"
        )
    # The capsule holds the tensor, whose storage `tensor.data = ...` swaps for another.
    storage = None if tensor.is_sparse else tensor.untyped_storage()
    if not tensor.is_cuda:
        return storage, 0
    return storage, sys.modules["torch"].cuda.current_stream(tensor.device).cuda_stream or LEGACY_STREAM


def _cupy(array: Any) -> tuple[object, int]:
    stream = sys.modules["cupy"].cuda.get_current_stream(array.device.id)
    return stream, stream.ptr or LEGACY_STREAM


_LIBRARIES = {"torch": _pytorch, "cupy": _cupy}
