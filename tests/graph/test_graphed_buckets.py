"""Buckets on named axes, `prepare` and `freeze`, for functions that queue work on our streams."""

import io
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pytest

import infinirt_core as rt

BLOCK, WIDTH, SPARE = 4, 8, 31
PAGED = """
// Each sequence stores its token in its next slot, and sums what its blocks hold and its span of `ragged`.
__global__ void attend(const int* tokens, const int* lengths, const int* table, const int* starts,
                       const int* ragged, int blocks, int* cache, int* out) {
    const int row = blockIdx.x, lane = threadIdx.x, length = lengths[row];
    auto slot = [&](int at) { return (table[row * blocks + at / BLOCK] * BLOCK + at % BLOCK) * WIDTH + lane; };
    cache[slot(length)] = tokens[row] + lane;
    int sum = 0;
    for (int at = 0; at <= length; ++at) sum += cache[slot(at)];
    if (starts[row + 1] < starts[row]) __trap();
    for (int at = starts[row]; at < starts[row + 1]; ++at) sum += ragged[at];
    out[row * WIDTH + lane] = sum;
}"""
PAGED_OPTIONS = {
    "dims": {
        "tokens": (1, "B"),
        "batch.lengths": ("B",),
        "batch.table": ("B", "blocks"),
        "batch.starts": ("B+1",),
    },
    "buckets": {"B": [2, 4], "blocks": [2, 4]},
    "pad": {"batch.table": SPARE, "batch.starts": "edge"},
}


@dataclass
class Batch:
    lengths: rt.TensorView
    table: rt.TensorView
    starts: rt.TensorView


class Engine:
    def __init__(self, device):
        self.device, self.ragged = device, device.asarray(np.arange(64), "int32")
        self.cache = device.asarray(np.arange((SPARE + 1) * BLOCK * WIDTH).reshape(SPARE + 1, -1), "int32")
        self.attend = device.compile(PAGED, defines={"BLOCK": BLOCK, "WIDTH": WIDTH}).kernel("attend")

    def step(self, stream, tokens, batch):
        rows, blocks = batch.table.shape
        out = self.device.empty((1, rows, WIDTH), "int32")
        inputs = tokens, batch.lengths, batch.table, batch.starts, self.ragged
        stream.launch(self.attend, rows, WIDTH, *inputs, blocks, self.cache, out)
        return out

    graphed = rt.graphed(step, **PAGED_OPTIONS)


def request(device, random, rows, blocks):
    tokens, lengths = random.integers(99, size=(1, rows)), random.integers(blocks * BLOCK, size=rows)
    table = random.permutation(SPARE)[: rows * blocks].reshape(rows, blocks)
    starts = np.cumsum(random.integers(1, 5, size=rows + 1))
    tokens, *rest = (device.asarray(each, "int32") for each in (tokens, lengths, table, starts))
    return tokens, Batch(*rest)


def copy_of(stream, x):
    stream.copy(out := x.device.empty(x.shape, x.dtype), x)
    return out


def grid(device, *shape):
    return device.asarray(np.arange(1, 1 + np.prod(shape)).reshape(shape), "int32")


def counts(step):
    return step.stats().captures, step.stats().eager


@pytest.fixture
def engines(device):
    if not device.capabilities["compile"]:
        pytest.skip("it has no compiler")
    return Engine(device), Engine(device)


@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_paged_step_equals_the_plain_one(device, stream, engines, is_prepared):
    (ours, theirs), random = engines, np.random.default_rng(0)
    step = rt.graphed(ours.step, **PAGED_OPTIONS)
    if is_prepared:
        step.prepare(stream, *request(device, random, 3, 1))
        step.freeze()
        assert counts(step) == (4, 0) and np.array_equal(ours.cache.numpy(), theirs.cache.numpy())
    for rows, blocks in random.permutation(
        [(rows, blocks) for rows in range(1, 6) for blocks in range(1, 6)]
    ):
        given = request(device, random, rows, blocks)
        found, expected = step(stream, *given), theirs.step(stream, *given)
        assert found.is_contiguous and found.numpy().tolist() == expected.numpy().tolist()
        assert np.array_equal(ours.cache.numpy()[:SPARE], theirs.cache.numpy()[:SPARE])
    assert step.stats().captures == 4 and step.stats().capture_seconds > 0
    assert step.stats().reasons.keys() == {
        "B is above the largest bucket, of 4",
        "blocks is above the largest bucket, of 4",
    }


