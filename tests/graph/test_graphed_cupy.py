"""Functions of CuPy's, with no stream among their arguments."""

import gc
import threading
import weakref

import numpy as np
import pytest

import infinirt_core as rt
from tests.support import run_script

cp = pytest.importorskip("cupy")
pytestmark = pytest.mark.usefixtures("gpu")
SIDE = 16


def field(seed=0, shape=(SIDE, SIDE)):
    return cp.asarray(np.random.default_rng(seed).random(shape))


def heat(u):
    new = u.copy()
    new[1:-1, 1:-1] += 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] + cp.roll(u, 1, 1)[1:-1, 1:-1] - 3 * u[1:-1, 1:-1])
    return new


def agree(function, make=lambda seed: (field(seed),), calls=8, **options):
    """Results are compared only after all the calls, so that one which a later replay overwrites shows."""
    graphed, sides = rt.graphed(function, **options), []
    for each in (function, graphed):
        cp.random.seed(0)
        given = [make(seed) for seed in range(calls)]
        results = [each(*arguments) for arguments in given]
        results = [each if isinstance(each, tuple) else (each,) for each in results]
        arrays = [each for group in (*results, *given) for each in group if isinstance(each, cp.ndarray)]
        sides.append([(each.shape, each.strides, each.dtype, each.get().tobytes()) for each in arrays])
    assert sides[0] == sides[1], graphed.stats()
    return graphed


def replays(graphed, least=5):
    assert graphed.stats().replays >= least, graphed.stats()


def is_eager(graphed, cause):
    stats = graphed.stats()
    assert not stats.replays and any(cause in each for each in stats.reasons), stats


def test_a_step_replays_with_cold_caches(tmp_path):
    script = """
    import cupy as cp
    step, u = rt.graphed(lambda u: u + cp.sin(cp.roll(u, 1, 0))), cp.zeros((8, 8))
    for _ in range(6):
        u = step(u)
    print(step.stats().replays, step.stats().reasons)
    """
    assert run_script(script, env={"CUPY_CACHE_DIR": str(tmp_path)}).startswith("5 ")


@pytest.mark.parametrize("kind", ["null", "ptds", "own"])
def test_it_is_ordered_with_the_current_stream(kind):
    with cp.cuda.Stream(non_blocking=True) if kind == "own" else getattr(cp.cuda.Stream, kind):
        replays(agree(heat), 7)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_borrowed_stream_may_be_destroyed():
    handle = cp.cuda.runtime.streamCreate()
    with cp.cuda.ExternalStream(handle):
        graphed = agree(heat)
    cp.cuda.runtime.streamDestroy(handle)
    assert np.array_equal(graphed(field()).get(), heat(field()).get())
    replays(graphed, 8)


@pytest.mark.parametrize(
    "function",
    [
        lambda u: (u * 2)[::-1, ::2],
        lambda u: (u * 1j).imag,
        lambda u: (u.T + 1, u[2:], u),
        lambda u: ((twice := u * 2)[1], twice.T, twice.max()),
        lambda u: (u[:0] + 1, u > 0.5, u.astype("float16")),
    ],
)
@pytest.mark.parametrize("view", [lambda u: u, lambda u: u.T, lambda u: u[::-1, 1::2]])
def test_results_have_the_plain_calls_layout(function, view):
    replays(agree(function, lambda seed: (view(field(seed)),)))


def test_arguments_and_state_are_written():
    class Wave:
        def __init__(self):
            self.u, self.old = field(1), field(2)

        def step(self):
            new = 2 * self.u - self.old + 0.1 * cp.roll(self.u, 1, 0)
            self.old[...], self.u[...] = self.u, new

    plain, ours = Wave(), Wave()
    graphed = rt.graphed(ours.step)
    for number in range(12):
        if number == 6:
            plain.u, ours.u = field(3), field(3)
        plain.step(), graphed()
    assert np.array_equal(plain.u.get(), ours.u.get())
    replays(graphed, 8)
    replays(agree(lambda u: cp.add(u, 1, out=u)))


def test_temporaries_are_the_graphs_own():
    graphed, u = agree(heat), field()
    cp.get_default_memory_pool().free_all_blocks()
    others = [cp.full_like(u, 7) for _ in range(32)]
    assert np.array_equal(graphed(u).get(), heat(u).get())
    assert all((each.get() == 7).all() for each in others) and graphed.stats().nbytes >= 2 * u.nbytes


