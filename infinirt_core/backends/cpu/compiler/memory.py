"""Loads and stores: whole vectors where the lanes' addresses allow, and else a lane at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from infinirt_core.backends.cpu.compiler.ir import LANES, StackSlot, Value, bits_of
from infinirt_core.backends.cpu.compiler.shapes import SMALLEST_GROUP, LaneShape
from infinirt_core.backends.cpu.compiler.warp import Instruction, has_not_wrapped, kind_of
from infinirt_core.backends.cpu.workers.checks import IN_SHARED, VOLATILE, WRITES
from infinirt_core.backends.ptx.syntax import Address

# Shared memory has this much room on each side, so that lanes which are not running may load from it too.
SHARED_MARGIN = 8192
# A run of memory is moved whole if at least one element in so many is wanted.
_SPARSEST = 4
_SHORT_KERNEL = 256
# With a smaller displacement, no signed sum of 32 bits both overflows and lands in shared memory.
_LEAST_WRAPPING = 1 << 30
_ORDERED = {"volatile", "relaxed", "acquire", "release", "mmio"}


class Place:
    """An instruction's address in each lane, as an offset from `origin`."""

    def __init__(self, op: Instruction, address: Address, space: str) -> None:
        self._op, self._warp, self._address = op, op.warp, address
        self.is_shared = space == "shared"
        self.shape = op.warp.divergence.address_shape(address, space)
        self.origin = op.warp.shared if self.is_shared else op.warp.origin_of(address.base)

    @property
    def _displacement(self) -> Value:
        ir = self._op.ir
        return ir.as_parameter(ir.constant("i32" if self.is_shared else "i64", self._address.offset))

    def offsets(self, is_vector: bool = True) -> Value:
        return self._warp.read(self._address.base, "i32" if self.is_shared else "i64", is_vector)

    def pointer(self, offset: Value) -> Value:
        if not self.is_shared:
            return self.origin.at(offset).at(self._displacement)
        if abs(self._address.offset) >= _LEAST_WRAPPING:
            return self.origin.at((offset + self._displacement).resize(64, True))
        # Added last, a displacement becomes a part of the processor's instruction.
        return self.origin.at(offset.resize(64, True)).at(self._displacement.resize(64, True))

    def apart(self) -> tuple[Value, Value]:
        """A pointer, and each lane's signed offset from it."""
        if self.is_shared:
            return self.origin, (self.offsets() + self._displacement).spread()
        return self.origin.at(self._displacement), self.offsets().spread()

    def addresses(self) -> Value:
        """Return each lane's address as an integer."""
        offsets = self.offsets() + self._displacement
        return self.origin.as_kind("i64") + offsets.resize(64, True) if self.is_shared else offsets

    def has_its_shape(self) -> Value:
        ir, shape = self._op.ir, self.shape
        if shape.is_exact:
            holds = ir.constant("i1", 1)
            for wrap, scalar in zip(
                shape.wraps, self._warp.held(self._address.base).wraps if shape.wraps else (), strict=True
            ):
                holds &= has_not_wrapped(wrap, scalar)
            return holds
        offsets = self.offsets().spread()
        heads = offsets.pick([lane - lane % shape.group for lane in range(LANES)])
        return ~(
            self._warp.mask & offsets.compare("ne", heads + ir.vector(offsets.kind, shape.offsets))
        ).any()

    def group_start(self, first_lane: int) -> Value:
        return self.pointer(self.offsets(False) if self.shape.is_exact else self.offsets().lane(first_lane))

    def check(
        self,
        size: int,
        flags: int,
        values: Sequence[Value] = (),
        addresses: Value | None = None,
        lanes: Value | None = None,
    ) -> None:
        """Show the access to checking mode, if that is on. It may name `addresses`, or fewer `lanes`."""
        warp, ir = self._warp, self._op.ir
        if warp.checker is not None:
            if self.is_shared:
                flags |= IN_SHARED
            if not _ORDERED.isdisjoint(self._op.modifiers):
                flags |= VOLATILE
            data = ir.spill(_interleave(values)).pointer if values else Value(ir, "null", "ptr")
            table = ir.spill((addresses or self.addresses()).spread()).pointer
            running, warp.mask = warp.mask, warp.mask & lanes if lanes else warp.mask
            warp.check("access", self._op.statement, table, data, f"i64 {size}", f"i64 {flags}")
            warp.mask = running


