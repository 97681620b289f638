"""Matrix instructions. A kernel may have hundreds, so each form is one function that they call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from infinirt_core.backends.cpu.compiler import products
from infinirt_core.backends.cpu.compiler.formats import in_mode, narrow
from infinirt_core.backends.cpu.compiler.fragments import TYPE_BITS, Fragment
from infinirt_core.backends.cpu.compiler.ir import LANES, Value
from infinirt_core.backends.cpu.compiler.memory import Place, as_list, space_of
from infinirt_core.backends.cpu.compiler.products import MatrixProduct
from infinirt_core.backends.cpu.compiler.warp import Instruction
from infinirt_core.backends.cpu.workers.checks import WRITES

# Sparse and scaled products, Volta's four products in one, and the loads of bytes that came after Hopper.
UNSUPPORTED = r"mma\.(sp|.*(kind::|block_scale|m8n8k4\..*f16))|(ld|st)matrix(?!.*\.m8n8)"
# `ldmatrix` and `stmatrix` move matrices of 8 rows, each of which is 4 lanes' words.
_ROWS, _ROW_WORDS = 8, 4


def _registers(op: Instruction, operand: Sequence[str] | str, bits: int = 32) -> list[Value]:
    return [op.read(name, "f64" if bits == 64 else "b32").as_int().spread() for name in as_list(operand)]


def _split(joined: Value, count: int) -> list[Value]:
    """So many registers. A wmma fragment of float16 repeats its first ones, up to 8."""
    starts = (number * LANES % joined.lanes for number in range(count))
    return [joined.pick(range(start, start + LANES)) for start in starts]


def _call(op: Instruction, write: Callable[..., Value | None], *arguments: Value) -> Value:
    # Only a wmma's loads and stores depend on the layouts.
    words = [each for each in op.modifiers if not (op.has("mma") and each in ("row", "col"))]
    return op.ir.call_outlined(".".join([op.opcode, *words]).replace(":", "_"), write, *arguments)


# Products.


def _multiply(op: Instruction) -> list[Value]:
    types = [each for each in op.modifiers if each in TYPE_BITS]
    d_type, a_type, b_type, c_type = types if len(types) == 4 else (types[0], "f16", "f16", types[1])
    a, b, c, d = map(partial(Fragment.of, op.modifiers), "abcc", (a_type, b_type, c_type, d_type))
    a, b = a.in_words(), b.in_words()
    registers = [
        _registers(op, op.operands[place][: each.registers], each.bits)
        for place, each in enumerate((a, b, c), 1)
    ]
    if [len(each) for each in registers] != [each.registers for each in (a, b, c)]:
        op.refuse()

    def write(*words: Value) -> Value:
        left, right = a.to_matrix(words[: a.registers]), b.to_matrix(words[a.registers : -c.registers])
        start = c.to_matrix(words[-c.registers :])
        # With one accumulator of each width, the sum is float32's.
        product = MatrixProduct(a.m, a.n, a.k, a_type, b_type, c_type if c_type == d_type else "f32")
        if c_type != product.c_type:
            start = products.as_float(start, c_type).as_int()
        result = _compute(op, product, left, right, start)
        return d.from_matrix(result if d_type == product.c_type else narrow(result.as_kind("float"), d_type))

    return _split(_call(op, write, *(word for each in registers for word in each)), d.registers)


def _compute(op: Instruction, product: MatrixProduct, a: Value, b: Value, c: Value) -> Value:
    if product.a_type == "b1":
        return products.of_bits(product, a, b, c, op.which("and", "xor"))
    if product.c_type == "s32":
        return products.of_integers(product, a, b, c, op.has("satfinite"))
    if op.has("satfinite"):
        op.refuse()
    if product.a_type == "f64":
        mode = op.which("rz", "rm", "rp")
        fma = partial(in_mode, "fma", mode) if mode else lambda first, *others: first.apply("fma", *others)
        return products.of_doubles(product, a, b, c, fma)
    if TYPE_BITS[product.a_type] == 8:
        return products.of_float8(product, a, b, c)
    if op.has("rn") and product.c_type == "f32":  # PTX has this modifier only for f64.
        return products.of_floats_rounding_each(product, a, b, c)
    # An H100 rounds halfway through a wmma of tf32.
    depth = 4 if op.opcode == "wmma" and product.a_type == "tf32" else product.depth
    for start in range(0, product.depth, depth):
        left = a.pick([place for place in range(a.lanes) if 0 <= place % product.depth - start < depth])
        right = b.pick(range(start * product.n, (start + depth) * product.n))
        c = products.of_floats(product._replace(depth=depth), left, right, c)
    return c


# Whole matrices in memory.


class _Strided:
    """The matrix that a wmma loads or stores. Its lines, which are rows or columns, lie a stride apart."""

    def __init__(self, op: Instruction, address_at: int) -> None:
        self._op, self._is_by_row = op, op.has("row")
        self._place = Place(op, op.operands[address_at], space_of(op))
        fragment = Fragment.of(op.modifiers, op.which("a", "b") or "c", op.type)
        self._fragment = fragment.in_words() if fragment.bits < 8 else fragment
        self._lines, self._length = self._fragment.shape[:: 1 if self._is_by_row else -1]
        self._line_bytes = self._length * self._fragment.bits // 8
        self._start = self._place.pointer(self._place.offsets(False).lane(0))
        self._stride = (
            op.arg(2, "u32").lane(0).resize(64) * fragment.bits >> 3
            if op.operands[2:]
            else op.ir.constant("i64", self._line_bytes)
        )

    def load(self) -> list[Value]:
        def write(start: Value, stride: Value) -> Value:
            kind = f"i{self._fragment.bits}"
            lines = [start.at(stride * line).load(kind, self._length) for line in range(self._lines)]
            return self._fragment.from_matrix(start.ir.join(lines), self._is_by_row)

        self._check(0)
        return _split(_call(self._op, write, self._start, self._stride), len(self._op.operands[0]))

    def store(self) -> None:
        def write(start: Value, stride: Value, *words: Value) -> None:
            matrix = self._fragment.to_matrix(words, self._is_by_row)
            for line in range(self._lines):
                start.at(stride * line).store(
                    matrix.pick(range(line * self._length, (line + 1) * self._length))
                )

        self._check(WRITES)
        words = _registers(self._op, self._op.operands[1], self._fragment.bits)
        _call(self._op, write, self._start, self._stride, *words)

    def _check(self, flags: int) -> None:
        """The lanes share the matrix in pieces of at most 16 bytes, the alignment that a stride must have."""
        if self._op.warp.checker is None:
            return
        ir, total = self._op.ir, self._lines * self._line_bytes
        size = min(total // LANES, 16)
        for first in range(0, total, LANES * size):
            lines, steps = zip(
                *(divmod(first + lane * size, self._line_bytes) for lane in range(LANES)), strict=True
            )
            addresses = (
                self._start.as_kind("i64") + self._stride * ir.vector("i64", lines) + ir.vector("i64", steps)
            )
            self._place.check(size, flags, addresses=addresses)


def _wmma(op: Instruction) -> list[Value] | None:
    if op.has("store"):
        _Strided(op, 0).store()
        return None
    return _Strided(op, 1).load() if op.has("load") else _multiply(op)


# Matrices of 8 by 8 halves, each of whose rows has its address in one lane.


def _transposed(words: Value) -> Value:
    halves = words.regroup("i16")
    return halves.pick([at - at % 64 + at % 8 * 8 + at // 8 % 8 for at in range(halves.lanes)]).regroup("i32")


def _row_addresses(op: Instruction, address_at: int, flags: int) -> tuple[Value, Value]:
    """A pointer, and each row's offset from it."""
    place, rows = (
        Place(op, op.operands[address_at], space_of(op)),
        _ROWS * len(as_list(op.operands[1 - address_at])),
    )
    place.check(4 * _ROW_WORDS, flags, lanes=op.ir.vector("i1", [lane < rows for lane in range(LANES)]))
    origin, offsets = place.apart()
    return origin, offsets.pick(range(rows))