def test_a_method_is_prepared_for_its_instance(device, stream, engines):
    given, before = request(device, np.random.default_rng(0), 1, 1), Engine.graphed.stats()
    for engine in engines:
        engine.graphed.prepare(stream, *given)
    assert Engine.graphed.stats().captures == before.captures + 8
    engine.graphed(stream, *given)
    assert counts(engine.graphed) == (before.captures + 8, 0)
    assert engine.graphed == engine.graphed != engines[0].graphed and engine.graphed.__name__ == "step"


@pytest.mark.parametrize("reuse_outputs", [False, True])
@pytest.mark.parametrize("is_prepared", [False, True])
def test_each_result_is_cut_on_its_own_axes(device, stream, reuse_outputs, is_prepared):
    def step(stream, x, ends):
        stream.fill(x[:, 0], 0)
        square = device.full((x.shape[1], 4, x.shape[1]), 7, "int32")
        return {"same": x, "turned": copy_of(stream, x.T), "ends": copy_of(stream, ends), "square": square}

    options = {"dims": {"x": ("B", "T"), "ends": "B + 1"}, "buckets": {"B": [4], "T": [4]}}
    graphed = rt.graphed(step, reuse_outputs=reuse_outputs, **options)
    if is_prepared:
        graphed.prepare(stream, grid(device, 9, 9), grid(device, 10))
    for rows, length in [(4, 4), (3, 3), (2, 3), (4, 1), (1, 4), (0, 2), (3, 2)]:
        ours, theirs = grid(device, rows, length), grid(device, rows, length)
        found, expected = (
            {name: (each.numpy().tolist(), each.shape, each.is_contiguous) for name, each in result.items()}
            for result in (
                graphed(stream, ours, grid(device, rows + 1)),
                step(stream, theirs, grid(device, rows + 1)),
            )
        )
        assert found == expected and np.array_equal(ours.numpy(), theirs.numpy())
    assert counts(graphed) == (1, 0)


@pytest.mark.parametrize("pad", [-1, "edge"])
def test_the_padding_is_as_numpy_would_make_it(device, stream, pad):
    seen = device.zeros((4, 2, 8), "int32")
    step = rt.graphed(
        lambda stream, x: stream.copy(seen, x),
        dims={"x": ("B", None, "T")},
        buckets={"B": [4], "T": [8]},
        pad=pad,
    )
    table = grid(device, 4, 2, 8)
    for rows, length in [(4, 8), (3, 8), (4, 5), (1, 1), (2, 7)]:
        step(stream, x := table[:rows, :, :length])
        how = {"mode": "edge"} if pad == "edge" else {"constant_values": pad}
        assert np.array_equal(
            seen.numpy(), np.pad(x.numpy(), [(0, 4 - rows), (0, 0), (0, 8 - length)], **how)
        )
    assert counts(step) == (1, 0)


Pair = namedtuple("Pair", "left right")


