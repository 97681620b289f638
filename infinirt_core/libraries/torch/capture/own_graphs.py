"""Captures into PyTorch's own graph, where its nodes cannot be read. The work keeps its captured order."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from infinirt_core import Stream
from infinirt_core.libraries.torch import compat
from infinirt_core.libraries.torch.accelerator import accelerator
from infinirt_core.libraries.torch.capture.operation import TorchOp, note_external
from infinirt_core.libraries.torch.capture.watch import Watch
from infinirt_core.libraries.torch.storages import Storage

_NAME = "PyTorch's own graph (not verified on this vendor's hardware)"
# PyTorch's pool lasts only while a graph uses it, so a new graph takes it from a living one.
_sharers: WeakKeyDictionary[object, dict[Any, WeakSet[OwnGraph]]] = WeakKeyDictionary()


class OwnGraph:
    """One of PyTorch's graphs. Those with the same `GraphPool` and device share temporaries' memory."""

    def __init__(self, place: Any, pool: object, room: int) -> None:
        self._place, self._graph, self._room = place, accelerator().new_graph(), room
        if room:
            _sharers.get(pool, {}).pop(place, None)
        self._sharers = _sharers.setdefault(pool, {}).setdefault(place, WeakSet())
        self._sharer = next(iter(self._sharers), None)
        self._memory: tuple[int, ...] = tuple(
            accelerator().module.graph_pool_handle() if self._sharer is None else self._sharer._memory
        )
        self.segments: dict[int, int] = {}

    @contextmanager
    def capturing(self, generators: list[Any], begin_again: Callable[[], object]) -> Iterator[None]:
        """Capture on the current stream. `begin_again` begins the backend's capture there."""
        # The generator's tensors are written at each replay, in inference mode or not.
        with torch.inference_mode(False):
            for generator in () if compat.REGISTERS_GENERATORS else generators:
                self._graph.register_generator_state(generator)
            self._graph.capture_begin(pool=self._memory, capture_error_mode="relaxed")
        try:
            filler = torch.zeros(1, device=self._place)  # PyTorch warns of a graph with no nodes.
            torch.empty(self._room, dtype=torch.uint8, device=self._place)  # Later blocks are cut from it.
            yield
        finally:
            try:
                self._graph.capture_end()
            except RuntimeError:
                # After a spoilt capture, PyTorch's allocator and generator go on as if it still lasted.
                with suppress(RuntimeError):
                    if accelerator().joins_captures:
                        begin_again()
                        filler.zero_()
                        self._graph.capture_end()
                raise
            finally:
                self._sharer = None
        self._sharers.add(self)
        self.survey()

    def survey(self) -> None:
        """Learn the pool's segments, which grow while it is captured."""
        self.segments = {
            each["address"]: each["total_size"]
            for each in accelerator().module.memory_snapshot()
            if tuple(each["segment_pool_id"]) == self._memory
        }

    def holds(self, address: int) -> bool:
        return any(start <= address < start + size for start, size in self.segments.items())

    def queue_on(self, stream: Stream, held: object) -> None:
        """Add a replay on PyTorch's current stream to our capture on `stream`, which keeps `held` alive."""

        def replay(stream: Stream, held: object = held) -> None:
            self._graph.replay()

        replay.__name__ = _NAME
        stream.eager(replay)


class OwnGraphWatch(Watch):
    """Finds the storages that an `OwnGraph` uses and does not own, and refuses work that it would miss.

    `external` has each such storage, and how it is used, by its address.
    """

    def __init__(self, place: Any, graph: OwnGraph) -> None:
        super().__init__(place)
        self._graph = graph
        # Addresses that are known beforehand to be of such storages.
        self.existing: Container[int] = ()
        self.external: dict[int, tuple[Storage, int]] = {}
        self.kernels: list[object] = []
        self.may_draw = False

    def perform(self, operation: TorchOp) -> Any:
        if not accelerator().is_capturing():
            self.decline(f"{operation.label} runs on a stream outside the capture", operation.run)
        self.may_draw |= operation.draws or bool(operation.opaque)
        if operation.schema is None:
            self.kernels.append(operation.kind)  # The launcher holds the kernel's code.
        result = operation.run()
        for use in operation.uses(result):
            if self._is_external(use.address):
                note_external(self.external, use)
        return result

    def _is_external(self, address: int) -> bool:
        if address in self.external or address in self.existing:
            return True
        if not self._graph.holds(address):
            self._graph.survey()
        return not self._graph.holds(address)
