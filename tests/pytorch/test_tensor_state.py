"""A tensor is more than its values, and a graphed call sees all of it."""

import copy
import gc
import random
import weakref
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import infinirt_core as rt
from tests.pytorch.support import counts, have_same_bits, reasons
from tests.pytorch.test_graphed_models import agree, network


@pytest.mark.parametrize("make", [torch.Tensor.requires_grad_, nn.Parameter])
def test_an_arguments_gradient_is_seen(place, make):
    def descend(weights):
        for weight in weights:
            if weight.grad is not None:
                weight -= weight.grad

    graphed, weight = rt.graphed(descend), make(torch.zeros(1, device=place))
    for value in (None, None, None, 1, 2, 3, 4):
        weight.grad = value and torch.full_like(weight, value)
        graphed([weight])
    assert weight.item() == -10


def test_a_layer_that_is_unfrozen_later_is_updated(place):
    weights = [nn.Parameter(torch.zeros(1, device=place)) for _ in range(2)]
    step = rt.graphed(lambda: [each.sub_(1) for each in weights if each.requires_grad] and None)
    for number in range(8):
        weights[0].requires_grad_(number >= 5)
        step()
    assert [each.item() for each in weights] == [-3, -8] and counts(step) == (2, 6, 2), reasons(step)


def test_a_cache_that_is_keyed_by_version_is_rebuilt(place):
    weight, cache = torch.ones(2, device=place), SimpleNamespace(version=None)

    def step(x):
        if cache.version != weight._version:
            cache.version, cache.doubled = weight._version, weight * 2
        return x * cache.doubled

    graphed = rt.graphed(step)
    for value in (1, 2, 3):
        weight.fill_(value)
        assert [graphed(torch.ones(2, device=place))[0].item() for _ in range(6)] == [2 * value] * 6
    assert graphed.stats().replays, reasons(graphed)


def test_a_replay_raises_the_version_of_what_it_writes(place):
    total = torch.zeros(1, device=place)
    graphed = rt.graphed(lambda x: (total.add_(1), x.add_(1)))
    for _ in range(4):
        x, before = torch.ones(1, device=place), total._version
        graphed(x)
        assert x._version > 0 and total._version > before
    assert counts(graphed) == (1, 3, 1)


def test_attributes_of_weights_and_results_count(place):
    weight = nn.Parameter(torch.ones(1, device=place))

    def step(x):
        out = x * weight * getattr(weight, "scale", 1)
        out.origin = "step"
        return out

    graphed = rt.graphed(step)
    for scale in (1, 2, 3):
        results = [graphed(torch.ones(1, device=place)) for _ in range(3)]
        assert [(each.item(), each.origin) for each in results] == [(scale, "step")] * 3
        weight.scale = scale + 1
    assert graphed.stats().captures == 3, reasons(graphed)


def test_an_attribute_that_is_set_on_an_argument_reaches_the_caller(place):
    graphed = rt.graphed(lambda x: setattr(x, "seen", True))
    for _ in range(4):
        graphed(x := torch.ones(1, device=place))
        assert x.seen


@pytest.mark.parametrize("holder", ["deque", "slot", "attribute", "set", "closure", "exception"])
def test_kept_tensors_are_never_overwritten(place, holder):
    recent, slots, weight, members = deque(maxlen=1), [None], torch.ones(1, device=place), set()
    cell = None

    def in_closure(value):
        nonlocal cell
        cell = value

    error = ValueError()
    keep, kept = {
        "deque": (recent.append, lambda: recent[0]),
        "slot": (lambda value: slots.__setitem__(0, value), lambda: slots[0]),
        "attribute": (lambda value: setattr(weight, "last", value), lambda: weight.last),
        "set": (lambda value: (members.clear(), members.add(value)), lambda: next(iter(members))),
        "closure": (in_closure, lambda: cell),
        "exception": (lambda value: setattr(error, "args", (value,)), lambda: error.args[0]),
    }[holder]
    graphed, history = rt.graphed(lambda x: (keep(x * 2), x + 1)[1]), []
    for value in range(10):
        graphed(torch.full((1,), value, device=place))
        history.append(kept())
    assert [each.item() for each in history] == list(range(0, 20, 2))


def test_each_requests_generator_is_its_own(place):
    step = lambda x, generator: x + torch.rand(4, device=place, generator=generator)

    def request(call, seed):
        generator, x = torch.Generator(place).manual_seed(seed), torch.zeros(4, device=place)
        return [call(x, generator) for _ in range(3)]

    graphed = rt.graphed(step)
    assert all(have_same_bits(request(graphed, seed), request(step, seed)) for seed in range(12))


