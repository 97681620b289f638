"""Stands in for a GPU, so that all of `graphed` but the native capture runs on the CPU."""

from functools import partial
from types import FunctionType
from weakref import WeakKeyDictionary, ref

import pytest
import torch
from torch.utils._pytree import tree_map_only

import infinirt_core as rt
from infinirt_core.libraries.torch.capture import gpu
from infinirt_core.libraries.torch.capture.captured import FunctionWatch, TorchCaptured
from infinirt_core.libraries.torch.capture.watch import Watch
from infinirt_core.libraries.torch.storages import tensor_count, tensors_in
from infinirt_core.libraries.torch.training import gradients

CPU = torch.device("cpu")
_moved = WeakKeyDictionary()
_DISPATCH, _TOLIST = Watch.dispatch, torch.Tensor.tolist


def install(patch=None):
    """From now on, or until `patch` is undone, PyTorch's CPU tensors are captured and replayed."""
    emulated, patch = EmulatedGpu(), patch or pytest.MonkeyPatch()
    patch.setattr(gpu, "gpu_for", lambda tensors, open_backend: emulated)
    patch.setattr(Watch, "dispatch", _as_machinery(_dispatch_with_uploads))
    patch.setattr(torch.Tensor, "tolist", _as_machinery(_download), raising=False)
    patch.setattr(gradients, "disown", lambda storage, pool: setattr(storage, "pool", pool))
    patch.setattr(gradients, "move_out", _move_out)
    # A tape is slower than the plain call.
    patch.setattr("infinirt_core._graphed.maker.race_for", lambda *arguments: None)


def _move_out(storage):
    """The tape keeps the memory, and the storage gets a copy."""
    if not hasattr(storage, "_swap_data_ptr_"):
        pytest.skip("the emulation cannot move a storage in this PyTorch")
    _moved[storage] = memory = storage.clone()
    storage._swap_data_ptr_(memory)
    del storage.pool


def _as_machinery(function):
    """Reasons never name its lines."""
    return FunctionType(function.__code__, globals() | {"__name__": gpu.__name__})


def _dispatch_with_uploads(watch, op, types, args, kwargs):
    """As on a GPU, each call gets its own copy of what `torch.tensor` has made."""
    is_lift = op is torch.ops.aten.lift_fresh.default and watch.is_watching and watch.device == CPU
    if is_lift and args[0].untyped_storage().resizable():
        op, args = torch.ops.aten.clone.default, (watch.upload(lambda: args[0], []),)
    return _DISPATCH(watch, op, types, args, kwargs)


def _download(tensor):
    """`tolist` reads a CPU tensor with no operation that a watch could see."""
    if not torch._C._len_torch_dispatch_stack():
        return _TOLIST(tensor)
    return [each.tolist() for each in tensor] if tensor.ndim else tensor.item()


class Tape(Watch):
    """Records operations on the CPU, then undoes their writes, as if they had been captured.

    As a graph does, it keeps the memory that it made, and only points to any other.
    """

    def __init__(self):
        super().__init__(CPU)
        self.steps, self.made, self.stage = [], set(), None
        self._saved, self._seeds = {}, {}

    def record(self, function):
        seed = torch.get_rng_state()
        try:
            with self.watching():
                return function()
        finally:
            torch.clear_autocast_cache()
            torch.set_rng_state(seed)
            self.undo()

    def undo(self):
        for storage, before in self._saved.items():
            storage.copy_(before)
        for generator, before in self._seeds.items():
            generator.set_state(before)

    def upload(self, run, tensors):
        self.made.add((uploaded := run()).untyped_storage())
        return uploaded

    def allocated(self, tensor):
        self.made.add(tensor.untyped_storage())

    def perform(self, operation):
        for tensor in operation.tensors:  # Even those that it is said only to read.
            if (storage := tensor.untyped_storage()) not in self._saved:
                self._saved[storage] = storage.clone()
        if operation.generator is not None:
            self._seeds.setdefault(operation.generator, operation.generator.get_state())
        function, args, kwargs = operation.run.func, operation.run.args, operation.run.keywords
        args, kwargs = tree_map_only(torch.Tensor, lambda each: _View(each, self.made), (args, kwargs))
        result = operation.run()
        uses = operation.uses(result)
        self.made |= {use.storage for use in uses if use.is_new}
        targets = [each.untyped_storage() for each in tensors_in([result])]
        new = [
            storage if any(use.is_new and use.storage is storage for use in uses) else None
            for storage in targets
        ]
        stage, self.stage = self.stage, None
        for storage in filter(None, new) if stage else ():
            storage.fill_(0)  # Unlike a capture, a tape goes on to compute with it.
        self.steps.append((stage or partial(_run_again, function, args, kwargs, new), uses))
        return result


