"""What is learnt of each operation is enough: any order that the passes allow gives the same bits."""

import contextlib
import random
from array import array

import pytest
import torch
from torch import nn

from infinirt_core._engine.work import READ, WRITE, fill_work, foreign_access
from infinirt_core._graph.control import ForeignWork
from infinirt_core._graph.nodes import Source
from infinirt_core._graph.passes.pipeline import make_plan
from infinirt_core._graph.record.operations import OperationNodes
from infinirt_core._graph.recording import Recording
from infinirt_core.libraries.torch.capture.recorder import is_atens, is_elementwise, with_temporaries
from infinirt_core.libraries.torch.capture.reuse import Foreseen, HeldBlocks
from infinirt_core.libraries.torch.capture.schemas import schema_of
from infinirt_core.plugin import ForeignOp
from infinirt_core.plugin.arrays import LibraryWork, OperationSpan
from tests.graph.every_pass import every_pass_device
from tests.pytorch.emulation import Tape
from tests.pytorch.support import have_same_bits, small_bert, small_llama


def decoder():
    transformers = pytest.importorskip("transformers")
    model = small_llama("cpu")
    cache = transformers.StaticCache(config=model.config, max_cache_len=8)
    model(torch.tensor([[1, 2]]), past_key_values=cache)
    state = [each for layer in cache.layers for each in vars(layer).values() if torch.is_tensor(each)]
    token = torch.tensor([[3]])
    return lambda: ([model(token, past_key_values=cache).logits for _ in range(2)], state)


def encoder():
    pytest.importorskip("transformers")
    model, ids = small_bert("cpu"), torch.randint(96, (2, 5))
    return lambda: model(ids)


def shared_statistics():
    """Normalisations write their running statistics, whatever their schemas say."""
    norms, inputs = (
        [nn.BatchNorm2d(2), nn.InstanceNorm2d(2, track_running_stats=True)],
        torch.randn(3, 2, 2, 3, 3),
    )
    return lambda: [(norm(x), norm.running_mean * 1) for x in inputs for norm in norms]


def random_program(seed):
    def make():
        memory, ids = torch.randn(3, 6, 6), torch.tensor([4, 0, 2])

        def run():
            choose, values = random.Random(seed).choice, list(memory)
            steps = [
                lambda a, b: a @ b,
                lambda a, b: a.t(),
                lambda a, b: a.add_(b.clone()),
                lambda a, b: (a[1].copy_(b[4] * 2), a)[1],
                lambda a, b: (a[:, 2].mul_(0.5), b)[1],
                lambda a, b: torch.tanh(b.clone(), out=a),
                lambda a, b: a.index_copy_(0, ids, b[:3] + 1),
                lambda a, b: torch.cat([a[:3], b[3:]]),
                lambda a, b: (torch._foreach_mul_([a], 0.9), b.sort().values)[1],
                lambda a, b: torch.as_strided_copy(a[0], (6, 6), (6, 1), a.storage_offset()),
                lambda a, b: a.reshape(36).reshape(6, 6),
            ]
            for _ in range(40):
                values.append(choose(steps)(choose(values[:-3] or values), choose(values)))
            return values

        return run

    return make


PROGRAMS = {"decoder": decoder, "encoder": encoder, "statistics": shared_statistics}
PROGRAMS |= {f"random {seed}": random_program(seed) for seed in range(8)}


def span(ranges, temporaries=(), arguments_of=None, workspaces=(), early_reads=None):
    typed = [(*each, None)[:4] for each in ranges]
    described = OperationSpan(0, 0, "op", Source("", 0), typed, "", True, early_reads)
    work = LibraryWork([], workspaces, is_atens, is_elementwise)
    return OperationNodes(with_temporaries(described, temporaries), work, arguments_of)


def kernel(node, name="library"):
    return {node: ForeignWork(ForeignOp(node, name), name)}


def planned_steps(cpu, works):
    recording = Recording(cpu._transfers, "a test's graph")
    recording.set_nodes(works, [(index - 1,) if index else () for index in range(len(works))])
    return make_plan(recording, True).steps


def works_of(tape):
    works = []
    for index, (_, uses) in enumerate(tape.steps):
        ranges = [(use.start, use.length, use.mode, use.dtype) for use in uses]
        works += span(ranges).describe(kernel(index))
    return works


