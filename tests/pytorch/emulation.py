"""Stands in for a GPU, so that all of `graphed` but the native capture runs on the CPU."""

import torch

import infinirt_core as rt
from infinirt_core._graph.record.watchers import UncapturedWork
from infinirt_core.libraries.torch.graphed.gpu import Captured
from infinirt_core.libraries.torch.tensors import copy_on_host, tensors_in
from infinirt_core.libraries.torch.watch.base import Watch, locate
from infinirt_core.libraries.torch.watch.questions import Questions

CPU = torch.device("cpu")


class Tape(Watch):
    """Records operations on the CPU, then undoes their writes, as if they had been captured."""

    def __init__(self, arguments=()):
        super().__init__(CPU)
        self.questions = Questions(arguments)
        self.steps, self.made, self._saved = [], set(), {}
        self._seeds = {}

    def record(self, function):
        seed = torch.get_rng_state()
        self.begin()
        try:
            return function()
        finally:
            self.end()
            torch.set_rng_state(seed)
            self.undo()

    def undo(self):
        for storage, before in self._saved.items():
            storage.copy_(before)
        for generator, before in self._seeds.items():
            generator.set_state(before)

    def allocated(self, tensor):
        self.made.add(tensor.untyped_storage())

    def perform(self, operation):
        for tensor in operation.tensors:  # Even those that it is said only to read.
            if (storage := tensor.untyped_storage()) not in self._saved:
                self._saved[storage] = storage.clone()
        if operation.generator is not None:
            self._seeds.setdefault(operation.generator, operation.generator.get_state())
        result = operation.run()
        uses = operation.uses(result)
        new = {storage for storage, _, _, _, is_new, *_ in uses if is_new}
        self.made |= new

        def again():
            with torch.inference_mode():
                for old, fresh in zip(tensors_in([result]), tensors_in([operation.run()]), strict=True):
                    if old.untyped_storage() in new:
                        old.untyped_storage().copy_(fresh.untyped_storage())

        self.steps.append((again, operation, uses))
        return result

    def answer(self, questions, question, run):
        return questions.ask(question)

    def decline(self, what, run):
        raise UncapturedWork(f"{locate()[0]}: {what}")


class EmulatedGpu:
    place = CPU
    copy = staticmethod(copy_on_host)

    def __init__(self):
        self._stream = rt.device("cpu").stream()

    def capture(self, call, pool, script, state, stand_ins):
        tape = Tape(stand_ins)
        result = tape.record(call)
        with self._stream.capture(pool=pool) as graph:
            self._stream.eager(lambda stream: ([again() for again, _, _ in tape.steps], stream.record()))
        external = {}
        for storage, _, _, mode, *_ in (use for _, _, uses in tape.steps for use in uses):
            if storage not in tape.made:
                external[storage] = external.get(storage, 0) | mode
        return Captured(
            graph,
            result,
            list(external.items()),
            False,
            lambda each: each.untyped_storage() in tape.made,
            tape.questions,
            tape,
        )

    def current_stream(self):
        return self._stream

    def note_use(self, tensors):
        pass
