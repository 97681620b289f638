"""CuPy's hooks."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import cupy

from infinirt_core.libraries.cupy import arrays
from infinirt_core.plugin import LEGACY_STREAM, hookimpl
from infinirt_core.plugin.arrays import Backend, Following, GraphDevice

interface_version = (1, 2)

memory_of = hookimpl(arrays.memory_of)
describe_array = hookimpl(arrays.describe_array)
new_array = hookimpl(arrays.new_array)
view_array = hookimpl(arrays.view_array)

_LAYOUT = (
    "shape strides dtype ndim size itemsize nbytes device data flags T mT real imag flat cstruct "
    "_shape _strides _c_contiguous _f_contiguous _index_32_bits __cuda_array_interface__"
)
# These compile kernels, or keep cuFFT's plans.
_MACHINERY = {
    "cupy.cuda.compiler": "_compile_module_with_cache",
    "cupy._environment": "_get_include_dir_from_conda_or_wheel get_cuda_path",
    "cupy.fft._fft": "_exec_fft _exec_fftn _get_cufft_plan_nd",
}


@hookimpl
def array_type() -> type:
    return cupy.ndarray  # type: ignore[no-any-return]


@hookimpl
def lend(array: Any) -> tuple[Any, object, int]:
    stream = cupy.cuda.get_current_stream(array.device.id)
    return array, stream, stream.ptr or LEGACY_STREAM


@hookimpl
def from_tensor(tensor: Any) -> Any:
    return cupy.from_dlpack(tensor)


@hookimpl
def use_stream(stream: Any) -> AbstractContextManager[object]:
    return arrays.stream_with(stream.handle)  # type: ignore[no-any-return]


@hookimpl
def following() -> Following:
    getters = cupy.cuda.runtime.getDevice, cupy.cuda.runtime.runtimeGetVersion
    return Following(
        layout=frozenset(_LAYOUT.split()),
        getters={each: each for each in getters},
        unwatched=[(module, name) for module, names in _MACHINERY.items() for name in names.split()],
    )


@hookimpl
def fingerprint(value: Any) -> Any:
    return arrays.layout_of if isinstance(value, cupy.ndarray) else None


@hookimpl
def settings() -> Hashable:
    try:
        stream = cupy.cuda.get_current_stream()
    except cupy.cuda.runtime.CUDARuntimeError:  # There is no GPU.
        return ()
    return None if stream.ptr and stream.is_capturing() else cupy.cuda.runtime.getDevice()


@hookimpl
def graph_device(function: object, arrays: Any, open_backend: Callable[[int, int], Backend]) -> GraphDevice:
    from infinirt_core.libraries.cupy.gpu import gpu_for  # Programs that only lend arrays need none of it.

    return gpu_for(arrays, open_backend)
