"""Works out what a kernel reads and writes, from where each of its addresses comes from.

It ignores the order of instructions, and gives directions, never extents. What it cannot follow makes the
kernel opaque.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from infinirt_core.backends.ptx import provenance
from infinirt_core.backends.ptx.provenance import Rule, Terms
from infinirt_core.backends.ptx.syntax import (
    DIRECTIVE,
    LABEL,
    UNPARSED,
    WAIT,
    Address,
    Function,
    Module,
    Operand,
    Statement,
    Variable,
    integer,
    is_literal,
    names_in,
)

# A value's origins are a set of bits: these four, then one for each parameter.
ON_CHIP, CONSTANT, VARIABLE, LOADED, _FIRST_PARAM = 1, 2, 4, 8, 16

# The result of each may point where a source does.
_OFFSETTING: dict[str, Rule] = {
    "sub": provenance.subtract,
    "subc": provenance.subtract,
    "and": provenance.mask,
    "xor": provenance.mask,
    "mad": provenance.multiply_add,
}
_OFFSETTING |= dict.fromkeys(("add", "addc", "or", "cvta", "mapa"), provenance.add)
_CHOOSING = {"mov", "selp", "slct", "min", "max", "cvt"}
# A mask below this leaves nothing of an address, even of one on the chip.
_SMALL_MASK = 1 << 24
_HARMLESS = """
abs activemask bar barrier bfe bfi bfind bmsk bra brev brx clz cnot copysign cos createpolicy div dp2a dp4a
elect ex2 exit fence fma fns getctarank griddepcontrol isspacep ldmatrix lg2 lop3 mad24 madc match mbarrier
membar mma movmatrix mul mul24 neg not popc prefetch prefetchu prmt rcp redux rem ret rsqrt sad set
setmaxnreg setp shf shfl shl shr sin sqrt stmatrix szext tanh tcgen05 testp trap vabsdiff vabsdiff2
vabsdiff4 vadd vadd2 vadd4 vavrg2 vavrg4 vmax vmax2 vmax4 vmin vmin2 vmin4 vote vset vset2 vset4 vshl vshr
vsub vsub2 vsub4 wgmma
"""
_NO_ACCESS = {*_OFFSETTING, *_CHOOSING, *_HARMLESS.split(), LABEL, DIRECTIVE, WAIT}
_ACCESSING = {"ld", "ldu", "st", "atom", "red", "cp", "wmma"}
_TEXTURES = {"tex", "tld4", "txq", "suld", "sust", "sured", "suq", "tensormap"}
_TIMER = re.compile(r"%(clock|globaltimer|pm\d)")
_COMPILERS_CONSTANT = re.compile(
    r"_?\$_?str|__cudart|__unnamed|__const_?\$|__const\.|.*(__PRETTY_FUNCTION__|__func__)"
)
_STATEFUL_CALLS = {"vprintf", "malloc", "free"}
_HARMLESS_CALLS = {"__assertfail"}
# Stands for all the memory in which a thread or a block keeps values.
_ON_CHIP_MEMORY = " on chip"


@dataclass
class Reach:
    """What a kernel touches. The sets hold parameters' indices, and have the meanings of `ParamInfo`.

    `stray` are those, no pointers, that an address is made from. `is_traced` says that every address has a
    known origin.
    """

    reads: set[int] = field(default_factory=set)
    writes: set[int] = field(default_factory=set)
    stores: set[int] = field(default_factory=set)
    escapes: set[int] = field(default_factory=set)
    stray: set[int] = field(default_factory=set)
    opaque: str = ""
    is_traced: bool = True
    is_stateful: bool = False
    changes_state: bool = False


def is_program_variable(variable: Variable) -> bool:
    """Say whether the program declared a variable. The compiler's tables and strings never change."""
    is_static = variable.space in ("global", "const")
    return is_static and (not _COMPILERS_CONSTANT.match(variable.name) or bool(variable.mentions()))