@dataclass
class _ElementRun:
    """Some elements near each other, counted from the start of the group of lanes at `first_lane`."""

    first_lane: int
    elements: list[int]


class _Transfer:
    """Moves `count` elements for each lane. In its vectors, each lane's elements lie together."""

    def __init__(self, op: Instruction, place: Place, kind: str, count: int) -> None:
        self._op, self._ir, self._place, self._mask = op, op.ir, place, op.warp.mask
        self._kind, self._count, self._size = kind, count, bits_of(kind) // 8
        shape = place.shape
        self._starts = range(0, LANES, shape.group)
        self._is_regular = shape.group >= SMALLEST_GROUP and not any(
            each % self._size for each in shape.offsets
        )
        self._is_dense = all(
            shape.offsets[lane] == lane % shape.group * count * self._size for lane in range(LANES)
        )
        # The group and the element in it, for each element of the vector.
        self._wanted = [
            (lane - lane % shape.group, shape.offsets[lane] // self._size + part)
            for lane in range(LANES)
            for part in range(count)
        ]
        # Threads' frames lie far apart. Written out for each lane, a kernel's arrays take LLVM a minute.
        if space_of(op) == "local" and len(self._runs) == LANES:
            self._is_regular = False

    def load(self) -> Value:
        result = StackSlot(self._ir, self._kind, LANES * self._count)
        is_harmless = (
            self._place.is_shared
            and self._place.shape.is_exact
            and _span(self._place.shape) < SHARED_MARGIN // 2
        )
        if is_harmless and self._is_regular:
            return self._load_runs(False)
        if not self._is_regular:
            return self._gather()

        def gather() -> None:
            gathered = StackSlot(self._ir, self._kind, result.lanes)
            with self._slow_path():
                gathered.set(self._gather())
            result.set(gathered.get())

        self._ir.either(
            self._fits(),
            lambda: result.set(self._load_dense() if self._is_dense else self._load_runs(True)),
            gather,
        )
        return result.get()

    def store(self, values: Value) -> None:
        if not self._is_regular:
            return self._scatter(values)

        def scatter() -> None:
            with self._slow_path():
                self._scatter(values)

        self._ir.either(
            self._fits(),
            lambda: self._store_dense(values) if self._is_dense else self._store_runs(values),
            scatter,
        )

    def _fits(self) -> Value:
        """Whether whole vectors can be moved."""
        fits = self._place.has_its_shape()
        return fits if self._is_dense or self._is_one_run else fits & self._mask.all()

    @cached_property
    def _is_one_run(self) -> bool:
        """Whether each element is one lane's, in one run, so that the lanes' mask can be moved to them."""
        return len(set(self._wanted)) == len(self._wanted) and len(self._runs) == 1

    @cached_property
    def _runs(self) -> list[_ElementRun]:
        runs: list[_ElementRun] = []
        for group, element in sorted(set(self._wanted)):
            if runs and runs[-1].first_lane == group and element - runs[-1].elements[-1] <= _SPARSEST:
                runs[-1].elements.append(element)
            else:
                runs.append(_ElementRun(group, [element]))
        return runs

    def _owners(self, run: _ElementRun, length: int) -> list[int]:
        """Return the place in the vector of each element that a run spans, or -1 for a gap."""
        places = {wanted: place for place, wanted in enumerate(self._wanted)}
        return [places.get((run.first_lane, run.elements[0] + step), -1) for step in range(length)]

    def _run_mask(self, owners: list[int]) -> Value:
        wanted = self._ir.vector("i1", [owner >= 0 for owner in owners])
        return (
            wanted & self._mask.pick([max(owner, 0) // self._count for owner in owners])
            if self._is_one_run
            else wanted
        )

    def _run_start(self, run: _ElementRun) -> Value:
        return self._place.group_start(run.first_lane).at(run.elements[0] * self._size)

    def _load_runs(self, is_masked: bool) -> Value:
        runs = self._runs
        length = _length(runs)
        parts = [
            self._load_masked(
                self._run_start(run),
                self._run_mask(self._owners(run, length))
                if is_masked
                else self._ir.constant("i1", 1, length),
            )
            for run in runs
        ]
        places = {
            (run.first_lane, each): number * length + each - run.elements[0]
            for number, run in enumerate(runs)
            for each in run.elements
        }
        return self._ir.join(parts).pick([places[each] for each in self._wanted])

    def _store_runs(self, values: Value) -> None:
        for run in self._runs:
            owners = self._owners(run, _length([run]))
            self._store_masked(self._run_start(run), values.pick(owners), self._run_mask(owners))

    def _group_mask(self, start: int) -> Value:
        return self._mask.pick(
            [lane for lane in range(start, start + self._starts.step) for _ in range(self._count)]
        )

    def _load_dense(self) -> Value:
        return self._ir.join(
            [
                self._load_masked(self._place.group_start(each), self._group_mask(each))
                for each in self._starts
            ]
        )

    def _store_dense(self, values: Value) -> None:
        for start in self._starts:
            part = values.pick(range(start * self._count, (start + self._starts.step) * self._count))
            self._store_masked(self._place.group_start(start), part, self._group_mask(start))

    def _load_masked(self, pointer: Value, mask: Value) -> Value:
        if mask.literal == 1:
            return pointer.load(self._kind, mask.lanes)
        zeros = self._ir.bits(self._kind, 0, mask.lanes)
        return self._ir.call(
            f"llvm.masked.load.{zeros.mangled}.p0", self._kind, mask.lanes, pointer, "i32 1", mask, zeros
        )

    def _store_masked(self, pointer: Value, values: Value, mask: Value) -> None:
        if mask.literal == 1:
            pointer.store(values)
        else:
            self._ir.call(f"llvm.masked.store.{values.mangled}.p0", "void", 1, values, pointer, "i32 1", mask)

    def _gather(self) -> Value:
        values = StackSlot(self._ir, self._kind, LANES * self._count)
        with _each_address(*self._place.apart(), self._mask) as (lane, pointer):
            values.item(lane * self._count).store(pointer.load(self._kind, self._count))
        # What the other lanes hold is stale, and must not count as undefined.
        return self._ir.value(f"freeze {values.get()}", self._kind, values.lanes)

    def _scatter(self, values: Value) -> None:
        spilled = self._ir.spill(values)
        with _each_address(*self._place.apart(), self._mask) as (lane, pointer):
            pointer.store(spilled.item(lane * self._count).load(self._kind, self._count))

    def _slow_path(self) -> AbstractContextManager[None]:
        """A guessed shape may fail each time. Known ones seldom do, so in a long kernel they share loops."""
        warp = self._op.warp
        is_shared = self._place.shape.is_exact and len(warp.statements) > _SHORT_KERNEL
        return warp.calling([self._op.statement]) if is_shared else nullcontext()


@contextmanager
def _each_address(origin: Value, offsets: Value, mask: Value) -> Iterator[tuple[Value, Value]]:
    """A loop over the lanes that are on, with their pointers."""
    ir, spilled = origin.ir, origin.ir.spill(offsets)
    with ir.each_lane(mask) as lane:
        yield lane, origin.at(ir.indexed(spilled, lane).resize(64, True))


def load_from(op: Instruction, place: Place, kind: str, count: int) -> list[Value]:
    size = bits_of(kind) // 8
    place.check(size * count, 0)
    if place.shape.is_uniform:
        note = ", !invariant.load !1" * (
            op.statement.spaces == ["param"] and "%slots" in op.statement.sources()
        )
        pointer = place.group_start(0)
        return [pointer.at(size * part).load(kind, note=note) for part in range(count)]
    return _deinterleave(_Transfer(op, place, kind, count).load(), count)


def store_to(op: Instruction, place: Place, values: Sequence[Value]) -> None:
    size = values[0].bits // 8
    place.check(size * len(values), WRITES, values)
    if not place.shape.is_uniform:
        _Transfer(op, place, values[0].kind, len(values)).store(_interleave(values))
        return
    pointer, lane = place.group_start(0), op.warp.first_lane(op.warp.mask)
    for part, value in enumerate(values):
        pointer.at(size * part).store(value.lane(lane))


def space_of(op: Instruction) -> str:
    return "".join(op.statement.spaces[:1])


def as_list(operand: Any) -> list[str]:
    return operand if isinstance(operand, list) else [operand]


def _interleave(values: Sequence[Value]) -> Value:
    whole = values[0].ir.join([each.spread() for each in values])
    return whole.pick([part * LANES + lane for lane in range(LANES) for part in range(len(values))])


def _deinterleave(whole: Value, count: int) -> list[Value]:
    return [whole.pick(range(part, LANES * count, count)) for part in range(count)]


def _span(shape: LaneShape) -> int:
    return max(shape.offsets) - min(shape.offsets)


def _length(runs: list[_ElementRun]) -> int:
    """A power of two that holds the longest."""
    return 1 << max(run.elements[-1] - run.elements[0] for run in runs).bit_length()


def _fence(op: Instruction) -> None:
    """Only the compiler could reorder the accesses of a block, which runs on one core."""
    if not _ORDERED.isdisjoint(op.modifiers):
        is_wide = op.which("acquire", "release") and not op.has("cta")
        op.ir.emit("fence acq_rel" if is_wide else 'fence syncscope("singlethread") seq_cst')


def _load(op: Instruction) -> list[Value]:
    values = load_from(
        op, Place(op, op.operands[1], space_of(op)), kind_of(op.type), len(as_list(op.operands[0]))
    )
    _fence(op)
    return values


def _store(op: Instruction) -> None:
    if op.which("async", "bulk"):
        op.refuse()
    _fence(op)
    store_to(op, Place(op, op.operands[0], space_of(op)), list(map(op.read, as_list(op.operands[1]))))


def _copy_asynchronously(op: Instruction) -> None:
    """The copy is done at once, so there is nothing to commit or to wait for."""
    if op.which("commit_group", "wait_group", "wait_all"):
        return
    target, source, size, *rest = op.operands
    ir, count, place = op.ir, int(size, 0) // 4, Place(op, source, "global")
    if len(rest) <= op.has("L2::cache_hint"):
        store_to(op, Place(op, target, "shared"), load_from(op, place, "i32", count))
        return
    whole = ir.constant("i32", 4 * count)
    if op.warp.types.get(rest[0].lstrip("!")) == "pred":
        lengths = op.read(rest[0], "pred").select(0, whole).spread()
    else:
        lengths = op.read(rest[0], "u32").apply("umin", whole).spread()
    if op.warp.checker is not None:  # Of a source that is cut short, only its ends can be shown.
        is_whole = lengths.compare("eq", whole)
        place.check(4 * count, 0, lanes=is_whole)
        for addresses in (place.addresses(), place.addresses() + (lengths - 1).resize(64)):
            place.check(1, 0, addresses=addresses, lanes=lengths.compare("ne", 0) & ~is_whole)
    words = ir.call_outlined(
        f"gather.padded.{count}", partial(_gather_padded, count), *place.apart(), op.warp.mask, lengths
    )
    store_to(op, Place(op, target, "shared"), _deinterleave(words, count))


def _gather_padded(count: int, origin: Value, offsets: Value, mask: Value, lengths: Value) -> Value:
    """So many words for each lane, which are zeros after its length in bytes."""
    ir, spilled = origin.ir, origin.ir.spill(lengths)
    words = StackSlot(ir, "i32", LANES * count)
    words.set(0)
    with _each_address(origin, offsets, mask) as (lane, pointer):
        own, length = words.item(lane * count), ir.indexed(spilled, lane)

        def copy_part() -> None:
            ir.call("llvm.memcpy.p0.p0.i32", "void", 1, own, pointer, length, "i1 false")

        ir.either(length.compare("eq", 4 * count), lambda: own.store(pointer.load("i32", count)), copy_part)
    return words.get()


def _convert_address(op: Instruction) -> Value:
    """Only shared memory has addresses of its own."""
    if space_of(op) != "shared":
        return op.arg(1)
    return op.arg(1).binary(
        "sub" if op.has("to") else "add", op.warp.shared.as_kind("i64").resize(op.arg(1).bits)
    )


def _is_in_space(op: Instruction) -> Value:
    def is_within(start: str, size: str) -> Value:
        return (op.arg(1, "u64") - op.warp.specials[start]()).compare(
            "ult", op.warp.specials[size]().resize(64)
        )

    is_shared, is_local = is_within("%shared", "%total_smem_size"), is_within("%frames", "%frames_size")
    return {"shared": is_shared, "local": is_local, "global": ~(is_shared | is_local)}.get(
        space_of(op), is_local.like(0)
    )


HANDLERS: dict[str, Callable[[Instruction], Value | list[Value] | None]] = {
    "ld": _load,
    "ldu": _load,
    "st": _store,
    "cp": _copy_asynchronously,
    "cvta": _convert_address,
    "isspacep": _is_in_space,
}
