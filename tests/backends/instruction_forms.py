"""Each form of PTX instruction that the CPU runs, with edge values for it.

`python -m tests.backends.instruction_forms` asks a GPU for its answers, and writes them beside this file.
"""

import hashlib
import itertools
import json
import lzma
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

import infinirt_core as rt

ANSWERS = Path(__file__).with_name("gpu_answers.xz")
CASES = 320
FORMS_IN_A_KERNEL = 24
INTEGERS = [f"{sign}{bits}" for bits in (16, 32, 64) for sign in "su"]
BITS = ["b16", "b32", "b64"]
MODES = ["rn", "rz", "rm", "rp"]
HALVES = ["f16", "f16x2", "bf16", "bf16x2"]


class Form(NamedTuple):
    """`code` computes d from a, b, c and e. An approximation may be off by `relative` and `absolute`."""

    code: str
    result: str
    operands: tuple
    relative: float = 0
    absolute: float = 0
    needs_a_warp: bool = False


def plain(name, result, *operands, **options):
    return Form(f"{name} d, {', '.join('abce'[: len(operands)])};", result, operands, **options)


def alike(name, kind, count, **options):
    return plain(f"{name}.{kind}", kind, *[kind] * count, **options)


def integer_forms():
    for kind in INTEGERS:
        yield from (
            alike(name, kind, 2) for name in ["add", "sub", "mul.lo", "mul.hi", "div", "rem", "min", "max"]
        )
        yield from (alike(name, kind, 3) for name in ("mad.lo", "mad.hi", "sad"))
        yield plain(f"shr.{kind}", kind, kind, "count")
        yield from (
            Form(f"{name}.{kind} d, a, {by};", kind, (kind,)) for name in ("div", "rem") for by in (7, 8)
        )
        if kind[0] == "s":
            yield from (alike(name, kind, 1) for name in ("abs", "neg"))
        if kind[1:] != "64":
            wide = f"{kind[0]}{2 * int(kind[1:])}"
            yield from (
                plain(f"mul.wide.{kind}", wide, kind, kind),
                plain(f"mad.wide.{kind}", wide, kind, kind, wide),
            )
        if kind[1:] != "16":
            yield from (plain(f"bfind{how}.{kind}", "u32", kind) for how in ("", ".shiftamt"))
            yield plain(f"bfe.{kind}", kind, kind, "count", "count")
            for first, second in ("add", "addc"), ("sub", "subc"), ("add", "subc"), ("sub", "addc"):
                chain = f"{first}.cc.{kind} d, a, b; {second}.cc.{kind} d, d, c; {second}.{kind} d, d, a;"
                yield Form(chain, kind, (kind,) * 3)
            yield Form(
                f"mad.lo.cc.{kind} d, a, b, c; madc.hi.cc.{kind} d, a, b, d; addc.{kind} d, d, 0;",
                kind,
                (kind,) * 3,
            )
        if kind[1:] == "32":
            yield from (alike(f"mul24.{half}", kind, 2) for half in ("lo", "hi"))
            yield from (alike(f"mad24.{half}", kind, 3) for half in ("lo", "hi"))
            yield from (plain(f"szext.{how}.{kind}", kind, kind, "count") for how in ("clamp", "wrap"))
            for other in ("s32", "u32"):
                yield from (alike(f"{name}.{other}", kind, 3) for name in ("dp4a", "dp2a.lo", "dp2a.hi"))
    yield from (alike(name, "s32", 2) for name in ("add.sat", "sub.sat", "min.relu", "max.relu"))
    yield alike("mad.hi.sat", "s32", 3)
    yield from (alike(name, kind, 2) for name in ("add", "min", "max") for kind in ("s16x2", "u16x2"))
    yield from (
        plain(f"vabsdiff4.u32.{each}.{each}{how}", "b32", *["b32"] * 3)
        for each in ("s32", "u32")
        for how in ("", ".add")
    )
    for kind in BITS:
        yield from (alike(name, kind, 2) for name in ("and", "or", "xor"))
        yield from (alike("not", kind, 1), alike("cnot", kind, 1), plain(f"shl.{kind}", kind, kind, "count"))
    for kind in BITS[1:]:
        yield from (
            plain(f"popc.{kind}", "u32", kind),
            plain(f"clz.{kind}", "u32", kind),
            alike("brev", kind, 1),
        )
        yield plain(f"bfi.{kind}", kind, kind, kind, "count", "count")
    for how in ("clamp", "wrap"):
        yield plain(f"bmsk.{how}.b32", "b32", "count", "count")
        yield from (plain(f"shf.{side}.{how}.b32", "b32", "b32", "b32", "count") for side in "lr")
    yield from (
        plain(f"prmt.b32{mode}", "b32", *["b32"] * 3)
        for mode in ("", ".f4e", ".b4e", ".rc8", ".ecl", ".ecr", ".rc16")
    )
    yield from (
        Form(f"lop3.b32 d, a, b, c, {table};", "b32", ("b32",) * 3) for table in (0x1E, 0x96, 0xCA, 0xE8)
    )
    yield Form("and.b32 b, b, 31; rem.s32 c, c, 9; fns.b32 d, a, b, c;", "b32", ("b32", "count", "s32"))
    yield Form("{ .reg .b16 l, h; mov.b32 {l, h}, a; mov.b64 d, {h, l, l, h}; }", "b64", ("b32",))


