"""A graphed module in a training loop that is not graphed."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import infinirt_core as rt
from infinirt_core._graphed.race import race_for
from tests.pytorch.support import small_bert
from tests.pytorch.training import batch, loss_of, network, train_both

STEPS = 10


def descend(model, loss):
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        for each in model.parameters():
            each -= 0 if each.grad is None else 0.05 * each.grad
    return loss


def loop_with(place, build, loss, steps=STEPS):
    """`loss(fast, x, y)` gets the graphed form of the model that `build()` gives."""

    def loop(wrap):
        fast = wrap(model := build().to(place))
        for _ in range(steps):
            last = descend(model, loss(fast, *batch(place)))
            yield last, model

    return train_both(place, loop)


def test_a_forward_and_a_backward_graph_are_replayed(place):
    stats = loop_with(place, lambda: network(place, nn.BatchNorm1d(32), nn.Dropout(0.2)), loss_of)
    assert (stats.captures, stats.replays, stats.eager) == (2, 2 * STEPS - 5, 2), stats


def test_each_of_two_forward_calls_keeps_its_activations(place):
    loss = lambda fast, x, y: loss_of(fast, x, y) + 2 * loss_of(fast, x.flip(1), y)
    stats = loop_with(place, lambda: network(place, nn.BatchNorm1d(32)), loss)
    assert stats.captures == 4 and stats.replays > 2 * STEPS, stats


class Residual(nn.Module):
    """It uses its argument and one layer several times, and so does its caller."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.first(self.first(x).sin() * x) + self.second(x).cos() + x


def test_gradients_are_added_in_the_plain_order(place):
    def loss(fast, x, y):
        hidden = fast.second(x)
        return (fast(fast(hidden)) * hidden + fast.first(hidden)).square().mean()

    assert loop_with(place, Residual, loss).replays > 2 * STEPS


def test_a_retained_graph_serves_two_passes_and_a_used_one_raises(place):
    def loop(wrap):
        fast = wrap(model := network(place))
        for _ in range(STEPS):
            out, other = fast(batch(place)[0]), batch(place)[0]
            out.sum().backward(retain_graph=True)
            yield fast(other).detach(), torch.autograd.grad(out.square().sum(), model[0].weight), model
            with pytest.raises(RuntimeError, match="a second time"):
                out.sum().backward()

    assert train_both(place, loop).replays > STEPS


def test_tensor_hooks_run_once_for_each_pass(place):
    def loop(wrap):
        fast, seen = wrap(model := network(place)), []
        model[0].weight.register_hook(lambda gradient: seen.append(gradient) or 2 * gradient)
        model[2].bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.clone()))
        for _ in range(STEPS):
            x = batch(place)[0].requires_grad_()
            x.register_hook(seen.append)
            (out := fast(x)).register_hook(lambda gradient: gradient.flip(0))
            out.retain_grad()
            descend(model, out.square().mean())
            yield seen, x.grad, out.grad, model

    assert train_both(place, loop).replays >= 2 * STEPS - 6


class Heads(nn.Module):
    def __init__(self, is_shared):
        super().__init__()
        self.trunk = nn.Linear(8, 8) if is_shared else nn.Identity()
        self.heads = nn.ModuleList(network("cpu") for _ in range(2))

    def forward(self, x):
        x = self.trunk(x)
        return {"a": self.heads[0](x), "b": self.heads[1](x), "best": x.argmax(1)}


@pytest.mark.parametrize("is_shared", [False, True])
def test_each_head_has_its_own_pass_and_its_own_update(place, is_shared):
    def loop(wrap):
        fast = wrap(model := Heads(is_shared).to(place))
        for _ in range(STEPS):
            out = fast(batch(place)[0])
            model.zero_grad()
            out["a"].square().mean().backward(retain_graph=is_shared)
            yield model
            torch.optim.SGD(model.heads[0].parameters(), 0.1).step()
            out["b"].square().mean().backward()
            yield out, model

    assert train_both(place, loop).replays >= 2 * STEPS - 5