def test_a_graph_goes_with_its_state():
    model = {"weights": field()}
    graphed, weights = agree(lambda u: u * model["weights"]), weakref.ref(model["weights"])
    gc.disable()
    try:
        model.clear()
        assert weights() is None and graphed.stats().graphs == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("what", ["temporary", "argument"])
def test_what_it_keeps_is_never_overwritten(what):
    kept = []

    def step(u, keeps):
        twice = u * 2
        if keeps:
            kept.append(twice if what == "temporary" else u[1:])
        return twice + 1

    graphed = rt.graphed(step)
    for seed in range(12):
        graphed(field(seed), seed in (3, 4, 5))
    expected = [field(seed) * 2 if what == "temporary" else field(seed)[1:] for seed in (3, 4, 5)]
    assert [each.tolist() for each in kept] == [each.tolist() for each in expected]


@pytest.mark.parametrize(
    "product",
    [
        lambda a, x: a @ x,
        lambda a, x: a.dot(x),
        lambda a, x: cp.dot(a.T, x[:, 0]),
        lambda a, x: cp.matmul(x + 1, a),
        lambda a, x: cp.tensordot(x, a, 1),
        lambda a, x: cp.dot(a, x, out=cp.empty_like(x)),
        lambda a, x: x[0] @ x[1] * x,
    ],
)
def test_it_replays_round_cublas(product):
    matrix = field(99)
    replays(agree(lambda u: cp.tanh(product(matrix, u * 2)) + product(matrix, u)))


def test_it_replays_round_cusparse():
    sparse = pytest.importorskip("cupyx.scipy.sparse")
    rows = cp.arange(SIDE + 1, dtype="int32")
    matrix = sparse.csr_matrix((field(99, SIDE), rows[-2::-1].copy(), rows), shape=(SIDE, SIDE))
    matrix.has_canonical_format = True
    replays(agree(lambda x: x - matrix @ (x * 2), lambda seed: (field(seed, SIDE),)))


def test_it_replays_round_curand():
    replays(agree(lambda u: u + cp.random.standard_normal(u.shape) * cp.random.rand(SIDE)))


def test_each_generator_keeps_its_sequence():
    holder = {}

    def kick(u):
        return u + holder["state"].standard_normal(u.shape)

    sides = []
    for function in (kick, rt.graphed(kick)):
        states = [cp.random.RandomState(seed) for seed in (1, 2)]
        sides.append([])
        for number in range(16):
            holder["state"] = states[number // 4 % 2]
            sides[-1].append(function(field()).tolist())
    assert sides[0] == sides[1]


def test_fft_plans_outlive_their_cache():
    step = lambda u: cp.fft.ifft2(cp.fft.fft2(u) * 0.5).real + cp.fft.irfft(cp.fft.rfft(u))
    graphed = agree(step)
    replays(graphed)
    cp.fft.config.get_plan_cache().clear()
    cp.get_default_memory_pool().free_all_blocks()
    assert np.array_equal(graphed(field()).get(), step(field()).get())


def test_an_eager_function_runs_at_each_replay():
    sums = []
    note = rt.eager(lambda x: sums.append(float(x.max())))
    replays(agree(lambda u: (note(twice := u * 2), twice + 1)[1]))
    assert sums[:8] == sums[8:] and len(set(sums)) == 8
    largest = rt.eager(lambda x: float(x.max()))
    is_eager(agree(lambda u: u / largest(u)), "returns a value")


def test_no_replay_overwrites_what_an_eager_function_keeps():
    kept, turns = [], []
    keep = rt.eager(lambda x: (turns.append(0), len(turns) % 8 in (6, 7) and kept.append(x))[0])
    replays(agree(lambda u: (keep(u * 2), (u + 1) * 3)[1]), least=2)
    assert [each.get().tobytes() for each in kept[:2]] == [each.get().tobytes() for each in kept[2:]]


def in_another_pool(u):
    with cp.cuda.using_allocator(cp.get_default_memory_pool().malloc):
        return u * 2 + 1


def on_another_stream(u):
    with cp.cuda.Stream.null:
        return u + 1


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda u: u / float(u.max()), "capturing"),
        (lambda u: u[u > 0.5], "capturing"),
        (lambda u: u + cp.asarray(np.arange(SIDE)), "capturing"),
        (lambda u: u + cp.array([1.0] * SIDE), "capturing"),
        (lambda u: u + np.random.default_rng(0).random(), "no replay"),
        (in_another_pool, "another allocator"),
        (
            lambda u: cp.add(
                u, 1, cp.ndarray(u.shape, float, cp.cuda.MemoryPointer(cp.cuda.Memory(u.nbytes), 0))
            ),
            "allocator",
        ),
        (on_another_stream, "CuPy's Stream"),
        (lambda u: (cp.cuda.Stream.null.synchronize(), u + 1)[1], "CuPy's Stream"),
        (lambda u: (cp.cuda.Device().synchronize(), u + 1)[1], "CuPy's Device"),
    ],
)
def test_what_no_replay_could_do_runs_eagerly(function, cause):
    is_eager(agree(function), cause)


