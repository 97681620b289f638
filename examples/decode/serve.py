"""Serves a changing batch of prompts through the graph cache."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import infinirt_core as rt
from examples.decode.model import PADDING, Model
from examples.decode.prefill import Prefiller
from examples.decode.sampling import GREEDY, Sampling

BUCKETS = (1, 2, 4, 8)
SLOTS = BUCKETS[-1]


@dataclass
class _Request:
    number: int
    position: int
    end: int


class Server:
    """Each step moves every running prompt on by one token. One that ends makes room for the next."""

    def __init__(self, model: Model, graph: bool = True) -> None:
        self.model = model
        self.stream = model.device.stream()
        self.step = rt.graphed(model.step, buckets=BUCKETS, pad=PADDING) if graph else model.step
        self.prefiller = Prefiller(model, graph)
        # Every graph is captured now, so that no request waits for one.
        for function in (self.step, self.prefiller.chunk):
            if isinstance(function, rt.Graphed):
                function.prepare(self.stream, model.device.zeros(1, "int32"))
                function.freeze()

    def serve(
        self,
        prompts: Sequence[Sequence[int]],
        count: int,
        stop: Collection[int] = (),
        sampling: Sampling = GREEDY,
    ) -> Iterator[tuple[int, int]]:
        """Yield a prompt's number and its next token, until each has `count` tokens or one in `stop`."""
        model, stream = self.model, self.stream
        if max(map(len, prompts), default=0) + count > model.capacity:
            raise rt.ArgumentError(f"a prompt and {count} tokens do not fit the cache of {model.capacity}")
        waiting, running, batch = deque(enumerate(prompts)), dict[int, _Request](), None
        while waiting or running:
            for slot in range(SLOTS):
                if waiting and slot not in running:
                    number, prompt = waiting.popleft()
                    self.prefiller.start(stream, slot, prompt, sampling)
                    running[slot], batch = _Request(number, len(prompt), len(prompt) + count), None
            if batch is None:
                batch = model.device.asarray(list(running), "int32")
            self.step(stream, batch)
            stream.synchronize()
            for slot, request in list(running.items()):
                yield request.number, (token := int(model.emitted[slot, request.position]))
                request.position += 1
                if token in stop or request.position == request.end:
                    del running[slot]
                    batch = None