def _each_row(origin: Value, offsets: Value) -> list[Value]:
    return [origin.at(offsets.lane(row).resize(64, True)) for row in range(offsets.lanes)]


def _load_rows(op: Instruction) -> list[Value]:
    def write(origin: Value, offsets: Value) -> Value:
        words = op.ir.join([each.load("i32", _ROW_WORDS) for each in _each_row(origin, offsets)])
        return _transposed(words) if op.has("trans") else words

    return _split(_call(op, write, *_row_addresses(op, 1, 0)), len(as_list(op.operands[0])))


def _store_rows(op: Instruction) -> None:
    def write(origin: Value, offsets: Value, *registers: Value) -> None:
        words = _transposed(op.ir.join(registers)) if op.has("trans") else op.ir.join(registers)
        for row, pointer in enumerate(_each_row(origin, offsets)):
            pointer.store(words.pick(range(row * _ROW_WORDS, (row + 1) * _ROW_WORDS)))

    _call(op, write, *_row_addresses(op, 0, WRITES), *_registers(op, op.operands[1]))


_FORMS: dict[str, Callable[[Instruction], Value | list[Value] | None]] = {
    "mma": _multiply,
    "wmma": _wmma,
    "ldmatrix": _load_rows,
    "stmatrix": _store_rows,
    "movmatrix": lambda op: _call(op, _transposed, *_registers(op, op.operands[1])),
}


def _with_the_whole_warp(op: Instruction) -> Value | list[Value] | None:
    warp = op.warp
    if warp.mask.literal != 1:
        with op.ir.when(~warp.mask.all(), is_rare=True):
            warp.fail(op.statement, f"only part of a warp runs its {op.opcode}", warp.mask)
    warp.check("synchronize", op.statement, "i64 1")
    return _FORMS[op.opcode](op)


HANDLERS = dict.fromkeys(_FORMS, _with_the_whole_warp)
