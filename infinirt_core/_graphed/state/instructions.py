"""Says what each instruction is about to read and write, from the values on its frame's stack."""

from __future__ import annotations

import copy
import dis
import sys
from typing import TYPE_CHECKING, Any

from infinirt_core._graphed.state.calls import UNSEEN, Calls
from infinirt_core._graphed.state.guards import ABSENT, Node

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._graphed.state.frames import (
        PyObject,
        height_of,
        running_builtins,
        running_globals,
        slot_of,
    )
    from cython.cimports.infinirt_core._graphed.state.guards import Via
    from cython.cimports.infinirt_core._graphed.state.instructions import Action, stack_effect
    from cython.cimports.infinirt_core._graphed.state.kinds import Kind, id_of, slot_for
    from cython.cimports.infinirt_core._graphed.state.reads import Depth

    from infinirt_core import cython_types as cython
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._graphed.state.calls import fills_on_lookup
    from infinirt_core._graphed.state.guards import fetch
    from infinirt_core._graphed.state.kinds import is_constant, is_same, kind_of

_MINOR = cython.declare(cython.int, sys.version_info[1])
NEWEST_MINOR = 15
# An action, a count, and the instructions that take it, in any version. A name may end in a wildcard.
# The count is of the operands, of the slots beside a call's arguments, or of the flag bits in a name's index.
_TABLE = (
    (Action.MOVE, 0, "LOAD_FAST* LOAD_CONST LOAD_SMALL_INT LOAD_CLOSURE PUSH_NULL COPY SWAP NOP NOT_TAKEN"),
    (Action.MOVE, 0, "COPY_FREE_VARS MAKE_CELL JUMP_FORWARD"),
    (Action.NOTHING, 0, "CACHE RESUME EXTENDED_ARG POP_* PUSH_* ROT_* DUP_* STORE_FAST* DELETE_FAST PRECALL"),
    (Action.NOTHING, 0, "LOAD_COMMON_CONSTANT LOAD_ASSERTION_ERROR LOAD_SPECIAL SET_FUNCTION_ATTRIBUTE"),
    (Action.NOTHING, 0, "RETURN_CONST RETURN_GENERATOR GEN_START FOR_ITER JUMP_* END_* SETUP_FINALLY"),
    (Action.NOTHING, 0, "RERAISE CLEANUP_THROW"),
    (Action.NOTHING, 0, "WITH_EXCEPT_START PREP_RERAISE_STAR LIST_TO_TUPLE CALL_INTRINSIC_2 BUILD_STRING"),
    (Action.CONSUME, 1, "UNARY_* RETURN_VALUE YIELD_VALUE LIST_APPEND LIST_EXTEND SET_ADD SET_UPDATE DICT_*"),
    (Action.CONSUME, 1,
     "FORMAT_SIMPLE CONVERT_VALUE CALL_INTRINSIC_1 GET_AWAITABLE CHECK_* JUMP_IF_NOT_EXC_MATCH"),
    (Action.CONSUME, 1, "SEND YIELD_FROM MATCH_MAPPING MATCH_SEQUENCE GET_LEN"),
    (Action.CONSUME, 2, "BINARY_* COMPARE_OP MAP_ADD FORMAT_WITH_SPEC MATCH_KEYS COPY_DICT_WITHOUT_KEYS"),
    (Action.CONSUME, 3, "BINARY_SLICE"),
    (Action.CONSUME_MANY, 0, "BUILD_TUPLE BUILD_LIST BUILD_SET BUILD_SLICE RAISE_VARARGS"),
    (Action.CONSUME_MANY, 1, "BUILD_CONST_KEY_MAP"),
    (Action.CONSUME_PAIRS, 0, "BUILD_MAP"),
    (Action.CONSUME_FORMATTED, 0, "FORMAT_VALUE"),
    (Action.ITERATE, 0, "GET_ITER GET_YIELD_FROM_ITER UNPACK_*"),
    (Action.TEST, 0,
     "TO_BOOL UNARY_NOT JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE"),
    (Action.TEST, 0, "POP_JUMP_FORWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE"),
    (Action.TEST, 0, "POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_BACKWARD_IF_FALSE"),
    (Action.IN_PLACE, 0, "INPLACE_*"),
    (Action.OPERATOR, 0, "BINARY_OP"),
    (Action.CONTAINS, 0, "CONTAINS_OP"),
    (Action.IS, 0, "IS_OP"),
    (Action.GET_ITEM, 0, "BINARY_SUBSCR"),
    (Action.SET_ITEM, 0, "STORE_SUBSCR"),
    (Action.CHANGE, 2, "DELETE_SUBSCR"),
    (Action.CHANGE, 3, "STORE_SLICE"),
    (Action.GET_ATTRIBUTE, 0, "LOAD_METHOD IMPORT_FROM"),
    (Action.GET_ATTRIBUTE, _MINOR >= 12, "LOAD_ATTR"),
    (Action.GET_SUPER_ATTRIBUTE, 2, "LOAD_SUPER_ATTR"),
    (Action.SET_ATTRIBUTE, 2, "STORE_ATTR"),
    (Action.SET_ATTRIBUTE, 1, "DELETE_ATTR"),
    (Action.GET_GLOBAL, _MINOR >= 11, "LOAD_GLOBAL"),
    (Action.SET_GLOBAL, 0, "STORE_GLOBAL DELETE_GLOBAL"),
    (Action.GET_CELL, 0, "LOAD_DEREF"),
    (Action.SET_CELL, 0, "STORE_DEREF DELETE_DEREF"),
    (Action.NAME_KEYWORDS, 0, "KW_NAMES"),
    (Action.CALL, 1, "CALL_FUNCTION"),
    (Action.CALL, 2, "CALL CALL_METHOD"),
    (Action.CALL_WITH_KEYWORDS, 2, "CALL_FUNCTION_KW"),
    (Action.CALL_WITH_KEYWORDS, 3, "CALL_KW"),
    (Action.CALL_UNPACKING, 2 if _MINOR == 10 else 3, "CALL_FUNCTION_EX"),
    (Action.ENTER, 0, "SETUP_WITH BEFORE_WITH"),
    (Action.MAKE_FUNCTION, 2 if _MINOR == 10 else 1, "MAKE_FUNCTION"),
    (Action.IMPORT, 2 * (_MINOR >= 15), "IMPORT_NAME"),
    (Action.MATCH_CLASS, 0, "MATCH_CLASS"),
)  # fmt: skip
_FIRST_IN_PLACE, _SUBSCRIPT = 13, 26


