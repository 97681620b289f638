"""What each launch of a Triton function does for each argument."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from infinirt_core._engine.param import Param
from infinirt_core._memory.region import Region

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides this.
    from infinirt_core._memory.region import address_of

_Param = cython.declare(object, Param)
_MULTIPLE_OF_16 = cython.declare(cython.int, 128)


def key_of(arguments: tuple[Any, ...], are_constant: tuple[bool, ...]) -> tuple[Any, ...]:
    """All that Triton specialises on: constants, types, and which numbers are 1 or multiples of 16."""
    key: list[Any] = []
    index: cython.Py_ssize_t
    for index in range(len(arguments)):
        _describe(arguments[index], are_constant[index], key)
    return tuple(key)


@cython.cfunc
def _describe(value: Any, is_constant: cython.bint, key: list[Any]) -> cython.int:
    kind = type(value)
    key.append(kind)
    if isinstance(value, tuple):
        key.append(len(value))
        for each in value:
            _describe(each, is_constant, key)
    elif is_constant:
        key.append(value)
    elif isinstance(value, Region):
        key.append(cython.cast(Region, value)._dtype)
        key.append(address_of(cython.cast(Region, value)) & 15 == 0)
    elif kind is int:
        bits: cython.int = (value if value >= 0 else ~value).bit_length()
        width: cython.int = 32 if bits < 32 else 63 if bits < 64 else min(bits, 65)  # i32, i64, u64 or none.
        key.append(1 if value == 1 else width if value & 15 else width | _MULTIPLE_OF_16)
    elif kind is not float and kind is not bool and kind is not _Param:
        address = _address_of_array(value)
        key.append(value if address is None else value.dtype)
        key.append(address is None or address & 15 == 0)
    return 0


@cython.cfunc
def _address_of_array(value: Any) -> Any:
    if (data_ptr := getattr(value, "data_ptr", None)) is not None:
        return data_ptr()
    interface = getattr(value, "__array_interface__", None)
    interface = interface or getattr(value, "__cuda_array_interface__", None)
    return None if interface is None else interface["data"][0]


class Pointer:
    """An array as Triton's compiler wants to see it. Our own `data_ptr` would lend the memory out."""

    def __init__(self, dtype: Any, address: int) -> None:
        self.dtype, self._address = dtype, address

    def data_ptr(self) -> int:
        return self._address


def as_pointer(value: Any) -> Any:
    """A `Pointer` for an array. Any other value is returned as it is."""
    if isinstance(value, Region):
        return Pointer(cython.cast(Region, value)._dtype, address_of(cython.cast(Region, value)))
    address = _address_of_array(value)
    return value if address is None else Pointer(value.dtype, address)


def values_of(arguments: tuple[Any, ...], sources: list[Any]) -> list[Any]:
    """What the launch takes. A source has an argument's index, indices within it, and its conversion."""
    values: list[Any] = []
    source: tuple[Any, ...]
    for source in sources:
        index, path, convert = source
        value = arguments[index]
        for step in path:
            value = value[step]
        values.append(value if convert is None or type(value) is _Param else convert(value))
    return values