def test_a_hook_of_an_unused_head_is_not_called(place):
    def loop(wrap):
        fast = wrap(model := Heads(True).to(place))
        for number in range(STEPS):
            if number == 6:
                model.heads[1][0].weight.register_hook(lambda gradient: 2 * gradient)
            yield descend(model, fast(batch(place)[0])["a"].sum()), model

    assert train_both(place, loop).replays >= 7


def test_a_weight_that_changes_before_the_backward_pass_raises(place):
    fast = rt.graphed(model := network(place))
    with torch.enable_grad():
        for _ in range(5):
            descend(model, loss_of(fast, *batch(place)))
        loss = loss_of(fast, *batch(place))
        model[2].weight.detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert fast.stats().replays == 6


def penalty(fast, x):
    (slope,) = torch.autograd.grad(fast(x.requires_grad_()).square().sum(), x, create_graph=True)
    return slope.square().mean()


def test_a_model_with_a_gradient_penalty_keeps_the_plain_bits(place):
    stats = loop_with(place, lambda: network(place), lambda fast, x, y: penalty(fast, x))
    assert "differentiated again" in str(stats.reasons), stats


def test_a_penalty_that_begins_after_the_capture_is_right(place):
    fast, x = rt.graphed(model := network(place)), batch(place)[0].requires_grad_()
    with torch.enable_grad():
        for _ in range(5):
            descend(model, fast(x).sum())
        found, expected = (
            torch.autograd.grad(penalty(each, x), [x, *model.parameters()]) for each in (fast, model)
        )
    assert fast.stats().replays == 6
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = network("cpu")

    def forward(self, x):
        x.requires_grad_()
        return torch.autograd.grad(self.energy(x).sum(), x, create_graph=True)[0]


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        scale = ctx.scale
        del ctx.scale
        return -getattr(scale, "value", scale) * gradient, None


