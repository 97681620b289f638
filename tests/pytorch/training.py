"""Runs a training loop plainly and graphed, and compares all that it leaves."""

import torch
from torch import nn

import infinirt_core as rt
from tests.pytorch.support import have_same_bits


def network(place, *middle):
    return nn.Sequential(
        nn.Linear(8, 32), *middle, nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4)
    ).to(place)


def adam(place, *models, **options):
    """One that keeps its step count on the device. On the CPU, only a fused one does."""
    options = ({"fused": True} if place == "cpu" else {"capturable": True}) | options
    return torch.optim.AdamW([each for model in models for each in model.parameters()], **options)


def batch(place, rows=6):
    return torch.randn(rows, 8, device=place), torch.randint(4, (rows,), device=place)


def loss_of(model, x, y):
    return nn.functional.cross_entropy(model(x), y)


def snapshot(value):
    if isinstance(value, nn.Module):
        return snapshot([value.state_dict(), [each.grad for each in value.parameters()]])
    if isinstance(value, torch.optim.Optimizer):
        return snapshot(value.state_dict())
    if isinstance(value, dict | list | tuple):
        return [
            each for item in (value.values() if isinstance(value, dict) else value) for each in snapshot(item)
        ]
    return [value.detach().clone() if torch.is_tensor(value) else value]


def train_both(place, loop):
    """`loop(wrap)` yields what is to be compared at that moment. It returns the stats of all that it wrapped."""
    graphed, runs = [], []

    def wrap(function, **options):
        graphed.append(rt.graphed(function, **options))
        return graphed[-1]

    for each in (lambda function, **options: function, wrap):
        torch.manual_seed(0)
        with torch.enable_grad():
            runs.append(
                [snapshot(value) for value in loop(each)] + [[torch.rand(3, device=place), torch.rand(3)]]
            )
    stats = sum([each.stats() for each in graphed[1:]], graphed[0].stats())
    assert len(runs[0]) > 1
    for number, (plain, ours) in enumerate(zip(*runs, strict=True)):
        others = [[each for each in side if not torch.is_tensor(each)] for side in (plain, ours)]
        assert others[0] == others[1] and have_same_bits(plain, ours), (number, stats)
    return stats
