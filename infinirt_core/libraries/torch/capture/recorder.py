# cython: annotation_typing=False, binding=True
"""PyTorch's part in one of our captures."""

from __future__ import annotations

from collections.abc import Callable, Container
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any
from weakref import ref

import torch

from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.accelerator import accelerator
from infinirt_core.libraries.torch.capture.allocator import AllocationLog, Pool, pool_beside, pools
from infinirt_core.libraries.torch.capture.cuda_graphs import HostingGraph, stream_with
from infinirt_core.libraries.torch.capture.kernels import showing_launches
from infinirt_core.libraries.torch.capture.lanes import CaptureLane, lane_for
from infinirt_core.libraries.torch.capture.mode import HostReads
from infinirt_core.libraries.torch.capture.operation import TorchOp, locate, note_external, users_line
from infinirt_core.libraries.torch.capture.reuse import HeldBlocks, bit_of
from infinirt_core.libraries.torch.capture.warm_up import OpLog
from infinirt_core.libraries.torch.capture.watch import Watch
from infinirt_core.libraries.torch.storages import Storage, Tensor, span_of, tensors_in
from infinirt_core.plugin.arrays import READ, REFUSED, WRITE, CaptureSite, LibraryWork, OperationSpan
from infinirt_core.plugin.errors import CaptureError

# A smaller block that no tensor shows is no workspace: a generator keeps its seed in one.
_SMALLEST_WORKSPACE = 4096
_ANY_OPS = OpLog(draws=True)
_UNLOGGED = "the allocator's log, which tells its temporaries, is not available"
# How `path_of` begins a step into a submodule.
_SUBMODULE = "._modules['"


