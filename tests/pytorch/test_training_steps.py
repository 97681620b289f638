"""A whole training step behind `rt.graphed`."""

import copy
import gc
import io
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import infinirt_core as rt
from tests.pytorch.support import reasons, small_llama
from tests.pytorch.training import adam, batch, loss_of, network, train_both

STEPS = 10
OPTIMIZERS = {
    "capturable": lambda place, model: adam(place, model),
    "default": lambda place, model: torch.optim.AdamW(model.parameters()),
    "sgd": lambda place, model: torch.optim.SGD(model.parameters(), 0.1, foreach=True),
    "momentum": lambda place, model: torch.optim.SGD(model.parameters(), 0.1, 0.9),
    "adagrad": lambda place, model: torch.optim.Adagrad(model.parameters()),
}


def simple_step(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        loss = loss_of(model, x, y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def has_eager_segment(graphed):
    return graphed._engine.cache.latest().eager is not None


@pytest.mark.parametrize("zeroing", ["first", "last", "in place", "outside"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_step_trains_as_the_plain_one(place, kind, zeroing):
    def loop(wrap):
        model = network(place, nn.BatchNorm1d(32), nn.Dropout(0.2))
        optimizer = OPTIMIZERS[kind](place, model)

        @wrap
        def step(x, y):
            if zeroing in ("first", "in place"):
                optimizer.zero_grad(set_to_none=zeroing == "first")
            loss = loss_of(model, x, y)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            if zeroing == "last":
                optimizer.zero_grad()
            return loss, norm

        for _ in range(STEPS):
            result = step(*batch(place))  # The last loss, and its history, are alive in the next call.
            yield result, result[0].requires_grad, model, optimizer
            if zeroing == "outside":
                model.zero_grad()
        if hasattr(step, "stats"):
            assert has_eager_segment(step) == (kind in ("default", "adagrad"))

    stats = train_both(place, loop)
    assert stats.captures == 1 and stats.replays >= STEPS - 3, stats


@pytest.mark.parametrize("where", ["inside", "outside", "by hand", "a tensor"])
@pytest.mark.parametrize("kind", ["capturable", "default", "momentum"])
def test_a_changing_rate_needs_one_graph(place, kind, where):
    def loop(wrap):
        model = network(place)
        optimizer = OPTIMIZERS[kind](place, model)
        if where == "a tensor":
            optimizer = adam(place, model, lr=torch.tensor(0.01, device=place))
        schedule = None if where == "by hand" else torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
        update = simple_step(model, optimizer)

        @wrap
        def step(x, y):
            loss = update(x, y)
            if where in ("inside", "a tensor"):
                schedule.step()
            return loss

        for number in range(STEPS):
            if where == "by hand":
                optimizer.param_groups[0]["lr"] = 0.1 / (1 + number)
            yield step(*batch(place)), model, optimizer
            if where == "outside":
                schedule.step()

    stats = train_both(place, loop)
    assert stats.captures == 1 and stats.replays >= STEPS - 4, stats


def test_a_step_that_reads_what_its_scheduler_changes_stays_right(place):
    def loop(wrap):
        model = network(place)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        schedule, update = torch.optim.lr_scheduler.StepLR(optimizer, 6), simple_step(model, optimizer)
        step = wrap(lambda x, y: (update(x, y), schedule.step(), schedule.get_last_lr()[0]))
        for _ in range(STEPS):
            yield step(*batch(place)), model

    assert "_last_lr" in str(train_both(place, loop).reasons)


@pytest.mark.parametrize("is_inside", [False, True])
def test_gradients_accumulate_over_calls(place, is_inside):
    def loop(wrap):
        model = network(place)
        optimizer = adam(place, model)

        def update():
            optimizer.step()
            optimizer.zero_grad()

        @wrap
        def step(x, y, is_last):
            (loss := loss_of(model, x, y) / 3).backward()
            if is_last:
                update()
            return loss.detach()

        for number in range(45):
            yield step(*batch(place), is_inside and number % 3 == 2), model
            if not is_inside and number % 3 == 2:
                update()
            if hasattr(step, "stats") and number == 35:
                before = step.stats().replays
        assert not hasattr(step, "stats") or step.stats().replays == before + 9, step.stats()

    train_both(place, loop)


@pytest.mark.parametrize("keep", [lambda each: each, lambda each: each.view(-1)[1:]])
def test_gradients_that_the_program_keeps_are_not_overwritten(place, keep):
    def loop(wrap):
        model, kept = network(place), []
        step = wrap(simple_step(model, adam(place, model)))
        for number in range(STEPS):
            step(*batch(place))
            kept += [keep(each.grad) for each in model.parameters()] if number in (4, 5, 8) else []
            yield kept, model

    assert train_both(place, loop).replays == STEPS - 2


def test_gradients_outlive_their_graph_and_other_shapes_replays(place):
    def loop(wrap):
        model, other = network(place), network(place)
        steps = [simple_step(each, adam(place, each)) for each in (model, other)]
        step = wrap(lambda which, x, y: steps[which](x, y))
        for number in range(36):
            step(number % 2, *batch(place, 4 + number % 3))
            yield model, other
        getattr(step, "clear", tuple)()
        gc.collect()
        yield torch.ones(1 << 16, device=place), model, other

    assert train_both(place, loop).replays >= 18


@pytest.mark.parametrize("kind", ["capturable", "default"])
def test_checkpoints_freezing_and_evaluation_come_back_to_graphs(place, kind):
    def loop(wrap):
        model = network(place, nn.BatchNorm1d(32))
        optimizer = OPTIMIZERS[kind](place, model)
        step, evaluate, file = wrap(simple_step(model, optimizer)), wrap(model), io.BytesIO()

        def load():
            file.seek(0)
            for each, state in zip((model, optimizer), torch.load(file), strict=True):
                each.load_state_dict(state)

        def validate():
            with torch.no_grad():
                results = [evaluate.eval()(batch(place)[0]) for _ in range(3)]
            return results, model.train()

        for change, is_known in (
            (tuple, False),
            (lambda: torch.save([model.state_dict(), optimizer.state_dict()], file), True),
            (validate, True),
            (load, kind == "default"),
            (lambda: model[0].requires_grad_(False), False),
            (lambda: model[0].requires_grad_(True), None),
            (validate, True),
        ):
            yield change()
            counts = []
            for _ in range(7):
                yield step(*batch(place)), model, optimizer
                counts.append(getattr(step, "stats", tuple)())
            if hasattr(step, "stats"):
                assert counts[-1].replays == counts[-3].replays + 2, counts[-1]
                assert not is_known or counts[-1].replays == counts[0].replays + 6

    train_both(place, loop)


@pytest.mark.parametrize("kind", ["capturable", "default"])
def test_a_scaler_skips_the_steps_that_overflow(place, kind):
    def loop(wrap):
        model = network(place)
        optimizer, scaler = OPTIMIZERS[kind](place, model), torch.amp.GradScaler(place, growth_interval=2)

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            with torch.autocast(place, torch.float16):
                loss = loss_of(model, x, y)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            return loss

        for number in range(STEPS):
            x, y = batch(place)
            yield step(x * (1e6 if number == 6 else 1), y), model, optimizer, scaler.state_dict()

    assert train_both(place, loop).replays == STEPS - 3


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_activation_checkpointing_draws_the_same_masks_again(place, is_reentrant):
    def loop(wrap):
        model = network(place, nn.Dropout(0.3))
        forward = lambda x: model[4:](checkpoint(model[1:4], model[0](x), use_reentrant=is_reentrant))
        step = wrap(simple_step(lambda x: nn.functional.dropout(forward(x)), adam(place, model)))
        for _ in range(STEPS):
            yield step(*batch(place)), model

    stats = train_both(place, loop)
    assert stats.replays == STEPS - 2, stats


@pytest.mark.parametrize("is_argument", [False, True])
def test_forces_take_a_second_backward_pass(place, is_argument):
    def loop(wrap):
        model = network(place)
        optimizer = adam(place, model)

        @wrap
        def step(positions):
            positions = positions.requires_grad_() if is_argument else positions.detach().requires_grad_()
            (forces,) = torch.autograd.grad(model(positions).sum(), positions, create_graph=True)
            optimizer.zero_grad()
            forces.square().mean().backward()
            optimizer.step()
            return forces.detach()

        given = [batch(place)[0] for _ in range(STEPS)]
        for positions in given:
            yield step(positions), model
        yield [(each.grad, each.requires_grad) for each in given]

    stats = train_both(place, loop)
    assert stats.replays == STEPS - 2, stats


def test_two_optimisers_a_moving_average_and_checks_of_values(place):
    """At one step a check has another answer, after the first optimiser's writes."""

    def loop(wrap):
        actor, critic = network(place), network(place)
        target, optimizers = (
            copy.deepcopy(critic),
            [adam(place, critic), torch.optim.Adam(actor.parameters())],
        )

        @wrap
        def step(x, y):
            first = simple_step(critic, optimizers[0])(x, y)
            drawn = torch.distributions.Normal(actor(x), 1.0).rsample()
            critic.requires_grad_(False)
            value = critic(torch.cat([drawn, drawn], 1)).mean()
            critic.requires_grad_(True)
            optimizers[1].zero_grad()
            (value if x.max() < 50 else value / 2).backward()
            optimizers[1].step()
            for old, new in zip(target.parameters(), critic.parameters(), strict=True):
                old.data.lerp_(new.data, 0.1)
            return first, value

        for number in range(STEPS):
            x, y = batch(place)
            yield step(x * (100 if number == 6 else 1), y), actor, critic, target, optimizers

    stats = train_both(place, loop)
    assert stats.replays == STEPS - 4, stats


def test_hooks_are_followed_and_one_with_effects_keeps_running(place):
    class Log:
        def __init__(self):
            self.norms = []

        def note(self, gradient):
            self.norms.append(gradient.norm())

    def loop(wrap):
        model, log = network(place), Log()
        step = wrap(simple_step(model, adam(place, model)))
        for number in range(24):
            if number == 6:
                model[0].weight.register_hook(lambda gradient: gradient * 3)
                model[0].bias.register_post_accumulate_grad_hook(
                    lambda bias: bias.grad.clamp_(-0.01, 0.01) is None or None
                )
            if number == 16:
                model[2].weight.register_hook(log.note)
            yield step(*batch(place)), model, log.norms

    stats = train_both(place, loop)
    assert stats.replays >= 11, stats


def test_a_model_and_its_optimiser_as_arguments_and_a_logged_loss(place):
    def loop(wrap):
        model, losses = small_llama(place).train(), []
        log = rt.eager(lambda loss: losses.append(loss.item()))

        @wrap
        def step(model, optimizer, ids):
            optimizer.zero_grad()
            loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            log(loss)

        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        for _ in range(STEPS):
            yield step(model, optimizer, torch.randint(96, (2, 8), device=place)), model, losses

    stats = train_both(place, loop)
    assert stats.replays == STEPS - 3, stats


def test_many_tensors_are_stepped_in_parts(place):
    def loop(wrap):
        model = network(place, *[nn.Linear(32, 32) for _ in range(20)])
        optimizers = adam(place, model), torch.optim.SGD(model.parameters(), 0.1, 0.9, foreach=True)
        update = simple_step(model, optimizers[0])
        step = wrap(
            lambda x, y: (
                update(x, y),
                nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True),
                optimizers[1].step(),
            )
        )
        for _ in range(6):
            yield step(*batch(place)), model, optimizers

    assert train_both(place, loop).replays == 4


def test_a_gradient_flows_out_through_an_argument_with_a_history(place):
    def loop(wrap):
        before, model = nn.Linear(8, 8).to(place), network(place)
        step = wrap(simple_step(model, adam(place, model)))
        for number in range(STEPS):
            x, y = batch(place)
            x = before(x) if number > 5 else x.requires_grad_()
            yield step(x, y), x.grad if x.is_leaf else None, before, model

    assert train_both(place, loop).replays == 4


@pytest.mark.parametrize("cause", ["a product", "a scripted model", "a view from before"])
def test_what_no_replay_would_equal_runs_plainly(place, cause):
    def loop(wrap):
        model = network(place)
        row, scripted = model[-1].weight[0, :4], torch.jit.trace(model, batch(place)[0])
        forward = {
            "a product": lambda x: model(x) * model(x).prod(1, keepdim=True) + model(x).cumprod(1),
            "a scripted model": scripted,
            "a view from before": lambda x: model(x) + row,
        }[cause]
        step = wrap(lambda x, y: loss_of(forward, x, y).backward())
        for _ in range(6):
            yield step(*batch(place)), model

    stats = train_both(place, loop)
    assert stats.eager == 6, stats


def test_prepare_leaves_a_step_untaken(place):
    model = network(place)
    step, before = rt.graphed(simple_step(model, torch.optim.Adam(model.parameters()))), copy.deepcopy(model)
    with torch.enable_grad(), pytest.raises(rt.StateError, match="autograd records it"):
        step.prepare(*batch(place))
    assert all(map(torch.equal, model.parameters(), before.parameters()))


def test_a_replayed_loss_cannot_be_differentiated_again(place):
    model = network(place)
    step = rt.graphed(lambda x, y: ((loss := loss_of(model, x, y)), loss.backward(), model.zero_grad())[0])
    with torch.enable_grad():
        losses = [step(*batch(place)) for _ in range(4)]
        assert step.stats().replays == 2, reasons(step)
        for loss in losses:
            with pytest.raises(RuntimeError, match="a second time"):
                loss.backward()


def test_threads_train_models_of_their_own(place):
    def loop(wrap):
        models = [network(place) for _ in range(3)]
        batches = [batch(place) for _ in range(STEPS)]

        def train(step):
            for each in batches:
                step(*each)

        steps = [wrap(simple_step(each, torch.optim.Adam(each.parameters()))) for each in models]
        threads = [threading.Thread(target=train, args=(each,)) for each in steps]
        [each.start() for each in threads], [each.join() for each in threads]
        yield models

    assert train_both(place, loop).replays >= 3 * (STEPS - 4)


def test_a_dropped_step_frees_its_model_with_no_collection(place):
    model = network(place)
    step, weight = (
        rt.graphed(simple_step(model, adam(place, model))),
        weakref.ref(model[0].weight.untyped_storage()),
    )
    with torch.enable_grad():
        for _ in range(4):
            step(*batch(place))
    gc.collect()
    gc.disable()
    try:
        assert step.stats().replays == 2
        del model, step
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", ["capturable", "default"])
def test_a_step_may_return_numbers_that_it_reads_back(place, kind):
    def loop(wrap):
        model = network(place)
        optimizer = OPTIMIZERS[kind](place, model)

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            value = (loss := loss_of(model, x, y)).item()
            loss.backward()
            optimizer.step()
            return {
                "loss": value * len(x),
                "mean": -(1 / value + (x > 0).sum().item()),
                "kind": isinstance(value, float),
            }

        for _ in range(STEPS):
            yield step(*batch(place)), model

    stats = train_both(place, loop)
    assert stats.replays >= STEPS - 3, stats


def swallowed(value):
    try:
        return value > 1.4
    except Exception:
        return None


@pytest.mark.parametrize(
    "use",
    [
        lambda value: value > 1.4,
        "{:.2f}".format,
        round,
        swallowed,
        lambda value: value == 0,
        rt.eager(lambda value: type(value).__name__),
    ],
)
def test_a_number_that_the_step_looks_at_is_the_real_one(place, use):
    def loop(wrap):
        model = network(place)
        update = simple_step(model, adam(place, model))
        step = wrap(lambda x, y: use(update(x, y).item()))
        for _ in range(STEPS):
            yield step(*batch(place)), model

    assert train_both(place, loop).eager == STEPS


def test_a_teacher_is_an_averaged_model(place):
    def loop(wrap):
        model = network(place)
        average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
        teacher = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=average).requires_grad_(False)
        update = simple_step(lambda x: model(x) + teacher(x), adam(place, model))
        step = wrap(lambda x, y: (update(x, y), teacher.update_parameters(model)))
        for _ in range(STEPS):
            yield step(*batch(place)), model, teacher

    stats = train_both(place, loop)
    assert stats.replays == STEPS - 3, stats


@pytest.mark.parametrize("draws_more", [False, True])
def test_draws_that_the_call_takes_back_follow_the_generator(place, draws_more):
    def noisy(x):
        with torch.random.fork_rng([0] * (place == "cuda")):
            x = x + torch.randn_like(x)
        return x * torch.rand_like(x) if draws_more else x

    def loop(wrap):
        call = wrap(noisy)
        for _ in range(6):
            yield call(batch(place)[0])

    train_both(place, loop)


@pytest.mark.parametrize("is_whole", [False, True])
def test_convolutions_norms_attention_and_an_lstm(cuda, is_whole, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)

    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.images = nn.Sequential(
                nn.Conv2d(1, 8, 3), nn.Conv2d(8, 8, 3, groups=8), nn.ConvTranspose2d(8, 16, 2)
            )
            self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
            self.norm, self.lstm = nn.RMSNorm(16), nn.LSTM(16, 4, batch_first=True)

        def forward(self, x):
            tokens = self.images((x[:, :, None] * x[:, None])[:, None]).flatten(2).mT
            return self.lstm(self.norm(self.layer(tokens)))[0][:, -1]

    def loop(wrap):
        model = Mixed().to(cuda)
        step = simple_step(model if is_whole else wrap(model), adam(cuda, model))
        step = wrap(step) if is_whole else step
        for _ in range(STEPS):
            yield step(*batch(cuda)), model

    stats = train_both(cuda, loop)
    assert stats.replays >= (STEPS - 3) * (2 - is_whole), stats


def test_the_example_learns_by_replays(place, capsys):
    from examples.pytorch import train

    if place == "cpu" and torch.cuda.is_available():
        pytest.skip("the example would take the GPU")
    with torch.enable_grad():
        train.main()
    *losses, stats = capsys.readouterr().out.splitlines()
    assert float(losses[-1].split()[-1]) < 0.1 * float(losses[0].split()[-1])
    assert f"replays={train.STEPS - 3}" in stats


def test_a_gradient_that_native_code_is_given_keeps_its_memory(place):
    """An extension's kernel would read it at that address, unseen, before the step drops it."""
    weight, gradients = nn.Parameter(torch.zeros(2, device=place)), torch.rand(8, 2, device=place)

    @rt.graphed
    def update():
        address, weight.grad = weight.grad.data_ptr(), None
        return weight + 1, address

    for gradient in [0, 0, 0, 0, 1, 2, 0]:
        weight.grad = gradients[gradient]
        assert update()[1] == gradients[gradient].data_ptr() and weight.grad is None
    assert update.stats().replays >= 2, reasons(update)


@pytest.mark.parametrize("keep", [lambda each: each, torch.Tensor.detach])
def test_an_optimiser_that_keeps_the_last_gradients_gets_them(place, keep):
    class Optimistic(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                state = self.state[weight]
                weight -= 0.2 * weight.grad - 0.1 * state.get("last", 0)
                state.update(last=keep(weight.grad), step=state.get("step", 0) + 1)

    def loop(wrap):
        model = network(place)
        step = wrap(simple_step(model, Optimistic(model.parameters(), {})))
        for _ in range(STEPS):
            yield step(*batch(place)), model

    assert "keeps a gradient" in str(train_both(place, loop).reasons)
