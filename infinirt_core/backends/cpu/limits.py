"""An H100's limits on memory. The CPU keeps them, so that a kernel which runs here fits there."""

from __future__ import annotations

import re

from infinirt_core.backends.ptx.unit import Unit, reading_ptx
from infinirt_core.backends.rtc.names import split_params
from infinirt_core.plugin.errors import CompileError, DeviceError

_STATIC_SHARED, _ALL_SHARED, _CONSTANT, _LOCAL = 48 << 10, 227 << 10, 64 << 10, 512 << 10
_INVALID_VALUE = 1
_DECLARES_CONSTANT = re.compile(r"\.const\s+\.")


@reading_ptx()
def check_unit(unit: Unit) -> None:
    """Raise for what NVIDIA's assembler refuses."""
    for symbol, name in unit.kernels.items():
        if (size := unit.describe(symbol).shared_bytes or 0) > _STATIC_SHARED:
            raise CompileError(
                f"{split_params(name)[0]} uses too much static shared memory: {size} bytes, where a GPU has "
                f"{_STATIC_SHARED}. Declare it `extern __shared__`, and give its size at the launch"
            )
    # Code from the disk cache is parsed only if it must be.
    variables = unit.parsed.variables.values() if _DECLARES_CONSTANT.search(unit.ptx) else ()
    if (size := sum(each.size for each in variables if each.space == "const")) > _CONSTANT:
        raise CompileError(
            f"the module uses too much constant memory: {size} bytes, where a GPU has {_CONSTANT}"
        )


def dynamic_shared(unit: Unit, symbol: str) -> int:
    """The most shared memory that a launch may add to the kernel's own."""
    return _ALL_SHARED - (unit.describe(symbol).shared_bytes or 0)


def check_launch(unit: Unit, symbol: str) -> None:
    """Raise for what NVIDIA's driver refuses only at a launch."""
    if (size := unit.describe(symbol).local_bytes or 0) > _LOCAL:
        raise DeviceError(
            f"{split_params(unit.kernels[symbol])[0]} uses too much local memory: {size} bytes in each "
            f"thread, where a GPU has {_LOCAL}",
            code=_INVALID_VALUE,
        )
