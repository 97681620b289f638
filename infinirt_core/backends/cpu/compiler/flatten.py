"""Turns a kernel and its callees into one list of plain statements, with no calls and no guards.

A call is inlined. A recursive function has one copy, and keeps its caller's registers and the place to return
to on a stack in the thread's local memory. Names of variables become numbers or registers.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from infinirt_core.backends.cpu.compiler.flow import Flow
from infinirt_core.backends.ptx.syntax import (
    DIRECTIVE,
    LABEL,
    WAIT,
    Address,
    Function,
    Module,
    Statement,
    Variable,
)
from infinirt_core.plugin.errors import ResourceLimitError

# Special registers of our own: the argument slots, and the start of the thread's local memory.
SLOTS, FRAME = "%slots", "%frame"
STACK_BYTES = 16 << 10
# What cooperative groups keep in shared memory lies below the kernel's own variables.
RESERVED_SHARED = 1024
_MOST_STATEMENTS = 1_000_000
_CARRY, _STACK = "%carry", "%stack"


def function_address(name: str) -> int:
    """A number that stands for a function, and is the same in every unit."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:6], "little") << 4


@dataclass
class _Instance:
    """One copy of a function. `pieces` has a register for each offset and size of each call parameter."""

    function: Function
    suffix: str
    places: dict[str, int] = field(default_factory=dict)
    frame_bytes: int = 0
    statements: list[Statement] = field(default_factory=list)
    pieces: defaultdict[str, dict[tuple[int, int], str]] = field(default_factory=lambda: defaultdict(dict))
    returns: list[str] = field(default_factory=list)