@pytest.mark.parametrize(
    "function",
    [
        lambda u: cp.sort(u, axis=None) + cp.argsort(u).ravel(),
        lambda u: u.cumsum() + u.sum() + u.argmax(),
        lambda u: cp.linalg.solve(u, u[0]),
        lambda u: cp.einsum("ij,jk,k->i", u, u, u[0]),
        lambda u: cp.unique((u * 4).astype(int)),
        lambda u: cp.stack([u, u])[:, cp.arange(4) * 2] @ u,
        lambda u: cp.random.shuffle(u) or cp.random.permutation(u) + cp.random.randint(9, size=SIDE),
        lambda u: cp.random.seed(3) or u + cp.random.rand(SIDE),
        lambda u: u + cp.random.default_rng(1).random(SIDE),
        lambda u: u + cp.random.gamma(2.0, size=SIDE),
    ],
)
def test_other_routines_give_the_plain_calls_bits(function):
    agree(function)


def test_a_generator_of_the_programs_keeps_its_sequence():
    sides = []
    for wrap in (lambda function: function, rt.graphed):
        generator = cp.random.default_rng(1)
        kick = wrap(lambda u, generator: u + generator.standard_normal(u.shape))
        sides.append([kick(field(), generator).tolist() for _ in range(6)])
    assert sides[0] == sides[1]


def test_the_programs_own_kernels_replay():
    raw = cp.RawKernel('extern "C" __global__ void twice(double* x) { x[threadIdx.x] *= 2; }', "twice")
    square = cp.ElementwiseKernel("T x", "T y", "y = x * x", "square")
    fused = cp.fuse(kernel_name="fused")(lambda x, y: x * y + 1)

    def step(u, scale):
        raw((1,), (SIDE,), (squares := square(u),))
        return fused(squares, u) * scale

    replays(agree(step, lambda seed: (field(seed), cp.asarray(seed / 2))))


@pytest.mark.parametrize("is_current", [False, True])
def test_an_extensions_stream_is_checked(is_current):
    def step(u):
        stream = cp.cuda.get_current_stream().ptr if is_current else 0
        cp.cuda.runtime.memsetAsync((more := u + 1).data.ptr, 0, 64, stream)
        return more * 2

    graphed = agree(step, calls=10)
    replays(graphed) if is_current else is_eager(graphed, "default stream")


def test_overlapping_arguments_run_eagerly():
    def shift(target, source):
        target += 1
        return source * 2

    is_eager(agree(shift, lambda seed: ((u := field(seed))[1:], u[:-1])), "overlaps")


def test_buckets_are_prepared_with_nothing_run():
    calls = cp.zeros(1)

    def step(x):
        calls[...] += 1
        return cp.sqrt(x) + 1

    graphed = rt.graphed(step, buckets=[4, 8])
    graphed.prepare(field(0, (3, 2)))
    graphed.freeze()
    for rows in range(1, 9):
        x = field(rows, (rows, 2))
        assert np.array_equal(graphed(x).get(), (cp.sqrt(x) + 1).get())
    assert calls.tolist() == [8] and graphed.stats().replays == 8, graphed.stats()


def test_our_kernels_may_join_it(gpu):
    source = "__global__ void twice(double* x) { x[threadIdx.x] *= 2; }"
    twice = gpu.compile(source).kernel("twice")

    def step(u):
        gpu.default_stream.launch(twice, 1, SIDE * SIDE, more := u + 1)
        gpu.default_stream.synchronize()
        return more

    agree(step)


def test_threads_share_it_on_streams_of_their_own():
    graphed, wrong = rt.graphed(heat), []
    graphed(field(0))  # All calls are plain ones for as long as the first compiles.

    def serve(seed):
        with cp.cuda.Stream(non_blocking=True):
            ours = theirs = field(seed)
            for _ in range(30):
                ours, theirs = graphed(ours), heat(theirs)
            wrong.append(not np.array_equal(ours.get(), theirs.get()))

    threads = [threading.Thread(target=serve, args=(seed,)) for seed in range(4)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert wrong == [False] * 4
    replays(graphed, 60)
