"""A graphed call equals the plain call, whatever its arguments hold and whatever else it reads."""

import ctypes
import dataclasses
import functools
import gc
import os
import random
import sys
import threading
import weakref
from collections import OrderedDict, defaultdict, deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import infinirt_core as rt
from infinirt_core.conformance.fixtures import gated
from tests.graph.bytes_support import copy_of, counts, filled, first, of_byte

MIB = 1 << 20
BYTE = 1
settings = ModuleType("settings")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object


class Plain:
    def __init__(self, x):
        self.x, self.itself = x, self


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        *((kind, lambda batch: batch.x) for kind in (Frozen, Plain, namedtuple("Named", "x"))),
        (lambda x: SimpleNamespace(x=[{"a": (x,)}]), lambda batch: batch.x[0]["a"][0]),
        *((lambda x, kind=kind: kind(x=x), lambda batch: batch["x"]) for kind in (dict, OrderedDict)),
        (lambda x: defaultdict(list, x=x), lambda batch: batch["x"]),
        (lambda x: deque([x]), lambda batch: batch[0]),
    ],
)
def test_tensors_in_containers_are_inputs_and_results(device, stream, pack, unpack):
    def step(stream, batch):
        result = pack(copy_of(stream, unpack(batch)))
        stream.fill(unpack(batch), 9)
        return result

    step, batches = rt.graphed(step), [pack(filled(device, byte)) for byte in range(4)]
    results = [step(stream, batch) for batch in batches]
    assert [first(unpack(each)) for each in results + batches] == [0, 1, 2, 3, 9, 9, 9, 9]
    assert type(results[0]) is type(batches[0])
    assert counts(step) == (1, 0)


def test_values_in_arguments_and_their_classes_are_part_of_the_key(stream):
    class Options:
        byte = 1

    step, options = rt.graphed(lambda stream, options: of_byte(stream, options.byte)), Options()
    seen = [first(step(stream, options))]
    for holder, byte in ((Options, 2), (options, 3), (options, 4), (options, 3)):
        holder.byte = byte
        seen.append(first(step(stream, options)))
    assert (seen, counts(step)) == ([1, 2, 3, 4, 3], (4, 0))


def global_byte():
    return BYTE


def test_every_way_to_a_value_is_followed(stream, monkeypatch):
    class Engine:
        shared = 1

        def __init__(self):
            self.own, self.table, self.unread = 1, {"deep": [Plain(1)]}, 0

        @property
        def derived(self):
            return self.own

        @rt.graphed
        def step(this, stream):
            parts = this.derived, this.shared, this.table["deep"][0].x, cell, global_byte(), settings.byte
            return of_byte(stream, sum(parts) + int(array[0]) + getattr(this, "late", 0))

    monkeypatch.setattr(settings, "byte", 1, raising=False)
    engine, cell, array = Engine(), 1, np.ones(1)

    def rebind_cell():
        nonlocal cell
        cell = 2

    changes = [
        lambda: None,
        lambda: setattr(engine, "own", 2),
        lambda: setattr(Engine, "shared", 2),
        lambda: setattr(engine.table["deep"][0], "x", 2),
        rebind_cell,
        lambda: monkeypatch.setattr(sys.modules[__name__], "BYTE", 2),
        lambda: setattr(settings, "byte", 2),
        lambda: array.fill(2),
        lambda: setattr(engine, "late", 1),
    ]
    for expected, change in enumerate(changes, 7):
        change()
        for engine.unread in range(2):
            assert first(engine.step(stream)) == expected
    assert counts(Engine.step) == (len(changes), 0)


def test_a_read_through_a_native_descriptor_is_followed(stream):
    @dataclasses.dataclass(slots=True)
    class Options:
        byte: int

    def default(byte=1):
        pass

    options, defaults_of = Options(1), type(default).__defaults__.__get__
    step = rt.graphed(lambda stream: of_byte(stream, Options.byte.__get__(options) + defaults_of(default)[0]))
    seen = []
    for options.byte, default.__defaults__ in ((1, (1,)), (1, (1,)), (2, (1,)), (2, (5,))):
        seen.append(first(step(stream)))
    assert (seen, counts(step)) == ([2, 2, 3, 7], (3, 0)), step.stats()


def test_a_cached_property_of_a_new_object_is_no_effect(stream):
    class Options:
        @functools.cached_property
        def byte(self):
            return byte

    step, seen = rt.graphed(lambda stream: of_byte(stream, Options().byte)), []
    for byte in (1, 1, 2):  # noqa: B007
        seen.append(first(step(stream)))
    assert (seen, counts(step)) == ([1, 1, 2], (2, 0)), step.stats()