class Recorder(Watch):
    """PyTorch's `Watcher`, which keeps alive what its work uses, and learns what each node touches.

    `external` has each storage that was made before the capture, and how it is used, by its address.
    """

    def __init__(
        self, op_log: OpLog = _ANY_OPS, path_of: Callable[[object], str] = lambda module: ""
    ) -> None:
        super().__init__(None)
        self._op_log, self._path_of = op_log, path_of
        self._site: Any = None
        self.external: dict[int, tuple[Storage, int]] = {}
        # Addresses that are known beforehand to be of such storages.
        self.existing: Container[int] = ()
        self.segments: dict[int, int] = {}
        self.kept: list[object] = []
        self._watching, self._native = ExitStack(), ExitStack()
        self._pool: Pool | None = None
        self._log: AllocationLog | None = None
        self._hosting: HostingGraph | None = None
        # The lane for each stream that has called cuBLAS, and the stream that the caller's work goes to.
        self.lanes: dict[int, CaptureLane] = {}
        self._callers_stream: Any = None
        # A token for the graphs that share the capture's memory, if that is not its own pool.
        self.sharers: object = None

    def begin(self, site: CaptureSite) -> None:
        self._site, backend, theirs = site, site.backend, accelerator()
        if backend.dlpack_type == theirs.dlpack_type:
            if theirs.joins_captures:
                self.watch_device(torch.device(theirs.type, backend.index))
            else:
                self.elsewhere = "can be captured only by rt.graphed on this device"
        self.start()
        if backend.has_host_access and site.is_graphed:
            self._watching.enter_context(HostReads(self))
        if self.device is not None:
            self._watching.enter_context(showing_launches())

    def end(self) -> None:
        super().end()
        self._watching.close()
        self._site = self._path_of = None  # type: ignore[assignment]

    def begin_native(self) -> int:
        if self.device is None or not torch.cuda.is_initialized():
            return 0
        site = self._site
        backend = self._backend = site.backend
        # Each span, with the number of its operation.
        self._spans: list[tuple[int, OperationSpan]] = []
        self._streams: set[int] = set()
        # A backend that cannot list its nodes replays them as captured, so none is described.
        can_describe = backend.has_hook("capture_tail")
        self._tail: Callable[[int], int] = partial(backend.call, "capture_tail") if can_describe else _no_tail
        self._held, self._count = HeldBlocks(self.device, self._op_log.spare_bytes), 0
        self._foreseen, self._has_lanes, root = self._op_log.operations, can_describe, 0
        # The addresses of what was allocated in the capture, and of what may have been, with its storage.
        self._made: set[int] = set()
        self._unsure: dict[int, ref[Storage]] = {}
        with ExitStack() as stack:
            if can_describe and not compat.OBSTACLE and torch.cuda.get_allocator_backend() == "native":
                self._log = stack.enter_context(AllocationLog(self.device).open())
            torch.cuda.current_blas_handle()  # cuBLAS cannot make a thread's handle in a capture.
            pool = pool_beside(self.sharers or site.pool, self.device.index)
            # Before 2.13, no other thread can draw while PyTorch captures, so it does only where it must.
            if compat.TRACKS_CAPTURES or self._op_log.draws or self._op_log.pins:
                hosting = HostingGraph(backend, self.device, self._op_log.generators)
                callers = self._callers_stream or stream_with(site.stream, self.device)
                if root := hosting.begin_capture(callers):
                    self._hosting = hosting
                    stack.callback(hosting.end_capture)
            stack.enter_context(pool.in_use())
            # A weight's cast from before would go stale, and one from the capture holds no values yet.
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            self._pool, self._native = pool, stack.pop_all()
        return root

    def end_native(self, has_succeeded: bool) -> LibraryWork | None:
        if self._pool is None:
            return None
        pool, self._pool, self._held = self._pool, None, HeldBlocks(self.device, 0)
        self.is_watching = False
        with self._native:
            if not has_succeeded:
                return None
            work = self._survey(pool)
        hosting, work.shared = self._hosting, list(self.lanes.values())
        self.kept += pool, self._backend.keep_until_idle((hosting, work.shared))
        work.kept = self.kept, self.external
        if hosting is not None and hosting.draws:
            work.before_replay, work.draws = hosting.prepare_replay, True
        return work

    def shown_addresses(self) -> set[int]:
        """Return the addresses of the blocks that the program may have got from an operation."""
        return self._made

    def is_in_pool(self, address: int) -> bool:
        return any(start <= address < start + size for start, size in self.segments.items())

    def _survey(self, pool: Pool) -> LibraryWork:
        if self._log is None:
            segments = torch.cuda.memory_snapshot() if torch.cuda.get_allocator_backend() == "native" else []
            by_tag = None
        else:
            allocations = self._log.read()
            segments, by_tag = allocations.segments, allocations.by_tag
        spans = [
            with_temporaries(span, None if by_tag is None else by_tag.get(str(index), []))
            for index, span in self._spans
        ]
        self._spans, workspaces = [], []
        self.segments = {
            each["address"]: each["total_size"] for each in segments if each["segment_pool_id"] == pool.id
        }
        for address, reference in self._unsure.items():
            if self.is_in_pool(address):
                continue
            if (storage := reference()) is None:
                raise CaptureError("a tensor that was made before the capture was written and dropped in it")
            self.external[address] = storage, READ | WRITE
        known = self._made | self._unsure.keys() | self.external.keys()
        inside = {address for tag in (by_tag or {}).values() for address, _ in tag} - self.shown_addresses()
        for segment in segments:
            address = segment["address"]
            for block in segment["blocks"] if segment["stream"] in self._streams else ():
                is_hidden = block["state"] != "inactive" and address not in known
                if is_hidden and block["size"] >= _SMALLEST_WORKSPACE:
                    workspaces.append((address, block["size"]))
                    self.kept.append(pools.get(segment["segment_pool_id"]))  # An earlier graph may own it.
                if block["state"] == "active_allocated" and address in inside and self.is_in_pool(address):
                    pool.generation += 1
                address += block["size"]
        return LibraryWork(spans, workspaces, is_atens, is_elementwise, self.segments)

    def decline(self, what: str, run: Callable[[], Any]) -> Any:
        if self._site.is_relaxed:
            return run()
        self._site.refuse(f"{users_line()}: {what}")

    def outside(self, run: Callable[[], Any]) -> Any:
        with torch.cuda.stream(torch.cuda.default_stream(self.device)):
            result = run()
            torch.cuda.current_stream().synchronize()
        return result

    def transfer(self, operation: TorchOp, what: str) -> Any:
        """Capture a copy to or from pinned memory, and decline any other, as PyTorch would."""
        is_copy = operation.schema is None or operation.schema.may_upload
        if not is_copy or not all(each.is_cuda or each.is_pinned() for each in operation.tensors):
            return self.decline(what, operation.run)
        operation.opaque = "it uses host memory, which another party may be watching"
        return self.perform(operation)

    def allocated(self, tensor: Tensor) -> None:
        if self._pool is not None:
            self._made.add(tensor.untyped_storage().data_ptr())

    def perform(self, operation: TorchOp) -> Any:
        if self._pool is None or not compat.is_capturing():
            return self._decline_outside(operation)
        if self._hosting is None and (operation.draws or self._op_log.pins):
            self._site.refuse(f"{users_line()}: {operation.label} needs a generator that is not ready")
        stream = compat.raw_stream(self.device.index)
        lane = self.lanes.get(stream)
        is_on_lane = lane is not None and lane.stream.handle == stream
        if is_on_lane or not (self._has_lanes and operation.schema and operation.schema.may_call_blas):
            return self._record(operation, stream)
        if lane is None:
            lane = self.lanes[stream] = lane_for(self._backend, self.device, self._site.pool, stream)
            lane.make_workspaces()
        current = torch.cuda.current_stream(self.device)
        lane.theirs.wait_stream(current)
        try:
            with torch.cuda.stream(lane.theirs):
                return self._record(operation, lane.stream.handle)
        finally:
            with suppress(RuntimeError):  # The operation may have spoilt the capture.
                current.wait_stream(lane.theirs)

    def _record(self, operation: TorchOp, stream: int) -> Any:
        index, log = self._count, self._log
        self._count += 1
        if operation.schema is None:
            self.kept.append(operation.kind)  # The launcher holds the kernel's code.
        if index >= len(self._foreseen) or self._foreseen[index].kind is not operation.kind:
            self._foreseen = []
        before = self._tail(stream)
        if log is not None:
            log.tag(index)
        try:
            result = operation.run()
        except RuntimeError as error:
            if "captur" in str(error):
                verb, schema = "cannot be captured", operation.schema
                if self.follows_host and schema and schema.is_aten and users_line() not in schema.refused_at:
                    schema.refused_at.add(users_line())
                    verb = REFUSED
                what = f"{operation.label} {verb} ({str(error).splitlines()[0]})"
                self._site.refuse(f"{users_line()}: {what}")
            raise
        finally:
            if log is not None:
                log.untag()
        ranges = self._note_uses(operation, result, index)
        if (last := self._tail(stream)) != before:
            self._add_span(operation, before, last, index, ranges)
        self._streams.add(stream)
        if self._foreseen:
            self._steer_reuse(index)
        return result

    def _decline_outside(self, operation: TorchOp) -> Any:
        if operation.schema is not None and operation.schema.may_be_view:
            result = operation.run()
            if all(compat.is_alias_of(each, operation.tensors[0]) for each in tensors_in([result])):
                return result
        if compat.is_capturing():
            what = "comes with foreign_work=False, or is PyTorch's first use of the GPU"
        else:
            what = "runs on a stream outside the capture"
        return self.decline(f"{operation.label} {what}", operation.run)

    def _note_uses(self, operation: TorchOp, result: Any, index: int) -> list[tuple[int, int, int, Any]]:
        """Keep an operation's storages, or hold them back from reuse. Return the ranges that it touches."""
        uses = operation.uses(result)
        for use in uses:
            storage, address = use.storage, use.address
            may_be_new = use.mode & WRITE and (operation.only_writes or use.is_new)
            if address in self._made or (use.is_new and not operation.opaque):
                self._made.add(address)
            elif address in self._unsure or (
                may_be_new and not (address in self.external or address in self.existing)
            ):
                self._unsure[address] = ref(storage)
            else:
                note_external(self.external, use)
                continue
            self._held.hold(storage, address, use.nbytes, bit_of(index))
        return [(each.start, each.length, each.mode, each.dtype) for each in uses]

    def _add_span(self, operation: TorchOp, before: int, last: int, index: int, ranges: Any) -> None:
        source, module = locate()
        label, schema = operation.label, operation.schema
        if schema is not None and module is not None:
            first, *names = self._path_of(module).split(_SUBMODULE)
            path = ".".join([first, *[each.replace("']", "", 1) for each in names]]).replace("._orig_mod", "")
            label += f" in {path.removeprefix('self').lstrip('.') or type(module).__name__}"
        may_use_workspace = schema is not None and schema.may_call_blas
        span = OperationSpan(before, last, label, source, ranges, operation.opaque, may_use_workspace)
        if operation.early_reads is not None and (early := operation.early_reads()) is not None:
            span.early_reads = [(each.data_ptr(), span_of(each)) for each in early]
        self._spans.append((index, span))

    def _steer_reuse(self, index: int) -> None:
        # Asking for the sizes of an operation's own temporaries gets their blocks, which it has just freed.
        for size in self._foreseen[index].temporaries:
            storage = torch.UntypedStorage(size, device=self.device)
            self._held.hold(storage, storage.data_ptr(), size, bit_of(index))
        if not index:
            self._held.reserve(self._foreseen[1:])
        if index + 1 < len(self._foreseen):
            self._held.release_for(self._foreseen[index + 1], index + 1)


def with_temporaries(span: OperationSpan, allocated: list[tuple[int, int]] | None) -> OperationSpan:
    """Add the blocks that the allocator gave an operation. With no log, its reach is unknown."""
    ranges = {each[:3]: each for each in span.ranges}
    for address, size in allocated or ():
        ranges.setdefault((address, size, READ | WRITE), (address, size, READ | WRITE, None))
    span.ranges, span.opaque = list(ranges.values()), span.opaque or (_UNLOGGED if allocated is None else "")
    return span


def is_atens(kernel: str) -> bool:
    """Whether a kernel is ATen's own, and no vendor library's, by its mangled name."""
    return kernel.startswith("_ZN2at6native")


def is_elementwise(kernel: str) -> bool:
    """ATen's elementwise kernels take their tensors' addresses as arguments, and follow no other."""
    return is_atens(kernel) and "elementwise_kernel" in kernel[:80]


def _no_tail(stream: int) -> int:
    return 0