def float_forms():
    for kind, flushes in (("f32", ("", ".ftz")), ("f64", ("",))):
        for ftz in flushes:
            for mode, (name, count) in itertools.product(
                MODES, {"add": 2, "sub": 2, "mul": 2, "div": 2, "fma": 3, "sqrt": 1, "rcp": 1}.items()
            ):
                yield alike(f"{name}.{mode}{ftz}", kind, count)
            yield from (
                alike(name + ftz, kind, count)
                for name, count in {"min": 2, "max": 2, "abs": 1, "neg": 1}.items()
            )
        yield alike("copysign", kind, 2)
        yield from (
            plain(f"testp.{what}.{kind}", "pred", kind)
            for what in ["finite", "infinite", "number", "notanumber", "normal", "subnormal"]
        )
    yield from (
        alike(name, "f32", count)
        for name, count in {"add.rn.sat": 2, "mul.rn.sat": 2, "fma.rn.sat": 3}.items()
    )
    yield from (alike(name + how, "f32", 2) for name in ("min", "max") for how in (".NaN", ".xorsign.abs"))
    yield Form("cvt.sat.f32.f32 d, a; fma.rm.f32 d, d, 0f437C0000, 0f4B400001;", "f32", ("f32",))
    yield Form(
        "{ .reg .f32 s; cvt.sat.f32.f32 s, a; fma.rm.f32 d, s, 0f437C0000, 0f4B400001; }", "f32", ("f32",)
    )
    for kind in HALVES:
        variants = ("", ".ftz", ".sat") if kind[0] == "f" else ("",)
        for how, (name, count) in itertools.product(
            variants, {"add": 2, "sub": 2, "mul": 2, "fma": 3}.items()
        ):
            yield alike(f"{name}.rn{how}", kind, count)
        yield from (
            alike(name, kind, count) for name, count in {"fma.rn.relu": 3, "neg": 1, "abs": 1}.items()
        )
        yield from (alike(name + how, kind, 2) for name in ("min", "max") for how in ("", ".NaN"))


def approximate_forms():
    """Both the GPU and the CPU may be off by what PTX states, so twice that is allowed."""
    for ftz in ("", ".ftz"):
        yield from (
            alike(f"{name}.approx{ftz}", "f32", 1, relative=2**-21)
            for name in ("rcp", "sqrt", "rsqrt", "ex2")
        )
        yield alike(f"lg2.approx{ftz}", "f32", 1, relative=2**-21, absolute=2**-21)
        yield from (
            plain(f"{name}.approx{ftz}.f32", "f32", "angle", absolute=2**-19.5) for name in ("sin", "cos")
        )
        yield from (alike(f"div.{how}{ftz}", "f32", 2, relative=2**-21) for how in ("approx", "full"))
    yield alike("tanh.approx", "f32", 1, relative=2**-10)
    yield alike("rsqrt.approx", "f64", 1, relative=2**-50)
    yield from (alike(f"{name}.approx.ftz", "f64", 1, relative=2**-19) for name in ("rcp", "rsqrt"))
    yield from (alike(name, "f16", 1, relative=2**-9) for name in ("ex2.approx", "tanh.approx"))
    yield from (alike(name, "bf16", 1, relative=2**-6) for name in ("ex2.approx.ftz", "tanh.approx"))


