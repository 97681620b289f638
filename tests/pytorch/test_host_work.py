"""Host tensors in a graphed call. Only copies give the results, so these also run over the stand-in driver."""

import copy
import random
from collections import deque

import numpy as np
import pytest
import torch

import infinirt_core as rt
from tests.pytorch.support import counts, have_same_bits, reasons

pytestmark = pytest.mark.usefixtures("cuda")


def device(*values, dtype=None):
    return torch.tensor(values, dtype=dtype).cuda()


def compare(function, times=8, between=lambda number: None):
    graphed, runs = rt.graphed(function), []
    for call in (function, graphed):
        torch.manual_seed(0)
        results = [(between(number), call(device(1.0, 2.0)).tolist()) for number in range(times)]
        runs.append((results, torch.rand(2).tolist()))
    assert runs[1] == runs[0], reasons(graphed)
    return graphed


def test_draws_on_the_host_are_made_again_and_uploaded():
    generator = torch.Generator()

    def noise(x):
        total = torch.ones(2)
        total += torch.randn(2, generator=generator) * torch.rand([])
        return total.to(x.device)

    graphed = compare(noise, between=lambda number: number or generator.manual_seed(1).initial_seed())
    assert counts(graphed) == (1, 7, 1), reasons(graphed)


def test_a_draw_among_the_results_is_new_at_each_call():
    def step(x):
        drawn = torch.rand(2)
        x.copy_(drawn)
        return drawn.mul_(2)

    assert compare(step).stats().replays == 7


def test_a_draw_that_python_tests_is_drawn_once_whichever_way_it_falls():
    graphed = compare(lambda x: device(0.0, 0.0) if torch.rand([]) < 0.15 else x.clone(), 40)
    assert graphed.stats().replays > 25, reasons(graphed)


@pytest.mark.parametrize(
    "read",
    [
        lambda drawn: drawn.tolist()[0],
        lambda drawn: float(drawn.numpy()[0]),
        lambda drawn: float(np.asarray(drawn)[0]),
        lambda drawn: float(torch.tensor([drawn[0]])),
        lambda drawn: drawn[0].item(),
        lambda drawn: float(torch.tensor([0, drawn[0]])[1]),
        lambda drawn: float(torch.tensor(deque([drawn[0]]))),
        lambda drawn: next(map(torch.Tensor.tolist, [drawn]))[0],
        lambda drawn: float(torch.arange(9)[None, [(drawn[0] * 9).long()]]),
        lambda drawn: len(torch.arange(9).tensor_split((drawn * 9).long())[0]) * 1.0,
    ],
)
def test_no_way_of_reading_a_draw_goes_unseen(read):
    compare(lambda x: device(read(torch.rand(1))))


