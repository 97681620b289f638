"""Writes the function that runs a range of a kernel's blocks, and each block's warps in turn."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from infinirt_core.backends.cpu.compiler import strategy
from infinirt_core.backends.cpu.compiler.budget import CHECKED, SELDOM_RUN, USUAL
from infinirt_core.backends.cpu.compiler.coalescing import coalesce_loads
from infinirt_core.backends.cpu.compiler.divergence import SHARED_ALIGNMENT, LaneDivergence
from infinirt_core.backends.cpu.compiler.flatten import FRAME, SLOTS, Flattened, slot_count
from infinirt_core.backends.cpu.compiler.flow import Flow
from infinirt_core.backends.cpu.compiler.ir import LANES, Ir, StackSlot, Value
from infinirt_core.backends.cpu.compiler.layouts import ThreadLayout
from infinirt_core.backends.cpu.compiler.meetings import arrange_meetings, can_hand_over, is_worth_speculating
from infinirt_core.backends.cpu.compiler.memory import SHARED_MARGIN
from infinirt_core.backends.cpu.compiler.pacing import keep_warps_in_step
from infinirt_core.backends.cpu.compiler.paths import (
    BARRIERS,
    HAS_YIELDED,
    NEXT_WARP,
    WARP_ENDED,
    Paths,
    Surroundings,
)
from infinirt_core.backends.cpu.compiler.specials import axes, fixed_specials, giving, special_shapes
from infinirt_core.backends.cpu.compiler.warp import Warp
from infinirt_core.backends.cpu.workers.checks import checker_bytes
from infinirt_core.backends.cpu.workers.services import BARRIERS_BYTES
from infinirt_core.backends.ptx.syntax import Function, Module, Statement

_OUT_OF_MEMORY, _LAUNCH_FAILED = 2, 719
# Addresses are offsets from null, which LLVM can reason about as it cannot about integers cast to pointers.
_ATTRIBUTES = 'nounwind null_pointer_is_valid "min-legal-vector-width"="512" "prefer-vector-width"="512"'
# Stands for the size of a warp's context, which is known only once its code has been written.
_CONTEXT_BYTES = "CONTEXT_BYTES"


class Subject(NamedTuple):
    """The kernel to translate.

    `locate` names a statement's kernel and line. If the kernel `is_traced`, each address has a known origin.
    """

    module: Module
    kernel: Function
    locate: Callable[[Statement], str]
    is_traced: bool


class Translation:
    """A kernel as LLVM IR, for one layout of threads.

    `text` defines `body`, a `Body` of the CPU's workers, and a table called `variables`. The loader fills in
    the table with the address and the size of each module variable that the attribute `variables` names.

    A block's scratch memory holds its header, its shared memory, its warps' contexts, its threads' local
    memory and the checker's state.
    """

    def __init__(self, subject: Subject, layout: ThreadLayout, features: frozenset[str]) -> None:
        self._subject, self._layout, self._ir = subject, layout, Ir(features)
        self._flat = flat = Flattened(subject.module, subject.kernel)
        self._flow = flow = Flow(flat.statements, flat.types)
        self.variables = flat.variables
        # An odd number of 16 bytes spreads the lanes' frames over the cache's sets.
        self._frame_bytes = flat.frame_bytes and (-(-flat.frame_bytes // 16) | 1) * 16
        keep_warps_in_step(flow, flat.shared_mentions)
        analyse = partial(LaneDivergence, flow, flat.types, special_shapes(layout, self._frame_bytes), LANES)
        divergence = arrange_meetings(flow, analyse)
        self._speculative: LaneDivergence | None = None
        if not layout.is_checked and is_worth_speculating(flow):
            speculative = analyse(is_speculative=True)
            self._speculative = speculative if can_hand_over(flow, speculative, divergence) else None
        separate = {block: block.statements for block in flow.blocks}
        counts = Counter(name for each in flat.statements for name in each.results())
        written_once = {name for name, count in counts.items() if count == 1}
        for block in () if layout.is_checked else flow.blocks:
            coalesce_loads(block, self._speculative or divergence, written_once)
        self.is_by_thread = (
            not layout.is_checked
            and strategy.can_run_by_thread(flow)
            and (layout.has_few_threads or strategy.is_sooner_by_thread(flow, divergence))
        )
        if self.is_by_thread:
            for block, statements in separate.items():
                block.statements = statements
            divergence = LaneDivergence(flow, flat.types, {}, 1)
        budget = CHECKED if layout.is_checked else USUAL if self._speculative is None else SELDOM_RUN
        self._warp = Warp(self._ir, flow, divergence, flat.types, 1 if self.is_by_thread else LANES, budget)
        self._warp.fail, self._warp.check = self._fail, self._check
        self._suspends = any(block.suspends for block in flow.blocks)
        self._is_resident = layout.is_cooperative and self._suspends
        self._write()

    def _write(self) -> None:
        ir, warp = self._ir, self._warp
        self._slots, self._geometry = Value(ir, "%slots", "ptr"), Value(ir, "%geometry", "ptr")
        first, end = Value(ir, "%first", "i64"), Value(ir, "%end", "i64")
        *lengths, dynamic = (self._geometry.at(4 * place).load("i32") for place in range(7))
        self._grid, self._size = lengths[:3], lengths[3:]
        self._threads = self._size[0] * self._size[1] * self._size[2]
        self._shared_bytes = dynamic + self._flat.shared_bytes
        warp.specials = fixed_specials(ir) | axes("%nctaid", self._grid) | axes("%nclusterid", self._grid)
        warp.specials |= axes("%ntid", self._size) | {
            SLOTS: giving(self._slots.as_kind("i64")),
            "%variables": giving(Value(ir, "@variables", "ptr")),
            "%dynamic_smem_size": giving(dynamic),
            **dict.fromkeys(("%total_smem_size", "%aggr_smem_size"), giving(self._shared_bytes)),
        }
        self._take_scratch(end - first)
        is_unfinished, is_first_pass = StackSlot(ir, "i1"), StackSlot(ir, "i1")
        is_first_pass.set(1)
        ir.jump("pass")
        ir.start("pass")
        is_unfinished.set(0)
        with self._each_block(first, end):
            with ir.when(is_first_pass.get()):
                self._begin_block()
            ir.jump("round")
            ir.start("round")
            context_bytes = self._write_round()
            if self._suspends:
                is_live = warp.header.at(BARRIERS).load("i32").compare("ne", 0)
                is_unfinished.set(is_unfinished.get() | is_live)
                ir.leave_if(is_live & int(not self._is_resident), "round")
        if self._is_resident:  # The blocks of a cooperative launch take turns as a block's warps do.
            is_first_pass.set(0)
            ir.leave_if(is_unfinished.get(), "pass")
        ir.emit("ret i32 0")
        self.text = self._module_text().replace(f" {_CONTEXT_BYTES}\n", f" {-(-context_bytes // 64) * 64}\n")

    def _module_text(self) -> str:
        ir = self._ir
        return "\n".join(
            [
                f"@variables = global [{2 * len(self.variables) + 1} x i64] zeroinitializer",
                *ir.definitions.values(),
                "define i32 @body(ptr %slots, ptr noalias %geometry, i64 %first, i64 %end) #0 {",
                *ir.allocas,
                *ir.lines,
                "}",
                f"attributes #0 = {{ {_ATTRIBUTES} }}",
                '!0 = !{!"branch_weights", i32 1, i32 2000}',
                "!1 = !{}",
            ]
        )

    # Blocks.

    def _take_scratch(self, blocks: Value) -> None:
        ir, warp = self._ir, self._warp
        self._warps = ((self._threads + (warp.lanes - 1)) >> warp.lanes.bit_length() - 1).resize(64)
        self._context_bytes = ir.value(f"add i64 0, {_CONTEXT_BYTES}", "i64")
        self._frames_bytes = (self._warps if self._suspends else self._warps.like(1)) * (
            warp.lanes * self._frame_bytes
        )
        shared = self._shared_bytes.resize(64)
        self._contexts_at = (shared + 63 & -64) + 2 * SHARED_MARGIN
        self._frames_at = self._contexts_at + self._warps * self._context_bytes
        self._checker_at = end = self._frames_at + self._frames_bytes
        if self._layout.is_checked:
            end += shared * (checker_bytes(1) - checker_bytes(0)) + checker_bytes(0)
        self._block_bytes = end + (SHARED_ALIGNMENT - 1) & -SHARED_ALIGNMENT
        statements = warp.statements
        uses_scratch = any("shared" in each.spaces or each.opcode == "isspacep" for each in statements)
        self._scratch, workspace = Value(ir, "null", "ptr"), ir.constant("i64", 0)
        if (
            uses_scratch
            or self._suspends
            or self._frame_bytes
            or self._layout.is_checked
            or self._layout.is_cooperative
        ):
            total = self._block_bytes * blocks if self._is_resident else self._block_bytes
            self._scratch = ir.call("infinirt_scratch", "ptr", 1, total + SHARED_ALIGNMENT)
            ir.return_if(
                self._scratch.as_kind("i64").compare("eq", 0).select(ir.constant("i32", _OUT_OF_MEMORY), 0)
            )
            if self._layout.is_cooperative:  # Cooperative groups count the grid's arrivals there.
                self._scratch.at(total).store(workspace)
                workspace = self._scratch.at(total).as_kind("i64")
        warp.specials |= {"%envreg1": giving(workspace >> 32), "%envreg2": giving(workspace)}

    @contextmanager
    def _each_block(self, first: Value, end: Value) -> Iterator[None]:
        ir, warp, (width, height, _) = self._ir, self._warp, self._grid
        place = [StackSlot(ir, "i32") for _ in "xyz"]
        for axis in place:
            axis.set(0)
        with ir.when(first.compare("ne", 0)):
            row = first.binary("udiv", width.resize(64)).resize(32)
            starts = (
                first.binary("urem", width.resize(64)).resize(32),
                row.binary("urem", height),
                row.binary("udiv", height),
            )
            for axis, start in zip(place, starts, strict=True):
                axis.set(start)
        with ir.count(first, end) as self._block:
            x, y, z = (axis.get() for axis in place)
            warp.specials |= axes("%ctaid", (x, y, z)) | axes("%clusterid", (x, y, z))
            warp.header = (
                self._scratch.at((self._block - first) * self._block_bytes)
                if self._is_resident
                else self._scratch
            )
            warp.shared = warp.header.at(SHARED_MARGIN)
            warp.checker = warp.header.at(self._checker_at) if self._layout.is_checked else None
            self._frames = warp.header.at(self._frames_at).as_kind("i64")
            warp.specials |= {
                "%shared": giving(warp.shared.as_kind("i64")),
                "%frames": giving(self._frames),
                "%frames_size": giving(self._frames_bytes),
            }
            yield
            ends_row = (x + 1).compare("eq", width)
            ends_layer = ends_row & (y + 1).compare("eq", height)
            place[0].set(ends_row.select(0, x + 1))
            place[1].set(ends_layer.select(0, y + ends_row.resize(32)))
            place[2].set(z + ends_layer.resize(32))

    def _begin_block(self) -> None:
        ir, warp = self._ir, self._warp
        if self._is_polled() or self._is_paced() or any(each.opcode == "tally" for each in warp.statements):
            ir.call(
                "llvm.memset.p0.i64",
                "void",
                1,
                warp.header,
                "i8 0",
                f"i64 {BARRIERS + BARRIERS_BYTES}",
                "i1 false",
            )
        if self._suspends:
            warp.header.at(BARRIERS).store(self._warps.resize(32))
            with ir.count(0, self._warps) as number:
                self._context(number).store(ir.constant("i32", 0))
        if warp.checker is not None:
            count = slot_count(self._subject.kernel)
            allocates = any(each.name == "service.malloc" for each in warp.statements)
            ranges = (
                self._slots.at(8 * count).load("ptr")
                if self._subject.is_traced and not allocates
                else "ptr null"
            )
            block = self._geometry, self._block, warp.header.at(BARRIERS)
            own = warp.shared, self._shared_bytes.resize(64), self._frames, self._frames_bytes
            given = self._slots, f"i64 {8 * count}", "ptr @variables", f"i64 {len(self.variables)}", ranges
            ir.call("infinirt_check_begin", "void", 1, warp.checker, *block, *own, *given)

    def _is_polled(self) -> bool:
        return self._layout.is_checked or any(
            each.is_retry or (each.barrier is not None and each.barrier.operands != ["0"])
            for each in self._flow.blocks
        )

    def _is_paced(self) -> bool:
        """Whether a round of the warps can end before all are at the barrier, with nothing to count them."""
        return not self._is_polled() and any(each.yields for each in self._flow.blocks)

    def _context(self, number: Value) -> Value:
        return self._warp.header.at(self._contexts_at + number * self._context_bytes)

    # Warps.

    def _write_round(self) -> int:
        """Run each warp until it ends or waits. Return the bytes of a warp's context."""
        ir, warp = self._ir, self._warp
        counter = StackSlot(ir, "i64")
        counter.set(0)
        is_barrier_shut = None
        if self._is_paced():
            is_barrier_shut = warp.header.at(HAS_YIELDED).load("i32").compare("ne", 0)
            warp.header.at(HAS_YIELDED).store(ir.constant("i32", 0))
        with self._each_warp() as all_lanes:
            warp.number = counter.get()
            counter.set(warp.number + 1)
            frame = self._frames + warp.number * (warp.lanes * self._frame_bytes * self._suspends)
            warp.specials |= {FRAME: giving(frame), "%warpid": giving(warp.number.resize(32))}
            context = self._context(warp.number)
            around = Surroundings(
                all_lanes, context, self._is_polled(), is_barrier_shut, self._subject.locate
            )
            copies = [Paths(warp, self._flow, around)]
            if self._speculative is not None:
                copies.insert(0, Paths(warp.under(self._speculative, USUAL), self._flow, around, copies[0]))
            labels = {0: copies[0].beginning}
            for paths in copies:
                paths.forget_last_warp()
                labels |= paths.resumptions(is_fallback=paths is not copies[0])
            if self._suspends:
                cases = " ".join(f"i32 {number}, label %{label}" for number, label in labels.items())
                ir.emit(f"switch {context.load('i32')}, label %{NEXT_WARP} [{cases}]")
            else:
                ir.jump(labels[0])
            for paths in copies:
                paths.write()
            ir.start(WARP_ENDED)
            if self._suspends:
                context.store(ir.constant("i32", -1))
                live = warp.header.at(BARRIERS)
                live.store(live.load("i32") - 1)
                if self._is_polled():
                    ir.call("infinirt_barriers_progress", "void", 1, live)
            ir.jump(NEXT_WARP)
            ir.start(NEXT_WARP)
        return max(paths.context_bytes for paths in copies) * self._suspends

    @contextmanager
    def _each_warp(self) -> Iterator[Value]:
        """Give the threads' indices, and yield the lanes that have a thread."""
        ir, layout, size = self._ir, self._layout, self._size
        name, zero, lanes = (
            "thread" if self.is_by_thread else layout.name,
            ir.constant("i32", 0),
            ir.vector("i32", range(LANES)),
        )
        with ExitStack() as loops:

            def loop(end: Value, step: int = 1) -> Value:
                return loops.enter_context(ir.count(0, end, step))

            z = zero if name in ("line", "any") else loop(size[2])
            y = (
                zero
                if name in ("line", "any")
                else loop(size[1], 1 if name == "thread" else LANES // layout.width)
            )
            x = (
                zero
                if name == "tile"
                else loop(self._threads if name == "any" else size[0], self._warp.lanes)
            )
            present = ir.constant("i1", 1, self._warp.lanes)
            if name == "tile":
                present = (y + lanes.binary("udiv", layout.width)).compare("ult", size[1])
            elif name in ("line", "any"):
                present = lanes.compare("ult", self._threads - x)
            if name == "any":
                row = _quotient(x + lanes, size[0])
                z = _quotient(row, size[1])
                x, y = x + lanes - row * size[0], row - z * size[1]
            self._warp.specials |= axes("%tid", (x, y, z))
            yield present

    # Failures.

    def _fail(
        self,
        statement: Statement,
        reason: str,
        lanes: Value,
        detail: Value | None = None,
        code: int = _LAUNCH_FAILED,
    ) -> None:
        ir, warp = self._ir, self._warp
        thread = warp.number * warp.lanes + warp.first_lane(lanes).resize(64)
        texts = ir.string(f"{self._subject.locate(statement)}: {reason}"), detail or ir.string("")
        status = ir.call(
            "infinirt_fail", "i32", 1, f"i32 {code}", *texts, self._geometry, self._block, thread
        )
        ir.emit(f"ret {status}")
        ir.start(ir.name())

    def _check(self, name: str, statement: Statement, *arguments: Value | str) -> None:
        ir, warp = self._ir, self._warp
        if warp.checker is not None:
            known = warp.checker, ir.string(self._subject.locate(statement)), warp.number, warp.ballot()
            status = ir.call(f"infinirt_check_{name}", "i32", 1, *known, *arguments)
            if name != "synchronize":  # It finds no fault, and a branch at each would slow LLVM down.
                ir.return_if(status)


def _quotient(small: Value, divisor: Value) -> Value:
    """Of numbers below 2^11, which a float divides exactly enough."""
    return (small.cast("sitofp", "float") / divisor.cast("sitofp", "float")).cast("fptosi", "i32")
