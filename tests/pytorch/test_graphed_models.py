"""A graphed module or function of PyTorch's equals the plain one."""

import contextlib
import copy
import inspect
import itertools
import random
import statistics
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import infinirt_core as rt
from tests.pytorch.support import counts, have_same_bits, reasons, small_bert, small_llama


def network(place):
    return (
        nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 4))
        .to(place)
        .eval()
    )


def agree(graphed, plain, place, shape=(4, 8), times=3, dtype=None):
    for _ in range(times):
        x = torch.randn(shape, device=place, dtype=dtype)
        assert have_same_bits(graphed(x), plain(x))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_module_is_replayed_from_its_second_call(place, mode):
    model = network(place)
    graphed = rt.graphed(model)
    with mode():
        agree(graphed, model, place, times=4)
    assert counts(graphed) == (1, 3, 1), reasons(graphed)


def test_on_the_cpu_it_runs_eagerly_and_says_so():
    model = network("cpu")
    graphed = rt.graphed(model)
    agree(graphed, model, "cpu")
    assert counts(graphed) == (0, 0, 3) and "CPU" in reasons(graphed) and __file__ in reasons(graphed)
    with pytest.raises(rt.StateError, match="no graph"):
        graphed.explain()


def test_results_are_new_at_each_call(place):
    graphed = rt.graphed(lambda x: x * 2)
    results = [graphed(torch.full((2,), value, device=place)) for value in range(4)]
    assert [each.tolist() for each in results] == [[2 * value] * 2 for value in range(4)]
    assert counts(graphed) == (1, 3, 1)


CHANGES = {
    "in place": lambda model: model[0].weight.mul_(2),
    "data": lambda model: setattr(model[0].weight, "data", torch.randn_like(model[0].weight)),
    "parameter": lambda model: setattr(model[0], "weight", nn.Parameter(torch.randn_like(model[0].weight))),
    "buffer": lambda model: setattr(model[1], "running_mean", model[1].running_mean + 1),
    "transposed": lambda model: setattr(model[4].weight, "data", model[4].weight.view(16, 4).t()),
    "module": lambda model: model.__setitem__(2, nn.Tanh()),
    "appended": lambda model: model.append(nn.Sigmoid()),
    "attribute": lambda model: setattr(model[1], "eps", 0.5),
    "hook": lambda model: model[0].register_forward_hook(lambda module, args, out: out + 1),
    "class": lambda model: setattr(model[2], "__class__", nn.SiLU),
    "assigned": lambda model: model.load_state_dict(
        {k: v + 1 for k, v in model.state_dict().items()}, assign=True
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_module_is_followed(place, change):
    model = network(place)
    graphed = rt.graphed(model)
    agree(graphed, model, place)
    CHANGES[change](model)
    agree(graphed, model, place)
    assert graphed.stats().captures == (1 if change == "in place" else 2), reasons(graphed)


def test_a_converted_module_lets_its_old_weights_go(place):
    model = network(place)
    graphed = rt.graphed(model)
    agree(graphed, model, place)
    old = weakref.ref(model[0].weight.untyped_storage())
    model.to(torch.float64)
    assert old() is None and graphed.stats().graphs == 0
    agree(graphed, model, place, dtype=torch.float64)


def test_training_draws_and_updates_as_the_plain_call_does(place):
    model = network(place)
    twin, graphed = copy.deepcopy(model), rt.graphed(model)
    for is_training in (True, False, True):
        inputs = torch.randn(3, 4, 8, device=place)
        outcomes = []
        for call, module in ((graphed, model), (twin, twin)):
            module.train(is_training)
            torch.manual_seed(7)
            outcomes.append(([call(x) for x in inputs], torch.rand(4, device=place), module.state_dict()))
        assert have_same_bits(*outcomes)
    assert counts(graphed) == (2, 7, 2), reasons(graphed)


def test_a_function_follows_its_closure_and_a_users_module_its_globals(place):
    settings = {"scale": 2.0}

    class Scaled(nn.Module):
        def forward(self, x):
            return x * settings["scale"]

    model = nn.Sequential(Scaled())
    function = lambda x: model(x) + 1
    graphed = rt.graphed(function)
    for scale in (2.0, 3.0):
        settings["scale"] = scale
        agree(graphed, function, place)
    assert counts(graphed) == (2, 4, 2)


def test_python_state_changes_once_a_call(place):
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    graphed = rt.graphed(Counting())
    assert [graphed(torch.ones(1, device=place)).item() for _ in range(6)] == [1, 2, 3, 4, 5, 6]
    assert graphed.stats().graphs == 0 and "changes Python state" in reasons(graphed)


def test_state_that_is_made_at_the_first_call_is_kept(place):
    class Lazy(nn.Module):
        total = None

        def forward(self, x):
            if self.total is None:
                self.total = torch.zeros_like(x)
            return self.total.add_(x) * 1

    graphed = rt.graphed(Lazy())
    assert [graphed(torch.ones(1, device=place)).item() for _ in range(5)] == [1, 2, 3, 4, 5]
    assert counts(graphed) == (1, 4, 1)


def test_a_hook_that_keeps_activations_sees_every_call(place):
    model, seen = network(place), []
    model[0].register_forward_hook(lambda module, args, out: seen.append(out))
    graphed = rt.graphed(model)
    inputs = torch.randn(4, 4, 8, device=place)
    for x in inputs:
        graphed(x)
    assert have_same_bits(seen[:4], [model[0](x) for x in inputs]) and len(seen) == 8


def test_a_change_that_first_comes_in_the_capture_loses_nothing(place):
    kept, calls = {}, iter(range(9))

    def step(x):
        if next(calls) == 1:
            kept["second"] = x * 3
        return x * 2

    graphed = rt.graphed(step, frozen=["calls"])
    assert [graphed(torch.full((1,), value, device=place)).item() for value in range(1, 7)] == [
        2,
        4,
        6,
        8,
        10,
        12,
    ]
    assert kept["second"].item() == 6


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x * x.sum().item(), "reads a value back"),
        (lambda x: x[x > 0], "depends on the data"),
        (lambda x: (x > 0).nonzero(), "depends on the data"),
    ],
)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_what_cannot_be_captured_runs_eagerly_and_names_its_line(place, function, words, mode):
    graphed = rt.graphed(function)
    with mode():
        agree(graphed, function, place, (400, 80), times=5)
    assert counts(graphed) == (0, 0, 5)
    assert f"{__file__}:{inspect.getsourcelines(function)[1]}: " in reasons(graphed) and words in reasons(
        graphed
    )


