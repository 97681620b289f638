"""PyTorch's part in one of our captures."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch.overrides import TorchFunctionMode

from infinirt_core._engine.work import READ, WRITE, foreign_access
from infinirt_core._graph.recording import Recording
from infinirt_core.libraries.torch.accelerator import accelerator
from infinirt_core.libraries.torch.cuda_graphs import RandomState
from infinirt_core.libraries.torch.tensors import IS_RECENT, Storage, Tensor, tensors_in
from infinirt_core.libraries.torch.watch.allocator import AllocationLog, Pool, pool_beside, pools
from infinirt_core.libraries.torch.watch.base import Operation, Watch, locate
from infinirt_core.libraries.torch.watch.kernels import launchers, replacing
from infinirt_core.libraries.torch.watch.rehearsal import Script
from infinirt_core.libraries.torch.watch.reuse import HeldBlocks, bit_of
from infinirt_core.libraries.torch.watch.spans import OperationSpan, Surroundings
from infinirt_core.plugin.errors import CaptureError

_HOST_READS = {"tolist", "numpy", "__array__", "__repr__", "__format__"}
# A smaller block that no tensor shows is no workspace: a generator keeps its seed in one.
_SMALLEST_WORKSPACE = 4096
_ANY_SCRIPT = Script(draws=True)


class Recorder(Watch):
    """A `Watcher`. It keeps alive what PyTorch's work uses, and learns what each node of that touches.

    `external` has each storage that was made before the capture, and how it is used, by its address.
    """

    def __init__(self, capture: Any, script: Script = _ANY_SCRIPT, paths: Mapping[int, str] = {}) -> None:
        self._context = context = capture._transfers.context
        theirs = accelerator()
        is_shared = context.dlpack_type == theirs.dlpack_type
        super().__init__(
            torch.device(theirs.type, context.index) if is_shared and theirs.joins_captures else None
        )
        if is_shared and not theirs.joins_captures:
            self.elsewhere = "can be captured only by rt.graphed on this device"
        self._capture, self._script, self._paths = capture, script, paths
        self.external: dict[int, tuple[Storage, int]] = {}
        # Addresses that are known beforehand to be of such storages.
        self.existing: Container[int] = ()
        self.segments: dict[int, int] = {}
        self.kept: list[object] = []
        self._watching, self._native = ExitStack(), ExitStack()
        self._pool: Pool | None = None
        self._log: AllocationLog | None = None
        self._random: RandomState | None = None

    def begin(self) -> None:
        super().begin()
        if self._context.has_host_access and self._capture.is_graphed:
            self._watching.enter_context(_HostReads(self))
        for launcher in launchers() if self.device is not None else ():
            self._watching.enter_context(replacing(*launcher))

    def end(self) -> None:
        super().end()
        self._watching.close()
        self._capture = None

    def begin_native(self) -> bool:
        if self.device is None or not torch.cuda.is_initialized():
            return False
        capture, driver = self._capture, self._context.driver
        self._spans: list[OperationSpan] = []
        self._streams: set[int] = set()
        # A backend that cannot list its nodes replays them as captured, so none is described.
        can_describe = "capture_tail" in driver.hooks
        self._tail: Callable[[int], int] = partial(driver.call, "capture_tail") if can_describe else _no_tail
        self.surroundings = Surroundings(partial(driver.call, "node_arguments"))
        self._held, self._count = HeldBlocks(self.device), 0
        self._foreseen = self._script.operations
        # The addresses of what was allocated in the capture, and of what may have been, with its storage.
        self._made: set[int] = set()
        self._unsure: dict[int, ref[Storage]] = {}
        with ExitStack() as stack:
            if can_describe and IS_RECENT and torch.cuda.get_allocator_backend() == "native":
                self._log = stack.enter_context(AllocationLog(self.device).open())
            torch.cuda.current_blas_handle()  # cuBLAS cannot make a thread's handle in a capture.
            # Only results that are copied out at once are safe from the replays of graphs that share memory.
            pool = pool_beside(capture._pool if capture.is_graphed else None, self.device.index)
            if self._script.draws:
                random = RandomState(driver, capture.origin.handle, self.device, self._script.generators)
                if random.begin_capture():
                    self._random = random
                    stack.callback(random.end_capture)
            stack.enter_context(pool.in_use())
            # A weight's cast from before would go stale, and one from the capture holds no values yet.
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            self._pool, self._native = pool, stack.pop_all()
        return self._random is not None

    def end_native(self, recording: Recording | None) -> Sequence[OperationSpan]:
        if self._pool is None:
            return ()
        pool, self._pool, self._held = self._pool, None, HeldBlocks(self.device)
        with self._native:
            if recording is not None:
                self._survey(pool)
        if recording is None:
            return ()
        self.kept += pool, self._random, self.external
        recording.foreign_blocks = self.segments
        if self._random is not None and self._random.was_drawn_from():
            recording.prologues += (self._random.prepare_replay,)
            recording.locks += (self._random.lock,)
        self.hand_over(recording)
        return self._spans

    def hand_over(self, recording: Recording) -> None:
        """Give `kept` to what must keep it alive."""
        held = self._context.handles.own_until_idle("", self.kept)
        recording.keep_alive = recording.keep_alive, held

    def is_in_pool(self, address: int) -> bool:
        return any(start <= address < start + size for start, size in self.segments.items())

    def _survey(self, pool: Pool) -> None:
        if self._log is None:
            segments = torch.cuda.memory_snapshot() if torch.cuda.get_allocator_backend() == "native" else []
        else:
            allocations = self._log.read()
            segments, self.surroundings.allocations = allocations.segments, allocations.by_tag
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
        for segment in segments:
            address = segment["address"]
            for block in segment["blocks"] if segment["stream"] in self._streams else ():
                is_hidden = block["state"] != "inactive" and address not in known
                if is_hidden and block["size"] >= _SMALLEST_WORKSPACE:
                    self.surroundings.workspaces.append(foreign_access(address, block["size"], READ | WRITE))
                    self.kept.append(pools.get(segment["segment_pool_id"]))  # It may be an earlier graph's.
                address += block["size"]

    def decline(self, what: str, run: Callable[[], Any]) -> Any:
        if self._capture.mode == "relaxed":
            return run()
        self._capture.refuse(f"{locate()[0]}: {what}")

    def outside(self, run: Callable[[], Any]) -> Any:
        with torch.cuda.stream(torch.cuda.default_stream(self.device)):
            result = run()
            torch.cuda.current_stream().synchronize()
        return result

    def transfer(self, operation: Operation, what: str) -> Any:
        """A copy to or from pinned memory is captured. PyTorch refuses any other."""
        is_copy = operation.schema is None or operation.schema.may_upload
        if not is_copy or not all(each.is_cuda or each.is_pinned() for each in operation.tensors):
            return self.decline(what, operation.run)
        operation.opaque = "it uses host memory, which another party may be watching"
        return self.perform(operation)

    def allocated(self, tensor: Tensor) -> None:
        if self._pool is not None:
            self._made.add(tensor.untyped_storage().data_ptr())

    def perform(self, operation: Operation) -> Any:
        if self._pool is None or not torch._C._cuda_isCurrentStreamCapturing():
            return self._decline_outside(operation)
        if operation.draws and self._random is None:
            self._capture.refuse(f"{locate()[0]}: {operation.label} draws from a generator that is not ready")
        index, log, stream = self._count, self._log, torch._C._cuda_getCurrentRawStream(self.device.index)
        self._count += 1
        if operation.schema is None:
            self.kept.append(operation.kind)  # It holds the kernel's code.
        if index >= len(self._foreseen) or self._foreseen[index].kind is not operation.kind:
            self._foreseen = []
        before = self._tail(stream)
        if log is not None:
            log.tag(index)
        try:
            result = operation.run()
        except RuntimeError as error:
            if "captur" in str(error):
                what = f"{operation.label} cannot be captured ({str(error).splitlines()[0]})"
                self._capture.refuse(f"{locate()[0]}: {what}")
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

    def _decline_outside(self, operation: Operation) -> Any:
        if operation.schema is not None and operation.schema.may_be_view:
            result = operation.run()
            if all(torch._C._is_alias_of(each, operation.tensors[0]) for each in tensors_in([result])):
                return result
        if torch._C._cuda_isCurrentStreamCapturing():
            what = "comes with foreign_work=False, or is PyTorch's first use of the GPU"
        else:
            what = "runs on a stream outside the capture"
        return self.decline(f"{operation.label} {what}", operation.run)

    def _note_uses(self, operation: Operation, result: Any, index: int) -> list[tuple[int, int, int, Any]]:
        """Keep its storages, or hold them back from reuse, and return the ranges that it touches."""
        ranges = []
        for storage, address, nbytes, mode, is_new, start, length, dtype in operation.uses(result):
            is_unsure = mode & WRITE and (operation.only_writes or is_new)
            if address in self._made or (is_new and not operation.opaque):
                self._made.add(address)
                self._held.hold(storage, address, nbytes, bit_of(index))
            elif address in self._unsure or (
                is_unsure and not (address in self.external or address in self.existing)
            ):
                self._unsure[address] = ref(storage)
                self._held.hold(storage, address, nbytes, bit_of(index))
            else:
                self.external[address] = storage, mode | self.external.get(address, (None, 0))[1]
            ranges.append((start, length, mode, dtype))
        return ranges

    def _add_span(self, operation: Operation, before: int, last: int, index: int, ranges: Any) -> None:
        source, module = locate()
        label, schema = operation.label, operation.schema
        if schema is not None and module is not None:
            path = self._paths.get(id(module), "").replace("._orig_mod", "").removeprefix("self").lstrip(".")
            label += f" in {path or type(module).__name__}"
        may_use_workspace = schema is not None and not schema.is_pointwise
        self._spans.append(
            OperationSpan(
                before,
                last,
                index,
                label,
                source,
                ranges,
                operation.opaque,
                may_use_workspace,
                self.surroundings,
            )
        )

    def _steer_reuse(self, index: int) -> None:
        # Asking for the sizes of an operation's own temporaries gets their blocks, which it has just freed.
        for size in self._foreseen[index].temporaries:
            storage = torch.UntypedStorage(size, device=self.device)
            self._held.hold(storage, storage.data_ptr(), size, bit_of(index))
        if index + 1 < len(self._foreseen):
            self._held.release_for(self._foreseen[index + 1], index + 1)


def _no_tail(stream: int) -> int:
    return 0


class _HostReads(TorchFunctionMode):  # type: ignore[misc]
    """Python reads a host tensor with no operation."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        run = partial(function, *args, **(kwargs or {}))
        if getattr(function, "__name__", "") in _HOST_READS and self._recorder.is_watching:
            return self._recorder.decline(f"Tensor.{function.__name__} reads values on the host", run)
        return run()
