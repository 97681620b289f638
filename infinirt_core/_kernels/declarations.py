"""What a kernel's parameters can be declared as, and the less common scalar conversions."""

from __future__ import annotations

import math
import struct
from enum import Enum
from typing import Any

from infinirt_core._engine.dtype import DataType
from infinirt_core._engine.work import READ, WRITE
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError
from infinirt_core.plugin.records import ParamInfo


class Access(Enum):
    """How a kernel uses a pointer.

    `In`, `Out` and `InOut` promise that it touches only the view passed, in that way. `Ptr` promises nothing.
    """

    In = READ
    Out = WRITE
    InOut = READ | WRITE
    Ptr = 4

    def __str__(self) -> str:
        return self.name


_FORMATS = {DataType.FLOAT16: "<e", DataType.FLOAT32: "<f", DataType.FLOAT64: "<d"}


def integer_range(dtype: DataType) -> tuple[int, int]:
    bits = 1 if dtype is DataType.BOOL else 8 * dtype.itemsize
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if dtype.startswith("int") else (0, (1 << bits) - 1)


def pack_scalar(value: Any, dtype: Access | DataType, what: str) -> int:
    """Return the bits of a scalar, as an unsigned slot."""
    assert isinstance(dtype, DataType)
    is_float = "float" in dtype
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    if not isinstance(value, (int, float) if is_float else int):
        expected = "a number" if is_float else "an integer"
        raise ArgumentTypeError(f"{what} must be {expected}, not {type(value).__name__}")
    try:
        return _float_bits(float(value), dtype) if is_float else _integer_bits(int(value), dtype)
    except OverflowError:
        raise ArgumentError(f"{what} is out of range: {value} does not fit {dtype}") from None


def _integer_bits(value: int, dtype: DataType) -> int:
    lowest, highest = integer_range(dtype)
    if not lowest <= value <= highest:
        raise OverflowError
    return value % (1 << 64)


def _float_bits(value: float, dtype: DataType) -> int:
    if dtype in _FORMATS:
        return int.from_bytes(struct.pack(_FORMATS[dtype], value), "little")
    struct.pack("<f", value)
    rounded = dtype.dtype.type(value)
    if math.isinf(rounded) and math.isfinite(value):
        raise OverflowError
    return int.from_bytes(rounded.tobytes(), "little")


def check_declaration(
    name: str, declared: tuple[Access | DataType, ...], compiled: tuple[ParamInfo, ...]
) -> None:
    """Raise if the declared parameters differ from the compiled kernel's."""
    if len(declared) != len(compiled):
        raise ArgumentTypeError(f"{name} has {len(compiled)} parameters, but {len(declared)} were declared")
    for place, (param, found) in enumerate(zip(declared, compiled, strict=True)):
        if isinstance(param, Access):
            kind, size = "pointer", 8
        else:
            kind, size = "float" if "float" in param else "integer", param.itemsize
        if size != found.size or kind not in found.kinds:
            raise ArgumentTypeError(
                f"parameter {place} of {name} was declared {param}, but the kernel takes "
                f"{found.size} bytes there ({' or '.join(found.kinds) or 'a struct'})"
            )