def test_weights_that_are_unfrozen_get_gradients(place):
    model = network(place).requires_grad_(False)
    graphed = rt.graphed(model)
    with torch.enable_grad():
        agree(graphed, model, place)
        model.requires_grad_(True)
        for _ in range(3):
            graphed(torch.ones(4, 8, device=place)).sum().backward()
    assert model[4].bias.grad.tolist() == [12] * 4
    assert "requires_grad` is True" in reasons(graphed) or "only on NVIDIA" in reasons(graphed)


def test_a_function_that_reseeds_runs_eagerly(place):
    def step(x):
        torch.manual_seed(0)
        return x + torch.rand_like(x)

    graphed, x = rt.graphed(step), torch.ones(4, device=place)
    assert all(have_same_bits(graphed(x), step(x)) for _ in range(4))


def test_written_arguments_and_aliases_are_the_plain_calls(place):
    def step(a, b):
        a.add_(b)
        return a * b

    graphed = rt.graphed(step)
    for pick in [lambda x: (x[:4], x[8:])] * 3 + [lambda x: (x[:4], x[:4])] * 2 + [lambda x: (x, x)] * 3:
        ours = torch.randn(12, device=place)
        theirs = ours.clone()
        assert have_same_bits((graphed(*pick(ours)), ours), (step(*pick(theirs)), theirs))
    assert counts(graphed) == (2, 4, 4) and "overlaps" in reasons(graphed)


def test_an_argument_that_is_written_state_runs_eagerly(place):
    total = torch.zeros(4, device=place)
    graphed = rt.graphed(lambda x: total.add_(1) * x)
    for _ in range(3):
        graphed(torch.ones(4, device=place))
    assert graphed(total).tolist() == [16] * 4


def test_results_keep_their_aliases_and_strides(place):
    weight = torch.ones(3, device=place)

    def step(x):
        y = x * 2
        return x, x[1:], y, y.t()[1], {"weight": weight, "wide": (x + 1)[:, :1].expand(4, 5), "count": 3}

    graphed = rt.graphed(step)
    for _ in range(4):
        x = torch.randn(5, 8, device=place)[1:]
        result = same, tail, y, column, rest = graphed(x)
        assert have_same_bits(result, step(x)) and rest["count"] == 3
        assert same is x and tail.data_ptr() == x[1:].data_ptr() and rest["weight"] is weight
        assert column.data_ptr() == y.t()[1].data_ptr() and rest["wide"].stride() == (8, 0)
    assert counts(graphed) == (1, 3, 1)


