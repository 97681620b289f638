"""Reads the part of MessagePack in which AMD's images describe their kernels."""

from __future__ import annotations

from io import BytesIO
from typing import Any

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
# For each tag that a number follows: what that number is or counts, and its width.
_TAGS = {
    **{0xCC + power: ("unsigned", 1 << power) for power in range(4)},
    **{0xD0 + power: ("signed", 1 << power) for power in range(4)},
    **{0xD9 + power: ("text", 1 << power) for power in range(3)},
    **{0xDC + power: ("list", 2 << power) for power in range(2)},
    **{0xDE + power: ("map", 2 << power) for power in range(2)},
}
# The tags that hold the number themselves, by the first of each run.
_SHORT_TAGS = ((0xA0, "text"), (0x90, "list"), (0x80, "map"), (0, "unsigned"))


def unpack(data: bytes) -> Any:
    """The first value. Data that is cut short, or of another type, raises `ValueError` or `KeyError`."""
    return _value(BytesIO(data))


def _value(stream: BytesIO) -> Any:
    (tag,) = stream.read(1)
    if tag in _CONSTANTS:
        return _CONSTANTS[tag]
    if tag >= 0xE0:
        return tag - 0x100
    if tag < 0xC0:
        kind, number = next((kind, tag - first) for first, kind in _SHORT_TAGS if tag >= first)
    else:
        kind, width = _TAGS[tag]
        number = int.from_bytes(stream.read(width), "big", signed=kind == "signed")
    if kind == "text":
        return stream.read(number).decode()
    if kind == "list":
        return [_value(stream) for _ in range(number)]
    if kind == "map":
        return {_value(stream): _value(stream) for _ in range(number)}
    return number
