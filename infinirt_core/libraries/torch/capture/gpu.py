"""Captures a function of PyTorch's on a GPU, and finds the stream to replay it on."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from infinirt_core import Error, Stream
from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.accelerator import accelerator
from infinirt_core.libraries.torch.arrays import watches
from infinirt_core.libraries.torch.capture.allocator import pool_beside
from infinirt_core.libraries.torch.capture.captured import FunctionWatch, TorchCaptured
from infinirt_core.libraries.torch.capture.cuda_graphs import capturing_generators, on_stream, stream_with
from infinirt_core.libraries.torch.capture.dry_run import DryRun
from infinirt_core.libraries.torch.capture.kernels import showing_launches
from infinirt_core.libraries.torch.capture.lanes import CaptureLane, lane_for
from infinirt_core.libraries.torch.capture.own_graphs import OwnGraph, OwnGraphWatch
from infinirt_core.libraries.torch.capture.recorder import Recorder
from infinirt_core.libraries.torch.capture.streams import holding_back_device_waits
from infinirt_core.libraries.torch.capture.submodules import Submodules
from infinirt_core.libraries.torch.capture.warm_up import OpLog, WarmUpWatch
from infinirt_core.libraries.torch.capture.watch import fit_for_capture
from infinirt_core.libraries.torch.state import MOST_COMPARED_BYTES
from infinirt_core.libraries.torch.storages import Tensor, host_tensor_count, span_of
from infinirt_core.libraries.torch.training.capturing import clear_the_way
from infinirt_core.plugin.arrays import Backend, Captured, EagerCall, LibraryWork, Run, WarmUp
from infinirt_core.plugin.errors import Uncapturable
from infinirt_core.plugin.patching import replacing

_WORTH_EMPTYING = 16 << 20
# Graphs take at most a quarter of the device, so a program that peaks below this share still fits.
_MOST_PEAK_SHARE = 0.7


class TorchDevice:
    """The `GraphDevice` for one of PyTorch's devices. `place` is its `torch.device`, and `device` ours."""

    # Whether a graph can be cut in parts.
    can_break = True

    def __init__(self, place: Any, backend: Backend) -> None:
        self._theirs = accelerator()
        self._module = self._theirs.module
        self.place, self._backend, self.device = place, backend, backend.device
        # Our wrappers of PyTorch's own streams, which live for ever, by their handles.
        self._streams: dict[int, Stream] = {}
        self._relay: Any = None
        if self._theirs.type == "cuda":
            compat.on_out_of_memory(self._give_way)

    def _give_way(self, index: int, *sizes: int) -> None:
        """Release our graphs when PyTorch runs out of memory. That allocation fails, but the next may fit."""
        if index == self.place.index:
            self._backend.release_graphs()

    def holds(self, array: Tensor) -> bool:
        return bool(array.device == self.place)

    def synchronize(self) -> None:
        self._module.synchronize(self.place)

    def on_current_stream(self, queue_work: Callable[[Stream], Any]) -> Any:
        handle = self._theirs.current_handle(self.place.index)
        if handle in self._streams:
            return queue_work(self._streams[handle])
        current = self._module.current_stream(self.place)
        if not self._theirs.is_external(current):
            return queue_work(self._streams.setdefault(handle, self.device.wrap_stream(handle)))
        # Another library's stream may be destroyed at any time, so the work goes to one of PyTorch's own.
        self._relay = self._relay or self._module.Stream(self.place)
        self._relay.wait_stream(current)
        try:
            with self._module.stream(self._relay):
                return self.on_current_stream(queue_work)
        finally:
            current.wait_stream(self._relay)

    def memory(self) -> tuple[int, int]:
        module, index = self._module, self.place.index
        # `memory_allocated` and its like take ten times as long, to flatten all the statistics.
        (free, total), stats = module.mem_get_info(index), module.memory_stats_as_nested_dict(index)
        used, reserved = (stats[each]["all"]["current"] for each in ("allocated_bytes", "reserved_bytes"))
        most = int(total * self._theirs.memory_fraction(index))
        return min(free + reserved, most) - used, most

    def warm_up(self, run: Run, is_dry: bool) -> tuple[Any, WarmUp]:
        watch = (DryRun if is_dry else WarmUpWatch)(self.place, run, self.can_break)
        with ExitStack() as stack:
            stack.enter_context(fit_for_capture())
            if run.tracer is not None:
                handle = run.tracer.stand_in_for(self._theirs.current_handle(self.place.index))
                stack.enter_context(torch.cuda.stream(stream_with(handle, self.place)))
            return watch.watch(run.call), watch.findings()

    def call_eagerly(self, eager: EagerCall) -> Any:
        return watches.active[-1].call_eagerly(eager) if watches.active else eager.call(eager.arrays)

    def submodules(self, whole: Collection[object], reachable: Collection[object], graph: Any) -> Submodules:
        if not any(issubclass(type(each), torch.nn.Module) for each in reachable):
            raise Uncapturable("it has no modules")
        return Submodules(self.place, whole, graph)

    def peak_bytes(self) -> int:
        return int(self._module.max_memory_allocated(self.place))

    def make_way(self, run: Run, warm_up: WarmUp) -> None:
        """Prepare autograd for a capture, or refuse one whose kept activations would not fit in memory."""
        notes = warm_up.notes.training
        if notes.has_history and self.peak_bytes() + warm_up.nbytes > _MOST_PEAK_SHARE * self.memory()[1]:
            raise Uncapturable("the program needs too much of the device's memory to keep its activations")
        clear_the_way(run, notes)

    def capture(self, run: Run, warm_up: WarmUp) -> tuple[Any, Captured]:
        self.make_way(run, warm_up)
        lane, recorder = lane_for(self._backend, self.place, run.pool), _FunctionRecorder(warm_up.notes, run)
        with holding_back_device_waits(), lane.lock, fit_for_capture(), recorder.recording_events_again():
            recorder.sharers = sharers = warm_up.notes.training.sharers or run.pool
            if run.room or (sharers is not run.pool and warm_up.nbytes > _WORTH_EMPTYING):
                torch.cuda.empty_cache()  # The pool that has been outgrown, or the warm-up's activations.
            with on_stream(lane.stream.handle, self.place):
                pool = pool_beside(sharers, self.place.index, run.room)
            lane.make_workspaces()
            recorder.lanes[lane.stream.handle] = lane
            with (
                hiding_capture(),
                run.capture(lane.stream, [recorder]) as graph,
                torch.cuda.stream(lane.theirs),
            ):
                recorder.prepare(run, warm_up.notes)
                recorder.follow_events()
                recorder.lane = lane
                result = recorder.call(run, warm_up.notes)
        if host_tensor_count(result) != warm_up.notes.host_results:  # As attention's seed is.
            raise Uncapturable("a result is on the host in a plain call, and on the device in a capture")
        # PyTorch gives a replay its generator's seed only if the capture has advanced that.
        is_seed_unsure = warm_up.notes.generators or not recorder.work.draws
        if recorder.autograd.has_rewound and warm_up.draws and is_seed_unsure:
            raise Uncapturable("it takes back all its draws from a generator")
        external = [use for address, use in recorder.external.items() if not recorder.is_in_pool(address)]
        has_unseen_work = not recorder.work.is_whole
        captured = TorchCaptured(
            graph, run, recorder, external, recorder.is_in_pool, has_unseen_work, pool, lane.lock
        )
        captured.kept = recorder.kept
        return result, captured