def test_a_callback_is_followed_after_the_collector_is_frozen(stream):
    byte = 1
    callback = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: byte)
    step, seen = rt.graphed(lambda stream: of_byte(stream, callback())), []
    was_frozen = gc.get_freeze_count()
    gc.freeze()  # Servers do so once they have loaded.
    try:
        for byte in (1, 1, 1, 1, 2):  # noqa: B007
            seen.append(first(step(stream)))
    finally:
        if not was_frozen:
            gc.unfreeze()
    assert seen == [1, 1, 1, 1, 2]


def test_weights_are_used_in_place_and_a_rebound_one_is_seen(device, stream):
    model = SimpleNamespace(weights=[filled(device, 1)])
    step = rt.graphed(lambda stream: copy_of(stream, model.weights[0]))
    assert first(step(stream)) == 1
    stream.fill(model.weights[0], 2)
    assert (first(step(stream)), counts(step)) == (2, (1, 0))
    model.weights[0] = filled(device, 3)
    assert (first(step(stream)), counts(step), step.stats().graphs) == (3, (2, 0), 1)


def test_a_function_among_the_arguments_is_followed(stream):
    step = rt.graphed(lambda stream, get: of_byte(stream, get()))
    assert [first(step(stream, lambda byte=byte: byte)) for byte in (1, 2, 1)] == [1, 2, 1]
    assert counts(step) == (2, 0)


@pytest.mark.parametrize("value", [iter([]), threading.Lock(), random.Random()])
def test_what_the_call_does_not_use_counts_for_nothing(stream, value):
    batch, step = SimpleNamespace(meta=[value]), rt.graphed(lambda stream, batch: of_byte(stream, 1))
    assert ([first(step(stream, batch)) for _ in range(2)], counts(step)) == ([1, 1], (1, 0))


def test_hidden_state_runs_eagerly_unless_it_is_frozen(stream):
    state = SimpleNamespace(numbers=iter(range(99)))

    def step(stream):
        return of_byte(stream, next(state.numbers))

    followed, frozen = rt.graphed(step), rt.graphed(step, frozen=["state.numbers"])
    assert [first(followed(stream)) for _ in range(4)] == [0, 1, 2, 3]
    assert all("state.numbers" in reason and __file__ in reason for reason in followed.stats().reasons)
    assert [first(frozen(stream)) for _ in range(2)] == [4, 4]


def test_indirect_reads_are_followed(device, stream, monkeypatch):
    first_part, holder, pinned = "w", Plain(1), device.alloc_host(1)
    holder.w0, reference = 1, weakref.ref(holder)
    readers = [
        lambda: getattr(holder, f"{first_part}0"),
        lambda: reference().x,
        lambda: int(os.environ["BYTE"]),
        lambda: memoryview(pinned)[0],
    ]
    steps = [rt.graphed(lambda stream, read=read: of_byte(stream, read())) for read in readers]
    for byte in (1, 2):
        holder.w0 = holder.x = memoryview(pinned)[0] = byte
        monkeypatch.setenv("BYTE", str(byte))
        assert [first(step(stream)) for step in steps] == [byte] * len(steps)


def test_each_thread_reads_its_own_locals(stream):
    local = threading.local()
    step = rt.graphed(lambda stream: of_byte(stream, local.byte))

    def work(byte):
        local.byte = byte
        return first(step(stream))

    with ThreadPoolExecutor(1) as other:
        assert [work(1), other.submit(work, 2).result(), first(step(stream))] == [1, 2, 1]
    assert counts(step) == (2, 0)


def test_tensors_that_a_function_appends_are_each_calls_own(device, stream):
    inputs, outputs, marks = [], [], []
    steps = (
        lambda on, x: inputs.append(x),
        lambda on, x: outputs.append(copy_of(on, x)),
        lambda on, x: marks.append(1),
    )
    for step in [rt.graphed(step, buckets=[8]) for step in steps]:
        for byte in range(6):
            step(stream, filled(device, byte, 1))
    assert [each.numpy().tolist() for each in inputs + outputs] == [[byte] for byte in range(6)] * 2
    assert marks == [1] * 6


def test_a_large_container_costs_only_what_is_read_of_it(stream):
    table = [1] * 1_000_000
    one, whole = (
        rt.graphed(lambda stream: of_byte(stream, table[1])),
        rt.graphed(lambda stream: of_byte(stream, max(table))),
    )
    for table[1] in (1, 1, 2):
        assert first(one(stream)) == first(whole(stream)) == table[1]
    assert (counts(one), counts(whole)) == ((2, 0), (0, 3))
    assert all("100,000 items" in reason for reason in whole.stats().reasons)


