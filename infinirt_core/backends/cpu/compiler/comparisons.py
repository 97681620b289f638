"""Instructions that compare, choose and move."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from operator import or_

from infinirt_core.backends.cpu.compiler import floats
from infinirt_core.backends.cpu.compiler.divergence import register_bits
from infinirt_core.backends.cpu.compiler.formats import flush, is_nan
from infinirt_core.backends.cpu.compiler.ir import Value
from infinirt_core.backends.cpu.compiler.warp import Instruction

_ORDERED = ("eq", "ne", "lt", "le", "gt", "ge")
_OF_FLOATS = {**{each: f"o{each}" for each in _ORDERED}, **{f"{each}u": f"u{each}" for each in _ORDERED}}
_OF_FLOATS |= {"num": "ord", "nan": "uno"}
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_ONE = {"f32": 0x3F800000, "f16": 0x3C00, "bf16": 0x3F80}


def _holds(op: Instruction, first: Value, second: Value) -> Value:
    relation = op.modifiers[0]
    if op.type in floats.TYPES:
        first, second = (floats.as_number(each, op.type, op.has("ftz")) for each in (first, second))
        return first.compare(_OF_FLOATS[relation], second)
    sign = "" if relation in ("eq", "ne") else "us"[op.is_signed]
    return first.compare(sign + _UNSIGNED.get(relation, relation), second)


def _combined(op: Instruction, test: Value) -> Value:
    return test.binary(joiner, op.arg(3, "pred")) if (joiner := op.which("and", "or", "xor")) else test


def _set_predicates(op: Instruction) -> list[Value]:
    first, second = op.arg(1), op.arg(2)
    if op.type.endswith("x2"):
        return [
            _combined(op, _holds(op, (first >> shift).resize(16), (second >> shift).resize(16)))
            for shift in (0, 16)
        ]
    test = _holds(op, first, second)
    return [_combined(op, test), *([_combined(op, ~test)] if isinstance(op.operands[0], list) else [])]


def _set(op: Instruction) -> Value:
    target = op.modifiers[-2]
    truth = op.ir.constant(
        "i16" if op.type.endswith("x2") or "16" in target else "i32", _ONE.get(target.removesuffix("x2"), -1)
    )
    return floats.elementwise(
        op.type, lambda *pair: _combined(op, _holds(op, *pair)).select(truth, 0), op.arg(1), op.arg(2)
    )


def _choose_by_sign(op: Instruction) -> Value:
    key = flush(op.arg(3)) if op.has("ftz") else op.arg(3)
    return key.compare("oge" if key.is_float else "sge", 0).select(
        op.arg(1, op.modifiers[-2]), op.arg(2, op.modifiers[-2])
    )


def _classify(op: Instruction) -> Value:
    value = op.arg(1)
    size = value.apply("fabs")
    is_finite, is_subnormal = size.compare("olt", float("inf")), flush(value).compare("one", value)
    return {
        "finite": is_finite,
        "infinite": size.compare("oeq", float("inf")),
        "number": ~is_nan(value),
        "notanumber": is_nan(value),
        "normal": is_finite & ~is_subnormal,
        "subnormal": is_subnormal,
    }[op.modifiers[0]]


def _move(op: Instruction) -> Value | list[Value]:
    targets, sources = op.operands
    if isinstance(targets, list) and isinstance(sources, list):
        return list(map(op.read, sources))
    bits = register_bits(op.type)
    if isinstance(sources, list):
        size = bits // len(sources)
        parts = map(partial(op.read, ptx_type=f"b{size}"), sources)
        return reduce(or_, [part.resize(bits) << size * place for place, part in enumerate(parts)])
    if isinstance(targets, list):
        size = bits // len(targets)
        return [(op.arg(1).as_int() >> size * place).resize(size) for place in range(len(targets))]
    return op.arg(1)


HANDLERS: dict[str, Callable[[Instruction], Value | list[Value]]] = {
    "setp": _set_predicates,
    "set": _set,
    "selp": lambda op: op.arg(3, "pred").select(op.arg(1), op.arg(2)),
    "slct": _choose_by_sign,
    "testp": _classify,
    "copysign": lambda op: op.arg(2).apply("copysign", op.arg(1)),
    "mov": _move,
}