class With(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.second, self.between = nn.Linear(8, 8), network("cpu", nn.Dropout(0.1)), between
        self.value, self.seen = 0.5, []

    def forward(self, x):
        return self.between(self, self.first(x))


def hooked(self, x):
    x.register_hook(self.seen.append)
    return self.second(x)


@pytest.mark.parametrize(
    ("build", "is_whole"),
    [
        (Forces, True),
        (lambda: With(lambda self, x: self.second(Reverse.apply(x, 0.5))), True),
        (lambda: With(lambda self, x: self.second(Reverse.apply(x, self))), False),
        (lambda: With(lambda self, x: checkpoint(self.second, x, use_reentrant=False)), False),
        (
            lambda: With(
                lambda self, x: checkpoint(self.second, x, use_reentrant=True, preserve_rng_state=False)
            ),
            False,
        ),
        (lambda: With(hooked), False),
    ],
)
def test_python_in_a_backward_pass(place, build, is_whole):
    def loop(wrap):
        fast = wrap(model := build().to(place))
        for number in range(STEPS):
            x, y = batch(place)
            loss = loss_of(fast, x, y)
            model.value = number
            yield descend(model, loss), x.grad, model, getattr(model, "seen", ())

    stats = train_both(place, loop)
    assert stats.eager == (2 if is_whole else STEPS), stats


def test_a_graphed_module_inside_a_checkpoint(place):
    loss = lambda fast, x, y: loss_of(fast, x, y) + checkpoint(fast, x, use_reentrant=False).sum()
    stats = loop_with(place, lambda: network(place, nn.Dropout(0.2)), loss)
    if place == "cpu":
        assert stats.replays >= 2 * STEPS - 7
    else:  # Autograd's own thread recomputes the call, and could do so during a capture.
        assert any("several threads" in each for each in stats.reasons)


def test_a_transformer_under_autocast_with_masks(place):
    def loop(wrap):
        fast = wrap(model := small_bert(place).train())
        for number in range(14):
            ids, mask = (
                torch.randint(96, (2, 8), device=place),
                torch.ones(2, 8, dtype=torch.long, device=place),
            )
            mask[0, 5:] = number == 9
            with torch.autocast(place, torch.bfloat16):
                loss = fast(ids, attention_mask=mask).pooler_output.float().square().mean()
            yield descend(model, loss), model

    stats = train_both(place, loop)
    assert stats.replays >= 18, stats


def test_a_step_that_counts_in_python_gets_graphs_for_its_model(place):
    def loop(wrap):
        model, losses = network(place, *[nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(4)]), []
        step = wrap(lambda x, y: losses.append(descend(model, loss_of(model, x, y)).item()))
        for _ in range(16):
            yield step(*batch(place)), losses, model

    stats = train_both(place, loop)
    assert stats.eager == 16 and stats.replays >= 8, stats


def test_a_pending_pass_outlives_its_graph_and_then_nothing_does(place):
    def loop(wrap):
        fast = wrap(model := network(place))
        for _ in range(5):
            descend(model, loss_of(fast, *batch(place)))
        loss, old = loss_of(fast, *batch(place)), weakref.ref(model[2].weight.untyped_storage())
        model[2].weight.data = model[2].weight.data.clone()
        getattr(fast, "clear", tuple)()
        gc.collect()
        yield torch.ones(32, 32, device=place), descend(model, loss), model
        assert old() is None

    assert train_both(place, loop).replays >= 4


def test_gradients_that_accumulate_or_are_kept_are_not_overwritten(place):
    def loop(wrap):
        fast, kept = wrap(model := network(place)), []
        for number in range(20):
            loss_of(fast, *batch(place, 4 + number // 10)).backward()
            kept += [model[0].weight.grad[1:]] * (number == 14)
            yield model, kept
            if number % 3 == 2:
                model.zero_grad()

    assert train_both(place, loop).replays >= 26


def test_a_program_that_fills_the_device_keeps_no_activations(place, monkeypatch):
    from infinirt_core.libraries.torch.capture import gpu

    device = gpu.gpu_for([torch.ones(1, device=place)], None) if place == "cpu" else gpu.TorchDevice
    monkeypatch.setattr(device, "peak_bytes", lambda *self: 1 << 50)
    stats = loop_with(place, lambda: network(place), loss_of)
    assert stats.captures == 0 and "too much of the device's memory" in str(stats.reasons)


def test_a_batch_of_gradients_goes_through_a_replayed_forward_pass(place):
    def loop(wrap):
        fast = wrap(network(place))
        for number in range(8):
            yield torch.autograd.functional.jacobian(fast, batch(place, 2)[0], vectorize=number > 4)

    assert train_both(place, loop).replays >= 6


def test_threads_that_share_a_model_get_its_weights_gradients(place):
    def loop(wrap):
        fast = wrap(model := network(place))
        inputs, found = [batch(place)[0] for _ in range(16)], {}

        def differentiate(number):
            found[number] = torch.autograd.grad(fast(inputs[number % 16]).square().sum(), model[0].weight)

        differentiate(0)
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(differentiate, range(1, 30)))
        assert not hasattr(fast, "stats") or "several threads" in str(fast.stats().reasons)
        for number in range(30, 170):
            differentiate(number)
        yield [found[number] for number in range(170)]

    assert train_both(place, loop).replays > 0


@pytest.mark.parametrize("is_replay_faster", [False, True])
def test_a_small_module_is_timed_against_its_plain_call(place, monkeypatch, is_replay_faster):
    monkeypatch.setattr("infinirt_core._graphed.maker.race_for", race_for)  # The emulation turns it off.
    monkeypatch.setattr("infinirt_core._graphed.race.FEW_NODES", 4)
    monkeypatch.setattr("infinirt_core._graphed.race._MARGIN", 1e9 if is_replay_faster else 0)
    stats = loop_with(place, lambda: network(place, nn.BatchNorm1d(32), nn.Dropout(0.2)), loss_of, 40)
    assert "it is timed against the replay" in stats.reasons
    assert any("a replay and its copies take" in each for each in stats.reasons) != is_replay_faster, stats