@pytest.mark.parametrize("way", ["store", "alias", "cache"])
def test_state_made_at_the_first_call_is_not_reset(device, stream, axpy, way):
    state, one = {}, device.asarray([1], "float32")
    cached = functools.cache(lambda: device.zeros(1))

    def stored():
        if not state:
            state["total"] = device.zeros(1)
        return state["total"]

    def aliased():
        table = state
        if not table:
            table["total"] = device.zeros(1)
        return table["total"]

    total = {"store": stored, "alias": aliased, "cache": cached}[way]
    step = rt.graphed(lambda stream: stream.launch(axpy, 1, 1, one, total(), 1.0, 1))
    for _ in range(10):
        step(stream)
    assert first(total()) == 10
    assert step.stats().replays >= 7


def test_a_function_that_changes_its_state_does_so_at_each_call(device, stream):
    class Decoder:
        position, previous = 0, None

        def step(self, stream, x, log):
            self.position += len(x)
            log["calls"] += 1
            out, self.previous = copy_of(stream, x if self.previous is None else self.previous), x
            return out

    decoder, log = Decoder(), {"calls": 0}
    step = rt.graphed(decoder.step, buckets=[8])
    assert [first(step(stream, filled(device, byte, 3), log)) for byte in range(1, 7)] == [1, 1, 2, 3, 4, 5]
    assert (decoder.position, log) == (18, {"calls": 6})


def test_an_argument_that_is_changed_through_an_alias_is_changed_for_the_caller(device, stream):
    def step(stream, batch):
        alias = batch
        alias["x"] = copy_of(stream, batch["x"][1:])

    step, batch = rt.graphed(step), {"x": device.asarray([1, 2, 3, 4])}
    for _ in range(2):
        step(stream, batch)
    assert batch["x"].numpy().tolist() == [3, 4]


def test_host_functions_reach_the_callers_own_containers(device, stream):
    step = rt.graphed(lambda stream, x, log: stream.call(log.append, 1))
    logs = [[], []]
    for log in logs:
        step(stream, filled(device, 1), log)
    stream.synchronize()
    assert logs == [[1], [1]]


def test_a_host_array_is_read_at_the_call(device, stream):
    array, out = np.zeros(4, "uint8"), device.zeros((2, 4), "uint8")

    def step(stream, row):
        stream.copy(out[row], array)

    step = rt.graphed(step)
    with gated(stream):
        for row in range(2):
            array[:] = row + 1
            step(stream, row)
        array[:] = 9
    assert out.numpy()[:, 0].tolist() == [1, 2]


def test_an_array_that_is_refilled_between_captured_uploads_raises(device, stream):
    array, out = np.zeros(4, "uint8"), device.zeros((2, 4), "uint8")
    with pytest.raises(rt.CaptureError, match="changed later in the capture"), stream.capture():
        for row in range(2):
            array[:] = row
            stream.copy(out[row], array)


@pytest.mark.parametrize("rows", [3, 4, 5])
@pytest.mark.parametrize("cut", [np.s_[:, :2], np.s_[::-1, ::2]])
def test_the_function_sees_the_callers_strides(device, stream, rows, cut):
    x = device.asarray(np.arange(4 * rows).reshape(rows, 4))[cut]
    step = rt.graphed(lambda stream, x: (copy_of(stream, x), x.strides), buckets=[4])
    out, strides = step(stream, x)
    assert (out.numpy().tolist(), strides) == (x.numpy().tolist(), x.strides)


@pytest.mark.parametrize("rows", [3, 5])
def test_a_function_that_asks_for_no_strides_gets_dense_rows_at_any_size(device, stream, axpy, rows):
    table = device.asarray(np.arange(10).reshape(5, 2), "float32")

    def step(stream, x):
        stream.launch(axpy, 1, 8, x, out := device.zeros(len(x)), 1.0, len(x))
        return out

    assert rt.graphed(step, buckets=[4])(stream, table[:rows, 0]).numpy().tolist() == [0, 2, 4, 6, 8][:rows]


def test_pinned_inputs_are_bucketed(device, stream):
    pinned = device.alloc_host(8)
    np.asarray(pinned)[:] = range(8)
    step = rt.graphed(lambda stream, x: (copy_of(stream, x), x.is_host), buckets=[8])
    for rows in range(1, 9):
        out, is_host = step(stream, pinned.view("uint8")[:rows])
        assert (out.numpy().tolist(), is_host) == (list(range(rows)), True)
    assert counts(step) == (1, 0)


