"""Tells a function that computes with another library from one that queues work on our streams."""

from __future__ import annotations

from infinirt_core._graphed.call import Call
from infinirt_core._graphed.trace import Options, state_of
from infinirt_core._interop.libraries import Library
from infinirt_core._interop.producers import package_of
from infinirt_core.plugin.errors import ArgumentTypeError


def computes_with(library: Library, options: Options, call: Call) -> bool:
    """Whether that library's plugin should take the calls. `call` has not been taken apart."""
    function = options.function
    is_model = library.is_model(function) or library.is_model(getattr(function, "__self__", None))
    try:
        call = call.with_args(call.args)
    except ArgumentTypeError:
        return is_model
    arrays = call.leaves.tensors
    if call.leaves.stream is not None or not _are_all_of(library, arrays):
        return False
    if is_model:
        return True
    try:
        state = state_of(options, call, False)
    except ArgumentTypeError:
        return bool(arrays)
    # Our kernels on the library's current stream are part of its work.
    if state.reaches_runtime and "wrap_stream" not in state.names.read:
        return False
    is_used = arrays or state.foreign_arrays or state.models or library.NAME in state.names.read
    return bool(is_used) and _are_all_of(library, state.foreign_arrays)


def _are_all_of(library: Library, arrays: list[object]) -> bool:
    return all(package_of(type(array)) == library.NAME for array in arrays)
