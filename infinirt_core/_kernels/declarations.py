"""A kernel's parameters: what the user declares, what the code says, and what each therefore takes."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from infinirt_core._engine.dtype import KNOWN_DTYPES, DataType, as_dtype
from infinirt_core._engine.work import READ, WRITE
from infinirt_core.plugin.errors import ArgumentTypeError
from infinirt_core.plugin.ops import SLOT_BYTES
from infinirt_core.plugin.records import KernelInfo, ParamInfo

if TYPE_CHECKING:
    import numpy as np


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


Declared: TypeAlias = "Access | DataType | np.dtype[Any]"

_UNKNOWN = ParamInfo(SLOT_BYTES)


@dataclass
class Parameter:
    """A kernel's parameter, `declared` by the user unless `is_inferred`. `start` is its first slot."""

    declared: Declared
    info: ParamInfo
    label: str
    is_inferred: bool
    start: int

    @property
    def slot_count(self) -> int:
        return 1 if isinstance(self.declared, Access) else -(-self.declared.itemsize // SLOT_BYTES)

    @property
    def is_unused(self) -> bool:
        return self.is_inferred and self.declared is Access.In and not self.info.reads

    @property
    def may_be_integer(self) -> bool:
        """Whether it takes any int, since the code does not show that it is a pointer."""
        return self.declared is Access.Ptr or (self.is_inferred and "integer" in self.info.kinds)

    @property
    def may_hold_address(self) -> bool:
        declared = self.declared
        if isinstance(declared, Access) or (isinstance(declared, DataType) and "int" not in declared):
            return False
        return declared.itemsize >= SLOT_BYTES

    @property
    def pointee(self) -> DataType | None:
        """The type that a tensor must have, where there is one. Bytes stand for anything."""
        info = self.info
        is_free = info.kinds != ("pointer",) or info.lanes > 1 or info.dtype in ("int8", "uint8")
        return None if is_free else KNOWN_DTYPES.get(info.dtype)

    @cached_property
    def key(self) -> tuple[object, ...]:
        """Parameters with one key take the same values in the same way."""
        info = self.info
        return type(self.declared), self.declared, self.is_inferred, self.is_unused, info.type, info.kinds

    def describe(self) -> str:
        spelled = " ".join(filter(None, (self.info.type, self.info.name)))
        if spelled and isinstance(self.declared, Access):
            return f"{spelled}: {self.declared}"
        return spelled if self.info.type else f"{spelled}: {self.declared}".removeprefix(": ")


@cache
def tensor_types(pointee: DataType) -> frozenset[DataType | None]:
    """The types of the regions that a pointer takes. An unsigned integer carries any bits of its size."""
    alike = [each for each in DataType if each.itemsize == pointee.itemsize]
    carriers = [each for each in alike if "uint" in each or "uint" in pointee]
    parts = [KNOWN_DTYPES[f"float{4 * pointee.itemsize}"]] if "complex" in pointee else []
    return frozenset([None, pointee, *carriers, *parts])


def as_declared(value: Any) -> Declared:
    if isinstance(value, Access):
        return value
    is_struct = getattr(value, "kind", None) == "V" and value.name.startswith("void")
    return value if is_struct else as_dtype(value)


def as_info(declared: Declared) -> ParamInfo:
    """A declaration as a plugin sees it. A struct has no kind."""
    if isinstance(declared, Access):
        return ParamInfo(SLOT_BYTES, ("pointer",))
    if not isinstance(declared, DataType) or "complex" in declared:
        return ParamInfo(declared.itemsize, ())
    return ParamInfo(declared.itemsize, ("float" if "float" in declared else "integer",), dtype=str(declared))


def settle(name: str, declared: tuple[Declared, ...], kernel: KernelInfo) -> tuple[Parameter, ...]:
    """Check the declarations against the compiled kernel. Without any, take the code's word."""
    infos = (_UNKNOWN,) * len(declared) if kernel.params is None else kernel.params
    if declared and len(declared) != len(infos):
        raise ArgumentTypeError(f"{name} has {len(infos)} parameters, but {len(declared)} were declared")
    parameters, next_wide = [], len(infos)
    for place, info in enumerate(infos):
        given = declared[place] if declared else _infer(name, place, info, kernel)
        spelled = " ".join(filter(None, (info.type or str(given), info.name)))
        parameter = Parameter(given, info, f"argument {place} ({spelled}) of {name}", not declared, place)
        if declared and info is not _UNKNOWN:
            what = f"parameter {place} ({spelled})" if info.type else f"parameter {place}"
            _check(f"{what} of {name}", given, info)
        if parameter.slot_count > 1:
            parameter.start, next_wide = next_wide, next_wide + parameter.slot_count
        parameters.append(parameter)
    return tuple(parameters)


def _infer(name: str, place: int, info: ParamInfo, kernel: KernelInfo) -> Declared:
    if info.kinds[:1] == ("pointer",) and "float" not in info.kinds:
        if not kernel.is_analysed or kernel.opaque or info.escapes:
            return Access.Ptr
        return Access.In if not info.writes else Access.InOut if info.reads else Access.Out
    if info.dtype and info.lanes == 1:
        return KNOWN_DTYPES[info.dtype]
    likeliest = info.kinds[0] if len(info.kinds) in (1, 2) else ""
    if likeliest == "integer":
        return KNOWN_DTYPES[f"int{8 * info.size}"]
    if likeliest == "float" and info.size > 2:
        return KNOWN_DTYPES[f"float{8 * info.size}"]
    if info.kinds:
        raise ArgumentTypeError(
            f"the image does not tell the type of parameter {place} of {name}, so declare its parameters"
        )
    import numpy as np

    if info.dtype:
        return np.dtype([(axis, info.dtype) for axis in "xyzw"[: info.lanes]])
    return np.dtype(f"V{info.size}")


def _check(what: str, declared: Declared, found: ParamInfo) -> None:
    if isinstance(declared, Access):
        fits = found.size == SLOT_BYTES and "pointer" in found.kinds
    elif declared.itemsize != found.size or not found.kinds:
        fits = declared.itemsize == found.size
    elif not isinstance(declared, DataType):
        fits = len(found.kinds) > 1
    elif "float" in declared or "complex" in declared:
        fits = "float" in found.kinds and found.dtype in ("", declared)
    else:
        fits = "integer" in found.kinds
    if not fits:
        raise ArgumentTypeError(
            f"{what} was declared {declared}, but the kernel takes "
            f"{found.size} bytes there ({' or '.join(found.kinds) or 'a struct'})"
        )
    if declared is Access.In and found.stores:
        raise ArgumentTypeError(f"{what} was declared In, but the kernel writes it; declare it Out or InOut")
