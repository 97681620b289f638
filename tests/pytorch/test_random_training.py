"""Random training loops, graphed against plain: `python -m tests.pytorch.test_random_training PLACE FIRST COUNT`."""

import copy
import random
import sys

import torch
from torch import nn

from tests.pytorch.training import adam, batch, loss_of, network, train_both


def random_loop(place, seed, wrap):
    rng = random.Random(seed)
    model, kept = network(place, nn.BatchNorm1d(32), nn.Dropout(0.1)), []
    weights = list(model.parameters())
    optimizer = rng.choice(
        [
            lambda: adam(place, model),
            lambda: torch.optim.Adam(weights),
            lambda: torch.optim.SGD(weights, 0.01, 0.5),
        ]
    )()
    saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    is_whole, zeroing = rng.random() < 0.7, rng.choice(["first", "middle", "last", "never"])
    to_none, checks, ending = rng.random() < 0.7, rng.random() < 0.4, rng.choice(["detach", "item", "clone"])
    forward = model if is_whole else wrap(model)

    def zero_if(where):
        if zeroing == where:
            optimizer.zero_grad(to_none)

    def step(x, y, updates):
        zero_if("first")
        loss = loss_of(forward, x, y)
        loss = loss * 2 if checks and x.max() > 20 else loss
        zero_if("middle")
        loss.backward()
        if updates:
            nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            zero_if("last")
        return getattr(loss * 2 if checks and x.min() < -20 else loss, ending)()

    def with_gradient(change):
        weight = rng.choice(weights)
        return None if weight.grad is None else change(weight)

    def load():
        for each, state in zip((model, optimizer), copy.deepcopy(saved), strict=True):
            each.load_state_dict(state)

    events = [
        lambda: optimizer.zero_grad(rng.random() < 0.5),
        lambda: with_gradient(
            lambda each: kept.append(rng.choice([each.grad, each.grad[1:], each.grad.data]))
        ),
        lambda: with_gradient(lambda each: each.grad.mul_(0.5)),
        lambda: with_gradient(lambda each: setattr(each.grad, "data", each.grad * 2)),
        lambda: with_gradient(lambda each: setattr(each, "grad", rng.choice([None, each.grad + 1]))),
        lambda: rng.choice(weights[:-1]).requires_grad_(rng.random() < 0.5),
        lambda: optimizer.param_groups[0].update(lr=rng.random() / 100),
        lambda: loss_of(model, *batch(place)).backward(),
        lambda: kept.append(forward(batch(place)[0])),
        lambda: model.train(rng.random() < 0.7),
        optimizer.step,
        kept.clear,
        load,
    ]
    events, step = rng.sample(events, 4), wrap(step) if is_whole else step
    rows, period = rng.choice([[6], [4, 6]]), rng.choice([1, 1, 2])
    for number in range(40):
        x, y = batch(place, rng.choice(rows))
        x[0, 0] = rng.choice([0] * 12 + [30, -30])
        yield step(x, y, number % period == 0), model, optimizer, kept
        if rng.random() < 0.25:
            rng.choice(events)()


def replays_of(place, seed):
    return train_both(place, lambda wrap: random_loop(place, seed, wrap)).replays


def test_random_loops_train_as_the_plain_ones(place):
    assert sum(replays_of(place, seed) for seed in range(10)) > 10 * 15


if __name__ == "__main__":
    import warnings

    from tests.graph.graphed_choices import choose_untimed
    from tests.pytorch import emulation

    place, first, count = sys.argv[1], *map(int, sys.argv[2:])
    if place == "cpu":
        emulation.install()
    choose_untimed()
    warnings.simplefilter("ignore")
    replays = failures = 0
    for seed in range(first, first + count):
        try:
            replays += replays_of(place, seed)
        except Exception as error:
            failures += 1
            print(f"FAILED {seed}: {error!r:.300}", flush=True)
    print(f"{count} loops, {replays} replays, {failures} failures")
    sys.exit(bool(failures))