class Analysis:
    """Finds what a kernel reads and writes. `pointers` are the indices of its pointer parameters."""

    def __init__(self, module: Module, kernel: Function, pointers: Collection[int]) -> None:
        self._module, self._kernel = module, kernel
        self._pointers = sum(_FIRST_PARAM << index for index in pointers)
        self._functions = [each for each in module.needs(kernel) if isinstance(each, Function) and each.body]
        # A value's `_bases` are what it may point into, and its `_taints` all that it was computed from.
        self._bases: defaultdict[str, int] = defaultdict(int)
        self._taints: defaultdict[str, int] = defaultdict(int)
        self._definitions: defaultdict[str, list[tuple[Rule, list[str]]]] = defaultdict(list)
        self._base_flows: defaultdict[str, list[str]] = defaultdict(list)
        self._taint_flows: defaultdict[str, list[str]] = defaultdict(list)
        for function in self._functions:
            self._link(function)
        self._spread()
        self._terms = self._count_pointers()
        self.reach = Reach(is_stateful=any(map(is_program_variable, module.variables_of(kernel))))
        for function in self._functions:
            for statement in function.code.statements:
                self._add(function, statement)

    def params_behind(self, address: Address) -> set[int] | None:
        """Return the parameters that an address in the kernel's body may point into, or None if unknown."""
        node = self._node(self._kernel, address.base)
        is_known = self._is_known(node) and not self._bases[node] & LOADED
        return self._params(self._taints[node] & self._pointers) if is_known else None

    def is_on_chip(self, address: Address) -> bool:
        return self._is_on_chip(self._node(self._kernel, address.base))

    # How values flow.

    def _node(self, function: Function, name: str) -> str:
        if not name or is_literal(name):
            return " null" if re.fullmatch("0+|0[xX]0+", name) else " number"
        if name in function.code.registers:
            return f"{function.name} {name}"
        variable = function.code.variables.get(name) or self._module.variables.get(name)
        node = f"{function.name} &{name}"
        if variable is not None and variable.space in ("global", "const"):
            self._bases[node] = VARIABLE if is_program_variable(variable) else CONSTANT
        elif variable is not None or any(param.name == name for param in function.params):
            self._bases[node] = ON_CHIP
        return node

    def _link(self, function: Function) -> None:
        indices = {param.name: index for index, param in enumerate(function.params)}
        slots = {each.name: f"{function.name} {each.name}" for each in (*function.params, *function.results)}
        for statement in function.code.statements:
            if statement.opcode == "call" and (callee := self._module.functions.get(statement.call()[1])):
                results, _, arguments = statement.call()
                pairs = [
                    *zip(results, callee.results, strict=False),
                    *zip(arguments, callee.params, strict=False),
                ]
                slots.update(
                    {actual: f"{callee.name} {formal.name}" for actual, formal in pairs if callee.body}
                )
        for statement in function.code.statements:
            address = next((each for each in statement.operands if isinstance(each, Address)), None)
            if statement.opcode in ("mov", "cvta") and function.is_kernel:
                for index in (indices[name] for name in statement.sources() if name in indices):
                    self._taints[_ON_CHIP_MEMORY] |= _FIRST_PARAM << index
            if address is None or statement.opcode in ("mov", "cvta"):
                self._link_arithmetic(function, statement)
            elif function.is_kernel and statement.opcode == "ld" and address.base in indices:
                self._link_kernel_param(statement, indices[address.base])
            elif statement.opcode in ("ld", "st") and address.base in slots:
                self._link_call_param(function, statement, slots[address.base], address.offset)
            else:
                self._link_memory(function, statement)

    def _define(self, node: str, choices: list[str]) -> None:
        for choice in choices:
            self._definitions[node].append((provenance.copy, [choice]))
            self._base_flows[choice].append(node)

    def _flow(self, sources: list[str], targets: list[str]) -> None:
        for source in sources:
            self._taint_flows[source] += targets

    def _link_arithmetic(self, function: Function, statement: Statement) -> None:
        opcode, results = statement.opcode, statement.results()
        targets = [
            self._node(function, name) for name in results if function.code.registers.get(name) != "pred"
        ]
        if not targets:
            return
        given = statement.operands[1:3] if opcode in ("selp", "slct") else statement.operands[1:]
        self._flow([self._node(function, name) for name in names_in(given)], targets)
        sources = [self._node(function, _name_in(each)) for each in given]
        if any(isinstance(each, list) for each in statement.operands):
            # Halves may come from anywhere.
            is_word = opcode == "mov" and statement.modifiers[-1] in ("b64", "b128") and len(targets) == 1
            for target in targets:
                self._define(target, [" loaded" if is_word else " number"])
        elif opcode == "cvt" and statement.modifiers[-1][1:] != "64":
            self._define(f"{sources[0]} widened", sources[:1])  # Only an address on the chip fits in 32 bits.
            self._define(targets[0], [f"{sources[0]} widened"])
        elif opcode in _CHOOSING:
            self._define(targets[0], sources)
        elif opcode == "and" and any(map(_is_small_mask, given)):
            self._define(targets[0], [" number"])
        elif opcode in _OFFSETTING:
            self._definitions[targets[0]].append((_OFFSETTING[opcode], sources))
            for source in sources[2:] if opcode == "mad" else sources[:1] if "sub" in opcode else sources:
                self._base_flows[source].append(targets[0])
        else:
            rule = provenance.negate if opcode in ("neg", "not") else provenance.scale
            is_wide = function.code.registers.get(results[0], "").endswith("64")
            self._definitions[targets[0]].append((rule, sources) if is_wide else (provenance.scale, []))

    def _link_kernel_param(self, statement: Statement, index: int) -> None:
        param = self._kernel.params[index]
        for name in statement.results():
            node, is_word = self._node(self._kernel, name), statement.modifiers[-1][1:] == "64"
            self._taints[node] |= _FIRST_PARAM << index
            self._define(node, [f" param {index}" if is_word else " number"])
            self._bases[f" param {index}"] = _FIRST_PARAM << index | LOADED * param.is_array

    def _link_call_param(self, function: Function, statement: Statement, slot: str, offset: int) -> None:
        is_load, size = statement.opcode == "ld", int(statement.modifiers[-1][1:]) // 8
        values = statement.operands[0 if is_load else 1]
        for place, name in enumerate(values if isinstance(values, list) else [values]):
            node, word = self._node(function, name), f"{slot}+{(offset + place * size) // 8}"
            target, source = (node, word) if is_load else (word, node)
            self._flow([source], [target])
            self._define(target, [source if size == 8 else " number"])
            if not is_load:  # The callee may take the parameter's address.
                self._flow([node] * self._module_takes_address(slot), [_ON_CHIP_MEMORY])

    def _module_takes_address(self, slot: str) -> bool:
        owner, name = slot.split(" ")
        statements = self._module.functions[owner].code.statements
        return any(each.opcode in ("mov", "cvta") and name in each.sources() for each in statements)

    def _link_memory(self, function: Function, statement: Statement) -> None:
        targets = [self._node(function, name) for name in statement.results()]
        for target in targets:
            self._define(target, [" loaded" if re.search("64|128", statement.modifiers[-1]) else " number"])
        if "global" not in statement.spaces[:1]:
            self._flow([_ON_CHIP_MEMORY], targets)
            self._flow(self._stored(function, statement), [_ON_CHIP_MEMORY])

    def _stored(self, function: Function, statement: Statement) -> list[str]:
        values = [
            each for each in statement.operands[statement.has_result :] if not isinstance(each, Address)
        ]
        is_store = statement.opcode in ("st", "atom", "red", "wmma", "stmatrix")
        return [self._node(function, name) for name in names_in(values) if is_store]

    def _spread(self) -> None:
        self._bases[" loaded"] = LOADED
        for values, flows in ((self._bases, self._base_flows), (self._taints, self._taint_flows)):
            pending = list(values)
            while pending:
                source = pending.pop()
                for target in flows[source]:
                    gained = values[source] & (ON_CHIP if target.endswith(" widened") else -1)
                    if gained & ~values[target]:
                        values[target] |= gained
                        pending.append(target)

    def _count_pointers(self) -> Mapping[str, set[Terms]]:
        """Count the pointers that add up to each value. A null is never dereferenced, so it is left out."""
        only_null = [(provenance.copy, [" null"])]
        nulls = {node for node, each in self._definitions.items() if each == only_null} | {" null"}
        definitions = {}
        for node, each in self._definitions.items():
            if self._is_anchored(node):
                definitions[node] = [
                    (rule, sources)
                    for rule, sources in each
                    if rule is not provenance.copy or sources[0] not in nulls
                ]
            elif not node.endswith(" widened"):
                definitions[node] = each
        return provenance.solve(definitions, self._terms_given)

    def _terms_given(self, node: str) -> Terms:
        if self._is_anchored(node):
            return provenance.POINTER
        return provenance.WORD if self._bases[node] else provenance.NUMBER

    def _is_anchored(self, node: str) -> bool:
        return bool(self._bases[node] & (ON_CHIP | CONSTANT | VARIABLE | self._pointers))

    # What instructions touch.

    def _params(self, bits: int) -> set[int]:
        return {index for index in range(len(self._kernel.params)) if bits & _FIRST_PARAM << index}

    def _is_known(self, node: str) -> bool:
        terms = self._terms.get(node) or {self._terms_given(node)}
        return self._is_anchored(node) and all(each.is_pointer for each in terms)

    def _is_on_chip(self, node: str) -> bool:
        return self._is_known(node) and not self._bases[node] & (
            CONSTANT | VARIABLE | LOADED | self._pointers
        )

    def _give_up(self, reason: str, is_traced: bool = True) -> None:
        self.reach.opaque = self.reach.opaque or reason
        self.reach.is_traced &= is_traced
        self.reach.changes_state |= not is_traced

    def _add(self, function: Function, statement: Statement) -> None:
        opcode, modifiers = statement.opcode, statement.modifiers
        if opcode in _TEXTURES or _TEXTURES.intersection(modifiers[:1]) or "tensor" in modifiers:
            self._give_up("it uses a texture, a surface or a tensor map", False)
        elif opcode == UNPARSED:
            self._give_up(f"its statement `{' '.join(statement.text.split())}` is not understood", False)
        elif opcode == "call":
            self._add_call(function, statement)
        elif opcode == "nanosleep" or any(map(_TIMER.match, statement.sources())):
            self._give_up("it uses a timer")
        elif opcode in _ACCESSING:
            for address, reads, writes in global_accesses(statement):
                self._add_access(function, statement, self._node(function, address.base), reads, writes)
        elif opcode not in _NO_ACCESS:
            self._give_up(f"it runs {statement.name}, whose effects are not known", False)
        if "sys" in modifiers or "mmio" in modifiers:
            self._give_up("it has accesses or fences at the system's scope")
        if opcode != "call" and not self._module.functions.keys().isdisjoint(statement.sources()):
            self.reach.is_stateful = self.reach.changes_state = True  # A function's address is the module's.

    def _add_call(self, function: Function, statement: Statement) -> None:
        results, name, arguments = statement.call()
        callee = self._module.functions.get(name)
        if callee is None:
            self.reach.is_stateful = True
            self._give_up("it makes an indirect call", False)
        elif name in _STATEFUL_CALLS:
            self.reach.is_stateful = self.reach.changes_state = True
            self.reach.reads |= self._params(self._taints[_ON_CHIP_MEMORY] & self._pointers)
        elif not callee.body and name not in _HARMLESS_CALLS:
            self._give_up(f"it calls {name}, whose effects are not known", False)
        elif not function.code.registers.keys().isdisjoint([*results, *arguments]):
            self._give_up(f"it calls {name} with registers as parameters", False)

    def _add_access(
        self, function: Function, statement: Statement, node: str, reads: bool, writes: bool
    ) -> None:
        reach, bases = self.reach, self._bases[node]
        if self._is_on_chip(node):
            return
        touched = self._params(self._taints[node] & self._pointers)
        if not self._is_known(node):
            reach.stray |= self._params(bases & ~self._pointers)
            source = "memory or a struct" if bases & LOADED else "an integer"
            self._give_up(f"it takes an address from {source}", False)
        elif bases & LOADED:  # The word that is added to the pointer may lead to another allocation.
            self._give_up("it takes an offset in bytes from memory or a struct")
            reach.changes_state = True
        elif (
            writes
            and not bases & (ON_CHIP | CONSTANT | VARIABLE)
            and len(self._params(bases & self._pointers)) == 1
        ):
            reach.stores |= self._params(bases & self._pointers)
        if "volatile" in statement.modifiers:
            self._give_up("it has volatile accesses")
        reach.reads |= touched if reads else set()
        reach.writes |= touched if writes else set()
        reach.is_stateful |= writes and bool(bases & CONSTANT)
        reach.changes_state |= writes and bool(bases & (CONSTANT | VARIABLE))
        copied = [_ON_CHIP_MEMORY] * (statement.opcode == "cp")
        for stored in (*self._stored(function, statement), *copied) if writes else ():
            reach.escapes |= self._params(self._taints[stored])
            reach.changes_state |= bool(self._bases[stored] & VARIABLE)
            reach.is_stateful |= bool(self._bases[stored] & CONSTANT)


def _name_in(operand: Operand) -> str:
    return operand.base if isinstance(operand, Address) else operand if isinstance(operand, str) else ""


def _is_small_mask(operand: str) -> bool:
    return is_literal(operand) and 0 <= integer(operand) < _SMALL_MASK


def global_accesses(statement: Statement) -> Iterator[tuple[Address, bool, bool]]:
    """Yield each address that may be in global memory, and whether the statement reads and writes it."""
    addresses = [each for each in statement.operands if isinstance(each, Address)]
    opcode, modifiers, spaces = statement.opcode, statement.modifiers, statement.spaces
    if opcode == "cp":
        if "prefetch" not in modifiers and "arrive" not in modifiers:
            for address, space, is_target in zip(addresses, spaces, (True, False), strict=False):
                if space == "global":
                    yield address, not is_target or "reduce" in modifiers, is_target
    elif opcode in _ACCESSING and addresses and spaces[:1] in ([], ["global"]):
        only_reads, only_writes = (
            opcode in ("ld", "ldu") or "load" in modifiers,
            opcode == "st" or "store" in modifiers,
        )
        yield addresses[0], not only_writes, not only_reads
