"""Element types."""

from __future__ import annotations

from enum import Enum
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeAlias, Union

from infinirt_core.plugin.errors import ArgumentTypeError

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt

DTypeLike: TypeAlias = Union["DataType", "npt.DTypeLike"]


class DataType(str, Enum):
    """An element type. It equals its NumPy name."""

    _value_: str
    itemsize: int

    INT8 = "int8", 1
    INT16 = "int16", 2
    INT32 = "int32", 4
    INT64 = "int64", 8
    UINT8 = "uint8", 1
    UINT16 = "uint16", 2
    UINT32 = "uint32", 4
    UINT64 = "uint64", 8
    FLOAT16 = "float16", 2
    BFLOAT16 = "bfloat16", 2
    FLOAT32 = "float32", 4
    FLOAT64 = "float64", 8
    BOOL = "bool", 1
    COMPLEX64 = "complex64", 8
    COMPLEX128 = "complex128", 16
    FLOAT8_E4M3FN = "float8_e4m3fn", 1
    FLOAT8_E5M2 = "float8_e5m2", 1

    def __new__(cls, name: str, itemsize: int = 0) -> DataType:
        member = str.__new__(cls, name)
        member._value_ = name
        member.itemsize = itemsize
        return member

    __hash__ = str.__hash__  # Enum's own is written in Python.

    def __str__(self) -> str:
        return self._value_

    @property
    def is_numpys_own(self) -> bool:
        """Whether NumPy has it without `ml_dtypes`."""
        return not self.startswith(("bfloat", "float8"))

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype."""
        import numpy as np

        if not self.is_numpys_own:
            import_module("ml_dtypes")  # It teaches NumPy the name.
        return np.dtype(self._value_)


KNOWN_DTYPES: dict[object, DataType] = {member.value: member for member in DataType}


def as_dtype(dtype: object) -> DataType:
    """Accept a `DataType`, a dtype of NumPy or PyTorch, a NumPy scalar type, or the name of one."""
    try:
        return KNOWN_DTYPES[dtype]
    except (KeyError, TypeError):
        return _convert(dtype)


def _convert(dtype: Any) -> DataType:
    if isinstance(dtype, str) and dtype.strip().lower() in KNOWN_DTYPES:
        return KNOWN_DTYPES[dtype.strip().lower()]
    if type(dtype).__module__ == "torch":
        return KNOWN_DTYPES.setdefault(dtype, _convert(str(dtype).removeprefix("torch.")))
    import numpy as np

    try:
        converted = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError):
        converted = None
    if converted is None or not converted.isnative or converted.name not in KNOWN_DTYPES:
        raise ArgumentTypeError(f"{dtype!r} is not a supported dtype; use one of {', '.join(DataType)}")
    return KNOWN_DTYPES.setdefault(converted, KNOWN_DTYPES[converted.name])
