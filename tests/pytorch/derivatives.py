"""Differentiates PyTorch's own samples of every operator through `rt.graphed`, and compares with the plain call.

    python -m tests.pytorch.derivatives cpu|cuda [PART PARTS [SAMPLES]]     It needs the expecttest package.

The backward pass is inside the graphed function once, and after it once. The CPU stands in for a GPU.
"""

import sys
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import infinirt_core as rt
from tests.pytorch import emulation
from tests.pytorch.operators import copy_of, plain_operator, sweep
from tests.pytorch.support import have_same_bits


def tracked_in(value):
    return [each for each in tree_leaves(value) if torch.is_tensor(each) and each.requires_grad]


def with_gradients(function):
    def call(*args, **kwargs):
        results = tracked_in(function(*args, **kwargs))
        weights = [torch.full_like(each, 0.37) + each.detach().nan_to_num().sin() for each in results]
        gradients = torch.autograd.grad(results, tracked_in([args, kwargs]), weights, allow_unused=True)
        return [each.detach() for each in results], gradients

    return call


def outcome(call, given):
    args, kwargs = tree_map_only(
        torch.Tensor, lambda each: copy_of(each.detach()).requires_grad_(each.requires_grad), given
    )
    torch.manual_seed(0)
    return [each.to_dense() for each in tree_leaves(call(*args, **kwargs)) if each is not None]


def check(function, given):
    """Yield "replayed" or "eager" for each way, unless PyTorch refuses the sample or varies by itself."""
    try:
        expected = outcome(plain := with_gradients(function), given)
    except Exception:
        return
    if not all(have_same_bits(outcome(plain, given), expected) for _ in range(2)):
        return
    whole, forward = rt.graphed(plain), rt.graphed(function)
    for name, graphed, call in (("inside", whole, whole), ("after", forward, with_gradients(forward))):
        for number in range(5):
            assert have_same_bits(outcome(call, given), expected), f"{name}: call {number} has other bits"
        yield "replayed" if graphed.stats().replays else "eager"


def checks_of_derivatives(place, most_samples, info):
    if not (info.supports_autograd and torch.float32 in info.supported_backward_dtypes(place)):
        return None
    if place == "cpu" and info.variant_test_name == "reduction_no_dim":
        return None  # Only the CPU has a second formula for it, which differs in the signs of zeros.
    samples = list(info.sample_inputs(place, torch.float32, requires_grad=True))
    return [
        (torch.float32, partial(check, plain_operator(info), ((sample.input, *sample.args), sample.kwargs)))
        for sample in samples[:: -max(len(samples) // most_samples, 1)]
    ]


def main(place, part=0, parts=1, most_samples=3):
    if place == "cpu":
        emulation.install()
    return sweep(partial(checks_of_derivatives, place, int(most_samples)), part, parts)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