def test_a_result_that_does_not_follow_the_batch_is_never_cut(device, stream):
    x = filled(device, 1, (5, 8))
    for step, cause in (
        (lambda stream, x: copy_of(stream, x[0]), "whole="),
        (lambda stream, x: len(x), "length"),
    ):
        with pytest.raises(rt.ArgumentError, match=cause):
            rt.graphed(step, buckets=[8]).prepare(stream, x)
        result = (graphed := rt.graphed(step, buckets=[8]))(stream, x)
        assert result == 5 if cause == "length" else result.shape == (8,)
        assert any(cause in reason for reason in graphed.stats().reasons)
    assert rt.graphed(lambda stream, x: copy_of(stream, x[0]), buckets=[8], whole=[0])(stream, x).shape == (
        8,
    )


@pytest.fixture
def torch_place(device):
    return {"cpu": "cpu", "nvidia": "cuda"}.get(device.type) or pytest.skip("PyTorch has no such device")


@pytest.mark.parametrize("rows", [3, 4, 5])
def test_torch_tensors_stay_torch_tensors(stream, torch_place, rows):
    import torch

    def step(stream, x):
        stream.copy(out := torch.empty_like(x), x)
        return out, isinstance(x, torch.Tensor)

    step = rt.graphed(step, buckets=[4])
    for value in (1, 2):
        out, is_torch = step(stream, torch.full((rows,), value, device=torch_place))
        stream.synchronize()
        assert (out.tolist(), is_torch) == ([value] * rows, True)
    assert counts(step) == ((1, 0) if rows <= 4 else (0, 2))


@pytest.mark.parametrize("work", [lambda x: x * 2, lambda x: x.new_full((2,), 2 * x.tolist()[0])])
def test_torch_work_that_no_graph_would_repeat_runs_eagerly(stream, torch_place, work):
    import torch

    step = rt.graphed(lambda stream, x: work(x))
    assert [step(stream, torch.full((2,), value, device=torch_place)).tolist() for value in (1, 2)] == [
        [2, 2],
        [4, 4],
    ]


def test_a_swapped_torch_weight_is_seen(device, stream, torch_place):
    import torch

    layer = torch.nn.Linear(1, 1, device=torch_place).requires_grad_(False)

    @rt.graphed
    def step(stream):
        stream.copy(out := device.empty((1, 1)), layer.weight)
        return out

    for value in (1.0, 2.0, 3.0):
        layer.weight.data = torch.full((1, 1), value, device=torch_place)
        assert [first(step(stream)) for _ in range(2)] == [value] * 2
    assert (counts(step), step.stats().graphs) == ((3, 0), 1)


def test_cupy_arrays_stay_cupy_arrays(gpu):
    cupy = pytest.importorskip("cupy")
    step, stream = rt.graphed(lambda stream, x: x * 2, buckets=[4]), gpu.stream()
    (cupy.ones(4, "int64") * 2).get()
    assert [step(stream, cupy.full(3, value)).tolist() for value in (1, 2)] == [[2] * 3, [4] * 3]
    assert counts(step) == (1, 0)


def test_the_budget_leaves_out_weights(device, stream):
    weights = device.zeros(8 * MIB, "uint8")
    step = rt.graphed(lambda stream: copy_of(stream, weights[:4]), max_bytes=MIB)
    for _ in range(3):
        step(stream)
    assert (counts(step), step.stats().evictions) == ((1, 0), 0)


@pytest.mark.parametrize("end", ["close", "drop"])
def test_graphs_of_weights_that_are_gone_are_let_go(device, stream, end):
    class Engine:
        @rt.graphed
        def step(self, stream):
            return copy_of(stream, self.weights[:4])

    gc.collect()
    device.synchronize()
    before, engine = device.memory_stats().in_use, Engine()
    engine.weights, alive = device.zeros(8 * MIB, "uint8"), weakref.ref(engine)
    engine.step(stream)
    if end == "close":
        engine.weights.close()
    else:
        del engine
        assert alive() is None
    device.synchronize()
    assert device.memory_stats().in_use - before < MIB
    assert Engine.step.stats().graphs == 0


def test_one_function_serves_several_devices(device, cpu):
    step = rt.graphed(lambda x: copy_of(x.device.default_stream, x))
    assert [first(step(filled(each, 3))) for each in (device, cpu, device)] == [3] * 3
    assert counts(step) == (len({device, cpu}), 0)


def test_threads_share_a_function(device):
    step = rt.graphed(copy_of, buckets=[4, 8])

    def work(byte):
        stream = device.stream()
        results = [step(stream, filled(device, byte, 1 + number % 8)) for number in range(60)]
        return {first(each) for each in results}

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [{0}, {1}, {2}, {3}]
