"""One graph of a `graphed` function, with the tensors that its inputs and outputs pass through."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

from cython.cimports.infinirt_core.graph.gather import copy_all

from infinirt_core.device.allocator import Block
from infinirt_core.device.memory import Memory
from infinirt_core.device.queue import Queue
from infinirt_core.device.stream import Stream
from infinirt_core.device.tensor import TensorView
from infinirt_core.device.work import READ, WRITE, Touch
from infinirt_core.graph.footprint import Footprint
from infinirt_core.graph.graph import Graph
from infinirt_core.plugin.errors import ArgumentError, ArgumentTypeError

if TYPE_CHECKING:
    from infinirt_core import cython_types as cython
    from infinirt_core.device.tensor import empty_like
else:
    import cython

_CONSTANTS = (type(None), bool, int, float, str)


class Entry:
    """`paddings` has, for each input that is padded to `bucket` rows, a tensor like it of the padding."""

    def __init__(
        self,
        graph: Graph,
        inputs: list[Any],
        paddings: list[Any],
        bucket: int,
        result: object,
        whole: Collection[int],
        turnstile: Any,
    ) -> None:
        recording = graph._use()
        driver = recording.driver
        self.inputs, self.paddings, self.bucket, self.result, self.whole = (
            inputs,
            paddings,
            bucket,
            result,
            whole,
        )
        self.outputs = list(_tensors_in(result))
        for place, output in enumerate(self.outputs):
            if bucket and place not in whole and output.shape[:1] != (bucket,):
                raise ArgumentError(
                    f"output {place} has shape {output.shape}, not a row for each of the bucket's {bucket}; "
                    f"pass whole=[{place}] to have it returned as it is"
                )
        self.executable = graph._prepared()
        self.turnstile = turnstile
        self.pool = driver.device._pool
        self.gather_kernel = driver.call("gather_kernel") if "gather_kernel" in driver.hooks else 0
        self.views: dict[int, Any] = {}
        touches = [touch for node in recording.nodes for touch in node.work.touches]
        for node in recording.nodes:
            for memory in node.work.owners if node.opaque else ():
                if isinstance(memory, Memory):
                    touches.append(Touch(memory.address, memory.address + memory.nbytes, READ | WRITE))
        self.footprint = Footprint(touches)
        # A tensor whose address was taken may be written by work that the core cannot see.
        self.written = [
            each._memory.is_pinned_down or self.footprint.is_written(each._low, each._high) for each in inputs
        ]
        kept = [each._memory.resource for each in (*inputs, *paddings, *self.outputs) if each is not None]
        self.blocks = recording.blocks | {block for block in kept if isinstance(block, Block)}

    def is_aliased(self, tensors: list[Any]) -> cython.bint:
        """Whether working on copies of the arguments could give another result than working on them."""
        return self.footprint.conflicts(tensors, self.written)

    def replay(
        self,
        stream: Stream,
        tensors: list[Any],
        rows: cython.Py_ssize_t,
        values: dict[str, Any],
        reuse_outputs: cython.bint,
    ) -> object:
        queue: Queue = stream._use()
        tensor: TensorView
        place: cython.Py_ssize_t
        targets, pads, outputs = self.views.get(rows) or self._views_of(rows)
        before = list(pads)
        after: list[Any] = []
        for place, tensor in enumerate(tensors):
            tensor._admit(queue.driver, self.written[place])
            before.append(targets[place])
            before.append(tensor)
            if self.written[place]:
                after += (tensor, targets[place])
        results = outputs
        if not reuse_outputs:
            results = []
            for tensor in outputs:
                tensor._admit(queue.driver, False)
                fresh = empty_like(self.pool, tensor)
                results.append(fresh)
                after += (fresh, tensor)
        self.turnstile.enter(queue)
        try:
            copy_all(stream, self.gather_kernel, before)
            self.executable._launch(stream, values)
            copy_all(stream, self.gather_kernel, after)
        finally:
            self.turnstile.leave(queue)
        return results[0] if type(self.result) is TensorView else _rebuilt(self.result, iter(results))

    def _views_of(self, rows: int) -> Any:
        """For a batch of so many rows: where inputs go, the copies that pad them, and the outputs."""
        targets, pads = [], []
        for tensor, padding in zip(self.inputs, self.paddings, strict=True):
            targets.append(tensor if padding is None else tensor[:rows])
            if padding is not None and rows < self.bucket:
                pads += [tensor[rows:], padding[rows:]]
        outputs = [
            output[:rows] if self.bucket and place not in self.whole else output
            for place, output in enumerate(self.outputs)
        ]
        return self.views.setdefault(rows, (targets, pads, outputs))


def _tensors_in(result: object) -> Iterator[TensorView]:
    if isinstance(result, TensorView):
        yield result
    elif isinstance(result, (tuple, list, dict)):
        for item in result.values() if isinstance(result, dict) else result:
            yield from _tensors_in(item)
    elif not isinstance(result, _CONSTANTS):
        raise ArgumentTypeError(
            "a graphed function returns tensors and constants, in tuples, lists or dicts, "
            f"not a {type(result).__name__}"
        )


def _rebuilt(result: Any, tensors: Iterator[TensorView]) -> object:
    if isinstance(result, TensorView):
        return next(tensors)
    if isinstance(result, dict):
        return {key: _rebuilt(item, tensors) for key, item in result.items()}
    if isinstance(result, (tuple, list)):
        items = [_rebuilt(item, tensors) for item in result]
        return result._make(items) if hasattr(result, "_make") else type(result)(items)
    return result