def comparison_forms():
    ordered = ["eq", "ne", "lt", "le", "gt", "ge"]
    unordered = [*ordered, *(f"{each}u" for each in ordered), "num", "nan"]
    for kind in [*INTEGERS, "f32", "f64", "f16", "bf16"]:
        yield from (
            plain(f"setp.{relation}.{kind}", "pred", kind, kind)
            for relation in (ordered if kind in INTEGERS else unordered)
        )
    yield from (plain(f"setp.{relation}.u32", "pred", "u32", "u32") for relation in ("lo", "ls", "hi", "hs"))
    yield from (plain(f"setp.lt.ftz.{kind}", "pred", kind, kind) for kind in ("f32", "f16"))
    for joiner in ("and", "or", "xor"):
        yield Form(f"{{ .reg .pred p; setp.lt.{joiner}.s32 p|d, a, b, !c; }}", "pred", ("s32", "s32", "pred"))
    for kind in ("f16x2", "bf16x2"):
        yield Form(f"{{ .reg .pred p; setp.gt.{kind} p|d, a, b; xor.pred d, d, p; }}", "pred", (kind, kind))
        yield from (plain(f"set.lt.{result}.{kind}", "b32", kind, kind) for result in (kind, "u32"))
    for result, kind in (
        ("u32", "s32"),
        ("f32", "f32"),
        ("s32", "f64"),
        ("f16", "f16"),
        ("u16", "f16"),
        ("bf16", "f32"),
    ):
        yield plain(f"set.ge.{result}.{kind}", result, kind, kind)
    yield from (plain(f"selp.{kind}", kind, kind, kind, "pred") for kind in ("b16", "f32", "s64", "f64"))
    yield from (plain(f"slct.b32.{key}", "b32", "b32", "b32", key) for key in ("s32", "f32"))


def conversion_forms():
    integers, floats = ["s8", "u8", *INTEGERS], ["f16", "bf16", "f32", "f64"]
    for target, source in itertools.permutations(integers, 2):
        yield plain(f"cvt.{target}.{source}", target, source)
        if int(target[1:]) <= int(source[1:]) or source[0] + target[0] == "su":
            yield plain(f"cvt.sat.{target}.{source}", target, source)
    for whole, real, mode in itertools.product(integers, floats, MODES):
        if real != "bf16" or whole[1:] != "8":
            yield from (
                plain(f"cvt.{mode}i.{whole}.{real}", whole, real),
                plain(f"cvt.{mode}.{real}.{whole}", real, whole),
            )
    for real, mode in itertools.product(floats, MODES):
        yield plain(f"cvt.{mode}i.{real}.{real}", real, real)
        yield from (
            plain(f"cvt.{mode}.{real}.{source}", real, source)
            for source in ("f32", "f64")[real == "f32" : 2 * (real != "f64")]
        )
    yield from (
        plain(f"cvt.{target}.{source}", target, source)
        for target in ("f32", "f64")
        for source in floats[: floats.index(target)]
    )
    for name, target, source in (
        *(
            ("cvt.sat", "f32", "f32"),
            ("cvt.ftz", "f32", "f32"),
            ("cvt.ftz", "f64", "f32"),
            ("cvt.rn.ftz", "f32", "f64"),
        ),
        *(
            ("cvt.rn.sat", "f16", "f32"),
            ("cvt.rpi.ftz", "s32", "f32"),
            ("cvt.rn", "bf16", "f16"),
            ("cvt.rn", "f16", "bf16"),
        ),
        *(("cvt.rna", "tf32", "f32"), ("cvt.rn", "tf32", "f32"), ("cvt.rz", "tf32", "f32")),
    ):
        yield plain(f"{name}.{target}.{source}", target, source)
    for target, how in itertools.product(HALVES, ("rz", "rn.relu", "rn.satfinite")):
        yield plain(f"cvt.{how}.{target}.f32", target, *["f32"] * (1 + target.endswith("x2")))
    for pair, relu in itertools.product(("e4m3x2", "e5m2x2"), ("", ".relu")):
        yield plain(f"cvt.rn.satfinite{relu}.{pair}.f32", "b16", "f32", "f32")
        yield plain(f"cvt.rn.satfinite{relu}.{pair}.f16x2", "b16", "f16x2")
        yield plain(f"cvt.rn{relu}.f16x2.{pair}", "b32", "b16")
    yield from (plain(f"cvt.pack.sat.{target}.s32", "b32", "s32", "s32") for target in ("s16", "u16"))
    yield from (
        plain(f"cvt.pack.sat.{target}.s32.b32", "b32", "s32", "s32", "b32") for target in ("s8", "u8")
    )


