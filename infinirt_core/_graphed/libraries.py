"""Other libraries' arrays as a graphed function's arguments, state and results."""

from __future__ import annotations

import sys
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from infinirt_core._api.stream import Stream
from infinirt_core._api.tensor import TensorView
from infinirt_core._graphed.guards import Check, Fingerprint
from infinirt_core._graphed.snapshot import same_array
from infinirt_core._interop.libraries import library_named
from infinirt_core._interop.producers import package_of


def is_watched(array: object) -> bool:
    """Whether its library can wrap our memory, and we can tell when that computes on it in a capture."""
    package = package_of(type(array))
    return package == "cupy" or library_named(package) is not None


def check_array(array: Any, host_is_device: bool) -> Check:
    """A check that fails when an array gets other memory or another layout."""
    package = package_of(type(array))
    if package == "cupy":
        return Fingerprint(array, _cupy_layout)
    if (library := library_named(package)) is None:
        return Check(array)
    if (fingerprint := library.fingerprint_of(array, host_is_device)) is not None:
        return Fingerprint(array, fingerprint)
    return same_array(array) or Fingerprint(array, library.layout_of)


def _cupy_layout(array: Any) -> object:
    return array.data.ptr, array.shape, array.strides, array.dtype


def as_array_of(package: str, tensor: TensorView) -> Any:
    """The tensor as one of that library's, with our pending work ordered before its current stream."""
    return sys.modules[package].from_dlpack(tensor) if package else tensor


def on_stream(packages: Collection[str], stream: Stream) -> AbstractContextManager[object]:
    """In a capture, keep CuPy's work from running once and then being missed by every replay."""
    if "cupy" not in packages:
        return nullcontext()
    cuda = sys.modules["cupy"].cuda
    wrap = getattr(cuda.Stream, "from_external", lambda ours: cuda.ExternalStream(ours.handle))
    block: AbstractContextManager[object] = wrap(stream)
    return block
