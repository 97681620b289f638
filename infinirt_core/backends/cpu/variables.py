"""The memory of a module's variables, with their initial values."""

from __future__ import annotations

import ctypes
import mmap
import re
import struct
from collections.abc import Callable

from infinirt_core.backends.cpu.compiler.flatten import function_address
from infinirt_core.backends.ptx.syntax import Variable, integer
from infinirt_core.plugin.errors import OutOfMemoryError

_ADDRESS = re.compile(r"(?:(0[xX]\w+)\()?(?:generic\()?([%$A-Za-z_][\w$]*)\)?\s*(?:\+\s*(\d+))?\)?")
_FLOATS = {"f16": "<e", "f32": "<f", "f64": "<d"}


class Storage:
    """One variable. Pages that are never touched cost nothing."""

    def __init__(self, variable: Variable) -> None:
        self.size = variable.size
        try:
            self._pages = mmap.mmap(-1, max(variable.size, 1), mmap.MAP_PRIVATE)
        except OSError:
            raise OutOfMemoryError(
                f"the host has no room for the {self.size} bytes of {variable.name}"
            ) from None
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))

    def initialize(self, variable: Variable, address_of: Callable[[str], int | None]) -> None:
        items = [each.strip() for each in re.split("[{},]", variable.initializer) if each.strip()]
        data = b"".join(_encode(item, variable.type, address_of) for item in items)[: self.size]
        self._pages[: len(data)] = data


def _encode(item: str, kind: str, address_of: Callable[[str], int | None]) -> bytes:
    size = int(kind[1:]) // 8
    if found := _ADDRESS.fullmatch(item):
        number = (address_of(found[2]) or function_address(found[2])) + int(found[3] or 0)
        if found[1]:  # A mask, which picks one byte of the address.
            number >>= integer(found[1]).bit_length() - 8
    elif kind in _FLOATS and not item.lower().startswith(("0f", "0d", "0x")):
        return struct.pack(_FLOATS[kind], float(item))
    else:
        number = integer(item)
    return (number % (1 << 8 * size)).to_bytes(size, "little")
