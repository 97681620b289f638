"""The two ways in which a function's Python is run towards a graph: a call under watch, and a capture."""

from __future__ import annotations

import pickle
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch

from infinirt_core._graph.record.pool import GraphPool
from infinirt_core._graph.record.watchers import UncapturedWork
from infinirt_core._graphed.call import Call
from infinirt_core._graphed.cuts import Cuts, Outline
from infinirt_core._graphed.following import State
from infinirt_core._graphed.pauses import CHANGES_STATE
from infinirt_core._graphed.trace import Options, changed_nothing
from infinirt_core.libraries.torch.graphed.arguments import Arguments, Uncapturable
from infinirt_core.libraries.torch.graphed.gpu import Gpu
from infinirt_core.libraries.torch.graphed.replay import Replay
from infinirt_core.libraries.torch.graphed.results import Results, take_apart
from infinirt_core.libraries.torch.graphed.stand_ins import StandIns
from infinirt_core.libraries.torch.models import is_compiled
from infinirt_core.libraries.torch.tensors import layout_of
from infinirt_core.libraries.torch.watch.kernels import INDUCTOR_LAUNCHER
from infinirt_core.libraries.torch.watch.rehearsal import AUTOGRAD, Rehearsal, Script


class Runs:
    """`pools` has the function's own pool on each device."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.pools: dict[Gpu, GraphPool] = {}

    def rehearse(self, rehearsal: Rehearsal, arguments: Arguments, state: State) -> tuple[Any, Outline | str]:
        """Call it under watch. Return the result, and its outline or why no replay could equal the call."""
        call = arguments.call
        layouts, seed = list(map(layout_of, arguments.tensors)), _host_generators()
        result = self.watch(rehearsal, state, call, call.args)
        if rehearsal.obstacle:
            return result, rehearsal.obstacle
        is_same = layouts == list(map(layout_of, arguments.tensors)) and seed == _host_generators()
        if not (is_same and changed_nothing(self.options, call, state)) or state.logged_tensors():
            return result, CHANGES_STATE
        try:
            _, tensors, outline = take_apart(result, shared_ids(arguments, state))
        except Uncapturable as obstacle:
            return result, str(obstacle)
        is_differentiated = torch.is_grad_enabled() and any(each.grad_fn is not None for each in tensors)
        return result, AUTOGRAD if is_differentiated else outline

    def watch(self, rehearsal: Rehearsal, state: State, call: Call, values: Any) -> Any:
        with _fit_for_capture(state):
            return rehearsal.watch(partial(call.invoke, self.options.function, values))

    def capture(
        self, gpu: Gpu, arguments: Arguments, stand_ins: StandIns, state: State, script: Script, cuts: Cuts
    ) -> Replay:
        """Nothing runs. Any failure is raised as `Uncapturable`: a plain call raises the user's again."""
        options = self.options
        pool = options.pool or self.pools.setdefault(gpu, GraphPool())
        run = partial(arguments.call.invoke, options.function, arguments.values_with(stand_ins.tensors))
        try:
            with _fit_for_capture(state):
                captured = gpu.capture(run, pool, script, state, stand_ins.tensors)
            is_temporary = (lambda tensor: False) if options.reuse_outputs else captured.is_temporary
            results = Results(captured.result, arguments, stand_ins.tensors, state.shared(), is_temporary)
            cuts.learn(arguments.fit.bucket, results.outline)
            return Replay(gpu, captured, stand_ins, results, cuts, state, bool(options.promised))
        except (UncapturedWork, Exception) as error:
            state.take_back_tensors()
            is_refusal = isinstance(error, (UncapturedWork, Uncapturable))
            reason = str(error) if is_refusal else f"its capture raised {error!r}".partition("\\n")[0]
            raise Uncapturable(reason) from error


def shared_ids(arguments: Arguments, state: State) -> set[int]:
    """The ids of the objects that a result may hold as they are."""
    roots = arguments.call.leaves.roots
    return state.shared().keys() | {id(each) for each in roots if not torch.is_tensor(each)}


def _host_generators() -> object:
    """The state of Python's and NumPy's global generators, from which libraries draw unseen."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


@contextmanager
def _fit_for_capture(state: State) -> Iterator[None]:
    """Settings that change no result, and that compiled code does not check."""
    with ExitStack() as stack:
        # `torch.tensor(..., device=...)` then uploads through an operation that a watch can see.
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        if any(map(is_compiled, (*state.wrappers, *state.models))):
            import_module(INDUCTOR_LAUNCHER)
            # Inductor would pass one buffer from kernel to kernel, which puts them all in one order.
            stack.enter_context(import_module("torch._inductor.config").patch(allow_buffer_reuse=False))
        yield
