"""A kernel's parameters, as far as the library that loaded it tells them."""

from __future__ import annotations

import ctypes

from infinirt_core.plugin import SLOT_BYTES, ParamInfo
from infinirt_core.plugin.library import Api

_INVALID_VALUE = 1


def param_of_size(size: int) -> ParamInfo:
    """A parameter of which only the size is known. A wide one is a struct."""
    return ParamInfo(size) if size <= SLOT_BYTES else ParamInfo(size, ())


def asked_params(api: Api, call: str, kernel: int) -> tuple[ParamInfo, ...] | None:
    """Ask through a call like `cuFuncGetParamInfo`. None if the library lacks it, or cannot tell."""
    if not api.has(call):
        return None
    offset, size = ctypes.c_size_t(), ctypes.c_size_t()
    params: list[ParamInfo] = []
    while not (status := api.status(call, kernel, len(params), ctypes.byref(offset), ctypes.byref(size))):
        params.append(param_of_size(size.value))
    if api.has("GetLastError"):
        api.status("GetLastError")  # Or another user of the library would find the last answer there.
    return tuple(params) if status == _INVALID_VALUE else None