@pytest.mark.parametrize("length", [10, 100_000])
def test_a_table_on_the_host_is_followed(length):
    table = torch.arange(float(length))
    refill = lambda number: table.data.fill_(number // 4)[0].item()
    graphed = compare(lambda x: (table[2:4] * 2).to(x.device), between=refill)
    assert counts(graphed)[:2] == ((2, 6) if length == 10 else (1, 7)), reasons(graphed)


@pytest.mark.parametrize("read", [lambda part: part.tolist(), lambda part: part.numpy().tolist()])
def test_no_way_of_reading_a_large_table_goes_unseen(read):
    table = torch.zeros(100_000)
    compare(
        lambda x: device(*read(table[2:4])), between=lambda number: table.data.fill_(number // 4)[0].item()
    )


def test_numpys_memory_is_read_when_the_call_reads_it():
    def twice(x):
        array = np.ones(2, "float32")
        shared = torch.from_numpy(array)
        first = shared.to(x.device)
        array += 1
        x[:1], x[1:] = first[:1], shared.to(x.device)[:1]
        return x

    assert compare(twice).stats().replays


def test_a_write_to_the_programs_host_tensor_keeps_the_call_eager():
    count = torch.zeros(2)
    graphed = compare(lambda x: count.add_(1).cuda(), between=lambda number: number or count.zero_().numel())
    assert "changes a tensor on the CPU" in reasons(graphed)


def test_values_that_are_read_back_guard_what_follows():
    state = device(0.0, 0.0)

    def step(sizes, x):
        kept = x.clone()
        state.copy_(kept)
        first, second = sizes.clone().tolist()
        return kept[:first].clone() if sizes[1].clone().item() == second else None

    graphed = rt.graphed(step)
    for number, first in enumerate([1, 1, 1, 1, 2, 1]):
        result = graphed(device(first, 5), device(number, -number, dtype=torch.float32))
        assert (result.tolist(), state.tolist()) == ([number, -number][:first], [number, -number])
    assert counts(graphed) == (1, 3, 3), reasons(graphed)


def test_a_replay_that_stops_leaves_the_devices_generator_as_a_plain_call_does():
    state = device(0.0)

    def step(x, writes):
        torch.rand_like(x)
        if writes:
            state.copy_(x)
        if x.view(torch.bool)[3].clone():
            torch.rand(5000, device=x.device)
        return torch.rand_like(x)

    for writes in (False, True):
        offsets = []
        for call in (step, graphed := rt.graphed(step)):
            torch.manual_seed(0)
            for value in (1.0, 1.0, 1.0, 0.0, 1.0):
                call(device(value), writes)
                offsets.append(torch.cuda.default_generators[0].get_offset())
        assert offsets[5:] == offsets[:5] and graphed.stats().replays == 3, reasons(graphed)


def test_an_eager_function_runs_between_two_graphs():
    seen = []

    @rt.eager
    def swap(x):
        seen.append(x.tolist())
        return device(*seen[-1][::-1])

    graphed = rt.graphed(lambda x: swap(x.clone()).clone())
    assert [graphed(device(each, 0.0)).tolist() for each in range(6)] == [[0, each] for each in range(6)]
    assert len(seen) == 6 and graphed.stats().replays == 3 and "3 parts" in graphed.explain()


def test_an_eager_function_sees_and_writes_an_argument_that_it_finds_in_its_state():
    box, seen, nines = {}, [], device(9.0, 9.0)

    @rt.eager
    def overwrite():
        seen.append(box["x"].tolist())
        box["x"][1:] = nines[1:]

    graphed = rt.graphed(lambda x: (x[:1].copy_(nines[:1]), overwrite(), x.clone())[2])
    for each in range(6):
        box["x"] = x = device(0.0, each)
        assert graphed(x).tolist() == x.tolist() == [9, 9] and seen[-1] == [9, each]
    assert graphed.stats().replays == 3, reasons(graphed)


COPIES = [
    "{0} = {1}.clone()",
    "{0} = {1}[:]",
    "{0}[2:4] = {1}[:2].clone()",
    "state[{n}:{n} + 2] = {0}[4:6]",
    "{0}[6:] = state[{n}:{n} + 2]",
    "x[4:] = {0}[:4].clone()",
    "{0} = torch.rand(8).to(x.device)",
    "{0} = torch.tensor([{n}.0] * 8, device=x.device)",
    "if x[0].clone().item() < 0: {0} = {1}.clone()",
    "if x[:1].tolist() == [0]: return {0}",
    "{0} = turn({1})",
    "if is_two({0}, x): {1} = state.clone()",
]
PRELUDE = """
turn = rt.eager(lambda value: value.cpu().roll(1).cuda())
is_two = rt.eager(lambda value, x: (value[:1].copy_(x[1:2]), x[0].item() == 2)[1])
def function(x):
    a, b, c = x.clone(), state.clone(), x.clone()
"""


@pytest.mark.parametrize("seed", range(40))
def test_random_copies_and_breaks_in_a_pool_that_reuses_its_memory(seed):
    rng, runs = random.Random(seed), []
    lines = [rng.choice(COPIES).format(*rng.choices("abc", k=2), n=rng.randrange(6)) for _ in range(14)]
    firsts = [1.0] * 5 + rng.choices([1.0, -1.0, 0.0, 2.0], [6, 1, 1, 1], k=12)
    for wrap in (lambda function: function, rt.graphed):
        names = {"torch": torch, "rt": rt, "state": device(*[0.0] * 8)}
        exec(PRELUDE + "".join(f"    {line}\n" for line in [*lines, "return b"]), names)
        call = wrap(names["function"])
        torch.manual_seed(0)
        inputs = [device(first, *torch.rand(7).tolist()) for first in firsts]
        runs.append([(call(x).tolist(), x.tolist(), names["state"].tolist()) for x in inputs])
    assert runs[1] == runs[0] and call.stats().replays, reasons(call)


@pytest.mark.parametrize(
    "combine",
    [
        lambda fixed, drawn: fixed.conj() @ drawn,
        lambda fixed, drawn: torch.vdot(fixed.conj()[0], drawn[0]),
        lambda fixed, drawn: drawn.copy_(fixed.conj()),
        lambda fixed, drawn: drawn.real.copy_(fixed.conj().imag),
    ],
)
def test_a_lazy_conjugate_beside_a_draw_keeps_its_sign(combine):
    def mixed(x):
        result = combine(torch.full((2, 2), 1 + 2j), torch.randn(2, 2, dtype=torch.cfloat))
        return result.to(x.device)

    compare(mixed)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("convert", [torch.Tensor.to, torch.Tensor.type_as])
def test_a_draw_may_take_its_device_from_another_tensor(convert, mode):
    with mode():
        assert compare(lambda x: convert(torch.rand(2), x)).stats().replays


def test_one_graph_serves_each_value_of_an_argument_on_the_host():
    schedule, steps = torch.arange(50.0) / 8, map(torch.tensor, range(50))

    def step(x, t):
        x[:1] = t[None].to(x.device, x.dtype)
        x[1:] = 1 - (1 - schedule.gather(0, torch.as_tensor(t)[None]) * 2)
        return x.clone(), t, t + 1

    graphed = rt.graphed(step)
    for t in steps:
        result, same, following = graphed(device(0.0, 0.0), t)
        assert (result.tolist(), same is t, following) == ([t, t / 4], True, t + 1)
    assert counts(graphed) == (1, 49, 1), reasons(graphed)


def test_a_prepared_function_takes_an_argument_on_the_host():
    graphed = rt.graphed(
        lambda x, t: (x.clone(), t.cuda()), dims={"x": ("B",)}, buckets={"B": [4]}, whole=[1]
    )
    graphed.prepare(device(1.0, 2.0), torch.ones(3))
    assert [each.tolist() for each in graphed(device(5.0), torch.arange(3.0))] == [[5], [0, 1, 2]]
    assert graphed.stats().eager == 0, reasons(graphed)


@pytest.mark.parametrize(
    ("make", "use", "options", "reason"),
    [
        (lambda: torch.ones(2), lambda t: t.add_(1), {}, "changes a tensor on the CPU"),
        (lambda: torch.ones(2), lambda t: t.numpy().fill(2), {}, "changes"),
        (lambda: torch.ones(2).pin_memory(), len, {}, "move it to cuda:0"),
        (lambda: torch.ones(100_000), len, {}, "move it to cuda:0"),
        (lambda: torch.ones(2), len, {"buckets": [4]}, "would be padded"),
    ],
)
def test_some_arguments_on_the_host_keep_the_call_eager(make, use, options, reason):
    def step(x, t):
        use(t)
        return x.copy_(t[: len(x)]).clone()

    graphed = rt.graphed(step, **options)
    for _ in range(5):
        theirs, ours = make(), make()
        assert graphed(device(0.0, 0.0), ours).tolist() == step(device(0.0, 0.0), theirs).tolist()
        assert torch.equal(ours, theirs)
    assert graphed.stats().replays == 0 and reason in reasons(graphed)


HOST_STEPS = [
    "{0} = {1} * 2 + {2}",
    "{0} = {1}.flip(0)",
    "{0} = {1}[:]",
    "{0} = torch.rand(4)",
    "{0} = torch.full((4,), {n}.0)",
    "{0} = small[{n} : {n} + 4] + {1}",
    "{0} = large[{n} : {n} + 4].clone()",
    "{0} = t",
    "{0} = torch.stack([t[0], {1}[1], {2}[2], scalar])",
    "{0} = torch.from_numpy({1}.numpy() * 2)",
    "{0} = torch.tensor({1}.tolist())",
    "{0} = copy.deepcopy({1})",
    "{0} = x.cpu()",
    "{0} = {1}.clone(); {0}[1:3] += {2}[:2] * 2",
    "{0} = {1}.clone(); part = {0}[:2]; part.uniform_()",
    "{0} = small[int(scalar) : int(scalar) + 4].clone()",
    "{0} = large[torch.arange(4) + scalar.long()]",
    "y = {0}.to(x.device)",
    "y = torch.as_tensor({0}, device=x.device)",
    "y[:2] = {0}[2:]",
    "x.copy_(y)",
    "state[{n} : {n} + 4] = {0}",
    "if scalar > 0: {0} = -{1}",
    "if {0}[0] > 0.9: y = x.clone()",
    "if x[0].item() > 1: {0} = {1} + 1",
    "y = turn(y)",
    "bump()",
]
HOST_PRELUDE = """
turn = rt.eager(lambda value: value.cpu().roll(1).cuda())
bump = rt.eager(lambda: (given[-1].add_(1), large[:9].add_(1), None)[2])
def function(x, t, scalar):
    a, b, c, y = t + 1, small[:4] * 2, torch.ones(4), x.clone()
"""


def check_host_work(seed):
    """Return the count of replays."""
    rng, runs = random.Random(seed), []
    lines = [rng.choice(HOST_STEPS).format(*rng.choices("abc", k=3), n=rng.randrange(4)) for _ in range(6)]
    values = [(0, 0, 0)] * 6 + [rng.choices([0, 1, 2], [6, 1, 1], k=3) for _ in range(10)]
    source = HOST_PRELUDE + "".join(f"    {line}\n" for line in [*lines, "return a, b, y"])
    for wrap in (lambda function: function, rt.graphed):
        names = {"torch": torch, "rt": rt, "copy": copy, "given": [], "state": device(*[0.0] * 8)}
        exec(source, names := names | {"small": torch.arange(9.0), "large": torch.arange(50_000.0)})
        call, run = wrap(names["function"]), []
        torch.manual_seed(0)
        for first, second, third in values:
            x, t = device(first, 1.0, 2.0, 3.0), torch.arange(8.0)[::2].add_(second)
            names["given"].append(t)
            names["large"][:9] += third
            results = *call(x, t, torch.tensor(float(third))), x, t, names["state"], torch.rand(1)
            run += [each.cpu().clone() for each in results]
        runs.append(run)
    assert have_same_bits(*runs), (seed, lines)
    return call.stats().replays


def test_random_work_on_the_host():
    assert sum(check_host_work(seed) > 0 for seed in range(60)) >= 20
