"""Where the elements of a matrix lie in a warp's registers, as on an H100."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from infinirt_core.backends.cpu.compiler.ir import LANES, Value

TYPE_BITS = {"b1": 1, "s4": 4, "u4": 4, "s8": 8, "u8": 8, "e4m3": 8, "e5m2": 8, "f16": 16, "bf16": 16}
TYPE_BITS |= {"tf32": 32, "f32": 32, "s32": 32, "f64": 64}


class Fragment(NamedTuple):
    """The operand "a", "b" or "c" of a product of m by k and k by n elements, which have `bits` each."""

    operand: str
    m: int
    n: int
    k: int
    bits: int

    @classmethod
    def of(cls, modifiers: Sequence[str], operand: str, ptx_type: str) -> Fragment:
        m, n, k = map(int, re.findall(r"\.m(\d+)n(\d+)k(\d+)", ".".join(modifiers))[0])
        return cls(operand, m, n, k, TYPE_BITS[ptx_type])

    @property
    def shape(self) -> tuple[int, int]:
        return {"a": (self.m, self.k), "b": (self.k, self.n), "c": (self.m, self.n)}[self.operand]

    @property
    def word_bits(self) -> int:
        return max(self.bits, 32)

    @property
    def registers(self) -> int:
        return self.shape[0] * self.shape[1] * self.bits // (LANES * self.word_bits)

    def in_words(self) -> Fragment:
        """A factor with one element for each word, whose parts are neighbours along k."""
        return self._replace(k=self.k * self.bits // self.word_bits, bits=self.word_bits)

    def order(self, is_by_row: bool = True) -> list[int]:
        """Return the index in the matrix of each element of the joined registers.

        Registers hold tiles of 8 lines, with 4 lanes to a line. Two tiles side by side make 16 lines.
        """
        (rows, columns), packed = self.shape, self.word_bits // self.bits
        lines_are_columns = self.operand == "b" or (self.operand == "c" and self.n == 32)
        lines, depth = (columns, rows) if lines_are_columns else (rows, columns)
        run = 2 if self.operand == "c" else packed
        abreast = 1 if lines == 8 or (self.operand == "b" and lines == 16) else 2
        indices = []
        for place in range(rows * columns):
            register, lane = divmod(place // packed, LANES)
            tile, step = divmod(register * packed + place % packed, run)
            band, along = divmod(tile // abreast, depth // (4 * run))
            line, position = (
                8 * (band * abreast + tile % abreast) + lane // 4,
                (4 * along + lane % 4) * run + step,
            )
            row, column = (position, line) if lines_are_columns else (line, position)
            indices.append(row * columns + column if is_by_row else column * rows + row)
        return indices

    def to_matrix(self, registers: Sequence[Value], is_by_row: bool = True) -> Value:
        order = self.order(is_by_row)
        joined = registers[0].ir.join(registers).regroup(f"i{self.bits}")
        return joined.pick(sorted(range(len(order)), key=order.__getitem__))

    def from_matrix(self, matrix: Value, is_by_row: bool = True) -> Value:
        """The registers, joined."""
        return matrix.pick(self.order(is_by_row)).regroup(f"i{self.word_bits}")