def random_order(steps, choose):
    """Late steps are favoured, since they are the ones that a missing edge would let through."""
    done, left = {}, list(steps)
    while left:
        ready = [step for step in left if all(earlier in done for earlier in step.after)]
        step = choose([*ready, *ready[-1:] * len(ready)])
        left.remove(step)
        done[step] = step.first
    return list(done.values())


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_allowed_order_gives_the_same_bits(cpu, name, mode):
    with mode():
        program, tape = PROGRAMS[name](), Tape()
        result = tape.record(program)
        expected = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, program())
        steps, choose = planned_steps(cpu, works_of(tape)), random.Random(0).choice
        for _ in range(4):
            order = random_order(steps, choose)
            assert order != sorted(order)
            tape.undo()
            for storage in {use.storage for _, uses in tape.steps for use in uses if use.is_new}:
                storage.fill_(0)
            for index in order:
                tape.steps[index][0]()
            assert have_same_bits(result, expected)


def predecessors(steps):
    return {step.first: sorted(earlier.first for earlier in step.after) for step in steps}


def test_hidden_temporaries_and_workspaces_are_conflicts(cpu):
    size, workspaces = 1 << 20, [(1 << 40, 4096)]
    arguments = {2: array("Q", [(1 << 40) + 256]).tobytes(), 3: None}
    temporaries, works = {0: [(1 << 30, 512)], 1: [(1 << 30, 256)]}, []
    for index in range(5):
        ranges, arguments_of = [((index + 1) * size, size, WRITE)], lambda node: arguments.get(node, bytes(8))
        works += span(ranges, temporaries.get(index, ()), arguments_of, workspaces).describe(kernel(index))
    assert predecessors(planned_steps(cpu, works)) == {0: [], 1: [0], 2: [], 3: [2], 4: []}


@pytest.mark.parametrize(("is_explained", "expected"), [(True, [1, 3, 4]), (False, [3, 4])])
def test_a_kernel_starts_early_only_if_nothing_that_may_run_writes_what_it_reads_first(
    is_explained, expected
):
    size, works = 1 << 20, []
    weight, result = (100 * size, size), lambda index: ((index + 1) * size, size)
    for index, early_reads in enumerate([None, [weight], [result(0)], [weight], [], None]):
        ranges = [(*weight, READ), (*result(index - 1), READ), (*result(index), WRITE)]
        temporaries = () if index or is_explained else None
        works += span(ranges, temporaries, early_reads=early_reads).describe(kernel(index))
    assert [step.first for step in planned_steps(every_pass_device(), works) if step.early] == expected


def test_an_operation_is_opaque_if_its_temporaries_or_fills_are_unexplained():
    ranges, stray = [(4096, 64, READ | WRITE)], {1: fill_work(foreign_access(8192, 4, WRITE), 0)}
    assert span(ranges, None).describe(kernel(0))[0].opaque
    assert all(work.opaque for work in span(ranges).describe(stray | kernel(2)))
    explained = span(ranges, [(8192, 4)]).describe(stray | kernel(2))
    assert [(work.kind, work.opaque) for work in explained] == [("fill", ""), ("foreign", "")]


def test_an_elementwise_kernel_in_an_operation_needs_only_what_it_is_passed(cpu):
    size = 1 << 20
    x, statistics, mean, out = (size * place for place in range(1, 5))
    arguments_of = lambda node: array("Q", [statistics, mean]).tobytes()
    ranges = [(x, size, READ), (statistics, 64, READ), (mean, 64, WRITE), (out, size, WRITE)]
    nodes = kernel(1, "_ZN2at6native29vectorized_elementwise_kernel") | kernel(2, "_ZN2at6native9transform")
    works = [
        *span([(x, size, WRITE)]).describe(kernel(0)),
        *span(ranges, (), arguments_of).describe(nodes),
    ]
    assert predecessors(planned_steps(cpu, works)) == {0: [], 1: [], 2: [0, 1]}


def test_operations_with_no_trustworthy_schema_keep_their_place():
    @torch.library.custom_op("infinirt_tests::custom", mutates_args=())
    def custom(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    aten = torch.ops.aten
    assert all(
        schema_of(op).opaque
        for op in (custom._opoverload, aten._cudnn_rnn.default, aten.linalg_inv_ex.default)
    )
    assert not any(
        schema_of(op).opaque
        for op in (aten.relu_.default, aten.silu_.default, aten.linalg_vector_norm.default)
    )


def test_a_block_is_reused_only_after_its_users_or_past_the_budget():
    held, size = HeldBlocks("cpu", 0), 1 << 19

    def hold(user):
        storage = torch.empty(size, dtype=torch.uint8).untyped_storage()
        held.hold(storage, storage.data_ptr(), size, 1 << user)
        return torch.multiprocessing.reductions.StorageWeakRef(storage)

    first, second = hold(0), hold(1)
    held.release_for(Foreseen(None, 0b10, [size], []), 2)
    assert (first.expired(), second.expired()) == (False, True)
    later = [hold(user) for user in range(2, 10)]
    assert first.expired() and not any(each.expired() for each in later)