@pytest.mark.parametrize(
    "view", [lambda x: x.t(), lambda x: x[:, 1::2], lambda x: x[:1].expand(3, 8), lambda x: x[:0]]
)
def test_arguments_keep_their_strides(place, view):
    function = lambda x: (x.sum(1), x.stride())
    graphed = rt.graphed(function)
    for _ in range(3):
        x = view(torch.randn(4, 8, device=place))
        assert have_same_bits(graphed(x), function(x)) and graphed(x)[1] == x.stride()
    assert graphed.stats().captures == 1, reasons(graphed)


def test_keyword_and_nested_arguments(place):
    @dataclass
    class Batch:
        x: torch.Tensor
        scale: float

    def step(batch, *, extra, bias=None):
        return Batch(batch.x * batch.scale + extra["rows"][0], batch.scale)

    graphed = rt.graphed(step)
    for scale in (1.0, 1.0, 1.0, 2.0, 2.0, 2.0):
        x, row = torch.randn(2, 4, device=place)
        result = graphed(Batch(x, scale), extra={"rows": [row]})
        assert torch.equal(result.x, x * scale + row) and result.scale == scale
    assert counts(graphed) == (2, 4, 2)


def test_buckets_pad_and_cut(place):
    def step(x):
        x.add_(1)
        return x * 2, x.shape[1]

    graphed = rt.graphed(step, buckets=[4, 8])
    for rows in (3, 2, 1, 4, 3, 2, 1, 8, 8, 5, 6, 9):
        ours = torch.randn(rows, 2, device=place)
        theirs = ours.clone()
        assert have_same_bits((graphed(ours), ours), (step(theirs), theirs))
    assert counts(graphed) == (2, 6, 6) and "largest bucket" in reasons(graphed)


@pytest.mark.parametrize("function", [lambda x: x.sum(0), lambda x: (x * 2, len(x))])
@pytest.mark.parametrize("order", [(4, 4, 3, 3, 2), (4, 3, 3, 4, 2)])
def test_a_result_that_does_not_follow_the_batch_is_not_cut(place, function, order):
    graphed = rt.graphed(function, buckets=[4])
    for rows in order:
        x = torch.randn(rows, 4, device=place)
        result = graphed(x)
        assert have_same_bits(result, function(x)) and (torch.is_tensor(result) or result[1] == rows)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_transformers_model_decodes_into_a_static_cache(place, mode):
    transformers = pytest.importorskip("transformers")
    model = small_llama(place)
    graphed, outcomes = rt.graphed(model), []
    for call in (graphed, model):
        cache = transformers.StaticCache(config=model.config, max_cache_len=16)
        tokens, logits = torch.arange(4, device=place)[None], []
        with mode():
            for _ in range(6):
                output = call(input_ids=tokens, past_key_values=cache, use_cache=True)
                assert output.past_key_values is cache and output["logits"] is output.logits
                tokens = output.logits[:, -1:].argmax(-1)
                logits.append(output.logits)
        outcomes.append((logits, [layer.keys for layer in cache.layers]))
        if call is graphed:
            assert counts(graphed) == (1, 4, 2), reasons(graphed)
    assert have_same_bits(*outcomes)
    assert graphed.stats().graphs == 0  # It went with its cache.


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_question_about_a_mask_chooses_the_graph(place, mode):
    pytest.importorskip("transformers")
    model = small_bert(place)
    graphed = rt.graphed(model)
    for length in (8, 8, 8, 5, 6, 8, 3):
        ids = torch.randint(96, (2, 8), device=place)
        inputs = {
            "input_ids": ids,
            "attention_mask": (torch.arange(8, device=place) < length).long().repeat(2, 1),
        }
        with mode():
            assert have_same_bits(graphed(**inputs), model(**inputs))
    assert counts(graphed) == (2, 5, 2), reasons(graphed)


def test_a_question_after_a_write_is_not_asked_again(place):
    def step(ids):
        ids.sub_(1)
        return ids * 2 if ids.all() else ids * 3

    graphed = rt.graphed(step)
    assert [graphed(torch.tensor([value, 3], device=place))[1].item() for value in (2, 2, 2, 1)] == [
        4,
        4,
        4,
        6,
    ]


