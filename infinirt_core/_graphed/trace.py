"""One run of a graphed function in a capture, and what it left."""

from __future__ import annotations

import gc
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from infinirt_core._api.importing import from_dlpack
from infinirt_core._api.tensor import TensorView
from infinirt_core._engine.param import Param
from infinirt_core._engine.work import READ, WRITE, ByteAccess, foreign_access
from infinirt_core._graph.control import ConditionalWork, EagerWork
from infinirt_core._graph.footprint import Footprint
from infinirt_core._graph.record.pool import Arena, GraphPool
from infinirt_core._graph.recording import Recording
from infinirt_core._graphed.buckets import Buckets
from infinirt_core._graphed.call import Call, Role
from infinirt_core._graphed.cuts import Cuts, Outline
from infinirt_core._graphed.following import State, refusal
from infinirt_core._graphed.inputs import StandIns, args_with, package_name
from infinirt_core._graphed.libraries import as_array_of, on_stream
from infinirt_core._graphed.pytree import Leaves, Unfollowable, leaves_of, rebuilt
from infinirt_core._memory.allocation import Allocation
from infinirt_core._memory.allocator import Block
from infinirt_core.plugin.errors import ArgumentTypeError

_MAY_BE_PYTHON = ("eager", "host", "conditional")


@dataclass(frozen=True)
class Options:
    function: Callable[..., Any]
    whole: frozenset[int]
    static: frozenset[str]
    promised: frozenset[str]
    buckets: Buckets | None
    reuse_outputs: bool
    pool: GraphPool | None


class Trace:
    """`inputs` stand in for the call's tensors. `result` is the function's, with `outputs` as its tensors.

    It `changed_copies` if the function changed a container that it was given a copy of, and
    `keeps_containers` if the graph holds one of its arguments' containers. It `views_pinned_memory` if Python
    may have read or written such.
    """

    def __init__(
        self, options: Options, call: Call, state: State, stand_ins: StandIns, pool: GraphPool
    ) -> None:
        self.stand_ins, self.inputs = stand_ins, stand_ins.tensors
        # Other graphs' stand-ins may lie in the same allocations.
        self._other_views = {each._allocation: each._allocation.views - 1 for each in self.inputs}
        # The function gets views of its own, so that it can be seen to keep one.
        args = args_with(call, [each[...] for each in self.inputs])
        args = [
            Param(name) if role == Role.PARAM else value
            for name, role, value in zip(call.names, call.roles, args, strict=True)
        ]
        before = call.with_args(tuple(args)).leaves
        counts = _reference_counts(before)
        packages = set(map(package_name, call.leaves.tensors + state.foreign_arrays))
        capture = call.stream.capture(pool=pool)
        capture.is_graphed = True
        with capture as self.graph, on_stream(packages, call.stream):
            result = call.invoke(options.function, args)
            self._keep_result(result, call, state)
        del result
        self._works = _works_of(recording := self.graph._use())
        self._made = _made_in(recording)
        self.has_python_work = not recording.kinds.isdisjoint(_MAY_BE_PYTHON) and any(
            map(_is_users_function, self._works)
        )
        self.views_pinned_memory = capture.has_host_views
        self.keeps_containers = self.has_python_work and _reference_counts(before) != counts
        self.changed_copies = not _is_unchanged(call, tuple(args), before)
        self.cuts = Cuts(call.fit, options.whole)
        self.cuts.learn(call.fit.bucket, self.outline)

    def _keep_result(self, result: object, call: Call, state: State) -> None:
        self._shared = state.shared()
        try:
            leaves = leaves_of(result, self._shared)
        except Unfollowable as error:
            raise ArgumentTypeError(
                f"a graphed function cannot return result{error.path}: {error.reason}"
            ) from None
        if leaves.has_host_arrays or leaves.roots:
            raise ArgumentTypeError(
                "a graphed function returns tensors and constants, in containers or plain objects, "
                "not host arrays, buffers or functions"
            )
        self._shared = {
            key: self._shared[key] for key in leaves.key if type(key) is int and key in self._shared
        }
        self.outline = Outline(leaves.key, [tuple(each.shape) for each in leaves.tensors])
        self.output_packages = list(map(package_name, leaves.tensors))
        # Views of our own, so that the function's can be seen to be dropped.
        self.outputs = [
            (from_dlpack(tensor, call.stream) if package else tensor)[...]
            for tensor, package in zip(leaves.tensors, self.output_packages, strict=True)
        ]
        self.result = rebuilt(result, iter(self.outputs), self._shared, {})

    def survivors(self) -> list[Allocation]:
        """The stand-ins, and the allocations made in the capture, of which the function has kept a view."""
        if self.has_python_work:
            return []  # Its functions' closures hold views too.
        flags = [work.flag for work in self._works if type(work) is ConditionalWork]
        ours = Counter({id(each): each._allocation for each in self.inputs + self.outputs + flags}.values())
        ours.update(self._other_views)
        suspects = [each for each in {*self._made, *self._other_views} if each.views > ours[each]]
        if suspects:
            gc.collect()
        return [each for each in suspects if each.views > ours[each]]

    def transfers_any(self, arrays: list[Any]) -> bool:
        """Whether the graph moves any of these host arrays' bytes, which it would do later than the call."""
        if not arrays or not self.graph._use().works:
            return False
        import numpy as np

        works = self._works
        lenders = [
            getattr(access.owner.resource, "payload", None)
            for work in works
            for access in work.accesses
            if access.owner
        ]
        pieces = [each for work in works if work.kind == "host" and work.accesses for each in work.args]
        moved = [each for each in lenders + pieces if isinstance(each, np.ndarray)]
        return any(np.may_share_memory(each, np.asarray(array)) for each in moved for array in arrays)

    def effects(self, state: State) -> tuple[Footprint, list[Any]]:
        """What the graph touches, and for each input whether it is written: True, 1 for perhaps, or False."""
        recording, works = self.graph._use(), self._works
        accesses = [access for work in works for access in work.accesses]
        declared, count = Footprint(accesses), len(accesses)
        is_blind = recording.has_foreign_work or self.has_python_work
        is_opaque = is_blind or any(work.opaque for work in works)
        kept = [each.owner for work in works if work.opaque for each in work.accesses if not each.mode]
        if is_opaque:
            kept += [
                region._allocation for region in state.regions if is_blind or region._allocation.has_escaped
            ]
            accesses += [_all_of(each) for each in kept if isinstance(each, Allocation)]
        accesses += [output._access(READ, 0) for output in self.outputs]
        written = [
            declared.is_written(each._access(0, 0))
            or (
                int(is_blind or each._allocation.has_escaped or each._allocation in kept)
                if is_opaque
                else False
            )
            for each in self.inputs
        ]
        return declared if len(accesses) == count else Footprint(accesses), written

    def share_outputs(self, larger: Trace) -> None:
        """Move its results into the memory of a larger bucket's. Each call copies its own out at once."""
        recording = self.graph._use()
        if recording.native is not None or not recording.kinds.isdisjoint(_MAY_BE_PYTHON):
            return  # Their addresses have been handed out.
        moved = {}
        for own, other in zip(self._own_outputs(), larger._own_outputs(), strict=False):
            if own.nbytes <= other.nbytes and _is_only_in_graph(own) and _is_only_in_graph(other):
                moved[own.use()] = other.use()
                own.move_into(other)
        if moved:
            recording.set_resources(
                [moved.get(each, each) if type(each) is Block else each for each in recording.resources]
            )

    def _own_outputs(self) -> list[Allocation]:
        allocations = dict.fromkeys(each._allocation for each in self.outputs)
        return [each for each in allocations if _is_made_in(each, self.graph._use())]

    def blocks(self) -> dict[int, int]:
        """The size of each block that dropping it would free, by its id. A pool's is shared with others."""
        recording = self.graph._use()
        owners = self._made + self._own_outputs()
        owners += [each._allocation for each in (*self.inputs, *self.stand_ins.constants.values())]
        arenas = [each.block for each in recording.resources if isinstance(each, Arena)]
        found = [*arenas, *(each.resource for each in owners)]
        ours = {id(each): each.size for each in found if isinstance(each, Block)}
        return ours | (recording.foreign_blocks or {})

    def values_for(self, values: dict[str, Any]) -> dict[str, Any]:
        """Those of the `Param`s' values that the graph uses."""
        names = self.graph._use().param_names
        return values if len(names) == len(values) else {name: values[name] for name in names & values.keys()}

    def result_with(self, tensors: list[TensorView]) -> object:
        return rebuilt(self.result, map(as_array_of, self.output_packages, tensors), self._shared, {})