def test_seeding_through_a_helper_happens_at_each_call(place):
    def seed_everything(seed):
        random.seed(seed)
        torch.manual_seed(seed)

    step = lambda x: (seed_everything(0), x + torch.rand_like(x))[1]
    graphed, x = rt.graphed(step), torch.zeros(4, device=place)
    assert all(have_same_bits(graphed(x), step(x)) for _ in range(6))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_modules_mode_is_followed(place):
    model = torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.Dropout()).to(place))
    graphed = rt.graphed(model)
    for _ in range(4):
        graphed(torch.ones(4, 8, device=place))
    model.eval()
    agree(graphed, model, place, times=4)
    assert graphed.stats().captures == 2, reasons(graphed)


def test_a_hook_for_all_modules_is_followed(place):
    model = network(place)
    graphed = rt.graphed(model)
    agree(graphed, model, place)
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: out + 1):
        agree(graphed, model, place)
    agree(graphed, model, place)
    assert counts(graphed) == (2, 7, 2), reasons(graphed)


def test_what_compiled_code_read_is_followed(place):
    model, scale = network(place), {"factor": 2.0}
    function = lambda x: model(x) * scale["factor"]
    graphed = rt.graphed(torch.compile(function, backend="eager", dynamic=False))
    for change in (lambda: None, lambda: setattr(model[1], "eps", 0.5), lambda: scale.update(factor=3.0)):
        change()
        agree(graphed, function, place, times=4)
    assert graphed.stats().captures == 3, reasons(graphed)


def test_a_function_that_is_first_compiled_in_prepare_finds_its_graphs(place):
    model = network(place)
    graphed = rt.graphed(torch.compile(lambda x: model(x), backend="aot_eager"), buckets=[4, 8])
    graphed.prepare(torch.ones(3, 8, device=place))
    graphed.freeze()
    for rows in (4, 8, 4):
        agree(graphed, model, place, (rows, 8), 1)
    assert counts(graphed) == (2, 3, 0), reasons(graphed)


def test_prepare_leaves_gradients_as_they_were(place):
    weight = nn.Parameter(torch.zeros(2, device=place))
    optimiser, weight.grad = torch.optim.SGD([weight], 1.0), torch.ones(2, device=place)
    update = rt.graphed(lambda: (optimiser.step(), optimiser.zero_grad()))
    update.prepare()
    assert (weight.tolist(), weight.grad.tolist()) == ([0, 0], [1, 1])
    update()
    assert (weight.tolist(), weight.grad) == ([-1, -1], None)


def test_prepare_refuses_padding_that_changes_token_ids(place):
    table = torch.eye(16, device=place)
    graphed = rt.graphed(
        lambda ids: table[ids][:, -1].argmax(-1), dims={"ids": ("B", "T")}, buckets={"B": [4], "T": [8]}
    )
    with pytest.raises(rt.ArgumentError, match="padding"):
        graphed.prepare(torch.randint(1, 16, (3, 5), device=place))


def test_a_dropped_model_goes_with_no_collection(place):
    model = network(place)
    graphed = rt.graphed(lambda x, model: model(x))
    agree(lambda x, model=model: graphed(x, model), model, place)
    weight = weakref.ref(model[0].weight)
    gc.disable()
    try:
        del model
        assert weight() is None and graphed.stats().graphs == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_modules_tensors_can_still_be_swapped(place, mode, monkeypatch):
    """PyTorch converts and loads them so if asked to, and always if they are of a wrapper subclass."""
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(place).requires_grad_(False)
    graphed = rt.graphed(lambda x: (model(x.to(next(model.parameters()).dtype)), model[0].bias))
    loaded = {name: each + 1 for name, each in model.state_dict().items()}
    for change in (lambda: None, lambda: model.load_state_dict(loaded), model.double):
        change()
        with mode():
            for x in torch.randn(3, 2, 4, device=place):
                found, bias = graphed(x)
                assert have_same_bits(found, model(x.to(found.dtype))) and bias is model[0].bias
    assert graphed.stats().replays >= 4, reasons(graphed)


def test_a_lazy_conjugate_is_not_its_tensor(place):
    whole = torch.tensor([1 + 2j, 3 + 4j], device=place)
    state = SimpleNamespace(whole=whole, part=whole.imag)
    graphed = rt.graphed(step := lambda x: (x * state.whole).imag + x * state.part)
    for name, value in (("whole", whole), ("whole", whole.conj()), ("part", whole.conj().imag)):
        setattr(state, name, value)
        for x in torch.randn(3, 2, device=place):
            assert torch.equal(graphed(x), step(x))


def test_a_setting_that_chooses_no_kernel_is_followed_if_it_is_read(place):
    graphed = rt.graphed(lambda x: x * torch.backends.mkldnn.enabled)
    for is_enabled in (True, False, True):
        with torch.backends.mkldnn.flags(is_enabled, allow_tf32=None):
            assert [graphed(torch.ones(1, device=place)).item() for _ in range(4)] == [is_enabled] * 4
    assert graphed.stats().captures == 2, reasons(graphed)