@pytest.mark.parametrize(
    ("dims", "wrap", "unwrap"),
    [
        ({"a['x.y']": "B"}, lambda x, y: {"w": y, "x.y": x}, lambda a: a["x.y"]),
        ({"a": {"x": ("B",), "w": None}}, lambda x, y: {"w": y, "x": x}, lambda a: a["x"]),
        ({"a": "B", "a.left": None}, lambda x, y: Pair(y, x), lambda a: a.right),
        ({"a": [None, ("B",)]}, lambda x, y: [y, x], lambda a: a[1]),
        ({"a[1]": ["B"], "a[2].x": "B"}, lambda x, y: (y, x, None), lambda a: a[1]),
        ({"a.*.table": "B"}, lambda x, y: dict.fromkeys("pq", Batch(y, x, y)), lambda a: a["q"].table),
    ],
)
def test_paths_lead_into_arguments(device, stream, dims, wrap, unwrap):
    step = rt.graphed(lambda stream, a: copy_of(stream, unwrap(a)), dims=dims, buckets=[4])
    for rows in (1, 3, 2):
        assert step(stream, wrap(grid(device, rows), grid(device, 9))).numpy().tolist() == [1, 2, 3][:rows]
    assert counts(step) == (1, 0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dims": {"y": "B"}, "buckets": [4]}, "no arguments"),
        ({"dims": {"x": "b"}, "buckets": {"B": [4]}}, "names 'b'"),
        ({"dims": {"x": "B"}, "buckets": {"B": [4], "T": [4]}}, "no axis"),
        ({"dims": {"x": ("B", "T")}, "buckets": [4]}, "map each"),
        ({"dims": {"x": "2*B"}, "buckets": [4]}, "the axis '2"),
        ({"dims": {"x": "B"}, "buckets": [4], "static": ["x"]}, "in place"),
        ({"buckets": {"B": [4]}}, "need dims"),
        ({"dims": {"x.tabel": "B"}, "buckets": [4]}, r"x.tabel, .* it has x.lengths, x.table, x.starts"),
        ({"dims": {"x": "B"}, "buckets": [4], "pad": {"x.tabel": 1}}, "pad names x.tabel"),
        ({"dims": {"x.starts": ("B", None)}, "buckets": [4]}, "2 axes, but it has 1"),
        ({"dims": {"x.table": ("B", 1)}, "buckets": [4]}, "a length of 1"),
        (
            {"dims": {"x": "B"}, "buckets": [4]},
            r"x.starts has shape \(3,\), so B is 3, but in x.lengths it is 2",
        ),
        ({"dims": {"x.lengths": 0}, "buckets": [4]}, "no axis to pad"),
        ({"dims": {"x.lengths": "B"}}, "no lengths for it"),
        ({"dims": {"x.lengths": "B"}, "buckets": [4], "pad": 0.5}, "0.5 does not fit a tensor of int32"),
        ({"dims": {"x.lengths": "B"}, "buckets": [4], "pad": np.int64(1 << 40)}, "does not fit"),
        ({"dims": {"x.lengths": "B+3"}, "buckets": [4]}, r"too short for B\+3"),
    ],
)
def test_options_that_do_not_fit_are_refused(device, stream, options, words):
    batch = Batch(grid(device, 2), grid(device, 2, 2), grid(device, 3))
    with pytest.raises(rt.ArgumentError, match=words):
        rt.graphed(lambda stream, x: None, **options)(stream, batch)


