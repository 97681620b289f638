"""Random functions with graph breaks, graphed against plain. Run it with a first seed and a count."""

import random
import sys
import warnings

import pytest
import torch

import infinirt_core as rt
from tests.pytorch.support import have_same_bits

NAMES = "abc"
STEPS = [
    "{0} = {1} * 0.5 + {2}",
    "{0} = ({1} - state).tanh()",
    "{0} = {1}.flip(0).view(2, 4).t().reshape(8)",
    "{0} = {1}[:]",
    "{0} = {1} + torch.rand_like({2})",
    "{0} = torch.tensor([1.0] * 8, device=x.device) + {1}",
    "{0}.mul_(0.5)",
    "{0}[2:4] = {1}[:2] + 1",
    "state.mul_(0.5).add_({0}.tanh())",
    "x[1:].add_(0.25)",
    "if x[0] < 0: {0} = {1} - 1",
    "if x[0] < 0: return {0}, {1}",
    "if x[0] == 0: raise ValueError",
    "{0} = {1} * int(x[0].abs().ceil())",
    "{0} = {1} + x[:1][x[:1] > 0].sum()",
    "{0} = {1} * torch.tensor(x[:1].sign().tolist(), device=x.device)",
    "{0} = record({1}, {2})[0]",
    "{0} = {1} + positives(x[:1]).sum()",
    "if halve({0}, x): {1} = {1} + 1",
    "{0} = through_state({1}) + x",
    "{0} = through_state(x[1:]).sum() + x",
    "try: check(x)\n    except KeyError: {0} = {0} + 2",
]
PRELUDE = """
@rt.eager
def record(first, second):
    log.append(first.clone())
    return first + second, second

@rt.eager
def positives(x):
    log.append(state.add_(1).clone())
    return x[x > 0]

@rt.eager
def halve(value, x):
    value.mul_(0.5)
    return bool(x[0] > 1)

@rt.eager
def through_state(value):
    log.append(given[-1].clone())
    given[-1][1:].mul_(0.5)
    return value

@rt.eager
def check(x):
    if x[0] > 1:
        raise KeyError

def function(x):
    a, b, c = x + 1, x * 2, x.cos()
"""


def outcomes(source, wrap, firsts, place):
    names = {"torch": torch, "rt": rt, "log": [], "given": [], "state": torch.zeros(8, device=place)}
    exec(source, names)
    call, found = wrap(names["function"]), []
    torch.manual_seed(0)
    for first in firsts:
        x = torch.rand(8, device=place)
        x[0] = first
        names["given"].append(x)
        try:
            found += [call(x), x]
        except ValueError:
            found.append(x)
        found.append(names["state"].clone())
    return (found, names["log"], torch.rand(1, device=place)), call


def check_seed(seed, place):
    """Return the count of replays."""
    rng = random.Random(seed)
    lines = [rng.choice(STEPS).format(*rng.choices(NAMES, k=3)) for _ in range(rng.randint(2, 9))]
    source = PRELUDE + "".join(f"    {line}\n" for line in [*lines, "return a, b + c"])
    firsts = [1.0] * 5 + rng.choices([1.0, -1.0, 0.0, 2.0], [6, 1, 1, 1], k=12)
    with rng.choice([torch.no_grad, torch.inference_mode])():
        expected, _ = outcomes(source, lambda function: function, firsts, place)
        found, graphed = outcomes(source, rt.graphed, firsts, place)
    assert have_same_bits(found, expected), (seed, lines)
    return graphed.stats().replays


@pytest.mark.parametrize("first", [0, 20])
def test_graphed_equals_plain(place, first):
    assert sum(check_seed(seed, place) > 0 for seed in range(first, first + 20)) >= 18


if __name__ == "__main__":
    from tests.pytorch import emulation

    warnings.simplefilter("ignore", rt.EagerWarning)
    if (place := "cuda" if torch.cuda.is_available() else "cpu") == "cpu":
        emulation.install()
    first, count = map(int, sys.argv[1:])
    replayed = sum(check_seed(seed, place) > 0 for seed in range(first, first + count))
    print(f"{count} functions agree, and {replayed} of them were replayed")