def atomic_forms():
    """Each thread has a word of its own."""
    operations = [
        *itertools.product(("add",), ("u32", "u64", "f32", "f64")),
        *itertools.product(("add.noftz",), HALVES),
        *itertools.product(("min", "max"), INTEGERS[2:]),
        *itertools.product(("and", "or", "xor", "exch", "cas"), BITS[1:]),
        *(("inc", "u32"), ("dec", "u32"), ("cas", "b16")),
    ]
    for (name, kind), (space, place) in itertools.product(
        operations, (("global", "mine"), ("shared", "slot"))
    ):
        operands, word = (kind,) * (2 + (name == "cas")), register_type(kind)
        update = f"atom.{space}.{name}.{kind} d, [{place}], {', '.join('bc'[: len(operands) - 1])};"
        code = f"st.{space}.{word} [{place}], a; {update} ld.volatile.{space}.{word} d, [{place}];"
        yield Form(code, kind, operands, needs_a_warp=space == "shared")


def warp_forms():
    def form(code, *operands, result="b32"):
        return Form(f"{{ .reg .pred p; .reg .b32 m; {code} }}", result, operands, needs_a_warp=True)

    halves = "mov.u32 m, %laneid; and.b32 m, m, 16; shl.b32 m, 0xffff, m;"
    for mode, width in itertools.product(("up", "down", "bfly", "idx"), (32, 8)):
        control = (32 - width) << 8 | 31 * (mode != "up")
        for lane in ("b", "3", "40"):
            yield form(
                f"shfl.sync.{mode}.b32 d|p, a, {lane}, {control}, -1; @p not.b32 d, d;", "b32", "count"
            )
    for members, before in (("-1", ""), ("m", halves)):
        yield form(f"{before} vote.sync.ballot.b32 d, a, {members};", "pred")
        for name in ("any", "all", "uni"):
            yield form(
                f"{before} setp.lt.u32 p, a, 2; vote.sync.{name}.pred d, !p, {members};",
                "u32",
                "u32",
                result="pred",
            )
        for kind in BITS[1:]:
            yield form(f"{before} match.any.sync.{kind} d, a, {members};", kind, kind)
            yield form(f"{before} match.all.sync.{kind} d|p, a, {members}; @p add.u32 d, d, 5;", kind, kind)
        for name, kind in [
            *itertools.product(("add", "min", "max"), ("s32", "u32")),
            *itertools.product(("and", "or", "xor"), ["b32"]),
        ]:
            yield form(f"{before} redux.sync.{name}.{kind} d, b, {members};", kind, kind)
    yield form("mov.b32 d, 0; @a activemask.b32 d;", "pred")
    yield form("elect.sync d|p, -1; @p add.u32 d, d, 7;", "b32")
    yield from (
        form(f"mov.u32 d, %lanemask_{relation};", "b32") for relation in ("eq", "lt", "le", "gt", "ge")
    )
    yield form("bar.red.popc.u32 d, 0, a;", "pred")
    yield from (
        form(f"setp.ne.u32 p, a, 1; bar.red.{name}.pred d, 0, p;", "u32", "u32", result="pred")
        for name in ("and", "or")
    )


