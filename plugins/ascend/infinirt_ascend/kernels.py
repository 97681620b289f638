"""Finding and launching kernels, whose arguments older CANN takes only in one packed buffer."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from infinirt_ascend.acl import Acl
from infinirt_core.backends.cudalike import param_of_size
from infinirt_core.plugin import SLOT_BYTES, KernelInfo, ParamInfo
from infinirt_core.plugin.errors import Error

ARRAY_LAUNCH, PACKED_LAUNCH = "aclrtLaunchKernelWithArgsArray", "aclrtLaunchKernelWithHostArgs"
_LEAST_ALIGNMENT = 4


class _Kernel(NamedTuple):
    """`sizes` are its arguments', if they must be packed."""

    module: int
    function: int
    sizes: Sequence[int] | None


class Kernels:
    """A device's kernels. Each lookup gets its own handle, since two may declare one function differently."""

    def __init__(self, acl: Acl) -> None:
        self._acl = acl
        self._handles = itertools.count(1)
        self._known: dict[int, _Kernel] = {}

    def look_up(self, module: int, name: str, declared: Sequence[ParamInfo]) -> KernelInfo:
        acl = self._acl
        function = acl.get_last("aclrtBinaryGetFunction", module, name.encode())
        params = self._params_of(function)
        # The array form refuses a binary that does not describe its parameters.
        is_packed = acl.has(PACKED_LAUNCH) and (params is None or not acl.has(ARRAY_LAUNCH))
        sizes = [each.size for each in params or declared] if is_packed else None
        self._known[handle := next(self._handles)] = _Kernel(module, function, sizes)
        return KernelInfo(handle, params, max_threads=1, max_shared=0)

    def forget(self, module: int) -> None:
        for handle, kernel in self._known.copy().items():
            if kernel.module == module:
                del self._known[handle]

    def launch(self, handle: int, blocks: int, params: int, stream: int) -> None:
        _, function, sizes = self._known[handle]
        if sizes is None:
            self._acl.call(ARRAY_LAUNCH, function, blocks, stream, None, params)
        else:
            packed = _pack(params, sizes)
            self._acl.call(PACKED_LAUNCH, function, blocks, stream, None, packed, len(packed), None, 0)

    def _params_of(self, function: int) -> tuple[ParamInfo, ...] | None:
        try:
            count = self._acl.get_last("aclrtFunctionGetParamCount", function)
        except Error:  # The library or the binary is older than 9.1.
            return None
        sizes = [
            self._acl.get_pair("aclrtFunctionGetParamInfo", function, place)[1] for place in range(count)
        ]
        return tuple(map(param_of_size, sizes))


def _pack(params: int, sizes: Sequence[int]) -> bytes:
    """Lay arguments out as Ascend C's generated launchers do. They end with a pointer, left null here."""
    packed = b""
    for place, size in enumerate(sizes):
        value = ctypes.string_at(ctypes.c_uint64.from_address(params + SLOT_BYTES * place).value, size)
        packed += bytes(-len(packed) % min(max(size, _LEAST_ALIGNMENT), SLOT_BYTES)) + value
    return packed + bytes(-len(packed) % SLOT_BYTES + SLOT_BYTES)