def _row_of(opname: str) -> tuple[int, int]:
    for pattern in (opname, *[opname[:end] + "*" for end in range(len(opname), 0, -1)]):
        for action, count, names in _TABLE:
            if pattern in names.split():
                return action, count
    return Action.UNKNOWN, 0


_ROWS = [_row_of(name) if name in dis.opmap else (Action.UNKNOWN, 0) for name in dis.opname[:256]]
_actions = cython.declare(bytes, bytes([row[0] for row in _ROWS]))
_counts = cython.declare(bytes, bytes([row[1] for row in _ROWS]))
_EXTENDED = cython.declare(cython.int, dis.EXTENDED_ARG)
_RETURN_GENERATOR = cython.declare(cython.int, dis.opmap.get("RETURN_GENERATOR", -1))
# The direction of each jump.
_JUMPS = cython.declare(dict, {each: -1 if "BACKWARD" in dis.opname[each] else 1 for each in dis.hasjrel})
_RETURNS = "RETURN_VALUE", "RETURN_CONST", "RERAISE", "RAISE_VARARGS"
_ENDS = frozenset(
    map(dis.opmap.get, (*_RETURNS, "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"))
)


class Code:
    if not cython.compiled:
        is_made_here: bool
        is_unwatched: bool
        is_instrumented: bool

    def __init__(self, code: Any) -> None:
        self.code, self.instructions, self.names = code, code.co_code, code.co_names
        self.first_cell: int = code.co_nlocals if _MINOR == 10 else 0
        self.heights: list[int] | None = None