def test_a_setting_that_the_call_makes_is_made_at_each_call(place, monkeypatch):
    graphed = rt.graphed(lambda x: setattr(torch.backends.mkldnn, "enabled", False) or x + 1)
    for number in range(8):
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", number > 3)
        graphed(torch.ones(1, device=place))
        assert not torch.backends.mkldnn.enabled


@pytest.mark.parametrize("reshape", [lambda x: x.resize_(len(x) + 200), lambda x: x.unsqueeze_(0)])
def test_the_states_layout_changes_once_a_call(place, reshape):
    state, expected = torch.ones(2, device=place), torch.ones(2, device=place)
    graphed = rt.graphed(lambda x: x + reshape(state).flatten()[:2])
    for _ in range(6):
        assert graphed(torch.ones(2, device=place)).tolist() == [2, 2]
        assert state.shape == reshape(expected).shape


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_parts_of_a_composite_operation_get_their_rules_of_autocast(place, mode):
    def step(x):
        """On a GPU the resize gives float32, and on the CPU the padding does."""
        return nn.functional.interpolate(x, size=9, mode="linear"), nn.functional.pad(x, (1, 1), "reflect")

    graphed = rt.graphed(step)
    with mode(), torch.autocast(torch.device(place).type, torch.bfloat16):
        for x in torch.randn(4, 1, 2, 4, device=place).bfloat16():
            assert have_same_bits(graphed(x), step(x))
        assert torch.float32 in [each.dtype for each in step(x)]
    assert counts(graphed) == (1, 3, 1), reasons(graphed)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_parts_of_an_operation_see_the_conjugates_that_they_make(place, mode):
    @torch.library.custom_op(f"infinirt_tests::power_{place}_{mode.__name__}", mutates_args=())
    def power(x: torch.Tensor) -> torch.Tensor:
        return x.conj() * x + x.conj().imag * 3

    step = lambda x: (power(x), torch.linalg.vecdot(x, x), torch.cov(x))
    solve = lambda x: torch.linalg.lstsq(x[:2], x[2:, :1]).solution
    for function in (step, solve):
        graphed = rt.graphed(function)
        with mode():
            for x in torch.randn(5, 4, 6, dtype=torch.complex64, device=place):
                torch.testing.assert_close(graphed(x), function(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_parts_of_a_kernel_and_of_a_custom_operation_get_their_rules_of_autocast(place, mode):
    @torch.library.custom_op(f"infinirt_tests::square_{place}_{mode.__name__}", mutates_args=())
    def square(x: torch.Tensor) -> torch.Tensor:
        return x @ x.T

    def step(x):
        grid = nn.functional.affine_grid(x[None, :2, :3], (1, 1, 4, 4), align_corners=True)
        return square(x), grid, torch.cdist(x, x), x.bfloat16().trace(), x.bfloat16().mvlgamma(1)

    graphed, after_an_obstacle = rt.graphed(step), rt.graphed(lambda x: (x.sum().item(), step(x))[1])
    with mode(), torch.autocast(place, torch.bfloat16):
        for x in torch.rand(5, 32, 32, device=place) + 1:
            assert have_same_bits(graphed(x), step(x)) and have_same_bits(after_an_obstacle(x), step(x))
    assert graphed.stats().replays, reasons(graphed)


def test_the_order_of_attentions_backends_chooses_the_graph(place):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    graphed, backends = rt.graphed(torch.neg), [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]
    for order in (backends, backends[::-1]):
        with sdpa_kernel(order, set_priority=True):
            agree(graphed, torch.neg, place)
    assert graphed.stats().captures == 2


def test_weights_that_take_turns_keep_their_graphs(place):
    model = nn.Linear(2, 2).to(place)
    weights = [nn.Parameter(torch.randn(2, 2, device=place)) for _ in range(2)]
    graphed = rt.graphed(model)
    for number in range(24):
        model.weight = weights[number // 3 % 2]
        with torch.no_grad():
            assert torch.equal(graphed(x := torch.randn(2, device=place)), model(x))
    assert graphed.stats().captures == 2, reasons(graphed)


@pytest.mark.parametrize("is_changed", [False, True])
def test_setting_a_weights_data_is_a_change_only_if_its_memory_is_another(place, is_changed):
    def step(layer, x):
        layer.to(place, torch.float32)
        if is_changed:
            layer.weight.data = layer.weight.data + 1
        return layer(x)

    ours, x = torch.nn.Linear(4, 4).to(place), torch.ones(4, device=place)
    theirs, graphed = copy.deepcopy(ours), rt.graphed(step)
    for _ in range(6):
        assert torch.equal(graphed(ours, x), step(theirs, x))
    assert torch.equal(ours.weight, theirs.weight)
    assert (graphed.stats().replays <= 1) if is_changed else (graphed.stats().replays == 5), graphed.stats()