def changed_nothing(options: Options, call: Call, state: State) -> bool:
    """Whether the function has left its state and its arguments as they were."""
    is_same = state.guard.holds((options.function,), call.leaves.roots)
    return is_same and _is_unchanged(call, call.args, call.leaves)


def _is_unchanged(call: Call, args: tuple[Any, ...], before: Leaves) -> bool:
    """Whether the arguments still have the leaves that they had."""
    try:
        after = call.with_args(args).leaves
    except ArgumentTypeError:
        return False
    return after.key == before.key and list(map(id, after.tensors)) == list(map(id, before.tensors))


def state_of(options: Options, call: Call, host_is_device: bool) -> State:
    paths = {id(value): name for name, value in zip(call.names, call.args, strict=True)}
    roots = [(paths.get(id(root), "an argument's function"), root) for root in call.leaves.roots]
    classes = dict.fromkeys(each for each in call.leaves.key if isinstance(each, type))
    try:
        return State(options.function, roots, classes, options.promised, options.static, host_is_device)
    except RecursionError:
        raise refusal("its state", "it is nested too deeply") from None


def _reference_counts(leaves: Leaves) -> list[int]:
    return [sys.getrefcount(each) for _, each in (leaves.containers or {}).values()]


def _works_of(recording: Recording) -> list[Any]:
    """Its nodes, and those of its conditionals' bodies."""
    if "conditional" not in recording.kinds:
        return recording.works
    bodies = [work.body for work in recording.works if isinstance(work, ConditionalWork)]
    return recording.works + [work for body in bodies for work in _works_of(body)]


def _is_users_function(work: Any) -> bool:
    return isinstance(work, EagerWork) or (work.kind == "host" and work.is_users)


def _made_in(recording: Recording) -> list[Allocation]:
    scope = recording.scope
    owners = () if scope is None else recording.owners
    return [each for each in owners if type(each) is Allocation and each.scope is scope]


def _is_made_in(allocation: Allocation, recording: Recording) -> bool:
    return allocation.scope is not None and allocation.scope is recording.scope


def _is_only_in_graph(allocation: Allocation) -> bool:
    """Whether nothing but one capture's nodes has its address or has written it."""
    return allocation.is_only_in_one_capture and not allocation.use().epoch


def _all_of(allocation: Allocation) -> ByteAccess:
    return foreign_access(allocation.address, allocation.nbytes, READ | WRITE)
