"""Serves a changing batch of prompts through the graph cache."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import infinirt_core as rt
from examples.decode.model import Model

BUCKETS = (1, 2, 4, 8)
# One more than the largest batch: the rows that pad a batch work on a sequence that nobody reads.
SLOTS = BUCKETS[-1] + 1


@dataclass
class _Request:
    number: int
    prompt_length: int
    position: int = 0


class Server:
    """Each step moves every running prompt on by one token. One that ends makes room for the next."""

    def __init__(self, model: Model, graph: bool = True) -> None:
        self.model = model
        self.stream = model.device.stream()
        self.step = rt.graphed(model.step, buckets=BUCKETS, pad=SLOTS - 1) if graph else model.step

    def serve(
        self, prompts: Sequence[Sequence[int]], count: int, stop: Collection[int] = ()
    ) -> Iterator[tuple[int, int]]:
        """Yield a prompt's number and its next token, until each has `count` tokens or one in `stop`."""
        model, stream = self.model, self.stream
        if max(map(len, prompts), default=0) + count > model.capacity:
            raise rt.ArgumentError(f"a prompt and {count} tokens do not fit the cache of {model.capacity}")
        waiting, running, batch = deque(enumerate(prompts)), dict[int, _Request](), None
        while waiting or running:
            for slot in range(BUCKETS[-1]):
                if waiting and slot not in running:
                    number, prompt = waiting.popleft()
                    model.start(stream, slot, prompt)
                    running[slot], batch = _Request(number, len(prompt)), None
            if batch is None:
                batch = model.device.asarray(list(running), "int32")
            self.step(stream, batch)
            stream.synchronize()
            for slot, request in list(running.items()):
                request.position += 1
                if request.position >= request.prompt_length:
                    yield request.number, (token := int(model.emitted[slot, request.position]))
                    if token in stop or request.position + 1 == request.prompt_length + count:
                        del running[slot]
                        batch = None