class Flattened:
    """A kernel and the functions that it calls, as one list of statements. Sizes are in bytes.

    `variables` are the module's variables that the kernel uses, by index.
    `shared_mentions` has the statements that named shared variables, and the offsets of those variables.
    """

    def __init__(self, module: Module, kernel: Function) -> None:
        self._module, self._kernel = module, kernel
        self.types: dict[str, str] = {_CARRY: "pred"}
        self.variables: list[str] = []
        self.shared_mentions: dict[Statement, set[int]] = {}
        self.frame_bytes = 0
        self.param_starts = _lay_out_params(kernel)
        self._needs = module.needs(kernel)
        self._shared, self.shared_bytes = _lay_out_shared(self._needs)
        self._count = 0
        self._lines: tuple[tuple[int, int], ...] = ()
        self._mentioned: set[int] = set()
        self._stacked: dict[Function, _Instance] = {}
        self._recursive = self._find_recursive()
        # For each call of a recursive function, the marks at which registers are saved and restored.
        self._spills: list[tuple[Statement, Statement]] = []
        self.statements: list[Statement] = []
        self._out = self.statements
        self._expand(self._instance(kernel))
        self._emit("exit")
        if self._stacked:
            self._add_stack()

    def _callees(self, call: Statement) -> list[Function]:
        results, name, arguments = call.call()
        if name in self._module.functions:
            return [self._module.functions[name]]
        return [
            each
            for each in self._module.addressed
            if each.body and (len(each.results), len(each.params)) == (len(results), len(arguments))
        ]

    def _find_recursive(self) -> set[Function]:
        calls: dict[Function, set[Function]] = {}

        def reached(start: Function) -> list[Function]:
            found = [start]
            for function in found:
                if function not in calls:
                    statements = (each for each in function.code.statements if each.opcode == "call")
                    calls[function] = {callee for each in statements for callee in self._callees(each)}
                found += calls[function].difference(found)
            return found

        return {
            each for each in reached(self._kernel) if any(each in calls[other] for other in reached(each))
        }

    def _instance(self, function: Function) -> _Instance:
        instance = _Instance(function, self._fresh(""))
        statements, params = function.code.statements, {each.name: each for each in function.params}
        addressed = {name for each in statements if each.opcode in ("mov", "cvta") for name in each.sources()}
        own = [each for each in function.code.variables.values() if each.space == "local"]
        own += [each for name, each in params.items() if name in addressed and not function.is_kernel]
        offset = 0 if function in self._recursive else self.frame_bytes
        for variable in own:
            instance.places[variable.name] = offset = -(-offset // variable.alignment) * variable.alignment
            offset += variable.size
        if function in self._recursive:
            instance.frame_bytes = -(-offset // 16) * 16 + 16
        else:
            self.frame_bytes = offset
        for name, kind in function.code.registers.items():
            self.types[name + instance.suffix] = kind
        for statement in statements:
            if (found := self._call_param(instance, statement)) is not None:
                is_formal = found[0] in params
                for _, piece in found[1] if is_formal == (statement.opcode == "ld") else ():
                    self._piece(instance, found[0], piece)
        for name in params.keys() & instance.places.keys():
            step = min(params[name].alignment, 8)
            for start in range(0, params[name].size, step):
                self._piece(instance, name, (start, step))
        return instance

    def _piece(self, instance: _Instance, name: str, piece: tuple[int, int]) -> str:
        if piece not in instance.pieces[name]:
            instance.pieces[name][piece] = self._register(f"b{8 * piece[1]}", instance.suffix)
        return instance.pieces[name][piece]

    def _call_param(self, instance: _Instance, statement: Statement) -> tuple[str, list[Any]] | None:
        """Return the call parameter that a load or store names, and each operand with its offset and size."""
        if statement.opcode not in ("ld", "st") or statement.spaces != ["param"]:
            return None
        values, (name, offset) = statement.operands[:2][:: 1 if statement.opcode == "ld" else -1]
        function, size = instance.function, int(statement.modifiers[-1][1:]) // 8
        if (
            name in function.code.registers
            or name in instance.places
            or (function.is_kernel and name in self.param_starts)
        ):
            return None
        values = values if isinstance(values, list) else [values]
        return name, [
            (value, (offset + place * size, size)) for place, value in enumerate(values) if value != "_"
        ]

    # Writing statements.

    def _fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}#{self._count}"

    def _register(self, kind: str, suffix: str = "") -> str:
        self.types[name := self._fresh("%t") + suffix] = kind
        return name

    def _emit(self, name: str, *operands: Any, guard: str = "", text: str = "") -> Statement:
        opcode, *modifiers = name.split(".")
        self._out.append(Statement(opcode, tuple(modifiers), list(operands), guard, text, self._lines))
        if self._mentioned:
            self.shared_mentions[self._out[-1]], self._mentioned = self._mentioned, set()
        if self._count + len(self._out) > _MOST_STATEMENTS:
            raise ResourceLimitError(
                f"{self._kernel.name} has over {_MOST_STATEMENTS:,} instructions for the CPU"
            )
        return self._out[-1]

    def _compute(self, name: str, kind: str, *operands: Any) -> str:
        self._emit(name, result := self._register(kind), *operands)
        return result

    def _expand(self, instance: _Instance) -> None:
        statements, outer = instance.function.code.statements, self._lines
        for name, start in instance.places.items():
            for (offset, size), register in instance.pieces.get(name, {}).items():
                self._emit(f"st.local.b{8 * size}", Address(self._frame(instance), start + offset), register)
        for place, statement in enumerate(statements):
            self._lines = (*statement.lines, *outer)
            if statement.opcode in (DIRECTIVE, WAIT):
                continue
            guard = self._name(instance, statement.guard) if statement.guard else ""
            if statement.opcode in (LABEL, "bra"):
                self._emit(statement.opcode, statement.operands[0] + instance.suffix, guard=guard)
            elif statement.opcode == "ret":
                self._emit("bra", f"return{instance.suffix}", guard=guard)
            elif guard:
                self._emit("bra", skipped := self._fresh("skip"), guard=f"!{guard}".removeprefix("!!"))
                self._translate(instance, statement, place)
                self._emit(LABEL, skipped)
            else:
                self._translate(instance, statement, place)
        self._emit(LABEL, f"return{instance.suffix}")
        self._lines = outer

    def _translate(self, instance: _Instance, statement: Statement, place: int) -> None:
        opcode, modifiers = statement.opcode, statement.modifiers
        if opcode == "call":
            self._call(instance, statement)
        elif opcode == "brx":
            self._branch_by_index(instance, statement)
        elif (found := self._call_param(instance, statement)) is not None:
            for value, piece in found[1]:
                name, kind = self._name(instance, value), modifiers[-1]
                if opcode == "st":
                    self._emit(f"mov.{kind}", self._piece(instance, found[0], piece), name)
                else:
                    self._emit(f"mov.{kind}", name, self._assemble(instance.pieces[found[0]], piece))
        else:
            operands = [self._operand(instance, each) for each in statement.operands]
            if opcode in ("mov", "cvta") and isinstance(operands[1], Address):
                operands[1] = self._compute("add.u64", "b64", operands[1].base, str(operands[1].offset))
            if opcode in ("addc", "subc", "madc") or "cc" in modifiers:
                operands[0] = [operands[0], _CARRY if "cc" in modifiers else "_"]
                operands.append(_CARRY if opcode.endswith("c") else "0")
                opcode = opcode[:3] + "c"
            if opcode in ("bar", "barrier") and "red" in modifiers:
                self._reducing_barrier(modifiers, operands)
            else:
                self._emit(".".join((opcode, *modifiers)), *operands, text=statement.text)

    def _branch_by_index(self, instance: _Instance, statement: Statement) -> None:
        statements = instance.function.code.statements
        table = next(at for at, each in enumerate(statements) if each.operands == statement.operands[1:])
        for index, label in enumerate(statements[table + 1].operands[0]):
            is_taken = self._compute(
                "setp.eq.u32", "pred", self._name(instance, statement.operands[0]), str(index)
            )
            self._emit("bra", label + instance.suffix, guard=is_taken)

    def _reducing_barrier(self, modifiers: tuple[str, ...], operands: list[Any]) -> None:
        """Each warp adds its count to a tally, and takes it back once all have read the sum."""
        result, *barrier, predicate = operands
        counted = f"!{predicate}".removeprefix("!!") if "and" in modifiers else predicate
        own = self._compute("popc.b32", "b32", self._compute("vote.sync.ballot.b32", "b32", counted, "-1"))
        self._emit("tally", self._register("b32"), barrier[0], own)
        self._emit("bar.sync", *barrier)
        total = self._compute("tally", "b32", barrier[0], "0")
        self._emit("bar.sync", *barrier)
        self._emit("tally", self._register("b32"), barrier[0], self._compute("neg.s32", "b32", own))
        if "popc" in modifiers:
            self._emit("mov.b32", result, total)
        else:
            self._emit("setp.eq.u32" if "and" in modifiers else "setp.ne.u32", result, total, "0")

    # Names.

    def _frame(self, instance: _Instance) -> str:
        return _STACK if instance.function in self._recursive else FRAME

    def _operand(self, instance: _Instance, operand: Any) -> Any:
        if isinstance(operand, Address):
            base, offset = self._locate(instance, operand.base) if operand.base else ("0", 0)
            return Address(base, offset + operand.offset)
        return (
            [self._name(instance, each) for each in operand]
            if isinstance(operand, list)
            else self._name(instance, operand)
        )

    def _name(self, instance: _Instance, name: str) -> str:
        base, offset = self._locate(instance, name)
        return self._compute("add.u64", "b64", base, str(offset)) if offset else base

    def _locate(self, instance: _Instance, name: str) -> tuple[str, int]:
        function = instance.function
        if name.lstrip("!") in function.code.registers:
            return name + instance.suffix, 0
        if name in instance.places:
            return self._frame(instance), instance.places[name]
        if function.is_kernel and name in self.param_starts:
            return SLOTS, self.param_starts[name]
        if (variable := function.code.variables.get(name) or self._module.variables.get(name)) is None:
            return str(function_address(name)) if name in self._module.functions else name, 0
        if variable.space == "shared":
            self._mentioned.add(start := self._shared.get(id(variable), self.shared_bytes))
            return str(start), 0
        if name not in self.variables:
            self.variables.append(name)
        return self._compute("variable", "b64", str(self.variables.index(name))), 0

    # Calls.

    def _assemble(self, pieces: dict[tuple[int, int], str], wanted: tuple[int, int]) -> str:
        """Some bytes of a parameter, from the pieces that it was stored in."""
        if wanted in pieces:
            return pieces[wanted]
        whole = "0"
        for (offset, size), register in pieces.items():
            if offset < sum(wanted) and wanted[0] < offset + size:
                word = self._compute(f"cvt.u64.u{8 * size}", "b64", register)
                shift = "shl.b64" if offset > wanted[0] else "shr.u64"
                whole = self._compute(
                    "or.b64",
                    "b64",
                    whole,
                    self._compute(shift, "b64", word, str(8 * abs(offset - wanted[0]))),
                )
        return whole

    def _call(self, caller: _Instance, statement: Statement) -> None:
        _, name, _ = statement.call()
        if name in self._module.functions:
            self._call_directly(caller, statement, self._module.functions[name])
            return
        done = self._fresh("called")
        for callee in self._callees(statement):
            is_other = self._compute(
                "setp.ne.u64", "pred", self._name(caller, name), str(function_address(callee.name))
            )
            self._emit("bra", other := self._fresh("other"), guard=is_other)
            self._call_directly(caller, statement, callee)
            self._emit("bra", done)
            self._emit(LABEL, other)
        self._emit("trap", text="it called an address that is no function's")
        self._emit(LABEL, done)

    def _call_directly(self, caller: _Instance, statement: Statement, function: Function) -> None:
        results, _, arguments = statement.call()
        if not function.body:
            words = [self._assemble(caller.pieces[name], (0, 8)) for name in arguments]
            answer = self._compute(f"service.{function.name}", "b64", *words)
            self._take_results(caller, results, [{(0, 8): answer}])
            return
        is_stacked = function in self._recursive
        if is_stacked and function not in self._stacked:
            self._stacked[function] = self._instance(function)
        callee = self._stacked[function] if is_stacked else self._instance(function)
        # The callee's parameters may be the caller's own, so all are read before any is written.
        moves = [
            (
                register,
                self._compute(
                    f"mov.b{8 * piece[1]}", f"b{8 * piece[1]}", self._assemble(caller.pieces[actual], piece)
                ),
            )
            for actual, formal in zip(arguments, function.params, strict=True)
            for piece, register in callee.pieces[formal.name].items()
        ]
        saving = self._emit("nothing")
        for register, value in moves:
            self._emit(f"mov.{self.types[register]}", register, value)
        if is_stacked:
            self._emit("push", str(len(callee.returns)), str(callee.frame_bytes))
            callee.returns.append(self._fresh("back"))
            self._emit("bra", f"enter{callee.suffix}")
            self._emit(LABEL, callee.returns[-1])
        else:
            self._expand(callee)
        answers = [
            {
                piece: self._compute(f"mov.{self.types[name]}", self.types[name], name)
                for piece, name in callee.pieces[each.name].items()
            }
            for each in function.results
        ]
        if is_stacked:
            self._spills.append((saving, self._emit("nothing")))
        self._take_results(caller, results, answers)

    def _take_results(
        self, caller: _Instance, results: list[str], answers: list[dict[tuple[int, int], str]]
    ) -> None:
        for name, pieces in zip(results, answers, strict=False):
            for piece in list(caller.pieces[name]) or list(pieces):
                self._emit(
                    f"mov.b{8 * piece[1]}", self._piece(caller, name, piece), self._assemble(pieces, piece)
                )

    def _add_stack(self) -> None:
        """Write the recursive functions, and the saving of registers around their calls."""
        main, done = self.statements, 0
        while done < len(self._stacked):
            instance, done = list(self._stacked.values())[done], done + 1
            self._out = instance.statements
            self._emit(LABEL, f"enter{instance.suffix}")
            self._expand(instance)
        bottom = -(-self.frame_bytes // 16) * 16
        self.frame_bytes, self.types[_STACK] = bottom + STACK_BYTES, "b64"
        self._out = self.statements = []
        self._emit("add.u64", _STACK, FRAME, str(self.frame_bytes))
        self._add_calls(main, {}, bottom)
        for instance in self._stacked.values():
            self._add_calls(instance.statements, self._live_across(instance), bottom)
            site = self._compute("ld.local.u32", "b32", Address(_STACK, instance.frame_bytes - 16))
            self._emit("add.u64", _STACK, _STACK, str(instance.frame_bytes))
            for number, label in enumerate(instance.returns):
                self._emit("bra", label, guard=self._compute("setp.eq.u32", "pred", site, str(number)))
            self._emit("exit")

    def _live_across(self, instance: _Instance) -> dict[Statement, list[str]]:
        """Map the marks around each call in a recursive function to the registers that outlive the call."""
        results = [name for each in instance.function.results for name in instance.pieces[each.name].values()]
        body = [
            each
            for each in instance.statements
            if each.opcode != "bra" or not each.operands[0].startswith("enter")
        ]
        flow = Flow([*body, Statement("st", (), [Address("0", 0), results]), Statement("exit")], self.types)
        saved = {}
        for before, after in self._spills:
            if after in body:
                between = body[body.index(before) : body.index(after)]
                answers = between[max(at for at, each in enumerate(between) if each.opcode == LABEL) :]
                saved[before] = saved[after] = sorted(
                    flow.live_after(after).difference(*(each.results() for each in answers))
                )
        return saved

    def _add_calls(self, statements: list[Statement], saved: dict[Statement, list[str]], bottom: int) -> None:
        restoring = {after for _, after in self._spills}
        for statement in statements:
            self._lines = statement.lines
            if statement.opcode == "push":
                self._reserve(int(statement.operands[1]), bottom)
                self._emit(
                    "st.local.u32", Address(_STACK, int(statement.operands[1]) - 16), statement.operands[0]
                )
            elif statement in saved:
                size = -(-len(saved[statement]) // 2) * 16
                if statement not in restoring:
                    self._reserve(size, bottom)
                for place, name in enumerate(saved[statement]):
                    self._move_saved(name, Address(_STACK, 8 * place), statement in restoring)
                if statement in restoring:
                    self._emit("add.u64", _STACK, _STACK, str(size))
            else:
                self._out.append(statement)

    def _reserve(self, size: int, bottom: int) -> None:
        self._emit("sub.u64", _STACK, _STACK, str(size))
        limit = self._compute("add.u64", "b64", FRAME, str(bottom))
        self._emit(
            "bra", fits := self._fresh("fits"), guard=self._compute("setp.ge.u64", "pred", _STACK, limit)
        )
        self._emit("trap", text=f"its calls need more than the {STACK_BYTES} bytes of a thread's stack")
        self._emit(LABEL, fits)

    def _move_saved(self, name: str, place: Address, is_restoring: bool) -> None:
        kind = self.types[name]
        if is_restoring and kind == "pred":
            self._emit("setp.ne.u32", name, self._compute("ld.local.u32", "b32", place), "0")
        elif is_restoring:
            self._emit(f"ld.local.{kind}", name, place)
        elif kind == "pred":
            self._emit("st.local.u32", place, self._compute("selp.u32", "b32", "1", "0", name))
        else:
            self._emit(f"st.local.{kind}", place, name)


def slot_count(kernel: Function) -> int:
    return len(kernel.params) + sum(-(-each.size // 8) for each in kernel.params if each.size > 8)


def _lay_out_params(kernel: Function) -> dict[str, int]:
    """Each parameter's offset in the slots, as `KernelOp` describes them."""
    starts, tail = {}, 8 * len(kernel.params)
    for index, param in enumerate(kernel.params):
        starts[param.name] = 8 * index if param.size <= 8 else tail
        tail += 0 if param.size <= 8 else -(-param.size // 8) * 8
    return starts


def _lay_out_shared(needs: list[Variable | Function]) -> tuple[dict[int, int], int]:
    """The offset of each static variable, by its identity, and that of dynamic shared memory."""
    functions = [each for each in needs if isinstance(each, Function)]
    variables = [*needs, *(variable for each in functions for variable in each.code.variables.values())]
    is_reserved = any(
        "%reserved_smem" in each.text for function in functions for each in function.code.statements
    )
    places, offset = {}, RESERVED_SHARED if is_reserved else 0
    for variable in variables:
        if isinstance(variable, Variable) and variable.space == "shared" and not variable.is_extern:
            # A large array starts on a cache line, as a warp's vectors then do.
            alignment = max(variable.alignment, 64 if variable.size >= 128 else 1)
            places[id(variable)] = offset = -(-offset // alignment) * alignment
            offset += variable.size
    has_dynamic = any(
        isinstance(each, Variable) and each.space == "shared" and each.is_extern for each in variables
    )
    return places, -(-offset // 128) * 128 if has_dynamic else offset