@pytest.mark.parametrize(
    "shape_of",
    [
        lambda rows, length: (rows * length,),
        lambda rows, length: (rows, length + 1),
        lambda rows, length: (rows, min(length, 6)),
        lambda rows, length: (rows, -(-length // 4) * 4),
        lambda rows, length: (min(rows, length),),
        lambda rows, length: (rows, length) if rows > 1 else (length,),
        lambda rows, length: (8,),
    ],
)
def test_a_result_is_cut_rightly_or_refused(device, stream, shape_of):
    def step(stream, x):
        return device.zeros(shape_of(*x.shape))

    options = {"dims": {"x": ("B", "T")}, "buckets": {"B": [8], "T": [8]}}
    with pytest.raises(rt.ArgumentError, match=r"output 0 has shape .* whole=\[0\]"):
        rt.graphed(step, **options).prepare(stream, grid(device, 8, 8))
    graphed = rt.graphed(step, **options)
    for shape in [(8, 8), (7, 7), (4, 4), (8, 7), (6, 7), (7, 6), (5, 5), (8, 3), (1, 8), (2, 2)]:
        with suppress(rt.ArgumentError):
            assert graphed(stream, grid(device, *shape)).shape == shape_of(*shape)


def test_a_frozen_function_runs_a_miss_eagerly_and_says_why(device, stream):
    step = rt.graphed(lambda stream, x, tag: copy_of(stream, x), buckets=[2, 4])
    step(stream, grid(device, 4), "a")
    step.freeze()
    for rows, tag in [(3, "a"), (1, "a"), (3, "b")]:
        assert step(stream, grid(device, rows), tag).numpy().tolist() == [1, 2, 3][:rows]
    assert counts(step) == (1, 2) and all("frozen" in each for each in step.stats().reasons)
    step.prepare(stream, grid(device, 1), "a")
    step(stream, grid(device, 1), "a")
    assert counts(step) == (2, 2)


def test_buckets_are_prepared_largest_first_with_progress_on_a_terminal_only(device, stream, monkeypatch):
    class Screen(io.StringIO):
        def isatty(self):
            return True

    shapes = []
    for screen in (io.StringIO(), Screen()):
        monkeypatch.setattr(sys, "stderr", screen)
        shapes.clear()
        options = {"dims": {"x": ("B", "T")}, "buckets": {"B": [1, 4], "T": [2, 3]}, "frozen": ["shapes"]}
        rt.graphed(lambda stream, x: shapes.append(x.shape), **options).prepare(stream, grid(device, 2, 2))
        assert shapes == [(4, 3), (4, 2), (1, 3), (1, 2)]
        assert ("1/4 B=4, T=3" in screen.getvalue() and "4/4" in screen.getvalue()) == screen.isatty()
        assert bool(screen.getvalue()) == screen.isatty()


CALLS = 0


def test_a_change_of_state_in_prepare_is_undone(device, stream):
    class Lazy:
        made = 0

        def __init__(self):
            self.table = {"rows": [1]}

        def step(self, stream, x):
            global CALLS
            nonlocal steps
            if not hasattr(self, "first"):
                self.first, CALLS, steps = copy_of(stream, x[:1]), CALLS + 1, steps + 1
                self.table["rows"].insert(0, len(x))
                Lazy.made += 1
                tally[0] += 1
            stream.copy(x[:1], self.first)

    lazy, steps, calls, tally = Lazy(), 0, CALLS, np.zeros(1)
    step = rt.graphed(lazy.step, buckets=[2, 4])
    with pytest.raises(rt.StateError, match=r"for a batch of 4: it changes Python state.* before `prepare`"):
        step.prepare(stream, grid(device, 3))
    assert (vars(lazy), Lazy.made, steps, CALLS, tally[0]) == ({"table": {"rows": [1]}}, 0, 0, calls, 0)
    step(stream, grid(device, 3))
    step.prepare(stream, x := device.zeros(3, "int32"))
    step(stream, x)
    assert (x.numpy().tolist(), counts(step)) == ([1, 0, 0], (2, 1))


def test_a_table_for_each_length_gets_no_entry_from_a_capture_that_does_not_run(device, stream):
    tables = {}

    def step(stream, x):
        if len(x) not in tables:
            tables[len(x)] = copy_of(stream, ramp[: len(x)])
        return copy_of(stream, tables[len(x)])

    ramp, graphed = grid(device, 4), rt.graphed(step, buckets=[4])
    for rows in (4, 4, 4, 4, 3, 3, 1, 3):
        assert graphed(stream, device.zeros(rows)).numpy().tolist() == [1, 2, 3, 4][:rows]
        assert all(table.numpy().tolist() == [1, 2, 3, 4][:length] for length, table in tables.items())
    assert graphed.stats().captures and tables.keys() <= {1, 3, 4}


def test_lengths_that_the_function_refuses_do_not_keep_it_from_others(device, stream):
    def step(stream, x):
        if len(x) < 3:
            raise ValueError("too short")
        return copy_of(stream, x)

    graphed = rt.graphed(step, buckets=[8])
    assert [len(graphed(stream, grid(device, rows))) for rows in (5, 3, 7)] == [5, 3, 7]
    assert counts(graphed) == (1, 0)
    with pytest.raises(ValueError, match="too short"):
        graphed(stream, grid(device, 2))
    with pytest.raises(rt.StateError, match=r"for a batch of 1: .*too short"):
        graphed.prepare(stream, grid(device, 8))


@pytest.mark.parametrize("budget", [{"max_graphs": 3}, {"max_bytes": 1 << 10}])
def test_buckets_that_do_not_fit_the_budget_are_refused(device, stream, budget):
    with pytest.raises(rt.ResourceLimitError, match="4 buckets"):
        rt.graphed(copy_of, buckets=[1, 2, 3, 4], **budget).prepare(stream, grid(device, 1, 1 << 10))


def test_prepared_buckets_hold_little_more_than_the_largest(device, stream):
    def step(stream, x):
        return copy_of(stream, copy_of(stream, x)), copy_of(stream, x[:, ::2])

    def held(buckets):
        device.synchronize()
        before, graphed = device.memory_stats().in_use, rt.graphed(step, buckets=buckets)
        graphed.prepare(stream, table[:1])
        device.synchronize()
        return device.memory_stats().in_use - before, graphed

    table = grid(device, 32, 1 << 12)
    (largest, one), (every, graphed) = held([32]), held(range(1, 33))
    assert every <= 1.1 * largest and graphed.stats().nbytes == one.stats().nbytes
    results = {rows: graphed(stream, table[-rows:]) for rows in (5, 32, 1, 17)}
    for rows, (same, halved) in results.items():
        assert np.array_equal(same.numpy(), table.numpy()[-rows:])
        assert np.array_equal(halved.numpy(), table.numpy()[-rows:, ::2])


def test_torch_tensors_are_padded_for_a_function_with_a_stream(device, stream):
    torch = pytest.importorskip("torch")
    places = {"cpu": "cpu", "nvidia": torch.cuda.is_available() and "cuda"}
    place = places.get(device.type) or pytest.skip("PyTorch has no such device")

    def step(stream, x):
        stream.copy(out := torch.empty_like(x), x)
        return out

    step = rt.graphed(step, dims={"x": ("B", "T")}, buckets={"B": [2, 4], "T": [8]})
    step.prepare(stream, torch.zeros(1, 1, device=place))
    for shape in [(3, 5), (1, 8), (2, 2)]:
        out = step(stream, x := torch.rand(shape, device=place))
        stream.synchronize()
        assert torch.equal(out, x) and out.is_contiguous()
    assert counts(step) == (2, 0)


def test_one_call_is_profiled_or_searched_for_nans(device, stream):
    done = device.event()
    step = rt.graphed(lambda stream, x: (copy_of(stream, x), stream.record(done))[0], buckets=[4])
    assert "copy" in str(step.profile(stream, device.zeros(3)))
    assert not step.find_nan(stream, device.zeros(3))
    with pytest.raises(rt.StateError, match="replayed no graph"):
        step.profile(stream, device.zeros(5))


def test_a_bound_method_has_its_functions_docstring():
    class Engine:
        @rt.graphed
        def step(self, stream):
            """One token."""

    assert (Engine().step.__doc__, Engine().step.__name__) == ("One token.", "step")


def test_threads_share_prepared_buckets(device):
    step = rt.graphed(copy_of, dims={"x": ("B", "T")}, buckets={"B": [2, 4], "T": [16, 64]})
    step.prepare(device.stream(), grid(device, 1, 1))
    step.freeze()

    def work(seed):
        stream, random = device.stream(), np.random.default_rng(seed)
        given = [random.integers(99, size=random.integers(1, [5, 65]), dtype="int32") for _ in range(50)]
        results = [step(stream, device.asarray(each)) for each in given]
        return all(np.array_equal(result.numpy(), each) for result, each in zip(results, given, strict=True))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(4))) and counts(step) == (4, 0)
