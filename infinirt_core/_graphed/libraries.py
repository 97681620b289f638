"""Other libraries' arrays as a graphed function's arguments, state and results."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from infinirt_core._api.stream import Stream
from infinirt_core._api.tensor import TensorView
from infinirt_core._interop.producers import package_of

# These can wrap our memory, and we can tell when they compute on it in a capture.
WATCHED_PACKAGES = ("torch", "cupy")
_READ_NO_ELEMENTS = ("aten::empty", "aten::new_empty", "aten::sym_", "aten::is_pinned")
_HOST_READS = {"tolist", "numpy", "__array__", "__repr__", "__format__"}


class UncapturedWork(BaseException):
    """Another library was about to do work that the capture would not see. The step must not catch this."""


def fingerprint(array: Any) -> object:
    """What changes when an array gets other memory or another layout."""
    if package_of(type(array)) == "torch" and not array.is_sparse:
        return array.data_ptr(), array.shape, array.stride(), array.dtype
    if package_of(type(array)) == "cupy":
        return array.data.ptr, array.shape, array.strides, array.dtype
    return _Identity(array)


class _Identity:
    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        return self.value is other.value


def as_array_of(package: str, tensor: TensorView) -> Any:
    """The tensor as one of that library's, with our pending work ordered before its current stream."""
    return sys.modules[package].from_dlpack(tensor) if package else tensor


@contextmanager
def watching(packages: Collection[str], stream: Stream) -> Iterator[None]:
    """In a capture, keep those libraries' work from running once and then being missed by every replay."""
    with ExitStack() as stack:
        if "torch" in packages:
            for mode in _pytorch_modes():
                stack.enter_context(mode())
        if "cupy" in packages:
            cuda = sys.modules["cupy"].cuda
            wrap = getattr(cuda.Stream, "from_external", lambda ours: cuda.ExternalStream(ours.handle))
            stack.enter_context(wrap(stream))
        yield


@cache
def _pytorch_modes() -> tuple[Any, Any]:
    torch = sys.modules["torch"]

    def dispatch(mode: object, operation: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        is_on_host = any(isinstance(each, torch.Tensor) and each.is_cpu and each.ndim for each in args)
        computes = not (operation.is_view or operation.name().startswith(_READ_NO_ELEMENTS))
        if computes and (is_on_host or not is_captured or "scalar_dense" in operation.name()):
            raise UncapturedWork
        return operation(*args, **(kwargs or {}))

    def call(mode: object, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in _HOST_READS:
            raise UncapturedWork
        return function(*args, **(kwargs or {}))

    dispatch_mode = import_module("torch.utils._python_dispatch").TorchDispatchMode
    # Unless `_should_skip_dynamo` returns False, the mode imports the compiler, which takes seconds.
    return (
        type(
            "WatchOperations",
            (dispatch_mode,),
            {"__torch_dispatch__": dispatch, "_should_skip_dynamo": staticmethod(bool)},
        ),
        type("WatchReads", (torch.overrides.TorchFunctionMode,), {"__torch_function__": call}),
    )