@cython.cfunc
def _heights(code: Any) -> list[Any]:
    """How many slots are in use before each instruction, by way of every jump and handler."""
    instructions: bytes = code.co_code
    base: cython.int = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    heights: list[Any] = [-1] * (len(instructions) // 2)
    handlers = dis._parse_exception_table(code)  # type: ignore[attr-defined]
    pending = [(each.target // 2, base + each.depth + each.lasti + 1) for each in handlers]
    pending.append((0, base))
    place: cython.int
    height: cython.int
    while pending:
        place, height = pending.pop()
        argument: cython.int = 0
        while place < len(heights) and heights[place] < 0:
            heights[place] = height
            opcode: cython.int = instructions[2 * place]
            argument |= instructions[2 * place + 1]
            place += 1
            while place < len(heights) and not instructions[2 * place]:  # Its inline cache.
                place += 1
            if opcode == _EXTENDED:
                argument <<= 8
                continue
            if opcode in _JUMPS:
                pending.append(
                    (place + _JUMPS[opcode] * argument, height + stack_effect(opcode, argument, 1))
                )
            if opcode in _ENDS:
                break
            # A generator's first instruction is resumed with a value.
            height += 1 if opcode == _RETURN_GENERATOR else stack_effect(opcode, argument, 0)
            argument = 0
    return heights


def only_moves(code: Code, offset: cython.int) -> cython.bint:
    return bool(
        cython.cast(cython.p_uchar, _actions)[cython.cast(cython.p_uchar, code.instructions)[offset]]
        == Action.MOVE
    )


class Instructions(Calls):
    if not cython.compiled:
        codes: dict[int, Code]
        recent_codes: Any
        keywords: tuple[str, ...]
        frame: Any
        height: int

    def code_for(self, code: object) -> Code:
        slot: cython.size_t = slot_for(code)
        if (
            self.recent_codes[slot] == cython.NULL
            or cython.cast(Code, self.recent_codes[slot]).code is not code
        ):
            if (found := self.codes.get(id_of(code))) is None:
                found = self.codes[id_of(code)] = Code(code)
            self.recent_codes[slot] = cython.cast(cython.p_void, found)
        return cython.cast(Code, self.recent_codes[slot])

    def peek(self, depth: cython.int) -> Any:
        """A value on the stack, where 1 is the top."""
        found: cython.pointer[PyObject] = slot_of(self.frame, self.height - depth)
        return ABSENT if found == cython.NULL else cython.cast(object, found)

    def operands(self, count: cython.int) -> list[Any]:
        """The values in the top slots, less the empty ones."""
        depth: cython.int
        return [
            self.peek(depth)
            for depth in range(count, 0, -1)
            if slot_of(self.frame, self.height - depth) != cython.NULL
        ]

    def step(self, code: Code, offset: cython.int) -> cython.int:
        """The running frame is about to run the instruction at an offset."""
        instructions: cython.p_uchar = code.instructions
        start: cython.int = offset
        while instructions[offset] == _EXTENDED:
            offset += 2
        opcode: cython.int = instructions[offset]
        action: Action = cython.cast(Action, cython.cast(cython.p_uchar, _actions)[opcode])
        if action == Action.NOTHING or action == Action.MOVE:
            return 0
        argument: cython.int = instructions[offset + 1]
        shift: cython.int = 8
        while offset and instructions[offset - 2] == _EXTENDED:
            offset -= 2
            argument |= instructions[offset + 1] << shift
            shift += 8
        if _MINOR == 12 or _MINOR == 13:
            if start != offset:  # It was followed at its first prefix.
                return 0
            if code.heights is None:
                code.heights = _heights(code.code)
            self.height = code.heights[start // 2]
        else:
            self.height = height_of(self.frame)
        if action == Action.UNKNOWN:
            return self.refuse(f"it runs the instruction {dis.opname[opcode]}, which is not followed")
        return self.follow(code, action, cython.cast(cython.p_uchar, _counts)[opcode], argument)

    def follow(self, code: Code, action: Action, count: cython.int, argument: cython.int) -> cython.int:
        node: Node | None
        depth: cython.int
        if action == Action.OPERATOR:
            is_in_place: cython.bint = argument >= _FIRST_IN_PLACE
            action = (
                Action.GET_ITEM
                if argument == _SUBSCRIPT
                else Action.IN_PLACE
                if is_in_place
                else Action.CONSUME
            )
            count = 2
        if action <= Action.CONSUME_FORMATTED:
            if action != Action.CONSUME:
                is_formatted: cython.bint = action == Action.CONSUME_FORMATTED
                count += 1 + (argument >> 2) if is_formatted else argument << (action == Action.CONSUME_PAIRS)
            for depth in range(1, count + 1):
                self.consume(self.peek(depth), Depth.CONTAINERS)
        elif action == Action.GET_ATTRIBUTE:
            self.read_attribute(self.peek(1), code.names[argument >> count])
        elif action == Action.GET_GLOBAL:
            name, table = code.names[argument >> count], cython.cast(object, running_globals())
            self.read_variable(self.anchor(table, ""), Via.KEY, name, name)
            if fetch(table, Via.KEY, name) is ABSENT:
                table = cython.cast(object, running_builtins())
                self.read_variable(self.anchor(table, ""), Via.KEY, name, name)
        elif action == Action.CALL or action == Action.CALL_WITH_KEYWORDS:
            args: list[Any] = self.operands(argument + count)
            keywords = args.pop() if action == Action.CALL_WITH_KEYWORDS else self.keywords
            self.keywords = ()
            self.call(args.pop(0), args, keywords)
        elif action == Action.CALL_UNPACKING:
            function, given, *named = self.operands(count + (1 if _MINOR >= 14 else argument & 1))
            self.consume(given, Depth.CONTAINERS)
            if isinstance(given, (tuple, list)):
                options = named[0] if named else {}
                self.call(function, [*given, *options.values()], tuple(options))
            else:
                self.call(function, [UNSEEN], ())
        elif action == Action.TEST:
            self.read_length(self.peek(1))
        elif action == Action.ITERATE:
            self.consume(self.peek(1), Depth.SHALLOW)
        elif action == Action.GET_CELL or action == Action.SET_CELL:
            node = self.node_of(cython.cast(object, slot_of(self.frame, code.first_cell + argument)))
            if node is not None and action == Action.GET_CELL:
                self.read_variable(node, Via.CONTENT, None, node.step)
            elif node is not None:
                self.write_variable(node, Via.CONTENT, None, node.step)
        elif action == Action.GET_ITEM:
            if fills_on_lookup(self.peek(2), self.peek(1)):
                self.read_attribute(self.peek(2), "default_factory")
                self.write_item(self.peek(2), self.peek(1))
            self.read_item(self.peek(2), self.peek(1))
        elif action == Action.CONTAINS:
            if kind_of(self.peek(1)) == Kind.DICT:
                self.read_item(self.peek(1), self.peek(2))
            else:
                self.consume_all(self.operands(2), Depth.CONTAINERS)
                if id_of(self.peek(2)) in self.inputs and self.node_of(self.peek(1)) is not None:
                    self.refuse("it looks an argument up by its identity")
        elif action == Action.IS:
            first, second = self.peek(1), self.peek(2)
            if type(first) is not type(second):
                return 0
            if (id_of(first) in self.inputs) != (id_of(second) in self.inputs):
                if self.node_of(first) is not None or self.node_of(second) is not None:
                    self.refuse("it asks whether an argument is an object of its state")
            elif isinstance(first, tuple) and len(first) == len(second) > 0:
                # No key tells which tuple an argument is, and no guard which of two equal ones it read.
                are_known: cython.bint = self.node_of(first) is not None and self.node_of(second) is not None
                is_unsure = is_same(first, second) if is_constant(first, 0) else not are_known
                # `deepcopy` asks only whether a value is its own copy, which holds for all equal ones alike.
                if is_unsure and sys._getframe().f_globals is not vars(copy):
                    self.refuse("it asks whether two tuples are one")
        elif action == Action.SET_ITEM:
            self.consume(self.peek(3), Depth.CONTAINERS)
            self.write_item(self.peek(2), self.peek(1))
        elif action == Action.CHANGE or action == Action.IN_PLACE:
            count = count or 2
            self.write_whole(self.peek(count))
            self.consume_all(self.operands(count - 1), Depth.CONTAINERS)
            if count == 3:  # The values for a slice lie under it.
                self.consume(self.peek(4), Depth.CONTAINERS)
        elif action == Action.SET_ATTRIBUTE:
            if count == 2 and self.node_of(self.peek(1)) is None:
                self.consume(self.peek(2), Depth.CONTAINERS)
            self.write_attribute(self.peek(1), code.names[argument])
        elif action == Action.GET_SUPER_ATTRIBUTE:
            if isinstance(self.peek(2), type) and self.peek(3) is super:
                self.read_attribute(super(self.peek(2), self.peek(1)), code.names[argument >> count])
            else:
                self.refuse("it uses a `super` of its own")
        elif action == Action.SET_GLOBAL:
            name = code.names[argument]
            self.write_variable(self.anchor(cython.cast(object, running_globals()), ""), Via.KEY, name, name)
        elif action == Action.NAME_KEYWORDS:
            self.keywords = code.code.co_consts[argument]
        elif action == Action.ENTER:
            self.call(self.read_class_attribute(type(self.peek(1)), "__enter__"), [self.peek(1)], ())
        elif action == Action.MAKE_FUNCTION:
            self.code_for(self.peek(count)).is_made_here = True
        elif action == Action.IMPORT:
            self.follow_import(code.names[argument >> count])
        elif action == Action.MATCH_CLASS:
            subject, cls = self.peek(3), self.peek(2)
            self.read_attribute(cls, "__match_args__")
            self.consume(subject, Depth.SHALLOW)
            for name in (*getattr(cls, "__match_args__", ())[:argument], *self.peek(1)):
                self.read_attribute(subject, name)
        return 0

    def follow_import(self, name: str) -> cython.int:
        level, members = self.peek(2), self.peek(1)
        if level:
            package = cython.cast(dict, running_globals()).get("__package__") or ""
            name = f"{package.rsplit('.', level - 1)[0]}.{name}".rstrip(".")
        self.read_module(name)
        for each in members if members and name in sys.modules else ():
            self.read_attribute(sys.modules[name], each)
        return 0