def register_type(kind):
    if kind in ("pred", "f32", "f64"):
        return kind
    is_word = kind in ("count", "angle", "tf32") or kind.endswith("x2")
    return "b32" if is_word else f"b{max(int(kind.lstrip('subf')), 16)}"


def noise(*keys):
    return int.from_bytes(hashlib.sha256(repr(keys).encode()).digest()[:8], "little")


def float_bits(kind, value):
    if kind == "bf16":
        return float_bits("f32", value) >> 16
    with np.errstate(over="ignore"):
        return int.from_bytes(np.array(value, f"f{int(kind[1:]) // 8}").tobytes(), "little")


@cache
def edges(kind):
    """Bit patterns. The first 16 are for all pairs."""
    if kind in ("pred", "count"):
        return (
            [0, 1] * 8
            if kind == "pred"
            else [0, 1, 2, 7, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 257, 2**32 - 1]
        )
    if kind == "angle":
        return [
            float_bits("f32", each)
            for each in (*np.linspace(-np.pi, np.pi, CASES - 4), 0.0, -0.0, np.inf, np.nan)
        ]
    if kind.endswith("x2"):
        return [
            low | high << 16 for low, high in zip(edges(kind[:-2]), itertools.cycle(edges(kind[:-2])[5:16]))
        ]
    bits = int(kind.lstrip("subf"))
    top = 1 << bits - 1
    if "f" not in kind:
        first = [
            0,
            1,
            2,
            3,
            7,
            127,
            128,
            255,
            -1,
            -2,
            -7,
            top,
            top - 1,
            top + 1,
            0x5555555555555555,
            0x1234567890ABCDEF,
        ]
        near = [
            sign * ((1 << power) + step)
            for power in (8, 11, 15, 16, 24, 25, 31, 32, 53, 54, 62)
            for step in (-1, 0, 1, 3)
            for sign in (1, -1)
        ]
        ties = [
            (1 << power) + (1 << power - kept) + step
            for power in (30, 60)
            for kept in (8, 11, 24)
            for step in (-1, 0, 1)
        ]
        return [each % (2 * top) for each in (*first, *near, *ties)]
    one, infinity = float_bits(kind, 1), float_bits(kind, np.inf)
    normal = infinity & -infinity
    first = [
        0,
        top,
        one,
        one + top,
        one + 1,
        one - 1,
        1,
        top + normal - 1,
        normal,
        infinity - 1,
        infinity,
        infinity + top,
    ]
    first += [infinity + normal // 2 + 1, *(float_bits(kind, each) for each in (3, -0.1, 0.5))]
    sizes = [
        1.5,
        2.5,
        0.49999,
        127.5,
        255.5,
        448,
        464,
        465,
        32767.5,
        57344,
        61440,
        65504,
        65520,
        65535.5,
        1e-40,
        3.4028235677973366e38,
        -126.5,
        -140,
    ]
    sizes += [
        2.0**power
        for power in (-150, -149, -134, -127, -25, -24, -17, -16, -10, -9, 7, 8, 15, 16, 31, 32, 63, 64)
    ]
    sizes += [1 + odd * 2.0**-kept for kept in (3, 4, 8, 11, 24) for odd in (1, 3)]
    near = [
        (float_bits(kind, size) + step) % top + sign
        for size in sizes
        for step in (-1, 0, 1)
        for sign in (0, top)
    ]
    return [*first, infinity + 1, 2 * top - 1, *near]


def inputs(operands):
    """One operand takes all its edges, and two each pair of the first. The other cases mix all edges with noise."""

    def value(place, kind, case):
        known, draw = edges(kind), noise(place, kind, case)
        if len(operands) == 1 and case < len(known):
            return known[case]
        if len(operands) > 1 and case < 256:
            return known[(case // 16, case % 16, draw % 16, draw % 16)[place]]
        if kind in ("pred", "count") or draw % 3 == 0:
            return known[draw // 3 % len(known)]
        if "f" in kind and not kind.endswith("x2"):
            return float_bits(kind, (draw >> 12) / 2**48 - 8)
        return draw >> 64 - (8 if kind[1:] == "8" else int(register_type(kind)[1:]))

    return np.array([[value(*each, case) for case in range(CASES)] for each in enumerate(operands)], "uint64")


@cache
def batches():
    """Lists of forms with the same operands, each of which makes one kernel."""
    grouped = defaultdict(list)
    makers = (
        integer_forms,
        float_forms,
        approximate_forms,
        comparison_forms,
        conversion_forms,
        atomic_forms,
        warp_forms,
    )
    for form in dict.fromkeys(form for maker in makers for form in maker()):
        grouped[form.operands, form.needs_a_warp].append(form)
    return [
        forms[start : start + FORMS_IN_A_KERNEL]
        for forms in grouped.values()
        for start in range(0, len(forms), FORMS_IN_A_KERNEL)
    ]


def kernel_text(forms):
    lines = [
        ".version 8.3\n.target sm_90\n.address_size 64",
        ".visible .entry forms(.param .u64 .ptr .align 8 given, .param .u64 .ptr .align 8 taken) {",
        ".reg .b64 from, to, mine, word; .reg .b32 thread, index, slot;",
        "ld.param.u64 from, [given]; ld.param.u64 to, [taken];",
        "mov.u32 thread, %tid.x; mov.u32 index, %ctaid.x; mov.u32 slot, %ntid.x; mad.lo.u32 index, index, slot, thread;",
        "mad.wide.u32 from, index, 8, from; mad.wide.u32 to, index, 8, to;",
        ".shared .align 8 .b8 room[512]; mov.u32 slot, room; mad.lo.u32 slot, thread, 8, slot;",
    ]
    for number, form in enumerate(forms):
        lines.append(f"{{ add.u64 mine, to, {8 * CASES * number}; .reg .{register_type(form.result)} d;")
        for place, (name, kind) in enumerate(zip("abce", map(register_type, form.operands), strict=False)):
            source = f"[from+{8 * CASES * place}]"
            load = (
                f"ld.global.u64 word, {source}; setp.ne.u64 {name}, word, 0;"
                if kind == "pred"
                else f"ld.global.{kind} {name}, {source};"
            )
            lines.append(f".reg .{kind} {name}; {load}")
        result = register_type(form.result)
        store = (
            "selp.u64 word, 1, 0, d; st.global.u64 [mine], word;"
            if result == "pred"
            else f"st.global.{result} [mine], d;"
        )
        lines.append(f"{form.code} {store} }}")
    return "\n".join([*lines, "ret;", "}"])


def run(device, forms, threads):
    """Each form's results, as rows of words."""
    given, taken = device.asarray(inputs(forms[0].operands)), device.zeros((len(forms), CASES), "uint64")
    device.stream().launch(
        device.load(kernel_text(forms)).kernel("forms"), CASES // threads, threads, given, taken
    )
    return taken.numpy()


def name_of(form):
    return f"{form.code} {' '.join(form.operands)}"


@cache
def gpu_answers():
    heading, _, data = lzma.decompress(ANSWERS.read_bytes()).partition(b"\n")
    return dict(zip(json.loads(heading)["forms"], np.frombuffer(data, "<u8").reshape(-1, CASES), strict=True))


if __name__ == "__main__":
    gpu = rt.device("nvidia")
    rows = np.concatenate([run(gpu, forms, 64) for forms in batches()])
    names = [name_of(form) for forms in batches() for form in forms]
    heading = json.dumps({"gpu": gpu.name, "forms": names}).encode()
    Path(sys.argv[1] if sys.argv[1:] else ANSWERS).write_bytes(
        lzma.compress(heading + b"\n" + rows.astype("<u8").tobytes(), preset=9)
    )