class OwnGraphsDevice(TorchDevice):
    """A device whose work PyTorch's own graph captures and replays, since we cannot read its nodes."""

    can_break = False

    def __init__(self, place: Any, backend: Backend) -> None:
        super().__init__(place, backend)
        self._wrapping = self.device.stream(name="PyTorch's capture")

    def capture(self, run: Run, warm_up: WarmUp) -> tuple[Any, Captured]:
        with holding_back_device_waits(), capturing_generators, fit_for_capture():
            # A capture begins by writing the generator's state, which a running replay may be reading.
            self._backend.wait_until_idle()
            own, (stream, lane) = OwnGraph(self.place, run.pool, run.room), self._capture_stream(run.pool)
            keeper = _FunctionOwnGraphWatch(self.place, own)
            begin_again = partial(self._backend.begin_capture, self._theirs.handle_of(stream))
            # Our own capture holds the replay, and refuses work of ours that PyTorch's graph would miss.
            with keeper.recording_events_again(), run.capture(self._wrapping, []) as graph:
                with self._module.stream(stream), own.capturing(warm_up.notes.generators, begin_again):
                    result = keeper.watch(run, warm_up.notes)
                held = self._backend.keep_until_idle((own, lane, keeper.kernels))
                own.queue_on(self._wrapping, held)
        # Nothing tells whether an extension has added work that no watch saw.
        captured = TorchCaptured(graph, run, keeper, keeper.external.values(), own.holds, True)
        captured.work = LibraryWork(blocks=own.segments, draws=keeper.may_draw)
        return result, captured

    def _capture_stream(self, pool: object) -> tuple[Any, object]:
        """Return PyTorch's stream to capture on, and the lane that owns it, if any."""
        if not self._theirs.joins_captures:
            # Streams come from a pool for each priority, and programs seldom use this one.
            return self._module.Stream(self.place, priority=-1), None
        lane = lane_for(self._backend, self.place, pool)
        lane.make_workspaces(may_run=True)  # hipBLASLt cannot make its handle in a capture.
        lane.stream.synchronize()
        return lane.theirs, lane


