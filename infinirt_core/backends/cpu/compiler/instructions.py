"""Which code each instruction gets, and which instructions the CPU cannot run."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from infinirt_core.backends.cpu.compiler import (
    atomics,
    collectives,
    comparisons,
    conversions,
    floats,
    integers,
    matrices,
    memory,
)
from infinirt_core.backends.cpu.compiler.ir import StackSlot, Value
from infinirt_core.backends.cpu.compiler.memory import Place, space_of
from infinirt_core.backends.cpu.compiler.warp import Instruction
from infinirt_core.backends.cpu.workers.checks import ATOMIC, WRITES
from infinirt_core.backends.ptx.syntax import (
    DIRECTIVE,
    LABEL,
    UNPARSED,
    WAIT,
    Address,
    Function,
    Module,
    Statement,
)

# Where a block's header holds the tallies of its reducing barriers.
TALLIES = 64
SERVICES = {"vprintf", "malloc", "free", "__assertfail"}
_CONTROL = {LABEL, DIRECTIVE, WAIT, "bra", "brx", "call", "ret", "exit"}
_HINTS = (
    "nothing",
    "prefetch",
    "prefetchu",
    "applypriority",
    "griddepcontrol",
    "nanosleep",
    "pmevent",
    "setmaxnreg",
)
_FAMILIES = {
    "textures and surfaces": r"tex|tld4|txq|su(ld|st|red|q)\b",
    "warpgroups' matrix instructions": r"wgmma|tcgen05",
    "this form of matrix instruction": matrices.UNSUPPORTED,
    "clusters": r"barrier\.cluster|mapa|getctarank|clusterlaunchcontrol|(st|red)\.async",
    "bulk copies": r"cp\..*bulk|tensormap",
}
_ASSERT_FAILED = 710


def _lane_by_lane(op: Instruction, function: str, *arguments: Value) -> Value:
    """Call a function of words for each running lane."""
    ir, spilled = op.ir, [op.ir.spill(each) for each in arguments]
    results = StackSlot(ir, "i64", op.warp.lanes)
    results.set(0)
    with ir.each_lane(op.warp.mask) as lane:
        results.item(lane).store(ir.call(function, "i64", 1, *(ir.indexed(each, lane) for each in spilled)))
    return results.get()


def _service(op: Instruction) -> Value:
    op.is_vector = True
    name, arguments = op.modifiers[0], op.args("b64")
    if name != "__assertfail":
        return _lane_by_lane(op, f"infinirt_{name}", *arguments)
    text = arguments[0].lane(op.warp.first_lane(op.warp.mask)).as_kind("ptr")
    op.warp.fail(op.statement, "an assertion failed: ", op.warp.mask, text, _ASSERT_FAILED)
    return arguments[0]


def _trap(op: Instruction) -> None:
    reason = (
        "it trapped" if "trap" in op.statement.text or "brkpt" in op.statement.text else op.statement.text
    )
    op.warp.fail(op.statement, reason, op.warp.mask)


def _memory_barrier(op: Instruction) -> list[Value] | None:
    """An mbarrier, whose word the runtime keeps in a layout of its own."""
    op.is_vector = True
    action = op.which("init", "inval", "arrive", "arrive_drop", "test_wait", "try_wait", "pending_count")
    if action == "inval" or (op.opcode == "cp" and not op.has("noinc")):
        return None
    if action in ("", "pending_count") or op.has("expect_tx"):
        op.refuse()
    place = next(at for at, each in enumerate(op.operands) if isinstance(each, Address))
    word = Place(op, op.operands[place], space_of(op))
    word.check(8, ATOMIC | WRITES)
    address = word.addresses()
    value = op.read([*op.operands[place + 1 :], "1"][0], "b64")
    op.warp.check("synchronize", op.statement, "i64 0")
    if action.endswith("wait"):
        parity = value if op.has("parity") else value >> 63
        return [_lane_by_lane(op, "infinirt_mbarrier_passed", address, parity).resize(1)]
    state = _lane_by_lane(op, f"infinirt_mbarrier_{action}", address, value)
    return [state] if place else None


def _tally(op: Instruction) -> Value:
    """The running lanes agree on its operands, but those are vectors if other lanes may be parked."""
    barrier, count = (each.lane(op.warp.first_lane(op.warp.mask)) for each in op.args("u32"))
    place = op.warp.header.at((barrier & 15) * 4 + TALLIES)
    place.store(total := place.load("i32") + count)
    return total


def _fence(op: Instruction) -> None:
    op.ir.emit('fence syncscope("singlethread") seq_cst' if op.has("cta") else "fence seq_cst")
    op.warp.check("synchronize", op.statement, "i64 0")


_HANDLERS: dict[str, Callable[[Instruction], Value | list[Value] | None]] = {
    **integers.HANDLERS,
    **comparisons.HANDLERS,
    **collectives.HANDLERS,
    **memory.HANDLERS,
    **matrices.HANDLERS,
    **dict.fromkeys(_HINTS, lambda op: None),
    **dict.fromkeys(("atom", "red"), atomics.update),
    **dict.fromkeys(("membar", "fence"), _fence),
    **dict.fromkeys(("trap", "brkpt"), _trap),
    # A warp's lanes are always together, and a block's barrier is its kernel's to write.
    **dict.fromkeys(("bar", "barrier"), lambda op: None),
    "cvt": conversions.convert,
    "createpolicy": lambda op: op.ir.constant("i64", 0),
    "mbarrier": _memory_barrier,
    "service": _service,
    "tally": _tally,
    "variable": lambda op: (
        op.warp.specials["%variables"]().at(16 * int(op.operands[1])).load("i64", note=", !invariant.load !1")
    ),
}


def write_instruction(op: Instruction) -> None:
    if op.opcode in floats.OPCODES and op.type in floats.TYPES:
        op.finish(floats.compute(op))
    else:
        op.finish(_HANDLERS["mbarrier" if op.has("mbarrier") else op.opcode](op))


def refusals(module: Module, kernel: Function) -> Iterator[tuple[Statement | None, str]]:
    """What a kernel uses that the CPU cannot run."""
    if kernel.dimensions("reqnctapercluster") or ".explicitcluster" in kernel.directives:
        yield (
            next((each for each in kernel.code.statements if each.lines), None),
            "clusters (__cluster_dims__)",
        )
    for function in (each for each in module.needs(kernel) if isinstance(each, Function)):
        for statement in function.code.statements:
            name = ".".join(statement.modifiers) if statement.opcode == UNPARSED else statement.name
            if family := next((each for each, pattern in _FAMILIES.items() if re.match(pattern, name)), ""):
                yield statement, f"{family} ({name})"
            elif statement.opcode not in _HANDLERS and statement.opcode not in _CONTROL | floats.OPCODES:
                yield statement, f"`{' '.join(statement.text.split())}`"
            elif statement.opcode == "call":
                callee = module.functions.get(statement.call()[1])
                if callee is not None and not callee.body and callee.name not in SERVICES:
                    yield statement, f"calls of {callee.name}"