def test_threads_share_one_function(place):
    model = network(place)
    graphed = rt.graphed(model)

    def work(inputs):
        stream = torch.cuda.stream(torch.cuda.Stream()) if place == "cuda" else contextlib.nullcontext()
        with torch.no_grad(), stream:
            return all(have_same_bits(graphed(x), model(x)) for x in inputs)

    inputs = torch.randn(4, 25, 4, 8).to(place)
    graphed(inputs[0, 0])  # During a first call, other threads' calls are plain ones.
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, inputs))
    assert counts(graphed) == (1, 100, 1), reasons(graphed)


def test_a_graphed_module_inside_another_is_part_of_it(place):
    model = network(place)
    inner = rt.graphed(model)
    outer = rt.graphed(lambda x: inner(x) + 1)
    for _ in range(2):
        agree(outer, lambda x: model(x) + 1, place)
        model[1].eps *= 2
    assert (counts(outer), counts(inner)) == ((2, 4, 2), (0, 0, 0))


def test_a_replaced_forward_and_a_decorated_one(place):
    class Decorated(nn.Linear):
        @rt.graphed
        def forward(self, x):
            return super().forward(x).relu()

    decorated, model = Decorated(8, 4, device=place), network(place)
    agree(decorated, lambda x: nn.functional.linear(x, decorated.weight, decorated.bias).relu(), place)
    twin = copy.deepcopy(model)
    model.forward = rt.graphed(model.forward)
    agree(model, twin, place)
    assert counts(Decorated.forward) == counts(model.forward) == (1, 2, 1)


def test_an_optimisers_step_sees_new_gradients(place):
    weight = nn.Parameter(torch.zeros(2, device=place))
    step = rt.graphed(torch.optim.SGD([weight], lr=1).step)
    for value in (None, None, None, 1, 2, 3, 4, 5, 6):
        weight.grad = value and torch.full_like(weight, value)
        step()
    assert weight.tolist() == [-21, -21]


def test_a_tensor_with_attributes_reaches_the_function(place):
    graphed = rt.graphed(lambda x: x * getattr(x, "scale", 1))
    for scale in (2, 2, 3):
        x = torch.ones(1, device=place)
        x.scale = scale
        assert graphed(x).item() == scale


def test_the_caches_options_apply(place):
    def step(x, lengths, table):
        table.add_(1)
        return x * lengths[:, None], x.amin(0)

    options = {"buckets": [2, 4], "pad": {"x": 9.0, "lengths": 1}, "whole": [1], "static": ["table"]}
    graphed, table = (
        rt.graphed(step, reuse_outputs=True, max_graphs=1, **options),
        torch.zeros(3, device=place),
    )
    for rows in (3, 3, 3, 3, 1, 1, 1):
        x, lengths = torch.rand(rows, 5, device=place), torch.arange(rows, device=place)
        assert have_same_bits(graphed(x, lengths, table), step(x, lengths, table * 1))
    stats = graphed.stats()
    assert (table[0], stats.captures, stats.graphs, stats.evictions) == (7, 2, 1, 1)
    assert graphed(x, lengths, table)[1] is graphed(x, lengths, table)[1]


@pytest.mark.parametrize("source", ["numpy", "python", "generator", "iterator", "hook", "library"])
def test_a_module_that_draws_on_the_host_runs_eagerly(place, source):
    numbers = itertools.count()

    class Drawing(nn.Module):
        generator = np.random.default_rng(0)

        def __init__(self):
            super().__init__()
            self.numbers = numbers

    Drawing.forward = {
        "numpy": lambda self, x: x * np.random.rand(),
        "python": lambda self, x: x * random.random(),
        "generator": lambda self, x: x * self.generator.random(),
        "iterator": lambda self, x: x * next(self.numbers),
        "library": lambda self, x: x * statistics.NormalDist().samples(1)[0],
    }.get(source)
    model = nn.Identity() if source == "hook" else Drawing()
    if source == "hook":
        model.register_forward_hook(lambda module, args, out: out * next(numbers))
    if source != "iterator":
        vars(model).pop("numbers", None)
    graphed = rt.graphed(nn.Sequential(model))
    assert len({graphed(torch.ones(1, device=place)).item() for _ in range(5)}) == 5
