"""The bytes of the less common arguments that a kernel takes by value."""

from __future__ import annotations

import math
import struct
from typing import Any

from infinirt_core._engine.dtype import DataType
from infinirt_core._kernels.declarations import Access, Parameter
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError

# The `struct` formats of the real types that it has.
FORMATS = {
    "float16": "<e", "float32": "<f", "float64": "<d", "int8": "<b", "int16": "<h", "int32": "<i",
    "int64": "<q", "uint8": "<B", "uint16": "<H", "uint32": "<I", "uint64": "<Q",
}  # fmt: skip
_COMPLEX_FORMATS = {"complex64": "<ff", "complex128": "<dd"}
# For each of NumPy's scalar types that has been met, the Python type that has all its values.
PLAIN_NUMBERS: dict[type, type] = {}


def integer_range(parameter: Parameter) -> tuple[int, int]:
    dtype = parameter.declared
    if isinstance(dtype, Access):
        return 0 if dtype is Access.Ptr else -(2**63), 2**64 - 1
    bits = 1 if dtype is DataType.BOOL else 8 * dtype.itemsize
    half = 1 << (bits - 1)
    if parameter.is_inferred and not parameter.info.dtype:  # PTX does not tell whether it is signed.
        return -half, 2 * half - 1
    return (-half, half - 1) if str(dtype).startswith("int") else (0, 2 * half - 1)


def pack_value(value: Any, parameter: Parameter) -> bytes:
    dtype, what = parameter.declared, parameter.label
    if not isinstance(dtype, (DataType, Access)):
        return _struct_bytes(value, parameter)
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        kind, value = type(value), value.item()
        if kind.__module__ == "numpy" and kind.__name__.startswith(("bool", "int", "uint", "float")):
            PLAIN_NUMBERS[kind] = type(value)
    kinds: tuple[type, ...] = (int,)
    if isinstance(dtype, DataType) and ("float" in dtype or "complex" in dtype):
        kinds = (int, float) if "float" in dtype else (int, float, complex)
    if not isinstance(value, kinds):
        expected = "a number" if float in kinds else "an integer"
        raise ArgumentTypeError(f"{what} must be {expected}, not {type(value).__name__}")
    try:
        if isinstance(dtype, DataType) and float in kinds:
            return _float_bytes(value, dtype)
        return _integer_bytes(value, parameter)
    except OverflowError:
        raise ArgumentError(f"{what} is out of range: {value} does not fit {dtype}") from None


def _integer_bytes(value: Any, parameter: Parameter) -> bytes:
    lowest, highest = integer_range(parameter)
    if not lowest <= value <= highest:
        raise OverflowError
    return struct.pack("<Q", value % (1 << 64))


def _float_bytes(value: Any, dtype: DataType) -> bytes:
    if dtype in FORMATS:
        return struct.pack(FORMATS[dtype], float(value))
    if dtype in _COMPLEX_FORMATS:
        return struct.pack(_COMPLEX_FORMATS[dtype], float(value.real), float(value.imag))
    struct.pack("<f", float(value))  # This raises for a number beyond float32.
    rounded = dtype.dtype.type(value)
    if math.isfinite(value) and not math.isfinite(rounded):
        raise OverflowError
    return bytes(rounded.tobytes())


def _struct_bytes(value: Any, parameter: Parameter) -> bytes:
    import ctypes

    import numpy as np

    wanted: Any = parameter.declared
    what = parameter.label
    if isinstance(value, (tuple, list)) and wanted.names:
        return _from_members(tuple(value), wanted, what)
    if isinstance(value, (bytes, ctypes.Structure)):
        data = bytes(value)
    elif isinstance(value, (np.void, np.ndarray)) and value.size == 1 and value.dtype.kind == "V":
        if not value.dtype.isnative or (wanted.names and _members(value.dtype) != _members(wanted)):
            raise ArgumentTypeError(f"{what} has the layout {wanted}, and was given {value.dtype}")
        data = value.tobytes()
    else:
        raise ArgumentTypeError(f"{what} must be a NumPy structured scalar, not {type(value).__name__}")
    if len(data) != wanted.itemsize:
        raise ArgumentTypeError(
            f"{what} is a struct of {wanted.itemsize} bytes, and was given {len(data)}; "
            "`np.dtype(fields, align=True)` pads as C does"
        )
    return data


def _from_members(members: tuple[Any, ...], wanted: Any, what: str) -> bytes:
    import numpy as np

    try:
        packed = np.array(members, wanted)
        for name, member in zip(wanted.names, members, strict=True):
            if wanted[name].kind in "iu" and packed[name] != member:
                raise ValueError(f"{name} is an integer")
    except (TypeError, ValueError, OverflowError) as error:
        raise ArgumentError(f"{what} cannot hold {members}: {error}") from None
    return packed.tobytes()


def _members(dtype: Any, offset: int = 0) -> list[tuple[int, str]]:
    """The offset and the type of each number in a struct."""
    if dtype.names:
        return [each for field, at, *_ in dtype.fields.values() for each in _members(field, offset + at)]
    if dtype.subdtype:
        starts = range(offset, offset + dtype.itemsize, dtype.base.itemsize)
        return [each for start in starts for each in _members(dtype.base, start)]
    return [(offset, dtype.name)]
