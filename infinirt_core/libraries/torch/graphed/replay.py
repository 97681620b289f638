"""One graph of a function of PyTorch's, replayed between copies in and out."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from infinirt_core._engine.work import READ, WRITE, ByteAccess, foreign_access
from infinirt_core._graph.footprint import Footprint
from infinirt_core._graphed.buckets import Shape
from infinirt_core._graphed.cuts import Cuts
from infinirt_core._graphed.entry import launch_between
from infinirt_core._graphed.following import State
from infinirt_core.libraries.torch.graphed.arguments import Arguments
from infinirt_core.libraries.torch.graphed.gpu import Captured, Gpu
from infinirt_core.libraries.torch.graphed.results import Results
from infinirt_core.libraries.torch.graphed.stand_ins import StandIns
from infinirt_core.libraries.torch.tensors import Tensor, is_dense, is_unused, span_of
from infinirt_core.libraries.torch.watch.questions import have_same_answers


class Replay:
    """`cuts` knows the shapes of its results for a call that is shorter than the bucket.

    With `is_promised`, the user has frozen some of the state, and so answers for what no guard follows.
    """

    def __init__(
        self,
        gpu: Gpu,
        captured: Captured,
        stand_ins: StandIns,
        results: Results,
        cuts: Cuts,
        state: State,
        is_promised: bool,
    ) -> None:
        self.graph, self.results, self.cuts = captured.graph, results, cuts
        self.is_blind, self.asks_questions = captured.is_blind, bool(captured.questions.asked)
        self._gpu, self._stand_ins, self._asked = gpu, stand_ins, captured.questions.asked
        self._executable = self.graph._prepared()
        arrays = [each for each in state.foreign_arrays if torch.is_tensor(each)]
        followed = {each.untyped_storage() for each in arrays if is_dense(each)}
        inputs = [each.untyped_storage() for each in stand_ins.tensors]
        # Work that no watch saw, such as an extension's, finds its tensors in the state.
        modes = dict(captured.external)
        modes |= dict.fromkeys([*followed, *inputs] if captured.is_blind else (), READ | WRITE)
        self._kept = captured.kept, modes
        is_writing = any(mode & WRITE for mode in modes.values())
        self._is_written = [bool(modes.pop(each, 0) & WRITE) for each in inputs]
        self._written = [place for place, is_written in enumerate(self._is_written) if is_written]
        accesses = [foreign_access(each.data_ptr(), each.nbytes(), mode) for each, mode in modes.items()]
        self._footprint = Footprint(accesses) if is_writing else None
        self._unfollowed = [] if is_promised else [each for each in modes if each not in followed]
        # Under grad mode, a tensor that comes to require its gradient takes the call from the graph.
        self._frozen = [each for each in arrays if not each.requires_grad] if torch.is_grad_enabled() else []
        is_optimising = any(isinstance(each, torch.optim.Optimizer) for each in state.objects)
        leaves = arrays if is_optimising or "grad" in state.names.read else []
        self._gradients = [(each, each.grad) for each in leaves if each.is_leaf and each.requires_grad]
        self._last_stream: object = None

    def blocks(self) -> dict[int, int]:
        storages = [each.untyped_storage() for each in self._stand_ins.tensors]
        return {each.data_ptr(): each.nbytes() for each in storages} | (
            self.graph._use().foreign_blocks or {}
        )

    def is_stale(self) -> bool:
        """Whether a tensor that it reads, and that no guard can reach, has been dropped or replaced."""
        has_new_gradient = self._gradients and any([each.grad is not old for each, old in self._gradients])
        return bool(has_new_gradient or (self._unfollowed and any(map(is_unused, self._unfollowed))))

    def needs_autograd(self) -> bool:
        return any([each.requires_grad for each in self._frozen])

    def is_aliased(self, arguments: Arguments) -> bool:
        """Whether working on copies of the arguments could give another result than working on them."""
        if self._footprint is None:
            return False
        return self._footprint.conflicts(list(map(_access_of, arguments.tensors)), self._is_written)

    def has_same_answers(self) -> bool:
        """Whether the values that its stand-ins hold now lead down the path that was captured."""
        return have_same_answers(self._asked)

    def run(self, arguments: Arguments, shapes: list[Shape] | None) -> Any:
        """The call's result, or `NotImplemented` if its arguments would lead down another path."""
        stream = self._gpu.current_stream()
        if stream is None:
            return self._gpu.relay(partial(self.run, arguments, shapes))
        if stream is not self._last_stream:
            self._gpu.note_use(self._stand_ins.tensors)
            self._last_stream = stream
        return launch_between(self._executable, stream, self._copy_in, self._copy_out, (arguments, shapes))

    def _copy_in(self, call: tuple[Arguments, Any]) -> bool:
        self._stand_ins.fill(call[0])
        return not self._asked or self.has_same_answers()

    def _copy_out(self, call: tuple[Arguments, Any]) -> Any:
        arguments, shapes = call
        if self._written:
            self._stand_ins.write_back(arguments, self._written)
        return self.results.make(arguments, shapes, self._gpu.copy)


def _access_of(tensor: Tensor) -> ByteAccess:
    return foreign_access(tensor.data_ptr(), span_of(tensor), READ)