_gpus: dict[tuple[Any, bool], TorchDevice] = {}


def gpu_for(tensors: Collection[Tensor], open_backend: Callable[[int, int], Backend]) -> TorchDevice:
    """Return the device of the tensors, apart from small ones on the host, or with none, the current one."""
    theirs = accelerator()
    place = next((each.device for each in tensors if each.device.type == theirs.type), None)
    if place is None and not tensors and theirs.module.is_initialized():
        place = torch.device(theirs.type, theirs.module.current_device())
    if place is None:
        raise Uncapturable("it runs on the CPU, or on a device that is not NVIDIA's, AMD's or Ascend's")
    for tensor in [each for each in tensors if each.device != place]:
        # The device may still be writing pinned memory.
        if not tensor.is_cpu or tensor.is_pinned() or span_of(tensor) > MOST_COMPARED_BYTES:
            raise Uncapturable(
                f"an argument is on another device, or is on the CPU and pinned or over "
                f"{MOST_COMPARED_BYTES >> 10} KiB; move it to {place} first"
            )
    if theirs.module.get_allocator_backend() != "native":
        raise Uncapturable("PyTorch does not use its own caching allocator")
    if (key := (place, theirs.has_readable_graphs)) not in _gpus:
        try:
            backend = open_backend(theirs.dlpack_type, place.index)
        except Error as error:
            raise Uncapturable(str(error)) from None
        if theirs.has_readable_graphs and not (capability := backend.device.capabilities["foreign_capture"]):
            raise Uncapturable(capability.reason)
        kind = TorchDevice if theirs.has_readable_graphs else OwnGraphsDevice
        _gpus.setdefault(key, kind(place, backend))
    return _gpus[key]


@contextmanager
def hiding_capture() -> Iterator[None]:
    """Hide the capture from libraries that ask, and would then choose other kernels than in a plain call."""

    def wrap(is_capturing: Callable[[], bool]) -> Callable[[], bool]:
        return lambda: is_capturing() and not any(isinstance(each, FunctionWatch) for each in watches.active)

    with ExitStack() as stack:
        for module in {accelerator().module, torch.cuda}:  # transfer_to_npu copies the NPU's to `torch.cuda`.
            stack.enter_context(replacing(module, "is_current_stream_capturing", wrap))
        yield


class _FunctionRecorder(FunctionWatch, Recorder):
    lane: CaptureLane

    def __init__(self, op_log: OpLog, run: Run) -> None:
        Recorder.__init__(self, op_log, run.path_of)

    def begin(self, site: Any) -> None:
        self._callers_stream = torch.cuda.current_stream(site.backend.index)
        super().begin(site)

    def end_native(self, has_succeeded: bool) -> LibraryWork | None:
        """Leave what the graph uses to its cache entry, so that it is freed as soon as that is dropped."""
        work = super().end_native(has_succeeded)
        if work is not None:
            self.work, work.kept, work.breaks = work, None, len(self.stages.all) - 1
        return work

    def can_cut(self) -> bool:
        """Whether only the capture's stream was used. Work on another is neither before a break nor after."""
        is_alone = self.events is not None and self.events.is_unused()
        return is_alone and compat.raw_stream(self.device.index) == self.lane.stream.handle

    def cut(self, run_stage: Callable[[Stream], None]) -> None:
        self.lane.stream.eager(run_stage)


class _FunctionOwnGraphWatch(FunctionWatch, OwnGraphWatch):
    can_train = False

    def __init__(self, place: Any, graph: OwnGraph) -> None:
        OwnGraphWatch.__init__(self, place, graph)
        self._callers_stream = accelerator().module.current_stream(place)

    def watch(self, run: Run, op_log: OpLog) -> Any:
        self.prepare(run, op_log)
        self.follow_events()
        try:
            with hiding_capture(), showing_launches(), self.watching():
                return self.call(run, op_log)
        finally:
            torch.clear_autocast_cache()  # A cast from the capture holds no values yet.
