"""One graph of a graphed function, replayed between copies in and out."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Any

from infinirt_core._api.stream import Stream
from infinirt_core._api.tensor import TensorView
from infinirt_core._engine.queue import Queue
from infinirt_core._engine.work import READ, WRITE, foreign_access
from infinirt_core._graph.footprint import Footprint
from infinirt_core._graph.replay.executable import Executable, launch
from infinirt_core._graphed.arguments.call import Call
from infinirt_core._graphed.arrays import Arrays, memory_of
from infinirt_core._graphed.own_capture import OwnCaptured
from infinirt_core._graphed.state.guards import Guard
from infinirt_core._memory.region import Region

if TYPE_CHECKING:
    from cython.cimports.infinirt_core._graphed.state.kinds import id_of

    from infinirt_core import cython_types as cython
    from infinirt_core._graphed.attempt import Attempt
    from infinirt_core._graphed.buckets.shapes import ResultShapes
else:
    import cython

if not cython.compiled:  # The .pxd provides these.
    from infinirt_core._graph.lock import enter_locks, leave_locks
    from infinirt_core._graphed.arguments.pytree import rebuilt
    from infinirt_core._graphed.arrays import span_of
    from infinirt_core._memory.region import byte_view, high_of, low_of

_MOST_TRANSFERS = 1024
# The result of a replay whose call's values lead down another path than the captured one.
ANOTHER_PATH = object()


class Transfer:
    """The copies in and out for the calls of one length and layout."""

    def __init__(self, copies: Any, recipe: Any) -> None:
        self.targets, self.as_spans, self.underlay, pads, self.edges = copies
        self.before: list[Any] = list(pads)
        self.inputs_start = len(pads)
        for target, is_span in zip(self.targets, self.as_spans, strict=True):
            if target.nbytes:
                self.before += span_of(target) if is_span else target, None
        self.copies, self.bases, self.picks = [[tuple(each) for each in part] for part in recipe]


class Entry:
    """A captured graph with its static inputs and results. `shapes` cuts the results of a padded call."""

    def __init__(self, attempt: Attempt, family: Arrays, shapes: ResultShapes) -> None:
        self.captured = captured = attempt.captured
        self.inputs, self.results, self.shapes = attempt.inputs, attempt.results, shapes
        self.graph, self.family = captured.graph, family
        self.device = attempt.device if family.library else None
        self.executable: Executable = self.graph._prepared()
        recording = self.graph._use()
        self.locks = tuple([lock for lock in recording.locks if lock is not recording.own_lock])
        self.has_data_guards, self.condition = captured.has_data_guards, captured.condition
        self.has_bare_result = self.results.is_bare and self.condition is None
        self.has_collectives: bool = captured.has_collectives
        self.exclusive: Guard | None = None
        self.stream_id = attempt.stream_id
        self.eager = attempt.eager if attempt.eager.captured else None
        self.has_breaks, self.divergence, self.score = captured.has_breaks, None, 0
        self.transfers: dict[Any, Transfer] = {}
        blocks = [block for _, block in self.inputs.blocks]
        on_device = [not each for each in self.inputs.are_on_host]
        self.overrun = [
            place for place, block in enumerate(blocks) if on_device[place] and block._low in captured.overrun
        ]
        may_write = [captured.has_unseen_work and each for each in on_device]
        if isinstance(captured, OwnCaptured):
            accesses, unseen = list(captured.accesses), list(captured.memory)
            may_write = [captured.has_unseen_work or captured.may_write(each._allocation) for each in blocks]
        else:
            accesses = [foreign_access(*each, mode) for each, mode in captured.memory.items()]
            unseen = list(map(memory_of, attempt.state)) if captured.has_unseen_work else []
        declared: Footprint = Footprint(accesses)
        self.surely_written = [declared.is_written(block._access(0, 0)) for block in blocks]
        self.written = [any(pair) for pair in zip(self.surely_written, may_write, strict=True)]
        accesses += [foreign_access(*each, READ | WRITE) for each in unseen]
        self.footprint = Footprint(
            accesses + [each.view._access(READ, 0) for each in self.results.outputs if each.base]
        )
        self.race: Any = None
        self.needs_python = self.runs_python()

    def runs_python(self) -> bool:
        return bool(self.has_breaks or self.eager is not None)

    def copied_bytes(self) -> int:
        """Count the bytes that a call copies in and out."""
        inputs = self.inputs.tensors
        results = [each.view for each in self.results.temporaries()]
        return sum([each.nbytes for each in (*inputs, *compress(inputs, self.written), *results)])

    def blocks(self) -> dict[int, int]:
        """Return the size of each block that dropping the graph would free, by an id that its users share."""
        inputs, constants = self.inputs, self.inputs.constants.values()
        found = dict(self.graph._use().foreign_blocks or {})
        if not isinstance(self.captured, OwnCaptured):
            views = [*[block for _, block in inputs.blocks], *constants]
            return found | {each._address: each.nbytes for each in views}
        views = [*inputs.tensors, *constants, *[each.view for each in self.results.temporaries()]]
        return found | self.captured.blocks([each._allocation for each in views])

    def lend_state(self) -> Any:
        return self.captured.lend_state()

    def transfer_for(self, call: Call, shapes: Any) -> Transfer:
        if len(self.transfers) >= _MOST_TRANSFERS:
            self.transfers.clear()
        transfer = self.transfers[call.plan_key] = Transfer(
            self.inputs.copies_for(call), self.results.recipe_for(call, shapes)
        )
        return transfer

    def margins_needed(self, call: Call) -> dict[int, int]:
        """Return the bytes that a kernel may reach round each argument, where its margin is smaller."""
        place: cython.Py_ssize_t
        needed = {}
        for place in self.overrun:
            tensor: TensorView = call.tensors[place]
            is_whole = self.family.library is None and tensor.nbytes == tensor._allocation.nbytes
            if tensor.nbytes and not is_whole:
                block: Region = self.family.block_of(call.arrays[place], tensor)
                spare = block.nbytes - tensor._below - tensor._above
                if spare > self.inputs.margins.get(place, 0):
                    needed[place] = spare
        return needed

    def is_aliased(self, call: Call) -> cython.bint:
        """Whether working on copies of the arguments could give another result than working on them."""
        if self.exclusive is not None and not self.exclusive.taken.isdisjoint(call.leaves.containers or ()):
            return True
        reached: list[Any] = call.tensors[:] if self.overrun else call.tensors
        for place in self.overrun:
            reached[place] = self.family.block_of(call.arrays[place], reached[place])
        return self.footprint.conflicts(reached, self.written)

    def run(self, call: Call, transfer: Transfer) -> object:
        if self.device is None:
            return self.run_on(call, transfer, call.stream)
        return self.device.on_current_stream(partial(self.run_on, call, transfer))

    def run_on(self, call: Call, transfer: Transfer, stream: Stream) -> object:
        """Return the call's result, or `ANOTHER_PATH`."""
        queue: Queue = stream._use()
        family: Arrays = self.family
        tensor: TensorView
        target: TensorView
        place: cython.Py_ssize_t
        source_place: cython.Py_ssize_t = transfer.inputs_start + 1
        queue.admit("a graphed call")
        before: list[Any] = transfer.before[:]
        after: list[Any] = []
        for place in range(len(call.tensors)):
            tensor, target = call.tensors[place], transfer.targets[place]
            if self.device is None:
                tensor._admit(queue.driver, self.surely_written[place])
            if not tensor.nbytes:
                continue
            is_span: cython.bint = transfer.as_spans[place]
            before[source_place] = span_of(tensor) if is_span else tensor
            source_place += 2
            first: cython.Py_ssize_t = len(before)
            if self.overrun and place in self.overrun:
                block: Region = family.block_of(call.arrays[place], tensor)
                before += _margins(block, tensor, self.inputs.tensors[place])
            if self.written[place] and not tensor._allocation.is_readonly:
                is_span = is_span and tensor._below + tensor._above <= tensor.nbytes
                after += (span_of(tensor), span_of(target)) if is_span else (tensor, target)
                after += before[first:][::-1]
        if self.eager is not None:
            again = before[transfer.inputs_start :]
            self.eager.begin(call, partial(self._copy, stream, after), partial(self._copy, stream, again))
        made: list[Any] = []
        enter_locks(self.locks, queue, 0)
        try:
            family.copy(stream, transfer.underlay)
            family.copy(stream, before)
            for place in range(0, len(transfer.edges), 2):
                family.copy(stream, transfer.edges[place : place + 2])
            if self.has_data_guards and not self.captured.data_guards_hold():
                return ANOTHER_PATH
            if self.condition is not None:
                self.captured.before_launch(call.arrays)
            if not self.has_breaks:
                self.executable._launch(stream, queue, self._values_for(call.values) if call.values else None)
            elif divergence := self.captured.replay_with_breaks(
                partial(launch, self.executable, stream, queue, {})
            ):
                return self._diverge(divergence, call, stream, after)
            if self.condition is not None:
                self.captured.after_launch(call.arrays)
            for kind, like, source, is_span in transfer.copies:
                made.append(pair := family.empty(stream, kind, like))
                tensor = pair[1]
                if tensor.nbytes:
                    after.append(span_of(tensor) if is_span else tensor)
                    after.append(source)
            if after:
                family.copy(stream, after)
                self.executable._extend_events(queue)
        finally:
            leave_locks(self.locks, len(self.locks), queue)
            if self.eager is not None:
                self.eager.end()
        if self.device is not None:
            self.captured.replayed(stream, list(compress(call.arrays, self.surely_written)))
        return self.result_of(call, transfer, made)

    def _copy(self, stream: Stream, pairs: list[Any]) -> None:
        if self.device is None:
            self.family.copy(stream, pairs)
        elif pairs:
            self.device.on_current_stream(lambda current: self.family.copy(current, pairs))

    def _diverge(self, divergence: Any, call: Call, stream: Stream, copies_back: list[Any]) -> object:
        self.divergence = divergence._replace(finish=None)
        if divergence.finish is None:
            return ANOTHER_PATH
        self.family.copy(stream, copies_back)
        args, kwargs = call.split(call.args)
        with nullcontext() if self.eager is None else self.eager.skipping(self.device):
            return divergence.finish(partial(call.function, *args, **kwargs))

    def result_of(self, call: Call, transfer: Transfer, made: list[Any]) -> object:
        """Assemble the call's result. `made` has each new array, with our view of it."""
        slot: cython.Py_ssize_t
        given: cython.Py_ssize_t = len(call.arrays)
        copied: cython.Py_ssize_t = len(made)
        for base, view in transfer.bases:
            made.append((base(), view))
        outputs: list[Any] = None if self.has_bare_result else []  # type: ignore[assignment]
        for slot, kind, offset, like in transfer.picks:
            array, view = (call.arrays[slot], call.tensors[slot]) if slot < given else made[slot - given]
            if like is not None:
                array = self.family.alias(array, view, kind, offset, like)
            if like is not None or given <= slot < given + copied:
                array = self.family.publish(kind, array)
            if self.has_bare_result:
                return array
            outputs.append(array)
        results = self.results
        if results.others:
            containers = list((call.leaves.containers or {}).values())
            outputs += [containers[each][1] if type(each) is int else each() for each in results.others]
        if self.condition is not None:
            self.captured.finish_results(outputs, call.arrays)
        values = {id_of(marker): value for marker, value in zip(results.markers, outputs, strict=True)}
        return rebuilt(results.template, values)

    def _values_for(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return the values of only those `Param`s that the graph uses."""
        names = self.graph._use().param_names
        return values if len(names) == len(values) else {name: values[name] for name in names & values.keys()}


@cython.cfunc
def _margins(block: Region, tensor: Region, static: Region) -> list[Any]:
    """Return the copies of what lies round a tensor in its block, to the margins of its static input."""
    below: cython.size_t = low_of(tensor) - low_of(block)
    above: cython.size_t = high_of(block) - high_of(tensor)
    pairs: list[Any] = []
    if below:
        margin = byte_view(static._allocation, static._offset - static._below - below, below)
        pairs += margin, block._part(0, below)
    if above:
        margin = byte_view(static._allocation, static._offset + static._above, above)
        pairs += margin, block._part(block.nbytes - above, above)
    return pairs


class CachedGraph:
    """An entry in the cache, and the guard that says when it may be used."""

    if not cython.compiled:
        guard: Guard | None
        entry: Any
        condition: Any
        last_use: int
        key: Any
        blocks: dict[int, int]
        watches: Any
        need: int
        replayer: int
