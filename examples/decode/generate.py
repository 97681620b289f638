"""The capture loop."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import infinirt_core as rt
from examples.decode.model import Model
from examples.decode.prefill import Prefiller
from examples.decode.sampling import GREEDY, Sampling


class Generator:
    """Decodes one sequence at a time. `counts` says how many chunks, captures and launches it took."""

    def __init__(self, model: Model, graph: bool = True, optimize: bool = True) -> None:
        self.model = model
        counted = "prompt chunks", "captures", "instantiates", "graph launches", "eager steps"
        self.counts = dict.fromkeys(counted, 0)
        self.executable: rt.GraphExec | None = None
        self.stream = model.device.stream()
        self.prefiller = Prefiller(model, graph)
        self._uses_graph, self._optimize = graph, optimize
        self._slot = model.device.zeros(1, "int32")

    def generate(
        self, prompt: Sequence[int], count: int, stop: Collection[int] = (), sampling: Sampling = GREEDY
    ) -> Iterator[int]:
        """Yield up to `count` tokens, ending after one that is in `stop`."""
        model, stream = self.model, self.stream
        if len(prompt) + count > model.capacity:
            raise rt.ArgumentError(f"{len(prompt)} + {count} tokens do not fit the cache of {model.capacity}")
        self.counts["prompt chunks"] += self.prefiller.start(stream, 0, prompt, sampling)
        # The first token does not wait for a capture.
        model.step(stream, self._slot)
        self.counts["eager steps"] += 1
        ready, following = stream.record(), model.device.event()
        for number in range(count):
            # The device works on the next token while the host deals with this one.
            if number + 1 < count:
                self._step()
                stream.record(following)
            ready.synchronize()
            yield (token := int(model.emitted[0, len(prompt) + number]))
            if token in stop:
                stream.synchronize()
                return
            ready, following = following, ready

    def _step(self) -> None:
        if not self._uses_graph:
            self.model.step(self.stream, self._slot)
            self.counts["eager steps"] += 1
            return
        if self.executable is None:
            with self.stream.capture() as graph:
                self.model.step(self.stream, self._slot)
            self.counts["captures"] += 1
            self.executable = graph.instantiate(self._optimize)
            self.counts["instantiates"] += 1
        self.executable.launch(self.stream)
        self.counts["graph launches"] += 1
