"""Each form of matrix instruction that the CPU runs, with operands of every size and kind.

`python -m tests.backends.matrix_forms` asks a GPU for its answers, and writes their checksums beside this file.
"""

import hashlib
import itertools
import json
import lzma
import re
import sys
import zlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

import infinirt_core as rt

ANSWERS = Path(__file__).with_name("matrix_answers.xz")
OPERAND_BYTES = 4096
# The bits of the exponent and of the fraction. A tf32 fills its word, though its last 13 bits do not count.
FLOATS = {
    "e4m3": (4, 3),
    "e5m2": (5, 2),
    "f16": (5, 10),
    "bf16": (8, 7),
    "tf32": (8, 23),
    "f32": (8, 23),
    "f64": (11, 52),
}


class Form(NamedTuple):
    """A warp runs `code` for each case. It reads three arrays of `kinds` at `from`, and writes at `to`."""

    name: str
    code: str
    kinds: tuple = ("s32",) * 3
    cases: int = 4


def bits_of(kind):
    return 1 + sum(FLOATS[kind]) if kind in FLOATS else int(kind[1:])


def fragment(letter, kind, elements):
    """The registers that hold so many elements for a warp."""
    stem, bits = ("%w", 64) if kind == "f64" else ("%f", 32) if kind == "f32" else ("%r", 32)
    return [f"{stem}{letter}{number}" for number in range(elements * bits_of(kind) // bits // 32)]


def braces(registers):
    return f"{{{', '.join(registers)}}}"


def moved(registers, offset=None):
    """Code that loads registers from `offset` in the operands, or else stores them as the answer."""
    size, lane = (8, "8") if registers[0][1] == "w" else (4, "4")
    return " ".join(
        f"st.global.b{8 * size} [to{lane}+{32 * size * number}], {name};"
        if offset is None
        else f"ld.global.b{8 * size} {name}, [from{lane}+{offset + 32 * size * number}];"
        for number, name in enumerate(registers)
    )


def sizes(shape):
    m, n, k = map(int, re.findall(r"\d+", shape))
    return {"a": (m, k), "b": (k, n), "c": (m, n), "d": (m, n)}


def mma(shape, d, a, b, c, before="", after=""):
    name = f"mma.sync.aligned.{shape}.row.col{before}.{d}.{a}.{b}.{c}{after}"
    parts = [
        fragment(letter, kind, np.prod(sizes(shape)[letter]))
        for letter, kind in zip("dabc", (d, a, b, c), strict=True)
    ]
    loads = " ".join(moved(part, OPERAND_BYTES * place) for place, part in enumerate(parts[1:]))
    code = f"{loads} {name} {', '.join(map(braces, parts))}; {moved(parts[0])}"
    return Form(name, code, (a, b, c), 96 if d in FLOATS else 12)


def mma_forms():
    for shape in ("m16n8k8", "m16n8k16"):
        yield from (mma(shape, total, "f16", "f16", total) for total in ("f32", "f16"))
        yield mma(shape, "f32", "bf16", "bf16", "f32")
    yield from (mma(shape, "f32", "tf32", "tf32", "f32") for shape in ("m16n8k4", "m16n8k8"))
    yield from (mma(shape, *["f64"] * 4) for shape in ("m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16"))
    yield from (mma("m8n8k4", *["f64"] * 4, before=f".{mode}") for mode in ("rz", "rm", "rp"))
    yield mma("m16n8k32", "f32", "e4m3", "e5m2", "f32")
    yield mma("m16n8k32", "f16", "e5m2", "e4m3", "f16")
    for bits, shapes in (8, ("m8n8k16", "m16n8k16", "m16n8k32")), (4, ("m8n8k32", "m16n8k32", "m16n8k64")):
        for shape, (a, b, how) in zip(shapes, ("uu ", "ss ", "us!"), strict=True):
            yield mma(shape, "s32", f"{a}{bits}", f"{b}{bits}", "s32", ".satfinite" * (how == "!"))
    for shape, how in ("m8n8k128", "and"), ("m16n8k128", "xor"), ("m16n8k256", "and"):
        yield mma(shape, "s32", "b1", "b1", "s32", after=f".{how}.popc")


def wmma_access(letter, shape, layout, kind, padding=16):
    """The instruction's name, its code and its registers. `padding` is in bytes, after each row or column."""
    rows, columns = sizes(shape)[letter]
    registers = fragment(letter, kind, 512 if kind == "f16" and letter in "ab" else rows * columns)
    stride = f", {(columns if layout == 'row' else rows) + 8 * padding // bits_of(kind)}" * bool(padding)
    name = f"wmma.{'store' if letter == 'd' else 'load'}.{letter}.sync.aligned.{layout}.{shape}.global.{kind}"
    if letter == "d":
        return name, f"{name} [to], {braces(registers)}{stride};", registers
    return (
        name,
        f"{name} {braces(registers)}, [from+{OPERAND_BYTES * 'abc'.index(letter)}]{stride};",
        registers,
    )


def wmma_forms():
    products = [
        (shape, *kinds)
        for shape in ("m16n16k16", "m32n8k16", "m8n32k16")
        for kinds in (("f16", "f16", "f16"), ("bf16", "f32", "f32"), ("s8", "s32", "s32"))
    ]
    products += [("m16n16k16", "f16", c, d) for c, d in (("f32", "f32"), ("f16", "f32"), ("f32", "f16"))]
    products += [("m16n16k16", "u8", "s32", "s32")]
    products += ("m16n16k8", "tf32", "f32", "f32"), ("m8n8k4", "f64", "f64", "f64")
    products += ("m8n8k32", "s4", "s32", "s32"), ("m8n8k128", "b1", "s32", "s32")
    for shape, kind, c, d in products:
        is_packed = bits_of(kind) < 8
        for layouts in [("row", "col")] if is_packed else [("row", "col"), ("col", "row")]:
            accesses = [
                wmma_access(letter, shape, layout, each, 16 * (layouts[0] == "row"))
                for letter, layout, each in zip("abcd", layouts * 2, (kind, kind, c, d), strict=True)
            ]
            for name, code, registers in accesses[:3]:
                yield Form(f"{name} {layouts[0]}", f"{code} {moved(registers)}")
            name, code, registers = accesses[3]
            yield Form(f"{name} {layouts[0]}", f"{moved(registers, 0)} {code}")
            kinds = f"{d}.{c}" if kind == "f16" else f"{d}.{kind}.{kind}.{c}"
            name = f"wmma.mma{'.xor.popc' * (kind == 'b1')}.sync.aligned.{'.'.join(layouts)}.{shape}.{kinds}"
            name += ".satfinite" * (kind == "u8")
            operands = ", ".join(braces(accesses[place][2]) for place in (3, 0, 1, 2))
            loads = " ".join(each[1] for each in accesses[:3])
            cases = 24 if layouts == ("row", "col") else 4
            yield Form(name, f"{loads} {name} {operands}; {code}", (kind, kind, c), cases)


def movement_forms():
    words = fragment("a", "b32", 128)
    # Each lane names one row of 16 bytes, in a scrambled order.
    rows = "mul.lo.u32 row, lane, 13; and.b32 row, row, 31; mov.u32 own, tile; mad.lo.u32 row, row, 16, own;"
    rows += " mad.lo.u32 own, lane, 16, own; cvt.u64.u32 generic, row; cvta.shared.u64 generic, generic;"
    fill = f"{moved(words, 0)} {rows} st.shared.v4.b32 [own], {braces(words)}; bar.warp.sync -1;"
    for count, how, (space, place) in itertools.product(
        (1, 2, 4), ("", ".trans"), ((".shared", "row"), ("", "generic"))
    ):
        name, part = f"matrix.sync.aligned.m8n8.x{count}{how}{space}.b16", fragment("b", "b32", 32 * count)
        yield Form(f"ld{name}", f"{fill} ld{name} {braces(part)}, [{place}]; {moved(part)}")
        store = f"{moved(part, OPERAND_BYTES)} st{name} [{place}], {braces(part)}; bar.warp.sync -1;"
        yield Form(f"st{name}", f"{fill} {store} ld.shared.v4.b32 {braces(words)}, [own]; {moved(words)}")
    name = "movmatrix.sync.aligned.m8n8.trans.b16"
    yield Form(name, f"{moved(words[:1], 0)} {name} %rd0, %ra0; {moved(['%rd0'])}")


@cache
def forms():
    return list(dict.fromkeys((*mma_forms(), *wmma_forms(), *movement_forms())))


@cache
def batches():
    """Lists of forms with the same operands, each of which makes one kernel."""
    kinds = dict.fromkeys(form.kinds for form in forms())
    return [[form for form in forms() if form.kinds == each] for each in kinds]


def noise(count, *keys):
    return np.frombuffer(hashlib.shake_128(repr(keys).encode()).digest(8 * count), "<u8")


# For a and b, then c: the middle of the exponents, from -1 for the least to 1 for the greatest, and their spread.
RANGES = [
    ((0, 1), (0, 1), (0, 3)),
    ((0, 6), (0, 6), (0, 14)),
    ((-1, 3), (0, 3), (-1, 20)),
    ((0, 999), (0, 999), (0, 999)),
    ((-0.53, 5), (-0.53, 5), (-1, 3)),
    ((0.49, 1), (0.49, 1), (1, 2)),
    ((0, 0), (0, 0), (0, 0)),
    ((-1, 2), (-1, 2), (-1, 0)),
    ((-1, 2), (1, 4), (0, 9)),
    ((-0.6, 6), (-0.6, 6), (-1, 0)),
    ((0, 13), (0, 2), (0, 30)),
]


def operand(kind, place, case):
    """The bytes of one operand. The case's number picks a range, and one of six patterns."""
    pattern = case % 6
    if kind not in FLOATS:
        words = noise(OPERAND_BYTES // 4, kind, place, case).astype("<u4")
        # Some sums start near the ends of the range, to saturate.
        return (words % 4096 + (2**31 - 2048) if place == 2 and pattern == 5 else words).view("u1")
    (exponent_bits, fraction_bits), size = FLOATS[kind], bits_of(kind) // 8
    fraction, draws = noise(2 * OPERAND_BYTES // size, kind, place, case).reshape(2, -1)
    step, sign, luck = ((draws >> shift).astype("u2").astype("i8") for shift in (0, 16, 32))
    (middle, spread), top, ones = (
        RANGES[case % len(RANGES)][place],
        2**exponent_bits - 1,
        2**fraction_bits - 1,
    )
    spread = min(spread, top // 2)
    exponent = np.clip(round(top // 2 * (1 + middle)) + step % (2 * spread + 1) - spread, 0, top - 1)
    fraction = fraction & ones
    if pattern == 2:  # Few values, which cancel.
        fraction, exponent = fraction * (luck % 8 == 0), np.maximum(exponent - exponent % 4 - 1, 0)
    elif pattern == 3:  # Mostly zeros.
        fraction, exponent = fraction * (luck % 4 == 0), exponent * (luck % 4 == 0)
    elif pattern == 4:  # Some infinities, NaNs and zeros.
        exponent = np.where(luck % 48 == 0, top, exponent * (luck % 8 != 1))
        fraction = fraction * (((luck % 48 != 0) & (luck % 8 != 1)) | (luck % 144 == 0))
    elif pattern == 5:  # The largest sums.
        fraction, sign = fraction | ones - (ones >> 7), sign * 0 + case // 6 * (place != 1)
    head = (sign % 2 << exponent_bits | exponent).astype("u8")
    return (head << fraction_bits | fraction).astype(f"<u{size}").view("u1")


@cache
def inputs(kinds, cases):
    return np.array(
        [[operand(kind, place, case) for place, kind in enumerate(kinds)] for case in range(cases)]
    )


def kernel_text(batch):
    """The answers to each form follow those to the last. The forms have the same operands."""
    lines = [
        ".version 8.7\n.target sm_90\n.address_size 64",
        ".visible .entry forms(.param .u64 .ptr .align 16 given, .param .u64 .ptr .align 16 taken) {",
        ".reg .b64 from, from4, from8, to, to4, to8, generic; .reg .b32 lane, block, row, own;",
        *(f".reg .b32 %r{each}<8>; .reg .f32 %f{each}<8>; .reg .f64 %w{each}<8>;" for each in "abcd"),
        ".shared .align 16 .b8 tile[512]; mov.u32 lane, %tid.x; mov.u32 block, %ctaid.x;",
        f"ld.param.u64 from, [given]; mad.wide.u32 from, block, {3 * OPERAND_BYTES}, from;",
        f"ld.param.u64 to, [taken]; mad.wide.u32 to, block, {len(batch) * OPERAND_BYTES}, to;",
        "mad.wide.u32 from4, lane, 4, from; mad.wide.u32 from8, lane, 8, from;",
    ]
    for form in batch:
        lines.append("mad.wide.u32 to4, lane, 4, to; mad.wide.u32 to8, lane, 8, to;")
        lines.append(f"{form.code} bar.warp.sync -1; add.u64 to, to, {OPERAND_BYTES};")
    return "\n".join([*lines, "ret;", "}"])


def run(device, batch):
    """For each form and case, the bytes of its answer."""
    cases = max(form.cases for form in batch)
    given = device.asarray(inputs(batch[0].kinds, cases))
    taken = device.zeros((cases, len(batch), OPERAND_BYTES), "uint8")
    device.stream().launch(device.load(kernel_text(batch)).kernel("forms"), cases, 32, given, taken)
    return taken.numpy().swapaxes(0, 1)


def checksums(form, answers):
    return [zlib.crc32(each.tobytes()) for each in answers[: form.cases]]


@cache
def gpu_answers():
    return json.loads(lzma.decompress(ANSWERS.read_bytes()))["checksums"]


if __name__ == "__main__":
    gpu = rt.device("nvidia")
    found = {form.name: checksums(form, run(gpu, [form])[0]) for form in forms()}
    Path(sys.argv[1] if sys.argv[1:] else ANSWERS).write_bytes(
        lzma.compress(json.dumps({"gpu": gpu.name, "checksums": found}).encode(), preset=9)
    )