class _View:
    def __init__(self, tensor, made):
        storage = tensor.untyped_storage()
        self._storage = (
            (lambda: _moved.get(storage, storage))
            if storage in made or not storage.nbytes()
            else ref(storage)
        )
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._dtype, self._is_conj, self._is_neg = tensor.dtype, tensor.is_conj(), tensor.is_neg()

    def tensor(self):
        tensor = torch.empty(0, dtype=self._dtype).set_(self._storage(), *self._layout)
        torch._C._set_conj(tensor, self._is_conj), torch._C._set_neg(tensor, self._is_neg)
        return tensor


def _run_again(function, args, kwargs, storages):
    with torch.inference_mode(), torch.autocast("cpu", enabled=False):
        args, kwargs = tree_map_only(_View, _View.tensor, (args, kwargs))
        for storage, fresh in zip(storages, tensors_in([function(*args, **kwargs)]), strict=True):
            if storage is not None:
                _moved.get(storage, storage).copy_(fresh.untyped_storage())


class _FunctionTape(FunctionWatch, Tape):
    def outside(self, run):
        return run()

    def upload_once(self, run):
        self.uploads.append(run())
        return self.uploads[-1]

    def use_generator(self, access):
        super().use_generator(access)
        self.steps += [(access, [])] * self._op_log.draws

    def can_cut(self):
        return True

    def cut(self, run_stage):
        self.stage = run_stage


class _Captured(TorchCaptured):
    def note_use(self, tensors):
        pass

    def data_guards_hold(self):
        self.stream.synchronize()
        return super().data_guards_hold()

    def survivors(self):
        counts = self._counts | dict.fromkeys(self._made, 1)
        return [each.data_ptr() for each, count in counts.items() if tensor_count(each) >= count]

    def evacuate(self):
        """Each graph has memory of its own."""


class EmulatedGpu(gpu.TorchDevice):
    def __init__(self):
        self.place, self.device = CPU, rt.device("cpu")
        self._stream = self.device.stream()

    def synchronize(self):
        self._stream.synchronize()

    def peak_bytes(self):
        return 0

    def memory(self):
        return self.device._driver.mem_info()

    def on_current_stream(self, queue_work):
        try:
            return queue_work(self._stream)
        finally:
            self._stream.synchronize()

    def capture(self, run, warm_up):
        self.make_way(run, warm_up)
        tape = _FunctionTape()
        tape.prepare(run, warm_up.notes)
        with gpu.fit_for_capture():
            result = tape.record(partial(tape.call, run, warm_up.notes))
        steps = [again for again, _ in tape.steps]
        with run.capture(self._stream, []) as graph:
            self._stream.eager(lambda stream: (stream.synchronize(), [again() for again in steps]))
        external = {}
        for use in (use for _, uses in tape.steps for use in uses if use.storage not in tape.made):
            external[use.storage] = external.get(use.storage, 0) | use.mode
        made = {each.data_ptr() for each in tape.made}
        captured = _Captured(graph, run, tape, external.items(), made.__contains__, False)
        captured.stream, captured.kept = self._stream, tape.made
        return result, captured
